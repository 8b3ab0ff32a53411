//! Joins of two keyed collections, and co-groups of several.
//!
//! Start with [`PCollection::join`], choose a rule for which values *match*, and then choose an
//! inner or outer join. Output is emitted in batches (bundles) of limited size, however many
//! matches one value has.
//!
//! A *grouping* is a step that groups by key and window, such as `group_by_key`. A *retraction* is
//! an element that cancels an equal, earlier element. An element is *too late* if it arrives after
//! the join has stopped accepting its window or event time. `with_too_late` captures such elements.

mod co_group;
mod interval;
mod lookup;
mod tables;
mod window;

use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::element::{Data, Key};
use crate::graph::{PCollection, Port};
use crate::model::pane::Pane;
use crate::operators::keyed::{self, KeyedFn, KeyedSpec};
use crate::time::in_micros;
pub use co_group::CoGroup;
use interval::TimeBounds;
pub use lookup::Lookup;

/// The input number of a join's left input.
const LEFT: usize = 0;
/// The input number of a join's right input.
const RIGHT: usize = 1;

/// A value from the left or the right input of a join.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Either<L, R> {
    /// A value from the left input.
    #[serde(rename = "l")]
    Left(L),
    /// A value from the right input.
    #[serde(rename = "r")]
    Right(R),
}

/// An output row of a join: a left value, a right value, or both.
type JoinedRow<L, R> = (Option<L>, Option<R>);

/// A collection in which each value is tagged with the input that it came from.
type Tagged<K, L, R> = PCollection<(K, Either<L, R>)>;

/// For each input on which `with_too_late` was called, a channel on which the join sends back the
/// port (the step and output number) of that input's too-late elements. The index is the input's
/// number.
type TooLateSenders = [Option<Sender<Port>>; 2];

impl<L: Clone, R: Clone> Either<L, R> {
    /// Returns the number of the input that the value came from.
    fn input_number(&self) -> usize {
        match self {
            Self::Left(_) => LEFT,
            Self::Right(_) => RIGHT,
        }
    }

    /// Returns the value if it came from the left input.
    fn into_left(self) -> Option<L> {
        match self {
            Self::Left(left) => Some(left),
            Self::Right(_) => None,
        }
    }

    /// Returns the value if it came from the right input.
    fn into_right(self) -> Option<R> {
        match self {
            Self::Left(_) => None,
            Self::Right(right) => Some(right),
        }
    }

    /// Returns the row that an outer join emits for this value if it has no match.
    fn into_unmatched_row(self) -> JoinedRow<L, R> {
        match self {
            Self::Left(left) => (Some(left), None),
            Self::Right(right) => (None, Some(right)),
        }
    }

    /// Returns the row that pairs this value with `partner`, which is from the other input.
    fn joined_with(&self, partner: &Self) -> JoinedRow<L, R> {
        match self {
            Self::Left(left) => (Some(left.clone()), partner.clone().into_right()),
            Self::Right(right) => (partner.clone().into_left(), Some(right.clone())),
        }
    }
}

impl<K: Key, L: Data> PCollection<(K, L)> {
    /// Starts a join by key, with this collection as the left input.
    ///
    /// Next, call a method of [`Join`] to choose which values match. Then choose an inner or outer
    /// join.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let orders = pipeline
    ///     .create([(1, at("12:00")), (2, at("12:01"))])
    ///     .with_timestamps(|order| order.1);
    /// let payments = pipeline
    ///     .create([(1, at("12:10")), (2, at("14:00"))])
    ///     .with_timestamps(|payment| payment.1);
    /// let paid = orders
    ///     .join(payments)
    ///     .between(mins(0), hours(1))
    ///     .left_outer()
    ///     .map_values(|(_, payment)| payment)
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(paid.take_sorted(), [(1, Some(at("12:10"))), (2, None)]);
    /// ```
    pub fn join<R: Data>(self, right: PCollection<(K, R)>) -> Join<K, L, R> {
        Join { left: self, right }
    }
}

/// The two inputs of a join, from [`PCollection::join`]. Its methods choose which values match.
#[must_use = "choose which values match, such as with `by_window` or `between`"]
pub struct Join<K, L, R> {
    left: PCollection<(K, L)>,
    right: PCollection<(K, R)>,
}

/// The rule for which values with the same key match.
enum MatchRule {
    /// Values match if they are in the same window.
    Window,
    /// Values match if the right value's event time minus the left value's is within these bounds.
    Interval(TimeBounds),
    /// Any two values match, as long as neither has been retracted.
    Tables,
}

/// A join whose matching rule has been chosen. Finish it with [`inner`](Self::inner),
/// [`left_outer`](Self::left_outer), [`right_outer`](Self::right_outer) or
/// [`full_outer`](Self::full_outer).
#[must_use = "call `inner`, or one of the outer joins"]
pub struct Pairing<K, L, R> {
    join: Join<K, L, R>,
    rule: MatchRule,
}

impl<K: Key, L: Data, R: Data> Join<K, L, R> {
    /// Matches values that are in the same window. Both inputs must use the same window function,
    /// which may be a merging function such as sessions.
    ///
    /// This join is a grouping. Values stay in state until their window expires, and the trigger,
    /// the allowed lateness and retractions work as in any other grouping.
    ///
    /// If a window can have several panes, the window must be in retracting mode, so that an
    /// unmatched row is retracted when its match arrives.
    pub fn by_window(self) -> Pairing<K, L, R> {
        Pairing {
            join: self,
            rule: MatchRule::Window,
        }
    }

    /// Matches values if the right value's event time is from `min` to `max` after the left value's
    /// event time, inclusive. This is an interval join.
    ///
    /// A pair is emitted as soon as both values have arrived. The pair has the later of their event
    /// times, and is in the global window.
    ///
    /// A value stays in state until the watermarks of both inputs pass the time of its last
    /// possible match plus the allowed lateness. Only then can an outer join emit the value as
    /// unmatched. The unmatched row has the time of that last possible match, or the value's own
    /// event time if that is later.
    ///
    /// A value that arrives more than the allowed lateness behind the watermark is
    /// [too late](PCollection::with_too_late). The pipeline fails validation if an input has
    /// retractions.
    pub fn between(self, min: Duration, max: Duration) -> Pairing<K, L, R> {
        let bounds = TimeBounds {
            lower: in_micros(min),
            upper: in_micros(max),
        };
        Pairing {
            join: self,
            rule: MatchRule::Interval(bounds),
        }
    }

    /// Matches values if the right value's event time is at most `before` earlier and at most
    /// `after` later than the left value's event time. The rules for output times, state and
    /// lateness are those of [`between`](Self::between).
    pub fn within(self, before: Duration, after: Duration) -> Pairing<K, L, R> {
        let bounds = TimeBounds {
            lower: -in_micros(before),
            upper: in_micros(after),
        };
        Pairing {
            join: self,
            rule: MatchRule::Interval(bounds),
        }
    }

    /// Joins the inputs as two changing tables, whose rows are the values that have not been
    /// retracted.
    ///
    /// Whenever either table changes, the join retracts the rows that are no longer valid and emits
    /// the new rows, in the global window. Event time is ignored, and no value is late.
    ///
    /// A value stays in state until it is retracted, so an input without retractions is kept
    /// forever. To keep only each key's latest value, apply
    /// [`latest_per_key`](PCollection::latest_per_key) to the input first.
    pub fn tables(self) -> Pairing<K, L, R> {
        Pairing {
            join: self,
            rule: MatchRule::Tables,
        }
    }

    /// Merges both inputs into one collection without matching them, and tags each value with its
    /// input. A following [`stateful`](PCollection::stateful) step can then keep one state for both
    /// inputs, like a `KeyedCoProcessFunction` in Flink.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let limits = pipeline.create([('a', 5)]).with_timestamps(|_| at("12:00"));
    /// let amounts = pipeline.create([('a', 2.5), ('a', 7.5)]).with_timestamps(|_| at("12:01"));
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
        // Until this guard is dropped, new steps are part of the composite transform of this name.
        let _nesting = self.left.pipeline.nest("either");
        let [left, right] = self.tag_inputs();
        left.flatten_with(right)
    }

    /// Adds a step that shuffles both inputs by key, and calls `keyed_fn` with each value and its
    /// key's state. Checkpoints store `description`, to detect that the join has changed. `spec`
    /// tells validation and the operator what `keyed_fn` needs and can handle.
    #[track_caller]
    fn add_keyed_step<J: KeyedFn<Key = K, Input = Either<L, R>>>(
        self,
        description: String,
        spec: KeyedSpec,
        keyed_fn: J,
    ) -> PCollection<J::Output> {
        let pipeline = self.left.pipeline.clone();
        let too_late_senders = self.too_late_senders();
        let keeps_too_late = too_late_senders.each_ref().map(Option::is_some);
        let [left, right] = self.tag_inputs();
        let spec = KeyedSpec {
            // Keep one state for all of a key's windows, and emit into the global window.
            ignores_windows: true,
            ..spec
        };
        let (rows, too_late) = keyed::add(
            &pipeline,
            // "match" is the step's name.
            ("match", description),
            vec![left.port, right.port],
            keeps_too_late,
            spec,
            keyed_fn,
        );
        if let Some(too_late) = too_late {
            Self::split_too_late(too_late, &too_late_senders);
        }
        rows
    }

    /// Returns the channel senders that `with_too_late` has attached to the inputs, if any.
    fn too_late_senders(&self) -> TooLateSenders {
        [self.left.too_late.clone(), self.right.too_late.clone()]
    }

    /// Wraps the values of both inputs in [`Either`], so that the inputs have the same type.
    #[track_caller]
    fn tag_inputs(self) -> [Tagged<K, L, R>; 2] {
        let left = self
            .left
            .map_as("left", |(key, left)| (key, Either::Left(left)));
        let right = self
            .right
            .map_as("right", |(key, right)| (key, Either::Right(right)));
        let right = left.pipeline.check_same_pipeline(right);
        [left, right]
    }

    /// Splits the join's too-late elements by input, and sends each input's port to the
    /// `with_too_late` call that asked for it.
    #[track_caller]
    fn split_too_late(too_late: PCollection<Pane<(K, Either<L, R>)>>, senders: &TooLateSenders) {
        if let Some(sender) = &senders[LEFT] {
            let left = too_late
                .clone()
                .filter_map(|pane| untag(pane, Either::into_left));
            _ = sender.send(left.port);
        }
        if let Some(sender) = &senders[RIGHT] {
            let right = too_late
                .clone()
                .filter_map(|pane| untag(pane, Either::into_right));
            _ = sender.send(right.port);
        }
    }
}

/// Unwraps the tagged value of a too-late record, or returns `None` if the value is from the input
/// that `select` does not pick.
fn untag<K, V, L, R>(
    pane: Pane<(K, Either<L, R>)>,
    select: fn(Either<L, R>) -> Option<V>,
) -> Option<Pane<(K, V)>> {
    let (key, tagged) = pane.value;
    Some(Pane {
        value: (key, select(tagged)?),
        window: pane.window,
        time: pane.time,
        timing: pane.timing,
        index: pane.index,
        last: pane.last,
        retraction: pane.retraction,
    })
}

impl<K: Key, L: Data, R: Data> Pairing<K, L, R> {
    /// Adds the join's steps.
    ///
    /// `keeps_unmatched` says whether unmatched values are emitted, and is indexed by input number.
    /// `to_output` converts a row to the result type of the inner or outer join.
    #[track_caller]
    fn add_steps<T: Data>(
        self,
        keeps_unmatched: [bool; 2],
        to_output: impl Fn(JoinedRow<L, R>) -> Option<T> + Copy + Send + Sync + 'static,
    ) -> PCollection<(K, T)> {
        let _nesting = self.join.left.pipeline.nest("join");
        let rows = match self.rule {
            MatchRule::Window => return window::join(self.join, keeps_unmatched, to_output),
            MatchRule::Interval(bounds) => interval::join(self.join, bounds, keeps_unmatched),
            MatchRule::Tables => tables::join(self.join, keeps_unmatched),
        };
        rows.filter_map(move |(key, row)| Some((key, to_output(row)?)))
    }

    /// Emits only the matching pairs.
    #[track_caller]
    pub fn inner(self) -> PCollection<(K, (L, R))> {
        self.add_steps([false, false], |(left, right)| left.zip(right))
    }

    /// Emits the matching pairs, and each unmatched left value paired with `None`.
    #[track_caller]
    pub fn left_outer(self) -> PCollection<(K, (L, Option<R>))> {
        self.add_steps([true, false], |(left, right)| Some((left?, right)))
    }

    /// Emits the matching pairs, and each unmatched right value paired with `None`.
    #[track_caller]
    pub fn right_outer(self) -> PCollection<(K, (Option<L>, R))> {
        self.add_steps([false, true], |(left, right)| Some((left, right?)))
    }

    /// Emits the matching pairs, and each unmatched value of either input paired with `None`.
    #[track_caller]
    pub fn full_outer(self) -> PCollection<(K, JoinedRow<L, R>)> {
        self.add_steps([true, true], Some)
    }
}
