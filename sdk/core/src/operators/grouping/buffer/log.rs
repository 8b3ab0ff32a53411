//! Some of one window's elements and partials, in order of arrival.

use std::hash::BuildHasher;

use foldhash::fast::SeedableRandomState;
use hashbrown::HashTable;

use super::rank;
use crate::element::{Data, Key};
use crate::model::combine::CombineFn;
use crate::spill::{sampled_weight, weight};

/// A log is combined again once it has this many entries beyond twice the keys that it had.
const SLACK: usize = 4096;

pub(super) struct Log<K, V, A> {
    elements: Vec<(K, V)>,
    /// Each with the number of elements that came before it.
    partials: Vec<(usize, K, A)>,
    /// Its length when it was last combined.
    keys: usize,
    pub(super) bytes: usize,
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
    pub(super) fn of(totals: Vec<(K, A)>) -> Self {
        let partials = Vec::from_iter(totals.into_iter().map(|(key, total)| (0, key, total)));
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

    pub(super) fn is_untidy(&self) -> bool {
        self.len() > 2 * self.keys + SLACK
    }

    #[inline]
    pub(super) fn push(&mut self, element: (K, V), bytes: usize) {
        self.elements.push(element);
        self.bytes += bytes;
    }

    #[inline]
    pub(super) fn push_partial(&mut self, key: K, partial: A, bytes: usize) {
        self.partials.push((self.elements.len(), key, partial));
        self.bytes += bytes;
    }

    /// Each key with its value, or else its partial.
    #[inline]
    pub(super) fn drain(self) -> impl Iterator<Item = (K, Result<V, A>)> {
        let (count, mut elements, mut partials) = (
            self.elements.len(),
            self.elements.into_iter(),
            self.partials.into_iter(),
        );
        std::iter::from_fn(move || match partials.as_slice().first() {
            Some((before, ..)) if before + elements.len() == count => {
                partials.next().map(|(_, key, partial)| (key, Err(partial)))
            }
            _ => elements.next().map(|(key, value)| (key, Ok(value))),
        })
    }

    /// Each key with all that came for it.
    pub(super) fn combine(
        self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        hasher: &SeedableRandomState,
    ) -> Vec<(K, A)> {
        let room = self.len().min(1 << 16);
        let (mut index, mut totals) = (
            HashTable::<usize>::with_capacity(room),
            Vec::<(K, A)>::with_capacity(room),
        );
        for (key, entry) in self.drain() {
            let hash = hasher.hash_one(&key);
            let known = index
                .find(hash, |&known| totals[known].0 == key)
                .copied()
                .unwrap_or_else(|| {
                    index.insert_unique(hash, totals.len(), |&known| {
                        hasher.hash_one(&totals[known].0)
                    });
                    totals.push((key, combiner.empty()));
                    totals.len() - 1
                });
            match entry {
                Ok(value) => combiner.add_owned(&mut totals[known].1, value),
                Err(partial) => combiner.append(&mut totals[known].1, partial),
            }
        }
        totals
    }

    /// Its entries as a run holds them: by rank, and then in order of arrival.
    pub(super) fn sorted(
        &self,
        hasher: &SeedableRandomState,
    ) -> impl Iterator<Item = (&K, Option<&V>, Option<&A>)> + use<'_, K, V, A> {
        let partials = self
            .partials
            .iter()
            .enumerate()
            .map(|(at, (before, key, _))| (rank(hasher, key), *before, at));
        let elements = self
            .elements
            .iter()
            .enumerate()
            .map(|(at, (key, _))| (rank(hasher, key), at, usize::MAX));
        let mut order = Vec::from_iter(partials.chain(elements));
        order.sort_unstable();
        order
            .into_iter()
            .map(|(_, element, partial)| match self.partials.get(partial) {
                Some((_, key, partial)) => (key, None, Some(partial)),
                None => (
                    &self.elements[element].0,
                    Some(&self.elements[element].1),
                    None,
                ),
            })
    }
}
