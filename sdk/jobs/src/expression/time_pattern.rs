//! Reads a time whose format is given as a `strftime` pattern.

use std::error::Error;
use std::iter::once;

use chrono::Weekday;
use chrono::format::{Fixed, Item, Numeric, Parsed, StrftimeItems, parse_and_remainder};
use panewise::time::{Timestamp, Zone};

use crate::value::zone_locale;

type Cause = Box<dyn Error>;

/// The error for `%Z`, a zone's name. `chrono` would ignore the name, so the time would be wrong by
/// the zone's offset.
const AMBIGUOUS_ZONE: &str = "`%Z` is ambiguous, since zones share abbreviations; use `%z` for an \
                              offset, or write the abbreviation in the pattern and pass its zone";

/// Fails if the pattern is invalid or has `%Z`, so that it could not read any text.
pub(super) fn check(pattern: &str) -> Result<(), String> {
    for item in StrftimeItems::new(pattern) {
        match item {
            Item::Fixed(Fixed::TimezoneName) => return Err(AMBIGUOUS_ZONE.into()),
            Item::Error => {
                return Err(format!(
                    "`{pattern}` is not a pattern such as `%Y-%m-%d %H:%M`"
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Reads a time. The zone applies if the pattern has no offset. A pattern that identifies only a
/// period, such as a month or a day, gives the period's start.
pub(super) fn parse(text: &str, pattern: &str, zone: Zone) -> Result<Timestamp, Cause> {
    let mut fields = parse_fields(text, pattern)?;
    if fields.timestamp().is_some() {
        return Ok(fields.to_datetime()?.into());
    }
    let has_time_of_day = fields.hour_mod_12().is_some();
    fill_with_start_of_period(&mut fields);
    if fields.offset().is_some() {
        return Ok(fields.to_datetime()?.into());
    }
    // A date is read without a time of day, because daylight saving skips midnight in some zones.
    let date = fields.to_naive_date()?;
    let local = if has_time_of_day {
        format!("{date}T{}", fields.to_naive_time()?)
    } else {
        date.to_string()
    };
    // The SDK's parser of times converts the local time in `zone` to an instant.
    let time = zone_locale(Some(zone)).times.parse(&local);
    Ok(time.map_err(|error| error.to_string())?)
}

/// Returns whether the pattern's literal text names UTC, as `%FT%TZ` and `%F %T (GMT)` do, and
/// `GMT +2` does not.
pub(super) fn names_utc(pattern: &str) -> bool {
    let literals = StrftimeItems::new(pattern).filter_map(|item| match item {
        Item::Literal(text) => Some(text),
        _ => None,
    });
    let is_boundary = |letter: char| !letter.is_alphanumeric() && !matches!(letter, '+' | '-');
    let words = literals.flat_map(|text| text.split(is_boundary));
    let is_offset = |word: &str| matches!(word.as_bytes(), [b'+' | b'-', b'0'..=b'9', ..]);
    words
        .clone()
        .any(|word| matches!(word, "Z" | "UTC" | "GMT"))
        && !words.clone().any(is_offset)
}

/// Matches the text against each part of the pattern.
fn parse_fields(mut text: &str, pattern: &str) -> Result<Parsed, Cause> {
    let mut fields = Parsed::new();
    for item in StrftimeItems::new(pattern) {
        text = match item {
            Item::Fixed(Fixed::TimezoneName) => return Err(AMBIGUOUS_ZONE.into()),
            // `chrono` would read `%f` as a count of nanoseconds, but other tools read a fraction.
            Item::Numeric(Numeric::Nanosecond, _) => {
                let rest = text.trim_start_matches(|digit: char| digit.is_ascii_digit());
                let fraction = format!(".{}", &text[..text.len() - rest.len()]);
                parse_and_remainder(&mut fields, &fraction, once(Item::Fixed(Fixed::Nanosecond)))?;
                rest
            }
            item => parse_and_remainder(&mut fields, text, once(item))?,
        };
    }
    if !text.is_empty() {
        return Err("it has text after the end of the pattern".into());
    }
    Ok(fields)
}

/// Sets each unit that is smaller than the pattern's smallest unit to its first value, such as day
/// 1 or hour 0. A setter of [`Parsed`] fails without effect if its field already has another value,
/// so those failures are ignored.
fn fill_with_start_of_period(fields: &mut Parsed) {
    let weeks = [fields.week_from_mon(), fields.week_from_sun()];
    let places_in_year = [fields.day(), fields.ordinal(), weeks[0], weeks[1]];
    if fields.isoweek().is_some() && fields.day().is_none() {
        _ = fields.set_weekday(Weekday::Mon);
    } else if places_in_year.iter().all(Option::is_none) {
        let quarter = fields.quarter().unwrap_or(1);
        _ = fields.set_month((3 * quarter - 2).into());
        _ = fields.set_day(1);
    }
    if fields.hour_mod_12().is_none() {
        _ = fields.set_hour(0);
    }
    _ = fields.set_minute(0);
}
