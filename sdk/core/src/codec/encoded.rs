//! A value that has been encoded, and that can be decoded later, even as another Rust type.

use std::fmt;

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::Result;

/// A value in the self-describing encoding that checkpoints use.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Encoded(pub Vec<u8>);

impl Encoded {
    /// Encodes a value.
    pub fn new<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        super::encode(value).map(Self)
    }

    /// Decodes the value, as any type that fits the value's serde form.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        super::decode(&self.0)
    }

    /// Decodes each of `values`.
    pub fn decode_all<T: DeserializeOwned>(values: &[Self]) -> Result<Vec<T>> {
        values.iter().map(Self::decode).collect()
    }

    /// Encodes a value and decodes it again, and returns the encoding. A value that could not be
    /// read back from a checkpoint thus causes an error when it is written, instead of at the
    /// restore.
    pub(crate) fn checked<T: Serialize + DeserializeOwned>(value: &T) -> Result<Self> {
        let encoded = Self::new(value)?;
        encoded.decode::<T>()?;
        Ok(encoded)
    }
}

impl Serialize for Encoded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Encoded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EncodedVisitor;

        impl Visitor<'_> for EncodedVisitor {
            type Value = Encoded;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an encoded value")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Encoded, E> {
                Ok(Encoded(bytes.into()))
            }
        }

        deserializer.deserialize_bytes(EncodedVisitor)
    }
}
