//! The method that adds a sink to a pipeline, and the sinks that pass elements to the application
//! that embeds the job.

mod collected;
mod for_each;
mod output_stream;
mod view;

use std::fmt;
use std::sync::Arc;

use crate::checkpoint::{Guarantee, Reject};
use crate::connector::sink::{Delivery, Publish, Sink};
use crate::element::Element;
use crate::graph::{Kind, OperatorFactory, PCollection, Pipeline, StepBody};
use crate::operators::sink::{AtMostOnceSink, SinkOperator};

pub use collected::{Collected, Recorded};
pub use output_stream::OutputStream;
pub use view::View;

/// A handle to a sink step, from [`PCollection::write`]. Use it to configure the step.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let alerts = Pipeline::new().create(["fire"]);
/// alerts.write(Text::new("alerts").parts()).named("alerts").guarantee(Guarantee::AtLeastOnce);
/// ```
pub struct Written {
    pipeline: Pipeline,
    step: usize,
}

impl fmt::Debug for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Written")
            .field("step", &self.step)
            .finish_non_exhaustive()
    }
}

impl Written {
    /// Names the step. Errors, reports and checkpoints use the name.
    pub fn named(self, name: impl Into<String>) -> Self {
        self.pipeline.builder().rename(self.step, name.into());
        self
    }

    /// Returns the sink's rejects (dead letters): the records that the sink cannot write or that
    /// its server reports as invalid, each with the cause.
    ///
    /// ```no_run
    /// # use panewise::prelude::*;
    /// # let orders = Pipeline::new().create([7]);
    /// # let table = Jsonl::new("orders.jsonl");
    /// orders.write(table).rejects().write(Csv::new("rejects").parts());
    /// ```
    ///
    /// If you do not call this method, the first such record fails the job. The sink's delivery
    /// guarantee still holds for all other records.
    ///
    /// A server may reject a record as late as the commit of a checkpoint, including the job's
    /// final commit. For that reason, only element-wise steps and sinks may read the rejects, and a
    /// crash during a commit can report the same record twice.
    pub fn rejects(self) -> PCollection<Reject> {
        // A sink step has no outputs by default. Give it one output for the rejects. `None` means
        // that the output has no function for copying its batches yet, which it needs only for
        // several consumers.
        self.pipeline.builder().steps[self.step].outputs = vec![None];
        PCollection::at(&self.pipeline, self.step, 0)
    }

    /// Sets the delivery guarantee of this sink, overriding the job's guarantee.
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        if let Kind::Sink(info) = &mut self.pipeline.builder().steps[self.step].kind {
            info.guarantee = Some(guarantee);
        }
        self
    }
}

impl Pipeline {
    /// Calls `add`, and returns its result together with a handle to each sink that `add` added to
    /// the pipeline.
    ///
    /// This method is for programs that build a pipeline from a description, such as a job file (a
    /// pipeline written in YAML).
    pub fn sinks_added_by<R>(&self, add: impl FnOnce() -> R) -> (R, Vec<Written>) {
        let first_new_step = self.builder().steps.len();
        let result = add();
        let builder = self.builder();
        let sinks = (first_new_step..builder.steps.len())
            .filter(|&step| matches!(builder.steps[step].kind, Kind::Sink(_)))
            .map(|step| Written {
                pipeline: self.clone(),
                step,
            })
            .collect();
        (result, sinks)
    }
}

/// Returns the factory for a sink's operators. The delivery guarantee decides which operator runs.
fn operator_factory<T: Element>(sink: Arc<dyn Sink<T>>) -> OperatorFactory {
    Arc::new(move |setup| {
        let sink = Arc::clone(&sink);
        let instance = &setup.instance;
        let info = setup.sink.cloned().unwrap_or_default();
        let guarantee = info.effective_guarantee(instance.attempt.guarantee);
        // `is_durable` means that the job has checkpoints, and `discards` that the sink drops its
        // input.
        if guarantee == Guarantee::AtMostOnce && instance.attempt.is_durable && !info.discards {
            // `AtMostOnceSink` holds each batch back until a checkpoint has completed, so that no
            // restore repeats the batch. `true` makes the writer commit its own output, like
            // `commits_itself` below.
            let inner = SinkOperator::new(sink, instance, true);
            let is_on_cluster = instance.attempt.remote.is_some();
            return Ok(Box::new(AtMostOnceSink::new(
                inner,
                instance.tuning.batch_size,
                is_on_cluster,
            )));
        }
        // Without exactly-once, a writer commits its staged output (written but not yet visible)
        // itself, instead of waiting for a checkpoint to complete.
        let commits_itself =
            guarantee != Guarantee::ExactlyOnce && info.delivery == Delivery::Staged;
        Ok(Box::new(SinkOperator::new(sink, instance, commits_itself)))
    })
}

impl<T: Element> PCollection<T> {
    /// Adds a sink step with the given name.
    #[track_caller]
    fn write_as(self, name: &str, sink: impl Sink<T>) -> Written {
        let kind = Kind::Sink(sink.info());
        let sink: Arc<dyn Sink<T>> = Arc::new(sink);
        let publish: Arc<dyn Publish> = sink.clone();
        let step = self.add_step(
            name,
            kind,
            0,
            StepBody::Sink(operator_factory(sink), publish),
        );
        Written {
            pipeline: self.pipeline,
            step,
        }
    }

    /// Writes the elements to a sink.
    #[track_caller]
    pub fn write(self, sink: impl Sink<T>) -> Written {
        self.write_as("write", sink)
    }
}
