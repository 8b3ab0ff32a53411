//! The flags that choose and tune a runner.
//!
//! A *worker* is one parallel instance of a stage (a chain of steps between two shuffles). On a
//! cluster, each worker is a process. A *batch* is a group of elements that moves between steps as
//! a unit, like a Beam bundle. A *job file* is a pipeline written in YAML. The *fused plan* is the
//! pipeline's steps, divided into stages.

mod checkpoints;
mod runner_flags;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
use panewise_sdk::{Error, KEY_GROUPS, Result};

pub use checkpoints::CheckpointOptions;
pub use runner_flags::{RunnerFlags, RunnerOptions};

/// The heading of these flags in `--help`.
const HEADING: &str = "Run options";
const DEFAULT_BATCH_SIZE: usize = 4096;
const DEFAULT_BUFFER: usize = 16;

/// The size that is assumed for an element, to decide how many fit in memory.
const ASSUMED_ELEMENT_BYTES: u64 = 256;
/// The least memory that is allowed for the batches in flight between workers, however low the
/// memory limit is.
const MIN_BYTES_IN_FLIGHT: u64 = 16 << 20;

/// The options that say how to run a pipeline. None of them changes the result.
///
/// Add them to a program's own arguments with `#[command(flatten)]`, read them with
/// [`Self::from_args`], or build them in code:
///
/// ```
/// # use panewise::prelude::*;
/// let options = RunOptions::default().with_runner("streaming").with_parallelism(4);
/// ```
#[derive(Args, Clone, Debug, PartialEq, Eq)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct RunOptions {
    /// The runner: direct, microbatch, streaming or the name of a cluster runner (by default
    /// microbatch for bounded input, otherwise streaming)
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    pub runner: Option<String>,

    /// The number of workers, from 1 to 128 (by default one for each core, 1 on the direct runner,
    /// or the cluster's default)
    #[arg(long, value_name = "N", help_heading = HEADING)]
    pub parallelism: Option<usize>,

    /// The maximum number of elements in a batch
    #[arg(long, value_name = "N", default_value_t = DEFAULT_BATCH_SIZE, help_heading = HEADING)]
    pub batch_size: usize,

    /// How long a source on the microbatch runner waits before it emits a batch that is not full
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = humantime::parse_duration, help_heading = HEADING)]
    pub batch_interval: Duration,

    /// How many batches may queue between two workers before the sender waits
    #[arg(long, value_name = "N", default_value_t = DEFAULT_BUFFER, help_heading = HEADING)]
    pub buffer: usize,

    /// The memory limit above which state is spilled to disk, such as 4GiB (by default three
    /// quarters of the machine's or container's memory, or 1GiB for each worker on a cluster). A
    /// low limit also means smaller batches and fewer threads
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = HEADING)]
    pub memory_limit: Option<u64>,

    /// The folder for spilled state (by default the folder for temporary files)
    #[arg(long, value_name = "DIR", help_heading = HEADING)]
    pub spill_dir: Option<PathBuf>,

    /// The job's name on the web page and on a cluster (by default the name of the program or the
    /// job file)
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    pub job_name: Option<String>,

    /// Serve a web page and /metrics, at a port or HOST:PORT. The page's token is printed, or is
    /// read from the variable PANEWISE_UI_TOKEN, which an address other than loopback requires
    #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "127.0.0.1:8090", help_heading = HEADING)]
    pub ui: Option<String>,

    /// Print the fused plan, and do not run it
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, require_equals = true, default_missing_value = "text", help_heading = HEADING)]
    pub explain: Option<Explain>,

    /// Checkpoints, savepoints, restarts and guarantees.
    #[command(flatten)]
    pub checkpoints: CheckpointOptions,

    /// The options that belong to one runner, such as the address of a cluster.
    #[command(flatten)]
    pub runner_options: RunnerOptions,

    /// How a cluster runs the program again, as its workers.
    #[arg(skip)]
    pub workers: WorkerOptions,
}

/// The part of [`RunOptions`] that says how a cluster runs the program as its workers. Local
/// runners ignore it.
///
/// Each worker runs `main` until it reaches the call that starts the job. A program may start
/// several cluster jobs, and a worker normally skips those before its own. If `arguments` or
/// `payload` is set, a worker skips none, and runs the first cluster job that it reaches.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// The workers' command line, in place of this process's.
    pub arguments: Option<Vec<String>>,
    /// Any bytes that the submitting program wants to pass to the workers, which read them with
    /// [`worker_payload`](crate::worker_process::worker_payload).
    pub payload: Option<Vec<u8>>,
    /// Whether the job's state is known to be tiny, so that the cluster need not open a database,
    /// such as RocksDB, for that state.
    pub has_small_state: bool,
}

/// Leaves out the arguments and the payload, since they may hold passwords.
impl std::fmt::Debug for WorkerOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WorkerOptions").finish_non_exhaustive()
    }
}

/// Parses a size in bytes. A number without a unit is rejected, since the user is more likely to
/// mean megabytes than bytes.
fn parse_size(text: &str) -> Result<u64, String> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) if text.ends_with(char::is_alphabetic) => Ok(size.as_u64()),
        _ => Err("give a number and a unit, such as 512MiB or 4GB".into()),
    }
}

/// Fails if the value of a numeric flag is outside `range`.
fn check_range(flag: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let help = format!("give a number from {} to {}", range.start(), range.end());
    Err(Error::refused("invalid_option", format_args!("--{flag} cannot be {value}")).help(help))
}

// The command line of a program that has no arguments of its own. A doc comment here would appear
// in `--help`.
#[derive(Parser)]
struct OnlyRunOptions {
    #[command(flatten)]
    options: RunOptions,
}

impl Default for RunOptions {
    fn default() -> Self {
        OnlyRunOptions::parse_from([""]).options
    }
}

impl RunOptions {
    /// Reads the command line of a program that has no arguments of its own. For an invalid command
    /// line, or for `--help`, prints the usage and exits.
    pub fn from_args() -> Self {
        OnlyRunOptions::parse().options
    }

    /// Sets [`runner`](Self::runner).
    #[must_use]
    pub fn with_runner(self, name: impl Into<String>) -> Self {
        Self {
            runner: Some(name.into()),
            ..self
        }
    }

    /// Sets [`parallelism`](Self::parallelism).
    #[must_use]
    pub fn with_parallelism(self, workers: usize) -> Self {
        Self {
            parallelism: Some(workers),
            ..self
        }
    }

    /// Lowers `buffer` and then `batch_size`, until the batches in flight between `workers` workers
    /// take an eighth of `memory_limit`. Does nothing without a memory limit, and does not lower an
    /// option that the user has changed from its default.
    pub(crate) fn fit_batches_in_memory(&mut self, workers: usize) {
        let Some(limit) = self.memory_limit else {
            return;
        };
        let bytes = (limit / 8).max(MIN_BYTES_IN_FLIGHT) / workers.max(1) as u64;
        let elements = usize::try_from(bytes / ASSUMED_ELEMENT_BYTES).unwrap_or(usize::MAX);
        // Besides the batches in its queues, a worker holds two batches that it is processing.
        if self.buffer == DEFAULT_BUFFER {
            self.buffer = (elements / self.batch_size.max(1))
                .saturating_sub(2)
                .clamp(2, DEFAULT_BUFFER);
        }
        if self.batch_size == DEFAULT_BATCH_SIZE {
            self.batch_size = (elements / (self.buffer + 2)).clamp(256, DEFAULT_BATCH_SIZE);
        }
    }

    /// Sets [`batch_size`](Self::batch_size).
    #[must_use]
    pub fn with_batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Sets [`batch_interval`](Self::batch_interval).
    #[must_use]
    pub fn with_batch_interval(self, batch_interval: Duration) -> Self {
        Self {
            batch_interval,
            ..self
        }
    }

    /// Sets [`buffer`](Self::buffer).
    #[must_use]
    pub fn with_buffer(self, buffer: usize) -> Self {
        Self { buffer, ..self }
    }

    /// Sets [`memory_limit`](Self::memory_limit), in bytes.
    #[must_use]
    pub fn with_memory_limit(self, bytes: u64) -> Self {
        Self {
            memory_limit: Some(bytes),
            ..self
        }
    }

    /// Sets [`spill_dir`](Self::spill_dir).
    #[must_use]
    pub fn with_spill_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            spill_dir: Some(folder.into()),
            ..self
        }
    }

    /// Sets [`job_name`](Self::job_name).
    #[must_use]
    pub fn with_job_name(self, name: impl Into<String>) -> Self {
        Self {
            job_name: Some(name.into()),
            ..self
        }
    }

    /// Sets [`ui`](Self::ui). With the port 0, the job's [report](crate::report::Report::page) has
    /// the port that was chosen.
    #[must_use]
    pub fn with_ui(self, address: impl Into<String>) -> Self {
        Self {
            ui: Some(address.into()),
            ..self
        }
    }

    /// Returns [`job_name`](Self::job_name), or else the name of this program.
    pub fn display_name(&self) -> String {
        let program_name = || {
            let path = std::env::current_exe().ok()?;
            Some(path.file_stem()?.to_string_lossy().into())
        };
        self.job_name
            .clone()
            .or_else(program_name)
            .unwrap_or_default()
    }

    /// Returns an error that lists every invalid option. `is_durable` says whether the job has
    /// checkpoints.
    pub(crate) fn validate(&self, is_durable: bool) -> Result<()> {
        let mut errors = Vec::new();
        errors.extend(
            check_range("parallelism", self.parallelism.unwrap_or(1), 1..=KEY_GROUPS).err(),
        );
        errors.extend(check_range("batch-size", self.batch_size, 1..=1 << 24).err());
        errors.extend(check_range("buffer", self.buffer, 1..=1 << 16).err());
        if let Some(path) = &self.spill_dir
            && path.is_file()
        {
            let cause = format!("--spill-dir {} is a file", path.display());
            errors.push(Error::refused("invalid_option", cause).help("name a folder"));
        }
        errors.extend(self.checkpoints.validation_errors(is_durable));
        errors.extend(
            self.runner_options
                .check_unused(self.runner.as_deref())
                .err(),
        );
        Error::all(errors)
    }
}

/// The format in which [`Plan::explain`](crate::plan::Plan::explain) writes a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Explain {
    /// A list of stages and their steps
    Text,
    /// A graph in the DOT language, for Graphviz
    Dot,
    /// An SVG image
    Svg,
}
