//! All the values of a key and window, which may be more than fit in memory.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::CombineFn;
use crate::element::Data;
use crate::error::{BoxError, Result};
use crate::spill::{SpillExtent, SpillWriter};

/// The values of one key and window, in no particular order.
///
/// It is an iterable and not a slice, since under the memory limit a large one stays on disk and is read as it goes. If
/// that read fails, so does the job.
#[derive(Clone)]
pub struct Group<V> {
    /// These come first.
    shelved: Option<Box<Shelved<V>>>,
    values: Vec<V>,
}

#[derive(Clone)]
struct Shelved<V> {
    extents: VecDeque<SpillExtent>,
    len: usize,
    next_block: fn(&mut SpillExtent) -> Result<Vec<V>>,
}

impl<V> Group<V> {
    pub(crate) fn of(values: Vec<V>) -> Self {
        Self {
            shelved: None,
            values,
        }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.values.len() + self.shelved.as_ref().map_or(0, |shelved| shelved.len)
    }

    /// Whether there are none, as in an on-time pane with nothing new in discarding mode.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All the values in memory, to sort or index.
    #[inline(always)]
    pub fn into_vec(self) -> Vec<V> {
        if self.shelved.is_some() {
            self.load()
        } else {
            self.values
        }
    }

    #[cold]
    fn load(self) -> Vec<V> {
        self.into_iter().collect()
    }

    /// Copies of the values that are on disk.
    fn read_back(&self) -> GroupIter<V> {
        let copy = |shelved: &Shelved<V>| {
            Box::new(Shelved {
                extents: shelved.extents.clone(),
                ..*shelved
            })
        };
        Self {
            shelved: self.shelved.as_deref().map(copy),
            values: Vec::new(),
        }
        .into_iter()
    }
}

/// Lists the values by the length and then the order of their text, so that equal groups print alike.
impl<V: fmt::Debug> fmt::Debug for Group<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut texts = Vec::from_iter(self.values.iter().map(|value| format!("{value:?}")));
        texts.extend(self.read_back().map(|value| format!("{value:?}")));
        texts.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        write!(f, "[{}]", texts.join(", "))
    }
}

/// As a sequence.
impl<V: Serialize> Serialize for Group<V> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeSeq;
        if self.shelved.is_none() {
            return self.values.serialize(serializer);
        }
        let mut sequence = serializer.serialize_seq(Some(self.len()))?;
        self.read_back()
            .try_for_each(|value| sequence.serialize_element(&value))?;
        self.values
            .iter()
            .try_for_each(|value| sequence.serialize_element(value))?;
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
        match self.shelved {
            None => GroupIter {
                block: self.values.into_iter(),
                rest: None,
            },
            Some(shelved) => GroupIter {
                block: Vec::new().into_iter(),
                rest: Some(Box::new((*shelved, self.values))),
            },
        }
    }
}

/// The iterator over a [`Group`].
pub struct GroupIter<V> {
    block: std::vec::IntoIter<V>,
    rest: Option<Box<(Shelved<V>, Vec<V>)>>,
}

impl<V> GroupIter<V> {
    #[cold]
    fn next_from_rest(&mut self) -> Option<V> {
        let (shelved, values) = &mut **self.rest.as_mut()?;
        while let Some(extent) = shelved.extents.front_mut() {
            // An iterator cannot fail, and must not end early. The step that reads it turns this back into the error.
            let block = (shelved.next_block)(extent)
                .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)));
            (shelved.len, self.block) = (shelved.len - block.len(), block.into_iter());
            if let Some(value) = self.block.next() {
                return Some(value);
            }
            shelved.extents.pop_front();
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
        let len = self.block.len()
            + self
                .rest
                .as_ref()
                .map_or(0, |rest| rest.0.len + rest.1.len());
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

/// All the values, as a [`Group`].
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
        // Copying the shorter one keeps a long run of session merges at n log n.
        if group.len() < other.len() {
            std::mem::swap(group, &mut other);
        }
        self.append(group, other);
    }

    #[inline]
    fn append(&self, group: &mut Group<V>, later: Group<V>) {
        if group.is_empty() {
            *group = later
        } else {
            group.values.append(&mut later.into_vec())
        }
    }

    fn shelve(&self, group: &mut Group<V>, shelf: &mut SpillWriter) -> Result<()> {
        let empty = || {
            Box::new(Shelved {
                extents: VecDeque::new(),
                len: 0,
                next_block: SpillExtent::next_block,
            })
        };
        let shelved = group.shelved.get_or_insert_with(empty);
        shelved.len += group.values.len();
        shelf
            .put(group.values.drain(..))
            .map(|extent| shelved.extents.push_back(extent))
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
