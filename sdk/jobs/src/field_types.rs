//! The Arrow types that the fields of a job file (a pipeline written in YAML) are expected to have,
//! before any row is read.
//!
//! The types have no effect on how a field's value is computed. They determine the columns of a
//! Parquet output that has no rows, or whose files must all have the same schema. In this file a
//! *type* is an Arrow data type. It is held as an Arrow `Field`, which has a name only if it comes
//! from an input.

use std::collections::HashMap;

use arrow_schema::{DataType, Field, FieldRef, Fields, TimeUnit};
use rust_decimal::Decimal;

/// The most digits of a decimal column.
pub(crate) const DECIMAL_DIGITS: u8 = 38;
/// The scale (the number of digits after the point) of a number that is converted from text, whose
/// real scale is not known before the job runs.
pub(crate) const DEFAULT_SCALE: i8 = 18;

/// The metadata key that tells types with one data type apart.
const MARK_KEY: &str = "panewise:mark";
/// The mark of a field of a source that has only text, such as CSV.
const UNTYPED_TEXT: &str = "untyped";
/// The mark of a computed duration, which is written as text.
const DURATION: &str = "duration";
/// The mark of a decimal that is written in a formula.
const LITERAL: &str = "literal";
/// The mark of a decimal column that also has quotients or other computed doubles.
const WITH_QUOTIENTS: &str = "with_quotients";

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
            Self::Text => Some(marked(DataType::Utf8View, UNTYPED_TEXT)),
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

/// Returns the type of a computed duration.
pub(crate) fn duration() -> FieldRef {
    marked(DataType::Utf8View, DURATION)
}

/// Returns whether a type is Parquet's `INTERVAL`.
pub(crate) fn is_interval(field: &Field) -> bool {
    field.extension_type_name() == Some("parquet.interval")
}

/// Returns whether the values of a type act as durations.
pub(crate) fn is_duration(field: &Field) -> bool {
    has_mark(field, DURATION) || is_interval(field)
}

/// Returns whether a type is that of a date, with or without a time of day.
pub(crate) fn is_date_or_timestamp(field: &Field) -> bool {
    matches!(
        field.data_type(),
        DataType::Date32 | DataType::Timestamp(..)
    )
}

fn marked(data_type: DataType, mark: &str) -> FieldRef {
    let metadata = HashMap::from([(MARK_KEY.to_owned(), mark.to_owned())]);
    Field::new("", data_type, true)
        .with_metadata(metadata)
        .into()
}

fn has_mark(field: &Field, mark: &str) -> bool {
    field
        .metadata()
        .get(MARK_KEY)
        .is_some_and(|own| own == mark)
}

/// Returns whether a type is that of a field of a source that has only text, such as CSV.
pub(crate) fn is_untyped_text(field: &Field) -> bool {
    has_mark(field, UNTYPED_TEXT)
}

/// The reason why a type is a double (`Float64`). Arithmetic is exact, so a result may have more
/// digits than a double, and the reason decides whether a Parquet output may round that result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Double {
    /// The input's schema or the function `double` says so. No value is rounded.
    Declared,
    /// A literal, a sample of the input, or only some of the values suggest so. Another value may
    /// have more digits, and no value is rounded.
    Inferred,
    /// The value is computed from a declared double, and always becomes the nearest double.
    FromDeclared,
    /// The value is any other quotient, whose fraction is rounded.
    Quotient,
    /// The value is computed from an inferred double. A single file keeps all of its digits. A
    /// folder, which needs a type in advance, rounds its fraction.
    Computed,
}

impl Double {
    fn mark(self) -> &'static str {
        match self {
            Self::Declared => "declared",
            Self::Inferred => "inferred",
            Self::FromDeclared => "from_declared",
            Self::Quotient => "quotient",
            Self::Computed => "computed",
        }
    }

    pub(crate) fn field(self) -> FieldRef {
        marked(DataType::Float64, self.mark())
    }

    /// Returns the reason for a floating-point type, or `None` for any other type.
    pub(crate) fn of(field: &Field) -> Option<Self> {
        let mut reasons = [
            Self::Inferred,
            Self::FromDeclared,
            Self::Quotient,
            Self::Computed,
        ]
        .into_iter();
        let reason = reasons.find(|reason| has_mark(field, reason.mark()));
        let is_float = field.data_type().is_floating();
        is_float.then_some(reason.unwrap_or(Self::Declared))
    }

    /// Returns the reason for a fraction that is computed from operands of these types.
    pub(crate) fn computed_from(a: &Field, b: &Field) -> Self {
        let reasons = [Self::of(a), Self::of(b)];
        let has = |reason| reasons.contains(&Some(reason));
        if has(Self::Declared) || has(Self::FromDeclared) {
            Self::FromDeclared
        } else if has(Self::Quotient) {
            Self::Quotient
        } else {
            Self::Computed
        }
    }

    fn is_computed(self) -> bool {
        !matches!(self, Self::Declared | Self::Inferred)
    }
}

/// Returns whether a type is a decimal whose values may have more digits than a double has.
fn is_long_decimal(field: &Field) -> bool {
    let is_long = matches!(field.data_type(), DataType::Decimal128(digits, _) if u32::from(*digits) > f64::DIGITS);
    is_long && !has_mark(field, LITERAL)
}

/// Returns whether a type is a decimal of which some values are quotients, which must be rounded.
pub(crate) fn has_quotients(field: &Field) -> bool {
    has_mark(field, WITH_QUOTIENTS)
}

/// Returns the type of a decimal that [has quotients](has_quotients), and values of `a` and `b`.
fn with_quotients(a: &Field, b: &Field) -> FieldRef {
    let scales = [a, b].into_iter().filter_map(scale_of);
    let field = decimal(scales.fold(DEFAULT_SCALE, i8::max));
    marked(field.data_type().clone(), WITH_QUOTIENTS)
}

/// Returns the type of a decimal that is written in a formula.
pub(crate) fn literal(number: Decimal) -> FieldRef {
    let field = decimal(number.scale() as i8);
    if number.mantissa().unsigned_abs() >= 10_u128.pow(f64::DIGITS) {
        return field;
    }
    marked(field.data_type().clone(), LITERAL)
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
        (Some(_), Some(_)) if has_quotients(a) || has_quotients(b) => Some(with_quotients(a, b)),
        (Some(a), Some(b)) => Some(decimal(scale(a, b))),
        (a_scale, b_scale) => {
            let are_numbers =
                (a_scale.is_some() || is_float(a)) && (b_scale.is_some() || is_float(b));
            are_numbers.then(|| Double::computed_from(a, b).field())
        }
    }
}

/// Returns a type that can hold the values of both `a` and `b`, if there is one.
pub(crate) fn common_type(a: FieldRef, b: FieldRef) -> Option<FieldRef> {
    match (a.data_type(), b.data_type()) {
        (DataType::Null, _) => Some(b),
        (_, DataType::Null) => Some(a),
        (DataType::Decimal128(..), DataType::Decimal128(..)) if a.metadata() != b.metadata() => {
            common_number(&a, &b)
        }
        // Times of day are in UTC only if those of both types are, which the metadata says.
        (time @ (DataType::Time32(_) | DataType::Time64(_)), other)
            if time == other && a.metadata() != b.metadata() =>
        {
            Some(typed(time.clone()))
        }
        (a_type, b_type) if a_type == b_type && Double::of(&a) == Double::of(&b) => Some(a),
        _ if is_duration(&a) && is_duration(&b) => Some(if is_interval(&a) { a } else { b }),
        (a_type, b_type) if a_type.is_numeric() && b_type.is_numeric() => common_number(&a, &b),
        _ => None,
    }
}

/// Returns the [`common_type`] of two numeric types that differ.
fn common_number(a: &Field, b: &Field) -> Option<FieldRef> {
    let either = |test: fn(&Field) -> bool| test(a) || test(b);
    let is_computed =
        either(|field| has_quotients(field) || Double::of(field).is_some_and(Double::is_computed));
    if is_computed && either(is_long_decimal) {
        Some(with_quotients(a, b))
    } else if is_computed {
        Some(Double::Computed.field())
    } else if either(|field| field.data_type().is_floating()) {
        // Some of these values only pass through, and must not be rounded.
        Some(Double::Inferred.field())
    } else {
        number_from(a, b, i8::max)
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
