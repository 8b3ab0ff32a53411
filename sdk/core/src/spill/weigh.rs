//! Estimates the memory of a value from its serde form, without encoding it.

use std::fmt::{self, Display};

use serde::ser::{self, Serialize, Serializer};

/// The pointer, length and capacity of text or a sequence, and what its allocation is rounded up by.
const ALLOCATION: usize = 32;
/// Of a longer sequence only this many values are weighed, and the rest are taken to be like them.
const SAMPLE: usize = 16;

/// About how many bytes a value takes, with all that it owns.
#[inline]
pub(crate) fn weight<T: Serialize>(value: &T) -> usize {
    weigh(value).max(size_of::<T>())
}

/// The total weight of some values, from a few of them. `seed` should differ from call to call.
pub(crate) fn sampled_weight<T>(values: &[T], seed: usize, weight: impl Fn(&T) -> usize) -> usize {
    let stride = values.len().div_ceil(4 * SAMPLE) | 1;
    values
        .iter()
        .skip(seed % stride)
        .step_by(stride)
        .map(weight)
        .sum::<usize>()
        * stride
}

/// A value that cannot be serialised is reported where it has to be.
#[inline]
fn weigh<T: Serialize + ?Sized>(value: &T) -> usize {
    value.serialize(Scale).unwrap_or(0)
}

struct Scale;

macro_rules! constant {
    ($($method:ident($($argument:ty),*) $bytes:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $argument),*) -> Result<usize, fmt::Error> {
            Ok($bytes)
        }
    )*};
}

macro_rules! compound {
    ($($method:ident($($argument:ty),*) $is_allocated:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $argument),*) -> Result<Parts, fmt::Error> {
            Ok(Parts { is_allocated: $is_allocated, count: 0, bytes: 0 })
        }
    )*};
}

impl Serializer for Scale {
    type Ok = usize;
    type Error = fmt::Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    constant! {
        serialize_bool(bool) 1; serialize_char(char) 4; serialize_f32(f32) 4; serialize_f64(f64) 8;
        serialize_i8(i8) 1; serialize_i16(i16) 2; serialize_i32(i32) 4; serialize_i64(i64) 8; serialize_i128(i128) 16;
        serialize_u8(u8) 1; serialize_u16(u16) 2; serialize_u32(u32) 4; serialize_u64(u64) 8; serialize_u128(u128) 16;
        serialize_none() 8; serialize_unit() 0; serialize_unit_struct(&str) 0; serialize_unit_variant(&str, u32, &str) 1;
    }

    compound! {
        serialize_seq(Option<usize>) true; serialize_map(Option<usize>) true;
        serialize_tuple(usize) false; serialize_tuple_struct(&str, usize) false; serialize_struct(&str, usize) false;
        serialize_tuple_variant(&str, u32, &str, usize) false; serialize_struct_variant(&str, u32, &str, usize) false;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<usize, fmt::Error> {
        Ok(ALLOCATION + text.len())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<usize, fmt::Error> {
        Ok(ALLOCATION + bytes.len())
    }

    /// What is written as text but is not held as text, such as a time, is small.
    fn collect_str<T: Display + ?Sized>(self, _: &T) -> Result<usize, fmt::Error> {
        Ok(12)
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, values: I) -> Result<usize, fmt::Error> {
        Parts::sampled(values.into_iter(), |value| weigh(&value))
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Result<usize, fmt::Error> {
        Parts::sampled(entries.into_iter(), |(key, value)| {
            weigh(&key) + weigh(&value)
        })
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<usize, fmt::Error> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &str,
        value: &T,
    ) -> Result<usize, fmt::Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        _: &str,
        value: &T,
    ) -> Result<usize, fmt::Error> {
        Ok(4 + weigh(value))
    }
}

/// The inside of a sequence, a map or a struct.
struct Parts {
    is_allocated: bool,
    count: usize,
    bytes: usize,
}

impl Parts {
    /// The weight of a collection, without going through all of one that knows its length.
    #[inline]
    fn sampled<T>(
        mut values: impl Iterator<Item = T>,
        weigh: impl Fn(T) -> usize,
    ) -> Result<usize, fmt::Error> {
        let (count, bytes) = (values.by_ref().take(SAMPLE))
            .fold((0, 0), |(count, bytes), value| {
                (count + 1, bytes + weigh(value))
            });
        let rest = match values.size_hint() {
            (least, Some(most)) if least == most => least,
            _ => values.count(),
        };
        Self {
            is_allocated: true,
            count: count + rest,
            bytes,
        }
        .total()
    }

    #[inline]
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), fmt::Error> {
        self.count += 1;
        if self.count <= SAMPLE || !self.is_allocated {
            self.bytes += weigh(value).max(size_of_val(value));
        }
        Ok(())
    }

    /// A collection that has grown by doubling is a third larger than it need be.
    #[inline]
    fn total(self) -> Result<usize, fmt::Error> {
        let all = self.bytes.saturating_mul(self.count.max(SAMPLE)) / SAMPLE;
        Ok(if self.is_allocated {
            ALLOCATION + all + all / 3
        } else {
            self.bytes
        })
    }
}

macro_rules! parts {
    ($($serializer:ident $($method:ident($($name:ty)?))+;)*) => {$(
        impl ser::$serializer for Parts {
            type Ok = usize;
            type Error = fmt::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result<(), fmt::Error> {
                self.add(value)
            })+

            #[inline]
            fn end(self) -> Result<usize, fmt::Error> {
                self.total()
            }
        }
    )*};
}

parts! {
    SerializeSeq serialize_element();
    SerializeTuple serialize_element();
    SerializeTupleStruct serialize_field();
    SerializeTupleVariant serialize_field();
    SerializeMap serialize_key() serialize_value();
    SerializeStruct serialize_field(&'static str);
    SerializeStructVariant serialize_field(&'static str);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_estimate_is_near_the_truth() {
        let rows = vec![(7_u64, "x".repeat(100)); 10_000];
        let truth = rows.len() * (32 + 100);
        for estimate in [weight(&rows), sampled_weight(&rows, 5, weight)] {
            assert!(
                (truth..truth * 3 / 2).contains(&estimate),
                "{estimate} for {truth}"
            );
        }
        assert_eq!(weight(&(1_u64, 2_u32)), 16);
    }
}
