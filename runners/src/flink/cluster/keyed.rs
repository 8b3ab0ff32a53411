//! The log of a worker's keyed state, as entries in Flink's state for each key group.
//!
//! An entry's number is its checkpoint's, followed by a count. The manifest lists them as pieces, so a missing one is noticed.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;

use panewise_sdk::checkpoint::{Encoded, KeyGroups, Record, Replay};
use panewise_sdk::graph::Step;
use panewise_sdk::{Error, KEY_GROUPS, Result};

use super::frames::{Frame, Outlet, Tag, gone};
use crate::checkpoint::ledger::Ledger;
use crate::checkpoint::manifest::Piece;

const COUNT_BITS: u32 = 20;
/// The size at which an entry is full.
const ENTRY: usize = 1 << 20;

pub(super) struct Log<'a> {
    step: &'a Step,
    groups: KeyGroups,
    outlet: &'a Outlet,
    /// What the leader has not been told of.
    pub(super) new: Vec<Piece>,
    /// For each group, the number of the next entry.
    next: [u64; KEY_GROUPS],
    needs_since: u64,
}

fn each(groups: KeyGroups) -> impl Iterator<Item = usize> {
    (0..KEY_GROUPS).filter(move |group| groups.0 >> group & 1 == 1)
}

impl<'a> Log<'a> {
    pub(super) fn new(step: &'a Step, groups: KeyGroups, outlet: &'a Outlet) -> Self {
        Self { step, groups, outlet, new: Vec::new(), next: [0; KEY_GROUPS], needs_since: 0 }
    }

    /// Adds those of the records that are in `groups` and are its own.
    pub(super) fn append(&mut self, checkpoint: u64, records: &[u8], groups: KeyGroups) -> Result<()> {
        let (file, shared_table) =
            (self.step.label.name.clone(), self.step.state.as_ref().and_then(|state| state.shared_table));
        let mut piece = Piece { file, checkpoint, groups: KeyGroups(0), bytes: 0, checksum: 0, shared: None };
        let (mut entries, mut shared) = (vec![Vec::new(); KEY_GROUPS], Vec::new());
        let mut put = |group: usize, entry: &mut Vec<u8>| {
            let number = self.next[group].max(checkpoint << COUNT_BITS);
            self.next[group] = number + 1;
            piece.groups.0 |= 1 << group;
            piece.bytes += entry.len() as u64;
            self.outlet.send(Tag::Put, group as i32, number, &std::mem::take(entry))
        };
        Record::each(records, KeyGroups(groups.0 & self.groups.0), |record| {
            if Some(record.table) == shared_table {
                record.append_to(&mut shared);
            }
            let entry = &mut entries[record.group];
            record.append_to(entry);
            if entry.len() >= ENTRY { put(record.group, entry) } else { Ok(()) }
        })?;
        entries
            .iter_mut()
            .enumerate()
            .filter(|(_, entry)| !entry.is_empty())
            .try_for_each(|(group, entry)| put(group, entry))?;
        piece.shared = (!shared.is_empty()).then_some(Encoded(shared));
        self.new.extend((piece.bytes > 0).then_some(piece));
        Ok(())
    }

    /// Copies its share of a local runner's log.
    pub(super) fn import(&mut self, checkpoint: u64, ledger: &Ledger, pieces: &[Piece]) -> Result<()> {
        let groups = self.groups.0;
        let mut own = pieces.iter().filter(|piece| piece.groups.0 & groups != 0);
        own.try_for_each(|piece| self.append(checkpoint, &ledger.records(piece)?, piece.groups))
    }

    /// Removes the entries from before a checkpoint.
    pub(super) fn trim(&mut self, needs_since: u64) -> Result<()> {
        if needs_since <= self.needs_since {
            return Ok(());
        }
        self.needs_since = needs_since;
        each(self.groups)
            .try_for_each(|group| self.outlet.send(Tag::Trim, group as i32, needs_since << COUNT_BITS, &[]))
    }

    /// Gives the records of some key groups, each group's oldest first. Of another instance's it has those that are shared.
    pub(super) fn replay(
        &self,
        pieces: &[Piece],
        groups: KeyGroups,
        signals: &Receiver<Frame>,
        visit: Replay<'_>,
    ) -> Result<()> {
        let foreign = KeyGroups(groups.0 & !self.groups.0);
        for piece in pieces {
            let shared = piece.shared.as_ref().map_or(&[][..], |shared| &shared.0);
            Record::each(shared, KeyGroups(foreign.0 & piece.groups.0), &mut *visit)?;
        }
        for group in each(KeyGroups(groups.0 & self.groups.0)) {
            let mut wanted = Vec::from_iter(
                pieces.iter().filter(|piece| piece.groups.0 >> group & 1 == 1).map(|piece| piece.checkpoint),
            );
            wanted.dedup();
            let mut entries = BTreeMap::new();
            if !wanted.is_empty() {
                self.outlet.send(Tag::Fetch, group as i32, 0, &[])?;
                while let Frame { a: 1, b: number, payload, .. } = signals.recv().map_err(gone)? {
                    entries.insert(number, payload);
                }
            }
            for checkpoint in wanted {
                if !entries.contains_key(&(checkpoint << COUNT_BITS)) {
                    let cause =
                        format!("Flink has no records of its key group {group} from checkpoint {checkpoint}");
                    return Err(Error::refused("damaged_checkpoint", cause)
                        .help("give another checkpoint to --from-savepoint"));
                }
                let mut entries = entries.range(checkpoint << COUNT_BITS..(checkpoint + 1) << COUNT_BITS);
                entries.try_for_each(|(_, records)| Record::each(records, KeyGroups::ALL, &mut *visit))?;
            }
        }
        Ok(())
    }
}
