//! Labels a string with the data type that it represents, such as a date or a UUID, and carries
//! that label through serde.
//!
//! A pipeline that is written in YAML has no Rust types for its rows. If its input has a typed
//! value, such as a PostgreSQL `date`, the row holds the value as a string with a `TextType` as its
//! label, so that a sink can write a date again.
//!
//! - **Writing.** [`TypedText`] serializes as a newtype struct around its text. The name of the
//!   struct (the *marker*) gives the data type. A serializer that does not know the marker writes
//!   an ordinary string.
//! - **Reading.** A Rust type whose `Deserialize` implementation wants the labels asks for a
//!   newtype struct with the name [`DeclaredValue::SERDE_NAME`]. A deserializer that knows the name
//!   may answer with an enum, which [`DeclaredValue::from_enum`] reads. Any other answer is an
//!   ordinary value.

use std::iter::once;

use serde::de::value::{MapAccessDeserializer, MapDeserializer};
use serde::de::{EnumAccess, Error, VariantAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

/// The data type that an input, such as a PostgreSQL table or an Avro schema, has declared for a
/// value that is held as text.
///
/// The expressions with which a YAML pipeline filters rows and computes fields treat such a value
/// like any other string. A sink whose format has the same data type writes the value as that type,
/// for example as a date instead of a string.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TextType {
    /// Ordinary text, for which the input has declared no other data type.
    #[default]
    Plain,
    /// A number in JSON's syntax, with any number of digits.
    Number,
    /// A date, such as `2026-05-01`.
    Date,
    /// A time of day, such as `12:34:56` or `12:34:56.789`.
    TimeOfDay,
    /// A date and time without a zone, such as `2026-05-01T12:34:56`.
    LocalDateTime,
    /// A UUID, in lower case and with hyphens.
    Uuid,
    /// Bytes, as `\x` followed by two hexadecimal digits for each byte.
    Bytes,
    /// An instant in UTC, such as `2026-05-01T12:34:56Z`, with up to nine decimals.
    Instant,
}

/// The marker of each data type: the name of its serde newtype struct or enum variant.
const MARKERS: [(TextType, &str); 7] = [
    (TextType::Number, "$panewise::Number"),
    (TextType::Date, "$panewise::Date"),
    (TextType::TimeOfDay, "$panewise::TimeOfDay"),
    (TextType::LocalDateTime, "$panewise::LocalDateTime"),
    (TextType::Uuid, "$panewise::Uuid"),
    (TextType::Bytes, "$panewise::Bytes"),
    (TextType::Instant, "$panewise::Instant"),
];

/// The name of the variant for [`DeclaredValue::JsonNumber`].
const JSON_NUMBER_MARKER: &str = "$panewise::JsonNumber";

impl TextType {
    fn marker(self) -> Option<&'static str> {
        let (_, marker) = MARKERS.iter().find(|(text_type, _)| *text_type == self)?;
        Some(marker)
    }

    /// Returns the data type that the name of a serde newtype marks, if any.
    pub(crate) fn of_marker(name: &str) -> Option<Self> {
        let (text_type, _) = MARKERS.iter().find(|(_, marker)| *marker == name)?;
        Some(*text_type)
    }
}

/// Text that tells Panewise's sinks which data type it represents. Any other serializer sees an
/// ordinary string.
///
/// ```
/// use panewise::io::{TextType, TypedText};
///
/// let day = TypedText("2026-05-01", TextType::Date);
/// assert_eq!(serde_json::to_string(&day)?, r#""2026-05-01""#);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TypedText<'a>(pub &'a str, pub TextType);

impl Serialize for TypedText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(text, text_type) = *self;
        match text_type.marker() {
            Some(marker) => serializer.serialize_newtype_struct(marker, text),
            None => serializer.serialize_str(text),
        }
    }
}

/// A value that serde's data model cannot represent, such as a date or a very long number, as text
/// together with the data type that the input has declared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeclaredValue {
    /// Text in the format that its `TextType` documents.
    Text(String, TextType),
    /// A number within JSON that neither a 64-bit integer nor a float holds exactly.
    JsonNumber(String),
}

impl DeclaredValue {
    /// The name of the newtype struct that a Rust type requests from a deserializer if it wants a
    /// `DeclaredValue`. That type's visitor must accept any value, a newtype struct around any
    /// value, and an enum.
    pub const SERDE_NAME: &str = "$panewise::DeclaredValue";

    /// Reads the enum with which a deserializer has answered.
    pub fn from_enum<'de, A: EnumAccess<'de>>(access: A) -> Result<Self, A::Error> {
        let (marker, content): (String, _) = access.variant()?;
        match TextType::of_marker(&marker) {
            Some(text_type) => Ok(Self::Text(content.newtype_variant()?, text_type)),
            None if marker == JSON_NUMBER_MARKER => content.newtype_variant().map(Self::JsonNumber),
            None => Err(A::Error::unknown_variant(&marker, &[])),
        }
    }

    /// Answers a request for the newtype struct [`Self::SERDE_NAME`] with this value.
    pub fn visit<'de, V: Visitor<'de>, E: Error>(self, visitor: V) -> Result<V::Value, E> {
        let (marker, text) = match self {
            Self::Text(text, text_type) => (text_type.marker(), text),
            Self::JsonNumber(text) => (Some(JSON_NUMBER_MARKER), text),
        };
        let Some(marker) = marker else {
            return visitor.visit_string(text);
        };
        let entry = MapDeserializer::new(once((marker, text)));
        visitor.visit_enum(MapAccessDeserializer::new(entry))
    }
}
