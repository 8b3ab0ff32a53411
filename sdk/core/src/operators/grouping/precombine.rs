//! The pre-combining optimisation, like Beam's combiner lifting: combines on-time elements by key
//! and slice before the shuffle. The resulting accumulators are called *partial aggregates*.
//!
//! *Slices* are equal stretches of event time, each wholly inside or outside any window.
//! Pre-combining applies when no pane can fire before the watermark passes its window, so the
//! output cannot depend on when an on-time element was added. It also applies when early panes fire
//! periodically in processing time. The [periods](super::periods) module then decides when the
//! partial aggregates are sent.
//!
//! A slice's partial aggregates are sent before the watermark that *completes* the slice by
//! reaching its end. The watermark of the receiver (the operator after the shuffle) is never ahead
//! of the watermark known here, so the partial aggregates are on time at the receiver too.
//!
//! If keys rarely repeat, pre-combining costs more than it saves. The pre-combiner measures this in
//! *trials*, each of a fixed number of elements. After a bad trial, in which too few keys repeated,
//! it passes elements on uncombined for a while, which is a *bypass*.
//!
//! A *router* is the operator that owns the pre-combiner and sends to the shuffle. *Control
//! messages*, such as watermarks, travel between a batch's elements. A combiner `shrinks` if its
//! accumulator is smaller than the values in it. `weight` estimates a size in bytes. A `WindowGrid`
//! describes the windows' size and period. A batch's `columns` hold each element's event time, and
//! its window if an earlier step has assigned one.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::marker::PhantomData;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::SeedableRandomState;
use hashbrown::HashTable;

use super::Partial;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::operator::OperatorInstance;
use crate::graph::status::OperatorStatus;
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::model::combine::CombineFn;
use crate::model::window::{Interval, WindowGrid};
use crate::spill::{sampled_weight, weight};
use crate::state::LOOK_AHEAD;
use crate::time::Timestamp;

/// The lower bound on the memory limit for partial aggregates. When the limit is exceeded they are
/// all sent, so memory does not grow with the number of keys.
const MIN_MEMORY_LIMIT: usize = 128 << 10;
/// The upper bound on the memory limit for partial aggregates.
const MAX_MEMORY_LIMIT: usize = 64 << 20;
/// The bytes of added values after which the pre-combiner checks its memory. If the accumulators
/// keep all their values, they are then sent, since they gain little from waiting. Otherwise their
/// size is estimated again.
const MAX_UNMEASURED_BYTES: usize = 4 << 20;
/// The number of elements in a trial.
const TRIAL_ELEMENTS: usize = 1 << 18;
/// The length of the bypass after a bad trial, as a number of trials.
const BYPASS_TRIALS: usize = 16;

/// If a sequence of elements spans at most this many consecutive slices, each element's slice is
/// found by arithmetic on its time, and not by a hash lookup.
const MAX_NEARBY_SLICES: usize = 32;

/// The size in bytes beyond which a table is assumed not to fit in the CPU cache, and is
/// prefetched. A *table* is the hash table of one slice's partial aggregates.
const CACHE_BYTES: usize = 1 << 20;

/// A router's partial aggregates of type `P`, which it computes from elements of type `T`.
pub(super) trait Precombine<T, P>: Send {
    /// Combines the on-time elements of a batch, and returns the other elements with the control
    /// messages. The caller must send the result of [`Self::release`] before the returned batch.
    fn combine(&mut self, batch: Batch<T>) -> Result<Batch<T>>;

    /// Raises the known watermark if the message is a watermark.
    fn observe(&mut self, message: ControlMessage);

    /// Removes and returns the partial aggregates of the slices that the watermark has completed,
    /// or of `all` slices, in batches of at most `size`.
    fn release(&mut self, all: bool, size: usize) -> Vec<Batch<P>>;

    fn report_status(&self, status: &mut OperatorStatus);
}

/// Returns the number of bytes beyond which a router sends all of its partial aggregates. The
/// step's routers together may use 1/32 of the job's memory budget.
pub(super) fn memory_limit(instance: &OperatorInstance) -> usize {
    (instance.attempt.budget.limit() / 32 / instance.senders.max(1))
        .clamp(MIN_MEMORY_LIMIT, MAX_MEMORY_LIMIT)
}

/// Returns false for a slice that is cut off by the start or the end of time, or that lies in a gap
/// between windows.
pub(super) fn can_precombine(grid: WindowGrid, slice: Interval) -> bool {
    let is_clipped =
        slice != Interval::GLOBAL && (slice.start == Timestamp::MIN || slice.end == Timestamp::MAX);
    !is_clipped
        && grid
            .first_window_ending_after(slice.start)
            .contains(slice.start)
}

/// Adds the names of the optimisations in use (*fast paths*) to the status report.
pub(super) fn report_fast_paths(grid: WindowGrid, status: &mut OperatorStatus) {
    status.add_fast_path("pre-combining");
    if !grid.is_tumbling() {
        status.add_fast_path("slicing");
    }
}

/// The partial aggregates of one slice, by key.
type Partials<K, A> = HashTable<Partial<K, A>>;

/// A slice that has partial aggregates.
struct OpenSlice<K, A> {
    interval: Interval,
    partials: Partials<K, A>,
}

/// The counts of the current trial.
#[derive(Default)]
struct Trial {
    elements_seen: usize,
    partials_created: usize,
}

/// The partial aggregates that one router has not sent yet.
pub(super) struct Precombiner<K, V, C: CombineFn<V>> {
    combiner: Arc<C>,
    /// The size and period of the windows, which determine the slices.
    grid: WindowGrid,
    watermark: Timestamp,
    slices: Vec<OpenSlice<K, C::Accumulator>>,
    /// The index in `slices` of each slice, by its start.
    positions: HashMap<Timestamp, usize>,
    /// An emptied table, kept for its capacity.
    spare_table: Partials<K, C::Accumulator>,
    /// The earliest end of any open slice.
    earliest_end: Timestamp,
    /// The number of partial aggregates in all slices.
    held: usize,
    /// The number of bytes beyond which all partial aggregates are sent.
    memory_limit: usize,
    /// The estimated bytes of values added since the accumulators were last measured. It stays 0 if
    /// accumulators cannot grow.
    bytes: usize,
    hasher: SeedableRandomState,
    /// The hash of each key in the current batch.
    hashes: Vec<u64>,
    /// Scratch space that holds the index of each element's slice, or `usize::MAX` for an element
    /// that is not pre-combined.
    targets: Vec<usize>,
    trial: Trial,
    /// The number of elements left in the current bypass.
    bypass_remaining: usize,
    values: PhantomData<fn(V)>,
}

impl<K: Key, V: Data, C: CombineFn<V>> Precombiner<K, V, C> {
    pub(super) fn new(combiner: Arc<C>, grid: WindowGrid, instance: &OperatorInstance) -> Self {
        Self {
            combiner,
            grid,
            watermark: Timestamp::MIN,
            slices: Vec::new(),
            positions: HashMap::default(),
            spare_table: HashTable::new(),
            earliest_end: Timestamp::MAX,
            held: 0,
            memory_limit: memory_limit(instance),
            hasher: super::hasher(instance.tuning),
            bytes: 0,
            hashes: Vec::new(),
            targets: Vec::new(),
            trial: Trial::default(),
            bypass_remaining: 0,
            values: PhantomData,
        }
    }

    /// Combines the elements up to the next control message. Each element that cannot be combined
    /// is given to `forward` with its row.
    fn combine_run(&mut self, input: &mut Cursor<(K, V)>, mut forward: impl FnMut(usize, (K, V))) {
        // `run` is the range of the batch's rows before the next control message.
        let run = input.run();
        let columns = &input.columns;
        // An element that already has a window may have been given a new time since, so the window,
        // and not the time, decides its slice.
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
            let partials = &mut self.slices[position].partials;
            let mut values = std::mem::take(&mut input.values);
            let before = partials.len();
            // Keys are handled a few hundred at a time, so that their cache misses overlap.
            for hashes in self.hashes[run].chunks(LOOK_AHEAD) {
                if partials.allocation_size() > CACHE_BYTES {
                    // These lookups only prefetch the table's entries. The result is unused.
                    let ahead = hashes.iter().zip(values.as_slice());
                    black_box(
                        ahead
                            .filter(|&(&hash, (key, _))| {
                                partials
                                    .find(hash, |partial| prefetch_key(&partial.0, key))
                                    .is_some()
                            })
                            .count(),
                    );
                }
                for (&hash, element) in hashes.iter().zip(&mut values) {
                    Self::add(&self.combiner, &self.hasher, partials, hash, element);
                }
            }
            self.held += partials.len() - before;
            input.values = values;
            return;
        }

        // The elements are spread unpredictably over several slices. To avoid mispredicted branches
        // between table probes, the slices of all elements are found first.
        let mut targets = std::mem::take(&mut self.targets);
        targets.clear();
        let is_located = match times {
            Some(times) => self.locate_nearby(times, &mut targets),
            None => false,
        };
        if !is_located {
            targets.extend(run.clone().map(|row| {
                self.position_of(self.grid.slice_of(time(row)))
                    .unwrap_or(usize::MAX)
            }));
        }
        let slices = &mut self.slices[..];
        let mut values = std::mem::take(&mut input.values);
        let mut held = self.held;
        for (((row, &hash), &target), element) in run
            .clone()
            .zip(&self.hashes[run])
            .zip(&targets)
            .zip(&mut values)
        {
            match slices.get_mut(target) {
                Some(OpenSlice { partials, .. }) => {
                    let is_new = Self::add(&self.combiner, &self.hasher, partials, hash, element);
                    // Adding `is_new` as a number keeps this hot loop free of a branch.
                    held += usize::from(is_new);
                }
                None => forward(row, element),
            }
        }
        self.targets = targets;
        self.held = held;
        input.values = values;
    }

    /// Appends the index of each time's slice to `targets`, without branching or hashing for each
    /// time. Returns false, and appends nothing, if the times span more than a few slices.
    fn locate_nearby(&mut self, times: &[Timestamp], targets: &mut Vec<usize>) -> bool {
        let (earliest, latest) = times
            .iter()
            .fold((Timestamp::MAX, Timestamp::MIN), |(low, high), &time| {
                (low.min(time), high.max(time))
            });
        let mut slice = self.grid.slice_of(earliest);
        let start = slice.start.as_micros();
        let width = slice.end.as_micros().abs_diff(start);
        // `last` is the number of the latest time's slice, counted from the earliest time's slice.
        let Some(last) = latest.as_micros().abs_diff(start).checked_div(width) else {
            return false;
        };
        if last >= MAX_NEARBY_SLICES.min(times.len()) as u64 || slice.start == Timestamp::MIN {
            return false;
        }
        let mut nearby = [usize::MAX; MAX_NEARBY_SLICES];
        for position in &mut nearby[..=last as usize] {
            *position = self.position_of(slice).unwrap_or(usize::MAX);
            slice = self.grid.slice_of(slice.end);
        }
        let offsets = times
            .iter()
            .map(|time| time.as_micros().wrapping_sub(start).cast_unsigned());
        if last < 3 {
            // With at most three slices, adding two comparisons avoids both a division and a
            // branch.
            targets.extend(offsets.map(|offset| {
                nearby[usize::from(offset >= width) + usize::from(offset / 2 >= width)]
            }));
        } else {
            targets.extend(
                offsets.map(|offset| nearby[(offset / width) as usize % MAX_NEARBY_SLICES]),
            );
        }
        true
    }

    /// Adds an element to its key's partial aggregate. Returns whether that aggregate is new.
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

    /// Returns the index of a slice in `slices`, opening the slice if it is new. Returns `None` if
    /// the slice's elements must be forwarded uncombined.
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

    /// Opens a slice and returns its index. Returns `None` if the slice cannot be pre-combined.
    #[cold]
    fn open(&mut self, slice: Interval) -> Option<usize> {
        if !can_precombine(self.grid, slice) {
            return None;
        }
        self.earliest_end = self.earliest_end.min(slice.end);
        self.positions.insert(slice.start, self.slices.len());
        self.slices.push(OpenSlice {
            interval: slice,
            partials: std::mem::take(&mut self.spare_table),
        });
        Some(self.slices.len() - 1)
    }

    /// Adds a batch's counts to the trial. At the end of a trial, starts a bypass if too many
    /// elements created a new partial aggregate. There is no bypass for overlapping windows,
    /// because even if keys rarely repeat, adding an element to one slice is cheaper than adding it
    /// to each of its windows.
    fn update_trial(&mut self, seen: usize, created: usize) {
        self.trial.elements_seen += seen;
        self.trial.partials_created += created;
        let shrinks = self.combiner.shrinks();
        let length = if shrinks {
            TRIAL_ELEMENTS
        } else {
            TRIAL_ELEMENTS / 4
        };
        if self.trial.elements_seen >= length {
            let trial = std::mem::take(&mut self.trial);
            // A trial is bad if more than this many quarters of its elements created a partial
            // aggregate.
            let quarters = if shrinks { 3 } else { 2 };
            let max_partials = trial.elements_seen / 4 * quarters;
            if trial.partials_created > max_partials && self.grid.is_tumbling() {
                self.bypass_remaining = BYPASS_TRIALS * TRIAL_ELEMENTS;
            }
        }
    }

    /// Returns whether the partial aggregates take so much memory that they must all be sent.
    fn is_over_memory_limit(&mut self) -> bool {
        if self.held * size_of::<Partial<K, C::Accumulator>>() > self.memory_limit {
            return true;
        } else if self.bytes <= MAX_UNMEASURED_BYTES.min(self.memory_limit) {
            return false;
        } else if !self.combiner.shrinks() {
            return true;
        }
        // The accumulators may have stayed small, so a sample of them is measured.
        self.bytes = 0;
        let stride = self.slices.len().div_ceil(MAX_NEARBY_SLICES);
        let weights =
            self.slices
                .iter()
                .step_by(stride.max(1))
                .map(|OpenSlice { partials, .. }| {
                    let sample = partials
                        .iter()
                        .take(LOOK_AHEAD)
                        .map(|partial| weight(&partial.1));
                    sample.sum::<usize>() * partials.len().max(LOOK_AHEAD) / LOOK_AHEAD
                });
        weights.sum::<usize>() * stride > self.memory_limit
    }
}

impl<K: Key, V: Data, C: CombineFn<V>> Precombine<(K, V), Partial<K, C::Accumulator>>
    for Precombiner<K, V, C>
{
    fn combine(&mut self, batch: Batch<(K, V)>) -> Result<Batch<(K, V)>> {
        // An element that already has one of several overlapping windows cannot go into a slice,
        // which all those windows share.
        if self.bypass_remaining > 0
            || (!batch.columns.windows.is_empty() && !self.grid.is_tumbling())
        {
            self.bypass_remaining = self.bypass_remaining.saturating_sub(batch.values.len());
            for &(_, message) in &batch.columns.control_messages {
                self.observe(message);
            }
            return Ok(batch);
        }
        let count = batch.values.len();
        let held = self.held;
        // Only an accumulator that owns heap memory can grow. The second argument of
        // `sampled_weight` only seeds the choice of the sample.
        if std::mem::needs_drop::<C::Accumulator>() {
            self.bytes += sampled_weight(
                &batch.values,
                self.trial.elements_seen >> 3,
                |(_, value)| weight(value),
            );
        }
        self.hashes.clear();
        self.hashes.extend(
            batch
                .values
                .iter()
                .map(|(key, _)| self.hasher.hash_one(key)),
        );

        let mut input = Cursor::from(batch);
        let mut values = Vec::new();
        let mut rows = Vec::new();
        loop {
            self.combine_run(&mut input, |row, element| {
                rows.push(row as u32);
                values.push(element);
            });
            let Some(message) = input.take_control_message() else {
                break;
            };
            self.observe(message);
        }
        self.update_trial(count, self.held - held);
        Ok(Batch {
            values,
            columns: input.columns.select(&rows),
        })
    }

    fn observe(&mut self, message: ControlMessage) {
        if let ControlMessage::Watermark(time) = message {
            self.watermark = self.watermark.max(time);
        }
    }

    fn release(&mut self, all: bool, size: usize) -> Vec<Batch<Partial<K, C::Accumulator>>> {
        // During a bypass, forwarded elements must not overtake any partial aggregate.
        let all = all || self.is_over_memory_limit() || self.bypass_remaining > 0;
        let until = if all { Timestamp::MAX } else { self.watermark };
        let held = self.held;
        let mut batches = Vec::new();
        let mut batch = Batch::default();
        if until < self.earliest_end || self.slices.is_empty() {
            return batches;
        }
        let completed = self
            .slices
            .extract_if(.., |slice| slice.interval.end <= until);
        for OpenSlice {
            interval,
            mut partials,
        } in completed
        {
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
                batch.columns.windows.resize(batch.values.len(), interval);
                if batch.values.len() == size {
                    batches.push(std::mem::take(&mut batch));
                }
            }
            drop(rest);
            // Draining takes time in proportion to a table's capacity, so only a well-filled table
            // is worth reusing.
            if count * 4 >= partials.capacity() {
                self.spare_table = partials;
            }
        }
        batches.push(batch);
        self.bytes = self.bytes / held.max(1) * self.held;
        self.positions = self
            .slices
            .iter()
            .enumerate()
            .map(|(position, slice)| (slice.interval.start, position))
            .collect();
        self.earliest_end = self
            .slices
            .iter()
            .map(|slice| slice.interval.end)
            .min()
            .unwrap_or(Timestamp::MAX);
        batches
    }

    fn report_status(&self, status: &mut OperatorStatus) {
        // `next` is the watermark at which the next partial aggregates are sent.
        status.next = (self.held > 0).then_some(self.earliest_end);
        status.add_state((0, self.held * size_of::<Partial<K, C::Accumulator>>()));
        if self.bypass_remaining == 0 {
            report_fast_paths(self.grid, status);
        }
    }
}

/// Loads a table's key into the CPU cache. A small key is read by comparing it with `wanted`. A key
/// that owns heap memory is read by computing its size instead, because comparing it is slow. The
/// result has no meaning.
#[inline(always)]
fn prefetch_key<K: Key>(held: &K, wanted: &K) -> bool {
    if std::mem::needs_drop::<K>() {
        black_box(weight(held)) > 0
    } else {
        held == wanted
    }
}

/// Returns whether all `times` are in `slice`. The check combines sign bits without branching, so
/// that it compiles to vector instructions.
fn are_all_in(slice: Interval, times: &[Timestamp]) -> bool {
    let first = slice.start.as_micros();
    let last = slice.end.as_micros().saturating_sub(1);
    if last.checked_sub(first).is_none() {
        return times.iter().all(|&time| slice.contains(time));
    }
    let signs = times
        .iter()
        .map(|time| time.as_micros().wrapping_sub(first) | last.wrapping_sub(time.as_micros()));
    signs.fold(0, |all, sign| all | sign) >= 0
}
