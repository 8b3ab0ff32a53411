//! Finds floats that are not finite, which `serde_json` would silently write as `null`.

use std::fmt::{Display, Error};

use serde::ser::{self, Serialize, Serializer};

/// Returns whether every float in a value is finite. Call this only for a value that serializes
/// without an error of its own.
pub(crate) fn is_finite<T: Serialize + ?Sized>(value: &T) -> bool {
    value.serialize(FiniteCheck).is_ok()
}

/// A serializer that writes nothing, and fails at a float that is not finite.
struct FiniteCheck;

type Checked = Result<(), Error>;

/// Defines methods that ignore their arguments and succeed with `$result`.
macro_rules! accept {
    ($output:ty, $result:expr; $($method:ident($($type:ty),*))*) => {$(
        fn $method(self $(, _: $type)*) -> Result<$output, Error> {
            Ok($result)
        }
    )*};
}

/// Defines methods that check their last argument.
macro_rules! check_content {
    ($($method:ident($receiver:ty $(, $type:ty)*))*) => {$(
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $type,)* value: &T) -> Checked {
            value.serialize(FiniteCheck)
        }
    )*};
}

impl Serializer for FiniteCheck {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f32(self, float: f32) -> Checked {
        self.serialize_f64(float.into())
    }

    fn serialize_f64(self, float: f64) -> Checked {
        if float.is_finite() {
            Ok(())
        } else {
            Err(Error)
        }
    }

    fn collect_str<T: Display + ?Sized>(self, _: &T) -> Checked {
        Ok(())
    }

    accept! { (), ();
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_i128(i128) serialize_u8(u8) serialize_u16(u16) serialize_u32(u32)
        serialize_u64(u64) serialize_u128(u128) serialize_none() serialize_unit()
        serialize_unit_struct(&str) serialize_unit_variant(&str, u32, &str)
    }

    accept! { Self, Self;
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_tuple_struct(&str, usize) serialize_struct(&str, usize)
        serialize_tuple_variant(&str, u32, &str, usize)
        serialize_struct_variant(&str, u32, &str, usize)
    }

    check_content! {
        serialize_some(Self) serialize_newtype_struct(Self, &str)
        serialize_newtype_variant(Self, &str, u32, &str)
    }
}

/// Implements the serializers of compound values, given the methods that take their parts.
macro_rules! check_parts {
    ($($serializer:ident { $($methods:tt)* })*) => {$(
        impl ser::$serializer for FiniteCheck {
            type Ok = ();
            type Error = Error;

            check_content! { $($methods)* }
            accept! { (), (); end() }
        }
    )*};
}

check_parts! {
    SerializeSeq { serialize_element(&mut Self) }
    SerializeTuple { serialize_element(&mut Self) }
    SerializeTupleStruct { serialize_field(&mut Self) }
    SerializeTupleVariant { serialize_field(&mut Self) }
    SerializeMap { serialize_key(&mut Self) serialize_value(&mut Self) }
    SerializeStruct { serialize_field(&mut Self, &str) }
    SerializeStructVariant { serialize_field(&mut Self, &str) }
}

#[test]
fn json_refuses_a_float_that_is_not_finite() {
    use crate::codec::{Encode, Json};

    let encode = |float: f32| {
        let mut bytes = Vec::new();
        let value = (None::<u8>, [Ok::<_, ()>(Some(float))]);
        Json.encode("", &value, &mut bytes).map(|()| bytes)
    };
    assert_eq!(encode(0.5).unwrap(), br#"[null,[{"Ok":0.5}]]"#);
    let error = encode(f32::INFINITY).unwrap_err();
    assert!(error.to_string().contains("not finite"), "{error}");
}
