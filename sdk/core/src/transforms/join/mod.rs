//! Joins of two keyed collections, and co-groups of several. Output leaves in bounded batches, however many rows
//! one row meets.

mod interval;
mod lookup;
mod tables;
mod window;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::pane::Pane;
use crate::operators::keyed::{self, KeyedFn, KeyedSpec};
use crate::time::in_micros;
pub use lookup::Lookup;
pub use window::CoGroup;

/// A value of either input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Either<L, R> {
    /// One of the first.
    #[serde(rename = "l")]
    Left(L),
    /// One of the second.
    #[serde(rename = "r")]
    Right(R),
}

/// A row of a join. At least one side is there.
type Row<L, R> = (Option<L>, Option<R>);

impl<L: Clone, R: Clone> Either<L, R> {
    fn index(&self) -> usize {
        usize::from(matches!(self, Self::Right(_)))
    }

    fn alone(self) -> Row<L, R> {
        match self {
            Self::Left(left) => (Some(left), None),
            Self::Right(right) => (None, Some(right)),
        }
    }

    /// The row with a value of the other input.
    fn with(&self, other: &Self) -> Row<L, R> {
        let (own, other) = (self.clone().alone(), other.clone().alone());
        (own.0.or(other.0), own.1.or(other.1))
    }
}

impl<K: Key, L: Data> PCollection<(K, L)> {
    /// Begins a join on the key. Say which values meet, and then which are kept without a match.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let orders = pipeline.create([(1, at("12:00")), (2, at("12:01"))]).with_timestamps(|order| order.1);
    /// let payments = pipeline.create([(1, at("12:10")), (2, at("14:00"))]).with_timestamps(|payment| payment.1);
    /// let paid = orders.join(payments).between(mins(0), hours(1)).left_outer().map_values(|(_, payment)| payment).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(paid.take_sorted(), [(1, Some(at("12:10"))), (2, None)]);
    /// ```
    pub fn join<R: Data>(self, right: PCollection<(K, R)>) -> Join<K, L, R> {
        Join { left: self, right }
    }
}

/// Two collections that are to be joined.
#[must_use = "say which values meet"]
pub struct Join<K, L, R> {
    left: PCollection<(K, L)>,
    right: PCollection<(K, R)>,
}

enum Rule {
    Window,
    /// The least and the greatest microseconds by which the right may follow the left.
    Interval(i64, i64),
    Tables,
}

/// A join in which both sides can be kept without a match.
#[must_use = "call `inner`, or one of the outer joins"]
pub struct Pairing<K, L, R>(Join<K, L, R>, Rule);

impl<K: Key, L: Data, R: Data> Join<K, L, R> {
    /// Values meet if they are in the same window. Both inputs must have the same windows, which may merge.
    ///
    /// It is a grouping: values are kept until their window expires, and the trigger, the lateness and retractions act as
    /// in any other. If a window can have several panes they must retract, so that no unmatched row outlives its match.
    pub fn by_window(self) -> Pairing<K, L, R> {
        Pairing(self, Rule::Window)
    }

    /// Values meet if the right one's event time is from `least` to `most` after the left one's, both included.
    ///
    /// A pair comes out as soon as both are there, at the later one's time, in the global window. A value is kept until
    /// the watermark of both inputs is the allowed lateness beyond its last possible match, and only then can it be
    /// found unmatched. It then has the time of that match, or its own if that is later. One that comes more than the
    /// lateness behind is too late. Retractions are refused.
    pub fn between(self, least: Duration, most: Duration) -> Pairing<K, L, R> {
        Pairing(self, Rule::Interval(in_micros(least), in_micros(most)))
    }

    /// As [`between`](Self::between), from `before` ahead of the left one until `after` it.
    pub fn within(self, before: Duration, after: Duration) -> Pairing<K, L, R> {
        Pairing(self, Rule::Interval(-in_micros(before), in_micros(after)))
    }

    /// Both inputs are tables, whose rows are all the values that stand. Whenever one changes, the rows of the join that no
    /// longer hold are retracted and the new ones emitted, in the global window.
    ///
    /// A value is kept until it is retracted, so an input that only grows is kept for ever: make it a table of each key's
    /// last value with [`latest_per_key`](PCollection::latest_per_key). Event time plays no part, and nothing is late.
    pub fn tables(self) -> Pairing<K, L, R> {
        Pairing(self, Rule::Tables)
    }

    /// Pairs nothing, and gives each value with its side. So a [`stateful`](PCollection::stateful) step can keep one state for both.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let (limits, amounts) = (pipeline.create([('a', 5)]), pipeline.create([('a', 2.5), ('a', 7.5)]));
    /// let (limits, amounts) = (limits.with_timestamps(|_| at("12:00")), amounts.with_timestamps(|_| at("12:01")));
    /// let excesses = limits.join(amounts).either().stateful(|limit: &mut f64, value, cx| {
    ///     match value {
    ///         Either::Left(new) => *limit = new.into(),
    ///         Either::Right(amount) if amount > *limit => cx.emit(amount),
    ///         Either::Right(_) => {}
    ///     }
    ///     Ok(())
    /// });
    /// let excesses = excesses.in_event_time_order().outputs().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(excesses.take(), [7.5]);
    /// ```
    #[track_caller]
    pub fn either(self) -> PCollection<(K, Either<L, R>)> {
        let _nesting = self.left.pipeline.nest("either");
        let (left, right) = self.tagged();
        left.flatten_with(right)
    }

    /// Both inputs under one type, and a keyed step that reads them.
    #[track_caller]
    fn keyed<J: KeyedFn<Key = K, Input = Either<L, R>>>(
        self,
        form: String,
        spec: KeyedSpec,
        keyed_fn: J,
    ) -> PCollection<J::Output> {
        let (pipeline, wanted) = (
            self.left.pipeline.clone(),
            [self.left.too_late.clone(), self.right.too_late.clone()],
        );
        let (left, right) = self.tagged();
        let spec = KeyedSpec {
            ignores_windows: true,
            ..spec
        };
        let keeps_too_late = wanted.each_ref().map(Option::is_some);
        let (rows, missed) = keyed::add(
            &pipeline,
            ("match", form),
            vec![left.port, right.port],
            keeps_too_late,
            spec,
            keyed_fn,
        );
        missed
            .into_iter()
            .for_each(|missed| Self::hand_over(missed, &wanted));
        rows
    }

    #[track_caller]
    #[allow(clippy::type_complexity)]
    fn tagged(
        self,
    ) -> (
        PCollection<(K, Either<L, R>)>,
        PCollection<(K, Either<L, R>)>,
    ) {
        let left = self
            .left
            .map_as("left", |(key, left)| (key, Either::Left(left)));
        let right = self
            .right
            .map_as("right", |(key, right)| (key, Either::Right(right)));
        let right = left.pipeline.own(right);
        (left, right)
    }

    /// Gives each input's too-late elements to whoever wants them.
    #[track_caller]
    fn hand_over(
        missed: PCollection<Pane<(K, Either<L, R>)>>,
        wanted: &[Option<std::sync::mpsc::Sender<crate::graph::Port>>; 2],
    ) {
        fn part<K, V, L: Clone, R: Clone>(
            pane: Pane<(K, Either<L, R>)>,
            pick: fn(Row<L, R>) -> Option<V>,
        ) -> Option<Pane<(K, V)>> {
            let Pane {
                value: (key, side),
                window,
                time,
                timing,
                index,
                last,
                retraction,
            } = pane;
            Some(Pane {
                value: (key, pick(side.alone())?),
                window,
                time,
                timing,
                index,
                last,
                retraction,
            })
        }
        wanted[0].as_ref().map(|wanted| {
            wanted.send(
                missed
                    .clone()
                    .filter_map(|pane| part(pane, |row| row.0))
                    .port,
            )
        });
        wanted[1].as_ref().map(|wanted| {
            wanted.send(
                missed
                    .clone()
                    .filter_map(|pane| part(pane, |row| row.1))
                    .port,
            )
        });
    }
}

impl<K: Key, L: Data, R: Data> Pairing<K, L, R> {
    /// `keeps` says for each input whether its values come out without a match.
    #[track_caller]
    fn rows<T: Data>(
        self,
        keeps: [bool; 2],
        shape: impl Fn(Row<L, R>) -> Option<T> + Copy + Send + Sync + 'static,
    ) -> PCollection<(K, T)> {
        let _nesting = self.0.left.pipeline.nest("join");
        let rows = match self.1 {
            Rule::Window => return window::join(self.0, keeps, shape),
            Rule::Interval(least, most) => interval::join(self.0, [least, most], keeps),
            Rule::Tables => tables::join(self.0, keeps),
        };
        rows.filter_map(move |(key, row)| Some((key, shape(row)?)))
    }

    /// Only the values that meet.
    #[track_caller]
    pub fn inner(self) -> PCollection<(K, (L, R))> {
        self.rows([false, false], |(left, right)| left.zip(right))
    }

    /// Also the left values that meet none.
    #[track_caller]
    pub fn left_outer(self) -> PCollection<(K, (L, Option<R>))> {
        self.rows([true, false], |(left, right)| Some((left?, right)))
    }

    /// Also the right values that meet none.
    #[track_caller]
    pub fn right_outer(self) -> PCollection<(K, (Option<L>, R))> {
        self.rows([false, true], |(left, right)| Some((left, right?)))
    }

    /// Also the values of either side that meet none.
    #[track_caller]
    pub fn full_outer(self) -> PCollection<(K, Row<L, R>)> {
        self.rows([true, true], Some)
    }
}
