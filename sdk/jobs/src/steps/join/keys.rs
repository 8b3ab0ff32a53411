//! Computes the keys of the rows for the `join` step of a job file (a pipeline written in YAML).
//!
//! A *spelling* is the exact text in which a value is written. A part of a key is normally compared
//! by its *canonical text*, which is the same for all spellings of one number or instant. A part of
//! a key *may be a version* if it is text such as `1.1` or `1.10`: those two are equal as numbers,
//! but would be different version numbers.
//!
//! A job keeps the rules for keys that it first started with. `is_first_revision` says that those
//! are the rules of version 0, and `key_rule(false)` gives an expression's rule under the current
//! version.
//!
//! A `TableRow` refers to one row of a `RowBatch`, a group of rows that is stored by column.
//! `Selection::runs` divides elements into groups of consecutive rows that share one `RowBatch`. A
//! `Batch` is the SDK's bundle of elements. Its `columns` are not fields of the rows: they hold the
//! elements' event times, windows and panes.

use panewise::Result;
use panewise::batch::{Batch, Mapping};
use panewise::combine::Distinct;
use panewise::prelude::*;

use crate::expression::Expression;
use crate::rows::carried_row;
use crate::table::{Column, Selection, TableRow};
use crate::value::key::{KeyRule, ambiguous_keys, is_first_revision};
use crate::value::row::Row;

/// The key of a row: the canonical text of each part, and a tag. A key has one part for each
/// expression (a formula over a row's fields) in the step's `on` option. Checkpoints store this
/// tuple.
///
/// A key that has an empty part (null or empty text) must match nothing, so such a key gets a tag
/// that only its own side uses. Every other key has [`MATCHABLE_TAG`].
type JoinKey = (Vec<String>, u8);

const MATCHABLE_TAG: u8 = 0;
pub(super) const LEFT_ONLY_TAG: u8 = 1;
pub(super) const RIGHT_ONLY_TAG: u8 = 2;

/// Returns copies of the two sides' key expressions. If a part is `string(…)` on either side, the
/// copies compare that part by its spelling on both sides.
pub(super) fn with_common_rules(
    left: &[Expression],
    right: &[Expression],
) -> (Vec<Expression>, Vec<Expression>) {
    let paired_with = |part: &Expression, other: &Expression| {
        let mut part = part.clone();
        part.is_paired_with_string = other.key_rule(false) == KeyRule::BySpelling;
        part
    };
    left.iter()
        .zip(right)
        .map(|(left, right)| (paired_with(left, right), paired_with(right, left)))
        .unzip()
}

/// The columns of a key's parts, for some rows.
pub(super) struct KeyColumns<'a> {
    rows: &'a Selection<'a>,
    expressions: &'a [Expression],
    pub(super) columns: Vec<Column>,
}

impl<'a> KeyColumns<'a> {
    pub(super) fn evaluate(expressions: &'a [Expression], rows: &'a Selection<'a>) -> Result<Self> {
        let columns = expressions
            .iter()
            .map(|part| part.column(rows))
            .collect::<Result<_>>()?;
        Ok(Self {
            rows,
            expressions,
            columns,
        })
    }

    /// Returns the text by which each part of a row's key is compared.
    pub(super) fn texts(&self, row: usize, is_first_revision: bool) -> Result<Vec<String>> {
        let text = |(part, column): (&Expression, &Column)| {
            part.convert(self.rows, column, row, |value| {
                value.into_join_key(part.key_rule(is_first_revision))
            })
        };
        self.expressions
            .iter()
            .zip(&self.columns)
            .map(text)
            .collect()
    }

    /// Returns the position and the spelling of each part of a row's key that may be a version.
    pub(super) fn versions(&self, row: usize) -> impl Iterator<Item = (usize, String)> {
        let parts = self.expressions.iter().zip(&self.columns).enumerate();
        parts.filter_map(move |(position, (part, column))| {
            let value = column.value(row);
            (part.key_rule(false) == KeyRule::ByMeaning && value.may_be_version())
                .then(|| (position, value.text().into()))
        })
    }
}

/// Keys the rows of one side by `key_parts`. A key that has an empty part gets `side_tag`.
pub(super) fn key_rows(
    table: PCollection<TableRow>,
    key_parts: Vec<Expression>,
    side_tag: u8,
) -> PCollection<(JoinKey, Row)> {
    let revision = table.pipeline().state_revision();
    table.map_batches("key", Mapping::Any, move |input| {
        let mut keys = Vec::with_capacity(input.values.len());
        for rows in Selection::runs(&input.values) {
            let columns = KeyColumns::evaluate(&key_parts, &rows)?;
            for row in 0..rows.len() {
                let texts = columns.texts(row, is_first_revision(&revision))?;
                let tag = if texts.iter().any(String::is_empty) {
                    side_tag
                } else {
                    MATCHABLE_TAG
                };
                keys.push((texts, tag));
            }
        }
        let rows = input.values.iter().map(|row| carried_row(row, &revision));
        Ok(Batch {
            values: keys.into_iter().zip(rows).collect(),
            columns: input.columns,
        })
    })
}

/// Adds steps that fail if `table`, a bounded collection, has two spellings of one key that may be
/// different versions.
pub(super) fn check_spellings(table: PCollection<TableRow>, key_parts: Vec<Expression>) {
    let expressions = key_parts.clone();
    let revision = table.pipeline().state_revision();
    let spellings = table.map_batches("spellings", Mapping::Any, move |input| {
        let mut values = Vec::new();
        // For each output element, the index of the input row that it comes from.
        let mut kept = Vec::new();
        let mut first = 0;
        for rows in Selection::runs(&input.values).filter(|_| !is_first_revision(&revision)) {
            let columns = KeyColumns::evaluate(&key_parts, &rows)?;
            for row in 0..rows.len() {
                for (position, spelling) in columns.versions(row) {
                    values.push(((columns.texts(row, false)?, position), spelling));
                    kept.push((first + row) as u32);
                }
            }
            first += rows.len();
        }
        Ok(Batch {
            values,
            columns: input.columns.select(&kept),
        })
    });
    let checked = spellings
        .combine_per_key(Distinct)
        .try_map(move |((_, position), spellings)| {
            let mut spellings = Vec::from_iter(spellings);
            spellings.sort();
            match &spellings[..] {
                [first, second, ..] => {
                    Err(ambiguous_keys(first, second, &expressions[position].text))
                }
                _ => Ok(()),
            }
        });
    checked.discard();
}
