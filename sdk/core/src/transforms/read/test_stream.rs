//! A stream that is written out step by step, for tests.

use std::time::Duration;

use crate::connector::source::{
    Chunk, Clock, Read, Reader, Source, SourceInfo, SplitRequest, Watermark,
};
use crate::element::Element;
use crate::error::Result;
use crate::model::batch::ControlMessage;
use crate::time::Timestamp;

/// A time for a test: a time of day on 1970-01-01 such as `12:00` or `12:00:30.5`, or any [`Timestamp`].
///
/// # Panics
/// If the text is neither.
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

/// A script of elements, watermarks and clock moves.
///
/// The watermark starts at −∞ and the clock at the epoch. Neither falls: a lower value does nothing. After
/// the last step the input ends, which takes the watermark to +∞.
///
/// ```
/// # use panewise::prelude::*;
/// let scores = TestStream::new()
///     .element(("red", 3), at("12:00:30"))
///     .advance_clock(mins(1))
///     .watermark(at("12:02"))
///     .element(("red", 2), at("12:01:10")); // late
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TestStream<T> {
    steps: Vec<ScriptStep<T>>,
    clock: Timestamp,
    bounded: bool,
}

/// One step of a [`TestStream`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScriptStep<T> {
    /// An element arrives, with its event time.
    Element(T, Timestamp),
    /// The watermark rises.
    Watermark(Timestamp),
    /// The clock rises.
    Clock(Timestamp),
}

impl<T> ScriptStep<T> {
    /// The same step, with another value if it is an element.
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
    /// A script without steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends any step.
    pub fn step(mut self, step: ScriptStep<T>) -> Self {
        if let ScriptStep::Clock(clock) = step {
            self.clock = self.clock.max(clock);
        }
        self.steps.push(step);
        self
    }

    /// An element with this event time arrives.
    pub fn element(self, value: T, time: Timestamp) -> Self {
        self.step(ScriptStep::Element(value, time))
    }

    /// The watermark rises to `time`.
    pub fn watermark(self, time: Timestamp) -> Self {
        self.step(ScriptStep::Watermark(time))
    }

    /// The clock rises to `time`.
    pub fn clock(self, time: Timestamp) -> Self {
        self.step(ScriptStep::Clock(time))
    }

    /// The clock rises by `duration`.
    pub fn advance_clock(self, duration: Duration) -> Self {
        let time = self.clock + duration;
        self.clock(time)
    }

    /// The same elements as a batch. Watermark and clock steps are skipped, and keep their numbers.
    pub fn bounded(self) -> Self {
        Self {
            bounded: true,
            ..self
        }
    }

    /// Whether it is played as a batch.
    pub fn is_bounded(&self) -> bool {
        self.bounded
    }

    /// The steps so far.
    pub fn steps(&self) -> &[ScriptStep<T>] {
        &self.steps
    }
}

impl<T: Element + Clone + Sync> Source for TestStream<T> {
    type Item = T;
    /// How many steps have been played.
    type Split = usize;

    fn info(&self) -> SourceInfo {
        SourceInfo {
            bounded: self.bounded,
            clock: Clock::Recorded,
            finite: true,
            ..SourceInfo::unbounded(Watermark::Exact)
        }
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<usize>> {
        Ok(vec![0])
    }

    fn open(&self, played: usize) -> Result<Box<dyn Reader<T, usize>>> {
        let steps = self.steps.get(played..).unwrap_or_default().to_vec();
        Ok(Box::new(Playing {
            steps: steps.into_iter(),
            number: played as u64,
            started: false,
        }))
    }
}

struct Playing<T> {
    steps: std::vec::IntoIter<ScriptStep<T>>,
    number: u64,
    started: bool,
}

impl<T: Send> Reader<T, usize> for Playing<T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        // The clock starts in a batch of its own, so that every branch of a fork has it before any element.
        if !std::mem::replace(&mut self.started, true) {
            chunk.clock(Timestamp::EPOCH);
            // A script says for itself in which order a table and a stream arrive.
            chunk.batch.push_control_message(ControlMessage::CaughtUp);
            if self.number > 0 {
                chunk
                    .batch
                    .push_control_message(ControlMessage::Step(self.number));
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
            self.number += 1;
            chunk
                .batch
                .push_control_message(ControlMessage::Step(self.number));
        }
        Ok(Read::More)
    }

    fn rest(&self) -> usize {
        self.number as usize
    }
}
