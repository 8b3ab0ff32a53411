//! The element types of the sources that give one row at a time, as opposed to columns of many
//! rows, to a job file (a pipeline written in YAML).

use std::borrow::Cow;

use panewise::Element;
use panewise::prelude::*;

use crate::record::Record;
use crate::value::row::Row;

/// An element type that a job file's source can produce: a [`Row`], a [`Record`], a `String` (which
/// becomes the field `line`), or a [`Change`] of one of those types.
pub trait Item: Element + Sized {
    /// Returns the item as a row, from which its event time is computed.
    fn row(&self) -> Cow<'_, Row>;

    /// Converts a collection of items into a collection of rows.
    fn rows(items: PCollection<Self>) -> PCollection<Row>;
}

impl Item for Row {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Borrowed(self)
    }

    fn rows(rows: PCollection<Self>) -> PCollection<Row> {
        rows
    }
}

impl Item for Record {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Borrowed(&self.row)
    }

    fn rows(records: PCollection<Self>) -> PCollection<Row> {
        records.map(|record| record.row)
    }
}

/// Returns a row whose only field, `line`, holds `text`.
pub(crate) fn line_row(text: &str) -> Row {
    Row::from_iter([("line", text.into())])
}

impl Item for String {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Owned(line_row(self))
    }

    fn rows(lines: PCollection<Self>) -> PCollection<Row> {
        lines.map(|text| line_row(&text))
    }
}

impl<T: Item> Item for Change<T> {
    fn row(&self) -> Cow<'_, Row> {
        let (Self::Insert(item) | Self::Retract(item)) = self;
        item.row()
    }

    fn rows(changes: PCollection<Self>) -> PCollection<Row> {
        // `apply_changes` turns each `Insert` into an element, and each `Retract` into a
        // retraction.
        T::rows(changes.apply_changes())
    }
}
