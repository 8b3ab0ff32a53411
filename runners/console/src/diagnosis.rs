//! Answers "why is nothing coming out?" in sentences. Each rule looks at one step's figures.

use std::time::Duration;

use panewise_runner::metrics::{Finding, Symptom};
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::graph::Step as Planned;
use panewise_sdk::source::Watermark;
use panewise_sdk::time::Timestamp;
use panewise_sdk::trigger::Trigger;
use panewise_sdk::window::Interval;

use super::live::{Live, Step, between, is_finite, now};
use panewise_runner::plan::Plan;
use panewise_runner::report::grouped;

/// How long a split must be silent, or a hold stay where it is.
const STILL: Duration = Duration::from_secs(2);
/// How long a checkpoint may take, and for how long a drop is a problem.
const SLOW: Duration = Duration::from_secs(5);
const RECENT: Duration = Duration::from_secs(300);
/// At how many times its gap a session is thought never to end.
const ENDLESS: u32 = 20;
/// A key is hot if it has this share of this many samples or more, and this many times the mean share of the others.
const HOT: (f64, usize, f64) = (0.25, 100, 4.0);

/// A duration, rounded up to what a person would write.
pub(crate) fn about(duration: Duration) -> String {
    let unit: u128 = match duration.as_secs() {
        0 => 1,
        1..600 => 1000,
        600..86_400 => 60_000,
        _ => 3_600_000,
    };
    let millis = duration.as_micros().div_ceil(unit * 1000) * unit;
    match millis / 86_400_000 {
        days @ 3.. => {
            format!(
                "{} days",
                grouped(days as u64 + u64::from(!millis.is_multiple_of(86_400_000)))
            )
        }
        _ => humantime::format_duration(Duration::from_millis(millis as u64)).to_string(),
    }
}

fn percent(share: f64) -> String {
    format!("{:.*}%", if share < 0.1 { 2 } else { 0 }, share * 100.0)
}

fn at(watermark: Timestamp) -> String {
    if watermark == Timestamp::MIN {
        "its start".into()
    } else {
        watermark.to_string()
    }
}

/// The text, the help, and whether it is a problem.
type Seen = Option<(String, Option<String>, bool)>;

fn silent_split(planned: &Planned, step: &Step, is_awaited: bool) -> Seen {
    let (source, split) = (planned.source()?, step.status.slowest_split.as_ref()?);
    let silence = Some(between(split.silent_since?, now())).filter(|&silence| silence >= STILL)?;
    let (name, silence, watermark) = (&split.name, about(silence), at(split.watermark));
    let others_flow = step.rates[1] > 0.0;
    Some(match step.status.lead.filter(|&lead| lead > split.watermark && !split.is_idle && others_flow) {
        _ if !split.is_caught_up => (
            format!("{name} has input that has not come for {silence}"),
            Some("check that its server can be reached, or raise its `rate`".into()),
            true,
        ),
        _ if source.advances_when_idle => (format!("{name} has been silent for {silence}, and its watermark will follow the clock"), None, false),
        Some(lead) => (
            format!("{name} has been silent for {silence}, and holds the watermark at {watermark} while others have reached {lead}"),
            Some(source.idle_after.map_or("let the watermark go on without it, with `idle_after`".into(), |limit| {
                format!("the watermark goes on without it after {}, which `idle_after` changes", about(limit))
            })),
            is_awaited,
        ),
        None if others_flow => (format!("{name} has been silent for {silence}"), None, false),
        None if source.watermark == Watermark::None => (format!("it has had no input for {silence}"), None, false),
        None => (
            format!("it has had no input for {silence}, so its watermark waits at {watermark}"),
            is_awaited.then(|| "windows wait for later events; to fire them by the clock, add an early trigger or `advance_when_idle`".into()),
            is_awaited,
        ),
    })
}

fn held_watermark(planned: &Planned, step: &Step) -> Seen {
    let ((hold, what), held) = (step.status.hold.as_ref()?, step.held_since?.elapsed());
    let input = step.watermarks[0]
        .filter(is_finite)
        .map_or(String::new(), |input| {
            format!(", although its input has reached {input}")
        });
    let text = format!(
        "{what} has held its watermark at {} for {}{input}",
        at(*hold),
        about(held)
    );
    let is_awaited = planned.needs.progress;
    (held >= STILL).then(|| {
        (
            text,
            is_awaited.then(|| "later windows wait until that is done with".into()),
            is_awaited,
        )
    })
}

fn open_session(planned: &Planned, step: &Step) -> Seen {
    let length = |window: Interval| between(window.start, window.end);
    let [whole, last] = step
        .status
        .session
        .filter(|&[whole, last]| length(whole) / ENDLESS >= length(last))?;
    let (start, whole, gap) = (whole.start, about(length(whole)), about(length(last)));
    let text = format!(
        "a session has grown to {whole} since {start}, and cannot close, since its key is never silent for {gap}"
    );
    let trigger = &planned.input.strategy.trigger;
    let waits =
        !planned.input.bounded && (trigger.waits_for_watermark() || *trigger == Trigger::Never);
    Some((
        text,
        waits.then(|| {
            "shorten the gap, filter that key out, or give the sessions an early trigger".into()
        }),
        waits,
    ))
}

/// `was_idle` says whether a split upstream has given input after it had fallen idle.
fn late_data(planned: &Planned, step: &Step, was_idle: bool) -> Seen {
    let (delays, dropped) = (
        &step.status.delays,
        step.drops.map_or(0, |(count, _)| count),
    );
    let help = match was_idle {
        true => {
            "a split gave input after it had fallen idle, so raise `idle_after`, or else the allowed lateness or the watermark's lag"
        }
        false => "raise the allowed lateness, or the watermark's lag",
    };
    let help = (dropped > 0).then(|| help.into());
    let is_problem = step.drops.is_some_and(|(_, last)| last.elapsed() < RECENT);
    // Delays are measured for each element against its own worker's watermark, so they need not explain every drop.
    if delays.late == 0 || delays.late < dropped {
        return (dropped > 0).then(|| {
            (
                format!("{} elements were dropped as too late", grouped(dropped)),
                help,
                is_problem,
            )
        });
    }
    let (share, [most, nearly_all]) = (
        percent(delays.late as f64 / delays.judged as f64),
        [0.99, 0.999].map(|share| about(delays.lateness_for(share))),
    );
    let text = format!(
        "{} of {} elements ({share}) came late, with {} dropped under its allowed lateness of {}; {most} would have kept 99% of all, and {nearly_all} 99.9%",
        grouped(delays.late),
        grouped(delays.judged),
        grouped(dropped),
        about(planned.input.strategy.lateness),
    );
    Some((text, help, is_problem))
}

fn hot_key(_: &Planned, step: &Step) -> Seen {
    let (keys, samples) = step.keys();
    let is_global = |key: &Encoded| Encoded::new(&()).is_ok_and(|unit| unit == *key);
    let (&(_, share), others) = keys
        .split_first()
        .filter(|((key, _), _)| samples >= HOT.1 && !is_global(key))?;
    let is_hot = share >= HOT.0 && share >= HOT.2 * (1.0 - share) / others.len().max(1) as f64;
    let is_spread = step.status.fast_paths.contains("pre-combining");
    let (rest, help) = match is_spread {
        true => ("which is combined before the shuffle", None),
        false => (
            "and one worker must take all that",
            Some(
                "if it is too much, use a combiner and the default trigger, or split the key"
                    .into(),
            ),
        ),
    };
    is_hot.then(|| {
        (
            format!("one key has {} of its input, {rest}", percent(share)),
            help,
            !is_spread && step.workers > 1 && step.busy >= 0.25,
        )
    })
}

fn next_window(planned: &Planned, step: &Step) -> Seen {
    let watermark = step.watermarks[0].filter(|&watermark| watermark < Timestamp::END)?;
    let what = if planned.grouping.is_some() {
        "window"
    } else {
        "element or timer"
    };
    let waits_for_end = planned.input.bounded
        || (planned.window().is_global() && !planned.input.strategy.is_multi_pane());
    let text = match step.status.next.filter(is_finite) {
        _ if waits_for_end && step.counts.received > 0 && planned.grouping.is_some() => {
            "it fires only when its input ends".into()
        }
        None => return None,
        Some(next) if watermark == Timestamp::MIN => {
            format!(
                "its next {what} waits for the watermark to reach {next}, and that has not moved yet"
            )
        }
        Some(next) => format!(
            "its next {what} waits for the watermark to reach {next}, which is {} away",
            about(between(watermark, next))
        ),
    };
    Some((text, None, false))
}

/// The step that takes the most time, if the job is short of that.
fn bottleneck(plan: &Plan, live: &Live) -> Option<Finding> {
    let (planned, step) = plan
        .graph()
        .steps()
        .iter()
        .zip(&live.steps)
        .max_by(|a, b| a.1.busy.total_cmp(&b.1.busy))?;
    let is_saturated = live.load >= 0.8 || live.steps.iter().any(|step| step.blocked >= 0.5);
    let (symptom, rest, help) = match (planned.sink(), planned.source()) {
        (Some(_), _) => (
            Symptom::SlowSink,
            "writing, so input and watermarks wait before it",
            "give it more workers, or a faster place to write",
        ),
        (_, Some(_)) => (
            Symptom::Bottleneck,
            "reading",
            "give it more splits, or a format that is quicker to decode",
        ),
        _ => (
            Symptom::Bottleneck,
            "there",
            "profile it, put `reshuffle()` before it, or move its waiting into `map_async`",
        ),
    };
    (is_saturated && step.busy >= 0.25).then(|| {
        Finding::new(
            symptom,
            planned.label.clone(),
            format!(
                "it is the bottleneck: a worker spends {} of its time {rest}",
                percent(step.busy)
            ),
            Some(help.into()),
            // A batch is always as fast as its slowest step, and that is no fault.
            step.busy >= 0.6
                && (planned.sink().is_some()
                    || !(planned.input.bounded || planned.source().is_some())),
        )
    })
}

fn slow_checkpoint(plan: &Plan, live: &Live) -> Option<Finding> {
    let taken = Some(live.checkpoint_began?.elapsed()).filter(|&taken| taken >= SLOW)?;
    Some(Finding::new(
        Symptom::SlowCheckpoint,
        plan.graph().steps().iter().find(|step| step.sink().is_some())?.label.clone(),
        format!("its output waits for a checkpoint that has been under way for {}", about(taken)),
        Some("look for a step that is stuck, and check that the checkpoints' storage and each sink's server can be reached".into()),
        true,
    ))
}

/// All that can be said, problems first.
pub(crate) fn of(plan: &Plan, live: &Live) -> Vec<Finding> {
    let (graph, mut findings) = (&plan.graph(), Vec::from_iter(bottleneck(plan, live)));
    // A source that is held back is not asked, so its silence says nothing.
    let is_slow = |step: &Planned| {
        findings
            .iter()
            .any(|found| found.is_problem && found.step == step.label)
    };
    let held_back = Vec::from_iter(
        graph
            .steps()
            .iter()
            .position(is_slow)
            .into_iter()
            .flat_map(|slow| graph.upstream(slow)),
    );
    findings.extend(slow_checkpoint(plan, live));
    for (index, (planned, step)) in graph.steps().iter().zip(&live.steps).enumerate() {
        let waits = |later: usize| {
            live.steps[later]
                .status
                .next
                .is_some_and(|next| is_finite(&next))
                && graph.upstream(later).any(|step| step == index)
        };
        let is_awaited = planned.source().is_some() && (index..live.steps.len()).any(waits);
        let was_idle = graph
            .upstream(index)
            .any(|step| live.steps[step].status.has_left_idleness);
        let seen = [
            (
                Symptom::SilentSplit,
                silent_split(planned, step, is_awaited).filter(|_| !held_back.contains(&index)),
            ),
            (Symptom::HeldWatermark, held_watermark(planned, step)),
            (Symptom::OpenSession, open_session(planned, step)),
            (Symptom::LateData, late_data(planned, step, was_idle)),
            (Symptom::HotKey, hot_key(planned, step)),
            (Symptom::NextWindow, next_window(planned, step)),
        ];
        findings.extend(seen.into_iter().filter_map(|(symptom, seen)| {
            seen.map(|(text, help, is_problem)| {
                Finding::new(symptom, planned.label.clone(), text, help, is_problem)
            })
        }));
    }
    findings.sort_by_key(|finding| (!finding.is_problem, finding.symptom));
    findings
}
