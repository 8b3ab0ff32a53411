//! Cursors over the columns of one row group. A column is fetched only when it is first asked for.

use parquet::column::reader::ColumnReader;
use parquet::data_type::ByteArray;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::FileReader;

/// How many rows are decoded at a time.
const ROWS: usize = 1024;
/// The Julian day of 1970-01-01, from which an `INT96` counts.
const EPOCH_DAY: i64 = 2_440_588;

pub(super) enum Value {
    Truth(bool),
    Narrow(i32),
    Wide(i64),
    Single(f32),
    Double(f64),
    Bytes(ByteArray),
}

/// One entry of a column.
struct Level {
    definition: i16,
    repetition: i16,
    value: Option<Value>,
}

struct Column {
    reader: ColumnReader,
    full: i16,
    /// Those of whole rows, last first.
    levels: Vec<Level>,
    /// How many rows have had an entry taken.
    begun: u64,
}

impl Column {
    fn refill(&mut self) -> Result<()> {
        let (mut definitions, mut repetitions) = (Vec::new(), Vec::new());
        macro_rules! read {
            ($reader:ident, $value:expr) => {{
                let mut values = Vec::new();
                let (_, _, count) = $reader.read_records(
                    ROWS,
                    Some(&mut definitions),
                    Some(&mut repetitions),
                    &mut values,
                )?;
                (count, Vec::from_iter(values.into_iter().map($value)))
            }};
        }
        let (count, mut values) = match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => read!(reader, Value::Truth),
            ColumnReader::Int32ColumnReader(reader) => read!(reader, Value::Narrow),
            ColumnReader::Int64ColumnReader(reader) => read!(reader, Value::Wide),
            ColumnReader::Int96ColumnReader(reader) => {
                read!(reader, |time| Value::Wide(micros(time.data())))
            }
            ColumnReader::FloatColumnReader(reader) => read!(reader, Value::Single),
            ColumnReader::DoubleColumnReader(reader) => read!(reader, Value::Double),
            ColumnReader::ByteArrayColumnReader(reader) => read!(reader, Value::Bytes),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                read!(reader, |bytes| Value::Bytes(bytes.into()))
            }
        };
        self.levels.extend((0..count).rev().map(|index| {
            let [definition, repetition] =
                [&definitions, &repetitions].map(|levels| levels.get(index).copied().unwrap_or(0));
            Level {
                definition,
                repetition,
                value: (definition == self.full).then(|| values.pop()).flatten(),
            }
        }));
        if count == 0 {
            Err(ParquetError::EOF(
                "a column has fewer rows than its row group".into(),
            ))
        } else {
            Ok(())
        }
    }

    fn take(&mut self) -> Option<Value> {
        let level = self.levels.pop()?;
        self.begun += u64::from(level.repetition == 0);
        level.value
    }
}

fn micros(int96: &[u32]) -> i64 {
    let &[low, high, day] = int96 else { return 0 };
    let within = ((u64::from(high) << 32 | u64::from(low)) / 1000).cast_signed();
    (i64::from(day.cast_signed()) - EPOCH_DAY)
        .saturating_mul(86_400_000_000)
        .saturating_add(within)
}

pub(super) struct Columns<'a> {
    pub(super) file: &'a dyn FileReader,
    pub(super) cursors: &'a mut Cursors,
    /// The row that is being assembled, within its group.
    pub(super) row: u64,
}

pub(super) struct Cursors {
    group: usize,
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
    /// A column at its next entry of this row. What earlier rows have left is skipped, so a bad one costs only itself.
    fn column(&mut self, leaf: usize) -> Result<&mut Column> {
        let Cursors { group, columns } = &mut *self.cursors;
        columns.resize_with(columns.len().max(leaf + 1), || None);
        let column = match &mut columns[leaf] {
            Some(column) => column,
            unopened => {
                let full = self
                    .file
                    .metadata()
                    .file_metadata()
                    .schema_descr()
                    .column(leaf)
                    .max_def_level();
                let reader = self.file.get_row_group(*group)?.get_column_reader(leaf)?;
                unopened.insert(Column {
                    reader,
                    full,
                    levels: Vec::new(),
                    begun: 0,
                })
            }
        };
        loop {
            match column.levels.last() {
                None => column.refill()?,
                Some(next) if column.begun + u64::from(next.repetition == 0) <= self.row => {
                    drop(column.take())
                }
                Some(_) => return Ok(column),
            }
        }
    }

    pub(super) fn definition(&mut self, leaf: usize) -> Result<i16> {
        Ok(self
            .column(leaf)?
            .levels
            .last()
            .map_or(0, |level| level.definition))
    }

    pub(super) fn take(&mut self, leaf: usize) -> Result<Option<Value>> {
        self.column(leaf).map(Column::take)
    }

    /// After an entry has been taken: whether the list at this depth has another.
    pub(super) fn continues(&self, leaf: usize, depth: i16) -> bool {
        let next = self
            .cursors
            .columns
            .get(leaf)
            .and_then(|column| column.as_ref()?.levels.last());
        next.is_some_and(|level| level.repetition >= depth)
    }

    /// Passes over one value that lies within `depth` lists. Outside any, the next row does that by itself.
    pub(super) fn skip(&mut self, leaves: std::ops::Range<usize>, depth: i16) -> Result<()> {
        for leaf in leaves.filter(|_| depth > 0) {
            self.take(leaf)?;
            while self.continues(leaf, depth + 1) {
                self.take(leaf)?;
            }
        }
        Ok(())
    }
}
