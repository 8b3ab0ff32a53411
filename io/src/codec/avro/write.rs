//! Converts a value to the Avro type that a schema gives it. A value that the type cannot hold is
//! an error, whose text says where in the record the value is.
//!
//! The value is a `Datum`, which is any serde value held in memory. Its text comes with a
//! `TextType`, which is the data type that the input declared, such as a date, and with the input's
//! *locale*: its decimal separator, its order of day and month, and its time zone. A *job file*,
//! which the errors mention, is a pipeline written in YAML.

use std::borrow::Cow;

use apache_avro::schema::RecordSchema;
use apache_avro::types::Value;
use apache_avro::{Schema, Uuid};
use num_bigint::{BigInt, Sign};
use serde_json::Value as Json;

use super::schema::{DecimalType, ParsedSchema, field_default, is_named_after, is_uuid, type_name};
use super::time::TimeType;
use crate::datum::Datum;
use crate::exact_number::{ExactNumber, exact_float};
use crate::local_text::number_text;
use crate::text_type::TextType;

/// The deepest nesting of a field's default value. A recursive schema could otherwise expand a
/// default without end.
const MAX_DEFAULT_DEPTH: usize = 32;

type Converted = Result<Value, String>;

/// Converts a value to `schema`, which is a part of `parsed`.
pub(super) fn convert(parsed: &ParsedSchema, schema: &Schema, datum: &Datum) -> Converted {
    let schema = parsed.resolve(schema);
    match (schema, datum) {
        (Schema::Union(union), _) => convert_union(parsed, union.variants(), datum),
        (_, Datum::Variant(name, Some(content))) => match schema {
            // A record of these two fields is how `apache_avro` writes a variant with content.
            Schema::Record(record) if record.lookup.keys().eq(["type", "value"]) => {
                let tag = Datum::Variant(name, None);
                let entries = [("type".into(), &tag), ("value".into(), &**content)];
                convert_record(parsed, record, &entries)
            }
            _ if is_named_after(name, schema) => convert(parsed, schema, content),
            _ => Err(format!("the schema has no type `{name}` here")),
        },
        (Schema::Record(record), Datum::Struct(..) | Datum::Map(_)) => {
            convert_record(parsed, record, &entries(datum)?)
        }
        (Schema::Map(map), Datum::Struct(..) | Datum::Map(_)) => {
            let entries = entries(datum)?.into_iter().map(|(key, value)| {
                let value = convert(parsed, &map.types, value).map_err(within(&key))?;
                Ok((key.into_owned(), value))
            });
            entries.collect::<Result<_, _>>().map(Value::Map)
        }
        (Schema::Array(array), Datum::List(items)) => {
            let items = items.iter().map(|it| convert(parsed, &array.items, it));
            items.collect::<Result<_, _>>().map(Value::Array)
        }
        _ => convert_scalar(schema, datum).map_err(|cause| {
            let json = serde_json::to_string(datum).unwrap_or_default();
            let shown = scalar_text(datum).unwrap_or(json.into());
            format!("`{shown:.64}` {cause}")
        }),
    }
}

/// Returns a function that adds the name of a field to an error.
fn within(name: &str) -> impl Fn(String) -> String {
    move |error| format!("in `{name}`: {error}")
}

/// Returns the fields of a struct, or the entries of a map.
fn entries(datum: &Datum) -> Result<Vec<(Cow<'_, str>, &Datum)>, String> {
    match datum {
        Datum::Struct(_, fields) => Ok(fields.iter().map(|(k, v)| (Cow::from(*k), v)).collect()),
        Datum::Map(entries) => entries
            .iter()
            .map(|(key, value)| Ok((scalar_text(key).ok_or("a key is not text")?, value)))
            .collect(),
        _ => Ok(Vec::new()),
    }
}

fn convert_record(
    parsed: &ParsedSchema,
    record: &RecordSchema,
    entries: &[(Cow<'_, str>, &Datum)],
) -> Converted {
    let mut given = vec![None; record.fields.len()];
    for (name, datum) in entries {
        let Some(&position) = record.lookup.get(&**name) else {
            return Err(format!("the schema has no field `{name}`"));
        };
        if given[position].replace(*datum).is_some() {
            return Err(format!("there are two values for `{name}`"));
        }
    }
    let mut values = Vec::with_capacity(given.len());
    for (field, datum) in record.fields.iter().zip(given) {
        let name = &field.name;
        let value = match (datum, field_default(field)) {
            (Some(datum), _) => convert(parsed, &field.schema, datum).map_err(within(name))?,
            (None, Some(default)) => default_value(parsed, &field.schema, default, 0)?,
            (None, None) => convert(parsed, &field.schema, &Datum::Null)
                .map_err(|_| format!("there is no value for `{name}`, which has no default"))?,
        };
        values.push((name.clone(), value));
    }
    Ok(Value::Record(values))
}

/// Converts a field's default value from the JSON that the schema has for it.
pub(super) fn default_value(
    parsed: &ParsedSchema,
    schema: &Schema,
    default: &Json,
    depth: usize,
) -> Converted {
    if depth > MAX_DEFAULT_DEPTH {
        return Err("it is nested too deeply".into());
    }
    let nested = |schema, default| default_value(parsed, schema, default, depth + 1);
    let schema = parsed.resolve(schema);
    match (schema, default) {
        (Schema::Union(union), _) => (0..)
            .zip(union.variants())
            .find_map(|(index, it)| Some(Value::Union(index, nested(it, default).ok()?.into())))
            .ok_or_else(|| format!("no branch of the union holds `{default}`")),
        (Schema::Array(array), Json::Array(items)) => {
            let items = items.iter().map(|item| nested(&array.items, item));
            items.collect::<Result<_, _>>().map(Value::Array)
        }
        (Schema::Map(map), Json::Object(entries)) => entries
            .iter()
            .map(|(key, value)| Ok((key.clone(), nested(&map.types, value)?)))
            .collect::<Result<_, _>>()
            .map(Value::Map),
        (Schema::Record(record), Json::Object(entries)) => {
            let values = record.fields.iter().map(|field| {
                let value = entries.get(&field.name).or(field_default(field));
                let value = nested(&field.schema, value.unwrap_or(&Json::Null))?;
                Ok((field.name.clone(), value))
            });
            values.collect::<Result<_, _>>().map(Value::Record)
        }
        // Each character stands for one byte.
        (Schema::Bytes | Schema::Fixed(_) | Schema::Decimal(_), Json::String(text)) => {
            let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
            let bytes = bytes.map_err(|_| format!("`{text}` has a character above U+00FF"))?;
            convert(parsed, schema, &Datum::Bytes(bytes))
        }
        _ => convert(
            parsed,
            schema,
            &Datum::of(default).map_err(|it| it.to_string())?,
        ),
    }
}

/// How well the type of a union's branch suits a value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The branch has the value's own type.
    Same,
    /// The branch holds the same kind of value, as a `double` does for an integer.
    Similar,
    /// The value would have to be converted, as from text to a number.
    Other,
}

fn fit(schema: &Schema, datum: &Datum) -> Fit {
    use Schema::{BigDecimal, Double, Enum, Fixed, Float, Int, Long};

    let is_decimal = DecimalType::of(schema).is_some() || matches!(schema, BigDecimal);
    let is_number = is_decimal || matches!(schema, Int | Long | Float | Double);
    let time_type = TimeType::of(schema).map(|time_type| time_type.text_type);
    match (datum, schema) {
        (Datum::Null, Schema::Null)
        | (Datum::Bool(_), Schema::Boolean)
        | (Datum::Integer(_), Int | Long)
        | (Datum::Float(_), Float)
        | (Datum::Double(_), Double)
        | (Datum::Text(_, TextType::Plain, _), Schema::String)
        | (Datum::Text(_, TextType::Bytes, _) | Datum::Bytes(_), Schema::Bytes | Fixed(_))
        | (Datum::List(_), Schema::Array(_))
        | (Datum::Variant(_, None), Enum(_)) => Fit::Same,
        (Datum::Text(_, TextType::Number, _), _) if is_decimal => Fit::Same,
        (Datum::Text(_, TextType::Uuid, _), _) if is_uuid(schema) => Fit::Same,
        (Datum::Text(_, text_type, _), _) if Some(*text_type) == time_type => Fit::Same,
        (Datum::Struct(name, _), Schema::Record(_)) if is_named_after(name, schema) => Fit::Same,
        (Datum::Integer(_) | Datum::Float(_) | Datum::Double(_), _) if is_number => Fit::Similar,
        (Datum::Text(_, TextType::Number, _), _) if is_number => Fit::Similar,
        (Datum::Text(..) | Datum::Variant(_, None), Schema::String) => Fit::Similar,
        _ => Fit::Other,
    }
}

/// Converts a value to a branch of a union. The variant of a Rust enum goes to the branch of the
/// same name, if there is one. Any other value goes to the branch that suits it best.
fn convert_union(parsed: &ParsedSchema, branches: &[Schema], datum: &Datum) -> Converted {
    let mut branches: Vec<_> = (0..)
        .zip(branches.iter().map(|branch| parsed.resolve(branch)))
        .collect();
    let mut datum = datum;
    if let Datum::Variant(name, content) = datum
        && let Some(&named) = branches.iter().find(|(_, it)| is_named_after(name, it))
        && (content.is_some() || matches!(named, (_, Schema::Null)))
    {
        datum = content.as_deref().unwrap_or(&Datum::Null);
        branches = vec![named];
    }
    branches.sort_by_key(|(_, branch)| fit(branch, datum));
    if branches.iter().any(|(_, it)| fit(it, datum) != Fit::Other) {
        branches.retain(|(_, branch)| fit(branch, datum) != Fit::Other);
    } else if matches!(datum, Datum::Text(text, ..) if text.is_empty()) {
        // Empty text is how a CSV file shows a missing value.
        datum = &Datum::Null;
    } else if branches.len() > 1 && !matches!(datum, Datum::Null) {
        branches.retain(|(_, branch)| !matches!(branch, Schema::Null));
    }
    let mut errors = Vec::new();
    for (index, branch) in branches {
        match convert(parsed, branch, datum) {
            Ok(value) => return Ok(Value::Union(index, value.into())),
            Err(error) => errors.push(error),
        }
    }
    Err(errors.join(", and "))
}

/// Returns the text of a number, of text, or of a variant without content.
fn scalar_text(datum: &Datum) -> Option<Cow<'_, str>> {
    Some(match datum {
        Datum::Integer(integer) => integer.to_string().into(),
        Datum::Float(float) => float.to_string().into(),
        Datum::Double(float) => float.to_string().into(),
        Datum::Text(text, ..) => text.into(),
        Datum::Variant(name, None) => (*name).into(),
        _ => return None,
    })
}

/// Converts a value to an Avro type that is not a record, a map, an array or a union. An error is a
/// phrase such as "is not a UUID", in front of which the caller puts the value.
fn convert_scalar(schema: &Schema, datum: &Datum) -> Converted {
    let name = type_name(schema);
    let mismatch = || format!("cannot be written as `{name}`");
    let text = || scalar_text(datum).ok_or_else(mismatch);
    // `number` gives the value's text with a decimal point and without thousands separators, and
    // `exact` parses that text without rounding.
    let number = || match datum {
        Datum::Text(text, _, locale) => Ok(number_text(text, *locale)?),
        _ => text(),
    };
    let exact = || ExactNumber::parse(&number()?).ok_or_else(mismatch);

    if let Some(time_type) = TimeType::of(schema) {
        let count = match datum {
            Datum::Integer(count) => i64::try_from(*count).map_err(|_| mismatch())?,
            Datum::Text(text, _, locale) => time_type
                .parse(text, locale.times)
                .map_err(|cause| format!("{}: {cause}", mismatch()))?,
            _ => return Err(mismatch()),
        };
        return (time_type.value)(count).ok_or_else(mismatch);
    }
    // A decimal or a UUID is given as a number or as text, or else as the bytes that Avro stores.
    let logical_bytes = match (DecimalType::of(schema), scalar_text(datum)) {
        (Some(decimal), Some(_)) => Some(decimal_bytes(schema, decimal, &exact()?)?),
        (_, Some(text)) if is_uuid(schema) => {
            let uuid = Uuid::parse_str(text.trim()).map_err(|_| "is not a UUID")?;
            Some(uuid.as_bytes().to_vec())
        }
        _ => None,
    };
    let bytes = || {
        logical_bytes
            .or_else(|| datum.to_bytes())
            .ok_or_else(mismatch)
    };

    match (schema, datum) {
        (Schema::Null, Datum::Null) => Ok(Value::Null),
        (Schema::Boolean, Datum::Bool(boolean)) => Ok(Value::Boolean(*boolean)),
        (Schema::Boolean, Datum::Text(text, ..)) => match &*text.trim().to_ascii_lowercase() {
            "true" | "t" | "yes" | "1" => Ok(Value::Boolean(true)),
            "false" | "f" | "no" | "0" => Ok(Value::Boolean(false)),
            _ => Err(mismatch()),
        },
        (Schema::Int | Schema::Long, _) => {
            let integer = match datum {
                Datum::Integer(integer) => Some(*integer),
                _ => {
                    let digits = exact()?.to_integer_text(0);
                    digits.ok_or("is not a whole number")?.parse().ok()
                }
            };
            let value = integer.and_then(|integer| match schema {
                Schema::Int => integer.try_into().ok().map(Value::Int),
                _ => integer.try_into().ok().map(Value::Long),
            });
            value.ok_or_else(|| match schema {
                Schema::Int => "is too large for an `int`".into(),
                _ => "is too large for a `long`".into(),
            })
        }
        (Schema::Float, Datum::Float(float)) => Ok(Value::Float(*float)),
        (Schema::Float, Datum::Double(double)) => narrow(*double),
        (Schema::Float, _) => narrow(to_double(&number()?)?),
        (Schema::Double, Datum::Double(double)) => Ok(Value::Double(*double)),
        (Schema::Double, _) => to_double(&number()?).map(Value::Double),
        (Schema::BigDecimal, _) => match number()?.trim().parse() {
            Ok(number) => Ok(Value::BigDecimal(number)),
            Err(_) => Err(mismatch()),
        },
        (Schema::String, Datum::Bytes(bytes)) => match String::from_utf8(bytes.clone()) {
            Ok(text) => Ok(Value::String(text)),
            Err(_) => Err(mismatch()),
        },
        (Schema::String, _) => Ok(Value::String(text()?.into_owned())),
        (Schema::Enum(symbols), _) => {
            let symbol = text()?;
            let found = (0..).zip(&symbols.symbols).find(|(_, it)| **it == symbol);
            let (index, _) = found.ok_or_else(|| {
                format!("{}: the schema has no symbol `{symbol:.64}`", mismatch())
            })?;
            Ok(Value::Enum(index, symbol.into_owned()))
        }
        (Schema::Bytes, _) => bytes().map(Value::Bytes),
        (Schema::Decimal(_), _) => {
            // A decimal needs at least one byte.
            let unscaled = BigInt::from_signed_bytes_be(&bytes()?);
            Ok(Value::Decimal(unscaled.to_signed_bytes_be().into()))
        }
        (Schema::Uuid, _) => Uuid::from_slice(&bytes()?)
            .map(Value::Uuid)
            .map_err(|_| mismatch()),
        (Schema::Fixed(fixed), _) => match bytes()? {
            bytes if bytes.len() == fixed.size => Ok(Value::Fixed(fixed.size, bytes)),
            _ => Err(format!("does not fit the {} bytes of `{name}`", fixed.size)),
        },
        (Schema::Array(_) | Schema::Map(_) | Schema::Record(_), Datum::Text(..)) => Err(format!(
            "is text, and {}; a job file reads JSON text with `parseJson(FIELD)`",
            mismatch()
        )),
        _ => Err(mismatch()),
    }
}

/// Parses a number as a `double`. Fails if the `double` would not print as the same number, because
/// digits would be lost.
fn to_double(number: &str) -> Result<f64, String> {
    match (exact_float(number), ExactNumber::parse(number)) {
        (Some(double), _) => Ok(double),
        (None, Some(_)) => Err(
            "has more digits than a float holds; write it to a decimal, or \
                                round it with `double(…)` in a job file"
                .into(),
        ),
        // The text may be `NaN` or `inf`.
        (None, None) => {
            let double = number
                .trim()
                .parse()
                .ok()
                .filter(|it: &f64| !it.is_finite());
            double.ok_or_else(|| "is not a number".into())
        }
    }
}

/// Rounds a `double` to the nearest `float`, unless the result would be infinite or zero.
fn narrow(double: f64) -> Converted {
    let float = double as f32;
    if float.is_finite() != double.is_finite() || (float == 0.0) != (double == 0.0) {
        return Err("is out of range for a `float`".into());
    }
    Ok(Value::Float(float))
}

/// Returns a decimal's digits as a two's-complement integer, which is padded to fill a `fixed`.
fn decimal_bytes(
    schema: &Schema,
    DecimalType { precision, scale }: DecimalType,
    number: &ExactNumber,
) -> Result<Vec<u8>, String> {
    if number.digits_after_point() > scale {
        return Err(format!(
            "has more decimals than decimal({precision}, {scale}) holds; round it first"
        ));
    }
    let unscaled = Some(number)
        .filter(|number| number.digits_before_point() <= precision - scale)
        .and_then(|number| number.to_integer_text(scale)?.parse::<BigInt>().ok())
        .ok_or_else(|| format!("is too large for decimal({precision}, {scale})"))?;
    let bytes = unscaled.to_signed_bytes_be();
    let Schema::Fixed(fixed) = schema else {
        return Ok(bytes);
    };
    let sign = if unscaled.sign() == Sign::Minus {
        0xff
    } else {
        0
    };
    Ok([vec![sign; fixed.size.saturating_sub(bytes.len())], bytes].concat())
}
