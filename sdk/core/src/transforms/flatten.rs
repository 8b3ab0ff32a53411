//! The `flatten` transform: the union of several collections.
//!
//! Flattening does not shuffle. Instead, the flatten and the steps that follow it, up to the next
//! shuffle, are copied into each stage that has one of the inputs. Each copy of the flatten
//! operator merges the watermarks and other control messages of the inputs in its own stage. The
//! next shuffle merges the control messages of the different stages.
//!
//! A *stage* is the chain of steps between two shuffles, which run on one thread. A *control
//! message* is a signal, such as a watermark, that travels between the elements of a batch
//! (bundle).

use std::sync::Arc;

use crate::element::Element;
use crate::error::Result;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, PCollection, Pipeline, StepBody};
use crate::model::batch::{AnyBatch, ControlMessage};
use crate::operators::watermark_merger::WatermarkMerger;
use crate::time::Timestamp;

/// The operator that forwards the batches of all inputs and merges their control messages.
struct FlattenOperator {
    /// Combines the inputs' control messages, for example into the minimum of their watermarks. It
    /// drops `Settled` messages.
    merger: WatermarkMerger,
    /// The number of [`ControlMessage::Settled`] messages received on each input. That message
    /// marks the end of the output of a trigger firing. Several inputs can carry output of the same
    /// firing, so the message is forwarded only when every input has delivered it.
    settled_counts: Vec<usize>,
}

impl FlattenOperator {
    /// Replaces the control messages of one input's batch with those of the merged output.
    fn merge_control_messages(&mut self, input: usize, batch: &mut AnyBatch, now: Timestamp) {
        let element_count = batch.len();
        let messages = &mut batch.columns.control_messages;
        let settled_before = self.settled_counts.iter().copied().min();
        self.settled_counts[input] += messages
            .iter()
            .filter(|(_, message)| *message == ControlMessage::Settled)
            .count();
        let settled_after = self.settled_counts.iter().copied().min();
        self.merger.merge(input, messages, now);
        if settled_after > settled_before {
            // Insert the message directly after the batch's last element.
            let index = messages.partition_point(|&(row, _)| row < element_count);
            messages.insert(index, (element_count, ControlMessage::Settled));
        }
    }
}

impl Operator for FlattenOperator {
    fn push(&mut self, input: usize, mut batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        let has_several_inputs = self.settled_counts.len() > 1;
        if has_several_inputs {
            self.merge_control_messages(input, &mut batch, cx.now);
        }
        cx.emit(0, batch);
        self.resume(cx)
    }

    /// Emits a new watermark, if the merger has stopped waiting for an idle input, which is an
    /// input that has no elements for now.
    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        cx.emit(0, AnyBatch::of_control_messages(self.merger.tick(cx.now)));
        Ok(Flow::Ready)
    }

    /// Returns the time at which the runner calls `resume` even without input.
    fn deadline(&self) -> Option<Timestamp> {
        self.merger.deadline()
    }
}

impl Pipeline {
    /// Merges several collections into one collection that has all their elements.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let parts = [pipeline.create([1, 2]), pipeline.create([3]), pipeline.create([4])];
    /// let total = pipeline.flatten(parts).sum_globally().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(total.take(), [10]);
    /// ```
    ///
    /// The output watermark is the minimum of the input watermarks. If the inputs differ in any
    /// window settings, set those settings again with `window_into` before the next step that
    /// groups by key and window.
    #[track_caller]
    pub fn flatten<T: Element>(
        &self,
        collections: impl IntoIterator<Item = PCollection<T>>,
    ) -> PCollection<T> {
        // `foreign` gets the collections that belong to another pipeline.
        let (inputs, foreign): (Vec<_>, Vec<_>) = collections
            .into_iter()
            .partition(|other| self.is(&other.pipeline));
        if inputs.is_empty() && foreign.is_empty() {
            return self.create([]);
        }
        let body = StepBody::Fused(Arc::new(|setup| {
            Ok(Box::new(FlattenOperator {
                // `setup.inputs` is the number of inputs in this stage. `idle_after` is the time
                // without elements after which a source stops holding the watermark back.
                merger: WatermarkMerger::new(setup.inputs, setup.input.idle_after),
                settled_counts: vec![0; setup.inputs],
            }))
        }));
        let mut builder = self.builder();
        let step = builder.add(
            "flatten",
            Kind::Flatten,
            inputs.iter().map(|input| input.port).collect(),
            1,
            body,
        );
        if !foreign.is_empty() {
            builder.add_validation_error(
                step,
                "foreign_collection",
                "one of the inputs belongs to another pipeline",
                "build all the collections from the same `Pipeline`",
            );
        }
        PCollection::at(self, step, 0)
    }

    /// Returns `collection` if it belongs to this pipeline. Otherwise records a validation error,
    /// and returns a placeholder that does belong to this pipeline.
    #[track_caller]
    pub(super) fn check_same_pipeline<T: Element>(
        &self,
        collection: PCollection<T>,
    ) -> PCollection<T> {
        if self.is(&collection.pipeline) {
            collection
        } else {
            // `flatten` reports the foreign collection.
            self.flatten([collection])
        }
    }
}

impl<T: Element> PCollection<T> {
    /// Merges this collection with another. See [`Pipeline::flatten`].
    #[track_caller]
    pub fn flatten_with(self, other: Self) -> Self {
        self.pipeline.clone().flatten([self, other])
    }
}
