//! Tracks the changes to a table, and writes them to checkpoints.
//!
//! A snapshot holds each changed key's windows from the first that changed. It also rewrites a few other
//! keys whole, going round the table. When a round is complete, the records from before it are not needed.
//! So the log is compacted a little at each checkpoint, and no pause is long unless much has changed.

use std::hash::Hash;

use super::LOOK_AHEAD;
use super::cold::Cold;
use super::table::{Slot, Table};
use crate::checkpoint::{Record, RecordWriter};
use crate::error::Result;
use crate::time::Timestamp;

/// A snapshot rewrites as many bytes as have changed, so the log is at most about this many times the state.
pub(super) const LONGEST_LOG: usize = 4;
/// However little has changed, it rewrites about a batch's worth, at this many bytes an element, and a
/// round takes at most so many snapshots.
const ELEMENT_BYTES: usize = 16;
const LONGEST_ROUND: usize = 128;
/// Up to this many removals are remembered even if the table has fewer keys.
const FEW_REMOVALS: usize = 4096;

/// What a table holds for a key, as it goes into records.
pub(crate) trait Logged<K>: Sized {
    fn empty() -> Self;

    /// Applies the rest of a record, which replaces the windows that end at or after `from`, without those that end by
    /// `floor`. Returns how many parts it has read, unless nothing is left.
    fn read(
        &mut self,
        record: &mut Record<'_>,
        from: Timestamp,
        floor: Timestamp,
    ) -> Result<Option<usize>>;

    /// How many windows or rows it has.
    fn parts(&self) -> usize;

    /// About how many bytes it takes.
    fn weight(&self) -> usize;

    /// Forgets which of its parts have changed, so that all are written.
    fn change_all(&mut self) {}

    /// Writes what has changed in the windows that end at or after `from`, or without that, everything.
    /// Returns whether the record needs no earlier one.
    fn write(
        &mut self,
        key: &K,
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool>;

    fn write_removal(key: &K, end: Timestamp, records: &mut RecordWriter<'_>) -> Result<()>;
}

pub(super) struct Journal<K> {
    /// Changes are entered in bursts, so that their cache misses overlap.
    recent: Vec<(Slot, Timestamp)>,
    /// A bit for each slot that has changed since the last snapshot.
    changed: Vec<u64>,
    /// For each such slot, a time before the end of every window that has.
    from: Vec<Timestamp>,
    /// The keys that lost a window before it expired, each with that window's end.
    removed: Vec<(K, Timestamp)>,
    /// The records of the keys that have been evicted since, with the removals that came before them.
    evicted: Vec<u8>,
    /// Whether the next snapshot writes every key, and so needs none of the above.
    starts_over: bool,
    /// Whether anything has changed or expired since the last round began.
    is_stale: bool,
    /// The checkpoint at which the current round began, the hash of the next cold key to rewrite, and after those the next slot.
    round: Option<(u64, Option<u64>, usize)>,
    /// The checkpoint at which the last complete round began.
    needs_since: u64,
    /// The most keys that the table has had in the checkpoints since then.
    peak: usize,
    /// The bytes that were rewritten beyond what was due, as for one large key. Later snapshots make up for them.
    debt: usize,
    /// How much of that each one makes up at least, so that the log has a bounded number of files.
    instalment: usize,
}

impl<K> Journal<K> {
    pub(super) fn new() -> Self {
        Self {
            recent: Vec::new(),
            changed: Vec::new(),
            from: Vec::new(),
            removed: Vec::new(),
            evicted: Vec::new(),
            starts_over: false,
            is_stale: true,
            round: None,
            needs_since: 0,
            peak: 0,
            debt: 0,
            instalment: 0,
        }
    }

    /// Notes a change to windows of a slot that end at or after `from`.
    #[inline]
    pub(super) fn change(&mut self, slot: Slot, from: Timestamp) {
        self.recent.push((slot, from));
        if self.recent.len() == LOOK_AHEAD {
            self.enter_recent();
        }
    }

    fn enter_recent(&mut self) {
        let slots = self
            .recent
            .iter()
            .map(|(slot, _)| slot.index() + 1)
            .fold(self.from.len(), usize::max);
        self.from.resize(slots.next_multiple_of(64), Timestamp::MAX);
        self.changed.resize(self.from.len() / 64, 0);
        for (slot, from) in self.recent.drain(..) {
            self.changed[slot.index() / 64] |= 1 << (slot.index() % 64);
            self.from[slot.index()] = self.from[slot.index()].min(from);
        }
    }

    /// Notes that a key has lost a window that had not expired. Writing every key costs as much as `keys` such notes.
    pub(super) fn remove(&mut self, key: K, end: Timestamp, keys: usize) {
        if self.removed.len() > keys.max(FEW_REMOVALS) {
            self.start_over();
        } else if !self.starts_over {
            self.removed.push((key, end));
        }
    }

    /// Takes the whole record of a key that leaves memory, since a round may have passed its new place and not its old.
    pub(super) fn evict<V: Logged<K>>(&mut self, record: &[u8], table: u8) -> Result<()> {
        let mut records = RecordWriter::unchecked(&mut self.evicted, table);
        self.removed
            .drain(..)
            .try_for_each(|(key, end)| V::write_removal(&key, end, &mut records))?;
        records.copy(if self.starts_over { &[] } else { record });
        Ok(())
    }

    /// Notes that windows may have expired.
    pub(super) fn expire(&mut self) {
        self.is_stale = true;
    }

    /// Forgets the changes and the slots, and makes up for that at the next snapshot. That holds all the state at once, so
    /// it is for tables without cold keys.
    pub(super) fn start_over(&mut self) {
        *self = Self {
            starts_over: true,
            ..Self::new()
        };
    }
}

impl<K: Hash + Eq> Journal<K> {
    /// Writes the records for checkpoint `id`, and returns the oldest checkpoint whose records are needed.
    pub(super) fn save<V: Logged<K>>(
        &mut self,
        table: &mut Table<K, V>,
        cold: Option<&Cold>,
        id: u64,
        batch_size: usize,
        records: &mut RecordWriter<'_>,
    ) -> Result<u64> {
        self.enter_recent();
        // Most of the log is then about keys that have gone, and what is left is cheap to write.
        let keys = table.len() + cold.map_or(0, Cold::len);
        if keys * LONGEST_LOG < self.peak && cold.is_none() {
            self.start_over();
        }
        self.peak = self.peak.max(keys);
        let (before, starts_over) = (records.len(), std::mem::take(&mut self.starts_over));
        if starts_over {
            (self.changed, self.from) = Default::default();
        }
        self.save_changes(table, records)?;
        self.is_stale |= records.len() > before;

        let due = (records.len() - before)
            .max(batch_size * ELEMENT_BYTES)
            .max(self.instalment);
        let (credit, debt) = (due.saturating_sub(self.debt), self.debt.saturating_sub(due));
        self.debt = debt;
        if credit > 0 && self.round.is_none() && std::mem::take(&mut self.is_stale) {
            self.round = Some((id, Some(0), 0));
        }
        if credit > 0 {
            self.rewrite(
                table,
                cold,
                if starts_over {
                    usize::MAX
                } else {
                    records.len() + credit
                },
                records,
            )?;
        }
        self.changed.fill(0);
        Ok(self.needs_since)
    }

    /// Carries the round on until the records have this length.
    fn rewrite<V: Logged<K>>(
        &mut self,
        table: &mut Table<K, V>,
        cold: Option<&Cold>,
        until: usize,
        records: &mut RecordWriter<'_>,
    ) -> Result<()> {
        let (Some((began, next_cold, next)), slots) = (&mut self.round, table.slots().len()) else {
            return Ok(());
        };
        let cold_keys = cold.map_or(0, Cold::len);
        if let Some((from, cold)) = next_cold.take().zip(cold) {
            let mut least = cold_keys / LONGEST_ROUND;
            *next_cold = cold.records(from, |record| {
                least = least.saturating_sub(1);
                records.copy(record);
                records.len() < until || least > 0
            })?;
            if next_cold.is_some() {
                return Ok(());
            }
        }
        let least = *next + slots / LONGEST_ROUND;
        while *next < slots {
            let is_written = self
                .changed
                .get(*next / 64)
                .is_some_and(|bits| bits >> (*next % 64) & 1 == 1);
            if let Some((key, state)) = table.get_mut(Slot::at(*next)).filter(|_| !is_written) {
                let before = records.len();
                if before >= until && *next >= least {
                    return Ok(());
                }
                state.write(key, None, records)?;
                self.debt = records.len().saturating_sub(until.max(before));
                self.instalment = self.debt / LONGEST_ROUND;
            }
            *next += 1;
        }
        (self.needs_since, self.peak, self.round) = (*began, table.len() + cold_keys, None);
        Ok(())
    }

    /// Leaves set only the bits of the keys that it has written whole.
    fn save_changes<V: Logged<K>>(
        &mut self,
        table: &mut Table<K, V>,
        records: &mut RecordWriter<'_>,
    ) -> Result<()> {
        records.copy(&std::mem::take(&mut self.evicted));
        self.removed
            .drain(..)
            .try_for_each(|(key, end)| V::write_removal(&key, end, records))?;
        for (word, bits) in self.changed.iter_mut().enumerate() {
            let mut left = *bits;
            while left != 0 {
                let bit = left.trailing_zeros() as usize;
                left &= left - 1;
                let from = std::mem::replace(&mut self.from[word * 64 + bit], Timestamp::MAX);
                let Some((key, state)) = table.get_mut(Slot::at(word * 64 + bit)) else {
                    continue;
                };
                *bits ^= u64::from(!state.write(key, Some(from), records)?) << bit;
            }
        }
        Ok(())
    }
}
