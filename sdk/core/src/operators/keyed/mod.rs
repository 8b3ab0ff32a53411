//! The operator behind everything that keeps state by key and is not a grouping: users' state and timers, the
//! joins by time and of tables, patterns, and windows by count.
//!
//! Each of those is a [`KeyedFn`], which sees one key and window at a time. The operator does the rest, once for
//! all: routing, ordering by event time, too-late elements, timers, holds, expiry, bounded output and checkpoints.

mod call;
mod operator;
mod saving;
mod schedule;
mod step;

use std::marker::PhantomData;
use std::sync::Arc;

use crate::element::{Data, Element, Key};
use crate::error::Result;
use crate::graph::PCollection;
use crate::graph::Pipeline;
pub(crate) use crate::graph::keyed_spec::{KeyedSpec, Order, StateTtl, TimeDomain};
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::status::{KeyInspector, OperatorStatus};
use crate::graph::{BatchCodec, Kind, OperatorFactory, Port, StateInfo, StepBody};
use crate::model::batch::AnyBatch;
use crate::model::pane::Pane;
use crate::operators::grouping::scatter;
use crate::operators::lateness::LatenessTracker;
use crate::state::Rows;
pub(crate) use call::Call;
pub use call::MAX_TIMERS;
use operator::Keyed;
pub(crate) use operator::too_late;

/// What one transform does for a key and window.
pub(crate) trait KeyedFn: Send + Sync + Sized + 'static {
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
pub(crate) type Outcome<L> = Result<Option<<L as KeyedFn>::Rest>>;

/// One key and window, during one call. It is forgotten when it has no state, rows or timers.
pub(crate) struct Cell<'a, L: KeyedFn> {
    pub(crate) state: &'a mut Option<L::State>,
    pub(crate) rows: &'a mut Rows<L::Path, L::Row>,
    pub(crate) call: Call<'a, L::Key, L::Output>,
}

/// Sends each element to the owner of its key.
pub(crate) struct KeyRouter<K, V>(usize, Option<LatenessTracker>, PhantomData<fn(K, V)>);

impl<K: Key, V: Element> Operator for KeyRouter<K, V> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.1
            .iter_mut()
            .for_each(|lateness_tracker| lateness_tracker.note(&batch.columns));
        scatter(batch.typed::<(K, V)>()?, |(key, _)| key, self.0, cx).map(|()| Flow::Ready)
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        self.1
            .iter()
            .for_each(|lateness_tracker| status.delays = lateness_tracker.delays.clone());
    }
}

impl<K: Key, V: Element> KeyRouter<K, V> {
    /// For a step with this conduct, or for one to which nothing is late.
    pub(crate) fn factory(spec: Option<KeyedSpec>) -> OperatorFactory {
        let by_window = spec
            .filter(|spec| spec.order != Order::Arrival || !spec.ignores_windows)
            .map(|spec| spec.order == Order::Arrival);
        Arc::new(move |setup| {
            Ok(Box::new(Self(
                setup.instance.count,
                by_window.and_then(|by_window| LatenessTracker::new(setup, by_window)),
                PhantomData,
            )))
        })
    }
}

/// A keyed step's too-late elements.
pub(crate) type Missed<L> = PCollection<Pane<(<L as KeyedFn>::Key, <L as KeyedFn>::Input)>>;

/// Adds a step with one or two inputs. `form` says what its state is, so that a restore can refuse another's.
/// The too-late elements are returned if `keeps_too_late` is set for any input.
#[track_caller]
pub(crate) fn add<L: KeyedFn>(
    pipeline: &Pipeline,
    (name, form): (&str, String),
    inputs: Vec<Port>,
    keeps_too_late: [bool; 2],
    spec: KeyedSpec,
    keyed_fn: L,
) -> (PCollection<L::Output>, Option<Missed<L>>) {
    let (keyed_fn, has_second) = (Arc::new(keyed_fn), keeps_too_late.contains(&true));
    let operator: OperatorFactory = Arc::new(move |setup| {
        Ok(Box::new(Keyed::new(
            setup,
            Arc::clone(&keyed_fn),
            spec,
            keeps_too_late,
        )))
    });
    let batch_codec = Some(BatchCodec::of::<(L::Key, L::Input), ()>());
    let body = StepBody::Shuffled {
        router: KeyRouter::<L::Key, L::Input>::factory(Some(spec)),
        operator,
        batch_codec,
    };
    let mut draft = pipeline.builder();
    let step = draft.add(
        name,
        Kind::Keyed(spec, keeps_too_late),
        inputs,
        1 + usize::from(has_second),
        body,
    );
    let order = if spec.order == Order::EventTime {
        "by event time"
    } else {
        "by arrival"
    };
    let settings = vec![("transform", form), ("order", order.into())];
    draft.steps[step].peek = Some(KeyInspector::of_keys::<L::Key, L::Input>());
    draft.steps[step].state = Some(StateInfo {
        kind: "keyed",
        settings,
        has_windows: !spec.ignores_windows,
        shared_table: None,
    });
    (
        PCollection::at(pipeline, step, 0),
        has_second.then(|| PCollection::at(pipeline, step, 1)),
    )
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Adds a keyed step that reads this collection alone.
    #[track_caller]
    pub(crate) fn keyed<L: KeyedFn<Key = K, Input = V>>(
        self,
        name: &str,
        form: String,
        spec: KeyedSpec,
        keyed_fn: L,
    ) -> PCollection<L::Output> {
        let keeps_too_late = [self.too_late.is_some(), false];
        let (output, missed) = add(
            &self.pipeline,
            (name, form),
            vec![self.port],
            keeps_too_late,
            spec,
            keyed_fn,
        );
        self.too_late
            .zip(missed)
            .map(|(wanted, missed)| wanted.send(missed.port));
        output
    }
}
