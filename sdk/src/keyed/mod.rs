//! The operator behind everything that keeps state by key and is not a grouping: users' state and timers, the
//! joins by time and of tables, patterns, and windows by count.
//!
//! Each of those is a [`Logic`], which sees one key and window at a time. The operator does the rest, once for
//! all: routing, ordering by event time, too-late elements, timers, holds, expiry, bounded output and checkpoints.

mod call;
mod operator;
mod saving;
mod schedule;
mod step;

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use crate::batch::AnyBatch;
use crate::collection::PCollection;
use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::{Body, Factory, Kind, Port, StateInfo, Wire};
use crate::grouping::scatter;
use crate::operator::{Context, Flow, Operator};
use crate::pane::Pane;
use crate::pipeline::Pipeline;
use crate::sight::{Judge, Peek, Sight};
use crate::state::Rows;
pub use call::MAX_TIMERS;
pub(crate) use call::{Call, Domain};
use operator::Keyed;
pub(crate) use operator::too_late;

/// What one transform does for a key and window.
pub(crate) trait Logic: Send + Sync + Sized + 'static {
    type Key: Key;
    type Input: Data;
    type Output: Element;
    /// What is small, and is stored whole.
    type State: Data;
    /// What may be large, and is stored row by row.
    type Path: Data + Ord;
    type Row: Data;
    /// Where a call has stopped because its output was full.
    type Rest: Send;

    fn element(&self, cell: &mut Cell<'_, Self>, input: Self::Input) -> Outcome<Self>;

    fn timer(&self, _cell: &mut Cell<'_, Self>, _name: &str) -> Outcome<Self> {
        Ok(None)
    }

    /// The state and the rows are about to be thrown away. Every timer has fired.
    fn expire(&self, _cell: &mut Cell<'_, Self>) -> Outcome<Self> {
        Ok(None)
    }

    /// Carries on a call that has returned `rest`.
    fn resume(&self, _cell: &mut Cell<'_, Self>, _rest: Self::Rest) -> Outcome<Self> {
        Ok(None)
    }
}

/// What is left to do of a call.
pub(crate) type Outcome<L> = Result<Option<<L as Logic>::Rest>>;

/// One key and window, during one call. It is forgotten when it has no state, rows or timers.
pub(crate) struct Cell<'a, L: Logic> {
    pub(crate) state: &'a mut Option<L::State>,
    pub(crate) rows: &'a mut Rows<L::Path, L::Row>,
    pub(crate) call: Call<'a, L::Key, L::Output>,
}

/// In which order a logic sees elements, and so which are too late for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Order {
    /// As they arrive. One is too late if its window has expired.
    #[default]
    Arrival,
    /// As they arrive, but none that is more than the lateness behind the watermark. Timers wait as long.
    Timely,
    /// As `Timely`, and in order of event time. Ties go to the second input, and then by arrival.
    EventTime,
}

/// When a key's state expires, after its last element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetime(pub(crate) Domain, pub(crate) Duration);

/// What the operator and the planner need to know about a logic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conduct {
    pub(crate) order: Order,
    /// Whether it keeps one state for all of a key's windows, and its output is in the global window.
    pub(crate) ignores_windows: bool,
    /// For each input, whether it applies retractions.
    pub(crate) takes_retractions: [bool; 2],
    /// For each input, whether several panes of one window, which do not retract, mean something to it as plain elements.
    pub(crate) takes_panes: [bool; 2],
    /// Whether it emits what is left of a key's state as that expires.
    pub(crate) emits_on_expiry: bool,
    pub(crate) retracts: bool,
    /// Whether the user's code handles its timers, and so may set one from another.
    pub(crate) has_user_timers: bool,
    /// Whether the first input waits until the second has been loaded, and never for its watermark.
    pub(crate) waits_for_table: bool,
    /// For each input, whether the result depends on the order of arrival, so that a bounded one must be read in order.
    pub(crate) needs_order: [bool; 2],
    pub(crate) lifetime: Option<Lifetime>,
}

/// Sends each element to the owner of its key.
pub(crate) struct ByKey<K, V>(usize, Option<Judge>, PhantomData<fn(K, V)>);

impl<K: Key, V: Element> Operator for ByKey<K, V> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.1.iter_mut().for_each(|judge| judge.note(&batch.columns));
        scatter(batch.typed::<(K, V)>()?, |(key, _)| key, self.0, cx).map(|()| Flow::Ready)
    }

    fn look(&mut self, sight: &mut Sight) {
        self.1.iter().for_each(|judge| sight.delays = judge.delays.clone());
    }
}

impl<K: Key, V: Element> ByKey<K, V> {
    /// For a step with this conduct, or for one to which nothing is late.
    pub(crate) fn factory(conduct: Option<Conduct>) -> Factory {
        let by_window = conduct
            .filter(|conduct| conduct.order != Order::Arrival || !conduct.ignores_windows)
            .map(|conduct| conduct.order == Order::Arrival);
        Arc::new(move |setup| {
            Ok(Box::new(Self(
                setup.instance.count,
                by_window.and_then(|by_window| Judge::new(setup, by_window)),
                PhantomData,
            )))
        })
    }
}

/// A keyed step's too-late elements.
pub(crate) type Missed<L> = PCollection<Pane<(<L as Logic>::Key, <L as Logic>::Input)>>;

/// Adds a step with one or two inputs. `form` says what its state is, so that a restore can refuse another's.
/// The too-late elements are returned if `keeps_too_late` is set for any input.
#[track_caller]
pub(crate) fn add<L: Logic>(
    pipeline: &Pipeline,
    (name, form): (&str, String),
    inputs: Vec<Port>,
    keeps_too_late: [bool; 2],
    conduct: Conduct,
    logic: L,
) -> (PCollection<L::Output>, Option<Missed<L>>) {
    let (logic, has_second) = (Arc::new(logic), keeps_too_late.contains(&true));
    let operator: Factory =
        Arc::new(move |setup| Ok(Box::new(Keyed::new(setup, Arc::clone(&logic), conduct, keeps_too_late))));
    let wire = Some(Wire::of::<(L::Key, L::Input), ()>());
    let body = Body::Shuffled { router: ByKey::<L::Key, L::Input>::factory(Some(conduct)), operator, wire };
    let mut draft = pipeline.draft();
    let step =
        draft.add(name, Kind::Keyed(conduct, keeps_too_late), inputs, 1 + usize::from(has_second), body);
    let order = if conduct.order == Order::EventTime { "by event time" } else { "by arrival" };
    let settings = vec![("transform", form), ("order", order.into())];
    draft.steps[step].peek = Some(Peek::of_keys::<L::Key, L::Input>());
    draft.steps[step].state = Some(StateInfo {
        kind: "keyed",
        settings,
        has_windows: !conduct.ignores_windows,
        shared_table: None,
    });
    (PCollection::at(pipeline, step, 0), has_second.then(|| PCollection::at(pipeline, step, 1)))
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Adds a keyed step that reads this collection alone.
    #[track_caller]
    pub(crate) fn keyed<L: Logic<Key = K, Input = V>>(
        self,
        name: &str,
        form: String,
        conduct: Conduct,
        logic: L,
    ) -> PCollection<L::Output> {
        let keeps_too_late = [self.too_late.is_some(), false];
        let (output, missed) =
            add(&self.pipeline, (name, form), vec![self.port], keeps_too_late, conduct, logic);
        self.too_late.zip(missed).map(|(wanted, missed)| wanted.send(missed.port));
        output
    }
}
