//! Wrappers that serialize and deserialize a row as a plain map, for sources and sinks.
//!
//! The serde form of a bare [`Row`] or [`Value`] is different, and is meant for checkpoints.

use std::fmt;

use compact_str::CompactString;
use panewise::io::LocalText;
use rust_decimal::Decimal;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{Error as _, Serialize, Serializer};

use crate::value::Value;
use crate::value::row::Row;

/// The way to serialize a decimal number that has digits after its point, or that does not fit in
/// an `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decimals {
    /// As text that has all of the digits, which suits CSV and SQL.
    Text,
    /// As a JSON number that has all of the digits. Only `serde_json` supports this.
    Json,
    /// As an `f64` if converting that back gives the same number, and otherwise as text.
    Float,
}

/// A row that serde reads and writes as a plain map, in any format.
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

/// A row for a database table with typed columns.
///
/// Text whose meaning depends on the locale of its input (the decimal separator, the order of day
/// and month, or the time zone), such as `1,5`, is serialized as [`LocalText`]. The sink can then
/// fail instead of letting a column misread the text.
#[cfg(feature = "postgres")]
#[derive(Clone)]
pub(crate) struct TableRow(pub(crate) Row);

#[cfg(feature = "postgres")]
impl Serialize for TableRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let style = OutputStyle {
            decimals: Decimals::Text,
            is_for_table: true,
        };
        serialize_row(&self.0, style, serializer)
    }
}

/// The settings for serializing the values of a row.
#[derive(Clone, Copy)]
pub(crate) struct OutputStyle {
    decimals: Decimals,
    /// Whether the row is a `TableRow`.
    is_for_table: bool,
}

impl From<Decimals> for OutputStyle {
    fn from(decimals: Decimals) -> Self {
        Self {
            decimals,
            is_for_table: false,
        }
    }
}

/// A value that serializes as plain data, without the type tags that a checkpoint has.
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
    // A JSON input can give an integer above `i64::MAX`. As text, such an integer would become a
    // string in a table's JSON column. Outputs other than tables follow `style.decimals`, since
    // some formats have no `u64`.
    if style.is_for_table
        && number.scale() == 0
        && let Ok(integer) = u64::try_from(number.mantissa())
    {
        return serializer.serialize_u64(integer);
    }
    let text = number.to_string();
    match style.decimals {
        Decimals::Json => serde_json::value::RawValue::from_string(text)
            .map_err(S::Error::custom)?
            .serialize(serializer),
        Decimals::Float => match text.parse::<f64>() {
            Ok(float) if Value::from(float).number() == Ok(number) => {
                serializer.serialize_f64(float)
            }
            _ => serializer.serialize_str(&text),
        },
        Decimals::Text => serializer.serialize_str(&text),
    }
}

impl Serialize for OutputValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { value, style } = *self;
        match value {
            Value::Null => serializer.serialize_none(),
            Value::Bool(boolean) => serializer.serialize_bool(*boolean),
            Value::Number(number) => serialize_number(*number, style, serializer),
            Value::Float(bits) => serializer.serialize_f64(f64::from_bits(*bits)),
            Value::Text(text, _, _) if style.is_for_table => match value.local_meaning() {
                Some(meaning) => LocalText(text, meaning).serialize(serializer),
                None => serializer.serialize_str(text),
            },
            Value::Text(..) | Value::Duration(_) => serializer.serialize_str(&value.text()),
            Value::Time(time, _) => time.serialize(serializer),
            Value::List(items) => {
                serializer.collect_seq(items.iter().map(|value| OutputValue { value, style }))
            }
            Value::Map(row) => serialize_row(row, style, serializer),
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
        let row = ANY_ROW_VISITOR.visit_map(fields)?;
        Ok(InputValue(row.into()))
    }
}

impl<'de> Deserialize<'de> for InputValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(InputValueVisitor)
    }
}

/// A visitor that reads a map as a row. Each field is deserialized as a `V`, and then converted.
struct RowVisitor<V> {
    to_value: fn(V) -> Value,
}

/// The visitor for a row whose fields may have any type.
const ANY_ROW_VISITOR: RowVisitor<InputValue> = RowVisitor {
    to_value: |InputValue(value)| value,
};

impl<'de, V: Deserialize<'de>> Visitor<'de> for RowVisitor<V> {
    type Value = Row;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with named fields")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Row, A::Error> {
        let mut fields = Vec::with_capacity(8);
        while let Some((name, value)) = entries.next_entry()? {
            fields.push((name, (self.to_value)(value)));
        }
        Ok(Row {
            fields,
            origin: None,
        })
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let row = deserializer.deserialize_map(ANY_ROW_VISITOR)?;
        Ok(Self {
            row,
            decimals: Decimals::Float,
        })
    }
}

/// A row whose fields are all read as text, so that `1.50` and `00123` keep their spelling.
pub(crate) struct TextRow(pub(crate) Row);

impl<'de> Deserialize<'de> for TextRow {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let visitor = RowVisitor::<CompactString> {
            to_value: Value::from,
        };
        deserializer.deserialize_map(visitor).map(Self)
    }
}

/// The PostgreSQL sink fills a JSON column by serializing the field with `serde_json`.
#[cfg(feature = "postgres")]
#[test]
fn a_large_integer_stays_a_number_in_a_json_column() {
    let json = r#"{"v":{"a":12345678901234567890,"b":[18446744073709551615,-1]}}"#;
    let record: Record = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_string(&TableRow(record.row)).unwrap(), json);
}
