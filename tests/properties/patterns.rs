//! Random patterns against a search of every subsequence of a key's events.

use std::cmp::Reverse;

use panewise::pattern::Match;
use panewise::prelude::*;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::case::{Case, Event, micros, timed};
use crate::for_seeds;
use crate::windows::Shape;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Next,
    FollowedBy,
    FollowedByAny,
    NotNext,
    NotFollowedBy,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    link: Link,
    /// A bit for each value that passes.
    values: u8,
    /// A step whose last value so far the event's must differ from.
    unlike: Option<usize>,
    times: (usize, usize),
    is_optional: bool,
    is_consecutive: bool,
}

impl Step {
    fn random(rng: &mut SmallRng, position: usize, may_negate: bool) -> Self {
        let links = [
            Link::Next,
            Link::FollowedBy,
            Link::FollowedByAny,
            Link::NotNext,
            Link::NotFollowedBy,
        ];
        let link = *links[..if may_negate { 5 } else { 3 }].choose(rng).unwrap();
        let unlike = rng
            .random_bool(0.25)
            .then(|| rng.random_range(0..=position));
        let values = 1 << rng.random_range(0..4);
        let plain = Self {
            link,
            values,
            unlike,
            times: (1, 1),
            is_optional: false,
            is_consecutive: false,
        };
        if plain.is_negated() {
            return plain;
        }
        let times = [
            (1, 1),
            (1, 1),
            (1, 1),
            (1, 1),
            (2, 2),
            (0, 2),
            (1, 2),
            (2, 3),
            (1, usize::MAX),
        ];
        Self {
            values: values | rng.random_range(1..16),
            times: *times.choose(rng).unwrap(),
            is_optional: rng.random_bool(0.2),
            is_consecutive: rng.random_bool(0.3),
            ..plain
        }
    }

    fn is_negated(&self) -> bool {
        matches!(self.link, Link::NotNext | Link::NotFollowedBy)
    }

    fn needs_an_event(&self) -> bool {
        !self.is_negated() && !self.is_optional && self.times.0 > 0
    }
}

#[derive(Debug)]
struct Recipe {
    steps: Vec<Step>,
    within: Option<i64>,
    skip: Skip,
}

impl Recipe {
    /// A pattern that is valid.
    fn random(rng: &mut SmallRng, skip: u64) -> Self {
        let (mut steps, length) = (Vec::<Step>::new(), rng.random_range(2..=4));
        while steps.len() < length {
            let is_anchored = steps.iter().any(Step::needs_an_event);
            let step = Step::random(rng, steps.len(), is_anchored);
            steps.extend(
                (is_anchored || step.needs_an_event() || steps.len() + 1 < length).then_some(step),
            );
        }
        let mut tail = steps.iter().rev().take_while(|step| !step.needs_an_event());
        let is_limited = tail.any(|step| step.link == Link::NotFollowedBy) || rng.random_bool(0.6);
        let names = Vec::from_iter(
            NAMES
                .iter()
                .zip(&steps)
                .filter(|(_, step)| !step.is_negated()),
        );
        let name = *names.choose(rng).unwrap().0;
        let skips = [
            Skip::Nothing,
            Skip::ToNext,
            Skip::PastLast,
            Skip::ToFirst(name),
            Skip::ToLast(name),
        ];
        Self {
            within: is_limited.then(|| rng.random_range(2..=9)),
            skip: skips[skip as usize].clone(),
            steps,
        }
    }

    fn pattern(&self) -> Pattern<Event> {
        let mut pattern = None::<Pattern<Event>>;
        for (&step, name) in self.steps.iter().zip(NAMES) {
            let test = move |event: &Event| step.values >> event.value & 1 == 1;
            let mut longer = match (pattern, step.link) {
                (None, _) => Pattern::begin(name, test),
                (Some(pattern), Link::Next) => pattern.next(name, test),
                (Some(pattern), Link::FollowedBy) => pattern.followed_by(name, test),
                (Some(pattern), Link::FollowedByAny) => pattern.followed_by_any(name, test),
                (Some(pattern), Link::NotNext) => pattern.not_next(name, test),
                (Some(pattern), Link::NotFollowedBy) => pattern.not_followed_by(name, test),
            };
            if let Some(other) = step.unlike {
                longer = longer.and(move |event, so_far| {
                    so_far
                        .last(NAMES[other])
                        .is_none_or(|last| last.value != event.value)
                });
            }
            longer = match step.times {
                (1, 1) => longer,
                (1, usize::MAX) => longer.one_or_more(),
                (least, most) if least == most => longer.times(least),
                (least, most) => longer.times_between(least, most),
            };
            longer = if step.is_optional {
                longer.optional()
            } else {
                longer
            };
            pattern = Some(if step.is_consecutive {
                longer.consecutive()
            } else {
                longer
            });
        }
        let pattern = pattern.unwrap().skip(self.skip.clone());
        if let Some(limit) = self.within {
            pattern.within(micros(limit))
        } else {
            pattern
        }
    }
}

/// A subsequence: for each of its events, the position of the step that takes it and its own
/// position.
type Picks = [(usize, usize)];

/// A match, or a partial one that times out. They sort in the order in which they are settled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Outcome {
    /// The position of an event, and whether that settles it or the time is up just before.
    moment: (usize, bool),
    first: usize,
    is_timeout: bool,
    length: Reverse<usize>,
    picks: Vec<(usize, usize)>,
    time: i64,
}

/// The subsequences that begin with one event.
struct Search<'a> {
    steps: &'a [Step],
    /// A key's events, up to the last that is in time.
    events: &'a [Event],
    deadline: i64,
}

impl Search<'_> {
    fn passes(&self, step: usize, event: usize, picks: &Picks) -> bool {
        let (Step { values, unlike, .. }, value) = (self.steps[step], self.events[event].value);
        let last = picks.iter().rfind(|pick| Some(pick.0) == unlike);
        values >> value & 1 == 1 && last.is_none_or(|last| self.events[last.1].value != value)
    }

    /// Whether the next event that is taken may be the one at `event`, for `step`, if it passes.
    /// Either may be the end.
    fn may_follow(&self, picks: &Picks, step: usize, event: usize) -> bool {
        let (last_step, last_event) = picks[picks.len() - 1];
        let (count, last) = (
            picks.iter().filter(|pick| pick.0 == last_step).count(),
            self.steps[last_step],
        );
        let is_adjacent = event == last_event + 1;
        let none_between =
            |step| !(last_event + 1..event).any(|between| self.passes(step, between, picks));
        if step == last_step {
            return count < last.times.1
                && if last.is_consecutive {
                    is_adjacent
                } else {
                    none_between(step)
                };
        }
        let may_be_passed_over = |over: usize| match self.steps[over].link {
            Link::NotNext => {
                last_event + 1 == self.events.len() || !self.passes(over, last_event + 1, picks)
            }
            Link::NotFollowedBy => none_between(over),
            _ => !self.steps[over].needs_an_event(),
        };
        let is_linked = self.steps.get(step).is_none_or(|next| match next.link {
            Link::Next => is_adjacent,
            Link::FollowedBy => none_between(step),
            Link::FollowedByAny => true,
            Link::NotNext | Link::NotFollowedBy => false,
        });
        count >= last.times.0 && (last_step + 1..step).all(may_be_passed_over) && is_linked
    }

    /// Appends what becomes of a subsequence, and of all that extend it.
    fn explore(&self, picks: &Picks, outcomes: &mut Vec<Outcome>) {
        let ((last_step, last_event), end) = (picks[picks.len() - 1], self.events.len());
        let mut settle = |is_timeout, by: Option<usize>| {
            let (moment, time) = by.map_or(((end, false), self.deadline), |by| {
                ((by, true), self.events[by].time)
            });
            let (first, length) = (picks[0].1, Reverse(picks.len()));
            outcomes.push(Outcome {
                moment,
                first,
                is_timeout,
                length,
                picks: picks.into(),
                time,
            });
        };
        if self.may_follow(picks, self.steps.len(), end) {
            let ends_in = |link| {
                self.steps[last_step + 1..]
                    .iter()
                    .any(|step| step.link == link)
            };
            let by = last_event + usize::from(ends_in(Link::NotNext));
            settle(
                false,
                (by < end && !ends_in(Link::NotFollowedBy)).then_some(by),
            );
        } else if (last_step..self.steps.len()).any(|step| self.may_follow(picks, step, end)) {
            settle(true, None);
        }
        for event in last_event + 1..end {
            for step in last_step..self.steps.len() {
                if self.passes(step, event, picks) && self.may_follow(picks, step, event) {
                    self.explore(&[picks, &[(step, event)]].concat(), outcomes);
                }
            }
        }
    }
}

/// Whether a match makes the skip rule give up what begins with the event at `first`.
fn gives_up(skip: &Skip, found: &Picks, first: usize) -> bool {
    let of = |name| {
        found
            .iter()
            .filter(move |pick| NAMES[pick.0] == name)
            .map(|pick| pick.1)
    };
    match *skip {
        Skip::Nothing => false,
        Skip::ToNext => first == found[0].1,
        Skip::PastLast => found.iter().any(|pick| first <= pick.1),
        Skip::ToFirst(name) => {
            first <= found[0].1 || of(name).min().is_some_and(|taken| first < taken)
        }
        Skip::ToLast(name) => {
            first <= found[0].1 || of(name).max().is_some_and(|taken| first < taken)
        }
    }
}

fn outcomes(case: &mut Case, recipe: &Recipe, window: Interval, events: &[Event]) -> Vec<Outcome> {
    let (steps, mut all) = (&recipe.steps[..], Vec::new());
    for (first, event) in events.iter().enumerate() {
        let limit = recipe.within.map_or(i64::MAX, |within| event.time + within);
        let in_time = &events[..events.iter().filter(|event| event.time < limit).count()];
        let search = Search {
            steps,
            events: in_time,
            deadline: limit.min(window.last().as_micros()),
        };
        for step in (0..steps.len()).filter(|&step| !steps[..step].iter().any(Step::needs_an_event))
        {
            if search.passes(step, first, &[]) {
                search.explore(&[(step, first)], &mut all);
            }
        }
    }
    all.sort();
    let mut kept = Vec::<Outcome>::new();
    for outcome in all {
        let is_skipped = kept
            .iter()
            .any(|found| !found.is_timeout && gives_up(&recipe.skip, &found.picks, outcome.first));
        case.note("a skipped match", is_skipped && !outcome.is_timeout);
        kept.extend((!is_skipped).then_some(outcome));
    }
    kept
}

/// Whether it timed out, and the step and id of each event.
fn summary(is_timeout: bool) -> impl Fn(Match<Event>) -> (bool, Vec<(String, usize)>) {
    move |found| {
        (
            is_timeout,
            found
                .events
                .iter()
                .map(|event| (event.step.to_string(), event.value.id))
                .collect(),
        )
    }
}

#[test]
fn a_pattern_finds_the_subsequences_that_fit() {
    let traits = [
        "late",
        "too late",
        "a skipped match",
        "a timeout",
        "a match at its deadline",
        "next",
        "followed_by",
        "followed_by_any",
        "not_next",
        "not_followed_by",
        "and",
        "a repetition",
        "optional",
        "consecutive",
    ];
    for_seeds(45, &traits, |case| {
        case.generate(1);
        let (skip, keeps_timeouts) = (case.seed % 5, case.rotate("timeouts", &[true, true, false]));
        let recipe = case.draw("pattern", |rng| Recipe::random(rng, skip));
        let shape = case.rotate(
            "windows",
            &[
                Shape::Global,
                Shape::Fixed(12),
                Shape::Global,
                Shape::Sliding(10, 5),
            ],
        );
        let mut expected = Vec::new();
        for (window, key, events) in shape.partition(&case.timely_events()) {
            for Outcome {
                is_timeout,
                picks,
                time,
                moment,
                ..
            } in outcomes(case, &recipe, window, &events)
            {
                if !is_timeout {
                    note_features(case, &recipe, &picks);
                    case.note("a match at its deadline", !moment.1);
                }
                if keeps_timeouts || !is_timeout {
                    case.note("a timeout", is_timeout);
                    let taken = picks
                        .iter()
                        .map(|&(step, event)| (NAMES[step].to_string(), events[event].id));
                    expected.push((window, ((key, (is_timeout, taken.collect())), time)));
                }
            }
        }
        let window = case.lenient(shape.window());
        let find = |[events]: [PCollection<Event>; 1]| {
            let events = events.window_into(window.clone()).key_by(|event| event.key);
            if !keeps_timeouts {
                return timed(events.find(recipe.pattern()).map_values(summary(false)));
            }
            let (found, timeouts) = events.find_with_timeouts(recipe.pattern());
            timed(
                found
                    .map_values(summary(false))
                    .flatten_with(timeouts.map_values(summary(true))),
            )
        };
        case.check(find, expected);
    });
}

/// Notes the features of a pattern that has matched.
fn note_features(case: &mut Case, recipe: &Recipe, picks: &Picks) {
    for (position, step) in recipe.steps.iter().enumerate().skip(1) {
        let count = picks.iter().filter(|pick| pick.0 == position).count();
        let link = [
            "next",
            "followed_by",
            "followed_by_any",
            "not_next",
            "not_followed_by",
        ][step.link as usize];
        case.note(link, count > 0 || step.is_negated());
        case.note("and", count > 0 && step.unlike.is_some());
        case.note("a repetition", count > 1);
        case.note("consecutive", count > 1 && step.is_consecutive);
        case.note("optional", count == 0 && step.is_optional);
    }
}
