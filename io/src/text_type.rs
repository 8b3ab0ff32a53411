//! The types of values that job files hold as text, such as dates and UUIDs.

use serde::{Deserialize, Serialize};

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
}
