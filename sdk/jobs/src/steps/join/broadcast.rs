//! A broadcast hash join: every worker holds the whole right side as a table, and looks its own left
//! rows up in that table. The left rows are not shuffled, and stay in their columns.

use std::sync::Arc;

use arrow_array::{Array, UInt32Array};
use compact_str::CompactString;
use foldhash::HashMap;
use panewise::batch::Batch;
use panewise::prelude::*;
use panewise::{Error, Result};
use smallvec::SmallVec;

use super::keys::KeyColumns;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::table::{Column, RowBatch, Selection, TableRow};
use crate::value::key::{ambiguous_keys, is_plain_key};

/// The settings of one join.
pub(super) struct Lookup {
    pub(super) left_on: Vec<Expression>,
    pub(super) right_on: Vec<Expression>,
    /// The name of the field that gets the right row.
    pub(super) right_name: String,
    /// Whether a key matches only its latest right row, and not all of its right rows.
    pub(super) keeps_only_latest: bool,
    pub(super) keeps_unmatched: bool,
}

/// The right side of a join.
struct LookupTable {
    rows: Arc<RowBatch>,
    /// The positions in `rows` that each key matches. No key has an empty part.
    matches: HashMap<CompactString, SmallVec<[u32; 1]>>,
}

/// Returns the error for a left row that has a field with the name of the right step.
pub(super) fn name_is_taken(right_name: &str) -> Error {
    invalid_job(format_args!("a row has a field `{right_name}` already"))
        .help("give the other step another name")
}

/// Returns one text for all parts of a key. It is empty if any part is.
fn joined_text(parts: &[String]) -> CompactString {
    match parts {
        _ if parts.iter().any(String::is_empty) => CompactString::default(),
        [only] => only.into(),
        _ => compact_str::format_compact!("{parts:?}"),
    }
}

impl Lookup {
    /// Joins `left` with `right`.
    pub(super) fn apply(
        self,
        left: PCollection<TableRow>,
        right: PCollection<TableRow>,
    ) -> PCollection<TableRow> {
        let building = Arc::new(self);
        let probing = Arc::clone(&building);
        left.map_batches_with_table(
            right,
            move |rows| building.build(rows),
            move |input, table| probing.probe(input, table),
        )
    }

    fn build(&self, mut right: Vec<(TableRow, Timestamp)>) -> Result<LookupTable> {
        // The sort is stable, so of two rows with the same time, the one that arrived last is latest.
        right.sort_by_key(|&(_, time)| time);
        let elements: Vec<TableRow> = right.into_iter().map(|(row, _)| row).collect();
        let mut matches = HashMap::<_, SmallVec<_>>::default();
        let mut spellings = HashMap::default();
        let mut position = 0;
        for rows in Selection::runs(&elements) {
            let columns = KeyColumns::evaluate(&self.right_on, &rows)?;
            for row in 0..rows.len() {
                let key = joined_text(&columns.texts(row, false)?);
                for (part, spelling) in columns.versions(row) {
                    let earlier = spellings
                        .entry((key.clone(), part))
                        .or_insert_with(|| spelling.clone());
                    if *earlier != spelling {
                        let mut both = [&*earlier, &spelling];
                        both.sort();
                        return Err(ambiguous_keys(both[0], both[1], &self.right_on[part].text));
                    }
                }
                let positions = matches.entry(key).or_default();
                if self.keeps_only_latest {
                    positions.clear();
                }
                positions.push(position);
                position += 1;
            }
        }
        matches.remove("");
        let rows = elements
            .iter()
            .map(|row| row.batch().row(row.index()))
            .collect();
        Ok(LookupTable {
            rows: RowBatch::from_similar_rows(rows).into(),
            matches,
        })
    }

    /// Returns the positions of the right rows that each left row matches.
    fn find_matches<'t>(
        &self,
        rows: &Selection<'_>,
        table: &'t LookupTable,
    ) -> Result<Vec<&'t [u32]>> {
        let columns = KeyColumns::evaluate(&self.left_on, rows)?;
        let find = |key: &str| table.matches.get(key).map_or(&[][..], SmallVec::as_slice);
        let mut found = Vec::with_capacity(rows.len());
        for row in 0..rows.len() {
            found.push(match &columns.columns[..] {
                [Column::Text(texts, _)]
                    if texts.is_valid(row) && is_plain_key(texts.value(row)) =>
                {
                    find(texts.value(row))
                }
                [Column::Integers(integers)] if integers.is_valid(row) => {
                    find(itoa::Buffer::new().format(integers.value(row)))
                }
                _ => find(&joined_text(&columns.texts(row, false)?)),
            });
        }
        Ok(found)
    }

    fn probe(&self, input: Batch<TableRow>, table: &LookupTable) -> Result<Batch<TableRow>> {
        let mut values = Vec::with_capacity(input.values.len());
        // The position in `input` of each output row's left row.
        let mut input_rows = Vec::with_capacity(input.values.len());
        let mut first = 0;
        for rows in Selection::runs(&input.values) {
            let mut left_positions = Vec::with_capacity(rows.len());
            let mut right_positions = Vec::with_capacity(rows.len());
            for (row, matches) in self.find_matches(&rows, table)?.into_iter().enumerate() {
                let mut emit = |right_position: Option<u32>| {
                    input_rows.push((first + row) as u32);
                    left_positions.push(rows.position(row) as u32);
                    right_positions.push(right_position);
                };
                for &position in matches {
                    emit(Some(position));
                }
                if matches.is_empty() && self.keeps_unmatched {
                    emit(None);
                }
            }
            first += rows.len();
            let mut batch = Selection::listed(rows.batch, left_positions).to_batch();
            if batch.has_field(&self.right_name) {
                return Err(name_is_taken(&self.right_name));
            }
            batch.keys = None;
            batch.set(
                &self.right_name,
                Column::Nested(Arc::clone(&table.rows), UInt32Array::from(right_positions)),
            );
            values.extend(batch.into_rows());
        }
        Ok(Batch {
            values,
            columns: input.columns.select(&input_rows),
        })
    }
}
