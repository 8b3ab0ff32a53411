//! Converts record batches to another schema. The conversion fails with a `Misfit` if a value does
//! not fit its new column, or needs more rounding than `Rounding` allows.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::builder::{BinaryViewBuilder, FixedSizeBinaryBuilder, StringViewBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, BooleanArray, Float32Array, Float64Array, ListArray, MapArray, NullArray,
    PrimitiveArray, RecordBatch, RecordBatchOptions, StringViewArray, StructArray, new_empty_array,
    new_null_array, types,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field, FieldRef, Fields, SchemaRef, TimeUnit};

use super::fit::{Cell, Fitter, Rounding};
use super::scalar::scalars;
use super::{Misfit, RowDecoder, key_and_value, serialize};
use crate::Locale;

/// The key of a text field's metadata that holds a [`Locale`] as JSON. The locale says how the
/// field's text writes numbers and times, such as with a decimal comma.
const LOCALE_KEY: &str = "panewise:locale";

/// Converts a batch to a schema whose text and binary columns are `Utf8View` and `BinaryView`.
/// Columns are matched by name, and a column that the batch lacks is null. If the batch is a slice
/// of a larger one, the result's text and binary columns keep no bytes of the rows outside the
/// slice.
pub fn cast_batch(
    batch: &RecordBatch,
    schema: &SchemaRef,
    rounding: Rounding,
) -> Result<RecordBatch, Misfit> {
    let rows = StructArray::from(batch.clone());
    let columns = Caster { rounding }.fields(&rows, schema.fields(), None)?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)
        .map_err(Misfit::of_library)
}

/// Converts arrays. In its methods, `outer` marks the rows in which an enclosing struct is null.
/// The values in those rows do not matter.
struct Caster {
    rounding: Rounding,
}

/// Returns whether any row is null in `nulls` but not in `outer`.
fn has_own_nulls(nulls: Option<&NullBuffer>, outer: Option<&NullBuffer>) -> bool {
    let count = |nulls: Option<&NullBuffer>| nulls.map_or(0, NullBuffer::null_count);
    count(NullBuffer::union(nulls, outer).as_ref()) > count(outer)
}

/// Returns offsets that start at zero, and the range of the elements that they cover.
fn rebased(offsets: &OffsetBuffer<i32>) -> (OffsetBuffer<i32>, Range<usize>) {
    let range = offsets[0] as usize..offsets[offsets.len() - 1] as usize;
    (OffsetBuffer::from_lengths(offsets.lengths()), range)
}

impl Caster {
    /// Converts an array whose field is `from` to the type of the field `to`.
    fn array(
        &self,
        array: &dyn Array,
        from: &Field,
        to: &Field,
        outer: Option<&NullBuffer>,
    ) -> Result<ArrayRef, Misfit> {
        let nulls = NullBuffer::union(array.logical_nulls().as_ref(), outer);
        // If the target list or map is not nullable, a null becomes an empty list or map.
        let list_nulls = nulls.clone().filter(|_| to.is_nullable());
        let converted: ArrayRef = match (array.data_type(), to.data_type()) {
            // Only a column that has no values, or only structs without fields, has this type.
            (_, DataType::Null) => Arc::new(NullArray::new(array.len())),
            (DataType::Null, other) => {
                return self.array(&new_null_array(other, array.len()), to, to, outer);
            }
            (DataType::Dictionary(..), _) => {
                let dictionary = array.as_any_dictionary();
                let values = arrow_select::take::take(dictionary.values(), dictionary.keys(), None);
                return self.array(&values.map_err(Misfit::of_library)?, from, to, outer);
            }
            (DataType::Struct(_), DataType::Struct(fields)) => {
                let columns = self.fields(array.as_struct(), fields, nulls.as_ref())?;
                let rows =
                    StructArray::try_new_with_length(fields.clone(), columns, nulls, array.len());
                Arc::new(rows.map_err(Misfit::of_library)?)
            }
            (DataType::List(from), DataType::List(to)) => {
                let list = array.as_list::<i32>();
                let (offsets, range) = rebased(list.offsets());
                let elements = list.values().slice(range.start, range.len());
                let elements = self.array(&elements, from, to, None)?;
                let list = ListArray::try_new(Arc::clone(to), offsets, elements, list_nulls);
                Arc::new(list.map_err(Misfit::of_library)?)
            }
            (DataType::Map(from, _), DataType::Map(to, _)) => {
                self.map(array.as_map(), from, to, list_nulls)?
            }
            (DataType::Struct(_), DataType::Map(entry, _)) => {
                self.struct_to_map(array.as_struct(), nulls.as_ref(), entry, list_nulls)?
            }
            _ => self.values(array, from, to, nulls.as_ref())?,
        };
        if !to.is_nullable() && has_own_nulls(converted.logical_nulls().as_ref(), outer) {
            return Err(Misfit::missing());
        }
        Ok(converted)
    }

    /// Converts the columns of a struct array to the fields `to`, matching them by name.
    fn fields(
        &self,
        rows: &StructArray,
        to: &Fields,
        outer: Option<&NullBuffer>,
    ) -> Result<Vec<ArrayRef>, Misfit> {
        for (index, (field, column)) in rows.fields().iter().zip(rows.columns()).enumerate() {
            let nulls = NullBuffer::union(column.logical_nulls().as_ref(), outer);
            let has_values = nulls.map_or(0, |nulls| nulls.null_count()) < rows.len();
            if has_values && to.find(field.name()).is_none() {
                return Err(Misfit::no_column(field.name()));
            }
            if rows
                .fields()
                .find(field.name())
                .is_some_and(|(first, _)| first < index)
            {
                return Err(Misfit::new("is the name of two columns").within(field.name()));
            }
        }
        let columns = to.iter().map(|to| {
            let column = match rows.fields().find(to.name()) {
                Some((index, from)) => self.array(rows.column(index), from, to, outer),
                None => self.array(&NullArray::new(rows.len()), to, to, outer),
            };
            column.map_err(|misfit| misfit.within(to.name()))
        });
        columns.collect()
    }

    fn map(
        &self,
        map: &MapArray,
        from: &Field,
        to: &FieldRef,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef, Misfit> {
        let (from_key, from_value) = key_and_value(from).ok_or_else(not_a_map)?;
        let (to_key, to_value) = key_and_value(to).ok_or_else(not_a_map)?;
        let (offsets, range) = rebased(map.offsets());
        let entries = map.entries().slice(range.start, range.len());
        let keys = self.array(entries.column(0), from_key, to_key, None)?;
        let values = self.array(entries.column(1), from_value, to_value, None)?;
        new_map(to, offsets, keys, values, nulls)
    }

    /// Converts structs to maps, with one entry for each field that is not null.
    fn struct_to_map(
        &self,
        rows: &StructArray,
        outer: Option<&NullBuffer>,
        entry: &FieldRef,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef, Misfit> {
        let (key, value) = key_and_value(entry).ok_or_else(not_a_map)?;
        let mut columns = vec![];
        let mut absences = vec![];
        for (field, column) in rows.fields().iter().zip(rows.columns()) {
            let absent = NullBuffer::union(column.logical_nulls().as_ref(), outer);
            let column = self.array(column, field, value, absent.as_ref());
            columns.push(column.map_err(|misfit| misfit.within(field.name()))?);
            absences.push(absent);
        }
        let mut entries = Vec::new();
        let mut lengths = Vec::new();
        for row in 0..rows.len() {
            let start = entries.len();
            for (column, absent) in absences.iter().enumerate() {
                if absent.as_ref().is_none_or(|absent| absent.is_valid(row)) {
                    entries.push((column, row));
                }
            }
            lengths.push(entries.len() - start);
        }
        let names = entries
            .iter()
            .map(|&(column, _)| rows.fields()[column].name());
        let name_field = Field::new("key", DataType::Utf8View, false);
        let keys = self.array(
            &StringViewArray::from_iter_values(names),
            &name_field,
            key,
            None,
        )?;
        let columns: Vec<&dyn Array> = columns.iter().map(AsRef::as_ref).collect();
        let values = if entries.is_empty() {
            new_empty_array(value.data_type())
        } else {
            arrow_select::interleave::interleave(&columns, &entries).map_err(Misfit::of_library)?
        };
        new_map(
            entry,
            OffsetBuffer::from_lengths(lengths),
            keys,
            values,
            nulls,
        )
    }

    /// Converts an array value by value, except in the rows that are null in `nulls`.
    fn values(
        &self,
        array: &dyn Array,
        from: &Field,
        to: &Field,
        nulls: Option<&NullBuffer>,
    ) -> Result<ArrayRef, Misfit> {
        if array.data_type() == to.data_type() {
            return Ok(match array.data_type() {
                DataType::Utf8View => Arc::new(array.as_string_view().gc()),
                DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
                _ => array.slice(0, array.len()),
            });
        }
        let is_valid = |row: usize| nulls.is_none_or(|nulls| nulls.is_valid(row));
        // `scalar` returns the value in a row. A list, a map or a struct has no such function.
        let Some(scalar) = scalars(array, from).filter(|_| !to.data_type().is_nested()) else {
            return through_serde(array, from, to, is_valid);
        };
        let locale = from
            .metadata()
            .get(LOCALE_KEY)
            .map(|json| serde_json::from_str(json));
        // A `Fitter` converts one value to a `Cell`, which is the value in the form that its column
        // stores.
        let fitter = Fitter {
            column: to,
            locale: locale
                .unwrap_or(Ok(Locale::default()))
                .map_err(Misfit::of_library)?,
            rounding: self.rounding,
        };
        let mut cells = Vec::with_capacity(array.len());
        for row in 0..array.len() {
            cells.push(if is_valid(row) {
                fitter.fit(scalar(row))?
            } else {
                Cell::Null
            });
        }
        build(&cells, to.data_type())
    }
}

fn not_a_map() -> Misfit {
    Misfit::new("is a map whose entries are not keys and values")
}

fn new_map(
    entry: &FieldRef,
    offsets: OffsetBuffer<i32>,
    keys: ArrayRef,
    values: ArrayRef,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, Misfit> {
    let DataType::Struct(fields) = entry.data_type() else {
        return Err(not_a_map());
    };
    let map = StructArray::try_new(fields.clone(), vec![keys, values], None)
        .and_then(|entries| MapArray::try_new(Arc::clone(entry), offsets, entries, nulls, false));
    Ok(Arc::new(map.map_err(Misfit::of_library)?))
}

/// Converts between types of different structure, such as from a list to a struct. Each value is
/// deserialized, and then serialized to the target type by the rules for Rust values.
fn through_serde(
    array: &dyn Array,
    from: &Field,
    to: &Field,
    is_valid: impl Fn(usize) -> bool,
) -> Result<ArrayRef, Misfit> {
    let column = (from.name(), array.slice(0, array.len()));
    let batch = RecordBatch::try_from_iter([column]).map_err(Misfit::of_library)?;
    let decoder = RowDecoder::new(&batch).map_err(Misfit::of_library)?;
    let mut values = vec![serde_value::Value::Unit; array.len()];
    for row in (0..array.len()).filter(|&row| is_valid(row)) {
        (values[row],) = decoder.decode(row).map_err(Misfit::of_library)?;
    }
    serialize::to_array(values, &to.clone().with_nullable(true))
}

/// Builds an array from cells that `Fitter` has converted to the array's type.
fn build(cells: &[Cell<'_>], data_type: &DataType) -> Result<ArrayRef, Misfit> {
    /// Iterates over the contents of the cells, which are null unless they are of this variant.
    macro_rules! contents {
        ($variant:path, $content:ident => $value:expr) => {
            cells.iter().map(|cell| match cell {
                $variant($content) => Some($value),
                _ => None,
            })
        };
    }
    macro_rules! integers {
        ($type:ident, $native:ty) => {{
            let values = contents!(Cell::Integer, number => *number as $native);
            let array = PrimitiveArray::<types::$type>::from_iter(values);
            Arc::new(array.with_data_type(data_type.clone()))
        }};
    }
    Ok(match data_type {
        DataType::Boolean => Arc::new(BooleanArray::from_iter(contents!(Cell::Bool, is => *is))),
        DataType::Float32 => Arc::new(Float32Array::from_iter(
            contents!(Cell::Float, float => *float as f32),
        )),
        DataType::Float64 => Arc::new(Float64Array::from_iter(
            contents!(Cell::Float, float => *float),
        )),
        DataType::Utf8View => {
            let mut builder = StringViewBuilder::with_capacity(cells.len());
            builder.extend(contents!(Cell::Text, text => text));
            Arc::new(builder.finish())
        }
        DataType::BinaryView => {
            let mut builder = BinaryViewBuilder::with_capacity(cells.len());
            builder.extend(contents!(Cell::Bytes, bytes => &**bytes));
            Arc::new(builder.finish())
        }
        &DataType::FixedSizeBinary(length) => {
            let mut builder = FixedSizeBinaryBuilder::new(length);
            for bytes in contents!(Cell::Bytes, bytes => bytes) {
                match bytes {
                    Some(bytes) => builder.append_value(bytes).map_err(Misfit::of_library)?,
                    None => builder.append_null(),
                }
            }
            Arc::new(builder.finish())
        }
        DataType::Int8 => integers!(Int8Type, i8),
        DataType::Int16 => integers!(Int16Type, i16),
        DataType::Int32 => integers!(Int32Type, i32),
        DataType::Int64 => integers!(Int64Type, i64),
        DataType::UInt8 => integers!(UInt8Type, u8),
        DataType::UInt16 => integers!(UInt16Type, u16),
        DataType::UInt32 => integers!(UInt32Type, u32),
        DataType::UInt64 => integers!(UInt64Type, u64),
        DataType::Decimal128(..) => integers!(Decimal128Type, i128),
        DataType::Date32 => integers!(Date32Type, i32),
        DataType::Time32(TimeUnit::Millisecond) => integers!(Time32MillisecondType, i32),
        DataType::Time64(TimeUnit::Microsecond) => integers!(Time64MicrosecondType, i64),
        DataType::Time64(TimeUnit::Nanosecond) => integers!(Time64NanosecondType, i64),
        DataType::Timestamp(TimeUnit::Millisecond, _) => integers!(TimestampMillisecondType, i64),
        DataType::Timestamp(TimeUnit::Microsecond, _) => integers!(TimestampMicrosecondType, i64),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => integers!(TimestampNanosecondType, i64),
        // No value fits any other type, so all the cells are null.
        other => new_null_array(other, cells.len()),
    })
}
