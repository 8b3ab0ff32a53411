//! The throughput workloads, written as a user would write them. Each workload returns the hash of
//! each row of its result. Its argument `count` is the number of events to generate.
//!
//! `hash_row` hashes a row whose fields are numbers. `fnv` converts text to such a number by
//! hashing it, and `ms` converts a time to milliseconds. `Events::new(count, keys, make)` is the
//! generated stream, which calls `make` with each event's index, a random key below `keys`, and a
//! random value.

use std::path::Path;

use compact_str::{CompactString, format_compact};
use panewise::prelude::*;
use panewise::source::Clock;
use panewise_bench::{Events, fnv, hash_row, ms};
use serde::Deserialize;

/// The number of distinct keys in most workloads.
const KEYS: u64 = 10_000;
/// The number of distinct keys in [`join`].
const JOIN_KEYS: u64 = 500_000;
/// The number of distinct keys in [`sessions`].
const SESSION_KEYS: u64 = 1_000_000;

/// Makes a generated event into a key and a value.
fn key_value(_index: u64, key: u64, value: u64) -> (u64, u64) {
    (key, value)
}

/// Applies a cheap map and filter, and then sums the values of each key and window.
fn windowed_sums(events: PCollection<(u64, u64)>, window: Window) -> PCollection<(u64, u64)> {
    events
        .map_values(|value| 3 * value + 1)
        .filter(|(_, amount)| amount % 5 != 0)
        .window_into(window)
        .sum_per_key()
}

/// Hashes each sum together with its window and key.
fn hash_sums(sums: PCollection<(u64, u64)>) -> PCollection<u64> {
    sums.map_with(|(key, sum), info| hash_row([ms(info.window.start), key, sum]))
}

/// Sums the values of each key in tumbling windows of ten seconds.
pub(crate) fn tumble(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    hash_sums(windowed_sums(
        pipeline.read(Events::new(count, KEYS, key_value)),
        Window::fixed(secs(10)),
    ))
}

/// Runs [`tumble`] on input in which half of all events have the key 0.
pub(crate) fn skewed(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    // The generator gives twice as many keys, and the lower half of them all become 0.
    let element = |_, key: u64, value| (key.saturating_sub(KEYS), value);
    hash_sums(windowed_sums(
        pipeline.read(Events::new(count, 2 * KEYS, element)),
        Window::fixed(secs(10)),
    ))
}

/// Runs [`tumble`] with early panes, late panes and retractions.
///
/// Each window has an early pane for each second of processing time. One event in twenty is late,
/// and fires a pane of its own. Each pane retracts the previous pane of its key and window. The
/// panes feed a second sum over groups of a hundred keys. The result is the panes of that second
/// sum that have not been retracted at the end. `clock` says whether processing time is the wall
/// clock or follows the events' times.
pub(crate) fn rich(pipeline: &Pipeline, count: u64, clock: Clock) -> PCollection<u64> {
    let window = Window::fixed(secs(10))
        .trigger(AtWatermark.early(AtPeriod(secs(1))).late(AtCount(1)))
        .allowed_lateness(secs(20))
        .retracting();
    let events = pipeline.read(Events::new(count, KEYS, key_value).with_late_events(clock));
    let totals = windowed_sums(events, window)
        .map(|(key, sum)| (key / 100, sum))
        .sum_per_key();
    // `with_panes` makes each retraction an ordinary element that has a flag. The checksum is the
    // sum of all hashes, so a negated hash cancels the pane that is retracted.
    hash_sums(totals).with_panes().map(|pane| {
        if pane.retraction {
            pane.value.wrapping_neg()
        } else {
            pane.value
        }
    })
}

/// Counts the events of each key in windows of ten seconds that slide by one second.
pub(crate) fn slide(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events::new(count, KEYS, key_value))
        .window_into(Window::sliding(secs(10), secs(1)))
        .count_per_key()
        .map_with(|(key, count), info| hash_row([ms(info.window.start), key, count]))
}

/// Counts the events of each key in sessions with a gap of ten seconds.
pub(crate) fn sessions(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events::new(count, SESSION_KEYS, key_value))
        .keys()
        .window_into(Window::sessions(secs(10)))
        .count_per_element()
        .map_with(|(key, count), info| {
            hash_row([ms(info.window.start), ms(info.window.end), key, count])
        })
}

/// Groups values under a text key in tumbling windows, and finds the median of each group.
pub(crate) fn group(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    let names: Vec<CompactString> = (0..KEYS).map(|key| format_compact!("user-{key}")).collect();
    pipeline
        .read(Events::new(count, KEYS, key_value))
        .map(move |(key, value)| (names[key as usize].clone(), value as u32))
        .window_into(Window::fixed(secs(10)))
        .group_by_key()
        .map_with(|(name, group), info| {
            let mut values = group.into_vec();
            let middle = (values.len() - 1) / 2;
            let (_, &mut lower_median, _) = values.select_nth_unstable(middle);
            hash_row([ms(info.window.start), fnv(&name), lower_median.into()])
        })
}

/// Joins the events of even index with the events of odd index, by key and tumbling window.
pub(crate) fn join(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    // `Ok` and `Err` only mark the two sides, for `split_results`.
    let element = |index, key, value| {
        if index % 2 == 0 {
            Ok((key, value as u32))
        } else {
            Err((key, value as u32))
        }
    };
    let events = pipeline.read(Events::new(count, JOIN_KEYS, element));
    let (even, odd) = events.window_into(Window::fixed(secs(10))).split_results();
    even.join(odd)
        .by_window()
        .inner()
        .map_with(|(key, (left, right)), info| {
            hash_row([ms(info.window.start), key, left.into(), right.into()])
        })
}

/// Counts the words in a text file.
pub(crate) fn wordcount(pipeline: &Pipeline, input: &Path) -> PCollection<u64> {
    pipeline
        .read(Text::new(input))
        .flat_map_into(|line, words| {
            words.extend(line.split_ascii_whitespace().map(CompactString::new))
        })
        .count_per_element()
        .map(|(word, count)| hash_row([fnv(&word), count]))
}

/// One row of the input of [`csv`].
#[derive(Deserialize)]
struct Reading {
    time: Timestamp,
    key: CompactString,
    value: u64,
}

/// Reads a CSV file, and counts and sums the values of each key and hour.
pub(crate) fn csv(pipeline: &Pipeline, input: &Path) -> PCollection<u64> {
    pipeline
        .read(Csv::new(input).event_time(|reading: &Reading| reading.time))
        .map(|reading| (reading.key, reading.value))
        .window_into(Window::fixed(hours(1)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&value| value)))
        .map_with(|(key, (count, sum)), info| {
            hash_row([ms(info.window.start), fnv(&key), count, sum])
        })
}
