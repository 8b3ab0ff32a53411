//! The union of several collections.
//!
//! It moves nothing: the steps that follow run beside each input. Only inputs that meet within one stage
//! need this operator to merge their marks; across stages the next shuffle does that.

use std::sync::Arc;

use crate::element::Element;
use crate::error::Result;
use crate::graph::PCollection;
use crate::graph::Pipeline;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, StepBody};
use crate::model::batch::{AnyBatch, ControlMessage};
use crate::operators::watermark_merger::WatermarkMerger;
use crate::time::Timestamp;

struct Flatten {
    merger: WatermarkMerger,
    /// How many [`ControlMessage::Settled`] each input has passed. A firing is whole once all have passed its mark.
    settled: Vec<usize>,
}

impl Operator for Flatten {
    fn push(&mut self, input: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if self.settled.len() > 1 {
            let (end, control_messages) = (batch.len(), &mut batch.columns.control_messages);
            let before = self.settled.iter().copied().min();
            self.settled[input] += control_messages
                .iter()
                .filter(|(_, mark)| *mark == ControlMessage::Settled)
                .count();
            self.merger.merge(input, control_messages, cx.now);
            if self.settled.iter().copied().min() > before {
                control_messages.insert(
                    control_messages.partition_point(|&(at, _)| at < end),
                    (end, ControlMessage::Settled),
                );
            }
        }
        cx.emit(0, batch);
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        cx.emit(0, AnyBatch::of_control_messages(self.merger.tick(cx.now)));
        Ok(Flow::Ready)
    }

    fn deadline(&self) -> Option<Timestamp> {
        self.merger.deadline()
    }
}

impl Pipeline {
    /// One collection with the elements of all. Its watermark is the least of theirs.
    ///
    /// Before a grouping, any window settings in which they differ must be restated.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let parts = [pipeline.create([1, 2]), pipeline.create([3]), pipeline.create([4])];
    /// let total = pipeline.flatten(parts).sum_globally().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(total.take(), [10]);
    /// ```
    #[track_caller]
    pub fn flatten<T: Element>(
        &self,
        collections: impl IntoIterator<Item = PCollection<T>>,
    ) -> PCollection<T> {
        let (ours, foreign): (Vec<_>, Vec<_>) = collections
            .into_iter()
            .partition(|other| self.is(&other.pipeline));
        if ours.is_empty() && foreign.is_empty() {
            return self.create([]);
        }
        let body = StepBody::Fused(Arc::new(|setup| {
            Ok(Box::new(Flatten {
                merger: WatermarkMerger::new(setup.inputs, setup.input.idle_after),
                settled: vec![0; setup.inputs],
            }))
        }));
        let mut draft = self.builder();
        let step = draft.add(
            "flatten",
            Kind::Flatten,
            ours.iter().map(|input| input.port).collect(),
            1,
            body,
        );
        if !foreign.is_empty() {
            draft.refuse(
                step,
                "foreign_collection",
                "one of its inputs belongs to another pipeline",
                "build all the collections from the same `Pipeline`",
            );
        }
        PCollection::at(self, step, 0)
    }
}

impl Pipeline {
    /// The collection, as an input for a step of this pipeline, which is refused if it belongs to another.
    #[track_caller]
    pub(crate) fn own<T: Element>(&self, collection: PCollection<T>) -> PCollection<T> {
        if self.is(&collection.pipeline) {
            collection
        } else {
            self.flatten([collection])
        }
    }
}

impl<T: Element> PCollection<T> {
    /// The elements of both collections. See [`Pipeline::flatten`].
    #[track_caller]
    pub fn flatten_with(self, other: Self) -> Self {
        self.pipeline.clone().flatten([self, other])
    }
}
