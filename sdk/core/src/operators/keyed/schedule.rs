//! When each key and window next needs a visit, and which times they hold the watermark at.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::call::{TimeDomain, Timer};
use crate::model::pane::holds::Holds;
use crate::state::{Slot, Ticket};
use crate::time::Timestamp;

/// The part of a key and window's state that is stored whole.
#[derive(Serialize, Deserialize)]
pub(super) struct Head<S> {
    pub(super) state: Option<S>,
    pub(super) timers: Vec<Timer>,
    pub(super) sequence: u64,
    /// The event time and the clock of the last element, from which a lifetime counts.
    #[serde(with = "micros")]
    pub(super) last_seen: [Timestamp; 2],
    /// What it has in the [`Schedule`].
    #[serde(skip)]
    pub(super) booked: Ticket,
}

mod micros {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::time::Timestamp;

    pub(super) fn serialize<S: Serializer>(
        times: &[Timestamp; 2],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        times.map(Timestamp::as_micros).serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<[Timestamp; 2], D::Error> {
        <[i64; 2]>::deserialize(deserializer).map(|times| times.map(Timestamp::from_micros))
    }
}

impl<S> Default for Head<S> {
    fn default() -> Self {
        Self {
            state: None,
            timers: Vec::new(),
            sequence: 0,
            last_seen: [Timestamp::MIN; 2],
            booked: Ticket::default(),
        }
    }
}

impl<S> Head<S> {
    /// The position and time of the first timer of a domain. Of those that are set for one time, it is the oldest.
    pub(super) fn first_timer(&self, domain: TimeDomain) -> Option<(usize, Timestamp)> {
        let timers = self
            .timers
            .iter()
            .enumerate()
            .filter(|(_, timer)| timer.domain == domain);
        timers
            .map(|(position, timer)| (position, timer.time))
            .min_by_key(|&(_, time)| time)
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    visits: [BTreeSet<(Timestamp, Slot)>; 2],
    pub(super) holds: Holds,
}

impl Schedule {
    /// Brings an entry's booking up to date. A visit that has moved to later stays, and is moved when it comes.
    #[inline]
    pub(super) fn book(
        &mut self,
        slot: Slot,
        booked: &mut Ticket,
        wanted: Ticket,
        now: [Timestamp; 2],
    ) {
        for (domain, now) in now.into_iter().enumerate() {
            let (old, new) = (booked.due[domain], wanted.due[domain]);
            if new < old || (new > old && (old <= now || new == Timestamp::MAX)) {
                self.visits[domain].remove(&(old, slot));
                self.visits[domain].extend((new != Timestamp::MAX).then_some((new, slot)));
                booked.due[domain] = new;
            }
        }
        self.holds.replace(&mut booked.hold, wanted.hold);
    }

    /// Cancels the visits of an entry that leaves memory. Its hold stays in force.
    pub(super) fn release(&mut self, slot: Slot, booked: Ticket) -> Ticket {
        self.visits
            .iter_mut()
            .zip(booked.due)
            .for_each(|(visits, due)| _ = visits.remove(&(due, slot)));
        booked
    }

    pub(super) fn next(&self, domain: TimeDomain) -> Option<(Timestamp, Slot)> {
        self.visits[domain as usize].first().copied()
    }
}
