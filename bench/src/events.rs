//! The generated stream: 100 events a millisecond, each up to 1,023 ms out of order, and none late.

use std::ops::Range;

use panewise::prelude::*;
use panewise::source::{Chunk, Clock, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise::{Element, Result};

use crate::digest::mix;

/// 2024-01-01T00:00:00Z, in milliseconds.
const START: i64 = 1_704_067_200_000;
const EVENTS_PER_MS: u64 = 100;
const MAX_DELAY: i64 = 1023;
/// How many consecutive events go to the same split.
const BLOCK: u64 = 4096;

/// `count` events, each with a key below `keys` and a value below 1,024. Each is a function of its index alone.
#[derive(Clone, Copy)]
pub struct Events<F> {
    count: u64,
    keys: u64,
    /// Makes an element of an index, a key and a value.
    element: F,
    has_stragglers: bool,
    clock: Clock,
}

impl<F> Events<F> {
    /// A stream without late events, on the machine's clock.
    pub fn new<T>(count: u64, keys: u64, element: F) -> Self
    where
        F: Fn(u64, u64, u64) -> T,
    {
        Self {
            count,
            keys,
            element,
            has_stragglers: false,
            clock: Clock::Wall,
        }
    }

    /// Sets every twentieth event back by twelve seconds. A recorded clock shows the time at which each event was due.
    pub fn with_stragglers(self, clock: Clock) -> Self {
        Self {
            has_stragglers: true,
            clock,
            ..self
        }
    }
}

/// The time of an event that is not delayed, in milliseconds.
#[inline]
fn due(index: u64) -> i64 {
    START + (index / EVENTS_PER_MS) as i64
}

/// What is left of one block, and how many events lie from each of a split's blocks to the next.
type Blocks = (Range<u64>, u64);

impl<T: Element, F: Fn(u64, u64, u64) -> T + Copy + Send + Sync + 'static> Source for Events<F> {
    type Item = T;
    type Split = Blocks;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::Exact);
        info.clock = self.clock;
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Blocks>> {
        let stride = request.parallelism as u64 * BLOCK;
        Ok((0..stride)
            .step_by(BLOCK as usize)
            .map(|first| (first..first + BLOCK, stride))
            .collect())
    }

    fn open(&self, (block, stride): Blocks) -> Result<Box<dyn Reader<T, Blocks>>> {
        Ok(Box::new(Generator {
            events: *self,
            block,
            stride,
        }))
    }
}

struct Generator<F> {
    events: Events<F>,
    /// What is left of the current block.
    block: Range<u64>,
    stride: u64,
}

impl<T, F: Fn(u64, u64, u64) -> T + Copy + Send> Reader<T, Blocks> for Generator<F> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        let Events {
            count,
            keys,
            element,
            has_stragglers,
            clock,
        } = self.events;
        if clock == Clock::Recorded {
            chunk.clock(Timestamp::from_millis(due(self.block.start)));
        }
        let end = self.block.end.min(self.block.start + chunk.room() as u64);
        let indices = self.block.start..end.min(count);
        let events = indices.clone().map(|index| {
            let bits = mix(index);
            (
                element(index, ((bits >> 32) * keys) >> 32, (bits >> 10) & 1023),
                Timestamp::from_millis(due(index) - (bits & 1023) as i64),
            )
        });
        if has_stragglers {
            let set_back = |((element, time), index): ((T, Timestamp), u64)| {
                (element, time - secs(if index % 20 == 0 { 12 } else { 0 }))
            };
            chunk.extend_at(events.zip(indices).map(set_back));
        } else {
            chunk.extend_at(events);
        }
        self.block.start = end;
        if self.block.is_empty() {
            chunk.watermark(Timestamp::from_millis(due(end) - MAX_DELAY));
            self.block = end - BLOCK + self.stride..end + self.stride;
        }
        Ok(if self.block.start < count {
            Read::More
        } else {
            Read::Done
        })
    }

    fn rest(&self) -> Blocks {
        (self.block.clone(), self.stride)
    }
}
