//! A table with all that keyed state needs beside it: a journal for checkpoints, and a place for cold keys.
//!
//! A key is in memory or cold, never both. One that is needed is *thawed*. Its owner decides when keys may be evicted,
//! since that takes their slots away.

use std::sync::Arc;

use super::LOOK_AHEAD;
use super::cold::{Cold, Taken, Ticket};
use super::journal::{Journal, LONGEST_LOG, Logged};
use super::table::{Lookup, Slot, Table};
use crate::checkpoint::{Attempt, KeyGroups, Record, RecordWriter};
use crate::codec;
use crate::element::Key;
use crate::error::Result;
use crate::spill::{MemoryBudget, Meter, weight};
use crate::time::Timestamp;

/// What a key takes in the index and among the timers, which both grow by doubling.
const OVERHEAD: usize = 80;
/// The most changes between two estimates of the memory, and how many keys each one weighs.
const CHECK_EVERY: usize = 1 << 14;
const SAMPLE: usize = 64;
/// The clock time in the ticket of a key that was evicted during a restore, before its owner had seen it.
const UNSEEN: Timestamp = Timestamp::MIN;

/// Where a store's state goes, besides memory.
#[derive(Clone, Copy)]
pub(crate) struct Backing<'a> {
    /// Its number among its step's tables.
    pub(crate) table: u8,
    pub(crate) is_durable: bool,
    pub(crate) budget: &'a Arc<MemoryBudget>,
}

impl<'a> Backing<'a> {
    pub(crate) fn of(attempt: &'a Attempt, table: u8) -> Self {
        Self {
            table,
            is_durable: attempt.is_durable,
            budget: &attempt.budget,
        }
    }
}

pub(crate) struct Store<K, V> {
    pub(crate) table: Table<K, V>,
    number: u8,
    /// Absent unless the job has checkpoints.
    pub(super) journal: Option<Box<Journal<K>>>,
    /// Absent unless keys have been evicted. With it, for each slot, whether it has been used since the last eviction.
    cold: Option<Box<(Cold, Vec<bool>)>>,
    meter: Meter,
    /// The changes since the last estimate, and in all before it.
    changes: [usize; 2],
    check_after: usize,
    /// How many parts a restore has read.
    loaded: usize,
    is_loading: bool,
}

impl<K, V> Store<K, V> {
    pub(crate) fn new(backing: Backing<'_>) -> Self {
        Self {
            table: Table::default(),
            number: backing.table,
            journal: backing.is_durable.then(|| Box::new(Journal::new())),
            cold: None,
            meter: Meter::new(backing.budget),
            changes: [0; 2],
            check_after: 0,
            loaded: 0,
            is_loading: false,
        }
    }

    /// Notes a change to those of a key's windows that end at or after `from`.
    #[inline]
    pub(crate) fn note_change(&mut self, slot: Slot, from: Timestamp) {
        self.changes[0] += 1;
        if let Some(journal) = &mut self.journal {
            journal.change(slot, from);
        }
        if let Some((_, used)) = self.cold.as_deref_mut() {
            used.resize(used.len().max(slot.index() + 1), false);
            used[slot.index()] = true;
        }
    }

    #[inline]
    pub(crate) fn has_cold(&self) -> bool {
        self.cold.is_some()
    }

    pub(crate) fn is_empty(&self) -> bool
    where
        K: Key,
    {
        self.table.is_empty() && !self.has_cold()
    }

    /// A time before which no cold key is due.
    pub(crate) fn next_cold(&self, domain: usize) -> Option<Timestamp> {
        self.cold
            .as_ref()
            .map(|cold| cold.0.next(domain))
            .filter(|&time| time != Timestamp::MAX)
    }

    /// Whether it is time to call [`Self::spill_if_needed`].
    #[inline]
    pub(crate) fn is_unchecked(&self) -> bool {
        self.changes[0] > self.check_after
    }
}

impl<K: Key, V: Logged<K>> Store<K, V> {
    /// Notes that a key is about to lose a window that has not expired.
    pub(super) fn note_removal(&mut self, slot: Slot, end: Timestamp) {
        let keys = if self.has_cold() {
            usize::MAX
        } else {
            self.table.len()
        };
        if let Some((journal, (key, _))) = self.journal.as_mut().zip(self.table.get(slot)) {
            journal.remove(key.clone(), end, keys);
        }
    }

    /// The slot of a key that is not in memory, with its ticket if it was cold and not new.
    #[inline]
    pub(super) fn admit(&mut self, lookup: Lookup, key: K) -> Result<(Slot, Option<Ticket>)> {
        if let Some(cold) = &mut self.cold
            && let Some(taken) = cold.0.take(&codec::encode(&key)?)?
        {
            return self.thaw(taken).map(|(slot, ticket)| (slot, Some(ticket)));
        }
        Ok((self.table.insert(lookup, key, V::empty()), None))
    }

    #[cold]
    fn thaw(
        &mut self,
        Taken {
            ticket,
            key,
            record,
        }: Taken,
    ) -> Result<(Slot, Ticket)> {
        self.cold.take_if(|cold| cold.0.len() == 0);
        let (key, mut state) = (codec::decode::<K>(&key)?, V::empty());
        Record::each(&record, KeyGroups::ALL, |record| {
            let mut record = record.dropping_unknown_fields();
            record.key::<serde::de::IgnoredAny>()?;
            state
                .read(&mut record, Timestamp::MIN, Timestamp::MIN)
                .map(drop)
        })?;
        // A round of rewriting may have passed the slot and not yet the cold key, so the next snapshot writes all of it.
        state.change_all();
        let slot = self.table.insert(self.table.look_up(&key), key, state);
        self.note_change(slot, Timestamp::MIN);
        Ok((slot, ticket))
    }

    /// Thaws some of the cold keys that are due by `time`, or at the end of time any. There are none only if none is left.
    pub(crate) fn thaw_due(
        &mut self,
        domain: usize,
        time: Timestamp,
    ) -> Result<Vec<(Slot, Ticket)>> {
        let (mut thawed, mut room) = (Vec::new(), self.meter.share() / 8 + 1);
        while room > 0
            && thawed.len() < LOOK_AHEAD
            && let Some(cold) = self
                .cold
                .as_mut()
                .filter(|cold| cold.0.next(domain) <= time)
            && let Some(taken) = cold.0.take_due(domain, time)?
        {
            let (slot, ticket) = self.thaw(taken)?;
            room = room.saturating_sub(self.weight_of(slot));
            thawed.push((slot, ticket));
        }
        Ok(thawed)
    }

    fn weight_of(&self, slot: Slot) -> usize {
        self.table
            .get(slot)
            .map_or(0, |(key, state)| OVERHEAD + weight(key) + state.weight())
    }

    /// How many keys it has, and an estimate of their bytes in memory.
    pub(crate) fn size(&self) -> (usize, usize) {
        let stride = self.table.slots().len().div_ceil(SAMPLE) | 1;
        let sample = (xxhash_rust::xxh3::xxh3_64(&self.changes[1].to_le_bytes()) as usize
            % stride..)
            .step_by(stride);
        let bytes = sample
            .take(SAMPLE)
            .map(|index| self.weight_of(Slot::at(index)))
            .sum::<usize>()
            * stride;
        (
            self.table.len() + self.cold.as_ref().map_or(0, |cold| cold.0.len()),
            bytes,
        )
    }

    /// Estimates its memory, and if the job is over its budget evicts half, the keys that have not been used first.
    /// `release` lets go of each. Returns whether any was evicted.
    pub(crate) fn spill_if_needed(
        &mut self,
        mut release: impl FnMut(Slot, &mut V) -> Ticket,
    ) -> Result<bool> {
        self.changes = [0, self.changes[0].wrapping_add(self.changes[1])];
        self.check_after = (self.meter.share() >> 14).min(CHECK_EVERY);
        self.meter.set(self.size().1);
        // One huge key in the sample would count for many.
        if self.meter.is_over() {
            self.meter
                .set(self.table.slots().map(|slot| self.weight_of(slot)).sum());
        }
        if !self.meter.is_over() {
            return Ok(false);
        }

        let (mut cold, used) = match self.cold.take() {
            Some(cold) => *cold,
            None => (Cold::new(&self.meter), Vec::new()),
        };
        let is_used = |slot: &Slot| used.get(slot.index()).is_some_and(|&is_used| is_used);
        let order = self
            .table
            .slots()
            .filter(|slot| !is_used(slot))
            .chain(self.table.slots().filter(is_used));
        let (mut left, mut encoded, mut bytes) = (self.meter.bytes(), Vec::new(), Vec::new());
        let mut unsaved = 0;
        for slot in order {
            if left <= self.meter.bytes() / 2 {
                break;
            }
            left = left.saturating_sub(self.weight_of(slot));
            let Some((key, state)) = self.table.get_mut(slot) else {
                continue;
            };
            let mut ticket = release(slot, state);
            ticket.due[1] = ticket.due[1].max(if self.is_loading {
                UNSEEN
            } else {
                Timestamp::from_micros(i64::MIN + 1)
            });
            [&mut encoded, &mut bytes].into_iter().for_each(Vec::clear);
            codec::append(&mut encoded, key)?;
            state.write(
                key,
                None,
                &mut RecordWriter::unchecked(&mut bytes, self.number),
            )?;
            if let Some(journal) = &mut self.journal {
                journal.evict::<V>(&bytes, self.number)?;
                unsaved += bytes.len();
            }
            cold.put(&encoded, ticket, &bytes)?;
            self.table.remove(slot);
        }
        cold.flush()?;
        self.cold = Some(Box::new((cold, Vec::new())));
        self.meter.set(left);
        self.meter.add_unsaved(unsaved);
        Ok(true)
    }

    /// Gives back the memory of a large table that is nearly empty. If it says that it did, every slot has changed.
    pub(crate) fn shrink(&mut self) -> bool {
        let has_shrunk = !self.has_cold() && self.table.shrink();
        if has_shrunk {
            self.journal
                .iter_mut()
                .for_each(|journal| journal.start_over());
            self.meter.set(0);
        }
        has_shrunk
    }

    /// Writes the records for checkpoint `id`, and returns the oldest checkpoint whose records are needed.
    pub(crate) fn save(
        &mut self,
        id: u64,
        batch_size: usize,
        mut records: RecordWriter<'_>,
    ) -> Result<u64> {
        let (table, cold) = (&mut self.table, self.cold.as_ref().map(|cold| &cold.0));
        self.journal.as_mut().map_or(Ok(id), |journal| {
            journal.save(table, cold, id, batch_size, &mut records)
        })
    }

    /// Applies the rest of a record to a key, without the windows that end by `floor`.
    pub(super) fn load(
        &mut self,
        key: K,
        mut record: Record<'_>,
        [from, floor]: [Timestamp; 2],
    ) -> Result<()> {
        // What is loaded is in the log already, unless fields have been dropped, for which the next restore would be refused.
        let mut journal = self.journal.take();
        journal
            .iter_mut()
            .filter(|_| record.is_lenient)
            .for_each(|journal| journal.start_over());
        let lookup = self.table.look_up(&key);
        let slot = self
            .table
            .find(lookup, &key)
            .map_or_else(|| self.admit(lookup, key).map(|(slot, _)| slot), Ok)?;
        if let Some((_, state)) = self.table.get_mut(slot) {
            let read = state.read(&mut record, from, floor)?;
            let parts = 1 + read.unwrap_or(0);
            (self.loaded, self.changes[0]) = (self.loaded + parts, self.changes[0] + parts);
            if read.is_none() {
                self.table.remove(slot);
            }
        }
        self.journal = journal;
        Ok(())
    }

    /// During a restore, before the owner has seen any key: evicts some if the job is over its budget.
    pub(crate) fn relieve_unseen(&mut self) -> Result<()> {
        if self.is_unchecked() {
            let journal = self.journal.take();
            self.is_loading = true;
            self.spill_if_needed(|_, _| Ticket {
                due: [Timestamp::MAX, UNSEEN],
                hold: Timestamp::MAX,
            })?;
            (self.journal, self.is_loading) = (journal, false);
        }
        Ok(())
    }

    /// Ends a restore, by showing each key to its owner once. `show` gets some at a time, and may evict them.
    pub(crate) fn restored<O>(
        owner: &mut O,
        store: fn(&mut O) -> &mut Self,
        mut show: impl FnMut(&mut O, &[Slot]) -> Result<()>,
    ) -> Result<()> {
        let (journal, mut live) = (store(owner).journal.take(), 0);
        let mut slots = Vec::from_iter(store(owner).table.slots());
        loop {
            live += slots
                .iter()
                .filter_map(|&slot| Some(1 + store(owner).table.get(slot)?.1.parts()))
                .sum::<usize>();
            show(owner, &slots)?;
            slots = store(owner)
                .thaw_due(1, UNSEEN)?
                .into_iter()
                .map(|(slot, _)| slot)
                .collect();
            if slots.is_empty() {
                break;
            }
        }
        // A job that is restarted often never completes a round of rewriting, and its log would only grow.
        let store = store(owner);
        let is_long = store.loaded > live * LONGEST_LOG && !store.has_cold();
        store.journal = journal;
        store
            .journal
            .iter_mut()
            .filter(|_| is_long)
            .for_each(|journal| journal.start_over());
        Ok(())
    }
}
