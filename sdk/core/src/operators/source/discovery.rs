//! Discovers the splits that an unbounded source gains while it is being read.
//!
//! A *split* is a part of the input that one reader reads, such as a Kafka partition. `S` is the
//! source's description of the unread `rest` of a split. A `Position` is such a description, with
//! whether the split has ended. A `due` time of `Timestamp::MIN` means at once.

use std::time::Duration;

use super::splits::Split;
use crate::connector::source::{Position, Source};
use crate::error::Result;
use crate::time::Timestamp;

/// The time between two searches for new splits.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);

/// The state of split discovery for one source.
pub(super) struct SplitDiscovery<S> {
    /// The positions of the splits of all the source's parallel instances, indexed by split number.
    known: Vec<Position<S>>,
    /// The wall-clock time of the next search.
    due: Timestamp,
}

impl<S: Clone> SplitDiscovery<S> {
    pub(super) fn new(all: &[Split<S>]) -> Self {
        Self {
            known: all.iter().map(Split::position).collect(),
            due: Timestamp::MIN,
        }
    }

    /// Returns the wall-clock time of the next search.
    pub(super) fn due(&self) -> Timestamp {
        self.due
    }

    /// Records the final position of a split that has ended, and makes a search due at once.
    pub(super) fn split_ended(&mut self, number: usize, position: Position<S>) {
        self.known[number] = position;
        self.due = Timestamp::MIN;
    }

    /// Asks the source for new splits if a search is due, and returns them.
    pub(super) fn discover(
        &mut self,
        source: &impl Source<Split = S>,
        now: Timestamp,
    ) -> Result<Vec<Split<S>>> {
        if now < self.due {
            return Ok(Vec::new());
        }
        self.due = now + DISCOVERY_INTERVAL;
        let found = (self.known.len()..).zip(source.discover(&self.known)?);
        let found: Vec<_> = found
            .map(|(number, rest)| Split::new(number, rest))
            .collect();
        self.known.extend(found.iter().map(Split::position));
        Ok(found)
    }
}
