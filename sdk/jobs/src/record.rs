//! Wrappers that serialize and deserialize a row as an ordinary map from field names to values, for
//! sources and sinks.
//!
//! The serde form of a bare [`Row`] or [`Value`] is different, and is meant for checkpoints.

use std::fmt;

use panewise::io::{DeclaredValue, LocalText, Locale, TextType, TypedText};
use rust_decimal::Decimal;
use serde::de::{Deserialize, Deserializer, EnumAccess, MapAccess, SeqAccess, Visitor};
use serde::ser::{Error as _, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::value::Value;
use crate::value::row::Row;
use crate::verbatim::decoded;

/// The way to serialize a decimal number that has digits after its point, or that does not fit in
/// an `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decimals {
    /// As text that has all of the digits, which suits CSV and SQL.
    Text,
    /// As a JSON number that has all of the digits. Only `serde_json` supports this.
    Json,
    /// As an `f64` if converting the `f64` back gives the same number, and otherwise as text.
    Float,
}

/// A row that serde reads and writes as a map from field names to values, in any format.
#[derive(Clone, Debug)]
pub struct Record {
    /// The row.
    pub row: Row,
    /// The way to serialize the row's decimal numbers.
    pub decimals: Decimals,
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize_row(&self.row, self.decimals.into(), serializer)
    }
}

/// A row for a sink that converts each value to the type that the destination's schema gives its
/// column, as PostgreSQL and Avro do.
///
/// Text is serialized as [`LocalText`], with the locale of its input (the decimal separator, the
/// order of day and month, and the time zone). A decimal is serialized as text that is marked with
/// `TextType::Number`.
#[cfg(any(feature = "avro", feature = "postgres"))]
#[derive(Clone)]
pub(crate) struct TypedRecord<R = Row>(pub(crate) R);

#[cfg(any(feature = "avro", feature = "postgres"))]
impl<R: std::borrow::Borrow<Row>> Serialize for TypedRecord<R> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let style = OutputStyle {
            decimals: Decimals::Text,
            is_typed_record: true,
        };
        serialize_row(self.0.borrow(), style, serializer)
    }
}

/// The settings for serializing the values of a row.
#[derive(Clone, Copy)]
pub(crate) struct OutputStyle {
    decimals: Decimals,
    /// Whether the row is a `TypedRecord`.
    is_typed_record: bool,
}

impl From<Decimals> for OutputStyle {
    fn from(decimals: Decimals) -> Self {
        Self {
            decimals,
            is_typed_record: false,
        }
    }
}

/// A value that serializes as just its content, without the variant names that a checkpoint stores.
pub(crate) struct OutputValue<'a> {
    pub(crate) value: &'a Value,
    pub(crate) style: OutputStyle,
}

fn serialize_row<S: Serializer>(
    row: &Row,
    style: OutputStyle,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let entries = row
        .fields
        .iter()
        .map(|(name, value)| (name, OutputValue { value, style }));
    serializer.collect_map(entries)
}

fn serialize_number<S: Serializer>(
    number: Decimal,
    style: OutputStyle,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    if number.scale() == 0
        && let Ok(integer) = i64::try_from(number.mantissa())
    {
        return serializer.serialize_i64(integer);
    }
    let text = number.to_string();
    if style.decimals == Decimals::Float
        && let Ok(float) = text.parse::<f64>()
        && Value::from(float).number() == Ok(number)
    {
        return serializer.serialize_f64(float);
    }
    serialize_text(&text, TextType::Number, style, serializer)
}

/// Serializes text together with its `TextType`, which says whether the text stands for a number, a
/// date or the like. For JSON, the text of a number is written without quotes.
fn serialize_text<S: Serializer>(
    text: &str,
    text_type: TextType,
    style: OutputStyle,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    if text_type == TextType::Number && style.decimals == Decimals::Json {
        return serde_json::from_str::<&RawValue>(text)
            .map_err(S::Error::custom)?
            .serialize(serializer);
    }
    TypedText(text, text_type).serialize(serializer)
}

impl Serialize for OutputValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { value, style } = *self;
        match value {
            Value::Null => serializer.serialize_none(),
            Value::Bool(boolean) => serializer.serialize_bool(*boolean),
            Value::Number(number) => serialize_number(*number, style, serializer),
            Value::Float(bits) => {
                let float = f64::from_bits(*bits);
                if style.decimals == Decimals::Json && !float.is_finite() {
                    return Err(S::Error::custom(format_args!(
                        "the number {float} is not finite; filter it out, or write it as text \
                         with `string(…)`"
                    )));
                }
                serializer.serialize_f64(float)
            }
            Value::Text(text, locale, text_type) if style.is_typed_record => {
                LocalText(text, *text_type, *locale).serialize(serializer)
            }
            Value::Text(text, _, text_type) => serialize_text(text, *text_type, style, serializer),
            Value::Duration(_) => serializer.serialize_str(&value.text()),
            Value::Time(time, _) => time.serialize(serializer),
            Value::List(items) => {
                serializer.collect_seq(items.iter().map(|value| OutputValue { value, style }))
            }
            Value::Map(row) => serialize_row(row, style, serializer),
            Value::Verbatim(_) => {
                let value = &decoded(value);
                OutputValue { value, style }.serialize(serializer)
            }
        }
    }
}

/// Returns a value as JSON text.
pub(crate) fn to_json(value: &Value) -> serde_json::Result<String> {
    serde_json::to_string(&OutputValue {
        value,
        style: Decimals::Json.into(),
    })
}

/// A value of any type that is read from a self-describing format, such as JSON.
struct InputValue(Value);

struct InputValueVisitor;

/// Defines visitor methods. Each line has a method, its argument and the [`Value`] that it gives.
macro_rules! visit_methods {
    ($($method:ident($($value:ident: $type:ty)?) => $result:expr;)*) => {$(
        fn $method<E>(self $(, $value: $type)?) -> Result<InputValue, E> {
            Ok(InputValue($result))
        }
    )*};
}

impl<'de> Visitor<'de> for InputValueVisitor {
    type Value = InputValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    visit_methods! {
        visit_unit() => Value::Null;
        visit_none() => Value::Null;
        visit_bool(value: bool) => value.into();
        visit_i64(value: i64) => value.into();
        visit_u64(value: u64) => value.into();
        // Going through text keeps 0.1 from becoming 0.10000000149011612.
        visit_f32(value: f32) => value.to_string().parse().unwrap_or(f64::NAN).into();
        visit_f64(value: f64) => value.into();
        visit_str(value: &str) => value.into();
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<InputValue, E> {
        let numbers = bytes.iter().map(|&byte| u64::from(byte).into());
        Ok(InputValue(Value::List(numbers.collect())))
    }

    // A source passes a value that serde cannot represent, such as a date or a very long number, as
    // an enum that holds the value's text and its type.
    fn visit_enum<A: EnumAccess<'de>>(self, declared: A) -> Result<InputValue, A::Error> {
        let typed =
            |text: String, text_type| Value::Text(text.into(), Locale::default(), text_type);
        Ok(InputValue(match DeclaredValue::from_enum(declared)? {
            DeclaredValue::Text(text, text_type) => typed(text, text_type),
            DeclaredValue::JsonNumber(text) => crate::json::number_of(&text),
        }))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<InputValue, D::Error> {
        value.deserialize_any(self)
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<InputValue, D::Error> {
        InputValue::deserialize(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<InputValue, A::Error> {
        let mut values = Vec::new();
        while let Some(InputValue(value)) = items.next_element()? {
            values.push(value);
        }
        Ok(InputValue(Value::List(values.into())))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<InputValue, A::Error> {
        let row = RowVisitor.visit_map(fields)?;
        Ok(InputValue(row.into()))
    }
}

impl<'de> Deserialize<'de> for InputValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // This name tells Panewise's own deserializers that the visitor accepts the enums that
        // `visit_enum` describes.
        deserializer.deserialize_newtype_struct(DeclaredValue::SERDE_NAME, InputValueVisitor)
    }
}

/// A visitor that reads a map as a row.
struct RowVisitor;

impl<'de> Visitor<'de> for RowVisitor {
    type Value = Row;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with named fields")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Row, A::Error> {
        let mut fields = Vec::with_capacity(8);
        while let Some((name, InputValue(value))) = entries.next_entry()? {
            fields.push((name, value));
        }
        Ok(Row {
            fields,
            origin: None,
        })
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let row = deserializer.deserialize_map(RowVisitor)?;
        Ok(Self {
            row,
            decimals: Decimals::Float,
        })
    }
}

#[test]
fn json_has_bare_numbers_and_strings_for_other_types() {
    let typed = |text: &str, text_type| Value::Text(text.into(), Locale::default(), text_type);
    let values = [
        typed("1.50e-400", TextType::Number),
        typed("2026-05-01", TextType::Date),
        typed("1.50", TextType::Plain),
    ];
    let json = to_json(&Value::List(values.into())).unwrap();
    assert_eq!(json, r#"[1.50e-400,"2026-05-01","1.50"]"#);
    assert!(to_json(&f64::NAN.into()).is_err());
}
