//! The canonical, self-describing encoding of users' values, and the key groups that derive from it.
//!
//! Equal values encode alike (map entries are sorted), so bytes can stand in for `Eq`. `Some(x)` is
//! tagged and the format calls itself human-readable, so `Option<Option<T>>`, `flatten` and `untagged`
//! all survive. A value is a tag byte and its payload:
//!
//! | Tag | Payload |
//! | --- | --- |
//! | unit, none, false, true | nothing |
//! | unsigned, negative | the number, or −1 less the number, as LEB128 |
//! | wide unsigned, wide negative | 16 bytes, little-endian, for integers that 8 do not hold |
//! | f32, f64 | 8 bytes, little-endian |
//! | text, bytes | the length as LEB128, then that many bytes |
//! | some | a value |
//! | sequence, map | values, or keys and values, then the tag *end* |
//!
//! A struct is a map from field names. A unit variant is its name, and any other variant a map from its
//! name to its content.

mod decode;
mod encode;
mod encoded;

use std::any::type_name;
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, ErrorKind, Result};
use encode::{Encoder, Output};
pub use encoded::Encoded;

/// The number of parts into which keys are hashed, and so the greatest parallelism.
pub const KEY_GROUPS: usize = 128;

mod tag {
    pub(super) const UNIT: u8 = 0;
    pub(super) const NONE: u8 = 1;
    pub(super) const SOME: u8 = 2;
    pub(super) const FALSE: u8 = 3;
    pub(super) const TRUE: u8 = 4;
    pub(super) const UNSIGNED: u8 = 5;
    pub(super) const NEGATIVE: u8 = 6;
    pub(super) const WIDE_UNSIGNED: u8 = 7;
    pub(super) const WIDE_NEGATIVE: u8 = 8;
    pub(super) const F32: u8 = 9;
    pub(super) const F64: u8 = 10;
    pub(super) const TEXT: u8 = 11;
    pub(super) const BYTES: u8 = 12;
    pub(super) const SEQUENCE: u8 = 13;
    pub(super) const MAP: u8 = 14;
    pub(super) const END: u8 = 15;
}

/// The canonical encoding of a value.
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(32);
    append(&mut bytes, value).map(|()| bytes)
}

#[inline]
pub(crate) fn append<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) -> Result<()> {
    value
        .serialize(&mut Encoder(bytes))
        .map_err(|fault| fault.about::<T>(ErrorKind::Failed, "encoded"))
}

pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    take(&mut bytes)
}

/// Decodes the value at the start of `bytes`, and moves past it.
#[inline]
pub(crate) fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    take_noting(bytes).map(|(value, _)| value)
}

/// The same, and says whether the type has passed over any part of the value.
#[inline]
fn take_noting<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<(T, bool)> {
    let mut decoder = decode::Decoder(bytes, false);
    let value = T::deserialize(&mut decoder)
        .map_err(|fault| fault.about::<T>(ErrorKind::Undecodable, "decoded"))?;
    *bytes = decoder.0;
    Ok((value, decoder.1))
}

/// As [`take`], and fails if the value has a field that the type no longer has. One that it writes and does not read is
/// no loss.
#[inline]
pub(crate) fn take_whole<T: Serialize + DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    let (value, has_skipped) = take_noting(bytes)?;
    if has_skipped && !take_noting::<T>(&mut &*encode(&value)?)?.1 {
        return Err(Fault("it has a field that would be lost".into())
            .about::<T>(ErrorKind::Undecodable, "decoded"));
    }
    Ok(value)
}

/// Checks that a value comes back from its encoding, and then encodes the same. Returns the copy.
pub(crate) fn round_trip<T: Serialize + DeserializeOwned>(value: &T) -> Result<T> {
    let bytes = encode(value)?;
    let copy = decode(&bytes)?;
    if encode(&copy)? != bytes {
        let cause = format!(
            "a `{}` encodes differently after it has been decoded",
            type_name::<T>()
        );
        return Err(Error::failed(cause).help(
            "make its Serialize and Deserialize agree, and use BTreeSet in place of HashSet",
        ));
    }
    Ok(copy)
}

/// The key group of a key, below [`KEY_GROUPS`].
///
/// This is version 1 of the hash: XXH3 chained over the key's numbers and strings in serde's order, from
/// the seed 0. Field names and the width of integers play no part. It must never change silently, since
/// state is divided by it.
#[inline]
pub(crate) fn key_group<K: Serialize>(key: &K) -> Result<usize> {
    let mut encoder = Encoder(Chain(0));
    key.serialize(&mut encoder)
        .map_err(|fault| fault.about::<K>(ErrorKind::Failed, "encoded"))?;
    Ok((encoder.0.0 % KEY_GROUPS as u64) as usize)
}

/// Which of `instances` owns a key group. Each owns a contiguous range.
#[inline]
pub(crate) fn owner(group: usize, instances: usize) -> usize {
    group * instances / KEY_GROUPS
}

struct Chain(u64);

impl Output for Chain {
    #[inline]
    fn tag(&mut self, _: u8) {}

    #[inline]
    fn raw(&mut self, bytes: &[u8]) {
        self.0 = xxh3_64_with_seed(bytes, self.0);
    }

    #[inline]
    fn integer(&mut self, _: u8, bits: u64) {
        self.raw(&bits.to_le_bytes());
    }

    #[inline]
    fn sized(&mut self, _: u8, bytes: &[u8]) {
        self.raw(bytes);
    }

    #[inline]
    fn field_name(&mut self, _: &str) {}
}

/// What serde reports while encoding or decoding.
#[derive(Debug)]
struct Fault(Box<str>);

impl Fault {
    #[cold]
    fn about<T: ?Sized>(self, kind: ErrorKind, verb: &str) -> Error {
        // The paths of the types only hide their names.
        let parts = type_name::<T>()
            .split_inclusive(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
        let name = String::from_iter(parts.filter_map(|part| part.rsplit("::").next()));
        Error::new(kind, format_args!("a `{name}` cannot be {verb}: {self}"))
            .help("keys and values that are grouped or stored must survive Serialize followed by Deserialize")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Fault {}

impl serde::ser::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

impl serde::de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Shape {
        Dot,
        Circle(f32),
        Line(i8, u128),
        Box { wide: bool },
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Loose {
        Address(std::net::Ipv4Addr),
        Shape(Shape),
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Awkward {
        nested: Option<Option<u8>>,
        null: Option<Value>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        loose: Vec<Loose>,
        #[serde(flatten)]
        rest: HashMap<String, Value>,
    }

    #[test]
    fn awkward_types_come_back_equal() {
        let shapes = vec![
            Shape::Dot,
            Shape::Circle(0.1),
            Shape::Line(-3, u128::MAX),
            Shape::Box { wide: true },
        ];
        let plain = (shapes, i128::MIN, 'ß', ());
        assert_eq!(round_trip(&plain).unwrap(), plain);

        let awkward = Awkward {
            nested: Some(None),
            null: Some(Value::Null),
            loose: vec![
                Loose::Address([127, 0, 0, 1].into()),
                Loose::Shape(Shape::Box { wide: false }),
            ],
            rest: [
                ("a".into(), json!([1, -2.5, {"b": null}])),
                ("z".into(), json!("text")),
            ]
            .into(),
        };
        assert_eq!(round_trip(&awkward).unwrap(), awkward);
    }

    #[test]
    fn maps_encode_alike_in_any_order_and_hash_sets_are_caught() {
        let up: HashMap<u32, u32> = (0..99).map(|n| (n, n)).collect();
        let down: HashMap<u32, u32> = (0..99).rev().map(|n| (n, n)).collect();
        assert_eq!(encode(&up).unwrap(), encode(&down).unwrap());

        let error = round_trip(&HashSet::<u32>::from_iter(0..99)).unwrap_err();
        assert!(error.to_string().contains("BTreeSet"), "{error}");
    }

    #[test]
    fn truncated_bytes_are_an_error() {
        let bytes = encode(&(vec![Shape::Line(1, 2)], "text")).unwrap();
        for cut in 0..bytes.len() {
            assert!(decode::<(Vec<Shape>, String)>(&bytes[..cut]).is_err());
        }
    }

    #[test]
    fn key_groups_follow_the_documented_hash() {
        let chained = xxh3_64_with_seed(&7_u64.to_le_bytes(), xxh3_64_with_seed(b"JFK", 0));
        assert_eq!(key_group(&("JFK", 7_u8)).unwrap() as u64, chained % 128);
        assert_eq!(key_group(&("JFK", 7_i64)).unwrap() as u64, chained % 128);
    }
}
