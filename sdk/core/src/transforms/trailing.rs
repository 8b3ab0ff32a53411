//! Trailing aggregates: each value is emitted with an aggregate over the window that ends at that
//! value, like an `OVER` window in SQL. This trailing window is separate from the event-time window
//! that `window_into` assigns.
//!
//! The values in the trailing window are kept as a *two-stack queue*, so each value costs a few
//! merges regardless of the window's size, and the combiner need not be able to remove a value:
//!
//! - Each *older* value stores a *suffix aggregate*: the aggregate from that value through the last
//!   older value.
//! - The *newer* values share one running aggregate.
//!
//! The window's aggregate is the first value's suffix aggregate merged with the running aggregate.
//! When a newer value leaves the window, the running aggregate is out of date. The queue is then
//! rebuilt, which turns all remaining values into older values.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key and event-time window: `key_context.state` is a
//! small state value, `key_context.rows` is a sorted map for state that may be large, and
//! `key_context.call` gives access to times, timers and the output. `call.invocation` describes the
//! element or timer that caused the call. A call returns `Ok(None)` when it has no work left.

use std::marker::PhantomData;
use std::time::Duration;

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::combine::{Aggregates, CombineFn};
use crate::operators::keyed::{
    CallResult, KeyedContext, KeyedFn, KeyedSpec, Order, StateTtl, TimeDomain,
};
use crate::time::in_micros;

/// The unit in which a window's length and a value's position are measured.
#[derive(Clone, Copy)]
enum Unit {
    /// A value's position is its index among the key's values.
    Values,
    /// A value's position is its event time.
    Microseconds,
}

/// The keyed function that computes trailing aggregates.
struct TrailingAggregate<K, V, C> {
    /// The length of the window, measured in `unit`.
    length: i64,
    unit: Unit,
    combiner: C,
    types: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Data, C: CombineFn<V>> TrailingAggregate<K, V, C> {
    /// Returns the position of the value that is being processed.
    fn current_position(&self, key_context: &KeyedContext<'_, Self>) -> i64 {
        match self.unit {
            Unit::Values => match key_context.rows.last() {
                Some((_, (last_position, _, _))) => last_position + 1,
                None => 0,
            },
            Unit::Microseconds => key_context.call.invocation.time.as_micros(),
        }
    }

    /// Removes the values that are outside the window that ends at `window_end`. Returns whether
    /// any removed value was part of the running aggregate.
    fn evict(&self, key_context: &mut KeyedContext<'_, Self>, window_end: i64) -> bool {
        let cutoff = window_end.saturating_sub(self.length);
        let mut evicted_newer_value = false;
        while let Some((_, (position, _, suffix))) = key_context.rows.first()
            && *position <= cutoff
        {
            evicted_newer_value |= suffix.is_none();
            key_context.rows.pop_first();
        }
        evicted_newer_value
    }

    /// Recomputes the suffix aggregates and the running aggregate from the remaining values.
    fn rebuild(&self, key_context: &mut KeyedContext<'_, Self>) {
        let combiner = &self.combiner;
        // If an accumulator is as large as the values in it, suffix aggregates would take quadratic
        // space. `shrinks` is false for such a combiner. It gets no suffix aggregates, and only its
        // running aggregate is recomputed.
        if combiner.shrinks() {
            let mut total = combiner.empty();
            for (_, (_, accumulator, suffix)) in key_context.rows.iter_mut().rev() {
                let later_values = total;
                total = accumulator.clone();
                combiner.merge(&mut total, later_values);
                *suffix = Some(total.clone());
            }
        }
        let mut running = combiner.empty();
        for (_, (_, accumulator, suffix)) in key_context.rows.range(..) {
            if suffix.is_none() {
                combiner.merge(&mut running, accumulator.clone());
            }
        }
        *key_context.state = Some(running);
    }
}

impl<K: Key, V: Data, C: CombineFn<V>> KeyedFn for TrailingAggregate<K, V, C> {
    type Key = K;
    type Input = V;
    type Output = (K, (V, C::Output));
    /// The running aggregate of the newer values.
    type State = C::Accumulator;
    /// A value's sequence number.
    type RowKey = u64;
    /// A value's position, an accumulator of that value alone, and its suffix aggregate if it is an
    /// older value.
    type Row = (i64, C::Accumulator, Option<C::Accumulator>);
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, value: V) -> CallResult<Self> {
        let combiner = &self.combiner;
        let position = self.current_position(key_context);
        let needs_rebuild = self.evict(key_context, position);
        if needs_rebuild {
            self.rebuild(key_context);
        }

        let mut accumulator = combiner.empty();
        let running = key_context.state.get_or_insert_with(|| combiner.empty());
        combiner.add(&mut accumulator, &value);
        combiner.add(running, &value);

        let mut total = match key_context.rows.first() {
            Some((_, (_, _, Some(suffix)))) => suffix.clone(),
            _ => combiner.empty(),
        };
        combiner.merge(&mut total, running.clone());

        let sequence = key_context.call.next_number();
        key_context
            .rows
            .insert(sequence, (position, accumulator, None));
        let result = combiner.finish(total)?;
        let key = key_context.call.owned_key();
        key_context.call.emit((key, (value, result)));
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Pairs each value with aggregates over its key's values in the preceding `length` of event
    /// time, like a `RANGE … PRECEDING` window in SQL.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new()
    ///     .element(('a', 1), at("12:00"))
    ///     .element(('a', 2), at("12:09"))
    ///     .element(('a', 4), at("12:10"));
    /// let points = pipeline.read(script);
    /// let sums = points.trailing(mins(10), |a| a.sum(|&points| points)).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sums.take(), [(1, 1), (2, 3), (4, 6)]);
    /// ```
    ///
    /// The aggregates cover the value itself, and the values that precede it in event-time order
    /// and are less than `length` older. `build` chooses the aggregates, as in
    /// [`aggregate_per_key`](Self::aggregate_per_key).
    ///
    /// Each value is buffered until the watermark passes its event time plus the allowed lateness.
    /// A value that arrives after that is [too late](Self::with_too_late). Once processed, a value
    /// stays in state for `length`.
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements).
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn trailing<C: CombineFn<V>>(
        self,
        length: Duration,
        build: impl FnOnce(Aggregates<V>) -> C,
    ) -> PCollection<(K, (V, C::Output))> {
        let length_micros = in_micros(length);
        let combiner = build(Aggregates::new());
        let description = format!(
            "{} over the last {}",
            combiner.name(),
            humantime::format_duration(length)
        );
        let spec = KeyedSpec {
            order: Order::EventTime,
            // Arrival order decides between equal event times, so a bounded input must be read in
            // order. The array has a flag for each of the two inputs that a keyed step can have.
            needs_order: [true; 2],
            lifetime: Some(StateTtl {
                domain: TimeDomain::Event,
                duration: length,
            }),
            ..KeyedSpec::default()
        };
        let keyed_fn = TrailingAggregate {
            length: length_micros,
            unit: Unit::Microseconds,
            combiner,
            types: PhantomData,
        };
        // Checkpoints store `description`, to detect that the transform has changed.
        let results = self.keyed("trailing", description, spec, keyed_fn);
        if length_micros == 0 {
            results.pipeline.builder().add_validation_error(
                results.port.step,
                "invalid",
                "the window length is zero",
                "use a length of at least one microsecond",
            );
        }
        results
    }

    /// Pairs each value with aggregates over its key's last `count` values, including the value
    /// itself, like a `ROWS … PRECEDING` window in SQL.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let numbers = pipeline.create([1, 2, 4].map(|n| ((), n)));
    /// let sums = numbers.trailing_count(2, |a| a.sum(|&n| n)).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sums.take(), [(1, 1), (2, 3), (4, 6)]);
    /// ```
    ///
    /// Values are ordered as in [`sliding_windows_of`](Self::sliding_windows_of): by event time if
    /// the input has event times and a watermark, and otherwise by arrival. Each key keeps `count`
    /// values in state until its event-time window expires.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn trailing_count<C: CombineFn<V>>(
        self,
        count: usize,
        build: impl FnOnce(Aggregates<V>) -> C,
    ) -> PCollection<(K, (V, C::Output))> {
        let combiner = build(Aggregates::new());
        let description = format!("{} over the last {count} values", combiner.name());
        let spec = KeyedSpec {
            order: self.counting_order(),
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let keyed_fn = TrailingAggregate {
            length: count.try_into().unwrap_or(i64::MAX),
            unit: Unit::Values,
            combiner,
            types: PhantomData,
        };
        let results = self.keyed("trailing_count", description, spec, keyed_fn);
        if count == 0 {
            results.pipeline.builder().add_validation_error(
                results.port.step,
                "invalid",
                "the count is zero",
                "use a count of at least 1",
            );
        }
        results
    }
}
