//! Gives any source event times, an estimated watermark, a recorded clock and a pace.

use std::sync::Arc;
use std::time::Duration;

use crate::connector::source::estimator::Verdict;
use crate::connector::source::{
    Chunk, Clock, Position, Read, Reader, Reject, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::error::{BoxError, Error, Result};
use crate::model::batch::{Batch, ControlMessage};
use crate::time::Timestamp;

/// The most that a paced reader makes up at once.
const CATCH_UP: Duration = Duration::from_millis(50);

/// How far ahead of the wall clock an event time may be, by default, and still move the watermark.
const MAX_AHEAD: Duration = Duration::from_secs(15 * 60);

/// Appends a time for each of some elements, up to one that has none. Erasing it by the slice keeps the user's closure inlined.
type Times<T> = Arc<dyn Fn(&[T], &mut Vec<Timestamp>) -> Result<(), BoxError> + Send + Sync>;

fn times<T>(time: impl Fn(&T) -> Timestamp + Send + Sync + 'static) -> Times<T> {
    Arc::new(move |values, times| {
        times.extend(values.iter().map(&time));
        Ok(())
    })
}

fn try_times<T, E: Into<BoxError>>(
    time: impl Fn(&T) -> Result<Timestamp, E> + Send + Sync + 'static,
) -> Times<T> {
    Arc::new(move |values, times| {
        values
            .iter()
            .try_for_each(|value| time(value).map(|time| times.push(time)))
            .map_err(Into::into)
    })
}

/// Methods of every [`Source`].
pub trait SourceExt: Source + Sized {
    /// Takes each element's event time from the element.
    fn event_time(
        self,
        time: impl Fn(&Self::Item) -> Timestamp + Send + Sync + 'static,
    ) -> Timed<Self> {
        Timed::new(self, times(time))
    }

    /// As [`event_time`](Self::event_time), where an error fails the job. If the error is a [`Reject`], the element is a bad
    /// record, which [`read_with_rejects`](crate::Pipeline::read_with_rejects) sets aside.
    fn try_event_time<E: Into<BoxError>>(
        self,
        time: impl Fn(&Self::Item) -> Result<Timestamp, E> + Send + Sync + 'static,
    ) -> Timed<Self> {
        Timed::new(self, try_times(time))
    }
}

impl<S: Source> SourceExt for S {}

/// A source whose elements have event times, and which can be turned into a stream with a watermark.
///
/// ```
/// # use panewise::prelude::*;
/// // Each is (happened, was logged). Replayed, the second comes 20 minutes behind the first.
/// let log = FromIter::new([(at("12:30"), at("12:31")), (at("12:10"), at("12:32"))]);
/// let replay = log.event_time(|entry| entry.0).replay(mins(5)).clock(|entry| entry.1);
///
/// let pipeline = Pipeline::new();
/// pipeline.read(replay).window_into(Window::fixed(mins(10)).too_late(TooLate::Drop)).count_globally().discard();
/// assert_eq!(pipeline.run(&RunOptions::default())?.dropped(), 1);
/// # Ok::<(), BoxError>(())
/// ```
pub struct Timed<S: Source> {
    source: Arc<S>,
    /// That of the source, with the settings for idle splits.
    info: SourceInfo,
    timing: Timing<S::Item>,
}

struct Timing<T> {
    event_time: Times<T>,
    clock: Option<Times<T>>,
    lag: Option<Duration>,
    rate: Option<f64>,
    max_ahead: Duration,
}

impl<S: Source> Timed<S> {
    fn new(source: S, event_time: Times<S::Item>) -> Self {
        let timing = Timing {
            event_time,
            clock: None,
            lag: None,
            rate: None,
            max_ahead: MAX_AHEAD,
        };
        Self {
            info: source.info(),
            source: Arc::new(source),
            timing,
        }
    }

    /// Estimates a stream's watermark: after each element it is the greatest event time so far, less `lag`.
    /// A jump of a day or more, to a time that is not near the wall clock, counts only if the next element confirms it.
    /// On a bounded source this is the same as [`replay`](Self::replay).
    pub fn watermark_lag(mut self, lag: Duration) -> Self {
        self.timing.lag = Some(lag);
        self
    }

    /// Reads a bounded source in order, as the recording of a stream whose watermark trails the greatest
    /// event time by `lag`. The panes are the same on every runner and at any parallelism.
    pub fn replay(self, lag: Duration) -> Self {
        self.watermark_lag(lag)
    }

    /// Takes a stream's processing time from its elements: each moves the clock, then arrives, then moves
    /// the watermark. Triggers fire as they did at the time, however fast the replay runs.
    pub fn clock(mut self, time: impl Fn(&S::Item) -> Timestamp + Send + Sync + 'static) -> Self {
        self.timing.clock = Some(times(time));
        self
    }

    /// As [`clock`](Self::clock), where an error fails the job.
    pub fn try_clock<E: Into<BoxError>>(
        mut self,
        time: impl Fn(&S::Item) -> Result<Timestamp, E> + Send + Sync + 'static,
    ) -> Self {
        self.timing.clock = Some(try_times(time));
        self
    }

    /// Reads at most this many elements a second. A stream with several splits does so from each.
    pub fn rate(mut self, per_second: f64) -> Self {
        self.timing.rate = Some(per_second);
        self
    }

    /// Sets how far ahead of the wall clock an element may be and still move the watermark, from 15 minutes. One
    /// that is further ahead is kept and counted, and does not make the elements after it late. For times that are
    /// meant to be in the future, give `Duration::MAX`.
    pub fn max_ahead(mut self, limit: Duration) -> Self {
        self.timing.max_ahead = limit;
        self
    }

    /// Sets how long a split may be caught up and silent before the watermark goes on without it, from ten seconds.
    /// With `None` the watermark waits for every split, for ever.
    pub fn idle_after(mut self, silence: impl Into<Option<Duration>>) -> Self {
        self.info.idle_after = silence.into();
        self
    }

    /// Once a split is idle, moves its watermark on by the time for which it has been silent, so that windows close
    /// without further input. Elements that were only held up on their way are then late.
    pub fn advance_when_idle(mut self) -> Self {
        self.info.advances_when_idle = true;
        self
    }

    /// Whether the inner source's splits are read one after another.
    fn is_ordered(&self) -> bool {
        let inner = self.source.info();
        let is_replay = inner.bounded && !inner.is_partitioned;
        inner.sequential || (is_replay && (self.timing.lag.is_some() || self.timing.rate.is_some()))
    }
}

impl<S: Source> Source for Timed<S> {
    type Item = S::Item;
    /// Splits of the inner source, which are read one after another.
    type Split = Vec<Position<S::Split>>;

    fn info(&self) -> SourceInfo {
        SourceInfo {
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
            sequential: false,
            ..self.info.clone()
        }
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        self.source.fields()
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Self::Split>> {
        if let Some(rate) = self
            .timing
            .rate
            .filter(|rate| rate.is_nan() || *rate <= 0.0)
        {
            return Err(Error::refused(
                "invalid",
                format_args!("a rate of {rate} would never deliver an element"),
            )
            .help("state a positive number of elements a second"));
        }
        let ordered = request.ordered || self.is_ordered();
        let parts = self
            .source
            .splits(SplitRequest { ordered, ..request })?
            .into_iter();
        let parts = parts.map(|rest| Position {
            rest,
            is_done: false,
        });
        Ok(if ordered {
            vec![parts.collect()]
        } else {
            parts.map(|part| vec![part]).collect()
        })
    }

    fn resume(&self, splits: &mut Vec<Position<Self::Split>>, request: SplitRequest) -> Result<()> {
        let ordered = request.ordered || self.is_ordered();
        let mut parts = splits.iter().flat_map(|split| split.rest.clone()).collect();
        self.source
            .resume(&mut parts, SplitRequest { ordered, ..request })?;
        let mut parts = parts.into_iter();
        splits
            .iter_mut()
            .flat_map(|split| &mut split.rest)
            .zip(&mut parts)
            .for_each(|(old, new)| *old = new);
        match splits.last_mut().filter(|last| ordered && !last.is_done) {
            Some(last) => last.rest.extend(parts),
            None => splits.extend(parts.map(|part| Position {
                rest: vec![part],
                is_done: false,
            })),
        }
        Ok(())
    }

    fn discover(&self, known: &[Position<Self::Split>]) -> Result<Vec<Self::Split>> {
        let found = self.source.discover(&Vec::from_iter(
            known.iter().flat_map(|split| split.rest.clone()),
        ))?;
        Ok(found
            .into_iter()
            .map(|rest| {
                vec![Position {
                    rest,
                    is_done: false,
                }]
            })
            .collect())
    }

    fn summary(&self, parts: &Self::Split) -> Option<String> {
        self.source.summary(
            &parts
                .iter()
                .find(|part| !part.is_done)
                .or(parts.last())?
                .rest,
        )
    }

    fn acknowledge(&self, splits: &[Self::Split]) -> Result<()> {
        self.source.acknowledge(&Vec::from_iter(
            splits.iter().flatten().map(|part| part.rest.clone()),
        ))
    }

    fn close(&self) {
        self.source.close();
    }

    fn open(&self, parts: Self::Split) -> Result<Box<dyn Reader<S::Item, Self::Split>>> {
        let Timing {
            event_time,
            clock,
            lag,
            rate,
            max_ahead,
        } = &self.timing;
        let mut reader = TimedReader {
            source: Arc::clone(&self.source),
            timing: Timing {
                event_time: Arc::clone(event_time),
                clock: clock.clone(),
                lag: *lag,
                rate: *rate,
                max_ahead: *max_ahead,
            },
            parts,
            current: 0,
            reader: None,
            draining: false,
            is_finite: self.info.finite,
            clock: Timestamp::MIN,
            pace: None,
        };
        reader.open_next()?;
        Ok(Box::new(reader))
    }
}

struct TimedReader<S: Source> {
    source: Arc<S>,
    timing: Timing<S::Item>,
    parts: Vec<Position<S::Split>>,
    /// The part that is being read, and its reader.
    current: usize,
    reader: Option<Box<dyn Reader<S::Item, S::Split>>>,
    draining: bool,
    /// Whether the source is known to end, so that its watermarks must not depend on when its input arrives.
    is_finite: bool,
    clock: Timestamp,
    /// When reading began, and how many elements it has given since.
    pace: Option<(Timestamp, usize)>,
}

impl<S: Source> TimedReader<S> {
    fn open_next(&mut self) -> Result<()> {
        self.current += self.parts[self.current..]
            .iter()
            .take_while(|part| part.is_done)
            .count();
        self.reader = self
            .parts
            .get(self.current)
            .map(|part| self.source.open(part.rest.clone()))
            .transpose()?;
        Ok(())
    }

    /// Gives the elements from `first` on their times, and the marks around them.
    fn stamp(&mut self, chunk: &mut Chunk<'_, S::Item>, first: usize) -> Result<()> {
        chunk.batch.columns.times.truncate(first);
        while let Batch { values, columns } = &mut *chunk.batch
            && let Err(error) =
                (self.timing.event_time)(&values[columns.times.len()..], &mut columns.times)
        {
            values.remove(columns.times.len());
            chunk.reject(*error.downcast::<Reject>()?)?;
        }
        if self.timing.lag.is_none() && self.timing.clock.is_none() {
            return Ok(());
        }

        let (values, columns) = (&chunk.batch.values[first..], &mut chunk.batch.columns);
        let (mut clocks, limit) = (Vec::new(), chunk.now + self.timing.max_ahead);
        self.timing
            .clock
            .iter()
            .try_for_each(|clock| clock(values, &mut clocks))?;
        let mut estimator = *chunk.estimator;
        for (row, &time) in columns.times.iter().enumerate().skip(first) {
            if let Some(lag) = self.timing.lag
                && time <= limit
            {
                match estimator.lateness_tracker(time, lag) {
                    Verdict::NoJump => {}
                    Verdict::Confirmed(jump) => columns
                        .control_messages
                        .push((row, watermark_behind(jump, lag))),
                    Verdict::Outlier => chunk.counters.premature.add(1),
                }
            }
            if let Some(&clock) = clocks.get(row - first).filter(|&&clock| clock > self.clock) {
                self.clock = clock;
                columns
                    .control_messages
                    .push((row, ControlMessage::Clock(clock)));
            }
            if let Some(lag) = self.timing.lag
                && estimator.is_beyond(time)
            {
                if time > limit {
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

fn watermark_behind(time: Timestamp, lag: Duration) -> ControlMessage {
    ControlMessage::Watermark((time - lag).min(Timestamp::END))
}

impl<S: Source> Reader<S::Item, Vec<Position<S::Split>>> for TimedReader<S> {
    fn read(&mut self, chunk: &mut Chunk<'_, S::Item>) -> Result<Read> {
        let (first, control_messages) = (
            chunk.batch.values.len(),
            chunk.batch.columns.control_messages.len(),
        );
        if let Some(rate) = self.timing.rate {
            let (began, given) = self.pace.get_or_insert((chunk.now, 0));
            // Time spent waiting, for input or for the job, is made up for only so far.
            let behind = chunk.now - CATCH_UP;
            if began.plus((*given as f64 / rate * 1e6) as i64) < behind {
                (*began, *given) = (behind, 0);
            }
            let (began, given) = (*began, *given);
            let elapsed = (chunk.now.as_micros() - began.as_micros()) as f64 / 1e6;
            let due = ((elapsed * rate) as usize)
                .saturating_add(1)
                .saturating_sub(given);
            if due == 0 {
                return Ok(Read::Fetching(Some(
                    began
                        .plus((given as f64 / rate * 1e6).ceil() as i64)
                        .plus(1),
                )));
            }
            chunk.limit = chunk.limit.min(first.saturating_add(due));
        }
        let Some(reader) = &mut self.reader else {
            return Ok(Read::Done);
        };
        // The inner source may estimate a watermark too, which this one replaces.
        let estimator = *chunk.estimator;
        let read = reader.read(chunk)?;
        *chunk.estimator = estimator;
        let is_done = read == Read::Done && !self.draining;
        if is_done {
            self.parts[self.current] = Position {
                rest: reader.rest(),
                is_done,
            };
        }
        chunk
            .batch
            .columns
            .control_messages
            .truncate(control_messages);
        self.stamp(chunk, first)?;
        if let (Read::Pending | Read::PendingUntil(_), Some(lag)) = (read, self.timing.lag)
            && !self.is_finite
            && let Some(time) = chunk.estimator.accept_only_element()
        {
            chunk
                .batch
                .push_control_message(watermark_behind(time, lag));
        }
        if let Some((_, given)) = &mut self.pace {
            *given += chunk.batch.values.len() - first;
        }
        if !is_done {
            return Ok(read);
        }
        self.open_next()?;
        Ok(if self.reader.is_some() {
            Read::More
        } else {
            Read::Done
        })
    }

    fn rest(&self) -> Vec<Position<S::Split>> {
        let mut parts = self.parts.clone();
        self.reader
            .iter()
            .for_each(|reader| parts[self.current].rest = reader.rest());
        parts
    }

    fn can_pause(&self) -> bool {
        self.reader.as_ref().is_none_or(|reader| reader.can_pause())
    }

    fn lag(&self) -> Option<u64> {
        self.reader.as_ref()?.lag()
    }

    fn drain(&mut self) -> bool {
        (self.draining, self.timing.rate) = (true, None);
        self.reader.as_mut().is_some_and(|reader| reader.drain())
    }
}
