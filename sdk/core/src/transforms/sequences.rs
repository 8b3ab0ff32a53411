//! Windows that are made of a key's elements in order: by count, and trailing each element.

use std::marker::PhantomData;
use std::time::Duration;

use crate::connector::source::Watermark;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::combine::{Aggregates, CombineFn};
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Order, Outcome, StateTtl, TimeDomain};
use crate::time::in_micros;

struct ByCount<K, V> {
    size: u64,
    step: u64,
    types: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Data> ByCount<K, V> {
    fn emit(cell: &mut Cell<'_, Self>) {
        cell.call.emit((
            cell.call.key.clone(),
            cell.rows
                .range(..)
                .map(|(_, value)| value.clone())
                .collect(),
        ));
    }
}

impl<K: Key, V: Data> KeyedFn for ByCount<K, V> {
    type Key = K;
    type Input = V;
    type Output = (K, Vec<V>);
    /// How many elements have come, and how many had when a window was last emitted.
    type State = (u64, u64);
    type Path = u64;
    type Row = V;
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: V) -> Outcome<Self> {
        let (index, mut emitted) = cell.state.unwrap_or_default();
        if index % self.step < self.size {
            cell.rows.insert(index, value);
        }
        if let Some(start) = (index + 1)
            .checked_sub(self.size)
            .filter(|start| start % self.step == 0)
        {
            Self::emit(cell);
            while cell
                .rows
                .first()
                .is_some_and(|(&first, _)| first - start < self.step)
            {
                cell.rows.pop_first();
            }
            emitted = index + 1;
        }
        // Between two windows that do not overlap, a key is as good as new.
        *cell.state =
            (!cell.rows.is_empty() || (index + 1) % self.step != 0).then_some((index + 1, emitted));
        Ok(None)
    }

    fn expire(&self, cell: &mut Cell<'_, Self>) -> Outcome<Self> {
        if cell
            .state
            .is_some_and(|(_, emitted)| cell.rows.range(emitted..).next().is_some())
        {
            Self::emit(cell);
        }
        Ok(None)
    }
}

/// The elements are a queue of two stacks, so each costs a few merges whatever the window holds, and none needs an inverse.
struct Trailing<K, V, C> {
    /// In elements if it goes `by_count`, and otherwise in microseconds.
    length: i64,
    by_count: bool,
    combiner: C,
    types: PhantomData<fn(K, V)>,
}

impl<K: Key, V: Data, C: CombineFn<V>> KeyedFn for Trailing<K, V, C> {
    type Key = K;
    type Input = V;
    type Output = (K, (V, C::Output));
    /// The total of the newer elements, which have no totals of their own.
    type State = C::Accumulator;
    type Path = u64;
    /// An element's time or number, its own accumulator, and for an older one the total from it to the last of those.
    type Row = (i64, C::Accumulator, Option<C::Accumulator>);
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: V) -> Outcome<Self> {
        let (combiner, mut is_stale) = (&self.combiner, false);
        let place = match self.by_count {
            true => cell
                .rows
                .range(..)
                .next_back()
                .map_or(0, |(_, row)| row.0 + 1),
            false => cell.call.invocation.time.as_micros(),
        };
        while cell
            .rows
            .first()
            .is_some_and(|(_, row)| row.0 <= place.saturating_sub(self.length))
        {
            is_stale |= cell
                .rows
                .pop_first()
                .is_some_and(|(_, row)| row.2.is_none());
        }
        // Totals that are as large as their values would take quadratic space, so such a combiner starts again instead.
        if is_stale {
            let (mut total, numbers) = (
                combiner.empty(),
                Vec::from_iter(cell.rows.range(..).map(|(&number, _)| number)),
            );
            for number in numbers.iter().rev().filter(|_| combiner.shrinks()) {
                let Some((_, own, suffix)) = cell.rows.get_mut(number) else {
                    continue;
                };
                let later = std::mem::replace(&mut total, own.clone());
                combiner.merge(&mut total, later);
                *suffix = Some(total.clone());
            }
            let mut newer = combiner.empty();
            cell.rows
                .range(..)
                .filter(|(_, row)| row.2.is_none())
                .for_each(|(_, row)| combiner.merge(&mut newer, row.1.clone()));
            *cell.state = Some(newer);
        }
        let (mut own, newer) = (
            combiner.empty(),
            cell.state.get_or_insert_with(|| combiner.empty()),
        );
        combiner.add(&mut own, &value);
        combiner.add(newer, &value);
        let mut total = cell
            .rows
            .first()
            .and_then(|(_, row)| row.2.clone())
            .unwrap_or_else(|| combiner.empty());
        combiner.merge(&mut total, newer.clone());
        cell.rows
            .insert(cell.call.next_number(), (place, own, None));
        cell.call
            .emit((cell.call.key.clone(), (value, combiner.finish(total)?)));
        Ok(None)
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Each key's values in back-to-back windows of `size`. See [`sliding_windows_of`](Self::sliding_windows_of).
    #[track_caller]
    pub fn windows_of(self, size: usize) -> PCollection<(K, Vec<V>)> {
        self.by_count("windows_of", size, size)
    }

    /// Each key's values in windows of `size`, of which one starts every `step` values. Each has the time of its last.
    /// When the input or its window of time ends, the first window that is not full comes out at that end, if it has a value
    /// that no full one has.
    ///
    /// Values go in order of event time, once the watermark is the allowed lateness beyond them, and one that comes later than
    /// that is too late. Without event times or a watermark they go in order of arrival. A key keeps fewer than `size`, for as
    /// long as its window of time lasts. Retractions are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let windows = pipeline.create((1..=6).map(|n| ((), n))).sliding_windows_of(3, 2).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(windows.take(), [vec![1, 2, 3], vec![3, 4, 5], vec![5, 6]]);
    /// ```
    #[track_caller]
    pub fn sliding_windows_of(self, size: usize, step: usize) -> PCollection<(K, Vec<V>)> {
        self.by_count("sliding_windows_of", size, step)
    }

    fn counting_order(&self) -> Order {
        let shape = self.shape();
        if shape.timed && shape.watermark != Watermark::None {
            Order::EventTime
        } else {
            Order::Arrival
        }
    }

    #[track_caller]
    fn by_count(self, name: &str, size: usize, step: usize) -> PCollection<(K, Vec<V>)> {
        let order = self.counting_order();
        let keyed_fn = ByCount {
            size: size as u64,
            step: step as u64,
            types: PhantomData,
        };
        let windows = self.keyed(
            name,
            format!("windows of {size} every {step}"),
            KeyedSpec {
                order,
                emits_on_expiry: true,
                needs_order: [true; 2],
                ..KeyedSpec::default()
            },
            keyed_fn,
        );
        if size == 0 || step == 0 {
            windows.pipeline.builder().refuse(
                windows.port.step,
                "invalid",
                "its size or step is zero",
                "give at least 1",
            );
        }
        windows
    }

    /// Each value with the results over the window that ends at it: itself, and the values of its key that came before it in
    /// order of event time and are less than `length` older.
    ///
    /// A value waits until the watermark is the allowed lateness beyond it, and one that comes later than that is too late. It
    /// is then kept for `length`. Retractions are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new().element(('a', 1), at("12:00")).element(('a', 2), at("12:09")).element(('a', 4), at("12:10"));
    /// let sums = pipeline.read(script).trailing(mins(10), |a| a.sum(|&points| points)).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sums.take(), [(1, 1), (2, 3), (4, 6)]);
    /// ```
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn trailing<C: CombineFn<V>>(
        self,
        length: Duration,
        build: impl FnOnce(Aggregates<V>) -> C,
    ) -> PCollection<(K, (V, C::Output))> {
        let keyed_fn = Trailing {
            length: in_micros(length),
            by_count: false,
            combiner: build(Aggregates::new()),
            types: PhantomData,
        };
        let lifetime = Some(StateTtl(TimeDomain::Event, length));
        let spec = KeyedSpec {
            order: Order::EventTime,
            needs_order: [true; 2],
            lifetime,
            ..KeyedSpec::default()
        };
        let (form, is_empty) = (
            format!(
                "{} over the last {}",
                keyed_fn.combiner.name(),
                humantime::format_duration(length)
            ),
            keyed_fn.length == 0,
        );
        let results = self.keyed("trailing", form, spec, keyed_fn);
        if is_empty {
            results.pipeline.builder().refuse(
                results.port.step,
                "invalid",
                "its length is zero",
                "give at least a microsecond",
            );
        }
        results
    }

    /// Each value with the results over the last `count` of its key: itself, and those just before it. They go in the order of
    /// [`sliding_windows_of`](Self::sliding_windows_of), and a key keeps `count` for as long as its window of time lasts.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let sums = pipeline.create([1, 2, 4].map(|n| ((), n))).trailing_count(2, |a| a.sum(|&n| n)).values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sums.take(), [(1, 1), (2, 3), (4, 6)]);
    /// ```
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn trailing_count<C: CombineFn<V>>(
        self,
        count: usize,
        build: impl FnOnce(Aggregates<V>) -> C,
    ) -> PCollection<(K, (V, C::Output))> {
        let (length, combiner) = (
            count.try_into().unwrap_or(i64::MAX),
            build(Aggregates::new()),
        );
        let form = format!("{} over the last {count} values", combiner.name());
        let spec = KeyedSpec {
            order: self.counting_order(),
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let keyed_fn = Trailing {
            length,
            by_count: true,
            combiner,
            types: PhantomData,
        };
        let results = self.keyed("trailing_count", form, spec, keyed_fn);
        if count == 0 {
            results.pipeline.builder().refuse(
                results.port.step,
                "invalid",
                "its count is zero",
                "give at least 1",
            );
        }
        results
    }
}
