//! The local driver of the checkpoint protocol. It stores checkpoints in the job's checkpoint
//! store.
//!
//! The protocol is a state machine, and its *driver* feeds it events and carries out its actions.
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! *task* is one running instance of a stage (a chain of steps between two shuffles). A *manifest*
//! describes one checkpoint. A *commit callback* runs once a checkpoint is committed, for example
//! to acknowledge messages to a broker.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use panewise_sdk::checkpoint::{CommitCallback, SEGMENT_BYTES};
use panewise_sdk::{Error, Result};

use super::Coordinator;
use super::recovery::Recovery;
use crate::checkpoint::manifest::{LogSegment, Manifest, RejectedByStep};
use crate::checkpoint::store::{Listing, NewFile};
use crate::protocol::{Action, AlignedBarrier, Checkpoint, Event, JobInfo, Protocol, StorageOwner};
use crate::sinks::{self, Sinks};
use crate::stage::StageSnapshot;
use crate::status::Ending;

/// Takes and commits the checkpoints of one attempt.
pub(super) struct Checkpointer<'a> {
    pub(super) coordinator: &'a Coordinator<'a>,
    pub(super) sinks: Sinks<'a>,
    pub(super) protocol: Protocol,
    /// For each step, the latest checkpoint whose output the step had published when the tasks
    /// started.
    published_at_start: Vec<u64>,
    /// The state files that exist in the store.
    state_files: BTreeSet<String>,
    /// The list of the store's manifests, from just after the latest was written. Pruning uses this
    /// list, and so need not list the store again.
    listing: Option<Listing>,
    /// The state files and commit callbacks that the snapshots have given to the next checkpoint.
    next: NextCheckpoint,
    /// The size of the manifest that this attempt stored last, or 0.
    pub(super) latest_manifest_bytes: u64,
    /// The longest that any task paused, for each of the latest two checkpoints.
    latest_pauses: [Duration; 2],
}

/// What the tasks' snapshots have added to the checkpoint that is being taken.
#[derive(Default)]
struct NextCheckpoint {
    /// The state files that have not been written yet.
    files: Vec<NewFile>,
    /// The number of state files, including those that have been written.
    file_count: usize,
    /// The total size of those files.
    state_bytes: u64,
    /// The commit callbacks, each with the position of its step.
    callbacks: Vec<(usize, CommitCallback)>,
    /// The longest that any task has paused for its snapshot.
    longest_pause: Duration,
}

impl<'a> Checkpointer<'a> {
    /// Returns a driver, and the actions with which to call [`resume`](Self::resume).
    pub(super) fn new(
        coordinator: &'a Coordinator<'a>,
        recovery: &'a Recovery,
    ) -> (Self, Vec<Action>) {
        // Without `--checkpoint-dir` there is no store, and nobody stores the checkpoints.
        let storage = match coordinator.store {
            Some(_) => StorageOwner::Driver,
            None => StorageOwner::Nobody,
        };
        let job = JobInfo::new(
            coordinator.plan,
            recovery.attempt.token,
            recovery.applied_flags.clone(),
            storage,
        );
        let restored = Checkpoint {
            manifest: recovery.manifest.clone(),
            steps: recovery.matched.steps.clone(),
        };
        let (protocol, actions) = Protocol::start(job, restored, recovery.is_committed);
        let checkpointer = Self {
            coordinator,
            sinks: Sinks {
                plan: coordinator.plan,
                attempt: &recovery.attempt,
            },
            protocol,
            published_at_start: Vec::new(),
            state_files: BTreeSet::new(),
            listing: None,
            next: NextCheckpoint::default(),
            latest_manifest_bytes: 0,
            latest_pauses: [Duration::ZERO; 2],
        };
        (checkpointer, actions)
    }

    /// Prepares the sinks, and commits the restored checkpoint if that is still needed. Returns how
    /// the job has ended, if that checkpoint was its last.
    pub(super) fn resume(&mut self, actions: Vec<Action>) -> Result<Option<Ending>> {
        if let Some(store) = &self.coordinator.store {
            self.state_files = store.state_files()?;
        }
        let mut ending = self.execute(actions)?;
        if ending.is_none() {
            // The commit has been recorded by now, if not by this attempt then by an earlier one.
            ending = self.handle(Event::CommitRecorded)?;
        }
        if ending.is_none() {
            self.published_at_start = sinks::published(self.sinks.plan, &*self.sinks.attempt.disk)?;
        }
        Ok(ending)
    }

    /// Returns the number of the next checkpoint.
    pub(super) fn next_id(&self) -> u64 {
        self.protocol.latest().manifest.id + 1
    }

    /// Returns how long the next checkpoint is likely to pause a task. One long pause is ignored,
    /// because its cause may have passed, such as a sink that stalled or a suspended machine.
    pub(super) fn expected_pause(&self) -> Duration {
        self.latest_pauses[0].min(self.latest_pauses[1])
    }

    /// Returns whether a sink may hold output, such as an open file, for a later checkpoint to
    /// publish. A sink lists such output in its list state (`items`).
    pub(super) fn has_unpublished_output(&self) -> bool {
        let steps = self.coordinator.plan.graph.steps();
        let states = &self.protocol.latest().steps;
        steps
            .iter()
            .zip(states)
            .any(|(step, state)| step.sink().is_some() && !state.items.is_empty())
    }

    /// Returns how many records each sink has rejected (sent to its dead-letter output) in commits
    /// since the latest checkpoint's counts were taken.
    pub(super) fn rejected_since_latest(&self) -> RejectedByStep {
        let plan = self.coordinator.plan;
        let commit_counts = plan.metrics.lock().commit_counts(plan.graph.steps().len());
        self.protocol.rejected_since_latest(&commit_counts)
    }

    /// Adds a task's snapshot to the next checkpoint.
    pub(super) fn add_snapshot(&mut self, task: usize, snapshot: StageSnapshot) -> Result<()> {
        let StageSnapshot {
            task: mut task_snapshot,
            records,
            callbacks,
            pause,
            ..
        } = snapshot;
        // `records` are the changes to the keyed state of the stage's first step. Each *segment* of
        // them becomes one state file, which is listed in that step's `pieces`. The file's name
        // includes `token`, the random id of this run of the job.
        for records in records.into_segments() {
            let token = self.sinks.attempt.token;
            let (segment, file) = LogSegment::new(
                self.next_id(),
                token,
                self.next.file_count,
                task_snapshot.groups,
                records?,
            );
            self.next.file_count += 1;
            self.next.state_bytes += segment.bytes;
            task_snapshot.steps[0].state.pieces.push(segment);
            self.next.files.push(file);
            let unwritten: usize = self.next.files.iter().map(|file| file.bytes.len()).sum();
            if unwritten >= SEGMENT_BYTES / 2 {
                self.write_state_files()?;
            }
        }
        self.next.callbacks.extend(callbacks);
        if !task_snapshot.is_final {
            self.next.longest_pause = self.next.longest_pause.max(pause);
        }
        self.handle(Event::TaskSnapshot {
            task,
            snapshot: task_snapshot,
        })?;
        Ok(())
    }

    /// Stores and commits the next checkpoint, once every task has given a snapshot. `stops` says
    /// whether the job stops at this checkpoint. Returns how the job has ended, if it ends there.
    pub(super) fn complete(&mut self, stops: bool) -> Result<Option<Ending>> {
        let _span = tracing::info_span!("checkpoint", id = self.next_id()).entered();
        let plan = self.coordinator.plan;
        let barrier = AlignedBarrier {
            id: self.next_id(),
            time: self.coordinator.host.now(),
            is_draining: self.coordinator.control.is_draining(),
            stops,
            commit_counts: plan.metrics.lock().commit_counts(plan.graph.steps().len()),
        };
        self.handle(Event::BarrierAligned(barrier))
    }

    /// Gives the protocol an event, and carries out all that follows from it.
    pub(super) fn handle(&mut self, event: Event) -> Result<Option<Ending>> {
        let actions = self.protocol.handle(event);
        self.execute(actions)
    }

    fn execute(&mut self, actions: Vec<Action>) -> Result<Option<Ending>> {
        let store = self.coordinator.store.as_ref();
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Store { checkpoint, .. } => {
                    self.store(&checkpoint.manifest)?;
                    actions.extend(self.protocol.handle(Event::CheckpointStored {
                        id: checkpoint.manifest.id,
                    }));
                }
                Action::RecordCommit(checkpoint) => {
                    if let Some(store) = store {
                        store.mark_committed(
                            checkpoint.manifest.id,
                            &self.rejected_since_latest(),
                        )?;
                    }
                    actions.extend(self.protocol.handle(Event::CommitRecorded));
                }
                Action::Acknowledge(_) => {
                    let steps = self.coordinator.plan.graph.steps();
                    for (step, callback) in mem::take(&mut self.next).callbacks {
                        Error::catch(callback)
                            .map_err(|error| error.in_step(&steps[step].label))?;
                    }
                }
                Action::Prune { keep } => {
                    let Some(store) = store else { continue };
                    let listing = match self.listing.take() {
                        Some(listing) => listing,
                        None => store.listing()?,
                    };
                    let keep: Vec<&Manifest> =
                        keep.iter().map(|checkpoint| &checkpoint.manifest).collect();
                    store.prune(&keep, listing, &mut self.state_files)?;
                }
                Action::End(ending) => return Ok(Some(ending)),
                _ => self.sinks.execute(&action, &self.published_at_start)?,
            }
        }
        Ok(None)
    }

    /// Writes the next checkpoint's state files that are still in memory.
    fn write_state_files(&mut self) -> Result<()> {
        let files = mem::take(&mut self.next.files);
        let Some(store) = &self.coordinator.store else {
            return Ok(());
        };
        self.state_files
            .extend(files.iter().map(|file| file.name.clone()));
        store.put_state(files)
    }

    /// Writes a checkpoint's state files, and then its manifest, without which a restore does not
    /// see the checkpoint.
    fn store(&mut self, manifest: &Manifest) -> Result<()> {
        let Some(store) = &self.coordinator.store else {
            return Ok(());
        };
        self.write_state_files()?;
        let (manifest_bytes, listing) = store.append(manifest)?;
        self.listing = Some(listing);
        self.latest_manifest_bytes = manifest_bytes;
        self.latest_pauses = [self.latest_pauses[1], self.next.longest_pause];
        let mut totals = self.coordinator.plan.metrics.lock();
        totals.record_checkpoint(
            manifest.id,
            self.next.state_bytes + manifest_bytes,
            self.next.longest_pause,
        );
        Ok(())
    }
}
