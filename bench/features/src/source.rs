//! The generated events as an unbounded Panewise source. Its watermark is exact: no event is late.
//!
//! A *split* is the part of the input that one reader reads, and there is one for each worker
//! thread. The events are divided into *blocks* of `BLOCK` consecutive indices, and the splits take
//! the blocks in turn. A reader writes its output into a `Chunk`, and its `rest` is the unread part
//! of its split, which checkpoints store.

use std::ops::Range;

use panewise::Result;
use panewise::prelude::*;
use panewise::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};

use crate::events::{self, BLOCK, Event, Keys};

/// Returns a stream of the events that `make` returns for the indices below `count`.
pub(crate) fn read(
    pipeline: &Pipeline,
    count: u64,
    make: impl Fn(u64) -> Option<Event> + Copy + Send + Sync + 'static,
) -> PCollection<Event> {
    pipeline.read(Events { count, make })
}

/// Returns the events for whose index `passes` is true, each paired with its key.
pub(crate) fn keyed_where(
    pipeline: &Pipeline,
    count: u64,
    keys: Keys,
    passes: impl Fn(u64) -> bool + Copy + Send + Sync + 'static,
) -> PCollection<(String, Event)> {
    read(pipeline, count, move |index| {
        passes(index).then(|| keys.event(index))
    })
    .key_by(|event| event.key.clone())
}

/// Returns all `count` events, with keys from the distribution `keys`.
pub(crate) fn all(pipeline: &Pipeline, count: u64, keys: Keys) -> PCollection<Event> {
    read(pipeline, count, move |index| Some(keys.event(index)))
}

/// Returns all `count` events, each paired with its key.
pub(crate) fn keyed(pipeline: &Pipeline, count: u64, keys: Keys) -> PCollection<(String, Event)> {
    all(pipeline, count, keys).key_by(|event| event.key.clone())
}

#[derive(Clone, Copy)]
struct Events<F> {
    count: u64,
    make: F,
}

/// A split: the unread indices of its current block, and the stride, which is the distance from one
/// of the split's blocks to the next.
type Blocks = (Range<u64>, u64);

impl<F: Fn(u64) -> Option<Event> + Copy + Send + Sync + 'static> Source for Events<F> {
    type Item = Event;
    type Split = Blocks;

    fn info(&self) -> SourceInfo {
        SourceInfo::unbounded(Watermark::Exact)
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Blocks>> {
        let stride = request.parallelism as u64 * BLOCK;
        Ok((0..stride)
            .step_by(BLOCK as usize)
            .map(|first| (first..first + BLOCK, stride))
            .collect())
    }

    fn open(&self, (block, stride): Blocks) -> Result<Box<dyn Reader<Event, Blocks>>> {
        Ok(Box::new(Generator {
            events: *self,
            block,
            stride,
        }))
    }
}

struct Generator<F> {
    events: Events<F>,
    block: Range<u64>,
    stride: u64,
}

impl<F: Fn(u64) -> Option<Event> + Copy + Send> Reader<Event, Blocks> for Generator<F> {
    fn read(&mut self, chunk: &mut Chunk<'_, Event>) -> Result<Read> {
        let Events { count, make } = self.events;
        let end = self.block.end.min(self.block.start + chunk.room() as u64);
        for event in (self.block.start..end.min(count)).filter_map(make) {
            let time = Timestamp::from_micros(event.time);
            chunk.push_at(event, time);
        }
        self.block.start = end;
        if self.block.is_empty() {
            chunk.watermark(Timestamp::from_micros(events::watermark(end)));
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
