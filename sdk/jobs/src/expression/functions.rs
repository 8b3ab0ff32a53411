//! The functions. `a.f(b)` is the same as `f(a, b)`.

use std::fmt::Write;
use std::ops::RangeInclusive;

use cel::common::ast::operators as names;
use chrono::{DateTime, Datelike, FixedOffset, Timelike};
use compact_str::CompactString;
use panewise::io::Locale;
use panewise::time::{Spelling, Timestamp, Zone};
use rust_decimal::{Decimal, RoundingStrategy};

use crate::length::Length;
use crate::mistake::unknown;
use crate::value::Value;

type Outcome = Result<Value, String>;
type Function = fn(&[Value]) -> Outcome;

pub(super) const GIVE_TEXT: [&str; 6] = [
    "lowerAscii",
    "upperAscii",
    "trim",
    "replace",
    "substring",
    "formatTime",
];

const LAST_SECOND: i64 = 253_402_300_799;

/// Each with its number of arguments.
const FUNCTIONS: &[(&str, RangeInclusive<usize>, Function)] = &[
    (names::LOGICAL_NOT, 1..=1, |a| {
        Ok(a[0].truth()?.map_or(Value::Null, |truth| (!truth).into()))
    }),
    (names::NEGATE, 1..=1, |a| {
        numeric(&a[0], |number| Ok((Decimal::ZERO - number).into()))
    }),
    (names::NOT_STRICTLY_FALSE, 1..=1, |a| {
        Ok((a[0] != Value::Bool(false)).into())
    }),
    ("dyn", 1..=1, |a| Ok(a[0].clone())),
    ("string", 1..=1, |a| made_of(a, &*a[0].text())),
    ("isNumber", 1..=1, |a| Ok(a[0].number().is_ok().into())),
    ("isTime", 1..=1, |a| Ok(a[0].time().is_ok().into())),
    ("bool", 1..=1, |a| {
        Ok(a[0].truth()?.map_or(Value::Null, Value::Bool))
    }),
    ("decimal", 1..=1, |a| {
        numeric(&a[0], |number| Ok(number.into()))
    }),
    ("double", 1..=1, |a| {
        numeric(&a[0], |number| Ok(float(number)))
    }),
    ("int", 1..=1, |a| match a[0].quantity()? {
        Value::Time(time) => Ok(time.as_micros().div_euclid(1_000_000).into()),
        other => numeric(&other, |number| Ok(number.trunc().normalize().into())),
    }),
    ("abs", 1..=1, |a| {
        numeric(&a[0], |number| Ok(number.abs().into()))
    }),
    ("round", 1..=2, |a| {
        numeric(&a[0], |number| {
            round(number, a.get(1).map_or(Ok(0), whole)?)
        })
    }),
    ("timestamp", 1..=1, |a| match a[0].number() {
        Ok(seconds) if seconds.abs() > LAST_SECOND.into() => Err(format!(
            "{} seconds are beyond the year 9999; for milliseconds, use `timestamp_ms(…)`",
            a[0].quoted()
        )),
        Ok(seconds) => a[0]
            .check_not_date()
            .and_then(|()| since_epoch(seconds, 1_000_000)),
        Err(_) if a[0].is_empty() => Ok(Value::Null),
        Err(_) => a[0].time().map(Value::Time),
    }),
    ("timestamp_ms", 1..=1, |a| {
        numeric(&a[0], |millis| since_epoch(millis, 1000))
    }),
    ("duration", 1..=1, |a| {
        if a[0].is_empty() {
            Ok(Value::Null)
        } else {
            duration(&a[0].text())
        }
    }),
    ("getFullYear", 1..=2, |a| {
        part(a, None, |time| time.year().into())
    }),
    ("getMonth", 1..=2, |a| {
        part(a, None, |time| time.month0().into())
    }),
    ("getDate", 1..=2, |a| {
        part(a, None, |time| time.day().into())
    }),
    ("getDayOfWeek", 1..=2, |a| {
        part(a, None, |time| time.weekday().num_days_from_sunday().into())
    }),
    ("getHours", 1..=2, |a| {
        part(a, Some(3600), |time| time.hour().into())
    }),
    ("getMinutes", 1..=2, |a| {
        part(a, Some(60), |time| time.minute().into())
    }),
    ("getSeconds", 1..=2, |a| {
        part(a, Some(1), |time| time.second().into())
    }),
    ("formatTime", 2..=3, format_time),
    ("size", 1..=1, |a| {
        let size = match &a[0] {
            Value::List(items) => items.len(),
            Value::Map(row) => row.fields.len(),
            other => other.text().chars().count(),
        };
        Ok((size as u64).into())
    }),
    ("contains", 2..=2, |a| {
        Ok(a[0].text().contains(&*a[1].text()).into())
    }),
    ("startsWith", 2..=2, |a| {
        Ok(a[0].text().starts_with(&*a[1].text()).into())
    }),
    ("endsWith", 2..=2, |a| {
        Ok(a[0].text().ends_with(&*a[1].text()).into())
    }),
    ("lowerAscii", 1..=1, |a| {
        made_of(a, a[0].text().to_ascii_lowercase())
    }),
    ("upperAscii", 1..=1, |a| {
        made_of(a, a[0].text().to_ascii_uppercase())
    }),
    ("trim", 1..=1, |a| made_of(a, a[0].text().trim())),
    ("replace", 3..=3, replace),
    ("split", 2..=2, |a| {
        made_of(
            a,
            Value::List(a[0].text().split(&*a[1].text()).map(Value::from).collect()),
        )
    }),
    ("substring", 2..=3, |a| {
        let (start, end) = (whole(&a[1])?, a.get(2).map_or(Ok(u32::MAX), whole)?);
        made_of(
            a,
            String::from_iter(a[0].text().chars().take(end as usize).skip(start as usize)),
        )
    }),
];

pub(super) fn find(name: &str, count: usize) -> Result<Function, String> {
    let known = FUNCTIONS
        .iter()
        .map(|(name, ..)| *name)
        .filter(|name| name.starts_with(char::is_alphabetic) && *name != "dyn");
    match FUNCTIONS.iter().find(|(own, ..)| *own == name) {
        Some((_, counts, function)) if counts.contains(&count) => Ok(*function),
        Some((_, counts, _)) => Err(format!(
            "`{name}` takes from {} to {} values, counting one before a dot, and has {count}",
            counts.start(),
            counts.end()
        )),
        None => Err(unknown(
            "function",
            name,
            known.chain(["coalesce", "matches"]),
        )),
    }
}

/// Finds a mistake in a zone, a pattern or a duration before any row is blamed for it.
pub(super) fn try_out(name: &str, apply: Function, known: &[Option<&str>]) -> Result<(), String> {
    let stand_ins: &[Value] = match name {
        "duration" => &[Value::Null],
        "formatTime" => &[Timestamp::EPOCH.into(), "".into(), "UTC".into()],
        _ if name.starts_with("get") => &[Timestamp::EPOCH.into(), "UTC".into()],
        _ => return Ok(()),
    };
    let arguments = known
        .iter()
        .zip(stand_ins)
        .map(|(text, other)| text.map_or(other.clone(), Value::from));
    apply(&Vec::from_iter(arguments)).map(drop)
}

fn duration(text: &str) -> Outcome {
    let (sign, length) = text
        .strip_prefix('-')
        .map_or((1, text), |length| (-1, length));
    let Length(length) = String::from(length).try_into()?;
    let micros = i64::try_from(length.as_micros()).map_err(|_| format!("`{text}` is too long"))?;
    Ok(Value::Duration(sign * micros))
}

pub(crate) fn float(number: Decimal) -> Value {
    number.to_string().parse().unwrap_or(f64::NAN).into()
}

fn made_of(arguments: &[Value], text: impl Into<Value>) -> Outcome {
    Ok(text.into().made_of(arguments))
}

fn replace(arguments: &[Value]) -> Outcome {
    let [text, old, new] = [0, 1, 2].map(|at| arguments[at].text());
    let mut replaced = Value::from(text.replace(&*old, &new)).made_of(arguments);
    if let (Value::Text(_, locale), ",", ".") = (&mut replaced, &*old, &*new) {
        // Its points now mark decimals, if it had a comma to become one.
        locale.decimal_comma &= !text.contains(',');
    }
    Ok(replaced)
}

fn numeric(value: &Value, apply: impl FnOnce(Decimal) -> Outcome) -> Outcome {
    if value.is_empty() {
        Ok(Value::Null)
    } else {
        apply(value.number()?)
    }
}

fn whole(value: &Value) -> Result<u32, String> {
    let whole = Some(value.number()?)
        .filter(Decimal::is_integer)
        .and_then(|number| number.try_into().ok());
    whole.ok_or_else(|| format!("{} is not a whole number from 0 up", value.quoted()))
}

fn round(number: Decimal, decimals: u32) -> Outcome {
    let mut rounded =
        number.round_dp_with_strategy(decimals, RoundingStrategy::MidpointAwayFromZero);
    rounded.rescale(decimals.min(Decimal::MAX_SCALE));
    rounded.set_sign_negative(rounded.mantissa() < 0);
    Ok(rounded.into())
}

fn since_epoch(count: Decimal, micros: i64) -> Outcome {
    let micros = count
        .checked_mul(micros.into())
        .and_then(|micros| micros.floor().try_into().ok());
    micros
        .map(|micros| Timestamp::from_micros(micros).into())
        .ok_or_else(|| format!("`{count}` is too large for a time"))
}

/// The zone that is named, or else the time's own or UTC, and what its clocks show.
fn local(time: &Value, zone: Option<&Value>) -> Result<(Zone, DateTime<FixedOffset>), String> {
    let zone = match (zone, time.locale().times.zone) {
        (None, Some(own)) => own,
        (name, _) => name
            .map_or("UTC".into(), Value::text)
            .parse::<Zone>()
            .map_err(|error| error.to_string())?,
    };
    Ok((
        zone,
        zone.local(time.time()?)
            .ok_or_else(|| format!("{} is beyond the calendar", time.quoted()))?,
    ))
}

/// A part of a time, or a whole duration in units of so many seconds.
fn part(arguments: &[Value], unit: Option<i64>, of: fn(DateTime<FixedOffset>) -> i64) -> Outcome {
    match (&arguments[0], unit) {
        (value, _) if value.is_empty() => Ok(Value::Null),
        (Value::Duration(micros), Some(seconds)) => Ok((micros / 1_000_000 / seconds).into()),
        (time, _) => local(time, arguments.get(1)).map(|(_, local)| of(local).into()),
    }
}

/// The text is in the zone whose clocks it shows.
fn format_time(arguments: &[Value]) -> Outcome {
    let (time, pattern, mut text) = (&arguments[0], &arguments[1], CompactString::default());
    if time.is_empty() {
        return Ok(text.into());
    }
    let (zone, local) = local(time, arguments.get(2))?;
    write!(text, "{}", local.format(&pattern.text())).map_err(|_| {
        format!(
            "{} is not a pattern such as `%Y-%m-%d %H:%M`",
            pattern.quoted()
        )
    })?;
    Ok(Value::Text(
        text,
        Locale {
            times: Spelling {
                dates: None,
                zone: Some(zone),
            },
            decimal_comma: false,
        },
    ))
}
