//! The commands for job files.

use std::fs;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use panewise::prelude::*;
use panewise::{Error, Result};

use crate::job::JobFile;

/// Runs job files
#[derive(Parser)]
#[command(long_about = None)]
struct Program {
    #[command(subcommand)]
    command: Command,
}

/// A job file and its variables.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct JobArgs {
    /// The job file, in YAML
    #[arg(value_name = "JOB")]
    path: PathBuf,
    /// The value of ${NAME} in the job file, in place of the environment's
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = variable)]
    variables: Vec<(String, String)>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write NAME=VALUE")
}

const RUN: &str = "\
Examples:
  panewise run hourly.yaml
  panewise run hourly.yaml --var INPUT=/data/flights.csv --runner streaming --ui

A job file:
  steps:
    - read: {type: csv, path: sales.csv, event_time: sold_at}
    - window: {fixed: {size: 1d}}
    - combine: {by: [shop], fields: {sales: count, total: {sum: price}}}
    - write: {type: csv, path: \"-\"}";

const TEST: &str = "\
Examples:
  panewise test hourly.yaml --accept    # plays hourly.test.yaml, and stores hourly.test.txt
  panewise test hourly.yaml             # compares

A script:
  - row: {shop: north, price: 2.50, sold_at: 2026-05-01T12:00:00Z}
  - watermark: 2026-05-02T00:00:00Z";

/// The subcommands `run`, `check`, `test` and `schema`, to flatten into a program's own.
#[derive(clap::Subcommand)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub enum Command {
    /// Runs a job file
    #[command(after_help = RUN)]
    Run {
        /// What to run.
        #[command(flatten)]
        job: JobArgs,
        /// How.
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    /// Reports the mistakes in a job file, and runs nothing
    #[command(after_help = "Example:\n  panewise check hourly.yaml")]
    Check(JobArgs),
    /// Runs a job file on a scripted input, and compares its panes with a stored transcript
    #[command(after_help = TEST)]
    Test {
        /// What to test.
        #[command(flatten)]
        job: JobArgs,
        /// The script (by default JOB.test.yaml). The transcript has the same name, with .txt
        #[arg(long, value_name = "FILE")]
        script: Option<PathBuf>,
        /// Store the panes as the transcript
        #[arg(long)]
        accept: bool,
    },
    /// Prints the JSON Schema of job files, for an editor's completion
    #[command(
        after_help = "Example:\n  panewise schema > job.schema.json\n\nThen start a job file with:\n  # yaml-language-server: $schema=job.schema.json"
    )]
    Schema,
}

fn test(job: &JobFile, script: &PathBuf, accepts: bool) -> Result<String> {
    let (panes, path) = (job.transcript(script)?, script.with_extension("txt"));
    let (name, unusable) = (path.display(), |error| {
        Error::from(error).context(path.display())
    });
    if accepts && path != *script {
        return fs::write(&path, &panes)
            .map(|()| format!("{panes}stored in {name}\n"))
            .map_err(unusable);
    }
    let help = "if these panes are right, store them with --accept";
    match fs::read_to_string(&path).map(|stored| stored.replace("\r\n", "\n")) {
        Ok(stored) if stored == panes => Ok(format!("the panes are those of {name}\n")),
        Ok(stored) => {
            let difference = similar::TextDiff::from_lines(&stored, &panes)
                .unified_diff()
                .header("stored", "now")
                .to_string();
            Err(Error::failed(format_args!(
                "the panes differ from {name}\n{}",
                difference.trim_end()
            ))
            .help(help))
        }
        Err(_) if !path.exists() => Err(Error::failed(format_args!(
            "there is no transcript {name} yet\n{}",
            panes.trim_end()
        ))
        .help(help)),
        Err(error) => Err(unusable(error)),
    }
}

impl Command {
    /// Does it, and returns the status for `main`.
    pub fn run(self) -> ExitCode {
        let read = |job: &JobArgs| JobFile::read(&job.path, &job.variables);
        let outcome = match self {
            Self::Run { job, mut options } => {
                match read(&job).and_then(|file| file.pipeline_for(&mut options)) {
                    Ok(pipeline) => return pipeline.run_main(&options),
                    Err(error) => Err(error),
                }
            }
            Self::Check(job) => read(&job).and_then(|file| file.pipeline()).map(|_| {
                format!(
                    "{} has no mistakes that show before it runs\n",
                    job.path.display()
                )
            }),
            Self::Test {
                job,
                script,
                accept,
            } => read(&job).and_then(|file| {
                test(
                    &file,
                    &script.unwrap_or(job.path.with_extension("test.yaml")),
                    accept,
                )
            }),
            Self::Schema => Ok(include_str!("../schema.json").into()),
        };
        // Whoever reads may have seen enough.
        _ = match &outcome {
            Ok(text) => write!(stdout(), "{text}"),
            Err(error) => writeln!(stderr(), "error: {error}"),
        };
        if outcome.is_ok() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}

/// The whole of a program that runs, checks and tests job files, with whatever its crate has registered.
pub fn main() -> ExitCode {
    Program::parse().command.run()
}
