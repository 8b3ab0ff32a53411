//! Cursors over the columns of one row group. A column is fetched only when it is first needed. A
//! `leaf` is the index of a column, since each leaf of the schema's tree is one column.
//!
//! Every entry of a column has two *levels*. The definition level counts the optional and repeated
//! ancestors that are present, and so encodes nulls and empty lists. The repetition level is the
//! depth of the list that the entry continues, and is 0 at the start of a row.

use parquet::column::reader::ColumnReader;
use parquet::data_type::ByteArray;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::FileReader;

/// How many rows are decoded at a time.
const ROWS_PER_BATCH: usize = 1024;
/// The Julian day of 1970-01-01. An `INT96` timestamp counts Julian days.
const UNIX_EPOCH_JULIAN_DAY: i64 = 2_440_588;

/// A physical value from a column.
pub(super) enum Value {
    Bool(bool),
    Int32(i32),
    Int64(i64),
    Float(f32),
    Double(f64),
    Bytes(ByteArray),
}

/// One entry of a column: its levels, and its value unless it is a null or an empty list.
struct Entry {
    definition: i16,
    repetition: i16,
    value: Option<Value>,
}

/// The cursor over one column.
struct Column {
    reader: ColumnReader,
    /// The definition level of an entry that has a value.
    max_definition: i16,
    /// The decoded entries that have not been taken, in reverse order. They never stop in the
    /// middle of a row.
    entries: Vec<Entry>,
    /// How many rows have had an entry taken.
    rows_started: u64,
}

impl Column {
    /// Decodes the next batch of rows.
    fn refill(&mut self) -> Result<()> {
        let mut definitions = Vec::new();
        let mut repetitions = Vec::new();
        macro_rules! read {
            ($reader:ident, $value:expr) => {{
                let mut values = Vec::new();
                let (_, _, count) = $reader.read_records(
                    ROWS_PER_BATCH,
                    Some(&mut definitions),
                    Some(&mut repetitions),
                    &mut values,
                )?;
                (count, values.into_iter().map($value).collect::<Vec<_>>())
            }};
        }
        let (count, mut values) = match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => read!(reader, Value::Bool),
            ColumnReader::Int32ColumnReader(reader) => read!(reader, Value::Int32),
            ColumnReader::Int64ColumnReader(reader) => read!(reader, Value::Int64),
            ColumnReader::Int96ColumnReader(reader) => {
                read!(reader, |time| Value::Int64(int96_to_micros(time.data())))
            }
            ColumnReader::FloatColumnReader(reader) => read!(reader, Value::Float),
            ColumnReader::DoubleColumnReader(reader) => read!(reader, Value::Double),
            ColumnReader::ByteArrayColumnReader(reader) => read!(reader, Value::Bytes),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                read!(reader, |bytes| Value::Bytes(bytes.into()))
            }
        };
        self.entries.extend((0..count).rev().map(|index| {
            // A column that is never null or repeated stores no levels.
            let definition = definitions.get(index).copied().unwrap_or(0);
            let repetition = repetitions.get(index).copied().unwrap_or(0);
            let value = if definition == self.max_definition {
                values.pop()
            } else {
                None
            };
            Entry {
                definition,
                repetition,
                value,
            }
        }));
        if count == 0 {
            return Err(ParquetError::EOF(
                "a column has fewer rows than its row group".into(),
            ));
        }
        Ok(())
    }

    /// Consumes the next entry, and returns its value.
    fn take(&mut self) -> Option<Value> {
        let entry = self.entries.pop()?;
        // This runs for every value, so it avoids a branch.
        self.rows_started += u64::from(entry.repetition == 0);
        entry.value
    }
}

/// Converts a legacy `INT96` timestamp (nanoseconds of the day, then the Julian day) to
/// microseconds since the Unix epoch.
fn int96_to_micros(int96: &[u32]) -> i64 {
    let &[low, high, day] = int96 else { return 0 };
    let within = ((u64::from(high) << 32 | u64::from(low)) / 1000).cast_signed();
    (i64::from(day.cast_signed()) - UNIX_EPOCH_JULIAN_DAY)
        .saturating_mul(86_400_000_000)
        .saturating_add(within)
}

/// The columns of a row group, positioned at one row.
pub(super) struct Columns<'a> {
    pub(super) file: &'a dyn FileReader,
    pub(super) cursors: &'a mut Cursors,
    /// The row that is being assembled, within its group.
    pub(super) row: u64,
}

/// The cursors of one row group, which are kept from row to row.
pub(super) struct Cursors {
    /// The index of the row group.
    group: usize,
    /// The cursor for each leaf, or `None` if the column has not been needed yet.
    columns: Vec<Option<Column>>,
}

impl Cursors {
    pub(super) fn new(group: usize) -> Self {
        Self {
            group,
            columns: Vec::new(),
        }
    }
}

impl Columns<'_> {
    /// Returns a column's cursor, positioned at its next entry in this row. Entries that earlier
    /// rows left unread are skipped, so a bad row does not affect later rows.
    fn column(&mut self, leaf: usize) -> Result<&mut Column> {
        let Cursors { group, columns } = &mut *self.cursors;
        columns.resize_with(columns.len().max(leaf + 1), || None);
        let column = match &mut columns[leaf] {
            Some(column) => column,
            unopened => {
                let max_definition = self
                    .file
                    .metadata()
                    .file_metadata()
                    .schema_descr()
                    .column(leaf)
                    .max_def_level();
                let reader = self.file.get_row_group(*group)?.get_column_reader(leaf)?;
                unopened.insert(Column {
                    reader,
                    max_definition,
                    entries: Vec::new(),
                    rows_started: 0,
                })
            }
        };
        loop {
            let Some(next) = column.entries.last() else {
                column.refill()?;
                continue;
            };
            // The number, from 1, of the entry's row. This is computed without a branch for speed.
            let row_number = column.rows_started + u64::from(next.repetition == 0);
            if row_number > self.row {
                return Ok(column);
            }
            column.take();
        }
    }

    /// Returns the definition level of a column's next entry.
    pub(super) fn definition(&mut self, leaf: usize) -> Result<i16> {
        Ok(self
            .column(leaf)?
            .entries
            .last()
            .map_or(0, |entry| entry.definition))
    }

    /// Consumes a column's next entry, and returns its value.
    pub(super) fn take(&mut self, leaf: usize) -> Result<Option<Value>> {
        self.column(leaf).map(Column::take)
    }

    /// Returns, after an entry has been taken, whether the list at `list_depth` has another
    /// element.
    pub(super) fn continues(&self, leaf: usize, list_depth: i16) -> bool {
        let next = self
            .cursors
            .columns
            .get(leaf)
            .and_then(|column| column.as_ref()?.entries.last());
        next.is_some_and(|entry| entry.repetition >= list_depth)
    }

    /// Skips one value that is enclosed by `list_depth` lists. A value outside any list needs no
    /// skipping, because `column` discards the unread entries of earlier rows.
    pub(super) fn skip(&mut self, leaves: std::ops::Range<usize>, list_depth: i16) -> Result<()> {
        if list_depth == 0 {
            return Ok(());
        }
        for leaf in leaves {
            self.take(leaf)?;
            while self.continues(leaf, list_depth + 1) {
                self.take(leaf)?;
            }
        }
        Ok(())
    }
}
