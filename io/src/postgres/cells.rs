//! A row of values in PostgreSQL's text form, as a serde deserializer.

use std::borrow::Cow;

use panewise_sdk::source::Reject;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error, IntoDeserializer, Visitor};
use tokio_postgres::types::{Kind, Type};

use crate::csv::Fault;
use crate::csv::field::Field;
use crate::service::refused;

/// The name and the type of each column.
pub(super) type Columns = [(String, Type)];

/// A row as an element, or as a reject of `input`. A column that is missing is a fault of all rows, and so an error.
pub(super) fn decode<T: DeserializeOwned>(
    input: &str,
    columns: &Columns,
    values: &[Option<&str>],
) -> panewise_sdk::Result<Result<T, Box<Reject>>> {
    let last = std::cell::Cell::new(None);
    match T::deserialize(Row {
        columns,
        values,
        last: &last,
    }) {
        Ok(row) => Ok(Ok(row)),
        Err(Fault::Missing(field)) => {
            let names = Vec::from_iter(columns.iter().map(|(name, _)| &**name)).join(", ");
            Err(refused(format_args!("its rows have no column `{field}`"))
                .help(format_args!("name the field after one of: {names}")))
        }
        Err(Fault::Other(cause)) => {
            let record =
                Vec::from_iter(values.iter().map(|value| value.unwrap_or("NULL"))).join(", ");
            Ok(Err(Box::new(Reject {
                input: input.into(),
                line: None,
                column: last.get().map(String::from),
                cause,
                record,
            })))
        }
    }
}

struct Row<'a> {
    columns: &'a Columns,
    values: &'a [Option<&'a str>],
    /// The column that was read last.
    last: &'a std::cell::Cell<Option<&'a str>>,
}

impl<'a> Row<'a> {
    fn cells(self) -> impl Iterator<Item = (&'a str, Cell<'a>)> {
        let cells = self.columns.iter().zip(self.values);
        let cells = cells.map(|((name, kind), text)| {
            (
                &**name,
                Cell {
                    kind,
                    text: text.map(Cow::from),
                },
            )
        });
        cells.inspect(move |(name, _)| self.last.set(Some(name)))
    }
}

impl<'de> Deserializer<'de> for Row<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        MapDeserializer::new(self.cells()).deserialize_any(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        SeqDeserializer::new(self.cells().map(|(_, cell)| cell)).deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_seq(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct map struct enum identifier ignored_any
    }
}

struct Cell<'a> {
    kind: &'a Type,
    text: Option<Cow<'a, str>>,
}

impl Cell<'_> {
    fn text(&self) -> Result<&str, Fault> {
        match self.text.as_deref() {
            None => Err(Fault::custom(
                "it is NULL; to allow that, make the field an `Option`",
            )),
            Some(text) => Ok(text),
        }
    }

    fn json(&self) -> Result<Option<serde_json::Value>, Fault> {
        let is_json = [Type::JSON, Type::JSONB].contains(self.kind);
        is_json
            .then(|| serde_json::from_str(self.text()?).map_err(Fault::custom))
            .transpose()
    }

    fn bytes(&self) -> Result<Vec<u8>, Fault> {
        match self
            .text()?
            .strip_prefix("\\x")
            .filter(|_| *self.kind == Type::BYTEA)
        {
            Some(digits) => hex::decode(digits).map_err(Fault::custom),
            None => Ok(self.text()?.into()),
        }
    }
}

/// The items of an array such as `{a,"b \"c\"",NULL,{1,2}}`. An inner array stays whole.
fn items(array: &str) -> Option<Vec<Option<String>>> {
    let inner = array
        .split_once("]={")
        .map(|(_, rest)| rest)
        .filter(|_| array.starts_with('['));
    let inner = inner
        .or_else(|| array.strip_prefix('{'))?
        .strip_suffix('}')?;
    let (mut letters, mut items, mut item) = (inner.chars(), Vec::new(), String::new());
    let (mut depth, mut is_quoted, mut was_quoted) = (0, false, false);
    while !inner.is_empty() {
        match letters.next() {
            end @ (None | Some(',')) if end.is_none() || (depth == 0 && !is_quoted) => {
                let item = std::mem::take(&mut item);
                items.push((std::mem::take(&mut was_quoted) || item != "NULL").then_some(item));
                if end.is_none() {
                    break;
                }
            }
            Some('\\') => item.extend(
                (depth > 0)
                    .then_some('\\')
                    .into_iter()
                    .chain(letters.next()),
            ),
            Some('"') => {
                (is_quoted, was_quoted) = (!is_quoted, true);
                item.extend((depth > 0).then_some('"'));
            }
            letter => {
                depth += if is_quoted {
                    0
                } else {
                    i32::from(letter == Some('{')) - i32::from(letter == Some('}'))
                };
                item.extend(letter);
            }
        }
    }
    Some(items)
}

macro_rules! parsed {
    ($($method:ident $visit:ident $type:ty),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            visitor.$visit(<$type as serde::Deserialize>::deserialize(Field(self.text()?, None))?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Cell<'_> {
    type Error = Fault;

    /// A `numeric` stays text, so that it stays exact.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match *self.kind {
            _ if self.text.is_none() => visitor.visit_unit(),
            Type::BOOL => self.deserialize_bool(visitor),
            Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => self.deserialize_i64(visitor),
            Type::FLOAT4 | Type::FLOAT8 => self.deserialize_f64(visitor),
            Type::JSON | Type::JSONB => self
                .json()?
                .unwrap_or_default()
                .deserialize_any(visitor)
                .map_err(Fault::custom),
            _ if matches!(self.kind.kind(), Kind::Array(_)) => self.deserialize_seq(visitor),
            _ => self.deserialize_str(visitor),
        }
    }

    parsed!(
        deserialize_i8 visit_i8 i8, deserialize_i16 visit_i16 i16, deserialize_i32 visit_i32 i32, deserialize_i64 visit_i64 i64,
        deserialize_i128 visit_i128 i128, deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64, deserialize_u128 visit_u128 u128, deserialize_f32 visit_f32 f32, deserialize_f64 visit_f64 f64
    );

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.text()? {
            "t" | "true" => visitor.visit_bool(true),
            "f" | "false" => visitor.visit_bool(false),
            other => visitor.visit_str(other),
        }
    }

    /// A time is given as in RFC 3339.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match (self.text()?, self.kind) {
            (text, &(Type::TIMESTAMP | Type::TIMESTAMPTZ)) => {
                visitor.visit_string(text.replacen(' ', "T", 1).replace("+00", "Z"))
            }
            (text, &(Type::JSON | Type::JSONB)) if text.starts_with('"') => {
                self.deserialize_any(visitor)
            }
            (text, _) => visitor.visit_str(text),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_byte_buf(self.bytes()?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let inner = match self.kind.kind() {
            _ if *self.kind == Type::BYTEA => {
                return self.bytes()?.into_deserializer().deserialize_any(visitor);
            }
            _ if self.json()?.is_some() => return self.deserialize_any(visitor),
            Kind::Array(_) if self.text()?.starts_with("{{") => self.kind,
            Kind::Array(inner) => inner,
            _ => &Type::TEXT,
        };
        let items = items(self.text()?).ok_or_else(|| Fault::custom("it is not an array"))?;
        SeqDeserializer::new(items.into_iter().map(|item| Cell {
            kind: inner,
            text: item.map(Cow::from),
        }))
        .deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.text.is_none() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        match self.json()? {
            Some(json) => json
                .deserialize_enum(name, variants, visitor)
                .map_err(Fault::custom),
            None => visitor.visit_enum(self.text()?.into_deserializer()),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { char unit unit_struct tuple tuple_struct map struct identifier }
}

impl IntoDeserializer<'_, Fault> for Cell<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
