//! The user's handle to a graph under construction.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Graph;
use super::builder::GraphBuilder;
use crate::checkpoint::StateRevision;
use crate::error::Result;
use crate::metrics::{Counter, Distribution, Gauge};

/// A graph of steps from sources to sinks.
///
/// Building a pipeline does no work and returns no errors. `run` reports every validation error
/// before it processes data, each with the line of source code that added the faulty step. Clones
/// are handles to the same graph.
///
/// ```
/// # use panewise::prelude::*;
/// let pipeline = Pipeline::new();
/// let total = pipeline.create(1..=100).sum_globally().collect();
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(total.take(), [5050]);
/// # Ok::<(), BoxError>(())
/// ```
#[derive(Clone, Default)]
pub struct Pipeline(Arc<Mutex<GraphBuilder>>);

impl Pipeline {
    /// Creates a pipeline without steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Validates the steps added so far, and returns the graph that a runner executes.
    pub fn graph(&self) -> Result<Graph> {
        self.builder().finish()
    }

    /// Calls `add`, and uses `place`, such as `job.yaml:7`, as the source location of the added
    /// steps in errors and reports. This method is for programs that build a pipeline from a text,
    /// such as a job file (a pipeline written in YAML).
    pub fn at_location<R>(&self, place: impl Into<String>, add: impl FnOnce() -> R) -> R {
        let outer = self.builder().place.replace(place.into());
        let added = add();
        self.builder().place = outer;
        added
    }

    /// Calls `add`, and declares that `text` fully defines the added steps, as the text of a step
    /// does in a job file (a pipeline written in YAML).
    ///
    /// When a finished job is run again, the runner checks whether the job has changed. For these
    /// steps, that check compares `text` instead of the program's executable.
    pub fn described_by<R>(&self, text: &str, add: impl FnOnce() -> R) -> R {
        let outer = self
            .builder()
            .description
            .replace(xxhash_rust::xxh3::xxh3_64(text.as_bytes()));
        let added = add();
        self.builder().description = outer;
        added
    }

    /// Returns the counter with this name, which the job's report shows.
    pub fn counter(&self, name: &str) -> Counter {
        self.builder().metrics.counter(name)
    }

    /// Returns the gauge with this name, which the job's report shows.
    pub fn gauge(&self, name: &str) -> Gauge {
        self.builder().metrics.gauge(name)
    }

    /// Returns the distribution with this name, which the job's report shows.
    pub fn distribution(&self, name: &str) -> Distribution {
        self.builder().metrics.distribution(name)
    }

    /// Returns a handle to the job's state revision: the version of the rules by which steps derive
    /// keys and stored values, as of the job's first start. If a later release of Panewise computes
    /// a step's keys differently, the step reads the revision to keep computing keys that match its
    /// old state.
    pub fn state_revision(&self) -> StateRevision {
        self.builder().state_revision.clone()
    }

    /// Locks and returns the graph builder.
    pub(crate) fn builder(&self) -> MutexGuard<'_, GraphBuilder> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether `other` is a handle to the same graph.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Nests new steps in a composite transform called `name`, until the returned guard is dropped.
    #[track_caller]
    pub(crate) fn nest(&self, name: &str) -> CompositeGuard {
        self.builder().enter(name);
        CompositeGuard(self.clone())
    }

    /// Nests new steps in the composite transform that contains `step`, until the returned guard is
    /// dropped.
    pub(crate) fn reenter(&self, step: usize) -> CompositeGuard {
        self.builder().reenter(step);
        CompositeGuard(self.clone())
    }
}

/// A guard that ends the current composite when it is dropped. A composite is a named transform
/// that expands into several steps.
pub(crate) struct CompositeGuard(Pipeline);

impl Drop for CompositeGuard {
    fn drop(&mut self) {
        self.0.builder().leave();
    }
}
