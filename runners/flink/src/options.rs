//! The flags that send a job to a Flink cluster.

use std::path::PathBuf;

use clap::Args;
use panewise_runner::options::{RunOptions, RunnerFlags};
use panewise_runner::plan::Submission;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

/// The value of `--runner` that chooses Flink.
const RUNNER_NAME: &str = "flink";
/// The heading of these flags in `--help`.
const HEADING: &str = "Flink";

/// The runner `flink`, with its options.
#[derive(Args, Default, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Flink {
    /// The address of the cluster's web interface, such as http://localhost:8081
    #[allow(rustdoc::bare_urls)]
    #[arg(id = "flink_url", long = "flink-url", value_name = "URL", help_heading = HEADING)]
    pub(crate) url: Option<String>,

    /// Exit as soon as the job is submitted, and leave the job running on the cluster
    #[arg(id = "flink_detach", long = "flink-detach", help_heading = HEADING)]
    pub(crate) detach: bool,

    /// Write the job's jar to this file, for `flink run` or the Kubernetes operator, instead of
    /// submitting it
    #[arg(id = "flink_jar", long = "flink-jar", value_name = "FILE", help_heading = HEADING)]
    pub(crate) jar: Option<PathBuf>,

    /// Send this build of the program instead, if the cluster has a different operating system,
    /// processor or C library
    #[arg(id = "flink_binary", long = "flink-binary", value_name = "FILE", help_heading = HEADING)]
    pub(crate) binary: Option<PathBuf>,

    /// Set one of Flink's own options for this job. Flink's web interface shows the value
    #[arg(id = "flink_conf", long = "flink-conf", value_name = "KEY=VALUE", help_heading = HEADING)]
    #[arg(value_parser = parse_key_value)]
    pub(crate) conf: Vec<(String, String)>,
}

inventory::submit!(RunnerFlags::of::<Flink>(RUNNER_NAME));

/// Splits a value of `--flink-conf` into its key and its value.
fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

impl Flink {
    /// Returns whether the job is only packed, is submitted and left, or is submitted and watched
    /// until it ends.
    pub(crate) fn submission(&self) -> Submission {
        if self.jar.is_some() {
            Submission::PackageOnly
        } else if self.detach {
            Submission::Detached
        } else {
            Submission::Attached
        }
    }

    /// Returns the path of the executable that the job's processes on the cluster run.
    pub(crate) fn program(&self) -> Result<PathBuf> {
        match &self.binary {
            Some(binary) => Ok(binary.clone()),
            None => Ok(std::env::current_exe()?),
        }
    }

    /// Fails unless the options name exactly one destination for the job.
    pub(crate) fn check_destination(&self, options: &RunOptions) -> Result<()> {
        let invalid = |cause, help| Err(Error::refused("invalid_option", cause).help(help));
        match (&self.url, &self.jar) {
            // `--explain` only prints the job's plan, and so needs no destination.
            (None, None) if options.explain.is_none() => invalid(
                "--runner flink has no cluster to submit the job to",
                "give --flink-url URL, or --flink-jar FILE",
            ),
            (Some(_), Some(_)) => invalid(
                "--flink-jar submits nothing to --flink-url",
                "give only one of them",
            ),
            _ => Ok(()),
        }
    }
}

/// An extension of [`RunOptions`] that chooses Flink in code. The prelude includes this trait.
pub trait FlinkRunOptions {
    /// Chooses the runner `flink`, and sets the address of the cluster's web interface, as
    /// `--flink-url` does.
    #[must_use]
    fn with_flink(self, url: impl Into<String>) -> Self;
}

impl FlinkRunOptions for RunOptions {
    fn with_flink(mut self, url: impl Into<String>) -> Self {
        self.runner_options.set(RUNNER_NAME, "url", url.into());
        self.with_runner(RUNNER_NAME)
    }
}
