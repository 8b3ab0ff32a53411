//! The typed handle on one step's output. Its methods are in `transforms`, by topic.

use std::marker::PhantomData;
use std::sync::mpsc::Sender;

use crate::element::Element;
use crate::graph::Pipeline;
use crate::graph::{CollectionInfo, Kind, Port, StepBody};
use crate::model::batch::AnyBatch;

/// A bounded or unbounded collection of elements, each with an event time and a window.
///
/// It is a cheap handle: its methods add steps to the pipeline, and nothing happens until that runs. Clone
/// it to feed several steps. The elements have no order.
#[must_use = "a collection that nothing reads is refused; write it, or call `discard`"]
pub struct PCollection<T> {
    pub(crate) pipeline: Pipeline,
    pub(crate) port: Port,
    /// Where a grouping of this collection hands over its too-late elements, if they are wanted.
    pub(crate) too_late: Option<Sender<Port>>,
    elements: PhantomData<fn() -> T>,
}

impl<T: Element + Clone> Clone for PCollection<T> {
    fn clone(&self) -> Self {
        self.pipeline.builder().steps[self.port.step].outputs[self.port.output] =
            Some(AnyBatch::clone_as::<T>);
        Self {
            too_late: self.too_late.clone(),
            ..Self::at(&self.pipeline, self.port.step, self.port.output)
        }
    }
}

impl<T> PCollection<T> {
    pub(crate) fn at(pipeline: &Pipeline, step: usize, output: usize) -> Self {
        Self {
            pipeline: pipeline.clone(),
            port: Port { step, output },
            too_late: None,
            elements: PhantomData,
        }
    }

    /// Adds a step that reads this collection, and returns its position.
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

    /// The pipeline that it belongs to.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// What is known about it from the steps so far.
    pub fn shape(&self) -> CollectionInfo {
        self.pipeline.builder().shape(self.port)
    }

    /// Names the step or composite that produced it. Errors, reports and checkpoints use the name.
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
