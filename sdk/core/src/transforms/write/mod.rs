//! The method that adds a sink to a pipeline, and the sinks that hand elements to the host program.

mod collected;
mod memory;
mod view;

use std::fmt;
use std::sync::Arc;

use crate::checkpoint::{Guarantee, Reject};
use crate::connector::sink::{Delivery, Publish, Sink};
use crate::element::Element;
use crate::graph::{Kind, OperatorFactory, PCollection, Pipeline, StepBody};
use crate::operators::sink::{AtMostOnceSink, SinkOperator};

pub use collected::{Collected, Recorded};
pub use memory::OutputStream;
pub use view::View;

/// The step that [`write`](PCollection::write) has added.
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

    /// The records that the sink cannot write, or that its server rejects, each with the cause. Without this, the first such
    /// record fails the job. The other records keep the sink's guarantee.
    ///
    /// A server may reject a record only when a checkpoint is committed, or after the last. So only element-wise steps and
    /// sinks may follow, and a crash during that commit can report the record again.
    ///
    /// ```no_run
    /// # use panewise::prelude::*;
    /// # let (orders, table) = (Pipeline::new().create([7]), Jsonl::new("orders.jsonl"));
    /// orders.write(table).rejects().write(Csv::new("rejects").parts());
    /// ```
    pub fn rejects(self) -> PCollection<Reject> {
        self.pipeline.builder().steps[self.step].outputs = vec![None];
        PCollection::at(&self.pipeline, self.step, 0)
    }

    /// Asks this sink for another guarantee than the job's.
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        if let Kind::Sink(info) = &mut self.pipeline.builder().steps[self.step].kind {
            info.guarantee = Some(guarantee);
        }
        self
    }
}

impl Pipeline {
    /// Calls `add`, and returns its result with the step of each sink that it has added. It is for a program that builds its
    /// pipeline from a description.
    pub fn sinks_added_by<R>(&self, add: impl FnOnce() -> R) -> (R, Vec<Written>) {
        let first = self.builder().steps.len();
        let result = add();
        let draft = self.builder();
        let sinks = (first..draft.steps.len())
            .filter(|&step| matches!(draft.steps[step].kind, Kind::Sink(_)));
        (
            result,
            sinks
                .map(|step| Written {
                    pipeline: self.clone(),
                    step,
                })
                .collect(),
        )
    }
}

impl<T: Element> PCollection<T> {
    #[track_caller]
    pub(crate) fn write_as(self, name: &str, sink: impl Sink<T>) -> Written {
        let (info, sink): (_, Arc<dyn Sink<T>>) = (sink.info(), Arc::new(sink));
        let publish: Arc<dyn Publish> = sink.clone();
        let factory: OperatorFactory = Arc::new(move |setup| {
            let (attempt, info) = (
                &setup.instance.attempt,
                setup.sink.cloned().unwrap_or_default(),
            );
            let (sink, aim) = (Arc::clone(&sink), info.aim(attempt.guarantee));
            Ok(
                if aim == Guarantee::AtMostOnce && attempt.is_durable && !info.discards {
                    Box::new(AtMostOnceSink::new(
                        SinkOperator::new(sink, &setup.instance, true),
                        setup.instance.tuning.batch_size,
                        attempt.remote.is_some(),
                    ))
                } else {
                    Box::new(SinkOperator::new(
                        sink,
                        &setup.instance,
                        aim != Guarantee::ExactlyOnce && info.delivery == Delivery::Staged,
                    ))
                },
            )
        });
        Written {
            step: self.add_step(name, Kind::Sink(info), 0, StepBody::Sink(factory, publish)),
            pipeline: self.pipeline,
        }
    }

    /// Sends the elements to a sink.
    #[track_caller]
    pub fn write(self, sink: impl Sink<T>) -> Written {
        self.write_as("write", sink)
    }
}
