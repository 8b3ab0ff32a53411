//! `panewise replay`, which runs scripted cases through the public API and prints their panes.
//!
//! A *case* is one line of JSON with a windowing strategy, an aggregate, and a script of elements,
//! watermarks and advances of processing time. docs/replay.md describes the format.

mod case;
mod cluster;
mod outcome;
mod pipeline;
mod sheet;

use std::path::{Path, PathBuf};

use panewise::diagram::picture;
use panewise::prelude::*;
use panewise::{Element, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use crate::print;
use case::Case;
use cluster::CaseWithJson;
use outcome::Outcome;

/// The most cases in one picture.
const MAX_DRAWN_CASES: usize = 50;
/// The most invalid lines that an error reports.
const MAX_REPORTED_LINES: usize = 10;

/// Runs scripted cases through a window and trigger, and prints the panes
///
/// FILE has one case on each line, such as:
///
/// {"window":{"fixed":{"size":10}},"steps":[{"key":"a","value":3,"time":1},{"watermark":10}]}
///
/// docs/replay.md describes the format.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A JSON Lines file of cases, a glob pattern, or - for standard input
    #[arg(required_unless_present = "svg")]
    file: Option<PathBuf>,
    /// Print one line of JSON for each case, instead of a table
    #[arg(long)]
    json: bool,
    /// Draw the panes as SVG into this file, instead of printing a table. Without FILE, this value
    /// names the cases, and the SVG goes to standard output
    #[arg(
        long,
        value_name = "OUTPUT",
        num_args = 0..=1,
        default_missing_value = "-",
        conflicts_with = "json"
    )]
    svg: Option<PathBuf>,
    #[command(flatten)]
    run: RunOptions,
}

/// Reads the cases in a JSON Lines file, in order. Fails if any line is invalid.
fn read_cases<T: DeserializeOwned + Element>(file: &Path) -> Result<Vec<T>> {
    let pipeline = Pipeline::new();
    // The rejects are the lines that cannot be decoded.
    let (cases, rejects) = pipeline.read_with_rejects(Jsonl::<T>::new(file));
    let cases = cases.collect_local();
    let rejects = rejects.collect();
    pipeline.run(&RunOptions::default().with_parallelism(1))?;
    let mut errors = Vec::new();
    for mut reject in rejects.take().into_iter().take(MAX_REPORTED_LINES) {
        // "Variant" is serde's word, and means nothing to the author of a case.
        reject.cause = reject.cause.replace("unknown variant", "unknown choice");
        let error = Error::new(ErrorKind::BadRecord, reject);
        errors.push(error.help("see docs/replay.md for the format"));
    }
    Error::all(errors)?;
    Ok(cases.take())
}

/// Writes text to a file, or to standard output if `output` is `-`.
fn write_text(text: &str, output: &Path) -> Result<()> {
    let pipeline = Pipeline::new();
    pipeline
        .create([text.trim_end().to_owned()])
        .write(Text::new(output));
    pipeline.run(&RunOptions::default())?;
    Ok(())
}

/// Runs the subcommand.
pub(crate) fn run(args: &Args) -> Result<()> {
    // A cluster starts this same program as each of its worker processes, and passes the cases as a
    // payload.
    if let Some(payload) = panewise::runner::worker_payload() {
        return cluster::run_worker(payload, &args.run);
    }
    // Check the options first, by planning an empty pipeline, so that a mistake in them is not
    // reported as an error of each case.
    Pipeline::new().plan(&args.run)?;
    let standard_stream = Path::new("-");
    let (file, svg_output) = match (&args.file, args.svg.as_deref()) {
        (Some(file), output) => (&**file, output),
        // In `--svg FILE`, the option's value names the cases.
        (None, file) => (file.unwrap_or(standard_stream), Some(standard_stream)),
    };
    // Only a cluster needs `texts`, the JSON of each case, to send to its worker processes.
    let (cases, texts): (Vec<Case>, _) = if args.run.placement()?.is_cluster() {
        read_cases(file)?
            .into_iter()
            .map(|CaseWithJson { case, json }| (case, json))
            .unzip()
    } else {
        (read_cases(file)?, Vec::new())
    };
    if svg_output.is_some() && cases.len() > MAX_DRAWN_CASES {
        let count = cases.len();
        let cause = format!("one picture holds {MAX_DRAWN_CASES} cases, and there are {count}");
        let help = "pick some cases with `grep` or `head`, and give - as the file";
        return Err(Error::failed(cause).help(help));
    }

    // On a local runner `texts` is empty, so this call runs nothing, and each case runs in the loop
    // below instead.
    let mut cluster_outcomes = cluster::run(&cases, &texts, &args.run)?.into_iter();
    let mut failures = Vec::new();
    // A sheet is a case's script and panes, laid out for a table or a picture.
    let mut titled_sheets = Vec::new();
    for (number, case) in (1..).zip(&cases) {
        let title = match &case.name {
            Some(name) => name.escape_debug().to_string(),
            None => format!("case {number}"),
        };
        let outcome = match cluster_outcomes.next() {
            Some(outcome) => Ok(outcome),
            None => pipeline::run(case, &args.run),
        };
        match outcome {
            Err(error) => failures.push(error.context(title)),
            Ok(outcome) if args.json => print(outcome.to_json(case))?,
            Ok(Outcome::Invalid { error, .. }) if svg_output.is_some() => {
                failures.push(error.context(title));
            }
            Ok(Outcome::Invalid { code, error }) => {
                print(format_args!("{title}: refused ({code})\n{error}\n"))?;
            }
            Ok(Outcome::Ran(records)) if svg_output.is_some() => {
                titled_sheets.push((title, sheet::build(case, &records)));
            }
            Ok(Outcome::Ran(records)) => {
                print(format_args!("{title}\n{}", sheet::build(case, &records)))?;
            }
        }
    }
    Error::all(failures)?;
    if let Some(output) = svg_output {
        let svg = picture(
            titled_sheets
                .iter()
                .map(|(title, sheet)| (title.as_str(), sheet)),
        );
        write_text(&svg, output)?;
    }
    Ok(())
}
