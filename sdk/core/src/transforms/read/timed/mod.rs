//! [`Timed`], a wrapper that adds event times to any source. It can also add an estimated
//! watermark, recorded processing time and a rate limit.
//!
//! Each split of the wrapper is a list of the inner source's splits, which one reader reads in
//! sequence. The list has several entries only if the source must be read in order, as for a
//! replay.
//!
//! A *split* is the part of a source's input that one reader reads. A `Position` pairs the unread
//! part of a split (`rest`) with whether the split has ended. A *replay* reads a bounded source in
//! order, as if it were a stream. *Recorded* processing time is taken from the elements instead of
//! the wall clock.

mod reader;

use std::sync::Arc;
use std::time::Duration;

use crate::connector::source::{
    Clock, Position, Reader, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::error::{BoxError, Error, Result};
use crate::time::Timestamp;
use reader::TimedReader;

/// The default for how far ahead of the wall clock an event time may be and still advance the
/// watermark.
const DEFAULT_MAX_AHEAD: Duration = Duration::from_secs(15 * 60);

/// A function that appends one time for each element of a slice, and stops at the first error.
///
/// The function takes a slice so that there is one dynamic call for many elements, and the user's
/// closure is inlined.
type TimeExtractor<T> =
    Arc<dyn Fn(&[T], &mut Vec<Timestamp>) -> Result<(), BoxError> + Send + Sync>;

/// Wraps a closure that returns an element's time.
fn extractor<T>(time: impl Fn(&T) -> Timestamp + Send + Sync + 'static) -> TimeExtractor<T> {
    Arc::new(move |values, times| {
        times.extend(values.iter().map(&time));
        Ok(())
    })
}

/// Wraps a closure that returns an element's time or an error.
fn fallible_extractor<T, E: Into<BoxError>>(
    time: impl Fn(&T) -> Result<Timestamp, E> + Send + Sync + 'static,
) -> TimeExtractor<T> {
    Arc::new(move |values, times| {
        for value in values {
            times.push(time(value).map_err(Into::into)?);
        }
        Ok(())
    })
}

/// Returns the position of a split that has not been read to its end.
fn unfinished<S>(split: S) -> Position<S> {
    Position {
        rest: split,
        is_done: false,
    }
}

/// Extension methods for every [`Source`].
pub trait SourceExt: Source + Sized {
    /// Sets each element's event time with a closure. To add a watermark, call
    /// [`watermark_lag`](Timed::watermark_lag) on the result.
    fn event_time(
        self,
        time: impl Fn(&Self::Item) -> Timestamp + Send + Sync + 'static,
    ) -> Timed<Self> {
        Timed::new(self, extractor(time))
    }

    /// Works like [`event_time`](Self::event_time) with a closure that can fail.
    ///
    /// An error fails the job. The exception is a [`Reject`](crate::source::Reject) error, which
    /// marks the element as a bad record that
    /// [`read_with_rejects`](crate::Pipeline::read_with_rejects) can set aside.
    fn try_event_time<E: Into<BoxError>>(
        self,
        time: impl Fn(&Self::Item) -> Result<Timestamp, E> + Send + Sync + 'static,
    ) -> Timed<Self> {
        Timed::new(self, fallible_extractor(time))
    }

    /// Works like [`try_event_time`](Self::try_event_time) with a closure that takes many elements
    /// at once, as suits columnar data. The closure must append the time of each element to the
    /// vector, in order. If an element has no time, the closure must stop there and return the
    /// error.
    fn try_event_times(
        self,
        times: impl Fn(&[Self::Item], &mut Vec<Timestamp>) -> Result<(), BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Timed<Self> {
        Timed::new(self, Arc::new(times))
    }
}

impl<S: Source> SourceExt for S {}

/// A source whose elements have event times, from [`SourceExt::event_time`]. Its methods add a
/// watermark, recorded processing time and a rate limit.
///
/// ```
/// # use panewise::prelude::*;
/// // Each entry is (event time, time of logging). The second entry is 20 minutes out of order.
/// let log = FromIter::new([(at("12:30"), at("12:31")), (at("12:10"), at("12:32"))]);
/// let replay = log.event_time(|entry| entry.0).replay(mins(5)).clock(|entry| entry.1);
///
/// let pipeline = Pipeline::new();
/// let window = Window::fixed(mins(10)).too_late(TooLate::Drop);
/// pipeline.read(replay).window_into(window).count_globally().discard();
/// assert_eq!(pipeline.run(&RunOptions::default())?.dropped(), 1);
/// # Ok::<(), BoxError>(())
/// ```
pub struct Timed<S: Source> {
    source: Arc<S>,
    /// The inner source's properties, updated by `idle_after` and `advance_when_idle`.
    info: SourceInfo,
    timing: TimingSettings<S::Item>,
}

/// The settings of a [`Timed`] source that its readers need.
struct TimingSettings<T> {
    event_time: TimeExtractor<T>,
    /// The extractor of recorded processing time, or `None` to use the wall clock.
    clock: Option<TimeExtractor<T>>,
    /// The watermark's distance behind the greatest event time, or `None` for no watermark.
    lag: Option<Duration>,
    /// The rate limit, in elements per second.
    rate: Option<f64>,
    /// The furthest that an event time may be ahead of the wall clock and advance the watermark.
    max_ahead: Duration,
}

// A derived implementation would require `T: Clone`.
impl<T> Clone for TimingSettings<T> {
    fn clone(&self) -> Self {
        Self {
            event_time: Arc::clone(&self.event_time),
            clock: self.clock.clone(),
            ..*self
        }
    }
}

impl<S: Source> Timed<S> {
    fn new(source: S, event_time: TimeExtractor<S::Item>) -> Self {
        let timing = TimingSettings {
            event_time,
            clock: None,
            lag: None,
            rate: None,
            max_ahead: DEFAULT_MAX_AHEAD,
        };
        Self {
            info: source.info(),
            source: Arc::new(source),
            timing,
        }
    }

    /// Estimates the watermark as the greatest event time so far minus `lag`, like Flink's
    /// bounded-out-of-orderness strategy. The watermark is updated after every element.
    ///
    /// To guard against mistyped dates, a forward jump of at least 12 hours (or `lag`, if that is
    /// longer) advances the watermark only if the next element's time confirms the jump, by not
    /// being far behind it. A new time within an hour of the wall clock needs no confirmation.
    ///
    /// On a bounded source, this method is the same as [`replay`](Self::replay).
    pub fn watermark_lag(mut self, lag: Duration) -> Self {
        self.timing.lag = Some(lag);
        self
    }

    /// Reads a bounded source in order and treats it as a recorded stream, whose watermark is the
    /// greatest event time so far minus `lag`.
    ///
    /// The resulting panes are the same on every runner and at any parallelism.
    pub fn replay(self, lag: Duration) -> Self {
        self.watermark_lag(lag)
    }

    /// Takes processing time from the elements instead of from the wall clock. Triggers then fire
    /// as they did when the stream was recorded, however fast the replay runs.
    ///
    /// For each element, processing time advances first, then the element arrives, and then the
    /// watermark advances.
    pub fn clock(mut self, time: impl Fn(&S::Item) -> Timestamp + Send + Sync + 'static) -> Self {
        self.timing.clock = Some(extractor(time));
        self
    }

    /// Works like [`clock`](Self::clock) with a closure that can fail. An error fails the job.
    pub fn try_clock<E: Into<BoxError>>(
        mut self,
        time: impl Fn(&S::Item) -> Result<Timestamp, E> + Send + Sync + 'static,
    ) -> Self {
        self.timing.clock = Some(fallible_extractor(time));
        self
    }

    /// Works like [`try_clock`](Self::try_clock) with a closure that takes many elements at once,
    /// like the closure of [`try_event_times`](SourceExt::try_event_times).
    pub fn try_clocks(
        mut self,
        times: impl Fn(&[S::Item], &mut Vec<Timestamp>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.timing.clock = Some(Arc::new(times));
        self
    }

    /// Limits reading to `per_second` elements per second. For a stream with several splits, the
    /// limit applies to each split.
    pub fn rate(mut self, per_second: f64) -> Self {
        self.timing.rate = Some(per_second);
        self
    }

    /// Sets how far ahead of the wall clock an event time may be and still advance the watermark.
    /// The default is 15 minutes.
    ///
    /// An element that is further ahead is still processed and is counted in the job's metrics, but
    /// it does not make the following elements late. If event times are meant to be in the future,
    /// pass `Duration::MAX`.
    pub fn max_ahead(mut self, limit: Duration) -> Self {
        self.timing.max_ahead = limit;
        self
    }

    /// Sets how long a split may have no unread input and no new elements before it counts as idle.
    /// The watermark does not wait for an idle split.
    ///
    /// The default is ten seconds. With `None`, the watermark waits for every split indefinitely.
    pub fn idle_after(mut self, silence: impl Into<Option<Duration>>) -> Self {
        self.info.idle_after = silence.into();
        self
    }

    /// Advances an idle split's watermark by the time for which the split has had no elements, so
    /// that windows close without further input.
    ///
    /// If the split seemed idle only because its elements were delayed on their way to the source,
    /// those elements are then late.
    pub fn advance_when_idle(mut self) -> Self {
        self.info.advances_when_idle = true;
        self
    }

    /// Returns whether the inner source's splits must be read in sequence.
    fn is_ordered(&self) -> bool {
        let inner = self.source.info();
        // The splits of a partitioned source, such as a Kafka topic, cover the same period of event
        // time, so they must be read concurrently. A `sequential` source always asks for its splits
        // to be read in sequence.
        let can_replay_in_order = inner.bounded && !inner.is_partitioned;
        let needs_order = self.timing.lag.is_some() || self.timing.rate.is_some();
        inner.sequential || (can_replay_in_order && needs_order)
    }
}

impl<S: Source> Source for Timed<S> {
    type Item = S::Item;
    /// The positions of the inner splits that one reader reads in sequence.
    type Split = Vec<Position<S::Split>>;

    fn info(&self) -> SourceInfo {
        SourceInfo {
            // With a watermark, a bounded source becomes a replay, and is processed as a stream.
            bounded: self.source.info().bounded && self.timing.lag.is_none(),
            timed: true,
            watermark: if self.timing.lag.is_some() {
                Watermark::Estimated
            } else {
                Watermark::None
            },
            clock: if self.timing.clock.is_some() {
                Clock::Recorded
            } else {
                Clock::Wall
            },
            // Inner splits that must be read in sequence are already combined into one split.
            sequential: false,
            ..self.info.clone()
        }
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        self.source.fields()
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Self::Split>> {
        if let Some(rate) = self.timing.rate
            && (rate.is_nan() || rate <= 0.0)
        {
            let cause = format!("a rate of {rate} would never deliver an element");
            return Err(Error::refused("invalid", cause)
                .help("use a positive number of elements per second"));
        }
        let ordered = request.ordered || self.is_ordered();
        let inner_splits = self.source.splits(SplitRequest { ordered, ..request })?;
        let positions = inner_splits.into_iter().map(unfinished);
        // Ordered inner splits become one split. Otherwise each becomes a split of its own.
        if ordered {
            Ok(vec![positions.collect()])
        } else {
            Ok(positions.map(|position| vec![position]).collect())
        }
    }

    fn resume(&self, splits: &mut Vec<Position<Self::Split>>, request: SplitRequest) -> Result<()> {
        let ordered = request.ordered || self.is_ordered();
        let mut inner_positions = splits.iter().flat_map(|split| split.rest.clone()).collect();
        self.source
            .resume(&mut inner_positions, SplitRequest { ordered, ..request })?;

        // Write the updated positions back. Any positions that are left over are splits that the
        // inner source has added.
        let mut resumed = inner_positions.into_iter();
        let existing = splits.iter_mut().flat_map(|split| &mut split.rest);
        for (position, updated) in existing.zip(&mut resumed) {
            *position = updated;
        }
        match splits.last_mut() {
            Some(last) if ordered && !last.is_done => last.rest.extend(resumed),
            _ => splits.extend(resumed.map(|position| unfinished(vec![position]))),
        }
        Ok(())
    }

    fn discover(&self, known: &[Position<Self::Split>]) -> Result<Vec<Self::Split>> {
        let known: Vec<_> = known.iter().flat_map(|split| split.rest.clone()).collect();
        let found = self.source.discover(&known)?;
        Ok(found
            .into_iter()
            .map(|split| vec![unfinished(split)])
            .collect())
    }

    /// Summarizes the inner split that is being read, or the last inner split if all are done.
    fn summary(&self, positions: &Self::Split) -> Option<String> {
        let current = positions
            .iter()
            .find(|position| !position.is_done)
            .or(positions.last())?;
        self.source.summary(&current.rest)
    }

    fn acknowledge(&self, splits: &[Self::Split]) -> Result<()> {
        let inner_splits: Vec<_> = splits
            .iter()
            .flatten()
            .map(|position| position.rest.clone())
            .collect();
        self.source.acknowledge(&inner_splits)
    }

    fn close(&self) {
        self.source.close();
    }

    fn open(&self, positions: Self::Split) -> Result<Box<dyn Reader<S::Item, Self::Split>>> {
        Ok(Box::new(TimedReader::open(self, positions)?))
    }
}
