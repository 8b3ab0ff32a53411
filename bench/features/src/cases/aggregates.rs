//! Benchmarks of combiners other than the integer sum and count, in windows of a minute, under the
//! default trigger.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`).
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. Times are in
//! microseconds. `KEYS` is a Zipf-like distribution of 131,071 keys. `plain::in_windows` folds each
//! key's events in fixed windows, and calls its last argument as each window closes.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};
use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, FEW_KEYS, KEYS, SECOND, duration};
use crate::{plain, source};

const SIZE: i64 = 60 * SECOND;

fn by_minute(pipeline: &Pipeline, count: u64) -> PCollection<(String, Event)> {
    source::keyed(pipeline, count, KEYS).window_into(Window::fixed(duration(SIZE)))
}

/// Finds the ten keys with the most events in each window.
pub(crate) mod top {
    use super::*;

    const PLACES: usize = 10;

    fn hash(start: i64, best: &[(u64, String)]) -> u64 {
        best.iter().fold(start as u64, |hash, (count, key)| {
            row([hash, *count, text(key)])
        })
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        by_minute(pipeline, count)
            .count_per_key()
            .map(|(key, count)| (count, key))
            .top_globally(PLACES)
            .map_with(|best, info| hash(info.window.start.as_micros(), &best))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let add = |count: &mut u64, _: &Event| *count += 1;
        plain::in_windows(count, KEYS, SIZE, add, |start, counts| {
            let mut best = Vec::from_iter(counts.into_iter().map(|(key, count)| (count, key)));
            if best.len() > PLACES {
                best.select_nth_unstable_by(PLACES, |a, b| b.cmp(a));
                best.truncate(PLACES);
            }
            best.sort_by(|a, b| b.cmp(a));
            digest.add(hash(start, &best));
        });
    }
}

/// Finds each key's greatest amount in sliding windows of a minute, which start every second. With
/// the 8,191 keys of `FEW_KEYS`, that gives 0.8 output rows for each input event.
pub(crate) mod sliding_max {
    use super::*;

    const PERIOD: i64 = SECOND;

    fn hash(start: i64, key: &str, max: u32) -> u64 {
        row([start as u64, text(key), max.into()])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::all(pipeline, count, FEW_KEYS)
            .map(|event| (event.key, event.amount))
            .window_into(Window::sliding(duration(SIZE), duration(PERIOD)))
            .max_per_key()
            .map_with(|(key, max), info| {
                hash(info.window.start.as_micros(), &key, max.unwrap_or(0))
            })
    }

    /// For each key, the start and the maximum of each *slice* (one second of event time) whose
    /// maximum is greater than that of every later slice. The first entry has the window's maximum.
    type Peaks = HashMap<String, VecDeque<(i64, u32)>>;

    /// Emits each key's maximum for the window whose last slice starts at `last_slice`, and forgets
    /// the slices before that window.
    fn emit(peaks: &mut Peaks, last_slice: i64, digest: &mut Digest) {
        let start = last_slice + PERIOD - SIZE;
        peaks.retain(|key, peaks| {
            peaks.pop_front_if(|(slice, _)| *slice < start);
            peaks
                .front()
                .inspect(|&&(_, max)| digest.add(hash(start, key, max)))
                .is_some()
        });
    }

    /// Emits each window when its last slice closes. That misses no window, because every slice of
    /// this input has events.
    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let (mut peaks, mut last) = (Peaks::new(), 0);
        let add = |max: &mut u32, event: &Event| *max = event.amount.max(*max);
        plain::in_windows(count, FEW_KEYS, PERIOD, add, |slice, maxima| {
            for (key, max) in maxima {
                let peaks = peaks.entry(key).or_default();
                while peaks.pop_back_if(|(_, other)| *other <= max).is_some() {}
                peaks.push_back((slice, max));
            }
            last = slice;
            emit(&mut peaks, last, digest);
        });
        while !peaks.is_empty() {
            last += PERIOD;
            emit(&mut peaks, last, digest);
        }
    }
}

/// Computes the sum and the mean of an `f64` for each key and window.
pub(crate) mod float_mean {
    use super::*;

    /// Returns a multiple of 1/128, so that the baseline's ordinary `f64` sum is exact, as
    /// Panewise's sum is, and the two checksums can agree.
    fn price(event: &Event) -> f64 {
        f64::from(event.amount) * (101.0 / 128.0)
    }

    fn hash(start: i64, key: &str, sum: f64, mean: f64) -> u64 {
        row([start as u64, text(key), sum.to_bits(), mean.to_bits()])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        by_minute(pipeline, count)
            .aggregate_per_key(|a| (a.sum(price), a.mean(price)))
            .map_with(|(key, (sum, mean)), info| {
                hash(
                    info.window.start.as_micros(),
                    &key,
                    sum,
                    mean.unwrap_or(0.0),
                )
            })
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let add =
            |total: &mut (f64, u64), event: &Event| *total = (total.0 + price(event), total.1 + 1);
        plain::in_windows(count, KEYS, SIZE, add, |start, totals| {
            for (key, (sum, count)) in totals {
                digest.add(hash(start, &key, sum, sum / count as f64));
            }
        });
    }
}

/// Counts the distinct values of `Event::item` for each key and window, exactly.
pub(crate) mod distinct {
    use super::*;

    fn hash(start: i64, key: &str, items: usize) -> u64 {
        row([start as u64, text(key), items as u64])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        by_minute(pipeline, count)
            .aggregate_per_key(|a| a.distinct(|event| event.item))
            .map_with(|(key, items), info| hash(info.window.start.as_micros(), &key, items.len()))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let add = |items: &mut HashSet<u32>, event: &Event| _ = items.insert(event.item);
        plain::in_windows(count, KEYS, SIZE, add, |start, keys| {
            keys.into_iter()
                .for_each(|(key, items)| digest.add(hash(start, &key, items.len())));
        });
    }
}
