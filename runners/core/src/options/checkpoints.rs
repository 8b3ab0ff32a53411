//! The flags that make a job durable.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use humantime::parse_duration;
use panewise_sdk::Error;
use panewise_sdk::checkpoint::Guarantee;

use super::RunOptions;

const HEADING: &str = "Checkpoints";

/// The part of [`RunOptions`] that concerns crashes and upgrades. A place is a path or an object store's URL.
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
    /// Where to keep checkpoints. The same command, run again, resumes from the latest
    #[arg(long, value_name = "PLACE", help_heading = HEADING)]
    pub checkpoint_dir: Option<String>,

    /// How often to take one, and so how often exactly-once output appears
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration, help_heading = HEADING)]
    pub checkpoint_interval: Duration,

    /// How often an element is written if the job crashes. The weaker two give earlier output
    #[arg(long, value_name = "NAME", default_value = "exactly-once", value_parser = guarantees(), help_heading = HEADING)]
    pub guarantee: Guarantee,

    /// How many times to go back to the latest checkpoint after a failure
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = HEADING)]
    pub restarts: u32,

    /// The wait before the first restart. It doubles with each, up to a minute
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration, help_heading = HEADING)]
    pub restart_delay: Duration,

    /// How long a job that is told to stop may take over its last checkpoint
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = parse_duration, help_heading = HEADING)]
    pub stop_timeout: Duration,

    /// Where to write a savepoint when the job is stopped, and on SIGUSR1
    #[arg(long, value_name = "PLACE", help_heading = HEADING)]
    pub savepoint_dir: Option<String>,

    /// Start from this savepoint or manifest, unless the checkpoints already descend from it
    #[arg(long, value_name = "PLACE", help_heading = HEADING)]
    pub from_savepoint: Option<String>,

    /// Start even if that repeats output that has been published
    #[arg(long, help_heading = HEADING)]
    pub allow_duplicates: bool,

    /// Go on even if unread input, or output that was committed, has gone
    #[arg(long, help_heading = HEADING)]
    pub allow_data_loss: bool,

    /// Throw away the stored state of this step or composite, once
    #[arg(long, value_name = "STEP", help_heading = HEADING)]
    pub drop_state: Vec<String>,

    /// Give the stored state of OLD to the step NEW, or to OLD in spite of a doubt, once
    #[arg(long, value_name = "OLD[=NEW]", help_heading = HEADING)]
    pub keep_state: Vec<String>,
}

fn guarantees() -> impl TypedValueParser<Value = Guarantee> {
    PossibleValuesParser::new(["exactly-once", "at-least-once", "at-most-once"]).map(|name| {
        match &*name {
            "at-least-once" => Guarantee::AtLeastOnce,
            "at-most-once" => Guarantee::AtMostOnce,
            _ => Guarantee::ExactlyOnce,
        }
    })
}

impl CheckpointOptions {
    pub(super) fn faults(&self, is_durable: bool) -> impl Iterator<Item = Error> {
        let needs_checkpoints = [
            ("restarts", self.restarts > 0),
            ("savepoint-dir", self.savepoint_dir.is_some()),
            ("from-savepoint", self.from_savepoint.is_some()),
            ("drop-state", !self.drop_state.is_empty()),
            ("keep-state", !self.keep_state.is_empty()),
        ];
        let lacking = needs_checkpoints
            .into_iter()
            .filter(move |&(_, is_given)| is_given && !is_durable);
        let lacking = lacking.map(|(flag, _)| {
            (
                format!("--{flag} needs checkpoints"),
                "give --checkpoint-dir too",
            )
        });
        let places = [
            ("checkpoint-dir", &self.checkpoint_dir),
            ("savepoint-dir", &self.savepoint_dir),
            ("from-savepoint", &self.from_savepoint),
        ];
        let empty = places
            .into_iter()
            .filter(|(_, place)| place.as_ref().is_some_and(String::is_empty));
        let empty = empty.map(|(flag, _)| (format!("--{flag} is empty"), "give a path or a URL"));
        let is_hasty = self.checkpoint_interval < Duration::from_millis(1);
        let hasty = is_hasty.then(|| {
            (
                "--checkpoint-interval is under a millisecond".into(),
                "give a longer one",
            )
        });
        lacking
            .chain(empty)
            .chain(hasty)
            .map(|(cause, help)| Error::refused("invalid_option", cause).help(help))
    }
}

impl RunOptions {
    /// Sets [`checkpoint_dir`](CheckpointOptions::checkpoint_dir).
    #[must_use]
    pub fn with_checkpoint_dir(mut self, place: impl AsRef<Path>) -> Self {
        self.checkpoints.checkpoint_dir = Some(place.as_ref().display().to_string());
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
    pub fn with_savepoint(mut self, place: impl AsRef<Path>) -> Self {
        self.checkpoints.from_savepoint = Some(place.as_ref().display().to_string());
        self
    }
}
