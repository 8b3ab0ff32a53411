//! Side inputs: a collection that every worker sees whole, beside each element of another.

mod operator;
mod views;

use std::collections::HashMap;
use std::sync::Arc;

use crate::element::{Data, Element, Key};
use crate::error::{BoxError, Result};
use crate::graph::PCollection;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{BatchCodec, Kind, OperatorFactory, StateInfo, StepBody};
use crate::model::batch::AnyBatch;
use crate::operators::each_batch::EachBatch;
use crate::operators::reshuffle;
use operator::Beside;
pub use views::SideView;

/// A collection that is read as a `V`: an `Option`, a `Vec` or a `HashMap`. Clone it to use it in several steps.
///
/// An element sees the side input's window that holds the last instant of its own, or the earliest of several. It waits
/// in state until that is ready:
///
/// | The side input is | It is ready | Afterwards |
/// | --- | --- | --- |
/// | bounded | at its end | It never changes |
/// | a stream, in windows | when its watermark has passed the window | Late panes change it for later elements |
/// | a stream, in the global window | when its sources have caught up, and for a value when there is one | Each element sees it as it is then |
///
/// Every worker holds a copy. A window of it is kept until it is ready and the main input's watermark is the allowed
/// lateness beyond it. If the side input is in windows, an element of either input is too late once its own window has expired.
///
/// The side input's retractions are applied: of equal elements, one takes out the last that has its event time, or else
/// the latest. The main input's pass through, unless the side input can change.
#[must_use = "pass it to `map_with_side` or the like"]
pub struct SideInput<V: SideView>(PCollection<V::Item>);

impl<V: SideView> Clone for SideInput<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Data> PCollection<T> {
    /// The one element of each window, as a side input. If it can change, that is the one with the greatest event time,
    /// and of those the last. If it cannot, a second element fails the job.
    pub fn as_value(self) -> SideInput<Option<T>> {
        SideInput(self)
    }

    /// All the elements of each window, in no order, as a side input.
    pub fn as_list(self) -> SideInput<Vec<T>> {
        SideInput(self)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// The pairs of each window, as a side input. Each key's value is chosen as by [`as_value`](Self::as_value).
    pub fn as_map(self) -> SideInput<HashMap<K, V>> {
        SideInput(self)
    }
}

/// Sends every batch to all the receivers.
struct Broadcast(usize, fn(&AnyBatch) -> AnyBatch);

impl Operator for Broadcast {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        (1..self.0).for_each(|receiver| cx.emit(receiver, self.1(&batch)));
        cx.emit(0, batch);
        Ok(Flow::Ready)
    }
}

impl<T: Data> PCollection<T> {
    #[track_caller]
    fn beside<V: SideView, I>(
        self,
        name: &str,
        SideInput(side): SideInput<V>,
        expand: impl Fn(T, &V) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: Iterator<Item: Element> + Send + 'static,
    {
        let (side, expand) = (self.pipeline.own(side), Arc::new(expand));
        let router: OperatorFactory = Arc::new(|setup| {
            Ok(if setup.side == 0 {
                // A pane that waits in a checkpoint must be where its retraction goes, at any parallelism.
                let is_pinned =
                    setup.sides[0].has_several_panes() && setup.instance.attempt.is_durable;
                if is_pinned {
                    Box::new(EachBatch::new(Ok))
                } else {
                    reshuffle::round_robin::<T>(setup, true)
                }
            } else {
                Box::new(Broadcast(
                    setup.instance.count,
                    AnyBatch::clone_as::<V::Item>,
                ))
            })
        });
        let operator: OperatorFactory =
            Arc::new(move |setup| Ok(Box::new(Beside::<T, V, I>::new(setup, expand.clone()))));
        let mut draft = self.pipeline.builder();
        let step = draft.add(
            name,
            Kind::Side {
                is_list: V::FORM == "list",
            },
            vec![self.port, side.port],
            1,
            StepBody::Shuffled {
                router,
                operator,
                batch_codec: Some(BatchCodec::of::<T, V::Item>()),
            },
        );
        draft.steps[step].state = Some(StateInfo {
            kind: "side input",
            settings: vec![("form", V::FORM.into())],
            has_windows: true,
            shared_table: Some(2),
        });
        PCollection::at(&self.pipeline, step, 0)
    }

    /// As [`map`](Self::map), with a [side input](SideInput).
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let names = pipeline.create([(1, 'a'), (2, 'b')]).as_map();
    /// let named = pipeline.create([2, 3]).map_with_side(names, |id, names| names.get(&id).copied()).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(named.take_sorted(), [None, Some('b')]);
    /// ```
    #[track_caller]
    pub fn map_with_side<V: SideView, U: Element>(
        self,
        side: SideInput<V>,
        change: impl Fn(T, &V) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.beside("map_with_side", side, move |element, view| {
            Ok(std::iter::once(change(element, view)))
        })
    }

    /// As [`filter`](Self::filter), with a [side input](SideInput).
    #[track_caller]
    pub fn filter_with_side<V: SideView>(
        self,
        side: SideInput<V>,
        keep: impl Fn(&T, &V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.beside("filter_with_side", side, move |element, view| {
            Ok(keep(&element, view).then_some(element).into_iter())
        })
    }

    /// As [`try_flat_map`](Self::try_flat_map), with a [side input](SideInput).
    #[track_caller]
    pub fn try_flat_map_with_side<V: SideView, I>(
        self,
        side: SideInput<V>,
        expand: impl Fn(T, &V) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: IntoIterator<Item: Element, IntoIter: Send + 'static>,
    {
        self.beside("try_flat_map_with_side", side, move |element, view| {
            expand(element, view).map(I::into_iter)
        })
    }
}
