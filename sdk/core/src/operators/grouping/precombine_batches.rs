//! Pre-combining for a [`BatchGrouping`](crate::combine::BatchGrouping). To *pre-combine* is to
//! combine on-time elements by key and slice before the shuffle, into accumulators called *partial
//! aggregates*. A *slice* is a stretch of event time that is wholly inside or outside any window. A
//! *router* is the operator that owns the pre-combiner and sends to the shuffle.
//!
//! A `BatchGrouping` is a grouping that computes keys and aggregates for many elements at once. It
//! supplies its own table of partial aggregates, which combines a whole batch of elements in one
//! call, and identifies slices by small numbers. This module assigns those numbers. It decides
//! which elements are on time and when their partial aggregates are sent, by the rules of
//! [`precombine`](super::precombine).

use std::collections::BTreeMap;
use std::marker::PhantomData;

use foldhash::HashMap;

use super::Partial;
use super::precombine::{Precombine, can_precombine, memory_limit, report_fast_paths};
use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::operator::OperatorInstance;
use crate::graph::status::OperatorStatus;
use crate::model::batch::{Batch, Columns, ControlMessage};
use crate::model::combine::PartialAggregates;
use crate::model::window::{Interval, WindowGrid};
use crate::time::Timestamp;

/// The slice number that marks an element as one to send through the shuffle uncombined.
const FORWARDED: u32 = u32::MAX;

/// The partial aggregates that one router has not sent yet, in a table of type `P`.
pub(super) struct BatchPrecombiner<P, K, A> {
    partials: P,
    /// The size and period of the windows, which determine the slices.
    grid: WindowGrid,
    watermark: Timestamp,
    /// The slice number of each slice that has partial aggregates, by the slice's start.
    numbers: HashMap<Timestamp, u32>,
    /// The same slices, by their ends.
    open: BTreeMap<Timestamp, Interval>,
    /// The slice numbers that can be used again, because their slices' partial aggregates have been
    /// sent.
    free_numbers: Vec<u32>,
    /// The number of bytes beyond which all partial aggregates are sent.
    memory_limit: usize,
    types: PhantomData<fn(K, A)>,
}

impl<P, K, A> BatchPrecombiner<P, K, A> {
    pub(super) fn new(partials: P, grid: WindowGrid, instance: &OperatorInstance) -> Self {
        Self {
            partials,
            grid,
            watermark: Timestamp::MIN,
            numbers: HashMap::default(),
            open: BTreeMap::new(),
            free_numbers: Vec::new(),
            memory_limit: memory_limit(instance),
            types: PhantomData,
        }
    }

    /// Returns the number of a slice, opening the slice if it is new, or else [`FORWARDED`].
    fn number_of(&mut self, slice: Interval) -> u32 {
        if slice.end <= self.watermark {
            return FORWARDED;
        }
        if let Some(&number) = self.numbers.get(&slice.start) {
            return number;
        }
        // The slice may be cut off by the start or end of time, or lie in a gap between windows.
        if !can_precombine(self.grid, slice) {
            return FORWARDED;
        }
        let number = self.free_numbers.pop().unwrap_or(self.numbers.len() as u32);
        self.numbers.insert(slice.start, number);
        self.open.insert(slice.end, slice);
        number
    }

    /// Appends the slice number of each element up to the row `end`.
    fn locate(&mut self, columns: &Columns, end: usize, numbers: &mut Vec<u32>) {
        while numbers.len() < end {
            let row = numbers.len();
            // An element that already has a window may have been given a new time since, so the
            // window, and not the time, decides its slice.
            let window = columns.windows.get(row);
            let slice = self
                .grid
                .slice_of(window.map_or(columns.time(row), |window| window.start));
            // Neighbouring elements are often in one slice.
            let followers = match columns.times.get(row + 1..end) {
                _ if slice == Interval::GLOBAL => end - row - 1,
                Some(times) if window.is_none() => times
                    .iter()
                    .take_while(|&&time| slice.contains(time))
                    .count(),
                _ => 0,
            };
            let number = self.number_of(slice);
            numbers.resize(row + 1 + followers, number);
        }
    }
}

impl<T, P, K, A> Precombine<T, Partial<K, A>> for BatchPrecombiner<P, K, A>
where
    T: Element,
    P: PartialAggregates<T, K, A>,
    K: Key,
    A: Data,
{
    fn combine(&mut self, batch: Batch<T>) -> Result<Batch<T>> {
        let Batch { values, columns } = batch;
        // The `windows` column is filled if an earlier step has assigned windows. An element that
        // has one of several overlapping windows cannot go into a slice, which they share.
        let is_combinable = columns.windows.is_empty() || self.grid.is_tumbling();
        let mut numbers = Vec::with_capacity(values.len());
        if !is_combinable {
            numbers.resize(values.len(), FORWARDED);
        }
        for &(row, message) in &columns.control_messages {
            self.locate(&columns, row, &mut numbers);
            Precombine::<T, _>::observe(self, message);
        }
        self.locate(&columns, values.len(), &mut numbers);

        let mut on_time = values;
        let mut forwarded = Vec::new();
        let mut forwarded_rows = Vec::new();
        if numbers.contains(&FORWARDED) {
            for (row, element) in std::mem::take(&mut on_time).into_iter().enumerate() {
                if numbers[row] == FORWARDED {
                    forwarded.push(element);
                    forwarded_rows.push(row as u32);
                } else {
                    on_time.push(element);
                }
            }
            numbers.retain(|&number| number != FORWARDED);
        }
        self.partials.add(&on_time, &numbers)?;
        Ok(Batch {
            values: forwarded,
            columns: columns.select(&forwarded_rows),
        })
    }

    fn observe(&mut self, message: ControlMessage) {
        if let ControlMessage::Watermark(time) = message {
            self.watermark = self.watermark.max(time);
        }
    }

    fn release(&mut self, all: bool, size: usize) -> Vec<Batch<Partial<K, A>>> {
        let all = all || self.partials.bytes() > self.memory_limit;
        let mut batches = Vec::new();
        let mut batch = Batch::default();
        while let Some(earliest) = self.open.first_entry()
            && (all || *earliest.key() <= self.watermark)
        {
            let slice = earliest.remove();
            let Some(number) = self.numbers.remove(&slice.start) else {
                continue;
            };
            self.free_numbers.push(number);
            for (key, accumulator) in self.partials.take(number) {
                batch.values.push(Partial(key, accumulator));
                batch.columns.windows.push(slice);
                if batch.values.len() == size {
                    batches.push(std::mem::take(&mut batch));
                    batch.values.reserve(size);
                    batch.columns.windows.reserve(size);
                }
            }
        }
        if !batch.values.is_empty() {
            batches.push(batch);
        }
        batches
    }

    fn report_status(&self, status: &mut OperatorStatus) {
        // `next` is the watermark at which the next partial aggregates are sent.
        status.next = self.open.keys().next().copied();
        status.add_state((0, self.partials.bytes()));
        report_fast_paths(self.grid, status);
    }
}
