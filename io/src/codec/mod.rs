//! Codecs, which convert between the bytes of a message and an element.

#[cfg(feature = "avro")]
mod avro;
pub(crate) mod finite;

use std::fmt::Display;
use std::io::Write;

use panewise_sdk::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "avro")]
pub use avro::Avro;

/// A codec that decodes messages into elements of type `T`.
///
/// ```
/// use panewise::io::codec::{Decode, bad_record};
///
/// struct BigEndian;
///
/// impl Decode<u32> for BigEndian {
///     fn decode(&self, _topic: &str, bytes: &[u8]) -> panewise::Result<u32> {
///         let bytes = bytes.try_into().map_err(|_| bad_record("expected four bytes"))?;
///         Ok(u32::from_be_bytes(bytes))
///     }
/// }
/// assert_eq!(BigEndian.decode("readings", &[0, 0, 1, 2])?, 258);
/// # Ok::<(), panewise::Error>(())
/// ```
pub trait Decode<T>: Send + Sync + 'static {
    /// Decodes one message from `topic`. After a [`bad_record`] error, the message can go to the
    /// source's rejects (dead letters). Any other error fails the job.
    fn decode(&self, topic: &str, bytes: &[u8]) -> Result<T>;
}

/// A codec that encodes elements of type `T` as messages.
pub trait Encode<T>: Send + Sync + 'static {
    /// Appends the message for `value` to `bytes`.
    fn encode(&self, topic: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()>;

    /// Appends a message's key to `bytes`. By default, a key is encoded like a value.
    fn encode_key(&self, topic: &str, key: &T, bytes: &mut Vec<u8>) -> Result<()> {
        self.encode(topic, key, bytes)
    }

    /// Formats a value as text for a dead letter. If this returns text, a value for which `encode`
    /// fails with a [`bad_record`] error can go to the sink's rejects (dead letters).
    fn show(&self, _value: &T) -> Option<String> {
        None
    }
}

/// Returns an error that is caused by one bad message, as opposed to the job or a server.
pub fn bad_record(cause: impl Display) -> Error {
    Error::new(ErrorKind::BadRecord, cause)
}

/// A codec for one JSON value per message, which uses serde. A float that is not finite cannot be
/// written.
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl<T: DeserializeOwned> Decode<T> for Json {
    fn decode(&self, _: &str, bytes: &[u8]) -> Result<T> {
        serde_json::from_str(str::from_utf8(bytes).map_err(bad_record)?).map_err(bad_record)
    }
}

impl<T: Serialize> Encode<T> for Json {
    fn encode(&self, _: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()> {
        write_json(value, bytes, ErrorKind::BadRecord)
    }

    fn show(&self, value: &T) -> Option<String> {
        serde_json::to_string(value).ok()
    }
}

/// Appends a value as JSON. If JSON cannot hold the value, returns an error of the given kind.
pub(crate) fn write_json(
    value: &impl Serialize,
    bytes: &mut Vec<u8>,
    kind: ErrorKind,
) -> Result<()> {
    serde_json::to_writer(bytes, &finite::Finite(value)).map_err(|error| {
        Error::new(kind, format_args!("cannot write a record as JSON: {error}"))
            .help("map it to a value that JSON can hold, such as null or text")
    })
}

/// A codec that passes the bytes through unchanged.
#[derive(Clone, Copy, Debug)]
pub struct Raw;

impl Decode<Vec<u8>> for Raw {
    fn decode(&self, _: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes.into())
    }
}

impl<T: AsRef<[u8]>> Encode<T> for Raw {
    fn encode(&self, _: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend_from_slice(value.as_ref());
        Ok(())
    }
}

/// A codec for UTF-8 text. It decodes to a `String`, and encodes any type that has `Display`.
#[derive(Clone, Copy, Debug)]
pub struct Utf8;

impl Decode<String> for Utf8 {
    fn decode(&self, _: &str, bytes: &[u8]) -> Result<String> {
        str::from_utf8(bytes).map(String::from).map_err(bad_record)
    }
}

impl<T: Display> Encode<T> for Utf8 {
    fn encode(&self, _: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()> {
        write!(bytes, "{value}").map_err(Error::failed)
    }
}

/// A decoder that wraps another codec, and pairs each element with its message's topic or routing
/// key, as `(topic, element)`.
#[derive(Clone, Copy, Debug)]
pub struct WithTopic<C>(pub C);

impl<T, C: Decode<T>> Decode<(String, T)> for WithTopic<C> {
    fn decode(&self, topic: &str, bytes: &[u8]) -> Result<(String, T)> {
        Ok((topic.into(), self.0.decode(topic, bytes)?))
    }
}
