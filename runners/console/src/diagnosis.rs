//! Explains why a job's output is delayed or its input is dropped.
//!
//! Each rule looks for one symptom in the job's statistics, and returns a [`Finding`] about one
//! step. A finding is a *problem* if it delays or loses output, and otherwise only informs.
//!
//! A *split* is the part of a source's input that one reader reads. A watermark *hold* is state,
//! such as a timer, that keeps a step's output watermark back. A *grouping* is a step that groups
//! by key and window. A *worker* is one parallel instance of a stage (a chain of steps between two
//! shuffles). A split is *silent* while it emits no elements. As in Flink, a split becomes *idle*
//! after a set time of silence, and the watermark then ignores it. An element is *too late* if its
//! window had expired. A time `is_finite` if it is a real instant, and not the start or the end of
//! time.

use std::time::Duration;

use panewise_runner::metrics::{Finding, Symptom};
use panewise_runner::plan::Plan;
use panewise_runner::report::format_count;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::graph::Step;
use panewise_sdk::source::Watermark;
use panewise_sdk::time::Timestamp;
use panewise_sdk::trigger::Trigger;

use crate::live::{JobStats, StepStats, is_finite, now, time_between};

/// How long a split must be silent, or a watermark hold stay unchanged, before it is reported.
const MIN_STALL: Duration = Duration::from_secs(2);
/// How long a checkpoint must take before it is reported.
const SLOW_CHECKPOINT: Duration = Duration::from_secs(5);
/// How long late data remains a problem after the last dropped element.
const DROP_PROBLEM_PERIOD: Duration = Duration::from_secs(300);
/// How many times longer than its gap a session must be before it is reported.
const MIN_SESSION_TO_GAP_RATIO: u32 = 20;

/// The least number of keys that must have been sampled from a step's input before a key can count
/// as hot.
const HOT_KEY_MIN_SAMPLES: usize = 100;
/// The least share of the sampled keys that a hot key has.
const HOT_KEY_MIN_SHARE: f64 = 0.25;
/// The least ratio of a hot key's share to the mean share of the other keys.
const HOT_KEY_MIN_RATIO: f64 = 4.0;

/// The load (the share of time for which the workers are busy) at or above which a job counts as
/// saturated.
const SATURATED_LOAD: f64 = 0.8;
/// The share of time under back pressure, in any step, at or above which a job counts as saturated.
const SATURATED_BACK_PRESSURE: f64 = 0.5;
/// The share of a worker's time at or above which a step counts as busy.
const BUSY_SHARE: f64 = 0.25;
/// The share of a worker's time at or above which a bottleneck can be a problem.
const PROBLEM_BUSY_SHARE: f64 = 0.6;

/// Returns all findings about the job, problems first.
pub(crate) fn diagnose(plan: &Plan, job: &JobStats) -> Vec<Finding> {
    let graph = plan.graph();
    let bottleneck = bottleneck(plan, job);

    // A source under back pressure is not polled, so its silence means nothing.
    let mut back_pressured_steps = Vec::new();
    if let Some(finding) = &bottleneck
        && finding.is_problem
        && let Some(slow_step) = graph
            .steps()
            .iter()
            .position(|step| step.label == finding.step)
    {
        back_pressured_steps.extend(graph.upstream(slow_step));
    }

    let mut findings = Vec::new();
    findings.extend(bottleneck);
    findings.extend(slow_checkpoint(plan, job));
    for (index, (step, stats)) in graph.steps().iter().zip(&job.steps).enumerate() {
        if !back_pressured_steps.contains(&index) {
            let is_awaited = step.source().is_some() && is_watermark_awaited(plan, job, index);
            findings.extend(silent_split(step, stats, is_awaited));
        }
        // `has_left_idleness` says that a split of a source has emitted elements after it was idle.
        let idle_split_resumed = graph
            .upstream(index)
            .any(|upstream| job.steps[upstream].status.has_left_idleness);
        findings.extend(held_watermark(step, stats));
        findings.extend(open_session(step, stats));
        findings.extend(late_data(step, stats, idle_split_resumed));
        findings.extend(hot_key(step, stats));
        findings.extend(next_window(step, stats));
    }
    findings.sort_by_key(|finding| (!finding.is_problem, finding.symptom));
    findings
}

/// Returns whether a window or timer downstream of the step `source` waits for the watermark.
fn is_watermark_awaited(plan: &Plan, job: &JobStats, source: usize) -> bool {
    let graph = plan.graph();
    (source..job.steps.len()).any(|later| {
        // `next` is the watermark at which the step's next window or timer is due.
        let is_waiting = job.steps[later]
            .status
            .next
            .is_some_and(|next| is_finite(&next));
        is_waiting && graph.upstream(later).any(|step| step == source)
    })
}

/// Returns a finding that has no help and is not a problem.
fn new_finding(symptom: Symptom, step: &Step, text: String) -> Finding {
    Finding::new(symptom, step.label.clone(), text, None, false)
}

/// Reports a source whose slowest split has emitted nothing for a while. `is_awaited` says whether
/// a later step waits for the source's watermark.
fn silent_split(step: &Step, stats: &StepStats, is_awaited: bool) -> Option<Finding> {
    let source = step.source()?;
    let split = stats.status.slowest_split.as_ref()?;
    let silence = time_between(split.silent_since?, now());
    if silence < MIN_STALL {
        return None;
    }
    let name = &split.name;
    let silence = format_duration(silence);
    let watermark = format_watermark(split.watermark);
    let other_splits_emit = stats.output_rate > 0.0;

    let mut help = None;
    let mut is_problem = false;
    // `lead` is the highest watermark of any split. `Watermark::None` marks a source whose
    // watermark does not move until its input ends.
    let text = if !split.is_caught_up {
        help = Some(
            "check that the source's server can be reached, or raise the source's `rate`".into(),
        );
        is_problem = true;
        format!("{name} has unread input, but has delivered none for {silence}")
    } else if source.advances_when_idle {
        format!(
            "{name} has been silent for {silence}, and its watermark will follow processing time"
        )
    } else if let Some(highest_watermark) = stats.status.lead
        && highest_watermark > split.watermark
        && !split.is_idle
        && other_splits_emit
    {
        help = Some(match source.idle_after {
            Some(timeout) => format!(
                "the watermark ignores the split after {} of silence; `idle_after` changes that time",
                format_duration(timeout)
            ),
            None => "set `idle_after`, so that the watermark ignores a silent split".into(),
        });
        is_problem = is_awaited;
        format!(
            "{name} has been silent for {silence}, and holds the watermark at {watermark} while \
             others have reached {highest_watermark}"
        )
    } else if other_splits_emit {
        format!("{name} has been silent for {silence}")
    } else if source.watermark == Watermark::None {
        format!("the source has had no input for {silence}")
    } else {
        if is_awaited {
            help = Some(
                "windows wait for later events; to fire them by processing time, add an early \
                 trigger or `advance_when_idle`"
                    .into(),
            );
            is_problem = true;
        }
        format!("the source has had no input for {silence}, so its watermark waits at {watermark}")
    };
    Some(Finding::new(
        Symptom::SilentSplit,
        step.label.clone(),
        text,
        help,
        is_problem,
    ))
}

/// Reports a step whose state has held back its output watermark for a while.
fn held_watermark(step: &Step, stats: &StepStats) -> Option<Finding> {
    // `hold` is the time at which the watermark is held, and `holder` describes the state that
    // holds it.
    let (hold, holder) = stats.status.hold.as_ref()?;
    let held_for = stats.held_since?.elapsed();
    if held_for < MIN_STALL {
        return None;
    }
    let mut text = format!(
        "{holder} has held its watermark at {} for {}",
        format_watermark(*hold),
        format_duration(held_for)
    );
    if let Some(input) = stats.input_watermark.filter(is_finite) {
        text += &format!(", although the input watermark has reached {input}");
    }
    let mut finding = new_finding(Symptom::HeldWatermark, step, text);
    let is_watermark_used_downstream = step.needs.progress;
    if is_watermark_used_downstream {
        finding.help = Some("the windows of later steps wait until this hold is released".into());
        finding.is_problem = true;
    }
    Some(finding)
}

/// Reports a session that is so much longer than its gap that it will probably never close.
fn open_session(step: &Step, stats: &StepStats) -> Option<Finding> {
    // These are the longest open session, and the window of the element that last extended it. The
    // length of that window is the session gap.
    let [session, last_element_window] = stats.status.session?;
    let length = time_between(session.start, session.end);
    let gap = time_between(last_element_window.start, last_element_window.end);
    if length / MIN_SESSION_TO_GAP_RATIO < gap {
        return None;
    }
    let text = format!(
        "a session has grown to {} since {}, and cannot close, since its key is never silent for {}",
        format_duration(length),
        session.start,
        format_duration(gap)
    );
    let mut finding = new_finding(Symptom::OpenSession, step, text);
    let trigger = &step.input.strategy.trigger;
    let fires_only_at_end = trigger.waits_for_watermark() || *trigger == Trigger::Never;
    if !step.input.bounded && fires_only_at_end {
        finding.help = Some(
            "shorten the gap, filter that key out, or give the sessions an early trigger".into(),
        );
        finding.is_problem = true;
    }
    Some(finding)
}

/// Reports late and dropped elements. `idle_split_resumed` says whether an upstream split has
/// emitted elements after it had become idle.
fn late_data(step: &Step, stats: &StepStats, idle_split_resumed: bool) -> Option<Finding> {
    let lateness = &stats.status.delays;
    let dropped = stats.drops.map_or(0, |drops| drops.count);
    // `lateness.late` counts the measured elements that came after their window's end, and
    // `lateness_for` returns the allowed lateness that would keep a given share of all measured
    // elements. An element's lateness is measured against the watermark of its own worker, so the
    // measurements may not account for every drop.
    let text = if lateness.late > 0 && lateness.late >= dropped {
        let allowed = step.input.strategy.lateness;
        let needed = if dropped > 0 && lateness.lateness_for(0.999) <= allowed {
            let for_all = format_duration(lateness.lateness_for(1.0));
            format!("{for_all} would have kept all elements")
        } else {
            format!(
                "{} would have kept 99% of all elements, and {} would have kept 99.9%",
                format_duration(lateness.lateness_for(0.99)),
                format_duration(lateness.lateness_for(0.999)),
            )
        };
        format!(
            "{} of {} elements ({}) came late, with {} dropped under an allowed lateness of {}; \
             an allowed lateness of {needed}",
            format_count(lateness.late),
            format_count(lateness.measured),
            format_percent(lateness.late as f64 / lateness.measured as f64),
            format_count(dropped),
            format_duration(allowed),
        )
    } else if dropped > 0 {
        format!(
            "{} elements were dropped as too late",
            format_count(dropped)
        )
    } else {
        return None;
    };

    let mut finding = new_finding(Symptom::LateData, step, text);
    if let Some(drops) = stats.drops {
        let help = if idle_split_resumed {
            "a split emitted elements after it had become idle, so raise `idle_after`, the allowed \
             lateness or the watermark's lag"
        } else {
            "raise the allowed lateness, or the watermark's lag"
        };
        finding.help = Some(help.into());
        finding.is_problem = drops.changed_at.elapsed() < DROP_PROBLEM_PERIOD;
    }
    Some(finding)
}

/// Reports a key that has a large share of a step's input. The finding never names the key.
fn hot_key(step: &Step, stats: &StepStats) -> Option<Finding> {
    let shares = stats.key_shares();
    let (top, others) = shares.split_first()?;
    // A global aggregation gives every element the key `()`.
    let is_global = Encoded::new(&()).is_ok_and(|unit| unit == *top.key);
    if stats.sampled_key_count() < HOT_KEY_MIN_SAMPLES || is_global {
        return None;
    }
    let mean_other_share = (1.0 - top.share) / others.len().max(1) as f64;
    if top.share < HOT_KEY_MIN_SHARE || top.share < HOT_KEY_MIN_RATIO * mean_other_share {
        return None;
    }

    let share = format_percent(top.share);
    // `fast_paths` names the optimisations that the step uses.
    if stats.status.fast_paths.contains("pre-combining") {
        let text = format!("one key has {share} of the input, but is combined before the shuffle");
        return Some(new_finding(Symptom::HotKey, step, text));
    }
    let text = format!("one key has {share} of the input, and one worker must take all that input");
    let mut finding = new_finding(Symptom::HotKey, step, text);
    finding.help = Some(
        "if that worker is overloaded, use a combiner and the default trigger, or split the key"
            .into(),
    );
    finding.is_problem = stats.workers > 1 && stats.busy >= BUSY_SHARE;
    Some(finding)
}

/// Reports what a step's next output waits for. The finding is never a problem.
fn next_window(step: &Step, stats: &StepStats) -> Option<Finding> {
    let watermark = stats.input_watermark?;
    // `END` is the end of the global window, so the step's input has ended.
    if watermark >= Timestamp::END {
        return None;
    }
    let is_grouping = step.grouping.is_some();
    let waits_for_end =
        step.input.bounded || (step.window().is_global() && !step.input.strategy.is_multi_pane());
    if is_grouping && waits_for_end && stats.counts.received > 0 {
        let text = "this step fires only when its input ends".into();
        return Some(new_finding(Symptom::NextWindow, step, text));
    }

    let next = stats.status.next.filter(is_finite)?;
    let waiter = if is_grouping {
        "window"
    } else {
        "element or timer"
    };
    let distance = if watermark == Timestamp::MIN {
        "but the watermark has not advanced yet".to_owned()
    } else {
        format!(
            "which is {} away",
            format_duration(time_between(watermark, next))
        )
    };
    let text = format!("its next {waiter} waits for the watermark to reach {next}, {distance}");
    Some(new_finding(Symptom::NextWindow, step, text))
}

/// Reports the step that takes the most time, if the job is saturated.
fn bottleneck(plan: &Plan, job: &JobStats) -> Option<Finding> {
    // `busy` is the greatest share of time that any worker spends in a step, and `blocked` is the
    // greatest share for which any of the step's workers is under back pressure.
    let (step, stats) = plan
        .graph()
        .steps()
        .iter()
        .zip(&job.steps)
        .max_by(|(_, a), (_, b)| a.busy.total_cmp(&b.busy))?;
    let is_saturated = job.load >= SATURATED_LOAD
        || job
            .steps
            .iter()
            .any(|stats| stats.blocked >= SATURATED_BACK_PRESSURE);
    if !is_saturated || stats.busy < BUSY_SHARE {
        return None;
    }

    let is_sink = step.sink().is_some();
    let is_source = step.source().is_some();
    let symptom = if is_sink {
        Symptom::SlowSink
    } else {
        Symptom::Bottleneck
    };
    let activity;
    let help;
    if is_sink {
        activity = "writing, which delays the elements and watermarks upstream";
        help = "give the sink more workers, or a faster destination";
    } else if is_source {
        activity = "reading";
        help = "give the source more splits, or a format that is quicker to decode";
    } else {
        activity = "in this step";
        help = "profile the step, put `reshuffle()` before it, or move its blocking calls into \
                `map_async`";
    }
    let text = format!(
        "this step is the bottleneck: a worker spends {} of its time {activity}",
        format_percent(stats.busy)
    );
    // A job with bounded input always runs at the speed of its slowest step, so that step is a
    // problem only if it is a sink.
    let is_problem =
        stats.busy >= PROBLEM_BUSY_SHARE && (is_sink || (!step.input.bounded && !is_source));
    Some(Finding::new(
        symptom,
        step.label.clone(),
        text,
        Some(help.into()),
        is_problem,
    ))
}

/// Reports a checkpoint that takes long. The finding names the job's first sink.
fn slow_checkpoint(plan: &Plan, job: &JobStats) -> Option<Finding> {
    let elapsed = job.checkpoint_began?.elapsed();
    if elapsed < SLOW_CHECKPOINT {
        return None;
    }
    let sink = plan
        .graph()
        .steps()
        .iter()
        .find(|step| step.sink().is_some())?;
    let text = format!(
        "the output waits for a checkpoint that has been in progress for {}",
        format_duration(elapsed)
    );
    let mut finding = new_finding(Symptom::SlowCheckpoint, sink, text);
    finding.help = Some(
        "look for a step that is stuck, and check that the checkpoint storage and each sink's \
         server can be reached"
            .into(),
    );
    finding.is_problem = true;
    Some(finding)
}

/// Formats a duration, rounded up to a unit that suits its size.
fn format_duration(duration: Duration) -> String {
    const MILLIS_PER_DAY: u128 = 86_400_000;
    let unit_millis: u128 = match duration.as_secs() {
        0 => 1,
        1..600 => 1000,
        600..86_400 => 60_000,
        _ => 3_600_000,
    };
    let millis = duration.as_micros().div_ceil(unit_millis * 1000) * unit_millis;
    if millis >= 3 * MILLIS_PER_DAY {
        format!(
            "{} days",
            format_count(millis.div_ceil(MILLIS_PER_DAY) as u64)
        )
    } else {
        humantime::format_duration(Duration::from_millis(millis as u64)).to_string()
    }
}

/// Formats a share as a percentage, with two decimals if it is below 10%.
fn format_percent(share: f64) -> String {
    let decimals = if share < 0.1 { 2 } else { 0 };
    format!("{:.decimals$}%", share * 100.0)
}

fn format_watermark(watermark: Timestamp) -> String {
    if watermark == Timestamp::MIN {
        "its initial value".into()
    } else {
        watermark.to_string()
    }
}
