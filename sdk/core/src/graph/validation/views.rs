//! The rules for views of panes, users' own changes and sinks.

use super::refuse_if;
use crate::connector::sink::SinkInfo;
use crate::error::{Error, Result};
use crate::graph::collection_info::{Origin, Rows};
use crate::graph::{CollectionInfo, Step};
use crate::model::window::Mode;

pub(super) fn finals(input: &CollectionInfo) -> Result<()> {
    if let Some(Origin { step, .. }) = input.unretracting_origin() {
        let cause = format!(
            "other steps read every pane of {step}, and without retractions its final values cannot be told from them"
        );
        return Err(
            Error::refused("final_values_shared", cause).help("make that grouping `retracting()`")
        );
    }
    refuse_if(
        !input.origins.is_empty() && !input.keeps_windows,
        "final_values_rewindowed",
        "not all its elements are still in the windows of a grouping, whose final values they would be",
        "call it before `window_into`, and before flattening with elements that were not grouped",
    )
}

pub(super) fn changes(input: &CollectionInfo) -> Result<()> {
    if let Some(Origin { step, .. }) = input.retracting_origin() {
        let cause = format!("it would take the retractions of {step} for changes");
        return Err(Error::refused("retractions_ignored", cause)
            .help("put `with_panes()` or `final_values()` before it"));
    }
    refuse_if(
        input.is_rejoined,
        "changes_out_of_order",
        "its input was forked and flattened again, so a retraction could overtake its insertion",
        "turn each record into its changes in one `map` or `flat_map`",
    )
}

pub(super) fn upserts(input: &CollectionInfo) -> Result<()> {
    let [
        Origin {
            step: name,
            strategy,
            multi_pane,
            rows: rows @ (Rows::Intact | Rows::Filtered),
            ..
        },
    ] = &input.origins[..]
    else {
        let cause = "nothing ensures one element for each key and window, so upserts could overwrite each other";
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

pub(super) fn sink(info: &SinkInfo, input: &CollectionInfo, earlier: &[Step]) -> Result<()> {
    if let Some(origin) = input
        .retracting_origin()
        .filter(|_| !info.applies_retractions)
    {
        let cause = format!(
            "it cannot apply the retractions of {}, and would take them for data",
            origin.step
        );
        return Err(Error::refused("sink_ignores_retractions", cause).help(
            "before it, call `with_panes()` for a log of changes, `upserts()` for a table, or `final_values()` for the net result",
        ));
    }
    if let Some(origin) = input
        .unretracting_origin()
        .filter(|_| info.needs_retractions)
    {
        let cause = format!(
            "{} does not retract, so its outdated panes would stay beside the new ones",
            origin.step
        );
        return Err(Error::refused("sink_needs_retractions", cause)
            .help("make that grouping `retracting()`"));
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
