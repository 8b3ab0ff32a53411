//! Each workload as a user would write it. It ends in the hash of each row of its result.

use std::path::Path;

use compact_str::{CompactString, format_compact};
use panewise::prelude::*;
use panewise::source::Clock;
use panewise_bench::{Events, fnv, hash_row, ms};
use serde::Deserialize;

const KEYS: u64 = 10_000;
const JOIN_KEYS: u64 = 500_000;
const SESSION_KEYS: u64 = 1_000_000;

fn pair(_index: u64, key: u64, value: u64) -> (u64, u64) {
    (key, value)
}

fn sums(events: PCollection<(u64, u64)>, window: Window) -> PCollection<(u64, u64)> {
    events
        .map_values(|value| 3 * value + 1)
        .filter(|(_, amount)| amount % 5 != 0)
        .window_into(window)
        .sum_per_key()
}

fn hashes(sums: PCollection<(u64, u64)>) -> PCollection<u64> {
    sums.map_with(|(key, sum), info| hash_row([ms(info.window.start), key, sum]))
}

pub(crate) fn tumble(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    hashes(sums(
        pipeline.read(Events::new(count, KEYS, pair)),
        Window::fixed(secs(10)),
    ))
}

/// `tumble`, where half of all events have one key.
pub(crate) fn skewed(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    let element = |_, key: u64, value| (key.saturating_sub(KEYS), value);
    hashes(sums(
        pipeline.read(Events::new(count, 2 * KEYS, element)),
        Window::fixed(secs(10)),
    ))
}

/// `tumble` with an early pane each second by the clock, and one event in twenty so far behind that it is late and has a pane
/// of its own. All retract, into sums over a hundred keys each. The result is what stands of those.
pub(crate) fn rich(pipeline: &Pipeline, count: u64, clock: Clock) -> PCollection<u64> {
    let window = Window::fixed(secs(10))
        .trigger(AtWatermark.early(AtPeriod(secs(1))).late(AtCount(1)))
        .allowed_lateness(secs(20))
        .retracting();
    let events = pipeline.read(Events::new(count, KEYS, pair).with_stragglers(clock));
    let totals = sums(events, window)
        .map(|(key, sum)| (key / 100, sum))
        .sum_per_key();
    hashes(totals).with_panes().map(|pane| {
        if pane.retraction {
            pane.value.wrapping_neg()
        } else {
            pane.value
        }
    })
}

pub(crate) fn slide(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events::new(count, KEYS, pair))
        .window_into(Window::sliding(secs(10), secs(1)))
        .count_per_key()
        .map_with(|(key, count), info| hash_row([ms(info.window.start), key, count]))
}

pub(crate) fn sessions(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events::new(count, SESSION_KEYS, pair))
        .keys()
        .window_into(Window::sessions(secs(10)))
        .count_per_element()
        .map_with(|(key, count), info| {
            hash_row([ms(info.window.start), ms(info.window.end), key, count])
        })
}

pub(crate) fn group(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    let names: Vec<CompactString> = (0..KEYS).map(|key| format_compact!("user-{key}")).collect();
    pipeline
        .read(Events::new(count, KEYS, pair))
        .map(move |(key, value)| (names[key as usize].clone(), value as u32))
        .window_into(Window::fixed(secs(10)))
        .group_by_key()
        .map_with(|(name, group), info| {
            let mut values = group.into_vec();
            let middle = (values.len() - 1) / 2;
            let lower_median = *values.select_nth_unstable(middle).1;
            hash_row([ms(info.window.start), fnv(&name), lower_median.into()])
        })
}

pub(crate) fn join(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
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

pub(crate) fn wordcount(pipeline: &Pipeline, input: &Path) -> PCollection<u64> {
    pipeline
        .read(Text::new(input))
        .flat_map_into(|line, words| {
            words.extend(line.split_ascii_whitespace().map(CompactString::new))
        })
        .count_per_element()
        .map(|(word, count)| hash_row([fnv(&word), count]))
}

#[derive(Deserialize)]
struct Reading {
    time: Timestamp,
    key: CompactString,
    value: u64,
}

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
