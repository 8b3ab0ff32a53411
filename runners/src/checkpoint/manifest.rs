//! The one file that makes a checkpoint real. Its fields are stored by name, so their names are the format.

use std::collections::{BTreeMap, BTreeSet};

use panewise_sdk::checkpoint::{Encoded, KeyGroups, Snapshot};
use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use crate::stage::Sample;
use crate::tally::Counts;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) id: u64,
    /// The checkpoint whose state it holds, or 0 for none. That is an earlier one if this is a *claim*: the
    /// copy with which an attempt begins, and which fences off any other.
    pub(crate) taken: u64,
    /// That of the process that wrote it.
    pub(crate) token: u32,
    pub(crate) time: Timestamp,
    pub(crate) phase: Phase,
    pub(crate) is_savepoint: bool,
    /// The flags that act once, such as `--drop-state x`, and have.
    pub(crate) orders: BTreeSet<String>,
    /// How many elements have ever gone to sinks, which shows whether a rollback would repeat any.
    pub(crate) written: u64,
    pub(crate) steps: BTreeMap<String, StepState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Running,
    Draining,
    Drained,
    Completed,
}

impl Phase {
    pub(crate) fn is_last(self) -> bool {
        matches!(self, Self::Drained | Self::Completed)
    }
}

/// What all the instances of one step gave. See [`Snapshot`](panewise_sdk::checkpoint::Snapshot).
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StepState {
    /// Absent for a step that can have no state.
    pub(crate) identity: Option<Identity>,
    /// In a job's last manifest: a hash of what the step was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) definition: Option<u64>,
    pub(crate) counts: Counts,
    pub(crate) watermark: Option<Timestamp>,
    pub(crate) floors: Vec<Timestamp>,
    pub(crate) items: Vec<Encoded>,
    pub(crate) receipts: Vec<Encoded>,
    /// The log of its keyed state, oldest first.
    pub(crate) pieces: Vec<Piece>,
    pub(crate) samples: Vec<Sample>,
}

/// A file of records.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub(crate) file: String,
    pub(crate) checkpoint: u64,
    /// The key groups whose records in it still count.
    pub(crate) groups: KeyGroups,
    pub(crate) bytes: u64,
    pub(crate) checksum: u64,
    /// Where Flink has the records, and `file` is the name of their step there: a copy of those that every instance needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) shared: Option<Encoded>,
}

impl Manifest {
    /// That of a job that has not begun.
    pub(crate) fn empty() -> Self {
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

    pub(crate) fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.steps.values().flat_map(|step| &step.pieces)
    }

    /// Whether its commit leaves a mark, without which a restore commits it again.
    pub(crate) fn publishes(&self) -> bool {
        self.phase.is_last() || self.steps.values().any(|step| !step.receipts.is_empty())
    }

    pub(crate) fn forget_receipts(&mut self) {
        self.steps.values_mut().for_each(|step| step.receipts.clear());
    }
}

impl StepState {
    pub(crate) fn holds_state(&self) -> bool {
        !(self.items.is_empty() && self.receipts.is_empty() && self.pieces.is_empty())
    }

    /// Takes one instance's part, but for its records. It leaves there only what would hold for a later checkpoint too.
    pub(crate) fn absorb(&mut self, part: &mut Self) {
        self.counts += part.counts;
        self.watermark = self.watermark.into_iter().chain(part.watermark).min();
        self.floors = std::mem::take(&mut self.floors).max(part.floors.clone());
        self.items.extend_from_slice(&part.items);
        self.receipts.append(&mut part.receipts);
        self.samples.append(&mut part.samples);
    }

    /// One instance's part, with its receipts taken out of its snapshot.
    pub(crate) fn part(snapshot: &mut Snapshot, counts: Counts) -> Self {
        let (floors, items, receipts) =
            (snapshot.floors.clone(), snapshot.items.clone(), std::mem::take(&mut snapshot.receipts));
        Self { counts, watermark: snapshot.watermark, floors, items, receipts, ..Self::default() }
    }

    /// Drops the records of these groups from before a checkpoint.
    pub(crate) fn trim(&mut self, groups: KeyGroups, needs_since: u64) {
        let old = self.pieces.iter_mut().filter(|piece| piece.checkpoint < needs_since);
        old.for_each(|piece| piece.groups.0 &= !groups.0);
        self.pieces.retain(|piece| piece.groups.0 != 0);
    }
}
