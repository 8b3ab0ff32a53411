//! An ordered map that knows which of its rows have changed, so that a checkpoint writes only those.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use serde::{Serialize, Serializer};

use crate::spill::weight;

pub(crate) struct Rows<P, V> {
    map: BTreeMap<P, V>,
    /// `None` if a checkpoint must write every row. So rows that are never stored cost nothing to track.
    changed: Option<BTreeSet<P>>,
}

/// Whether it replaces all rows, and the rows that it sets or removes.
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
    #[inline]
    fn note(&mut self, path: &P) {
        if let Some(changed) = &mut self.changed {
            changed.insert(path.clone());
            self.changed
                .take_if(|changed| changed.len() > self.map.len() + 1);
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

    pub(crate) fn get_mut(&mut self, path: &P) -> Option<&mut V> {
        self.note(path);
        self.map.get_mut(path)
    }

    pub(crate) fn insert(&mut self, path: P, value: V) -> Option<V> {
        self.note(&path);
        self.map.insert(path, value)
    }

    pub(crate) fn remove(&mut self, path: &P) -> Option<V> {
        self.map.remove(path).inspect(|_| self.note(path))
    }

    pub(crate) fn first(&self) -> Option<(&P, &V)> {
        self.map.first_key_value()
    }

    pub(crate) fn pop_first(&mut self) -> Option<(P, V)> {
        self.map.pop_first().inspect(|(path, _)| self.note(path))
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

    /// About how many bytes it takes, going by its first and last rows. A tree's nodes are about two thirds full.
    pub(super) fn weight(&self) -> usize
    where
        P: Serialize,
        V: Serialize,
    {
        let ends = self.map.iter().take(2).chain(self.map.iter().rev().take(2));
        let each = ends
            .map(|(path, value)| weight(path) + weight(value))
            .sum::<usize>()
            / (2 * self.len()).clamp(1, 4);
        if self.is_empty() {
            0
        } else {
            (each * self.len() * 3 / 2).max(11 * size_of::<(P, V)>())
        }
    }

    /// Makes the next patch hold every row.
    pub(super) fn change_all(&mut self) {
        self.changed = None;
    }

    pub(super) fn is_all_changed(&self) -> bool {
        self.changed.is_none() || self.map.is_empty()
    }

    pub(super) fn forget_changes(&mut self) {
        self.changed = Some(BTreeSet::new());
    }

    pub(super) fn apply(&mut self, (is_whole, rows): Patch<P, V>) {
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
    }
}

/// As the [`Patch`] of what has changed.
impl<P: Ord + Clone + Serialize, V: Serialize> Serialize for Rows<P, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rows: Vec<_> = match self.changed.as_ref().filter(|_| !self.is_all_changed()) {
            Some(changed) => changed
                .iter()
                .map(|path| (path, self.map.get(path)))
                .collect(),
            None => self
                .map
                .iter()
                .map(|(path, value)| (path, Some(value)))
                .collect(),
        };
        (self.is_all_changed(), rows).serialize(serializer)
    }
}
