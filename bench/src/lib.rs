//! What the two benchmark programs share: the generated stream, the checksum, and the command line.
//!
//! bench/peers/README.md defines the workloads and the protocol.

mod digest;
mod events;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use panewise::prelude::*;

use digest::Digest;
pub use digest::{fnv, hash_row, mix};
pub use events::Events;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The exit status for a workload that is not here.
const UNSUPPORTED: u8 = 3;

/// Runs one benchmark workload, and prints its time and checksum as JSON
#[derive(clap::Parser)]
pub struct Args {
    /// One of those in bench/peers/README.md
    pub workload: String,
    /// How many events to generate, or how many the input holds
    #[arg(long)]
    pub events: u64,
    /// How many cores to keep busy
    #[arg(long)]
    workers: usize,
    /// The input of wordcount and csv
    #[arg(long, required_if_eq_any = [("workload", "wordcount"), ("workload", "csv")])]
    pub input: Option<PathBuf>,
    #[command(flatten)]
    run: RunOptions,
}

impl Args {
    /// How to run the job.
    pub fn options(&self) -> RunOptions {
        self.run.clone().with_parallelism(self.workers)
    }

    /// Builds and runs a workload, which ends in the hash of each row of its result, unless there is none of that name.
    pub fn measure(&self, build: impl FnOnce(&Pipeline) -> Option<PCollection<u64>>) -> ExitCode {
        let (began, pipeline) = (Instant::now(), Pipeline::new());
        let Some(row_hashes) = build(&pipeline) else {
            eprintln!("there is no workload `{}`", self.workload);
            return ExitCode::from(UNSUPPORTED);
        };
        row_hashes.write(Digest::new(&pipeline));
        let Ok(report) = pipeline
            .run(&self.options())
            .inspect_err(|error| eprintln!("error: {error}"))
        else {
            return ExitCode::FAILURE;
        };
        report
            .notices
            .iter()
            .for_each(|notice| eprintln!("{notice}"));
        let (events, [rows, checksum]) = (self.events, Digest::totals(&report));
        let seconds = (began.elapsed() - report.start_up).as_secs_f64();
        println!(
            r#"{{"events":{events},"seconds":{seconds:.6},"rows":{rows},"checksum":"{checksum:016x}"}}"#
        );
        ExitCode::SUCCESS
    }
}

/// A time as a field of a row.
#[inline]
pub fn ms(time: Timestamp) -> u64 {
    time.as_millis() as u64
}
