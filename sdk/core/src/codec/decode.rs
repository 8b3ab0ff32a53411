//! The serde deserializer for the encoding that the parent module describes.
//!
//! The decoder is safe to run on damaged input. It does not panic, it limits the depth of nesting,
//! every element of a sequence consumes input, and no length in the input decides the size of an
//! allocation.
//!
//! Each value is a *tag* byte, which gives the value's type, followed by a payload. The *end* tag
//! closes a sequence or map.

use std::convert::Infallible;
use std::fmt;

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Expected, MapAccess, SeqAccess, Visitor};

use super::{CodecError, MAX_DEPTH, tag};

/// The depth of nesting from which the decoder makes sure that it has enough stack.
const STACK_CHECK_DEPTH: usize = 32;

/// Calls `read`, on a new stack segment if the thread's stack is nearly full.
#[cold]
#[inline(never)]
fn with_enough_stack(read: &mut dyn FnMut()) {
    const MIN_FREE_BYTES: usize = 256 << 10;
    const SEGMENT_BYTES: usize = 4 << 20;
    stacker::maybe_grow(MIN_FREE_BYTES, SEGMENT_BYTES, read);
}

/// A deserializer that reads values from the front of a byte slice.
pub(super) struct Decoder<'de> {
    /// The bytes that have not been read yet.
    pub(super) remaining: &'de [u8],
    /// Whether the target type has ignored any value, such as a field that the type lacks.
    pub(super) has_skipped: bool,
    /// The number of options, sequences and maps that enclose the current position.
    depth: usize,
}

/// Returns the error for bytes that are not a valid encoding of the target type.
#[cold]
fn damaged() -> CodecError {
    CodecError("the bytes are damaged, or hold more than the type reads".into())
}

impl<'de> Decoder<'de> {
    #[inline]
    pub(super) fn new(bytes: &'de [u8]) -> Self {
        Self {
            remaining: bytes,
            has_skipped: false,
            depth: 0,
        }
    }

    /// Reads the next `N` bytes.
    fn take<const N: usize>(&mut self) -> Result<[u8; N], CodecError> {
        let (taken, rest) = self.remaining.split_first_chunk().ok_or_else(damaged)?;
        self.remaining = rest;
        Ok(*taken)
    }

    /// Reads an unsigned LEB128 number of at most ten bytes.
    #[inline]
    fn leb128(&mut self) -> Result<u64, CodecError> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.take()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged())
    }

    /// Reads a length and then that many bytes.
    fn bytes(&mut self) -> Result<&'de [u8], CodecError> {
        let len = usize::try_from(self.leb128()?).map_err(|_| damaged())?;
        self.remaining.split_off(..len).ok_or_else(damaged)
    }

    /// Reads a length and then that many bytes of UTF-8.
    fn text(&mut self) -> Result<&'de str, CodecError> {
        str::from_utf8(self.bytes()?).map_err(|_| damaged())
    }

    /// Reads the next tag if it is the given one, and returns whether it was.
    #[inline]
    fn take_tag(&mut self, tag: u8) -> bool {
        let Some(rest) = self.remaining.strip_prefix(&[tag]) else {
            return false;
        };
        self.remaining = rest;
        true
    }

    /// Returns the error for a next value that is not of the expected type.
    #[cold]
    fn mismatch(&mut self, expected: &dyn Expected) -> CodecError {
        let Err(error) = self.deserialize_any(RejectingVisitor(expected));
        error
    }

    /// Calls `read` one level of nesting deeper, or fails if that would exceed [`MAX_DEPTH`].
    #[inline]
    fn nested<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, CodecError>,
    ) -> Result<T, CodecError> {
        if self.depth == MAX_DEPTH {
            return Err(CodecError::too_deep());
        }
        self.depth += 1;
        let result = if self.depth < STACK_CHECK_DEPTH {
            read(self)
        } else {
            // `with_enough_stack` is not generic, so `read` and its result pass through options.
            let mut read = Some(read);
            let mut result = None;
            with_enough_stack(&mut || {
                if let Some(read) = read.take() {
                    result = Some(read(self));
                }
            });
            result.unwrap_or_else(|| Err(damaged()))
        };
        self.depth -= 1;
        result
    }

    /// Reads the content of a sequence or map with `read`, and then reads the *end* tag.
    fn container<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, CodecError>,
    ) -> Result<T, CodecError> {
        let value = self.nested(read)?;
        if self.take_tag(tag::END) {
            Ok(value)
        } else {
            Err(damaged())
        }
    }
}

/// A visitor that accepts no value. Its errors name the value found, and the type expected.
struct RejectingVisitor<'a>(&'a dyn Expected);

impl Visitor<'_> for RejectingVisitor<'_> {
    type Value = Infallible;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

// `deserialize_any` is compiled for each target type, with a visitor call for every tag. A program
// has many collection, struct and option types, so to limit the generated code, their methods
// handle only the tags that can encode such a type.
impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = CodecError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, CodecError> {
        match self.take::<1>()?[0] {
            tag::UNIT => visitor.visit_unit(),
            tag::NONE => visitor.visit_none(),
            tag::SOME => self.nested(|inner| visitor.visit_some(inner)),
            tag::FALSE => visitor.visit_bool(false),
            tag::TRUE => visitor.visit_bool(true),
            tag::UNSIGNED => visitor.visit_u64(self.leb128()?),
            tag::NEGATIVE => visitor.visit_i64(!self.leb128()?.cast_signed()),
            tag::WIDE_UNSIGNED => visitor.visit_u128(u128::from_le_bytes(self.take()?)),
            tag::WIDE_NEGATIVE => visitor.visit_i128(i128::from_le_bytes(self.take()?)),
            tag::F32 => visitor.visit_f32(f32::from_bits(u64::from_le_bytes(self.take()?) as u32)),
            tag::F64 => visitor.visit_f64(f64::from_le_bytes(self.take()?)),
            tag::TEXT => visitor.visit_borrowed_str(self.text()?),
            tag::BYTES => visitor.visit_borrowed_bytes(self.bytes()?),
            tag::SEQUENCE => self.container(|inner| visitor.visit_seq(inner)),
            tag::MAP => self.container(|inner| visitor.visit_map(inner)),
            _ => Err(damaged()),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, CodecError> {
        if self.take_tag(tag::SOME) {
            self.nested(|inner| visitor.visit_some(inner))
        } else if self.take_tag(tag::NONE) || self.take_tag(tag::UNIT) {
            visitor.visit_none()
        } else {
            Err(self.mismatch(&visitor))
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, CodecError> {
        if self.take_tag(tag::SEQUENCE) {
            self.container(|inner| visitor.visit_seq(inner))
        } else {
            Err(self.mismatch(&visitor))
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, CodecError> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, CodecError> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, CodecError> {
        if self.take_tag(tag::MAP) {
            self.container(|inner| visitor.visit_map(inner))
        } else {
            Err(self.mismatch(&visitor))
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, CodecError> {
        if self.remaining.first() == Some(&tag::SEQUENCE) {
            self.deserialize_seq(visitor)
        } else {
            self.deserialize_map(visitor)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, CodecError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, CodecError> {
        match self.take::<1>()?[0] {
            tag::TEXT => visitor.visit_enum(BorrowedStrDeserializer::new(self.text()?)),
            tag::MAP => {
                self.container(|inner| visitor.visit_enum(MapAccessDeserializer::new(inner)))
            }
            _ => Err(CodecError("expected an enum".into())),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, CodecError> {
        self.has_skipped = true;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes
        byte_buf unit unit_struct identifier
    }
}

impl<'de> SeqAccess<'de> for Decoder<'de> {
    type Error = CodecError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, CodecError> {
        match self.remaining.first() {
            Some(&tag::END) => Ok(None),
            Some(_) => seed.deserialize(self).map(Some),
            // The input ends before the *end* tag. Fail here, because an element type that turns
            // errors into a default value would keep producing elements from the empty input
            // forever.
            None => Err(damaged()),
        }
    }
}

impl<'de> MapAccess<'de> for Decoder<'de> {
    type Error = CodecError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, CodecError> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, CodecError> {
        seed.deserialize(self)
    }
}
