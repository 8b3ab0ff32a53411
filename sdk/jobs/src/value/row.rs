//! The [`Row`], which is the form in which one row of a job file (a pipeline written in YAML) is
//! stored in state, nested in a value, or given to a step that a user has written in Rust.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use compact_str::CompactString;
use panewise::io::Origin;
use serde::{Deserialize, Serialize};

use crate::value::Value;

/// The fields in which a `combine` step, which aggregates rows by key and window, gives the bounds
/// of each result's window.
pub(crate) const WINDOW_FIELDS: [&str; 2] = ["window_start", "window_end"];

/// The place in an input that a row was read from.
#[derive(Clone)]
pub(crate) enum RowOrigin {
    /// A line of a text file.
    Line(Origin),
    /// A row of a Parquet file, with the number of rows before it.
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    Row(Arc<Path>, u64),
}

impl RowOrigin {
    /// Returns the place that is `count` lines or rows further on.
    pub(crate) fn plus(&self, count: u64) -> Self {
        match self {
            Self::Line(origin) => Self::Line(origin.plus_lines(count)),
            Self::Row(path, rows_before) => Self::Row(Arc::clone(path), rows_before + count),
        }
    }
}

impl fmt::Display for RowOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(origin) => origin.fmt(f),
            Self::Row(path, rows_before) => {
                write!(f, "{}, row {}", path.display(), rows_before + 1)
            }
        }
    }
}

/// An ordered list of fields, each of which has a name and a value.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Row {
    /// The name and value of each field. Checkpoints store these pairs.
    pub(crate) fields: Vec<(CompactString, Value)>,
    /// The place that the row was read from, for error messages. The origin is not
    /// compared, hashed or stored.
    #[serde(skip)]
    pub(crate) origin: Option<RowOrigin>,
}

impl Row {
    /// Returns the value of the field that has this name, if there is such a field.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields
            .iter()
            .find(|(field_name, _)| field_name == name)
            .map(|(_, value)| value)
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut Value> {
        self.fields
            .iter_mut()
            .find(|(field_name, _)| field_name == name)
            .map(|(_, value)| value)
    }

    /// Replaces the value of a field, or adds the field at the end.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        match self.get_mut(name) {
            Some(old) => *old = value.into(),
            None => self.fields.push((name.into(), value.into())),
        }
    }

    /// Returns the names of the row's fields, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.fields.iter().map(|(name, _)| name.as_str())
    }

    /// Returns a row that has the same names, and the values that `convert` gives.
    pub(crate) fn map_values(&self, convert: impl Fn(&Value) -> Value) -> Self {
        let fields = self
            .fields
            .iter()
            .map(|(name, value)| (name.clone(), convert(value)));
        Self {
            fields: fields.collect(),
            origin: self.origin.clone(),
        }
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.fields.iter_mut().map(|(_, value)| value)
    }

    /// Returns `key`, the key under which a `combine` produced this row, as a row with the fields
    /// `key_names`.
    ///
    /// The parts of `key` are text, because rows are grouped by the text of their keys. If this row
    /// still has the key's field, and the field's value is written as the same text, that value is
    /// used instead, so that a number stays a number.
    pub(crate) fn key_fields(&self, key_names: &[String], key: &Value) -> Self {
        let parts = key_parts(key, key_names.len());
        let fields = key_names.iter().zip(parts).map(|(name, part)| {
            let value = match self.get(name) {
                Some(typed) if typed.to_spelling() == *part => typed,
                _ => part,
            };
            (name.clone(), value.clone())
        });
        fields.collect()
    }

    /// Returns the row without the fields `key_names`, and without the bounds of its window.
    pub(crate) fn without_key_and_window(mut self, key_names: &[String]) -> Self {
        self.fields.retain(|(name, _)| {
            let is_key = key_names.iter().any(|key_name| key_name == name);
            !is_key && !WINDOW_FIELDS.contains(&name.as_str())
        });
        self
    }
}

/// Splits a grouping key into its `part_count` parts. A key of one part is that part itself, and
/// any other key is a list of its parts.
pub(crate) fn key_parts(key: &Value, part_count: usize) -> &[Value] {
    match key {
        Value::List(parts) if part_count != 1 => parts,
        _ => std::slice::from_ref(key),
    }
}

impl<N: Into<CompactString>> FromIterator<(N, Value)> for Row {
    fn from_iter<I: IntoIterator<Item = (N, Value)>>(fields: I) -> Self {
        Self {
            fields: fields
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
            origin: None,
        }
    }
}

impl PartialEq for Row {
    fn eq(&self, other: &Self) -> bool {
        self.fields == other.fields
    }
}

impl Eq for Row {}

impl Ord for Row {
    fn cmp(&self, other: &Self) -> Ordering {
        self.fields.cmp(&other.fields)
    }
}

impl PartialOrd for Row {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Row {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fields.hash(state);
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields: Vec<String> = self
            .fields
            .iter()
            .map(|(name, value)| format!("{name}: {value:?}"))
            .collect();
        write!(f, "{{{}}}", fields.join(", "))
    }
}
