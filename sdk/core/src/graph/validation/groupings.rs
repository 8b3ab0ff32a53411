//! The validation rules for groupings, including a grouping that reads the panes of another.
//!
//! A *grouping* is a step that groups or combines by key and window. In retracting mode, a grouping
//! cancels each outdated pane with a flagged copy, called a *retraction*. The `final_values`
//! transform keeps only each window's final result.
//!
//! `Error::refused` and `refuse_if` create validation errors, in which "it" means the grouping that
//! is checked. The `Watermark` enum is the kind of watermark that an input has, and not a time. An
//! `Origin` describes an upstream grouping. Its `multi_pane_mode` is its accumulation mode, if it
//! can emit several panes for one window.

use super::refuse_if;
use crate::connector::source::Watermark;
use crate::error::{Error, Result};
use crate::graph::CollectionInfo;
use crate::graph::collection_info::Origin;
use crate::model::trigger::Trigger;
use crate::model::window::{Mode, PaneTime};

/// Checks a grouping's window settings and trigger.
pub(super) fn check_strategy(input: &CollectionInfo) -> Result<()> {
    let strategy = &input.strategy;
    // `conflicts` names the window settings in which flattened inputs differ.
    if !input.conflicts.is_empty() {
        let settings: Vec<_> = input
            .conflicts
            .iter()
            .map(|setting| format!("`{setting}`"))
            .collect();
        let settings = settings.join(", ");
        return Err(Error::refused(
            "flatten_conflict",
            format_args!("its flattened inputs differ in {settings}"),
        )
        .help("restate what differs with `window_into` after the flatten"));
    }
    // A trigger is exempt from the next rule if it loses no element by finishing, or if another
    // rule reports it as invalid.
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
        !input.bounded && strategy.window.is_global() && input.trigger_is_implied,
        "global_default_trigger",
        "it groups an unbounded input in the global window with the trigger `Never` that `final_values` left, so it would never fire",
        "state a trigger with `window_into`, such as `AtCount(1).repeat()`, or `AtWatermark` to fire at the end of the input",
    )?;
    refuse_if(
        !input.bounded && strategy.window.is_global() && strategy.trigger == Trigger::Default,
        "global_default_trigger",
        "it groups an unbounded input in the global window with the default trigger, so it would never fire",
        &format!(
            "add a window or a trigger with `window_into`, such as `Window::fixed(mins(1))` or \
             `Window::global().trigger(AtPeriod(secs(10)).repeat()){}`",
            if strategy.mode.is_none() {
                ".accumulating()"
            } else {
                ""
            }
        ),
    )
}

/// Checks a grouping whose `input` contains the panes of the upstream step `first`.
pub(super) fn check_chained(first: &Origin, input: &CollectionInfo) -> Result<()> {
    let second = &input.strategy;
    let name = &first.step;
    // `rewindowed` is whether the panes go into new windows by the event times that the first
    // grouping gave them. `has_assigned_windows` means that they keep their old windows, `retimed`
    // that they have been given new times, and `timing_dependent` that the user accepts results
    // that depend on when the first grouping fired.
    let rewindowed = !input.has_assigned_windows && !second.window.is_global() && !first.retimed;
    let retracts = first.multi_pane_mode == Some(Mode::Retracting);
    refuse_if(
        first.multi_pane_mode == Some(Mode::Accumulating),
        "accumulating_input",
        &format!(
            "each accumulating pane of {name} repeats the one before, so values would be counted twice"
        ),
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
        if retracts {
            "stay in the global window, or give the panes new times with `with_timestamps_within` and allow as much lateness as a pane can stay current before it is retracted"
        } else {
            "stay in the global window, or give the panes new times with `with_timestamps_within`"
        },
    )?;
    refuse_if(
        retracts && second.mode != Some(Mode::Retracting),
        "retractions_ignored",
        &format!(
            "{name} retracts its panes but this grouping does not, so retracted results would stay in its output"
        ),
        "leave the mode to be inherited or state `retracting()`, or put `final_values()` between them",
    )?;
    refuse_if(
        retracts && input.merges(),
        "merging_retractions",
        &format!(
            "a retraction from {name} could split a merged window again, which windows cannot do"
        ),
        "put `final_values()` before the merging window, or use windows that do not merge",
    )?;
    refuse_if(
        first.multi_pane_mode == Some(Mode::Discarding) && !input.timing_dependent,
        "partial_input",
        &format!(
            "the discarding panes of {name} are parts of its results, cut wherever its trigger happened to fire"
        ),
        "make both groupings `retracting()`, put `final_values()` between them, or state `timing_dependent()` if \
         the parts add up, as in a sum of sums",
    )?;
    refuse_if(
        rewindowed
            && !first.bounded
            && first.strategy.timestamp != PaneTime::End
            && !input.timing_dependent,
        "rewindow_pane_time",
        &format!(
            "the time of a pane of {name} depends on the watermark, and so would the new window that it lands in"
        ),
        "use `PaneTime::End` there, give the panes new times with `with_timestamps_within`, or state `timing_dependent()`",
    )
}

/// Checks that the user has set the options that have no safe default. `keeps_too_late` is whether
/// the grouping has an output for the elements that arrive after their window has expired.
pub(super) fn check_required_settings(input: &CollectionInfo, keeps_too_late: bool) -> Result<()> {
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
