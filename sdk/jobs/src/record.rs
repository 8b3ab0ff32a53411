//! Rows as inputs and outputs see them: plain maps.

use std::fmt;

use compact_str::CompactString;
use panewise::io::LocalText;
use rust_decimal::Decimal;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{Error as _, Serialize, Serializer};

use crate::row::Row;
use crate::value::Value;

/// How a format takes a number with decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decimals {
    /// As its digits in text, which suits CSV and SQL.
    Text,
    /// As a JSON number with all its digits. Only `serde_json` understands this.
    Json,
    /// As an `f64` if that stands for the same digits, and otherwise as text.
    Float,
}

/// A row that serde reads and writes as a plain map, in any format.
#[derive(Clone, Debug)]
pub struct Record {
    /// The row.
    pub row: Row,
    /// How its numbers are written.
    pub decimals: Decimals,
}

/// A row for a table with typed columns. Its text is marked where that depends on the locale of its input.
#[cfg(feature = "postgres")]
#[derive(Clone)]
pub(crate) struct TableRow(pub(crate) Row);

#[cfg(feature = "postgres")]
impl Serialize for TableRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write_row(
            &self.0,
            Style {
                decimals: Decimals::Text,
                marks_local_text: true,
            },
            serializer,
        )
    }
}

#[derive(Clone, Copy)]
struct Style {
    decimals: Decimals,
    marks_local_text: bool,
}

impl From<Decimals> for Style {
    fn from(decimals: Decimals) -> Self {
        Self {
            decimals,
            marks_local_text: false,
        }
    }
}

struct Plain<'a>(&'a Value, Style);

fn write_row<S: Serializer>(row: &Row, style: Style, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(
        row.fields
            .iter()
            .map(|(name, value)| (name, Plain(value, style))),
    )
}

fn write_number<S: Serializer>(
    number: Decimal,
    decimals: Decimals,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    if let (0, Ok(integer)) = (number.scale(), i64::try_from(number.mantissa())) {
        return serializer.serialize_i64(integer);
    }
    let text = number.to_string();
    match decimals {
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

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Null => serializer.serialize_none(),
            Value::Bool(truth) => serializer.serialize_bool(*truth),
            Value::Number(number) => write_number(*number, self.1.decimals, serializer),
            Value::Float(bits) => serializer.serialize_f64(f64::from_bits(*bits)),
            Value::Text(text, _) if self.1.marks_local_text => match self.0.local_meaning() {
                Some(meaning) => LocalText(text, meaning).serialize(serializer),
                None => serializer.serialize_str(text),
            },
            Value::Text(..) | Value::Duration(_) => serializer.serialize_str(&self.0.text()),
            Value::Time(time) => time.serialize(serializer),
            Value::List(items) => {
                serializer.collect_seq(items.iter().map(|item| Plain(item, self.1)))
            }
            Value::Map(row) => write_row(row, self.1, serializer),
        }
    }
}

pub(crate) fn json(value: &Value) -> serde_json::Result<String> {
    serde_json::to_string(&Plain(value, Decimals::Json.into()))
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write_row(&self.row, self.decimals.into(), serializer)
    }
}

/// Any value that a format describes by itself.
struct Any(Value);
struct AnyVisitor;

macro_rules! visits {
    ($($method:ident($($value:ident: $type:ty)?) $make:expr;)*) => {$(
        fn $method<E>(self $(, $value: $type)?) -> Result<Any, E> {
            Ok(Any($make))
        }
    )*};
}

impl<'de> Visitor<'de> for AnyVisitor {
    type Value = Any;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    visits! {
        visit_unit() Value::Null;
        visit_none() Value::Null;
        visit_bool(value: bool) value.into();
        visit_i64(value: i64) value.into();
        visit_u64(value: u64) value.into();
        visit_f32(value: f32) value.to_string().parse().unwrap_or(f64::NAN).into();
        visit_f64(value: f64) value.into();
        visit_str(value: &str) value.into();
        visit_bytes(value: &[u8]) Value::List(value.iter().map(|&byte| u64::from(byte).into()).collect());
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<Any, D::Error> {
        Any::deserialize(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Any, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose())
            .map(|item| item.map(|Any(item)| item));
        Ok(Any(Value::List(items.collect::<Result<_, _>>()?)))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Any, A::Error> {
        RowVisitor(|Any(value)| value)
            .visit_map(fields)
            .map(|row| Any(row.into()))
    }
}

impl<'de> Deserialize<'de> for Any {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyVisitor)
    }
}

struct RowVisitor<V>(fn(V) -> Value);

impl<'de, V: Deserialize<'de>> Visitor<'de> for RowVisitor<V> {
    type Value = Row;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with named fields")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Row, A::Error> {
        let mut row = Vec::with_capacity(8);
        while let Some((name, value)) = fields.next_entry()? {
            row.push((name, self.0(value)));
        }
        Ok(Row {
            fields: row,
            origin: None,
        })
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_map(RowVisitor(|Any(value)| value))
            .map(|row| Self {
                row,
                decimals: Decimals::Float,
            })
    }
}

/// A row whose fields are all taken as text, so that `1.50` and `00123` stay as they are.
pub(crate) struct Cells(pub(crate) Row);

impl<'de> Deserialize<'de> for Cells {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_map(RowVisitor::<CompactString>(Value::from))
            .map(Self)
    }
}
