//! A source that emits the wall-clock time periodically, like Beam's `PeriodicImpulse`.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer of elements for one call to `read`. `Ticks` has a single split, and is also its own
//! reader.

use std::time::Duration;

use crate::connector::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use crate::error::{Error, Result};
use crate::time::{Timestamp, in_micros};

/// A source that emits the wall-clock time when the job starts, and then once per period.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let pipeline = Pipeline::new();
/// let blocklist = pipeline
///     .read(Ticks::every(mins(5)))
///     .try_map(|_| std::fs::read_to_string("blocked.txt"))
///     .as_value();
/// ```
///
/// Each tick's event time equals its value. Checkpoints store when the next tick is due. If several
/// ticks were missed, for example while the job was down, only one tick is emitted for them.
///
/// The source never ends, so a job that reads it must be stopped (to resume later) or drained
/// (finished for good).
#[derive(Clone, Copy, Debug)]
pub struct Ticks {
    period: Duration,
    /// In a reader, the time at which the next tick is due, or `MIN` before the first tick.
    next: Timestamp,
}

impl Ticks {
    /// Creates a source that ticks once per `period`.
    pub fn every(period: Duration) -> Self {
        Self {
            period,
            next: Timestamp::MIN,
        }
    }
}

impl Source for Ticks {
    type Item = Timestamp;
    /// The time at which the next tick is due.
    type Split = Timestamp;

    fn info(&self) -> SourceInfo {
        SourceInfo {
            // A source that has had no elements for `idle_after` is idle, and is left out of later
            // steps' watermarks. This source never counts as idle, so later steps wait for its
            // watermark between ticks.
            idle_after: None,
            ..SourceInfo::unbounded(Watermark::Exact)
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<Timestamp>> {
        if self.period < Duration::from_millis(1) {
            // `refused` creates a validation error with the given code.
            return Err(
                Error::refused("invalid", "the tick period is under a millisecond")
                    .help("use a period of at least one millisecond"),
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
            let overdue_micros = if self.next == Timestamp::MIN {
                0
            } else {
                now.as_micros() - self.next.as_micros()
            };
            // Emit only the most recent scheduled tick.
            let tick = now.plus(-(overdue_micros % in_micros(self.period)));
            self.next = tick + self.period;
            chunk.push_at(tick, tick);
            // Advancing the watermark all the way to the next tick would fire windows too early.
            chunk.watermark(tick.plus(1));
        }
        Ok(Read::PendingUntil(self.next))
    }

    fn rest(&self) -> Timestamp {
        self.next
    }
}
