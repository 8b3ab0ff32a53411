//! The interface between a step's code and whatever runs it.
//!
//! An operator is typed inside and object-safe outside, so its cost of erasure is one virtual call
//! and one checked downcast for each batch. It has no clock, thread or channel. Its calls follow
//! this grammar, where a call that does not answer [`Flow::Ready`] is followed by `resume`:
//!
//! ```text
//! restore? open (push resume* | resume | flush+ snapshot)* (finish snapshot | abandon)
//! ```

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::checkpoint::{Attempt, Barrier, RestoredState, Snapshot};
use crate::error::Result;
use crate::graph::status::OperatorStatus;
use crate::model::batch::AnyBatch;
use crate::time::Timestamp;

pub use crate::metrics::counters::{Counter, Counters, DroppedElement};

/// What an operator needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// It has dealt with all its input. For a source: it has ended.
    Ready,
    /// It has more to emit, once what it has emitted is out of the way.
    More,
    /// It can go on when the context's waker is woken, or at its deadline.
    Pending,
}

/// One running instance of a step.
pub trait Operator: Send {
    /// Takes over what a checkpoint holds for its step. An operator that begins a stage is then resumed.
    fn restore(&mut self, _saved: &RestoredState<'_>) -> Result<()> {
        Ok(())
    }

    /// Runs before any input, on the thread pool.
    fn open(&mut self) -> Result<()> {
        Ok(())
    }

    /// Takes a batch on a numbered input.
    fn push(&mut self, input: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow>;

    /// Carries on from where the last call stopped. A source is driven by this call alone.
    fn resume(&mut self, _cx: &mut Context<'_>) -> Result<Flow> {
        Ok(Flow::Ready)
    }

    /// The earliest processing time at which it has something to do.
    fn deadline(&self) -> Option<Timestamp> {
        None
    }

    /// Emits what it holds that is not part of its state. It is called until it answers [`Flow::Ready`].
    fn flush(&mut self, _barrier: Barrier, _cx: &mut Context<'_>) -> Result<Flow> {
        Ok(Flow::Ready)
    }

    /// Gives its state to a checkpoint. Nothing has been pushed since `flush` or `finish`.
    fn snapshot(&mut self, _snapshot: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    /// Shows what it waits for and holds, about twice a second, between any two other calls. It must be quick.
    fn report_status(&mut self, _sight: &mut OperatorStatus) {}

    /// Every input has ended, after a watermark of [`Timestamp::MAX`].
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// The job has failed or been stopped, after `open` succeeded and before `finish`.
    fn abandon(&mut self) {}
}

/// What an operator is lent during a call.
pub struct Context<'a> {
    /// The wall-clock time.
    pub now: Timestamp,
    /// To wake after answering [`Flow::Pending`].
    pub waker: &'a Waker,
    /// Whether sources should end now, as if their input had.
    pub draining: bool,
    /// Whether a grouping's next batch is wanted as a [sample](crate::graph::Sampler), and should be small.
    pub sampling: bool,
    /// Sentences for whoever operates the job. The runner adds the step's name.
    pub notices: &'a mut Vec<String>,
    /// The batches emitted so far, each with the number of its output.
    pub emitted: &'a mut Vec<(usize, AnyBatch)>,
}

impl Context<'_> {
    /// Sends a batch to a numbered output, unless it is blank.
    pub fn emit(&mut self, output: usize, batch: impl Into<AnyBatch>) {
        let batch = batch.into();
        if !batch.is_blank() {
            self.emitted.push((output, batch));
        }
    }
}

/// How a runner wants operators to behave. None of it shows in the panes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The number of elements at which a batch is cut.
    pub batch_size: usize,
    /// How long a source holds a batch that is not full, in the hope of more input.
    pub linger: Duration,
    /// Takes no fast path, and checks the user's keys, values and combiners as it goes.
    pub checked: bool,
    /// Lets no random seed decide the order of work, so that a simulation replays exactly.
    pub repeatable: bool,
}

/// Which instance of a step to build.
#[derive(Clone)]
pub struct OperatorInstance {
    /// Its number, from 0.
    pub index: usize,
    /// How many there are. For a router: how many instances it sends to.
    pub count: usize,
    /// For a router: how many routers send to the same instances, with this one.
    pub senders: usize,
    /// For a router: its number among those senders.
    pub sender: usize,
    /// The position of its step in the graph.
    pub step: usize,
    /// The runner's wishes.
    pub tuning: Tuning,
    /// Where it counts.
    pub counters: Arc<Counters>,
    /// The run that it is part of.
    pub attempt: Attempt,
}
