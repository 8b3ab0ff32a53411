//! The Nexmark generator as a source: 10,000 events a second of event time, in order.

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::Event;
use panewise::Result;
use panewise::prelude::*;
use panewise::source::{Chunk, Clock, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use serde::{Deserialize, Serialize};

/// 2024-01-01T00:00:00Z, in milliseconds.
const START: u64 = 1_704_067_200_000;
/// The watermark and the recorded clock are the event time, rounded down to this many milliseconds.
const TICK: u64 = 100;

/// The time that the generator gives in milliseconds.
pub(crate) fn time(millis: u64) -> Timestamp {
    Timestamp::from_millis(millis as i64)
}

/// Every `step`th event from number `next` on. Each event is a function of its number alone.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stride {
    pub(crate) next: u64,
    pub(crate) step: u64,
}

impl Stride {
    fn generator(self) -> EventGenerator {
        let config = NexmarkConfig {
            base_time: START,
            ..NexmarkConfig::default()
        };
        EventGenerator::new(config)
            .with_offset(self.next)
            .with_step(self.step)
    }

    /// Its events whose numbers are below `count`, without a pipeline.
    pub(crate) fn below(self, count: u64) -> impl Iterator<Item = Event> {
        self.generator()
            .take(count.saturating_sub(self.next).div_ceil(self.step) as usize)
    }
}

/// A stream of the first `count` events.
#[derive(Clone, Copy)]
pub(crate) struct Events {
    pub(crate) count: u64,
    /// Whether it is one split with a recorded clock, and not a split for each worker.
    pub(crate) is_recorded: bool,
}

impl Source for Events {
    type Item = Event;
    type Split = Stride;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::Exact);
        info.clock = if self.is_recorded {
            Clock::Recorded
        } else {
            Clock::Wall
        };
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Stride>> {
        let step = if self.is_recorded {
            1
        } else {
            request.parallelism as u64
        };
        Ok((0..step).map(|next| Stride { next, step }).collect())
    }

    fn open(&self, split: Stride) -> Result<Box<dyn Reader<Event, Stride>>> {
        Ok(Box::new(Generating {
            events: *self,
            generator: split.generator(),
            step: split.step,
            tick: 0,
        }))
    }
}

struct Generating {
    events: Events,
    generator: EventGenerator,
    step: u64,
    /// The latest watermark, in milliseconds.
    tick: u64,
}

impl Reader<Event, Stride> for Generating {
    fn read(&mut self, chunk: &mut Chunk<'_, Event>) -> Result<Read> {
        while chunk.room() > 0 {
            let has_more = self.generator.offset() < self.events.count;
            let Some(event) = has_more.then(|| self.generator.next()).flatten() else {
                return Ok(Read::Done);
            };
            let millis = event.timestamp();
            if millis >= self.tick + TICK {
                self.tick = millis - millis % TICK;
                if self.events.is_recorded {
                    chunk.clock(time(self.tick));
                }
                chunk.watermark(time(self.tick));
            }
            chunk.push_at(event, time(millis));
        }
        Ok(Read::More)
    }

    fn rest(&self) -> Stride {
        Stride {
            next: self.generator.offset(),
            step: self.step,
        }
    }
}
