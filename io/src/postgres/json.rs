//! A serde deserializer for `json` and `jsonb` values, which keeps every digit of a number.
//!
//! It is used when the target Rust type asks for a `DeclaredValue` (text labelled with the data
//! type that it represents), as the dynamically typed rows of a pipeline written in YAML do. A
//! number that neither a 64-bit integer nor a float holds exactly is then passed on as text, in a
//! `DeclaredValue::JsonNumber`.

use std::collections::BTreeMap;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error, IntoDeserializer, Visitor};
use serde_json::value::RawValue;

use crate::exact_number::exact_float;
use crate::record_error::RecordError;
use crate::text_type::DeclaredValue;

/// The deepest nesting that is read, which is also the limit of `serde_json`.
const MAX_DEPTH: usize = 128;

/// A deserializer for one JSON value. It ignores serde's type hints, so it suits only Rust types
/// that accept any kind of value.
pub(super) struct ExactJson<'a> {
    json: &'a str,
    depth: usize,
}

impl<'a> ExactJson<'a> {
    pub(super) fn new(json: &'a str) -> Self {
        Self {
            json: json.trim(),
            depth: 0,
        }
    }

    fn parse<T: serde::Deserialize<'a>>(&self) -> Result<T, RecordError> {
        serde_json::from_str(self.json).map_err(RecordError::custom)
    }
}

impl<'de> Deserializer<'de> for ExactJson<'_> {
    type Error = RecordError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        if self.depth >= MAX_DEPTH {
            return Err(RecordError::custom("the JSON is nested too deeply"));
        }
        let nested = |value| Self {
            json: RawValue::get(value),
            depth: self.depth + 1,
        };
        match self.json.as_bytes() {
            [b'[', ..] => {
                let items: Vec<&RawValue> = self.parse()?;
                SeqDeserializer::new(items.into_iter().map(nested)).deserialize_any(visitor)
            }
            // The fields are sorted by name, as they are in the rows that checkpoints hold.
            [b'{', ..] => {
                let fields: BTreeMap<String, &RawValue> = self.parse()?;
                let fields = fields
                    .into_iter()
                    .map(|(name, value)| (name, nested(value)));
                MapDeserializer::new(fields).deserialize_any(visitor)
            }
            [b'-' | b'0'..=b'9', ..] if is_long_number(self.json) => {
                DeclaredValue::JsonNumber(self.json.into()).visit(visitor)
            }
            _ => self
                .parse::<serde_json::Value>()?
                .deserialize_any(visitor)
                .map_err(RecordError::custom),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier
        ignored_any
    }
}

/// Returns whether neither a 64-bit integer nor a float holds the number exactly.
fn is_long_number(number: &str) -> bool {
    number.parse::<i64>().is_err()
        && number.parse::<u64>().is_err()
        && exact_float(number).is_none()
}

impl IntoDeserializer<'_, RecordError> for ExactJson<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
