//! The Nexmark events as a source. They are generated beforehand, 10,000 for each second of event
//! time, in order of event time.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer for the elements of one call to `read`. *Recorded* processing time is supplied by the
//! source instead of the wall clock.

use std::sync::Arc;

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

/// Generates the first `count` events.
pub(crate) fn generate(count: usize) -> impl Iterator<Item = Event> {
    let config = NexmarkConfig {
        base_time: START_MS,
        ..NexmarkConfig::default()
    };
    EventGenerator::new(config).take(count)
}

/// A split, which has the events numbered `next`, `next + step`, `next + 2 * step`, and so on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EventSplit {
    next: usize,
    step: usize,
}

/// A source that emits a clone of each event in `all`.
#[derive(Clone)]
pub(crate) struct Events {
    pub(crate) all: Arc<[Event]>,
    /// Whether processing time follows event time, in which case the source has only one split.
    /// Otherwise processing time is the wall clock, and the source has a split for each worker
    /// thread.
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
            request.parallelism
        };
        Ok((0..step).map(|next| EventSplit { next, step }).collect())
    }

    fn open(&self, split: EventSplit) -> Result<Box<dyn Reader<Event, EventSplit>>> {
        Ok(Box::new(EventReader {
            events: self.clone(),
            rest: split,
            watermark_ms: 0,
        }))
    }
}

/// The reader of one split.
struct EventReader {
    events: Events,
    rest: EventSplit,
    /// The latest watermark, in milliseconds.
    watermark_ms: u64,
}

impl Reader<Event, EventSplit> for EventReader {
    fn read(&mut self, chunk: &mut Chunk<'_, Event>) -> Result<Read> {
        while chunk.room() > 0 {
            let Some(event) = self.events.all.get(self.rest.next).cloned() else {
                return Ok(Read::Done);
            };
            self.rest.next += self.rest.step;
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
        self.rest
    }
}
