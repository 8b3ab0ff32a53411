//! The one file that makes a checkpoint real. Its fields are stored by name, so their names are the format.

use std::collections::{BTreeMap, BTreeSet};

use panewise_sdk::checkpoint::{Encoded, KeyGroups};
use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use crate::metrics::Counts;

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub id: u64,
    /// The checkpoint whose state it holds, or 0 for none. That is an earlier one if this is a *claim*: the
    /// copy with which an attempt begins, and which fences off any other.
    pub taken: u64,
    /// That of the process that wrote it.
    pub token: u32,
    pub time: Timestamp,
    pub phase: Phase,
    pub is_savepoint: bool,
    /// The flags that act once, such as `--drop-state x`, and have.
    pub orders: BTreeSet<String>,
    /// How many elements have ever gone to sinks, which shows whether a rollback would repeat any.
    pub written: u64,
    pub steps: BTreeMap<String, StepState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Running,
    Draining,
    Drained,
    Completed,
}

impl Phase {
    pub fn is_last(self) -> bool {
        matches!(self, Self::Drained | Self::Completed)
    }
}

/// What all the instances of one step gave. See [`Snapshot`](panewise_sdk::checkpoint::Snapshot).
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepState {
    /// Absent for a step that can have no state.
    pub identity: Option<Identity>,
    /// In a job's last manifest: a hash of what the step was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub definition: Option<u64>,
    pub counts: Counts,
    pub watermark: Option<Timestamp>,
    pub floors: Vec<Timestamp>,
    pub items: Vec<Encoded>,
    pub receipts: Vec<Encoded>,
    /// The log of its keyed state, oldest first.
    pub pieces: Vec<LogSegment>,
    pub samples: Vec<PaneSample>,
}

/// A file of records.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogSegment {
    pub file: String,
    pub checkpoint: u64,
    /// The key groups whose records in it still count.
    pub groups: KeyGroups,
    pub bytes: u64,
    pub checksum: u64,
    /// Where a cluster engine has the records, and `file` is the name of their step there: a copy of those that every instance needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Encoded>,
}

/// A few of a retracting grouping's panes, with digests of what they became at each later grouping.
#[derive(Clone, Serialize, Deserialize)]
pub struct PaneSample {
    pub panes: Encoded,
    pub count: usize,
    /// By the name of the later grouping. One that got nothing is left out.
    pub digests: BTreeMap<String, u64>,
}

impl Manifest {
    /// That of a job that has not begun.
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
            steps: BTreeMap::new(),
        }
    }

    pub fn pieces(&self) -> impl Iterator<Item = &LogSegment> {
        self.steps.values().flat_map(|step| &step.pieces)
    }

    /// Whether its commit leaves a mark, without which a restore commits it again.
    pub(crate) fn publishes(&self) -> bool {
        self.phase.is_last() || self.steps.values().any(|step| !step.receipts.is_empty())
    }

    pub fn forget_receipts(&mut self) {
        self.steps
            .values_mut()
            .for_each(|step| step.receipts.clear());
    }
}

impl StepState {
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

    /// Drops the records of these groups from before a checkpoint.
    pub fn trim(&mut self, groups: KeyGroups, needs_since: u64) {
        let old = self
            .pieces
            .iter_mut()
            .filter(|segment| segment.checkpoint < needs_since);
        old.for_each(|segment| segment.groups.0 &= !groups.0);
        self.pieces.retain(|segment| segment.groups.0 != 0);
    }
}
