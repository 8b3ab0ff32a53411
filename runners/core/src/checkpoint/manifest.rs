//! The manifest: the file that describes a checkpoint. A checkpoint exists once its manifest has
//! been written.
//!
//! The fields of these types are stored by name, so their names are part of the checkpoint format.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! step's keyed state is stored as a *log* of changes, which consists of files called *segments*. A
//! *committable* (`receipts` in the code) describes output that a sink has staged but not yet
//! published. A *key group* is, as in Flink, the unit in which keyed state is divided among a
//! step's parallel instances, and `KeyGroups` is a bit mask of key groups. A *rejected* record is
//! one that a sink could not write, and sent to its dead-letter output. To *drain* a job is to end
//! its sources, fire every window and finish for good.

use std::collections::{BTreeMap, BTreeSet};

use panewise_sdk::checkpoint::{Encoded, KeyGroups, StateRevision};
use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use crate::metrics::Counts;

/// The description of one checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    /// The checkpoint's number.
    pub id: u64,
    /// The number of the checkpoint at which the state was captured, or 0 if there is no state.
    ///
    /// This number is below `id` if the manifest is a *claim*. An attempt begins by writing a
    /// claim, which is a copy of the restored manifest under the next checkpoint number. Any other
    /// running copy of the job then finds that number taken, and fails.
    pub taken: u64,
    /// The random number that identifies the process that wrote the manifest.
    pub token: u32,
    /// The wall-clock time at which the manifest was made.
    pub time: Timestamp,
    /// How far the job had come.
    pub phase: Phase,
    /// Whether the manifest belongs to a savepoint, which no job may write to.
    pub is_savepoint: bool,
    /// The command-line flags that act only once, such as `--drop-state x`, and have already been
    /// applied.
    pub orders: BTreeSet<String>,
    /// How many elements have gone to sinks, over all runs of the job. Comparing this count with a
    /// savepoint's shows whether going back to the savepoint would repeat output.
    pub written: u64,
    /// The [`StateRevision`] that the job first started with. The revision says by which rules
    /// steps derive keys and stored values, since a release of Panewise may change those rules.
    #[serde(default)]
    pub revision: u32,
    /// The state of each step, by name.
    pub steps: BTreeMap<String, StepState>,
}

/// Numbers of rejected records, by the name of the sink's step.
pub(crate) type RejectedByStep = BTreeMap<String, u64>;

/// How far a job had come at a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The job was reading its input.
    Running,
    /// The job had been told to drain, and had not finished yet.
    Draining,
    /// The job had finished by being drained.
    Drained,
    /// The job had finished because its inputs ended.
    Completed,
}

impl Phase {
    /// Returns whether the job had finished, so that no checkpoint follows.
    pub fn is_last(self) -> bool {
        matches!(self, Self::Drained | Self::Completed)
    }
}

/// The snapshots of all the instances of one step, combined. See
/// [`Snapshot`](panewise_sdk::checkpoint::Snapshot).
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepState {
    /// What a restore recognizes the step by, or `None` if the step can have no state.
    pub identity: Option<Identity>,
    /// A hash of what the step does. Only a job's last manifest has it, so that a finished job that
    /// is run again can tell whether its pipeline has changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub definition: Option<u64>,
    /// The step's counts of elements (received, emitted, late and so on), over all runs of the job.
    pub counts: Counts,
    /// The lowest watermark among the step's instances.
    pub watermark: Option<Timestamp>,
    /// The floor of each of the step's tables (its numbered maps of keyed state). A window that
    /// ends at or before the floor has expired, and a restore skips it.
    pub floors: Vec<Timestamp>,
    /// The step's list-state items, such as the positions of a source's splits.
    pub items: Vec<Encoded>,
    /// A sink's committables, which describe the staged output that this checkpoint publishes.
    pub receipts: Vec<Encoded>,
    /// The segments of the step's keyed-state log, oldest first.
    pub pieces: Vec<LogSegment>,
    /// Samples of the step's panes, with which a restore detects that the user's closures have
    /// changed. `PaneSample` says which steps have samples.
    pub samples: Vec<PaneSample>,
}

/// One file of keyed-state records.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogSegment {
    /// The file's name in the store's folder of state files.
    pub file: String,
    /// The checkpoint for which the file was written.
    pub checkpoint: u64,
    /// The key groups whose records in the file are still needed.
    pub groups: KeyGroups,
    /// The file's size.
    pub bytes: u64,
    /// The checksum in the file's trailer.
    pub checksum: u64,
    /// A copy of the records that every instance of the step restores, whichever key groups it
    /// owns. This field is set only if a cluster engine, such as Flink, stores the records. In that
    /// case `file` is the name of the step, under which the engine keeps the records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Encoded>,
}

/// A few panes of a retracting grouping (a step that groups by key and window, and retracts each
/// pane before replacing it). The user's closures turn those panes into the input of later
/// groupings, and the sample also has a digest (hash) of that input for each later grouping. A
/// restore sends the panes through the current closures, and compares the digests.
#[derive(Clone, Serialize, Deserialize)]
pub struct PaneSample {
    /// One batch of panes, encoded.
    pub panes: Encoded,
    /// The number of panes in the batch.
    pub count: usize,
    /// The digest at each later grouping, by that grouping's name. A grouping that received nothing
    /// is left out.
    pub digests: BTreeMap<String, u64>,
}

impl Manifest {
    /// Returns the manifest of a job that has not begun.
    pub fn empty() -> Self {
        Self {
            id: 0,
            taken: 0,
            token: 0,
            time: Timestamp::EPOCH,
            phase: Phase::Running,
            is_savepoint: false,
            orders: BTreeSet::new(),
            written: 0,
            revision: StateRevision::CURRENT,
            steps: BTreeMap::new(),
        }
    }

    /// Returns the log segments of all steps.
    pub fn segments(&self) -> impl Iterator<Item = &LogSegment> {
        self.steps.values().flat_map(|step| &step.pieces)
    }

    /// Returns whether the checkpoint has output to commit, or is the job's last. The commit of
    /// such a checkpoint must be recorded in the store, or else a restore commits the checkpoint
    /// again.
    pub(crate) fn publishes(&self) -> bool {
        self.phase.is_last() || self.steps.values().any(|step| !step.receipts.is_empty())
    }

    /// Adds the records that sinks rejected after the manifest was made to the sinks' counts.
    pub(crate) fn add_rejected(&mut self, rejected: &RejectedByStep) {
        for (name, count) in rejected {
            if let Some(step) = self.steps.get_mut(name) {
                step.counts.rejected += count;
            }
        }
    }

    /// Removes the committables of all steps, once they have been committed.
    pub fn clear_committables(&mut self) {
        for step in self.steps.values_mut() {
            step.receipts.clear();
        }
    }
}

impl StepState {
    /// Returns whether the step has any list-state items, committables or keyed state.
    pub fn holds_state(&self) -> bool {
        !(self.items.is_empty() && self.receipts.is_empty() && self.pieces.is_empty())
    }

    /// Adds one instance's share of the state, apart from its committables and log segments.
    pub(crate) fn add_instance(&mut self, instance: &Self) {
        self.counts += instance.counts;
        self.watermark = self.watermark.into_iter().chain(instance.watermark).min();
        if instance.floors > self.floors {
            self.floors.clone_from(&instance.floors);
        }
        self.items.extend_from_slice(&instance.items);
        self.samples.extend_from_slice(&instance.samples);
    }

    /// Drops the keyed-state records of the key groups in `groups` (a bit mask) that were written
    /// before checkpoint `needs_since`.
    pub fn trim(&mut self, groups: KeyGroups, needs_since: u64) {
        for segment in &mut self.pieces {
            if segment.checkpoint < needs_since {
                segment.groups.0 &= !groups.0;
            }
        }
        self.pieces.retain(|segment| segment.groups.0 != 0);
    }
}
