//! Random recipes. The generator follows the refusal rules only roughly: it need not be right,
//! since the engine decides what is accepted.

use panewise::prelude::*;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

use crate::engine::micros;
use crate::recipe::{Aggregate, Each, Event, Recipe, Settings, Step, Windows};

/// What the next grouping would inherit, and what limits its choices.
#[derive(Clone)]
struct Flow {
    /// `None` if they must be stated.
    windows: Option<Windows>,
    trigger: Trigger,
    mode: Mode,
    lateness: i64,
    pane_time: PaneTime,
    /// Whether the other settings must be stated, as at the start and after a flatten of unlike
    /// branches.
    unsettled: bool,
    grouped: bool,
    retracts: bool,
    /// Whether the elements' times may decide new windows.
    can_rewindow: bool,
}

pub(crate) fn recipe(rng: &mut SmallRng) -> Recipe {
    let lateness = pick(rng, &[0, 0, 1, 4, 15]);
    let mut flow = Flow {
        windows: None,
        trigger: Trigger::Default,
        mode: Mode::Retracting,
        lateness,
        pane_time: PaneTime::End,
        unsettled: true,
        grouped: false,
        retracts: false,
        can_rewindow: true,
    };
    let mut steps = vec![settings(rng, &mut flow)];
    let groupings = pick(rng, &[0, 1, 1, 2, 2, 3, 3]);
    steps.extend(chain(rng, &mut flow, groupings));
    // `max` and `top` retract from a tree of cached results, which has inner nodes only in a
    // crowded window.
    let crowded = flow.retracts && rng.random_bool(0.3);
    steps.extend(crowded.then_some(Step::Each(Each::Rekey(1))));
    lead_in(rng, &mut flow, &mut steps);
    let last = if crowded {
        pick(rng, &[Aggregate::Max, Aggregate::Top(6)])
    } else {
        aggregate(rng)
    };
    Recipe {
        script: script(rng, lateness, crowded),
        steps,
        last,
        last_mode: flow.mode,
    }
}

fn pick<T: Clone>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices.choose(rng).unwrap().clone()
}

/// No element is more than `lateness` behind the watermark, and many are exactly that far.
fn script(rng: &mut SmallRng, lateness: i64, crowded: bool) -> Vec<Event> {
    let (mut watermark, mut clock) = (rng.random_range(-40..10), 0);
    let (stride, reach) = (pick(rng, &[3, 6, 12]), pick(rng, &[2, 5, 20]));
    let (keys, length) = if crowded {
        (40, 120)
    } else {
        (pick(rng, &[1, 2, 3, 5]), pick(rng, &[8, 25, 40, 60]))
    };
    let events = (0..length).map(|_| match rng.random_range(0..10) {
        0..2 => {
            watermark += rng.random_range(0..=stride);
            Event::Watermark(watermark)
        }
        2 => {
            clock += rng.random_range(1..8);
            Event::Clock(clock)
        }
        kind => {
            let ahead = if kind == 3 {
                -lateness
            } else {
                rng.random_range(-lateness..reach)
            };
            Event::Element(
                (rng.random_range(0..keys), rng.random_range(-5..20)),
                watermark + ahead,
            )
        }
    });
    events.collect()
}

/// Steps with this many groupings, whose output another grouping can read.
fn chain(rng: &mut SmallRng, flow: &mut Flow, mut groupings: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    loop {
        if rng.random_bool(if groupings > 0 { 0.25 } else { 0.08 }) {
            let left = rng.random_range(0..=groupings);
            let right = rng.random_range(0..=groupings - left);
            groupings -= left + right;
            steps.push(fork(rng, flow, [left, right]));
        }
        if groupings == 0 {
            element_wise(rng, &mut steps);
            return steps;
        }
        groupings -= 1;
        lead_in(rng, flow, &mut steps);
        steps.push(Step::Group(aggregate(rng)));
        element_wise(rng, &mut steps);

        let waits = matches!(
            flow.trigger,
            Trigger::Default | Trigger::Watermark { early: None, .. }
        );
        let multi_pane = flow.trigger != Trigger::Never && (flow.lateness > 0 || !waits);
        (flow.grouped, flow.retracts) = (true, multi_pane && flow.mode == Mode::Retracting);
        if (multi_pane && !flow.retracts) || rng.random_bool(0.15) {
            steps.push(Step::FinalValues);
            (flow.trigger, flow.pane_time, flow.retracts) = (Trigger::Never, PaneTime::End, false);
        }
        flow.can_rewindow =
            flow.windows != Some(Windows::Global) && flow.pane_time == PaneTime::End;
    }
}

fn fork(rng: &mut SmallRng, flow: &mut Flow, groupings: [usize; 2]) -> Step {
    let mut other = flow.clone();
    let branches = [
        chain(rng, flow, groupings[0]),
        chain(rng, &mut other, groupings[1]),
    ];
    let half_merged =
        matches!(flow.windows, Some(Windows::Sessions { .. })) && flow.grouped != other.grouped;
    flow.windows = flow
        .windows
        .filter(|_| flow.windows == other.windows && !half_merged);
    flow.lateness = flow.lateness.max(other.lateness);
    flow.unsettled |= groupings != [0, 0];
    flow.grouped |= other.grouped;
    flow.retracts |= other.retracts;
    flow.can_rewindow &= other.can_rewindow;
    Step::Fork(branches)
}

fn element_wise(rng: &mut SmallRng, steps: &mut Vec<Step>) {
    while rng.random_bool(0.4) {
        steps.push(match rng.random_range(0..5) {
            0 => Step::Each(Each::Rekey(rng.random_range(1..=2))),
            1 => Step::Each(Each::KeyByValue(rng.random_range(2..=4))),
            2 => Step::Each(Each::DropMultiplesOf(rng.random_range(2..=4))),
            3 => Step::Each(Each::Expand(rng.random_range(2..=3))),
            _ => Step::Reshuffle,
        });
    }
}

/// The steps just before a grouping.
fn lead_in(rng: &mut SmallRng, flow: &mut Flow, steps: &mut Vec<Step>) {
    steps.extend(flow.retracts.then_some(Step::Probe));
    if flow.unsettled || rng.random_bool(if flow.grouped { 0.85 } else { 0.25 }) {
        steps.push(settings(rng, flow));
    }
}

fn aggregate(rng: &mut SmallRng) -> Aggregate {
    use Aggregate::*;
    let top = Top(rng.random_range(1..=4));
    pick(rng, &[Sum, Count, Max, top, Distinct, GroupByKey])
}

fn settings(rng: &mut SmallRng, flow: &mut Flow) -> Step {
    use {Emit::*, Mode::*, PaneTime::*};
    let restates_windows =
        flow.windows.is_none() || rng.random_bool(if flow.can_rewindow { 0.6 } else { 0.2 });
    let windows = restates_windows.then(|| windows(rng, flow));
    flow.windows = windows.or(flow.windows);
    let unsettled = std::mem::take(&mut flow.unsettled);
    let [trigger, mode, lateness, pane_time, on_time, closing] =
        std::array::from_fn(|_| unsettled || rng.random_bool(0.5));

    if lateness {
        // No more than is needed leaves no slack to hide a missing hold.
        flow.lateness += pick(rng, &[0, 0, 0, 0, 1, 6]);
    }
    let refused = |flow: &Flow| match flow.trigger {
        Trigger::Default => flow.windows == Some(Windows::Global),
        Trigger::Watermark { late: None, .. } => flow.lateness > 0,
        _ => false,
    };
    let trigger = trigger || refused(flow);
    if trigger {
        flow.trigger = root_trigger(rng);
        while refused(flow) {
            flow.trigger = root_trigger(rng);
        }
    }
    if flow.retracts {
        flow.mode = Retracting;
    } else if mode {
        flow.mode = pick(
            rng,
            &[
                Retracting,
                Retracting,
                Retracting,
                Retracting,
                Accumulating,
                Discarding,
            ],
        );
    }
    if pane_time {
        flow.pane_time = pick(rng, &[End, End, End, End, Earliest, Latest]);
    }
    Step::Window(Settings {
        windows,
        trigger: trigger.then(|| flow.trigger.clone()),
        mode: mode.then_some(flow.mode),
        lateness: lateness.then_some(flow.lateness),
        pane_time: pane_time.then_some(flow.pane_time),
        on_time: on_time.then(|| pick(rng, &[Always, IfNonempty])),
        closing: closing.then(|| pick(rng, &[Always, IfNonempty])),
    })
}

fn windows(rng: &mut SmallRng, flow: &Flow) -> Windows {
    let (size, offset) = (pick(rng, &[1, 3, 5, 10, 16, 60]), pick(rng, &[0, 0, 1, 7]));
    match rng.random_range(0..10) {
        _ if !flow.can_rewindow => Windows::Global,
        0 => Windows::Global,
        // Only a session that grows retracts a pane after that pane's own window would have
        // expired.
        1..5 if !flow.retracts => Windows::Sessions {
            gap: rng.random_range(1..=12),
        },
        // The period can exceed the size, which leaves gaps.
        5..8 => Windows::Sliding {
            size,
            period: rng.random_range(size / 3 + 1..=size + 1),
            offset,
        },
        _ => Windows::Fixed { size, offset },
    }
}

fn root_trigger(rng: &mut SmallRng) -> Trigger {
    match rng.random_range(0..10) {
        0 => Trigger::Never,
        1 => AtWatermark.into(),
        2 => AtWatermark.early(once(rng, 1)).into(),
        3 => AtCount(1).repeat(),
        _ => endless(rng, 2),
    }
}

/// A trigger that cannot finish.
fn endless(rng: &mut SmallRng, depth: u32) -> Trigger {
    match rng.random_range(0..if depth == 0 { 5 } else { 7 }) {
        0 => Trigger::Default,
        1 => AtWatermark.late(once(rng, 1)).into(),
        2 => AtWatermark.early(once(rng, 1)).late(once(rng, 1)).into(),
        3 | 4 => once(rng, depth).repeat(),
        5 => finishing(rng, depth - 1).repeat(),
        _ => finishing(rng, depth - 1).then(endless(rng, depth - 1)),
    }
}

fn finishing(rng: &mut SmallRng, depth: u32) -> Trigger {
    match rng.random_range(0..4) {
        0 => once(rng, depth),
        1 => once(rng, depth).then(once(rng, depth)),
        2 => AtWatermark.early(once(rng, depth)).into(),
        _ => endless(rng, depth).until(once(rng, depth)),
    }
}

/// A trigger that fires at most once.
fn once(rng: &mut SmallRng, depth: u32) -> Trigger {
    match rng.random_range(0..if depth == 0 { 10 } else { 13 }) {
        0..4 => AtCount(rng.random_range(1..=3)).into(),
        4 | 5 => AfterDelay(micros(rng.random_range(0..6))).into(),
        6 | 7 => AtPeriod(micros(rng.random_range(1..8))).offset(micros(rng.random_range(0..4))),
        8 => AtWatermark.into(),
        9 => Trigger::Never,
        10 => once(rng, depth - 1).and(once(rng, depth - 1)),
        _ => once(rng, depth - 1).or(once(rng, depth - 1)),
    }
}
