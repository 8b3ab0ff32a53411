//! `panewise replay`: runs scripted cases through the public API, and prints their panes.

mod case;
mod cluster;
mod outcome;
mod pipeline;
mod sheet;

use std::path::{Path, PathBuf};

use panewise::prelude::*;
use panewise::diagram::picture;
use panewise::{Element, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use crate::print;
use case::Case;
use cluster::Line;
use outcome::Outcome;

/// The most cases in one picture.
const MOST_DRAWN: usize = 50;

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
    #[arg(required_unless_present = "svg")]
    file: Option<PathBuf>,
    /// Print one line of JSON for each case, instead of a table
    #[arg(long)]
    json: bool,
    /// Draw the panes as SVG instead: to this file, or to standard output if only the cases are named
    #[arg(long, value_name = "OUTPUT", num_args = 0..=1, default_missing_value = "-", conflicts_with = "json")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    run: RunOptions,
}

fn read_cases<T: DeserializeOwned + Element>(file: &Path) -> Result<Vec<T>> {
    let pipeline = Pipeline::new();
    let (cases, rejects) = pipeline.read_with_rejects(Jsonl::<T>::new(file));
    let (cases, rejects) = (cases.collect_local(), rejects.collect());
    pipeline.run(&RunOptions::default().with_parallelism(1))?;
    let faults = rejects.take().into_iter().take(10);
    Error::all(faults.map(|reject| {
        Error::new(ErrorKind::BadRecord, reject).help("see docs/replay.md for the format")
    }))?;
    Ok(cases.take())
}

fn write(text: &str, output: &Path) -> Result<()> {
    let pipeline = Pipeline::new();
    pipeline
        .create([text.trim_end().to_owned()])
        .write(Text::new(output));
    pipeline.run(&RunOptions::default()).map(drop)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(payload) = panewise::runner::worker_payload() {
        return cluster::serve(payload, &args.run);
    }
    // A mistake in the options is the command's, and must not pass for a refusal of each case.
    Pipeline::new().plan(&args.run)?;
    let standard = Path::new("-");
    let (file, drawing) = match (&args.file, args.svg.as_deref()) {
        (Some(file), output) => (&**file, output),
        (None, file) => (file.unwrap_or(standard), Some(standard)),
    };
    let (cases, texts): (Vec<Case>, _) = match args.run.placement()?.is_cluster() {
        true => read_cases(file)?
            .into_iter()
            .map(|Line(case, text)| (case, text))
            .unzip(),
        false => (read_cases(file)?, Vec::new()),
    };
    if drawing.is_some() && cases.len() > MOST_DRAWN {
        return Err(Error::failed(format_args!(
            "one picture holds {MOST_DRAWN} cases, and there are {}",
            cases.len()
        ))
        .help("pick some with `grep` or `head`, and give - as the file"));
    }

    let mut ran = cluster::run(&cases, &texts, &args.run)?.into_iter();
    let (mut failures, mut sheets) = (Vec::new(), Vec::new());
    for (number, case) in (1..).zip(&cases) {
        let title = case.name.as_ref().map_or_else(
            || format!("case {number}"),
            |name| name.escape_debug().to_string(),
        );
        match ran
            .next()
            .map_or_else(|| pipeline::run(case, &args.run), Ok)
        {
            Err(error) => failures.push(error.context(title)),
            Ok(outcome) if args.json => print(outcome.to_json(case))?,
            Ok(Outcome::Refused(_, error)) if drawing.is_some() => {
                failures.push(error.context(title))
            }
            Ok(Outcome::Refused(code, error)) => {
                print(format_args!("{title}: refused ({code})\n{error}\n"))?
            }
            Ok(Outcome::Ran(records)) if drawing.is_some() => {
                sheets.push((title, sheet::of(case, &records)))
            }
            Ok(Outcome::Ran(records)) => {
                print(format_args!("{title}\n{}", sheet::of(case, &records)))?
            }
        }
    }
    Error::all(failures)?;
    drawing.map_or(Ok(()), |output| {
        write(
            &picture(sheets.iter().map(|(title, sheet)| (title.as_str(), sheet))),
            output,
        )
    })
}
