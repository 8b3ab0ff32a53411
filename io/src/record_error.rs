//! The error type of the serializers and deserializers that convert one record.

use std::fmt;

/// An error in serializing or deserializing one record.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RecordError {
    /// The record's Rust type needs a field for which the input has no column.
    #[error("the header has no column `{0}`")]
    Missing(&'static str),
    #[error("{0}")]
    Other(String),
}

impl serde::de::Error for RecordError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }

    fn missing_field(field: &'static str) -> Self {
        Self::Missing(field)
    }
}

impl serde::ser::Error for RecordError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }
}
