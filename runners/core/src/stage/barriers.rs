//! A stage's part in checkpoints: aligns barriers, takes snapshots, and restores.
//!
//! Once a sender's barrier has come, nothing more is taken from that sender until all have sent theirs or
//! ended. Then each operator is flushed in turn, all are snapshotted, and the barrier is sent on.

use std::time::Duration;

use panewise_sdk::checkpoint::{Barrier, CommitCallback, KeyGroups, RestoredState, Snapshot};
use panewise_sdk::operator::Flow;
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result};

use super::{Message, Stage};
use crate::checkpoint::manifest::StepState;
use crate::metrics::Counts;
use crate::protocol::{StepSnapshot, TaskSnapshot};

/// What one instance of a stage gives to one checkpoint.
pub struct StageSnapshot {
    /// The checkpoint that it was taken for. A final snapshot has the number after the last barrier.
    pub checkpoint: u64,
    /// The part that goes into the manifest. It names no log segment until the records are stored.
    pub task: TaskSnapshot,
    /// The keyed-state records of the stage's first step, which is the only one that can have any.
    pub records: Vec<u8>,
    /// What to run once the checkpoint is committed, each with the position of its step.
    pub callbacks: Vec<(usize, CommitCallback)>,
    /// How long the turn took in which the snapshot was made.
    pub pause: Duration,
}

pub(super) struct Alignment {
    /// The barrier that is on its way through, and the senders from which it has come.
    barrier: Option<Barrier>,
    arrived: Vec<usize>,
    /// Whether a runner has begun it here, so that no sender is waited for.
    is_begun: bool,
    /// How many operators have been flushed for it.
    pub(super) flushed: usize,
    /// The last checkpoint that the stage has given a snapshot to.
    passed: u64,
    /// Whether that one stopped the job.
    pub(super) is_stopped: bool,
    groups: KeyGroups,
    taken: Option<StageSnapshot>,
}

impl Alignment {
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

    pub(super) fn arrive(&mut self, sender: usize, barrier: Barrier) {
        self.barrier = Some(barrier);
        self.arrived.push(sender);
    }

    /// The barrier, if it has come from all the `senders` that have not ended.
    pub(super) fn due(&self, senders: usize) -> Option<Barrier> {
        self.barrier
            .filter(|_| self.is_begun || self.arrived.len() == senders)
    }
}

impl Stage {
    /// Begins a checkpoint at a stage that reads a source, or whose senders the runner has aligned.
    pub fn begin_checkpoint(&mut self, barrier: Barrier) {
        (self.alignment.barrier, self.alignment.is_begun) = (Some(barrier), true);
    }

    /// The last checkpoint that it has begun or passed.
    pub fn checkpoint(&self) -> u64 {
        self.alignment
            .barrier
            .map_or(self.alignment.passed, |barrier| barrier.id)
    }

    /// Whether a checkpoint is on its way through it.
    pub fn is_checkpointing(&self) -> bool {
        self.alignment.barrier.is_some()
    }

    /// Whether it may be given this sender's next message, which is not while it waits for other barriers.
    pub(crate) fn takes_from(&self, sender: usize) -> bool {
        let is_ahead = |own: &Option<u64>| {
            self.steps
                .iter()
                .any(|other| other.is_some() && other < own)
        };
        !self.alignment.arrived.contains(&sender)
            && (self.is_checkpointing() || !self.steps.get(sender).is_some_and(is_ahead))
    }

    /// The snapshot that its last piece of work has made, if it made one.
    pub fn take_snapshot(&mut self) -> Option<StageSnapshot> {
        self.alignment.taken.take()
    }

    /// Before any work: gives the operator at `position` the state of its step.
    pub fn restore(&mut self, position: usize, saved: &RestoredState<'_>) -> Result<()> {
        let node = &mut self.nodes[position];
        if position == 0 {
            node.flow = Flow::More;
        }
        Error::catch(|| node.operator.restore(saved)).map_err(|error| error.in_step(&node.label))
    }

    /// Takes the snapshot for a barrier that every operator has been flushed for, and sends the barrier on.
    pub(super) fn pass(&mut self, barrier: Barrier, now: Timestamp) -> Result<()> {
        self.release();
        self.snapshot(Some(barrier), now)?;
        self.outbox
            .extend((0..self.held.len()).map(|link| (link, Message::Barrier(barrier))));
        let alignment = &mut self.alignment;
        (alignment.barrier, alignment.flushed, alignment.passed) = (None, 0, barrier.id);
        (alignment.is_stopped, alignment.is_begun) = (barrier.stops, false);
        alignment.arrived.clear();
        Ok(())
    }

    /// Takes a snapshot of every operator. Without a barrier it is the stage's final snapshot, which
    /// the next checkpoint is the first to use.
    pub(super) fn snapshot(&mut self, barrier: Option<Barrier>, now: Timestamp) -> Result<()> {
        let is_final = barrier.is_none();
        let barrier = barrier.unwrap_or(Barrier {
            id: self.alignment.passed + 1,
            closes: true,
            stops: false,
        });
        let mut steps = Vec::new();
        let mut records = Vec::new();
        let mut callbacks = Vec::new();
        for (position, node) in self.nodes.iter_mut().enumerate() {
            let mut snapshot = Snapshot::new(barrier, now);
            Error::catch(|| node.operator.snapshot(&mut snapshot))
                .map_err(|error| error.in_step(&node.label))?;
            if position == 0 {
                records = snapshot.records;
            }
            callbacks.extend(
                snapshot
                    .callbacks
                    .into_iter()
                    .map(|callback| (node.step, callback)),
            );
            let state = StepState {
                counts: Counts::from(&*node.counters),
                watermark: snapshot.watermark,
                floors: snapshot.floors,
                items: snapshot.items,
                receipts: snapshot.receipts,
                ..StepState::default()
            };
            steps.push(StepSnapshot {
                step: node.step,
                state,
                needs_since: snapshot.needs_since,
            });
        }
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
