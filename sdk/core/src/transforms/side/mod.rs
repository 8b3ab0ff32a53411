//! Side inputs. A *side input* is a collection that is broadcast to every worker, so that a closure
//! can read it while processing each element of another collection, the *main input*.
//!
//! A *router* is the operator on the sending side of a shuffle. It chooses which of the step's
//! parallel *instances*, also called *workers*, receive each batch (bundle) of elements. A
//! *retraction* is an element that cancels an equal, earlier element.

mod operator;
mod table;
mod views;

use std::collections::HashMap;
use std::sync::Arc;

use crate::element::{Data, Element, Key};
use crate::error::{BoxError, Result};
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{BatchCodec, Kind, OperatorFactory, PCollection, StateInfo, StepBody};
use crate::model::batch::AnyBatch;
use crate::operators::each_batch::EachBatch;
use crate::operators::reshuffle;
use operator::{MAIN_INPUT, SIDE_TABLE, SideInputOperator};
pub use table::Mapped;
pub use views::SideView;

/// A collection that a closure reads as a `V`: an `Option`, a `Vec` or a `HashMap`.
///
/// Create a side input with [`as_value`](PCollection::as_value), [`as_list`](PCollection::as_list)
/// or [`as_map`](PCollection::as_map), and pass it to a method such as
/// [`map_with_side`](PCollection::map_with_side). Clone it to use it in several steps.
///
/// # Windows
/// Each main element reads the side input window that contains the last instant of the element's
/// own window. If several side input windows contain that instant, the element reads the earliest.
/// The element waits in state until that window is ready:
///
/// | Side input | Ready | Afterwards |
/// | --- | --- | --- |
/// | Bounded | When it ends | It never changes |
/// | A windowed stream | When its watermark passes the window | Later elements see its late panes |
/// | A stream in the global window | When its sources catch up | Later elements see changes |
///
/// A source *catches up* when it has emitted all the input that existed when it was opened. With
/// `as_value`, a stream in the global window must also have a value before it is ready.
///
/// # State and lateness
/// Every worker holds a copy of the side input. A side input window is kept until it is ready and
/// the main input's watermark has passed that window's end plus the allowed lateness.
///
/// If the side input is windowed, an element of either input is too late once the element's own
/// window has expired, and is then dropped or fails the job, as the window's `too_late` setting
/// says.
///
/// # Retractions
/// Retractions in the side input are applied. If a retraction equals several elements, it removes
/// one of them: the last to arrive of those with the retraction's event time, or else the one with
/// the greatest event time.
///
/// Retractions in the main input pass through the closure. Such retractions are allowed only if the
/// side input cannot change.
#[must_use = "pass it to a method such as `map_with_side`"]
pub struct SideInput<V: SideView>(PCollection<V::Item>);

impl<V: SideView> Clone for SideInput<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Data> PCollection<T> {
    /// Turns the collection into a [side input](SideInput) with a single value per window.
    ///
    /// If a window of the side input can change after it is ready, or can have several panes, the
    /// value is the element with the greatest event time, and on a tie the last to arrive.
    /// Otherwise, a second element in a window fails the job.
    pub fn as_value(self) -> SideInput<Option<T>> {
        SideInput(self)
    }

    /// Turns the collection into a [side input](SideInput) that lists all elements of each window,
    /// in no particular order.
    pub fn as_list(self) -> SideInput<Vec<T>> {
        SideInput(self)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Turns the collection into a [side input](SideInput) with one map per window. Each key's
    /// value is chosen by the rules of [`as_value`](Self::as_value).
    pub fn as_map(self) -> SideInput<HashMap<K, V>> {
        SideInput(self)
    }
}

/// The router that sends every batch to all receivers.
struct BroadcastRouter {
    receivers: usize,
    /// The function that clones a type-erased batch of the side input's elements.
    clone_batch: fn(&AnyBatch) -> AnyBatch,
}

impl Operator for BroadcastRouter {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        for receiver in 1..self.receivers {
            cx.emit(receiver, (self.clone_batch)(&batch));
        }
        cx.emit(0, batch);
        Ok(Flow::Ready)
    }
}

/// Returns the factory for the routers of both inputs. The side input is broadcast, and each sender
/// of the main input sends all its elements to one instance.
fn router_factory<T: Data, V: SideView>() -> OperatorFactory {
    Arc::new(|setup| {
        // `setup.side` is the number of the input that this router routes.
        if setup.side != MAIN_INPUT {
            return Ok(Box::new(BroadcastRouter {
                receivers: setup.instance.count,
                clone_batch: AnyBatch::clone_as::<V::Item>,
            }));
        }
        // A pane of the main input may be stored in a checkpoint while it waits for the side input.
        // The pane's retraction must reach the same instance, even after a restore with a different
        // parallelism. Instance 0 keeps its waiting elements at any parallelism. So if the job has
        // checkpoints (`is_durable`), a main input with several panes per window goes entirely to
        // instance 0.
        if setup.input_infos[MAIN_INPUT].has_several_panes() && setup.instance.attempt.is_durable {
            // This operator passes each batch unchanged to receiver 0.
            return Ok(Box::new(EachBatch::new(Ok)));
        }
        // `true` keeps the order, by sending everything to one receiver.
        Ok(reshuffle::round_robin::<T>(setup, true))
    })
}

impl<T: Data> PCollection<T> {
    /// Adds a step that calls `expand` with each element and the side input's contents, and emits
    /// the results.
    #[track_caller]
    fn add_side_input_step<V: SideView, I>(
        self,
        name: &str,
        SideInput(side): SideInput<V>,
        expand: impl Fn(T, &V) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: Iterator<Item: Element> + Send + 'static,
    {
        let side = self.pipeline.check_same_pipeline(side);
        let expand = Arc::new(expand);
        let operator: OperatorFactory = Arc::new(move |setup| {
            Ok(Box::new(SideInputOperator::<T, V, I>::new(
                setup,
                expand.clone(),
            )))
        });
        let body = StepBody::Shuffled {
            router: router_factory::<T, V>(),
            operator,
            // The codec encodes the batches of either input that go to another process.
            batch_codec: Some(BatchCodec::of::<T, V::Item>()),
        };
        let kind = Kind::Side {
            // `FORM` names the kind of side input: "value", "list" or "map".
            is_list: V::FORM == "list",
            needs_order: false,
        };
        let mut builder = self.pipeline.builder();
        let step = builder.add(name, kind, vec![self.port, side.port], 1, body);
        // A restore checks that the form and the inputs' windows are unchanged. Every instance
        // restores the whole of `shared_table`, the part of the state that holds the side input.
        builder.steps[step].state = Some(StateInfo {
            kind: "side input",
            settings: vec![("form", V::FORM.into())],
            has_windows: true,
            shared_table: Some(SIDE_TABLE.into()),
        });
        PCollection::at(&self.pipeline, step, 0)
    }

    /// Works like [`map`](Self::map), but the closure also receives a [side input](SideInput).
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let names = pipeline.create([(1, 'a'), (2, 'b')]).as_map();
    /// let ids = pipeline.create([2, 3]);
    /// let named = ids.map_with_side(names, |id, names| names.get(&id).copied()).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(named.take_sorted(), [None, Some('b')]);
    /// ```
    #[track_caller]
    pub fn map_with_side<V: SideView, U: Element>(
        self,
        side: SideInput<V>,
        function: impl Fn(T, &V) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.add_side_input_step("map_with_side", side, move |element, view| {
            Ok(std::iter::once(function(element, view)))
        })
    }

    /// Works like [`filter`](Self::filter), but the closure also receives a
    /// [side input](SideInput).
    #[track_caller]
    pub fn filter_with_side<V: SideView>(
        self,
        side: SideInput<V>,
        keep: impl Fn(&T, &V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.add_side_input_step("filter_with_side", side, move |element, view| {
            Ok(keep(&element, view).then_some(element).into_iter())
        })
    }

    /// Works like [`try_flat_map`](Self::try_flat_map), but the closure also receives a
    /// [side input](SideInput).
    #[track_caller]
    pub fn try_flat_map_with_side<V: SideView, I>(
        self,
        side: SideInput<V>,
        expand: impl Fn(T, &V) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> PCollection<I::Item>
    where
        I: IntoIterator<Item: Element, IntoIter: Send + 'static>,
    {
        self.add_side_input_step("try_flat_map_with_side", side, move |element, view| {
            expand(element, view).map(I::into_iter)
        })
    }
}
