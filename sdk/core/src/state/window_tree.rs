//! An ordered map from windows to values, for a key that has many windows.
//!
//! The B-tree holds only indices into a slab of the values. A program therefore compiles the B-tree
//! once, and not once for each type of value.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use slab::Slab;

use crate::model::window::Interval;
use crate::time::Timestamp;

/// A window's bounds, with the end first, so that the derived order is the order of the map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SortKey {
    end: Timestamp,
    start: Timestamp,
}

impl SortKey {
    /// Returns the least sort key of any window that ends at `end`.
    fn first_ending_at(end: Timestamp) -> Self {
        Self {
            end,
            start: Timestamp::MIN,
        }
    }

    #[inline]
    fn window(self) -> Interval {
        Interval::new(self.start, self.end)
    }
}

#[inline]
pub(super) fn sort_key(window: Interval) -> SortKey {
    SortKey {
        end: window.end,
        start: window.start,
    }
}

/// Returns the window of an entry of the B-tree.
fn window_of((key, _): (&SortKey, &usize)) -> Interval {
    key.window()
}

/// A map from windows to values, ordered by the windows' ends and then by their starts.
pub(crate) struct WindowTree<T> {
    /// The index in `values` of each window's value.
    indices: BTreeMap<SortKey, usize>,
    values: Slab<T>,
}

impl<T> WindowTree<T> {
    pub(super) fn new() -> Self {
        Self {
            indices: BTreeMap::new(),
            values: Slab::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.indices.len()
    }

    pub(super) fn get_mut(&mut self, window: Interval) -> Option<&mut T> {
        let index = *self.indices.get(&sort_key(window))?;
        Some(&mut self.values[index])
    }

    /// Returns a window's value. If the window is not in the map, it is added with `new_value()`.
    pub(super) fn get_or_insert_with(
        &mut self,
        window: Interval,
        new_value: impl FnOnce() -> T,
    ) -> &mut T {
        let vacant = self.values.vacant_key();
        let index = *self.indices.entry(sort_key(window)).or_insert(vacant);
        if index == vacant {
            self.values.insert(new_value());
        }
        &mut self.values[index]
    }

    pub(super) fn remove(&mut self, window: Interval) -> Option<T> {
        let index = self.indices.remove(&sort_key(window))?;
        let value = self.values.remove(index);
        self.shrink_if_sparse();
        Some(value)
    }

    /// Removes the windows that end at or after `end`.
    pub(super) fn truncate(&mut self, end: Timestamp) {
        let removed = self.indices.split_off(&SortKey::first_ending_at(end));
        for index in removed.into_values() {
            self.values.remove(index);
        }
        self.shrink_if_sparse();
    }

    /// Moves the values to a smaller slab if they fill less than a quarter of the present one.
    fn shrink_if_sparse(&mut self) {
        if self.len() < self.values.capacity() / 4 {
            let mut smaller = Slab::with_capacity(self.len());
            for index in self.indices.values_mut() {
                *index = smaller.insert(self.values.remove(*index));
            }
            self.values = smaller;
        }
    }

    /// Returns the window that ends first.
    pub(super) fn first(&self) -> Option<Interval> {
        self.indices.first_key_value().map(window_of)
    }

    /// Returns the first window that comes after `window`.
    pub(super) fn after(&self, window: Interval) -> Option<Interval> {
        let mut later = self.indices.range((Excluded(sort_key(window)), Unbounded));
        later.next().map(window_of)
    }

    /// Returns the last window that comes before `window`, and then the first window that does not.
    pub(super) fn around(&self, window: Interval) -> [Option<Interval>; 2] {
        let before = self.indices.range(..sort_key(window)).next_back();
        let not_before = self.indices.range(sort_key(window)..).next();
        [before.map(window_of), not_before.map(window_of)]
    }

    /// Returns the windows that end at or after `end`, in order.
    pub(super) fn since(&self, end: Timestamp) -> impl Iterator<Item = (Interval, &T)> {
        let entries = self.indices.range(SortKey::first_ending_at(end)..);
        entries.map(|(key, &index)| (key.window(), &self.values[index]))
    }

    /// Visits every window, in order.
    pub(super) fn visit_mut(&mut self, mut visit: impl FnMut(Interval, &mut T)) {
        for (key, &index) in &self.indices {
            visit(key.window(), &mut self.values[index]);
        }
    }
}
