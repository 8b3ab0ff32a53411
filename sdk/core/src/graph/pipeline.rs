//! The handle on a graph under construction.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Graph;
use super::builder::GraphBuilder;
use crate::error::Result;
use crate::metrics::{Counter, Distribution, Gauge};

/// A graph of steps from sources to sinks.
///
/// Building it does no work and returns no errors. Running it first reports every reason to refuse it,
/// each with the line that added the step. Clones are handles on the same graph.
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
    /// A pipeline without steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Validates the pipeline as it stands, and returns it as a runner sees it.
    pub fn graph(&self) -> Result<Graph> {
        self.builder().finish()
    }

    /// Has errors and reports give `place`, such as `job.yaml:7`, for the steps that `add` adds. It is for a program that builds
    /// its pipeline from a description.
    pub fn at_place<R>(&self, place: impl Into<String>, add: impl FnOnce() -> R) -> R {
        let outer = self.builder().place.replace(place.into());
        let added = add();
        self.builder().place = outer;
        added
    }

    /// Says that `text` is all that defines the steps that `add` adds, as a step of a job file does. A finished job that is run
    /// again is then compared by that text, and not by its executable.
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

    pub(crate) fn builder(&self) -> MutexGuard<'_, GraphBuilder> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Nests the steps that are added under `name`, for as long as the result lives.
    #[track_caller]
    pub(crate) fn nest(&self, name: &str) -> Nesting {
        self.builder().enter(name);
        Nesting(self.clone())
    }

    /// The same, in the composite that holds a step.
    pub(crate) fn reenter(&self, step: usize) -> Nesting {
        self.builder().reenter(step);
        Nesting(self.clone())
    }
}

pub(crate) struct Nesting(Pipeline);

impl Drop for Nesting {
    fn drop(&mut self) {
        self.0.builder().leave();
    }
}
