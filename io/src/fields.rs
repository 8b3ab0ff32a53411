//! Finds out which fields a record type (the Rust type into which rows are deserialized) reads, and
//! checks that no field is a misspelling of a column.

use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::{self, DeserializeOwned, Deserializer, Visitor};

/// What a record type asks a deserializer for.
#[derive(Clone, Copy)]
pub(crate) enum RequestedFields {
    /// The fields of a struct, including their aliases.
    Fields(&'static [&'static str]),
    /// A map, which takes columns of any name.
    AnyNames,
    /// A tuple or a single value, which takes columns by position.
    Positions,
}

impl RequestedFields {
    /// Returns what `T` asks for, by starting to deserialize a value of `T`.
    pub(crate) fn by<T: DeserializeOwned>() -> Self {
        let mut wanted = Self::Positions;
        _ = T::deserialize(Probe(&mut wanted));
        wanted
    }

    /// Fails if a field has no column while an unread column has nearly the same name. An `Option`
    /// field would otherwise be `None` in every row.
    pub(crate) fn check_spelling(self, columns: &[&str]) -> Result<()> {
        let Self::Fields(fields) = self else {
            return Ok(());
        };
        let is_among =
            |name: &str, names: &[&str]| names.iter().any(|other| other.eq_ignore_ascii_case(name));
        for field in fields.iter().filter(|field| !is_among(field, columns)) {
            if let Some(column) = columns
                .iter()
                .find(|column| is_similar(field, column) && !is_among(column, fields))
            {
                let cause =
                    format!("it has no column `{field}`, but has `{column}`, which no field reads");
                return Err(Error::new(ErrorKind::BadRecord, cause).help(format_args!(
                    "correct the name; if those are different columns, say so by giving the \
                     struct a field for `{column}` \
                     too, such as an `Option<serde::de::IgnoredAny>`"
                )));
            }
        }
        Ok(())
    }
}

/// Returns whether one name could be a typo of the other. Short names, and names that differ in a
/// digit, never count as typos.
fn is_similar(one: &str, other: &str) -> bool {
    let keep = |name: &str, is_kept: fn(&char) -> bool| -> String {
        name.to_lowercase().chars().filter(is_kept).collect()
    };
    let one_letters = keep(one, |letter| letter.is_alphabetic());
    let other_letters = keep(other, |letter| letter.is_alphabetic());
    // The edit distance that still counts as a typo grows with the number of letters.
    let max_typos = match one_letters.len().max(other_letters.len()) {
        0..4 => return false,
        4..10 => 1,
        _ => 2,
    };
    keep(one, char::is_ascii_digit) == keep(other, char::is_ascii_digit)
        && one_letters.len().abs_diff(other_letters.len()) <= max_typos
        && strsim::osa_distance(&one_letters, &other_letters) <= max_typos
}

/// A deserializer that records what it is asked for, and then fails.
struct Probe<'a>(&'a mut RequestedFields);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("only probing"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = RequestedFields::Fields(fields);
        self.deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        *self.0 = RequestedFields::AnyNames;
        self.deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit
        unit_struct seq tuple tuple_struct enum identifier ignored_any
    }
}
