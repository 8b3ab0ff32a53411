//! The error of decoding YAML with serde. Its messages are for authors of job files (pipelines
//! written in YAML), so they avoid the Rust type names that serde's own messages have.

use std::fmt;

use serde::de::{Expected, Unexpected};

use crate::errors::unknown_name;

/// The reason why a YAML node cannot be decoded as the wanted type.
#[derive(Debug, thiserror::Error)]
pub(super) enum DecodeError {
    /// A name is not an enum variant, or is not the name under which a type, such as a step, is
    /// registered with `typetag`.
    #[error("{}", unknown_choice_message(.name, .known))]
    UnknownChoice {
        name: String,
        known: &'static [&'static str],
    },
    #[error("{0}")]
    Other(String),
}

fn unknown_choice_message(name: &str, known: &[&str]) -> String {
    // The author may have written `sum(price)` for `{sum: price}`.
    let call = name.strip_suffix(')').and_then(|call| call.split_once('('));
    match call {
        Some((choice, argument)) if known.contains(&choice) => {
            format!("`{name}` is written `{{{choice}: {argument}}}` here")
        }
        _ => unknown_name("choice", name, known.iter().copied()),
    }
}

/// Describes the value that was found.
fn describe_found(found: Unexpected<'_>) -> String {
    match found {
        Unexpected::Str(text) => format!("`{text}`"),
        Unexpected::Bool(boolean) => format!("`{boolean}`"),
        Unexpected::Signed(number) => format!("`{number}`"),
        Unexpected::Unsigned(number) => format!("`{number}`"),
        Unexpected::Float(number) => format!("`{number}`"),
        Unexpected::Unit => "an empty value".into(),
        Unexpected::Seq => "a list".into(),
        Unexpected::Map => "a map".into(),
        _ => "this value".into(),
    }
}

/// Describes the value that was expected. Replaces serde's description if that is in Rust's terms.
fn describe_expected(expected: &dyn Expected) -> String {
    let description = expected.to_string();
    let plain = match description.as_str() {
        "u8" | "u16" | "u32" | "u64" | "usize" | "i8" | "i16" | "i32" | "i64" | "isize" => {
            "a whole number in the allowed range"
        }
        "a string" => "text",
        "a boolean" => "`true` or `false`",
        "a sequence" => "a list",
        other if other.starts_with("a nonzero ") => "a nonzero whole number in the allowed range",
        other if other.starts_with("a tuple ") || other.starts_with("tuple ") => "a list",
        other if other.starts_with("struct ") || other.starts_with("dyn ") => "a map of options",
        other if other.starts_with("enum ") || other.starts_with("variant ") => "a valid choice",
        other => other,
    };
    plain.into()
}

impl serde::de::Error for DecodeError {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Other(cause.to_string())
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::UnknownChoice {
            name: name.into(),
            known,
        }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let expected = describe_expected(expected);
        Self::Other(format!(
            "{expected} is needed here, and not {}",
            describe_found(found)
        ))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let expected = describe_expected(expected);
        let hint = if expected == "a duration" && matches!(found, Unexpected::Str(_)) {
            "; write a number and a unit, such as 500ms, 90s, 15m, 1h or 7d"
        } else {
            ""
        };
        Self::Other(format!("{} is not {expected}{hint}", describe_found(found)))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Other(format!("`{name}` is missing"))
    }

    fn duplicate_field(name: &'static str) -> Self {
        Self::Other(format!("`{name}` is given twice, under two of its names"))
    }
}
