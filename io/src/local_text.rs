//! Carries text whose meaning depends on the locale of its input, such as `1.234,50` or
//! `03/04/2013`, through serde to the sinks that convert text to the data type of a column or
//! field.
//!
//! A *locale* is the user's options for how an input writes numbers and times: `decimal_comma`, the
//! order of day and month, and the time zone. A *job file*, which the errors mention, is a pipeline
//! written in YAML.

use serde::ser::Error;
use serde::{Serialize, Serializer};

use crate::locale::Locale;
use crate::record_error::RecordError;
use crate::text_type::{TextType, TypedText};

/// The cause and the help text of the error for a time that is written to a column of dates.
#[cfg(any(feature = "parquet", feature = "postgres"))]
pub(crate) const TIME_AS_DATE: (&str, &str) = (
    "is a time, whose day depends on a time zone, and the column holds dates",
    "write the day that you mean as text such as 2026-04-01, with `formatTime` in a job file, or \
     use a timestamp column",
);

/// Text, the data type that its input declared for it, and the locale of that input. The PostgreSQL
/// sink and the Avro codec parse the text under that locale if they write it to a column or field
/// that holds numbers or times.
///
/// Any other serializer sees a tuple of the three parts, or just the text if the locale is the
/// default or the data type is `TextType::Number`.
#[derive(Clone, Copy, Debug)]
pub struct LocalText<'a>(pub &'a str, pub TextType, pub Locale);

impl LocalText<'_> {
    /// The name of the serde newtype around the parts.
    pub(crate) const MARKER: &'static str = "$panewise::LocalText";

    /// Returns the parts within a newtype that has the name [`Self::MARKER`].
    pub(crate) fn content<T: Serialize + ?Sized>(
        parts: &T,
    ) -> Result<(String, TextType, Locale), RecordError> {
        let json = serde_json::to_string(parts).map_err(RecordError::custom)?;
        serde_json::from_str(&json).map_err(RecordError::custom)
    }
}

impl Serialize for LocalText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(text, text_type, locale) = *self;
        // Text with `TextType::Number` is in JSON's syntax, whatever the locale.
        if locale == Locale::default() || text_type == TextType::Number {
            return TypedText(text, text_type).serialize(serializer);
        }
        serializer.serialize_newtype_struct(Self::MARKER, &(text, text_type, locale))
    }
}

/// Rewrites a number so that it has a decimal point and no thousands separators. Fails if a
/// separator has no meaning under the locale. The error is a phrase such as "has a comma", in front
/// of which the caller puts the text.
#[cfg(any(feature = "avro", feature = "postgres"))]
pub(crate) fn number_text(
    text: &str,
    locale: Locale,
) -> Result<std::borrow::Cow<'_, str>, &'static str> {
    if let Some(plain) = locale.plain_number(text) {
        Ok(plain.into())
    } else if locale.decimal_comma && text.contains([',', '.']) {
        Err("is not a number under `decimal_comma`")
    } else if text.contains(',') {
        Err(
            "has a comma, which could mark decimals or thousands, so state `decimal_comma` or \
             write numbers without one",
        )
    } else {
        Ok(text.into())
    }
}
