//! For the operator that runs a function with state and timers for each key, tracks when each entry
//! (the state of one key and window) next needs a visit, and the entries' watermark holds.
//!
//! A [`ColdKeyInfo`] holds an entry's due time in each time domain (event time and processing
//! time), and its watermark hold. `Timestamp::MAX` means none. Despite its name, the type is used
//! for entries in memory as well as for *cold* entries, which have been evicted to disk.
//!
//! A *visit* does the work that is due for an entry: it processes an element that has waited for
//! the watermark, fires a timer, or expires the state. A *slot* is an entry's index in the state
//! table.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use super::call::{TimeDomain, TimerList};
use crate::model::pane::holds::Holds;
use crate::state::{ColdKeyInfo, Slot, Timers};
use crate::time::{Timestamp, least};

/// The part of an entry that checkpoints store whole, as opposed to the entry's large collections,
/// which are stored row by row.
#[derive(Serialize, Deserialize)]
pub(super) struct EntryHead<S> {
    /// The state of the function that the operator runs.
    pub(super) state: Option<S>,
    pub(super) timers: TimerList,
    /// The last sequence number given out for this entry. The numbers record the order in which the
    /// entry's elements arrived.
    pub(super) sequence: u64,
    /// The greatest event time of any element and the processing time of the last element, indexed
    /// by time domain. The state's time to live counts from these.
    #[serde(with = "micros")]
    pub(super) last_seen: [Timestamp; 2],
    /// The due times and the hold that are registered for this entry in the [`Schedule`].
    #[serde(skip)]
    pub(super) scheduled: ColdKeyInfo,
}

/// Serializes a pair of timestamps as microseconds.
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

impl<S> Default for EntryHead<S> {
    fn default() -> Self {
        Self {
            state: None,
            timers: TimerList::new(),
            sequence: 0,
            last_seen: [Timestamp::MIN; 2],
            scheduled: ColdKeyInfo::default(),
        }
    }
}

impl<S> EntryHead<S> {
    /// Reads the head's fields, to prefetch them into the CPU cache. The returned number has no
    /// meaning, and only keeps the compiler from removing the reads.
    #[inline]
    pub(super) fn prefetch(&self) -> i64 {
        let sizes = self.timers.len() + usize::from(self.state.is_some());
        sizes as i64 ^ self.last_seen[0].as_micros() ^ self.scheduled.hold.as_micros()
    }

    /// Returns the index and time of the earliest timer in a domain. Among timers for the same
    /// time, the one that was set first wins.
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

/// The visits of one time domain.
///
/// A visit that is cancelled or moved stays stored at its old time, and is *stale*. When the time
/// of a stale visit comes, the operator recognises the visit as stale, because that time differs
/// from the entry's own due time.
pub(super) struct Visits {
    /// A timing wheel with the visits that are after the wheel's current time.
    wheel: Timers<Slot>,
    /// A time that is no later than any visit in `wheel`, or [`Timestamp::MAX`] if there is none.
    wheel_bound: Timestamp,
    /// The visits that were last taken from `wheel`, latest first.
    sorted: Vec<(Timestamp, Slot)>,
    /// The visits that were added when the wheel had already passed their time.
    overdue: BinaryHeap<Reverse<(Timestamp, Slot)>>,
    /// The number of stored visits, including stale visits.
    stored: usize,
    /// The number of entries that have a visit.
    live: usize,
}

impl Default for Visits {
    fn default() -> Self {
        Self {
            wheel: Timers::default(),
            wheel_bound: Timestamp::MAX,
            sorted: Vec::new(),
            overdue: BinaryHeap::new(),
            stored: 0,
            live: 0,
        }
    }
}

impl Visits {
    /// Moves an entry's visit from the time `old` to the time `new`. `Timestamp::MAX` means no
    /// visit.
    #[inline]
    pub(super) fn replace(&mut self, slot: Slot, old: Timestamp, new: Timestamp) {
        if old != Timestamp::MAX {
            self.live -= 1;
        }
        if new == Timestamp::MAX {
            return;
        }
        self.live += 1;
        self.stored += 1;
        if self.wheel.is_ahead(new) {
            self.wheel.set(new, slot);
            self.wheel_bound = self.wheel_bound.min(new);
        } else {
            self.overdue.push(Reverse((new, slot)));
        }
    }

    /// Returns whether [`Self::first`] may overlook a visit that is due at `now`.
    #[inline]
    pub(super) fn needs_refill(&self, now: Timestamp) -> bool {
        self.wheel_bound <= now
            && self.wheel_bound != Timestamp::MAX
            && self.sorted.is_empty()
            && self.overdue.is_empty()
    }

    /// Makes the next visits up to `now` available to [`Self::first`], and returns their slots.
    pub(super) fn refill(&mut self, now: Timestamp) -> Vec<Slot> {
        self.wheel
            .advance_partly(now, |time, slot| self.sorted.push((time, slot)));
        self.sorted.sort_unstable_by_key(|&visit| Reverse(visit));
        self.wheel_bound = self.wheel.lower_bound().unwrap_or(Timestamp::MAX);
        self.sorted.iter().map(|&(_, slot)| slot).collect()
    }

    /// Returns the time and slot of the earliest visit, which may be stale. Visits with equal times
    /// are in the order of their slots.
    #[inline]
    pub(super) fn first(&self) -> Option<(Timestamp, Slot)> {
        let sorted = self.sorted.last().copied();
        match self.overdue.peek() {
            Some(&Reverse(overdue)) => Some(sorted.map_or(overdue, |sorted| sorted.min(overdue))),
            None => sorted,
        }
    }

    /// Removes the first visit, which must be stale.
    pub(super) fn discard_first(&mut self) {
        if self.first() == self.sorted.last().copied() {
            self.sorted.pop();
        } else {
            self.overdue.pop();
        }
        self.stored -= 1;
    }

    /// Returns a time that is no later than any visit, or `None` if no entry has a visit.
    pub(super) fn lower_bound(&self) -> Option<Timestamp> {
        if self.live == 0 {
            return None;
        }
        Some(self.first().map_or(self.wheel_bound, |(time, _)| time))
    }

    /// Returns the time of the earliest visit, which may be stale, or `None` if no entry has a
    /// visit.
    pub(super) fn earliest_time(&self) -> Option<Timestamp> {
        if self.live == 0 {
            return None;
        }
        least(self.first().map(|(time, _)| time), self.wheel.earliest())
    }

    /// Returns the number of stale visits.
    #[inline]
    pub(super) fn stale(&self) -> usize {
        self.stored - self.live
    }
}

/// The pending visits and the watermark holds of all entries.
#[derive(Default)]
pub(super) struct Schedule {
    /// The visits, indexed by time domain.
    pub(super) visits: [Visits; 2],
    /// The times at which entries hold the output watermark.
    pub(super) holds: Holds,
}

impl Schedule {
    /// Updates an entry's registration from `scheduled` to `wanted`. `now` is indexed by time
    /// domain.
    ///
    /// A visit that is only postponed stays at its old time, and is moved when that time comes.
    /// Otherwise each element that extends the entry's time to live would store another visit.
    #[inline]
    pub(super) fn reschedule(
        &mut self,
        slot: Slot,
        scheduled: &mut ColdKeyInfo,
        wanted: ColdKeyInfo,
        now: [Timestamp; 2],
    ) {
        for (domain, now) in now.into_iter().enumerate() {
            let old = scheduled.due[domain];
            let new = wanted.due[domain];
            if new < old || (new > old && (old <= now || new == Timestamp::MAX)) {
                self.visits[domain].replace(slot, old, new);
                scheduled.due[domain] = new;
            }
        }
        self.holds.replace(&mut scheduled.hold, wanted.hold);
    }

    /// Cancels the visits of an entry that is evicted from memory, and returns its due times and
    /// hold, for the state table to keep. The entry's watermark hold stays in force.
    pub(super) fn release(&mut self, slot: Slot, scheduled: ColdKeyInfo) -> ColdKeyInfo {
        for (visits, due) in self.visits.iter_mut().zip(scheduled.due) {
            visits.replace(slot, due, Timestamp::MAX);
        }
        scheduled
    }
}
