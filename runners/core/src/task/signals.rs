//! The signals between the coordinator and the tasks of one attempt. They bypass the tasks' queues.
//!
//! The *coordinator* takes the checkpoints of a job that runs in one process, and restarts that
//! job. A *task* is one running instance of a stage (a chain of steps between two shuffles). An
//! *attempt* is one run of the job, from a start or a restore until the job ends or fails. To
//! *halt* tasks is to stop them at once, without a last checkpoint. The *runner* schedules the
//! tasks, and returns when all of them have ended.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use panewise_sdk::checkpoint::Barrier;
use panewise_sdk::{Error, Result};

use crate::control::ControlHandle;
use crate::stage::StageSnapshot;
use crate::sync::lock;

/// The state through which one attempt's coordinator and tasks signal each other.
#[derive(Default)]
pub struct JobSignals {
    /// The requests from the application or an operating system signal, such as to stop the job.
    pub control: ControlHandle,
    /// Whether this attempt's tasks must stop where they are.
    halted: AtomicBool,
    /// Whether the runner has returned, so that no task is left.
    has_returned: AtomicBool,
    /// The attempt's first error.
    failure: Mutex<Option<Error>>,
    /// The latest barrier that the coordinator has requested.
    barrier: Mutex<Option<Barrier>>,
    /// The number of `barrier`, which tasks can read without a lock.
    barrier_id: AtomicU64,
    /// The snapshots that the coordinator has not collected yet, each with its task's number.
    snapshots: Mutex<Vec<(usize, StageSnapshot)>>,
    /// The log messages for the user that the coordinator has not taken yet.
    notices: Mutex<Vec<String>>,
}

impl JobSignals {
    /// Returns the signals of a new attempt, and forgets the wakers of the previous attempt's
    /// tasks.
    pub fn new(control: &ControlHandle) -> Self {
        control.task_wakers().clear();
        Self {
            control: control.clone(),
            ..Self::default()
        }
    }

    /// Makes the attempt's tasks stop where they are.
    pub fn halt(&self) {
        self.halted.store(true, SeqCst);
        self.control.wake_tasks();
    }

    /// Returns whether this attempt, or the whole job, has been halted.
    pub fn is_halted(&self) -> bool {
        self.halted.load(SeqCst) || self.control.is_halted()
    }

    /// Ends the attempt with an error. Only the first error is kept, since the others follow from
    /// it.
    pub fn fail(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
        self.halt();
        self.control.wake_coordinator();
    }

    /// Removes and returns the attempt's error, if there is one.
    pub(crate) fn check(&self) -> Result<()> {
        match lock(&self.failure).take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Tells the coordinator that the runner has returned with this result, so that no task is
    /// left.
    pub fn runner_returned(&self, result: Result<()>) {
        if let Err(error) = result {
            self.fail(error);
        }
        self.has_returned.store(true, SeqCst);
        self.control.wake_coordinator();
    }

    pub(crate) fn has_returned(&self) -> bool {
        self.has_returned.load(SeqCst)
    }

    /// Asks the sources to begin a checkpoint.
    pub(crate) fn request(&self, barrier: Barrier) {
        *lock(&self.barrier) = Some(barrier);
        self.barrier_id.store(barrier.id, SeqCst);
        self.control.wake_tasks();
    }

    /// Returns the requested barrier, if its number is above `seen`.
    pub(crate) fn requested(&self, seen: u64) -> Option<Barrier> {
        if self.barrier_id.load(SeqCst) > seen {
            *lock(&self.barrier)
        } else {
            None
        }
    }

    /// Gives a task's snapshot to the coordinator.
    pub(crate) fn report(&self, task: usize, snapshot: StageSnapshot) {
        lock(&self.snapshots).push((task, snapshot));
        self.control.wake_coordinator();
    }

    /// Gives the coordinator a log message for the user.
    pub(crate) fn notify(&self, notice: String) {
        lock(&self.notices).push(notice);
        self.control.wake_coordinator();
    }

    pub(crate) fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notices))
    }

    pub(crate) fn take_snapshots(&self) -> Vec<(usize, StageSnapshot)> {
        std::mem::take(&mut lock(&self.snapshots))
    }
}
