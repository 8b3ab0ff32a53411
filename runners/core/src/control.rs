//! What a job can be told from outside. It bypasses the queues.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::channel::oneshot;
use futures::task::AtomicWaker;
use panewise_sdk::{Error, Result};
use tokio::sync::Notify;

use crate::status::{JobStatus, SharedStatus};
use crate::sync::lock;

/// The requests that a job has been given, and its status. Clones share them. A runner obeys the
/// requests and sets the status.
#[derive(Clone, Default)]
pub struct ControlHandle(Arc<Orders>);

#[derive(Default)]
struct Orders {
    status: SharedStatus,
    stopping: Arc<AtomicBool>,
    draining: AtomicBool,
    /// The stop has taken too long, or has been insisted on.
    halted: AtomicBool,
    has_ended: AtomicBool,
    savepoints: Mutex<Vec<SavepointRequest>>,
    /// The wakers of the current attempt's tasks.
    watchers: Mutex<Vec<Arc<AtomicWaker>>>,
    stopped: Notify,
    /// Whether the coordinator has something to look at.
    bell: (Mutex<bool>, Condvar),
}

pub struct SavepointRequest {
    /// `None` is a new folder in `--savepoint-dir`.
    pub location: Option<String>,
    pub reply: oneshot::Sender<Result<()>>,
}

impl ControlHandle {
    /// What the job is doing.
    pub fn status(&self) -> JobStatus {
        match self.0.status.get() {
            status if status.has_ended() => status,
            _ if self.is_stopping() => JobStatus::Stopping,
            JobStatus::Running if self.is_draining() => JobStatus::Draining,
            status => status,
        }
    }

    /// Waits until the job has restored its state and its views, and takes input. It returns an error if the job has failed.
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

    /// The flag that is set when the job is told to stop.
    pub fn stopping(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.0.stopping)
    }

    /// Ends the job as soon as it has processed what the host program has fed it. Open windows do not fire.
    ///
    /// With `--checkpoint-dir` it first takes a checkpoint and commits its output, and can be resumed from there.
    /// Without, what waits to be published is thrown away.
    pub fn stop(&self) {
        self.0.stopping.store(true, SeqCst);
        self.0.stopped.notify_one();
        self.ring();
    }

    /// Stops reading, as if every input ended here. All windows fire, and the job succeeds and is finished.
    ///
    /// What the host program has fed it is processed first.
    pub fn drain(&self) {
        self.0.draining.store(true, SeqCst);
        self.wake_tasks();
    }

    /// Takes a checkpoint, commits its output, and copies it to a new path or URL, while the job goes on.
    /// The request is made at once, so it can be followed by [`stop`](Self::stop) before it is awaited.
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

    pub fn request_savepoint(&self, location: Option<String>) -> oneshot::Receiver<Result<()>> {
        let ((reply, outcome), mut requests) = (oneshot::channel(), lock(&self.0.savepoints));
        if !self.0.has_ended.load(SeqCst) {
            requests.push(SavepointRequest { location, reply });
        }
        self.ring();
        outcome
    }

    pub fn take_savepoint_requests(&self) -> Vec<SavepointRequest> {
        std::mem::take(&mut lock(&self.0.savepoints))
    }

    /// Stops the tasks where they are, without a checkpoint.
    pub fn halt(&self) {
        self.0.halted.store(true, SeqCst);
        self.stop();
        self.wake_tasks();
    }

    pub fn end(&self) {
        self.0.has_ended.store(true, SeqCst);
        self.take_savepoint_requests();
    }

    pub fn has_ended(&self) -> bool {
        self.0.has_ended.load(SeqCst)
    }

    pub fn is_stopping(&self) -> bool {
        self.0.stopping.load(SeqCst)
    }

    pub fn is_draining(&self) -> bool {
        self.0.draining.load(SeqCst)
    }

    pub fn is_halted(&self) -> bool {
        self.0.halted.load(SeqCst)
    }

    /// Ends at each call of `stop` or `halt`.
    pub async fn stopped(&self) {
        self.0.stopped.notified().await;
    }

    pub(crate) fn watchers(&self) -> MutexGuard<'_, Vec<Arc<AtomicWaker>>> {
        lock(&self.0.watchers)
    }

    pub fn wake_tasks(&self) {
        self.watchers().iter().for_each(|watcher| watcher.wake());
    }

    pub fn ring(&self) {
        *lock(&self.0.bell.0) = true;
        self.0.bell.1.notify_one();
    }

    /// Blocks until the bell has rung, or for `limit`.
    pub fn wait(&self, limit: Duration) {
        let waited = self
            .0
            .bell
            .1
            .wait_timeout_while(lock(&self.0.bell.0), limit, |rung| !*rung);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
