//! Windows by count, trailing windows, duplicates and batches.

use panewise::prelude::*;
use rand::Rng;

use crate::case::{Event, micros, timed};
use crate::for_seeds;
use crate::windows::{Shape, ids, ids_by_key, sorted};

#[test]
fn windows_by_count_are_slices_in_order_of_time() {
    for_seeds(15, &["late", "too late", "a short window"], |case| {
        case.generate(1);
        let size = case.draw("size", |rng| rng.random_range(1..=4));
        let step = case.rotate("step", &[size, 1, 2, size + 1, 3]);
        let shape = case.draw("windows", Shape::unmerging);
        let mut expected = Vec::new();
        for (window, key, events) in shape.partition(&case.timely_events()) {
            let starts = (0..events.len()).step_by(step);
            let (full, short): (Vec<_>, Vec<_>) =
                starts.partition(|start| start + size <= events.len());
            for slice in full.iter().map(|&start| &events[start..start + size]) {
                expected.push((window, ((key, ids(slice)), slice[size - 1].time)));
            }
            let covered = full.last().map_or(0, |start| start + size);
            if let Some(&start) = short.first().filter(|_| covered < events.len()) {
                case.note("a short window", true);
                expected.push((
                    window,
                    ((key, ids(&events[start..])), window.last().as_micros()),
                ));
            }
        }
        let window = case.lenient(shape.window());
        let slices = |[events]: [_; 1]| {
            let ids = ids_by_key(events).window_into(window.clone());
            timed(if step == size {
                ids.windows_of(size)
            } else {
                ids.sliding_windows_of(size, step)
            })
        };
        case.check(slices, expected);
    });
}

#[test]
fn a_trailing_window_has_the_values_just_before() {
    for_seeds(
        12,
        &["late", "too late", "a value that is just too old"],
        |case| {
            case.generate(1);
            let (length, shape) = case.draw("length and windows", |rng| {
                (rng.random_range(1..=7), Shape::unmerging(rng))
            });
            let mut expected = Vec::new();
            for (window, key, events) in shape.partition(&case.timely_events()) {
                for own in &events {
                    case.note(
                        "a value that is just too old",
                        events.iter().any(|other| own.time - other.time == length),
                    );
                    let inside = events
                        .iter()
                        .filter(|&other| other <= own && own.time - other.time < length);
                    let (sum, most) = (
                        inside.clone().map(|event| 1_i64 << event.id).sum(),
                        inside.map(|event| event.value).max(),
                    );
                    expected.push((window, ((key, own.id, sum, most), own.time)));
                }
            }
            let window = case.lenient(shape.window());
            let trailing = |[events]: [PCollection<Event>; 1]| {
                // Each event is one bit of the sum, which so tells exactly which are in the window.
                let results = events
                    .window_into(window.clone())
                    .key_by(|event| event.key)
                    .trailing(micros(length), |a| {
                        (
                            a.sum(|event: &Event| 1_i64 << event.id),
                            a.max(|event: &Event| event.value),
                        )
                    });
                timed(results.map(|(key, (event, (sum, most)))| (key, event.id, sum, most)))
            };
            case.check(trailing, expected);
        },
    );
}

#[test]
fn a_copy_near_one_that_was_kept_is_left_out() {
    for_seeds(15, &["a copy", "a copy of one that is forgotten"], |case| {
        case.generate(1);
        let (horizon, shape) = case.draw("horizon and windows", |rng| {
            (rng.random_range(0..=4), Shape::unmerging(rng))
        });
        let mut expected = Vec::new();
        for (window, _, events) in shape.groups(case, &[0]) {
            let mut kept = Vec::<Event>::new();
            for event in events {
                let near = Vec::from_iter(
                    kept.iter()
                        .filter(|other| (other.time - event.time).abs() <= horizon),
                );
                let is_copy = near
                    .iter()
                    .any(|other| other.time + horizon >= case.horizon(&[0], event.id));
                case.note("a copy", is_copy);
                case.note(
                    "a copy of one that is forgotten",
                    !is_copy && !near.is_empty(),
                );
                kept.extend((!is_copy).then_some(event));
            }
            expected.extend(kept.iter().map(|event| (window, (event.id, event.time))));
        }
        let window = case.lenient(shape.window());
        let deduplicate = |[events]: [_; 1]| {
            timed(
                ids_by_key(events)
                    .window_into(window.clone())
                    .deduplicate(micros(horizon), |&(key, _)| key)
                    .values(),
            )
        };
        case.check(deduplicate, expected);
    });
}

#[test]
fn a_batch_leaves_when_it_is_full_or_has_waited() {
    for_seeds(10, &["a full batch", "a batch that has waited"], |case| {
        case.generate(1);
        let (size, wait) = case.draw("size and wait", |rng| {
            (rng.random_range(1..=4), rng.random_range(1..=4))
        });
        let shape = case.draw("windows", Shape::unmerging);
        let (groups, mut expected) = (shape.groups(case, &[0]), Vec::new());
        for (window, key, events) in &groups {
            let mut rest = &events[..];
            while let Some(first) = rest.first() {
                let is_in_time =
                    |event: &&Event| case.clock(event.id) < case.clock(first.id) + wait;
                let (batch, later) =
                    rest.split_at(rest.iter().take(size).take_while(is_in_time).count());
                case.note("a full batch", batch.len() == size);
                case.note(
                    "a batch that has waited",
                    batch.len() < size && !later.is_empty(),
                );
                expected.push((*window, (*key, ids(batch))));
                rest = later;
            }
        }
        let window = case.lenient(shape.window());
        let batches = |events| {
            ids_by_key(events)
                .window_into(window.clone())
                .batched(size, micros(wait))
        };
        // A bounded input is not read in order, so which values share a batch is not fixed.
        if !case.is_batch {
            case.check(|[events]| batches(events), expected.clone());
        }

        // The sizes are fixed in any case, each value is in one batch, and none is too late for a
        // later grouping.
        if case.is_batch || shape != Shape::Global {
            let strict = Window::inherited().too_late(TooLate::Fail).retracting();
            let summaries = groups.iter().map(|(window, key, events)| {
                let own = expected
                    .iter()
                    .filter(|(at, (of, _))| (at, of) == (window, key));
                (
                    *window,
                    (
                        *key,
                        (sorted(own.map(|(_, (_, batch))| batch.len())), ids(events)),
                    ),
                )
            });
            let summarise = |[events]: [_; 1]| {
                batches(events)
                    .window_into(strict.clone())
                    .group_by_key()
                    .map_values(|batches| {
                        let batches = batches.into_vec();
                        (
                            sorted(batches.iter().map(Vec::len)),
                            sorted(batches.concat()),
                        )
                    })
            };
            case.check(summarise, summaries);
        }
    });
}
