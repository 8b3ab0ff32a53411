//! A broadcast hash join for the `join` step of a job file (a pipeline written in YAML). Every
//! worker thread holds the whole right side in a hash table, and looks its own left rows up in that
//! table. The left rows are not shuffled, and stay in their `RowBatch`es (groups of rows that are
//! stored by column). A `TableRow` refers to one row of such a batch. `Selection::runs` divides
//! elements into groups of consecutive rows that share one `RowBatch`.
//!
//! An output row is a left row with one more field, which holds the right row and is named after
//! the step that gives the right side. A part of a key is *empty* if it is null or empty text, and
//! then the key matches nothing. A *short* key has at most 12 bytes, so that its Arrow string view
//! holds the text itself.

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

/// The number of output rows after which a join emits its output, before it takes further left
/// rows.
const MAX_OUTPUT_ROWS: usize = 16_384;

/// The settings of one join.
pub(super) struct Lookup {
    /// The formulas for the parts of each side's key.
    pub(super) left_on: Vec<Expression>,
    pub(super) right_on: Vec<Expression>,
    /// The name of the field that gets the right row.
    pub(super) right_name: String,
    /// Whether a key matches only its right row with the latest event time, and not all of its
    /// right rows.
    pub(super) keeps_only_latest: bool,
    /// Whether a left row without a match is kept, as in a left outer join.
    pub(super) keeps_unmatched: bool,
}

/// The right side of a join.
struct LookupTable {
    rows: Arc<RowBatch>,
    /// The positions in `rows` that each key matches. No key has an empty part.
    matches: HashMap<CompactString, SmallVec<[u32; 1]>>,
    /// The position that each short key matches, by the key's string view. Looking up a view
    /// compares one integer and no text. This map is filled only if every key matches just one row.
    by_view: HashMap<u128, u32>,
}

/// Returns the error for a left row that has a field with the name of the right step.
pub(super) fn name_is_taken(right_name: &str) -> Error {
    invalid_job(format_args!("a row has a field `{right_name}` already"))
        .help("give the other step another name")
}

/// Returns one text for all parts of a key. The text is empty if any part is empty.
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
        // The sort is stable, so of two rows with the same time, the one that arrived last is
        // latest.
        right.sort_by_key(|&(_, time)| time);
        let elements: Vec<TableRow> = right.into_iter().map(|(row, _)| row).collect();
        let mut matches = HashMap::<_, SmallVec<_>>::default();
        let mut spellings = HashMap::default();
        let mut position = 0;
        for rows in Selection::runs(&elements) {
            let columns = KeyColumns::evaluate(&self.right_on, &rows)?;
            for row in 0..rows.len() {
                // `texts` normalizes each part, so that `1.50` matches `1.5`. `false` selects the
                // current rules for keys: only a job with checkpoints can be bound to older rules.
                let key = joined_text(&columns.texts(row, false)?);
                // Texts such as `1.1` and `1.10` are one key as numbers, but may be different
                // version numbers, so the right side must not have both. `versions` gives the
                // position and the exact text of each part that is such a number.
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
        // Remove the keys that have an empty part.
        matches.remove("");
        let rows = elements
            .iter()
            .map(|row| row.batch().verbatim_row(row.index()))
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

    /// Returns the position of the one right row that each left row matches. Returns `None` unless
    /// each left row has a short key whose exact text is in `by_view`.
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

    /// Matches left rows until `MAX_OUTPUT_ROWS` pairs have been found or the rows end. Returns the
    /// left row of each pair, the position of each pair's right row in the table (null for an
    /// unmatched left row), and the number of left rows that have been processed.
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
            // A plain key is text that needs no normalizing.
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

    /// Joins the leading rows of `input` that belong to one `RowBatch`, or fewer rows if
    /// `MAX_OUTPUT_ROWS` is reached. The result's `count` says how many rows have been processed.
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
        // The joined rows no longer have the grouping keys of an earlier `combine` step.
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
