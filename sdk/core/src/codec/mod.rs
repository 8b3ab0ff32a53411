//! The canonical, self-describing encoding of users' values, and the hash that assigns a key to its
//! key group.
//!
//! Equal values have equal encodings (map entries are sorted), so comparing bytes can replace `Eq`.
//! `Some(x)` has its own tag and the format tells serde that it is human-readable, so
//! `Option<Option<T>>` and serde's `flatten` and `untagged` attributes all survive a round trip. A
//! value is a tag byte followed by a payload:
//!
//! | Tag | Payload |
//! | --- | --- |
//! | unit, none, false, true | nothing |
//! | unsigned, negative | the number `n`, or `-1 - n` if `n` is negative, as LEB128 |
//! | wide unsigned, wide negative | 16 bytes, little-endian, for integers wider than 8 bytes |
//! | f32, f64 | 8 bytes, little-endian |
//! | text, bytes | the length as LEB128, then that many bytes |
//! | some | a value |
//! | sequence, map | values, or keys and values, then the tag *end* |
//!
//! A struct is a map from field names to values. A unit variant is its name, and any other variant
//! is a map from its name to its content. Values nest at most [`MAX_DEPTH`] levels deep.

mod decode;
mod encode;
mod encoded;

use std::any::type_name;
use std::cell::Cell;
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, ErrorKind, Result};
use decode::Decoder;
use encode::{Encoder, Output};
pub use encoded::Encoded;

/// The number of key groups into which keys are hashed, which is also the maximum parallelism. As
/// in Flink, a key group is the unit in which keyed state is divided among parallel instances.
pub const KEY_GROUPS: usize = 128;

/// The most levels of options, sequences and maps in one value. Decoding is recursive, so without a
/// limit damaged input could use any amount of stack.
const MAX_DEPTH: usize = 10_000;

/// The largest buffer that a thread keeps for its next encoding.
const MAX_REUSED_BYTES: usize = 1 << 16;

/// The tag bytes. Checkpoints store these numbers.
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

/// Returns the canonical encoding of a value.
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    with_encoding(value, <[u8]>::to_vec)
}

/// Calls `read` with the canonical encoding of a value, which is written to a reused buffer.
#[inline]
pub(crate) fn with_encoding<T: Serialize + ?Sized, R>(
    value: &T,
    read: impl FnOnce(&[u8]) -> R,
) -> Result<R> {
    thread_local! {
        static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut bytes = BUFFER.take();
    bytes.clear();
    append(&mut bytes, value)?;
    let result = read(&bytes);
    if bytes.capacity() <= MAX_REUSED_BYTES {
        BUFFER.set(bytes);
    }
    Ok(result)
}

/// Appends the canonical encoding of a value to `bytes`.
#[inline]
pub(crate) fn append<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) -> Result<()> {
    value
        .serialize(&mut Encoder::new(bytes))
        .map_err(CodecError::while_encoding::<T>)
}

/// Decodes the value at the start of `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    take(&mut bytes)
}

/// Decodes the value at the start of `bytes`, and advances `bytes` past the value.
#[inline]
pub(crate) fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    take_noting_skips(bytes).map(|(value, _)| value)
}

/// Decodes a value as [`take`] does, and also returns whether `T` ignored any part of the value.
#[inline]
fn take_noting_skips<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<(T, bool)> {
    let mut decoder = Decoder::new(bytes);
    let value = T::deserialize(&mut decoder).map_err(CodecError::while_decoding::<T>)?;
    *bytes = decoder.remaining;
    Ok((value, decoder.has_skipped))
}

/// Decodes a value as [`take`] does, but fails if the value has a field that `T` no longer has. A
/// field that `T` itself writes but never reads does not count as lost.
#[inline]
pub(crate) fn take_lossless<T: Serialize + DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    let (value, has_skipped) = take_noting_skips(bytes)?;
    if has_skipped {
        // If `T` also skips part of its own encoding, `T` has a field that it writes but never
        // reads, and that field explains the skip.
        let encoded_again = encode(&value)?;
        let (_, skips_own_fields) = take_noting_skips::<T>(&mut encoded_again.as_slice())?;
        if !skips_own_fields {
            let error = CodecError("it has a field that would be lost".into());
            return Err(error.while_decoding::<T>());
        }
    }
    Ok(value)
}

/// Encodes and decodes a value, checks that the copy has the same encoding, and returns the copy.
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

/// Returns the key group of a key, which is below [`KEY_GROUPS`].
///
/// This is version 1 of the hash: XXH3 chained over the key's numbers and strings in serde's order,
/// from the seed 0. Field names and the width of integers do not affect the hash. The hash must
/// never change silently, because stored state is partitioned by key group.
#[inline]
pub(crate) fn key_group<K: Serialize>(key: &K) -> Result<usize> {
    Ok((key_hash(key)? % KEY_GROUPS as u64) as usize)
}

/// Returns the hash from which [`key_group`] is computed. The hash is the same in every process and
/// release.
#[inline]
pub(crate) fn key_hash<K: Serialize>(key: &K) -> Result<u64> {
    let mut encoder = Encoder::new(KeyHasher { hash: 0 });
    key.serialize(&mut encoder)
        .map_err(CodecError::while_encoding::<K>)?;
    Ok(encoder.output.hash)
}

/// Returns which of a transform's parallel `instances` owns a key group. Each instance owns a
/// contiguous range of key groups.
#[inline]
pub(crate) fn owner(group: usize, instances: usize) -> usize {
    group * instances / KEY_GROUPS
}

/// An [`Output`] that hashes a key's content, and ignores tags and field names.
struct KeyHasher {
    /// The hash so far, which is the seed for the next piece of content.
    hash: u64,
}

impl Output for KeyHasher {
    #[inline]
    fn tag(&mut self, _: u8) {}

    #[inline]
    fn raw(&mut self, bytes: &[u8]) {
        self.hash = xxh3_64_with_seed(bytes, self.hash);
    }

    #[inline]
    fn integer(&mut self, _: u8, bits: u64) {
        self.raw(&bits.to_le_bytes());
    }

    #[inline]
    fn length_prefixed(&mut self, _: u8, bytes: &[u8]) {
        self.raw(bytes);
    }

    #[inline]
    fn field_name(&mut self, _: &str) {}
}

/// The error type of the serializer and the deserializer, which holds only a message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct CodecError(Box<str>);

impl CodecError {
    /// Returns the error for a value that is nested deeper than [`MAX_DEPTH`].
    #[cold]
    fn too_deep() -> Self {
        Self(format!("the value is nested more than {MAX_DEPTH} levels deep").into())
    }

    /// Converts to the error that tells the user that a `T` cannot be encoded.
    #[cold]
    fn while_encoding<T: ?Sized>(self) -> Error {
        self.into_error(type_name::<T>(), ErrorKind::Failed, "encoded")
    }

    /// Converts to the error that tells the user that a `T` cannot be decoded.
    #[cold]
    fn while_decoding<T: ?Sized>(self) -> Error {
        self.into_error(type_name::<T>(), ErrorKind::Undecodable, "decoded")
    }

    fn into_error(self, type_path: &str, kind: ErrorKind, verb: &str) -> Error {
        // Module paths make the name hard to read, so `alloc::vec::Vec<u8>` becomes `Vec<u8>`.
        let name: String = type_path
            .split_inclusive(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter))
            .filter_map(|path| path.rsplit("::").next())
            .collect();
        Error::new(kind, format_args!("a `{name}` cannot be {verb}: {self}")).help(
            "keys and values that are grouped or stored must survive Serialize followed by \
             Deserialize",
        )
    }
}

impl serde::ser::Error for CodecError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

impl serde::de::Error for CodecError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(message.to_string().into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use serde::de::IgnoredAny;
    use serde::{Deserialize, Deserializer};
    use serde_json::{Value, json};

    use super::*;
    use crate::time::Timestamp;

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

        let error = round_trip(&(0..99).collect::<HashSet<u32>>()).unwrap_err();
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
    fn a_year_beyond_four_digits_is_stored_as_microseconds() {
        let time: Timestamp = "+10000-01-01T00:00:00Z".parse().unwrap();
        assert_eq!(
            encode(&time).unwrap(),
            encode("253402300800000000us").unwrap()
        );
        assert_eq!(round_trip(&time).unwrap(), time);
    }

    #[test]
    fn endless_nesting_is_an_error_and_not_a_stack_overflow() {
        let map_with_key = [tag::MAP, tag::TEXT, 0];
        for level in [&[tag::SOME][..], &[tag::SEQUENCE], &map_with_key] {
            let bytes = level.repeat(1_000_000);
            for error in [
                decode::<IgnoredAny>(&bytes).unwrap_err(),
                decode::<Value>(&bytes).unwrap_err(),
            ] {
                assert!(error.to_string().contains("levels deep"), "{error}");
            }
        }
    }

    #[test]
    fn the_encoder_and_the_decoder_have_the_same_depth_limit() {
        // The test's own values are encoded, compared and dropped recursively.
        stacker::grow(256 << 20, check_depth_limit);
    }

    fn check_depth_limit() {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        enum Tree {
            Leaf,
            Newtype(Option<Box<Tree>>),
            Tuple(u8, Box<Tree>),
            Struct { child: Box<Tree> },
            Map(HashMap<u8, Tree>),
        }

        // Each wrapper adds two levels of nesting.
        let wrappers: [fn(Tree) -> Tree; 4] = [
            |tree| Tree::Newtype(Some(tree.into())),
            |tree| Tree::Tuple(0, tree.into()),
            |tree| Tree::Struct { child: tree.into() },
            |tree| Tree::Map([(0, tree)].into()),
        ];
        for wrap in wrappers {
            let deepest = (0..MAX_DEPTH / 2).fold(Tree::Leaf, |tree, _| wrap(tree));
            assert_eq!(round_trip(&deepest).unwrap(), deepest);
            assert!(encode(&Some(&deepest)).is_err());
            let too_deep = [vec![tag::SOME], encode(&deepest).unwrap()].concat();
            assert!(decode::<Option<Tree>>(&too_deep).is_err());
        }
        // Only nesting counts towards the limit, and the length of a sequence does not.
        let wide = vec![Some(vec![0_u8]); 2 * MAX_DEPTH];
        assert_eq!(round_trip(&wide).unwrap(), wide);
    }

    #[test]
    fn a_truncated_sequence_ends_even_if_its_elements_ignore_errors() {
        struct Lenient;

        impl<'de> Deserialize<'de> for Lenient {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let _ignored = u8::deserialize(deserializer);
                Ok(Self)
            }
        }

        assert!(decode::<Vec<Lenient>>(&[tag::SEQUENCE, tag::UNIT]).is_err());
    }

    #[test]
    fn key_groups_follow_the_documented_hash() {
        let chained = xxh3_64_with_seed(&7_u64.to_le_bytes(), xxh3_64_with_seed(b"JFK", 0));
        assert_eq!(key_group(&("JFK", 7_u8)).unwrap() as u64, chained % 128);
        assert_eq!(key_group(&("JFK", 7_i64)).unwrap() as u64, chained % 128);
    }
}
