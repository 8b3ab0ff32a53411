//! The Arrow types that the fields of a job file (a pipeline written in YAML) are expected to have,
//! before any row is read.
//!
//! The types have no effect on how a field's value is computed. They determine the columns of a
//! Parquet output that has no rows, or whose files must all have the same schema. In this file a
//! *type* is an Arrow data type. It is held as an Arrow `Field`, whose name is ignored.

use std::collections::HashMap;

use arrow_schema::{DataType, Field, FieldRef, Fields, TimeUnit};

/// The most digits of a decimal column.
pub(crate) const DECIMAL_DIGITS: u8 = 38;
/// The scale (the number of digits after the point) of a number that is converted from text, whose
/// real scale is not known before the job runs.
pub(crate) const DEFAULT_SCALE: i8 = 18;

/// What a source knows about the types of its fields.
#[derive(Clone, Default)]
pub(crate) enum SourceTypes {
    #[default]
    Unknown,
    /// Every field is text.
    Text,
    /// The source has just these fields.
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    Listed(Fields),
}

impl SourceTypes {
    /// Returns the type of the field `name`, if that is known.
    pub(crate) fn of(&self, name: &str) -> Option<FieldRef> {
        match self {
            Self::Unknown => None,
            Self::Text => Some(typed(DataType::Utf8View)),
            Self::Listed(fields) => fields.find(name).map(|(_, field)| field.clone()),
        }
    }
}

/// Wraps a data type in an unnamed, nullable field.
pub(crate) fn typed(data_type: DataType) -> FieldRef {
    Field::new("", data_type, true).into()
}

/// Returns the type of a UTC timestamp in microseconds.
pub(crate) fn instant() -> FieldRef {
    typed(DataType::Timestamp(
        TimeUnit::Microsecond,
        Some("UTC".into()),
    ))
}

/// Returns the type of a computed fraction that may have any number of digits. The metadata lets
/// the Parquet sink round such a fraction to the nearest `f64`.
pub(crate) fn nearest_double() -> FieldRef {
    let metadata = HashMap::from([("panewise:nearest_float".to_owned(), String::new())]);
    Field::new("", DataType::Float64, true)
        .with_metadata(metadata)
        .into()
}

pub(crate) fn decimal(scale: i8) -> FieldRef {
    typed(DataType::Decimal128(
        DECIMAL_DIGITS,
        scale.min(DECIMAL_DIGITS as i8),
    ))
}

/// Returns the scale that values of a type have when they are used as numbers, or `None` if they
/// are floats or cannot be numbers.
pub(crate) fn scale_of(field: &Field) -> Option<i8> {
    match field.data_type() {
        DataType::Decimal128(_, scale) => Some(*scale),
        DataType::Utf8View => Some(DEFAULT_SCALE),
        other => other.is_integer().then_some(0),
    }
}

/// Returns the type of a number that is computed from values of the given types. `scale` computes
/// the result's scale from the scales of the operands.
pub(crate) fn number_from(a: &Field, b: &Field, scale: impl Fn(i8, i8) -> i8) -> Option<FieldRef> {
    let is_float = |field: &Field| field.data_type().is_floating();
    if a.data_type().is_integer() && b.data_type().is_integer() {
        return Some(typed(DataType::Int64));
    }
    match (scale_of(a), scale_of(b)) {
        (Some(a), Some(b)) => Some(decimal(scale(a, b))),
        (a_scale, b_scale) => {
            let are_numbers =
                (a_scale.is_some() || is_float(a)) && (b_scale.is_some() || is_float(b));
            are_numbers.then(nearest_double)
        }
    }
}

/// Returns a type that can hold the values of both `a` and `b`, if there is one.
pub(crate) fn common_type(a: FieldRef, b: FieldRef) -> Option<FieldRef> {
    match (a.data_type(), b.data_type()) {
        (DataType::Null, _) => Some(b),
        (DataType::Float64, DataType::Float64) => Some(nearest_double()),
        (a_type, b_type) if a_type == b_type || b_type.is_null() => Some(a),
        (a_type, b_type) if a_type.is_numeric() && b_type.is_numeric() => {
            number_from(&a, &b, i8::max)
        }
        _ => None,
    }
}

/// Returns the type of a list's items.
pub(crate) fn item_type(list: FieldRef) -> Option<FieldRef> {
    match list.data_type() {
        DataType::List(item) => Some(nullable(item)),
        _ => None,
    }
}

/// Returns the type of `container[key]`. `name` is the key, if the key is a constant.
pub(crate) fn member_type(container: FieldRef, name: Option<&str>) -> Option<FieldRef> {
    match container.data_type() {
        DataType::Struct(fields) => Some(nullable(fields.find(name?)?.1)),
        DataType::Map(entry, _) => match entry.data_type() {
            DataType::Struct(key_and_value) => Some(nullable(key_and_value.last()?)),
            _ => None,
        },
        _ => item_type(container),
    }
}

fn nullable(field: &Field) -> FieldRef {
    field.clone().with_nullable(true).into()
}
