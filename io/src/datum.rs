//! A serde value in memory, for the sinks that convert each value to the data type of its
//! destination, such as a PostgreSQL column or an Avro field.
//!
//! A [`Datum`] keeps what JSON would lose: floats that are not finite, bytes, the names of structs,
//! and two facts about text. Its `TextType` is the data type that the input declared for it, such
//! as a date. Its `Locale` is the input's decimal separator, order of day and month, and time zone.

use serde::ser::{self, Error, Serialize, SerializeStruct, Serializer};
use serde_json::value::RawValue;

use crate::local_text::LocalText;
use crate::locale::Locale;
use crate::record_error::RecordError;
use crate::text_type::TextType;

/// Any value that serde can serialize.
#[derive(Clone)]
pub(crate) enum Datum {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f32),
    Double(f64),
    Text(String, TextType, Locale),
    Bytes(Vec<u8>),
    /// A list or a tuple.
    List(Vec<Datum>),
    Map(Vec<(Datum, Datum)>),
    /// The name of a struct, and its fields.
    Struct(&'static str, Vec<(&'static str, Datum)>),
    /// The name of an enum's variant, and its content if it has any.
    Variant(&'static str, Option<Box<Datum>>),
}

type DatumResult = Result<Datum, RecordError>;

impl Datum {
    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> DatumResult {
        value.serialize(DatumSerializer)
    }

    pub(crate) fn plain_text(text: impl Into<String>) -> Self {
        Self::Text(text.into(), TextType::Plain, Locale::default())
    }

    /// Returns the bytes that the value stands for, if it is bytes, a list of bytes or text. Text
    /// that starts with `\x` has hexadecimal digits, and any other text stands for its UTF-8.
    #[cfg(any(feature = "avro", feature = "postgres"))]
    pub(crate) fn to_bytes(&self) -> Option<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => Some(bytes.clone()),
            Self::Text(text, ..) => match text.strip_prefix("\\x") {
                Some(digits) => hex::decode(digits).ok(),
                None => Some(text.clone().into_bytes()),
            },
            Self::List(items) => items
                .iter()
                .map(|item| match item {
                    Self::Integer(byte) => u8::try_from(*byte).ok(),
                    _ => None,
                })
                .collect(),
            _ => None,
        }
    }
}

/// Serializes to the same JSON as the original value, except that text with `TextType::Number` is
/// written as a JSON number, without quotes.
impl Serialize for Datum {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Bool(boolean) => serializer.serialize_bool(*boolean),
            Self::Integer(integer) => serializer.serialize_i128(*integer),
            Self::Float(float) => serializer.serialize_f32(*float),
            Self::Double(float) => serializer.serialize_f64(*float),
            Self::Text(text, TextType::Number, _) => serde_json::from_str::<&RawValue>(text)
                .map_err(S::Error::custom)?
                .serialize(serializer),
            Self::Text(text, ..) => serializer.serialize_str(text),
            Self::Bytes(bytes) => serializer.serialize_bytes(bytes),
            Self::List(items) => items.serialize(serializer),
            Self::Map(entries) => serializer.collect_map(entries.iter().map(|(k, v)| (k, v))),
            Self::Struct(name, fields) => {
                let mut output = serializer.serialize_struct(name, fields.len())?;
                for (name, value) in fields {
                    output.serialize_field(name, value)?;
                }
                output.end()
            }
            Self::Variant(name, None) => serializer.serialize_str(name),
            Self::Variant(name, Some(content)) => serializer.collect_map([(name, content)]),
        }
    }
}

struct DatumSerializer;

/// Defines `serialize_*` methods. Each line has a method, its arguments and the [`Datum`] that it
/// gives.
macro_rules! serialize_scalars {
    ($($method:ident($($argument:tt: $type:ty),*) => $datum:expr;)*) => {$(
        fn $method(self $(, $argument: $type)*) -> DatumResult {
            Ok($datum)
        }
    )*};
}

/// Defines the `serialize_*` methods that start a compound value.
macro_rules! serialize_compounds {
    ($($method:ident($($argument:tt: $type:ty),*) => $name:expr, $variant:expr;)*) => {$(
        fn $method(self $(, $argument: $type)*) -> Result<Compound, RecordError> {
            Ok(Compound { name: $name, variant: $variant, ..Compound::default() })
        }
    )*};
}

impl Serializer for DatumSerializer {
    type Ok = Datum;
    type Error = RecordError;
    type SerializeSeq = Compound;
    type SerializeTuple = Compound;
    type SerializeTupleStruct = Compound;
    type SerializeTupleVariant = Compound;
    type SerializeMap = Compound;
    type SerializeStruct = Compound;
    type SerializeStructVariant = Compound;

    serialize_scalars! {
        serialize_bool(value: bool) => Datum::Bool(value);
        serialize_i8(value: i8) => Datum::Integer(value.into());
        serialize_i16(value: i16) => Datum::Integer(value.into());
        serialize_i32(value: i32) => Datum::Integer(value.into());
        serialize_i64(value: i64) => Datum::Integer(value.into());
        serialize_i128(value: i128) => Datum::Integer(value);
        serialize_u8(value: u8) => Datum::Integer(value.into());
        serialize_u16(value: u16) => Datum::Integer(value.into());
        serialize_u32(value: u32) => Datum::Integer(value.into());
        serialize_u64(value: u64) => Datum::Integer(value.into());
        serialize_u128(value: u128) => match i128::try_from(value) {
            Ok(integer) => Datum::Integer(integer),
            Err(_) => Datum::Text(value.to_string(), TextType::Number, Locale::default()),
        };
        serialize_f32(value: f32) => Datum::Float(value);
        serialize_f64(value: f64) => Datum::Double(value);
        serialize_char(value: char) => Datum::plain_text(value);
        serialize_str(value: &str) => Datum::plain_text(value);
        serialize_bytes(value: &[u8]) => Datum::Bytes(value.into());
        serialize_none() => Datum::Null;
        serialize_unit() => Datum::Null;
        serialize_unit_struct(_: &'static str) => Datum::Null;
        serialize_unit_variant(_: &'static str, _: u32, name: &'static str) =>
            Datum::Variant(name, None);
    }

    serialize_compounds! {
        serialize_seq(_: Option<usize>) => "", None;
        serialize_tuple(_: usize) => "", None;
        serialize_tuple_struct(_: &'static str, _: usize) => "", None;
        serialize_map(_: Option<usize>) => "", None;
        serialize_struct(name: &'static str, _: usize) => name, None;
        serialize_tuple_variant(_: &'static str, _: u32, name: &'static str, _: usize) =>
            name, Some(name);
        serialize_struct_variant(_: &'static str, _: u32, name: &'static str, _: usize) =>
            name, Some(name);
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> DatumResult {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> DatumResult {
        // Serde has no place for a text's `TextType` and `Locale`, so such text is serialized as a
        // newtype with a reserved name, called a marker. `LocalText::MARKER` wraps the text, its
        // type and its locale. Each other marker wraps only the text, and stands for one
        // `TextType`.
        if name == LocalText::MARKER {
            let (text, text_type, locale) = LocalText::content(value)?;
            return Ok(Datum::Text(text, text_type, locale));
        }
        match (value.serialize(self)?, TextType::of_marker(name)) {
            (Datum::Text(text, _, locale), Some(text_type)) => {
                Ok(Datum::Text(text, text_type, locale))
            }
            (datum, _) => Ok(datum),
        }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        name: &'static str,
        value: &T,
    ) -> DatumResult {
        Ok(Datum::Variant(name, Some(Datum::of(value)?.into())))
    }
}

/// The parts of a list, a map or a struct that have been serialized so far.
#[derive(Default)]
struct Compound {
    /// The name of a struct.
    name: &'static str,
    /// The variant of an enum whose content this is.
    variant: Option<&'static str>,
    /// The items of a list, or the keys of a map.
    items: Vec<Datum>,
    /// The values of a map.
    values: Vec<Datum>,
    fields: Vec<(&'static str, Datum)>,
}

fn within_variant(variant: Option<&'static str>, content: Datum) -> Datum {
    match variant {
        Some(name) => Datum::Variant(name, Some(content.into())),
        None => content,
    }
}

macro_rules! serialize_as_list {
    ($($serializer:ident $method:ident),*) => {$(
        impl ser::$serializer for Compound {
            type Ok = Datum;
            type Error = RecordError;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), RecordError> {
                self.items.push(Datum::of(value)?);
                Ok(())
            }

            fn end(self) -> DatumResult {
                Ok(within_variant(self.variant, Datum::List(self.items)))
            }
        }
    )*};
}

serialize_as_list!(
    SerializeSeq serialize_element, SerializeTuple serialize_element,
    SerializeTupleStruct serialize_field, SerializeTupleVariant serialize_field
);

macro_rules! serialize_as_struct {
    ($($serializer:ident),*) => {$(
        impl ser::$serializer for Compound {
            type Ok = Datum;
            type Error = RecordError;

            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Result<(), RecordError> {
                self.fields.push((name, Datum::of(value)?));
                Ok(())
            }

            fn end(self) -> DatumResult {
                Ok(within_variant(self.variant, Datum::Struct(self.name, self.fields)))
            }
        }
    )*};
}

serialize_as_struct!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Compound {
    type Ok = Datum;
    type Error = RecordError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), RecordError> {
        self.items.push(Datum::of(key)?);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), RecordError> {
        self.values.push(Datum::of(value)?);
        Ok(())
    }

    fn end(self) -> DatumResult {
        Ok(Datum::Map(
            self.items.into_iter().zip(self.values).collect(),
        ))
    }
}
