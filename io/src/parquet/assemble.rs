//! One row's values, taken from their columns, as a serde deserializer.

use std::fmt;

use chrono::{DateTime, SecondsFormat};
use parquet::errors::ParquetError;
use serde::de::{
    DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};

use super::columns::{Columns, Value};
use super::shape::{Kind, Meaning, Node};

#[derive(Debug)]
pub(super) enum Fault {
    /// The row does not fit the type, with the column if that is known.
    Unfit(Option<String>, String),
    Missing(&'static str),
    File(ParquetError),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unfit(_, cause) => f.write_str(cause),
            Self::Missing(field) => write!(f, "it has no column `{field}`"),
            Self::File(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Fault {}

impl Error for Fault {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Unfit(None, cause.to_string())
    }

    fn missing_field(field: &'static str) -> Self {
        Self::Missing(field)
    }
}

impl From<ParquetError> for Fault {
    fn from(error: ParquetError) -> Self {
        Self::File(error)
    }
}

pub(super) struct Place<'a, 'b>(pub(super) &'a Node, pub(super) &'a mut Columns<'b>);

fn decimal(value: &Value, scale: i32) -> Option<String> {
    let number = match value {
        Value::Narrow(number) => i128::from(*number),
        Value::Wide(number) => i128::from(*number),
        Value::Bytes(bytes) => {
            let (first, rest) = bytes.data().split_first()?;
            rest.iter()
                .try_fold(i128::from(first.cast_signed()), |number, &byte| {
                    Some(number.checked_mul(256)? + i128::from(byte))
                })?
        }
        _ => return None,
    };
    let scale = usize::try_from(scale).ok().filter(|&scale| scale < 100)?;
    let digits = format!("{:0width$}", number.unsigned_abs(), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    Some(format!(
        "{}{whole}{}{fraction}",
        if number < 0 { "-" } else { "" },
        if scale > 0 { "." } else { "" }
    ))
}

/// What a visitor has asked for, where a value has several forms.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Any,
    Integer,
    Float,
    Sequence,
}

impl<'de> Place<'_, '_> {
    fn is_null(&mut self) -> Result<bool, Fault> {
        let Self(node, columns) = self;
        let is_null = node.is_optional && columns.definition(node.leaves.start)? < node.defined;
        if is_null {
            columns.skip(node.leaves.clone(), node.depth)?;
        }
        Ok(is_null)
    }

    fn visit<V: Visitor<'de>>(
        mut self,
        wanted: Wanted,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        if self.is_null()? {
            return visitor.visit_unit().map_err(|_: Fault| {
                Fault::custom("it is null; to allow that, make the field an `Option`")
            });
        }
        let Self(node, columns) = self;
        match &node.kind {
            Kind::Leaf(_, meaning) => {
                let value = columns
                    .take(node.leaves.start)?
                    .ok_or_else(|| ParquetError::General("a value is missing".into()))?;
                leaf(value, *meaning, wanted, visitor)
            }
            Kind::Group(nodes) if wanted == Wanted::Sequence => {
                let mut parts = Parts {
                    nodes,
                    fields,
                    columns,
                };
                let value = visitor.visit_seq(&mut parts)?;
                if parts.nodes.is_empty() {
                    Ok(value)
                } else {
                    Err(Fault::custom("it has more columns than the tuple"))
                }
            }
            Kind::Group(nodes) => visitor.visit_map(Parts {
                nodes,
                fields,
                columns,
            }),
            Kind::List(element) | Kind::Map(element) => {
                let has_more = columns.definition(node.leaves.start)? > node.defined;
                if !has_more {
                    columns.skip(node.leaves.clone(), node.depth)?;
                }
                let mut items = Items {
                    element,
                    columns,
                    has_more,
                };
                let is_map = matches!(node.kind, Kind::Map(_)) && wanted != Wanted::Sequence;
                let value = if is_map {
                    visitor.visit_map(&mut items)
                } else {
                    visitor.visit_seq(&mut items)
                }?;
                if items.has_more {
                    Err(Fault::custom("the list is too long"))
                } else {
                    Ok(value)
                }
            }
        }
    }
}

fn leaf<'de, V: Visitor<'de>>(
    value: Value,
    meaning: Meaning,
    wanted: Wanted,
    visitor: V,
) -> Result<V::Value, Fault> {
    let beyond = || Fault::custom("it is out of range");
    match (value, meaning) {
        (value, Meaning::Decimal(_, scale, _)) => {
            match (decimal(&value, scale).ok_or_else(beyond)?, wanted) {
                (text, Wanted::Float) => visitor.visit_f64(text.parse().map_err(Fault::custom)?),
                (text, Wanted::Integer) => {
                    let whole = text
                        .split_once('.')
                        .filter(|(_, rest)| rest.bytes().all(|digit| digit == b'0'));
                    let whole = whole.map_or(&*text, |(whole, _)| whole);
                    match (whole.parse(), whole.parse(), whole.parse()) {
                        (Ok(number), ..) => visitor.visit_i64(number),
                        (_, Ok(number), _) => visitor.visit_u64(number),
                        (.., Ok(number)) => visitor.visit_i128(number),
                        _ => visitor.visit_string(text),
                    }
                }
                (text, _) => visitor.visit_string(text),
            }
        }
        (Value::Wide(count), Meaning::Time(unit)) if wanted != Wanted::Integer => {
            let each = 1_000_000_000 / unit;
            let time = DateTime::from_timestamp(
                count.div_euclid(each),
                (count.rem_euclid(each) * unit) as u32,
            )
            .ok_or_else(beyond)?;
            visitor.visit_string(time.to_rfc3339_opts(SecondsFormat::AutoSi, true))
        }
        (Value::Narrow(days), Meaning::Date) if wanted != Wanted::Integer => visitor.visit_string(
            DateTime::from_timestamp(i64::from(days) * 86_400, 0)
                .ok_or_else(beyond)?
                .date_naive()
                .to_string(),
        ),
        (Value::Narrow(number), Meaning::Unsigned) => visitor.visit_u32(number.cast_unsigned()),
        (Value::Wide(number), Meaning::Unsigned) => visitor.visit_u64(number.cast_unsigned()),
        (Value::Narrow(number), _) => visitor.visit_i32(number),
        (Value::Wide(number), _) => visitor.visit_i64(number),
        (Value::Truth(truth), _) => visitor.visit_bool(truth),
        (Value::Single(number), _) => visitor.visit_f32(number),
        (Value::Double(number), _) => visitor.visit_f64(number),
        (Value::Bytes(bytes), _) if wanted == Wanted::Sequence => bytes
            .data()
            .to_vec()
            .into_deserializer()
            .deserialize_any(visitor),
        (Value::Bytes(bytes), Meaning::Text) => {
            visitor.visit_str(bytes.as_utf8().map_err(Fault::custom)?)
        }
        (Value::Bytes(bytes), _) => visitor.visit_bytes(bytes.data()),
    }
}

macro_rules! wanting {
    ($wanted:ident $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            self.visit(Wanted::$wanted, &[], visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Place<'_, '_> {
    type Error = Fault;

    wanting!(Any deserialize_any);
    wanting!(Integer deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128);
    wanting!(Integer deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128);
    wanting!(Float deserialize_f32 deserialize_f64);
    wanting!(Sequence deserialize_seq);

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

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.visit(Wanted::Any, fields, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Fault> {
        if self.is_null()? {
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
        _: &str,
        _: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_enum(<String as serde::Deserialize>::deserialize(self)?.into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.1.skip(self.0.leaves.clone(), self.0.depth)?;
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { bool char str string bytes byte_buf unit unit_struct map identifier }
}

/// The rest of a group's fields.
struct Parts<'a, 'b> {
    nodes: &'a [Node],
    /// The names that a struct has, which a column's may differ from in letter case.
    fields: &'static [&'static str],
    columns: &'a mut Columns<'b>,
}

impl<'de> SeqAccess<'de> for Parts<'_, '_> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        let Some(node) = self.nodes.split_off_first() else {
            return Ok(None);
        };
        seed.deserialize(Place(node, self.columns))
            .map(Some)
            .map_err(|fault| match fault {
                Fault::Unfit(None, cause) => Fault::Unfit(Some(node.name.clone()), cause),
                Fault::Unfit(Some(inner), cause) => {
                    Fault::Unfit(Some(format!("{}.{inner}", node.name)), cause)
                }
                other => other,
            })
    }
}

impl<'de> MapAccess<'de> for Parts<'_, '_> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        let Some(name) = self.nodes.first().map(|node| &*node.name) else {
            return Ok(None);
        };
        let loosely = || {
            self.fields
                .iter()
                .copied()
                .find(|field| field.eq_ignore_ascii_case(name))
        };
        let name = if self.fields.contains(&name) {
            name
        } else {
            loosely().unwrap_or(name)
        };
        seed.deserialize(name.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        self.next_element_seed(seed)?
            .ok_or_else(|| Fault::custom("a value was asked for before its name"))
    }
}

/// The rest of a list or a map.
struct Items<'a, 'b> {
    element: &'a Node,
    columns: &'a mut Columns<'b>,
    has_more: bool,
}

impl<'de> Items<'_, '_> {
    fn read<S: DeserializeSeed<'de>>(&mut self, node: &Node, seed: S) -> Result<S::Value, Fault> {
        let value = seed.deserialize(Place(node, self.columns))?;
        self.has_more = self
            .columns
            .continues(self.element.leaves.start, self.element.depth);
        Ok(value)
    }
}

fn entry(element: &Node) -> Result<[&Node; 2], Fault> {
    match &element.kind {
        Kind::Group(nodes) if nodes.len() == 2 => Ok([&nodes[0], &nodes[1]]),
        _ => Err(Fault::custom("the map's entries are not keys and values")),
    }
}

impl<'de> SeqAccess<'de> for Items<'_, '_> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.has_more
            .then(|| self.read(self.element, seed))
            .transpose()
    }
}

impl<'de> MapAccess<'de> for Items<'_, '_> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.has_more
            .then(|| self.read(entry(self.element)?[0], seed))
            .transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        self.read(entry(self.element)?[1], seed)
    }
}
