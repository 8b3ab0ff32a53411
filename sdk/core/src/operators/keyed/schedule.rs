//! Tracks when each entry (the state of one key and window) next needs a visit, and the entries'
//! watermark holds.
//!
//! A [`ColdKeyInfo`] holds an entry's due time in each time domain (event time and processing
//! time), and its watermark hold. `Timestamp::MAX` means none. The type is used for entries in
//! memory as well as for *cold* entries, which have been evicted to disk.
//!
//! A *visit* handles an entry's queued element, timer or expiry that is due. A *slot* is an entry's
//! index in the state table.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::call::{TimeDomain, Timer};
use crate::model::pane::holds::Holds;
use crate::state::{ColdKeyInfo, Slot};
use crate::time::Timestamp;

/// The part of an entry that checkpoints store whole, as opposed to the entry's large collections,
/// which are stored row by row.
#[derive(Serialize, Deserialize)]
pub(super) struct EntryHead<S> {
    /// The keyed function's state.
    pub(super) state: Option<S>,
    pub(super) timers: Vec<Timer>,
    /// The last sequence number given out for this entry.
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
            timers: Vec::new(),
            sequence: 0,
            last_seen: [Timestamp::MIN; 2],
            scheduled: ColdKeyInfo::default(),
        }
    }
}

impl<S> EntryHead<S> {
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

/// The pending visits and the watermark holds of all entries.
#[derive(Default)]
pub(super) struct Schedule {
    /// The visits in time order, indexed by time domain.
    visits: [BTreeSet<(Timestamp, Slot)>; 2],
    pub(super) holds: Holds,
}

impl Schedule {
    /// Updates an entry's registration from `scheduled` to `wanted`. `now` is indexed by time
    /// domain.
    ///
    /// A visit that is only postponed stays at its old time, and is moved when that time comes.
    /// This avoids updating the set for every element.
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
                self.visits[domain].remove(&(old, slot));
                if new != Timestamp::MAX {
                    self.visits[domain].insert((new, slot));
                }
                scheduled.due[domain] = new;
            }
        }
        self.holds.replace(&mut scheduled.hold, wanted.hold);
    }

    /// Cancels the visits of an entry that is evicted from memory, and returns its due times and
    /// hold, for the state table to keep. The entry's watermark hold stays in force.
    pub(super) fn release(&mut self, slot: Slot, scheduled: ColdKeyInfo) -> ColdKeyInfo {
        for (visits, due) in self.visits.iter_mut().zip(scheduled.due) {
            visits.remove(&(due, slot));
        }
        scheduled
    }

    /// Returns the time and the slot of the earliest visit in a domain.
    pub(super) fn next(&self, domain: TimeDomain) -> Option<(Timestamp, Slot)> {
        self.visits[domain as usize].first().copied()
    }
}
