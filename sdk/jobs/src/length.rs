//! Lengths of time, as job files write them.

use std::time::Duration;

use serde::Deserialize;

pub(crate) const BY_CALENDAR: &str = "months and years have no fixed size";

/// Whether it has a unit that `humantime` would take for a mean month or year.
pub(crate) fn is_by_calendar(text: &str) -> bool {
    let mut units = text.split(|letter: char| !letter.is_alphabetic());
    units.any(|unit| ["M", "month", "months", "y", "yr", "yrs", "year", "years"].contains(&unit))
}

/// A duration such as `90s`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Length(pub(crate) Duration);

impl TryFrom<String> for Length {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(&text) {
            Ok(_) if is_by_calendar(&text) => {
                Err(format!("{BY_CALENDAR}; write `{text}` as a number of days"))
            }
            length => length
                .map(Self)
                .map_err(|_| format!("`{text}` is not a duration such as 90s or 7d")),
        }
    }
}
