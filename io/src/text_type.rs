//! The types of values that job files hold as text, such as dates and UUIDs, and the serde protocol
//! that carries those types.
//!
//! - **Writing.** [`TypedText`] serializes as a newtype struct around its text. The name of the
//!   struct gives the type. A serializer that does not know the name writes the plain text.
//! - **Reading.** A type that wants declared types asks for a newtype struct with the name
//!   [`DeclaredValue::SERDE_NAME`]. A deserializer that knows the name may answer with an enum,
//!   which [`DeclaredValue::from_enum`] reads. Any other answer is an ordinary value.

use std::iter::once;

use serde::de::value::{MapAccessDeserializer, MapDeserializer};
use serde::de::{EnumAccess, Error, VariantAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

/// The type that an input has declared for a value that is held as text. An expression treats such
/// a value as any other text, and an output that has the type writes the value with that type.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TextType {
    /// Text that has no declared type.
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

/// The name that marks text of each type in serde.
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

    /// Returns the type that the name of a serde newtype marks, if any.
    pub(crate) fn of_marker(name: &str) -> Option<Self> {
        let (text_type, _) = MARKERS.iter().find(|(_, marker)| *marker == name)?;
        Some(*text_type)
    }
}

/// Text that tells a sink its type. Any other serializer sees the plain text.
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

/// A value whose type a source has declared, and for which serde has no type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeclaredValue {
    /// Text in the standard form of its type.
    Text(String, TextType),
    /// A number within JSON that neither a 64-bit integer nor a float holds.
    JsonNumber(String),
}

impl DeclaredValue {
    /// The name of the newtype struct that a type requests if it wants declared values. Its visitor
    /// must accept any value, a newtype struct around any value, and an enum.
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
