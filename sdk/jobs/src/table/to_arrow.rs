//! The mapping from the field values of a job file (a pipeline written in YAML) to Arrow's types,
//! for writing Parquet.
//!
//! A column that came from Arrow keeps its Arrow type. Any other column gets the narrowest type
//! that holds all of its values in the record batch, and the sink widens the types of a file's
//! batches to one schema. If the output is a folder, all of its files instead get the
//! [expected](crate::field_types) types, which are inferred before the job runs.
//!
//! A *locale* is an input's conventions for numbers and times: its decimal separator, its order of
//! day and month, and its time zone.
//!
//! A `TableRow` refers to one row of a `RowBatch`, a group of rows that is stored by column.
//! `Selection::runs` divides elements into groups of consecutive rows that share one `RowBatch`. A
//! `TextType` marks text that stands for a date, a UUID or the like.

use std::sync::Arc;

use arrow_array::types::TimestampMicrosecondType;
use arrow_array::{
    Array, ArrayRef, BinaryViewArray, BooleanArray, Float64Array, Int64Array, ListArray, MapArray,
    NullArray, RecordBatch, RecordBatchOptions, StringViewArray, StructArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use foldhash::HashMap;
use panewise::io::parquet::arrow::cast;
use panewise::io::{Locale, TextType};
use panewise::time::Zone;
use panewise::{Error, Result};

use super::convert::nulls_unless;
use super::expected::{all, exact_float, is_hidden_by_values, to_expected};
use super::from_arrow::UUID_EXTENSION;
use super::kinds::check_kinds;
use super::{Column, Selection, TableRow};
use crate::field_types::{DECIMAL_DIGITS, Double, item_type, member_type};
use crate::value::Value;
use crate::value::row::Row;
use crate::verbatim::{decoded, stored_items};

/// The output that rows are converted for.
#[derive(Default)]
pub(crate) struct ArrowTarget {
    /// Whether the sink casts the values to the schema that the user has given in the `schema`
    /// option.
    pub(crate) has_schema: bool,
    /// Whether the values are cast to the types of `columns`, so that all files have those types.
    pub(crate) has_fixed_types: bool,
    /// Whether a file with fixed types may have other columns too.
    pub(crate) allows_other_columns: bool,
    /// Whether the rows are only a sample, from which the expected types are inferred.
    pub(crate) is_for_sample: bool,
    /// The expected columns, with their types where those are known.
    pub(crate) columns: Vec<(String, Option<FieldRef>)>,
}

/// An array, with the `field` that describes it now, and the `wanted` field that it should be cast
/// to. Dates, UUIDs and decimals start out as text.
struct Converted {
    array: ArrayRef,
    field: Field,
    wanted: Field,
}

impl Converted {
    fn new(name: &str, array: impl Array + 'static) -> Self {
        let field = Field::new(name, array.data_type().clone(), true);
        Self {
            array: Arc::new(array),
            wanted: field.clone(),
            field,
        }
    }

    /// Returns a text array whose field has `locale` in its metadata. The sink parses the text in
    /// that locale if it casts the text to another type.
    fn text(name: &str, texts: StringViewArray, locale: Locale) -> Self {
        let mut converted = Self::new(name, texts);
        if locale != Locale::default() {
            let json = serde_json::to_string(&locale).unwrap_or_default();
            converted
                .field
                .set_metadata(std::collections::HashMap::from([(
                    "panewise:locale".to_owned(),
                    json,
                )]));
        }
        converted
    }

    fn with_wanted_type(mut self, data_type: DataType) -> Self {
        self.wanted.set_data_type(data_type);
        self
    }
}

fn as_row(value: &Value) -> Option<&Row> {
    match value {
        Value::Map(row) => Some(row),
        _ => None,
    }
}

/// Returns the number of digits after the point in a number's text.
fn decimals_in(text: &str) -> usize {
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let decimals = digits
        .split_once('.')
        .map_or(0, |(_, decimals)| decimals.len());
    decimals.saturating_add_signed(exponent.parse::<isize>().map_or(0, isize::saturating_neg))
}

impl ArrowTarget {
    /// Converts instants in microseconds to a timestamp array.
    fn times(&self, name: &str, micros: Int64Array, zone: Option<Zone>) -> Converted {
        // The zone matters only if the user's schema casts the times to dates or local date-times.
        // Otherwise UTC is written.
        let zone = zone
            .filter(|_| self.has_schema)
            .map_or("UTC".into(), String::from);
        Converted::new(
            name,
            micros
                .reinterpret_cast::<TimestampMicrosecondType>()
                .with_timezone(zone),
        )
    }

    /// Converts numbers to integers, floats or decimals. Returns `None` if any value is neither a
    /// number nor null.
    fn numbers(&self, name: &str, values: &[&Value]) -> Option<Converted> {
        let integer = |value: &Value| match value {
            Value::Number(number) if number.scale() == 0 => i64::try_from(number.mantissa()).ok(),
            _ => None,
        };
        if let Some(integers) = all(values, integer) {
            return Some(Converted::new(name, Int64Array::from(integers)));
        }
        if values.iter().any(|value| matches!(value, Value::Float(_)))
            && let Some(floats) = all(values, exact_float)
        {
            let mut converted = Converted::new(name, Float64Array::from(floats));
            if self.is_for_sample {
                converted.wanted = Field::clone(&Double::Inferred.field()).with_name(name);
            }
            return Some(converted);
        }
        let texts = all(values, |value| {
            matches!(
                value,
                Value::Number(_) | Value::Float(_) | Value::Text(_, _, TextType::Number)
            )
            .then(|| value.text())
        })?;
        let scale = texts
            .iter()
            .flatten()
            .map(|text| decimals_in(text))
            .max()
            .unwrap_or_default();
        let decimal = DataType::Decimal128(DECIMAL_DIGITS, scale.min(DECIMAL_DIGITS.into()) as i8);
        Some(Converted::new(name, StringViewArray::from_iter(texts)).with_wanted_type(decimal))
    }

    /// Converts text values that all have the given `TextType` and one locale.
    fn texts(name: &str, values: &[&Value], text_type: TextType) -> Option<Converted> {
        let locale = values
            .iter()
            .map(|value| value.locale())
            .max()
            .unwrap_or_default();
        let texts = all(values, |value| match value {
            Value::Text(text, ..) if *value == Value::typed_text(text, text_type, locale) => {
                Some(text.as_str())
            }
            _ => None,
        })?;
        if text_type == TextType::Bytes {
            let bytes = all(values, |value| {
                hex::decode(value.text().strip_prefix("\\x")?).ok()
            })?;
            return Some(Converted::new(name, BinaryViewArray::from_iter(bytes)));
        }
        let has_nanos = texts
            .iter()
            .flatten()
            .any(|text| decimals_in(text.trim_end_matches('Z')) > 6);
        let unit = if has_nanos {
            TimeUnit::Nanosecond
        } else {
            TimeUnit::Microsecond
        };
        let mut converted = Converted::text(name, texts.into(), locale);
        Some(match text_type {
            TextType::Date => converted.with_wanted_type(DataType::Date32),
            TextType::TimeOfDay => converted.with_wanted_type(DataType::Time64(unit)),
            TextType::LocalDateTime => converted.with_wanted_type(DataType::Timestamp(unit, None)),
            TextType::Instant => {
                converted.with_wanted_type(DataType::Timestamp(unit, Some("UTC".into())))
            }
            TextType::Uuid => {
                let metadata = [("ARROW:extension:name".to_owned(), UUID_EXTENSION.to_owned())];
                converted
                    .wanted
                    .set_metadata(std::collections::HashMap::from(metadata));
                converted.with_wanted_type(DataType::FixedSizeBinary(16))
            }
            _ => converted,
        })
    }

    fn lists(
        &self,
        name: &str,
        values: &[&Value],
        expected: Option<FieldRef>,
    ) -> Option<Converted> {
        let lists = all(values, |value| {
            if let Value::List(items) = value {
                Some(&**items)
            } else {
                None
            }
        })?;
        let items: Vec<&Value> = lists.iter().flatten().copied().flatten().collect();
        let items = self.values("element", &items, expected.and_then(item_type))?;
        let offsets =
            OffsetBuffer::from_lengths(lists.iter().map(|items| items.map_or(0, <[Value]>::len)));
        let nulls = nulls_unless(lists.len(), |row| lists[row].is_some());
        let array = ListArray::try_new(items.field.into(), offsets, items.array, nulls).ok()?;
        Some(Converted::new(name, array).with_wanted_type(DataType::List(items.wanted.into())))
    }

    /// Converts maps to an array of the map type `expected`. Unlike a struct, each has its own keys.
    fn maps(&self, name: &str, values: &[&Value], expected: FieldRef) -> Option<Converted> {
        let maps = all(values, as_row)?;
        let entries = || maps.iter().flatten().flat_map(|map| &map.fields);
        let keys = StringViewArray::from_iter_values(entries().map(|(key, _)| key));
        let items: Vec<&Value> = entries().map(|(_, value)| value).collect();
        let items = self.values("value", &items, member_type(expected.clone(), None))?;
        let fields = vec![Field::new("key", DataType::Utf8View, false), items.field];
        let entries =
            StructArray::try_new(fields.into(), vec![Arc::new(keys), items.array], None).ok()?;
        let entry = Field::new("entries", entries.data_type().clone(), false);
        let lengths = maps.iter().map(|map| map.map_or(0, |map| map.fields.len()));
        let offsets = OffsetBuffer::from_lengths(lengths);
        let nulls = nulls_unless(maps.len(), |row| maps[row].is_some());
        let array = MapArray::try_new(entry.into(), offsets, entries, nulls, false).ok()?;
        Some(Converted::new(name, array).with_wanted_type(expected.data_type().clone()))
    }

    /// Returns the expected type of a column, if that is known.
    fn expected_type(&self, name: &str) -> Option<FieldRef> {
        let (_, field) = self.columns.iter().find(|(other, _)| other == name)?;
        field.clone()
    }

    /// Converts each field that any of the rows has. A missing row is null in each field. `expected`
    /// returns the expected type of a field.
    fn fields(
        &self,
        rows: &[Option<&Row>],
        expected: &dyn Fn(&str) -> Option<FieldRef>,
    ) -> Result<Vec<Converted>> {
        let mut positions = HashMap::default();
        let mut fields: Vec<(&str, Vec<&Value>)> = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            for (name, value) in row.iter().flat_map(|row| &row.fields) {
                let position = *positions.entry(name).or_insert_with(|| {
                    fields.push((name, vec![&Value::Null; rows.len()]));
                    fields.len() - 1
                });
                fields[position].1[index] = value;
            }
        }
        fields
            .iter()
            .map(|(name, values)| {
                self.values(name, values, expected(name))
                    .ok_or_else(|| mixed_types(name))
            })
            .collect()
    }

    fn structs(
        &self,
        name: &str,
        values: &[&Value],
        expected: Option<FieldRef>,
    ) -> Option<Converted> {
        let rows = all(values, as_row)?;
        let expected = |name: &str| member_type(expected.clone()?, Some(name));
        let fields = self.fields(&rows, &expected).ok()?;
        let wanted = DataType::Struct(
            fields
                .iter()
                .map(|converted| converted.wanted.clone())
                .collect(),
        );
        let (fields, arrays): (Vec<_>, Vec<_>) = fields
            .into_iter()
            .map(|converted| (converted.field, converted.array))
            .unzip();
        let nulls = nulls_unless(rows.len(), |row| rows[row].is_some());
        let array =
            StructArray::try_new_with_length(fields.into(), arrays, nulls, rows.len()).ok()?;
        Some(Converted::new(name, array).with_wanted_type(wanted))
    }

    /// Converts values. Returns `None` if no one type holds all of them. The `expected` type decides
    /// what the values cannot: for example, a map or a struct, and a double or a decimal.
    fn values(
        &self,
        name: &str,
        values: &[&Value],
        expected: Option<FieldRef>,
    ) -> Option<Converted> {
        let has_stored_forms = values.iter().any(|value| value.stored_form().is_some());
        // The user's schema decides the type, and gets the values with all of their digits.
        if (!self.has_schema || has_stored_forms)
            && let Some(expected) = &expected
            && let Some(array) = to_expected(values, expected, self.has_fixed_types)
        {
            let field = Field::clone(expected).with_name(name).with_nullable(true);
            return Some(Converted {
                array,
                wanted: field.clone(),
                field,
            });
        }
        if has_stored_forms {
            let unwrap = |value: &Value| match stored_items(value) {
                Some(items) => Value::List(items.clone()),
                None => decoded(value),
            };
            let values: Vec<Value> = values.iter().copied().map(unwrap).collect();
            return self.values(name, &values.iter().collect::<Vec<_>>(), expected);
        }
        match values.iter().copied().find(|value| **value != Value::Null) {
            None | Some(Value::Null | Value::Verbatim(_)) => {
                Some(Converted::new(name, NullArray::new(values.len())))
            }
            Some(Value::Bool(_)) => {
                let booleans = all(values, |value| {
                    if let Value::Bool(boolean) = value {
                        Some(*boolean)
                    } else {
                        None
                    }
                })?;
                Some(Converted::new(name, BooleanArray::from(booleans)))
            }
            Some(Value::Number(_) | Value::Float(_) | Value::Text(_, _, TextType::Number)) => {
                self.numbers(name, values)
            }
            Some(Value::Text(_, _, text_type)) => {
                let mut converted = Self::texts(name, values, *text_type)?;
                if *text_type == TextType::TimeOfDay
                    && let Some(expected) = expected.filter(|field| field.data_type().is_temporal())
                {
                    // The metadata says whether the times are in UTC.
                    converted.wanted.set_metadata(expected.metadata().clone());
                }
                Some(converted)
            }
            Some(Value::Time(_, zone)) => {
                let micros = all(values, |value| match value {
                    Value::Time(time, other) if other == zone => Some(time.as_micros()),
                    _ => None,
                })?;
                Some(self.times(name, micros.into(), *zone))
            }
            Some(Value::Duration(_)) => {
                let texts = all(values, |value| {
                    matches!(value, Value::Duration(_)).then(|| value.text())
                })?;
                Some(Converted::new(name, StringViewArray::from_iter(texts)))
            }
            Some(Value::List(_)) => self.lists(name, values, expected),
            Some(Value::Map(_)) => match expected {
                Some(map) if matches!(map.data_type(), DataType::Map(..)) => {
                    self.maps(name, values, map)
                }
                _ => self.structs(name, values, expected),
            },
        }
    }

    fn column(&self, name: &str, column: Column, len: usize) -> Result<Converted> {
        let expected = self.expected_type(name);
        let is_plain = !expected.as_deref().is_some_and(is_hidden_by_values);
        Ok(match column {
            Column::Text(texts, locale) if is_plain => Converted::text(name, texts, locale),
            Column::Integers(integers) if is_plain => Converted::new(name, integers),
            Column::Floats(floats) if is_plain => Converted::new(name, floats),
            Column::Booleans(booleans) if is_plain => Converted::new(name, booleans),
            Column::Times(micros, zone) => self.times(name, micros, zone),
            Column::Arrow(column) if !self.has_schema || column.locale == Locale::default() => {
                let field = column
                    .field
                    .as_ref()
                    .clone()
                    .with_name(name)
                    .with_nullable(true);
                Converted {
                    array: column.array,
                    wanted: field.clone(),
                    field,
                }
            }
            _ => {
                let values: Vec<Value> = (0..len).map(|row| column.verbatim(row)).collect();
                self.values(name, &values.iter().collect::<Vec<_>>(), expected)
                    .ok_or_else(|| mixed_types(name))?
            }
        })
    }

    /// Builds a record batch of the columns. Unless the sink casts it to the user's schema, the
    /// batch is cast here, to the columns' wanted types or to the expected types.
    fn batch(&self, columns: Vec<Converted>, len: usize) -> Result<RecordBatch> {
        let mut wanted = Schema::new(
            columns
                .iter()
                .map(|converted| converted.wanted.clone())
                .collect::<Vec<_>>(),
        );
        let (fields, arrays): (Vec<_>, Vec<_>) = columns
            .into_iter()
            .map(|converted| (converted.field, converted.array))
            .unzip();
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        let batch = RecordBatch::try_new_with_options(Schema::new(fields).into(), arrays, &options)
            .map_err(Error::failed)?;
        if self.has_schema {
            return Ok(batch);
        }
        if self.has_fixed_types || len == 0 {
            let expected = self.with_expected_types(&wanted)?;
            // Fail if the cast would change the meaning of values, as from text to numbers.
            check_kinds(&batch, &wanted, &expected)?;
            wanted = expected;
        }
        cast(&batch, wanted)
    }

    /// Returns a schema that has the columns of `found` that were not expected, followed by the
    /// expected columns. Fails for an unexpected column unless `allows_other_columns` is set.
    fn with_expected_types(&self, found: &Schema) -> Result<Schema> {
        let is_expected = |name: &String| self.columns.iter().any(|(other, _)| other == name);
        let expected = |(name, field): &(String, Option<FieldRef>)| {
            let field = field
                .as_ref()
                .map_or(Field::new("", DataType::Null, true), |field| {
                    Field::clone(field)
                });
            field.with_name(name).with_nullable(true)
        };
        let mut fields = Vec::new();
        for field in found
            .fields()
            .iter()
            .filter(|field| !is_expected(field.name()))
        {
            if !self.allows_other_columns {
                let cause = format!(
                    "cannot write a record as Parquet: it has a field `{}` that the input's first rows lack",
                    field.name()
                );
                return Err(Error::failed(cause).help("state a `schema`, or `select` the fields"));
            }
            fields.push(Field::clone(field));
        }
        fields.extend(self.columns.iter().map(expected));
        Ok(Schema::new(fields))
    }

    /// Converts rows of one `RowBatch` whose fields are all in columns. The batch must have no
    /// `records`, which hold each row as a map.
    fn selection(&self, rows: &Selection<'_>) -> Result<RecordBatch> {
        let columns = rows
            .batch
            .columns
            .iter()
            .map(|(name, column)| self.column(name, rows.pick(column), rows.len()));
        self.batch(columns.collect::<Result<_>>()?, rows.len())
    }
}

fn mixed_types(name: &str) -> Error {
    Error::failed(format_args!(
        "cannot write a record as Parquet: `{name}` has values of different types"
    ))
    .help("give the values one type in a `compute`, for example with `string(…)`")
}

/// Infers Arrow fields from the first rows of an input without a schema. A field that is always
/// null becomes text.
pub(crate) fn fields_of_sample(rows: &[Row]) -> Option<Fields> {
    let target = ArrowTarget {
        is_for_sample: true,
        ..ArrowTarget::default()
    };
    let columns = target
        .fields(&rows.iter().map(Some).collect::<Vec<_>>(), &|_| None)
        .ok()?;
    let with_type = |Converted { wanted, .. }| match wanted.data_type() {
        DataType::Null => wanted.with_data_type(DataType::Utf8View),
        _ => wanted,
    };
    (!columns.is_empty()).then(|| columns.into_iter().map(with_type).collect())
}

/// Converts rows to one record batch.
pub(crate) fn to_record_batch(rows: &[TableRow], target: &ArrowTarget) -> Result<RecordBatch> {
    if rows.is_empty() {
        return target.batch(Vec::new(), 0);
    }
    let has_records = Selection::runs(rows).any(|rows| rows.batch.records.is_some());
    if !has_records {
        let batches: Vec<RecordBatch> = Selection::runs(rows)
            .map(|rows| target.selection(&rows))
            .collect::<Result<_>>()?;
        let schema = batches[0].schema();
        if batches.iter().all(|batch| batch.schema() == schema) {
            return arrow_select::concat::concat_batches(&schema, &batches).map_err(Error::failed);
        }
    }
    let whole: Vec<Row> = rows
        .iter()
        .map(|row| row.batch().verbatim_row(row.index()))
        .collect();
    let columns = target.fields(&whole.iter().map(Some).collect::<Vec<_>>(), &|name| {
        target.expected_type(name)
    })?;
    target.batch(columns, rows.len())
}
