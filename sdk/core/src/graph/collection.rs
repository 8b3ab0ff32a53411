//! The typed handle to one output of a step. Most of its methods are in `transforms`, by topic.

use std::marker::PhantomData;
use std::sync::mpsc::Sender;

use crate::element::Element;
use crate::graph::Pipeline;
use crate::graph::{CollectionInfo, Kind, Port, StepBody};
use crate::model::batch::AnyBatch;

/// A bounded or unbounded collection of elements, each with an event time and a window.
///
/// A `PCollection` is a cheap handle. Its methods add steps to the pipeline, and nothing happens
/// until the pipeline runs. Clone the handle to feed several steps. The elements have no order.
#[must_use = "a collection that nothing reads fails validation; write it, or call `discard`"]
pub struct PCollection<T> {
    pub(crate) pipeline: Pipeline,
    pub(crate) port: Port,
    /// Set if the user has asked, with `with_too_late`, for the elements that arrive beyond the
    /// allowed lateness. When the next grouping or stateful step is added, it sends on this channel
    /// the port (step and output number) of its output for those elements.
    pub(crate) too_late: Option<Sender<Port>>,
    elements: PhantomData<fn() -> T>,
}

impl<T: Element + Clone> Clone for PCollection<T> {
    fn clone(&self) -> Self {
        // The collection may now have several consumers, so record how to copy its batches.
        self.pipeline.builder().steps[self.port.step].outputs[self.port.output] =
            Some(AnyBatch::clone_as::<T>);
        Self {
            too_late: self.too_late.clone(),
            ..Self::at(&self.pipeline, self.port.step, self.port.output)
        }
    }
}

impl<T> PCollection<T> {
    /// Returns a handle to the given output of the given step.
    pub(crate) fn at(pipeline: &Pipeline, step: usize, output: usize) -> Self {
        Self {
            pipeline: pipeline.clone(),
            port: Port { step, output },
            too_late: None,
            elements: PhantomData,
        }
    }

    /// Adds a step that reads this collection, and returns the step's index. `kind` says what the
    /// step does, for validation, and `body` builds the operators that run it.
    #[track_caller]
    pub(crate) fn add_step(&self, name: &str, kind: Kind, outputs: usize, body: StepBody) -> usize {
        self.pipeline
            .builder()
            .add(name, kind, vec![self.port], outputs, body)
    }

    /// Adds a step that reads this collection and has one output.
    #[track_caller]
    pub(crate) fn then<U>(self, name: &str, kind: Kind, body: StepBody) -> PCollection<U> {
        PCollection::at(&self.pipeline, self.add_step(name, kind, 1, body), 0)
    }

    /// Returns the pipeline that this collection belongs to.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// Returns the properties of this collection, such as its windowing and whether it is bounded,
    /// as inferred from the steps added so far.
    pub fn info(&self) -> CollectionInfo {
        self.pipeline.builder().info(self.port)
    }

    /// Names the step or composite transform that produced this collection. Errors, reports and
    /// checkpoints use the name.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// pipeline.create(["x"]).try_map(|text| text.parse::<u8>()).named("parse ids").discard();
    /// let error = pipeline.run(&RunOptions::default()).unwrap_err();
    /// assert!(error.to_string().starts_with("step `parse ids`"));
    /// ```
    pub fn named(self, name: impl Into<String>) -> Self {
        self.pipeline.builder().rename(self.port.step, name.into());
        self
    }
}
