//! The stress benchmark. It runs one workload that measures latency, memory or checkpoints, and
//! that uses only the public API.

mod churn;
mod large;
mod large_state;
mod latency;

use std::process::ExitCode;

use clap::Parser;
use panewise::combine::{Max, Sum};
use panewise_bench::Args;

fn main() -> ExitCode {
    let args = Args::parse();
    // The number of events to generate. `Args::measure` runs a pipeline, and prints its time and
    // checksum.
    let events = args.events;
    match args.workload.as_str() {
        "latency" => latency::run(events, &args.options()),
        "large-state" => large_state::run(events, &args.options()),
        "big-group" => {
            args.measure(|pipeline| Some(large::big_group(pipeline, events, events.div_ceil(10))))
        }
        "one-group" => args.measure(|pipeline| Some(large::big_group(pipeline, events, 1))),
        "many-keys" => args.measure(|pipeline| Some(large::many_keys(pipeline, events))),
        "big-state" => args.measure(|pipeline| Some(large::big_state(pipeline, events))),
        "big-join" => args.measure(|pipeline| Some(large::big_join(pipeline, events))),
        "hot-sum" => args.measure(|pipeline| Some(large::hot_key(pipeline, events, Sum))),
        "hot-max" => args.measure(|pipeline| Some(large::hot_key(pipeline, events, Max))),
        other => {
            args.measure(|pipeline| churn::build(pipeline, other.strip_prefix("churn-")?, events))
        }
    }
}
