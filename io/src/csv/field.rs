//! One field as a serde deserializer.

use std::any::type_name;
use std::str::FromStr;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{Deserializer, Error, Visitor};

use super::Fault;

pub(crate) struct Field<'a>(pub(crate) &'a str);

impl Field<'_> {
    #[inline]
    fn parse<T: FromStr>(&self) -> Result<T, Fault> {
        self.0.parse().or_else(|_| self.0.trim().parse()).map_err(|_| self.is_not(type_name::<T>()))
    }

    #[cold]
    fn is_not(&self, wanted: &str) -> Fault {
        let text: String = self.0.trim().chars().take(64).collect();
        if text.is_empty() {
            return Fault::custom(format_args!(
                "it is empty, where a `{wanted}` is needed; to allow that, make the field an `Option`"
            ));
        }
        let hint = if text.contains(',') && text.replace([',', '.'], "").parse::<i128>().is_ok() {
            "; a comma could mark decimals or thousands, so write numbers without one"
        } else if ["na", "n/a", "null", "none", "-"].contains(&&*text.to_lowercase()) {
            "; leave a missing value empty, or read the column as text"
        } else {
            ""
        };
        Fault::custom(format_args!("`{text}` is not a valid `{wanted}`{hint}"))
    }
}

macro_rules! parsed {
    ($($method:ident $visit:ident),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            visitor.$visit(self.parse()?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = Fault;

    /// For a type that does not say what it wants, such as one under `flatten`. Digits after a leading
    /// zero stay text, so that a code such as 00123 keeps its meaning.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let is_number = match self.0.trim_start_matches('-').as_bytes() {
            [b'0', b'0'..=b'9', ..] => false,
            [first, ..] => first.is_ascii_digit(),
            [] => false,
        };
        match (self.0.parse(), self.0.parse(), self.0.parse()) {
            (Ok(integer), ..) if is_number => visitor.visit_i64(integer),
            (_, Ok(float), _) if is_number && self.0.contains('.') => visitor.visit_f64(float),
            (.., Ok(truth)) => visitor.visit_bool(truth),
            _ => visitor.visit_borrowed_str(self.0),
        }
    }

    parsed!(
        deserialize_i8 visit_i8, deserialize_i16 visit_i16, deserialize_i32 visit_i32, deserialize_i64 visit_i64,
        deserialize_i128 visit_i128, deserialize_u8 visit_u8, deserialize_u16 visit_u16, deserialize_u32 visit_u32,
        deserialize_u64 visit_u64, deserialize_u128 visit_u128, deserialize_f32 visit_f32, deserialize_f64 visit_f64,
        deserialize_char visit_char
    );

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &*self.0.trim().to_ascii_lowercase() {
            "true" | "yes" | "1" => visitor.visit_bool(true),
            "false" | "no" | "0" => visitor.visit_bool(false),
            _ => Err(self.is_not("bool")),
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_borrowed_str(self.0)
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_borrowed_str(self.0)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.0.is_empty() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let text = self.0.trim();
        let loosely = names.iter().find(|name| !names.contains(&text) && name.eq_ignore_ascii_case(text));
        visitor.visit_enum(BorrowedStrDeserializer::new(loosely.copied().unwrap_or(text)))
    }

    #[inline]
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { bytes byte_buf unit unit_struct seq tuple tuple_struct map struct identifier }
}
