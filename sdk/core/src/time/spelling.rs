//! Parses dates and times in the formats that people write, with an optional date order and time
//! zone. A `Spelling` holds those two parsing options.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveTime, TimeDelta, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::Timestamp;
use super::text::{NAMED_TIMESTAMPS, parse_extended_year, parse_utc};
use crate::error::Error;

/// The date formats that have only one interpretation. A date that starts with a numeric day and
/// month is ambiguous, and needs a [`DateOrder`].
const UNAMBIGUOUS_DATE_FORMATS: [&str; 11] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %B %Y",
    "%d-%B-%Y",
    "%d/%B/%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a, %d %B %Y",
    "%A, %B %d, %Y",
    "%Y%m%d",
];
/// The additional date formats under [`DateOrder::DayFirst`].
const DAY_FIRST_FORMATS: [&str; 3] = ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"];
/// The additional date formats under [`DateOrder::MonthFirst`].
const MONTH_FIRST_FORMATS: [&str; 3] = ["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"];
/// The formats of the time of day, in the order in which they are tried.
const TIME_FORMATS: [&str; 5] = [
    "%I:%M:%S%.f %p",
    "%I:%M %p",
    "%H:%M:%S%.f",
    "%H:%M",
    "%H%M%S%.f",
];

/// The most characters of the input that a [`ParseTimestampError`] shows.
const MAX_SHOWN_CHARS: usize = 64;

/// The order of day and month in a numeric date such as 03/04/2013.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DateOrder {
    /// The day comes first, so 03/04/2013 is the third of April.
    DayFirst,
    /// The month comes first, so 03/04/2013 is the fourth of March.
    MonthFirst,
}

/// A time zone of the IANA database. Parse a zone from its name, such as `Europe/Berlin`. An
/// unknown name gives a validation error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Zone(pub(crate) Tz);

impl FromStr for Zone {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        if let Ok(zone) = name.parse() {
            return Ok(Self(zone));
        }
        chrono_tz::TZ_VARIANTS
            .into_iter()
            .find(|zone| zone.name().eq_ignore_ascii_case(name))
            .map(Self)
            .ok_or_else(|| Error::refused("invalid", Self::unknown_name_message(name)))
    }
}

impl TryFrom<String> for Zone {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.0.name().into()
    }
}

/// Orders zones by name.
impl Ord for Zone {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.name().cmp(other.0.name())
    }
}

impl PartialOrd for Zone {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Zone {
    /// Returns the error message for a name that is not a time zone.
    pub(crate) fn unknown_name_message(name: &str) -> String {
        format!("there is no time zone `{name}`; give a name such as America/New_York or UTC")
    }

    /// Returns the first instant of a date in the zone. That is later than midnight if a clock
    /// change skips midnight, and is in the next day if a clock change skips the whole date.
    pub fn start_of_day(self, date: NaiveDate) -> Option<Timestamp> {
        let midnight = date.and_time(NaiveTime::MIN);
        (0..=48 * 60)
            .filter_map(|minutes| midnight.checked_add_signed(TimeDelta::minutes(minutes)))
            .find_map(|local| self.0.from_local_datetime(&local).earliest())
            .map(Timestamp::from)
    }

    /// Returns the zone's local time at `time`, or `None` if `time` is 200,000 years or more from
    /// the year 0.
    pub fn local(self, time: Timestamp) -> Option<DateTime<FixedOffset>> {
        let utc = time.to_calendar_time()?;
        Some(utc.with_timezone(&self.0).fixed_offset())
    }
}

/// The settings for parsing a time whose text leaves the date order or the time zone open.
///
/// ```
/// use panewise::time::{DateOrder, Spelling};
///
/// let german = Spelling {
///     dates: Some(DateOrder::DayFirst),
///     zone: Some("Europe/Berlin".parse()?),
/// };
/// assert_eq!(german.parse("03.04.2013 14:30")?.to_string(), "2013-04-03T12:30:00Z");
/// # Ok::<(), panewise::BoxError>(())
/// ```
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Spelling {
    /// The order of day and month. If no order is given, a date must start with its year or name
    /// its month.
    pub dates: Option<DateOrder>,
    /// The time zone of a time that names no zone. The default is UTC.
    pub zone: Option<Zone>,
}

impl Spelling {
    /// The name of the serde newtype struct that a [`Timestamp`] requests from a deserializer. The
    /// deserializer of a file format, such as CSV, recognises timestamps by this name, and can then
    /// apply a `Spelling`.
    pub const SERDE_NAME: &str = "Timestamp";

    /// Parses a time. A date without a time of day means the start of that date.
    #[inline(never)]
    pub fn parse(self, text: &str) -> Result<Timestamp, ParseTimestampError> {
        if let Some(time) = self.parse_common_form(text) {
            return Ok(time);
        }
        if let Ok(time) = DateTime::parse_from_rfc3339(text) {
            return Ok(time.into());
        }
        let text = text.trim();
        let error = |ambiguous_in_zone| ParseTimestampError {
            text: text.chars().take(MAX_SHOWN_CHARS).collect(),
            has_date_order: self.dates.is_some(),
            ambiguous_in_zone,
        };
        // The named timestamps are `-inf`, `+inf` and `end`. An extended year is a year outside 0
        // to 9999, written with a sign.
        let named = NAMED_TIMESTAMPS
            .iter()
            .find(|(_, name)| *name == text)
            .map(|&(time, _)| time);
        // A count of microseconds since the Unix epoch, such as `1359642600000000us`.
        let micros = || text.strip_suffix("us")?.parse().ok().map(Timestamp);
        if let Some(time) = named.or_else(micros).or_else(|| parse_extended_year(text)) {
            return Ok(time);
        }
        let (date, time, offset) = self.split_date_time(text).ok_or_else(|| error(None))?;
        let local = date.and_time(time.unwrap_or(NaiveTime::MIN));
        match (offset.trim(), self.zone) {
            // A date without a time is valid even if a clock change skips or repeats its midnight.
            ("", Some(zone)) if time.is_none() => {
                zone.start_of_day(date).ok_or_else(|| error(None))
            }
            ("", Some(Zone(zone))) => zone
                .from_local_datetime(&local)
                .single()
                .map(Timestamp::from)
                .ok_or_else(|| error(Some(zone))),
            ("" | "Z" | "z" | "UTC" | "GMT", _) => Ok(local.and_utc().into()),
            (offset, _) => {
                DateTime::parse_from_str(&format!("{local} {offset}"), "%Y-%m-%d %H:%M:%S%.f %#z")
                    .map(Timestamp::from)
                    .map_err(|_| error(None))
            }
        }
    }

    /// Parses the commonest forms with the fast parser `parse_utc`, such as `2013-01-31 14:30:00`.
    /// Returns `None` for any other text, and for a local time that a clock change in the zone
    /// skips or repeats.
    #[inline]
    fn parse_common_form(self, text: &str) -> Option<Timestamp> {
        let as_if_utc = parse_utc(text.as_bytes())?;
        match self.zone {
            Some(Zone(zone)) if !text.ends_with('Z') => {
                let local = as_if_utc.to_chrono()?.naive_utc();
                zone.from_local_datetime(&local)
                    .single()
                    .map(Timestamp::from)
            }
            _ => Some(as_if_utc),
        }
    }

    /// Parses the date and time at the start of `text`, and returns them with the rest of the text.
    fn split_date_time(self, text: &str) -> Option<(NaiveDate, Option<NaiveTime>, &str)> {
        // A bare number could be a date or a count of any unit of time.
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let ordered_formats: &[&str] = match self.dates {
            Some(DateOrder::DayFirst) => &DAY_FIRST_FORMATS,
            Some(DateOrder::MonthFirst) => &MONTH_FIRST_FORMATS,
            None => &[],
        };
        let leading_digits = text.bytes().take_while(u8::is_ascii_digit).count();
        // chrono would take 2013111 for the first of November.
        if matches!(leading_digits, 5..8) {
            return None;
        }
        let has_iso_year = leading_digits == 4 && text[4..].starts_with('-');
        let (date, rest) = ordered_formats
            .iter()
            .chain(&UNAMBIGUOUS_DATE_FORMATS)
            .find_map(|format| {
                // chrono would take the `03` of 03/04/13 for a year.
                NaiveDate::parse_and_remainder(text, format)
                    .ok()
                    .filter(|(date, _)| has_iso_year || date.year() >= 1000)
            })?;
        if rest.is_empty() {
            return Some((date, None, ""));
        }
        let rest = rest.strip_prefix(['T', 't', ' ', ',', ':'])?;
        let (time, offset) = TIME_FORMATS
            .iter()
            .find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?;
        Some((date, Some(time), offset))
    }
}

/// The error for text that is not a time, or that could mean more than one time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ParseTimestampError {
    /// The start of the text.
    text: String,
    /// Whether a [`DateOrder`] was given.
    has_date_order: bool,
    /// The time zone in which the local time occurs twice or not at all, if that is the problem.
    ambiguous_in_zone: Option<Tz>,
}

impl fmt::Display for ParseTimestampError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = &self.text;
        let first_number = text.split(['/', '.', '-']).next().unwrap_or_default();
        if let Some(zone) = self.ambiguous_in_zone {
            write!(
                f,
                "the clocks of {zone} skip `{text}` or show it twice; write it with its offset \
                 from UTC"
            )
        } else if text.parse::<f64>().is_ok() {
            write!(
                f,
                "the number `{text}` does not say its unit of time; read it as an integer and \
                 convert it with `Timestamp::from_secs` or `Timestamp::from_millis`"
            )
        } else if first_number.len() > 2 || first_number.parse::<u8>().is_err() {
            write!(
                f,
                "`{text}` is not a valid time; write it as 2013-01-31T14:30:00Z"
            )
        } else if self.has_date_order {
            write!(
                f,
                "`{text}` is not a date in the order that `dates` states, with a year of four \
                 digits"
            )
        } else {
            write!(
                f,
                "the date `{text}` does not start with a four-digit year, so the order of day and \
                 month is ambiguous; state `dates` as day_first or month_first, or write it as \
                 2013-01-31T14:30:00Z"
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unambiguous_spellings_are_the_same_instant() {
        for text in [
            "2013-01-31T14:30:00Z",
            " 2013-01-31t14:30:00.000z ",
            "2013-01-31 14:30",
            "2013/1/31 14:30:00 UTC",
            "2013-01-31T09:30:00-05:00",
            "2013-01-31 15:30:00+01",
            "2013-01-31 15:30:00 +0100",
            "20130131T143000Z",
            "31 Jan 2013 2:30 PM",
            "January 31, 2013 14:30",
            "Thu, 31 Jan 2013 14:30:00 GMT",
            "31/Jan/2013:20:00:00 +0530",
        ] {
            assert_eq!(
                text.parse(),
                Ok(Timestamp::from_secs(1_359_642_600)),
                "{text}"
            );
        }
        assert_eq!(
            "2013-01-31".parse(),
            Ok(Timestamp::from_secs(1_359_590_400))
        );
    }

    #[test]
    fn a_date_whose_midnight_is_skipped_starts_when_the_clocks_resume() {
        let chile = Spelling {
            dates: None,
            zone: "America/Santiago".parse().ok(),
        };
        assert_eq!(
            chile.parse("2023-09-03").unwrap().to_string(),
            "2023-09-03T04:00:00Z"
        );
        assert!(chile.parse("2023-09-03 00:00").is_err());
    }

    #[test]
    fn doubtful_spellings_name_their_cause() {
        for (text, cause) in [
            ("03/04/2013", "ambiguous"),
            ("03/04/13 10:00", "ambiguous"),
            ("03.04.2013", "ambiguous"),
            ("1359642600", "unit"),
            ("20130131", "unit"),
            ("2013-02-30", "not a valid time"),
            ("2013-01-31 14:30 EST", "not a valid time"),
            ("", "not a valid time"),
        ] {
            let message = text.parse::<Timestamp>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn a_spelling_settles_only_what_the_text_leaves_open() {
        let spelling = Spelling {
            dates: Some(DateOrder::MonthFirst),
            zone: "america/new_york".parse().ok(),
        };
        for (text, read) in [
            ("03/04/2013 2:30 PM", "2013-03-04T19:30:00Z"),
            ("2013-07-01", "2013-07-01T04:00:00Z"),
            ("2013-07-01 12:00 UTC", "2013-07-01T12:00:00Z"),
            ("2013-11-03 01:30", "or show it twice"),
            ("2013-03-10 02:30", "skip"),
            ("31/01/2013", "not a date in the order"),
            ("03/04/13", "four digits"),
        ] {
            let found = spelling
                .parse(text)
                .map_or_else(|error| error.to_string(), |time| time.to_string());
            assert!(found.contains(read), "{text}: {found}");
        }
    }
}
