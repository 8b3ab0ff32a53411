//! The mapping between Parquet's types and Arrow's, where it differs from that of the `parquet`
//! crate.

use std::sync::Arc;

use arrow_schema::extension::EXTENSION_TYPE_NAME_KEY;
use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use parquet::arrow::{ArrowSchemaConverter, parquet_to_arrow_schema};
use parquet::basic::{ConvertedType, LogicalType, Type as Physical};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor, Type, TypePtr};

/// The deepest nesting that a schema may have.
pub(super) const MAX_NESTING: usize = 64;

/// The name of Arrow's extension type for UUIDs, which are stored as 16 bytes.
pub(super) const UUID: &str = "arrow.uuid";

/// The name of Arrow's extension type for text that holds JSON.
pub(super) const JSON: &str = "arrow.json";

/// The name of the extension type for Parquet's `INTERVAL`. Its 12 bytes are the months, the days
/// and the milliseconds, each as an unsigned little-endian integer.
pub(super) const INTERVAL: &str = "parquet.interval";

/// The metadata key by which the `parquet` crate's writer knows that times of day are in UTC.
const TIME_IN_UTC: &str = "adjusted_to_utc";

/// Returns the Arrow schema in which a file's rows are read. The result depends only on the Parquet
/// schema, and not on any Arrow schema that the file's writer has stored.
pub(super) fn to_arrow(schema: &SchemaDescriptor) -> Result<Schema> {
    let columns = schema.columns();
    if columns
        .iter()
        .any(|column| column.path().parts().len() > MAX_NESTING)
    {
        let cause = format!("its schema is nested more than {MAX_NESTING} deep");
        return Err(ParquetError::General(cause));
    }
    let mut columns = columns.iter();
    let mut convert = |field: &Field| match columns.next() {
        Some(column) => leaf_to_arrow(field, column),
        None => field.clone(),
    };
    let plain = parquet_to_arrow_schema(schema, None)?;
    let fields = plain.fields().iter();
    let fields = fields.map(|field| map_arrow_leaves(field, &mut convert));
    Ok(Schema::new(fields.collect::<Vec<_>>()))
}

fn leaf_to_arrow(field: &Field, column: &ColumnDescriptor) -> Field {
    let data_type = match field.data_type() {
        DataType::Utf8 => DataType::Utf8View,
        DataType::Binary if column.converted_type() == ConvertedType::ENUM => DataType::Utf8View,
        DataType::Binary => DataType::BinaryView,
        DataType::Interval(_) => DataType::FixedSizeBinary(12),
        // Nanoseconds would overflow outside the years 1677 to 2262.
        DataType::Timestamp(..) if column.physical_type() == Physical::INT96 => {
            DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
        }
        other => other.clone(),
    };
    let field = field.clone().with_data_type(data_type);
    if column.logical_type_ref() == Some(&LogicalType::Uuid) {
        with_extension(field, UUID)
    } else if column.converted_type() == ConvertedType::JSON {
        with_extension(field, JSON)
    } else if column.converted_type() == ConvertedType::INTERVAL {
        with_extension(field, INTERVAL)
    } else if matches!(column.logical_type_ref(), Some(LogicalType::Time(time)) if time.is_adjusted_to_u_t_c)
    {
        in_utc(field)
    } else {
        field
    }
}

/// Marks a field of times of day as being in UTC.
pub(super) fn in_utc(field: Field) -> Field {
    field.with_metadata([(TIME_IN_UTC.to_owned(), String::new())])
}

pub(super) fn is_in_utc(field: &Field) -> bool {
    field.metadata().contains_key(TIME_IN_UTC)
}

pub(super) fn with_extension(mut field: Field, name: &str) -> Field {
    let metadata = field.metadata_mut();
    metadata.insert(EXTENSION_TYPE_NAME_KEY.to_owned(), name.to_owned());
    field
}

/// Replaces each leaf field (one that is not a struct, a list or a map) with the result of
/// `convert`. The leaves are visited in the order of Parquet's columns.
pub(super) fn map_arrow_leaves(
    field: &Field,
    convert: &mut impl FnMut(&Field) -> Field,
) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            let fields = fields.iter().map(|field| map_arrow_leaves(field, convert));
            DataType::Struct(fields.collect())
        }
        DataType::List(element) => DataType::List(map_arrow_leaves(element, convert)),
        DataType::Map(entry, is_sorted) => {
            DataType::Map(map_arrow_leaves(entry, convert), *is_sorted)
        }
        _ => return Arc::new(convert(field)),
    };
    Arc::new(field.clone().with_data_type(data_type))
}

/// Returns the schema with its `INTERVAL` columns as plain bytes, or `None` if it has no such
/// column. The `parquet` crate would drop an interval's months.
pub(super) fn with_raw_intervals(schema: &SchemaDescriptor) -> Result<Option<TypePtr>> {
    let is_interval =
        |leaf: &Type| leaf.get_basic_info().converted_type() == ConvertedType::INTERVAL;
    let mut columns = schema.columns().iter();
    if !columns.any(|column| is_interval(column.self_type())) {
        return Ok(None);
    }
    let root = map_parquet_leaves(&schema.root_schema_ptr(), &mut |leaf| {
        if !is_interval(leaf) {
            return Ok(leaf.clone());
        }
        Type::primitive_type_builder(leaf.name(), Physical::FIXED_LEN_BYTE_ARRAY)
            .with_repetition(leaf.get_basic_info().repetition())
            .with_length(12)
            .build()
    });
    root.map(Some)
}

/// Returns the Parquet schema for an Arrow schema, with its UUID, JSON and interval columns
/// annotated.
pub(super) fn from_arrow(schema: &Schema) -> Result<TypePtr> {
    let mut extensions = Vec::new();
    for field in schema.fields() {
        map_arrow_leaves(field, &mut |leaf| {
            extensions.push(leaf.extension_type_name().map(str::to_owned));
            leaf.clone()
        });
    }
    let mut extensions = extensions.into_iter();
    let plain = ArrowSchemaConverter::new()
        .schema_root("row")
        .convert(schema)?;
    map_parquet_leaves(plain.root_schema(), &mut |leaf| {
        let builder = Type::primitive_type_builder(leaf.name(), leaf.get_physical_type())
            .with_repetition(leaf.get_basic_info().repetition());
        match extensions.next().flatten().as_deref() {
            Some(UUID) => builder
                .with_logical_type(Some(LogicalType::Uuid))
                .with_length(16)
                .build(),
            Some(JSON) => builder.with_logical_type(Some(LogicalType::Json)).build(),
            Some(INTERVAL) => builder
                .with_converted_type(ConvertedType::INTERVAL)
                .with_length(12)
                .build(),
            _ => Ok(leaf.clone()),
        }
    })
}

/// Converts a schema to one that the `parquet` crate's Arrow writer can write, and keeps its
/// logical types. That writer chooses the number of bytes in a decimal itself, so decimals that are
/// stored as bytes get the writer's physical type. Fails for `INT96` and `INTERVAL` columns.
pub(super) fn writable(root: &Type) -> Result<TypePtr> {
    map_parquet_leaves(root, &mut |leaf| {
        let info = leaf.get_basic_info();
        match (leaf.get_physical_type(), info.converted_type()) {
            (Physical::INT96, _) | (_, ConvertedType::INTERVAL) => Err(ParquetError::General(
                format!("the type of `{}` cannot be written", leaf.name()),
            )),
            (Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY, ConvertedType::DECIMAL) => {
                let (digits, scale) = (leaf.get_precision(), leaf.get_scale());
                let decimal = DataType::Decimal128(digits.try_into()?, scale.try_into()?);
                let schema = Schema::new(vec![Field::new(leaf.name(), decimal, false)]);
                let chosen = ArrowSchemaConverter::new().convert(&schema)?.column(0);
                Type::primitive_type_builder(leaf.name(), chosen.physical_type())
                    .with_repetition(info.repetition())
                    .with_logical_type(chosen.logical_type_ref().cloned())
                    .with_length(chosen.type_length())
                    .with_precision(digits)
                    .with_scale(scale)
                    .with_id(info.has_id().then(|| info.id()))
                    .build()
            }
            _ => Ok(leaf.clone()),
        }
    })
}

/// Replaces each primitive column of a Parquet type with the result of `convert`, in order.
fn map_parquet_leaves(
    node: &Type,
    convert: &mut impl FnMut(&Type) -> Result<Type>,
) -> Result<TypePtr> {
    let Type::GroupType { basic_info, fields } = node else {
        return convert(node).map(Arc::new);
    };
    let fields = fields
        .iter()
        .map(|field| map_parquet_leaves(field, convert));
    Ok(Arc::new(Type::GroupType {
        basic_info: basic_info.clone(),
        fields: fields.collect::<Result<_>>()?,
    }))
}
