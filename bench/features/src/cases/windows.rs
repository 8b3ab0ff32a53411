//! Benchmarks of co-grouping, count windows and calendar windows.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`).
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. Times are in
//! microseconds. `KEYS` is a Zipf-like distribution of 131,071 keys. `plain::in_windows` folds each
//! key's events in fixed windows, and calls its last argument as each window closes.
//! `plain::in_order` gives the events in order of event time.

use hashbrown::HashMap;
use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, KEYS, SECOND, duration};
use crate::{plain, source};

/// Co-groups two streams of amounts by key, in windows of a minute. One stream has the events with
/// an even index, and the other has those with an odd index.
pub(crate) mod co_group {
    use super::*;

    const SIZE: i64 = 60 * SECOND;

    fn hash(start: i64, key: &str, sides: [Vec<u32>; 2]) -> u64 {
        let [even, odd] = sides.map(|amounts| amounts.into_iter().map(u64::from).sum());
        row([start as u64, text(key), even, odd])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let side = |remainder: u64| {
            source::keyed_where(pipeline, count, KEYS, move |index| index % 2 == remainder)
                .map_values(|event| event.amount)
                .window_into(Window::fixed(duration(SIZE)))
        };
        pipeline
            .co_group((side(0), side(1)))
            .map_with(|(key, (even, odd)), info| {
                hash(
                    info.window.start.as_micros(),
                    &key,
                    [even.into_vec(), odd.into_vec()],
                )
            })
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let add = |sides: &mut [Vec<u32>; 2], event: &Event| {
            sides[event.id as usize % 2].push(event.amount)
        };
        plain::in_windows(count, KEYS, SIZE, add, |start, keys| {
            for (key, sides) in keys {
                digest.add(hash(start, &key, sides));
            }
        });
    }
}

/// Groups each key's amounts into count windows of ten. Which amounts share a window depends on
/// their order, so the checksum covers only each key's total.
pub(crate) mod count_windows {
    use super::*;

    const SIZE: usize = 10;

    fn hash(key: &str, amounts: &[u32]) -> u64 {
        row([text(key)]).wrapping_mul(amounts.iter().copied().map(u64::from).sum())
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS)
            .map(|event| (event.key, event.amount))
            .windows_of(SIZE)
            .map(|(key, amounts)| hash(&key, &amounts))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut keys = HashMap::<String, Vec<u32>>::new();
        plain::in_order(count, KEYS, |event| {
            let amounts = keys.entry_ref(event.key.as_str()).or_default();
            amounts.push(event.amount);
            if amounts.len() == SIZE {
                digest.add(hash(&event.key, amounts));
                amounts.clear();
            }
        });
        for (key, amounts) in keys.iter().filter(|(_, amounts)| !amounts.is_empty()) {
            digest.add(hash(key, amounts));
        }
    }
}

/// Counts each key's events on each calendar day in London. The events start on 1 January, when
/// London's time is UTC, so the baseline can use fixed windows of 24 hours.
pub(crate) mod calendar {
    use super::*;

    const DAY: i64 = 24 * 3600 * SECOND;

    fn hash(start: i64, key: &str, events: u64) -> u64 {
        row([start as u64, text(key), events])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, KEYS)
            .map(|event| event.key)
            .window_into(Window::calendar_days("Europe/London"))
            .count_per_element()
            .map_with(|(key, events), info| hash(info.window.start.as_micros(), &key, events))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let add = |events: &mut u64, _: &Event| *events += 1;
        plain::in_windows(count, KEYS, DAY, add, |start, keys| {
            for (key, events) in keys {
                digest.add(hash(start, &key, events));
            }
        });
    }
}
