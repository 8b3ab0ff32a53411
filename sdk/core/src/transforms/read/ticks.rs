//! A stream of the time.

use std::time::Duration;

use crate::connector::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use crate::error::{Error, Result};
use crate::time::{Timestamp, in_micros};

/// The wall-clock time, when the job starts and then once every period. Each tick is its own event time.
///
/// A checkpoint holds when the next is due. Ticks that were missed, as while the job was down, become one.
/// It never ends, so a job that reads it must be stopped or drained.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let pipeline = Pipeline::new();
/// let blocklist = pipeline.read(Ticks::every(mins(5))).try_map(|_| std::fs::read_to_string("blocked.txt")).as_value();
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Ticks {
    period: Duration,
    next: Timestamp,
}

impl Ticks {
    /// A tick for each `period`.
    pub fn every(period: Duration) -> Self {
        Self {
            period,
            next: Timestamp::MIN,
        }
    }
}

impl Source for Ticks {
    type Item = Timestamp;
    /// When the next is due.
    type Split = Timestamp;

    fn info(&self) -> SourceInfo {
        SourceInfo {
            idle_after: None,
            ..SourceInfo::unbounded(Watermark::Exact)
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<Timestamp>> {
        if self.period < Duration::from_millis(1) {
            return Err(
                Error::refused("invalid", "its period is under a millisecond")
                    .help("give a longer one"),
            );
        }
        Ok(vec![Timestamp::MIN])
    }

    fn open(&self, next: Timestamp) -> Result<Box<dyn Reader<Timestamp, Timestamp>>> {
        Ok(Box::new(Self { next, ..*self }))
    }
}

impl Reader<Timestamp, Timestamp> for Ticks {
    fn read(&mut self, chunk: &mut Chunk<'_, Timestamp>) -> Result<Read> {
        let now = chunk.now();
        if now >= self.next {
            let late = if self.next == Timestamp::MIN {
                0
            } else {
                now.as_micros() - self.next.as_micros()
            };
            let tick = now.plus(-(late % in_micros(self.period)));
            self.next = tick + self.period;
            chunk.push_at(tick, tick);
            // Not up to the next tick, which would fire windows before their time.
            chunk.watermark(tick.plus(1));
        }
        Ok(Read::PendingUntil(self.next))
    }

    fn rest(&self) -> Timestamp {
        self.next
    }
}
