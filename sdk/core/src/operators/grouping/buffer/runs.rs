//! Merges the sorted runs of one window, one key at a time.
//!
//! A run is a sequence of entries on disk, sorted by the [`rank`] of their keys, which is a hash. A
//! grouping (a step that groups or combines by key and window) writes a run when its buffered
//! elements exceed the memory budget. A *partial aggregate* is an accumulator of values that were
//! combined earlier.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use foldhash::fast::SeedableRandomState;

use super::rank;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::combine::CombineFn;
use crate::spill::{SpillExtent, SpillWriter, weight};

/// A run's entry as it is stored: a key, with either a value or a partial aggregate.
type Entry<K, V, A> = (K, Option<V>, Option<A>);

/// A reader of one run.
struct RunReader<K, V, A> {
    /// The remaining entries of the block that was read last.
    block: std::vec::IntoIter<Entry<K, V, A>>,
    /// The range of the temporary file that holds the run's unread blocks.
    unread: SpillExtent,
}

impl<K: Key, V: Data, A: Data> RunReader<K, V, A> {
    /// Returns the rank of the next entry, reading a block if necessary, or `None` at the end of
    /// the run.
    fn next_rank(&mut self, hasher: &SeedableRandomState) -> Result<Option<u64>> {
        if self.block.len() == 0 {
            self.block = self.unread.next_block()?.into_iter();
        }
        Ok(self
            .block
            .as_slice()
            .first()
            .map(|(key, ..)| rank(hasher, key)))
    }
}

/// The position of a run in the merge order. Equal ranks are ordered by run, oldest run first, so a
/// key's entries are merged in order of arrival.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RunHead {
    /// The rank of the run's next entry.
    rank: u64,
    /// The index of the run.
    run: usize,
}

/// A k-way merge of one window's runs.
pub(super) struct RunMerger<K, V, A> {
    runs: Vec<RunReader<K, V, A>>,
    /// A min-heap with the head of each run that has entries left.
    heads: BinaryHeap<Reverse<RunHead>>,
}

impl<K: Key, V: Data, A: Data> RunMerger<K, V, A> {
    pub(super) fn new(runs: Vec<SpillExtent>, hasher: &SeedableRandomState) -> Result<Self> {
        let mut runs: Vec<_> = runs
            .into_iter()
            .map(|unread| RunReader {
                block: Vec::new().into_iter(),
                unread,
            })
            .collect();
        let mut heads = BinaryHeap::new();
        for (position, run) in runs.iter_mut().enumerate() {
            if let Some(rank) = run.next_rank(hasher)? {
                heads.push(Reverse(RunHead {
                    rank,
                    run: position,
                }));
            }
        }
        Ok(Self { runs, heads })
    }

    /// Combines all entries of the next rank, and returns their keys and accumulators. There is one
    /// key, unless the hashes of several keys collide.
    ///
    /// The bytes that are read are added to `merged_bytes`. After each `spill_threshold` bytes, the
    /// combiner may move the values that the accumulator holds to disk, through `spill_writer`.
    pub(super) fn next(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        hasher: &SeedableRandomState,
        spill_writer: &mut SpillWriter,
        spill_threshold: usize,
        merged_bytes: &mut usize,
    ) -> Result<Option<Vec<(K, A)>>> {
        let Some(&Reverse(RunHead { rank: wanted, .. })) = self.heads.peek() else {
            return Ok(None);
        };
        let mut totals = Vec::<(K, A)>::with_capacity(1);
        let mut bytes = 0;
        while let Some(mut top) = self.heads.peek_mut().filter(|top| top.0.rank == wanted) {
            let Reverse(head) = &mut *top;
            let run = &mut self.runs[head.run];
            if let Some(entry) = run.block.next() {
                // `weight` estimates a size in bytes.
                bytes += weight(&entry);
                let (key, value, partial) = entry;
                let position = match totals.iter().position(|(other, _)| *other == key) {
                    Some(position) => position,
                    None => {
                        totals.push((key, combiner.empty()));
                        totals.len() - 1
                    }
                };
                let (_, total) = &mut totals[position];
                if let Some(value) = value {
                    combiner.add_owned(total, value);
                }
                if let Some(partial) = partial {
                    // `append` merges an accumulator whose values arrived later.
                    combiner.append(total, partial);
                }
                if bytes > spill_threshold {
                    combiner.spill(total, spill_writer)?;
                    *merged_bytes += bytes;
                    bytes = 0;
                }
            }
            match run.next_rank(hasher)? {
                Some(rank) => head.rank = rank,
                None => {
                    PeekMut::pop(top);
                }
            }
        }
        *merged_bytes += bytes;
        Ok(Some(totals))
    }
}
