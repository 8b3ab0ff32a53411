//! Where a job is in its life.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ending {
    /// It has not ended yet.
    Running,
    /// Its inputs ended, and its outputs are complete.
    Completed,
    /// It was drained. Its outputs are published, and are complete for the input that it read.
    Drained,
    /// It was stopped, with its windows open. It can be resumed if it has checkpoints, and if not, what
    /// waited to be published was thrown away.
    Stopped,
    /// Its checkpoints show that an earlier run completed or drained it, so this one did nothing.
    AlreadyFinished,
    /// The reader of its only output went away, as `head` does.
    OutputClosed,
    /// It was left to a cluster, or written as a jar, so nothing is known of its result.
    Detached,
    /// It has failed. Only [`Job::report`](crate::job::Job::report) says so, since waiting for the job gives the error.
    Failed,
    /// Its plan was printed, and it was not run.
    Explained,
}

/// What a job is doing. See [`Job::status`](crate::job::Job::status).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobStatus {
    /// It is loading its checkpoint, or preparing its sinks.
    #[default]
    Starting,
    /// It has its state, and takes input.
    Running,
    /// It has failed, and is going back to its latest checkpoint.
    Restarting,
    /// It has been told to drain.
    Draining,
    /// It has been told to stop.
    Stopping,
    /// It has ended without a failure.
    Ended(Ending),
    /// It has ended with an error, whose text this is.
    Failed(String),
}

impl JobStatus {
    /// Whether the job has ended, in whatever way.
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Failed(_))
    }
}

/// One word, which quotes none of the user's data.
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

/// The status as the runner reports it, without what the job has been told. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct SharedStatus(Arc<watch::Sender<JobStatus>>);

impl SharedStatus {
    pub(crate) fn get(&self) -> JobStatus {
        self.0.borrow().clone()
    }

    /// Sets it, unless the job has ended. A thread that was left behind may still report.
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
