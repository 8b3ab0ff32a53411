//! Converts the field values of a job file (a pipeline written in YAML) to Arrow types that the
//! values alone do not show. For example, a 32-bit float and a JSON column look like any other
//! float and map once they have passed through a join. The [expected type](crate::field_types) of
//! the column tells them apart.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, Decimal128Array, FixedSizeBinaryArray, Float32Array, Float64Array, StringViewArray,
    new_null_array,
};
use arrow_schema::{DataType, Field};

use super::from_arrow::JSON_EXTENSION;
use crate::field_types::{Double, has_quotients, is_interval};
use crate::record::to_json;
use crate::value::{StoredForm, Value, interval};
use panewise::io::TextType;

/// The least magnitude from which a double cannot hold any fraction.
const MIN_WITHOUT_FRACTION: f64 = (1_u64 << (f64::MANTISSA_DIGITS - 1)) as f64;

/// The least mantissa of a number that is taken for an inexact quotient. Its 20 digits are more
/// than a double has.
const MIN_QUOTIENT_MANTISSA: i128 = 10_i128.pow(19);

/// The least mantissa that has as many digits as a double.
const MIN_DOUBLE_MANTISSA: i128 = 10_i128.pow(f64::DIGITS - 1);

/// Converts each value that is not null. Returns `None` as soon as `convert` does.
pub(super) fn all<'a, T>(
    values: &[&'a Value],
    convert: impl Fn(&'a Value) -> Option<T>,
) -> Option<Vec<Option<T>>> {
    let converted = values.iter().map(|value| match value {
        Value::Null => Some(None),
        _ => convert(value).map(Some),
    });
    converted.collect()
}

/// Returns whether plain text or floats may stand for values of this type, which is JSON or a
/// 32-bit float.
pub(super) fn is_hidden_by_values(field: &Field) -> bool {
    *field.data_type() == DataType::Float32 || field.extension_type_name() == Some(JSON_EXTENSION)
}

/// Converts values to the `expected` type. Returns `None` if a value does not fit, or if the values
/// show their type themselves. `is_fixed` says that the column cannot get any other type.
pub(super) fn to_expected(values: &[&Value], expected: &Field, is_fixed: bool) -> Option<ArrayRef> {
    match expected.data_type() {
        DataType::Float32 => Some(Arc::new(Float32Array::from(all(values, exact_float32)?))),
        DataType::Float64 => {
            let convert = match Double::of(expected)? {
                Double::Declared => exact_float,
                Double::FromDeclared => nearest_float,
                Double::Quotient => float_with_rounded_fraction,
                Double::Computed if is_fixed => float_with_rounded_fraction,
                Double::Computed | Double::Inferred => return None,
            };
            Some(Arc::new(Float64Array::from(all(values, convert)?)))
        }
        &DataType::Decimal128(digits, scale) if is_fixed && has_quotients(expected) => {
            let mantissas = all(values, |value| mantissa_at(value, scale.try_into().ok()?))?;
            let decimals = Decimal128Array::from(mantissas);
            let decimals = decimals.with_precision_and_scale(digits, scale).ok()?;
            decimals.validate_decimal_precision(digits).ok()?;
            Some(Arc::new(decimals))
        }
        _ if expected.extension_type_name() == Some(JSON_EXTENSION) => {
            let texts = all(values, json_text)?;
            Some(Arc::new(StringViewArray::from_iter(texts)))
        }
        &DataType::FixedSizeBinary(size) if is_interval(expected) => {
            let bytes = all(values, interval::to_bytes)?.into_iter();
            Some(Arc::new(
                FixedSizeBinaryArray::try_from_sparse_iter_with_size(bytes, size).ok()?,
            ))
        }
        temporal if temporal.is_temporal() && values.iter().all(|value| **value == Value::Null) => {
            Some(new_null_array(temporal, values.len()))
        }
        _ => None,
    }
}

/// Returns the digits of a number that is rounded to `scale` decimals. A number that is shorter
/// than a quotient is rounded only if it keeps as many digits as a double has.
fn mantissa_at(value: &Value, scale: u32) -> Option<i128> {
    let number = value.number().ok()?;
    let rounded = number.round_dp(scale);
    if rounded != number
        && number.mantissa().abs() < MIN_QUOTIENT_MANTISSA
        && rounded.mantissa().abs() < MIN_DOUBLE_MANTISSA
    {
        return None;
    }
    let factor = 10_i128.checked_pow(scale.checked_sub(rounded.scale())?)?;
    rounded.mantissa().checked_mul(factor)
}

fn json_text(value: &Value) -> Option<String> {
    if let Some(StoredForm::Json(text, _)) = value.stored_form() {
        return Some(text.to_string());
    }
    to_json(value).ok()
}

/// Returns the 32-bit float that prints as a number.
fn exact_float32(value: &Value) -> Option<f32> {
    let wide = exact_float(value)?;
    let narrow: f32 = wide.to_string().parse().ok()?;
    (wide.is_nan() || narrow.to_string().parse() == Ok(wide)).then_some(narrow)
}

/// Returns the float that a number is, or that prints as that number.
pub(super) fn exact_float(value: &Value) -> Option<f64> {
    match value {
        Value::Float(bits) => Some(f64::from_bits(*bits)),
        Value::Number(number) => value
            .float()
            .ok()
            .filter(|&float| Value::from(float).number() == Ok(*number)),
        _ => None,
    }
}

/// Returns the float that is nearest to a number.
fn nearest_float(value: &Value) -> Option<f64> {
    match value {
        Value::Float(bits) => Some(f64::from_bits(*bits)),
        Value::Number(_) | Value::Text(_, _, TextType::Number) => value.float().ok(),
        _ => None,
    }
}

/// Returns the float that is nearest to a number, unless that is inexact and too large to
/// have a fraction.
fn float_with_rounded_fraction(value: &Value) -> Option<f64> {
    let nearest = nearest_float(value).filter(|float| float.abs() < MIN_WITHOUT_FRACTION);
    nearest.or_else(|| exact_float(value))
}
