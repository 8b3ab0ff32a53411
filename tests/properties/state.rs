//! A stateful step that uses timers, a bag and a map, against the same program on plain
//! collections.

use std::collections::{BTreeMap, VecDeque};

use panewise::prelude::*;
use rand::Rng;

use crate::case::{Case, Event, instant, micros, timed};
use crate::for_seeds;
use crate::windows::{Shape, ids, ids_by_key, sorted};

const BAG: Bag<usize> = Bag::named("bag");
const MAP: StateMap<i64, usize> = StateMap::named("map");

/// What the step does for an event, besides counting it.
#[derive(Clone, Copy, Debug)]
enum Action {
    Push,
    Pop,
    Insert,
    Remove,
    /// The timer `flush` empties the bag and sets `forget`, which empties the map.
    SetTimer(&'static str, i64),
    ClearTimer,
    Clear,
}

const FORGET_AFTER: i64 = 2;

/// A call's key, its cause, whether the state is closing, and then the count, the bag and the map.
type Report = (u8, String, bool, u32, Vec<usize>, Vec<(i64, usize)>);
type Context<'a, 'b> = StateContext<'a, 'b, u8, Report>;

fn report(cause: String, count: u32, cx: &mut Context<'_, '_>) -> Result<(), BoxError> {
    let bag = BAG.iter(cx).collect::<Result<Vec<_>, _>>()?;
    let map = sorted(MAP.iter(cx).collect::<Result<Vec<_>, _>>()?);
    assert_eq!((BAG.len(cx), MAP.len(cx)), (bag.len(), map.len()));
    for key in 0..4 {
        assert_eq!(
            MAP.get(cx, &key)?,
            map.iter().find(|entry| entry.0 == key).map(|entry| entry.1)
        );
    }
    cx.emit((*cx.key(), cause, cx.is_closing(), count, bag, map));
    Ok(())
}

fn program(
    events: PCollection<Event>,
    actions: Vec<Vec<Action>>,
    lifetime: Option<i64>,
) -> PCollection<Report> {
    let step = events
        .key_by(|event| event.key)
        .stateful(move |count: &mut u32, event, cx| {
            *count += 1;
            report(event.id.to_string(), *count, cx)?;
            for &action in &actions[event.id] {
                match action {
                    Action::Push => BAG.push(cx, &event.id)?,
                    Action::Pop => drop(BAG.pop(cx)?),
                    Action::Insert => MAP.insert(cx, &event.value, &event.id)?,
                    Action::Remove => drop(MAP.remove(cx, &event.value)?),
                    Action::SetTimer(name, delay) => {
                        cx.set_timer(name, cx.time() + micros(delay))?
                    }
                    Action::ClearTimer => cx.clear_timer("flush"),
                    Action::Clear => cx.clear(),
                }
            }
            Ok(())
        });
    let step = step
        .in_event_time_order()
        .on_expiry(|count, cx| report("expiry".into(), count, cx));
    let step = step.on_timer(|count, name, cx| {
        report(name.into(), *count, cx)?;
        if name == "forget" {
            MAP.clear(cx);
            return Ok(());
        }
        BAG.take(cx)?;
        cx.set_timer("forget", cx.time() + micros(FORGET_AFTER))
    });
    if let Some(lifetime) = lifetime {
        step.time_to_live(micros(lifetime)).outputs()
    } else {
        step.outputs()
    }
}

/// One key and window of the program.
#[derive(Default)]
struct Model {
    key: u8,
    /// The last instant of the window.
    last: i64,
    count: Option<u32>,
    bag: VecDeque<usize>,
    map: BTreeMap<i64, usize>,
    /// In the order in which they were set.
    timers: Vec<(&'static str, i64)>,
    reports: Vec<(Report, i64)>,
}

impl Model {
    fn report(&mut self, cause: &str, is_closing: bool, time: i64) {
        let (count, bag, map) = (
            *self.count.get_or_insert(0),
            self.bag.clone().into(),
            sorted(self.map.clone()),
        );
        self.reports.push((
            (self.key, cause.into(), is_closing, count, bag, map),
            time.min(self.last),
        ));
    }

    fn set_timer(&mut self, name: &'static str, time: i64) {
        self.timers.retain(|timer| timer.0 != name);
        self.timers.push((name, time));
    }

    fn take(&mut self, event: &Event, actions: &[Action]) {
        *self.count.get_or_insert(0) += 1;
        self.report(&event.id.to_string(), false, event.time);
        for &action in actions {
            match action {
                Action::Push => self.bag.push_back(event.id),
                Action::Pop => drop(self.bag.pop_front()),
                Action::Insert => drop(self.map.insert(event.value, event.id)),
                Action::Remove => drop(self.map.remove(&event.value)),
                Action::SetTimer(name, delay) => self.set_timer(name, event.time + delay),
                Action::ClearTimer => self.timers.retain(|timer| timer.0 != "flush"),
                Action::Clear => (self.count, self.bag, self.map) = Default::default(),
            }
        }
    }

    fn fire_until(&mut self, time: i64, is_closing: bool) {
        while let Some((name, due)) = self
            .timers
            .iter()
            .copied()
            .filter(|timer| timer.1 <= time)
            .min_by_key(|timer| timer.1)
        {
            self.timers.retain(|timer| timer.0 != name);
            self.report(name, is_closing, due);
            if name == "forget" {
                self.map.clear();
            } else {
                self.bag.clear();
                if !is_closing {
                    self.set_timer("forget", due.min(self.last) + FORGET_AFTER);
                }
            }
        }
    }

    fn expire(&mut self, time: i64) {
        self.fire_until(i64::MAX, true);
        if self.count.is_some() || !self.bag.is_empty() || !self.map.is_empty() {
            self.report("expiry", true, time);
        }
        (self.count, self.bag, self.map) = Default::default();
    }
}

fn actions(case: &mut Case) -> Vec<Vec<Action>> {
    let steps = case.end();
    case.draw("actions", |rng| {
        let mut action = || match rng.random_range(0..16) {
            0..4 => Action::Push,
            4 => Action::Pop,
            5..8 => Action::Insert,
            8 => Action::Remove,
            9..13 => Action::SetTimer("flush", rng.random_range(1..=5)),
            13 => Action::SetTimer("forget", rng.random_range(1..=5)),
            14 => Action::ClearTimer,
            _ => Action::Clear,
        };
        (0..steps).map(|_| vec![action(), action()]).collect()
    })
}

#[test]
fn elements_timers_and_expiry_come_in_order_of_time() {
    for_seeds(
        20,
        &[
            "late",
            "too late",
            "a timer at an element's time",
            "an expiry between elements",
        ],
        |case| {
            case.generate(1);
            let (shape, actions) = (case.draw("windows", Shape::unmerging), actions(case));
            let lifetime = case.rotate("time to live", &[None, Some(1), None, Some(3), Some(5)]);
            // After a key's last element, time runs on to the watermark or to the greatest time of
            // the whole input.
            let times = case.all_events().into_iter().map(|event| event.time);
            let last_time = times.fold(case.horizon(&[0], case.end()), i64::max);
            let mut expected = Vec::new();
            for (window, key, events) in shape.partition(&case.timely_events()) {
                let mut model = Model {
                    key,
                    last: window.last().as_micros(),
                    ..Model::default()
                };
                for (position, event) in events.iter().enumerate() {
                    model.take(event, &actions[event.id]);
                    let expiry = lifetime
                        .map_or(i64::MAX, |lifetime| event.time + lifetime)
                        .min(window.end.as_micros());
                    let next = events.get(position + 1).map(|next| next.time);
                    case.note(
                        "a timer at an element's time",
                        model.timers.iter().any(|timer| Some(timer.1) == next),
                    );
                    case.note(
                        "an expiry between elements",
                        next.is_some_and(|next| next >= expiry),
                    );
                    model.fire_until(next.unwrap_or(last_time).min(expiry), false);
                    if next.is_none_or(|next| next >= expiry) {
                        model.expire(expiry);
                    }
                }
                expected.extend(model.reports.into_iter().map(|report| (window, report)));
            }
            let window = case.lenient(shape.window());
            case.check(
                |[events]| {
                    timed(program(
                        events.window_into(window.clone()),
                        actions.clone(),
                        lifetime,
                    ))
                },
                expected,
            );
        },
    );
}

#[test]
fn state_in_order_of_arrival_lives_until_the_watermark_is_far_enough() {
    for_seeds(10, &["an expiry between elements"], |case| {
        case.generate(1);
        let (lifetime, shape) = case.draw("time to live and windows", |rng| {
            (rng.random_range(1..=4), Shape::unmerging(rng))
        });
        let mut expected = Vec::new();
        for (window, key, events) in shape.groups(case, &[0]) {
            let mut start = 0;
            for end in 1..=events.len() {
                let life = &events[start..end];
                let expiry = instant(life.iter().map(|event| event.time).max().unwrap() + lifetime);
                if events
                    .get(end)
                    .is_none_or(|next| expiry <= instant(case.horizon(&[0], next.id)))
                {
                    case.note("an expiry between elements", end < events.len());
                    expected.push((
                        window,
                        ((key, ids(life)), expiry.min(window.last()).as_micros()),
                    ));
                    start = end;
                }
            }
        }
        let window = case.lenient(shape.window());
        let lives = |[events]: [_; 1]| {
            let step = ids_by_key(events)
                .window_into(window.clone())
                .stateful(|(): &mut (), id, cx| Ok(BAG.push(cx, &id)?));
            let step = step.time_to_live(micros(lifetime)).on_expiry(|(), cx| {
                let ids = BAG.take(cx)?;
                cx.emit((*cx.key(), ids));
                Ok(())
            });
            timed(step.outputs())
        };
        case.check(lives, expected);
    });
}
