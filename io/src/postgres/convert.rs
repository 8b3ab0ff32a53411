//! Converts a value to the text that a PostgreSQL column of a given SQL type takes.
//!
//! Text is read under the *locale* of its input: its decimal separator, its order of day and month,
//! and its time zone. A `Spelling` is the part of a locale that concerns times. The items of an
//! array and the bounds of a range are converted like the values of a column of their type.
//!
//! A `Datum` is any serde value held in memory. A *job file*, which the errors mention, is a
//! pipeline written in YAML.

use std::borrow::Cow;

use panewise_sdk::time::Spelling;

use super::literal::{ARRAY_DELIMITERS, RANGE_DELIMITERS, map_items, push_quoted, split_at_braces};
use super::table::Column;
use super::time_text::names_zone;
use super::values::{ColumnType, Misreading};
use crate::codec::finite::Finite;
use crate::datum::Datum;
use crate::exact_number::ExactNumber;
use crate::local_text::number_text;
use crate::locale::Locale;
use crate::text_type::TextType;

pub(super) const HAS_NUL: &str = "has the character NUL, which PostgreSQL cannot store";

/// The reason why a value is not written.
pub(super) enum Fault {
    /// The value does not fit the column. The text is a phrase such as "is not bytes", which an
    /// error message puts after the column's name.
    Unfit(String),
    /// The server would accept this text but store a different value. The `Misreading` has the
    /// cause and the remedy for the error message. That fails the job, whereas a row with an
    /// `Unfit` value can be set aside as a dead letter.
    Misread(String, Misreading),
}

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        Self::Unfit(cause.into())
    }
}

/// The text for a column, or `None` for null.
pub(super) type Converted<'a> = Result<Option<Cow<'a, str>>, Fault>;

/// Converts the text of one value for a column that is not an array, JSON or `bytea`.
pub(super) fn convert_text(column_type: ColumnType, text: &str, locale: Locale) -> Converted<'_> {
    // Empty text is how a CSV file shows a missing value.
    if text.is_empty() && !matches!(column_type, ColumnType::Text(_)) {
        return Ok(None);
    }
    if let Some(bound_type) = column_type.bound_type() {
        let range = map_items(text, RANGE_DELIMITERS, |bound| {
            convert_text(bound_type, bound, locale)
        })?;
        return Ok(Some(range.into()));
    }
    let converted = if column_type.is_number() {
        convert_number(column_type, text, locale)?
    } else if column_type.is_temporal() {
        convert_time(column_type, text, locale.times)?
    } else {
        text.into()
    };
    // `rejection` gives the reason if the server is sure to reject the text.
    match column_type.rejection(&converted) {
        Some(cause) => Err(Fault::Unfit(cause)),
        None => Ok(Some(converted)),
    }
}

fn convert_number(
    column_type: ColumnType,
    text: &str,
    locale: Locale,
) -> Result<Cow<'_, str>, Fault> {
    if column_type == ColumnType::Money && !locale.decimal_comma && is_formatted_money(text) {
        return Ok(text.into());
    }
    // `number_text` rewrites the number with a decimal point and without thousands separators.
    let number = number_text(text, locale)?;
    // For an integer column, a whole number such as `1.0` or `1e3` is rewritten as plain digits.
    if matches!(column_type, ColumnType::Integer { .. })
        && number.contains(['.', 'e', 'E'])
        && let Some(integer) = ExactNumber::parse(&number).and_then(|it| it.to_integer_text(0))
    {
        return Ok(integer.into());
    }
    Ok(number)
}

/// Returns whether text is an amount as the server shows one, such as `$1,234.50` or `1,50 €`.
fn is_formatted_money(text: &str) -> bool {
    let is_number_part = |letter: char| letter.is_ascii_digit() || "+-., ".contains(letter);
    let has_groups_of_three = text
        .split(',')
        .skip(1)
        .all(|group| group.bytes().take_while(u8::is_ascii_digit).count() == 3);
    let has_point_or_currency = text.contains('.') || !text.chars().all(is_number_part);
    (has_groups_of_three && has_point_or_currency)
        || text.ends_with(|letter: char| !letter.is_ascii() || letter.is_alphabetic())
}

fn convert_time(
    column_type: ColumnType,
    text: &str,
    spelling: Spelling,
) -> Result<Cow<'_, str>, Fault> {
    let mut converted = with_year_first(text, spelling)?;
    let has_digit = text.contains(|letter: char| letter.is_ascii_digit());
    if spelling.zone.is_some() && has_digit && !names_zone(&converted) {
        match column_type {
            ColumnType::Timestamp { has_zone: true, .. } => {
                let time = spelling.parse(&converted).map_err(unreadable_time)?;
                converted = time.to_string().into();
            }
            ColumnType::Time { has_zone: true } => {
                let misreading = Misreading {
                    cause: "was read with `zone`, whose offset depends on the date",
                    remedy: "write the time with its offset, or use a `time` column",
                };
                return Err(Fault::Misread(text.into(), misreading));
            }
            _ => {}
        }
    }
    if let Some(misreading) = column_type.misreading(&converted) {
        return Err(Fault::Misread(text.into(), misreading));
    }
    // Here a spelling is a text format for dates and times, and not the locale's `Spelling`.
    if column_type.has_unknown_spelling(&converted) {
        return Err(
            "is not a date or a time in a spelling that PostgreSQL is sure to read as it \
                    is meant, such as 2026-04-01T10:00:00+02:00"
                .into(),
        );
    }
    // The server accepts a year beyond 9999 only without its sign.
    if converted.starts_with('+') {
        converted.to_mut().remove(0);
    }
    Ok(converted)
}

/// Rewrites a date such as `03/04/2013` at the start of a text so that its year comes first, if the
/// user has set the order of day and month.
fn with_year_first(text: &str, spelling: Spelling) -> Result<Cow<'_, str>, Fault> {
    if spelling.dates.is_none() {
        return Ok(text.into());
    }
    let text = text.trim();
    let is_date_part = |letter: char| letter.is_ascii_digit() || "/.-".contains(letter);
    let (date, rest) = text.split_at(text.find(|it| !is_date_part(it)).unwrap_or(text.len()));
    let parts: Vec<_> = date.split(['/', '.', '-']).map(str::len).collect();
    if !matches!(parts[..], [1 | 2, 1 | 2, 1..=4]) {
        return Ok(text.into());
    }
    let in_utc = Spelling {
        zone: None,
        ..spelling
    };
    let midnight = in_utc.parse(date).map_err(unreadable_time)?.to_string();
    let day = midnight.trim_end_matches("T00:00:00Z");
    Ok(format!("{day}{}", rest.trim_start_matches(',')).into())
}

fn unreadable_time(error: impl std::fmt::Display) -> Fault {
    Fault::Unfit(format!("cannot be read: {error}"))
}

/// Converts a value for a column that is an array, JSON or `bytea`. Such a column takes a nested
/// value as a whole, without flattening it.
pub(super) fn convert_whole(column: &Column, value: &Datum) -> Converted<'static> {
    let text = match value {
        Datum::Null => return Ok(None),
        Datum::Text(text, ..) if text.is_empty() => return Ok(None),
        _ if column.is_array => array_text(column, value)?,
        Datum::Text(text, ..) if column.is_json && is_json_document(text) => {
            let misreading = Misreading {
                cause: "is text that holds a JSON object or array, and would be stored as one \
                        JSON string",
                remedy: "parse it with `parseJson(FIELD)` in a job file, or into a \
                         `serde_json::Value` in Rust",
            };
            return Err(Fault::Misread(text.clone(), misreading));
        }
        _ if column.is_json => json_text(value)?,
        _ => bytes_text(value)?,
    };
    Ok(Some(text.into()))
}

pub(super) fn is_valid_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

fn is_json_document(text: &str) -> bool {
    text.trim_start().starts_with(['{', '[']) && is_valid_json(text)
}

fn json_text(value: &Datum) -> Result<String, Fault> {
    // `Finite` makes NaN and infinity an error, where `serde_json` would write `null`.
    let json = serde_json::to_string(&Finite(value))
        .map_err(|error| Fault::Unfit(format!("cannot be written as JSON: {error}")))?;
    // Escaped backslashes are removed first, because `\\u0000` is not the escape for NUL.
    if json.contains("\\u0000") && json.replace("\\\\", "").contains("\\u0000") {
        return Err(HAS_NUL.into());
    }
    Ok(json)
}

fn bytes_text(value: &Datum) -> Result<String, Fault> {
    let bytes = value.to_bytes().ok_or("is not bytes")?;
    Ok(format!("\\x{}", hex::encode(bytes)))
}

/// Returns the PostgreSQL array literal for a list, or for text that already is such a literal.
fn array_text(column: &Column, value: &Datum) -> Result<String, Fault> {
    const NOT_A_LIST: &str = "is neither a list nor an array literal such as {a,b}; a job file \
                              reads a list from JSON text with `parseJson(FIELD)`";
    let element_type = ColumnType::base_of(column);
    match value {
        Datum::List(items) => {
            let mut literal = String::new();
            push_list(&mut literal, column, element_type, items)?;
            Ok(literal)
        }
        Datum::Text(text, _, locale) => {
            let (bounds, braces) = split_at_braces(text).ok_or(NOT_A_LIST)?;
            let is_converted = element_type.is_number()
                || element_type.is_temporal()
                || element_type.bound_type().is_some();
            if !is_converted {
                return Ok(text.clone());
            }
            let braces = map_items(braces, ARRAY_DELIMITERS, |item| {
                convert_text(element_type, item, *locale)
            })?;
            Ok([bounds, &braces].concat())
        }
        _ => Err(NOT_A_LIST.into()),
    }
}

/// Appends the literal for a list. A list within the list is a further dimension, unless the
/// element type is JSON or `bytea`, in which case it is one element.
fn push_list(
    literal: &mut String,
    column: &Column,
    element_type: ColumnType,
    items: &[Datum],
) -> Result<(), Fault> {
    let convert = |text: &str, locale| -> Result<Option<String>, Fault> {
        Ok(convert_text(element_type, text, locale)?.map(Cow::into_owned))
    };
    literal.push('{');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            literal.push(',');
        }
        let element = match item {
            Datum::Null => None,
            _ if column.is_json => Some(json_text(item)?),
            _ if column.is_bytes => Some(bytes_text(item)?),
            Datum::List(inner) => {
                push_list(literal, column, element_type, inner)?;
                continue;
            }
            // Text that its input declared to be a number is in JSON's syntax, whatever the locale.
            Datum::Text(text, TextType::Number, _) => convert(text, Locale::default())?,
            Datum::Text(text, _, locale) => convert(text, *locale)?,
            Datum::Variant(name, None) => convert(name, Locale::default())?,
            Datum::Float(float) => convert(&float.to_string(), Locale::default())?,
            Datum::Double(float) => convert(&float.to_string(), Locale::default())?,
            _ => convert(&json_text(item)?, Locale::default())?,
        };
        match element {
            Some(text) => push_quoted(literal, &text),
            None => literal.push_str("NULL"),
        }
    }
    literal.push('}');
    Ok(())
}
