//! The buffering optimisation: collects on-time elements by window, and groups each window by key
//! only when the watermark passes the window's end.
//!
//! Buffering applies when no pane can fire before the end of its window. Most windows then emit
//! their panes without their keys ever entering the grouper's state table (its hash table of state
//! by key and window) or setting a timer.
//!
//! A window's entries are held in *logs*, which are append-only lists. When the job is over its
//! memory budget, the logs are spilled to disk as sorted *runs*, which are merged when the window
//! ends.
//!
//! An *entry* is an element or a *partial aggregate*, which is an accumulator of values that were
//! combined before the shuffle. The *grouper* is the operator that groups by key and window after
//! the shuffle, and owns this buffer. The *closing* window is the one whose keys are being taken
//! out of the buffer. A combiner `shrinks` if its accumulator is smaller than the values in it. A
//! batch's `columns` hold each element's event time, and its window if an earlier step has assigned
//! one.

mod log;
mod runs;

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
use crate::model::window::{Interval, WindowGrid};
use crate::spill::{MemoryMeter, SpillExtent, SpillWriter, sampled_weight, weight};
use crate::state::WindowMap;
use crate::time::{Timestamp, least};
use log::{Log, LogEntry};
use runs::RunMerger;

/// The number of entries beyond which a window's log is partitioned by key hash, so that each
/// partition can be grouped within the CPU cache.
const PARTITION_THRESHOLD: usize = 1 << 15;
/// The number of logs in a partitioned window. It must be a power of two.
const PARTITIONS: usize = 64;
/// In a job with checkpoints, the size beyond which the buffer is emptied into the state table,
/// because a checkpoint must empty the buffer, and its barrier should never wait long for that
/// work.
const MAX_BYTES_WITH_CHECKPOINTS: usize = 32 << 20;
/// Once this many bytes have been read back from runs, the grouper emits its batch of panes, even
/// if the batch is not full. A small memory budget lowers the limit.
const MAX_MERGED_BYTES: usize = 8 << 20;

/// Returns a key's sort position in a run. The position is the key's hash, and its top bits also
/// pick the key's log. The hash is rotated so that those bits differ from the bits that a hash
/// table uses.
#[inline]
fn rank<K: Key>(hasher: &SeedableRandomState, key: &K) -> u64 {
    hasher.hash_one(key).rotate_left(24)
}

/// Keys with their combined accumulators.
type Totals<K, A> = std::vec::IntoIter<(K, A)>;

/// Some of the keys of a window that is leaving the buffer.
pub(super) struct ClosingKeys<'a, K, A> {
    pub(super) window: Interval,
    pub(super) totals: &'a mut Totals<K, A>,
}

/// The buffered entries of one window.
struct WindowEntries<K, V, A> {
    /// The entries in memory: either one log, or [`PARTITIONS`] logs partitioned by key.
    logs: Vec<Log<K, V, A>>,
    /// The runs of spilled entries, each a range of a temporary file, which arrived before those in
    /// `logs`.
    runs: Vec<SpillExtent>,
}

impl<K, V, A> Default for WindowEntries<K, V, A> {
    fn default() -> Self {
        Self {
            logs: vec![Log::default()],
            runs: Vec::new(),
        }
    }
}

impl<K: Key, V, A> WindowEntries<K, V, A> {
    /// Returns the log that holds a key's entries.
    #[inline]
    fn log_of(&mut self, hasher: &SeedableRandomState, key: &K) -> &mut Log<K, V, A> {
        let mask = self.logs.len() - 1;
        let partition = (rank(hasher, key) >> (u64::BITS - PARTITIONS.ilog2())) as usize;
        &mut self.logs[partition & mask]
    }
}

/// The entries of the closing window that have not been combined yet.
enum Uncombined<K, V, A> {
    Logs(std::vec::IntoIter<Log<K, V, A>>),
    Runs(RunMerger<K, V, A>),
}

/// The on-time elements and partial aggregates of all open windows.
pub(super) struct WindowBuffer<K, V, C: CombineFn<V>> {
    combiner: Arc<C>,
    /// The size and offset of the windows. They do not overlap, so `slice_of` returns a time's
    /// window.
    grid: WindowGrid,
    hasher: SeedableRandomState,
    windows: WindowMap<WindowEntries<K, V, C::Accumulator>>,
    /// The window that is leaving the buffer.
    closing: Interval,
    /// The keys of the closing window that are combined and ready to leave.
    ready: Totals<K, C::Accumulator>,
    uncombined: Uncombined<K, V, C::Accumulator>,
    /// The estimated size of all logs.
    bytes: usize,
    /// The bytes read back from runs since they last caused a batch to be emitted.
    merged_bytes: usize,
    /// The average size of an element in the current input batch.
    entry_bytes: usize,
    /// The meter that charges the buffer's memory to the job's memory budget.
    meter: MemoryMeter,
    spill_writer: SpillWriter,
    /// Whether the job takes checkpoints.
    is_durable: bool,
}

impl<K: Key, V: Data, C: CombineFn<V>> WindowBuffer<K, V, C> {
    pub(super) fn new(combiner: Arc<C>, grid: WindowGrid, instance: &OperatorInstance) -> Self {
        Self {
            combiner,
            grid,
            hasher: super::hasher(instance.tuning),
            windows: WindowMap::default(),
            closing: Interval::GLOBAL,
            ready: Vec::new().into_iter(),
            uncombined: Uncombined::Logs(Vec::new().into_iter()),
            bytes: 0,
            merged_bytes: 0,
            entry_bytes: 0,
            meter: MemoryMeter::new(&instance.attempt.budget),
            spill_writer: SpillWriter::new(&instance.attempt.budget),
            is_durable: instance.attempt.is_durable,
        }
    }

    pub(super) fn report_status(&self, status: &mut OperatorStatus) {
        // `next` is the watermark at which the step next has work to do.
        status.next = least(status.next, self.windows.first().map(|window| window.end));
        status.add_state((0, self.bytes));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.windows.len() == 0
    }

    /// Estimates the size of a new batch's elements. Call this before [`Self::add_elements`].
    pub(super) fn estimate_size(&mut self, elements: &[(K, V)]) {
        // `weight` estimates a size in bytes. The second argument only seeds the choice of the
        // sample.
        self.entry_bytes = sampled_weight(elements, self.bytes >> 7, weight)
            .div_ceil(elements.len().max(1))
            .max(1);
    }

    /// Takes elements from `input`, up to the next control message (such as a watermark) or the
    /// first element that is not on time.
    pub(super) fn add_elements(&mut self, input: &mut Cursor<(K, V)>, watermark: Timestamp) {
        // `end` is the row of the next control message. `Cursor::run` has no relation to the sorted
        // runs on disk.
        let end = input.run().end;
        while input.row() < end {
            let first = input.row();
            let columns = &input.columns;
            let window = columns
                .windows
                .get(first)
                .copied()
                .unwrap_or_else(|| self.grid.slice_of(columns.time(first)));
            // Count the consecutive elements that are in the same window.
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
            let entries = self.windows.get_or_default(window);
            for element in input.values.by_ref().take(count) {
                entries
                    .log_of(&self.hasher, &element.0)
                    .push(element, self.entry_bytes);
            }
            self.bytes += count * self.entry_bytes;
            // Checking every log of a partitioned window for compaction is costly, so it is done
            // only after the last element before the control message, or when the row number
            // crosses a multiple of 256.
            if (first ^ input.row()) >= 256 || input.row() == end || entries.logs.len() == 1 {
                self.bytes = entries.compact(&*self.combiner, &self.hasher, self.bytes);
            }
        }
    }

    /// Adds a batch of partial aggregates, which are always on time.
    pub(super) fn add_partials(
        &mut self,
        Batch { values, columns }: Batch<Partial<K, C::Accumulator>>,
    ) {
        let estimate_size = |Partial(key, partial): &Partial<K, C::Accumulator>| {
            size_of::<usize>() + weight(key) + weight(partial)
        };
        // An accumulator that keeps all its values can be huge, and sampling could miss it.
        let bytes = if self.combiner.shrinks() {
            sampled_weight(&values, self.bytes >> 7, estimate_size)
        } else {
            values.iter().map(estimate_size).sum()
        };
        let entry_bytes = bytes.div_ceil(values.len().max(1));
        let mut partials = values.into_iter();
        // `same` is a stretch of consecutive partial aggregates that have one window.
        for same in columns.windows.chunk_by(Interval::eq) {
            let entries = self.windows.get_or_default(same[0]);
            for Partial(key, partial) in partials.by_ref().take(same.len()) {
                entries
                    .log_of(&self.hasher, &key)
                    .push_partial(key, partial, entry_bytes);
            }
            self.bytes = entries.compact(
                &*self.combiner,
                &self.hasher,
                self.bytes + same.len() * entry_bytes,
            );
        }
    }

    /// Spills the logs to disk if the job is over its memory budget. A job with checkpoints never
    /// spills the buffer: this method then returns true if the caller must empty the buffer into
    /// the state table.
    pub(super) fn spill_if_needed(&mut self) -> Result<bool> {
        self.meter.set(self.bytes);
        if self.is_durable {
            return Ok(self.bytes > MAX_BYTES_WITH_CHECKPOINTS || self.meter.is_over());
        }
        if self.meter.is_over() {
            let mut next = self.windows.first();
            while let Some(window) = next {
                let entries = self.windows.get_or_default(window);
                entries.spill(&self.hasher, &mut self.spill_writer)?;
                next = self.windows.after(window);
            }
            self.bytes = 0;
            self.meter.set(0);
        }
        Ok(false)
    }

    /// Returns the next keys of the earliest window that ends at or before `time`, or `None` if
    /// there is no such window.
    pub(super) fn next_ended(
        &mut self,
        time: Timestamp,
    ) -> Result<Option<ClosingKeys<'_, K, C::Accumulator>>> {
        while self.ready.len() == 0 {
            if !self.refill(time)? {
                return Ok(None);
            }
        }
        Ok(Some(ClosingKeys {
            window: self.closing,
            totals: &mut self.ready,
        }))
    }

    /// Combines more keys of the closing window into `ready`, or starts to close the next window
    /// that ends at or before `time`. Returns false if there is nothing left to do.
    fn refill(&mut self, time: Timestamp) -> Result<bool> {
        // `share` is the memory budget divided equally among the job's tables and buffers. While
        // runs are merged, a key's values may be spilled again after `spill_threshold` bytes.
        let spill_threshold = MAX_MERGED_BYTES.min(self.meter.share() / 8);
        let next = match &mut self.uncombined {
            Uncombined::Logs(logs) => logs
                .next()
                .map(|log| log.combine(&*self.combiner, &self.hasher)),
            Uncombined::Runs(merger) => merger.next(
                &*self.combiner,
                &self.hasher,
                &mut self.spill_writer,
                spill_threshold,
                &mut self.merged_bytes,
            )?,
        };
        if let Some(next) = next {
            self.ready = next.into_iter();
            return Ok(true);
        }
        self.uncombined = Uncombined::Logs(Vec::new().into_iter());
        self.meter.set(self.bytes);
        let Some(window) = self.windows.first().filter(|first| first.end <= time) else {
            return Ok(false);
        };
        let mut entries = self.windows.remove(window).unwrap_or_default();
        self.closing = window;
        self.bytes -= entries.logs.iter().map(|log| log.bytes).sum::<usize>();
        self.uncombined = if entries.runs.is_empty() {
            Uncombined::Logs(entries.logs.into_iter())
        } else {
            entries.spill(&self.hasher, &mut self.spill_writer)?;
            Uncombined::Runs(RunMerger::new(entries.runs, &self.hasher)?)
        };
        Ok(true)
    }

    /// Returns whether so much has been read back from disk that the panes should be emitted before
    /// more is read. If so, resets the count of bytes read.
    #[inline]
    pub(super) fn should_emit(&mut self) -> bool {
        if self.merged_bytes == 0
            || self.merged_bytes <= MAX_MERGED_BYTES.min(self.meter.share() / 2)
        {
            return false;
        }
        self.merged_bytes = 0;
        true
    }
}

impl<K: Key, V: Data, A: Data> WindowEntries<K, V, A> {
    /// Compacts the logs that have grown, and partitions a single log that has become large. Takes
    /// the buffer's total size in `bytes`, and returns the new total.
    fn compact(
        &mut self,
        combiner: &impl CombineFn<V, Accumulator = A>,
        hasher: &SeedableRandomState,
        mut bytes: usize,
    ) -> usize {
        for log in self
            .logs
            .iter_mut()
            .filter(|log| log.needs_compaction() && combiner.shrinks())
        {
            bytes -= log.bytes;
            *log = Log::of(std::mem::take(log).combine(combiner, hasher));
            bytes += log.bytes;
        }
        if let [log] = &mut self.logs[..]
            && log.len() > PARTITION_THRESHOLD
        {
            let entry_bytes = log.bytes / log.len();
            let log = std::mem::take(log);
            bytes = bytes - log.bytes + entry_bytes * log.len();
            self.logs.resize_with(PARTITIONS, Log::default);
            for (key, entry) in log.drain() {
                let partition = self.log_of(hasher, &key);
                match entry {
                    LogEntry::Value(value) => partition.push((key, value), entry_bytes),
                    LogEntry::Partial(partial) => partition.push_partial(key, partial, entry_bytes),
                }
            }
        }
        bytes
    }

    /// Writes the logs to disk as one sorted run, and empties them.
    fn spill(
        &mut self,
        hasher: &SeedableRandomState,
        spill_writer: &mut SpillWriter,
    ) -> Result<()> {
        if self.logs.iter().any(|log| log.len() > 0) {
            self.runs
                .push(spill_writer.put(self.logs.iter().flat_map(|log| log.sorted(hasher)))?);
            self.logs.fill_with(Log::default);
        }
        Ok(())
    }
}
