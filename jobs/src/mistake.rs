//! Messages about names that are not known.

use panewise::Error;

/// How many names a message lists.
const LISTED: usize = 24;

pub(crate) fn mistake(cause: impl std::fmt::Display) -> Error {
    Error::refused("invalid_job", cause)
}

/// Says that there is no such `sort` of thing, with the nearest name if one is near, and otherwise all.
pub(crate) fn unknown<'a>(sort: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let (known, lower) = (Vec::from_iter(known), String::from_iter(name.to_lowercase().chars().take(64)));
    let likeness = |other: &str| {
        let other = other.to_lowercase();
        let is_part = lower.len().min(other.len()) > 3 && (lower.contains(&other) || other.contains(&lower));
        strsim::normalized_damerau_levenshtein(&lower, &other) + if is_part { 0.5 } else { 0.0 }
    };
    let nearest = known.iter().map(|other| (likeness(other), other)).max_by(|a, b| a.0.total_cmp(&b.0));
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
