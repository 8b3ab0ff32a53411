//! Parses durations such as `90s` or `7d`, as they appear in a job file (a pipeline written in
//! YAML).

use std::time::Duration;

use serde::Deserialize;

/// The reason why a duration in months or years is rejected.
pub(crate) const NO_FIXED_SIZE: &str = "months and years have no fixed size";

/// The units that `humantime` would read as a month or a year of average length.
const CALENDAR_UNITS: [&str; 8] = ["M", "month", "months", "y", "yr", "yrs", "year", "years"];

/// Returns whether the text of a duration counts in months or years.
pub(crate) fn has_calendar_unit(text: &str) -> bool {
    let mut units = text.split(|character: char| !character.is_alphabetic());
    units.any(|unit| CALENDAR_UNITS.contains(&unit))
}

/// A duration that is parsed from text such as `90s`. Months and years are not allowed.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct FixedDuration(pub(crate) Duration);

impl TryFrom<String> for FixedDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Ok(duration) = humantime::parse_duration(&text) else {
            return Err(format!("`{text}` is not a duration such as 90s or 7d"));
        };
        if has_calendar_unit(&text) {
            return Err(format!(
                "{NO_FIXED_SIZE}; write `{text}` as a number of days"
            ));
        }
        Ok(Self(duration))
    }
}
