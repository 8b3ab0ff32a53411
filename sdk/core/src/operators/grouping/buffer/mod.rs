//! Gathers on-time elements by window, and groups each window by key only when the watermark passes it.
//!
//! It applies where no pane can fire before that. Most windows then close without their keys ever entering the table or
//! setting a timer. Under the memory limit, a window's elements go to disk as sorted runs, which are merged at its end.

mod log;
mod runs;

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::SeedableRandomState;

use super::Partial;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::operator::OperatorInstance;
use crate::graph::status::OperatorStatus;
use crate::model::batch::{Batch, Cursor};
use crate::model::combine::CombineFn;
use crate::model::window::{Grid, Interval};
use crate::spill::{Meter, SpillExtent, SpillWriter, sampled_weight, weight};
use crate::time::Timestamp;
use crate::time::least;
use log::Log;
use runs::Merge;

/// A window with this many entries is divided into logs by the hash of the key, each of which is grouped within the cache.
const LARGE: usize = 1 << 15;
const LOGS: usize = 64;
/// With checkpoints, the bytes beyond which it is emptied into the table, so that a barrier does not have to wait long for that.
const DURABLE_BYTES: usize = 32 << 20;
/// The bytes of merged runs at which a batch of panes is cut.
const HEAVY: usize = 8 << 20;

/// The order of keys in a run. Its top bits pick the log, and are not those that a hash table goes by.
#[inline]
fn rank<K: Key>(hasher: &SeedableRandomState, key: &K) -> u64 {
    hasher.hash_one(key).rotate_left(24)
}

type Totals<K, A> = std::vec::IntoIter<(K, A)>;
type Closing<'a, K, A> = (Interval, &'a mut Totals<K, A>);

struct Content<K, V, A> {
    /// One, or [`LOGS`].
    logs: Vec<Log<K, V, A>>,
    /// What came before them.
    runs: Vec<SpillExtent>,
}

impl<K, V, A> Default for Content<K, V, A> {
    fn default() -> Self {
        Self {
            logs: vec![Log::default()],
            runs: Vec::new(),
        }
    }
}

impl<K: Key, V, A> Content<K, V, A> {
    #[inline]
    fn log_of(&mut self, hasher: &SeedableRandomState, key: &K) -> &mut Log<K, V, A> {
        let last = self.logs.len() - 1;
        &mut self.logs[(rank(hasher, key) >> (u64::BITS - LOGS.ilog2())) as usize & last]
    }
}

/// What is left of a window that is being taken out.
enum Rest<K, V, A> {
    Logs(std::vec::IntoIter<Log<K, V, A>>),
    Runs(Merge<K, V, A>),
}

pub(super) struct Buffer<K, V, C: CombineFn<V>> {
    combiner: Arc<C>,
    grid: Grid,
    hasher: SeedableRandomState,
    windows: BTreeMap<Interval, Content<K, V, C::Accumulator>>,
    /// The window that is being taken out, its next keys, and the rest.
    closing: Interval,
    ready: Totals<K, C::Accumulator>,
    rest: Rest<K, V, C::Accumulator>,
    /// The bytes that all the logs hold, and that have been merged from runs since a batch was cut.
    bytes: usize,
    merged: usize,
    /// The average bytes of an element in the batch in hand.
    each: usize,
    meter: Meter,
    shelf: SpillWriter,
    is_durable: bool,
}

impl<K: Key, V: Data, C: CombineFn<V>> Buffer<K, V, C> {
    pub(super) fn new(combiner: Arc<C>, grid: Grid, instance: &OperatorInstance) -> Self {
        Self {
            combiner,
            grid,
            hasher: super::hasher(instance.tuning),
            windows: BTreeMap::new(),
            closing: Interval::GLOBAL,
            ready: Vec::new().into_iter(),
            rest: Rest::Logs(Vec::new().into_iter()),
            bytes: 0,
            merged: 0,
            each: 0,
            meter: Meter::new(&instance.attempt.budget),
            shelf: SpillWriter::new(&instance.attempt.budget),
            is_durable: instance.attempt.is_durable,
        }
    }

    pub(super) fn report_status(&self, status: &mut OperatorStatus) {
        status.next = least(
            status.next,
            self.windows.keys().next().map(|window| window.end),
        );
        status.add_state((0, self.bytes));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }

    /// Looks at the elements of a new batch, before [`Self::add_elements`].
    pub(super) fn weigh(&mut self, elements: &[(K, V)]) {
        self.each = sampled_weight(elements, self.bytes >> 7, weight)
            .div_ceil(elements.len().max(1))
            .max(1);
    }

    /// Takes elements, up to the next mark or the first that is not on time.
    pub(super) fn add_elements(&mut self, input: &mut Cursor<(K, V)>, watermark: Timestamp) {
        let end = input.run().end;
        while input.row() < end {
            let (first, columns) = (input.row(), &input.columns);
            let window = columns
                .windows
                .get(first)
                .copied()
                .unwrap_or_else(|| self.grid.slice_of(columns.time(first)));
            let count = match (
                columns.windows.get(first..end),
                columns.times.get(first..end),
            ) {
                (Some(windows), _) => windows.iter().take_while(|&&other| other == window).count(),
                (_, Some(times)) => times
                    .iter()
                    .take_while(|&&time| window.contains(time))
                    .count(),
                _ => end - first,
            };
            if window.end <= watermark || count == 0 {
                return;
            }
            let content = self.windows.entry(window).or_default();
            for element in input.values.by_ref().take(count) {
                content
                    .log_of(&self.hasher, &element.0)
                    .push(element, self.each);
            }
            self.bytes += count * self.each;
            // Looking at every log is worth it only now and then.
            if (first ^ input.row()) >= 256 || input.row() == end || content.logs.len() == 1 {
                self.bytes = content.tidy(&*self.combiner, &self.hasher, self.bytes);
            }
        }
    }

    pub(super) fn add_partials(
        &mut self,
        Batch { values, columns }: Batch<Partial<K, C::Accumulator>>,
    ) {
        let weigh = |Partial(key, partial): &Partial<K, C::Accumulator>| {
            size_of::<usize>() + weight(key) + weight(partial)
        };
        // Among groups, a sample could miss the one that is huge.
        let bytes = match self.combiner.shrinks() {
            true => sampled_weight(&values, self.bytes >> 7, weigh),
            false => values.iter().map(weigh).sum(),
        };
        let (each, mut partials) = (bytes.div_ceil(values.len().max(1)), values.into_iter());
        for same in columns.windows.chunk_by(Interval::eq) {
            let content = self.windows.entry(same[0]).or_default();
            for Partial(key, partial) in partials.by_ref().take(same.len()) {
                content
                    .log_of(&self.hasher, &key)
                    .push_partial(key, partial, each);
            }
            self.bytes = content.tidy(
                &*self.combiner,
                &self.hasher,
                self.bytes + same.len() * each,
            );
        }
    }

    /// Spills if the job is over its budget. Returns true if it must be emptied into the table instead, for checkpoints.
    pub(super) fn spill_if_needed(&mut self) -> Result<bool> {
        self.meter.set(self.bytes);
        if self.is_durable {
            return Ok(self.bytes > DURABLE_BYTES || self.meter.is_over());
        } else if self.meter.is_over() {
            self.windows
                .values_mut()
                .try_for_each(|content| content.spill(&self.hasher, &mut self.shelf))?;
            self.bytes = 0;
            self.meter.set(0);
        }
        Ok(false)
    }

    /// The earliest window that ends by `time`, and its next keys to be taken out.
    pub(super) fn next_past(
        &mut self,
        time: Timestamp,
    ) -> Result<Option<Closing<'_, K, C::Accumulator>>> {
        while self.ready.len() == 0 && self.refill(time)? {}
        Ok((self.ready.len() > 0).then_some((self.closing, &mut self.ready)))
    }

    fn refill(&mut self, time: Timestamp) -> Result<bool> {
        let largest = HEAVY.min(self.meter.share() / 8);
        let next = match &mut self.rest {
            Rest::Logs(logs) => logs
                .next()
                .map(|log| log.combine(&*self.combiner, &self.hasher)),
            Rest::Runs(merge) => merge.next(
                &*self.combiner,
                &self.hasher,
                (&mut self.shelf, largest),
                &mut self.merged,
            )?,
        };
        if let Some(next) = next {
            self.ready = next.into_iter();
            return Ok(true);
        }
        self.rest = Rest::Logs(Vec::new().into_iter());
        self.meter.set(self.bytes);
        let Some(first) = self
            .windows
            .first_entry()
            .filter(|first| first.key().end <= time)
        else {
            return Ok(false);
        };
        let mut content;
        (self.closing, content) = first.remove_entry();
        self.bytes -= content.logs.iter().map(|log| log.bytes).sum::<usize>();
        self.rest = if content.runs.is_empty() {
            Rest::Logs(content.logs.into_iter())
        } else {
            content.spill(&self.hasher, &mut self.shelf)?;
            Rest::Runs(Merge::new(content.runs, &self.hasher)?)
        };
        Ok(true)
    }

    /// Whether so much has been read back that the panes should leave before any more is.
    #[inline]
    pub(super) fn is_heavy(&mut self) -> bool {
        self.merged > HEAVY && std::mem::take(&mut self.merged) > 0
    }
}

impl<K: Key, V: Data, A: Data> Content<K, V, A> {
    /// Keeps its logs short. Returns what becomes of a total of bytes.
    fn tidy(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        hasher: &SeedableRandomState,
        mut bytes: usize,
    ) -> usize {
        for log in self
            .logs
            .iter_mut()
            .filter(|log| log.is_untidy() && combiner.shrinks())
        {
            bytes -= log.bytes;
            *log = Log::of(std::mem::take(log).combine(combiner, hasher));
            bytes += log.bytes;
        }
        if let [log] = &mut self.logs[..]
            && log.len() > LARGE
        {
            let (each, log) = (log.bytes / log.len(), std::mem::take(log));
            bytes = bytes - log.bytes + each * log.len();
            self.logs.resize_with(LOGS, Log::default);
            log.drain().for_each(|(key, entry)| match entry {
                Ok(value) => self.log_of(hasher, &key).push((key, value), each),
                Err(partial) => self.log_of(hasher, &key).push_partial(key, partial, each),
            });
        }
        bytes
    }

    fn spill(&mut self, hasher: &SeedableRandomState, shelf: &mut SpillWriter) -> Result<()> {
        if self.logs.iter().any(|log| log.len() > 0) {
            self.runs
                .push(shelf.put(self.logs.iter().flat_map(|log| log.sorted(hasher)))?);
            self.logs.fill_with(Log::default);
        }
        Ok(())
    }
}
