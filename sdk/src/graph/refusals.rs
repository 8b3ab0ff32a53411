//! The pipelines that are refused before they read any input, because they would lose data, count it
//! twice or never answer. Each rule says what would go wrong and how to mend it.

use super::shape::{Origin, Rows};
use super::{Graph, Kind, Port, Shape, Step};
use crate::error::{Error, Result};
use crate::sink::SinkInfo;
use crate::source::Watermark;
use crate::trigger::Trigger;
use crate::window::{Mode, PaneTime, Window};

/// The first refusal of each step, in the order of the steps.
pub(super) fn of(graph: &Graph) -> Vec<Error> {
    let steps = graph.steps.iter().enumerate();
    steps
        .filter_map(|(index, step)| check(graph, index, step).err().map(|error| error.in_step(&step.label)))
        .collect()
}

fn refuse_if(condition: bool, code: &'static str, cause: &str, help: &str) -> Result<()> {
    if condition { Err(Error::refused(code, cause).help(help)) } else { Ok(()) }
}

fn check(graph: &Graph, index: usize, step: &Step) -> Result<()> {
    match &step.kind {
        Kind::Window(window) => settings(window)?,
        Kind::Grouping => {
            grouping(&step.input)?;
            step.input.origins.iter().try_for_each(|origin| chained(origin, &step.input))?;
            statements(&step.input, step.outputs.len() > 1)?;
        }
        Kind::Retime { bound } => refuse_if(
            bound.is_none() && !step.input.bounded,
            "unbounded_time_shift",
            "it could move a stream's elements behind the watermark, where they would be too late",
            "use `with_timestamps_within`, which holds the watermark back by a bound that you state, or set the \
             time at the source with `event_time`",
        )?,
        Kind::Finals => step.input.origins.iter().try_for_each(|origin| {
            refuse_if(
                matches!(origin.multi_pane, Some(Mode::Accumulating | Mode::Discarding)),
                "final_values_shared",
                &format!("other steps read every pane of {}, and without retractions its final values cannot be told from them", origin.step),
                "make that grouping `retracting()`",
            )
        })?,
        Kind::Upserts => upserts(&step.input)?,
        Kind::Changes => step.input.retracting_origin().map_or(Ok(()), |origin| {
            let cause = format!("it would take the retractions of {} for changes", origin.step);
            Err(Error::refused("retractions_ignored", cause).help("put `with_panes()` or `final_values()` before it"))
        })?,
        Kind::Sink(info) => sink(info, &step.input, &graph.steps[..index])?,
        _ => {}
    }
    let Some(output) = (0..step.outputs.len())
        .find(|&output| graph.consumers(Port { step: index, output }).next().is_none())
    else {
        return Ok(());
    };
    let which = if step.outputs.len() == 1 {
        "its output".into()
    } else {
        format!("its output number {}", output + 1)
    };
    Err(Error::refused(
        "unused_output",
        format_args!("nothing reads {which}, so those elements would be lost"),
    )
    .help("send the collection to `write`, `collect` or `for_each`, or call `discard` if it is not wanted"))
}

fn settings(window: &Window) -> Result<()> {
    let invalid = |what: &str, fault| {
        Error::refused("invalid", format_args!("the {what} is not valid: {fault}"))
            .help(format_args!("correct the {what} that is passed to `window_into`"))
    };
    window
        .function
        .iter()
        .try_for_each(|function| function.validate())
        .map_err(|fault| invalid("window", fault))?;
    window.trigger.iter().try_for_each(Trigger::validate).map_err(|fault| invalid("trigger", fault))
}

/// The rules for a grouping by itself.
fn grouping(input: &Shape) -> Result<()> {
    let strategy = &input.strategy;
    if !input.conflicts.is_empty() {
        let settings =
            Vec::from_iter(input.conflicts.iter().map(|setting| format!("`{setting}`"))).join(", ");
        return Err(Error::refused(
            "flatten_conflict",
            format_args!("its flattened inputs differ in {settings}"),
        )
        .help("restate what differs with `window_into` after the flatten"));
    }
    let exempt = match strategy.trigger {
        Trigger::Never => true,
        Trigger::Watermark { .. } => !strategy.allows_lateness(),
        _ => strategy.trigger.validate().is_err(),
    };
    refuse_if(
        !exempt && strategy.trigger.can_finish(),
        "trigger_finishes",
        "its trigger can finish while the window is open, and every element after that would be dropped",
        match strategy.trigger {
            Trigger::Watermark { .. } => {
                "add `.late(AtCount(1))` to fire for late elements, or `.late(Never)` to save them for the closing pane"
            }
            _ => "call `.repeat()` on the trigger",
        },
    )?;
    refuse_if(
        !input.bounded && strategy.window.is_global() && strategy.trigger == Trigger::Default,
        "global_default_trigger",
        "it groups an unbounded input in the global window with the default trigger, so it would never fire",
        "add a window or a trigger with `window_into`, such as `Window::fixed(mins(1))` or \
         `Window::global().trigger(AtPeriod(secs(10)).repeat()).accumulating()`",
    )
}

/// The rules for a grouping that reads the panes of `first`.
fn chained(first: &Origin, input: &Shape) -> Result<()> {
    let (second, name) = (&input.strategy, &first.step);
    let rewindowed = !input.keeps_windows && !second.window.is_global() && !first.retimed;
    let retracts = first.multi_pane == Some(Mode::Retracting);
    refuse_if(
        first.multi_pane == Some(Mode::Accumulating),
        "accumulating_input",
        &format!("each accumulating pane of {name} repeats the one before, so values would be counted twice"),
        "make both groupings `retracting()`, or put `final_values()` between them",
    )?;
    refuse_if(
        second.lateness < first.strategy.lateness,
        "lateness_shrinks",
        &format!("it allows less lateness than {name}, whose late panes would be dropped"),
        &format!(
            "leave `allowed_lateness` to be inherited, or make it at least {}",
            humantime::format_duration(first.strategy.lateness)
        ),
    )?;
    refuse_if(
        rewindowed && first.strategy.window.is_global(),
        "rewindow_global",
        &format!(
            "the panes of {name} are in the global window and can have the end of time as their time, which no other window holds"
        ),
        "stay in the global window, or give the panes new times with `with_timestamps_within`",
    )?;
    refuse_if(
        retracts && second.mode != Some(Mode::Retracting),
        "retractions_ignored",
        &format!(
            "{name} retracts its panes but this grouping does not, so results that were withdrawn would stand"
        ),
        "leave the mode to be inherited or state `retracting()`, or put `final_values()` between them",
    )?;
    refuse_if(
        retracts && input.merges(),
        "merging_retractions",
        &format!("a retraction from {name} could split a merged window again, which windows cannot do"),
        "put `final_values()` before the merging window, or use windows that do not merge",
    )?;
    refuse_if(
        first.multi_pane == Some(Mode::Discarding) && !input.timing_dependent,
        "partial_input",
        &format!(
            "the discarding panes of {name} are parts of its results, cut wherever its trigger happened to fire"
        ),
        "make both groupings `retracting()`, put `final_values()` between them, or state `timing_dependent()` if \
         the parts add up, as in a sum of sums",
    )?;
    refuse_if(
        rewindowed && !first.bounded && first.strategy.timestamp != PaneTime::End && !input.timing_dependent,
        "rewindow_pane_time",
        &format!(
            "the time of a pane of {name} depends on the watermark, and so would the new window that it lands in"
        ),
        "use `PaneTime::End` there, give the panes new times with `with_timestamps_within`, or state `timing_dependent()`",
    )
}

/// What a grouping has to be told, since no guess is safe.
fn statements(input: &Shape, keeps_too_late: bool) -> Result<()> {
    let strategy = &input.strategy;
    refuse_if(
        strategy.mode.is_none() && strategy.is_multi_pane(),
        "missing_mode",
        "a window can have several panes, and nothing says how they relate",
        "call `discarding()`, `accumulating()` or `retracting()` on the `Window`",
    )?;
    if strategy.window.is_global() {
        return Ok(());
    }
    refuse_if(
        !input.timed,
        "no_event_time",
        "it groups by windows of event time, but its elements have none",
        "call `event_time` on the source, or `with_timestamps` before `window_into`",
    )?;
    refuse_if(
        input.watermark == Watermark::None,
        "no_watermark",
        "its unbounded input has no watermark, so no window would ever close",
        "call `event_time` and `watermark_lag` on the source",
    )?;
    refuse_if(
        input.watermark == Watermark::Estimated && strategy.too_late.is_none() && !keeps_too_late,
        "missing_too_late",
        "its watermark is an estimate, and nothing says what happens to elements that come after their window has expired",
        "call `too_late(TooLate::Drop)` or `too_late(TooLate::Fail)` on the `Window`, or keep them with `with_too_late`",
    )
}

fn upserts(input: &Shape) -> Result<()> {
    let [Origin { step: name, strategy, multi_pane, rows: rows @ (Rows::Intact | Rows::Filtered), .. }] =
        &input.origins[..]
    else {
        let cause =
            "several elements could share a key and window, and their upserts would overwrite each other";
        return Err(Error::refused("upserts_not_unique", cause).help(
            "call it on the result of a grouping by key or of `latest_per_key`, with at most `map_values` and \
             `filter` between, and reshape the upserts afterwards",
        ));
    };
    let accumulates = *multi_pane == Some(Mode::Accumulating);
    let faults = [
        (
            *multi_pane == Some(Mode::Discarding),
            "each discarding pane is only a part, and would overwrite the parts before it",
        ),
        (
            accumulates && strategy.window.is_merging(),
            "a window that merges into another would never be deleted",
        ),
        (
            accumulates && *rows == Rows::Filtered,
            "a row that stops passing the filter would never be deleted",
        ),
    ];
    faults.into_iter().try_for_each(|(applies, fault)| {
        refuse_if(
            applies,
            "upserts_need_retractions",
            &format!("{name} does not retract, so {fault}"),
            "make that grouping `retracting()`",
        )
    })
}

fn sink(info: &SinkInfo, input: &Shape, earlier: &[Step]) -> Result<()> {
    if let Some(origin) = input.retracting_origin().filter(|_| !info.applies_retractions) {
        let cause =
            format!("it cannot apply the retractions of {}, and would take them for data", origin.step);
        return Err(Error::refused("sink_ignores_retractions", cause).help(
            "before it, call `with_panes()` for a log of changes, `upserts()` for a table, or `final_values()` for the net result",
        ));
    }
    let repeats = |origin: &&Origin| matches!(origin.multi_pane, Some(Mode::Accumulating | Mode::Discarding));
    if let Some(origin) = input.origins.iter().find(repeats).filter(|_| info.needs_retractions) {
        let cause =
            format!("{} does not retract, so its outdated panes would stay beside the new ones", origin.step);
        return Err(Error::refused("sink_needs_retractions", cause).help("make that grouping `retracting()`"));
    }
    let same_target = |step: &&Step| step.sink().is_some_and(|other| other.target == info.target);
    match (&info.target, earlier.iter().find(same_target)) {
        (Some(target), Some(other)) => Err(Error::refused(
            "duplicate_output",
            format_args!("it would overwrite {target}, which {} writes", other.label),
        )
        .help("write to another place, or flatten the two collections and write once")),
        _ => Ok(()),
    }
}
