//! Decodes any stored value as JSON, without knowing its type.

use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Number, Value};

/// The most map keys that may enclose a map. A key becomes text, which escapes the keys within it, so
/// each level can double the text's length.
const MAX_KEY_DEPTH: usize = 4;

/// A stored value as JSON. What JSON cannot represent becomes text: a map key that is not text, a
/// very large integer, or a float that is not finite.
#[derive(serde::Serialize)]
pub struct Json(pub Value);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        JsonVisitor { key_depth: 0 }
            .deserialize(deserializer)
            .map(Self)
    }
}

/// The serde visitor that turns any value into JSON.
#[derive(Clone, Copy)]
struct JsonVisitor {
    /// The number of map keys that enclose the value.
    key_depth: usize,
}

impl<'de> DeserializeSeed<'de> for JsonVisitor {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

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
        std::iter::from_fn(|| values.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        if self.key_depth > MAX_KEY_DEPTH {
            return Err(A::Error::custom(format_args!(
                "map keys are nested in other keys more than {MAX_KEY_DEPTH} levels deep"
            )));
        }
        let key_visitor = Self {
            key_depth: self.key_depth + 1,
        };
        let mut map = Map::new();
        while let Some((key, value)) = entries.next_entry_seed(key_visitor, self)? {
            map.insert(
                key.as_str().map_or_else(|| key.to_string(), String::from),
                value,
            );
        }
        Ok(map.into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use panewise_sdk::checkpoint::Encoded;
    use serde::Serialize;

    use super::*;

    #[derive(Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
    struct Keys(BTreeMap<Keys, u8>);

    fn decode_nested(depth: usize) -> panewise_sdk::Result<Json> {
        let keys = (0..depth).fold(Keys::default(), |key, _| Keys([(key, 1)].into()));
        Encoded::new(&keys)?.decode()
    }

    #[test]
    fn keys_within_keys_are_text_up_to_a_limit() {
        assert_eq!(
            decode_nested(2).unwrap().0.to_string(),
            r#"{"{\"{}\":1}":1}"#
        );
        let error = decode_nested(60).err().unwrap().to_string();
        assert!(error.contains("nested in other keys"), "{error}");
    }
}
