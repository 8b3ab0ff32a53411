//! A stage's role in checkpoints: aligns barriers, takes snapshots, and restores.
//!
//! Once a sender's barrier has arrived, nothing more is taken from that sender until every sender
//! has sent its barrier or ended. Then each operator is flushed in turn, all operators are
//! snapshotted, and the barrier is sent on.
//!
//! A *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A *sender*
//! is one upstream instance that feeds the stage. A *manifest* describes one checkpoint, and a *log
//! segment* is one stored file of keyed-state records. An *attempt* is one run of the job, from a
//! start or a restore until the job ends or fails. A *piece of work* is one call of `Stage::work`,
//! which handles about one batch.

use std::time::Duration;

use panewise_sdk::checkpoint::{
    Barrier, CommitCallback, KeyGroups, RecordBuffer, RestoredState, Snapshot,
};
use panewise_sdk::operator::Flow;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::{Message, Stage};
use crate::checkpoint::manifest::StepState;
use crate::metrics::Counts;
use crate::protocol::{StepSnapshot, TaskSnapshot};

/// What one instance of a stage gives to one checkpoint.
pub struct StageSnapshot {
    /// The checkpoint that the snapshot was taken for. A final snapshot is taken when the stage
    /// finishes, and has the number after that of the last barrier.
    pub checkpoint: u64,
    /// The data that goes into the manifest. It names no log segment until `records` have been
    /// stored.
    pub task: TaskSnapshot,
    /// The keyed-state records of the stage's first step, which is the only step that can have any.
    pub records: RecordBuffer,
    /// The callbacks to run once the checkpoint is committed, each with the position of its step.
    pub callbacks: Vec<(usize, CommitCallback)>,
    /// The duration of the piece of work in which the snapshot was taken, during which the stage
    /// took no input.
    pub pause: Duration,
}

/// A stage's progress in aligning and passing checkpoint barriers.
pub(super) struct BarrierAlignment {
    /// The barrier that is on its way through the stage.
    barrier: Option<Barrier>,
    /// The senders from which that barrier has arrived.
    arrived: Vec<usize>,
    /// Whether the runner has begun the checkpoint at this stage, so that no sender is waited for.
    is_begun: bool,
    /// How many operators have been flushed for the barrier.
    pub(super) flushed: usize,
    /// The number of the last checkpoint whose barrier has passed the stage. Until one has passed,
    /// this is the attempt's number.
    passed: u64,
    /// Whether the last barrier that passed was one at which the job stops.
    pub(super) is_stopped: bool,
    /// The key groups that this instance owns.
    groups: KeyGroups,
    /// The latest snapshot, until the runner takes it.
    taken: Option<StageSnapshot>,
}

impl BarrierAlignment {
    /// Returns the state before the first barrier. The attempt's checkpoints are numbered above
    /// `attempt`, which is the attempt's number.
    pub(super) fn new(attempt: u64, groups: KeyGroups) -> Self {
        Self {
            barrier: None,
            arrived: Vec::new(),
            is_begun: false,
            flushed: 0,
            passed: attempt,
            is_stopped: false,
            groups,
            taken: None,
        }
    }

    /// Records that a barrier has arrived from a sender.
    pub(super) fn arrive(&mut self, sender: usize, barrier: Barrier) {
        self.barrier = Some(barrier);
        self.arrived.push(sender);
    }

    /// Returns the barrier if it is aligned. `senders` is the number of senders that have not
    /// ended.
    pub(super) fn due(&self, senders: usize) -> Option<Barrier> {
        if self.is_begun || self.arrived.len() == senders {
            self.barrier
        } else {
            None
        }
    }
}

impl Stage {
    /// Begins a checkpoint at a stage that reads a source, or whose senders the runner has aligned.
    pub fn begin_checkpoint(&mut self, barrier: Barrier) {
        self.alignment.barrier = Some(barrier);
        self.alignment.is_begun = true;
    }

    /// Returns the number of the last checkpoint that the stage has begun or passed.
    pub fn checkpoint(&self) -> u64 {
        self.alignment
            .barrier
            .map_or(self.alignment.passed, |barrier| barrier.id)
    }

    /// Returns whether a barrier is on its way through the stage.
    pub fn is_checkpointing(&self) -> bool {
        self.alignment.barrier.is_some()
    }

    /// Returns whether the stage may be given a sender's next message. A sender is blocked while
    /// the stage waits for the other senders' barriers, or while that sender has got further than
    /// another sender in a test script (a test input that lists elements and watermarks in order).
    pub(crate) fn takes_from(&self, sender: usize) -> bool {
        let is_ahead = |reached: &Option<u64>| {
            self.sender_script_positions
                .iter()
                .any(|other| other.is_some() && other < reached)
        };
        !self.alignment.arrived.contains(&sender)
            && (self.is_checkpointing()
                || !self
                    .sender_script_positions
                    .get(sender)
                    .is_some_and(is_ahead))
    }

    /// Returns the snapshot that the stage's last piece of work has taken, if it took one.
    pub fn take_snapshot(&mut self) -> Option<StageSnapshot> {
        self.alignment.taken.take()
    }

    /// Gives the operator at `position` the state of its step. Call this before any work.
    pub fn restore(&mut self, position: usize, saved: &RestoredState<'_>) -> Result<()> {
        let running = &mut self.operators[position];
        if position == 0 {
            // `Flow::More` makes the stage call the operator even without input, so that the
            // operator can act on its restored state.
            running.flow = Flow::More;
        }
        Error::catch(|| running.operator.restore(saved))
            .map_err(|error| error.in_step(&running.label))
    }

    /// Takes the snapshot for a barrier that every operator has been flushed for, and sends the
    /// barrier on.
    pub(super) fn pass_barrier(&mut self, barrier: Barrier, now: Timestamp) -> Result<()> {
        // Batches that were held back to be sent together must go out before the barrier.
        self.release_held();
        self.snapshot(Some(barrier), now)?;
        // The barrier goes out on every link (connection to a downstream instance).
        // `delayed_batches` has one entry for each link.
        self.outbox
            .extend((0..self.delayed_batches.len()).map(|link| (link, Message::Barrier(barrier))));
        let alignment = &mut self.alignment;
        alignment.barrier = None;
        alignment.flushed = 0;
        alignment.passed = barrier.id;
        alignment.is_stopped = barrier.stops;
        alignment.is_begun = false;
        alignment.arrived.clear();
        Ok(())
    }

    /// Takes a snapshot of every operator. Without a barrier, this is the final snapshot of a stage
    /// that has finished. The next checkpoint and all later ones use that snapshot.
    pub(super) fn snapshot(&mut self, barrier: Option<Barrier>, now: Timestamp) -> Result<()> {
        let is_final = barrier.is_none();
        // `closes` makes sinks finish all that they could publish, such as open files.
        let barrier = barrier.unwrap_or(Barrier {
            id: self.alignment.passed + 1,
            closes: true,
            stops: false,
        });
        let mut steps = Vec::new();
        let mut records = RecordBuffer::default();
        let mut callbacks = Vec::new();
        for (position, running) in self.operators.iter_mut().enumerate() {
            let mut snapshot = Snapshot::new(barrier, now);
            Error::catch(|| running.operator.snapshot(&mut snapshot))
                .map_err(|error| error.in_step(&running.label))?;
            if position == 0 {
                records = snapshot.records;
            }
            callbacks.extend(
                snapshot
                    .callbacks
                    .into_iter()
                    .map(|callback| (running.step, callback)),
            );
            // `floors` are the times up to which windows have expired, and `items` is the list
            // state. `receipts` describe the output that a sink has staged. `needs_since` is the
            // oldest checkpoint whose keyed-state records the operator still needs.
            let state = StepState {
                counts: Counts::from(&*running.counters),
                watermark: snapshot.watermark,
                floors: snapshot.floors,
                items: snapshot.items,
                receipts: snapshot.receipts,
                ..StepState::default()
            };
            steps.push(StepSnapshot {
                step: running.step,
                state,
                needs_since: snapshot.needs_since,
            });
        }
        // The samples are a few of the stage's panes, with which a restore detects that the user's
        // closures have changed.
        if !is_final && let Some(sampling) = &mut self.sampling {
            steps[0].state.samples = sampling.snapshot();
        }
        self.alignment.taken = Some(StageSnapshot {
            checkpoint: barrier.id,
            task: TaskSnapshot {
                is_final,
                groups: self.alignment.groups,
                steps,
            },
            records,
            callbacks,
            pause: Duration::ZERO,
        });
        Ok(())
    }
}
