//! The validation rules for sinks, and for the steps that convert between panes and plain records.
//!
//! A *retraction* is a flagged copy of an earlier pane, which cancels that pane. A pane is
//! *current* until it is retracted or replaced. *Plain records* are elements that later steps treat
//! as independent data. An *origin* is an upstream step, usually a grouping, whose panes a
//! collection holds. Its `multi_pane_mode` is its accumulation mode, if it can emit several panes
//! for one window.
//!
//! `Error::refused` and `refuse_if` create validation errors, in which "it" means the step that is
//! checked.

use super::refuse_if;
use crate::connector::sink::SinkInfo;
use crate::error::{Error, Result};
use crate::graph::collection_info::{Origin, Uniqueness};
use crate::graph::{CollectionInfo, Step};
use crate::model::window::Mode;

/// Checks the input of `final_values`, which keeps only each window's final result.
pub(super) fn check_final_values(input: &CollectionInfo) -> Result<()> {
    if let Some(Origin { step, .. }) = input.multi_pane_origin_without_retractions() {
        let cause = format!(
            "other steps read every pane of {step}, and without retractions its final values cannot be told from them"
        );
        return Err(
            Error::refused("final_values_shared", cause).help("make that grouping `retracting()`")
        );
    }
    refuse_if(
        !input.origins.is_empty() && !input.has_assigned_windows,
        "final_values_rewindowed",
        "not all its elements are still in the windows of a grouping, whose final values they would be",
        "call it before `window_into`, and before flattening with elements that were not grouped",
    )
}

/// Checks the input of a step that turns plain records into insertions and retractions.
pub(super) fn check_changes(input: &CollectionInfo) -> Result<()> {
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

/// Checks that the input of `upserts`, which turns panes into upserts and deletes by key and
/// window, has one current element for each key and window. That needs a single origin whose
/// results are unchanged in key and window (`Intact`), or have only been `Filtered`.
pub(super) fn check_upserts(input: &CollectionInfo) -> Result<()> {
    let [
        Origin {
            step: name,
            strategy,
            multi_pane_mode,
            uniqueness: uniqueness @ (Uniqueness::Intact | Uniqueness::Filtered),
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
    let accumulates = *multi_pane_mode == Some(Mode::Accumulating);
    let problem = if *multi_pane_mode == Some(Mode::Discarding) {
        "each discarding pane is only a part, and would overwrite the parts before it"
    } else if accumulates && strategy.window.is_merging() {
        "a window that merges into another would never be deleted"
    } else if accumulates && *uniqueness == Uniqueness::Filtered {
        "a row that stops passing the filter would never be deleted"
    } else {
        return Ok(());
    };
    let cause = format!("{name} does not retract, so {problem}");
    Err(Error::refused("upserts_need_retractions", cause).help("make that grouping `retracting()`"))
}

/// Checks that a sink can handle the panes of its input, and that no `earlier` step writes to the
/// same path or URL (`target`). A sink `applies_retractions` if it tells them from insertions, and
/// `needs_retractions` if it keeps each pane until the pane is retracted.
pub(super) fn check_sink(info: &SinkInfo, input: &CollectionInfo, earlier: &[Step]) -> Result<()> {
    if !info.applies_retractions
        && let Some(origin) = input.retracting_origin()
    {
        let cause = format!(
            "it cannot apply the retractions of {}, and would take them for data",
            origin.step
        );
        return Err(Error::refused("sink_ignores_retractions", cause).help(
            "before it, call `with_panes()` for a log of changes, `upserts()` for a table, or `final_values()` for the net result",
        ));
    }
    if info.needs_retractions
        && let Some(origin) = input.multi_pane_origin_without_retractions()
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
        .help("write to another path or URL, or flatten the two collections and write once")),
        _ => Ok(()),
    }
}
