//! A serde serializer that lays a nested record out as one row of named columns.

use std::fmt::{Display, Write};
use std::ops::Range;

use serde::ser::{self, Error, Impossible, Serialize, Serializer};

use super::Fault;
use crate::local_text::LocalMeaning;

type Done = Result<(), Fault>;

/// What a column's text stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sort {
    /// A number or a truth value.
    Plain,
    Text,
    /// It is empty.
    Null,
    /// Two hexadecimal digits for each byte.
    Bytes,
    Json,
}

/// The columns of one record. Its buffers serve for one record after another.
#[derive(Default)]
pub(crate) struct Flat {
    text: String,
    /// Where each column's name and value are in `text`.
    columns: Vec<([Range<usize>; 2], Sort)>,
    /// The columns that hold [`LocalText`](crate::LocalText).
    pub(crate) local: Vec<(usize, LocalMeaning)>,
    /// The names of the fields that hold lists, whose items have become columns without names.
    pub(crate) lists: Vec<String>,
    /// The names under which a value is not taken apart, and becomes JSON.
    pub(crate) whole: Vec<String>,
    /// The names of the fields that enclose the current value, joined by `_`.
    path: String,
    in_tuple: bool,
}

impl Flat {
    pub(crate) fn fill(&mut self, record: &impl Serialize) -> Done {
        self.text.clear();
        self.columns.clear();
        self.local.clear();
        self.lists.clear();
        self.append(record)
    }

    /// Adds the columns of another record.
    pub(crate) fn append(&mut self, record: &impl Serialize) -> Done {
        record.serialize(self)
    }

    /// The name of each column, which is empty for a part of a tuple or list.
    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.columns
            .iter()
            .map(|([name, _], _)| &self.text[name.clone()])
    }

    pub(crate) fn value(&self, column: usize) -> (&str, Sort) {
        let ([_, value], sort) = &self.columns[column];
        (&self.text[value.clone()], *sort)
    }

    fn column(&mut self, value: impl Display, sort: Sort) -> Done {
        let start = self.text.len();
        self.text
            .push_str(if self.in_tuple { "" } else { &self.path });
        let middle = self.text.len();
        write!(self.text, "{value}").map_err(Fault::custom)?;
        self.columns
            .push(([start..middle, middle..self.text.len()], sort));
        Ok(())
    }

    /// Lays out a part of the record: a field with a name, or an item without.
    pub(crate) fn part<T: Serialize + ?Sized>(&mut self, name: Option<&str>, value: &T) -> Done {
        let outer = (
            self.path.len(),
            std::mem::replace(&mut self.in_tuple, name.is_none()),
        );
        if let Some(name) = name {
            self.path
                .extend([if self.path.is_empty() { "" } else { "_" }, name]);
        }
        let done = if name.is_some() && self.whole.contains(&self.path) {
            json(value).and_then(|json| self.column(json, Sort::Json))
        } else {
            value.serialize(&mut *self)
        };
        self.path.truncate(outer.0);
        self.in_tuple = outer.1;
        done
    }
}

/// A value as JSON, unless it has a float that would become `null`.
fn json<T: Serialize + ?Sized>(value: &T) -> Result<String, Fault> {
    let (json, mut parts) = (
        serde_json::to_string(value).map_err(Fault::custom)?,
        Flat::default(),
    );
    if json.contains("null") {
        _ = parts.fill(&value);
    }
    match (0..parts.columns.len())
        .any(|part| matches!(parts.value(part), ("NaN" | "inf" | "-inf", Sort::Plain)))
    {
        true => Err(Fault::custom(
            "a list or a JSON value has a number that is not finite",
        )),
        false => Ok(json),
    }
}

fn has_fields<T>(variant: &str) -> Result<T, Fault> {
    Err(Fault::custom(format_args!(
        "the enum variant `{variant}` has fields"
    )))
}

macro_rules! displayed {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> Done {
            self.column(value, Sort::Plain)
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
        serialize_u128 u128, serialize_f32 f32, serialize_f64 f64
    );

    fn serialize_char(self, value: char) -> Done {
        self.collect_str(&value)
    }

    fn serialize_str(self, value: &str) -> Done {
        self.collect_str(value)
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Done {
        self.column(value, Sort::Text)
    }

    fn serialize_bytes(self, value: &[u8]) -> Done {
        self.column(hex::encode(value), Sort::Bytes)
    }

    fn serialize_none(self) -> Done {
        self.column("", Sort::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Done {
        self.column("", Sort::Null)
    }

    fn serialize_unit_struct(self, name: &str) -> Done {
        self.column(name, Sort::Text)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Done {
        self.column(variant, Sort::Text)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Done {
        if let Some(meaning) = LocalMeaning::of_marker(name) {
            self.local.push((self.columns.len(), meaning));
        }
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: &T,
    ) -> Done {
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
        if !self.in_tuple && !self.path.is_empty() {
            self.lists.push(self.path.clone());
        }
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
        Ok(Entries {
            flat: self,
            key: Flat::default(),
        })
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
pub(crate) struct Entries<'a> {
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
