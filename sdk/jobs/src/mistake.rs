//! Messages about mistakes in a job file.

use panewise::{Error, ErrorKind};

/// How many names a message lists.
const LISTED: usize = 40;

pub(crate) fn mistake(cause: impl std::fmt::Display) -> Error {
    Error::refused("invalid_job", cause)
}

/// Says that there is no such `sort` of thing, with the nearest name if one is near, and otherwise all.
pub(crate) fn unknown<'a>(
    sort: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let (known, lower) = (
        Vec::from_iter(known),
        String::from_iter(name.to_lowercase().chars().take(64)),
    );
    let likeness = |other: &str| {
        let other = other.to_lowercase();
        let is_part =
            lower.len().min(other.len()) > 3 && (lower.contains(&other) || other.contains(&lower));
        strsim::normalized_damerau_levenshtein(&lower, &other) + if is_part { 0.5 } else { 0.0 }
    };
    let nearest = known
        .iter()
        .map(|other| (likeness(other), other))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let rest = match nearest {
        Some((0.6.., nearest)) => format!("did you mean `{nearest}`?"),
        Some(_) => format!(
            "there are {}{}",
            known[..known.len().min(LISTED)].join(", "),
            if known.len() > LISTED { ", …" } else { "" }
        ),
        None => "there are none here".into(),
    };
    format!("there is no {sort} `{name}`; {rest}")
}

/// A refusal with its way out in a job file's terms.
pub(crate) fn reworded(error: Error) -> Error {
    error.help_by_kind(|kind| {
        let ErrorKind::Refused(code) = kind else { return None };
        Some(match code {
            "no_event_time" => "give the `read` an `event_time: FIELD`",
            "no_watermark" => "give the `read` an `event_time` and a `watermark_lag`, such as 1m",
            "missing_mode" => "give the `window` a `mode`: discarding, accumulating or retracting",
            "missing_too_late" => "give the `window` a `too_late`: drop or fail",
            "sink_ignores_retractions" => "put `- final_values` before it for the net result or `- with_panes` for every change, or write `upserts` to a server",
            "retractions_ignored" => "put `- final_values` or `- with_panes` before it",
            "unused_output" => "add a `write` after it, or name it in a later step's `from`, `join` or `flatten`",
            "flatten_conflict" => "give both inputs the same `window`; to look rows up in a table, join with `rule: latest`, and put the `window` below that",
            "global_default_trigger" => "put a `window` before it, with windows or with a `trigger` such as `{repeat: {aligned: {period: 10s}}}`",
            "rewindow_global" => "put the `window` above that step; to look rows up in a table, join with `rule: latest`",
            "rewindow_sliding" => "put a `combine` between the two, or remove the first `window`",
            "overlapping_windows" => "put the `window` below the `join`",
            "final_values_rewindowed" => "put `- final_values` above the `window` or the `flatten`",
            "upserts_not_unique" => "let only `filter`, `compute` and `select` come between the `combine` and this step",
            "upserts_need_retractions" | "join_needs_retractions" => "give the `window` `mode: retracting`",
            _ => return None,
        })
    })
}
