//! Dynamic rows.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use compact_str::CompactString;
use panewise::io::Origin;
use serde::{Deserialize, Serialize};

use crate::value::Value;

pub(crate) const WINDOW_FIELDS: [&str; 2] = ["window_start", "window_end"];

/// Named values, in order.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Row {
    pub(crate) fields: Vec<(CompactString, Value)>,
    /// For messages. It is no part of the row's value.
    #[serde(skip)]
    pub(crate) origin: Option<Origin>,
}

impl Row {
    /// The value of a field, if it has that.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, value)| value)
    }

    /// Replaces the value of a field, or adds the field at the end.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        match self.fields.iter_mut().find(|(own, _)| own == name) {
            Some((_, old)) => *old = value.into(),
            None => self.fields.push((name.into(), value.into())),
        }
    }

    /// The names of its fields.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.fields.iter().map(|(name, _)| name.as_str())
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.fields.iter_mut().map(|(_, value)| value)
    }

    /// The fields of the key that it is the result for, which is a list unless it has just one. A key is text, so each has the sort
    /// that it has in the row, if it is still there.
    pub(crate) fn key(&self, names: &[String], key: &Value) -> Self {
        let field = |(name, part): (&String, &Value)| {
            (
                name.clone(),
                self.get(name)
                    .filter(|own| own.grouped() == *part)
                    .unwrap_or(part)
                    .clone(),
            )
        };
        names
            .iter()
            .zip(parts(key, names.len()))
            .map(field)
            .collect()
    }

    /// The row without its key and its window.
    pub(crate) fn apart_from(mut self, key: &[String]) -> Self {
        self.fields.retain(|(name, _)| {
            !key.iter().any(|own| own == name) && !WINDOW_FIELDS.contains(&name.as_str())
        });
        self
    }
}

/// Those of a key that has so many.
pub(crate) fn parts(key: &Value, count: usize) -> &[Value] {
    match key {
        Value::List(parts) if count != 1 => parts,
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
        let fields = Vec::from_iter(
            self.fields
                .iter()
                .map(|(name, value)| format!("{name}: {value:?}")),
        );
        write!(f, "{{{}}}", fields.join(", "))
    }
}
