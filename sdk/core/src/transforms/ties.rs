//! Gives a key's values with one event time an order of their own.

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Order, Outcome, TimeDomain};
use crate::time::Timestamp;

struct Ties<K, V, R>(
    Box<dyn Fn(&V) -> R + Send + Sync>,
    std::marker::PhantomData<fn(K)>,
);

impl<K: Key, V: Data, R: Data + Ord> KeyedFn for Ties<K, V, R> {
    type Key = K;
    type Input = V;
    type Output = (K, V);
    /// The time of the values that have gathered.
    type State = Timestamp;
    type Path = (R, u64);
    type Row = V;
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: V) -> Outcome<Self> {
        if cell.state.is_none() {
            // It fires after all the values of this time, and before any later one.
            let time = *cell.state.insert(cell.call.invocation.time);
            cell.call
                .set_timer("next", TimeDomain::Event, time.plus(1))?;
            cell.call.hold("next", time)?;
        }
        cell.rows
            .insert(((self.0)(&value), cell.call.next_number()), value);
        Ok(None)
    }

    fn timer(&self, cell: &mut Cell<'_, Self>, _: &str) -> Outcome<Self> {
        self.resume(cell, ())
    }

    fn resume(&self, cell: &mut Cell<'_, Self>, (): ()) -> Outcome<Self> {
        while let Some((_, value)) = cell.rows.pop_first() {
            cell.call.emit((cell.call.key.clone(), value));
            if cell.call.is_full() {
                return Ok(Some(()));
            }
        }
        *cell.state = None;
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Puts each key's values in order of event time, and those of one time in order of `rank`. A step that follows with the same key
    /// takes ties as they arrive, so its result then no longer depends on how inputs interleave.
    ///
    /// A value waits until the watermark is the allowed lateness beyond it, and one that comes later than that is too late.
    /// Retractions are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new().element(((), 9), at("12:01")).element(((), 5), at("12:00")).element(((), 2), at("12:01"));
    /// let runs = pipeline.read(script).break_ties_by(|&id| id).windows_of(3).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(runs.take(), [[5, 2, 9]]);
    /// ```
    #[track_caller]
    pub fn break_ties_by<R: Data + Ord>(
        self,
        rank: impl Fn(&V) -> R + Send + Sync + 'static,
    ) -> Self {
        let spec = KeyedSpec {
            order: Order::EventTime,
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        self.keyed(
            "break_ties_by",
            "ties".into(),
            spec,
            Ties(Box::new(rank), std::marker::PhantomData),
        )
    }
}
