//! A test script with several inputs. A *script* lists what happens during a test, like Beam's
//! `TestStream`. Each of its *steps* is the arrival of an element, or an advance of a watermark or
//! of processing time.
//!
//! The whole script is a single source whose elements are the script's steps. Each input's
//! collection picks out the steps that belong to it. The steps of all inputs therefore reach a
//! transform in the order in which they were written.

use std::any::Any;
use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::{ScriptStep, TestStream};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::graph::{Kind, Mapping, PCollection, Pipeline};
use crate::model::batch::{Batch, ControlMessage, Cursor};
use crate::time::Timestamp;

/// An element of any type, so that one script can hold the elements of all its inputs.
trait AnyValue: Any + Debug + Send + Sync {}

impl<T: Any + Debug + Send + Sync> AnyValue for T {}

/// A step of a script, with the input that it belongs to.
#[derive(Clone, Debug)]
struct InputStep {
    /// The input's name, or `None` for a processing-time step, which applies to all inputs.
    input: Option<&'static str>,
    step: ScriptStep<Arc<dyn AnyValue>>,
}

/// One input of a [`Script`]. It has elements of type `T`, and its own watermark.
#[derive(Debug)]
pub struct Input<T> {
    name: &'static str,
    element_type: PhantomData<fn(T) -> T>,
}

impl<T> Input<T> {
    /// Creates an input. The name appears in the table of panes that `panes_of` returns to a test,
    /// and must be unique within a script.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            element_type: PhantomData,
        }
    }
}

impl<T> Clone for Input<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Input<T> {}

/// A test script like [`TestStream`], but with several inputs. Each input has its own watermark,
/// and all inputs share one processing time.
///
/// ```
/// use panewise::prelude::*;
/// use panewise::testing::{Input, Script};
///
/// let (shop, web) = (Input::named("shop"), Input::named("web"));
/// let script = Script::new()
///     .element(shop, 3, at("12:01"))
///     .watermark(shop, at("12:05"))
///     .element(web, 4, at("12:02")) // on time, because the watermark of `web` has not moved
///     .watermark(web, at("12:05"));
/// let transcript = script.panes_of(|inputs| {
///     let sales = inputs.get(shop).flatten_with(inputs.get(web));
///     sales.window_into(Window::fixed(mins(5))).sum_globally()
/// });
/// transcript.assert_net([7]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Script {
    steps: Vec<InputStep>,
    bounded: bool,
}

impl Script {
    /// Creates an empty script.
    pub fn new() -> Self {
        Self::default()
    }

    fn push(mut self, input: Option<&'static str>, step: ScriptStep<Arc<dyn AnyValue>>) -> Self {
        self.steps.push(InputStep { input, step });
        self
    }

    /// Appends the arrival of an element on `input`, with the given event time.
    pub fn element<T: Element + Debug + Sync>(
        self,
        input: Input<T>,
        value: T,
        time: Timestamp,
    ) -> Self {
        self.push(Some(input.name), ScriptStep::Element(Arc::new(value), time))
    }

    /// Appends a step that advances the watermark of `input` to `time`.
    pub fn watermark<T>(self, input: Input<T>, time: Timestamp) -> Self {
        self.push(Some(input.name), ScriptStep::Watermark(time))
    }

    /// Appends a step that advances processing time to `time`.
    pub fn clock(self, time: Timestamp) -> Self {
        self.push(None, ScriptStep::Clock(time))
    }

    /// Appends a step that advances processing time by `duration`.
    pub fn advance_clock(self, duration: Duration) -> Self {
        let processing_times = self
            .steps
            .iter()
            .filter_map(|InputStep { step, .. }| match step {
                ScriptStep::Clock(time) => Some(*time),
                _ => None,
            });
        let time = processing_times.fold(Timestamp::EPOCH, Timestamp::max) + duration;
        self.clock(time)
    }

    /// Makes all inputs bounded. Use this for a script that has only elements.
    pub fn bounded(self) -> Self {
        Self {
            bounded: true,
            ..self
        }
    }

    /// Returns each step with the name of its input, which is `None` for a processing-time step.
    /// Elements are returned as their `Debug` text.
    pub fn steps(&self) -> impl Iterator<Item = (Option<&'static str>, ScriptStep<String>)> {
        self.steps
            .iter()
            .map(|InputStep { input, step }| (*input, step.map(|value| format!("{value:?}"))))
    }

    /// Adds the script to a pipeline, and returns its inputs.
    ///
    /// Run the pipeline with a batch size of 1, so that elements move between transforms one at a
    /// time. Otherwise one input may overtake another.
    #[track_caller]
    pub fn read(&self, pipeline: &Pipeline) -> Inputs {
        // Every step, including a watermark advance, travels as an element. `play_steps` applies
        // the step's real time, so the event time here is a placeholder.
        let mut source: TestStream<InputStep> = self
            .steps
            .iter()
            .map(|step| ScriptStep::Element(step.clone(), Timestamp::EPOCH))
            .collect();
        if self.bounded {
            source = source.bounded();
        }
        Inputs(pipeline.read(source))
    }
}

/// The inputs of a [`Script`] that has been added to a pipeline.
pub struct Inputs(PCollection<InputStep>);

impl Inputs {
    /// Returns the collection of one input.
    #[track_caller]
    pub fn get<T: Element + Clone>(&self, input: Input<T>) -> PCollection<T> {
        let all_steps = self.0.clone();
        all_steps.each_batch(input.name, Kind::Map(Mapping::Any), move |batch| {
            play_steps(batch, input.name)
        })
    }
}

/// Converts a batch of script steps into the elements, watermarks and processing-time advances of
/// the named input.
fn play_steps<T: Element + Clone>(batch: Batch<InputStep>, input_name: &str) -> Result<Batch<T>> {
    let mut steps = Cursor::from(batch);
    let mut output = Batch::default();
    loop {
        while let Some(message) = steps.take_control_message() {
            output.push_control_message(message);
        }
        let Some(InputStep { input, step }) = steps.values.next() else {
            return Ok(output);
        };
        if input.is_some_and(|name| name != input_name) {
            continue;
        }
        match step {
            ScriptStep::Watermark(time) => {
                output.push_control_message(ControlMessage::Watermark(time))
            }
            ScriptStep::Clock(time) => output.push_control_message(ControlMessage::Clock(time)),
            ScriptStep::Element(value, time) => {
                // The type can differ only if another input has the same name.
                let Some(value) = (&*value as &dyn Any).downcast_ref::<T>() else {
                    return Err(Error::failed("two inputs of the script have this name")
                        .help("give each input a different name"));
                };
                output.values.push(value.clone());
                output.columns.times.push(time);
            }
        }
    }
}
