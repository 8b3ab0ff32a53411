//! A serde serializer that lays a nested record out as one row of named columns.

use std::fmt::{Display, Write};
use std::ops::Range;

use serde::ser::{self, Error, Impossible, Serialize, Serializer};

use super::Fault;

type Done = Result<(), Fault>;

/// The columns of one record. Its buffers serve for one record after another.
#[derive(Default)]
pub(super) struct Flat {
    text: String,
    /// Where each column's name and value are in `text`.
    columns: Vec<[Range<usize>; 2]>,
    /// The names of the fields that enclose the current value, joined by `_`.
    path: String,
    in_tuple: bool,
}

impl Flat {
    pub(super) fn fill(&mut self, record: &impl Serialize) -> Done {
        self.text.clear();
        self.columns.clear();
        record.serialize(self)
    }

    /// The name of each column, which is empty for a part of a tuple or list.
    pub(super) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.columns.iter().map(|[name, _]| &self.text[name.clone()])
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|[_, value]| &self.text[value.clone()])
    }

    fn column(&mut self, value: impl Display) -> Done {
        let start = self.text.len();
        self.text.push_str(if self.in_tuple { "" } else { &self.path });
        let middle = self.text.len();
        write!(self.text, "{value}").map_err(Fault::custom)?;
        self.columns.push([start..middle, middle..self.text.len()]);
        Ok(())
    }

    /// Lays out a part of the record: a field with a name, or an item without.
    fn part<T: Serialize + ?Sized>(&mut self, name: Option<&str>, value: &T) -> Done {
        let outer = (self.path.len(), std::mem::replace(&mut self.in_tuple, name.is_none()));
        if let Some(name) = name {
            self.path.extend([if self.path.is_empty() { "" } else { "_" }, name]);
        }
        let done = value.serialize(&mut *self);
        self.path.truncate(outer.0);
        self.in_tuple = outer.1;
        done
    }
}

fn has_fields<T>(variant: &str) -> Result<T, Fault> {
    Err(Fault::custom(format_args!("the enum variant `{variant}` has fields")))
}

macro_rules! displayed {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> Done {
            self.column(value)
        }
    )*};
}

impl<'a> Serializer for &'a mut Flat {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeStruct = Self;
    type SerializeMap = Entries<'a>;
    type SerializeTupleVariant = Impossible<(), Fault>;
    type SerializeStructVariant = Impossible<(), Fault>;

    displayed!(
        serialize_bool bool, serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64,
        serialize_i128 i128, serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64,
        serialize_u128 u128, serialize_f32 f32, serialize_f64 f64, serialize_char char, serialize_str &str
    );

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Done {
        self.column(value)
    }

    fn serialize_bytes(self, value: &[u8]) -> Done {
        self.column(str::from_utf8(value).map_err(Fault::custom)?)
    }

    fn serialize_none(self) -> Done {
        self.column("")
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Done {
        self.column("")
    }

    fn serialize_unit_struct(self, name: &str) -> Done {
        self.column(name)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Done {
        self.column(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: &str, _: u32, variant: &str, _: &T) -> Done {
        has_fields(variant)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Impossible<(), Fault>, Fault> {
        has_fields(variant)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Impossible<(), Fault>, Fault> {
        has_fields(variant)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Fault> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Fault> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, Fault> {
        Ok(self)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self, Fault> {
        Ok(self)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Entries<'a>, Fault> {
        Ok(Entries { flat: self, key: Flat::default() })
    }
}

macro_rules! items {
    ($($serializer:ident $method:ident),*) => {$(
        impl ser::$serializer for &mut Flat {
            type Ok = ();
            type Error = Fault;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
                self.part(None, value)
            }

            fn end(self) -> Done {
                Ok(())
            }
        }
    )*};
}

items!(SerializeSeq serialize_element, SerializeTuple serialize_element, SerializeTupleStruct serialize_field);

impl ser::SerializeStruct for &mut Flat {
    type Ok = ();
    type Error = Fault;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Done {
        self.part(Some(name), value)
    }

    fn skip_field(&mut self, name: &'static str) -> Done {
        self.part(Some(name), &())
    }

    fn end(self) -> Done {
        Ok(())
    }
}

/// A map, whose keys name its columns.
pub(super) struct Entries<'a> {
    flat: &'a mut Flat,
    key: Flat,
}

impl ser::SerializeMap for Entries<'_> {
    type Ok = ();
    type Error = Fault;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.key.fill(&key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.flat.part(Some(&self.key.text), value)
    }

    fn end(self) -> Done {
        Ok(())
    }
}
