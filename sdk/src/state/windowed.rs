//! State by key and window, which is visited when the watermark reaches a time that the key asked for.

use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::journal::{Journal, LONGEST_LOG, Logged};
use super::table::{Lookup, Slot, Table};
use super::timers::Timers;
use super::{LOOK_AHEAD, WindowMap};
use crate::checkpoint::{Record, RecordWriter};
use crate::element::Key;
use crate::error::Result;
use crate::time::Timestamp;
use crate::window::Interval;

pub(crate) struct PerKey<T> {
    pub(crate) windows: WindowMap<T>,
    /// No window of the key needs a visit before this watermark. A growing session leaves it too early,
    /// which costs one idle visit instead of a timer for each element.
    pub(crate) wake: Timestamp,
}

impl<K: Key, T: Serialize + DeserializeOwned> Logged<K> for PerKey<T> {
    #[inline]
    fn write(&mut self, key: &K, from: Option<Timestamp>, records: &mut RecordWriter<'_>) -> Result<bool> {
        let from = from.filter(|&from| self.windows.first().is_some_and(|first| first.end < from));
        records.write::<K, T, T>(key, from, self.windows.since(from.unwrap_or(Timestamp::MIN)))?;
        Ok(from.is_none())
    }

    fn write_removal(key: &K, end: Timestamp, records: &mut RecordWriter<'_>) -> Result<()> {
        records.write::<K, T, T>(key, Some(end), std::iter::empty())
    }
}

/// A key is removed as soon as [`Self::sleep`] finds it without windows.
///
/// Whoever changes a window must call [`Self::note_change`]. One that expires needs no note, since a
/// checkpoint says up to which time windows are dead.
pub(crate) struct Windowed<K, T> {
    pub(crate) table: Table<K, PerKey<T>>,
    timers: Timers<Slot>,
    watermark: Timestamp,
    /// The keys left to visit in the current step, last first.
    due: Vec<Slot>,
    /// How many of `due` have not been read ahead.
    cold: usize,
    /// Absent unless the job has checkpoints.
    journal: Option<Box<Journal<K>>>,
    /// How many keys and windows a restore has read.
    loaded: usize,
}

impl<K, T> Windowed<K, T> {
    pub(crate) fn new(is_durable: bool) -> Self {
        Self {
            table: Table::default(),
            timers: Timers::default(),
            watermark: Timestamp::MIN,
            due: Vec::new(),
            cold: 0,
            journal: is_durable.then(|| Box::new(Journal::new())),
            loaded: 0,
        }
    }

    /// Notes that windows of a key that end at or after `from` have been changed, added or merged away.
    #[inline]
    pub(crate) fn note_change(&mut self, slot: Slot, from: Timestamp) {
        if let Some(journal) = &mut self.journal {
            journal.change(slot, from);
        }
    }
}

impl<K: Hash + Eq + Clone, T> Windowed<K, T> {
    /// Looks up a column of keys, and brings the last window of each into the cache.
    pub(crate) fn look_up_all<'k>(&self, keys: impl Iterator<Item = &'k K> + Clone, found: &mut Vec<Lookup>)
    where
        K: 'k,
    {
        self.table.look_up_all(keys, found);
        self.table.warm(found, |state| state.windows.peek_last().map_or(0, |window| window.end.as_micros()));
    }

    /// The slot of a key that was looked up, which is added if it is new.
    #[inline]
    pub(crate) fn slot(&mut self, lookup: Lookup, key: &K) -> Slot {
        self.table.find(lookup, key).unwrap_or_else(|| {
            self.table.insert(
                lookup,
                key.clone(),
                PerKey { windows: WindowMap::default(), wake: Timestamp::MAX },
            )
        })
    }

    /// Makes sure that a key is visited once the watermark reaches `time`.
    #[inline]
    pub(crate) fn wake_by(&mut self, slot: Slot, time: Timestamp) {
        if let Some((_, state)) = self.table.get_mut(slot)
            && time < state.wake
        {
            state.wake = time;
            self.timers.set(time, slot);
        }
    }

    /// Begins a watermark step. The end of time visits every key, so it needs no timers.
    pub(crate) fn advance(&mut self, watermark: Timestamp) {
        self.watermark = watermark;
        if watermark == Timestamp::MAX {
            self.timers = Timers::default();
            self.due.extend(self.table.slots().rev());
        } else {
            self.timers.advance(watermark, &mut self.due);
            self.due.reverse();
        }
        self.cold = self.due.len();
        if let Some(journal) = self.journal.as_mut().filter(|_| self.cold > 0) {
            journal.expire();
        }
    }

    /// Removes a window before it expires, and its key if that has no other.
    pub(crate) fn forget(&mut self, slot: Slot, window: Interval) {
        let keys = self.table.len();
        let Some((key, state)) = self.table.get_mut(slot) else { return };
        state.windows.remove(window);
        if let Some(journal) = &mut self.journal {
            journal.remove(key.clone(), window.end, keys);
            journal.change(slot, window.end);
        }
        if state.windows.first().is_none() {
            self.table.remove(slot);
        }
    }

    /// Between watermark steps: gives back the memory of a large table that is nearly empty. If it says that
    /// it did, every slot has changed.
    pub(crate) fn shrink(&mut self) -> bool {
        if !self.table.shrink() {
            return false;
        }
        (self.timers, self.due) = Default::default();
        self.journal.iter_mut().for_each(|journal| journal.start_over());
        for slot in self.table.slots() {
            self.table.get(slot).inspect(|(_, state)| self.timers.set(state.wake, slot));
        }
        true
    }

    /// The key to visit now. It stays the same until it is put to [`Self::sleep`].
    #[inline]
    pub(crate) fn visiting(&mut self) -> Option<(Slot, &K, &mut PerKey<T>)> {
        loop {
            let slot = *self.due.last()?;
            if self.due.len() <= self.cold {
                self.cold = self.due.len().saturating_sub(LOOK_AHEAD);
                self.table.read_ahead(&self.due[self.cold..]);
            }
            if self.table.get(slot).is_some_and(|(_, state)| state.wake <= self.watermark) {
                return self.table.get_mut(slot).map(|(key, state)| (slot, key, state));
            }
            self.due.pop();
        }
    }

    /// Ends a key's visit: until `time`, or for good if it has no windows left.
    #[inline]
    pub(crate) fn sleep(&mut self, slot: Slot, time: Timestamp) {
        match self.table.get_mut(slot) {
            Some((_, state)) if state.windows.first().is_some() => {
                state.wake = Timestamp::MAX;
                self.wake_by(slot, time);
            }
            _ => self.table.remove(slot),
        }
    }
}

impl<K: Key, T: Serialize + DeserializeOwned> Windowed<K, T> {
    /// Writes the records for checkpoint `id`, and returns the oldest checkpoint whose records are needed.
    pub(crate) fn save(&mut self, id: u64, batch_size: usize, mut records: RecordWriter<'_>) -> Result<u64> {
        self.journal
            .as_mut()
            .map_or(Ok(id), |journal| journal.save(&mut self.table, id, batch_size, &mut records))
    }

    /// Applies a record, without its windows that end by `floor`. [`Self::restored`] must follow the last.
    pub(crate) fn load(&mut self, mut record: Record<'_>, floor: Timestamp) -> Result<()> {
        // The log must not keep fields that have been dropped, or the next restore would be refused for them.
        self.journal.iter_mut().filter(|_| record.is_lenient).for_each(|journal| journal.start_over());
        let (key, from) = record.own_key::<K>()?;
        let slot = self.slot(self.table.look_up(&key), &key);
        let Some((_, state)) = self.table.get_mut(slot) else { return Ok(()) };
        state.windows.truncate(from);
        self.loaded += 1;
        while let Some((window, content)) = record.next_window(floor)? {
            state.windows.insert(window, content);
            self.loaded += 1;
        }
        if state.windows.first().is_none() {
            self.table.remove(slot);
        }
        Ok(())
    }

    /// Asks when each key is to be visited.
    pub(crate) fn restored(&mut self, mut wake: impl FnMut(&mut WindowMap<T>) -> Timestamp) {
        for slot in self.table.slots() {
            if let Some(time) = self.table.get_mut(slot).map(|(_, state)| wake(&mut state.windows)) {
                self.wake_by(slot, time);
            }
        }
        // A job that is restarted often never completes a round of rewriting, and its log would only grow.
        let keys = self.table.slots().filter_map(|slot| self.table.get(slot));
        let live: usize = keys.map(|(_, state)| 1 + state.windows.since(Timestamp::MIN).count()).sum();
        if let Some(journal) = self.journal.as_mut().filter(|_| self.loaded > live * LONGEST_LOG) {
            journal.start_over();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::checkpoint::KeyGroups;

    fn window(end: i64) -> Interval {
        Interval::new(Timestamp::from_secs(end - 1), Timestamp::from_secs(end))
    }

    fn set(state: &mut Windowed<u32, u64>, key: u32, end: i64, value: u64) {
        let slot = state.slot(state.table.look_up(&key), &key);
        let windows = &mut state.table.get_mut(slot).unwrap().1.windows;
        windows.remove(window(end));
        windows.insert(window(end), value);
        state.note_change(slot, window(end).end);
        state.wake_by(slot, window(end).end);
    }

    fn expire(state: &mut Windowed<u32, u64>, time: Timestamp) {
        state.advance(time);
        while let Some((slot, _, key)) = state.visiting() {
            while let Some(first) = key.windows.first().filter(|first| first.end <= time) {
                key.windows.remove(first);
            }
            let wake = key.windows.first().map_or(Timestamp::MAX, |first| first.end);
            state.sleep(slot, wake);
        }
    }

    fn content(state: &Windowed<u32, u64>) -> BTreeMap<(u32, Interval), u64> {
        let keys = state.table.slots().filter_map(|slot| state.table.get(slot));
        keys.flat_map(|(key, state)| {
            state.windows.since(Timestamp::MIN).map(|(window, value)| ((*key, window), *value))
        })
        .collect()
    }

    #[test]
    fn the_trimmed_log_replays_to_the_table_and_stays_in_proportion_to_it() {
        for seed in 0..12 {
            let mut random = SmallRng::seed_from_u64(seed);
            let (mut state, mut log, mut now) = (Windowed::new(true), Vec::<(u64, Vec<u8>)>::new(), 0);
            let (keys, span, mut largest) = ([5, 300][seed as usize % 2], [3, 60, 900][seed as usize % 3], 0);
            for id in 1..150 {
                for _ in 0..random.random_range(0..60) {
                    let (key, end) = (random.random_range(0..keys), now + random.random_range(1..span));
                    set(&mut state, key, end, random.random());
                    if random.random_ratio(1, 6) {
                        let slot = state.slot(state.table.look_up(&key), &key);
                        let first = state.table.get(slot).unwrap().1.windows.first().unwrap();
                        state.forget(slot, if random.random() { first } else { window(end) });
                    }
                }
                now += random.random_range(0..2);
                expire(&mut state, window(now).end);
                let mut records = Vec::new();
                let since = state.save(id, 1, RecordWriter::new(&mut records, 0, false)).unwrap();
                log.push((id, records));
                log.retain(|&(id, _)| id >= since);

                let mut restored = Windowed::new(true);
                for (_, records) in &log {
                    Record::each(records, KeyGroups::ALL, |record| restored.load(record, window(now).end))
                        .unwrap();
                }
                assert_eq!(content(&restored), content(&state), "seed {seed}, checkpoint {id}");
                largest = largest.max(content(&state).len());
                assert!(
                    log.iter().map(|(_, records)| records.len()).sum::<usize>()
                        < LONGEST_LOG * 35 * (largest + 60)
                );
                if id % [40, 2][seed as usize / 6] == 0 {
                    restored.restored(|windows| windows.first().unwrap().end);
                    state = restored;
                }
            }
        }
    }

    #[test]
    fn a_table_that_empties_gives_its_memory_back_and_keeps_its_timers() {
        let mut state = Windowed::new(true);
        (0..1_000_000).for_each(|key| set(&mut state, key, if key % 100_000 == 7 { 20 } else { 10 }, 0));
        assert!(!state.shrink());
        expire(&mut state, window(10).end);
        assert!(state.shrink() && state.table.slots().len() == 10);
        expire(&mut state, window(20).end);
        assert!(state.table.is_empty());
    }
}
