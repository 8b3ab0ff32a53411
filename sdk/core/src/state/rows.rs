//! An ordered map that tracks which of its rows have changed, so that a checkpoint writes only
//! those rows.

use std::collections::BTreeSet;
use std::ops::RangeBounds;

use either::Either;
use serde::{Serialize, Serializer};

use super::sorted_map::SortedMap;
use crate::spill::weight;

/// An ordered map from *paths* of the type `P` to values. The map belongs to one key and window of
/// a pipeline's state, so the map's own keys are called paths, to tell them from that key. A *row*
/// is one path with its value.
///
/// Many keys have no rows, so an empty map takes only one word.
pub(crate) struct Rows<P, V>(Option<Box<Filled<P, V>>>);

/// The content of a [`Rows`] that has at least one row.
struct Filled<P, V> {
    map: SortedMap<P, V>,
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
        Self(None)
    }
}

impl<P: Ord + Clone, V> Filled<P, V> {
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
}

impl<P: Ord + Clone, V> Rows<P, V> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |filled| filled.map.len())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn get(&self, path: &P) -> Option<&V> {
        self.0.as_ref()?.map.get(path)
    }

    /// Returns a row's value, and marks the row as changed.
    #[inline]
    pub(crate) fn get_mut(&mut self, path: &P) -> Option<&mut V> {
        let filled = self.0.as_mut()?;
        filled.note_change(path);
        filled.map.get_mut(path)
    }

    #[inline]
    pub(crate) fn insert(&mut self, path: P, value: V) -> Option<V> {
        let filled = self.0.get_or_insert_with(|| {
            Box::new(Filled {
                map: SortedMap::default(),
                changed: None,
            })
        });
        filled.note_change(&path);
        filled.map.insert(path, value)
    }

    pub(crate) fn remove(&mut self, path: &P) -> Option<V> {
        let value = self.0.as_mut()?.map.remove(path)?;
        self.note_removal(path);
        Some(value)
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<(&P, &V)> {
        self.0.as_ref()?.map.first()
    }

    #[inline]
    pub(crate) fn last(&self) -> Option<(&P, &V)> {
        self.0.as_ref()?.map.last()
    }

    #[inline]
    pub(crate) fn pop_first(&mut self) -> Option<(P, V)> {
        let (path, value) = self.0.as_mut()?.map.pop_first()?;
        self.note_removal(&path);
        Some((path, value))
    }

    /// Records that a row has been removed, and frees the map if that row was the last.
    #[inline]
    fn note_removal(&mut self, path: &P) {
        match &mut self.0 {
            Some(filled) if filled.map.len() > 0 => filled.note_change(path),
            _ => self.clear(),
        }
    }

    #[inline]
    pub(crate) fn range(
        &self,
        paths: impl RangeBounds<P>,
    ) -> impl DoubleEndedIterator<Item = (&P, &V)> {
        match &self.0 {
            Some(filled) => Either::Left(filled.map.range(paths)),
            None => Either::Right(std::iter::empty()),
        }
    }

    /// Returns all rows in order, and marks them as changed.
    pub(crate) fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = (&P, &mut V)> {
        self.mark_all_changed();
        self.0.iter_mut().flat_map(|filled| filled.map.iter_mut())
    }

    pub(crate) fn clear(&mut self) {
        self.0 = None;
    }

    /// Reads the first and last rows, to prefetch them into the CPU cache. The returned number has
    /// no meaning, and only keeps the compiler from removing the reads.
    #[inline]
    pub(super) fn prefetch(&self) -> i64 {
        i64::from(self.first().map(|(path, _)| path) < self.last().map(|(path, _)| path))
    }

    /// Estimates the bytes in memory from the first two and last two rows.
    pub(super) fn weight(&self) -> usize
    where
        P: Serialize,
        V: Serialize,
    {
        let Some(filled) = &self.0 else {
            return 0;
        };
        let sample = self.range(..).take(2).chain(self.range(..).rev().take(2));
        // `weight` estimates a value's size in bytes.
        let sample_bytes: usize = sample
            .map(|(path, value)| weight(path) + weight(value))
            .sum();
        let row_bytes = sample_bytes / (2 * self.len()).min(4);
        let unused_bytes = (filled.map.capacity() - self.len()) * size_of::<(P, V)>();
        size_of::<Filled<P, V>>() + row_bytes * self.len() + unused_bytes
    }

    /// Makes the next patch hold every row.
    pub(super) fn mark_all_changed(&mut self) {
        if let Some(filled) = &mut self.0 {
            filled.changed = None;
        }
    }

    /// Returns the paths that have changed, or `None` if the next patch replaces all rows.
    fn changed(&self) -> Option<&BTreeSet<P>> {
        self.0.as_ref()?.changed.as_ref()
    }

    /// Returns whether the next patch replaces all rows.
    pub(super) fn is_all_changed(&self) -> bool {
        self.changed().is_none()
    }

    /// Marks all rows as unchanged, after they have been written to a checkpoint.
    pub(super) fn forget_changes(&mut self) {
        if let Some(filled) = &mut self.0 {
            filled.changed = Some(BTreeSet::new());
        }
    }

    /// Applies a patch during a restore, and returns the number of rows in the patch.
    pub(super) fn apply(&mut self, (is_whole, rows): Patch<P, V>) -> usize {
        let row_count = rows.len();
        if is_whole {
            self.clear();
        }
        self.mark_all_changed();
        for (path, value) in rows {
            match value {
                Some(value) => self.insert(path, value),
                None => self.remove(&path),
            };
        }
        self.forget_changes();
        row_count
    }
}

/// Serialises the [`Patch`] of the rows that have changed.
impl<P: Ord + Clone + Serialize, V: Serialize> Serialize for Rows<P, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rows: Vec<_> = match self.changed() {
            Some(changed) => changed.iter().map(|path| (path, self.get(path))).collect(),
            None => self
                .range(..)
                .map(|(path, value)| (path, Some(value)))
                .collect(),
        };
        (self.is_all_changed(), rows).serialize(serializer)
    }
}
