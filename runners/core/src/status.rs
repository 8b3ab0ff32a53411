//! The status of a job, and the ways in which a job can end.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ending {
    /// The job has not ended yet.
    Running,
    /// The job's inputs ended, and its outputs are complete.
    Completed,
    /// The job was drained: it stopped reading, and fired every window. Its outputs are published,
    /// and are complete for the input that it read.
    Drained,
    /// The job was stopped with its windows open. A job with checkpoints can be resumed. A job
    /// without them has discarded the output that was waiting to be published.
    Stopped,
    /// The checkpoints show that an earlier run completed or drained the job, so this run did
    /// nothing.
    AlreadyFinished,
    /// The reader of the job's only output closed the pipe, as `head` does.
    OutputClosed,
    /// The job was submitted to a cluster without waiting for it, or was only packed into a jar, so
    /// its result is unknown.
    Detached,
    /// The job has failed. Only [`Job::report`](crate::job::Job::report) gives this value, since
    /// waiting for the job returns the error.
    Failed,
    /// The job's plan was printed, and the job was not run.
    Explained,
    /// The job has read all the input that was new since its last run, and has stopped with a
    /// checkpoint and with its windows open.
    CaughtUp,
}

/// What a job is doing. See [`Job::status`](crate::job::Job::status).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobStatus {
    /// The job is loading its checkpoint, or preparing its sinks.
    #[default]
    Starting,
    /// The job has restored its state, and is ready for input.
    Running,
    /// The job has failed, and is restarting from its latest checkpoint.
    Restarting,
    /// The job has been told to drain: to stop reading, fire every window and finish for good.
    Draining,
    /// The job has been told to stop, with its windows open.
    Stopping,
    /// The job has ended without a failure.
    Ended(Ending),
    /// The job has ended with the error that has this text.
    Failed(String),
}

impl JobStatus {
    /// Returns whether the job has ended, with or without a failure.
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Failed(_))
    }
}

/// Writes one word, which quotes none of the user's data.
impl fmt::Display for JobStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Restarting => "restarting",
            Self::Draining => "draining",
            Self::Stopping => "stopping",
            Self::Ended(_) => "ended",
            Self::Failed(_) => "failed",
        })
    }
}

/// The status that the runner reports, which does not reflect requests to stop or drain. Clones
/// share one status.
#[derive(Clone, Default)]
pub(crate) struct SharedStatus(Arc<watch::Sender<JobStatus>>);

impl SharedStatus {
    pub(crate) fn get(&self) -> JobStatus {
        self.0.borrow().clone()
    }

    /// Sets the status, unless the job has ended. A thread that did not stop in time may still try
    /// to set a status after the job's end.
    pub(crate) fn set(&self, status: JobStatus) {
        self.0.send_modify(|current| {
            if !current.has_ended() {
                *current = status;
            }
        });
    }

    /// Waits until the job runs or has ended, and returns that status.
    pub(crate) async fn started(&self) -> JobStatus {
        let mut statuses = self.0.subscribe();
        _ = statuses
            .wait_for(|status| !matches!(status, JobStatus::Starting | JobStatus::Restarting))
            .await;
        self.get()
    }
}
