//! The store behind all keyed state: a table of the keys in memory, a journal for checkpoints, and
//! the cold keys on disk.
//!
//! A key is either in memory or *cold*, never both. A cold key that is needed is *thawed*, which
//! moves the key back into memory. A *slot* is a key's position in the in-memory table. The
//! *owner*, the operator that uses the store, decides when keys may be evicted, because eviction
//! invalidates their slots.
//!
//! A cold key's `ColdKeyInfo` has its watermark hold, and the event time and processing time at
//! which the key is *due*, which means that the owner must process the key. The *log* is the
//! sequence of records that successive checkpoints have written. The journal compacts the log in
//! *rounds*, each of which rewrites every key once, over several checkpoints. A *record* is an
//! encoded change to one key, and the *journal* tracks the changes since the last checkpoint. A
//! `Lookup` is the result of searching for a key ahead of its use.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::LOOK_AHEAD;
use super::cold::{ColdKeyInfo, ColdKeys, PROCESSING_TIME, TakenKey};
use super::journal::{Journal, KeyState, MAX_LOG_RATIO};
use super::table::{Lookup, Slot, Table};
use crate::checkpoint::{Attempt, KeyGroups, Record, RecordBuffer, RecordWriter};
use crate::codec;
use crate::element::Key;
use crate::error::Result;
use crate::spill::{MemoryBudget, MemoryMeter, weight};
use crate::time::Timestamp;

/// The bytes that a key takes in the hash index and among the timers, both of which grow by
/// doubling.
const KEY_OVERHEAD_BYTES: usize = 80;
/// The most changes between two estimates of the store's memory.
const MAX_CHANGES_PER_ESTIMATE: usize = 1 << 14;
/// The number of keys whose size is measured (*weighed*) for one estimate.
const SAMPLE_SIZE: usize = 64;
/// A special value of a cold key's due processing time. It marks a key that was evicted during a
/// restore, and that `finish_restore` has yet to pass to the store's owner.
const UNSEEN: Timestamp = Timestamp::MIN;
/// The earliest due processing time that a cold key may have if it is not marked `UNSEEN`.
const EARLIEST_SEEN: Timestamp = Timestamp::from_micros(i64::MIN + 1);

/// The settings that connect a store to its job's checkpoints and memory budget.
#[derive(Clone, Copy)]
pub(crate) struct StoreConfig<'a> {
    /// The number of the store's table among the tables of its step (transform).
    pub(crate) table: u8,
    /// Whether the job has checkpoints.
    pub(crate) is_durable: bool,
    pub(crate) budget: &'a Arc<MemoryBudget>,
}

impl<'a> StoreConfig<'a> {
    /// Returns the settings for the table with the given number in an attempt (one run of the job).
    pub(crate) fn of(attempt: &'a Attempt, table: u8) -> Self {
        Self {
            table,
            is_durable: attempt.is_durable,
            budget: &attempt.budget,
        }
    }
}

/// The cold keys of a store, and the usage data that chooses the next keys to evict.
struct Evicted {
    keys: ColdKeys,
    /// For each slot, whether the slot has been used since the last eviction.
    is_used: Vec<bool>,
}

/// A table of keyed state that is checkpointed, and that spills to disk under memory pressure.
pub(crate) struct Store<K, V> {
    /// The keys in memory.
    pub(crate) table: Table<K, V>,
    /// The number of the table among the tables of its step.
    table_number: u8,
    /// The changes for the next checkpoint, or `None` if the job has no checkpoints.
    pub(super) journal: Option<Box<Journal<K>>>,
    /// The cold keys, or `None` if there are none.
    cold: Option<Box<Evicted>>,
    /// The meter that charges the store's estimated size to the job's memory budget.
    meter: MemoryMeter,
    /// The number of changes since the last estimate of the memory.
    recent_changes: usize,
    /// The total number of changes before the last estimate. It is used only as a seed, to choose
    /// the keys to weigh.
    earlier_changes: usize,
    /// The number of recent changes above which the next estimate is due.
    check_after: usize,
    /// The number of records and parts (windows or rows) that a restore has read.
    loaded: usize,
    /// Whether a restore is evicting keys that the owner has not seen yet.
    is_loading: bool,
}

impl<K, V> Store<K, V> {
    pub(crate) fn new(config: StoreConfig<'_>) -> Self {
        Self {
            table: Table::default(),
            table_number: config.table,
            journal: config.is_durable.then(|| Box::new(Journal::new())),
            cold: None,
            meter: MemoryMeter::new(config.budget),
            recent_changes: 0,
            earlier_changes: 0,
            check_after: 0,
            loaded: 0,
            is_loading: false,
        }
    }

    /// Records a change to the key's windows that end at or after `from`.
    #[inline]
    pub(crate) fn note_change(&mut self, slot: Slot, from: Timestamp) {
        self.recent_changes += 1;
        if let Some(journal) = &mut self.journal {
            journal.change(slot, from);
        }
        if let Some(cold) = &mut self.cold {
            if cold.is_used.len() <= slot.index() {
                cold.is_used.resize(slot.index() + 1, false);
            }
            cold.is_used[slot.index()] = true;
        }
    }

    /// Returns whether any key is cold.
    #[inline]
    pub(crate) fn has_cold(&self) -> bool {
        self.cold.is_some()
    }

    /// Returns whether the store has no keys, in memory or cold.
    pub(crate) fn is_empty(&self) -> bool
    where
        K: Key,
    {
        self.table.is_empty() && !self.has_cold()
    }

    /// Returns a time before which no cold key is due, or `None` if no cold key will be due.
    /// `domain` is 0 for event time and 1 for processing time.
    pub(crate) fn next_cold(&self, domain: usize) -> Option<Timestamp> {
        self.cold
            .as_ref()
            .map(|cold| cold.keys.next_due(domain))
            .filter(|&time| time != Timestamp::MAX)
    }

    /// Returns whether enough has changed that the owner should call [`Self::spill_if_needed`].
    #[inline]
    pub(crate) fn needs_memory_check(&self) -> bool {
        self.recent_changes > self.check_after
    }

    /// Makes the next checkpoint write every key, if the job has checkpoints.
    fn rewrite_all_at_next_checkpoint(&mut self) {
        if let Some(journal) = &mut self.journal {
            journal.start_over();
        }
    }
}

impl<K: Key, V: KeyState<K>> Store<K, V> {
    /// Records that a key is about to lose a window that has not expired.
    pub(super) fn note_removal(&mut self, slot: Slot, end: Timestamp) {
        // The journal starts over, and writes every key, once it has more removals than
        // `key_count`. The journal must not start over while there are cold keys, so it then gets a
        // count that the removals can never exceed.
        let key_count = if self.has_cold() {
            usize::MAX
        } else {
            self.table.len()
        };
        if let Some(journal) = &mut self.journal
            && let Some((key, _)) = self.table.get(slot)
        {
            journal.remove(key.clone(), end, key_count);
        }
    }

    /// Brings a key that is not in memory into the table, by thawing the key or by adding it as a
    /// new key. Returns the key's slot, and its `ColdKeyInfo` if the key was cold.
    #[inline]
    pub(crate) fn admit(&mut self, lookup: Lookup, key: K) -> Result<(Slot, Option<ColdKeyInfo>)> {
        if let Some(cold) = &mut self.cold
            && let Some(taken) = cold.keys.take(&codec::encode(&key)?)?
        {
            return self
                .thaw(taken)
                .map(|(slot, cold_info)| (slot, Some(cold_info)));
        }
        Ok((self.table.insert(lookup, key, V::empty()), None))
    }

    /// Decodes a cold key that has been taken, and inserts the key into the table.
    #[cold]
    fn thaw(&mut self, taken: TakenKey) -> Result<(Slot, ColdKeyInfo)> {
        if self.cold.as_ref().is_some_and(|cold| cold.keys.len() == 0) {
            self.cold = None;
        }
        let key = codec::decode::<K>(&taken.key)?;
        let mut state = V::empty();
        Record::each(&taken.record, KeyGroups::ALL, |record| {
            let mut record = record.dropping_unknown_fields();
            // The key has been decoded already, so the record's copy is skipped.
            record.key::<serde::de::IgnoredAny>()?;
            // The two `Timestamp::MIN` arguments mean that the record replaces all windows, and
            // that none has expired.
            state.read(&mut record, Timestamp::MIN, Timestamp::MIN)?;
            Ok(())
        })?;
        // The journal's current round may miss this key, if the round had not yet rewritten it as a
        // cold key and does not come to its new slot. So the next checkpoint must write the key's
        // whole state.
        state.mark_all_changed();
        let slot = self.table.insert(self.table.look_up(&key), key, state);
        self.note_change(slot, Timestamp::MIN);
        Ok((slot, taken.cold_info))
    }

    /// Thaws some of the cold keys that are due at or before `time` in the given time domain. At
    /// [`Timestamp::MAX`], every key is due. The result is empty only if no due key is left.
    pub(crate) fn thaw_due(
        &mut self,
        domain: usize,
        time: Timestamp,
    ) -> Result<Vec<(Slot, ColdKeyInfo)>> {
        let mut thawed = Vec::new();
        // `share` is the memory budget divided equally among the job's tables and buffers. One call
        // thaws at most about an eighth of that many bytes.
        let mut bytes_left = self.meter.share() / 8 + 1;
        while bytes_left > 0
            && thawed.len() < LOOK_AHEAD
            && let Some(cold) = &mut self.cold
            && cold.keys.next_due(domain) <= time
            && let Some(taken) = cold.keys.take_due(domain, time)?
        {
            let (slot, cold_info) = self.thaw(taken)?;
            bytes_left = bytes_left.saturating_sub(self.weight_of(slot));
            thawed.push((slot, cold_info));
        }
        Ok(thawed)
    }

    /// Returns roughly how many bytes the key in a slot takes, or 0 if the slot is free.
    fn weight_of(&self, slot: Slot) -> usize {
        self.table.get(slot).map_or(0, |(key, state)| {
            KEY_OVERHEAD_BYTES + weight(key) + state.weight()
        })
    }

    /// Estimates the bytes in memory from a sample of evenly spaced slots.
    fn estimate_bytes(&self) -> usize {
        let stride = self.table.slots().len().div_ceil(SAMPLE_SIZE) | 1;
        let first = xxh3_64(&self.earlier_changes.to_le_bytes()) as usize % stride;
        let sample = (first..).step_by(stride).take(SAMPLE_SIZE);
        let sample_bytes: usize = sample.map(|index| self.weight_of(Slot::at(index))).sum();
        sample_bytes * stride
    }

    /// Returns the number of keys, including cold keys, and an estimate of the bytes in memory.
    pub(crate) fn size(&self) -> (usize, usize) {
        let cold_keys = self.cold.as_ref().map_or(0, |cold| cold.keys.len());
        (self.table.len() + cold_keys, self.estimate_bytes())
    }

    /// Estimates the store's memory, and if the job is over its budget, evicts keys until half of
    /// that memory is free. Returns whether keys were evicted.
    ///
    /// `release` is called for each evicted key. It must drop the owner's references to the key's
    /// slot, and return the key's due times and watermark hold.
    pub(crate) fn spill_if_needed(
        &mut self,
        release: &mut dyn FnMut(Slot, &mut V) -> ColdKeyInfo,
    ) -> Result<bool> {
        self.earlier_changes = self.earlier_changes.wrapping_add(self.recent_changes);
        self.recent_changes = 0;
        // The next estimate is due after one change for each 16 KiB of the store's share of the
        // budget.
        self.check_after = (self.meter.share() >> 14).min(MAX_CHANGES_PER_ESTIMATE);
        self.meter.set(self.estimate_bytes());
        // One huge key in the sample would count for many, so weigh every key before evicting.
        if self.meter.is_over() {
            let bytes = self.table.slots().map(|slot| self.weight_of(slot)).sum();
            self.meter.set(bytes);
        }
        let must_evict = self.meter.is_over();
        if (must_evict || self.has_cold())
            && let Some(journal) = &mut self.journal
        {
            journal.spill_removals::<V>(self.table_number, self.meter.budget())?;
        }
        if !must_evict {
            return Ok(false);
        }
        self.evict_half(release)?;
        Ok(true)
    }

    /// Evicts keys until half of the store's memory is free. Keys that have not been used since the
    /// last eviction go first.
    fn evict_half(&mut self, release: &mut dyn FnMut(Slot, &mut V) -> ColdKeyInfo) -> Result<()> {
        let Evicted {
            keys: mut cold,
            is_used,
        } = match self.cold.take() {
            Some(cold) => *cold,
            None => Evicted {
                keys: ColdKeys::new(&self.meter),
                is_used: Vec::new(),
            },
        };
        let was_used = |slot: &Slot| is_used.get(slot.index()) == Some(&true);
        let unused_slots = self.table.slots().filter(|slot| !was_used(slot));
        let used_slots = self.table.slots().filter(was_used);

        let mut bytes_left = self.meter.bytes();
        let mut encoded_key = Vec::new();
        let mut record = RecordBuffer::default();
        for slot in unused_slots.chain(used_slots) {
            if bytes_left <= self.meter.bytes() / 2 {
                break;
            }
            bytes_left = bytes_left.saturating_sub(self.weight_of(slot));
            let Some((key, state)) = self.table.get_mut(slot) else {
                continue;
            };
            let mut cold_info = release(slot, state);
            // Outside a restore, a real due time must not be mistaken for `UNSEEN`.
            if !self.is_loading {
                cold_info.due[PROCESSING_TIME] = cold_info.due[PROCESSING_TIME].max(EARLIEST_SEEN);
            }
            encoded_key.clear();
            codec::append(&mut encoded_key, key)?;
            record.clear();
            // The key's whole state is written as one record, which `tail` then returns.
            let mut writer = RecordWriter::unchecked(&mut record, self.table_number);
            state.write(key, None, &mut writer)?;
            if let Some(journal) = &mut self.journal {
                journal.evict(record.tail(), self.table_number)?;
            }
            cold.put(&encoded_key, cold_info, record.tail())?;
            self.table.remove(slot);
        }
        cold.flush()?;
        self.cold = Some(Box::new(Evicted {
            keys: cold,
            is_used: Vec::new(),
        }));
        self.meter.set(bytes_left);
        Ok(())
    }

    /// Frees the memory of a large table that is nearly empty. Returns true if the table was
    /// rebuilt, which invalidates every slot.
    pub(crate) fn shrink(&mut self) -> bool {
        let has_shrunk = !self.has_cold() && self.table.shrink();
        if has_shrunk {
            self.rewrite_all_at_next_checkpoint();
            self.meter.set(0);
        }
        has_shrunk
    }

    /// Writes the records for the checkpoint `id`. The job's `batch_size` sets the least amount of
    /// unchanged state that is rewritten. Returns the id of the oldest checkpoint whose records are
    /// still needed.
    pub(crate) fn save(
        &mut self,
        id: u64,
        batch_size: usize,
        mut records: RecordWriter<'_>,
    ) -> Result<u64> {
        let Some(journal) = &mut self.journal else {
            return Ok(id);
        };
        // The records move to disk as they are written, if memory is short.
        records.buffer.spill_under(self.meter.budget());
        let cold = self.cold.as_ref().map(|cold| &cold.keys);
        journal.save(&mut self.table, cold, id, batch_size, &mut records)
    }

    /// Applies a record, whose key has already been read, during a restore. The record replaces the
    /// windows that end at or after `from`. Windows that end at or before `floor` have expired, and
    /// are skipped.
    pub(super) fn load(
        &mut self,
        key: K,
        mut record: Record<'_>,
        from: Timestamp,
        floor: Timestamp,
    ) -> Result<()> {
        // A lenient restore drops the stored fields that the Rust types of the state no longer
        // have. The log must then be rewritten without those fields, or the next restore would fail
        // on them.
        if record.is_lenient {
            self.rewrite_all_at_next_checkpoint();
        }
        // The loaded state is already in the log, so the journal must not see it as a change.
        let journal = self.journal.take();
        let lookup = self.table.look_up(&key);
        let slot = match self.table.find(lookup, &key) {
            Some(slot) => slot,
            None => self.admit(lookup, key)?.0,
        };
        if let Some((_, state)) = self.table.get_mut(slot) {
            let parts_read = state.read(&mut record, from, floor)?;
            let count = 1 + parts_read.unwrap_or(0);
            self.loaded += count;
            self.recent_changes += count;
            if parts_read.is_none() {
                self.table.remove(slot);
            }
        }
        self.journal = journal;
        Ok(())
    }

    /// Evicts keys if the job is over its budget during a restore, before the owner has seen any
    /// key. The evicted keys are marked [`UNSEEN`], so that [`Self::finish_restore`] finds them.
    pub(crate) fn spill_during_restore(&mut self) -> Result<()> {
        if self.needs_memory_check() {
            let journal = self.journal.take();
            self.is_loading = true;
            self.spill_if_needed(&mut |_, _| ColdKeyInfo {
                due: [Timestamp::MAX, UNSEEN],
                hold: Timestamp::MAX,
            })?;
            self.journal = journal;
            self.is_loading = false;
        }
        Ok(())
    }

    /// Finishes a restore by passing each key's slot to the store's owner once, so that the owner
    /// can set the key's timers and watermark hold. `store` returns the store from `owner`. `show`
    /// is called with several slots at a time, and may evict their keys.
    pub(crate) fn finish_restore<O>(
        owner: &mut O,
        store: fn(&mut O) -> &mut Self,
        mut show: impl FnMut(&mut O, &[Slot]) -> Result<()>,
    ) -> Result<()> {
        let journal = store(owner).journal.take();
        // `live` counts the restored keys and their parts (windows or rows). Comparing it with
        // `loaded`, which also counts the records that were superseded, shows how much of the log
        // is obsolete.
        let mut live = 0;
        let mut slots: Vec<_> = store(owner).table.slots().collect();
        loop {
            for &slot in &slots {
                if let Some((_, state)) = store(owner).table.get(slot) {
                    live += 1 + state.part_count();
                }
            }
            show(owner, &slots)?;
            slots = store(owner)
                .thaw_due(PROCESSING_TIME, UNSEEN)?
                .into_iter()
                .map(|(slot, _)| slot)
                .collect();
            if slots.is_empty() {
                break;
            }
        }
        let store = store(owner);
        store.journal = journal;
        // A job that restarts often never completes a round of rewriting, so its log would only
        // grow. If most of the log is obsolete, the next checkpoint therefore writes every key.
        if store.loaded > live * MAX_LOG_RATIO && !store.has_cold() {
            store.rewrite_all_at_next_checkpoint();
        }
        Ok(())
    }
}
