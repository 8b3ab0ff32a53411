//! The throughput benchmark. It runs one workload, which uses only the public API.

mod workloads;

use std::process::ExitCode;

use clap::Parser;
use panewise::source::Clock;
use panewise_bench::Args;

fn main() -> ExitCode {
    let args = Args::parse();
    let events = args.events;
    let input = args.input.clone().unwrap_or_default();
    args.measure(|pipeline| {
        Some(match args.workload.as_str() {
            "tumble" => workloads::tumble(pipeline, events),
            "slide" => workloads::slide(pipeline, events),
            "sessions" => workloads::sessions(pipeline, events),
            "group" => workloads::group(pipeline, events),
            "join" => workloads::join(pipeline, events),
            "wordcount" => workloads::wordcount(pipeline, &input),
            "csv" => workloads::csv(pipeline, &input),
            "skewed" => workloads::skewed(pipeline, events),
            // Early panes, late panes and retractions. In `rich-replayed`, processing time follows
            // the events' times instead of the wall clock.
            "rich" => workloads::rich(pipeline, events, Clock::Wall),
            "rich-replayed" => workloads::rich(pipeline, events, Clock::Recorded),
            _ => return None,
        })
    })
}
