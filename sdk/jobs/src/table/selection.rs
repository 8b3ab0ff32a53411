//! Some of the rows of one batch, such as those that remain after a `filter` step. A *batch* is a
//! `RowBatch`: a group of rows that is stored by column. A `TableRow` is an element of a
//! collection, and refers to one row of a batch. In this file `row` counts only the selected rows,
//! and a *position* counts all rows of the batch.

use arrow_array::UInt32Array;
use panewise::batch::RowRef;

use super::{Column, NamedColumns, Origins, RowBatch, RowView, TableRow};

/// Some rows of a batch, in order. A column is copied only when it is asked for.
pub(crate) struct Selection<'a> {
    pub(crate) batch: &'a RowBatch,
    rows: SelectedRows,
}

enum SelectedRows {
    Consecutive { start: usize, len: usize },
    Listed(UInt32Array),
}

impl<'a> Selection<'a> {
    /// Selects all rows of a batch.
    pub(crate) fn all(batch: &'a RowBatch) -> Self {
        Self {
            batch,
            rows: SelectedRows::Consecutive {
                start: 0,
                len: batch.len,
            },
        }
    }

    /// Selects the rows at the given positions, which may repeat.
    pub(crate) fn listed(batch: &'a RowBatch, positions: Vec<u32>) -> Self {
        let start = positions.first().copied().unwrap_or_default();
        let rows = if positions
            .iter()
            .zip(start..)
            .fold(true, |all, (&a, b)| all & (a == b))
        {
            SelectedRows::Consecutive {
                start: start as usize,
                len: positions.len(),
            }
        } else {
            SelectedRows::Listed(positions.into())
        };
        Self { batch, rows }
    }

    /// Returns a selection for each run of consecutive elements that refer to one batch.
    pub(crate) fn runs(elements: &'a [TableRow]) -> impl Iterator<Item = Self> {
        RowRef::runs(elements).map(|run| {
            let batch = run[0].batch();
            let start = run[0].index();
            let is_consecutive = run
                .iter()
                .zip(start..)
                .all(|(row, position)| row.index() == position);
            let rows = if is_consecutive {
                SelectedRows::Consecutive {
                    start,
                    len: run.len(),
                }
            } else {
                SelectedRows::Listed(
                    run.iter()
                        .map(|row| row.index() as u32)
                        .collect::<Vec<_>>()
                        .into(),
                )
            };
            Self { batch, rows }
        })
    }

    pub(crate) fn len(&self) -> usize {
        match &self.rows {
            SelectedRows::Consecutive { len, .. } => *len,
            SelectedRows::Listed(positions) => positions.len(),
        }
    }

    /// Returns the position in the batch of a selected row.
    #[inline]
    pub(crate) fn position(&self, row: usize) -> usize {
        match &self.rows {
            SelectedRows::Consecutive { start, .. } => start + row,
            SelectedRows::Listed(positions) => positions.value(row) as usize,
        }
    }

    /// Returns one selected row.
    pub(crate) fn row(&self, row: usize) -> RowView<'a> {
        RowView::InBatch(self.batch, self.position(row))
    }

    /// Returns the selected rows of one of the batch's columns.
    pub(crate) fn pick(&self, column: &Column) -> Column {
        match &self.rows {
            SelectedRows::Consecutive { start, len } => column.slice(*start, *len),
            SelectedRows::Listed(positions) => column.take(positions),
        }
    }

    /// Returns a batch of the selected rows that has no fields, but has their grouping keys and
    /// their origins (the file positions that they were read from).
    pub(crate) fn without_fields(&self) -> RowBatch {
        let batch = self.batch;
        // `first` is the origin of the batch's first row. `offsets` says how many lines or rows
        // after it each row is, and is `None` if the rows are consecutive.
        let origins =
            batch
                .origins
                .as_ref()
                .map(|Origins { first, offsets }| match (&self.rows, offsets) {
                    (SelectedRows::Consecutive { start, .. }, None) => Origins {
                        first: first.plus(*start as u64),
                        offsets: None,
                    },
                    (SelectedRows::Listed(positions), None) => Origins {
                        first: first.clone(),
                        offsets: Some(positions.clone()),
                    },
                    (_, Some(offsets)) => Origins {
                        first: first.clone(),
                        offsets: Some(UInt32Array::from_iter_values(
                            (0..self.len()).map(|row| offsets.value(self.position(row))),
                        )),
                    },
                });
        RowBatch {
            len: self.len(),
            keys: batch.keys.as_ref().map(|keys| self.pick(keys)),
            origins,
            ..RowBatch::default()
        }
    }

    /// Returns a batch of the selected rows.
    pub(crate) fn to_batch(&self) -> RowBatch {
        let pick_all = |columns: &NamedColumns| {
            columns
                .iter()
                .map(|(name, column)| (name.clone(), self.pick(column)))
                .collect()
        };
        RowBatch {
            // A batch has `records` if it holds each row as a map, as for JSON input.
            // `record_fields` are columns that have been extracted from those maps.
            records: self
                .batch
                .records
                .as_ref()
                .map(|records| self.pick(records)),
            record_fields: pick_all(&self.batch.record_fields),
            columns: pick_all(&self.batch.columns),
            ..self.without_fields()
        }
    }
}
