//! Tracks the changes to a table, and writes them to incremental checkpoints.
//!
//! The records of successive snapshots form the table's *log*. For each changed key, a snapshot
//! holds the key's earliest changed window and all its later windows. A snapshot also rewrites a
//! few unchanged keys in full, continuing where the previous snapshot stopped. One pass over the
//! whole table is a *round*. When a round is complete, the records from before the round are no
//! longer needed. So each checkpoint compacts the log a little, and a snapshot pauses processing
//! for long only if much has changed.
//!
//! A *table* maps keys to their state, and a *slot* is a key's position in the table. A *cold* key
//! has been evicted from memory to disk, and has no slot. A *snapshot* is the table's contribution
//! to one checkpoint, and consists of *records*, each of which is an encoded change to one key. A
//! snapshot's *quota* is the number of bytes of unchanged keys that it should rewrite.

use std::hash::Hash;
use std::sync::Arc;

use super::LOOK_AHEAD;
use super::cold::ColdKeys;
use super::table::{Slot, Table};
use crate::checkpoint::{Record, RecordBuffer, RecordWriter};
use crate::error::Result;
use crate::spill::MemoryBudget;
use crate::time::Timestamp;

/// The approximate maximum ratio of the log's size to the state's size. The bound holds because a
/// snapshot rewrites as many bytes of unchanged keys as it writes for changed keys.
pub(super) const MAX_LOG_RATIO: usize = 4;
/// The assumed size of an element in bytes. However little has changed, a snapshot's quota is at
/// least this size times the job's batch size (the number of elements that move between operators
/// as a unit).
const ELEMENT_BYTES: usize = 16;
/// The most snapshots that a round may take.
const MAX_ROUND_SNAPSHOTS: usize = 128;
/// The journal remembers as many removals as the table has keys, but at least this many. Beyond
/// that number, the next snapshot writes every key instead.
const MIN_REMEMBERED_REMOVALS: usize = 4096;
/// The journal requests an early checkpoint when the records of evicted keys exceed both the memory
/// budget and this size.
const MIN_EVICTED_BYTES_FOR_CHECKPOINT: usize = 16 << 20;

/// The state that a table holds for one key, which can be written to and read from checkpoint
/// records. The state consists of *parts*, which are windows, or rows of a sorted map.
pub(crate) trait KeyState<K>: Sized {
    /// Returns the state of a new key.
    fn empty() -> Self;

    /// Applies a record whose key has already been read. The record replaces the windows that end
    /// at or after `from`. Windows that end at or before `floor` have expired, and are skipped.
    ///
    /// Returns the number of parts read, or `None` if the key has no state left.
    fn read(
        &mut self,
        record: &mut Record<'_>,
        from: Timestamp,
        floor: Timestamp,
    ) -> Result<Option<usize>>;

    /// Returns the number of windows or rows.
    fn part_count(&self) -> usize;

    /// Returns roughly how many bytes the state takes in memory.
    fn weight(&self) -> usize;

    /// Marks all the parts as changed, so that the next record holds all of them.
    fn mark_all_changed(&mut self) {}

    /// Writes the changes to the windows that end at or after `from`, or the whole state if `from`
    /// is `None`. Returns whether the record is complete, so that a restore needs no earlier record
    /// of the key.
    fn write(
        &mut self,
        key: &K,
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool>;

    /// Writes a record that removes the key's windows that end at or after `end`.
    fn write_removal(key: &K, end: Timestamp, records: &mut RecordWriter<'_>) -> Result<()>;
}

/// A change to the key in `slot`, which affects the windows that end at or after `from`.
struct Change {
    slot: Slot,
    from: Timestamp,
}

/// The removal of a key's window before the window expired.
struct Removal<K> {
    key: K,
    window_end: Timestamp,
}

/// The progress of a round. A round rewrites the cold keys first, and then the keys in memory.
struct Round {
    /// The id of the checkpoint at which the round began.
    first_checkpoint: u64,
    /// The hash of the next cold key to rewrite, or `None` once the cold keys are done.
    next_cold_hash: Option<u64>,
    /// The index of the next slot to rewrite.
    next_slot: usize,
}

/// The changes to one table since its last snapshot, and the progress of its log's compaction.
pub(super) struct Journal<K> {
    /// The changes that are not in `changed` and `changed_from` yet. They are applied in bursts, so
    /// that their cache misses overlap.
    recent: Vec<Change>,
    /// A bit for each slot, which is set if the slot has changed since the last snapshot.
    changed: Vec<u64>,
    /// For each changed slot, a time at or before the end of every window that has changed.
    changed_from: Vec<Timestamp>,
    /// The removals that have not been written yet.
    removed: Vec<Removal<K>>,
    /// The records of the keys that have been evicted since the last snapshot, with the removals
    /// that came before them.
    evicted: RecordBuffer,
    /// Whether the next snapshot writes every key, and so needs none of the fields above.
    starts_over: bool,
    /// Whether anything has changed or expired since the last round began.
    is_stale: bool,
    /// The round that is in progress.
    round: Option<Round>,
    /// The id of the checkpoint at which the last complete round began.
    needs_since: u64,
    /// The most keys that the table has had in any checkpoint since `needs_since`.
    peak_keys: usize,
    /// The bytes that were rewritten beyond a snapshot's quota, as happens for one large key. Later
    /// snapshots rewrite that much less.
    debt: usize,
    /// The minimum quota of a snapshot. This minimum reduces `debt` to zero within a limited number
    /// of snapshots, so that the round finishes and the log spans a limited number of checkpoint
    /// files.
    min_quota: usize,
}

impl<K> Journal<K> {
    pub(super) fn new() -> Self {
        Self {
            recent: Vec::new(),
            changed: Vec::new(),
            changed_from: Vec::new(),
            removed: Vec::new(),
            evicted: RecordBuffer::default(),
            starts_over: false,
            is_stale: true,
            round: None,
            needs_since: 0,
            peak_keys: 0,
            debt: 0,
            min_quota: 0,
        }
    }

    /// Records a change to the slot's windows that end at or after `from`.
    #[inline]
    pub(super) fn change(&mut self, slot: Slot, from: Timestamp) {
        self.recent.push(Change { slot, from });
        if self.recent.len() == LOOK_AHEAD {
            self.apply_recent();
        }
    }

    /// Moves the changes in `recent` to `changed` and `changed_from`.
    fn apply_recent(&mut self) {
        let slots = self
            .recent
            .iter()
            .map(|change| change.slot.index() + 1)
            .fold(self.changed_from.len(), usize::max);
        self.changed_from
            .resize(slots.next_multiple_of(64), Timestamp::MAX);
        self.changed.resize(self.changed_from.len() / 64, 0);
        for Change { slot, from } in self.recent.drain(..) {
            let index = slot.index();
            self.changed[index / 64] |= 1 << (index % 64);
            self.changed_from[index] = self.changed_from[index].min(from);
        }
    }

    /// Records that a key has lost a window that had not expired. Once there are more removals than
    /// `key_count`, writing every key is cheaper, so the journal starts over.
    pub(super) fn remove(&mut self, key: K, window_end: Timestamp, key_count: usize) {
        if self.removed.len() > key_count.max(MIN_REMEMBERED_REMOVALS) {
            self.start_over();
        } else if !self.starts_over {
            self.removed.push(Removal { key, window_end });
        }
    }

    /// Encodes the pending removals as records in `evicted`, which spills to disk when `budget` is
    /// short of memory. Call this before keys are evicted. `table` is the table's number among the
    /// tables of its operator.
    ///
    /// Each eviction of a key adds a record to `evicted`, and only a snapshot empties it. So once
    /// `evicted` is large, this method requests an early checkpoint.
    pub(super) fn spill_removals<V: KeyState<K>>(
        &mut self,
        table: u8,
        budget: &Arc<MemoryBudget>,
    ) -> Result<()> {
        if self.evicted.len() > budget.limit().max(MIN_EVICTED_BYTES_FOR_CHECKPOINT) {
            budget.demand_checkpoint();
        }
        self.evicted.spill_under(budget);
        // An `unchecked` writer decodes only a small sample of its records to verify them.
        let mut records = RecordWriter::unchecked(&mut self.evicted, table);
        for removal in self.removed.drain(..) {
            V::write_removal(&removal.key, removal.window_end, &mut records)?;
        }
        Ok(())
    }

    /// Keeps the complete record of an evicted key for the next snapshot. The round would otherwise
    /// miss the key, if the round has already rewritten the cold keys but has not yet reached the
    /// key's slot.
    pub(super) fn evict(&mut self, record: &[u8], table: u8) -> Result<()> {
        if self.starts_over {
            return Ok(());
        }
        RecordWriter::unchecked(&mut self.evicted, table).copy(record)
    }

    /// Records that windows may have expired, so that a new round is worthwhile.
    pub(super) fn expire(&mut self) {
        self.is_stale = true;
    }

    /// Forgets all changes and slots, and makes the next snapshot write every key instead. That
    /// snapshot is slow if it must read cold keys from disk, so only a restore that has dropped
    /// fields calls this for a table with cold keys.
    pub(super) fn start_over(&mut self) {
        *self = Self {
            starts_over: true,
            ..Self::new()
        };
    }
}

impl<K: Hash + Eq> Journal<K> {
    /// Writes the records for the checkpoint `id`. `batch_size` is the job's batch size. Returns
    /// the id of the oldest checkpoint whose records are still needed.
    pub(super) fn save<V: KeyState<K>>(
        &mut self,
        table: &mut Table<K, V>,
        cold: Option<&ColdKeys>,
        id: u64,
        batch_size: usize,
        records: &mut RecordWriter<'_>,
    ) -> Result<u64> {
        self.apply_recent();
        // If the table has shrunk a lot, most of the log is about keys that no longer exist, and
        // the remaining keys are cheap to write.
        let keys = table.len() + cold.map_or(0, ColdKeys::len);
        if keys * MAX_LOG_RATIO < self.peak_keys && cold.is_none() {
            self.start_over();
        }
        self.peak_keys = self.peak_keys.max(keys);
        let start = records.len();
        let starts_over = std::mem::take(&mut self.starts_over);
        if starts_over {
            self.changed = Vec::new();
            self.changed_from = Vec::new();
        }
        self.save_changes(table, records)?;
        let changed_bytes = records.len() - start;
        if changed_bytes > 0 {
            self.is_stale = true;
        }

        // What earlier snapshots rewrote beyond their quotas (`debt`) is deducted from the quota
        // first. The rest of the quota is spent on the round.
        let quota = changed_bytes
            .max(batch_size * ELEMENT_BYTES)
            .max(self.min_quota);
        let bytes_to_rewrite = quota.saturating_sub(self.debt);
        self.debt = self.debt.saturating_sub(quota);
        if bytes_to_rewrite > 0 {
            if self.round.is_none() && self.is_stale {
                self.is_stale = false;
                self.round = Some(Round {
                    first_checkpoint: id,
                    next_cold_hash: Some(0),
                    next_slot: 0,
                });
            }
            let target_len = if starts_over {
                usize::MAX
            } else {
                records.len() + bytes_to_rewrite
            };
            self.rewrite(table, cold, target_len, records)?;
        }
        self.changed.fill(0);
        Ok(self.needs_since)
    }

    /// Continues the round until `records` is `target_len` bytes long, and the round has advanced
    /// far enough to finish within [`MAX_ROUND_SNAPSHOTS`] snapshots.
    fn rewrite<V: KeyState<K>>(
        &mut self,
        table: &mut Table<K, V>,
        cold: Option<&ColdKeys>,
        target_len: usize,
        records: &mut RecordWriter<'_>,
    ) -> Result<()> {
        let Some(round) = &mut self.round else {
            return Ok(());
        };
        let cold_keys = cold.map_or(0, ColdKeys::len);
        if let Some(from_hash) = round.next_cold_hash.take()
            && let Some(cold) = cold
        {
            let mut min_keys_left = cold_keys / MAX_ROUND_SNAPSHOTS;
            round.next_cold_hash = cold.records(from_hash, |record| {
                min_keys_left = min_keys_left.saturating_sub(1);
                records.copy(record)?;
                Ok(records.len() < target_len || min_keys_left > 0)
            })?;
            if round.next_cold_hash.is_some() {
                return Ok(());
            }
        }
        let slot_count = table.slots().len();
        let min_next_slot = round.next_slot + slot_count / MAX_ROUND_SNAPSHOTS;
        while round.next_slot < slot_count {
            let index = round.next_slot;
            let is_written = self
                .changed
                .get(index / 64)
                .is_some_and(|bits| bits >> (index % 64) & 1 == 1);
            if !is_written && let Some((key, state)) = table.get_mut(Slot::at(index)) {
                let start = records.len();
                if start >= target_len && index >= min_next_slot {
                    return Ok(());
                }
                state.write(key, None, records)?;
                self.debt = records.len().saturating_sub(target_len.max(start));
                self.min_quota = self.debt / MAX_ROUND_SNAPSHOTS;
            }
            round.next_slot += 1;
        }
        self.needs_since = round.first_checkpoint;
        self.peak_keys = table.len() + cold_keys;
        self.round = None;
        Ok(())
    }

    /// Writes the evictions, removals and changes since the last snapshot. Clears the bit in
    /// `changed` of each key that was written only in part, so that the round skips only the keys
    /// that were written whole.
    fn save_changes<V: KeyState<K>>(
        &mut self,
        table: &mut Table<K, V>,
        records: &mut RecordWriter<'_>,
    ) -> Result<()> {
        records.append(std::mem::take(&mut self.evicted));
        for removal in self.removed.drain(..) {
            V::write_removal(&removal.key, removal.window_end, records)?;
        }
        for (word, bits) in self.changed.iter_mut().enumerate() {
            let mut unvisited = *bits;
            while unvisited != 0 {
                let bit = unvisited.trailing_zeros() as usize;
                unvisited &= unvisited - 1;
                let index = word * 64 + bit;
                let from = std::mem::replace(&mut self.changed_from[index], Timestamp::MAX);
                let Some((key, state)) = table.get_mut(Slot::at(index)) else {
                    continue;
                };
                let is_whole = state.write(key, Some(from), records)?;
                if !is_whole {
                    *bits &= !(1 << bit);
                }
            }
        }
        Ok(())
    }
}
