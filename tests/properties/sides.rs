//! Side inputs: what each element sees is worked out from the step at which it is let through.

use std::collections::BTreeMap;

use panewise::prelude::*;

use crate::case::{Case, Event, instant};
use crate::changes::{changes, standing};
use crate::for_seeds;
use crate::windows::{Shape, sorted};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Value,
    List,
    Map,
}

const FORMS: [Form; 3] = [Form::Value, Form::List, Form::Map];

/// An element's id, and the pairs that it sees.
type Sight = (usize, Vec<(u8, i64)>);

impl Form {
    /// A value has no key, so all its events are given the same one.
    fn generate(self, case: &mut Case) {
        case.generate(2);
        if self == Self::Value {
            case.rekey(|_| 0);
        }
    }

    fn read(self, main: PCollection<Event>, side: PCollection<(u8, i64)>) -> PCollection<Sight> {
        match self {
            Self::Value => {
                main.map_with_side(side.as_value(), |event, value| (event.id, sorted(*value)))
            }
            Self::List => main.map_with_side(side.as_list(), |event, list| {
                (event.id, sorted(list.clone()))
            }),
            Self::Map => {
                main.map_with_side(side.as_map(), |event, map| (event.id, sorted(map.clone())))
            }
        }
    }

    /// The view of some events, or of their sum for each key.
    fn view(self, events: Vec<Event>, is_summed: bool) -> Vec<(u8, i64)> {
        let pairs = sorted(events)
            .into_iter()
            .map(|event| (event.key, event.value));
        if is_summed {
            let mut sums = BTreeMap::new();
            pairs.for_each(|(key, value)| *sums.entry(key).or_default() += value);
            sorted(sums)
        } else if self == Self::List {
            sorted(pairs)
        } else {
            sorted(BTreeMap::from_iter(pairs))
        }
    }
}

fn pairs(events: PCollection<Event>, is_summed: bool) -> PCollection<(u8, i64)> {
    let pairs = events.map(|event| (event.key, event.value));
    if is_summed {
        pairs.sum_per_key()
    } else {
        pairs
    }
}

/// Each window of each main event, with the side input's window for it. One that has expired is
/// left out, unless the side input is in the global window.
fn readers(case: &mut Case, main: Shape, side: Shape) -> Vec<(Event, Interval, Interval)> {
    let mut readers = Vec::new();
    for event in case.events(0) {
        for window in main.windows_at(event.time) {
            let is_too_late =
                side != Shape::Global && window.end <= instant(case.horizon(&[0], event.id));
            case.note("too late", is_too_late);
            if !is_too_late {
                readers.push((event, window, side.windows_at(window.last().as_micros())[0]));
            }
        }
    }
    readers
}

#[test]
fn a_bounded_side_input_is_seen_whole() {
    for_seeds(9, &["rows in sight"], |case| {
        let form = case.rotate("form", &FORMS);
        form.generate(case);
        let (main, side) = case.draw("windows", |rng| {
            (Shape::fixed_or_sliding(rng), Shape::unmerging(rng))
        });
        let (table, is_summed) = (case.events(1), form != Form::List);
        let expected = Vec::from_iter(readers(case, main, side).into_iter().map(
            |(event, window, seen)| {
                let inside = table.iter().filter(|row| seen.contains(instant(row.time)));
                (
                    window,
                    (event.id, form.view(inside.copied().collect(), is_summed)),
                )
            },
        ));
        case.note(
            "rows in sight",
            expected.iter().any(|(_, (_, view))| !view.is_empty()),
        );
        let main = case.lenient(main.window());
        let read = |[events, unused]: [PCollection<Event>; 2]| {
            unused.discard();
            let table = events
                .pipeline()
                .create(table.clone())
                .with_timestamps(|row| instant(row.time));
            form.read(
                events.window_into(main.clone()),
                pairs(table.window_into(side.window()), is_summed),
            )
        };
        case.check(read, expected);
    });
}

#[test]
fn a_side_input_in_windows_is_seen_once_its_watermark_has_passed() {
    for_seeds(
        12,
        &["too late", "a wait", "a row that comes after its reader"],
        |case| {
            let form = case.rotate("form", &FORMS);
            form.generate(case);
            let [main, side] = case.draw("windows", |rng| {
                [(); 2].map(|()| Shape::fixed_or_sliding(rng))
            });
            // A value or a map that cannot change must not have rivals.
            let is_summed = case.seed / 3 % 3 == 0
                || (form != Form::List && (case.is_batch || case.lateness == 0));
            let mut expected = Vec::new();
            for (event, window, seen) in readers(case, main, side) {
                let is_ready = |&step: &usize| seen.end <= instant(case.watermark(1, step));
                let moment = (event.id..case.end()).find(is_ready).unwrap_or(case.end());
                let counts = |row: &Event| {
                    seen.contains(instant(row.time))
                        && seen.end > instant(case.horizon(&[1], row.id))
                };
                let (before, after): (Vec<_>, _) = case
                    .events(1)
                    .into_iter()
                    .filter(counts)
                    .partition(|row| row.id < moment);
                case.note("a wait", before.iter().any(|row| row.id > event.id));
                case.note("a row that comes after its reader", !after.is_empty());
                expected.push((window, (event.id, form.view(before, is_summed))));
            }
            let (main, side) = (
                case.lenient(main.window()),
                case.lenient(side.window()).retracting(),
            );
            let read = |[events, rows]: [PCollection<Event>; 2]| {
                form.read(
                    events.window_into(main.clone()),
                    pairs(rows.window_into(side.clone()), is_summed),
                )
            };
            case.check(read, expected);
        },
    );
}

#[test]
fn a_side_input_in_the_global_window_is_seen_as_it_stands() {
    for_seeds(9, &["a retraction"], |case| {
        let form = case.rotate("form", &FORMS);
        form.generate(case);
        let source = ["changes", "sums", "plain"][case.seed as usize / 3 % 3];
        let is_summed = source == "sums" || (case.is_batch && form != Form::List);
        let retracts = source == "changes" && !is_summed;
        if retracts {
            case.retract_some(1);
        }
        let (rows, is_batch) = (case.events(1), case.is_batch);
        let expected = case.events(0).into_iter().map(|event| {
            let is_awaited = |row: &Event| is_batch || (form == Form::Value && *row == rows[0]);
            let seen = standing(
                rows.iter()
                    .copied()
                    .filter(|row| row.id < event.id || is_awaited(row)),
            );
            (Interval::GLOBAL, (event.id, form.view(seen, is_summed)))
        });
        let running = Window::global().trigger(AtCount(1).repeat()).retracting();
        let read = |[events, rows]: [PCollection<Event>; 2]| {
            form.read(
                events,
                if retracts {
                    changes(rows)
                } else {
                    pairs(rows.window_into(running.clone()), is_summed)
                },
            )
        };
        case.check(read, expected);
    });
}
