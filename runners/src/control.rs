//! The switches of a running job, which its tasks watch and which bypass their queues.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::task::AtomicWaker;
use panewise_sdk::Error;
use tokio::sync::Notify;

/// Stops or drains a job from anywhere. See [`Job::control`](crate::Job::control).
#[derive(Clone, Default)]
pub struct JobControl(Arc<Switches>);

#[derive(Default)]
struct Switches {
    stopping: AtomicBool,
    draining: AtomicBool,
    /// The tasks that have done all their work.
    finished: AtomicUsize,
    failure: Mutex<Option<Error>>,
    watchers: Mutex<Vec<Arc<AtomicWaker>>>,
    stopped: Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl JobControl {
    /// Ends the job as soon as it can. Open windows do not fire, and no output file is published.
    pub fn stop(&self) {
        self.0.stopping.store(true, SeqCst);
        self.0.stopped.notify_one();
        self.wake_all();
    }

    /// Stops reading, as if every input ended here. All windows fire, and the job succeeds.
    ///
    /// A stream that the host program feeds first gives what it has queued, up to about a million items and
    /// with a quarter of a second's wait. To be sure of every item, close its sender instead.
    pub fn drain(&self) {
        self.0.draining.store(true, SeqCst);
        self.wake_all();
    }

    fn wake_all(&self) {
        lock(&self.0.watchers).iter().for_each(|watcher| watcher.wake());
    }

    /// Stops the job. Only its first failure is kept, since the others follow from that one.
    pub(crate) fn fail(&self, error: Error) {
        lock(&self.0.failure).get_or_insert(error);
        self.stop();
    }

    pub(crate) fn take_failure(&self) -> Option<Error> {
        lock(&self.0.failure).take()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.0.stopping.load(SeqCst)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.0.draining.load(SeqCst)
    }

    pub(crate) async fn stopped(&self) {
        self.0.stopped.notified().await;
    }

    /// A waker for a new task, which is woken when a switch is thrown.
    pub(crate) fn enrol(&self) -> Arc<AtomicWaker> {
        let watcher = Arc::default();
        lock(&self.0.watchers).push(Arc::clone(&watcher));
        watcher
    }

    pub(crate) fn task_finished(&self) {
        self.0.finished.fetch_add(1, SeqCst);
    }

    pub(crate) fn finished_tasks(&self) -> usize {
        self.0.finished.load(SeqCst)
    }
}
