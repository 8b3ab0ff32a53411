//! Every join against nested loops.

use panewise::Data;
use panewise::join::{Lookup, Pairing};
use panewise::prelude::*;
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::case::{Case, Event, instant, micros, timed};
use crate::changes::{changes, standing};
use crate::for_seeds;
use crate::windows::{Shape, ids, ids_by_key, panes, sorted};

type Row<T> = (Option<T>, Option<T>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outer {
    Neither,
    Left,
    Right,
    Both,
}

const OUTERS: [Outer; 4] = [Outer::Neither, Outer::Left, Outer::Right, Outer::Both];
const ROWS: [&str; 3] = ["a pair", "a lone left", "a lone right"];

impl Outer {
    fn of<T: Data>(self, pairing: Pairing<u8, T, T>) -> PCollection<(u8, Row<T>)> {
        match self {
            Self::Neither => pairing
                .inner()
                .map_values(|(left, right)| (Some(left), Some(right))),
            Self::Left => pairing
                .left_outer()
                .map_values(|(left, right)| (Some(left), right)),
            Self::Right => pairing
                .right_outer()
                .map_values(|(left, right)| (left, Some(right))),
            Self::Both => pairing.full_outer(),
        }
    }

    fn rows<T: Copy>(
        self,
        case: &mut Case,
        lefts: &[T],
        rights: &[T],
        meet: impl Fn(T, T) -> bool,
    ) -> Vec<Row<T>> {
        let mut rows = Vec::new();
        for &left in lefts {
            rows.extend(
                rights
                    .iter()
                    .filter(|&&right| meet(left, right))
                    .map(|&right| (Some(left), Some(right))),
            );
            if matches!(self, Self::Left | Self::Both)
                && !rights.iter().any(|&right| meet(left, right))
            {
                rows.push((Some(left), None));
            }
        }
        for &right in rights {
            if matches!(self, Self::Right | Self::Both)
                && !lefts.iter().any(|&left| meet(left, right))
            {
                rows.push((None, Some(right)));
            }
        }
        case.note(
            "a pair",
            rows.iter()
                .any(|(left, right)| left.is_some() && right.is_some()),
        );
        case.note("a lone left", rows.iter().any(|(_, right)| right.is_none()));
        case.note("a lone right", rows.iter().any(|(left, _)| left.is_none()));
        rows
    }
}

fn of_input(events: &[Event], input: usize) -> Vec<Event> {
    events
        .iter()
        .copied()
        .filter(|event| event.input == input)
        .collect()
}

fn any_windows(case: &mut Case) -> Shape {
    let shapes = case.draw("sizes", |rng| {
        let size = rng.random_range(2..=6);
        [
            Shape::Fixed(size),
            Shape::Sliding(size + 1, rng.random_range(2..=size)),
            Shape::Sessions(size - 1),
        ]
    });
    case.rotate("windows", &shapes)
}

#[test]
fn values_in_one_window_meet() {
    for_seeds(12, &[&ROWS[..], &["late", "too late"]].concat(), |case| {
        case.generate_for_merge(2);
        let (outer, shape) = (case.rotate("outer", &OUTERS), any_windows(case));
        let mut expected = Vec::new();
        for (window, key, events) in shape.groups(case, &[0, 1]) {
            let [lefts, rights] = [0, 1].map(|input| ids(&of_input(&events, input)));
            expected.extend(
                outer
                    .rows(case, &lefts, &rights, |_, _| true)
                    .into_iter()
                    .map(|row| (window, (key, row))),
            );
        }
        let window = panes(case, shape.window());
        let join = |inputs: [_; 2]| {
            let [left, right] = inputs.map(|events| ids_by_key(events).window_into(window.clone()));
            outer.of(left.join(right).by_window())
        };
        case.check(join, expected);
    });
}

#[test]
fn a_co_group_has_the_values_of_each_input() {
    for_seeds(6, &["an empty group"], |case| {
        case.generate_for_merge(3);
        let shape = any_windows(case);
        let expected = Vec::from_iter(shape.groups(case, &[0, 1, 2]).into_iter().map(
            |(window, key, events)| {
                (
                    window,
                    (key, [0, 1, 2].map(|input| ids(&of_input(&events, input)))),
                )
            },
        ));
        case.note(
            "an empty group",
            expected
                .iter()
                .any(|(_, (_, groups))| groups.contains(&Vec::new())),
        );
        let window = panes(case, shape.window());
        let co_group = |inputs: [_; 3]| {
            let [a, b, c] = inputs.map(|events| ids_by_key(events).window_into(window.clone()));
            a.pipeline()
                .clone()
                .co_group((a, b, c))
                .map_values(|(a, b, c)| [a, b, c].map(sorted))
        };
        case.check(co_group, expected);
    });
}

#[test]
fn values_near_in_time_meet() {
    for_seeds(16, &[&ROWS[..], &["late", "too late"]].concat(), |case| {
        case.generate_for_merge(2);
        let (outer, is_within) = (case.rotate("outer", &OUTERS), case.seed / 4 % 2 == 1);
        let (least, most) = case.draw("interval", |rng| {
            let (first, second) = (rng.random_range(0..=3), rng.random_range(0..=3));
            if is_within {
                (-first, second)
            } else {
                (first, first + second)
            }
        });
        let events = case.timely_events();
        let rows = outer.rows(
            case,
            &of_input(&events, 0),
            &of_input(&events, 1),
            |left, right| {
                left.key == right.key && (least..=most).contains(&(right.time - left.time))
            },
        );
        let expected = rows.into_iter().map(|(left, right)| {
            let time = match (left, right) {
                (Some(left), Some(right)) => left.time.max(right.time),
                (Some(left), None) => left.time.max(left.time + most),
                (None, right) => right
                    .map(|right| right.time.max(right.time - least))
                    .unwrap(),
            };
            let row = (left.map(|left| left.id), right.map(|right| right.id));
            (Interval::GLOBAL, ((left.or(right).unwrap().key, row), time))
        });
        let window = case.lenient(Window::global());
        let join = |inputs: [_; 2]| {
            let [left, right] = inputs.map(|events| ids_by_key(events).window_into(window.clone()));
            timed(outer.of(if is_within {
                left.join(right).within(micros(-least), micros(most))
            } else {
                left.join(right).between(micros(least), micros(most))
            }))
        };
        case.check(join, expected);
    });
}

/// How a table is made of an input.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Table {
    Growing,
    Changes,
    LatestPerKey,
    SessionSums,
}

impl Table {
    const SESSIONS: Shape = Shape::Sessions(2);

    fn of(self, events: PCollection<Event>, sessions: &Window) -> PCollection<(u8, i64)> {
        let pair = |event: Event| (event.key, event.value);
        match self {
            Self::Growing => events.map(pair),
            Self::Changes => changes(events),
            Self::LatestPerKey => events.map(pair).latest_per_key(),
            Self::SessionSums => events.map(pair).window_into(sessions.clone()).sum_per_key(),
        }
    }

    fn rows(self, case: &mut Case, input: usize) -> Vec<(u8, i64)> {
        let (events, pair) = (case.events(input), |event: &Event| (event.key, event.value));
        let is_latest = |event: &&Event| {
            !events
                .iter()
                .any(|other| other.key == event.key && other > event)
        };
        match self {
            Self::Growing | Self::Changes => standing(events).iter().map(pair).collect(),
            Self::LatestPerKey => events.iter().filter(is_latest).map(pair).collect(),
            Self::SessionSums => {
                let sessions = Self::SESSIONS.groups(case, &[input]).into_iter();
                sessions
                    .map(|(_, key, events)| (key, events.iter().map(|event| event.value).sum()))
                    .collect()
            }
        }
    }
}

#[test]
fn the_standing_rows_of_two_tables_meet() {
    for_seeds(16, &[&ROWS[..], &["a retraction"]].concat(), |case| {
        case.generate(2);
        // A third key, with few events, is often in one table only.
        case.rekey(|event| if event.id % 7 == 0 { 2 } else { event.key });
        let (outer, kinds) = (
            case.rotate("outer", &OUTERS),
            [
                Table::Changes,
                Table::LatestPerKey,
                Table::SessionSums,
                Table::Growing,
            ],
        );
        let first = kinds[case.seed as usize / 4 % 4];
        let tables = case.draw("tables", |rng| [first, *kinds[..3].choose(rng).unwrap()]);
        let [lefts, rights] = [0, 1].map(|input| {
            if tables[input] == Table::Changes {
                case.retract_some(input);
            }
            tables[input].rows(case, input)
        });
        let expected = outer
            .rows(case, &lefts, &rights, |left, right| left.0 == right.0)
            .into_iter()
            .map(|(left, right)| {
                let row = (left.map(|left| left.1), right.map(|right| right.1));
                (Interval::GLOBAL, (left.or(right).unwrap().0, row))
            });
        let sessions = case
            .lenient(Table::SESSIONS.window())
            .trigger(AtCount(1).repeat())
            .retracting();
        let join = |[left, right]: [_; 2]| {
            outer.of(tables[0]
                .of(left, &sessions)
                .join(tables[1].of(right, &sessions))
                .tables())
        };
        case.check(join, expected);
    });
}

/// Checks a join in which each left event meets the greatest of its candidates that has its key.
fn check_lookup(
    case: &mut Case,
    candidates: Vec<(Event, Vec<Event>)>,
    join: impl Fn([PCollection<Event>; 2]) -> Lookup<u8, usize, i64>,
) {
    let is_inner = case.rotate("inner", &[false, true]);
    let mut expected = Vec::new();
    for (left, rights) in candidates {
        let right = rights
            .iter()
            .filter(|right| right.key == left.key)
            .max()
            .map(|right| right.value);
        case.note(
            if right.is_some() {
                "a pair"
            } else {
                "a lone left"
            },
            true,
        );
        if right.is_some() || !is_inner {
            expected.push((Interval::GLOBAL, ((left.key, (left.id, right)), left.time)));
        }
    }
    let rows = |lookup: Lookup<_, _, _>| {
        if is_inner {
            lookup
                .inner()
                .map_values(|(left, right)| (left, Some(right)))
        } else {
            lookup.left_outer()
        }
    };
    case.check(|inputs| timed(rows(join(inputs))), expected);
}

#[test]
fn a_value_meets_the_table_as_of_its_time() {
    for_seeds(10, &["a pair", "a lone left", "late", "too late"], |case| {
        case.generate_for_merge(2);
        let events = case.timely_events();
        let until = |time| {
            of_input(&events, 1)
                .into_iter()
                .filter(|right| right.time <= time)
                .collect()
        };
        let candidates = of_input(&events, 0)
            .into_iter()
            .map(|left| (left, until(left.time)))
            .collect();
        let window = case.lenient(Window::global());
        check_lookup(case, candidates, |inputs| {
            let [left, right] = inputs.map(|events| events.window_into(window.clone()));
            ids_by_key(left)
                .join(right.map(|event| (event.key, event.value)))
                .as_of()
        });
    });
}

#[test]
fn a_value_meets_the_latest_of_a_bounded_table() {
    for_seeds(6, &["a pair"], |case| {
        case.generate(2);
        let table = case.events(1);
        let candidates = case
            .events(0)
            .into_iter()
            .map(|left| (left, table.clone()))
            .collect();
        check_lookup(case, candidates, |[left, unused]| {
            unused.discard();
            let table = left
                .pipeline()
                .create(table.clone())
                .with_timestamps(|event| instant(event.time));
            ids_by_key(left)
                .join(table.map(|event| (event.key, event.value)))
                .latest()
        });
    });
}

/// A script fixes the order in which the two inputs arrive, and so the answer.
#[test]
fn a_value_meets_the_latest_of_a_table_that_changes() {
    for_seeds(8, &["a pair", "a lone left", "a retraction"], |case| {
        case.generate(2);
        case.retract_some(1);
        let table = |left: Event| {
            standing(
                case.events(1)
                    .into_iter()
                    .filter(|right| case.is_batch || right.id < left.id),
            )
        };
        let candidates = case
            .events(0)
            .into_iter()
            .map(|left| (left, table(left)))
            .collect();
        check_lookup(case, candidates, |[left, right]| {
            ids_by_key(left).join(changes(right)).latest()
        });
    });
}
