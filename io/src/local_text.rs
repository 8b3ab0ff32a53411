//! Marks text whose meaning depends on the locale of its input, such as `1.234,50` or `03/04/2013`.
//! A sink with typed columns would misread such text.
//!
//! The messages here are for job files (pipelines written in YAML). `decimal_comma`, `dates` and
//! `zone` are options of a CSV source, and `compute` is a step that evaluates expressions.

use serde::{Serialize, Serializer};

/// The error's cause, and the advice on mending it, for a time that is written to a column of
/// dates.
#[cfg(any(feature = "parquet", feature = "postgres"))]
pub(crate) const TIME_AS_DATE: (&str, &str) = (
    "is a time, whose day depends on a time zone, and the column holds dates",
    "write the day that you mean as text such as 2026-04-01, with `formatTime` in a job file, or \
     use a timestamp column",
);

/// The aspect of a text that depends on the locale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalMeaning {
    /// The text is a number with a decimal comma or with thousands separators.
    Number,
    /// The text is a date that does not start with its year.
    Date,
    /// The text is a time that does not name its zone.
    Zone,
}

impl LocalMeaning {
    /// Returns the name of the serde newtype that marks text with this meaning.
    fn marker(self) -> &'static str {
        match self {
            Self::Number => "$panewise::LocalNumber",
            Self::Date => "$panewise::LocalDate",
            Self::Zone => "$panewise::LocalZone",
        }
    }

    /// Returns the meaning that the name of a serde newtype marks, if any.
    pub(crate) fn of_marker(name: &str) -> Option<Self> {
        [Self::Number, Self::Date, Self::Zone]
            .into_iter()
            .find(|meaning| meaning.marker() == name)
    }

    /// Returns why such text is not written to a typed column, and what to do instead.
    pub fn cause_and_remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::Number => (
                "is text that was read with `decimal_comma`, which the column knows nothing of",
                "convert the field in a `compute`, with `decimal(…)`",
            ),
            Self::Date => (
                "is text that was read with `dates`, which the column knows nothing of",
                "convert the field in a `compute`, with `timestamp(…)`, or for a column of dates \
                 with `formatTime`",
            ),
            Self::Zone => (
                "is text that was read with `zone`, which the column knows nothing of",
                "convert the field in a `compute`, with `timestamp(…)`",
            ),
        }
    }
}

/// Text with a locale-dependent meaning. The text serializes unchanged, but a PostgreSQL sink does
/// not write it to a column that would misread it, and gives an error for the record.
#[derive(Clone, Copy, Debug)]
pub struct LocalText<'a>(pub &'a str, pub LocalMeaning);

impl Serialize for LocalText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(text, meaning) = *self;
        serializer.serialize_newtype_struct(meaning.marker(), text)
    }
}
