//! Decodes any stored value as JSON, without knowing its type.

use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Number, Value};

/// A stored value as JSON. What JSON cannot represent becomes text: a map key that is not text, a
/// very large integer, or a float that is not finite.
#[derive(serde::Serialize)]
pub struct Json(pub Value);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(JsonVisitor).map(Self)
    }
}

/// The serde visitor that turns any value into JSON.
struct JsonVisitor;

/// Defines one visitor method for each scalar type, from the expression that converts it.
macro_rules! scalars {
    ($($method:ident($value:ident: $type:ty) => $json:expr;)*) => {$(
        fn $method<E>(self, $value: $type) -> Result<Value, E> {
            Ok($json)
        }
    )*};
}

/// Returns `number`, or `value` as text if JSON has no such number.
fn number_or_text(number: Option<Number>, value: impl ToString) -> Value {
    number.map_or_else(|| value.to_string().into(), Value::Number)
}

impl<'de> Visitor<'de> for JsonVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! {
        visit_bool(value: bool) => value.into();
        visit_i64(value: i64) => value.into();
        visit_u64(value: u64) => value.into();
        visit_i128(value: i128) => number_or_text(Number::from_i128(value), value);
        visit_u128(value: u128) => number_or_text(Number::from_u128(value), value);
        visit_f64(value: f64) => number_or_text(Number::from_f64(value), value);
        visit_str(value: &str) => value.into();
        visit_bytes(value: &[u8]) => value.into();
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| values.next_element().transpose())
            .map(|value| value.map(|Json(value)| value))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some((Json(key), Json(value))) = entries.next_entry()? {
            map.insert(
                key.as_str().map_or_else(|| key.to_string(), String::from),
                value,
            );
        }
        Ok(map.into())
    }
}
