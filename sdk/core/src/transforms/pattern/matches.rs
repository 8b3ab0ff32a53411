//! The types that give user code the events of a complete or partial pattern match.
//!
//! A pattern is a sequence of named *steps*, as in Flink's CEP library. A step *takes* an event by
//! adding the event to the match.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Step;
use crate::state::Rows;
use crate::time::Timestamp;

/// The events that matched a [`Pattern`](super::Pattern), in order.
///
/// # Panics
/// The methods that take a step name panic if the pattern has no such step. The panic fails the
/// job, and its message lists the valid names.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Match<V> {
    /// The matched events. There is always at least one.
    pub events: Vec<Event<V>>,
    #[serde(skip)]
    step_names: StepNames,
}

impl<V: fmt::Debug> fmt::Debug for Match<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Match")
            .field("events", &self.events)
            .finish()
    }
}

/// The names of a pattern's steps, which are used only to detect a mistyped name.
///
/// The names are not part of a match's value: comparison and hashing ignore them, and a
/// deserialized match has none.
#[derive(Clone, Default)]
pub(super) struct StepNames(Option<Arc<[Arc<str>]>>);

impl StepNames {
    pub(super) fn of<V>(steps: &[Step<V>]) -> Self {
        Self(Some(
            steps.iter().map(|step| Arc::clone(&step.name)).collect(),
        ))
    }

    /// Panics if the names are known and do not include `step`.
    #[track_caller]
    fn assert_contains(&self, step: &str) {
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
#[non_exhaustive]
pub struct Event<V> {
    /// The name of the pattern step that took the event.
    pub step: Arc<str>,
    /// The event time.
    pub time: Timestamp,
    /// The event's value.
    pub value: V,
}

impl<V> Match<V> {
    /// Returns the values that the named step took, in order.
    #[track_caller]
    pub fn all(&self, step: &str) -> impl DoubleEndedIterator<Item = &V> {
        self.step_names.assert_contains(step);
        self.events
            .iter()
            .filter(move |event| *event.step == *step)
            .map(|event| &event.value)
    }

    /// Returns the first value that the named step took.
    #[track_caller]
    pub fn first(&self, step: &str) -> Option<&V> {
        self.all(step).next()
    }

    /// Returns the last value that the named step took.
    #[track_caller]
    pub fn last(&self, step: &str) -> Option<&V> {
        self.all(step).next_back()
    }
}

/// A reference to an event in a match: the index of the step that took the event, and the event's
/// sequence number within its key. Checkpoints store this tuple.
pub(super) type TakenEvent = (usize, u64);

/// The events that an incomplete match has taken so far. A condition added with
/// [`Pattern::and`](super::Pattern::and) can inspect them.
pub struct PartialMatch<'a, V> {
    pub(super) steps: &'a [Step<V>],
    pub(super) step_names: &'a StepNames,
    pub(super) taken: &'a [TakenEvent],
    /// The event time and value of each of the key's stored events, by sequence number.
    pub(super) events: &'a Rows<u64, (Timestamp, V)>,
}

impl<V> PartialMatch<'_, V> {
    /// Returns the values that the named step has taken so far, in order.
    #[track_caller]
    pub fn all(&self, step: &str) -> impl DoubleEndedIterator<Item = &V> {
        self.step_names.assert_contains(step);
        let taken = self
            .taken
            .iter()
            .filter(move |&&(step_index, _)| *self.steps[step_index].name == *step);
        taken
            .filter_map(|(_, sequence)| self.events.get(sequence))
            .map(|(_, value)| value)
    }

    /// Returns the first value that the named step has taken so far.
    #[track_caller]
    pub fn first(&self, step: &str) -> Option<&V> {
        self.all(step).next()
    }

    /// Returns the last value that the named step has taken so far.
    #[track_caller]
    pub fn last(&self, step: &str) -> Option<&V> {
        self.all(step).next_back()
    }

    /// Copies the events into an owned [`Match`].
    pub(super) fn to_match(&self) -> Match<V>
    where
        V: Clone,
    {
        let events = self.taken.iter().filter_map(|(step_index, sequence)| {
            let (time, value) = self.events.get(sequence)?.clone();
            Some(Event {
                step: Arc::clone(&self.steps[*step_index].name),
                time,
                value,
            })
        });
        Match {
            events: events.collect(),
            step_names: self.step_names.clone(),
        }
    }
}
