//! Benchmarks of user-defined state and timers, and of deduplication.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`).
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. Times are in
//! microseconds. `KEYS` is a Zipf-like distribution of 131,071 keys, and `KEYS.event` generates the
//! event that has a given index. `blocks` gives the events' indices in ranges, each with the
//! watermark that follows the range. `plain::in_order` gives the events in order of event time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};
use panewise::prelude::*;
use panewise::stateful::Stateful;

use crate::digest::{Digest, mix, row, text};
use crate::events::{Event, KEYS, SECOND, blocks, duration, time};
use crate::{plain, source};

/// After this long without an event, a key is reported with its count and forgotten.
const SILENCE: i64 = 10 * SECOND;

/// Builds the example in docs/state.md, which counts each key's events until the key has had none
/// for `SILENCE`. It then emits the key, the count and the timer's time.
fn silences(
    pipeline: &Pipeline,
    count: u64,
) -> Stateful<String, Event, u64, (String, u64, Timestamp)> {
    source::keyed(pipeline, count, KEYS)
        .stateful(|count: &mut u64, _event, cx| {
            *count += 1;
            cx.set_timer("silent", cx.time() + duration(SILENCE))
        })
        .on_timer(|count, _name, cx| {
            cx.emit((cx.key().clone(), *count, cx.time()));
            cx.clear();
            Ok(())
        })
}

/// The baseline for `silences`. When an event postpones a key's deadline, the key's old timer stays
/// in the heap. When that timer is due, it is pushed again with the new deadline.
#[derive(Default)]
struct Silences {
    /// Each key's count and deadline.
    keys: HashMap<String, (u64, i64)>,
    timers: BinaryHeap<Reverse<(i64, String)>>,
}

impl Silences {
    fn add(&mut self, event: Event) {
        let deadline = event.time + SILENCE;
        match self.keys.entry(event.key) {
            Entry::Occupied(mut key) => *key.get_mut() = (key.get().0 + 1, deadline),
            Entry::Vacant(key) => {
                self.timers.push(Reverse((deadline, key.key().clone())));
                key.insert((1, deadline));
            }
        }
    }

    fn fire(&mut self, now: i64, mut emit: impl FnMut(&str, u64, i64)) {
        while self
            .timers
            .peek()
            .is_some_and(|Reverse((due, _))| *due <= now)
        {
            let Some(Reverse((_, key))) = self.timers.pop() else {
                break;
            };
            let (count, deadline) = self.keys[&key];
            if deadline <= now {
                self.keys.remove(&key);
                emit(&key, count, deadline);
            } else {
                self.timers.push(Reverse((deadline, key)));
            }
        }
    }
}

/// Runs `silences` on the events in order of arrival. How a key's events are divided among its
/// reports then depends on timing. So the hash is proportional to the count, and the checksum
/// depends only on each key's total count.
pub(crate) mod timer {
    use super::*;

    fn hash(key: &str, count: u64) -> u64 {
        row([text(key)]).wrapping_mul(count)
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        silences(pipeline, count)
            .outputs()
            .map(|(key, count, _)| hash(&key, count))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut silences = Silences::default();
        for (indices, watermark) in blocks(count) {
            indices.for_each(|index| silences.add(KEYS.event(index)));
            silences.fire(watermark, |key, count, _| digest.add(hash(key, count)));
        }
    }
}

/// Runs `silences` on the events in order of event time.
pub(crate) mod timer_ordered {
    use super::*;

    fn hash(key: &str, count: u64, time: i64) -> u64 {
        row([text(key), count, time as u64])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        silences(pipeline, count)
            .in_event_time_order()
            .outputs()
            .map(|(key, count, time)| hash(&key, count, time.as_micros()))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut silences = Silences::default();
        let mut emit = |key: &str, count, time| digest.add(hash(key, count, time));
        plain::in_order(count, KEYS, |event| {
            silences.fire(event.time, &mut emit);
            silences.add(event);
        });
        silences.fire(i64::MAX, emit);
    }
}

/// Counts each key's visits to each item, for ever, and emits the 2nd, 4th and 8th visit and so on.
/// A *visit* is an event with that key and that `Event::item`.
pub(crate) mod state_map {
    use super::*;

    const VISITS: StateMap<u32, u64> = StateMap::named("visits");

    fn is_reported(visits: u64) -> bool {
        visits > 1 && visits.is_power_of_two()
    }

    fn hash(event: &Event, visits: u64) -> u64 {
        row([text(&event.key), event.item.into(), visits])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::keyed(pipeline, count, KEYS)
            .stateful(|(): &mut (), event, cx| {
                let visits = VISITS.get(cx, &event.item)?.unwrap_or(0) + 1;
                VISITS.insert(cx, &event.item, &visits)?;
                if is_reported(visits) {
                    cx.emit((event, visits));
                }
                Ok(())
            })
            .outputs()
            .map(|(event, visits)| hash(&event, visits))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut keys = HashMap::<String, HashMap<u32, u64>>::new();
        for event in (0..count).map(|index| KEYS.event(index)) {
            let visits = keys
                .entry_ref(event.key.as_str())
                .or_default()
                .entry(event.item)
                .or_default();
            *visits += 1;
            if is_reported(*visits) {
                digest.add(hash(&event, *visits));
            }
        }
    }
}

/// Drops duplicate events by their numeric id. One event in ten is a duplicate of one of the 4,096
/// events before it.
pub(crate) mod dedup {
    use super::*;

    /// The span of event time for which an id is remembered.
    const HORIZON: i64 = 10 * SECOND;

    fn event(index: u64) -> Event {
        // `mix` is a hash, which serves as a repeatable random number.
        let bits = mix(index ^ (1 << 62));
        let original = if bits.is_multiple_of(10) {
            index.saturating_sub(1 + (bits >> 52))
        } else {
            index
        };
        Event {
            time: time(index),
            ..KEYS.event(original)
        }
    }

    fn hash(event: &Event) -> u64 {
        row([text(&event.key), event.id])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::read(pipeline, count, |index| Some(event(index)))
            .deduplicate(duration(HORIZON), |event| event.id)
            .map(|event| hash(&event))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let (mut seen, mut by_arrival) = (HashSet::new(), VecDeque::new());
        for (indices, watermark) in blocks(count) {
            for event in indices.map(event) {
                if seen.insert(event.id) {
                    by_arrival.push_back((event.time, event.id));
                    digest.add(hash(&event));
                }
            }
            while let Some((_, id)) =
                by_arrival.pop_front_if(|(time, _)| *time + HORIZON < watermark)
            {
                seen.remove(&id);
            }
        }
    }
}
