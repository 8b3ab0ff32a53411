//! A test script with several inputs.
//!
//! It is one source of steps, from which each input picks its own. So the steps of all inputs reach a
//! transform in the order in which they are written.

use std::any::Any;
use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::{ScriptStep, TestStream};
use crate::element::Element;
use crate::error::Error;
use crate::graph::PCollection;
use crate::graph::Pipeline;
use crate::graph::{Kind, Mapping};
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::time::Timestamp;

trait Value: Any + Debug + Send + Sync {}

impl<T: Any + Debug + Send + Sync> Value for T {}

/// A step, with the name of its input unless it moves the clock.
type Event = (Option<&'static str>, ScriptStep<Arc<dyn Value>>);

/// One input of a [`Script`], which has elements of type `T` and a watermark of its own.
#[derive(Debug)]
pub struct Input<T>(&'static str, PhantomData<fn(T) -> T>);

impl<T> Input<T> {
    /// An input under a name, which transcripts show. Each input of a script needs its own.
    pub const fn named(name: &'static str) -> Self {
        Self(name, PhantomData)
    }
}

impl<T> Clone for Input<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Input<T> {}

/// As a [`TestStream`], for several inputs that share one clock.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::testing::{Input, Script};
///
/// let (shop, web) = (Input::named("shop"), Input::named("web"));
/// let script = Script::new()
///     .element(shop, 3, at("12:01"))
///     .watermark(shop, at("12:05"))
///     .element(web, 4, at("12:02")) // on time, since its own watermark has not moved
///     .watermark(web, at("12:05"));
/// let transcript = script.panes_of(|inputs| {
///     inputs.get(shop).flatten_with(inputs.get(web)).window_into(Window::fixed(mins(5))).sum_globally()
/// });
/// transcript.assert_net([7]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Script {
    events: Vec<Event>,
    bounded: bool,
}

impl Script {
    /// A script without steps.
    pub fn new() -> Self {
        Self::default()
    }

    fn push(mut self, input: Option<&'static str>, step: ScriptStep<Arc<dyn Value>>) -> Self {
        self.events.push((input, step));
        self
    }

    /// An element with this event time arrives on an input.
    pub fn element<T: Element + Debug + Sync>(
        self,
        input: Input<T>,
        value: T,
        time: Timestamp,
    ) -> Self {
        self.push(Some(input.0), ScriptStep::Element(Arc::new(value), time))
    }

    /// The watermark of an input rises to `time`.
    pub fn watermark<T>(self, input: Input<T>, time: Timestamp) -> Self {
        self.push(Some(input.0), ScriptStep::Watermark(time))
    }

    /// The clock rises to `time`.
    pub fn clock(self, time: Timestamp) -> Self {
        self.push(None, ScriptStep::Clock(time))
    }

    /// The clock rises by `duration`.
    pub fn advance_clock(self, duration: Duration) -> Self {
        let clocks = self.events.iter().filter_map(|(_, step)| match step {
            ScriptStep::Clock(time) => Some(*time),
            _ => None,
        });
        let time = clocks.fold(Timestamp::EPOCH, Timestamp::max) + duration;
        self.clock(time)
    }

    /// Plays it as a batch, for a script that has only elements.
    pub fn bounded(self) -> Self {
        Self {
            bounded: true,
            ..self
        }
    }

    /// Each step with the name of its input, and with elements as their `Debug` text.
    pub fn steps(&self) -> impl Iterator<Item = (Option<&'static str>, ScriptStep<String>)> {
        self.events
            .iter()
            .map(|(input, step)| (*input, step.map(|value| format!("{value:?}"))))
    }

    /// Adds the script to a pipeline. Run that with a batch size of 1, or inputs may overtake each other.
    #[track_caller]
    pub fn read(&self, pipeline: &Pipeline) -> Inputs {
        let events = self
            .events
            .iter()
            .map(|event| ScriptStep::Element(event.clone(), Timestamp::EPOCH));
        let events = TestStream::from_iter(events);
        Inputs(pipeline.read(if self.bounded {
            events.bounded()
        } else {
            events
        }))
    }
}

/// The inputs of a [`Script`] in one pipeline.
pub struct Inputs(PCollection<Event>);

impl Inputs {
    /// The collection of one input.
    #[track_caller]
    pub fn get<T: Element + Clone>(&self, input: Input<T>) -> PCollection<T> {
        self.0
            .clone()
            .each_batch(input.0, Kind::Map(Mapping::Any), move |batch| {
                let (mut events, mut output) = (Cursor::from(batch), Batch::default());
                loop {
                    while let Some(mark) = events.take_mark() {
                        output.push_control_message(mark);
                    }
                    match events.values.next() {
                        None => return Ok(output),
                        Some((name, _)) if name.is_some_and(|name| name != input.0) => {}
                        Some((_, ScriptStep::Watermark(time))) => {
                            output.push_control_message(ControlMessage::Watermark(time))
                        }
                        Some((_, ScriptStep::Clock(time))) => {
                            output.push_control_message(ControlMessage::Clock(time))
                        }
                        Some((_, ScriptStep::Element(value, time))) => {
                            let clash = || {
                                Error::failed("two inputs of the script have this name")
                                    .help("give each its own")
                            };
                            output.values.push(
                                (&*value as &dyn Any)
                                    .downcast_ref::<T>()
                                    .ok_or_else(clash)?
                                    .clone(),
                            );
                            output.columns.times.push(time);
                        }
                    }
                }
            })
    }
}
