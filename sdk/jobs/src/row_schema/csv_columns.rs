//! Works out the columns that rows have in a CSV output, where the nested field `outer.inner` is
//! the column `outer_inner`.
//!
//! A schema is *closed* if the rows have no fields other than its known fields. A source without a
//! schema, such as JSON Lines, provides a *sample* of its first rows if a step asks for one. The
//! pipeline is built several times, and the sample is empty during the first build. A source is
//! represented here by its `FieldUsage`, which holds the sample.

use std::collections::HashSet;

use arrow_schema::{DataType, FieldRef};

use super::{FieldUsage, KnownField, Origin, OtherFields, RowSchema};
use crate::value::Value;
use crate::value::row::Row;

/// The columns of a CSV output, as far as they are known before the job runs.
pub(crate) struct CsvColumns {
    pub(crate) names: Vec<String>,
    /// Whether any names come from a sample. A row may then lack some of the columns.
    pub(crate) is_sampled: bool,
}

impl RowSchema {
    pub(crate) fn csv_columns(&self) -> CsvColumns {
        let mut columns = CsvColumns {
            names: Vec::new(),
            is_sampled: !self.is_closed(),
        };
        match &self.others {
            // The schema is closed.
            OtherFields::None => self.add_known_columns("", self.has_known_shapes(), &mut columns),
            OtherFields::Any(source) => columns.names = self.sampled_columns(source),
            // The rows come from a `flatten` of several inputs, whose columns are not worked out.
            OtherFields::CommonTo(_) => {}
        }
        columns
    }

    /// Returns whether the job or a sample shows, for each field, whether it has nested fields. If
    /// not, the columns can only be taken from the first row that is written.
    fn has_known_shapes(&self) -> bool {
        self.known.iter().all(|KnownField { nested, .. }| {
            if nested.is_closed() {
                return nested.has_known_shapes();
            }
            let is_flat = |field: &FieldRef| !matches!(field.data_type(), DataType::Struct(_));
            nested.origin.is_some() || nested.value_type.as_ref().is_some_and(is_flat)
        })
    }

    /// Adds the columns of the known fields, each with `prefix` before its name.
    fn add_known_columns(&self, prefix: &str, uses_sample: bool, columns: &mut CsvColumns) {
        for KnownField { name, nested } in &self.known {
            let name = format!("{prefix}{name}");
            if nested.is_closed() {
                nested.add_known_columns(&format!("{name}_"), uses_sample, columns);
            } else if uses_sample && let Some(names) = nested.sampled_nested_columns(&name) {
                columns.names.extend(names);
                columns.is_sampled = true;
            } else {
                columns.names.push(name);
            }
        }
    }

    /// Returns the columns of a value that is copied from a source, if the value has nested fields
    /// in the source's sample.
    fn sampled_nested_columns(&self, name: &str) -> Option<Vec<String>> {
        // `origin` is set if a `select` step has copied the value from the source's field at
        // `path`.
        let Origin { source, path } = self.origin.as_ref()?;
        let mut columns = SampledColumns::default();
        for row in sample_of(source) {
            if let Some(value) = value_at(row, path) {
                columns.add(name, value);
            }
        }
        (!columns.parents.is_empty()).then(|| columns.into_names())
    }

    /// Returns the columns of rows that keep all the fields of their source.
    fn sampled_columns(&self, source: &FieldUsage) -> Vec<String> {
        let mut columns = SampledColumns::default();
        for row in sample_of(source) {
            for (name, value) in &row.fields {
                // Skip a map that a step has overwritten, because the new value may have other
                // nested fields than the sample shows.
                if !matches!(value, Value::Map(_)) || self.nested(name).is_none() {
                    columns.add(name, value);
                }
            }
        }
        columns.into_names()
    }
}

/// Asks a source for a sample, and returns the sample if the source has taken it.
fn sample_of(source: &FieldUsage) -> &[Row] {
    source.wants_sample.set(true);
    source.sample.get().map_or(&[], Vec::as_slice)
}

fn value_at<'a>(row: &'a Row, path: &[String]) -> Option<&'a Value> {
    let (name, rest) = path.split_first()?;
    match (row.get(name)?, rest) {
        (value, []) => Some(value),
        (Value::Map(nested), _) => value_at(nested, rest),
        _ => None,
    }
}

/// The CSV columns of some rows.
#[derive(Default)]
struct SampledColumns {
    /// The columns in order of first appearance.
    names: Vec<String>,
    /// The same names as `names`, for fast lookup.
    known: HashSet<String>,
    /// The columns that are not null in some row.
    filled: HashSet<String>,
    /// The names of the fields that have nested fields in some row.
    parents: HashSet<String>,
}

impl SampledColumns {
    fn add(&mut self, name: &str, value: &Value) {
        if let Value::Map(nested) = value {
            if nested.fields.is_empty() {
                return self.add(name, &Value::Null);
            }
            self.parents.insert(name.into());
            for (inner, value) in &nested.fields {
                self.add(&format!("{name}_{inner}"), value);
            }
            return;
        }
        if !self.known.contains(name) {
            self.known.insert(name.into());
            self.names.push(name.into());
        }
        if *value != Value::Null && !self.filled.contains(name) {
            self.filled.insert(name.into());
        }
    }

    /// Returns the columns. A field that has nested fields in some rows, and is null in the others,
    /// gets no column apart from those of its nested fields.
    fn into_names(mut self) -> Vec<String> {
        self.names
            .retain(|name| !self.parents.contains(name) || self.filled.contains(name));
        self.names
    }
}
