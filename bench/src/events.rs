//! The generated input of the benchmarks: 100 events for each millisecond of event time. Each event
//! is up to 1,023 ms out of order, and by default no event is late.
//!
//! The events are divided into *blocks* of consecutive indices, and the splits take the blocks in
//! turn.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer for the elements of one call to `read`. With `Clock::Recorded`, the source supplies
//! processing time instead of the wall clock.

use std::ops::Range;

use panewise::prelude::*;
use panewise::source::{Chunk, Clock, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise::{Element, Result};

use crate::digest::mix;

/// The time of the first event, 2024-01-01T00:00:00Z, in milliseconds.
const START_MS: i64 = 1_704_067_200_000;
const EVENTS_PER_MS: u64 = 100;
/// The most that an ordinary event is out of order. The watermark lags by this much.
const MAX_DELAY_MS: i64 = 1023;
/// The number of events in a block.
const BLOCK_EVENTS: u64 = 4096;
/// One event in this many is late, if late events are turned on.
const LATE_EVENT_INTERVAL: u64 = 20;
/// The amount by which the time of a late event is set back.
const LATE_EVENT_DELAY_SECS: u64 = 12;

/// A source of `count` events, each with a key below `keys` and a value below 1,024. An event
/// depends only on its index, so every run generates the same events.
#[derive(Clone, Copy)]
pub struct Events<F> {
    count: u64,
    keys: u64,
    /// The function that makes an element from an event's index, key and value.
    element: F,
    has_late_events: bool,
    /// The source of processing time.
    clock: Clock,
}

impl<F> Events<F> {
    /// Creates a stream that has no late events, and whose processing time is the wall clock.
    pub fn new<T>(count: u64, keys: u64, element: F) -> Self
    where
        F: Fn(u64, u64, u64) -> T,
    {
        Self {
            count,
            keys,
            element,
            has_late_events: false,
            clock: Clock::Wall,
        }
    }

    /// Makes every twentieth event late, by setting its time back by twelve seconds. With
    /// [`Clock::Recorded`], processing time follows the undelayed times of the events.
    pub fn with_late_events(self, clock: Clock) -> Self {
        Self {
            has_late_events: true,
            clock,
            ..self
        }
    }
}

/// Returns the time that an event has before it is delayed, in milliseconds.
#[inline]
fn undelayed_ms(index: u64) -> i64 {
    START_MS + (index / EVENTS_PER_MS) as i64
}

/// A split: the unread indices of its current block, and the stride, which is the distance from one
/// of the split's blocks to the next. Checkpoints store this tuple.
type BlockSplit = (Range<u64>, u64);

impl<T: Element, F: Fn(u64, u64, u64) -> T + Copy + Send + Sync + 'static> Source for Events<F> {
    type Item = T;
    type Split = BlockSplit;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::Exact);
        info.clock = self.clock;
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<BlockSplit>> {
        let stride = request.parallelism as u64 * BLOCK_EVENTS;
        Ok((0..stride)
            .step_by(BLOCK_EVENTS as usize)
            .map(|first| (first..first + BLOCK_EVENTS, stride))
            .collect())
    }

    fn open(&self, (block, stride): BlockSplit) -> Result<Box<dyn Reader<T, BlockSplit>>> {
        Ok(Box::new(Generator {
            events: *self,
            block,
            stride,
        }))
    }
}

/// The reader of one split.
struct Generator<F> {
    events: Events<F>,
    /// The unread indices of the current block.
    block: Range<u64>,
    /// The distance from one of the split's blocks to the next.
    stride: u64,
}

impl<T, F: Fn(u64, u64, u64) -> T + Copy + Send> Reader<T, BlockSplit> for Generator<F> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        let Events {
            count,
            keys,
            element,
            has_late_events,
            clock,
        } = self.events;
        if clock == Clock::Recorded {
            chunk.clock(Timestamp::from_millis(undelayed_ms(self.block.start)));
        }
        let end = self.block.end.min(self.block.start + chunk.room() as u64);
        let indices = self.block.start..end.min(count);
        let events = indices.clone().map(|index| {
            // Bits 0 to 9 give the delay, bits 10 to 19 the value, and bits 32 to 63 the key.
            let bits = mix(index);
            let key = ((bits >> 32) * keys) >> 32;
            let value = (bits >> 10) & 1023;
            let delay_ms = (bits & 1023) as i64;
            (
                element(index, key, value),
                Timestamp::from_millis(undelayed_ms(index) - delay_ms),
            )
        });
        if has_late_events {
            chunk.extend_at(events.zip(indices).map(|((element, time), index)| {
                let is_late = index % LATE_EVENT_INTERVAL == 0;
                let delay_secs = if is_late { LATE_EVENT_DELAY_SECS } else { 0 };
                (element, time - secs(delay_secs))
            }));
        } else {
            chunk.extend_at(events);
        }
        self.block.start = end;
        if self.block.is_empty() {
            chunk.watermark(Timestamp::from_millis(undelayed_ms(end) - MAX_DELAY_MS));
            self.block = end - BLOCK_EVENTS + self.stride..end + self.stride;
        }
        Ok(if self.block.start < count {
            Read::More
        } else {
            Read::Done
        })
    }

    fn rest(&self) -> BlockSplit {
        (self.block.clone(), self.stride)
    }
}
