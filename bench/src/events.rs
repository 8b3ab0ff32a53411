//! The generated stream: 100 events a millisecond, each up to 1,023 ms out of order, and none late.

use std::ops::Range;

use panewise::prelude::*;
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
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
pub(crate) struct Events<F> {
    pub(crate) count: u64,
    pub(crate) keys: u64,
    /// Makes an element of an index, a key and a value.
    pub(crate) element: F,
}

/// The time of an event that is not delayed, in milliseconds.
fn due(index: u64) -> i64 {
    START + (index / EVENTS_PER_MS) as i64
}

/// What is left of one block, and how many events lie from each of a split's blocks to the next.
type Blocks = (Range<u64>, u64);

impl<T: Element, F: Fn(u64, u64, u64) -> T + Copy + Send + Sync + 'static> Source for Events<F> {
    type Item = T;
    type Split = Blocks;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::Exact)
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Blocks>> {
        let stride = request.parallelism as u64 * BLOCK;
        Ok((0..stride).step_by(BLOCK as usize).map(|first| (first..first + BLOCK, stride)).collect())
    }

    fn open(&self, (block, stride): Blocks) -> Result<Box<dyn Reader<T, Blocks>>> {
        Ok(Box::new(Generator { events: *self, block, stride }))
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
        let Events { count, keys, element } = self.events;
        let end = self.block.end.min(self.block.start + chunk.room() as u64);
        chunk.extend_at((self.block.start..end.min(count)).map(|index| {
            let bits = mix(index);
            (
                element(index, ((bits >> 32) * keys) >> 32, (bits >> 10) & 1023),
                Timestamp::from_millis(due(index) - (bits & 1023) as i64),
            )
        }));
        self.block.start = end;
        if self.block.is_empty() {
            chunk.watermark(Timestamp::from_millis(due(end) - MAX_DELAY));
            self.block = end - BLOCK + self.stride..end + self.stride;
        }
        Ok(if self.block.start < count { Read::More } else { Read::Done })
    }

    fn rest(&self) -> Blocks {
        (self.block.clone(), self.stride)
    }
}
