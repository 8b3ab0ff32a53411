//! State by key and window, which is visited when the watermark reaches a time that the key asked for.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cold::Ticket;
use super::journal::Logged;
use super::store::{Backing, Store};
use super::table::{Lookup, Slot};
use super::timers::Timers;
use super::{LOOK_AHEAD, WindowMap};
use crate::checkpoint::{Record, RecordWriter};
use crate::element::Key;
use crate::error::Result;
use crate::model::window::Interval;
use crate::spill::weight;
use crate::time::Timestamp;
use crate::time::least;

pub(crate) struct PerKey<T> {
    pub(crate) windows: WindowMap<T>,
    /// No window of the key needs a visit before this watermark. A growing session leaves it too early,
    /// which costs one idle visit instead of a timer for each element.
    pub(crate) wake: Timestamp,
}

impl<K: Key, T: Serialize + DeserializeOwned> Logged<K> for PerKey<T> {
    #[inline]
    fn empty() -> Self {
        Self {
            windows: WindowMap::default(),
            wake: Timestamp::MAX,
        }
    }

    fn read(
        &mut self,
        record: &mut Record<'_>,
        from: Timestamp,
        floor: Timestamp,
    ) -> Result<Option<usize>> {
        let mut count = 0;
        self.windows.truncate(from);
        while let Some((window, content)) = record.next_window(floor)? {
            self.windows.insert(window, content);
            count += 1;
        }
        Ok(self.windows.first().map(|_| count))
    }

    fn parts(&self) -> usize {
        self.windows.len()
    }

    fn weight(&self) -> usize {
        let first = self
            .windows
            .since(Timestamp::MIN)
            .take(8)
            .map(|(_, content)| size_of::<Interval>() + weight(content));
        size_of::<Self>() - size_of::<(Interval, T)>()
            + first.sum::<usize>() * self.windows.len().max(8) / 8
    }

    #[inline]
    fn write(
        &mut self,
        key: &K,
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool> {
        let from = from.filter(|&from| self.windows.first().is_some_and(|first| first.end < from));
        records.write::<K, T, T>(
            key,
            from,
            self.windows.since(from.unwrap_or(Timestamp::MIN)),
        )?;
        Ok(from.is_none())
    }

    fn write_removal(key: &K, end: Timestamp, records: &mut RecordWriter<'_>) -> Result<()> {
        records.write::<K, T, T>(key, Some(end), std::iter::empty())
    }
}

/// A key is removed as soon as [`Self::sleep`] finds it without windows.
///
/// Whoever changes a window must call [`Store::note_change`]. One that expires needs no note, since a
/// checkpoint says up to which time windows are dead.
pub(crate) struct Windowed<K, T> {
    pub(crate) store: Store<K, PerKey<T>>,
    timers: Timers<Slot>,
    watermark: Timestamp,
    /// The keys left to visit in the current step, last first.
    due: Vec<Slot>,
    /// How many of `due` have not been read ahead.
    unread: usize,
}

impl<K: Key, T: Serialize + DeserializeOwned> Windowed<K, T> {
    /// No key needs a visit before this watermark.
    pub(crate) fn next_wake(&self) -> Option<Timestamp> {
        least(self.timers.earliest(), self.store.next_cold(0)).filter(|_| !self.store.is_empty())
    }

    pub(crate) fn new(backing: Backing<'_>) -> Self {
        Self {
            store: Store::new(backing),
            timers: Timers::default(),
            watermark: Timestamp::MIN,
            due: Vec::new(),
            unread: 0,
        }
    }

    /// Looks up a column of keys, and brings the last window of each into the cache.
    pub(crate) fn look_up_all<'k>(
        &self,
        keys: impl Iterator<Item = &'k K> + Clone,
        found: &mut Vec<Lookup>,
    ) {
        self.store.table.look_up_all(keys, found);
        self.store.table.warm(found, |state| {
            state
                .windows
                .peek_last()
                .map_or(0, |window| window.end.as_micros())
        });
    }

    /// The slot of a key that was looked up, which is added if it is new, and whether it has been thawed.
    #[inline]
    pub(crate) fn slot(&mut self, lookup: Lookup, key: &K) -> Result<(Slot, bool)> {
        if let Some(slot) = self.store.table.find(lookup, key) {
            return Ok((slot, false));
        }
        let (slot, ticket) = self.store.admit(lookup, key.clone())?;
        ticket.inspect(|ticket| self.wake_by(slot, ticket.due[0]));
        Ok((slot, ticket.is_some()))
    }

    /// Thaws some keys that are due, by the watermark of the current step or else by this clock.
    pub(crate) fn thaw_due(&mut self, clock: Option<Timestamp>) -> Result<Vec<Slot>> {
        let thawed = self.store.thaw_due(
            usize::from(clock.is_some()),
            clock.unwrap_or(self.watermark),
        )?;
        thawed
            .iter()
            .for_each(|(slot, ticket)| self.wake_by(*slot, ticket.due[0]));
        let slots = Vec::from_iter(thawed.into_iter().map(|(slot, _)| slot));
        self.due
            .extend(slots.iter().rev().filter(|_| clock.is_none()));
        Ok(slots)
    }

    /// Evicts keys if the job is over its budget, unless some wait for their visit. `release` lets go of each, and says
    /// when it is due by the clock.
    pub(crate) fn spill_if_needed(
        &mut self,
        mut release: impl FnMut(Slot, &mut WindowMap<T>) -> Timestamp,
    ) -> Result<()> {
        let ticket = |slot, state: &mut PerKey<T>| Ticket {
            due: [state.wake, release(slot, &mut state.windows)],
            ..Ticket::default()
        };
        if self.store.is_unchecked() && self.due.is_empty() && self.store.spill_if_needed(ticket)? {
            self.reset_timers();
        }
        Ok(())
    }

    fn reset_timers(&mut self) {
        (self.timers, self.due) = Default::default();
        for slot in self.store.table.slots() {
            self.store
                .table
                .get(slot)
                .filter(|(_, state)| state.wake != Timestamp::MAX)
                .inspect(|(_, state)| self.timers.set(state.wake, slot));
        }
    }

    /// Makes sure that a key is visited once the watermark reaches `time`.
    #[inline]
    pub(crate) fn wake_by(&mut self, slot: Slot, time: Timestamp) {
        if let Some((_, state)) = self.store.table.get_mut(slot)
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
            self.due.extend(self.store.table.slots().rev());
        } else {
            self.timers.advance(watermark, &mut self.due);
            self.due.reverse();
        }
        self.unread = self.due.len();
        let is_cold_due = self.store.next_cold(0).is_some_and(|due| due <= watermark);
        if let Some(journal) = self
            .store
            .journal
            .as_mut()
            .filter(|_| self.unread > 0 || is_cold_due)
        {
            journal.expire();
        }
    }

    /// Removes a window before it expires, and its key if that has no other.
    pub(crate) fn forget(&mut self, slot: Slot, window: Interval) {
        self.store.note_removal(slot, window.end);
        self.store.note_change(slot, window.end);
        let Some((_, state)) = self.store.table.get_mut(slot) else {
            return;
        };
        state.windows.remove(window);
        if state.windows.first().is_none() {
            self.store.table.remove(slot);
        }
    }

    /// Between watermark steps: gives back the memory of a large table that is nearly empty. If it says that
    /// it did, every slot has changed.
    pub(crate) fn shrink(&mut self) -> bool {
        self.store.shrink().then(|| self.reset_timers()).is_some()
    }

    /// Applies a record, without its windows that end by `floor`. [`Self::restored`] must follow the last.
    pub(crate) fn load(&mut self, mut record: Record<'_>, floor: Timestamp) -> Result<()> {
        let (key, from) = record.own_key::<K>()?;
        self.store.load(key, record, [from, floor])?;
        self.store.relieve_unseen()
    }

    /// Shows each key to `owner`, which says when it is to be visited. `release` is as for [`Self::spill_if_needed`].
    pub(crate) fn restored<O>(
        &mut self,
        owner: &mut O,
        wake: impl Fn(&mut O, Slot, &mut WindowMap<T>) -> Timestamp,
        release: impl Fn(&mut O, Slot, &mut WindowMap<T>) -> Timestamp,
    ) -> Result<()> {
        Store::restored(
            self,
            |this| &mut this.store,
            |this, slots| {
                for &slot in slots {
                    if let Some(time) = this
                        .store
                        .table
                        .get_mut(slot)
                        .map(|(_, state)| wake(owner, slot, &mut state.windows))
                    {
                        this.wake_by(slot, time);
                    }
                }
                this.spill_if_needed(|slot, windows| release(owner, slot, windows))
            },
        )
    }

    /// The key to visit now. It stays the same until it is put to [`Self::sleep`].
    #[inline]
    pub(crate) fn visiting(&mut self) -> Option<(Slot, &K, &mut PerKey<T>)> {
        loop {
            let slot = *self.due.last()?;
            if self.due.len() <= self.unread {
                self.unread = self.due.len().saturating_sub(LOOK_AHEAD);
                self.store
                    .table
                    .read_ahead(&self.due[self.unread..], |state| state.windows.touch());
            }
            if self
                .store
                .table
                .get(slot)
                .is_some_and(|(_, state)| state.wake <= self.watermark)
            {
                return self
                    .store
                    .table
                    .get_mut(slot)
                    .map(|(key, state)| (slot, key, state));
            }
            self.due.pop();
        }
    }

    /// Ends a key's visit: until `time`, or for good if it has no windows left.
    #[inline]
    pub(crate) fn sleep(&mut self, slot: Slot, time: Timestamp) {
        match self.store.table.get_mut(slot) {
            Some((_, state)) if state.windows.first().is_some() => {
                state.wake = Timestamp::MAX;
                self.wake_by(slot, time);
            }
            _ => self.store.table.remove(slot),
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
    use crate::spill::MemoryBudget;
    use crate::state::journal::LONGEST_LOG;

    fn windowed() -> Windowed<u32, u64> {
        Windowed::new(Backing {
            table: 0,
            is_durable: true,
            budget: &MemoryBudget::in_memory(usize::MAX),
        })
    }

    fn window(end: i64) -> Interval {
        Interval::new(Timestamp::from_secs(end - 1), Timestamp::from_secs(end))
    }

    fn set(state: &mut Windowed<u32, u64>, key: u32, end: i64, value: u64) {
        let slot = state.slot(state.store.table.look_up(&key), &key).unwrap().0;
        let windows = &mut state.store.table.get_mut(slot).unwrap().1.windows;
        windows.remove(window(end));
        windows.insert(window(end), value);
        state.store.note_change(slot, window(end).end);
        state.wake_by(slot, window(end).end);
    }

    fn expire(state: &mut Windowed<u32, u64>, time: Timestamp) {
        state.advance(time);
        while let Some((slot, _, key)) = state.visiting() {
            while let Some(first) = key.windows.first().filter(|first| first.end <= time) {
                key.windows.remove(first);
            }
            let wake = key
                .windows
                .first()
                .map_or(Timestamp::MAX, |first| first.end);
            state.sleep(slot, wake);
        }
    }

    fn content(state: &Windowed<u32, u64>) -> BTreeMap<(u32, Interval), u64> {
        let keys = state
            .store
            .table
            .slots()
            .filter_map(|slot| state.store.table.get(slot));
        keys.flat_map(|(key, state)| {
            state
                .windows
                .since(Timestamp::MIN)
                .map(|(window, value)| ((*key, window), *value))
        })
        .collect()
    }

    #[test]
    fn the_trimmed_log_replays_to_the_table_and_stays_in_proportion_to_it() {
        for seed in 0..12 {
            let mut random = SmallRng::seed_from_u64(seed);
            let (mut state, mut log, mut now) = (windowed(), Vec::<(u64, Vec<u8>)>::new(), 0);
            let (keys, span, mut largest) = (
                [5, 300][seed as usize % 2],
                [3, 60, 900][seed as usize % 3],
                0,
            );
            for id in 1..150 {
                for _ in 0..random.random_range(0..60) {
                    let (key, end) = (
                        random.random_range(0..keys),
                        now + random.random_range(1..span),
                    );
                    set(&mut state, key, end, random.random());
                    if random.random_ratio(1, 6) {
                        let slot = state.slot(state.store.table.look_up(&key), &key).unwrap().0;
                        let first = state
                            .store
                            .table
                            .get(slot)
                            .unwrap()
                            .1
                            .windows
                            .first()
                            .unwrap();
                        state.forget(slot, if random.random() { first } else { window(end) });
                    }
                }
                now += random.random_range(0..2);
                expire(&mut state, window(now).end);
                let mut records = Vec::new();
                let since = state
                    .store
                    .save(id, 1, RecordWriter::new(&mut records, 0, false))
                    .unwrap();
                log.push((id, records));
                log.retain(|&(id, _)| id >= since);

                let mut restored = windowed();
                for (_, records) in &log {
                    Record::each(records, KeyGroups::ALL, |record| {
                        restored.load(record, window(now).end)
                    })
                    .unwrap();
                }
                assert_eq!(
                    content(&restored),
                    content(&state),
                    "seed {seed}, checkpoint {id}"
                );
                largest = largest.max(content(&state).len());
                assert!(
                    log.iter().map(|(_, records)| records.len()).sum::<usize>()
                        < LONGEST_LOG * 35 * (largest + 60)
                );
                if id % [40, 2][seed as usize / 6] == 0 {
                    restored
                        .restored(
                            &mut (),
                            |_, _, windows| windows.first().unwrap().end,
                            |_, _, _| Timestamp::MAX,
                        )
                        .unwrap();
                    state = restored;
                }
            }
        }
    }

    #[test]
    fn a_table_that_empties_gives_its_memory_back_and_keeps_its_timers() {
        let mut state = windowed();
        (0..1_000_000)
            .for_each(|key| set(&mut state, key, if key % 100_000 == 7 { 20 } else { 10 }, 0));
        assert!(!state.shrink());
        expire(&mut state, window(10).end);
        assert!(state.shrink() && state.store.table.slots().len() == 10);
        expire(&mut state, window(20).end);
        assert!(state.store.table.is_empty());
    }
}
