//! A *log* is an in-memory list of some of one window's elements and partial aggregates, in order
//! of arrival. A grouping (a step that groups or combines by key and window) buffers its input in
//! logs until the window ends.
//!
//! A *partial aggregate* is an accumulator of values that were combined earlier. To *compact* a log
//! is to combine its entries into one accumulator for each key. A *sorted run* is the form in which
//! logs are spilled to disk, ordered by a hash of the key called its *rank*. `weight` estimates a
//! size in bytes.

use std::hash::BuildHasher;

use foldhash::fast::SeedableRandomState;
use hashbrown::HashTable;
use serde::Serialize;

use super::rank;
use crate::element::{Data, Key};
use crate::model::combine::CombineFn;
use crate::spill::{sampled_weight, weight};

/// A log is compacted once its length exceeds `2 * keys + COMPACTION_SLACK`, where `keys` is the
/// number of keys after its last compaction.
const COMPACTION_SLACK: usize = 4096;

/// An append-only list of elements and partial aggregates. `A` is the accumulator type.
pub(super) struct Log<K, V, A> {
    elements: Vec<(K, V)>,
    partials: Vec<LoggedPartial<K, A>>,
    /// The number of keys after the last compaction.
    keys: usize,
    /// The estimated size of the entries.
    pub(super) bytes: usize,
}

/// A partial aggregate in a log. It is serialized only to estimate its size.
#[derive(Serialize)]
struct LoggedPartial<K, A> {
    /// The number of the log's elements that arrived before this partial aggregate.
    elements_before: usize,
    key: K,
    accumulator: A,
}

/// The content of one entry of a log, without its key.
pub(super) enum LogEntry<V, A> {
    Value(V),
    Partial(A),
}

impl<K, V, A> Default for Log<K, V, A> {
    fn default() -> Self {
        Self {
            elements: Vec::new(),
            partials: Vec::new(),
            keys: 0,
            bytes: 0,
        }
    }
}

impl<K: Key, V: Data, A: Data> Log<K, V, A> {
    /// Creates a compacted log, which has one accumulator for each key.
    pub(super) fn of(totals: Vec<(K, A)>) -> Self {
        let partials: Vec<_> = totals
            .into_iter()
            .map(|(key, accumulator)| LoggedPartial {
                elements_before: 0,
                key,
                accumulator,
            })
            .collect();
        Self {
            elements: Vec::new(),
            keys: partials.len(),
            bytes: sampled_weight(&partials, 0, weight),
            partials,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.elements.len() + self.partials.len()
    }

    /// Returns whether the log has grown enough to be worth compacting.
    pub(super) fn needs_compaction(&self) -> bool {
        self.len() > 2 * self.keys + COMPACTION_SLACK
    }

    /// Appends an element whose estimated size is `bytes`.
    #[inline]
    pub(super) fn push(&mut self, element: (K, V), bytes: usize) {
        self.elements.push(element);
        self.bytes += bytes;
    }

    /// Appends a partial aggregate whose estimated size is `bytes`.
    #[inline]
    pub(super) fn push_partial(&mut self, key: K, partial: A, bytes: usize) {
        self.partials.push(LoggedPartial {
            elements_before: self.elements.len(),
            key,
            accumulator: partial,
        });
        self.bytes += bytes;
    }

    /// Returns all entries with their keys, in order of arrival.
    #[inline]
    pub(super) fn drain(self) -> impl Iterator<Item = (K, LogEntry<V, A>)> {
        let count = self.elements.len();
        let mut elements = self.elements.into_iter();
        let mut partials = self.partials.into_iter();
        // A partial aggregate is next once all the elements that arrived before it have been
        // returned.
        std::iter::from_fn(move || match partials.as_slice().first() {
            Some(next) if next.elements_before + elements.len() == count => partials
                .next()
                .map(|partial| (partial.key, LogEntry::Partial(partial.accumulator))),
            _ => elements
                .next()
                .map(|(key, value)| (key, LogEntry::Value(value))),
        })
    }

    /// Combines the entries by key, and returns each key with its accumulator.
    pub(super) fn combine(
        self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        hasher: &SeedableRandomState,
    ) -> Vec<(K, A)> {
        let capacity = self.len().min(1 << 16);
        // The index maps a key to its position in `totals`.
        let mut index = HashTable::<usize>::with_capacity(capacity);
        let mut totals = Vec::<(K, A)>::with_capacity(capacity);
        for (key, entry) in self.drain() {
            let hash = hasher.hash_one(&key);
            let position = match index.find(hash, |&position| totals[position].0 == key) {
                Some(&position) => position,
                None => {
                    index.insert_unique(hash, totals.len(), |&position| {
                        hasher.hash_one(&totals[position].0)
                    });
                    totals.push((key, combiner.empty()));
                    totals.len() - 1
                }
            };
            let (_, total) = &mut totals[position];
            match entry {
                LogEntry::Value(value) => combiner.add_owned(total, value),
                // `append` merges an accumulator whose values arrived later.
                LogEntry::Partial(partial) => combiner.append(total, partial),
            }
        }
        totals
    }

    /// Returns the entries in the form and order of a sorted run: by the key's [`rank`], and then
    /// by arrival. Each entry is a key with either a value or a partial aggregate.
    pub(super) fn sorted(
        &self,
        hasher: &SeedableRandomState,
    ) -> impl Iterator<Item = (&K, Option<&V>, Option<&A>)> + use<'_, K, V, A> {
        // A sort key is the rank, an index in `elements`, and an index in `partials`. An element
        // has `usize::MAX` as the last part, so it sorts after the partial aggregates that arrived
        // before it.
        let partials = self
            .partials
            .iter()
            .enumerate()
            .map(|(at, partial)| (rank(hasher, &partial.key), partial.elements_before, at));
        let elements = self
            .elements
            .iter()
            .enumerate()
            .map(|(at, (key, _))| (rank(hasher, key), at, usize::MAX));
        let mut order: Vec<_> = partials.chain(elements).collect();
        order.sort_unstable();
        order
            .into_iter()
            .map(|(_, element, partial)| match self.partials.get(partial) {
                Some(partial) => (&partial.key, None, Some(&partial.accumulator)),
                None => {
                    let (key, value) = &self.elements[element];
                    (key, Some(value), None)
                }
            })
    }
}
