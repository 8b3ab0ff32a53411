//! The `flat_map` transform, which replaces each element with the items of an iterator.
//!
//! The output is emitted in batches of limited size, however many items an iterator yields.
//!
//! Elements move between steps in *batches*, which are like Beam's bundles. A batch's `columns`
//! hold the event time, window and pane of each element (or *row*), and the *control messages*,
//! such as watermarks, between the elements.

use std::sync::Arc;

use super::emitter::{Emitter, Outputs};
use crate::element::Element;
use crate::error::{BoxError, Result};
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, Mapping, PCollection, StepBody};
use crate::model::batch::{AnyBatch, Cursor};

/// The operator that expands each element. It returns to the runner whenever it has buffered
/// `batch_size` outputs, and continues in `resume`.
struct FlatMapOperator<T, I: Iterator, F> {
    expand: Arc<F>,
    /// The input batch, and the position up to which it has been processed.
    input: Cursor<T>,
    /// The remaining items of the element that was being expanded when the output batch filled up.
    unfinished: Option<I>,
    output: Emitter<I::Item>,
    batch_size: usize,
}

impl<T: Element, I, F> Operator for FlatMapOperator<T, I, F>
where
    I: Iterator<Item: Element> + Send,
    F: Fn(T) -> Result<I, BoxError> + Send + Sync,
{
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        while self.unfinished.is_some() || self.input.values.len() > 0 {
            let mut items = match self.unfinished.take() {
                Some(items) => items,
                None => {
                    self.output.set_current_row(self.input.row());
                    let Some(element) = self.input.values.next() else {
                        break;
                    };
                    (self.expand)(element)?
                }
            };
            while self.output.buffered() < self.batch_size
                && let Some(item) = items.next()
            {
                self.output.emit(item);
            }
            if self.output.buffered() == self.batch_size {
                self.unfinished = Some(items);
                break;
            }
        }
        // Control messages that follow a partly expanded element must wait for its remaining items.
        let finished_rows = if self.unfinished.is_some() {
            self.input.row() - 1
        } else {
            self.input.row()
        };
        let control_messages = self.input.take_control_messages(finished_rows);
        self.output
            .flush(&self.input.columns, control_messages, 0, cx);
        // `Flow::More` asks the runner to call `resume` again. `Flow::Ready` asks for new input.
        Ok(if self.unfinished.is_some() {
            Flow::More
        } else {
            Flow::Ready
        })
    }
}

impl<T: Element> PCollection<T> {
    /// Replaces each element with zero or more elements.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let below = pipeline.create([3]).flat_map(|n| 0..n).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(below.take(), [0, 1, 2]);
    /// ```
    ///
    /// The outputs keep the input element's event time, window and pane.
    #[track_caller]
    pub fn flat_map<I>(
        self,
        expand: impl Fn(T) -> I + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: IntoIterator<Item: Element, IntoIter: Send + 'static>,
    {
        let body = flat_map_body(move |element| Ok(expand(element).into_iter()));
        // `then` adds a step that reads this collection. `Mapping::Any` declares that the step
        // computes its results from the element alone.
        self.then("flat_map", Kind::Map(Mapping::Any), body)
    }

    /// Works like [`flat_map`](Self::flat_map) with a closure that can fail. An error fails the
    /// job.
    #[track_caller]
    pub fn try_flat_map<I, E>(
        self,
        expand: impl Fn(T) -> Result<I, E> + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: IntoIterator<Item: Element, IntoIter: Send + 'static>,
        E: Into<BoxError>,
    {
        let expand = move |element| expand(element).map(I::into_iter).map_err(E::into);
        self.then(
            "try_flat_map",
            Kind::Map(Mapping::Any),
            flat_map_body(expand),
        )
    }
}

/// Returns the body (the operator factory) of a step that runs a [`FlatMapOperator`]. The step is
/// *fused*: it runs on the same thread as the step before it, with no shuffle.
fn flat_map_body<T: Element, I>(
    expand: impl Fn(T) -> Result<I, BoxError> + Send + Sync + 'static,
) -> StepBody
where
    I: Iterator<Item: Element> + Send + 'static,
{
    let expand = Arc::new(expand);
    StepBody::Fused(Arc::new(move |setup| {
        Ok(Box::new(FlatMapOperator {
            expand: Arc::clone(&expand),
            input: Cursor::default(),
            unfinished: None,
            output: Emitter::new(),
            batch_size: setup.instance.tuning.batch_size,
        }))
    }))
}
