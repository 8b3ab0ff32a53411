//! Estimates how much memory a value takes, by walking its serde form without encoding it. The
//! estimate, in bytes, is called the value's *weight*.

use std::fmt::{self, Display};

use serde::ser::{self, Serialize, Serializer};

/// The overhead of a string or collection: its pointer, length and capacity, plus the amount by
/// which the allocator rounds up.
const ALLOCATION_OVERHEAD: usize = 32;
/// The number of a collection's values that are weighed. The other values are assumed to be
/// similar.
const SAMPLE_SIZE: usize = 16;

/// Returns roughly how many bytes a value takes, including everything that the value owns.
#[inline]
pub(crate) fn weight<T: Serialize>(value: &T) -> usize {
    weigh(value).max(size_of::<T>())
}

/// Estimates the total weight of `values` from a sample of evenly spaced values. `seed` chooses the
/// first sampled value, and should differ from call to call.
pub(crate) fn sampled_weight<T>(values: &[T], seed: usize, weight: impl Fn(&T) -> usize) -> usize {
    let stride = values.len().div_ceil(4 * SAMPLE_SIZE) | 1;
    values
        .iter()
        .skip(seed % stride)
        .step_by(stride)
        .map(weight)
        .sum::<usize>()
        * stride
}

/// Returns the weight of a value's serde form. A value that cannot be serialised weighs 0, and its
/// error is reported when the value has to be encoded.
#[inline]
fn weigh<T: Serialize + ?Sized>(value: &T) -> usize {
    value.serialize(Weigher).unwrap_or(0)
}

/// A serializer whose output is the weight of the value.
struct Weigher;

/// Defines the serializer methods for values of a fixed weight.
macro_rules! fixed_weights {
    ($($method:ident($($argument:ty),*) $bytes:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $argument),*) -> Result<usize, fmt::Error> {
            Ok($bytes)
        }
    )*};
}

/// Defines the serializer methods that start a collection, a tuple or a struct.
macro_rules! compound {
    ($($method:ident($($argument:ty),*) $is_allocated:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $argument),*) -> Result<CompoundWeigher, fmt::Error> {
            Ok(CompoundWeigher { is_allocated: $is_allocated, count: 0, bytes: 0 })
        }
    )*};
}

impl Serializer for Weigher {
    type Ok = usize;
    type Error = fmt::Error;
    type SerializeSeq = CompoundWeigher;
    type SerializeTuple = CompoundWeigher;
    type SerializeTupleStruct = CompoundWeigher;
    type SerializeTupleVariant = CompoundWeigher;
    type SerializeMap = CompoundWeigher;
    type SerializeStruct = CompoundWeigher;
    type SerializeStructVariant = CompoundWeigher;

    fixed_weights! {
        serialize_bool(bool) 1;
        serialize_char(char) 4;
        serialize_f32(f32) 4;
        serialize_f64(f64) 8;
        serialize_i8(i8) 1;
        serialize_i16(i16) 2;
        serialize_i32(i32) 4;
        serialize_i64(i64) 8;
        serialize_i128(i128) 16;
        serialize_u8(u8) 1;
        serialize_u16(u16) 2;
        serialize_u32(u32) 4;
        serialize_u64(u64) 8;
        serialize_u128(u128) 16;
        serialize_none() 8;
        serialize_unit() 0;
        serialize_unit_struct(&str) 0;
        serialize_unit_variant(&str, u32, &str) 1;
    }

    // The flag says whether the content is in a heap allocation.
    compound! {
        serialize_seq(Option<usize>) true;
        serialize_map(Option<usize>) true;
        serialize_tuple(usize) false;
        serialize_tuple_struct(&str, usize) false;
        serialize_struct(&str, usize) false;
        serialize_tuple_variant(&str, u32, &str, usize) false;
        serialize_struct_variant(&str, u32, &str, usize) false;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<usize, fmt::Error> {
        Ok(ALLOCATION_OVERHEAD + text.len())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<usize, fmt::Error> {
        Ok(ALLOCATION_OVERHEAD + bytes.len())
    }

    /// Assumes a small size for a value that is serialised as text but not held as text, such as a
    /// timestamp.
    fn collect_str<T: Display + ?Sized>(self, _: &T) -> Result<usize, fmt::Error> {
        Ok(12)
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, values: I) -> Result<usize, fmt::Error> {
        CompoundWeigher::sampled(values.into_iter(), |value| weigh(&value))
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Result<usize, fmt::Error> {
        CompoundWeigher::sampled(entries.into_iter(), |(key, value)| {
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
        // The 4 bytes stand for the enum's discriminant.
        Ok(4 + weigh(value))
    }
}

/// The running weight of the content of a sequence, a map or a struct.
struct CompoundWeigher {
    /// Whether the content is in a heap allocation, as a collection's content is. Only allocated
    /// content is sampled.
    is_allocated: bool,
    /// The number of values so far, including the values that were not weighed.
    count: usize,
    /// The total weight of the values that were weighed.
    bytes: usize,
}

impl CompoundWeigher {
    /// Returns the weight of a collection. If the iterator knows its length, only the sample is
    /// visited.
    #[inline]
    fn sampled<T>(
        mut values: impl Iterator<Item = T>,
        weigh: impl Fn(T) -> usize,
    ) -> Result<usize, fmt::Error> {
        let mut count = 0;
        let mut bytes = 0;
        for value in values.by_ref().take(SAMPLE_SIZE) {
            count += 1;
            bytes += weigh(value);
        }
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

    /// Counts a value, and weighs it unless the sample is complete.
    #[inline]
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), fmt::Error> {
        self.count += 1;
        if self.count <= SAMPLE_SIZE || !self.is_allocated {
            self.bytes += weigh(value).max(size_of_val(value));
        }
        Ok(())
    }

    /// Returns the total weight, extrapolated from the sample. A collection that has grown by
    /// doubling is assumed to have a third more capacity than it needs.
    #[inline]
    fn total(self) -> Result<usize, fmt::Error> {
        if !self.is_allocated {
            return Ok(self.bytes);
        }
        let content = self.bytes.saturating_mul(self.count.max(SAMPLE_SIZE)) / SAMPLE_SIZE;
        Ok(ALLOCATION_OVERHEAD + content + content / 3)
    }
}

/// Implements serde's traits for collections, tuples and structs on [`CompoundWeigher`].
macro_rules! impl_compound {
    ($($serializer:ident $($method:ident($($name:ty)?))+;)*) => {$(
        impl ser::$serializer for CompoundWeigher {
            type Ok = usize;
            type Error = fmt::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $(_: $name,)?
                value: &T,
            ) -> Result<(), fmt::Error> {
                self.add(value)
            })+

            #[inline]
            fn end(self) -> Result<usize, fmt::Error> {
                self.total()
            }
        }
    )*};
}

impl_compound! {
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
