//! What a driver gives to the checkpoint protocol, and what it gets back.
//!
//! The protocol is a state machine, and its *driver* is the code that feeds it events and carries
//! out its actions. An *attempt* is one run of the job, from a start or a restore until the job
//! ends or fails. A *task* is one running instance of a stage (a chain of steps between two
//! shuffles). A *manifest* describes one checkpoint. A *committable* (`receipts` in the code)
//! describes output that a sink has staged but not yet published. A step's keyed state is stored as
//! a log of changes, and a *log segment* is one stored part of that log. `Publish` is the trait
//! through which a sink takes part in checkpoints. To *drain* a job is to end its sources, fire
//! every window and finish for good.

use std::collections::BTreeSet;
use std::sync::Arc;

use panewise_sdk::checkpoint::KeyGroups;
use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::checkpoint::finished;
use crate::checkpoint::identity::{self, Identity};
use crate::checkpoint::manifest::{Manifest, StepState};
use crate::metrics::Counts;
use crate::plan::Plan;
use crate::status::Ending;

/// Something that has happened in an attempt.
pub enum Event {
    /// A task has passed a barrier, or has finished.
    TaskSnapshot {
        /// The task's number among all the job's tasks.
        task: usize,
        /// The task's snapshot.
        snapshot: TaskSnapshot,
    },
    /// Every task has given its snapshot for a barrier, or its final snapshot.
    BarrierAligned(AlignedBarrier),
    /// A checkpoint is durable. This event may be late, repeated or missing.
    CheckpointStored {
        /// The number of the checkpoint.
        id: u64,
    },
    /// The commit of the latest checkpoint has been recorded durably, so that no restore repeats
    /// it.
    CommitRecorded,
    /// The attempt has failed or been stopped, and its tasks have ended.
    AttemptAbandoned,
}

/// Something that a driver must do.
pub enum Action {
    /// Call `Publish::prepare` of every sink, with the restored checkpoint, before any input is
    /// read.
    PrepareSinks(Arc<Checkpoint>),
    /// Call `Publish::seal` of every sink, which makes its staged output durable but not visible.
    SealSinks(Arc<Checkpoint>),
    /// Fail if another job has published to the same outputs since this attempt started.
    CheckSoleWriter,
    /// Store a checkpoint durably, and then report [`Event::CheckpointStored`].
    Store {
        /// The checkpoint.
        checkpoint: Arc<Checkpoint>,
        /// Whether the checkpoint's output has already been published. That happens only on a
        /// cluster engine, where the job's last checkpoint is stored again at each later barrier.
        is_committed: bool,
    },
    /// Call `Publish::commit` of every sink, which publishes its staged output.
    CommitSinks(Arc<Checkpoint>),
    /// Record durably that the checkpoint is committed, and then report [`Event::CommitRecorded`].
    RecordCommit(Arc<Checkpoint>),
    /// Run the checkpoint's commit callbacks, such as acknowledgements to a broker, and report the
    /// checkpoint to the user.
    Acknowledge(Arc<Checkpoint>),
    /// Call `Publish::sweep` of some sinks, which removes the output that earlier attempts staged.
    SweepSinks {
        /// The checkpoint whose staged output must be kept.
        checkpoint: Arc<Checkpoint>,
        /// The positions of the steps. Those that are not sinks are skipped.
        steps: Vec<usize>,
        /// Whether this attempt's staged output is removed too.
        is_last: bool,
    },
    /// Remove the stored checkpoints that are older than these.
    Prune {
        /// The checkpoints to keep.
        keep: Vec<Arc<Checkpoint>>,
    },
    /// End the job.
    End(Ending),
}

/// A checkpoint whose state has been assigned to the pipeline's steps.
pub struct Checkpoint {
    /// The checkpoint as it is stored.
    pub manifest: Manifest,
    /// The state of each step, in the order of the graph.
    pub steps: Vec<StepState>,
}

impl Checkpoint {
    /// Returns whether the job finishes with this checkpoint.
    pub fn is_last(&self) -> bool {
        self.manifest.phase.is_last()
    }
}

/// A barrier that has passed every task.
pub struct AlignedBarrier {
    /// The number of its checkpoint.
    pub id: u64,
    /// The wall-clock time.
    pub time: Timestamp,
    /// Whether the job has been told to drain.
    pub is_draining: bool,
    /// Whether the driver stops the job at this checkpoint.
    pub stops: bool,
    /// For each step, the counts from its commits in this attempt, such as the number of records
    /// that a sink's server rejected during a commit.
    pub commit_counts: Vec<Counts>,
}

/// One task's part of a checkpoint, without its keyed-state records.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskSnapshot {
    /// Whether the task has finished.
    pub is_final: bool,
    /// The key groups that the task owns.
    pub groups: KeyGroups,
    /// One entry for each of the task's operators.
    pub steps: Vec<StepSnapshot>,
}

/// One operator's part of a [`TaskSnapshot`].
#[derive(Clone, Serialize, Deserialize)]
pub struct StepSnapshot {
    /// The position of the operator's step in the graph.
    pub step: usize,
    /// The operator's state. Its committables and log segments are only the new ones.
    pub state: StepState,
    /// The oldest checkpoint whose keyed-state records the operator still needs.
    pub needs_since: u64,
}

/// Who stores a job's checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageOwner {
    /// Nobody stores checkpoints. The job's only checkpoint is its end, where it commits all its
    /// output.
    Nobody,
    /// The driver stores the checkpoints, and makes savepoints as independent copies.
    Driver,
    /// A cluster engine, such as Flink, stores the checkpoints, and makes savepoints without asking
    /// the driver.
    Engine,
}

/// What the protocol needs to know about a job.
pub struct JobInfo {
    /// The steps, in the order of the graph.
    pub steps: Vec<StepInfo>,
    /// How many instances of stages the job has.
    pub tasks: usize,
    /// The random number that identifies the process which drives the protocol.
    pub token: u32,
    /// The command-line flags that act only once, such as `--drop-state x`. Manifests record them,
    /// so that a later run does not apply them again.
    pub applied_flags: BTreeSet<String>,
    /// Who stores the checkpoints.
    pub storage: StorageOwner,
}

/// What manifests record about one step.
pub struct StepInfo {
    /// The step's name.
    pub name: String,
    /// The kind and settings by which a restore recognizes the step, if the step can have state.
    pub identity: Option<Identity>,
    /// A hash of what the step does, for the job's last manifest.
    pub definition: Option<u64>,
    /// Whether the step is a sink that does not discard its elements.
    pub is_output: bool,
}

impl JobInfo {
    /// Describes one attempt at a plan.
    pub fn new(
        plan: &Plan,
        token: u32,
        applied_flags: BTreeSet<String>,
        storage: StorageOwner,
    ) -> Self {
        let mut steps = Vec::new();
        for step in plan.graph().steps() {
            steps.push(StepInfo {
                name: step.label.name.clone(),
                identity: None,
                definition: None,
                is_output: step.sink().is_some_and(|sink| !sink.discards),
            });
        }
        if storage != StorageOwner::Nobody {
            for (index, identity) in identity::step_identities(plan.graph())
                .into_iter()
                .enumerate()
            {
                steps[index].identity = identity;
                steps[index].definition = Some(finished::definition(&plan.graph().steps()[index]));
            }
        }
        let tasks = plan.stages().iter().map(|stage| stage.instances).sum();
        Self {
            steps,
            tasks,
            token,
            applied_flags,
            storage,
        }
    }
}
