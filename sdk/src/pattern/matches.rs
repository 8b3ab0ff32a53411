//! The events of a match, and of one that is still being made.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Step;
use crate::state::Rows;
use crate::time::Timestamp;

/// The events that a pattern took, in order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Match<V> {
    /// There is at least one.
    pub events: Vec<Event<V>>,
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
    pub fn all(&self, step: &str) -> impl DoubleEndedIterator<Item = &V> {
        self.events.iter().filter(move |event| *event.step == *step).map(|event| &event.value)
    }

    /// The first value that a step took.
    pub fn first(&self, step: &str) -> Option<&V> {
        self.all(step).next()
    }

    /// The last value that a step took.
    pub fn last(&self, step: &str) -> Option<&V> {
        self.all(step).next_back()
    }
}

/// For each event that has been taken: the position of its step, and its number among the key's events.
pub(super) type Taken = Vec<(usize, u64)>;

/// What a partial match has taken, for a [condition](super::Pattern::and) to look at.
pub struct SoFar<'a, V> {
    pub(super) steps: &'a [Step<V>],
    pub(super) taken: &'a [(usize, u64)],
    pub(super) events: &'a Rows<u64, (Timestamp, V)>,
}

impl<V> SoFar<'_, V> {
    /// The values that a step has taken, in order.
    pub fn all(&self, step: &str) -> impl DoubleEndedIterator<Item = &V> {
        let taken = self.taken.iter().filter(move |&&(position, _)| *self.steps[position].name == *step);
        taken.filter_map(|(_, number)| self.events.get(number)).map(|(_, value)| value)
    }

    /// The first value that a step has taken.
    pub fn first(&self, step: &str) -> Option<&V> {
        self.all(step).next()
    }

    /// The last value that a step has taken.
    pub fn last(&self, step: &str) -> Option<&V> {
        self.all(step).next_back()
    }

    pub(super) fn to_match(&self) -> Match<V>
    where
        V: Clone,
    {
        let events = self.taken.iter().filter_map(|(position, number)| {
            let (time, value) = self.events.get(number)?.clone();
            Some(Event { step: Arc::clone(&self.steps[*position].name), time, value })
        });
        Match { events: events.collect() }
    }
}
