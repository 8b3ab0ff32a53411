//! Each workload as a user would write it. It ends in the hash of each row of its result.

use std::path::Path;

use compact_str::{CompactString, format_compact};
use panewise::prelude::*;
use serde::Deserialize;

use crate::digest::{fnv, hash_row};
use crate::events::Events;

const KEYS: u64 = 10_000;
const JOIN_KEYS: u64 = 500_000;
const SESSION_KEYS: u64 = 1_000_000;

fn pair(_index: u64, key: u64, value: u64) -> (u64, u64) {
    (key, value)
}

fn ms(time: Timestamp) -> u64 {
    time.as_millis() as u64
}

pub(crate) fn tumble(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events { count, keys: KEYS, element: pair })
        .map_values(|value| 3 * value + 1)
        .filter(|(_, amount)| amount % 5 != 0)
        .window_into(Window::fixed(secs(10)))
        .sum_per_key()
        .map_with(|(key, sum), info| hash_row([ms(info.window.start), key, sum]))
}

pub(crate) fn slide(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events { count, keys: KEYS, element: pair })
        .window_into(Window::sliding(secs(10), secs(1)))
        .count_per_key()
        .map_with(|(key, count), info| hash_row([ms(info.window.start), key, count]))
}

pub(crate) fn sessions(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    pipeline
        .read(Events { count, keys: SESSION_KEYS, element: pair })
        .keys()
        .window_into(Window::sessions(secs(10)))
        .count_per_element()
        .map_with(|(key, count), info| hash_row([ms(info.window.start), ms(info.window.end), key, count]))
}

pub(crate) fn group(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    let names: Vec<CompactString> = (0..KEYS).map(|key| format_compact!("user-{key}")).collect();
    pipeline
        .read(Events { count, keys: KEYS, element: pair })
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
    let element =
        |index, key, value| if index % 2 == 0 { Ok((key, value as u32)) } else { Err((key, value as u32)) };
    let events = pipeline.read(Events { count, keys: JOIN_KEYS, element });
    let (even, odd) = events.window_into(Window::fixed(secs(10))).split_results();
    even.join(odd).by_window().inner().map_with(|(key, (left, right)), info| {
        hash_row([ms(info.window.start), key, left.into(), right.into()])
    })
}

pub(crate) fn wordcount(pipeline: &Pipeline, input: &Path) -> PCollection<u64> {
    pipeline
        .read(Text::new(input))
        .flat_map_into(|line, words| words.extend(line.split_ascii_whitespace().map(CompactString::new)))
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
        .map_with(|(key, (count, sum)), info| hash_row([ms(info.window.start), fnv(&key), count, sum]))
}

/// One key in one window, with a pane for each element. Every third retracts the greatest value.
pub(crate) fn hot_key<C: CombineFn<u64, Output: Into<Option<u64>>>>(
    pipeline: &Pipeline,
    count: u64,
    combiner: C,
) -> PCollection<u64> {
    let changes = (0..count)
        .map(|index| if index % 3 == 2 { Change::Retract(index - 1) } else { Change::Insert(index) });
    pipeline
        .read(FromStream::new(panewise::futures::stream::iter(changes)))
        .apply_changes()
        .window_into(Window::global().trigger(AtCount(1).repeat()))
        .combine_globally(combiner)
        .with_panes()
        .map(|pane| hash_row([pane.value.into().unwrap_or(0), pane.index, pane.retraction.into()]))
}
