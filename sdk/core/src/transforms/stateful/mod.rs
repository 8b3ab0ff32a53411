//! Users' own state and timers, by key and window.

mod collections;
mod context;

use std::panic::Location;
use std::time::Duration;

use crate::element::{Data, Element, Key};
use crate::error::BoxError;
use crate::graph::PCollection;
pub use crate::operators::keyed::MAX_TIMERS;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Order, Outcome, StateTtl, TimeDomain};
use collections::Path;
pub use collections::{Bag, StateMap};
pub use context::StateContext;

type Callback<K, S, Argument, O> = Box<
    dyn Fn(&mut S, Argument, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError> + Send + Sync,
>;
type TimerCallback<K, S, O> = Box<
    dyn Fn(&mut S, &str, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError> + Send + Sync,
>;

/// A step with state that is being set up. [`PCollection::stateful`] begins it, and [`outputs`](Self::outputs) adds it.
#[must_use = "call `outputs`"]
pub struct Stateful<K, V, S, O> {
    input: PCollection<(K, V)>,
    spec: KeyedSpec,
    callbacks: Callbacks<K, V, S, O>,
    place: &'static Location<'static>,
}

struct Callbacks<K, V, S, O> {
    element: Callback<K, S, V, O>,
    timer: Option<TimerCallback<K, S, O>>,
    expiry: Option<Callback<K, S, (), O>>,
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Calls a closure with each value and the state of its key and window, which starts as the default.
    ///
    /// The state is kept until it is [cleared](StateContext::clear), its window expires or it
    /// [outlives its time](Stateful::time_to_live); in the global window that is otherwise for ever. Elements come
    /// as they arrive, late ones too, unless they are asked for [in order](Stateful::in_event_time_order). One whose
    /// window has expired is too late. Retractions and merging windows are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let pings = pipeline.read(TestStream::new().element(('a', ()), at("12:00")).element(('a', ()), at("12:03")));
    /// let silences = pings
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
    #[track_caller]
    pub fn stateful<S: Data + Default, O: Element>(
        self,
        process: impl Fn(&mut S, V, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Stateful<K, V, S, O> {
        let spec = KeyedSpec {
            takes_panes: [true; 2],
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
            place: Location::caller(),
        }
    }
}

impl<K: Key, V: Data, S: Data + Default, O: Element> Stateful<K, V, S, O> {
    /// Calls a closure with the name of each timer that fires. Timers with one time fire in the order in which they were set.
    ///
    /// When the state expires, the input ends or the job is drained, the timers that are left fire once, those of
    /// event time first, and can set no more.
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

    /// Calls a closure with state that is about to be thrown away, after its last timer, unless it was cleared.
    /// The event time is the end of its time to live, or else the last instant of its window.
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

    /// Gives each key's elements and event-time timers in order of time, with equal elements in order of arrival
    /// and after the timers. The result is then the same in a batch and a stream, except that the timers which are left
    /// when the input ends can [set no more](Self::on_timer).
    ///
    /// An element waits in state until the watermark is the allowed lateness beyond it. One that comes later than
    /// that is too late.
    pub fn in_event_time_order(mut self) -> Self {
        self.spec.order = Order::EventTime;
        self
    }

    /// Lets the state expire once event time is this far beyond its latest element, plus the allowed lateness.
    pub fn time_to_live(mut self, lifetime: Duration) -> Self {
        self.spec.lifetime = Some(StateTtl(TimeDomain::Event, lifetime));
        self
    }

    /// Lets the state expire once it has had no element for this long by the clock.
    pub fn clock_time_to_live(mut self, lifetime: Duration) -> Self {
        self.spec.lifetime = Some(StateTtl(TimeDomain::Clock, lifetime));
        self
    }

    /// What the closures emit, in the window of its state.
    pub fn outputs(self) -> PCollection<O> {
        let outputs = self
            .input
            .keyed("stateful", "stateful".into(), self.spec, self.callbacks);
        outputs
            .pipeline
            .builder()
            .move_to(outputs.port.step, self.place);
        outputs
    }
}

impl<K: Key, V: Data, S: Data + Default, O: Element> Callbacks<K, V, S, O> {
    fn call(
        cell: &mut Cell<'_, Self>,
        callback: impl FnOnce(&mut S, &mut StateContext<'_, '_, K, O>) -> Result<(), BoxError>,
    ) -> Outcome<Self> {
        let mut context = StateContext {
            call: &mut cell.call,
            rows: cell.rows,
            is_cleared: false,
        };
        callback(cell.state.get_or_insert_default(), &mut context)?;
        if context.is_cleared {
            *cell.state = None;
        }
        Ok(None)
    }
}

impl<K: Key, V: Data, S: Data + Default, O: Element> KeyedFn for Callbacks<K, V, S, O> {
    type Key = K;
    type Input = V;
    type Output = O;
    type State = S;
    type Path = Path;
    type Row = crate::checkpoint::Encoded;
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: V) -> Outcome<Self> {
        Self::call(cell, |state, cx| (self.element)(state, value, cx))
    }

    fn timer(&self, cell: &mut Cell<'_, Self>, name: &str) -> Outcome<Self> {
        let unheard = || {
            crate::Error::failed(format_args!(
                "the timer `{name}` has fired, and nothing listens"
            ))
            .help("add `on_timer`")
        };
        let timer = self.timer.as_ref().ok_or_else(unheard)?;
        Self::call(cell, |state, cx| timer(state, name, cx))
    }

    fn expire(&self, cell: &mut Cell<'_, Self>) -> Outcome<Self> {
        match self
            .expiry
            .as_ref()
            .filter(|_| cell.state.is_some() || !cell.rows.is_empty())
        {
            Some(expiry) => Self::call(cell, |state, cx| expiry(state, (), cx)),
            None => Ok(None),
        }
    }
}
