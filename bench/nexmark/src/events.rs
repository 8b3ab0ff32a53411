//! The Nexmark generator as a source. It gives 10,000 events for each second of event time, in
//! order of event time.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the batch that is being filled. *Recorded* processing time is supplied by the source instead of
//! the wall clock.

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::Event;
use panewise::Result;
use panewise::prelude::*;
use panewise::source::{Chunk, Clock, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use serde::{Deserialize, Serialize};

/// The time of the first event, 2024-01-01T00:00:00Z, in milliseconds.
const START_MS: u64 = 1_704_067_200_000;
/// The granularity of the watermark and of recorded processing time. Both are the latest event
/// time, rounded down to a multiple of this many milliseconds.
const TICK_MS: u64 = 100;

/// Converts a time from the generator, which is in milliseconds since the Unix epoch.
pub(crate) fn to_timestamp(millis: u64) -> Timestamp {
    Timestamp::from_millis(millis as i64)
}

/// A split, which has the events numbered `next`, `next + step`, `next + 2 * step`, and so on. An
/// event depends only on its number.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EventSplit {
    pub(crate) next: u64,
    pub(crate) step: u64,
}

impl EventSplit {
    fn generator(self) -> EventGenerator {
        let config = NexmarkConfig {
            base_time: START_MS,
            ..NexmarkConfig::default()
        };
        EventGenerator::new(config)
            .with_offset(self.next)
            .with_step(self.step)
    }

    /// Generates the split's events whose numbers are below `count`, without a pipeline.
    pub(crate) fn events_below(self, count: u64) -> impl Iterator<Item = Event> {
        self.generator()
            .take(count.saturating_sub(self.next).div_ceil(self.step) as usize)
    }
}

/// A source of the first `count` events.
#[derive(Clone, Copy)]
pub(crate) struct Events {
    pub(crate) count: u64,
    /// Whether processing time follows event time, in which case the source has only one split.
    /// Otherwise processing time is the wall clock, and the source has a split for each worker.
    pub(crate) records_processing_time: bool,
}

impl Source for Events {
    type Item = Event;
    type Split = EventSplit;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::Exact);
        info.clock = if self.records_processing_time {
            Clock::Recorded
        } else {
            Clock::Wall
        };
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<EventSplit>> {
        let step = if self.records_processing_time {
            1
        } else {
            request.parallelism as u64
        };
        Ok((0..step).map(|next| EventSplit { next, step }).collect())
    }

    fn open(&self, split: EventSplit) -> Result<Box<dyn Reader<Event, EventSplit>>> {
        Ok(Box::new(EventReader {
            events: *self,
            generator: split.generator(),
            step: split.step,
            watermark_ms: 0,
        }))
    }
}

/// The reader of one split.
struct EventReader {
    events: Events,
    generator: EventGenerator,
    step: u64,
    /// The latest watermark, in milliseconds.
    watermark_ms: u64,
}

impl Reader<Event, EventSplit> for EventReader {
    fn read(&mut self, chunk: &mut Chunk<'_, Event>) -> Result<Read> {
        while chunk.room() > 0 {
            if self.generator.offset() >= self.events.count {
                return Ok(Read::Done);
            }
            let Some(event) = self.generator.next() else {
                return Ok(Read::Done);
            };
            let millis = event.timestamp();
            if millis >= self.watermark_ms + TICK_MS {
                self.watermark_ms = millis - millis % TICK_MS;
                if self.events.records_processing_time {
                    chunk.clock(to_timestamp(self.watermark_ms));
                }
                chunk.watermark(to_timestamp(self.watermark_ms));
            }
            chunk.push_at(event, to_timestamp(millis));
        }
        Ok(Read::More)
    }

    fn rest(&self) -> EventSplit {
        EventSplit {
            next: self.generator.offset(),
            step: self.step,
        }
    }
}
