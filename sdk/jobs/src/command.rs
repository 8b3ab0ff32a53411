//! The subcommands that work on job files: `run`, `check`, `test` and `schema`.
//!
//! A *job file* is a pipeline that is written in YAML. For `test`, a *script* lists rows,
//! watermarks and advances of processing time, which stand in for the job's inputs. A *transcript*
//! is the table of the panes that reach each `write` step.

use std::fs;
use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};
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

/// The command-line arguments that name a job file and set its variables.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct JobArgs {
    /// The job file, in YAML
    #[arg(value_name = "JOB")]
    path: PathBuf,
    /// Set ${NAME} in the job file. This overrides an environment variable of the same name
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = parse_variable)]
    variables: Vec<(String, String)>,
}

impl JobArgs {
    fn read_job(&self) -> Result<JobFile> {
        JobFile::read(&self.path, &self.variables)
    }
}

/// Splits the argument of `--var` into a name and a value.
fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// The examples at the end of `run --help`.
const RUN_EXAMPLES: &str = "\
Examples:
  panewise run hourly.yaml
  panewise run hourly.yaml --var INPUT=/data/flights.csv --runner streaming --ui

A job file:
  steps:
    - read: {type: csv, path: sales.csv, event_time: sold_at}
    - window: {fixed: {size: 1d}}
    - combine: {by: [shop], fields: {sales: count, total: {sum: price}}}
    - write: {type: csv, path: \"-\"}";

/// The examples at the end of `test --help`.
const TEST_EXAMPLES: &str = "\
Examples:
  panewise test hourly.yaml --accept    # runs hourly.test.yaml, and stores hourly.test.txt
  panewise test hourly.yaml             # compares the job's output with hourly.test.txt

A script:
  - row: {shop: north, price: 2.50, sold_at: 2026-05-01T12:00:00Z}
  - watermark: 2026-05-02T00:00:00Z";

/// The example at the end of `schema --help`.
const SCHEMA_EXAMPLE: &str = "\
Example:
  panewise schema > job.schema.json

Then start a job file with:
  # yaml-language-server: $schema=job.schema.json";

/// The subcommands `run`, `check`, `test` and `schema`. A program can add them to its own
/// subcommands with clap's `#[command(flatten)]`.
#[derive(clap::Subcommand)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub enum Command {
    /// Runs a job file
    #[command(after_help = RUN_EXAMPLES)]
    Run {
        /// The job to run.
        #[command(flatten)]
        job: JobArgs,
        /// The runner and its options.
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    /// Reports the mistakes in a job file, without running the job
    #[command(after_help = "Example:\n  panewise check hourly.yaml")]
    Check(JobArgs),
    /// Runs a job file on scripted input, and compares its panes (results) with a stored transcript
    #[command(after_help = TEST_EXAMPLES)]
    Test {
        /// The job to test.
        #[command(flatten)]
        job: JobArgs,
        /// The script (by default JOB.test.yaml). The transcript has the same name, ending in .txt
        #[arg(long, value_name = "FILE")]
        script: Option<PathBuf>,
        /// Store the job's panes as the transcript, instead of comparing them
        #[arg(long)]
        accept: bool,
    },
    /// Prints the JSON Schema of job files, which an editor can use to complete names
    #[command(after_help = SCHEMA_EXAMPLE)]
    Schema,
}

/// Validates a job, and returns the text to print if the job is valid.
fn check(job: &JobArgs) -> Result<String> {
    job.read_job()?.pipeline()?;
    let path = job.path.display();
    Ok(format!("{path} has no mistakes that show before it runs\n"))
}

/// Runs a job on a script. Stores the panes as the transcript if `accept` is set, and otherwise
/// compares them with the stored transcript. Returns the text to print on success.
fn test(job: &JobArgs, script: &Path, accept: bool) -> Result<String> {
    let panes = job.read_job()?.transcript(script)?;
    let transcript_path = script.with_extension("txt");
    let name = transcript_path.display();
    let io_error = |error| Error::from(error).context(&name);

    // A script whose own name ends in `.txt` must not be overwritten.
    if accept && transcript_path != script {
        fs::write(&transcript_path, &panes).map_err(io_error)?;
        return Ok(format!("{panes}stored in {name}\n"));
    }

    let help = "if these panes are right, store them with --accept";
    let stored = match fs::read_to_string(&transcript_path) {
        Ok(stored) => stored.replace("\r\n", "\n"),
        Err(_) if !transcript_path.exists() => {
            let cause = format!("there is no transcript {name} yet\n{}", panes.trim_end());
            return Err(Error::failed(cause).help(help));
        }
        Err(error) => return Err(io_error(error)),
    };
    if stored == panes {
        return Ok(format!("the panes match {name}\n"));
    }
    let diff = similar::TextDiff::from_lines(&stored, &panes)
        .unified_diff()
        .header("stored", "now")
        .to_string();
    let cause = format!("the panes differ from {name}\n{}", diff.trim_end());
    Err(Error::failed(cause).help(help))
}

impl Command {
    /// Runs the subcommand, and returns the exit status for `main`.
    pub fn run(self) -> ExitCode {
        let outcome = match self {
            Self::Run { job, mut options } => {
                match job
                    .read_job()
                    .and_then(|file| file.pipeline_for(&mut options))
                {
                    // `run_main` runs the job, and prints its own errors and summary.
                    Ok(pipeline) => return pipeline.run_main(&options),
                    Err(error) => Err(error),
                }
            }
            Self::Check(job) => check(&job),
            Self::Test {
                job,
                script,
                accept,
            } => {
                let script = script.unwrap_or_else(|| job.path.with_extension("test.yaml"));
                test(&job, &script, accept)
            }
            Self::Schema => Ok(include_str!("../schema.json").into()),
        };
        // Write errors are ignored, because a reader such as `head` may have closed the pipe.
        match outcome {
            Ok(text) => {
                _ = write!(stdout(), "{text}");
                ExitCode::SUCCESS
            }
            Err(error) => {
                _ = writeln!(stderr(), "error: {error}");
                ExitCode::FAILURE
            }
        }
    }
}

/// Parses the command line and runs its [`Command`]. Job files can then use every reader, writer
/// and transform that the calling crate has registered.
pub fn main() -> ExitCode {
    Program::parse().command.run()
}
