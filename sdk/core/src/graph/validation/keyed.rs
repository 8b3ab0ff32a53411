//! The rules for steps with keyed state, for side inputs, and for steps that cannot take retractions.

use super::refuse_if;
use crate::connector::source::Watermark;
use crate::error::{Error, Result};
use crate::graph::collection_info::Origin;
use crate::graph::keyed_spec::{KeyedSpec, Order, StateTtl, TimeDomain};
use crate::graph::{CollectionInfo, Step};
use crate::model::window::Mode;

pub(super) fn plain(input: &CollectionInfo) -> Result<()> {
    let Some(Origin { step, .. }) = input.retracting_origin() else {
        return Ok(());
    };
    Err(Error::refused("retractions_ignored", format_args!("it would take the retractions of {step} for data"))
        .help("before it, call `final_values()` for the net result, or `with_panes()` to see each change as a record"))
}

/// The rules for a step that needs event times to pass. `keeps_too_late` is whether no policy is needed.
fn timely(input: &CollectionInfo, keeps_too_late: bool) -> Result<()> {
    refuse_if(
        !input.timed,
        "no_event_time",
        "it goes by event time, but its elements have none",
        "call `event_time` on the source, or `with_timestamps` before it",
    )?;
    refuse_if(
        input.watermark == Watermark::None,
        "no_watermark",
        "it goes by event time, but its unbounded input has no watermark, so that would never pass",
        "call `event_time` and `watermark_lag` on the source",
    )?;
    refuse_if(
        input.watermark == Watermark::Estimated && !keeps_too_late,
        "missing_too_late",
        "its watermark is an estimate, and nothing says what happens to elements that come too late for it",
        "before it, call `window_into(Window::inherited().too_late(TooLate::Drop))` or `TooLate::Fail`, or keep them with `with_too_late`",
    )?;
    let is_timeless = |origin: &&Origin| origin.strategy.window.is_global() && !origin.retimed;
    let Some(Origin { step, .. }) = input.origins.iter().find(is_timeless) else {
        return Ok(());
    };
    Err(Error::refused(
        "rewindow_global",
        format_args!(
            "it goes by event time, and the panes of {step} have the end of time as theirs"
        ),
    )
    .help("give them new times with `with_timestamps` or `with_timestamps_within`"))
}

fn lateness(input: &CollectionInfo, allowed: &CollectionInfo) -> Result<()> {
    let Some(origin) = input
        .origins
        .iter()
        .find(|origin| allowed.strategy.lateness < origin.strategy.lateness)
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

pub(super) fn keyed(spec: &KeyedSpec, keeps_too_late: [bool; 2], step: &Step) -> Result<()> {
    let (joint, is_windowed) = (
        &step.input,
        !spec.ignores_windows && !step.input.strategy.window.is_global(),
    );
    let by_time = spec.order != Order::Arrival || is_windowed;
    for (side, input) in step.sides.iter().enumerate() {
        if !spec.takes_retractions[side] {
            plain(input)?;
        }
        if let Some(Origin { step, .. }) = input
            .unretracting_origin()
            .filter(|_| !spec.takes_panes[side] && !input.bounded)
        {
            let cause = format!(
                "{step} gives several panes for a window, and it would take each for an element of its own"
            );
            return Err(Error::refused("partial_input", cause).help("put `final_values()` between them, or make that grouping `retracting()` where this step takes that"));
        }
        refuse_if(
            spec.ignores_windows
                && !input.keeps_windows
                && input
                    .strategy
                    .window
                    .grid()
                    .is_some_and(|grid| grid.overlap() > 1),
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
            .help("restate that with `window_into` after the flatten"));
        }
        // A bounded table without times is valid at every time.
        let is_timeless_table =
            side == 1 && input.bounded && !input.timed && spec.order == Order::EventTime;
        if by_time && !is_timeless_table {
            timely(
                input,
                keeps_too_late[side] || joint.strategy.too_late.is_some(),
            )?;
            lateness(input, joint)?;
        } else if matches!(spec.lifetime, Some(StateTtl(TimeDomain::Event, _))) {
            timely(input, true)?;
        }
    }
    refuse_if(
        !spec.ignores_windows && joint.merges(),
        "merging_state",
        "its windows merge, and nothing says how their states would",
        "use windows that do not merge, or the global window with `time_to_live` in place of a session's gap",
    )
}

/// `is_list`: whether every element of the side input counts, and none replaces another.
pub(super) fn side(is_list: bool, step: &Step) -> Result<()> {
    let [main, side] = &step.sides[..] else {
        return Ok(());
    };
    let is_windowed = !side.strategy.window.is_global();
    refuse_if(
        side.strategy.window.is_merging(),
        "side_window",
        "its side input's windows merge, so an element has no one window in it",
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
        "restate that with `window_into`",
    )?;
    if let Some(Origin {
        step, multi_pane, ..
    }) = side.unretracting_origin().filter(|_| !side.bounded)
    {
        let is_right = if is_list {
            Mode::Discarding
        } else {
            Mode::Accumulating
        };
        let fault = if is_list {
            "each pane would be listed beside those that it repeats"
        } else {
            "each pane is only a part, and would replace the parts before it"
        };
        refuse_if(
            *multi_pane != Some(is_right),
            "side_panes",
            &format!("{step} does not retract, so {fault}"),
            "make that grouping `retracting()`",
        )?;
    }
    if side.changes() {
        plain(main).map_err(|error| {
            error.context("its side input can change between a pane and its retraction")
        })?;
    }
    if is_windowed {
        timely(side, side.strategy.too_late.is_some())?;
        timely(main, main.strategy.too_late.is_some())?;
        lateness(main, main)?;
    }
    Ok(())
}
