//! Looks for the splits that a stream gains while it is read.

use std::time::Duration;

use super::splits::Split;
use crate::connector::source::{Position, Source};
use crate::error::Result;
use crate::time::Timestamp;

const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Growth<S> {
    /// The splits of all instances, by number.
    known: Vec<Position<S>>,
    due: Timestamp,
}

impl<S: Clone> Growth<S> {
    pub(super) fn new(all: &[Split<S>]) -> Self {
        Self {
            known: all.iter().map(Split::position).collect(),
            due: Timestamp::MIN,
        }
    }

    pub(super) fn due(&self) -> Timestamp {
        self.due
    }

    /// The new splits. It asks the source only if that is due, or if the split with some number has `ended`.
    pub(super) fn look(
        &mut self,
        source: &impl Source<Split = S>,
        ended: Option<(usize, Position<S>)>,
        now: Timestamp,
    ) -> Result<Vec<Split<S>>> {
        match ended {
            Some((number, position)) => self.known[number] = position,
            None if now < self.due => return Ok(Vec::new()),
            None => {}
        }
        self.due = now + PERIOD;
        let found = (self.known.len()..).zip(source.discover(&self.known)?);
        let found = Vec::from_iter(found.map(|(number, rest)| Split::new(number, rest)));
        self.known.extend(found.iter().map(Split::position));
        Ok(found)
    }
}
