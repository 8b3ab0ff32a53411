//! Makes serialization fail at a float that is not finite, which `serde_json` would write as
//! `null`.

use std::fmt::Display;

use serde::ser::{self, Error, Serialize, Serializer};

/// A wrapper that adds the check for finite floats to a value, to a serializer, or to the
/// serializer of a compound value. It passes everything else on, so the value is still visited only
/// once.
pub(crate) struct Finite<T>(pub(crate) T);

impl<T: Serialize + ?Sized> Serialize for Finite<&T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Finite(serializer))
    }
}

#[cold]
fn not_finite<E: Error>(number: impl Display) -> E {
    E::custom(format_args!("the number {number} is not finite"))
}

/// Defines methods that pass their arguments on unchanged.
macro_rules! forward_scalars {
    ($($method:ident($($name:ident: $type:ty),*);)*) => {$(
        #[inline]
        fn $method(self, $($name: $type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($name),*)
        }
    )*};
}

/// Defines methods that check a float.
macro_rules! check_floats {
    ($($method:ident($type:ty);)*) => {$(
        #[inline]
        fn $method(self, number: $type) -> Result<S::Ok, S::Error> {
            if !number.is_finite() {
                return Err(not_finite(number));
            }
            self.0.$method(number)
        }
    )*};
}

/// Defines methods whose last argument is one nested value.
macro_rules! forward_nested {
    ($($method:ident($($name:ident: $type:ty),*);)*) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(
            self,
            $($name: $type,)*
            value: &T,
        ) -> Result<S::Ok, S::Error> {
            self.0.$method($($name,)* &Finite(value))
        }
    )*};
}

/// Defines methods that begin a compound value, and the types that they return.
macro_rules! forward_compounds {
    ($($method:ident($($name:ident: $type:ty),*) -> $compound:ident;)*) => {$(
        type $compound = Finite<S::$compound>;

        #[inline]
        fn $method(self, $($name: $type),*) -> Result<Self::$compound, S::Error> {
            self.0.$method($($name),*).map(Finite)
        }
    )*};
}

/// The name of a type, a variant or a field.
type Name = &'static str;

impl<S: Serializer> Serializer for Finite<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    check_floats! {
        serialize_f32(f32);
        serialize_f64(f64);
    }

    forward_scalars! {
        serialize_bool(value: bool);
        serialize_i8(value: i8);
        serialize_i16(value: i16);
        serialize_i32(value: i32);
        serialize_i64(value: i64);
        serialize_i128(value: i128);
        serialize_u8(value: u8);
        serialize_u16(value: u16);
        serialize_u32(value: u32);
        serialize_u64(value: u64);
        serialize_u128(value: u128);
        serialize_char(value: char);
        serialize_str(value: &str);
        serialize_bytes(value: &[u8]);
        serialize_none();
        serialize_unit();
        serialize_unit_struct(name: Name);
        serialize_unit_variant(name: Name, index: u32, variant: Name);
    }

    forward_nested! {
        serialize_some();
        serialize_newtype_struct(name: Name);
        serialize_newtype_variant(name: Name, index: u32, variant: Name);
    }

    forward_compounds! {
        serialize_seq(length: Option<usize>) -> SerializeSeq;
        serialize_tuple(length: usize) -> SerializeTuple;
        serialize_tuple_struct(name: Name, length: usize) -> SerializeTupleStruct;
        serialize_tuple_variant(name: Name, index: u32, variant: Name, length: usize)
            -> SerializeTupleVariant;
        serialize_map(length: Option<usize>) -> SerializeMap;
        serialize_struct(name: Name, length: usize) -> SerializeStruct;
        serialize_struct_variant(name: Name, index: u32, variant: Name, length: usize)
            -> SerializeStructVariant;
    }

    #[inline]
    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.collect_str(value)
    }
}

/// Implements the traits of compound values. Each listed method's last argument is a nested value.
macro_rules! impl_compounds {
    ($($compound:ident { $($method:ident($($name:ident: $type:ty)?);)+ })*) => {$(
        impl<S: ser::$compound> ser::$compound for Finite<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(
                    &mut self,
                    $($name: $type,)?
                    value: &T,
                ) -> Result<(), S::Error> {
                    self.0.$method($($name,)? &Finite(value))
                }
            )+

            #[inline]
            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

impl_compounds! {
    SerializeSeq { serialize_element(); }
    SerializeTuple { serialize_element(); }
    SerializeTupleStruct { serialize_field(); }
    SerializeTupleVariant { serialize_field(); }
    SerializeMap { serialize_key(); serialize_value(); }
    SerializeStruct { serialize_field(name: Name); }
    SerializeStructVariant { serialize_field(name: Name); }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Serialize;
    use serde_json::value::RawValue;

    use crate::codec::{Encode, Json};

    #[derive(Serialize)]
    enum Reading {
        Plain(f32),
        Pair(i128, Option<f64>),
        Named { lists: BTreeMap<u8, Vec<f64>> },
    }

    fn readings(number: f64) -> [Reading; 3] {
        let lists = BTreeMap::from([(1, vec![0.5, number])]);
        [
            Reading::Plain(number as f32),
            Reading::Pair(i128::MIN, Some(number)),
            Reading::Named { lists },
        ]
    }

    #[test]
    fn only_floats_that_are_not_finite_are_errors() {
        let raw = RawValue::from_string("1.50".into()).unwrap();
        let value = (readings(-2.5), raw, None::<f64>, "null");
        let mut bytes = Vec::new();
        Json.encode("", &value, &mut bytes).unwrap();
        assert_eq!(bytes, serde_json::to_vec(&value).unwrap());

        for number in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            for reading in readings(number) {
                let error = Json.encode("", &reading, &mut bytes).unwrap_err();
                assert!(
                    error
                        .to_string()
                        .contains(&format!("{number} is not finite"))
                );
            }
        }
    }
}
