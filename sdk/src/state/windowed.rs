//! State by key and window, which is visited when the watermark reaches a time that the key asked for.

use std::hash::Hash;

use super::table::{Lookup, Slot, Table};
use super::timers::Timers;
use super::{LOOK_AHEAD, WindowMap};
use crate::time::Timestamp;

pub(crate) struct PerKey<T> {
    pub(crate) windows: WindowMap<T>,
    /// No window of the key needs a visit before this watermark. A growing session leaves it too early,
    /// which costs one idle visit instead of a timer for each element.
    pub(crate) wake: Timestamp,
}

/// A key is removed as soon as [`Self::sleep`] finds it without windows.
pub(crate) struct Windowed<K, T> {
    pub(crate) table: Table<K, PerKey<T>>,
    timers: Timers<Slot>,
    watermark: Timestamp,
    /// The keys left to visit in the current step, last first.
    due: Vec<Slot>,
    /// How many of `due` have not been read ahead.
    cold: usize,
}

impl<K, T> Default for Windowed<K, T> {
    fn default() -> Self {
        Self {
            table: Table::default(),
            timers: Timers::default(),
            watermark: Timestamp::MIN,
            due: Vec::new(),
            cold: 0,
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
