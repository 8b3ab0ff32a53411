//! The validation rules for keyed steps, side inputs, and steps that cannot take retractions.
//!
//! A *keyed step* runs a function with state and timers for each key. A *retraction* is a flagged
//! copy of an earlier pane, which cancels that pane. An *origin* is an upstream step, usually a
//! grouping, whose panes a collection holds.
//!
//! `Error::refused` and `refuse_if` create validation errors, in which "it" means the step that is
//! checked. The `Watermark` enum is the kind of watermark that an input has, and not a time. A
//! `CollectionInfo` holds an input's properties: `timed` is whether its elements have event times,
//! `conflicts` names the window settings in which flattened inputs differ, and `strategy.too_late`
//! says whether elements beyond the allowed lateness are dropped or fail the job.

use super::refuse_if;
use crate::connector::source::Watermark;
use crate::error::{Error, Result};
use crate::graph::collection_info::Origin;
use crate::graph::keyed_spec::{KeyedSpec, Order, StateTtl, TimeDomain};
use crate::graph::{CollectionInfo, Step};
use crate::model::window::Mode;

/// Checks that the input has no retractions.
pub(super) fn check_no_retractions(input: &CollectionInfo) -> Result<()> {
    let Some(Origin { step, .. }) = input.retracting_origin() else {
        return Ok(());
    };
    let cause = format!("it would treat the retractions of {step} as ordinary elements");
    let help = "before it, call `final_values()` for the net result, or `with_panes()` to see each \
                change as a record";
    Err(Error::refused("retractions_ignored", cause).help(help))
}

/// Checks the input of a step that needs event time to advance. `handles_too_late` is true if the
/// step needs no further policy for elements beyond the allowed lateness, for example because it
/// already has a policy or sends those elements to an output.
fn check_event_time(input: &CollectionInfo, handles_too_late: bool) -> Result<()> {
    refuse_if(
        !input.timed,
        "no_event_time",
        "it goes by event time, but its elements have none",
        "call `event_time` on the source, or `with_timestamps` before it",
    )?;
    refuse_if(
        input.watermark == Watermark::None,
        "no_watermark",
        "it goes by event time, but its unbounded input has no watermark, so event time would never advance",
        "call `event_time` and `watermark_lag` on the source",
    )?;
    refuse_if(
        input.watermark == Watermark::Estimated && !handles_too_late,
        "missing_too_late",
        "its watermark is an estimate, and nothing says what happens to elements that come too late for it",
        "before it, call `window_into(Window::inherited().too_late(TooLate::Drop))` or `TooLate::Fail`, or keep them with `with_too_late`",
    )?;
    // Panes of the global window have the end of time as their event time, until they get new
    // times.
    let is_timeless = |origin: &&Origin| origin.strategy.window.is_global() && !origin.retimed;
    let Some(Origin { step, .. }) = input.origins.iter().find(is_timeless) else {
        return Ok(());
    };
    Err(Error::refused(
        "rewindow_global",
        format_args!(
            "it goes by event time, and the panes of {step} have the end of time as their event time"
        ),
    )
    .help("give them new times with `with_timestamps` or `with_timestamps_within`"))
}

/// Checks that the windowing strategy of `lateness_source` allows at least as much lateness as
/// every grouping upstream of `input`.
fn check_lateness(input: &CollectionInfo, lateness_source: &CollectionInfo) -> Result<()> {
    let Some(origin) = input
        .origins
        .iter()
        .find(|origin| lateness_source.strategy.lateness < origin.strategy.lateness)
    else {
        return Ok(());
    };
    Err(Error::refused(
        "lateness_shrinks",
        format_args!(
            "it allows less lateness than {}, whose late panes would be dropped",
            origin.step
        ),
    )
    .help("leave `allowed_lateness` to be inherited"))
}

/// Checks a keyed step. `keeps_too_late` says, by input number, whether too-late elements go to an
/// output.
pub(super) fn check_keyed_step(
    spec: &KeyedSpec,
    keeps_too_late: [bool; 2],
    step: &Step,
) -> Result<()> {
    // `combined` has the properties of all the step's inputs together. `by_time` is whether the
    // step depends on event time, and `side` is the number of an input.
    let combined = &step.input;
    let is_windowed = !spec.ignores_windows && !combined.strategy.window.is_global();
    let by_time = spec.order != Order::Arrival || is_windowed;
    for (side, input) in step.input_infos.iter().enumerate() {
        if !spec.accepts_retractions[side] {
            check_no_retractions(input)?;
        }
        if !spec.accepts_multiple_panes[side]
            && !input.bounded
            && let Some(Origin { step, .. }) = input.multi_pane_origin_without_retractions()
        {
            let cause = format!(
                "{step} gives several panes for a window, and this step would treat each pane as a separate element"
            );
            let help = "put `final_values()` between them, or make that grouping `retracting()` \
                        if this step accepts retractions";
            return Err(Error::refused("partial_input", cause).help(help));
        }
        refuse_if(
            spec.ignores_windows
                && !input.has_assigned_windows
                && input
                    .strategy
                    .window
                    .grid()
                    .is_some_and(|grid| grid.windows_per_element() > 1),
            "overlapping_windows",
            "it ignores windows, and would take each element once for every sliding window that it is in",
            "call `window_into` after the join, and not before it",
        )?;
        let mut conflicts = input
            .conflicts
            .iter()
            .filter(|&&setting| ["window", "allowed_lateness", "too_late"].contains(&setting));
        if let Some(setting) =
            conflicts.find(|&&setting| by_time && (setting != "window" || !spec.ignores_windows))
        {
            return Err(Error::refused(
                "flatten_conflict",
                format_args!("its flattened inputs differ in `{setting}`"),
            )
            .help("set that option again with `window_into` after the flatten"));
        }
        // In an as-of join, the second input is a lookup table, and each element of the first input
        // joins the row that was valid at the element's event time. A bounded table without times
        // is valid at every time.
        let is_timeless_table =
            side == 1 && input.bounded && !input.timed && spec.order == Order::EventTime;
        if by_time && !is_timeless_table {
            check_event_time(
                input,
                keeps_too_late[side] || combined.strategy.too_late.is_some(),
            )?;
            check_lateness(input, combined)?;
        } else if matches!(
            spec.lifetime,
            Some(StateTtl {
                domain: TimeDomain::Event,
                ..
            })
        ) {
            // The state's time to live is in event time, but no element can be too late.
            check_event_time(input, true)?;
        }
    }
    refuse_if(
        !spec.ignores_windows && combined.merges(),
        "merging_state",
        "its windows merge, but its state cannot be merged",
        "use windows that do not merge, or the global window with `time_to_live` in place of a session's gap",
    )
}

/// Checks a step with a side input. `is_list` is whether the step sees the side input as a list of
/// all its elements, so that no element replaces another.
pub(super) fn check_side_input(is_list: bool, step: &Step) -> Result<()> {
    let [main, side] = &step.input_infos[..] else {
        return Ok(());
    };
    let is_windowed = !side.strategy.window.is_global();
    refuse_if(
        side.strategy.window.is_merging(),
        "side_window",
        "its side input's windows merge, so an element has no single matching window in the side input",
        "put the side input in windows that do not merge",
    )?;
    refuse_if(
        is_windowed && main.strategy.window.is_global(),
        "side_window",
        "its side input is in windows and its main input is not, so no window matches",
        "put the main input in windows too, or the side input in `Window::global()`",
    )?;
    refuse_if(
        side.conflicts.contains("window"),
        "flatten_conflict",
        "its side input's flattened parts differ in `window`",
        "set the window again with `window_into`",
    )?;
    if !side.bounded
        && let Some(Origin {
            step,
            multi_pane_mode,
            ..
        }) = side.multi_pane_origin_without_retractions()
    {
        let required_mode = if is_list {
            Mode::Discarding
        } else {
            Mode::Accumulating
        };
        let problem = if is_list {
            "the list would hold each new pane and the earlier panes that it includes"
        } else {
            "each pane is only a part, and would replace the parts before it"
        };
        refuse_if(
            *multi_pane_mode != Some(required_mode),
            "side_panes",
            &format!("{step} does not retract, so {problem}"),
            "make that grouping `retracting()`",
        )?;
    }
    // `changes` is whether a window of the side input can change after it is first read.
    if side.changes() {
        check_no_retractions(main).map_err(|error| {
            error.context("its side input can change between a pane and its retraction")
        })?;
    }
    if is_windowed {
        check_event_time(side, side.strategy.too_late.is_some())?;
        check_event_time(main, main.strategy.too_late.is_some())?;
        check_lateness(main, main)?;
    }
    Ok(())
}
