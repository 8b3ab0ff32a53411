//! Runs one benchmark case, and prints its time and the checksum of its output as a line of JSON.
//!
//! Each case measures one feature, and has two implementations: `Panewise` is a pipeline, and
//! `Plain` is the baseline, written by hand without Panewise. A `Digest` holds the number of output
//! rows and the sum of their hashes, which is the checksum.

mod cases;
mod digest;
mod events;
mod plain;
mod sink;
mod source;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::ExitCode;
use std::time::Instant;

use clap::builder::PossibleValuesParser;
use clap::{Parser, ValueEnum};
use panewise::prelude::*;

use cases::outputs::output_path;
use cases::{CASES, Case};
use digest::{Digest, mix};
use sink::DigestSink;

#[cfg(not(feature = "system-allocator"))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, ValueEnum)]
enum Implementation {
    /// The public API, under the run options
    Panewise,
    /// Written by hand, on one thread
    Plain,
}

/// Runs one case, and prints its time and checksum as JSON
#[derive(Parser)]
struct Args {
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|case| case.name)))]
    case: String,
    #[arg(long = "impl", value_name = "IMPL")]
    implementation: Implementation,
    /// How many events to generate, over all inputs
    #[arg(long)]
    events: u64,
    #[command(flatten)]
    run: RunOptions,
}

impl Args {
    fn run(&self, case: &Case) -> Result<Digest, BoxError> {
        match self.implementation {
            Implementation::Panewise => {
                let pipeline = Pipeline::new();
                (case.panewise)(&pipeline, self.events).write(DigestSink::new(&pipeline));
                let report = pipeline.run(&self.run)?;
                // A notice is a warning or other message from the job to the person who runs it.
                for notice in &report.notices {
                    eprintln!("{notice}");
                }
                Ok(DigestSink::total(&report))
            }
            Implementation::Plain => {
                let mut digest = Digest::default();
                (case.plain)(self.events, &mut digest);
                Ok(digest)
            }
        }
    }
}

/// Runs a case, and prints its figures. The lines of any file that the case has written count as
/// rows.
fn measure(args: &Args, case: &Case) -> Result<(), BoxError> {
    let began = Instant::now();
    let mut digest = args.run(case)?;
    let elapsed = began.elapsed();
    if let Ok(file) = File::open(output_path()) {
        for line in BufReader::new(file).lines() {
            digest.add(
                line?
                    .bytes()
                    .fold(0, |hash, byte| mix(hash ^ u64::from(byte))),
            );
        }
        std::fs::remove_file(output_path())?;
    }
    digest.print(elapsed);
    Ok(())
}

fn main() -> ExitCode {
    let args = Args::parse();
    let case = CASES
        .iter()
        .find(|case| case.name == args.case)
        .expect("clap has checked the name");
    match measure(&args, case) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
