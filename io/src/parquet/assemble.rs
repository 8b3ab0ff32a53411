//! A serde deserializer that assembles one row's nested values from their columns.
//!
//! Parquet stores each *leaf* of the schema's tree as one column, and a node's `leaves` are the
//! columns under it. Each entry of a column has a *definition level*, which counts its optional and
//! repeated ancestors that are present. A level below a node's `definition_level` means that the
//! node is null, and a list has elements if the level is above the list's own.

use std::fmt;

use chrono::{DateTime, SecondsFormat};
use parquet::errors::ParquetError;
use serde::de::{
    DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};

use super::columns::{Columns, Value};
use super::schema::{LeafType, Node, NodeKind};

/// An error in assembling one row.
#[derive(Debug, thiserror::Error)]
pub(super) enum AssembleError {
    /// The row does not fit the record type.
    #[error("{cause}")]
    BadRow {
        /// The path of the column that does not fit, if that is known.
        column: Option<String>,
        cause: String,
    },
    /// The record type needs a field for which the file has no column.
    #[error("it has no column `{0}`")]
    MissingColumn(&'static str),
    /// The file cannot be read.
    #[error(transparent)]
    File(#[from] ParquetError),
}

impl Error for AssembleError {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::BadRow {
            column: None,
            cause: cause.to_string(),
        }
    }

    fn missing_field(field: &'static str) -> Self {
        Self::MissingColumn(field)
    }
}

/// The deserializer for the value of one schema node in the current row.
pub(super) struct ValueDeserializer<'a, 'b> {
    pub(super) node: &'a Node,
    pub(super) columns: &'a mut Columns<'b>,
}

/// Formats a decimal, which is stored as an integer or as big-endian bytes. `scale` is the number
/// of digits after the point. Returns `None` if the decimal is out of range.
fn decimal_text(value: &Value, scale: i32) -> Option<String> {
    let number = match value {
        Value::Int32(number) => i128::from(*number),
        Value::Int64(number) => i128::from(*number),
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

/// The form that a visitor has asked for. This matters where a value has several forms, as a
/// decimal does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Any,
    Integer,
    Float,
    Sequence,
}

impl<'de> ValueDeserializer<'_, '_> {
    /// Returns whether the value is null, and consumes the value if so.
    fn is_null(&mut self) -> Result<bool, AssembleError> {
        let Self { node, columns } = self;
        let is_null =
            node.is_optional && columns.definition(node.leaves.start)? < node.definition_level;
        if is_null {
            columns.skip(node.leaves.clone(), node.list_depth)?;
        }
        Ok(is_null)
    }

    /// Passes the value to a visitor. `fields` are the field names if the visitor is a struct's.
    fn visit<V: Visitor<'de>>(
        mut self,
        wanted: Wanted,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
        if self.is_null()? {
            return visitor.visit_unit().map_err(|_: AssembleError| {
                AssembleError::custom("it is null; to allow that, make the field an `Option`")
            });
        }
        let Self { node, columns } = self;
        match &node.kind {
            NodeKind::Leaf(_, leaf_type) => {
                let value = columns
                    .take(node.leaves.start)?
                    .ok_or_else(|| ParquetError::General("a value is missing".into()))?;
                visit_leaf(value, *leaf_type, wanted, visitor)
            }
            NodeKind::Group(nodes) if wanted == Wanted::Sequence => {
                let mut group = GroupAccess {
                    nodes,
                    fields,
                    columns,
                };
                let value = visitor.visit_seq(&mut group)?;
                if group.nodes.is_empty() {
                    Ok(value)
                } else {
                    Err(AssembleError::custom("it has more columns than the tuple"))
                }
            }
            NodeKind::Group(nodes) => visitor.visit_map(GroupAccess {
                nodes,
                fields,
                columns,
            }),
            NodeKind::List(element) | NodeKind::Map(element) => {
                let has_more = columns.definition(node.leaves.start)? > node.definition_level;
                if !has_more {
                    columns.skip(node.leaves.clone(), node.list_depth)?;
                }
                let mut items = ListAccess {
                    element,
                    columns,
                    has_more,
                };
                let is_map = matches!(node.kind, NodeKind::Map(_)) && wanted != Wanted::Sequence;
                let value = if is_map {
                    visitor.visit_map(&mut items)
                } else {
                    visitor.visit_seq(&mut items)
                }?;
                if items.has_more {
                    Err(AssembleError::custom("the list is too long"))
                } else {
                    Ok(value)
                }
            }
        }
    }
}

/// Passes a leaf's value to a visitor. Decimals, timestamps and dates become text unless a number
/// is wanted.
fn visit_leaf<'de, V: Visitor<'de>>(
    value: Value,
    leaf_type: LeafType,
    wanted: Wanted,
    visitor: V,
) -> Result<V::Value, AssembleError> {
    let out_of_range = || AssembleError::custom("it is out of range");
    match (value, leaf_type) {
        (value, LeafType::Decimal { scale, .. }) => {
            let text = decimal_text(&value, scale).ok_or_else(out_of_range)?;
            visit_decimal(text, wanted, visitor)
        }
        (Value::Int64(count), LeafType::Time { nanos_per_unit }) if wanted != Wanted::Integer => {
            let units_per_second = 1_000_000_000 / nanos_per_unit;
            let time = DateTime::from_timestamp(
                count.div_euclid(units_per_second),
                (count.rem_euclid(units_per_second) * nanos_per_unit) as u32,
            )
            .ok_or_else(out_of_range)?;
            visitor.visit_string(time.to_rfc3339_opts(SecondsFormat::AutoSi, true))
        }
        (Value::Int32(days), LeafType::Date) if wanted != Wanted::Integer => visitor.visit_string(
            DateTime::from_timestamp(i64::from(days) * 86_400, 0)
                .ok_or_else(out_of_range)?
                .date_naive()
                .to_string(),
        ),
        (Value::Int32(number), LeafType::Unsigned) => visitor.visit_u32(number.cast_unsigned()),
        (Value::Int64(number), LeafType::Unsigned) => visitor.visit_u64(number.cast_unsigned()),
        (Value::Int32(number), _) => visitor.visit_i32(number),
        (Value::Int64(number), _) => visitor.visit_i64(number),
        (Value::Bool(boolean), _) => visitor.visit_bool(boolean),
        (Value::Float(number), _) => visitor.visit_f32(number),
        (Value::Double(number), _) => visitor.visit_f64(number),
        (Value::Bytes(bytes), _) if wanted == Wanted::Sequence => bytes
            .data()
            .to_vec()
            .into_deserializer()
            .deserialize_any(visitor),
        (Value::Bytes(bytes), LeafType::Text) => {
            visitor.visit_str(bytes.as_utf8().map_err(AssembleError::custom)?)
        }
        (Value::Bytes(bytes), _) => visitor.visit_bytes(bytes.data()),
    }
}

/// Passes a decimal to a visitor, as a number if one is wanted and the decimal fits.
fn visit_decimal<'de, V: Visitor<'de>>(
    text: String,
    wanted: Wanted,
    visitor: V,
) -> Result<V::Value, AssembleError> {
    if wanted == Wanted::Float {
        return visitor.visit_f64(text.parse().map_err(AssembleError::custom)?);
    }
    if wanted != Wanted::Integer {
        return visitor.visit_string(text);
    }
    let integer = match text.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => &text,
    };
    if let Ok(number) = integer.parse() {
        visitor.visit_i64(number)
    } else if let Ok(number) = integer.parse() {
        visitor.visit_u64(number)
    } else if let Ok(number) = integer.parse() {
        visitor.visit_i128(number)
    } else {
        visitor.visit_string(text)
    }
}

/// Implements `deserialize_*` methods that ask for one [`Wanted`] form.
macro_rules! deserialize_as {
    ($wanted:ident $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, AssembleError> {
            self.visit(Wanted::$wanted, &[], visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for ValueDeserializer<'_, '_> {
    type Error = AssembleError;

    deserialize_as!(Any deserialize_any);
    deserialize_as!(
        Integer deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
    );
    deserialize_as!(
        Integer deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
    );
    deserialize_as!(Float deserialize_f32 deserialize_f64);
    deserialize_as!(Sequence deserialize_seq);

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
        self.visit(Wanted::Any, fields, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(
        mut self,
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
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
    ) -> Result<V::Value, AssembleError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
        visitor.visit_enum(<String as serde::Deserialize>::deserialize(self)?.into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(
        self,
        visitor: V,
    ) -> Result<V::Value, AssembleError> {
        self.columns
            .skip(self.node.leaves.clone(), self.node.list_depth)?;
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool char str string bytes byte_buf unit unit_struct map identifier
    }
}

/// Access to the remaining fields of a group.
struct GroupAccess<'a, 'b> {
    nodes: &'a [Node],
    /// The struct's field names. A column's name may differ from a field's in letter case.
    fields: &'static [&'static str],
    columns: &'a mut Columns<'b>,
}

impl<'de> SeqAccess<'de> for GroupAccess<'_, '_> {
    type Error = AssembleError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, AssembleError> {
        let Some(node) = self.nodes.split_off_first() else {
            return Ok(None);
        };
        seed.deserialize(ValueDeserializer {
            node,
            columns: self.columns,
        })
        .map(Some)
        .map_err(|error| match error {
            AssembleError::BadRow { column, cause } => {
                let path = match column {
                    Some(inner) => format!("{}.{inner}", node.name),
                    None => node.name.clone(),
                };
                AssembleError::BadRow {
                    column: Some(path),
                    cause,
                }
            }
            other => other,
        })
    }
}

impl<'de> MapAccess<'de> for GroupAccess<'_, '_> {
    type Error = AssembleError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, AssembleError> {
        let Some(name) = self.nodes.first().map(|node| &*node.name) else {
            return Ok(None);
        };
        let case_insensitive_match = || {
            self.fields
                .iter()
                .copied()
                .find(|field| field.eq_ignore_ascii_case(name))
        };
        let name = if self.fields.contains(&name) {
            name
        } else {
            case_insensitive_match().unwrap_or(name)
        };
        seed.deserialize(name.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, AssembleError> {
        self.next_element_seed(seed)?
            .ok_or_else(|| AssembleError::custom("a value was asked for before its name"))
    }
}

/// Access to the remaining elements of a list, or entries of a map.
struct ListAccess<'a, 'b> {
    element: &'a Node,
    columns: &'a mut Columns<'b>,
    has_more: bool,
}

impl<'de> ListAccess<'_, '_> {
    /// Deserializes one element, key or value, and notes whether the list continues.
    fn read<S: DeserializeSeed<'de>>(
        &mut self,
        node: &Node,
        seed: S,
    ) -> Result<S::Value, AssembleError> {
        let value = seed.deserialize(ValueDeserializer {
            node,
            columns: self.columns,
        })?;
        self.has_more = self
            .columns
            .continues(self.element.leaves.start, self.element.list_depth);
        Ok(value)
    }
}

/// Returns the nodes of a map entry's key and value.
fn key_and_value(element: &Node) -> Result<(&Node, &Node), AssembleError> {
    match &element.kind {
        NodeKind::Group(nodes) if nodes.len() == 2 => Ok((&nodes[0], &nodes[1])),
        _ => Err(AssembleError::custom(
            "the map's entries are not keys and values",
        )),
    }
}

impl<'de> SeqAccess<'de> for ListAccess<'_, '_> {
    type Error = AssembleError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, AssembleError> {
        if !self.has_more {
            return Ok(None);
        }
        self.read(self.element, seed).map(Some)
    }
}

impl<'de> MapAccess<'de> for ListAccess<'_, '_> {
    type Error = AssembleError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, AssembleError> {
        if !self.has_more {
            return Ok(None);
        }
        let (key, _) = key_and_value(self.element)?;
        self.read(key, seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, AssembleError> {
        let (_, value) = key_and_value(self.element)?;
        self.read(value, seed)
    }
}
