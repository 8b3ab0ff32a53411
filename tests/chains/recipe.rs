//! A pipeline and its input as plain data, with the user's closures. Times are in microseconds and
//! small, so that elements and watermarks often fall exactly on a window's edge.

use std::fmt;

use panewise::prelude::{Emit, Mode, PaneTime, Trigger};

/// A key and a value.
pub(crate) type Pair = (i64, i64);
/// What a grouping groups by: the key, and under `distinct` also the value.
pub(crate) type GroupKey = (i64, Option<i64>);
/// A window's start and end.
pub(crate) type Span = (i64, i64);
/// The results of a grouping, in order. Every aggregate is written as a sorted list.
pub(crate) type Results = Vec<(GroupKey, Span, Vec<i64>)>;

pub(crate) struct Recipe {
    pub(crate) script: Vec<Event>,
    /// The steps before the last grouping.
    pub(crate) steps: Vec<Step>,
    pub(crate) last: Aggregate,
    pub(crate) last_mode: Mode,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Element(Pair, i64),
    Watermark(i64),
    Clock(i64),
}

#[derive(Debug)]
pub(crate) enum Step {
    Window(Settings),
    Group(Aggregate),
    Each(Each),
    Reshuffle,
    FinalValues,
    /// Two branches that read the same collection and are flattened.
    Fork([Vec<Step>; 2]),
    /// Notes whether retractions pass.
    Probe,
}

/// What a `window_into` states. The rest is inherited.
#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) windows: Option<Windows>,
    pub(crate) trigger: Option<Trigger>,
    pub(crate) mode: Option<Mode>,
    pub(crate) lateness: Option<i64>,
    pub(crate) pane_time: Option<PaneTime>,
    pub(crate) on_time: Option<Emit>,
    pub(crate) closing: Option<Emit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Windows {
    Global,
    Fixed { size: i64, offset: i64 },
    Sliding { size: i64, period: i64, offset: i64 },
    Sessions { gap: i64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Aggregate {
    Sum,
    Count,
    Max,
    Top(usize),
    Distinct,
    GroupByKey,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Each {
    Rekey(i64),
    KeyByValue(i64),
    DropMultiplesOf(i64),
    Expand(i64),
}

impl Each {
    pub(crate) fn apply(self, (key, value): Pair) -> Vec<Pair> {
        match self {
            Self::Rekey(keys) => vec![((key + 1) % keys, value)],
            Self::KeyByValue(keys) => vec![(value.rem_euclid(keys), key + value)],
            Self::DropMultiplesOf(n) => Vec::from_iter((value % n != 0).then_some((key, value))),
            Self::Expand(most) => (0..value.rem_euclid(most + 1))
                .map(|n| (key + n / 2, value - n))
                .collect(),
        }
    }
}

/// Turns a result into the next step's elements: at most three, or chained groups would grow
/// without bound.
pub(crate) fn spread(((key, _), values): (GroupKey, Vec<i64>)) -> Vec<Pair> {
    values
        .chunks(values.len().div_ceil(3).max(1))
        .map(|chunk| (key, chunk.iter().sum()))
        .collect()
}

impl Recipe {
    /// How many steps match, with the last grouping and those in branches.
    pub(crate) fn count(&self, matches: fn(&Step) -> bool) -> usize {
        let last = Step::Group(self.last);
        let (mut unseen, mut count) = (Vec::from_iter(self.steps.iter().chain([&last])), 0);
        while let Some(step) = unseen.pop() {
            count += usize::from(matches(step));
            if let Step::Fork(branches) = step {
                unseen.extend(branches.iter().flatten());
            }
        }
        count
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.script)?;
        self.steps
            .iter()
            .try_for_each(|step| writeln!(f, "  {step:?}"))?;
        write!(f, "  Group({:?})", self.last)
    }
}
