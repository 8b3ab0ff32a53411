//! Creates and decodes the [`Verbatim`] values of a job file (a pipeline written in YAML).
//!
//! A join or an `explode` takes rows out of their Arrow arrays. Those steps carry JSON and intervals
//! in their stored form, so that a Parquet output can write them unchanged. Formulas, other outputs
//! and steps that a user has written get only decoded values.
//!
//! Those steps also copy one value into many rows. So a value is decoded only once, and a list that
//! has verbatim items is itself verbatim, which saves searching its items in each copy.

use std::sync::Arc;

use panewise::io::Locale;

use crate::json;
use crate::value::{StoredForm, Value, Verbatim, interval};

/// Returns the verbatim value that has a stored form. Invalid JSON is decoded as plain text.
pub(crate) fn from_stored(stored: StoredForm) -> Value {
    let decoded = match &stored {
        StoredForm::Interval(bytes) => interval::from_bytes(bytes),
        StoredForm::Json(text, locale) => {
            let mut value = json::parse(text).unwrap_or_else(|| text.clone().into());
            if *locale != Locale::default() {
                value.localize(*locale);
            }
            value
        }
        StoredForm::List(items) => Value::List(items.iter().map(decoded).collect()),
    };
    Value::Verbatim(Arc::new(Verbatim { stored, decoded }))
}

/// Returns a list of items that may be verbatim.
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
pub(crate) fn list_of(items: Arc<[Value]>) -> Value {
    if items.iter().any(has_verbatim) {
        from_stored(StoredForm::List(items))
    } else {
        Value::List(items)
    }
}

/// Returns the items of a list without decoding them, or `None` if the value is no list.
pub(crate) fn stored_items(value: &Value) -> Option<&Arc<[Value]>> {
    match (value, value.stored_form()) {
        (Value::List(items), _) | (_, Some(StoredForm::List(items))) => Some(items),
        _ => None,
    }
}

/// Returns whether a value is, or has in it, a verbatim value.
#[inline]
pub(crate) fn has_verbatim(value: &Value) -> bool {
    match value {
        Value::Verbatim(_) => true,
        Value::Map(row) => row.fields.iter().any(|(_, value)| has_verbatim(value)),
        _ => false,
    }
}

/// Returns a value with every verbatim value in it decoded.
pub(crate) fn decoded(value: &Value) -> Value {
    match value {
        Value::Verbatim(verbatim) => verbatim.decoded.clone(),
        Value::Map(row) if has_verbatim(value) => row.map_values(decoded).into(),
        _ => value.clone(),
    }
}
