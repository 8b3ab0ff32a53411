//! Formats and parses timestamps as RFC 3339, and implements serde for them.
//!
//! An *extended year* is a year outside 0 to 9999, which RFC 3339 cannot express.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Datelike, NaiveDate, SecondsFormat};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{ParseTimestampError, Spelling, Timestamp};

/// The timestamps that are written as names. `END` is the last instant of the global window.
pub(super) const NAMED_TIMESTAMPS: [(Timestamp, &str); 3] = [
    (Timestamp::MIN, "-inf"),
    (Timestamp::MAX, "+inf"),
    (Timestamp::END, "end"),
];

/// The microseconds from the start of the year 0 to the end of 9999.
const FOUR_DIGIT_YEARS: std::ops::Range<i64> = -62_167_219_200_000_000..253_402_300_800_000_000;
const MICROS_PER_DAY: i64 = 86_400_000_000;
/// The microseconds in one cycle of 400 years, after which the calendar repeats.
const CYCLE_MICROS: i64 = 146_097 * MICROS_PER_DAY;
/// The days in each month of a year that is not a leap year.
const DAYS_IN_MONTH: [u32; 12] = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];

/// Parses RFC 3339, and the other common formats that start with the year or name the month. A time
/// without a zone is in UTC, and a date without a time means midnight. The general parser for those
/// formats is `Spelling::parse`.
impl FromStr for Timestamp {
    type Err = ParseTimestampError;

    #[inline]
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match parse_utc(text.as_bytes()) {
            Some(time) => Ok(time),
            None => Spelling::default().parse(text),
        }
    }
}

/// Matches eight characters against `pattern` and converts their digits, all in one 64-bit word.
///
/// `chars` holds the characters in little-endian order. They must have a digit wherever `pattern`
/// has `0`, and equal `pattern` elsewhere. Each byte of the result is the two-digit number that
/// starts at that position.
#[inline(always)]
fn digit_pairs(chars: u64, pattern: &[u8; 8]) -> Option<u64> {
    // After the XOR, a digit has its value and a matching separator is zero.
    let digits = chars ^ u64::from_le_bytes(*pattern);
    // Each byte of `headroom` is 0x7f minus the greatest valid value at that position. Adding
    // `headroom` therefore sets the top bit of each byte that is too great.
    let headroom =
        u64::from_le_bytes(pattern.map(|byte| if byte == b'0' { 0x7f - 9 } else { 0x7f }));
    let is_valid = (digits | digits.wrapping_add(headroom)) & u64::from_le_bytes([0x80; 8]) == 0;
    is_valid.then(|| digits * 10 + (digits >> 8))
}

/// Parses the commonest forms of a time in UTC: `2013-01-31T14:30:00.5Z`, also with a space for the
/// `T` and without the `Z`. Returns `None` for any other text, which is left to the much slower
/// general parser.
#[inline]
pub(super) fn parse_utc(text: &[u8]) -> Option<Timestamp> {
    let number = |digits: &[u8]| {
        digits.iter().try_fold(0, |sum, digit| {
            digit
                .is_ascii_digit()
                .then(|| sum * 10 + u32::from(digit - b'0'))
        })
    };
    let (head, rest) = text.split_first_chunk::<19>()?;
    let micros = match rest.strip_suffix(b"Z").unwrap_or(rest) {
        [] => 0,
        [b'.', digits @ ..] if (1..=6).contains(&digits.len()) => {
            number(digits)? * [100_000, 10_000, 1000, 100, 10, 1][digits.len() - 1]
        }
        _ => return None,
    };
    let word = |at: usize| head[at..].first_chunk().copied().map(u64::from_le_bytes);
    let date_pairs = digit_pairs(word(0)?, b"0000-00-")?;
    let day_pairs =
        digit_pairs(word(8)?, b"00T00:00").or_else(|| digit_pairs(word(8)?, b"00 00:00"))?;
    let time_pairs = digit_pairs(word(11)?, b"00:00:00")?;
    let pair = |pairs: u64, at: usize| (pairs >> (8 * at)) as u32 & 0xff;
    let year = pair(date_pairs, 0) * 100 + pair(date_pairs, 2);
    let month = pair(date_pairs, 5);
    let day = pair(day_pairs, 0);
    let hour = pair(time_pairs, 0);
    let minute = pair(time_pairs, 3);
    let second = pair(time_pairs, 6);
    // The 29th of February, like a leap second, is left to the general parser.
    let last_day = *DAYS_IN_MONTH.get((month as usize).wrapping_sub(1))?;
    if year == 0 || !(1..=last_day).contains(&day) || hour > 23 || minute > 59 || second > 59 {
        return None;
    }
    let seconds =
        days_since_epoch(year, month, day) * 86_400 + i64::from(hour * 3600 + minute * 60 + second);
    Some(Timestamp(seconds * 1_000_000 + i64::from(micros)))
}

/// Returns the days from 1970-01-01 to a valid date in the year 1 or later.
#[inline]
fn days_since_epoch(year: u32, month: u32, day: u32) -> i64 {
    // Years are counted from March, so that a leap day is the last day of its year.
    let year = if month > 2 { year } else { year - 1 };
    let months_since_march = if month > 2 { month - 3 } else { month + 9 };
    let days_before_year = year * 365 + year / 4 - year / 100 + year / 400;
    let days_before_month = (153 * months_since_march + 2) / 5;
    // 719,469 is the value of the same sum for 1970-01-01.
    i64::from(days_before_year + days_before_month + day) - 719_469
}

impl Timestamp {
    /// The name of the newtype struct that wraps the text of a serialised timestamp with an
    /// extended year. The checkpoint encoder recognises this name, and stores such a timestamp as
    /// its microseconds since the Unix epoch.
    pub(crate) const EXTENDED_YEAR_SERDE_NAME: &str = "$panewise::FarTimestamp";

    /// Returns whether the year does not fit in the four digits of RFC 3339. The `NAMED_TIMESTAMPS`
    /// do not count.
    #[inline]
    fn has_extended_year(self) -> bool {
        !FOUR_DIGIT_YEARS.contains(&self.0)
            && NAMED_TIMESTAMPS.iter().all(|&(named, _)| named != self)
    }
}

/// Parses a time whose year has a sign, which is how ISO 8601 writes an extended year:
/// `+10000-01-01T00:00:00Z`.
pub(super) fn parse_extended_year(text: &str) -> Option<Timestamp> {
    let year_end = text.strip_prefix(['+', '-'])?.find('-')? + 1;
    let year: i64 = text[..year_end].parse().ok()?;
    // The date is moved into the 400-year cycle that starts in 2000, where chrono can parse it, and
    // is then moved back. That cycle is number 5, counting from the year 0.
    let shifted = format!("{}{}", 2000 + year.rem_euclid(400), &text[year_end..]);
    let shifted = Timestamp::from(DateTime::parse_from_rfc3339(&shifted).ok()?);
    let cycles = i128::from(year.div_euclid(400) - 5);
    i64::try_from(i128::from(shifted.0) + cycles * i128::from(CYCLE_MICROS))
        .ok()
        .map(Timestamp)
}

/// The text of a time with a four-digit year, which needs no allocation.
struct UtcText {
    bytes: [u8; 27],
    length: usize,
}

impl UtcText {
    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }
}

/// Formats a time as RFC 3339 in UTC, with no, three or six decimals. Returns `None` if the year
/// does not have four digits.
#[inline]
fn format_utc(time: Timestamp) -> Option<UtcText> {
    if !FOUR_DIGIT_YEARS.contains(&time.0) {
        return None;
    }
    let date = NaiveDate::from_epoch_days(time.0.div_euclid(MICROS_PER_DAY) as i32)?;
    let micros_of_day = time.0.rem_euclid(MICROS_PER_DAY);
    let seconds = (micros_of_day / 1_000_000) as u32;
    let micros = (micros_of_day % 1_000_000) as u32;
    let year = date.year().unsigned_abs();
    let mut bytes = *b"0000-00-00T00:00:00.000000Z";
    let pairs = [
        (0, year / 100),
        (2, year % 100),
        (5, date.month()),
        (8, date.day()),
        (11, seconds / 3600),
        (14, seconds / 60 % 60),
        (17, seconds % 60),
        (20, micros / 10_000),
        (22, micros / 100 % 100),
        (24, micros % 100),
    ];
    for (at, number) in pairs {
        bytes[at] += (number / 10) as u8;
        bytes[at + 1] += (number % 10) as u8;
    }
    let zone_at = match micros {
        0 => 19,
        _ if micros.is_multiple_of(1000) => 23,
        _ => 26,
    };
    bytes[zone_at] = b'Z';
    Some(UtcText {
        bytes,
        length: zone_at + 1,
    })
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((_, name)) = NAMED_TIMESTAMPS.iter().find(|(time, _)| time == self) {
            return f.pad(name);
        }
        if let Some(text) = format_utc(*self) {
            return f.pad(text.as_str());
        }
        // chrono does not cover every year, so an extended year is shifted by whole 400-year cycles
        // towards 1970, formatted, and shifted back.
        let cycles = self.0 / CYCLE_MICROS;
        let time = Self(self.0 - cycles * CYCLE_MICROS)
            .to_chrono()
            .ok_or(fmt::Error)?;
        let text = time.to_rfc3339_opts(SecondsFormat::AutoSi, true);
        f.pad(&format!(
            "{:+05}{}",
            i64::from(time.year()) + cycles * 400,
            &text[4..]
        ))
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.has_extended_year() {
            return serializer
                .serialize_newtype_struct(Self::EXTENDED_YEAR_SERDE_NAME, &self.to_string());
        }
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TimestampVisitor;

        impl<'de> de::Visitor<'de> for TimestampVisitor {
            type Value = Timestamp;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(
                    "a time such as \"2013-01-31T14:30:00Z\" (for a number, see \
                     `Timestamp::from_millis`)",
                )
            }

            #[inline]
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Timestamp, E> {
                text.parse().map_err(E::custom)
            }

            #[inline]
            fn visit_newtype_struct<D: Deserializer<'de>>(
                self,
                text: D,
            ) -> Result<Timestamp, D::Error> {
                text.deserialize_str(self)
            }
        }

        // The deserializer of a file format, such as CSV, recognises a timestamp by this name, and
        // can then apply the date order and time zone (the `Spelling`) that the user has
        // configured.
        deserializer.deserialize_newtype_struct(Spelling::SERDE_NAME, TimestampVisitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_timestamp_survives_being_printed() {
        for micros in [
            i64::MIN,
            i64::MIN + 1,
            -1 << 56,
            -1,
            0,
            1,
            1_000,
            1 << 60,
            i64::MAX - 1,
            i64::MAX,
        ] {
            assert_eq!(Timestamp(micros).to_string().parse(), Ok(Timestamp(micros)));
        }
    }

    #[test]
    fn a_year_beyond_four_digits_is_written_as_a_time() {
        let time = "9999-12-31T23:59:59Z"
            .parse::<Timestamp>()
            .unwrap()
            .plus(1_000_000);
        assert_eq!(
            serde_json::to_string(&time).unwrap(),
            r#""+10000-01-01T00:00:00Z""#
        );
        assert_eq!(
            Timestamp(FOUR_DIGIT_YEARS.start - 1_000_000).to_string(),
            "-0001-12-31T23:59:59Z"
        );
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
                let general = DateTime::parse_from_rfc3339(&text)
                    .or_else(|_| DateTime::parse_from_rfc3339(&format!("{text}Z")))
                    .ok()
                    .map(Timestamp::from);
                assert!(
                    parse_utc(text.as_bytes()).is_none_or(|quick| Some(quick) == general),
                    "{text}"
                );
            }
        }
    }
}
