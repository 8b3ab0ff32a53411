//! The operator behind every step that keeps state by key and is not a grouping: user state and
//! timers, time-based joins, table joins, event-sequence patterns (as in Flink's CEP) and count
//! windows.
//!
//! Each such step is a keyed function ([`KeyedFn`]), which sees one key and window at a time. The
//! operator does the work that they share: routing, ordering by event time, too-late elements,
//! timers, watermark holds, state expiry, limiting the output of one call, and checkpoints.
//!
//! A *grouping* is a step that groups or combines by key and window. A *step* is one transform of
//! the pipeline, and runs as several parallel *instances*. An element is *too late* if it arrives
//! after the allowed lateness has passed. A *router* is the operator on the sending side of a
//! shuffle.

mod call;
mod checkpointing;
mod dispatch;
mod input;
mod operator;
mod reorder;
mod schedule;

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
use operator::KeyedOperator;

/// A keyed function: the behaviour of one transform for one key and window.
pub(crate) trait KeyedFn: Send + Sync + Sized + 'static {
    type Key: Key;
    type Input: Data;
    type Output: Element;
    /// The small part of the state, which checkpoints store whole.
    type State: Data;
    /// The key of a row. Rows are the part of the state that may be large, and checkpoints store
    /// them one by one.
    type RowKey: Data + Ord;
    /// The value of a row.
    type Row: Data;
    /// The position from which to resume a call that stopped early, because its output had filled a
    /// batch (the group of elements that moves to the next operator as a unit).
    type Continuation: Send;

    /// Processes one element.
    fn element(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        input: Self::Input,
    ) -> CallResult<Self>;

    /// Handles the firing of a timer.
    fn timer(&self, _key_context: &mut KeyedContext<'_, Self>, _name: &str) -> CallResult<Self> {
        Ok(None)
    }

    /// Handles the expiry of the state and the rows, just before they are removed. Every timer has
    /// already fired.
    fn expire(&self, _key_context: &mut KeyedContext<'_, Self>) -> CallResult<Self> {
        Ok(None)
    }

    /// Continues a call that stopped at `rest`.
    fn resume(
        &self,
        _key_context: &mut KeyedContext<'_, Self>,
        _rest: Self::Continuation,
    ) -> CallResult<Self> {
        Ok(None)
    }
}

/// The result of a call: `None` if the call is complete, or the position from which to resume it.
pub(crate) type CallResult<L> = Result<Option<<L as KeyedFn>::Continuation>>;

/// The state of one key and window, with the context of the current call. The operator removes a
/// key and window that has no state, rows or timers.
pub(crate) struct KeyedContext<'a, L: KeyedFn> {
    pub(crate) state: &'a mut Option<L::State>,
    pub(crate) rows: &'a mut Rows<L::RowKey, L::Row>,
    pub(crate) call: Call<'a, L::Key, L::Output>,
}

/// The router that sends each element to the instance that owns its key.
pub(crate) struct KeyRouter<K, V> {
    /// The number of instances after the shuffle.
    receivers: usize,
    /// The collector of statistics on how late the input is, for the job's status report.
    lateness_tracker: Option<LatenessTracker>,
    elements: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Element> Operator for KeyRouter<K, V> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        if let Some(tracker) = &mut self.lateness_tracker {
            tracker.observe(&batch.columns);
        }
        // `scatter` divides the batch among the receivers by key group.
        scatter(batch.typed::<(K, V)>()?, |(key, _)| key, self.receivers, cx)?;
        Ok(Flow::Ready)
    }

    fn report_status(&mut self, status: &mut OperatorStatus) {
        if let Some(tracker) = &self.lateness_tracker {
            status.delays = tracker.delays.clone();
        }
    }
}

impl<K: Key, V: Element> KeyRouter<K, V> {
    /// Returns the router factory for a keyed step with the properties `spec`. Pass `None` for a
    /// step at which no element can be late.
    pub(crate) fn factory(spec: Option<KeyedSpec>) -> OperatorFactory {
        // No element can be late at a step that takes elements in arrival order and ignores their
        // windows.
        let spec_with_lateness =
            spec.filter(|spec| spec.order != Order::Arrival || !spec.ignores_windows);
        Arc::new(move |setup| {
            let lateness_tracker = spec_with_lateness.and_then(|spec| {
                // In arrival order, lateness is measured from the end of an element's window.
                // Otherwise it is measured from the element's own event time.
                let by_window = spec.order == Order::Arrival;
                LatenessTracker::new(setup, by_window)
            });
            Ok(Box::new(Self {
                receivers: setup.instance.count,
                lateness_tracker,
                elements: PhantomData,
            }))
        })
    }
}

/// A keyed step's too-late elements.
pub(crate) type TooLateOutput<L> = PCollection<Pane<(<L as KeyedFn>::Key, <L as KeyedFn>::Input)>>;

/// Adds a keyed step with one or two inputs. Returns its results, and its too-late elements if
/// `keeps_too_late`, which is indexed by input number, is set for any input.
///
/// `form` is a text that identifies the transform and is stored in checkpoints, so that a restore
/// can reject the state of a different transform. Each `Port` in `inputs` identifies one output of
/// an earlier step.
#[track_caller]
pub(crate) fn add<L: KeyedFn>(
    pipeline: &Pipeline,
    (name, form): (&str, String),
    inputs: Vec<Port>,
    keeps_too_late: [bool; 2],
    spec: KeyedSpec,
    keyed_fn: L,
) -> (PCollection<L::Output>, Option<TooLateOutput<L>>) {
    let keyed_fn = Arc::new(keyed_fn);
    let has_too_late_output = keeps_too_late.contains(&true);
    let outputs = if has_too_late_output { 2 } else { 1 };
    let operator: OperatorFactory = Arc::new(move |setup| {
        Ok(Box::new(KeyedOperator::new(
            setup,
            Arc::clone(&keyed_fn),
            spec,
            keeps_too_late,
        )))
    });
    // Only one type of batch is shuffled, so the codec's second type is `()`.
    let batch_codec = Some(BatchCodec::of::<(L::Key, L::Input), ()>());
    let body = StepBody::Shuffled {
        router: KeyRouter::<L::Key, L::Input>::factory(Some(spec)),
        operator,
        batch_codec,
    };
    let mut builder = pipeline.builder();
    let step = builder.add(
        name,
        Kind::Keyed {
            spec,
            keeps_too_late,
        },
        inputs,
        outputs,
        body,
    );
    let order = if spec.order == Order::EventTime {
        "by event time"
    } else {
        "by arrival"
    };
    let settings = vec![("transform", form), ("order", order.into())];
    // The inspector lets status reports show the step's keys. A restore compares `StateInfo` with
    // the checkpoint's, to reject state that does not fit the step.
    builder.steps[step].key_inspector = Some(KeyInspector::of_keys::<L::Key, L::Input>());
    builder.steps[step].state = Some(StateInfo {
        kind: "keyed",
        settings,
        has_windows: !spec.ignores_windows,
        shared_table: None,
    });
    (
        PCollection::at(pipeline, step, 0),
        has_too_late_output.then(|| PCollection::at(pipeline, step, 1)),
    )
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Adds a keyed step whose only input is this collection.
    #[track_caller]
    pub(crate) fn keyed<L: KeyedFn<Key = K, Input = V>>(
        self,
        name: &str,
        form: String,
        spec: KeyedSpec,
        keyed_fn: L,
    ) -> PCollection<L::Output> {
        // `too_late` is set if the user has called `with_too_late`. It is a channel on which this
        // step must send the port of its too-late output.
        let keeps_too_late = [self.too_late.is_some(), false];
        let (output, too_late_output) = add(
            &self.pipeline,
            (name, form),
            vec![self.port],
            keeps_too_late,
            spec,
            keyed_fn,
        );
        if let Some(sender) = self.too_late
            && let Some(too_late_output) = too_late_output
        {
            // Sending fails only if the receiver is gone, and then nobody needs the port.
            let _ = sender.send(too_late_output.port);
        }
        output
    }
}
