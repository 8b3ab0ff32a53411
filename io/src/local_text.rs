//! Text that a typed column would misread, because it means something else under the locale of its input.

use serde::{Serialize, Serializer};

/// Why a time is not written to a column of dates, and the remedy.
#[cfg(any(feature = "parquet", feature = "postgres"))]
pub(crate) const TIME_AS_DATE: (&str, &str) = (
    "is a time, whose day depends on a time zone, and the column holds dates",
    "write the day that you mean as text such as 2026-04-01, with `formatTime` in a job file, or use a timestamp column",
);

/// What depends on the locale in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalMeaning {
    /// It is a number with a decimal comma, or with marks between its thousands.
    Number,
    /// It is a date that does not start with its year.
    Date,
    /// It is a time in a zone that it does not name.
    Zone,
}

impl LocalMeaning {
    fn marker(self) -> &'static str {
        match self {
            Self::Number => "$panewise::LocalNumber",
            Self::Date => "$panewise::LocalDate",
            Self::Zone => "$panewise::LocalZone",
        }
    }

    pub(crate) fn of_marker(name: &str) -> Option<Self> {
        [Self::Number, Self::Date, Self::Zone]
            .into_iter()
            .find(|meaning| meaning.marker() == name)
    }

    /// Why such text is not written to a typed column, and what to do instead.
    pub fn cause_and_remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::Number => (
                "is text that was read with `decimal_comma`, which the column knows nothing of",
                "convert the field in a `compute`, with `decimal(…)`",
            ),
            Self::Date => (
                "is text that was read with `dates`, which the column knows nothing of",
                "convert the field in a `compute`, with `timestamp(…)`, or for a column of dates with `formatTime`",
            ),
            Self::Zone => (
                "is text that was read with `zone`, which the column knows nothing of",
                "convert the field in a `compute`, with `timestamp(…)`",
            ),
        }
    }
}

/// Text that serializes as it is, and that a PostgreSQL sink refuses to give to a column which would misread it.
#[derive(Clone, Copy, Debug)]
pub struct LocalText<'a>(pub &'a str, pub LocalMeaning);

impl Serialize for LocalText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(self.1.marker(), self.0)
    }
}
