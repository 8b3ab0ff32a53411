//! One field as a serde deserializer.

use std::any::type_name;
use std::str::FromStr;

use panewise_sdk::time::Spelling;
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{Deserializer, Error, Visitor};
use serde::{Deserialize, Serialize};

use super::Fault;

/// How an input spells times and numbers, where their text leaves that open.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Locale {
    /// The order of day and month, and the zone.
    pub times: Spelling,
    /// Whether a comma comes before the decimals, and a dot or a space between thousands.
    pub decimal_comma: bool,
}

impl Locale {
    /// Under a decimal comma, a number as programs write it, if the text is one.
    pub fn plain_number(&self, text: &str) -> Option<String> {
        let text = Some(text.trim()).filter(|_| self.decimal_comma)?;
        let (whole, decimals) = text.split_once(',').unwrap_or((text, "0"));
        let is_digits =
            |part: &str| !part.is_empty() && part.bytes().all(|letter| letter.is_ascii_digit());
        let mut groups = whole
            .strip_prefix(['-', '+'])
            .unwrap_or(whole)
            .split(THOUSANDS);
        let first = groups
            .next()
            .filter(|first| is_digits(first) && is_digits(decimals))?;
        let is_number = groups.all(|group| {
            group.len() == 3 && is_digits(group) && first.len() <= 3 && !first.starts_with('0')
        });
        is_number.then(|| text.replace(THOUSANDS, "").replace(',', "."))
    }
}

const THOUSANDS: [char; 4] = ['.', ' ', '\u{a0}', '\u{202f}'];

pub(crate) struct Field<'a>(pub(crate) &'a str, pub(crate) Option<&'a Locale>);

impl Field<'_> {
    #[inline]
    fn parse<T: FromStr>(&self) -> Result<T, Fault> {
        if let Some(locale) = self.1.filter(|locale| locale.decimal_comma) {
            return locale
                .plain_number(self.0)
                .and_then(|plain| plain.parse().ok())
                .ok_or_else(|| self.is_not(type_name::<T>()));
        }
        self.0
            .parse()
            .or_else(|_| self.0.trim().parse())
            .map_err(|_| self.is_not(type_name::<T>()))
    }

    #[cold]
    fn is_not(&self, wanted: &str) -> Fault {
        let text: String = self.0.trim().chars().take(64).collect();
        if text.is_empty() {
            return Fault::custom(format_args!(
                "it is empty, where a `{wanted}` is needed; to allow that, make the field an `Option`"
            ));
        }
        let hint = if self.1.is_some_and(|locale| locale.decimal_comma) {
            " under `decimal_comma`"
        } else if text.contains(',') && text.replace([',', '.'], "").parse::<i128>().is_ok() {
            "; a comma could mark decimals or thousands, so state `decimal_comma` or write numbers without one"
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
        let plain = self.1.and_then(|locale| locale.plain_number(self.0));
        let text = plain.as_deref().unwrap_or(self.0);
        match (text.parse(), text.parse(), text.parse()) {
            (Ok(integer), ..) if is_number => visitor.visit_i64(integer),
            (_, Ok(float), _) if is_number && text.contains('.') => visitor.visit_f64(float),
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
        if self.0.is_empty() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        match self.1.filter(|_| name == Spelling::SERDE_NAME) {
            Some(locale) => visitor.visit_string(
                locale
                    .times
                    .parse(self.0)
                    .map_err(Fault::custom)?
                    .to_string(),
            ),
            None => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let text = self.0.trim();
        let loosely = names
            .iter()
            .find(|name| !names.contains(&text) && name.eq_ignore_ascii_case(text));
        visitor.visit_enum(BorrowedStrDeserializer::new(
            loosely.copied().unwrap_or(text),
        ))
    }

    #[inline]
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { bytes byte_buf unit unit_struct seq tuple tuple_struct map struct identifier }
}
