//! The serde serializer, which writes to bytes or straight into a hash.

use serde::ser::{self, Serialize, Serializer};

use super::{Fault, tag};
use crate::time::Timestamp;

type Done = Result<(), Fault>;

pub(super) trait Output {
    fn tag(&mut self, tag: u8);

    fn raw(&mut self, bytes: &[u8]);

    /// An integer of at most 64 bits, in two's complement.
    fn integer(&mut self, tag: u8, bits: u64);

    #[inline]
    fn sized(&mut self, tag: u8, bytes: &[u8]) {
        self.integer(tag, bytes.len() as u64);
        self.raw(bytes);
    }

    #[inline]
    fn field_name(&mut self, name: &str) {
        self.sized(tag::TEXT, name.as_bytes());
    }
}

impl Output for &mut Vec<u8> {
    #[inline]
    fn tag(&mut self, tag: u8) {
        self.push(tag);
    }

    #[inline]
    fn raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn integer(&mut self, tag: u8, bits: u64) {
        self.push(tag);
        let mut rest = if tag == tag::NEGATIVE { !bits } else { bits };
        while rest >= 0x80 {
            self.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.push(rest as u8);
    }
}

pub(super) struct Encoder<O>(pub(super) O);

impl<O: Output> Encoder<O> {
    #[inline]
    fn put(&mut self, tag: u8, payload: &[u8]) -> Done {
        self.0.tag(tag);
        self.0.raw(payload);
        Ok(())
    }

    fn variant(&mut self, name: &str) -> &mut Self {
        self.0.tag(tag::MAP);
        self.0.sized(tag::TEXT, name.as_bytes());
        self
    }

    #[inline]
    fn open(&mut self, tag: u8, ends: usize) -> Result<Nest<'_, O>, Fault> {
        self.0.tag(tag);
        Ok(Nest {
            encoder: self,
            ends,
        })
    }
}

macro_rules! widen {
    ($wide:ident: $($method:ident $narrow:ty),*) => {$(
        #[inline]
        fn $method(self, value: $narrow) -> Done {
            self.$wide(value.into())
        }
    )*};
}

impl<'a, O: Output> Serializer for &'a mut Encoder<O> {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Nest<'a, O>;
    type SerializeTuple = Nest<'a, O>;
    type SerializeTupleStruct = Nest<'a, O>;
    type SerializeTupleVariant = Nest<'a, O>;
    type SerializeStruct = Nest<'a, O>;
    type SerializeStructVariant = Nest<'a, O>;
    type SerializeMap = SortedMap<'a, O>;

    widen!(serialize_i64: serialize_i8 i8, serialize_i16 i16, serialize_i32 i32);
    widen!(serialize_u64: serialize_u8 u8, serialize_u16 u16, serialize_u32 u32);

    fn serialize_bool(self, value: bool) -> Done {
        self.0.raw(&[if value { tag::TRUE } else { tag::FALSE }]);
        Ok(())
    }

    #[inline]
    fn serialize_i64(self, value: i64) -> Done {
        self.0.integer(
            if value < 0 {
                tag::NEGATIVE
            } else {
                tag::UNSIGNED
            },
            value.cast_unsigned(),
        );
        Ok(())
    }

    #[inline]
    fn serialize_u64(self, value: u64) -> Done {
        self.0.integer(tag::UNSIGNED, value);
        Ok(())
    }

    fn serialize_i128(self, value: i128) -> Done {
        match (u128::try_from(value), i64::try_from(value)) {
            (Ok(unsigned), _) => self.serialize_u128(unsigned),
            (_, Ok(narrow)) => self.serialize_i64(narrow),
            _ => self.put(tag::WIDE_NEGATIVE, &value.to_le_bytes()),
        }
    }

    fn serialize_u128(self, value: u128) -> Done {
        match u64::try_from(value) {
            Ok(narrow) => self.serialize_u64(narrow),
            Err(_) => self.put(tag::WIDE_UNSIGNED, &value.to_le_bytes()),
        }
    }

    fn serialize_f32(self, value: f32) -> Done {
        self.put(tag::F32, &u64::from(value.to_bits()).to_le_bytes())
    }

    fn serialize_f64(self, value: f64) -> Done {
        self.put(tag::F64, &value.to_le_bytes())
    }

    fn serialize_char(self, value: char) -> Done {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Done {
        self.0.sized(tag::TEXT, value.as_bytes());
        Ok(())
    }

    fn serialize_bytes(self, value: &[u8]) -> Done {
        self.0.sized(tag::BYTES, value);
        Ok(())
    }

    fn serialize_none(self) -> Done {
        self.0.tag(tag::NONE);
        Ok(())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        self.0.tag(tag::SOME);
        value.serialize(self)
    }

    fn serialize_unit(self) -> Done {
        self.0.tag(tag::UNIT);
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Done {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Done {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Done {
        // Format 1 has such a time as its microseconds, and keys are hashed and compared by their encoding.
        if name == Timestamp::FAR_SERDE_NAME
            && let Ok(time) =
                serde_json::to_value(value).and_then(serde_json::from_value::<Timestamp>)
        {
            return self.serialize_str(&format!("{}us", time.as_micros()));
        }
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        name: &str,
        value: &T,
    ) -> Done {
        value.serialize(self.variant(name))?;
        self.0.tag(tag::END);
        Ok(())
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Nest<'a, O>, Fault> {
        self.open(tag::SEQUENCE, 1)
    }

    fn serialize_tuple(self, _: usize) -> Result<Nest<'a, O>, Fault> {
        self.open(tag::SEQUENCE, 1)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Nest<'a, O>, Fault> {
        self.open(tag::SEQUENCE, 1)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Nest<'a, O>, Fault> {
        self.variant(name).open(tag::SEQUENCE, 2)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Nest<'a, O>, Fault> {
        self.open(tag::MAP, 1)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Nest<'a, O>, Fault> {
        self.variant(name).open(tag::MAP, 2)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<SortedMap<'a, O>, Fault> {
        Ok(SortedMap {
            nest: self.open(tag::MAP, 1)?,
            entries: Vec::new(),
        })
    }
}

/// The inside of a sequence or struct.
pub(super) struct Nest<'a, O> {
    encoder: &'a mut Encoder<O>,
    /// How many *end* tags close it: two within a variant.
    ends: usize,
}

impl<O: Output> Nest<'_, O> {
    #[inline]
    fn close(self) -> Done {
        (0..self.ends).for_each(|_| self.encoder.0.tag(tag::END));
        Ok(())
    }
}

macro_rules! nest {
    ($($serializer:ident $method:ident($($name:ident)?)),*) => {$(
        impl<O: Output> ser::$serializer for Nest<'_, O> {
            type Ok = ();
            type Error = Fault;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Done {
                $(self.encoder.0.field_name($name);)?
                value.serialize(&mut *self.encoder)
            }

            fn end(self) -> Done {
                self.close()
            }
        }
    )*};
}

nest!(
    SerializeSeq serialize_element(),
    SerializeTuple serialize_element(),
    SerializeTupleStruct serialize_field(),
    SerializeTupleVariant serialize_field(),
    SerializeStruct serialize_field(name),
    SerializeStructVariant serialize_field(name)
);

/// A map, whose entries are held back and written in the order of their bytes.
pub(super) struct SortedMap<'a, O> {
    nest: Nest<'a, O>,
    entries: Vec<Vec<u8>>,
}

impl<O: Output> ser::SerializeMap for SortedMap<'_, O> {
    type Ok = ();
    type Error = Fault;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.entries.push(Vec::new());
        self.serialize_value(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        value.serialize(&mut Encoder(
            self.entries
                .last_mut()
                .ok_or_else(|| Fault("a map value has no key".into()))?,
        ))
    }

    fn end(mut self) -> Done {
        self.entries.sort_unstable();
        self.entries
            .iter()
            .for_each(|entry| self.nest.encoder.0.raw(entry));
        self.nest.close()
    }
}
