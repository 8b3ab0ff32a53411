//! `panewise replay`: runs scripted cases through the public API, and prints their panes.

mod case;
mod outcome;
mod pipeline;
mod table;

use std::io::{self, Write};
use std::path::PathBuf;

use panewise::prelude::*;
use panewise::{Error, ErrorKind, Result};

use case::Case;

/// Runs scripted cases through a window and trigger, and prints the panes
///
/// FILE has one case a line, such as:
///
/// {"window":{"fixed":{"size":10}},"steps":[{"key":"a","value":3,"time":1},{"watermark":10}]}
///
/// docs/replay.md describes the format.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A JSON Lines file of cases, a pattern, or - for standard input
    file: PathBuf,
    /// Print one line of JSON for each case, instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunOptions,
}

fn read_cases(args: &Args) -> Result<Vec<Case>> {
    let pipeline = Pipeline::new();
    let (cases, rejects) = pipeline.read_with_rejects(Jsonl::<Case>::new(&args.file));
    let (cases, rejects) = (cases.collect(), rejects.collect());
    pipeline.run(&RunOptions::default().with_parallelism(1))?;
    let faults = rejects.take().into_iter().take(10);
    Error::all(
        faults
            .map(|reject| Error::new(ErrorKind::BadRecord, reject).help("see docs/replay.md for the format")),
    )?;
    Ok(cases.take())
}

pub(crate) fn run(args: &Args) -> Result<()> {
    // A mistake in the options is the command's, and must not pass for a refusal of each case.
    Pipeline::new().plan(&args.run)?;
    let mut failures = Vec::new();
    for (number, case) in (1..).zip(read_cases(args)?) {
        let title = case.name.clone().unwrap_or_else(|| format!("case {number}"));
        let text = match pipeline::run(&case, &args.run) {
            Ok(outcome) if args.json => outcome.to_json(&case).to_string(),
            Ok(outcome) => table::render(&title, &case, &outcome),
            Err(error) => {
                failures.push(error.context(title));
                continue;
            }
        };
        writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Error::new(ErrorKind::OutputClosed, error),
            _ => Error::failed(format_args!("cannot write standard output: {error}")),
        })?;
    }
    Error::all(failures)
}
