//! Gathers a key's values into batches, as for a service that takes many in one request.

use std::marker::PhantomData;
use std::time::Duration;

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Outcome, TimeDomain};
use crate::time::Timestamp;

struct Batching<K, V> {
    size: usize,
    wait: Duration,
    types: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Data> KeyedFn for Batching<K, V> {
    type Key = K;
    type Input = V;
    type Output = (K, Vec<V>);
    /// The values, and the greatest of their times, which the batch gets.
    type State = (Vec<V>, Timestamp);
    type Path = ();
    type Row = ();
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: V) -> Outcome<Self> {
        let (batch, time) = cell.state.get_or_insert((Vec::new(), Timestamp::MIN));
        *time = cell.call.invocation.time.max(*time);
        batch.push(value);
        if batch.len() >= self.size {
            cell.call.clear_timer("wait");
            return self.timer(cell, "");
        } else if batch.len() == 1 {
            cell.call
                .set_timer("wait", TimeDomain::Clock, cell.call.clock + self.wait)?;
        }
        Ok(None)
    }

    fn timer(&self, cell: &mut Cell<'_, Self>, _: &str) -> Outcome<Self> {
        cell.state.take().into_iter().for_each(|(batch, time)| {
            cell.call
                .emit_signed((cell.call.key.clone(), batch), time, false)
        });
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// The values of each key and window in batches, which leave when they have `size` values, or `wait` by the clock after
    /// their first. Which values share one depends on timing. For batches regardless of key, key by a few numbers.
    ///
    /// A batch has the greatest time of its values, and is on time for later steps if any of them is.
    /// A value whose window has expired is too late, and retractions are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let batches = pipeline.create((1..=5).map(|n| ((), n))).batched(2, secs(1)).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(batches.take(), [vec![1, 2], vec![3, 4], vec![5]]);
    /// ```
    #[track_caller]
    pub fn batched(self, size: usize, wait: Duration) -> PCollection<(K, Vec<V>)> {
        let batches = self.keyed(
            "batched",
            "batches".into(),
            KeyedSpec::default(),
            Batching {
                size,
                wait,
                types: PhantomData,
            },
        );
        if size == 0 {
            batches.pipeline.builder().refuse(
                batches.port.step,
                "invalid",
                "its size is zero",
                "give at least 1",
            );
        }
        batches
    }
}
