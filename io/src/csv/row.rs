//! A serde deserializer for one row, which tracks its column so that an error can name it.
//!
//! The *record type* is the Rust type into which a row is deserialized. `Layout` describes the
//! file. Its `titles` are the cells of the header. Its `names` are the record type's names for the
//! same columns, or empty if columns are read by position. Its `locale` says how the file writes
//! numbers and times.
//!
//! The `select` that one error mentions is the step that picks columns in a job file, which is a
//! pipeline written in YAML.

use std::ops::Range;

use panewise_sdk::time::Spelling;
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor,
};

use super::RecordError;
use super::field::Field;
use super::header::Layout;

/// The fields of one row, without their quotes.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub(super) bytes: &'a [u8],
    /// `bytes` as text, if all of it is UTF-8.
    pub(super) text: Option<&'a str>,
    /// The range of each field in `bytes`.
    pub(super) bounds: &'a [Range<usize>],
}

impl<'a> Fields<'a> {
    #[inline]
    pub(super) fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        self.bounds
            .iter()
            .map(move |bounds| &self.bytes[bounds.clone()])
    }

    /// Returns the text of a field, without the spaces around it if the file pads its fields with
    /// spaces.
    #[inline(always)]
    pub(super) fn text_of(self, column: usize, layout: &Layout) -> Result<&'a str, RecordError> {
        let bounds = self.bounds.get(column).cloned().unwrap_or_default();
        let text = match self.text.and_then(|text| text.get(bounds.clone())) {
            Some(text) => text,
            None => checked_utf8(&self.bytes[bounds])?,
        };
        Ok(if layout.dialect.is_padded {
            text.trim()
        } else {
            text
        })
    }

    /// Fails at the first column that is not UTF-8.
    #[inline(always)]
    pub(super) fn check_text(self, layout: &Layout) -> Result<(), (Option<usize>, RecordError)> {
        if self.text.is_none() {
            for column in 0..layout.names.len() {
                self.text_of(column, layout)
                    .map_err(|error| (Some(column), error))?;
            }
        }
        Ok(())
    }

    /// Fails unless the row has a field for each column. Further fields must be blank, with one
    /// exception: if the header ends in columns without titles, and `reads_all_columns` is false,
    /// the fields in those columns are ignored.
    #[inline(always)]
    pub(super) fn check_count(
        self,
        layout: &Layout,
        reads_all_columns: bool,
    ) -> Result<(), (Option<usize>, RecordError)> {
        let count = self.bounds.len();
        let expected = layout.titles.len().max(layout.names.len());
        // `header_width` also counts the cells at the end of the header that have no title.
        let is_in_untitled_columns = count > expected && count == layout.header_width;
        if count == expected
            || (count > expected && (expected == 0 || self.are_blank_from(expected)))
            || (is_in_untitled_columns && !reads_all_columns)
        {
            return Ok(());
        }
        let cause = if is_in_untitled_columns {
            "the row has text in a column without a title; give that column a title, or `select` the other columns".into()
        } else {
            let hint = if count > expected {
                "; quote any field that holds the separator"
            } else {
                ""
            };
            let measure = if layout.titles.is_empty() {
                "file"
            } else {
                "header"
            };
            format!("the row has {count} fields, and the {measure} has {expected}{hint}")
        };
        Err((Some(count.min(expected)), RecordError::Other(cause)))
    }

    /// Returns whether the fields from `column` on hold only whitespace.
    #[inline]
    pub(super) fn are_blank_from(self, column: usize) -> bool {
        self.iter()
            .skip(column)
            .flatten()
            .all(u8::is_ascii_whitespace)
    }
}

/// The deserializer for one row.
pub(super) struct Row<'a> {
    fields: Fields<'a>,
    layout: &'a Layout,
    /// Whether the row is presented as a sequence rather than as a map.
    by_position: bool,
    /// The next column to decode.
    next: usize,
    /// The column that was being decoded when an error occurred.
    failed_column: Option<usize>,
}

impl<'a> Row<'a> {
    /// Decodes a row by position, which is the fast path. Returns `None` if the columns are not the
    /// record's fields in order, or on any error. The caller must then use [`Self::decode`].
    #[inline(always)]
    pub(super) fn decode_in_order<T: DeserializeOwned>(
        fields: Fields<'a>,
        layout: &'a Layout,
    ) -> Option<T> {
        if !layout.is_in_order || fields.bounds.len() != layout.titles.len() {
            return None;
        }
        let mut row = Self {
            fields,
            layout,
            by_position: true,
            next: 0,
            failed_column: None,
        };
        let record = T::deserialize(&mut row).ok()?;
        (row.next == fields.bounds.len()).then_some(record)
    }

    /// Decodes a row. An error comes with the column that caused it, if that is known.
    pub(super) fn decode<T: DeserializeOwned>(
        fields: Fields<'a>,
        layout: &'a Layout,
    ) -> Result<T, (Option<usize>, RecordError)> {
        // A struct reads only the columns that it names, and any other record type reads them all.
        fields.check_count(layout, !layout.is_for_struct)?;
        let count = fields.bounds.len();
        let mut row = Self {
            fields,
            layout,
            by_position: layout.names.is_empty(),
            next: 0,
            failed_column: None,
        };
        let record = T::deserialize(&mut row).map_err(|error| (row.failed_column, error))?;
        if layout.names.is_empty() && !fields.are_blank_from(row.next) {
            return Err((
                Some(row.next),
                RecordError::Other(format!(
                    "the row has {count} fields, and the record type takes {}",
                    row.next
                )),
            ));
        }
        Ok(record)
    }

    /// Decodes the next column with `decode`, and notes the column if that fails.
    #[inline(always)]
    fn decode_field<T>(
        &mut self,
        decode: impl FnOnce(Field<'a>) -> Result<T, RecordError>,
    ) -> Result<T, RecordError> {
        let column = self.next;
        self.next += 1;
        let text = self.fields.text_of(column, self.layout);
        let decoded = text.and_then(|text| decode(Field(text, self.layout.locale.as_ref())));
        if decoded.is_err() {
            self.failed_column = Some(column);
        }
        decoded
    }
}

/// Validates one field as UTF-8. This is needed only if the buffer around it is not all valid.
#[cold]
fn checked_utf8(field: &[u8]) -> Result<&str, RecordError> {
    str::from_utf8(field).map_err(|_| {
        RecordError::custom(
            "the text is not UTF-8; save the file as UTF-8, or state its `encoding`, such as \
             windows-1252",
        )
    })
}

/// Implements `deserialize_*` methods for record types that are a single value, which read one
/// column.
macro_rules! deserialize_single_column {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
            self.decode_field(|field| field.$method(visitor))
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Row<'de> {
    type Error = RecordError;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, RecordError> {
        if self.by_position {
            visitor.visit_seq(self)
        } else {
            visitor.visit_map(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, RecordError> {
        // A newtype with this reserved name is a `Timestamp`, which reads one column.
        if name == Spelling::SERDE_NAME {
            return self.decode_field(|field| field.deserialize_newtype_struct(name, visitor));
        }
        visitor.visit_newtype_struct(self)
    }

    deserialize_single_column! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16
        deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64 deserialize_str
        deserialize_string
    }

    serde::forward_to_deserialize_any! {
        char bytes byte_buf option unit unit_struct seq tuple tuple_struct map struct enum
        identifier ignored_any
    }
}

impl<'de> SeqAccess<'de> for Row<'de> {
    type Error = RecordError;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, RecordError> {
        if self.next < self.fields.bounds.len() {
            self.next_value_seed(seed).map(Some)
        } else {
            Ok(None)
        }
    }
}

impl<'de> MapAccess<'de> for Row<'de> {
    type Error = RecordError;

    #[inline(always)]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, RecordError> {
        self.layout
            .names
            .get(self.next)
            .map(|name| seed.deserialize(BorrowedStrDeserializer::new(name)))
            .transpose()
    }

    #[inline(always)]
    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, RecordError> {
        self.decode_field(|field| seed.deserialize(field))
    }
}
