//! The `batched` transform, which collects each key's values into batches, like Beam's
//! `GroupIntoBatches`. A *batch* in this file is the `Vec` of values that the transform emits.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key and window: `key_context.state` is its state, and
//! `key_context.call` gives access to times, timers and the output. `call.invocation` describes the
//! element or timer that caused the call. A call returns `Ok(None)` when it has no work left.

use std::marker::PhantomData;
use std::time::Duration;

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec, TimeDomain};
use crate::time::Timestamp;

/// The name of the processing-time timer that emits an incomplete batch.
const FLUSH_TIMER: &str = "wait";

/// The keyed function that buffers values until the batch has `max_size` values or has waited for
/// `max_wait`.
struct GroupIntoBatches<K, V> {
    max_size: usize,
    max_wait: Duration,
    types: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Data> GroupIntoBatches<K, V> {
    /// Emits the buffered values, if there are any, and clears the state.
    fn flush(key_context: &mut KeyedContext<'_, Self>) {
        // `false` means that the output is not a retraction, which would cancel an earlier output.
        if let Some((batch, time)) = key_context.state.take() {
            key_context
                .call
                .emit_with_sign((key_context.call.key.clone(), batch), time, false);
        }
    }
}

impl<K: Key, V: Data> KeyedFn for GroupIntoBatches<K, V> {
    type Key = K;
    type Input = V;
    type Output = (K, Vec<V>);
    /// The buffered values and their greatest event time, which becomes the batch's event time.
    type State = (Vec<V>, Timestamp);
    type RowKey = ();
    type Row = ();
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, value: V) -> CallResult<Self> {
        let (batch, greatest_time) = key_context
            .state
            .get_or_insert((Vec::new(), Timestamp::MIN));
        *greatest_time = key_context.call.invocation.time.max(*greatest_time);
        batch.push(value);
        if batch.len() >= self.max_size {
            key_context.call.clear_timer(FLUSH_TIMER);
            Self::flush(key_context);
        } else if batch.len() == 1 {
            // `clock` and `TimeDomain::Clock` mean processing time.
            let flush_at = key_context.call.clock + self.max_wait;
            key_context
                .call
                .set_timer(FLUSH_TIMER, TimeDomain::Clock, flush_at)?;
        }
        Ok(None)
    }

    fn timer(&self, key_context: &mut KeyedContext<'_, Self>, _: &str) -> CallResult<Self> {
        Self::flush(key_context);
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Collects the values of each key and window into batches, for example to send many values to
    /// a service in one request.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let numbers = pipeline.create((1..=5).map(|n| ((), n)));
    /// let batches = numbers.batched(2, secs(1)).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(batches.take(), [vec![1, 2], vec![3, 4], vec![5]]);
    /// ```
    ///
    /// A batch is emitted when it has `size` values, or when `wait` has passed in processing time
    /// since its first value arrived. Which values share a batch therefore depends on timing. To
    /// batch values regardless of their key, first key them by a few arbitrary numbers.
    ///
    /// A batch's event time is the greatest event time of its values. The batch is on time for
    /// later steps if any of its values is on time. A value whose window has expired is
    /// [too late](Self::with_too_late).
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements).
    #[track_caller]
    pub fn batched(self, size: usize, wait: Duration) -> PCollection<(K, Vec<V>)> {
        let keyed_fn = GroupIntoBatches {
            max_size: size,
            max_wait: wait,
            types: PhantomData,
        };
        // `keyed` takes the step's name, and then a description that checkpoints store to identify
        // the transform.
        let batches = self.keyed("batched", "batches".into(), KeyedSpec::default(), keyed_fn);
        if size == 0 {
            batches.pipeline.builder().add_validation_error(
                batches.port.step,
                "invalid",
                "the batch size is zero",
                "use a size of at least 1",
            );
        }
        batches
    }
}
