//! A serde deserializer for the text of one CSV field.
//!
//! The input's *locale* is the user's options for how the input writes numbers and times:
//! `decimal_comma` (as in `1.234,50`), the order of day and month, and the time zone.
//! `Locale::plain_number` rewrites a number with a decimal comma in Rust's syntax, as `1234.50`.

use std::any::type_name;
use std::str::FromStr;

use panewise_sdk::time::Spelling;
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{Deserializer, Error, Visitor};

use crate::locale::Locale;
use crate::record_error::RecordError;

/// A deserializer for one field: the field's text, and the input's locale unless that is the
/// default.
pub(crate) struct Field<'a>(pub(crate) &'a str, pub(crate) Option<&'a Locale>);

impl<'a> Field<'a> {
    #[inline(always)]
    fn text(&self) -> &'a str {
        let Self(text, _) = *self;
        text
    }

    #[inline(always)]
    fn locale(&self) -> Option<&'a Locale> {
        let Self(_, locale) = *self;
        locale
    }
}

impl Field<'_> {
    /// Parses the field as a number or a character, allowing spaces around it.
    #[inline]
    fn parse<T: FromStr>(&self) -> Result<T, RecordError> {
        if let Some(locale) = self.locale().filter(|locale| locale.decimal_comma) {
            return locale
                .plain_number(self.text())
                .and_then(|plain| plain.parse().ok())
                .ok_or_else(|| self.invalid_value(type_name::<T>()));
        }
        self.text()
            .parse()
            .or_else(|_| self.text().trim().parse())
            .map_err(|_| self.invalid_value(type_name::<T>()))
    }

    /// Returns the error for a field that is not a valid value of the Rust type named `wanted`.
    #[cold]
    fn invalid_value(&self, wanted: &str) -> RecordError {
        let text: String = self.text().trim().chars().take(64).collect();
        if text.is_empty() {
            return RecordError::custom(format_args!(
                "it is empty, where a `{wanted}` is needed; to allow that, make the field an \
                 `Option`"
            ));
        }
        let hint = if self.locale().is_some_and(|locale| locale.decimal_comma) {
            " under `decimal_comma`"
        } else if text.contains(',') && text.replace([',', '.'], "").parse::<i128>().is_ok() {
            "; a comma could mark decimals or thousands, so state `decimal_comma` or write \
             numbers without one"
        } else if ["na", "n/a", "null", "none", "-"].contains(&&*text.to_lowercase()) {
            "; leave a missing value empty, or read the column as text"
        } else {
            ""
        };
        RecordError::custom(format_args!("`{text}` is not a valid `{wanted}`{hint}"))
    }
}

/// Implements `deserialize_*` methods that parse the field's text.
macro_rules! deserialize_by_parsing {
    ($($method:ident $visit:ident),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
            visitor.$visit(self.parse()?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = RecordError;

    /// Infers from the text whether the value is a number, a boolean or a string. Serde calls this
    /// if the record's Rust type does not say which it wants, as under `#[serde(flatten)]`. Digits
    /// after a leading zero stay text, so that a code such as 00123 keeps its meaning.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        let is_number = match self.text().trim_start_matches('-').as_bytes() {
            [b'0', b'0'..=b'9', ..] => false,
            [first, ..] => first.is_ascii_digit(),
            [] => false,
        };
        let plain = self
            .locale()
            .and_then(|locale| locale.plain_number(self.text()));
        let text = plain.as_deref().unwrap_or(self.text());
        if is_number && let Ok(integer) = text.parse() {
            visitor.visit_i64(integer)
        } else if is_number
            && text.contains('.')
            && let Ok(float) = text.parse()
        {
            visitor.visit_f64(float)
        } else if let Ok(boolean) = text.parse() {
            visitor.visit_bool(boolean)
        } else {
            visitor.visit_borrowed_str(self.text())
        }
    }

    deserialize_by_parsing!(
        deserialize_i8 visit_i8, deserialize_i16 visit_i16, deserialize_i32 visit_i32,
        deserialize_i64 visit_i64,
        deserialize_i128 visit_i128, deserialize_u8 visit_u8, deserialize_u16 visit_u16,
        deserialize_u32 visit_u32,
        deserialize_u64 visit_u64, deserialize_u128 visit_u128, deserialize_f32 visit_f32,
        deserialize_f64 visit_f64,
        deserialize_char visit_char
    );

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        match &*self.text().trim().to_ascii_lowercase() {
            "true" | "yes" | "1" => visitor.visit_bool(true),
            "false" | "no" | "0" => visitor.visit_bool(false),
            _ => Err(self.invalid_value("bool")),
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        visitor.visit_borrowed_str(self.text())
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        visitor.visit_borrowed_str(self.text())
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        if self.text().is_empty() {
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
    ) -> Result<V::Value, RecordError> {
        // `Timestamp` deserializes as a newtype with this reserved name. Its text is parsed by the
        // input's locale here, and passed on in RFC 3339 form.
        if let Some(locale) = self.locale()
            && name == Spelling::SERDE_NAME
        {
            let time = locale
                .times
                .parse(self.text())
                .map_err(RecordError::custom)?;
            return visitor.visit_string(time.to_string());
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, RecordError> {
        let text = self.text().trim();
        let case_insensitive_match = names
            .iter()
            .find(|name| !names.contains(&text) && name.eq_ignore_ascii_case(text));
        visitor.visit_enum(BorrowedStrDeserializer::new(
            case_insensitive_match.copied().unwrap_or(text),
        ))
    }

    #[inline]
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bytes byte_buf unit unit_struct seq tuple tuple_struct map struct identifier
    }
}
