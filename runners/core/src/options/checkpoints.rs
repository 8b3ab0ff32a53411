//! The command-line flags for checkpoints, savepoints, restarts and delivery guarantees.
//!
//! A *manifest* is the file that describes one checkpoint. `Error::refused` makes a validation
//! error with the given code.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use humantime::parse_duration;
use panewise_sdk::Error;
use panewise_sdk::checkpoint::Guarantee;

use super::RunOptions;

/// The heading of these flags in `--help`.
const HEADING: &str = "Checkpoints";

/// The part of [`RunOptions`] that concerns crashes and upgrades. Each location is a path or an
/// object store's URL.
///
/// ```
/// # use panewise::prelude::*;
/// let mut options = RunOptions::default().with_checkpoint_dir("checkpoints").with_restarts(3);
/// options.checkpoints.drop_state.push("old totals".into());
/// ```
#[derive(Args, Clone, Debug, PartialEq, Eq)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct CheckpointOptions {
    /// Where to keep checkpoints. The same command, run again, resumes from the latest checkpoint
    #[arg(long, value_name = "PATH_OR_URL", help_heading = HEADING)]
    pub checkpoint_dir: Option<String>,

    /// How often to take a checkpoint, and so how often exactly-once output appears. Slow
    /// checkpoints and idle input lengthen the interval
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration, help_heading = HEADING)]
    pub checkpoint_interval: Duration,

    /// How many times an element is written if the job crashes. The two weaker guarantees give
    /// earlier output
    #[arg(long, value_name = "NAME", default_value = "exactly-once", value_parser = guarantee_parser(), help_heading = HEADING)]
    pub guarantee: Guarantee,

    /// How many times to restart from the latest checkpoint after a failure
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = HEADING)]
    pub restarts: u32,

    /// The delay before the first restart. The delay doubles with each restart, up to a minute
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration, help_heading = HEADING)]
    pub restart_delay: Duration,

    /// How long a job that is told to stop may spend on its last checkpoint
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = parse_duration, help_heading = HEADING)]
    pub stop_timeout: Duration,

    /// Where to write a savepoint when the job is stopped, and on SIGUSR1
    #[arg(long, value_name = "PATH_OR_URL", help_heading = HEADING)]
    pub savepoint_dir: Option<String>,

    /// Start from this savepoint or manifest, unless the job's checkpoints already descend from it
    #[arg(long, value_name = "PATH_OR_URL", help_heading = HEADING)]
    pub from_savepoint: Option<String>,

    /// Start even if the job will repeat output that it has already published
    #[arg(long, help_heading = HEADING)]
    pub allow_duplicates: bool,

    /// Continue even if unread input or committed output is missing
    #[arg(long, help_heading = HEADING)]
    pub allow_data_loss: bool,

    /// Discard the stored state of this step or composite. The flag acts only once
    #[arg(long, value_name = "STEP", help_heading = HEADING)]
    pub drop_state: Vec<String>,

    /// Give the stored state of the step OLD to the step NEW, or keep it in OLD although a check
    /// doubts that it fits. The flag acts only once
    #[arg(long, value_name = "OLD[=NEW]", help_heading = HEADING)]
    pub keep_state: Vec<String>,
}

/// Returns the parser of the value of `--guarantee`.
fn guarantee_parser() -> impl TypedValueParser<Value = Guarantee> {
    PossibleValuesParser::new(["exactly-once", "at-least-once", "at-most-once"]).map(|name| {
        match &*name {
            "at-least-once" => Guarantee::AtLeastOnce,
            "at-most-once" => Guarantee::AtMostOnce,
            _ => Guarantee::ExactlyOnce,
        }
    })
}

impl CheckpointOptions {
    /// Returns an error for each invalid option. `is_durable` says whether the job has checkpoints.
    pub(super) fn validation_errors(&self, is_durable: bool) -> Vec<Error> {
        let needs_checkpoints = [
            ("restarts", self.restarts > 0),
            ("savepoint-dir", self.savepoint_dir.is_some()),
            ("from-savepoint", self.from_savepoint.is_some()),
            ("drop-state", !self.drop_state.is_empty()),
            ("keep-state", !self.keep_state.is_empty()),
        ];
        let mut errors = Vec::new();
        let mut reject = |cause: &str, help: &str| {
            errors.push(Error::refused("invalid_option", cause).help(help));
        };
        for (flag, is_given) in needs_checkpoints {
            if is_given && !is_durable {
                reject(
                    &format!("--{flag} needs checkpoints"),
                    "give --checkpoint-dir too",
                );
            }
        }
        let locations = [
            ("checkpoint-dir", &self.checkpoint_dir),
            ("savepoint-dir", &self.savepoint_dir),
            ("from-savepoint", &self.from_savepoint),
        ];
        for (flag, location) in locations {
            if location.as_ref().is_some_and(String::is_empty) {
                reject(&format!("--{flag} is empty"), "give a path or a URL");
            }
        }
        if self.checkpoint_interval < Duration::from_millis(1) {
            reject(
                "--checkpoint-interval is under a millisecond",
                "give a longer interval",
            );
        }
        errors
    }
}

impl RunOptions {
    /// Sets [`checkpoint_dir`](CheckpointOptions::checkpoint_dir).
    #[must_use]
    pub fn with_checkpoint_dir(mut self, location: impl AsRef<Path>) -> Self {
        self.checkpoints.checkpoint_dir = Some(location.as_ref().display().to_string());
        self
    }

    /// Sets [`checkpoint_interval`](CheckpointOptions::checkpoint_interval).
    #[must_use]
    pub fn with_checkpoint_interval(mut self, interval: Duration) -> Self {
        self.checkpoints.checkpoint_interval = interval;
        self
    }

    /// Sets [`guarantee`](CheckpointOptions::guarantee).
    #[must_use]
    pub fn with_guarantee(mut self, guarantee: Guarantee) -> Self {
        self.checkpoints.guarantee = guarantee;
        self
    }

    /// Sets [`restarts`](CheckpointOptions::restarts).
    #[must_use]
    pub fn with_restarts(mut self, restarts: u32) -> Self {
        self.checkpoints.restarts = restarts;
        self
    }

    /// Sets [`from_savepoint`](CheckpointOptions::from_savepoint).
    #[must_use]
    pub fn with_savepoint(mut self, location: impl AsRef<Path>) -> Self {
        self.checkpoints.from_savepoint = Some(location.as_ref().display().to_string());
        self
    }
}
