//! Gives the rows that a join leaves unmatched the same nested fields as the matched rows. A `join`
//! step of a job file (a pipeline written in YAML) nests the other side's row in one field.
//!
//! A schema is *closed* if the rows have no fields other than its known fields.

use std::sync::Arc;

use super::{OtherFields, RowSchema};
use crate::value::Value;
use crate::value::row::Row;

impl RowSchema {
    /// Returns a map that has all of the fields, each set to null. Returns null if the schema is
    /// not closed.
    fn null_filled_value(&self) -> Value {
        if !self.is_closed() {
            return Value::Null;
        }
        let row: Row = self
            .known
            .iter()
            .map(|field| (field.name.as_str(), field.nested.null_filled_value()))
            .collect();
        row.into()
    }

    /// Returns this schema without the nested fields of values that have an Arrow struct type, so
    /// that those values are not padded. The fields that a join has nested are kept.
    pub(crate) fn without_struct_fields(&self) -> Self {
        if self.is_struct {
            return Self::default();
        }
        let mut schema = self.clone();
        for field in &mut schema.known {
            field.nested = field.nested.without_struct_fields();
        }
        // `CommonTo` holds the schemas of the inputs of a `flatten` step.
        if let OtherFields::CommonTo(inputs) = &mut schema.others {
            *inputs = inputs.iter().map(Self::without_struct_fields).collect();
        }
        schema
    }

    /// Returns the `NullPadding` that fills in the nested fields of a join's unmatched rows.
    pub(crate) fn null_padding(&self) -> NullPadding {
        // After a `flatten` step, the fields of its inputs need padding too.
        let flattened_fields = self
            .flattened_inputs()
            .iter()
            .flat_map(|input| &input.known)
            .filter(|field| self.nested(&field.name).is_none());
        let fields = self
            .known
            .iter()
            .chain(flattened_fields)
            .filter(|field| field.nested.field_count() > 0)
            .map(|field| PaddedField {
                name: field.name.clone(),
                replacement: field.nested.null_filled_value(),
                nested: field.nested.null_padding(),
            });
        NullPadding {
            fields: fields.collect(),
        }
    }
}

/// The replacements that give an unmatched row of a join the same columns as a matched row.
///
/// A join nests the other side's row in one field, and sets that field to null if there is no
/// match. The padding replaces the null with a map in which each of the other side's fields is
/// null.
#[derive(Default)]
pub(crate) struct NullPadding {
    fields: Vec<PaddedField>,
}

/// The padding for one field that has nested fields.
struct PaddedField {
    name: String,
    /// The value that replaces the field if the field is null.
    replacement: Value,
    /// The padding for the nested fields, which applies if the field is not null.
    nested: NullPadding,
}

impl NullPadding {
    pub(crate) fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Pads `row` in place.
    pub(crate) fn apply(&self, row: &mut Row) {
        for field in &self.fields {
            match row.get_mut(&field.name) {
                Some(value @ Value::Null) => value.clone_from(&field.replacement),
                Some(Value::Map(inner)) if !field.nested.fields.is_empty() => {
                    field.nested.apply(Arc::make_mut(inner));
                }
                _ => {}
            }
        }
    }
}
