//! Adapters that wrap the deserializer of `serde_arrow` when an Arrow row is read into a Rust type.
//! They match column names to struct fields in any letter case, convert decimals and times to the
//! form that the Rust field asks for (text or a number), and record the column of a value that does
//! not fit.

use std::cell::RefCell;
use std::fmt;

use arrow_schema::{DataType, Field, Fields};
use serde::de::value::SeqDeserializer;
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer, Error, IgnoredAny, IntoDeserializer,
    MapAccess, SeqAccess, Visitor,
};
use serde_value::{Value, ValueDeserializer};

use super::fit::parse_boolean;
use super::number::Decimal;
use super::scalar::{Scalar, nanos_per};
use super::{is_uuid, key_and_value};

/// The column that is being read.
#[derive(Clone, Copy)]
pub(super) struct Column<'a> {
    pub(super) field: &'a Field,
    /// The names of the column that has caused an error and of the structs that contain it,
    /// innermost first.
    pub(super) error_path: &'a RefCell<Vec<String>>,
}

impl<'a> Column<'a> {
    /// Wraps `inner` in an adapter for a column that is nested in this one.
    fn child<T>(self, field: &'a Field, inner: T) -> Adapter<'a, T> {
        let column = Self { field, ..self };
        Adapter { inner, column }
    }
}

/// A serde `Deserializer`, `DeserializeSeed` or `SeqAccess`, together with the column that it
/// reads.
pub(super) struct Adapter<'a, T> {
    pub(super) inner: T,
    pub(super) column: Column<'a>,
}

/// The form that a serde type has asked for. This matters where a value has several forms. For
/// example, a decimal can be read as text, an integer or a float.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Any,
    Bool,
    Integer,
    Float,
    Text,
    Sequence,
    Option,
    /// A struct with these field names.
    Struct(&'static [&'static str]),
}

impl<'de, D: Deserializer<'de>> Adapter<'_, D> {
    fn visit<V: Visitor<'de>>(self, wanted: Wanted, visitor: V) -> Result<V::Value, D::Error> {
        let converter = Converter {
            visitor,
            wanted,
            column: self.column,
        };
        match wanted {
            Wanted::Option => self.inner.deserialize_option(converter),
            _ => self.inner.deserialize_any(converter),
        }
    }
}

/// Implements `deserialize_*` methods that ask for one [`Wanted`] form.
macro_rules! deserialize_as {
    ($wanted:ident: $($method:ident$(($($unused:ty),*))?)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($(_: $unused,)*)? visitor: V) -> Result<V::Value, D::Error> {
            self.visit(Wanted::$wanted, visitor)
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Adapter<'_, D> {
    type Error = D::Error;

    deserialize_as!(Any: deserialize_any);
    deserialize_as!(Bool: deserialize_bool);
    deserialize_as!(Integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    deserialize_as!(Integer: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    deserialize_as!(Integer: deserialize_i128 deserialize_u128);
    deserialize_as!(Float: deserialize_f32 deserialize_f64);
    deserialize_as!(Text: deserialize_str deserialize_string);
    deserialize_as!(Option: deserialize_option);
    deserialize_as!(Sequence: deserialize_seq deserialize_tuple(usize));
    deserialize_as!(Sequence: deserialize_tuple_struct(&str, usize));

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.visit(Wanted::Struct(names), visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        visitor.visit_enum(String::deserialize(self)?.into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { char bytes byte_buf unit unit_struct map identifier }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Adapter<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<S::Value, D::Error> {
        let column = self.column;
        self.inner.deserialize(Adapter { inner, column })
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Adapter<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        inner: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let column = self.column;
        self.inner.next_element_seed(Adapter { inner, column })
    }
}

/// A visitor that passes a value on to a serde type's visitor, in the form that the type wants.
struct Converter<'a, V> {
    visitor: V,
    wanted: Wanted,
    column: Column<'a>,
}

impl<'de, V: Visitor<'de>> Converter<'_, V> {
    fn visit_text_of<E: Error>(self, value: Scalar<'_>) -> Result<V::Value, E> {
        let text = value
            .text()
            .ok_or_else(|| E::custom("it is out of range"))?;
        self.visitor.visit_string(text.into_owned())
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Converter<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.visitor.expecting(f)
    }

    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        if self.wanted == Wanted::Option {
            return self.visitor.visit_none();
        }
        let cause = "it is null; to allow that, make the field an `Option`";
        self.visitor.visit_unit().map_err(|_: E| E::custom(cause))
    }

    fn visit_unit<E: Error>(self) -> Result<V::Value, E> {
        self.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        let column = self.column;
        self.visitor.visit_some(Adapter { inner, column })
    }

    fn visit_bool<E: Error>(self, boolean: bool) -> Result<V::Value, E> {
        self.visitor.visit_bool(boolean)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<V::Value, E> {
        self.visitor.visit_u64(number)
    }

    fn visit_f32<E: Error>(self, float: f32) -> Result<V::Value, E> {
        self.visitor.visit_f32(float)
    }

    fn visit_f64<E: Error>(self, float: f64) -> Result<V::Value, E> {
        self.visitor.visit_f64(float)
    }

    /// Passes on a timestamp or a date as text, unless an integer is wanted. A timestamp without a
    /// zone is taken as UTC.
    fn visit_i64<E: Error>(self, count: i64) -> Result<V::Value, E> {
        let nanos = |unit| i128::from(count) * nanos_per(unit);
        match *self.column.field.data_type() {
            _ if self.wanted == Wanted::Integer => self.visitor.visit_i64(count),
            DataType::Timestamp(unit, _) => {
                self.visit_text_of(Scalar::Timestamp(nanos(unit), Some("UTC")))
            }
            DataType::Date32 => self.visit_text_of(Scalar::Date(count as i32)),
            DataType::Time32(unit) | DataType::Time64(unit) if self.wanted == Wanted::Text => {
                self.visit_text_of(Scalar::TimeOfDay(nanos(unit)))
            }
            _ => self.visitor.visit_i64(count),
        }
    }

    /// Passes on text, or a decimal, which `serde_arrow` gives as text. If a number or a boolean is
    /// wanted and the text parses as such, the parsed value is passed on instead.
    fn visit_str<E: Error>(self, text: &str) -> Result<V::Value, E> {
        let visitor = self.visitor;
        match self.wanted {
            // `at_scale(0)` gives the number as an integer, or `None` if it is not whole.
            Wanted::Integer => match Decimal::parse(text).and_then(|number| number.at_scale(0)) {
                Some(number) => match (number.try_into(), number.try_into()) {
                    (Ok(number), _) => visitor.visit_i64(number),
                    (_, Ok(number)) => visitor.visit_u64(number),
                    _ => visitor.visit_i128(number),
                },
                None => visitor.visit_str(text),
            },
            Wanted::Float => match text.parse() {
                Ok(float) => visitor.visit_f64(float),
                Err(_) => visitor.visit_str(text),
            },
            Wanted::Bool => match parse_boolean(text) {
                Some(boolean) => visitor.visit_bool(boolean),
                None => visitor.visit_str(text),
            },
            Wanted::Sequence => SeqDeserializer::new(text.bytes()).deserialize_any(visitor),
            _ => visitor.visit_str(text),
        }
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<V::Value, E> {
        match self.wanted {
            Wanted::Sequence => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(self.visitor)
            }
            Wanted::Text if is_uuid(self.column.field) => self.visit_text_of(Scalar::Uuid(bytes)),
            _ => self.visitor.visit_bytes(bytes),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        let (DataType::List(element)
        | DataType::LargeList(element)
        | DataType::FixedSizeList(element, _)) = self.column.field.data_type()
        else {
            return self.visitor.visit_seq(elements);
        };
        let mut elements = self.column.child(element, elements);
        let value = self.visitor.visit_seq(&mut elements)?;
        match elements.next_element::<IgnoredAny>()? {
            Some(_) => Err(Error::custom("the list is too long")),
            None => Ok(value),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, inner: A) -> Result<V::Value, A::Error> {
        let Self {
            visitor,
            wanted,
            column,
        } = self;
        match column.field.data_type() {
            DataType::Struct(fields) => {
                let mut access = StructAccess {
                    inner,
                    column,
                    fields,
                    wanted,
                    next: 0,
                };
                if wanted != Wanted::Sequence {
                    return visitor.visit_map(access);
                }
                let value = visitor.visit_seq(&mut access)?;
                if access.next < fields.len() {
                    return Err(Error::custom("it has more columns than the tuple"));
                }
                Ok(value)
            }
            DataType::Map(entry, _) => {
                let invalid = || Error::invalid_type(de::Unexpected::Map, &"keys and values");
                let (key, value) = key_and_value(entry).ok_or_else(invalid)?;
                let entries = EntryAccess {
                    inner,
                    column,
                    key,
                    value,
                };
                match wanted {
                    Wanted::Sequence => visitor.visit_seq(entries),
                    _ => visitor.visit_map(entries),
                }
            }
            _ => visitor.visit_map(inner),
        }
    }
}

/// Access to the fields of a struct, by name or by position.
struct StructAccess<'a, A> {
    inner: A,
    column: Column<'a>,
    fields: &'a Fields,
    wanted: Wanted,
    /// The index of the next field.
    next: usize,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for StructAccess<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let Some(field) = self.fields.get(self.next) else {
            return Ok(None);
        };
        let mut name = field.name().as_str();
        if let Wanted::Struct(names) = self.wanted
            && !names.contains(&name)
            && let Some(similar) = names.iter().find(|other| other.eq_ignore_ascii_case(name))
        {
            name = similar;
        }
        seed.deserialize(name.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.next_element_seed(seed)?
            .ok_or_else(|| Error::custom("a value was asked for before its name"))
    }
}

impl<'de, A: MapAccess<'de>> SeqAccess<'de> for StructAccess<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let Some(field) = self.fields.get(self.next) else {
            return Ok(None);
        };
        self.next += 1;
        self.inner.next_key::<IgnoredAny>()?;
        let value = self.inner.next_value_seed(self.column.child(field, seed));
        if value.is_err() {
            self.column
                .error_path
                .borrow_mut()
                .push(field.name().clone());
        }
        value.map(Some)
    }
}

/// Access to the entries of a map, as a map or as a list of pairs.
struct EntryAccess<'a, A> {
    inner: A,
    column: Column<'a>,
    key: &'a Field,
    value: &'a Field,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for EntryAccess<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.column.child(self.key, seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner
            .next_value_seed(self.column.child(self.value, seed))
    }
}

impl<'de, A: MapAccess<'de>> SeqAccess<'de> for EntryAccess<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let Some((key, value)) = self.next_entry()? else {
            return Ok(None);
        };
        let pair = ValueDeserializer::new(Value::Seq(vec![key, value]));
        seed.deserialize(pair).map(Some)
    }
}
