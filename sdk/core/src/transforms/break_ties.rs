//! The `break_ties_by` transform, which sorts a key's values that have the same event time.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key and window: `key_context.state` is a small state
//! value, `key_context.rows` is a sorted map for state that may be large, and `key_context.call`
//! gives access to times, timers and the output. `call.invocation` describes the element or timer
//! that caused the call. A call returns `Ok(None)` when it has no work left. Once the batch
//! (bundle) of output elements has reached its size limit, the call returns `Ok(Some(..))` instead,
//! and is continued by `resume`.

use std::marker::PhantomData;

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec, Order, TimeDomain};
use crate::time::Timestamp;

/// The name of the event-time timer that emits the buffered values.
const FLUSH_TIMER: &str = "next";

/// The keyed function that buffers the values of one event time and emits them in order of *rank*,
/// the sort key that the user's closure computes. The operator that calls the function already
/// delivers values in event-time order.
struct BreakTies<K, V, R> {
    rank: Box<dyn Fn(&V) -> R + Send + Sync>,
    key_type: PhantomData<fn(K)>,
}

impl<K: Key, V: Data, R: Data + Ord> KeyedFn for BreakTies<K, V, R> {
    type Key = K;
    type Input = V;
    type Output = (K, V);
    /// The event time of the buffered values.
    type State = Timestamp;
    /// A buffered value's rank and its sequence number, which keeps equal ranks in arrival order.
    type RowKey = (R, u64);
    type Row = V;
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, value: V) -> CallResult<Self> {
        if key_context.state.is_none() {
            let time = key_context.call.invocation.time;
            *key_context.state = Some(time);
            // The timer fires after all values with this event time, and before any later value.
            key_context
                .call
                .set_timer(FLUSH_TIMER, TimeDomain::Event, time.plus(1))?;
            // `hold` sets the event time of the timer's output, and keeps the output watermark from
            // passing that time, so that the values are emitted at their own event time.
            key_context.call.hold(FLUSH_TIMER, time)?;
        }
        let rank = (self.rank)(&value);
        let sequence = key_context.call.next_number();
        key_context.rows.insert((rank, sequence), value);
        Ok(None)
    }

    fn timer(&self, key_context: &mut KeyedContext<'_, Self>, _: &str) -> CallResult<Self> {
        self.resume(key_context, ())
    }

    /// Emits the buffered values. Returns `Some` to be called again if the output batch fills up.
    fn resume(&self, key_context: &mut KeyedContext<'_, Self>, (): ()) -> CallResult<Self> {
        while let Some((_, value)) = key_context.rows.pop_first() {
            key_context.call.emit((key_context.call.key.clone(), value));
            if key_context.call.is_full() {
                return Ok(Some(()));
            }
        }
        *key_context.state = None;
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Sorts each key's values by event time, and sorts values with equal event times by `rank`.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new()
    ///     .element(((), 9), at("12:01"))
    ///     .element(((), 5), at("12:00"))
    ///     .element(((), 2), at("12:01"));
    /// let sorted = pipeline.read(script).break_ties_by(|&id| id).windows_of(3).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sorted.take(), [[5, 2, 9]]);
    /// ```
    ///
    /// Steps that work in event-time order, such as `windows_of` (count windows), process values
    /// with equal event times in order of arrival. Put this transform before such a step, with the
    /// same key, so that the result does not depend on how the inputs interleave.
    ///
    /// Each value is buffered until the watermark passes its event time plus the allowed lateness.
    /// A value that arrives after that is [too late](Self::with_too_late).
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements).
    #[track_caller]
    pub fn break_ties_by<R: Data + Ord>(
        self,
        rank: impl Fn(&V) -> R + Send + Sync + 'static,
    ) -> Self {
        let spec = KeyedSpec {
            order: Order::EventTime,
            // Arrival order decides between equal ranks, so a bounded input must be read in order.
            // The array has a flag for each of the two inputs that a keyed step can have.
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let keyed_fn = BreakTies {
            rank: Box::new(rank),
            key_type: PhantomData,
        };
        // `keyed` takes the step's name, and then a description that checkpoints store to identify
        // the transform.
        self.keyed("break_ties_by", "ties".into(), spec, keyed_fn)
    }
}
