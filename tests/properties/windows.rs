//! Calendar windows, sessions with a gap for each element, and windows by the clock. Also the
//! oracle for all groupings.

use chrono::{DateTime, Datelike, NaiveDate};
use chrono_tz::Tz;
use panewise::prelude::*;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::case::{Case, Event, TIMES, instant, micros};
use crate::for_seeds;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    Global,
    Fixed(i64),
    /// The size and the period.
    Sliding(i64, i64),
    Sessions(i64),
}

impl Shape {
    pub(crate) fn fixed_or_sliding(rng: &mut SmallRng) -> Self {
        let size = rng.random_range(3..=9);
        if rng.random_bool(0.6) {
            Self::Fixed(size)
        } else {
            Self::Sliding(size, rng.random_range(2..=size))
        }
    }

    pub(crate) fn unmerging(rng: &mut SmallRng) -> Self {
        if rng.random_bool(0.5) {
            Self::Global
        } else {
            Self::fixed_or_sliding(rng)
        }
    }

    pub(crate) fn window(self) -> Window {
        match self {
            Self::Global => Window::global(),
            Self::Fixed(size) => Window::fixed(micros(size)),
            Self::Sliding(size, period) => Window::sliding(micros(size), micros(period)),
            Self::Sessions(gap) => Window::sessions(micros(gap)),
        }
    }

    /// The windows of a time before any merge, earliest first.
    pub(crate) fn windows_at(self, time: i64) -> Vec<Interval> {
        let (size, period) = match self {
            Self::Global => return vec![Interval::GLOBAL],
            Self::Sessions(gap) => return vec![interval(time, time + gap)],
            Self::Fixed(size) => (size, size),
            Self::Sliding(size, period) => (size, period),
        };
        let starts = (time - size + 1..=time).filter(|start| start % period == 0);
        starts.map(|start| interval(start, start + size)).collect()
    }

    /// The events of each window and key, in the order in which they are given. None counts as too
    /// late.
    pub(crate) fn partition(self, events: &[Event]) -> Vec<Content> {
        let places = events.iter().flat_map(|event| {
            self.windows_at(event.time)
                .into_iter()
                .map(|at| (at, event.key))
        });
        let content = |(window, key): (Interval, u8)| {
            let inside = events
                .iter()
                .filter(|event| event.key == key && window.contains(instant(event.time)));
            (window, key, inside.copied().collect())
        };
        std::collections::BTreeSet::from_iter(places)
            .into_iter()
            .map(content)
            .collect()
    }

    /// What a grouping of these inputs collects.
    pub(crate) fn groups(self, case: &mut Case, inputs: &[usize]) -> Vec<Content> {
        groups(case, inputs, matches!(self, Self::Sessions(_)), |event| {
            self.windows_at(event.time)
        })
    }
}

/// A window and key, with their events.
pub(crate) type Content = (Interval, u8, Vec<Event>);

fn interval(start: i64, end: i64) -> Interval {
    Interval::new(instant(start), instant(end))
}

/// The events of each window and key, in order of arrival. A window that has expired takes no event
/// and merges with none.
fn groups(
    case: &mut Case,
    inputs: &[usize],
    merges: bool,
    assign: impl Fn(&Event) -> Vec<Interval>,
) -> Vec<Content> {
    let mut groups = Vec::<Content>::new();
    for event in case
        .all_events()
        .into_iter()
        .filter(|event| inputs.contains(&event.input))
    {
        let horizon = instant(case.horizon(inputs, event.id));
        for own in assign(&event) {
            case.note("too late", own.end <= horizon);
            if own.end <= horizon {
                continue;
            }
            case.note("late", own.end <= horizon + micros(case.lateness));
            let joined = Vec::from_iter(groups.extract_if(.., |(other, key, _)| {
                *key == event.key
                    && other.end > horizon
                    && (*other == own || (merges && other.overlaps(own)))
            }));
            case.note("a bridge between sessions", joined.len() > 1);
            let window = joined
                .iter()
                .fold(own, |window, group| window.span(group.0));
            let mut events =
                Vec::from_iter(joined.into_iter().flat_map(|group| group.2).chain([event]));
            events.sort_by_key(|event| event.id);
            groups.push((window, event.key, events));
        }
    }
    groups
}

/// Settings under which a window has one pane, or several that retract.
pub(crate) fn panes(case: &mut Case, window: Window) -> Window {
    let window = case.lenient(window);
    match case.draw("trigger", |rng| rng.random_range(0..4)) {
        0 => window.trigger(Never),
        1 => window.retracting(),
        2 => window
            .trigger(AtWatermark.early(AtCount(1)).late(AtCount(2)))
            .retracting(),
        _ => window
            .trigger(AtWatermark.early(AtPeriod(micros(2))).late(AtCount(1)))
            .retracting(),
    }
}

pub(crate) fn sorted<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.sort();
    values
}

pub(crate) fn ids(events: &[Event]) -> Vec<usize> {
    events.iter().map(|event| event.id).collect()
}

pub(crate) fn ids_by_key(events: PCollection<Event>) -> PCollection<(u8, usize)> {
    events.map(|event| (event.key, event.id))
}

fn check_groups(
    case: &mut Case,
    assign: impl Fn(PCollection<Event>) -> PCollection<Event>,
    groups: Vec<Content>,
) {
    case.check(
        |[events]| ids_by_key(assign(events)).group_by_key().map_values(sorted),
        groups
            .into_iter()
            .map(|(window, key, events)| (window, (key, ids(&events)))),
    );
}

/// A zone, and a day on which its clocks change.
const CHANGES: [(&str, &str); 10] = [
    ("America/New_York", "2024-03-10"),
    ("America/New_York", "2020-11-01"),
    ("America/Sao_Paulo", "2017-10-15"),   // Midnight is skipped.
    ("America/Sao_Paulo", "2017-02-19"),   // Midnight comes an hour later.
    ("Australia/Lord_Howe", "2023-10-01"), // By half an hour.
    ("Australia/Lord_Howe", "2023-04-02"),
    ("America/Havana", "2020-11-01"),   // Midnight comes twice.
    ("America/St_Johns", "2009-11-01"), // The old date comes back after a minute.
    ("Pacific/Apia", "2011-12-30"),     // The whole day is skipped.
    ("Europe/London", "1968-02-18"),    // Before the epoch.
];

const HOUR: i64 = 3_600_000_000;

/// The instants at which a wall clock first shows a new period, found by looking at it every
/// quarter of an hour.
fn period_starts(
    zone: Tz,
    times: std::ops::Range<i64>,
    period: fn(NaiveDate) -> (i32, u32),
) -> Vec<i64> {
    let shown = |time| {
        period(
            DateTime::from_timestamp_micros(time)
                .unwrap()
                .with_timezone(&zone)
                .date_naive(),
        )
    };
    let mut latest = shown(times.start);
    let mut is_new = |now| now > latest && std::mem::replace(&mut latest, now) < now;
    times
        .step_by(HOUR as usize / 4)
        .filter(|&time| is_new(shown(time)))
        .collect()
}

#[test]
fn calendar_windows_follow_the_wall_clock() {
    for_seeds(
        30,
        &["late", "too late", "a window of an odd length"],
        |case| {
            let ((zone, day), unit) = (
                case.rotate("change", &CHANGES),
                case.rotate("days", &[1, 7, 31]),
            );
            let (window, period): (_, fn(NaiveDate) -> _) = match unit {
                1 => (Window::calendar_days(zone), |date| {
                    (date.year(), date.ordinal())
                }),
                7 => (Window::calendar_weeks(zone), |date| {
                    (date.iso_week().year(), date.iso_week().week())
                }),
                _ => (Window::calendar_months(zone), |date| {
                    (date.year(), date.month())
                }),
            };
            let (middle, reach) = (
                at(&format!("{day} 00:00")).as_micros(),
                4 * unit * 24 * HOUR,
            );
            let starts = period_starts(
                zone.parse().unwrap(),
                middle - reach..middle + reach,
                period,
            );

            // The script's times are moved to the edges of the windows around the change, and to
            // the hours near those.
            let (edges, lateness) = (
                &starts[starts.len() / 2 - 2..][..4],
                case.lateness * HOUR / 2,
            );
            let offsets = [
                -HOUR,
                -1,
                0,
                0,
                1,
                HOUR / 2,
                HOUR,
                lateness - 1,
                lateness,
                12 * HOUR,
            ];
            let rng = &mut case.rng;
            let times =
                sorted(TIMES.map(|_| edges.choose(rng).unwrap() + offsets.choose(rng).unwrap()));
            case.generate(1);
            case.stretch(|time| times[(time - TIMES.start()) as usize]);
            case.lateness = lateness;

            let windows = Vec::from_iter(starts.windows(2).map(|pair| interval(pair[0], pair[1])));
            let groups = groups(case, &[0], false, |event| {
                vec![
                    *windows
                        .iter()
                        .find(|window| window.contains(instant(event.time)))
                        .unwrap(),
                ]
            });
            let is_odd =
                |(at, ..): &Content| (at.end.as_micros() - at.start.as_micros()) % (24 * HOUR) != 0;
            case.note("a window of an odd length", groups.iter().any(is_odd));
            let window = panes(case, window);
            check_groups(case, |events| events.window_into(window.clone()), groups);
        },
    );
}

#[test]
fn sessions_merge_by_the_gap_of_each_element() {
    for_seeds(
        12,
        &["late", "too late", "a bridge between sessions"],
        |case| {
            case.generate(1);
            let gaps: [i64; 4] = case.draw("gaps", |rng| {
                [1, 2, 3, 6].map(|most| rng.random_range(1..=most))
            });
            let gap = move |event: &Event| gaps[event.value as usize];
            let groups = groups(case, &[0], true, |event| {
                vec![interval(event.time, event.time + gap(event))]
            });
            let settings = panes(case, Window::inherited());
            let assign = |events: PCollection<Event>| {
                events
                    .sessions_by(move |event| micros(gap(event)))
                    .window_into(settings.clone())
            };
            check_groups(case, assign, groups);
        },
    );
}

#[test]
fn processing_time_windows_go_by_the_clock_alone() {
    for_seeds(9, &["several windows"], |case| {
        // A batch would go by the machine's clock.
        if case.is_batch {
            return;
        }
        case.generate(1);
        let shape = case.rotate(
            "windows",
            &[Shape::Fixed(2), Shape::Sliding(4, 2), Shape::Sessions(3)],
        );
        let clocks = Vec::from_iter((0..case.end()).map(|step| case.clock(step)));
        // The script's own watermarks must play no part, as in a batch.
        let mut unhurried = Case::new(case.seed, true);
        unhurried.generate(1);
        let merges = matches!(shape, Shape::Sessions(_));
        let groups = groups(&mut unhurried, &[0], merges, |event| {
            shape.windows_at(clocks[event.id])
        });
        case.note("several windows", groups.len() > 4);
        let window = shape.window().too_late(TooLate::Fail);
        check_groups(
            case,
            |events| events.with_processing_time().window_into(window.clone()),
            groups,
        );
    });
}
