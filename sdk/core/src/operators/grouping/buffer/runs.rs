//! Merges the sorted runs of one window, a key at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::fast::SeedableRandomState;

use super::rank;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::combine::CombineFn;
use crate::spill::{SpillExtent, SpillWriter, weight};

/// A key, with a value or a partial.
type Entry<K, V, A> = (K, Option<V>, Option<A>);

/// What has been read of a run, and the rest.
struct Run<K, V, A>(std::vec::IntoIter<Entry<K, V, A>>, SpillExtent);

impl<K: Key, V: Data, A: Data> Run<K, V, A> {
    fn next_rank(&mut self, hasher: &SeedableRandomState) -> Result<Option<u64>> {
        if self.0.len() == 0 {
            self.0 = self.1.next_block()?.into_iter();
        }
        Ok(self.0.as_slice().first().map(|(key, ..)| rank(hasher, key)))
    }
}

pub(super) struct Merge<K, V, A> {
    runs: Vec<Run<K, V, A>>,
    /// The next rank of each run that has one, with its position. So a key's entries come in order of arrival.
    heads: BinaryHeap<Reverse<(u64, usize)>>,
}

impl<K: Key, V: Data, A: Data> Merge<K, V, A> {
    pub(super) fn new(runs: Vec<SpillExtent>, hasher: &SeedableRandomState) -> Result<Self> {
        let (mut runs, mut heads) = (
            Vec::from_iter(runs.into_iter().map(|run| Run(Vec::new().into_iter(), run))),
            BinaryHeap::new(),
        );
        for (position, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next_rank(hasher)?.map(|rank| Reverse((rank, position))));
        }
        Ok(Self { runs, heads })
    }

    /// The keys of the next rank, which is nearly always one. Their bytes are added to `merged`. An accumulator that grows
    /// beyond `largest` may move its values to the shelf.
    pub(super) fn next(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        hasher: &SeedableRandomState,
        (shelf, largest): (&mut SpillWriter, usize),
        merged: &mut usize,
    ) -> Result<Option<Vec<(K, A)>>> {
        let Some(&Reverse((wanted, _))) = self.heads.peek() else {
            return Ok(None);
        };
        let (mut totals, mut bytes) = (Vec::<(K, A)>::with_capacity(1), 0);
        while let Some(mut head) = self.heads.peek_mut().filter(|head| head.0.0 == wanted) {
            let run = &mut self.runs[head.0.1];
            if let Some(entry) = run.0.next() {
                bytes += weight(&entry);
                let (key, value, partial) = entry;
                let known = totals
                    .iter()
                    .position(|(other, _)| *other == key)
                    .unwrap_or_else(|| {
                        totals.push((key, combiner.empty()));
                        totals.len() - 1
                    });
                let total = &mut totals[known].1;
                value
                    .into_iter()
                    .for_each(|value| combiner.add_owned(total, value));
                partial
                    .into_iter()
                    .for_each(|partial| combiner.append(total, partial));
                if bytes > largest {
                    combiner.shelve(total, shelf)?;
                    *merged += std::mem::take(&mut bytes);
                }
            }
            match run.next_rank(hasher)? {
                Some(rank) => head.0.0 = rank,
                None => _ = std::collections::binary_heap::PeekMut::pop(head),
            }
        }
        *merged += bytes;
        Ok(Some(totals))
    }
}
