//! Computes the event time of each row of an input, or the time at which the row originally
//! arrived, which then serves as processing time.
//!
//! An *expression* is a formula over a row's fields, such as `price * count`, in a job file (a
//! pipeline written in YAML). A *locale* is an input's conventions for numbers and times: its
//! decimal separator, its order of day and month, and its time zone. A *reject* is a row that is
//! set aside as a dead letter.
//!
//! A `TableRow` refers to one row of a `RowBatch`, a group of rows that is stored by column.
//! `Selection::runs` divides elements into groups of consecutive rows that share one `RowBatch`.

use arrow_array::{Array, Int64Array};
use panewise::BoxError;
use panewise::io::Locale;
use panewise::source::Reject;
use panewise::time::Timestamp;

use crate::expression::Expression;
use crate::record::to_json;
use crate::table::{Column, RowView, Selection, TableRow};
use crate::value::Value;
use crate::value::row::RowOrigin;

/// The most rows whose times are computed together.
const MAX_ROWS_AT_ONCE: usize = 512;

/// Reads a value as a time. Text that has the default locale is read in `locale`.
pub(super) fn to_time(mut value: Value, locale: Locale) -> Result<Timestamp, String> {
    value.localize(locale);
    value.time()
}

/// An expression that gives a time for each row of an input.
#[derive(Clone)]
pub(super) struct TimeExtractor {
    pub(super) expression: Expression,
    /// The expression for the row's arrival time, if a row for which that expression fails must be
    /// set aside too. Its value is not used.
    pub(super) also_checked: Option<Expression>,
    pub(super) locale: Locale,
    /// The name of the input, for a row that is not from a file.
    pub(super) input_name: String,
}

impl TimeExtractor {
    /// Returns the time of a row, or else the row as a reject.
    pub(super) fn time_of(&self, row: RowView<'_>) -> Result<Timestamp, Reject> {
        if let Some(other) = &self.also_checked {
            self.evaluate(other, row)?;
        }
        self.evaluate(&self.expression, row)
    }

    fn evaluate(&self, expression: &Expression, row: RowView<'_>) -> Result<Timestamp, Reject> {
        let time = expression.try_evaluate(row, |value| to_time(value, self.locale));
        time.map_err(|error| {
            let row = row.to_row();
            let (input, line) = match &row.origin {
                Some(RowOrigin::Line(origin)) => (origin.file(), origin.line()),
                Some(origin) => (origin.to_string(), None),
                None => (self.input_name.clone(), None),
            };
            Reject {
                input,
                line,
                column: Some(expression.text.to_string()),
                cause: error.to_string(),
                record: to_json(&row.into()).unwrap_or_default(),
            }
        })
    }

    /// Evaluates an expression for all of `rows` at once, and returns the times in microseconds.
    /// Returns `None` if the rows must be evaluated one at a time, as when a row has no time.
    fn column(&self, expression: &Expression, rows: &Selection<'_>) -> Option<Int64Array> {
        let column = expression.try_column(rows)?;
        // Text in another locale is left to `to_time`, which decides on the locale for each value.
        if matches!(column, Column::Text(_, locale) if locale != self.locale) {
            return None;
        }
        let (micros, _) = column.to_times(rows.len())?;
        (micros.null_count() == 0).then_some(micros)
    }

    /// Appends the time of each row. Stops at the first row that has none, and returns it as a
    /// reject.
    pub(super) fn append_times(
        &self,
        elements: &[TableRow],
        times: &mut Vec<Timestamp>,
    ) -> Result<(), BoxError> {
        // After a reject, the caller passes the following rows in again, so their times are
        // computed twice. Small chunks limit that wasted work.
        for rows in elements.chunks(MAX_ROWS_AT_ONCE).flat_map(Selection::runs) {
            let is_checked = self
                .also_checked
                .as_ref()
                .is_none_or(|other| self.column(other, &rows).is_some());
            match self.column(&self.expression, &rows).filter(|_| is_checked) {
                Some(micros) => times.extend(
                    micros
                        .values()
                        .iter()
                        .map(|&micros| Timestamp::from_micros(micros)),
                ),
                None => {
                    for row in 0..rows.len() {
                        times.push(self.time_of(rows.row(row))?);
                    }
                }
            }
        }
        Ok(())
    }
}
