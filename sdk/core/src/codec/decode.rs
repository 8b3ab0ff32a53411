//! The serde deserializer.

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{Fault, tag};

/// The bytes that are left, and whether any value has been passed over.
pub(super) struct Decoder<'de>(pub(super) &'de [u8], pub(super) bool);

fn damaged() -> Fault {
    Fault("the bytes are damaged, or hold more than the type reads".into())
}

impl<'de> Decoder<'de> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let (taken, rest) = self.0.split_first_chunk().ok_or_else(damaged)?;
        self.0 = rest;
        Ok(*taken)
    }

    /// Takes the next byte if it is this tag.
    fn eat(&mut self, tag: u8) -> bool {
        self.0
            .strip_prefix(&[tag])
            .map(|rest| self.0 = rest)
            .is_some()
    }

    #[inline]
    fn leb128(&mut self) -> Result<u64, Fault> {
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

    fn bytes(&mut self) -> Result<&'de [u8], Fault> {
        let len = usize::try_from(self.leb128()?).map_err(|_| damaged())?;
        self.0.split_off(..len).ok_or_else(damaged)
    }

    fn text(&mut self) -> Result<&'de str, Fault> {
        str::from_utf8(self.bytes()?).map_err(|_| damaged())
    }

    /// Reads the content of a sequence or map, then its *end* tag.
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<T, Fault> {
        let value = read(self)?;
        if self.eat(tag::END) {
            Ok(value)
        } else {
            Err(damaged())
        }
    }
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.take::<1>()?[0] {
            tag::UNIT => visitor.visit_unit(),
            tag::NONE => visitor.visit_none(),
            tag::SOME => visitor.visit_some(self),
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
            tag::SEQUENCE => self.nested(|inner| visitor.visit_seq(inner)),
            tag::MAP => self.nested(|inner| visitor.visit_map(inner)),
            _ => Err(damaged()),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        match self.take::<1>()?[0] {
            tag::TEXT => visitor.visit_enum(BorrowedStrDeserializer::new(self.text()?)),
            tag::MAP => self.nested(|inner| visitor.visit_enum(MapAccessDeserializer::new(inner))),
            _ => Err(Fault("expected an enum".into())),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.1 = true;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit
        unit_struct seq tuple tuple_struct map struct identifier
    }
}

impl<'de> SeqAccess<'de> for Decoder<'de> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        if self.0.first() == Some(&tag::END) {
            Ok(None)
        } else {
            seed.deserialize(self).map(Some)
        }
    }
}

impl<'de> MapAccess<'de> for Decoder<'de> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        seed.deserialize(self)
    }
}
