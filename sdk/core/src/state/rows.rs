//! An ordered map that tracks which of its rows have changed, so that a checkpoint writes only
//! those rows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use serde::{Serialize, Serializer};

use crate::spill::weight;

/// An ordered map from *paths* of the type `P` to values. The map belongs to one key and window of
/// a pipeline's state, so its own keys are called paths. A *row* is one path with its value.
pub(crate) struct Rows<P, V> {
    map: BTreeMap<P, V>,
    /// The paths that have changed since the last checkpoint, or `None` if the next checkpoint must
    /// write every row. A map starts with `None`, so changes cost nothing to track until the map is
    /// first checkpointed.
    changed: Option<BTreeSet<P>>,
}

/// The changes to a [`Rows`], as checkpoints store them. The flag says whether the patch replaces
/// all rows. The list has the rows to set, with `None` for a row to remove.
pub(super) type Patch<P, V> = (bool, Vec<(P, Option<V>)>);

impl<P, V> Default for Rows<P, V> {
    fn default() -> Self {
        Self {
            map: BTreeMap::new(),
            changed: None,
        }
    }
}

impl<P: Ord + Clone, V> Rows<P, V> {
    /// Records that a row has changed. Stops tracking once there are more changes than rows,
    /// because writing every row is then cheaper.
    #[inline]
    fn note_change(&mut self, path: &P) {
        if let Some(changed) = &mut self.changed {
            changed.insert(path.clone());
            if changed.len() > self.map.len() + 1 {
                self.changed = None;
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    pub(crate) fn get(&self, path: &P) -> Option<&V> {
        self.map.get(path)
    }

    /// Returns a row's value, and marks the row as changed.
    pub(crate) fn get_mut(&mut self, path: &P) -> Option<&mut V> {
        self.note_change(path);
        self.map.get_mut(path)
    }

    pub(crate) fn insert(&mut self, path: P, value: V) -> Option<V> {
        self.note_change(&path);
        self.map.insert(path, value)
    }

    pub(crate) fn remove(&mut self, path: &P) -> Option<V> {
        let value = self.map.remove(path)?;
        self.note_change(path);
        Some(value)
    }

    pub(crate) fn first(&self) -> Option<(&P, &V)> {
        self.map.first_key_value()
    }

    pub(crate) fn pop_first(&mut self) -> Option<(P, V)> {
        let (path, value) = self.map.pop_first()?;
        self.note_change(&path);
        Some((path, value))
    }

    pub(crate) fn range(
        &self,
        paths: impl RangeBounds<P>,
    ) -> impl DoubleEndedIterator<Item = (&P, &V)> {
        self.map.range(paths)
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::default();
    }

    /// Estimates the bytes in memory from the first two and last two rows.
    pub(super) fn weight(&self) -> usize
    where
        P: Serialize,
        V: Serialize,
    {
        if self.is_empty() {
            return 0;
        }
        let sample = self.map.iter().take(2).chain(self.map.iter().rev().take(2));
        let sample_bytes: usize = sample
            .map(|(path, value)| weight(path) + weight(value))
            .sum();
        let row_bytes = sample_bytes / (2 * self.len()).min(4);
        // A B-tree's nodes are about two thirds full, and each node has room for 11 rows.
        (row_bytes * self.len() * 3 / 2).max(11 * size_of::<(P, V)>())
    }

    /// Makes the next patch hold every row.
    pub(super) fn mark_all_changed(&mut self) {
        self.changed = None;
    }

    /// Returns whether the next patch replaces all rows.
    pub(super) fn is_all_changed(&self) -> bool {
        self.changed.is_none() || self.map.is_empty()
    }

    /// Marks all rows as unchanged, after they have been written to a checkpoint.
    pub(super) fn forget_changes(&mut self) {
        self.changed = Some(BTreeSet::new());
    }

    /// Applies a patch during a restore, and returns the number of rows in the patch.
    pub(super) fn apply(&mut self, (is_whole, rows): Patch<P, V>) -> usize {
        let row_count = rows.len();
        if is_whole {
            self.map.clear();
        }
        for (path, value) in rows {
            match value {
                Some(value) => self.map.insert(path, value),
                None => self.map.remove(&path),
            };
        }
        self.forget_changes();
        row_count
    }
}

/// Serialises the [`Patch`] of the rows that have changed.
impl<P: Ord + Clone + Serialize, V: Serialize> Serialize for Rows<P, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rows: Vec<_> = match &self.changed {
            Some(changed) if !self.is_all_changed() => changed
                .iter()
                .map(|path| (path, self.map.get(path)))
                .collect(),
            _ => self
                .map
                .iter()
                .map(|(path, value)| (path, Some(value)))
                .collect(),
        };
        (self.is_all_changed(), rows).serialize(serializer)
    }
}
