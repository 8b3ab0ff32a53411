//! Decodes the [`Verbatim`] values of a job file (a pipeline written in YAML).
//!
//! A join or an `explode` takes rows out of their Arrow arrays. Those steps carry JSON and intervals
//! in their stored form, so that a Parquet output can write them unchanged. Formulas, other outputs
//! and steps that a user has written get only decoded values.

use panewise::io::Locale;

use crate::json;
use crate::value::{Value, Verbatim, interval};

/// Returns whether a value is, or has in it, a verbatim value.
#[inline]
pub(crate) fn has_verbatim(value: &Value) -> bool {
    match value {
        Value::Verbatim(_) => true,
        Value::List(items) => items.iter().any(has_verbatim),
        Value::Map(row) => row.fields.iter().any(|(_, value)| has_verbatim(value)),
        _ => false,
    }
}

/// Returns a value with every verbatim value in it decoded. Invalid JSON becomes plain text.
pub(crate) fn decoded(value: &Value) -> Value {
    match value {
        Value::Verbatim(verbatim) => match &**verbatim {
            Verbatim::Interval(bytes) => interval::from_bytes(bytes),
            Verbatim::Json(text, locale) => {
                let mut value = json::parse(text).unwrap_or_else(|| text.clone().into());
                if *locale != Locale::default() {
                    value.localize(*locale);
                }
                value
            }
        },
        _ if !has_verbatim(value) => value.clone(),
        Value::List(items) => Value::List(items.iter().map(decoded).collect()),
        Value::Map(row) => row.map_values(decoded).into(),
        _ => value.clone(),
    }
}
