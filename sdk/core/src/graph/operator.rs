//! The interface between a step's code and the runner.
//!
//! An operator knows its element types, but the runner calls it as a trait object, with type-erased
//! batches (groups of elements). Type erasure therefore costs one virtual call and one checked
//! downcast for each batch. An operator does not read the system clock, and owns no thread or
//! channel.
//!
//! After a `push` or `resume` that does not return [`Flow::Ready`], the runner calls `resume`.
//! After a `flush` that does not return `Ready`, the runner calls `flush` again. The runner's calls
//! follow this grammar:
//!
//! ```text
//! restore? open (push resume* | resume | flush+ snapshot)* (finish snapshot | abandon)
//! ```
//!
//! `flush+ snapshot` takes a checkpoint. A *stage* is a chain of operators between two shuffles,
//! and a *router* is the operator on the sending side of a shuffle. A batch holds elements and
//! *control messages*, such as watermarks.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::checkpoint::{Attempt, Barrier, RestoredState, Snapshot};
use crate::error::Result;
use crate::graph::status::OperatorStatus;
use crate::model::batch::AnyBatch;
use crate::time::Timestamp;

pub use crate::metrics::counters::{Counter, Counters, DroppedElement};

/// The state of an operator after a call, which tells the runner what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The operator has processed all its input. For a source, the input has ended.
    Ready,
    /// The operator has more to emit, once the runner has passed on the batches emitted so far.
    More,
    /// The operator can continue when the context's waker is woken, or at the time that
    /// `Operator::deadline` returns.
    Pending,
}

/// One running instance of a step.
pub trait Operator: Send {
    /// Restores the step's state from a checkpoint. After `open`, the first operator of each stage
    /// gets a `resume` call, so that it can emit any output that was already due, but not yet
    /// emitted, when the checkpoint was taken.
    fn restore(&mut self, _saved: &RestoredState<'_>) -> Result<()> {
        Ok(())
    }

    /// Prepares the operator before any input. This method runs on the runner's thread pool.
    fn open(&mut self) -> Result<()> {
        Ok(())
    }

    /// Processes a batch from the input with this number.
    fn push(&mut self, input: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow>;

    /// Continues from where the last call stopped. A source is driven by this method alone.
    fn resume(&mut self, _cx: &mut Context<'_>) -> Result<Flow> {
        Ok(Flow::Ready)
    }

    /// Returns the earliest wall-clock time at which the operator has work to do, and must be
    /// resumed even without input.
    fn deadline(&self) -> Option<Timestamp> {
        None
    }

    /// Emits buffered data that is not part of the operator's state, before a checkpoint. The
    /// runner calls this method until it returns [`Flow::Ready`].
    fn flush(&mut self, _barrier: Barrier, _cx: &mut Context<'_>) -> Result<Flow> {
        Ok(Flow::Ready)
    }

    /// Writes the operator's state to a checkpoint. Nothing has been pushed since `flush` or
    /// `finish`.
    fn snapshot(&mut self, _snapshot: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    /// Reports what the operator waits for, its watermark holds and the size of its state. The
    /// runner calls this method about twice a second, between any two other calls, so it must be
    /// quick.
    fn report_status(&mut self, _status: &mut OperatorStatus) {}

    /// Signals that every input has ended, after a watermark of [`Timestamp::MAX`].
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Signals that the job has failed or been stopped, after `open` succeeded and before `finish`.
    fn abandon(&mut self) {}
}

/// The facilities that the runner lends to an operator for one call.
pub struct Context<'a> {
    /// The wall-clock time.
    pub now: Timestamp,
    /// The waker that resumes the operator after it returns [`Flow::Pending`].
    pub waker: &'a Waker,
    /// Whether the job is being drained: sources should end now, as if their input had ended.
    pub draining: bool,
    /// Whether a grouping (a step that groups or combines by key and window) should keep its next
    /// output batch small, because the checkpoint stores that batch as a
    /// [sample](crate::graph::Sampler). A restore sends the sample through the user's closures
    /// again, to detect that their behaviour has changed.
    pub sampling: bool,
    /// Notices for the person who operates the job. The runner adds the step's name.
    pub notices: &'a mut Vec<String>,
    /// The batches emitted so far, each with the number of its output.
    pub emitted: &'a mut Vec<(usize, AnyBatch)>,
}

impl Context<'_> {
    /// Sends a batch to the output with this number, unless it has neither elements nor control
    /// messages.
    pub fn emit(&mut self, output: usize, batch: impl Into<AnyBatch>) {
        let batch = batch.into();
        if !batch.is_blank() {
            self.emitted.push((output, batch));
        }
    }
}

/// The runner's settings for operators. None of them affects the panes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The number of elements at which an operator emits a batch and starts the next.
    pub batch_size: usize,
    /// The time for which a source holds a batch that is not full, waiting for more input.
    pub linger: Duration,
    /// Whether operators skip all fast paths (optimisations such as combining before the shuffle),
    /// and check the user's keys, values and combiners as they run. The `direct` runner, which is
    /// for tests, sets this.
    pub checked: bool,
    /// Whether operators avoid random seeds that affect the order of work, so that a test that
    /// simulates failures can be repeated exactly.
    pub repeatable: bool,
}

/// The identity and environment of one instance of a step.
#[derive(Clone)]
pub struct OperatorInstance {
    /// The number of this instance, from 0.
    pub index: usize,
    /// The number of instances. For a router, the number of instances that it sends to.
    pub count: usize,
    /// For a router, the number of routers that send to the same instances, including this one.
    pub senders: usize,
    /// For a router, its number among those routers.
    pub sender: usize,
    /// The index of the step in the graph.
    pub step: usize,
    /// The runner's settings.
    pub tuning: Tuning,
    /// The counters that the instance updates.
    pub counters: Arc<Counters>,
    /// The attempt (the run of the job) that the instance belongs to.
    pub attempt: Attempt,
}
