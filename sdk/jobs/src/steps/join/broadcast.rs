//! A broadcast hash join: every worker holds the whole right side as a table, and looks its own left
//! rows up in that table. The left rows are not shuffled, and stay in their columns.

use std::sync::Arc;

use arrow_array::builder::make_view;
use arrow_array::{Array, UInt32Array};
use compact_str::CompactString;
use foldhash::HashMap;
use panewise::io::Locale;
use panewise::prelude::*;
use panewise::side::Mapped;
use panewise::{Error, Result};
use smallvec::SmallVec;

use super::keys::KeyColumns;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::table::column::MAX_INLINE_BYTES;
use crate::table::{Column, RowBatch, Selection, TableRow};
use crate::value::key::{ambiguous_keys, is_plain_key};

/// The number of output rows after which a join emits its output, before it takes further left rows.
const MAX_OUTPUT_ROWS: usize = 16_384;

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
    /// The position that each short key matches, by the key's string view, if every key matches just
    /// one row. A view of short text holds the text itself, so no memory has to be compared.
    by_view: HashMap<u128, u32>,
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
        let mut by_view = HashMap::default();
        if matches.values().all(|positions| positions.len() == 1) {
            let short_keys = matches
                .iter()
                .filter(|(key, _)| key.len() <= MAX_INLINE_BYTES);
            by_view.extend(
                short_keys.map(|(key, positions)| (make_view(key.as_bytes(), 0, 0), positions[0])),
            );
        }
        Ok(LookupTable {
            rows: RowBatch::from_similar_rows(rows).into(),
            matches,
            by_view,
        })
    }

    /// Returns the position of the one right row that each left row matches, if all of them have short
    /// keys that are spelled as in the table.
    fn find_by_view(keys: &KeyColumns<'_>, table: &LookupTable) -> Option<Vec<u32>> {
        let [Column::Text(texts, locale)] = &keys.columns[..] else {
            return None;
        };
        if texts.null_count() > 0 || *locale != Locale::default() {
            return None;
        }
        let mut positions = Vec::with_capacity(texts.len());
        for view in texts.views() {
            positions.push(*table.by_view.get(view)?);
        }
        Some(positions)
    }

    /// Returns the matching pairs of the first few rows: the left row of each pair, its position in
    /// the table or null, and the number of left rows that have been taken.
    fn find_pairs(
        &self,
        rows: &Selection<'_>,
        table: &LookupTable,
    ) -> Result<(Vec<u32>, UInt32Array, usize)> {
        let keys = KeyColumns::evaluate(&self.left_on, rows)?;
        if let Some(positions) = Self::find_by_view(&keys, table) {
            return Ok((
                (0..rows.len() as u32).collect(),
                positions.into(),
                rows.len(),
            ));
        }
        let mut left_rows = Vec::with_capacity(rows.len());
        let mut positions = UInt32Array::builder(rows.len());
        for row in 0..rows.len() {
            if left_rows.len() >= MAX_OUTPUT_ROWS {
                return Ok((left_rows, positions.finish(), row));
            }
            let matches = match &keys.columns[..] {
                [Column::Text(texts, _)]
                    if texts.is_valid(row) && is_plain_key(texts.value(row)) =>
                {
                    table.matches.get(texts.value(row))
                }
                [Column::Integers(integers)] if integers.is_valid(row) => table
                    .matches
                    .get(itoa::Buffer::new().format(integers.value(row))),
                _ => table.matches.get(&joined_text(&keys.texts(row, false)?)),
            };
            for &position in matches.into_iter().flatten() {
                left_rows.push(row as u32);
                positions.append_value(position);
            }
            if matches.is_none() && self.keeps_unmatched {
                left_rows.push(row as u32);
                positions.append_null();
            }
        }
        Ok((left_rows, positions.finish(), rows.len()))
    }

    /// Joins the first run of rows that share a batch, or the start of that run.
    fn probe(&self, input: &[TableRow], table: &LookupTable) -> Result<Mapped<TableRow>> {
        let Some(rows) = Selection::runs(input).next() else {
            return Ok(Mapped {
                values: Vec::new(),
                positions: Vec::new(),
                count: 0,
            });
        };
        let (left_rows, right_positions, count) = self.find_pairs(&rows, table)?;
        let left_positions = left_rows
            .iter()
            .map(|&row| rows.position(row as usize) as u32)
            .collect();
        let mut batch = Selection::listed(rows.batch, left_positions).to_batch();
        if batch.has_field(&self.right_name) {
            return Err(name_is_taken(&self.right_name));
        }
        batch.keys = None;
        batch.set(
            &self.right_name,
            Column::Nested(Arc::clone(&table.rows), right_positions),
        );
        Ok(Mapped {
            values: batch.into_rows().collect(),
            positions: left_rows,
            count,
        })
    }
}
