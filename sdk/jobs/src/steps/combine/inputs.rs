//! Computes the keys of some rows, and the values that those rows contribute to the aggregates of a
//! `combine`. A `combine` is the step of a job file (a pipeline written in YAML) that groups rows
//! by key and window, and aggregates each group.
//!
//! Rows are grouped by a normalized text of their key, the *group key*. If that text differs from
//! the key that a row had, the original is carried along for the output as the *typed key*. A row's
//! input to the combiner, its `AggregateValues`, is one value for each aggregate, followed by the
//! typed key if there is one.
//!
//! A `Selection` is some of the rows of one `RowBatch`, a group of rows that is stored by column. A
//! combiner's `by` has the formulas for the parts of the key, and its `fields` are the aggregates.

use arrow_array::Array;
use panewise::Result;
use panewise::io::Locale;

use super::aggregate::Aggregate;
use super::combiner::{AggregateValues, Combiner, RowKey};
use crate::table::{Column, Selection};
use crate::value::Value;
use crate::value::key::{is_first_revision, is_plain_key};

/// The values of a `combine`'s expressions (formulas over a row's fields) for some rows, with one
/// column for each expression.
pub(super) struct Inputs<'a> {
    combiner: &'a Combiner,
    rows: &'a Selection<'a>,
    pub(super) key_parts: Vec<Column>,
    /// The argument of each aggregate. A count of rows has the constant `true`.
    pub(super) arguments: Vec<Column>,
}

impl<'a> Inputs<'a> {
    pub(super) fn evaluate(combiner: &'a Combiner, rows: &'a Selection<'a>) -> Result<Self> {
        let argument = |aggregate: &Aggregate| match aggregate.expression() {
            Some(expression) => expression.column(rows),
            None => Ok(Column::Constant(true.into())),
        };
        Ok(Self {
            combiner,
            rows,
            arguments: combiner
                .fields
                .definitions()
                .map(argument)
                .collect::<Result<_>>()?,
            key_parts: combiner
                .by
                .definitions()
                .map(|part| part.column(rows))
                .collect::<Result<_>>()?,
        })
    }

    /// Returns a row's key if the key is a single text that needs no normalizing. Such a key is its
    /// own group key, and needs no typed key.
    #[inline]
    pub(super) fn plain_key(&self, row: usize) -> Option<&str> {
        let [Column::Text(texts, locale)] = &self.key_parts[..] else {
            return None;
        };
        let text = texts.value(row);
        let is_plain = texts.is_valid(row)
            && !text.is_empty()
            && is_plain_key(text)
            && *locale == Locale::default();
        // Before an upsert sink, every row may need a typed key, so that the combiner can check
        // that a group's key is always written in the same way.
        (is_plain && !self.combiner.needs_one_spelling()).then_some(text)
    }

    /// Returns the key of a row.
    #[inline]
    pub(super) fn key(&self, row: usize) -> Result<RowKey> {
        if let Some(text) = self.plain_key(row) {
            return Ok(RowKey {
                group_key: text.into(),
                typed_key: None,
            });
        }
        let parts = self.combiner.by.definitions().zip(&self.key_parts);
        let parts = parts.map(|(expression, column)| {
            expression.convert(self.rows, column, row, Value::into_key)
        });
        Ok(self.combiner.row_key(parts.collect::<Result<_>>()?))
    }

    /// Returns the value that a row contributes to `aggregate`, which is at `position` among the
    /// step's aggregates.
    #[inline]
    pub(super) fn argument(
        &self,
        position: usize,
        aggregate: &Aggregate,
        row: usize,
    ) -> Result<Value> {
        let Some(expression) = aggregate.expression() else {
            return Ok(true.into());
        };
        let value = expression.convert(self.rows, &self.arguments[position], row, |value| {
            aggregate.input(value, !is_first_revision(&self.combiner.revision))
        })?;
        // A job that first started under version 0 of the rules for stored values keeps those
        // rules, and stores times without their zones.
        if matches!(value, Value::Time(_, Some(_))) && is_first_revision(&self.combiner.revision) {
            return Ok(value.to_first_revision());
        }
        Ok(value)
    }

    /// Appends the group key of each row, with the row's input to the combiner.
    pub(super) fn append_pairs(&self, pairs: &mut Vec<(Value, AggregateValues)>) -> Result<()> {
        let len = self.rows.len();
        let first = pairs.len();
        let mut typed_keys = Vec::new();
        for row in 0..len {
            let key = self.key(row)?;
            pairs.push((key.group_key, AggregateValues::new()));
            typed_keys.extend(key.typed_key.map(|typed_key| (row, typed_key)));
        }
        for (position, aggregate) in self.combiner.fields.definitions().enumerate() {
            // Convert the whole column at once if possible, and otherwise each value by itself.
            let numbers = match aggregate {
                Aggregate::Count(_) | Aggregate::CountDistinct(_) => None,
                _ => self.arguments[position].to_numbers(len),
            };
            for (row, (_, values)) in pairs[first..].iter_mut().enumerate() {
                values.push(match &numbers {
                    Some(numbers) => numbers
                        .get(row)
                        .map_or(Value::Null, |number| number.to_decimal().into()),
                    None => self.argument(position, aggregate, row)?,
                });
            }
        }
        for (row, typed_key) in typed_keys {
            pairs[first + row].1.push(typed_key);
        }
        Ok(())
    }
}
