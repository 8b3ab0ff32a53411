//! A serde serializer that flattens a nested record into one row of named columns.
//!
//! For example, `{id: 1, shop: {city: "Oslo"}}` becomes the columns `id` and `shop_city`. The CSV
//! and PostgreSQL sinks both use this serializer.

use std::fmt::{Display, Write};
use std::ops::Range;

use serde::ser::{self, Error, Impossible, Serialize, Serializer};

use super::{Locale, RecordError};
use crate::datum::Datum;
use crate::local_text::LocalText;

type SerializeResult = Result<(), RecordError>;

/// The kind of value that a column's text represents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ValueKind {
    /// A number or a boolean.
    Plain,
    Text,
    /// No value. The text is empty.
    Null,
    /// Bytes, as two hexadecimal digits each.
    Bytes,
    /// A value that is not flattened, because its field is listed in `FlatRecord::whole`. The text
    /// is JSON.
    Json,
}

/// The columns of one flattened record. The buffers are reused for one record after another.
#[derive(Default)]
pub(crate) struct FlatRecord {
    /// The names and values of all columns, concatenated.
    text: String,
    /// The columns, as ranges of `text`.
    columns: Vec<Column>,
    /// The index and the locale of each column that holds [`LocalText`], which is text such as
    /// `1.234,50` whose meaning depends on the input's locale: its decimal separator, its order of
    /// day and month, and its time zone.
    pub(crate) locales: Vec<(usize, Locale)>,
    /// The names of the fields that hold a list, or a struct or map without any fields. No column
    /// has such a field's name, because a list's items become unnamed columns.
    pub(crate) lists: Vec<String>,
    /// The names of the fields whose values are written as one JSON column instead of being
    /// flattened. The caller sets this list.
    pub(crate) whole: Vec<String>,
    /// The index and the unflattened value of each column whose name is in `whole`. A `Datum` is
    /// any serde value held in memory.
    pub(crate) whole_values: Vec<(usize, Datum)>,
    /// The names of the fields that enclose the current value, joined by `_`.
    path: String,
    /// Whether the current value is an item of a tuple or a list, and so has no name.
    in_tuple: bool,
}

/// The location of one column in [`FlatRecord::text`].
struct Column {
    name: Range<usize>,
    value: Range<usize>,
    kind: ValueKind,
}

impl FlatRecord {
    /// Replaces the columns with those of a record.
    pub(crate) fn fill(&mut self, record: &impl Serialize) -> SerializeResult {
        self.text.clear();
        self.columns.clear();
        self.locales.clear();
        self.whole_values.clear();
        self.lists.clear();
        self.append(record)
    }

    /// Adds the columns of another record.
    pub(crate) fn append(&mut self, record: &impl Serialize) -> SerializeResult {
        record.serialize(self)
    }

    /// Returns the name of each column. The name is empty for an item of a tuple or a list.
    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.columns
            .iter()
            .map(|column| &self.text[column.name.clone()])
    }

    /// Returns a column's text and kind.
    pub(crate) fn value(&self, column: usize) -> (&str, ValueKind) {
        let Column { value, kind, .. } = &self.columns[column];
        (&self.text[value.clone()], *kind)
    }

    /// Adds a column for the current path.
    fn column(&mut self, value: impl Display, kind: ValueKind) -> SerializeResult {
        let name_start = self.text.len();
        if !self.in_tuple {
            self.text.push_str(&self.path);
        }
        let value_start = self.text.len();
        write!(self.text, "{value}").map_err(RecordError::custom)?;
        self.columns.push(Column {
            name: name_start..value_start,
            value: value_start..self.text.len(),
            kind,
        });
        Ok(())
    }

    /// Adds a column that holds a whole value as JSON.
    fn json_column<T: Serialize + ?Sized>(&mut self, value: &T) -> SerializeResult {
        let datum = Datum::of(value)?;
        let json = serde_json::to_string(&datum).map_err(RecordError::custom)?;
        self.whole_values.push((self.columns.len(), datum));
        self.column(json, ValueKind::Json)
    }

    /// Flattens one part of the record: a named field, or an unnamed item.
    pub(crate) fn part<T: Serialize + ?Sized>(
        &mut self,
        name: Option<&str>,
        value: &T,
    ) -> SerializeResult {
        let outer_path_length = self.path.len();
        let outer_in_tuple = self.in_tuple;
        self.in_tuple = name.is_none();
        if let Some(name) = name {
            if !self.path.is_empty() {
                self.path.push('_');
            }
            self.path.push_str(name);
        }
        let column_count = self.columns.len();
        let done = if name.is_some() && self.whole.contains(&self.path) {
            self.json_column(value)
        } else {
            value.serialize(&mut *self)
        };
        // A struct or map without fields yields no column, so a sink would otherwise not see the
        // field at all.
        if name.is_some() && self.columns.len() == column_count {
            self.lists.push(self.path.clone());
        }
        self.path.truncate(outer_path_length);
        self.in_tuple = outer_in_tuple;
        done
    }
}

/// Returns the error for an enum variant with fields, which has no flat form.
fn reject_variant<T>(variant: &str) -> Result<T, RecordError> {
    Err(RecordError::custom(format_args!(
        "the enum variant `{variant}` has fields"
    )))
}

/// Implements `serialize_*` methods that write a value through `Display`.
macro_rules! serialize_by_display {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> SerializeResult {
            self.column(value, ValueKind::Plain)
        }
    )*};
}

impl<'a> Serializer for &'a mut FlatRecord {
    type Ok = ();
    type Error = RecordError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeStruct = Self;
    type SerializeMap = MapSerializer<'a>;
    type SerializeTupleVariant = Impossible<(), RecordError>;
    type SerializeStructVariant = Impossible<(), RecordError>;

    serialize_by_display!(
        serialize_bool bool, serialize_i8 i8, serialize_i16 i16, serialize_i32 i32,
        serialize_i64 i64,
        serialize_i128 i128, serialize_u8 u8, serialize_u16 u16, serialize_u32 u32,
        serialize_u64 u64,
        serialize_u128 u128, serialize_f32 f32, serialize_f64 f64
    );

    fn serialize_char(self, value: char) -> SerializeResult {
        self.collect_str(&value)
    }

    fn serialize_str(self, value: &str) -> SerializeResult {
        self.collect_str(value)
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> SerializeResult {
        self.column(value, ValueKind::Text)
    }

    fn serialize_bytes(self, value: &[u8]) -> SerializeResult {
        self.column(hex::encode(value), ValueKind::Bytes)
    }

    fn serialize_none(self) -> SerializeResult {
        self.column("", ValueKind::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> SerializeResult {
        value.serialize(self)
    }

    fn serialize_unit(self) -> SerializeResult {
        self.column("", ValueKind::Null)
    }

    fn serialize_unit_struct(self, name: &str) -> SerializeResult {
        self.column(name, ValueKind::Text)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> SerializeResult {
        self.column(variant, ValueKind::Text)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &str,
        value: &T,
    ) -> SerializeResult {
        // `LocalText` serializes as a newtype with this reserved name.
        if name == LocalText::MARKER {
            let (text, _, locale) = LocalText::content(value)?;
            self.locales.push((self.columns.len(), locale));
            return self.column(text, ValueKind::Text);
        }
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: &T,
    ) -> SerializeResult {
        reject_variant(variant)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Impossible<(), RecordError>, RecordError> {
        reject_variant(variant)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Impossible<(), RecordError>, RecordError> {
        reject_variant(variant)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, RecordError> {
        if !self.in_tuple && !self.path.is_empty() {
            self.lists.push(self.path.clone());
        }
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, RecordError> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, RecordError> {
        Ok(self)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self, RecordError> {
        Ok(self)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<MapSerializer<'a>, RecordError> {
        Ok(MapSerializer {
            flat: self,
            key: FlatRecord::default(),
        })
    }
}

/// Implements the serializers of lists and tuples, whose items become unnamed columns.
macro_rules! serialize_as_unnamed_columns {
    ($($serializer:ident $method:ident),*) => {$(
        impl ser::$serializer for &mut FlatRecord {
            type Ok = ();
            type Error = RecordError;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> SerializeResult {
                self.part(None, value)
            }

            fn end(self) -> SerializeResult {
                Ok(())
            }
        }
    )*};
}

serialize_as_unnamed_columns!(
    SerializeSeq serialize_element, SerializeTuple serialize_element,
    SerializeTupleStruct serialize_field
);

impl ser::SerializeStruct for &mut FlatRecord {
    type Ok = ();
    type Error = RecordError;

    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        name: &'static str,
        value: &T,
    ) -> SerializeResult {
        self.part(Some(name), value)
    }

    /// Adds a null column for a field that serde skips, so that the field keeps its column.
    fn skip_field(&mut self, name: &'static str) -> SerializeResult {
        self.part(Some(name), &())
    }

    fn end(self) -> SerializeResult {
        Ok(())
    }
}

/// The serializer of a map, whose keys name its columns.
pub(crate) struct MapSerializer<'a> {
    flat: &'a mut FlatRecord,
    /// The current key, whose text is the name for the next value.
    key: FlatRecord,
}

impl ser::SerializeMap for MapSerializer<'_> {
    type Ok = ();
    type Error = RecordError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> SerializeResult {
        self.key.fill(&key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> SerializeResult {
        self.flat.part(Some(&self.key.text), value)
    }

    fn end(self) -> SerializeResult {
        Ok(())
    }
}
