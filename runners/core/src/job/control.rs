//! The handle with which an application controls its job from another thread or task.

use panewise_sdk::Result;

use crate::control::ControlHandle;
use crate::status::JobStatus;

/// Reads a job's status, stops or drains the job, or takes a savepoint, from any thread. See
/// [`Job::control`](super::Job::control).
#[derive(Clone, Default)]
pub struct JobControl(pub(super) ControlHandle);

impl JobControl {
    /// Returns what the job is doing.
    pub fn status(&self) -> JobStatus {
        self.0.status()
    }

    /// Waits until the job has restored its state and is ready for input. The restored state
    /// includes the job's live views, which are in-memory tables of current results that the
    /// application queries while the job runs. Returns an error if the job has failed.
    pub fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.0.ready()
    }

    /// Ends the job as soon as it has processed the elements that the application has already sent
    /// to its sources. Open windows do not fire.
    ///
    /// With `--checkpoint-dir` the job first takes a checkpoint and commits its output, and can be
    /// resumed from there. Without checkpoints, output that waits to be published is thrown away.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Stops reading, as if every input ended here. All windows fire, and the job finishes for
    /// good.
    ///
    /// The elements that the application has already sent to the job's sources are processed first.
    pub fn drain(&self) {
        self.0.drain();
    }

    /// Takes a checkpoint, commits its output, and copies the checkpoint to a new path or URL,
    /// while the job goes on. The request is made at once, so [`stop`](Self::stop) may be called
    /// before the future is awaited.
    pub fn savepoint(&self, location: &str) -> impl Future<Output = Result<()>> + Send + use<> {
        self.0.savepoint(location)
    }
}
