//! The reader of a [`Timed`] source. It reads the inner source's splits in sequence, applies the
//! rate limit, and adds event times, watermarks and recorded processing time.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer of elements for one call to `read`. *Recorded* processing time is taken from the
//! elements instead of the wall clock.
//!
//! The chunk's `estimator` tracks the greatest event time, from which the watermark follows. A
//! large forward *jump* in event time may be a mistyped date, so it moves the watermark only once
//! the next element has confirmed the jump. The watermark is the greatest event time minus the
//! *lag*, a duration that the user sets.

use std::sync::Arc;
use std::time::Duration;

use super::{Timed, TimingSettings};
use crate::connector::source::estimator::JumpCheck;
use crate::connector::source::{Chunk, Position, Read, Reader, Reject, Source};
use crate::error::Result;
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

/// The furthest that a rate-limited reader may fall behind its schedule and still catch up by
/// reading faster.
const MAX_CATCH_UP: Duration = Duration::from_millis(50);

const MICROS_PER_SECOND: f64 = 1e6;

/// The state of a rate limit. Its methods take the `rate` in elements per second.
struct RateLimiter {
    /// The wall-clock time from which the rate is measured.
    started_at: Timestamp,
    /// The number of elements read since `started_at`.
    elements_read: usize,
}

impl RateLimiter {
    fn starting_at(started_at: Timestamp) -> Self {
        Self {
            started_at,
            elements_read: 0,
        }
    }

    /// Returns how many microseconds the elements read so far should have taken.
    fn scheduled_micros(&self, rate: f64) -> f64 {
        self.elements_read as f64 / rate * MICROS_PER_SECOND
    }

    /// Returns how many elements may be read now.
    fn allowance(&mut self, rate: f64, now: Timestamp) -> usize {
        // If the reader has fallen far behind schedule while waiting for input or for later steps,
        // restart the schedule, so that no large burst follows.
        let catch_up_limit = now - MAX_CATCH_UP;
        if self.started_at.plus(self.scheduled_micros(rate) as i64) < catch_up_limit {
            *self = Self::starting_at(catch_up_limit);
        }
        let elapsed_seconds =
            (now.as_micros() - self.started_at.as_micros()) as f64 / MICROS_PER_SECOND;
        // The first element is allowed immediately.
        let allowed_so_far = ((elapsed_seconds * rate) as usize).saturating_add(1);
        allowed_so_far.saturating_sub(self.elements_read)
    }

    /// Returns the wall-clock time at which the next element may be read.
    fn next_read_time(&self, rate: f64) -> Timestamp {
        self.started_at
            .plus(self.scheduled_micros(rate).ceil() as i64)
            .plus(1)
    }
}

/// The reader of one split of a [`Timed`] source.
pub(super) struct TimedReader<S: Source> {
    source: Arc<S>,
    timing: TimingSettings<S::Item>,
    /// The positions of the inner splits, in reading order.
    positions: Vec<Position<S::Split>>,
    /// The index in `positions` of the inner split that is being read.
    current: usize,
    /// The reader of the current inner split, or `None` if all inner splits are done.
    reader: Option<Box<dyn Reader<S::Item, S::Split>>>,
    /// Whether the job is being stopped (to resume later) or drained (finished for good).
    is_draining: bool,
    /// Whether the source is known to end, as a file that is read as a stream does. If so, its
    /// watermarks must be the same in every run, and so must not depend on when its input arrives.
    is_finite: bool,
    /// The greatest recorded processing time that has been emitted.
    processing_time: Timestamp,
    /// The rate limiter, which is created by the first read if there is a rate limit.
    rate_limiter: Option<RateLimiter>,
}

impl<S: Source> TimedReader<S> {
    /// Creates a reader, and opens the first unfinished split in `positions`.
    pub(super) fn open(timed: &Timed<S>, positions: Vec<Position<S::Split>>) -> Result<Self> {
        let mut reader = Self {
            source: Arc::clone(&timed.source),
            timing: timed.timing.clone(),
            positions,
            current: 0,
            reader: None,
            is_draining: false,
            is_finite: timed.info.finite,
            processing_time: Timestamp::MIN,
            rate_limiter: None,
        };
        reader.open_next_split()?;
        Ok(reader)
    }

    /// Skips the finished inner splits, and opens the next inner split if there is one.
    fn open_next_split(&mut self) -> Result<()> {
        self.current += self.positions[self.current..]
            .iter()
            .take_while(|position| position.is_done)
            .count();
        self.reader = match self.positions.get(self.current) {
            Some(position) => Some(self.source.open(position.rest.clone())?),
            None => None,
        };
        Ok(())
    }

    /// Sets the event times of the chunk's elements from `first_row` on. An element for which the
    /// user's closure returns a [`Reject`] error is removed and reported as a bad record.
    fn assign_event_times(&self, chunk: &mut Chunk<'_, S::Item>, first_row: usize) -> Result<()> {
        chunk.batch.columns.times.truncate(first_row);
        loop {
            let Batch { values, columns } = &mut *chunk.batch;
            let without_times = &values[columns.times.len()..];
            let Err(error) = (self.timing.event_time)(without_times, &mut columns.times) else {
                return Ok(());
            };
            // The extractor stopped at the element that failed. Any error except a `Reject` fails
            // the job.
            values.remove(columns.times.len());
            let reject = error.downcast::<Reject>()?;
            chunk.reject(*reject)?;
        }
    }

    /// Adds the watermarks and processing-time advances for the elements from `first_row` on.
    fn add_control_messages(
        &mut self,
        chunk: &mut Chunk<'_, S::Item>,
        first_row: usize,
    ) -> Result<()> {
        if self.timing.lag.is_none() && self.timing.clock.is_none() {
            return Ok(());
        }
        let mut processing_times = Vec::new();
        if let Some(clock) = &self.timing.clock {
            clock(&chunk.batch.values[first_row..], &mut processing_times)?;
        }
        // An event time beyond this limit is too far ahead of the wall clock. It is counted in the
        // metric `premature`, and does not move the watermark.
        let max_event_time = chunk.now + self.timing.max_ahead;
        let columns = &mut chunk.batch.columns;
        let mut estimator = *chunk.estimator;
        for (row, &time) in columns.times.iter().enumerate().skip(first_row) {
            // If the previous element jumped far ahead, this element confirms or refutes the jump.
            if let Some(lag) = self.timing.lag
                && time <= max_event_time
            {
                match estimator.check_previous_jump(time, lag) {
                    JumpCheck::NoJump => {}
                    JumpCheck::Confirmed(jump_time) => {
                        columns
                            .control_messages
                            .push((row, watermark_behind(jump_time, lag)));
                    }
                    JumpCheck::Outlier => chunk.counters.premature.add(1),
                }
            }
            // Processing time advances before the element.
            if let Some(&processing_time) = processing_times.get(row - first_row)
                && processing_time > self.processing_time
            {
                self.processing_time = processing_time;
                columns
                    .control_messages
                    .push((row, ControlMessage::Clock(processing_time)));
            }
            // The watermark advances after the element.
            if let Some(lag) = self.timing.lag
                && estimator.is_beyond(time)
            {
                if time > max_event_time {
                    chunk.counters.premature.add(1);
                } else if estimator.accept(time, lag, chunk.now) {
                    columns
                        .control_messages
                        .push((row + 1, watermark_behind(time, lag)));
                }
            }
        }
        *chunk.estimator = estimator;
        Ok(())
    }
}

/// Returns the watermark that is `lag` behind an event time. The result is at most `END`, which is
/// just below `MAX`, the watermark that signals the end of the input.
fn watermark_behind(time: Timestamp, lag: Duration) -> ControlMessage {
    ControlMessage::Watermark((time - lag).min(Timestamp::END))
}

impl<S: Source> Reader<S::Item, Vec<Position<S::Split>>> for TimedReader<S> {
    fn read(&mut self, chunk: &mut Chunk<'_, S::Item>) -> Result<Read> {
        // The batch may already have contents. Only what this call adds is processed.
        let first_row = chunk.batch.values.len();
        let first_message = chunk.batch.columns.control_messages.len();
        if let Some(rate) = self.timing.rate {
            let limiter = self
                .rate_limiter
                .get_or_insert(RateLimiter::starting_at(chunk.now));
            let allowance = limiter.allowance(rate, chunk.now);
            if allowance == 0 {
                // `Fetching` asks to be called again at the given time. The split does not count as
                // idle meanwhile, so the watermark keeps waiting for it.
                return Ok(Read::Fetching(Some(limiter.next_read_time(rate))));
            }
            chunk.limit = chunk.limit.min(first_row.saturating_add(allowance));
        }
        let Some(reader) = &mut self.reader else {
            return Ok(Read::Done);
        };

        // The inner source may estimate its own watermark. This reader replaces that watermark, so
        // undo the inner reader's changes to the estimator, and drop its control messages.
        let estimator = *chunk.estimator;
        let read = reader.read(chunk)?;
        *chunk.estimator = estimator;
        chunk.batch.columns.control_messages.truncate(first_message);

        // During a stop or drain, `Done` does not mean that the split has reached its end.
        let split_is_done = read == Read::Done && !self.is_draining;
        if split_is_done {
            self.positions[self.current] = Position {
                rest: reader.rest(),
                is_done: true,
            };
        }
        self.assign_event_times(chunk, first_row)?;
        self.add_control_messages(chunk, first_row)?;

        // A split's first element normally needs a second element to confirm its time. If the
        // source is not known to end, and a split has had a single element and has no more input
        // for now, accept that element's time.
        let is_caught_up = matches!(read, Read::Pending | Read::PendingUntil(_));
        if is_caught_up
            && !self.is_finite
            && let Some(lag) = self.timing.lag
            && let Some(time) = chunk.estimator.accept_only_element()
        {
            chunk
                .batch
                .push_control_message(watermark_behind(time, lag));
        }
        if let Some(limiter) = &mut self.rate_limiter {
            limiter.elements_read += chunk.batch.values.len() - first_row;
        }
        if !split_is_done {
            return Ok(read);
        }
        self.open_next_split()?;
        Ok(if self.reader.is_some() {
            Read::More
        } else {
            Read::Done
        })
    }

    fn rest(&self) -> Vec<Position<S::Split>> {
        let mut positions = self.positions.clone();
        if let Some(reader) = &self.reader {
            positions[self.current].rest = reader.rest();
        }
        positions
    }

    fn can_pause(&self) -> bool {
        self.reader.as_ref().is_none_or(|reader| reader.can_pause())
    }

    /// Returns the size of the unread backlog, which is unrelated to the watermark's lag.
    fn lag(&self) -> Option<u64> {
        self.reader.as_ref()?.lag()
    }

    /// Lifts the rate limit, so that the remaining input is read quickly.
    fn drain(&mut self) -> bool {
        self.is_draining = true;
        self.timing.rate = None;
        self.reader.as_mut().is_some_and(|reader| reader.drain())
    }
}
