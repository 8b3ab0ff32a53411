//! A serde deserializer for a row whose values are in PostgreSQL's text format.
//!
//! To *present* a value is to pass it to serde's visitor.

use std::borrow::Cow;
use std::cell::Cell;

use panewise_sdk::source::Reject;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error, IntoDeserializer, Visitor};
use tokio_postgres::types::{Kind, Type};

use super::json::ExactJson;
use super::literal::split_array;
use crate::csv::field::Field;
use crate::record_error::RecordError;
use crate::service::permanent_error;
use crate::text_type::{DeclaredValue, TextType};

/// A column of the rows that are decoded.
pub(super) struct RowColumn {
    pub(super) name: String,
    pub(super) sql_type: Type,
}

/// Decodes a row into an element, or into a reject (a dead letter) that names `input` as its
/// origin. A missing column affects every row, so it is an error and not a reject.
pub(super) fn decode_row<T: DeserializeOwned>(
    input: &str,
    columns: &[RowColumn],
    values: &[Option<&str>],
) -> panewise_sdk::Result<Result<T, Box<Reject>>> {
    let current_column = Cell::new(None);
    let row = RowDeserializer {
        columns,
        values,
        current_column: &current_column,
    };
    match T::deserialize(row) {
        Ok(element) => Ok(Ok(element)),
        Err(RecordError::Missing(field)) => {
            let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
            Err(
                permanent_error(format_args!("the rows have no column `{field}`")).help(
                    format_args!("name the field after one of: {}", names.join(", ")),
                ),
            )
        }
        Err(RecordError::Other(cause)) => {
            let texts: Vec<_> = values.iter().map(|value| value.unwrap_or("NULL")).collect();
            Ok(Err(Box::new(Reject {
                input: input.into(),
                line: None,
                column: current_column.get().map(String::from),
                cause,
                record: texts.join(", "),
            })))
        }
    }
}

/// A deserializer that presents a row as a map by column name, or as a sequence.
struct RowDeserializer<'a> {
    columns: &'a [RowColumn],
    values: &'a [Option<&'a str>],
    /// The name of the column that was read last, which a reject names.
    current_column: &'a Cell<Option<&'a str>>,
}

impl<'a> RowDeserializer<'a> {
    /// Returns each column's name and value, and updates `current_column` as they are read.
    fn entries(self) -> impl Iterator<Item = (&'a str, ValueDeserializer<'a>)> {
        self.columns
            .iter()
            .zip(self.values)
            .map(move |(column, text)| {
                self.current_column.set(Some(&column.name));
                let value = ValueDeserializer {
                    sql_type: &column.sql_type,
                    text: text.map(Cow::from),
                };
                (column.name.as_str(), value)
            })
    }
}

impl<'de> Deserializer<'de> for RowDeserializer<'_> {
    type Error = RecordError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        MapDeserializer::new(self.entries()).deserialize_any(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        SeqDeserializer::new(self.entries().map(|(_, value)| value)).deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, RecordError> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, RecordError> {
        self.deserialize_seq(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        option unit unit_struct newtype_struct map struct enum identifier ignored_any
    }
}

/// A deserializer for one column's value, or for one element of an array.
struct ValueDeserializer<'a> {
    sql_type: &'a Type,
    /// The value's text, or `None` for NULL.
    text: Option<Cow<'a, str>>,
}

impl ValueDeserializer<'_> {
    /// Returns the text, and fails if the value is NULL.
    fn text(&self) -> Result<&str, RecordError> {
        self.text.as_deref().ok_or_else(|| {
            RecordError::custom("it is NULL; to allow that, make the field an `Option`")
        })
    }

    /// Parses the value if its type is `json` or `jsonb`.
    fn json(&self) -> Result<Option<serde_json::Value>, RecordError> {
        if !matches!(*self.sql_type, Type::JSON | Type::JSONB) {
            return Ok(None);
        }
        serde_json::from_str(self.text()?)
            .map(Some)
            .map_err(RecordError::custom)
    }

    /// Returns the text, with a timestamp converted to RFC 3339.
    fn standard_text(&self) -> Result<Cow<'_, str>, RecordError> {
        let text = self.text()?;
        Ok(match *self.sql_type {
            Type::TIMESTAMP | Type::TIMESTAMPTZ => {
                text.replacen(' ', "T", 1).replace("+00", "Z").into()
            }
            _ => text.into(),
        })
    }

    /// Returns the `TextType` that corresponds to the value's SQL type, such as a date or a UUID. A
    /// value that the standard form of that `TextType` cannot express, such as `NaN`, `infinity`,
    /// `24:00:00` or a year outside 1 to 9999, gets `Plain`, which means ordinary text.
    fn text_type(&self) -> TextType {
        let Some(text) = &self.text else {
            return TextType::Plain;
        };
        let has_usual_year = text.find('-') == Some(4) && !text.ends_with("BC");
        match *self.sql_type {
            Type::NUMERIC if text.ends_with(|last: char| last.is_ascii_digit()) => TextType::Number,
            Type::DATE if has_usual_year => TextType::Date,
            Type::TIME if !text.starts_with("24") => TextType::TimeOfDay,
            Type::TIMESTAMP if has_usual_year => TextType::LocalDateTime,
            Type::TIMESTAMPTZ if has_usual_year => TextType::Instant,
            Type::UUID => TextType::Uuid,
            Type::BYTEA => TextType::Bytes,
            _ => TextType::Plain,
        }
    }

    /// Returns the bytes of a `bytea` value, or the UTF-8 text of any other value.
    fn bytes(&self) -> Result<Vec<u8>, RecordError> {
        let text = self.text()?;
        match text.strip_prefix("\\x") {
            Some(digits) if *self.sql_type == Type::BYTEA => {
                hex::decode(digits).map_err(RecordError::custom)
            }
            _ => Ok(text.into()),
        }
    }
}

/// Defines `deserialize_*` methods that parse a number in the same way as for a CSV field. The
/// `None` in `Field` selects the default number format, which has a decimal point.
macro_rules! deserialize_numbers {
    ($($method:ident $visit:ident $type:ty),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
            let field = Field(self.text()?, None);
            visitor.$visit(<$type as serde::Deserialize>::deserialize(field)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for ValueDeserializer<'_> {
    type Error = RecordError;

    /// Presents the value as the serde type that corresponds to its SQL type. A `numeric` is
    /// presented as text, so that it stays exact.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        match *self.sql_type {
            _ if self.text.is_none() => visitor.visit_unit(),
            Type::BOOL => self.deserialize_bool(visitor),
            Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => self.deserialize_i64(visitor),
            Type::FLOAT4 | Type::FLOAT8 => self.deserialize_f64(visitor),
            Type::JSON | Type::JSONB => self
                .json()?
                .unwrap_or_default()
                .deserialize_any(visitor)
                .map_err(RecordError::custom),
            _ if matches!(self.sql_type.kind(), Kind::Array(_)) => self.deserialize_seq(visitor),
            _ => self.deserialize_str(visitor),
        }
    }

    deserialize_numbers!(
        deserialize_i8 visit_i8 i8,
        deserialize_i16 visit_i16 i16,
        deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64,
        deserialize_i128 visit_i128 i128,
        deserialize_u8 visit_u8 u8,
        deserialize_u16 visit_u16 u16,
        deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64,
        deserialize_u128 visit_u128 u128,
        deserialize_f32 visit_f32 f32,
        deserialize_f64 visit_f64 f64
    );

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        match self.text()? {
            "t" | "true" => visitor.visit_bool(true),
            "f" | "false" => visitor.visit_bool(false),
            other => visitor.visit_str(other),
        }
    }

    /// Presents the text, with timestamps converted to RFC 3339.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        // A JSON string is presented without its quotes and escapes.
        if matches!(*self.sql_type, Type::JSON | Type::JSONB) && self.text()?.starts_with('"') {
            return self.deserialize_any(visitor);
        }
        visitor.visit_str(&self.standard_text()?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        visitor.visit_byte_buf(self.bytes()?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        if *self.sql_type == Type::BYTEA {
            return self.bytes()?.into_deserializer().deserialize_any(visitor);
        }
        if self.json()?.is_some() {
            return self.deserialize_any(visitor);
        }
        let element_type = match self.sql_type.kind() {
            // The elements of a multidimensional array are arrays of the same type.
            Kind::Array(_) if self.text()?.starts_with("{{") => self.sql_type,
            Kind::Array(element_type) => element_type,
            _ => &Type::TEXT,
        };
        let elements = split_array(self.text()?)
            .ok_or_else(|| RecordError::custom("the value is not an array"))?;
        let elements = elements.into_iter().map(|text| ValueDeserializer {
            sql_type: element_type,
            text: text.map(Cow::from),
        });
        SeqDeserializer::new(elements).deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        if self.text.is_none() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, RecordError> {
        // A Rust type asks for a newtype with this reserved name if it wants text together with its
        // `TextType`, and JSON numbers with all of their digits. The dynamically typed rows of a
        // pipeline written in YAML do that.
        if name != DeclaredValue::SERDE_NAME || self.text.is_none() {
            return visitor.visit_newtype_struct(self);
        }
        if matches!(*self.sql_type, Type::JSON | Type::JSONB) {
            return ExactJson::new(self.text()?).deserialize_any(visitor);
        }
        match self.text_type() {
            TextType::Plain => self.deserialize_any(visitor),
            text_type => {
                DeclaredValue::Text(self.standard_text()?.into(), text_type).visit(visitor)
            }
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, RecordError> {
        match self.json()? {
            Some(json) => json
                .deserialize_enum(name, variants, visitor)
                .map_err(RecordError::custom),
            None => visitor.visit_enum(self.text()?.into_deserializer()),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        char unit unit_struct tuple tuple_struct map struct identifier
    }
}

impl IntoDeserializer<'_, RecordError> for ValueDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
