//! Replaces each element with an iterator's items, which leave in bounded batches however many they are.

use std::sync::Arc;

use super::emitter::{Emitter, Outputs};
use crate::element::Element;
use crate::error::{BoxError, Result};
use crate::graph::PCollection;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, Mapping, StepBody};
use crate::model::batch::{AnyBatch, Cursor};

struct FlatMap<T, I: Iterator, F> {
    expand: Arc<F>,
    input: Cursor<T>,
    /// The items that are left of the last element taken.
    rest: Option<I>,
    output: Emitter<I::Item>,
    batch_size: usize,
}

impl<T: Element, I, F> Operator for FlatMap<T, I, F>
where
    I: Iterator<Item: Element> + Send,
    F: Fn(T) -> Result<I, BoxError> + Send + Sync,
{
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        while self.rest.is_some() || self.input.values.len() > 0 {
            let mut items = match self.rest.take() {
                Some(items) => items,
                None => {
                    self.output.begin(self.input.row());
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
                self.rest = Some(items);
                break;
            }
        }
        let control_messages = self
            .input
            .take_marks(self.input.row() - usize::from(self.rest.is_some()));
        self.output
            .flush(&self.input.columns, control_messages, 0, cx);
        Ok(if self.rest.is_some() {
            Flow::More
        } else {
            Flow::Ready
        })
    }
}

impl<T: Element> PCollection<T> {
    /// Replaces each element with any number of others, which keep its time, window and pane.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let below = pipeline.create([3]).flat_map(|n| 0..n).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(below.take(), [0, 1, 2]);
    /// ```
    #[track_caller]
    pub fn flat_map<I>(
        self,
        expand: impl Fn(T) -> I + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: IntoIterator<Item: Element, IntoIter: Send + 'static>,
    {
        self.then(
            "flat_map",
            Kind::Map(Mapping::Any),
            body(move |element| Ok(expand(element).into_iter())),
        )
    }

    /// As [`flat_map`](Self::flat_map), where an error fails the job.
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
        self.then("try_flat_map", Kind::Map(Mapping::Any), body(expand))
    }
}

fn body<T: Element, I>(
    expand: impl Fn(T) -> Result<I, BoxError> + Send + Sync + 'static,
) -> StepBody
where
    I: Iterator<Item: Element> + Send + 'static,
{
    let expand = Arc::new(expand);
    StepBody::Fused(Arc::new(move |setup| {
        let (expand, batch_size) = (Arc::clone(&expand), setup.instance.tuning.batch_size);
        Ok(Box::new(FlatMap {
            expand,
            input: Cursor::default(),
            rest: None,
            output: Emitter::new(),
            batch_size,
        }))
    }))
}
