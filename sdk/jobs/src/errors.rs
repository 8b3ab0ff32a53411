//! Builds the validation errors for mistakes in a job file (a pipeline written in YAML).

use panewise::{Error, ErrorKind};

/// The most names that one message lists.
const MAX_LISTED_NAMES: usize = 40;
/// The most characters of an unknown name that are compared with the known names.
const MAX_COMPARED_CHARS: usize = 64;
/// The least [`similarity`] at which a known name is suggested in place of an unknown name.
const MIN_SIMILARITY: f64 = 0.6;

/// Returns a validation error with the code `invalid_job`. The SDK calls such an error `Refused`.
pub(crate) fn invalid_job(cause: impl std::fmt::Display) -> Error {
    Error::refused("invalid_job", cause)
}

/// Returns a message saying that there is no `kind` of thing, such as a field, called `name`.
///
/// The message suggests the most similar known name if one is close, and otherwise lists the known
/// names.
pub(crate) fn unknown_name<'a>(
    kind: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let lowercase: String = name
        .to_lowercase()
        .chars()
        .take(MAX_COMPARED_CHARS)
        .collect();
    let closest = known
        .iter()
        .map(|candidate| (similarity(&lowercase, &candidate.to_lowercase()), candidate))
        .max_by(|(left, _), (right, _)| left.total_cmp(right));
    let hint = match closest {
        Some((score, closest)) if score >= MIN_SIMILARITY => format!("did you mean `{closest}`?"),
        Some(_) if known.len() > MAX_LISTED_NAMES => {
            format!("there are {}, …", known[..MAX_LISTED_NAMES].join(", "))
        }
        Some(_) => format!("there are {}", known.join(", ")),
        None => "there are none here".into(),
    };
    format!("there is no {kind} `{name}`; {hint}")
}

/// Returns the known name that `name` is most likely a misspelling of: one that differs only in
/// letter case, or by one changed, added, removed or swapped letter. Names of up to four bytes
/// match only if they differ just in case, and names with different digits, such as `line1` and
/// `line2`, never match. Such names are often different on purpose.
pub(crate) fn likely_misspelling<'a>(
    name: &str,
    known: impl IntoIterator<Item = &'a String>,
) -> Option<&'a str> {
    let digits = |name: &str| {
        name.chars()
            .filter(char::is_ascii_digit)
            .collect::<String>()
    };
    let max_edits = if name.len() > 4 && name.len() <= MAX_COMPARED_CHARS {
        1
    } else {
        0
    };
    let is_alike = |other: &&String| {
        other.len().abs_diff(name.len()) <= 1
            && digits(other) == digits(name)
            && strsim::damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase()) <= max_edits
    };
    known.into_iter().find(is_alike).map(String::as_str)
}

/// Returns whether a message about an unknown name ends with "did you mean …?".
pub(crate) fn suggests_a_name(message: &str) -> bool {
    message.ends_with('?')
}

/// Scores how alike two names are: from 0 to 1 by edit distance, plus 0.5 if one name contains the
/// other and both are longer than three bytes.
fn similarity(left: &str, right: &str) -> f64 {
    let score = strsim::normalized_damerau_levenshtein(left, right);
    let are_long_enough = left.len().min(right.len()) > 3;
    if are_long_enough && (left.contains(right) || right.contains(left)) {
        score + 0.5
    } else {
        score
    }
}

/// Replaces the help (the advice on how to fix the mistake) of the SDK's validation errors, which
/// names Rust methods, with help that names the steps and options of a job file.
pub(crate) fn with_job_file_help(error: Error) -> Error {
    error.help_by_kind(|kind| match kind {
        ErrorKind::Refused(code) => job_file_help(code),
        _ => None,
    })
}

/// Returns the help text for the validation error with this code, if job files need their own
/// wording.
fn job_file_help(code: &str) -> Option<&'static str> {
    let help = match code {
        "no_event_time" => "give the `read` an `event_time: FIELD`",
        "no_watermark" => "give the `read` an `event_time` and a `watermark_lag`, such as 1m",
        "missing_mode" => "give the `window` a `mode`: discarding, accumulating or retracting",
        "missing_too_late" => "give the `window` a `too_late`: drop or fail",
        "sink_ignores_retractions" => {
            "put `- final_values` before this step for the net result or `- with_panes` for every \
             change, or write `upserts` to a server"
        }
        "retractions_ignored" => "put `- final_values` or `- with_panes` before this step",
        "unused_output" => {
            "add a `write` after this step, or name this step in a later step's `from`, `join` or \
             `flatten`"
        }
        "flatten_conflict" => {
            "give both inputs the same `window`; to look rows up in a table, join with \
             `rule: latest`, and put the `window` below the `join`"
        }
        "global_default_trigger" => {
            "put a `window` before this step, with windows or with a `trigger` such as \
             `{repeat: {aligned: {period: 10s}}}`"
        }
        "rewindow_global" => {
            "put the `window` above that step; to look rows up in a table, join with `rule: latest`"
        }
        "rewindow_sliding" => {
            "put a `combine` between the two `window` steps, or remove the first `window`"
        }
        "overlapping_windows" => "put the `window` below the `join`",
        "final_values_rewindowed" => "put `- final_values` above the `window` or the `flatten`",
        "upserts_not_unique" => {
            "let only `filter`, `compute` and `select` come between the `combine` and this step"
        }
        "upserts_need_retractions" | "join_needs_retractions" => {
            "give the `window` `mode: retracting`"
        }
        _ => return None,
    };
    Some(help)
}
