//! Combines on-time elements by key and slice before they are shuffled.
//!
//! It applies where no pane can fire before the watermark passes its window, so nobody can tell when
//! an on-time element was added, and with [periods](super::periods) where early panes go by the clock.
//! A slice's partials leave ahead of the mark that completes the slice. The
//! receiver's watermark is never ahead of the one that is known here, so they are on time there too.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::marker::PhantomData;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::SeedableRandomState;
use hashbrown::HashTable;

use super::Partial;
use crate::element::{Data, Key};
use crate::graph::operator::OperatorInstance;
use crate::graph::status::OperatorStatus;
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::model::combine::CombineFn;
use crate::model::window::{Grid, Interval};
use crate::spill::{sampled_weight, weight};
use crate::state::LOOK_AHEAD;
use crate::time::Timestamp;

/// Bounds on the bytes of partials that are held. Beyond those all are sent, so memory does not grow with the keys.
const ROOM: [usize; 2] = [1 << 20, 64 << 20];
/// The most for partials that hold their values, which gain little from waiting. Others are weighed after so many.
const MAX_BYTES: usize = 4 << 20;
/// How many elements pass between two checks of whether combining pays.
const TRIAL: usize = 1 << 18;
/// For how many trials' worth of elements it then stands aside, if it does not.
const REST: usize = 16;

/// How many consecutive slices are found by arithmetic.
const NEARBY: usize = 32;

/// A table of more than this many bytes is beyond the cache, and is read ahead.
const CACHED: usize = 1 << 20;

type Partials<K, A> = HashTable<Partial<K, A>>;

pub(super) struct Precombiner<K, V, C: CombineFn<V>> {
    combiner: Arc<C>,
    grid: Grid,
    watermark: Timestamp,
    slices: Vec<(Interval, Partials<K, C::Accumulator>)>,
    /// Where in `slices` the slice with each start is.
    positions: HashMap<Timestamp, usize>,
    /// An emptied table, kept for its capacity.
    spare: Partials<K, C::Accumulator>,
    earliest_end: Timestamp,
    held: usize,
    room: usize,
    /// About how many bytes of values have gone into the partials since they were last weighed, if they can grow.
    bytes: usize,
    hasher: SeedableRandomState,
    hashes: Vec<u64>,
    /// For each element of a run, the position of its slice, or `usize::MAX` if it goes through.
    targets: Vec<usize>,
    /// The elements seen and the partials created in this trial.
    trial: (usize, usize),
    /// How many more elements to let through untouched.
    resting: usize,
    values: PhantomData<fn(V)>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Precombiner<K, V, C> {
    pub(super) fn report_status(&self, status: &mut OperatorStatus) {
        status.next = (self.held > 0).then_some(self.earliest_end);
        status.add_state((0, self.held * size_of::<Partial<K, C::Accumulator>>()));
        status.add_fast_paths([
            ("pre-combining", self.resting == 0),
            ("slicing", self.resting == 0 && !self.grid.tumbles()),
        ]);
    }

    pub(super) fn new(combiner: Arc<C>, grid: Grid, instance: &OperatorInstance) -> Self {
        Self {
            combiner,
            grid,
            watermark: Timestamp::MIN,
            slices: Vec::new(),
            positions: HashMap::default(),
            spare: HashTable::new(),
            earliest_end: Timestamp::MAX,
            held: 0,
            room: (instance.attempt.budget.limit() / 32 / instance.senders.max(1))
                .clamp(ROOM[0], ROOM[1]),
            hasher: super::hasher(instance.tuning),
            bytes: 0,
            hashes: Vec::new(),
            targets: Vec::new(),
            trial: (0, 0),
            resting: 0,
            values: PhantomData,
        }
    }

    /// Takes the on-time elements out of a batch, and returns the rest with the marks. Whatever
    /// [`Self::release`] then gives must be sent first.
    pub(super) fn absorb(&mut self, batch: Batch<(K, V)>) -> Batch<(K, V)> {
        if self.resting > 0 || (!batch.columns.windows.is_empty() && !self.grid.tumbles()) {
            self.resting = self.resting.saturating_sub(batch.values.len());
            batch
                .columns
                .control_messages
                .iter()
                .for_each(|&(_, mark)| self.pass(mark));
            return batch;
        }
        let (count, held) = (batch.values.len(), self.held);
        if std::mem::needs_drop::<C::Accumulator>() {
            self.bytes +=
                sampled_weight(&batch.values, self.trial.0 >> 3, |(_, value)| weight(value));
        }
        self.hashes.clear();
        self.hashes.extend(
            batch
                .values
                .iter()
                .map(|(key, _)| self.hasher.hash_one(key)),
        );

        let (mut input, mut values, mut rows) = (Cursor::from(batch), Vec::new(), Vec::new());
        loop {
            self.absorb_run(&mut input, |row, element| {
                rows.push(row as u32);
                values.push(element);
            });
            let Some(mark) = input.take_mark() else { break };
            self.pass(mark);
        }
        self.review(count, self.held - held);
        Batch {
            values,
            columns: input.columns.select(&rows),
        }
    }

    pub(super) fn pass(&mut self, mark: ControlMessage) {
        if let ControlMessage::Watermark(time) = mark {
            self.watermark = self.watermark.max(time);
        }
    }

    /// Absorbs the elements up to the next mark, and hands back those that are not on time.
    fn absorb_run(&mut self, input: &mut Cursor<(K, V)>, mut pass: impl FnMut(usize, (K, V))) {
        let (run, columns) = (input.run(), &input.columns);
        // An element that has its window already may have been given another time since.
        let time = |row: usize| {
            columns
                .windows
                .get(row)
                .map_or_else(|| columns.time(row), |window| window.start)
        };
        let Some(first) = run.clone().next().map(|row| self.grid.slice_of(time(row))) else {
            return;
        };
        let times = if columns.windows.is_empty() {
            columns.times.get(run.clone())
        } else {
            None
        };
        let in_one_slice = match times {
            Some(times) => are_all_in(first, times),
            None => columns
                .windows
                .iter()
                .take(run.end)
                .skip(run.start)
                .all(|&window| window == first),
        };
        if in_one_slice && let Some(position) = self.position_of(first) {
            let (partials, mut values) = (
                &mut self.slices[position].1,
                std::mem::take(&mut input.values),
            );
            let before = partials.len();
            for hashes in self.hashes[run].chunks(LOOK_AHEAD) {
                if partials.allocation_size() > CACHED {
                    let ahead = hashes.iter().zip(values.as_slice());
                    black_box(
                        ahead
                            .filter(|&(&hash, (key, _))| {
                                partials
                                    .find(hash, |partial| touch(&partial.0, key))
                                    .is_some()
                            })
                            .count(),
                    );
                }
                for (&hash, element) in hashes.iter().zip(&mut values) {
                    Self::add(&self.combiner, &self.hasher, partials, hash, element);
                }
            }
            (self.held, input.values) = (self.held + partials.len() - before, values);
            return;
        }

        // Which slice an element is in is a toss-up, so that is worked out for all before any table is probed.
        let mut targets = std::mem::take(&mut self.targets);
        targets.clear();
        if times
            .and_then(|times| self.locate_nearby(times, &mut targets))
            .is_none()
        {
            targets.extend(run.clone().map(|row| {
                self.position_of(self.grid.slice_of(time(row)))
                    .unwrap_or(usize::MAX)
            }));
        }
        let (slices, mut values, mut held) = (
            &mut self.slices[..],
            std::mem::take(&mut input.values),
            self.held,
        );
        for (((row, &hash), &target), element) in run
            .clone()
            .zip(&self.hashes[run])
            .zip(&targets)
            .zip(&mut values)
        {
            match slices.get_mut(target) {
                Some((_, partials)) => {
                    held += usize::from(Self::add(
                        &self.combiner,
                        &self.hasher,
                        partials,
                        hash,
                        element,
                    ))
                }
                None => pass(row, element),
            }
        }
        (self.targets, self.held, input.values) = (targets, held, values);
    }

    /// Appends the position of each time's slice, without a branch or a hash, if they span only a few.
    fn locate_nearby(&mut self, times: &[Timestamp], targets: &mut Vec<usize>) -> Option<()> {
        let (earliest, latest) = times
            .iter()
            .fold((Timestamp::MAX, Timestamp::MIN), |(low, high), &time| {
                (low.min(time), high.max(time))
            });
        let mut slice = self.grid.slice_of(earliest);
        let (start, width) = (
            slice.start.as_micros(),
            slice.end.as_micros().abs_diff(slice.start.as_micros()),
        );
        let last = latest.as_micros().abs_diff(start).checked_div(width)?;
        if last >= NEARBY.min(times.len()) as u64 || slice.start == Timestamp::MIN {
            return None;
        }
        let mut nearby = [usize::MAX; NEARBY];
        for position in &mut nearby[..=last as usize] {
            *position = self.position_of(slice).unwrap_or(usize::MAX);
            slice = self.grid.slice_of(slice.end);
        }
        let offsets = times
            .iter()
            .map(|time| time.as_micros().wrapping_sub(start).cast_unsigned());
        if last < 3 {
            targets.extend(offsets.map(|offset| {
                nearby[usize::from(offset >= width) + usize::from(offset / 2 >= width)]
            }));
        } else {
            targets.extend(offsets.map(|offset| nearby[(offset / width) as usize % NEARBY]));
        }
        Some(())
    }

    /// Adds an element to its partial, and says whether that is new.
    #[inline(always)]
    fn add(
        combiner: &C,
        hasher: &SeedableRandomState,
        partials: &mut Partials<K, C::Accumulator>,
        hash: u64,
        (key, value): (K, V),
    ) -> bool {
        if let Some(partial) = partials.find_mut(hash, |partial| partial.0 == key) {
            combiner.add_owned(&mut partial.1, value);
            return false;
        }
        let mut accumulator = combiner.empty();
        combiner.add_owned(&mut accumulator, value);
        partials.insert_unique(hash, Partial(key, accumulator), |partial| {
            hasher.hash_one(&partial.0)
        });
        true
    }

    /// Where a slice's partials are, unless its elements have to go through as they are.
    #[inline(always)]
    fn position_of(&mut self, slice: Interval) -> Option<usize> {
        if slice.end <= self.watermark {
            return None;
        }
        self.positions
            .get(&slice.start)
            .copied()
            .or_else(|| self.open(slice))
    }

    #[cold]
    fn open(&mut self, slice: Interval) -> Option<usize> {
        let is_clipped = slice != Interval::GLOBAL
            && (slice.start == Timestamp::MIN || slice.end == Timestamp::MAX);
        if is_clipped || !self.grid.next_to_end(slice.start).contains(slice.start) {
            return None;
        }
        self.earliest_end = self.earliest_end.min(slice.end);
        self.positions.insert(slice.start, self.slices.len());
        self.slices.push((slice, std::mem::take(&mut self.spare)));
        Some(self.slices.len() - 1)
    }

    /// Stands aside if nearly every element made a partial of its own. Overlapping windows gain from
    /// slices even then.
    fn review(&mut self, seen: usize, created: usize) {
        self.trial = (self.trial.0 + seen, self.trial.1 + created);
        let (length, quarters) = if self.combiner.shrinks() {
            (TRIAL, 3)
        } else {
            (TRIAL / 4, 2)
        };
        if self.trial.0 >= length {
            let (seen, created) = std::mem::take(&mut self.trial);
            if created > seen / 4 * quarters && self.grid.tumbles() {
                self.resting = REST * TRIAL;
            }
        }
    }

    fn is_heavy(&mut self) -> bool {
        if self.held * size_of::<Partial<K, C::Accumulator>>() > self.room {
            return true;
        } else if self.bytes <= MAX_BYTES.min(self.room) {
            return false;
        } else if !self.combiner.shrinks() {
            return true;
        }
        self.bytes = 0;
        let stride = self.slices.len().div_ceil(NEARBY);
        let weights = self
            .slices
            .iter()
            .step_by(stride.max(1))
            .map(|(_, partials)| {
                let sample = partials
                    .iter()
                    .take(LOOK_AHEAD)
                    .map(|partial| weight(&partial.1));
                sample.sum::<usize>() * partials.len().max(LOOK_AHEAD) / LOOK_AHEAD
            });
        weights.sum::<usize>() * stride > self.room
    }

    /// Hands over the partials that are due, or `all`, in batches of at most `size`.
    pub(super) fn release(
        &mut self,
        all: bool,
        size: usize,
    ) -> Vec<Batch<Partial<K, C::Accumulator>>> {
        // The elements that go through while it rests must not get ahead of any.
        let all = all || self.is_heavy() || self.resting > 0;
        let (until, held) = (if all { Timestamp::MAX } else { self.watermark }, self.held);
        let (mut batches, mut batch) = (Vec::new(), Batch::default());
        if until < self.earliest_end || self.slices.is_empty() {
            return batches;
        }
        for (slice, mut partials) in self.slices.extract_if(.., |(slice, _)| slice.end <= until) {
            let count = partials.len();
            self.held -= count;
            let mut rest = partials.drain();
            while rest.len() > 0 {
                batch
                    .values
                    .reserve(rest.len().min(size - batch.values.len()));
                batch
                    .values
                    .extend(rest.by_ref().take(size - batch.values.len()));
                batch.columns.windows.resize(batch.values.len(), slice);
                if batch.values.len() == size {
                    batches.push(std::mem::take(&mut batch));
                }
            }
            drop(rest);
            // Draining costs a table's capacity, so only one that was well used is worth keeping.
            if count * 4 >= partials.capacity() {
                self.spare = partials;
            }
        }
        batches.push(batch);
        self.bytes = self.bytes / held.max(1) * self.held;
        self.positions = self
            .slices
            .iter()
            .enumerate()
            .map(|(position, (slice, _))| (slice.start, position))
            .collect();
        self.earliest_end = self
            .slices
            .iter()
            .map(|(slice, _)| slice.end)
            .min()
            .unwrap_or(Timestamp::MAX);
        batches
    }
}

/// Brings a table's key into the cache. One that owns memory is only measured, since comparing it is slow.
#[inline(always)]
fn touch<K: Key>(held: &K, wanted: &K) -> bool {
    if std::mem::needs_drop::<K>() {
        black_box(weight(held)) > 0
    } else {
        held == wanted
    }
}

/// It works on signs alone, so that it compiles to vector instructions.
fn are_all_in(slice: Interval, times: &[Timestamp]) -> bool {
    let (first, last) = (
        slice.start.as_micros(),
        slice.end.as_micros().saturating_sub(1),
    );
    if last.checked_sub(first).is_none() {
        return times.iter().all(|&time| slice.contains(time));
    }
    let signs = times
        .iter()
        .map(|time| time.as_micros().wrapping_sub(first) | last.wrapping_sub(time.as_micros()));
    signs.fold(0, |all, sign| all | sign) >= 0
}
