//! The serde serializer for the encoding that the parent module describes. The serializer writes
//! either to a byte vector or straight into a hash.
//!
//! Each value is written as a *tag* byte, which says what kind of value it is (such as an integer
//! or a map), followed by a payload.

use serde::ser::{self, Serialize, Serializer};

use super::{CodecError, MAX_DEPTH, tag};
use crate::time::Timestamp;

/// The result of encoding one value.
type EncodeResult = Result<(), CodecError>;

/// The destination of an encoding: a byte vector, or the hasher that assigns a key to its key
/// group, the unit in which keyed state is partitioned, as in Flink.
pub(super) trait Output {
    /// Writes a tag byte.
    fn tag(&mut self, tag: u8);

    /// Writes bytes as they are.
    fn raw(&mut self, bytes: &[u8]);

    /// Writes a tag and an integer of at most 64 bits. `bits` is the integer in two's complement.
    fn integer(&mut self, tag: u8, bits: u64);

    /// Writes a tag, the length of `bytes`, and then `bytes`.
    #[inline]
    fn length_prefixed(&mut self, tag: u8, bytes: &[u8]) {
        self.integer(tag, bytes.len() as u64);
        self.raw(bytes);
    }

    /// Writes the name of a struct's field.
    #[inline]
    fn field_name(&mut self, name: &str) {
        self.length_prefixed(tag::TEXT, name.as_bytes());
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
        // A negative number `n` is stored as `-1 - n`. The loop writes LEB128.
        let mut rest = if tag == tag::NEGATIVE { !bits } else { bits };
        while rest >= 0x80 {
            self.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.push(rest as u8);
    }
}

/// A serializer that writes values to an [`Output`].
pub(super) struct Encoder<O> {
    pub(super) output: O,
    /// The number of options, sequences and maps that enclose the current position.
    depth: usize,
}

impl<O: Output> Encoder<O> {
    #[inline]
    pub(super) fn new(output: O) -> Self {
        Self { output, depth: 0 }
    }

    /// Writes a tag and a payload of fixed size.
    #[inline]
    fn put(&mut self, tag: u8, payload: &[u8]) -> EncodeResult {
        self.output.tag(tag);
        self.output.raw(payload);
        Ok(())
    }

    /// Writes a tag that starts a level of nesting. Fails beyond [`MAX_DEPTH`], so that nothing is
    /// stored that the decoder could not read.
    #[inline]
    fn begin(&mut self, tag: u8) -> EncodeResult {
        if self.depth == MAX_DEPTH {
            return Err(CodecError::too_deep());
        }
        self.depth += 1;
        self.output.tag(tag);
        Ok(())
    }

    /// Ends the innermost sequence or map.
    #[inline]
    fn end_container(&mut self) {
        self.depth -= 1;
        self.output.tag(tag::END);
    }

    /// Starts the map that wraps an enum variant's content, and writes the variant's name.
    fn begin_variant(&mut self, name: &str) -> EncodeResult {
        self.begin(tag::MAP)?;
        self.output.length_prefixed(tag::TEXT, name.as_bytes());
        Ok(())
    }

    /// Starts a sequence or map that `end_tags` *end* tags will close.
    #[inline]
    fn open(&mut self, tag: u8, end_tags: usize) -> Result<Compound<'_, O>, CodecError> {
        self.begin(tag)?;
        Ok(Compound {
            encoder: self,
            end_tags,
        })
    }
}

/// Defines serializer methods that convert a narrow integer and forward it to the `$wide` method.
macro_rules! widen {
    ($wide:ident: $($method:ident $narrow:ty),*) => {$(
        #[inline]
        fn $method(self, value: $narrow) -> EncodeResult {
            self.$wide(value.into())
        }
    )*};
}

impl<'a, O: Output> Serializer for &'a mut Encoder<O> {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Compound<'a, O>;
    type SerializeTuple = Compound<'a, O>;
    type SerializeTupleStruct = Compound<'a, O>;
    type SerializeTupleVariant = Compound<'a, O>;
    type SerializeStruct = Compound<'a, O>;
    type SerializeStructVariant = Compound<'a, O>;
    type SerializeMap = SortedMap<'a, O>;

    widen!(serialize_i64: serialize_i8 i8, serialize_i16 i16, serialize_i32 i32);
    widen!(serialize_u64: serialize_u8 u8, serialize_u16 u16, serialize_u32 u32);

    fn serialize_bool(self, value: bool) -> EncodeResult {
        self.output
            .raw(&[if value { tag::TRUE } else { tag::FALSE }]);
        Ok(())
    }

    #[inline]
    fn serialize_i64(self, value: i64) -> EncodeResult {
        let sign_tag = if value < 0 {
            tag::NEGATIVE
        } else {
            tag::UNSIGNED
        };
        self.output.integer(sign_tag, value.cast_unsigned());
        Ok(())
    }

    #[inline]
    fn serialize_u64(self, value: u64) -> EncodeResult {
        self.output.integer(tag::UNSIGNED, value);
        Ok(())
    }

    fn serialize_i128(self, value: i128) -> EncodeResult {
        if let Ok(unsigned) = u128::try_from(value) {
            self.serialize_u128(unsigned)
        } else if let Ok(narrow) = i64::try_from(value) {
            self.serialize_i64(narrow)
        } else {
            self.put(tag::WIDE_NEGATIVE, &value.to_le_bytes())
        }
    }

    fn serialize_u128(self, value: u128) -> EncodeResult {
        match u64::try_from(value) {
            Ok(narrow) => self.serialize_u64(narrow),
            Err(_) => self.put(tag::WIDE_UNSIGNED, &value.to_le_bytes()),
        }
    }

    fn serialize_f32(self, value: f32) -> EncodeResult {
        self.put(tag::F32, &u64::from(value.to_bits()).to_le_bytes())
    }

    fn serialize_f64(self, value: f64) -> EncodeResult {
        self.put(tag::F64, &value.to_le_bytes())
    }

    fn serialize_char(self, value: char) -> EncodeResult {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> EncodeResult {
        self.output.length_prefixed(tag::TEXT, value.as_bytes());
        Ok(())
    }

    fn serialize_bytes(self, value: &[u8]) -> EncodeResult {
        self.output.length_prefixed(tag::BYTES, value);
        Ok(())
    }

    fn serialize_none(self) -> EncodeResult {
        self.output.tag(tag::NONE);
        Ok(())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> EncodeResult {
        self.begin(tag::SOME)?;
        value.serialize(&mut *self)?;
        self.depth -= 1;
        Ok(())
    }

    fn serialize_unit(self) -> EncodeResult {
        self.output.tag(tag::UNIT);
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> EncodeResult {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> EncodeResult {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &str,
        value: &T,
    ) -> EncodeResult {
        // Version 1 of the checkpoint format stores a time whose year is outside 0 to 9999 as its
        // microseconds since the Unix epoch. That form must stay, because keys are hashed and
        // compared by their encoding.
        if name == Timestamp::EXTENDED_YEAR_SERDE_NAME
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
    ) -> EncodeResult {
        self.begin_variant(name)?;
        value.serialize(&mut *self)?;
        self.end_container();
        Ok(())
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound<'a, O>, CodecError> {
        self.open(tag::SEQUENCE, 1)
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a, O>, CodecError> {
        self.open(tag::SEQUENCE, 1)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Compound<'a, O>, CodecError> {
        self.open(tag::SEQUENCE, 1)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Compound<'a, O>, CodecError> {
        self.begin_variant(name)?;
        self.open(tag::SEQUENCE, 2)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Compound<'a, O>, CodecError> {
        self.open(tag::MAP, 1)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        name: &str,
        _: usize,
    ) -> Result<Compound<'a, O>, CodecError> {
        self.begin_variant(name)?;
        self.open(tag::MAP, 2)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<SortedMap<'a, O>, CodecError> {
        Ok(SortedMap {
            compound: self.open(tag::MAP, 1)?,
            entries: Vec::new(),
        })
    }
}

/// The serializer for the elements of a sequence or the fields of a struct.
pub(super) struct Compound<'a, O> {
    encoder: &'a mut Encoder<O>,
    /// The number of *end* tags that close the value: two for an enum variant, and otherwise one.
    end_tags: usize,
}

impl<O: Output> Compound<'_, O> {
    #[inline]
    fn close(self) -> EncodeResult {
        for _ in 0..self.end_tags {
            self.encoder.end_container();
        }
        Ok(())
    }
}

/// Implements serde's traits for sequences, tuples and structs on [`Compound`].
macro_rules! impl_compound {
    ($($serializer:ident $method:ident($($name:ident)?)),*) => {$(
        impl<O: Output> ser::$serializer for Compound<'_, O> {
            type Ok = ();
            type Error = CodecError;

            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($name: &'static str,)?
                value: &T,
            ) -> EncodeResult {
                $(self.encoder.output.field_name($name);)?
                value.serialize(&mut *self.encoder)
            }

            fn end(self) -> EncodeResult {
                self.close()
            }
        }
    )*};
}

impl_compound!(
    SerializeSeq serialize_element(),
    SerializeTuple serialize_element(),
    SerializeTupleStruct serialize_field(),
    SerializeTupleVariant serialize_field(),
    SerializeStruct serialize_field(name),
    SerializeStructVariant serialize_field(name)
);

/// The serializer for a map. It buffers the entries and writes them in the order of their bytes, so
/// that equal maps have equal encodings.
pub(super) struct SortedMap<'a, O> {
    compound: Compound<'a, O>,
    /// The encoded entries, each of which is a key followed by its value.
    entries: Vec<Vec<u8>>,
}

impl<O: Output> ser::SerializeMap for SortedMap<'_, O> {
    type Ok = ();
    type Error = CodecError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> EncodeResult {
        self.entries.push(Vec::new());
        self.serialize_value(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> EncodeResult {
        let Some(entry) = self.entries.last_mut() else {
            return Err(CodecError("a map value has no key".into()));
        };
        value.serialize(&mut Encoder {
            output: entry,
            depth: self.compound.encoder.depth,
        })
    }

    fn end(mut self) -> EncodeResult {
        self.entries.sort_unstable();
        for entry in &self.entries {
            self.compound.encoder.output.raw(entry);
        }
        self.compound.close()
    }
}
