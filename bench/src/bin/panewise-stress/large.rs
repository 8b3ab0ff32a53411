//! The workloads that hold a large state, either over many keys or in one key. Each returns the
//! hash of each row of its result. `mix` hashes a number, and serves as a repeatable random number.
//! `fnv` hashes text, and `ms` converts a time to milliseconds.
//!
//! `Events::new(count, keys, make)` is a generated stream, which calls `make` with each event's
//! index, a random key below `keys`, and a random value.

use panewise::prelude::*;
use panewise_bench::{Events, fnv, hash_row, mix, ms};

/// Groups a bounded input of `count` rows of 168 bytes by one of `keys` keys.
pub(crate) fn big_group(pipeline: &Pipeline, count: u64, keys: u64) -> PCollection<u64> {
    // A row is a key of 8 bytes, and text that repeats 16 hexadecimal digits ten times.
    let row = move |index: u64| {
        (
            mix(index) % keys,
            format!("{:016x}", mix(!index)).repeat(10),
        )
    };
    pipeline
        // Create only the first index of each block of 32 rows, and expand the blocks in the
        // job.
        .create((0..count).step_by(32))
        .flat_map(move |first| (first..count.min(first + 32)).map(row))
        .group_by_key()
        .map(|(key, texts)| {
            let row_count = texts.len() as u64;
            // The last 16 digits of a text identify the whole text.
            let text_hash = texts
                .into_iter()
                .fold(0, |hash, text| hash ^ fnv(&text[144..]));
            hash_row([key, row_count, text_hash])
        })
}

/// Sums sessions on a stream in which three events in four have a new key, and the fourth has a
/// random earlier key. No session ends before the stream ends.
pub(crate) fn many_keys(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    let key = |index: u64| {
        if index % 4 == 3 {
            // Round down to a multiple of 4, since such an index was always a new key.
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

/// Returns a stream of `count` rows of 168 bytes, each of which has a new key.
fn wide_rows(pipeline: &Pipeline, count: u64) -> PCollection<(u64, String)> {
    pipeline.read(Events::new(count, 1, |index, _, _| {
        (mix(index), format!("{:016x}", mix(!index)).repeat(10))
    }))
}

/// Keeps each row of a stream in the user state of its key, and emits the row when the stream ends.
pub(crate) fn big_state(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    wide_rows(pipeline, count)
        .stateful(|state: &mut String, text, cx| {
            *state = text;
            cx.set_timer("emit", cx.time() + days(365))
        })
        .on_timer(|text, _, cx| {
            cx.emit(hash_row([*cx.key(), fnv(&text[144..])]));
            Ok(())
        })
        .outputs()
}

/// Joins two streams by key whatever their event times, like a regular join in Flink SQL, so that
/// every row stays in state. Each stream has one row for each key, and the two have `count` rows
/// together. The only output is one sum of the rows' hashes at the end of the stream. A run that
/// has been restored from a checkpoint therefore emits the whole result too.
pub(crate) fn big_join(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
    wide_rows(pipeline, count / 2)
        .join(wide_rows(pipeline, count / 2))
        .tables()
        .inner()
        // `with_panes` makes the rows ordinary data, so that the sum need not handle retractions.
        .with_panes()
        .map(|pane| pane.value)
        .map(|(key, (left, right))| hash_row([key, fnv(&left[144..]), fnv(&right[144..])]) >> 32)
        .window_into(Window::global().trigger(Never))
        .sum_globally()
}

/// Combines one key in one window, and fires a pane for each element. Every third element retracts
/// the greatest value so far: `apply_changes` turns `Change::Retract` into a retraction.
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
