//! User-defined state and timers for each key and window, like a stateful `DoFn` in Beam or a
//! `KeyedProcessFunction` in Flink. Start with [`PCollection::stateful`].
//!
//! The user's closures run inside a keyed function. A *keyed function* (`KeyedFn`) is the SDK's
//! internal form of a stateful `DoFn`. It is called with a `key_context`, the context of one key
//! and window: `key_context.state` is a small state value, `key_context.rows` is a sorted map for
//! state that may be large, and `key_context.call` gives access to times, timers and the output. A
//! call returns `Ok(None)` when it has no work left.

mod collections;
mod context;
mod row;

use std::panic::Location;
use std::time::Duration;

use crate::element::{Data, Element, Key};
use crate::error::{BoxError, Error};
use crate::graph::PCollection;
pub use crate::operators::keyed::MAX_TIMERS;
use crate::operators::keyed::{
    CallResult, KeyedContext, KeyedFn, KeyedSpec, Order, StateTtl, TimeDomain,
};
pub use collections::{Bag, StateMap};
pub use context::StateContext;
use row::{RowKey, RowValue};

/// A user closure that receives the state `S`, one argument and the context.
type Callback<K, S, Argument, O> = Box<
    dyn Fn(&mut S, Argument, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError> + Send + Sync,
>;

/// A user closure that receives the state `S`, the name of a timer and the context.
type TimerCallback<K, S, O> = Box<
    dyn Fn(&mut S, &str, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError> + Send + Sync,
>;

/// A builder for a stateful step. [`PCollection::stateful`] creates the builder, and
/// [`outputs`](Self::outputs) adds the step to the pipeline.
#[must_use = "call `outputs`"]
pub struct Stateful<K, V, S, O> {
    input: PCollection<(K, V)>,
    /// The step's settings, such as the order of processing and the state's time to live.
    spec: KeyedSpec,
    callbacks: Callbacks<K, V, S, O>,
    /// The location of the call to `stateful`, which error messages show for the step.
    source_location: &'static Location<'static>,
}

/// The keyed function that calls the user's closures.
struct Callbacks<K, V, S, O> {
    element: Callback<K, S, V, O>,
    timer: Option<TimerCallback<K, S, O>>,
    expiry: Option<Callback<K, S, (), O>>,
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Starts a step that calls a closure with each value and with the mutable state of the value's
    /// key and window. The state starts as `S::default()`.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let pings = TestStream::new()
    ///     .element(('a', ()), at("12:00"))
    ///     .element(('a', ()), at("12:03"));
    /// let silences = pipeline
    ///     .read(pings)
    ///     .stateful(|count: &mut u32, (), cx| {
    ///         *count += 1;
    ///         cx.set_timer("silent", cx.time() + mins(5))
    ///     })
    ///     .on_timer(|count, _name, cx| {
    ///         cx.emit((*cx.key(), *count, cx.time()));
    ///         cx.clear();
    ///         Ok(())
    ///     })
    ///     .outputs()
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(silences.take(), [('a', 2, at("12:08"))]);
    /// ```
    ///
    /// The state is kept until it is [cleared](StateContext::clear), its window expires, or its
    /// [time to live](Stateful::time_to_live) ends. In the global window, state that is not cleared
    /// and has no time to live is kept forever.
    ///
    /// Values are processed in order of arrival, including late values, unless you ask for
    /// [event-time order](Stateful::in_event_time_order). A value whose window has expired is
    /// [too late](Self::with_too_late).
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements) or merging windows, such as sessions.
    #[track_caller]
    pub fn stateful<S: Data + Default, O: Element>(
        self,
        process: impl Fn(&mut S, V, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Stateful<K, V, S, O> {
        let spec = KeyedSpec {
            // Several panes of one window in accumulating or discarding mode are accepted, as
            // separate values. The arrays have a flag for each of the two inputs that a keyed step
            // can have.
            accepts_multiple_panes: [true; 2],
            // The result depends on arrival order, so a bounded input must be read in order.
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let callbacks = Callbacks {
            element: Box::new(process),
            timer: None,
            expiry: None,
        };
        Stateful {
            input: self,
            spec,
            callbacks,
            source_location: Location::caller(),
        }
    }
}

impl<K: Key, V: Data, S: Data + Default, O: Element> Stateful<K, V, S, O> {
    /// Sets the closure that is called with the name of each timer that fires. Timers with the same
    /// time fire in the order in which they were set.
    ///
    /// When the state expires, the input ends or the job is drained (told to fire everything and
    /// finish), each remaining timer fires once, event-time timers first. These last calls cannot
    /// set new timers.
    pub fn on_timer(
        mut self,
        fire: impl Fn(&mut S, &str, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.callbacks.timer = Some(Box::new(fire));
        self.spec.has_user_timers = true;
        self
    }

    /// Sets the closure that receives the state of a key and window just before that state expires,
    /// after the last of its timers has fired. The closure is not called if the state was cleared.
    ///
    /// The call's event time is the end of the state's time to live, or else the last instant of
    /// the window.
    pub fn on_expiry(
        mut self,
        expire: impl Fn(S, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.spec.emits_on_expiry = true;
        self.callbacks.expiry = Some(Box::new(move |state, (), cx| {
            expire(std::mem::take(state), cx)
        }));
        self
    }

    /// Processes each key's values and event-time timers in event-time order. At equal times,
    /// timers come first, and then values in order of arrival.
    ///
    /// The result is then the same for a bounded input and for a stream, except that the timers
    /// that remain when the input ends [cannot set new timers](Self::on_timer).
    ///
    /// Each value is buffered until the watermark passes its event time plus the allowed lateness.
    /// A value that arrives after that is [too late](PCollection::with_too_late).
    pub fn in_event_time_order(mut self) -> Self {
        self.spec.order = Order::EventTime;
        self
    }

    /// Expires a key's state when the watermark passes the event time of the key's latest value
    /// plus `lifetime` plus the allowed lateness.
    pub fn time_to_live(mut self, lifetime: Duration) -> Self {
        self.spec.lifetime = Some(StateTtl {
            domain: TimeDomain::Event,
            duration: lifetime,
        });
        self
    }

    /// Expires a key's state when the key has received no value for `lifetime` in processing time.
    pub fn clock_time_to_live(mut self, lifetime: Duration) -> Self {
        self.spec.lifetime = Some(StateTtl {
            domain: TimeDomain::Clock,
            duration: lifetime,
        });
        self
    }

    /// Adds the step to the pipeline, and returns the values that the closures emit. Each value is
    /// in the window of the state that produced it.
    pub fn outputs(self) -> PCollection<O> {
        // `keyed` takes the step's name, and then a description that checkpoints store to identify
        // the transform.
        let outputs = self
            .input
            .keyed("stateful", "stateful".into(), self.spec, self.callbacks);
        outputs
            .pipeline
            .builder()
            .set_location(outputs.port.step, self.source_location);
        outputs
    }
}

impl<K: Key, V: Data, S: Data + Default, O: Element> Callbacks<K, V, S, O> {
    /// Calls a user closure with the state and a context, and removes the state if it was cleared.
    fn run_callback(
        key_context: &mut KeyedContext<'_, Self>,
        callback: impl FnOnce(&mut S, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError>,
    ) -> CallResult<Self> {
        let mut context = StateContext {
            call: &mut key_context.call,
            rows: key_context.rows,
            is_cleared: false,
        };
        callback(key_context.state.get_or_insert_default(), &mut context)?;
        if context.is_cleared {
            *key_context.state = None;
        }
        Ok(None)
    }
}

impl<K: Key, V: Data, S: Data + Default, O: Element> KeyedFn for Callbacks<K, V, S, O> {
    type Key = K;
    type Input = V;
    type Output = O;
    type State = S;
    type RowKey = RowKey;
    type Row = RowValue;
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, value: V) -> CallResult<Self> {
        Self::run_callback(key_context, |state, cx| (self.element)(state, value, cx))
    }

    fn timer(&self, key_context: &mut KeyedContext<'_, Self>, name: &str) -> CallResult<Self> {
        let Some(timer) = &self.timer else {
            let cause = format!("the timer `{name}` has fired, but the step has no timer callback");
            return Err(Error::failed(cause).help("add `on_timer`"));
        };
        Self::run_callback(key_context, |state, cx| timer(state, name, cx))
    }

    fn expire(&self, key_context: &mut KeyedContext<'_, Self>) -> CallResult<Self> {
        let has_state = key_context.state.is_some() || !key_context.rows.is_empty();
        match &self.expiry {
            Some(expiry) if has_state => {
                Self::run_callback(key_context, |state, cx| expiry(state, (), cx))
            }
            _ => Ok(None),
        }
    }
}
