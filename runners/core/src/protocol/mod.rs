//! The checkpoint protocol, as a pure state machine: events go in, and actions come out.
//!
//! Each job has one *driver*: the coordinator of a local job, or the leader process of a cluster
//! job. The driver feeds the machine events, and carries out the returned actions in order. If an
//! action fails, the attempt fails.
//!
//! ```text
//! start              -> PrepareSinks, and CommitSinks if the restored checkpoint may not be committed
//! TaskSnapshot ...
//! BarrierAligned     -> SealSinks, Store
//! CheckpointStored   -> CommitSinks, RecordCommit, Acknowledge, SweepSinks, Prune
//! CommitRecorded     -> for the job's last checkpoint: SweepSinks, Prune, End
//! ```
//!
//! A crash before `Store` has taken effect leaves only staged output that no checkpoint names.
//! After that point, a restore commits the same committables again.
//!
//! A cluster engine, such as Flink, may abort a checkpoint, and may lose, delay or repeat the
//! notice that a checkpoint is stored. So a checkpoint also includes the committables of its
//! predecessor if the predecessor was never committed, and only the latest checkpoint is ever
//! committed. Each stored manifest therefore has exactly the committables of one commit, which a
//! restore can repeat.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! *task* is one running instance of a stage (a chain of steps between two shuffles). A *manifest*
//! describes one checkpoint. A *committable* (`receipts` in the code) describes output that a sink
//! has staged but not yet published. To *seal* a sink is to make its staged output durable, and to
//! *sweep* a sink is to remove staged output that is no longer needed. A step's keyed state is
//! stored as a log of changes, and `pieces` lists the stored parts of that log, which are called
//! *segments*. A job's *last* checkpoint (`is_last`) is the one at which it finishes for good, and
//! a task's *final* snapshot is the one that it takes when it finishes. A checkpoint `publishes` if
//! it has committables or is the last. A sink's *commit counts* are what it has counted while
//! committing, which is the records that its server *rejected* and that went to a dead-letter
//! output.

mod messages;

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use panewise_sdk::checkpoint::Encoded;

use crate::checkpoint::manifest::{Manifest, Phase, RejectedByStep, StepState};
use crate::metrics::Counts;
use crate::status::Ending;
pub use messages::{
    Action, AlignedBarrier, Checkpoint, Event, JobInfo, StepInfo, StepSnapshot, StorageOwner,
    TaskSnapshot,
};

/// The checkpoints of one attempt.
pub struct Protocol {
    job: JobInfo,
    /// The checkpoint that the attempt has started from.
    restored: Arc<Checkpoint>,
    /// The newest checkpoint, which is `restored` until a barrier has passed.
    latest: Arc<Checkpoint>,
    /// For each step, the part of this attempt's commit counts that the counts of `latest` include.
    latest_commit_counts: Vec<Counts>,
    /// Whether the output of `latest` has been committed.
    is_latest_committed: bool,
    /// The newest checkpoint that is known to be stored.
    latest_stored: Arc<Checkpoint>,
    /// Whether the job stops at the checkpoint `latest`.
    is_stopping: bool,
    /// Whether an earlier attempt had already committed the job's last checkpoint.
    was_finished: bool,
    /// Whether `Action::End` has been returned for the job's last checkpoint.
    has_ended: bool,
    /// The newest snapshot of each task. A final snapshot stands for its task in all later
    /// checkpoints.
    tasks: Vec<Option<TaskSnapshot>>,
    /// For each step, the segments of its keyed-state log, and the committables that are in no
    /// checkpoint yet.
    pending: Vec<StepState>,
    /// Whether any checkpoint of this attempt has had output to commit.
    has_published: bool,
    /// The steps that have been swept of the output that earlier attempts staged.
    swept: BTreeSet<usize>,
}

impl Protocol {
    /// Starts an attempt from a restored checkpoint, and returns the actions that must precede any
    /// input. `is_committed` says whether that checkpoint's output is known to be published.
    pub fn start(job: JobInfo, restored: Checkpoint, is_committed: bool) -> (Self, Vec<Action>) {
        let restored = Arc::new(restored);
        let mut actions = vec![Action::PrepareSinks(Arc::clone(&restored))];
        if !is_committed {
            actions.push(Action::CommitSinks(Arc::clone(&restored)));
            actions.push(Action::RecordCommit(Arc::clone(&restored)));
        }
        let pending = restored
            .steps
            .iter()
            .map(|step| StepState {
                pieces: step.pieces.clone(),
                ..StepState::default()
            })
            .collect();
        let protocol = Self {
            latest: Arc::clone(&restored),
            latest_commit_counts: vec![Counts::default(); job.steps.len()],
            is_latest_committed: true,
            latest_stored: Arc::clone(&restored),
            is_stopping: false,
            was_finished: is_committed && restored.is_last(),
            has_ended: false,
            tasks: vec![None; job.tasks],
            pending,
            has_published: false,
            swept: BTreeSet::new(),
            restored,
            job,
        };
        (protocol, actions)
    }

    /// Returns the newest checkpoint, which may not be stored yet.
    pub fn latest(&self) -> &Checkpoint {
        &self.latest
    }

    /// Returns the numbers of records that commits have rejected since the newest checkpoint was
    /// made. `commit_counts` has, by step, all that this attempt's commits have counted.
    pub(crate) fn rejected_since_latest(&self, commit_counts: &[Counts]) -> RejectedByStep {
        let mut rejected = RejectedByStep::new();
        for (index, step) in self.job.steps.iter().enumerate() {
            let count = commit_counts[index].rejected - self.latest_commit_counts[index].rejected;
            if count > 0 {
                rejected.insert(step.name.clone(), count);
            }
        }
        rejected
    }

    /// Returns whether every task has given its final snapshot.
    pub fn have_all_tasks_finished(&self) -> bool {
        self.tasks
            .iter()
            .all(|task| task.as_ref().is_some_and(|snapshot| snapshot.is_final))
    }

    /// Takes an event, and returns what the driver must do, in order.
    pub fn handle(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::TaskSnapshot { task, snapshot } => {
                self.add_snapshot(task, snapshot);
                Vec::new()
            }
            Event::BarrierAligned(barrier) => self.on_barrier(&barrier),
            Event::CheckpointStored { id } => self.on_stored(id),
            Event::CommitRecorded => self.on_commit_recorded(),
            Event::AttemptAbandoned if self.job.storage == StorageOwner::Nobody => {
                // No later attempt will resume what has been staged.
                vec![self.final_sweep(&self.restored)]
            }
            Event::AttemptAbandoned => Vec::new(),
        }
    }

    /// Keeps a task's log segments and committables apart from the rest of its snapshot, because
    /// they still count if the snapshot's checkpoint is aborted.
    fn add_snapshot(&mut self, task: usize, mut snapshot: TaskSnapshot) {
        for StepSnapshot {
            step,
            state,
            needs_since,
        } in &mut snapshot.steps
        {
            let pending = &mut self.pending[*step];
            pending.pieces.append(&mut state.pieces);
            // Drop the task's key groups from the segments that are older than the checkpoint
            // `needs_since`. The task no longer needs those records.
            pending.trim(snapshot.groups, *needs_since);
            pending.receipts.append(&mut state.receipts);
        }
        self.tasks[task] = Some(snapshot);
    }

    fn on_barrier(&mut self, barrier: &AlignedBarrier) -> Vec<Action> {
        if self.latest.is_last() {
            // A cluster engine goes on sending barriers after the job's last checkpoint. At each of
            // those barriers the last checkpoint is stored again, with its counts updated for the
            // records that were rejected while it was committed.
            let mut manifest = self.latest.manifest.clone();
            manifest.add_rejected(&self.rejected_since_latest(&barrier.commit_counts));
            let steps = self.latest.steps.clone();
            let checkpoint = Arc::new(Checkpoint { manifest, steps });
            return vec![Action::Store {
                checkpoint,
                is_committed: self.is_latest_committed,
            }];
        }
        if self.job.storage == StorageOwner::Nobody && !self.have_all_tasks_finished() {
            // A job without checkpoints has a barrier only in order to stop, and publishes nothing
            // there.
            return vec![Action::End(Ending::Stopped)];
        }
        let checkpoint = Arc::new(self.assemble(barrier));
        self.latest = Arc::clone(&checkpoint);
        self.latest_commit_counts.clone_from(&barrier.commit_counts);
        self.is_latest_committed = false;
        self.is_stopping = barrier.stops;

        let mut actions = vec![Action::SealSinks(Arc::clone(&checkpoint))];
        // Before this attempt first publishes, check that no other job has written to its outputs.
        if checkpoint.manifest.publishes() && !self.has_published {
            self.has_published = true;
            actions.push(Action::CheckSoleWriter);
        }
        actions.push(Action::Store {
            checkpoint,
            is_committed: false,
        });
        actions
    }

    /// Builds a checkpoint from the newest snapshot of each task.
    fn assemble(&mut self, barrier: &AlignedBarrier) -> Checkpoint {
        let phase = match (self.have_all_tasks_finished(), barrier.is_draining) {
            (false, false) => Phase::Running,
            (false, true) => Phase::Draining,
            (true, true) => Phase::Drained,
            (true, false) => Phase::Completed,
        };
        let mut steps = Vec::new();
        for index in 0..self.job.steps.len() {
            let mut counts = self.restored.steps[index].counts;
            counts += barrier.commit_counts[index];
            steps.push(StepState {
                identity: self.job.steps[index].identity.clone(),
                definition: self.job.steps[index].definition.filter(|_| phase.is_last()),
                counts,
                pieces: self.pending[index].pieces.clone(),
                receipts: self.take_committables(index),
                ..StepState::default()
            });
        }
        for snapshot in self.tasks.iter().flatten().flat_map(|task| &task.steps) {
            steps[snapshot.step].add_instance(&snapshot.state);
        }

        // `taken` is the checkpoint at which the state was captured, and `token` is the random id
        // of the driver's process. `written` counts the elements that have gone to sinks in all
        // runs. `revision` is the version of the rules by which steps derive keys and stored
        // values.
        let mut manifest = Manifest {
            id: barrier.id,
            taken: barrier.id,
            token: self.job.token,
            time: barrier.time,
            phase,
            orders: self.job.applied_flags.clone(),
            written: self.restored.manifest.written,
            revision: self.restored.manifest.revision,
            ..Manifest::empty()
        };
        for (index, info) in self.job.steps.iter().enumerate() {
            if info.is_output {
                manifest.written +=
                    steps[index].counts.received - self.restored.steps[index].counts.received;
            }
            manifest
                .steps
                .insert(info.name.clone(), steps[index].clone());
        }
        Checkpoint { manifest, steps }
    }

    /// Returns all of a step's committables that have not been committed, oldest first.
    fn take_committables(&mut self, step: usize) -> Vec<Encoded> {
        let mut committables = mem::take(&mut self.pending[step].receipts);
        if !self.is_latest_committed {
            committables.splice(..0, self.latest.steps[step].receipts.iter().cloned());
        }
        committables
    }

    fn on_stored(&mut self, id: u64) -> Vec<Action> {
        // A notice of an older checkpoint is ignored, since the latest checkpoint includes the
        // older checkpoint's committables.
        if id < self.latest.manifest.id || self.is_latest_committed {
            return Vec::new();
        }
        self.is_latest_committed = true;
        let checkpoint = Arc::clone(&self.latest);
        let previous = mem::replace(&mut self.latest_stored, Arc::clone(&checkpoint));

        let mut actions = vec![Action::CommitSinks(Arc::clone(&checkpoint))];
        if checkpoint.manifest.publishes() {
            actions.push(Action::RecordCommit(Arc::clone(&checkpoint)));
        }
        actions.push(Action::Acknowledge(Arc::clone(&checkpoint)));
        actions.extend(self.sweep_after_commit());
        if !checkpoint.is_last() {
            actions.push(Action::Prune {
                keep: vec![checkpoint, previous],
            });
            if self.is_stopping {
                actions.push(Action::End(Ending::Stopped));
            }
        }
        actions
    }

    /// Returns the action that removes what earlier attempts staged, if any sink is due for that.
    fn sweep_after_commit(&mut self) -> Option<Action> {
        let is_due = |step: &usize| match self.job.storage {
            // A savepoint that the cluster engine has taken may refer to output that an earlier
            // attempt staged. The user may restore that savepoint until this attempt has published
            // output to the same sink, so the sink is not swept before then.
            StorageOwner::Engine => {
                !self.swept.contains(step) && !self.latest.steps[*step].receipts.is_empty()
            }
            _ => !self.latest.is_last() && (self.is_stopping || !self.swept.contains(step)),
        };
        let steps: Vec<usize> = (0..self.job.steps.len()).filter(is_due).collect();
        if steps.is_empty() {
            return None;
        }
        self.swept.extend(&steps);
        Some(Action::SweepSinks {
            checkpoint: Arc::clone(&self.latest),
            steps,
            is_last: false,
        })
    }

    /// Ends the job if its last checkpoint is committed. Staged output is removed only now, because
    /// a restore that did not know of the commit would need it.
    fn on_commit_recorded(&mut self) -> Vec<Action> {
        if !self.latest.is_last() || !self.is_latest_committed || self.has_ended {
            return Vec::new();
        }
        self.has_ended = true;
        let ending = match self.latest.manifest.phase {
            _ if self.was_finished => Ending::AlreadyFinished,
            Phase::Drained => Ending::Drained,
            _ => Ending::Completed,
        };
        vec![
            self.final_sweep(&self.latest),
            Action::Prune {
                keep: vec![Arc::clone(&self.latest)],
            },
            Action::End(ending),
        ]
    }

    /// Returns the action that removes all staged output, that of this attempt included.
    fn final_sweep(&self, checkpoint: &Arc<Checkpoint>) -> Action {
        let steps = (0..self.job.steps.len()).collect();
        Action::SweepSinks {
            checkpoint: Arc::clone(checkpoint),
            steps,
            is_last: true,
        }
    }
}

#[cfg(test)]
mod tests;
