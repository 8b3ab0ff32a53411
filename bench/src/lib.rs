//! The code that the throughput benchmark and the stress benchmark share: the generated stream, the
//! checksum, and the command line.
//!
//! bench/peers/README.md defines the workloads, and the arguments and output of a benchmark
//! program.

mod digest;
mod events;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use panewise::prelude::*;

use digest::{Digest, DigestSink};
pub use digest::{fnv, hash_row, mix};
pub use events::Events;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The exit status for a workload that this program does not have.
const EXIT_UNKNOWN_WORKLOAD: u8 = 3;

/// Runs one benchmark workload, and prints its time and checksum as JSON
#[derive(clap::Parser)]
pub struct Args {
    /// The name of a workload in bench/peers/README.md
    pub workload: String,
    /// How many events to generate, or how many the input holds
    #[arg(long)]
    pub events: u64,
    /// How many cores to keep busy
    #[arg(long)]
    workers: usize,
    /// The input file of the workloads wordcount and csv
    #[arg(long, required_if_eq_any = [("workload", "wordcount"), ("workload", "csv")])]
    pub input: Option<PathBuf>,
    #[command(flatten)]
    run: RunOptions,
}

impl Args {
    /// Returns the run options, with the parallelism that `--workers` gives.
    pub fn options(&self) -> RunOptions {
        self.run.clone().with_parallelism(self.workers)
    }

    /// Builds and runs a workload, and prints its time and checksum.
    ///
    /// `build` returns the hash of each row of the workload's result, or `None` if there is no
    /// workload of the given name.
    pub fn measure(&self, build: impl FnOnce(&Pipeline) -> Option<PCollection<u64>>) -> ExitCode {
        let began = Instant::now();
        let pipeline = Pipeline::new();
        let Some(row_hashes) = build(&pipeline) else {
            eprintln!("there is no workload `{}`", self.workload);
            return ExitCode::from(EXIT_UNKNOWN_WORKLOAD);
        };
        row_hashes.write(DigestSink::new(&pipeline));
        let report = match pipeline.run(&self.options()) {
            Ok(report) => report,
            Err(error) => {
                eprintln!("error: {error}");
                return ExitCode::FAILURE;
            }
        };
        // A notice is a warning or other message from the job to the person who runs it.
        for notice in &report.notices {
            eprintln!("{notice}");
        }
        let events = self.events;
        let Digest { rows, checksum } = Digest::from_report(&report);
        // `start_up` is the time that a cluster takes to start the job, which is not counted.
        let seconds = (began.elapsed() - report.start_up).as_secs_f64();
        println!(
            r#"{{"events":{events},"seconds":{seconds:.6},"rows":{rows},"checksum":"{checksum:016x}"}}"#
        );
        ExitCode::SUCCESS
    }
}

/// Converts a time to milliseconds since the Unix epoch, as a field for [`hash_row`].
#[inline]
pub fn ms(time: Timestamp) -> u64 {
    time.as_millis() as u64
}
