//! The state of a grouping (such as `group_by_key` or a combine), by key and window, with an
//! event-time timer for each key.
//!
//! Each key has a *wake time*, which is the time of its timer. When the watermark reaches a key's
//! wake time, the key is *due*, and the *owner* (the grouping's operator) *visits* the key to fire
//! or expire its windows. The owner calls [`Windowed::advance`], and then alternates
//! [`Windowed::current_due_key`] and [`Windowed::set_timer`] until no key is due.
//!
//! A *slot* is a key's position in the in-memory hash table. A *cold* key has been evicted to disk,
//! and *thawing* moves it back into memory. A checkpoint *record* replaces a key's windows that end
//! at or after the time `from`. A window that ends at or before the *floor* has expired. A `Lookup`
//! is the result of searching for a key ahead of its use, and a `ColdKeyInfo` has the times at
//! which a cold key is `due`. `weight` estimates a size in bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cold::{ColdKeyInfo, EVENT_TIME, PROCESSING_TIME};
use super::journal::KeyState;
use super::store::{Store, StoreConfig};
use super::table::{Lookup, Slot};
use super::timers::Timers;
use super::{LOOK_AHEAD, WindowMap};
use crate::checkpoint::{Record, RecordWriter};
use crate::element::Key;
use crate::error::Result;
use crate::model::window::Interval;
use crate::spill::weight;
use crate::time::{Timestamp, least};

/// The number of a key's windows whose size is measured to estimate the key's memory.
const WEIGHED_WINDOWS: usize = 8;

/// Data that the owner derives from a key's windows. Checkpoints do not store the data, and it is
/// dropped when the key is evicted.
pub(crate) trait KeyCache: Default {
    /// Returns whether the cache holds data. That data is assumed to be as large as the windows.
    fn is_filled(&self) -> bool;
}

impl KeyCache for () {
    fn is_filled(&self) -> bool {
        false
    }
}

impl<T> KeyCache for Option<T> {
    fn is_filled(&self) -> bool {
        self.is_some()
    }
}

/// The state of one key. `T` is the state of one window, and `X` is the owner's `KeyCache`.
pub(crate) struct KeyWindows<T, X> {
    pub(crate) windows: WindowMap<T>,
    /// The key's wake time: a watermark before which none of the key's windows needs a visit. When
    /// a session window grows, the wake time is not moved later. Leaving it costs one needless
    /// visit, whereas moving it would cost a new timer for each element.
    pub(crate) timer: Timestamp,
    pub(crate) cache: X,
}

impl<K: Key, T: Serialize + DeserializeOwned, X: KeyCache> KeyState<K> for KeyWindows<T, X> {
    #[inline]
    fn empty() -> Self {
        Self {
            windows: WindowMap::default(),
            timer: Timestamp::MAX,
            cache: X::default(),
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

    fn part_count(&self) -> usize {
        self.windows.len()
    }

    fn weight(&self) -> usize {
        let sample = self.windows.since(Timestamp::MIN).take(WEIGHED_WINDOWS);
        let sample_bytes: usize = sample
            .map(|(_, content)| size_of::<Interval>() + weight(content))
            .sum();
        let window_bytes = sample_bytes * self.windows.len().max(WEIGHED_WINDOWS) / WEIGHED_WINDOWS;
        let cache_bytes = if self.cache.is_filled() {
            window_bytes
        } else {
            0
        };
        // `Self` includes room for one inline window, which `window_bytes` also counts, so that
        // room is subtracted.
        size_of::<Self>() - size_of::<(Interval, T)>() + window_bytes + cache_bytes
    }

    #[inline]
    fn write(
        &mut self,
        key: &K,
        from: Option<Timestamp>,
        records: &mut RecordWriter<'_>,
    ) -> Result<bool> {
        // If no window ends before `from`, the record holds the key's whole state.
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

/// A store of state by key and window, with a timer for each key. A key is removed as soon as
/// [`Self::set_timer`] finds that the key has no windows.
///
/// Code that changes a window must call [`Store::note_change`]. Removing an expired window needs no
/// such call, because a checkpoint stores the time up to which windows have expired.
pub(crate) struct Windowed<K, T, X = ()> {
    pub(crate) store: Store<K, KeyWindows<T, X>>,
    timers: Timers<Slot>,
    watermark: Timestamp,
    /// The keys that are left to visit for the current watermark, in reverse order.
    due: Vec<Slot>,
    /// The number of slots at the start of `due` that have not been prefetched.
    not_prefetched: usize,
}

impl<K: Key, T: Serialize + DeserializeOwned, X: KeyCache> Windowed<K, T, X> {
    /// Returns a watermark before which no key needs a visit, or `None` if no key will need one.
    pub(crate) fn next_wake(&self) -> Option<Timestamp> {
        if self.store.is_empty() {
            return None;
        }
        least(self.timers.earliest(), self.store.next_cold(EVENT_TIME))
    }

    pub(crate) fn new(config: StoreConfig<'_>) -> Self {
        Self {
            store: Store::new(config),
            timers: Timers::default(),
            watermark: Timestamp::MIN,
            due: Vec::new(),
            not_prefetched: 0,
        }
    }

    /// Looks up many keys, and prefetches the last window of each key with the memory that `read`
    /// accesses for that window. The number that `read` returns only keeps the compiler from
    /// removing the access.
    pub(crate) fn look_up_all<'k>(
        &self,
        keys: impl Iterator<Item = &'k K> + Clone,
        read: impl Fn(&T) -> i64,
        found: &mut Vec<Lookup>,
    ) {
        self.store.table.look_up_all(keys, found);
        self.store.table.prefetch_found(found, |state| {
            state.windows.peek_last().map_or(0, |(window, content)| {
                window.end.as_micros() ^ read(content)
            })
        });
    }

    /// Returns the slot of a key that was looked up, and whether the key had to be thawed from
    /// disk. Adds the key if it is new.
    #[inline]
    pub(crate) fn slot(&mut self, lookup: Lookup, key: &K) -> Result<(Slot, bool)> {
        if let Some(slot) = self.store.table.find(lookup, key) {
            return Ok((slot, false));
        }
        let (slot, cold_info) = self.store.admit(lookup, key.clone())?;
        if let Some(cold_info) = cold_info {
            self.set_timer_no_later_than(slot, cold_info.due[EVENT_TIME]);
        }
        Ok((slot, cold_info.is_some()))
    }

    /// Thaws some of the cold keys that are due, and returns their slots.
    ///
    /// If `processing_time` is given, thaws the keys that are due at that processing time.
    /// Otherwise thaws the keys that are due at the current watermark, and queues them for a visit.
    pub(crate) fn thaw_due(&mut self, processing_time: Option<Timestamp>) -> Result<Vec<Slot>> {
        let thawed = match processing_time {
            Some(time) => self.store.thaw_due(PROCESSING_TIME, time)?,
            None => self.store.thaw_due(EVENT_TIME, self.watermark)?,
        };
        for (slot, cold_info) in &thawed {
            self.set_timer_no_later_than(*slot, cold_info.due[EVENT_TIME]);
        }
        let slots: Vec<_> = thawed.into_iter().map(|(slot, _)| slot).collect();
        if processing_time.is_none() {
            self.due.extend(slots.iter().rev());
        }
        Ok(slots)
    }

    /// Evicts keys to disk if the job is over its memory budget, unless keys are waiting for a
    /// visit.
    ///
    /// `release` is called for each evicted key. It must drop the owner's references to the key's
    /// slot, and return the processing time at which the key is due.
    pub(crate) fn spill_if_needed(
        &mut self,
        mut release: impl FnMut(Slot, &mut WindowMap<T>) -> Timestamp,
    ) -> Result<()> {
        let mut cold_info = |slot, state: &mut KeyWindows<T, X>| ColdKeyInfo {
            due: [state.timer, release(slot, &mut state.windows)],
            ..ColdKeyInfo::default()
        };
        if !self.store.needs_memory_check() || !self.due.is_empty() {
            return Ok(());
        }
        let has_evicted = self.store.spill_if_needed(&mut cold_info)?;
        if has_evicted {
            self.reset_timers();
        }
        Ok(())
    }

    /// Rebuilds the timers from the keys in memory, after slots have become invalid.
    fn reset_timers(&mut self) {
        self.timers = Timers::default();
        self.due = Vec::new();
        for slot in self.store.table.slots() {
            if let Some((_, state)) = self.store.table.get(slot)
                && state.timer != Timestamp::MAX
            {
                self.timers.set(state.timer, slot);
            }
        }
    }

    /// Makes sure that a key is visited once the watermark reaches `time`.
    #[inline]
    pub(crate) fn set_timer_no_later_than(&mut self, slot: Slot, time: Timestamp) {
        if let Some((_, state)) = self.store.table.get_mut(slot)
            && time < state.timer
        {
            state.timer = time;
            self.timers.set(time, slot);
        }
    }

    /// Advances the watermark, and queues the keys that are due for a visit. At [`Timestamp::MAX`]
    /// every key is due, so the timers are not needed.
    pub(crate) fn advance(&mut self, watermark: Timestamp) {
        self.watermark = watermark;
        if watermark == Timestamp::MAX {
            self.timers = Timers::default();
            self.due.extend(self.store.table.slots().rev());
        } else {
            self.timers
                .advance(watermark, |_, slot| self.due.push(slot));
            self.due.reverse();
        }
        self.not_prefetched = self.due.len();
        let is_cold_due = self
            .store
            .next_cold(EVENT_TIME)
            .is_some_and(|due| due <= watermark);
        let is_any_due = !self.due.is_empty() || is_cold_due;
        if is_any_due && let Some(journal) = &mut self.store.journal {
            // The journal tracks changes for incremental checkpoints. Windows may now expire, so it
            // becomes worthwhile for the journal to compact the checkpointed records.
            journal.expire();
        }
    }

    /// Removes a window before it expires. Also removes the key if the key has no other window.
    pub(crate) fn remove_window(&mut self, slot: Slot, window: Interval) {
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

    /// Frees the memory of a large table that is nearly empty. Call this only when no key waits for
    /// a visit. Returns true if the table was rebuilt, which invalidates every slot.
    pub(crate) fn shrink(&mut self) -> bool {
        let has_shrunk = self.store.shrink();
        if has_shrunk {
            self.reset_timers();
        }
        has_shrunk
    }

    /// Applies a record during a restore, and skips the windows that end at or before `floor`. Call
    /// [`Self::restored`] after the last record.
    pub(crate) fn load(&mut self, mut record: Record<'_>, floor: Timestamp) -> Result<()> {
        let (key, from) = record.checked_key::<K>()?;
        self.store.load(key, record, from, floor)?;
        self.store.spill_during_restore()
    }

    /// Finishes a restore. Calls `timer` with each key's slot and windows, and `timer` must return
    /// the key's wake time. `release` has the same role as in [`Self::spill_if_needed`].
    pub(crate) fn restored<O>(
        &mut self,
        owner: &mut O,
        timer: impl Fn(&mut O, Slot, &mut WindowMap<T>) -> Timestamp,
        release: impl Fn(&mut O, Slot, &mut WindowMap<T>) -> Timestamp,
    ) -> Result<()> {
        Store::finish_restore(
            self,
            |this| &mut this.store,
            |this, slots| {
                for &slot in slots {
                    if let Some((_, state)) = this.store.table.get_mut(slot) {
                        let time = timer(owner, slot, &mut state.windows);
                        this.set_timer_no_later_than(slot, time);
                    }
                }
                this.spill_if_needed(|slot, windows| release(owner, slot, windows))
            },
        )
    }

    /// Returns the key to visit now. The same key is returned until [`Self::set_timer`] is called
    /// for it.
    #[inline]
    pub(crate) fn current_due_key(&mut self) -> Option<(Slot, &K, &mut KeyWindows<T, X>)> {
        loop {
            let slot = *self.due.last()?;
            if self.due.len() <= self.not_prefetched {
                self.not_prefetched = self.due.len().saturating_sub(LOOK_AHEAD);
                self.store
                    .table
                    .prefetch_slots(&self.due[self.not_prefetched..], |state| {
                        state.windows.prefetch()
                    });
            }
            if self
                .store
                .table
                .get(slot)
                .is_some_and(|(_, state)| state.timer <= self.watermark)
            {
                return self
                    .store
                    .table
                    .get_mut(slot)
                    .map(|(key, state)| (slot, key, state));
            }
            // The timer is out of date, or the key's visit has ended.
            self.due.pop();
        }
    }

    /// Ends a key's visit, and sets the key's wake time to `time`. Removes the key if it has no
    /// windows left.
    #[inline]
    pub(crate) fn set_timer(&mut self, slot: Slot, time: Timestamp) {
        match self.store.table.get_mut(slot) {
            Some((_, state)) if state.windows.first().is_some() => {
                state.timer = Timestamp::MAX;
                self.set_timer_no_later_than(slot, time);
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
    use crate::checkpoint::{KeyGroups, RecordBuffer};
    use crate::spill::MemoryBudget;
    use crate::state::journal::MAX_LOG_RATIO;

    fn windowed() -> Windowed<u32, u64> {
        Windowed::new(StoreConfig {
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
        state.set_timer_no_later_than(slot, window(end).end);
    }

    fn expire(state: &mut Windowed<u32, u64>, time: Timestamp) {
        state.advance(time);
        while let Some((slot, _, key)) = state.current_due_key() {
            while let Some(first) = key.windows.first().filter(|first| first.end <= time) {
                key.windows.remove(first);
            }
            let timer = key
                .windows
                .first()
                .map_or(Timestamp::MAX, |first| first.end);
            state.set_timer(slot, timer);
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
            let mut state = windowed();
            let mut log = Vec::<(u64, Vec<u8>)>::new();
            let mut now = 0;
            let keys = [5, 300][seed as usize % 2];
            let span = [3, 60, 900][seed as usize % 3];
            let mut largest = 0;
            for id in 1..150 {
                for _ in 0..random.random_range(0..60) {
                    let key = random.random_range(0..keys);
                    let end = now + random.random_range(1..span);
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
                        state
                            .remove_window(slot, if random.random() { first } else { window(end) });
                    }
                }
                now += random.random_range(0..2);
                expire(&mut state, window(now).end);
                let mut records = RecordBuffer::default();
                let since = state
                    .store
                    .save(id, 1, RecordWriter::new(&mut records, 0, false))
                    .unwrap();
                log.extend(
                    records
                        .into_segments()
                        .map(|segment| (id, segment.unwrap())),
                );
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
                        < MAX_LOG_RATIO * 35 * (largest + 60)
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
        for key in 0..1_000_000 {
            let end = if key % 100_000 == 7 { 20 } else { 10 };
            set(&mut state, key, end, 0);
        }
        assert!(!state.shrink());
        expire(&mut state, window(10).end);
        assert!(state.shrink() && state.store.table.slots().len() == 10);
        expire(&mut state, window(20).end);
        assert!(state.store.table.is_empty());
    }
}
