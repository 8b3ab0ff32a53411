//! A source for tests that plays a script of elements, watermarks and processing-time steps, like
//! Beam's `TestStream`. A *step* in this file is one entry of the script.
//!
//! A *split* is the part of a source's input that one reader reads. A reader's `rest` is the unread
//! part of its split, which checkpoints store. A reader writes its output into a `Chunk`, which is
//! the buffer of elements for one call to `read`. The whole script is a single split.

use std::time::Duration;

use crate::connector::source::{
    Chunk, Clock, Read, Reader, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::element::Element;
use crate::error::Result;
use crate::model::batch::ControlMessage;
use crate::time::Timestamp;

/// Parses a time for a test: either a time of day on 1970-01-01, such as `12:00` or `12:00:30.5`,
/// or a full [`Timestamp`].
///
/// # Panics
/// Panics if the text is in neither format.
#[track_caller]
pub fn at(time: &str) -> Timestamp {
    match format!("1970-01-01 {time}")
        .parse()
        .or_else(|_| time.parse())
    {
        Ok(time) => time,
        Err(error) => panic!("{error}"),
    }
}

/// A source that plays a script of elements, watermark advances and processing-time advances.
///
/// ```
/// # use panewise::prelude::*;
/// let scores = TestStream::new()
///     .element(("red", 3), at("12:00:30"))
///     .advance_clock(mins(1))
///     .watermark(at("12:02"))
///     .element(("red", 2), at("12:01:10")); // late
/// ```
///
/// The watermark starts at −∞, and processing time starts at the Unix epoch. Neither moves
/// backwards: a step with an earlier time has no effect. After the last step the input ends, which
/// advances the watermark to +∞.
#[derive(Clone, Debug)]
#[must_use]
pub struct TestStream<T> {
    steps: Vec<ScriptStep<T>>,
    /// The processing time after the steps added so far.
    clock: Timestamp,
    bounded: bool,
}

/// One step of a [`TestStream`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScriptStep<T> {
    /// An element arrives, with its event time.
    Element(T, Timestamp),
    /// The watermark advances to this time.
    Watermark(Timestamp),
    /// Processing time advances to this time.
    Clock(Timestamp),
}

impl<T> ScriptStep<T> {
    /// Returns a copy of the step. If the step is an element, its value is converted with `change`.
    pub fn map<U>(&self, change: impl FnOnce(&T) -> U) -> ScriptStep<U> {
        match self {
            Self::Element(value, time) => ScriptStep::Element(change(value), *time),
            Self::Watermark(time) => ScriptStep::Watermark(*time),
            Self::Clock(time) => ScriptStep::Clock(*time),
        }
    }
}

impl<T> FromIterator<ScriptStep<T>> for TestStream<T> {
    fn from_iter<I: IntoIterator<Item = ScriptStep<T>>>(steps: I) -> Self {
        steps.into_iter().fold(Self::new(), Self::step)
    }
}

impl<T> Default for TestStream<T> {
    fn default() -> Self {
        Self {
            steps: Vec::new(),
            clock: Timestamp::EPOCH,
            bounded: false,
        }
    }
}

impl<T> TestStream<T> {
    /// Creates an empty script.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a step.
    pub fn step(mut self, step: ScriptStep<T>) -> Self {
        if let ScriptStep::Clock(clock) = step {
            self.clock = self.clock.max(clock);
        }
        self.steps.push(step);
        self
    }

    /// Appends the arrival of an element with the given event time.
    pub fn element(self, value: T, time: Timestamp) -> Self {
        self.step(ScriptStep::Element(value, time))
    }

    /// Appends a step that advances the watermark to `time`.
    pub fn watermark(self, time: Timestamp) -> Self {
        self.step(ScriptStep::Watermark(time))
    }

    /// Appends a step that advances processing time to `time`.
    pub fn clock(self, time: Timestamp) -> Self {
        self.step(ScriptStep::Clock(time))
    }

    /// Appends a step that advances processing time by `duration`.
    pub fn advance_clock(self, duration: Duration) -> Self {
        let time = self.clock + duration;
        self.clock(time)
    }

    /// Makes the script a bounded input. Watermark and processing-time steps then have no effect,
    /// but still count in the numbering of steps.
    pub fn bounded(self) -> Self {
        Self {
            bounded: true,
            ..self
        }
    }

    /// Returns whether the script is played as a bounded input.
    pub fn is_bounded(&self) -> bool {
        self.bounded
    }

    /// Returns the steps added so far.
    pub fn steps(&self) -> &[ScriptStep<T>] {
        &self.steps
    }
}

impl<T: Element + Clone + Sync> Source for TestStream<T> {
    type Item = T;
    /// The number of steps that have been played.
    type Split = usize;

    fn info(&self) -> SourceInfo {
        SourceInfo {
            bounded: self.bounded,
            // Processing time comes from the script instead of the wall clock.
            clock: Clock::Recorded,
            // The script ends, even if it is processed as a stream.
            finite: true,
            // With an `Exact` watermark, an element for an expired window fails the job, unless the
            // window's settings say otherwise.
            ..SourceInfo::unbounded(Watermark::Exact)
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<usize>> {
        Ok(vec![0])
    }

    fn open(&self, played: usize) -> Result<Box<dyn Reader<T, usize>>> {
        let steps = self.steps.get(played..).unwrap_or_default().to_vec();
        Ok(Box::new(TestStreamReader {
            steps: steps.into_iter(),
            steps_played: played as u64,
            has_started: false,
        }))
    }
}

/// The reader that plays a script. After each step it emits a [`ControlMessage::Step`], so that
/// outputs can be traced to the step that caused them.
struct TestStreamReader<T> {
    steps: std::vec::IntoIter<ScriptStep<T>>,
    steps_played: u64,
    has_started: bool,
}

impl<T: Send> Reader<T, usize> for TestStreamReader<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if !self.has_started {
            self.has_started = true;
            // Send the initial processing time in a batch of its own, so that every branch of the
            // pipeline receives it before any element.
            chunk.clock(Timestamp::EPOCH);
            // A transform that looks values up in a table (a `latest` join or a side input) waits
            // until the table's source has *caught up*, which means that the source has emitted all
            // the input that existed at the start. Report that immediately, so that no transform
            // waits. The script alone decides the order in which a table and a stream arrive.
            chunk.batch.push_control_message(ControlMessage::CaughtUp);
            // After a restore, announce the number of the step at which the script continues.
            if self.steps_played > 0 {
                chunk
                    .batch
                    .push_control_message(ControlMessage::Step(self.steps_played));
            }
            return Ok(Read::More);
        }
        for _ in 0..chunk.room() {
            match self.steps.next() {
                Some(ScriptStep::Element(value, time)) => chunk.push_at(value, time),
                Some(ScriptStep::Watermark(time)) => chunk.watermark(time),
                Some(ScriptStep::Clock(time)) => chunk.clock(time),
                None => return Ok(Read::Done),
            }
            self.steps_played += 1;
            chunk
                .batch
                .push_control_message(ControlMessage::Step(self.steps_played));
        }
        Ok(Read::More)
    }

    fn rest(&self) -> usize {
        self.steps_played as usize
    }
}
