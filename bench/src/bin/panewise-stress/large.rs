//! Jobs with a great deal of state, or a great deal of it in one key.

use panewise::prelude::*;
use panewise_bench::{Events, fnv, hash_row, mix, ms};

/// A batch of rows of 168 bytes, grouped by one of `keys`.
pub(crate) fn big_group(pipeline: &Pipeline, count: u64, keys: u64) -> PCollection<u64> {
    let row = move |index: u64| {
        (
            mix(index) % keys,
            format!("{:016x}", mix(!index)).repeat(10),
        )
    };
    pipeline
        .create((0..count).step_by(1024))
        .flat_map(move |first| (first..count.min(first + 1024)).map(row))
        .group_by_key()
        .map(|(key, rows)| {
            hash_row([
                key,
                rows.len() as u64,
                rows.into_iter().fold(0, |all, row| all ^ fnv(&row[144..])),
            ])
        })
}

/// A stream in which three events in four bring a new key, and the others return to any earlier one. No session ends before it does.
pub(crate) fn many_keys(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    let key = |index: u64| {
        if index % 4 == 3 {
            (mix(index) % index) & !3
        } else {
            index
        }
    };
    pipeline
        .read(Events::new(count, 1, move |index, _, value| {
            (mix(key(index)), value)
        }))
        .window_into(Window::sessions(days(1)))
        .sum_per_key()
        .map_with(|(key, sum), info| {
            hash_row([ms(info.window.start), ms(info.window.end), key, sum])
        })
}

/// One key in one window, with a pane for each element. Every third retracts the greatest value.
pub(crate) fn hot_key<C: CombineFn<u64, Output: Into<Option<u64>>>>(
    pipeline: &Pipeline,
    count: u64,
    combiner: C,
) -> PCollection<u64> {
    let changes = (0..count).map(|index| {
        if index % 3 == 2 {
            Change::Retract(index - 1)
        } else {
            Change::Insert(index)
        }
    });
    pipeline
        .read(FromStream::new(panewise::futures::stream::iter(changes)))
        .apply_changes()
        .window_into(Window::global().trigger(AtCount(1).repeat()))
        .combine_globally(combiner)
        .with_panes()
        .map(|pane| {
            hash_row([
                pane.value.into().unwrap_or(0),
                pane.index,
                pane.retraction.into(),
            ])
        })
}
