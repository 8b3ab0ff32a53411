//! The requests that a job can be given from outside: stop, drain, halt and savepoint. They bypass
//! the tasks' queues.
//!
//! To *stop* a job is to end it with its windows open, after a last checkpoint if the job takes
//! checkpoints. To *halt* a job is to stop its tasks at once, without a last checkpoint. To *drain*
//! a job is to end its sources, fire every window and finish for good.
//!
//! A *task* is one running instance of a stage (a chain of steps between two shuffles). An
//! *attempt* is one run of the job, from a start or a restore until the job ends or fails. The
//! *coordinator*, or *driver*, is the thread that calls `wait`. In a local job, that thread takes
//! the checkpoints.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::channel::oneshot;
use futures::task::AtomicWaker;
use panewise_sdk::{Error, Result};
use tokio::sync::Notify;

use crate::status::{JobStatus, SharedStatus};
use crate::sync::lock;

/// The requests that a job has been given, and its status. Clones share the requests and the
/// status. The runner that executes the job obeys the requests and sets the status.
#[derive(Clone, Default)]
pub struct ControlHandle(Arc<ControlState>);

/// The state that the clones of a [`ControlHandle`] share.
#[derive(Default)]
struct ControlState {
    status: SharedStatus,
    stopping: Arc<AtomicBool>,
    draining: AtomicBool,
    /// Whether the job must stop without a checkpoint, because a stop has timed out or has been
    /// requested twice.
    halted: AtomicBool,
    has_ended: AtomicBool,
    /// The requests for savepoints that the runner has not taken yet.
    savepoints: Mutex<Vec<SavepointRequest>>,
    /// The wakers of the current attempt's tasks.
    task_wakers: Mutex<Vec<Arc<AtomicWaker>>>,
    /// The notification that each request to stop or halt sends.
    stopped: Notify,
    /// Whether the coordinator has been woken since it last waited.
    has_event: Mutex<bool>,
    /// Wakes the coordinator when `has_event` is set.
    event_signal: Condvar,
}

/// A request for a savepoint, which the runner serves.
pub struct SavepointRequest {
    /// The path or URL of the savepoint. `None` means a new folder in `--savepoint-dir`.
    pub location: Option<String>,
    /// The channel on which the runner reports whether the savepoint was written.
    pub reply: oneshot::Sender<Result<()>>,
}

impl ControlHandle {
    /// Returns what the job is doing.
    pub fn status(&self) -> JobStatus {
        match self.0.status.get() {
            status if status.has_ended() => status,
            _ if self.is_stopping() => JobStatus::Stopping,
            JobStatus::Running if self.is_draining() => JobStatus::Draining,
            status => status,
        }
    }

    /// Waits until the job has restored its state and is ready for input. The restored state
    /// includes the job's live views, which are in-memory tables of current results that the
    /// application queries while the job runs. Returns an error if the job has failed.
    pub fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let status = self.0.status.clone();
        async move {
            match status.started().await {
                JobStatus::Failed(error) => Err(Error::failed(error)),
                _ => Ok(()),
            }
        }
    }

    /// Sets the status that the job reports, unless the job has ended.
    pub fn set_status(&self, status: JobStatus) {
        self.0.status.set(status);
    }

    /// Returns the flag that is set when the job is told to stop.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.0.stopping)
    }

    /// Ends the job as soon as it has processed the elements that the application has already sent
    /// to its sources. Open windows do not fire.
    ///
    /// With `--checkpoint-dir`, the job first takes a checkpoint and commits its output, and can be
    /// resumed from there. Without checkpoints, output that waits to be published is discarded.
    pub fn stop(&self) {
        self.0.stopping.store(true, SeqCst);
        self.0.stopped.notify_one();
        self.wake_coordinator();
    }

    /// Stops reading, as if every input ended here. All windows fire, and the job succeeds and is
    /// finished.
    ///
    /// The elements that the application has already sent to the job's sources are processed first.
    pub fn drain(&self) {
        self.0.draining.store(true, SeqCst);
        self.wake_tasks();
    }

    /// Takes a checkpoint, commits its output, and copies the checkpoint to a new path or URL,
    /// while the job goes on. The request is made at once, so [`stop`](Self::stop) may be called
    /// before the future is awaited.
    pub fn savepoint(&self, location: &str) -> impl Future<Output = Result<()>> + Send + use<> {
        let outcome = self.request_savepoint(Some(location.into()));
        async {
            outcome.await.unwrap_or_else(|_| {
                Err(Error::failed(
                    "the job ended or failed before the savepoint was taken",
                ))
            })
        }
    }

    /// Queues a request for a savepoint, and returns the channel for its result. The channel is
    /// closed at once if the job has ended.
    pub fn request_savepoint(&self, location: Option<String>) -> oneshot::Receiver<Result<()>> {
        let (reply, outcome) = oneshot::channel();
        let mut requests = lock(&self.0.savepoints);
        if !self.0.has_ended.load(SeqCst) {
            requests.push(SavepointRequest { location, reply });
        }
        self.wake_coordinator();
        outcome
    }

    /// Removes and returns the queued requests for savepoints.
    pub fn take_savepoint_requests(&self) -> Vec<SavepointRequest> {
        std::mem::take(&mut lock(&self.0.savepoints))
    }

    /// Stops the tasks where they are, without a checkpoint.
    pub fn halt(&self) {
        self.0.halted.store(true, SeqCst);
        self.stop();
        self.wake_tasks();
    }

    /// Marks the job as ended, which fails all queued and later requests for savepoints.
    pub fn mark_ended(&self) {
        self.0.has_ended.store(true, SeqCst);
        self.take_savepoint_requests();
    }

    /// Returns whether the job has been marked as ended.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended.load(SeqCst)
    }

    /// Returns whether the job has been told to stop or halt.
    pub fn is_stopping(&self) -> bool {
        self.0.stopping.load(SeqCst)
    }

    /// Returns whether the job has been told to drain.
    pub fn is_draining(&self) -> bool {
        self.0.draining.load(SeqCst)
    }

    /// Returns whether the job has been told to stop without a checkpoint.
    pub fn is_halted(&self) -> bool {
        self.0.halted.load(SeqCst)
    }

    /// Waits for a call of `stop` or `halt`. A call that was made while nothing waited counts too.
    pub(crate) async fn stopped(&self) {
        self.0.stopped.notified().await;
    }

    /// Locks the list of the wakers of the current attempt's tasks.
    pub(crate) fn task_wakers(&self) -> MutexGuard<'_, Vec<Arc<AtomicWaker>>> {
        lock(&self.0.task_wakers)
    }

    /// Wakes every task of the current attempt.
    pub fn wake_tasks(&self) {
        for waker in self.task_wakers().iter() {
            waker.wake();
        }
    }

    /// Wakes the coordinator from [`wait`](Self::wait). If the coordinator is not waiting, its next
    /// wait returns at once.
    pub fn wake_coordinator(&self) {
        *lock(&self.0.has_event) = true;
        self.0.event_signal.notify_one();
    }

    /// Blocks until the coordinator is woken, or for `limit` at most.
    pub fn wait(&self, limit: Duration) {
        let (mut has_event, _) = self
            .0
            .event_signal
            .wait_timeout_while(lock(&self.0.has_event), limit, |has_event| !*has_event)
            .unwrap_or_else(PoisonError::into_inner);
        *has_event = false;
    }
}
