//! Runs one benchmark workload through the public API, and prints its time and a checksum of its result.
//!
//! docs/performance.md defines the workloads and the protocol.

mod churn;
mod digest;
mod events;
mod large_state;
mod workloads;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use panewise::combine::{Max, Sum};
use panewise::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The exit status for a workload that is not here.
const UNSUPPORTED: u8 = 3;

/// Runs one benchmark workload, and prints its time and checksum as JSON
#[derive(Parser)]
struct Args {
    /// tumble, slide, sessions, group, join, wordcount, csv, hot-sum, hot-max, large-state or churn-TRANSFORM
    workload: String,
    /// How many events to generate, or how many the input holds
    #[arg(long)]
    events: u64,
    /// How many cores to keep busy
    #[arg(long)]
    workers: usize,
    /// The input of wordcount and csv
    #[arg(long, required_if_eq_any = [("workload", "wordcount"), ("workload", "csv")])]
    input: Option<PathBuf>,
    #[command(flatten)]
    run: RunOptions,
}

fn main() -> ExitCode {
    let Args { workload, events, workers, input, run } = Args::parse();
    let (began, pipeline, input) = (Instant::now(), Pipeline::new(), input.unwrap_or_default());
    let row_hashes = match workload.as_str() {
        "tumble" => workloads::tumble(&pipeline, events),
        "slide" => workloads::slide(&pipeline, events),
        "sessions" => workloads::sessions(&pipeline, events),
        "group" => workloads::group(&pipeline, events),
        "join" => workloads::join(&pipeline, events),
        "wordcount" => workloads::wordcount(&pipeline, &input),
        "csv" => workloads::csv(&pipeline, &input),
        "hot-sum" => workloads::hot_key(&pipeline, events, Sum),
        "hot-max" => workloads::hot_key(&pipeline, events, Max),
        "large-state" => return large_state::run(events, &run.with_parallelism(workers)),
        other => match other.strip_prefix("churn-").and_then(|name| churn::build(&pipeline, name, events)) {
            Some(rows) => rows,
            None => {
                eprintln!("there is no workload `{other}`");
                return ExitCode::from(UNSUPPORTED);
            }
        },
    };
    let digest = digest::Digest::default();
    row_hashes.write(digest.clone());
    let status = pipeline.run_main(&run.with_parallelism(workers));
    if status == ExitCode::SUCCESS {
        let ((rows, checksum), seconds) = (digest.totals(), began.elapsed().as_secs_f64());
        println!(
            r#"{{"events":{events},"seconds":{seconds:.6},"rows":{rows},"checksum":"{checksum:016x}"}}"#
        );
    }
    status
}
