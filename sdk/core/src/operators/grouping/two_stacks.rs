//! Two-stack aggregation, which computes the aggregates of a key's consecutive overlapping windows
//! with a few accumulator merges for each window, however many slices a window has. The combiner
//! does not have to be able to subtract.
//!
//! A *slice* is a stretch of event time that is wholly inside or outside any window. Each slice has
//! one accumulator. To *assemble* a window is to compute the merge of its slices' accumulators.
//!
//! The *boundary* is a time that divides a window's slices in two. The slices before the boundary
//! have *suffix aggregates*, each of which is the merge of all slices from one slice up to the
//! boundary. The slices after the boundary are merged into one *running aggregate*. A window's
//! aggregate is then a suffix aggregate merged with the running aggregate. Once a window starts
//! after the boundary, the caller builds a new `TwoStacks` with a later boundary.
//!
//! A slice never changes once a window that contains it has been assembled, so the aggregates stay
//! valid.

use crate::element::Data;
use crate::model::combine::CombineFn;
use crate::model::window::Interval;
use crate::spill::weight;
use crate::state::WindowMap;
use crate::time::Timestamp;

/// The aggregates of type `A` that one key's next windows share.
pub(super) struct TwoStacks<A> {
    boundary: Timestamp,
    /// The suffix aggregates, latest first, each with the start of its first slice.
    suffixes: Vec<(Timestamp, A)>,
    /// The aggregate of the slices from the boundary to `running_end`.
    running: A,
    running_end: Timestamp,
}

impl<A: Data> TwoStacks<A> {
    /// Builds the suffix aggregates of the slices up to `boundary`.
    ///
    /// An aggregate may be much larger than one slice's accumulator, as for a set of values, so not
    /// every slice gets a suffix aggregate. The loop walks backwards from the boundary, and adds up
    /// the sizes of the slices that it has passed since it last kept a suffix aggregate. It keeps
    /// the current suffix aggregate only when that sum is at least the size of the current
    /// aggregate.
    ///
    /// The kept aggregates therefore take no more memory than the slices. A window that starts at a
    /// slice without a suffix aggregate merges its first slices one by one, up to the next kept
    /// aggregate. Those slices are together smaller than the aggregate that was not kept, so
    /// merging them costs no more than copying that aggregate would have.
    pub(super) fn new<V>(
        combiner: &impl CombineFn<V, Accumulator = A>,
        slices: &WindowMap<A>,
        boundary: Timestamp,
    ) -> Self {
        let older: Vec<_> = slices.until(boundary).collect();
        let mut suffixes = Vec::with_capacity(older.len());
        let mut total = combiner.empty();
        let mut bytes_since_suffix = 0;
        for (slice, partial) in older.into_iter().rev() {
            let later = std::mem::replace(&mut total, partial.clone());
            combiner.merge(&mut total, later);
            // Only an accumulator that owns heap memory can grow, so for other types every suffix
            // aggregate is kept. `weight` estimates a size in bytes.
            if std::mem::needs_drop::<A>() {
                bytes_since_suffix += weight(partial);
                if bytes_since_suffix < weight(&total) {
                    continue;
                }
                bytes_since_suffix = 0;
            }
            suffixes.push((slice.start, total.clone()));
        }
        Self {
            boundary,
            suffixes,
            running: combiner.empty(),
            running_end: boundary,
        }
    }

    /// Returns whether [`Self::assemble`] can compute a window.
    pub(super) fn covers(&self, window: Interval) -> bool {
        window.start <= self.boundary
    }

    /// Returns the aggregate of a window, which must be later than the window of the previous call.
    /// `slices` holds the accumulator of each slice, and must have no slice before the window.
    pub(super) fn assemble<V>(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        slices: &WindowMap<A>,
        window: Interval,
    ) -> A {
        merge_between(
            combiner,
            &mut self.running,
            slices,
            self.running_end,
            window.end,
        );
        self.running_end = window.end;
        while self
            .suffixes
            .last()
            .is_some_and(|&(start, _)| start < window.start)
        {
            self.suffixes.pop();
        }
        let suffix = self.suffixes.last();
        let suffix_start = suffix.map_or(self.boundary, |&(start, _)| start);
        let mut total = merge_until(combiner, slices, suffix_start);
        if let Some((_, suffix)) = suffix {
            combiner.merge(&mut total, suffix.clone());
        }
        combiner.merge(&mut total, self.running.clone());
        total
    }
}

/// Merges the slices that end after `start`, and at or before `end`, into `total`.
#[inline]
pub(super) fn merge_between<V, C: CombineFn<V>>(
    combiner: &C,
    total: &mut C::Accumulator,
    slices: &WindowMap<C::Accumulator>,
    start: Timestamp,
    end: Timestamp,
) {
    let later = slices
        .since(start)
        .skip_while(|(slice, _)| slice.end == start);
    for (_, partial) in later.take_while(|(slice, _)| slice.end <= end) {
        combiner.merge(total, partial.clone());
    }
}

/// Returns the aggregate of the slices that end at or before `end`.
#[inline]
pub(super) fn merge_until<V, C: CombineFn<V>>(
    combiner: &C,
    slices: &WindowMap<C::Accumulator>,
    end: Timestamp,
) -> C::Accumulator {
    let mut total = combiner.empty();
    for (_, partial) in slices.until(end) {
        combiner.merge(&mut total, partial.clone());
    }
    total
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::model::combine::Distinct;

    fn interval(start: i64, end: i64) -> Interval {
        Interval::new(Timestamp::from_micros(start), Timestamp::from_micros(end))
    }

    #[test]
    fn each_window_equals_the_merge_of_its_slices_and_memory_stays_in_proportion() {
        for seed in 0..30 {
            let mut random = SmallRng::seed_from_u64(seed);
            let size = random.random_range(2..80);
            let value_count = [3, 50, 100_000][seed as usize % 3];
            let mut slices = WindowMap::default();
            for start in 0..300 {
                if random.random_bool(0.7) {
                    let values = (0..5).map(|_| (random.random_range(0..value_count), 1));
                    slices.insert(interval(start, start + 1), values.collect());
                }
            }
            let mut stacks: Option<TwoStacks<_>> = None;
            for start in -size..300 {
                let window = interval(start, start + size);
                slices.remove(interval(start - 1, start));
                if stacks.as_ref().is_none_or(|stacks| !stacks.covers(window)) {
                    let new = TwoStacks::new::<u32>(&Distinct, &slices, window.end);
                    let suffix_bytes: usize = new.suffixes.iter().map(|(_, set)| weight(set)).sum();
                    assert!(
                        suffix_bytes <= slices.until(window.end).map(|(_, set)| weight(set)).sum()
                    );
                    stacks = Some(new);
                }
                let total = stacks
                    .as_mut()
                    .unwrap()
                    .assemble::<u32>(&Distinct, &slices, window);
                assert_eq!(
                    total,
                    merge_until::<u32, _>(&Distinct, &slices, window.end),
                    "seed {seed}"
                );
            }
        }
    }
}
