//! What passes between the coordinator and the tasks of one attempt. It bypasses the queues.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use panewise_sdk::checkpoint::Barrier;
use panewise_sdk::{Error, Result};

use crate::control::ControlHandle;
use crate::stage::StageSnapshot;
use crate::sync::lock;

#[derive(Default)]
pub struct JobSignals {
    pub control: ControlHandle,
    halted: AtomicBool,
    /// Whether the runner has returned, so that no task is left.
    has_returned: AtomicBool,
    failure: Mutex<Option<Error>>,
    /// The latest barrier, and its number again where that is cheap to read.
    barrier: Mutex<Option<Barrier>>,
    barrier_id: AtomicU64,
    /// Each with the number of its task.
    snapshots: Mutex<Vec<(usize, StageSnapshot)>>,
    notices: Mutex<Vec<String>>,
}

impl JobSignals {
    pub fn new(control: &ControlHandle) -> Self {
        control.watchers().clear();
        Self {
            control: control.clone(),
            ..Self::default()
        }
    }

    pub fn halt(&self) {
        self.halted.store(true, SeqCst);
        self.control.wake_tasks();
    }

    pub fn is_halted(&self) -> bool {
        self.halted.load(SeqCst) || self.control.is_halted()
    }

    /// Ends the attempt. Only its first failure is kept, since the others follow from that one.
    pub fn fail(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
        self.halt();
        self.control.ring();
    }

    pub fn check(&self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    pub fn runner_returned(&self, result: Result<()>) {
        result.unwrap_or_else(|error| self.fail(error));
        self.has_returned.store(true, SeqCst);
        self.control.ring();
    }

    pub(crate) fn has_returned(&self) -> bool {
        self.has_returned.load(SeqCst)
    }

    /// Asks the sources to begin a checkpoint.
    pub fn request(&self, barrier: Barrier) {
        *lock(&self.barrier) = Some(barrier);
        self.barrier_id.store(barrier.id, SeqCst);
        self.control.wake_tasks();
    }

    /// The barrier that has been asked for, if it is not `seen`.
    pub(crate) fn requested(&self, seen: u64) -> Option<Barrier> {
        if self.barrier_id.load(SeqCst) > seen {
            *lock(&self.barrier)
        } else {
            None
        }
    }

    pub fn report(&self, task: usize, snapshot: StageSnapshot) {
        lock(&self.snapshots).push((task, snapshot));
        self.control.ring();
    }

    pub fn notify(&self, notice: String) {
        lock(&self.notices).push(notice);
        self.control.ring();
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notices))
    }

    pub(crate) fn take_snapshots(&self) -> Vec<(usize, StageSnapshot)> {
        std::mem::take(&mut lock(&self.snapshots))
    }
}
