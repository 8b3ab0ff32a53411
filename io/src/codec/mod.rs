//! How the bytes of a message become an element, and back.

#[cfg(feature = "avro")]
mod avro;

use std::fmt::Display;
use std::io::Write;

use panewise_sdk::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "avro")]
pub use avro::Avro;

/// Reads messages.
///
/// ```
/// use panewise::io::codec::{Decode, bad_record};
///
/// struct BigEndian;
///
/// impl Decode<u32> for BigEndian {
///     fn decode(&self, _topic: &str, bytes: &[u8]) -> panewise::Result<u32> {
///         bytes.try_into().map(u32::from_be_bytes).map_err(|_| bad_record("it does not have four bytes"))
///     }
/// }
/// assert_eq!(BigEndian.decode("readings", &[0, 0, 1, 2])?, 258);
/// # Ok::<(), panewise::Error>(())
/// ```
pub trait Decode<T>: Send + Sync + 'static {
    /// A [`bad_record`] can go to the rejects. Any other error fails the job.
    fn decode(&self, topic: &str, bytes: &[u8]) -> Result<T>;
}

/// Writes messages.
pub trait Encode<T>: Send + Sync + 'static {
    /// Appends one message.
    fn encode(&self, topic: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()>;

    /// Appends a message's key.
    fn encode_key(&self, topic: &str, key: &T, bytes: &mut Vec<u8>) -> Result<()> {
        self.encode(topic, key, bytes)
    }

    /// A value as text. With this, a value that `encode` turns down as a [`bad_record`] can go to the sink's rejects.
    fn show(&self, _value: &T) -> Option<String> {
        None
    }
}

/// The error for a message that is itself at fault.
pub fn bad_record(cause: impl Display) -> Error {
    Error::new(ErrorKind::BadRecord, cause)
}

/// One JSON value, through serde. A float that is not finite is written as `null`.
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl<T: DeserializeOwned> Decode<T> for Json {
    fn decode(&self, _: &str, bytes: &[u8]) -> Result<T> {
        serde_json::from_str(str::from_utf8(bytes).map_err(bad_record)?).map_err(bad_record)
    }
}

impl<T: Serialize> Encode<T> for Json {
    fn encode(&self, _: &str, value: &T, bytes: &mut Vec<u8>) -> Result<()> {
        serde_json::to_writer(bytes, value).map_err(|error| {
            Error::failed(format_args!("cannot write a record as JSON: {error}"))
                .help("map it to a type that JSON can hold")
        })
    }

    fn show(&self, value: &T) -> Option<String> {
        serde_json::to_string(value).ok()
    }
}

/// The bytes as they are.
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

/// Text. It reads a `String`, and writes anything with `Display`.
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

/// Reads each message with another codec, and puts its topic or routing key in front.
#[derive(Clone, Copy, Debug)]
pub struct WithTopic<C>(pub C);

impl<T, C: Decode<T>> Decode<(String, T)> for WithTopic<C> {
    fn decode(&self, topic: &str, bytes: &[u8]) -> Result<(String, T)> {
        Ok((topic.into(), self.0.decode(topic, bytes)?))
    }
}
