//! The options that say how the `read` step of a job file (a pipeline written in YAML) interprets
//! text: the locale, and the texts that stand for a missing value.
//!
//! A *locale* is an input's conventions for numbers and times: its decimal separator, its order of
//! day and month, and its time zone.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow_array::{Array, StringViewArray};
use panewise::io::{Locale, TextType};

use crate::table::Column;
use crate::value::Value;
use crate::value::row::Row;

/// The way in which an input writes numbers, times and missing values.
#[derive(Clone, Default)]
pub(crate) struct TextOptions {
    pub(crate) locale: Locale,
    /// The texts that stand for null.
    pub(crate) missing: Arc<[String]>,
}

impl TextOptions {
    /// Returns whether the options leave every value as it is.
    pub(crate) fn is_default(&self) -> bool {
        self.locale == Locale::default() && self.missing.is_empty()
    }

    fn is_missing(&self, text: &str) -> bool {
        self.missing.iter().any(|missing| missing == text)
    }

    /// Returns whether a value stands for null. Text must match an entry of `missing` exactly. A
    /// number also matches an entry that is numerically equal, as -1.0 matches `-1`.
    fn is_missing_value(&self, value: &Value) -> bool {
        let is_equal = |missing: &String| {
            let number = Value::from(missing.as_str()).to_numeric();
            number.is_ok_and(|number| number.compare_quantity(value) == Some(Ordering::Equal))
        };
        match value {
            _ if self.missing.is_empty() => false,
            Value::Text(text, ..) => self.is_missing(text),
            Value::Verbatim(verbatim) => self.is_missing_value(&verbatim.decoded),
            Value::Number(_) | Value::Float(_) => {
                self.is_missing(&value.text()) || self.missing.iter().any(is_equal)
            }
            _ => false,
        }
    }

    /// Replaces a field's value with null if it stands for a missing value, and otherwise attaches
    /// the locale to the value.
    pub(crate) fn apply_to(&self, value: &mut Value) {
        if self.is_missing_value(value) {
            *value = Value::Null;
        } else {
            value.localize(self.locale);
        }
    }

    pub(crate) fn apply_to_row(&self, row: &mut Row) {
        if !self.is_default() {
            for value in row.values_mut() {
                self.apply_to(value);
            }
        }
    }

    /// Replaces each missing value among the `len` rows of a column with null. The column must have
    /// the locale already.
    pub(crate) fn missing_to_null(&self, column: Column, len: usize) -> Column {
        match &column {
            _ if self.missing.is_empty() => column,
            Column::Text(texts, locale) => {
                let present = (0..len).map(|row| {
                    texts
                        .is_valid(row)
                        .then(|| texts.value(row))
                        .filter(|text| !self.is_missing(text))
                });
                Column::Text(present.collect::<StringViewArray>(), *locale)
            }
            _ if (0..len).any(|row| self.is_missing_value(&column.value(row))) => {
                let mut values: Vec<Value> = (0..len).map(|row| column.verbatim(row)).collect();
                for value in &mut values {
                    self.apply_to(value);
                }
                Column::from_values(values)
            }
            _ => column,
        }
    }

    /// Returns the value that a folder named `field=value` gives to its rows. `text` is the part
    /// after the `=`, or `None` if the folder stands for null.
    pub(crate) fn folder_value(&self, text: Option<&str>) -> Value {
        match text {
            Some(text) if !self.is_missing(text) => {
                Value::typed_text(text, TextType::Plain, self.locale)
            }
            _ => Value::Null,
        }
    }
}
