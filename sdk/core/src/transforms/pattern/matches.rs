//! The events of a match, and of one that is still being made.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Step;
use crate::state::Rows;
use crate::time::Timestamp;

/// The events that a pattern took, in order.
///
/// Asking it for a step that the pattern does not have is a panic, which fails the job with the names that there are.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Match<V> {
    /// There is at least one.
    pub events: Vec<Event<V>>,
    #[serde(skip)]
    steps: StepNames,
}

impl<V: fmt::Debug> fmt::Debug for Match<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Match")
            .field("events", &self.events)
            .finish()
    }
}

/// The names of a pattern's steps. They only serve to catch a mistyped one, so they are no part of a match's value, and
/// a match that has been decoded has none.
#[derive(Clone, Default)]
pub(super) struct StepNames(Option<Arc<[Arc<str>]>>);

impl StepNames {
    pub(super) fn of<V>(steps: &[Step<V>]) -> Self {
        Self(Some(
            steps.iter().map(|step| Arc::clone(&step.name)).collect(),
        ))
    }

    #[track_caller]
    fn check(&self, step: &str) {
        if let Some(names) = &self.0
            && !names.iter().any(|name| **name == *step)
        {
            panic!(
                "the pattern has no step `{step}`; its steps are `{}`",
                names.join("`, `")
            );
        }
    }
}

impl PartialEq for StepNames {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for StepNames {}

impl PartialOrd for StepNames {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for StepNames {
    fn cmp(&self, _: &Self) -> Ordering {
        Ordering::Equal
    }
}

impl Hash for StepNames {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// One event of a [`Match`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Event<V> {
    /// The name of the step that took it.
    pub step: Arc<str>,
    /// Its event time.
    pub time: Timestamp,
    /// The value.
    pub value: V,
}

impl<V> Match<V> {
    /// The values that a step took, in order.
    #[track_caller]
    pub fn all(&self, step: &str) -> impl DoubleEndedIterator<Item = &V> {
        self.steps.check(step);
        self.events
            .iter()
            .filter(move |event| *event.step == *step)
            .map(|event| &event.value)
    }

    /// The first value that a step took.
    #[track_caller]
    pub fn first(&self, step: &str) -> Option<&V> {
        self.all(step).next()
    }

    /// The last value that a step took.
    #[track_caller]
    pub fn last(&self, step: &str) -> Option<&V> {
        self.all(step).next_back()
    }
}

/// For each event that has been taken: the position of its step, and its number among the key's events.
pub(super) type Taken = Vec<(usize, u64)>;

/// What a partial match has taken, for a [condition](super::Pattern::and) to look at.
pub struct PartialMatch<'a, V> {
    pub(super) steps: &'a [Step<V>],
    pub(super) names: &'a StepNames,
    pub(super) taken: &'a [(usize, u64)],
    pub(super) events: &'a Rows<u64, (Timestamp, V)>,
}

impl<V> PartialMatch<'_, V> {
    /// The values that a step has taken, in order.
    #[track_caller]
    pub fn all(&self, step: &str) -> impl DoubleEndedIterator<Item = &V> {
        self.names.check(step);
        let taken = self
            .taken
            .iter()
            .filter(move |&&(position, _)| *self.steps[position].name == *step);
        taken
            .filter_map(|(_, number)| self.events.get(number))
            .map(|(_, value)| value)
    }

    /// The first value that a step has taken.
    #[track_caller]
    pub fn first(&self, step: &str) -> Option<&V> {
        self.all(step).next()
    }

    /// The last value that a step has taken.
    #[track_caller]
    pub fn last(&self, step: &str) -> Option<&V> {
        self.all(step).next_back()
    }

    pub(super) fn to_match(&self) -> Match<V>
    where
        V: Clone,
    {
        let events = self.taken.iter().filter_map(|(position, number)| {
            let (time, value) = self.events.get(number)?.clone();
            Some(Event {
                step: Arc::clone(&self.steps[*position].name),
                time,
                value,
            })
        });
        Match {
            events: events.collect(),
            steps: self.names.clone(),
        }
    }
}
