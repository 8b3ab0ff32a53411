//! Collects all the values of a key and window. The values may be more than fit in memory.
//!
//! Values that do not fit are *spilled* to temporary files. An *extent* is a byte range of such a
//! file, and is read back one *block* (a `Vec` of consecutive values) at a time.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::CombineFn;
use crate::element::Data;
use crate::error::{BoxError, Result};
use crate::spill::{SpillExtent, SpillWriter};

/// The values of one key and window, in no particular order.
///
/// A group is an iterable and not a slice, because, if the job exceeds its memory limit, a large
/// group is spilled to disk and is read during iteration. If that read fails, the job fails.
#[derive(Clone)]
pub struct Group<V> {
    /// The values on disk, which come before `values`.
    spilled: Option<Box<SpilledValues<V>>>,
    /// The values in memory.
    values: Vec<V>,
}

/// The values of a [`Group`] that have been spilled to disk.
#[derive(Clone)]
struct SpilledValues<V> {
    /// The extents that hold the values, in order.
    extents: VecDeque<SpillExtent>,
    /// The number of values in `extents`.
    len: usize,
    /// The function that decodes an extent's next block, which is empty at the end of the extent.
    /// Storing the function lets a group be iterated without a `Deserialize` bound.
    next_block: fn(&mut SpillExtent) -> Result<Vec<V>>,
}

impl<V> Group<V> {
    /// Creates a group of values that are in memory.
    pub(crate) fn of(values: Vec<V>) -> Self {
        Self {
            spilled: None,
            values,
        }
    }

    /// Returns the number of values.
    pub fn len(&self) -> usize {
        self.values.len() + self.spilled.as_ref().map_or(0, |spilled| spilled.len)
    }

    /// Returns whether the group has no values. In discarding mode, an on-time pane is empty if no
    /// element has arrived since the previous pane.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Loads all the values into memory, for sorting or indexing.
    #[inline(always)]
    pub fn into_vec(self) -> Vec<V> {
        if self.spilled.is_some() {
            self.load()
        } else {
            self.values
        }
    }

    #[cold]
    fn load(self) -> Vec<V> {
        self.into_iter().collect()
    }

    /// Returns an iterator over copies of the values that are on disk.
    fn read_spilled(&self) -> GroupIter<V> {
        let copy = |spilled: &SpilledValues<V>| {
            Box::new(SpilledValues {
                extents: spilled.extents.clone(),
                ..*spilled
            })
        };
        Self {
            spilled: self.spilled.as_deref().map(copy),
            values: Vec::new(),
        }
        .into_iter()
    }
}

/// Lists the values sorted by the length of their text and then by the text, so that equal groups
/// print the same.
impl<V: fmt::Debug> fmt::Debug for Group<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut texts: Vec<_> = self
            .values
            .iter()
            .map(|value| format!("{value:?}"))
            .collect();
        texts.extend(self.read_spilled().map(|value| format!("{value:?}")));
        texts.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        write!(f, "[{}]", texts.join(", "))
    }
}

/// Serialises the group as a sequence.
impl<V: Serialize> Serialize for Group<V> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeSeq;
        if self.spilled.is_none() {
            return self.values.serialize(serializer);
        }
        let mut sequence = serializer.serialize_seq(Some(self.len()))?;
        for value in self.read_spilled() {
            sequence.serialize_element(&value)?;
        }
        for value in &self.values {
            sequence.serialize_element(value)?;
        }
        sequence.end()
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Group<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::of)
    }
}

impl<V> IntoIterator for Group<V> {
    type Item = V;
    type IntoIter = GroupIter<V>;

    #[inline]
    fn into_iter(self) -> GroupIter<V> {
        match self.spilled {
            None => GroupIter {
                block: self.values.into_iter(),
                rest: None,
            },
            Some(spilled) => GroupIter {
                block: Vec::new().into_iter(),
                rest: Some(Box::new(Remainder {
                    spilled: *spilled,
                    values: self.values,
                })),
            },
        }
    }
}

/// The iterator over a [`Group`].
pub struct GroupIter<V> {
    /// The values that are being iterated: a block from disk, or the values that were in memory.
    block: std::vec::IntoIter<V>,
    /// The values that follow `block`, if there are any.
    rest: Option<Box<Remainder<V>>>,
}

/// The values that a [`GroupIter`] has not reached yet.
struct Remainder<V> {
    spilled: SpilledValues<V>,
    /// The values in memory, which follow the spilled values.
    values: Vec<V>,
}

impl<V> GroupIter<V> {
    /// Loads the next block, and returns its first value.
    #[cold]
    fn next_from_rest(&mut self) -> Option<V> {
        let Remainder { spilled, values } = self.rest.as_deref_mut()?;
        while let Some(extent) = spilled.extents.front_mut() {
            // An iterator cannot return an error, and must not end early. So a read error becomes a
            // panic, which is caught around the user's code and turned back into the error.
            let block = (spilled.next_block)(extent)
                .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)));
            spilled.len -= block.len();
            self.block = block.into_iter();
            if let Some(value) = self.block.next() {
                return Some(value);
            }
            spilled.extents.pop_front();
        }
        self.block = std::mem::take(values).into_iter();
        self.rest = None;
        self.block.next()
    }
}

impl<V> Iterator for GroupIter<V> {
    type Item = V;

    #[inline]
    fn next(&mut self) -> Option<V> {
        match self.block.next() {
            None if self.rest.is_some() => self.next_from_rest(),
            next => next,
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let mut len = self.block.len();
        if let Some(rest) = &self.rest {
            len += rest.spilled.len + rest.values.len();
        }
        (len, Some(len))
    }
}

impl<V> fmt::Debug for GroupIter<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupIter")
            .field("len", &self.size_hint().0)
            .finish_non_exhaustive()
    }
}

/// A combiner that collects all the values into a [`Group`]. Its accumulator is as large as its
/// values, so `shrinks` is false. The order of the values varies, so `is_exact` is false.
#[derive(Clone, Copy, Debug)]
pub struct ToGroup;

impl<V: Data> CombineFn<V> for ToGroup {
    type Accumulator = Group<V>;
    type Output = Group<V>;

    #[inline]
    fn empty(&self) -> Group<V> {
        Group::of(Vec::new())
    }

    fn add(&self, group: &mut Group<V>, value: &V) {
        group.values.push(value.clone());
    }

    #[inline]
    fn add_owned(&self, group: &mut Group<V>, value: V) {
        group.values.push(value);
    }

    fn merge(&self, group: &mut Group<V>, mut other: Group<V>) {
        // Copying the shorter group keeps the cost at `O(n log n)` for a long series of merges of
        // session windows.
        if group.len() < other.len() {
            std::mem::swap(group, &mut other);
        }
        self.append(group, other);
    }

    /// Merges a group whose values arrived later, and keeps them after the values of `group`.
    #[inline]
    fn append(&self, group: &mut Group<V>, later: Group<V>) {
        if group.is_empty() {
            *group = later;
        } else {
            group.values.append(&mut later.into_vec());
        }
    }

    fn spill(&self, group: &mut Group<V>, writer: &mut SpillWriter) -> Result<()> {
        let empty = || {
            Box::new(SpilledValues {
                extents: VecDeque::new(),
                len: 0,
                next_block: SpillExtent::next_block,
            })
        };
        let spilled = group.spilled.get_or_insert_with(empty);
        spilled.len += group.values.len();
        let extent = writer.put(group.values.drain(..))?;
        spilled.extents.push_back(extent);
        Ok(())
    }

    fn result(&self, group: &Group<V>) -> Result<Group<V>, BoxError> {
        Ok(group.clone())
    }

    #[inline]
    fn finish(&self, group: Group<V>) -> Result<Group<V>, BoxError> {
        Ok(group)
    }

    fn shrinks(&self) -> bool {
        false
    }

    fn is_exact(&self) -> bool {
        false
    }
}
