//! Timestamps as text: RFC 3339 out, and every unambiguous spelling in.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, SecondsFormat};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Timestamp;

const NAMED: [(Timestamp, &str); 3] =
    [(Timestamp::MIN, "-inf"), (Timestamp::MAX, "+inf"), (Timestamp::END, "end")];
/// Dates that read one way only. Those that start with a numeric day or month do not.
const DATES: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a, %d %B %Y",
    "%A, %B %d, %Y",
    "%Y%m%d",
];
const TIMES: [&str; 5] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M", "%H%M%S%.f"];

/// Text that is not a time, or that could be more than one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseTimestampError {
    text: String,
}

impl fmt::Display for ParseTimestampError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = &self.text;
        let first_number = text.split(['/', '.', '-']).next().unwrap_or_default();
        if text.parse::<f64>().is_ok() {
            write!(
                f,
                "the number `{text}` does not say its unit of time; read it as an integer and convert it \
                 with `Timestamp::from_secs` or `Timestamp::from_millis`"
            )
        } else if first_number.len() <= 2 && first_number.parse::<u8>().is_ok() {
            write!(
                f,
                "the date `{text}` does not start with a four-digit year, so the order of day and month is \
                 ambiguous; write it as 2013-01-31T14:30:00Z, or read it as text and parse it with chrono"
            )
        } else {
            write!(f, "`{text}` is not a valid time; write it as 2013-01-31T14:30:00Z")
        }
    }
}

impl std::error::Error for ParseTimestampError {}

/// Reads RFC 3339, and the other common spellings that start with the year or name the month. A time
/// without a zone is UTC, and a bare date is its midnight.
impl FromStr for Timestamp {
    type Err = ParseTimestampError;

    #[inline]
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_utc(text.as_bytes()).map_or_else(|| Self::parse(text), Ok)
    }
}

impl Timestamp {
    #[inline(never)]
    fn parse(text: &str) -> Result<Self, ParseTimestampError> {
        if let Ok(time) = DateTime::parse_from_rfc3339(text) {
            return Ok(time.into());
        }
        let text = text.trim();
        parse_loosely(text).ok_or_else(|| ParseTimestampError { text: text.chars().take(64).collect() })
    }
}

/// If eight letters have a digit wherever `pattern` has `0`, and are the same elsewhere: in each byte, the two-digit number
/// that starts there.
#[inline(always)]
fn pairs(letters: u64, pattern: &[u8; 8]) -> Option<u64> {
    let digits = letters ^ u64::from_le_bytes(*pattern);
    let room = u64::from_le_bytes(pattern.map(|letter| if letter == b'0' { 0x7f - 9 } else { 0x7f }));
    let is_valid = (digits | digits.wrapping_add(room)) & u64::from_le_bytes([0x80; 8]) == 0;
    is_valid.then(|| digits * 10 + (digits >> 8))
}

/// The spelling that programs write, such as `2013-01-31T14:30:00.5Z`. The general parser is much slower.
#[inline]
fn parse_utc(text: &[u8]) -> Option<Timestamp> {
    let number = |digits: &[u8]| {
        digits
            .iter()
            .try_fold(0, |sum, digit| digit.is_ascii_digit().then(|| sum * 10 + u32::from(digit - b'0')))
    };
    let (head, rest) = text.split_first_chunk::<19>()?;
    let micros = match rest {
        [b'Z'] => 0,
        [b'.', digits @ .., b'Z'] if (1..=6).contains(&digits.len()) => {
            number(digits)? * [100_000, 10_000, 1000, 100, 10, 1][digits.len() - 1]
        }
        _ => return None,
    };
    let word = |at: usize| head[at..].first_chunk().copied().map(u64::from_le_bytes);
    let (date, day, time) =
        (pairs(word(0)?, b"0000-00-")?, pairs(word(8)?, b"00T00:00")?, pairs(word(11)?, b"00:00:00")?);
    let pair = |pairs: u64, at: usize| (pairs >> (8 * at)) as u32 & 0xff;
    let (year, month, day) = (pair(date, 0) * 100 + pair(date, 2), pair(date, 5), pair(day, 0));
    let (hour, minute, second) = (pair(time, 0), pair(time, 3), pair(time, 6));
    // The 29th of February, like a leap second, is left to the general parser.
    let last_day = *[31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31].get((month as usize).wrapping_sub(1))?;
    if year == 0 || !(1..=last_day).contains(&day) || hour > 23 || minute > 59 || second > 59 {
        return None;
    }
    // Years are counted from March, so that a leap day is the last of its year.
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let days =
        i64::from(year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day) - 719_469;
    Some(Timestamp(
        (days * 86_400 + i64::from(hour * 3600 + minute * 60 + second)) * 1_000_000 + i64::from(micros),
    ))
}

fn parse_loosely(text: &str) -> Option<Timestamp> {
    if let Some(&(time, _)) = NAMED.iter().find(|(_, name)| *name == text) {
        return Some(time);
    }
    if let Some(micros) = text.strip_suffix("us") {
        return micros.parse().ok().map(Timestamp);
    }
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let (date, rest) = DATES.iter().find_map(|format| {
        // chrono would take the `03` of 03/04/13 for a year.
        NaiveDate::parse_and_remainder(text, format).ok().filter(|(date, _)| date.year() >= 1000)
    })?;
    let (time, zone) = match rest.strip_prefix(['T', 't', ' ', ',']) {
        Some(rest) => TIMES.iter().find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?,
        None if rest.is_empty() => (NaiveTime::MIN, ""),
        None => return None,
    };
    let local = date.and_time(time);
    match zone.trim() {
        "" | "Z" | "z" | "UTC" | "GMT" => Some(local.and_utc().into()),
        offset => DateTime::parse_from_str(&format!("{local} {offset}"), "%Y-%m-%d %H:%M:%S%.f %#z")
            .ok()
            .map(Timestamp::from),
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_chrono().filter(|time| (0..=9999).contains(&time.year())) {
            Some(time) => f.pad(&time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
            None => match NAMED.iter().find(|(time, _)| time == self) {
                Some((_, name)) => f.pad(name),
                None => f.pad(&format!("{}us", self.0)),
            },
        }
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;

        impl de::Visitor<'_> for Text {
            type Value = Timestamp;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(
                    "a time such as \"2013-01-31T14:30:00Z\" (for a number, see `Timestamp::from_millis`)",
                )
            }

            #[inline]
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Timestamp, E> {
                text.parse().map_err(E::custom)
            }
        }

        deserializer.deserialize_str(Text)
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
        ] {
            assert_eq!(text.parse(), Ok(Timestamp::from_secs(1_359_642_600)), "{text}");
        }
        assert_eq!("2013-01-31".parse(), Ok(Timestamp::from_secs(1_359_590_400)));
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
    fn every_timestamp_survives_being_printed() {
        for micros in [i64::MIN, i64::MIN + 1, -1 << 56, -1, 0, 1, 1_000, 1 << 60, i64::MAX - 1, i64::MAX] {
            assert_eq!(Timestamp(micros).to_string().parse(), Ok(Timestamp(micros)));
        }
    }

    #[test]
    fn the_quick_parser_agrees_with_the_general_one_whichever_letter_is_changed() {
        for text in [
            "2024-02-28T23:59:59Z",
            "2100-03-01T00:00:00Z",
            "1969-12-31T00:10:09.05Z",
            "0001-01-01T12:00:00.123456Z",
        ] {
            assert!(parse_utc(text.as_bytes()).is_some());
            for (at, letter) in
                (0..text.len()).flat_map(|at| "01369:-.TZ ".chars().map(move |letter| (at, letter)))
            {
                let text = format!("{}{letter}{}", &text[..at], &text[at + 1..]);
                let general = DateTime::parse_from_rfc3339(&text).ok().map(Timestamp::from);
                assert!(parse_utc(text.as_bytes()).is_none_or(|quick| Some(quick) == general), "{text}");
            }
        }
    }
}
