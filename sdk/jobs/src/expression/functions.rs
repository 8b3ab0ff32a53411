//! The functions and unary operators that an expression can call. An *expression* is a formula over
//! a row's fields, such as `price * count`, in a job file (a pipeline written in YAML). Its syntax
//! is that of CEL, the Common Expression Language.
//!
//! `a.f(b)` is the same as `f(a, b)`, so a value before a dot is a function's first argument. A
//! function that needs a number or a time gives null for an empty value, except that `formatTime`
//! gives empty text.
//!
//! A value is *empty* if it is null or empty text. Text carries the locale of its input. A *locale*
//! is an input's conventions for numbers and times: its decimal separator, its order of day and
//! month, and its time zone.

use std::fmt::Write;
use std::ops::RangeInclusive;

use cel::common::ast::operators as names;
use chrono::{DateTime, Datelike, FixedOffset, Timelike};
use compact_str::CompactString;
use panewise::io::TextType;
use panewise::time::{Timestamp, Zone};
use rust_decimal::{Decimal, RoundingStrategy};

use super::time_pattern;
use crate::duration::FixedDuration;
use crate::errors::unknown_name;
use crate::value::{Value, zone_locale};

/// A function's value, or a message that says why the function has no value.
type CallResult = Result<Value, String>;
/// The implementation of a function. The caller has already checked the number of arguments.
type Implementation = fn(&[Value]) -> CallResult;

/// The functions that always give text, so that an operator can treat their results as text and not
/// as numbers. `string` is not listed, because it has a stronger effect: its result is never
/// compared with other text as a number or a time.
pub(super) const TEXT_FUNCTIONS: [&str; 6] = [
    "lowerAscii",
    "upperAscii",
    "trim",
    "replace",
    "substring",
    "formatTime",
];

/// The last second of the year 9999, in seconds since the Unix epoch.
pub(super) const MAX_EPOCH_SECONDS: i64 = 253_402_300_799;
pub(super) const MICROS_PER_SECOND: i64 = 1_000_000;
pub(super) const MICROS_PER_MILLI: i64 = 1000;

/// An entry of [`FUNCTIONS`].
pub(super) struct Function {
    pub(super) name: &'static str,
    /// The allowed numbers of arguments.
    arity: RangeInclusive<usize>,
    pub(super) implementation: Implementation,
}

const fn function(
    name: &'static str,
    arity: RangeInclusive<usize>,
    implementation: Implementation,
) -> Function {
    Function {
        name,
        arity,
        implementation,
    }
}

/// All functions but `coalesce`, `matches` and `capture`, which the compiler handles itself.
const FUNCTIONS: &[Function] = &[
    // Unary operators.
    function(names::LOGICAL_NOT, 1..=1, |args| {
        Ok(args[0]
            .to_bool()?
            .map_or(Value::Null, |boolean| (!boolean).into()))
    }),
    function(names::NEGATE, 1..=1, |args| {
        map_numeric(&args[0], |number| Decimal::ZERO - number, |float| -float)
    }),
    // The parser uses this operator in the loop conditions of `all` and `exists`.
    function(names::NOT_STRICTLY_FALSE, 1..=1, |args| {
        Ok((args[0] != Value::Bool(false)).into())
    }),
    // A job file's variable, `${NAME}`, is replaced with `dyn('value')`. Unlike a bare text
    // literal, that does not make an operator treat its operands as text.
    function("dyn", 1..=1, |args| Ok(args[0].clone())),
    // Conversions and numbers.
    function("string", 1..=1, |args| text_result(args, &*args[0].text())),
    function("isNumber", 1..=1, |args| {
        Ok(match args[0].to_numeric() {
            Ok(Value::Float(bits)) => f64::from_bits(bits).is_finite(),
            number => number.is_ok(),
        }
        .into())
    }),
    function("isTime", 1..=3, is_time),
    function("isJson", 1..=1, |args| {
        Ok((!args[0].is_empty() && parse_json(args).is_ok()).into())
    }),
    function("bool", 1..=1, |args| {
        Ok(args[0].to_bool()?.map_or(Value::Null, Value::Bool))
    }),
    // `unrounded` fails for text that has more digits than a decimal can hold.
    function("decimal", 1..=1, |args| {
        map_numeric(args[0].unrounded()?, |number| number, |float| float)
    }),
    function("double", 1..=1, |args| {
        if args[0].is_empty() {
            return Ok(Value::Null);
        }
        args[0].float().map(Value::from)
    }),
    function("int", 1..=1, int),
    function("abs", 1..=1, |args| {
        map_numeric(&args[0], |number| number.abs(), f64::abs)
    }),
    function("round", 1..=2, round),
    // Times and durations.
    function("timestamp", 1..=1, timestamp),
    function("timestamp_ms", 1..=1, |args| {
        // A value that is already a time, or that its input (such as Parquet) declares to be a
        // time, is not a count of milliseconds.
        if let Value::Time(..) | Value::Text(_, _, TextType::Instant | TextType::LocalDateTime) =
            args[0]
        {
            return timestamp(args);
        }
        map_number(&args[0], |millis| {
            time_since_epoch(millis, MICROS_PER_MILLI, &args[0])
        })
    }),
    function("duration", 1..=1, duration),
    function("getFullYear", 1..=2, |args| {
        date_part(args, |time| time.year().into())
    }),
    // As in CEL, months count from 0, days of the month from 1, and weekdays from Sunday as 0.
    function("getMonth", 1..=2, |args| {
        date_part(args, |time| time.month0().into())
    }),
    function("getDate", 1..=2, |args| {
        date_part(args, |time| time.day().into())
    }),
    function("getDayOfWeek", 1..=2, |args| {
        date_part(args, |time| time.weekday().num_days_from_sunday().into())
    }),
    function("getHours", 1..=2, |args| {
        time_part(args, 3600, |time| time.hour().into())
    }),
    function("getMinutes", 1..=2, |args| {
        time_part(args, 60, |time| time.minute().into())
    }),
    function("getSeconds", 1..=2, |args| {
        time_part(args, 1, |time| time.second().into())
    }),
    function("parseTime", 2..=3, parse_time),
    function("formatTime", 2..=3, format_time),
    // Text and lists.
    function("size", 1..=1, size),
    function("contains", 2..=2, |args| {
        Ok(args[0].text().contains(&*args[1].text()).into())
    }),
    function("startsWith", 2..=2, |args| {
        Ok(args[0].text().starts_with(&*args[1].text()).into())
    }),
    function("endsWith", 2..=2, |args| {
        Ok(args[0].text().ends_with(&*args[1].text()).into())
    }),
    function("lowerAscii", 1..=1, |args| {
        text_result(args, args[0].text().to_ascii_lowercase())
    }),
    function("upperAscii", 1..=1, |args| {
        text_result(args, args[0].text().to_ascii_uppercase())
    }),
    function("trim", 1..=1, |args| {
        text_result(args, args[0].text().trim())
    }),
    function("replace", 3..=3, replace),
    function("parseJson", 1..=1, parse_json),
    function("split", 2..=2, split),
    function("substring", 2..=3, substring),
];

/// Returns the function that has this name. Fails if there is no such function, or if the function
/// does not take `argument_count` arguments.
pub(super) fn find(name: &str, argument_count: usize) -> Result<&'static Function, String> {
    let Some(function) = FUNCTIONS.iter().find(|function| function.name == name) else {
        // Operators and `dyn` are not suggested, since nobody calls them by name.
        let known = FUNCTIONS
            .iter()
            .map(|function| function.name)
            .filter(|name| name.starts_with(char::is_alphabetic) && *name != "dyn")
            .chain(["coalesce", "matches", "capture"]);
        return Err(unknown_name("function", name, known));
    };
    if !function.arity.contains(&argument_count) {
        return Err(format!(
            "`{name}` takes from {} to {} values, counting any value before a dot, but is given \
             {argument_count}",
            function.arity.start(),
            function.arity.end()
        ));
    }
    Ok(function)
}

impl Function {
    /// Checks a constant time zone, `formatTime` pattern or duration by calling the function once.
    /// A mistake in such a constant is then reported before the job runs, and is not blamed on a
    /// row.
    ///
    /// `constants` has the text of each constant argument. A valid placeholder stands in for each
    /// other argument.
    pub(super) fn check_constant_arguments(
        &self,
        constants: &[Option<&str>],
    ) -> Result<(), String> {
        let placeholders: &[Value] = match self.name {
            "duration" => &[Value::Null],
            "formatTime" => &[Timestamp::EPOCH.into(), "".into(), "UTC".into()],
            _ if self.name.starts_with("get") => &[Timestamp::EPOCH.into(), "UTC".into()],
            _ => return Ok(()),
        };
        let args: Vec<Value> = constants
            .iter()
            .zip(placeholders)
            .map(|(constant, placeholder)| constant.map_or(placeholder.clone(), Value::from))
            .collect();
        (self.implementation)(&args)?;
        Ok(())
    }
}

/// Applies `on_decimal` to a number, or `on_float` if the number is too small or too large for a
/// decimal. An empty value gives null.
fn map_numeric(
    value: &Value,
    on_decimal: fn(Decimal) -> Decimal,
    on_float: fn(f64) -> f64,
) -> CallResult {
    if value.is_empty() {
        return Ok(Value::Null);
    }
    match value.to_numeric()? {
        Value::Number(number) => Ok(on_decimal(number).into()),
        float => Ok(on_float(float.float()?).into()),
    }
}

/// Converts a value to a decimal and applies a function to the decimal. An empty value gives null.
fn map_number(value: &Value, apply: impl FnOnce(Decimal) -> CallResult) -> CallResult {
    if value.is_empty() {
        return Ok(Value::Null);
    }
    apply(value.number()?)
}

/// Converts an argument that is a count or a position.
fn to_unsigned(value: &Value) -> Result<u32, String> {
    let number = value.number()?;
    match u32::try_from(number) {
        Ok(unsigned) if number.is_integer() => Ok(unsigned),
        _ => Err(format!(
            "{} is not a whole number from 0 up",
            value.quoted()
        )),
    }
}

/// Evaluates `int(value)`: a number without its decimals, or a time as seconds since the epoch.
fn int(args: &[Value]) -> CallResult {
    // `to_quantity` reads text as a number or, failing that, as a time.
    match args[0].to_quantity()? {
        Value::Time(time, _) => Ok(time.as_micros().div_euclid(MICROS_PER_SECOND).into()),
        other => map_number(&other, |number| Ok(number.trunc().normalize().into())),
    }
}

/// Evaluates `round(number, decimals)`. Halves round away from zero, and `decimals` defaults to 0.
fn round(args: &[Value]) -> CallResult {
    map_number(&args[0], |number| {
        let decimals = match args.get(1) {
            Some(decimals) => to_unsigned(decimals)?,
            None => 0,
        };
        let mut rounded =
            number.round_dp_with_strategy(decimals, RoundingStrategy::MidpointAwayFromZero);
        // Pad with zeros, so that `round(1.5, 2)` is 1.50.
        rounded.rescale(decimals.min(Decimal::MAX_SCALE));
        // A result of zero must not print as -0.
        rounded.set_sign_negative(rounded.mantissa() < 0);
        Ok(rounded.into())
    })
}

/// Evaluates `timestamp(value)`, where the value is seconds since the epoch or the text of a time.
fn timestamp(args: &[Value]) -> CallResult {
    let value = &args[0];
    match value.number() {
        Ok(seconds) if seconds.abs() > MAX_EPOCH_SECONDS.into() => Err(format!(
            "{} seconds are beyond the year 9999; for milliseconds, use `timestamp_ms(…)`",
            value.quoted()
        )),
        Ok(days) if matches!(value, Value::Text(..)) && is_spreadsheet_time(days) => Err(format!(
            "{} may be a spreadsheet's count of days or a count of seconds; write \
             `timestamp_ms(round((FIELD - 25569) * 86400000))` for days, or \
             `timestamp(decimal(FIELD))` for seconds",
            value.quoted()
        )),
        Ok(seconds) => {
            // A number such as 20130131 is more likely a date than a count of seconds.
            value.check_not_compact_date()?;
            time_since_epoch(seconds, MICROS_PER_SECOND, value)
        }
        Err(_) if value.is_empty() => Ok(Value::Null),
        Err(_) => Ok(Value::Time(value.time()?, value.locale().times.zone)),
    }
}

/// Returns whether a number looks like a time from 2000 to 2039 as a spreadsheet stores it, which
/// is a count of days with a long fraction. As seconds, it would be a time on 1 January 1970.
fn is_spreadsheet_time(number: Decimal) -> bool {
    number.scale() > 3 && (Decimal::from(36_526)..Decimal::from(51_136)).contains(&number)
}

/// Returns the time that is `count` units after the Unix epoch, rounded down to a microsecond. The
/// time has the zone of the function's argument.
fn time_since_epoch(count: Decimal, micros_per_unit: i64, argument: &Value) -> CallResult {
    let micros = count
        .checked_mul(micros_per_unit.into())
        .and_then(|micros| micros.floor().try_into().ok())
        .ok_or_else(|| format!("`{count}` is too large for a time"))?;
    Ok(Value::Time(
        Timestamp::from_micros(micros),
        argument.locale().times.zone,
    ))
}

/// Evaluates `duration(text)`, where the text is such as `90s` or `-1h`.
fn duration(args: &[Value]) -> CallResult {
    if args[0].is_empty() {
        return Ok(Value::Null);
    }
    let text = args[0].text();
    let (sign, unsigned) = match text.strip_prefix('-') {
        Some(unsigned) => (-1, unsigned),
        None => (1, &*text),
    };
    let FixedDuration(length) = String::from(unsigned).try_into()?;
    let micros = i64::try_from(length.as_micros()).map_err(|_| format!("`{text}` is too long"))?;
    Ok(Value::Duration(sign * micros))
}

/// Returns the zone that an argument names. Without that argument, returns the zone of the time's
/// locale, or else UTC.
fn resolve_zone(time: &Value, zone_argument: Option<&Value>) -> Result<Zone, String> {
    let name = match (zone_argument, time.locale().times.zone) {
        (Some(name), _) => name.text(),
        (None, Some(zone)) => return Ok(zone),
        (None, None) => "UTC".into(),
    };
    name.parse::<Zone>().map_err(|error| error.to_string())
}

/// Converts a value to the local date and time in `zone`.
fn local_time(time: &Value, zone: Zone) -> Result<DateTime<FixedOffset>, String> {
    zone.local(time.time()?)
        .ok_or_else(|| format!("{} is outside the range of the calendar", time.quoted()))
}

/// Evaluates a call such as `getMonth(time, zone)`, by applying `extract` to the local time.
fn date_part(args: &[Value], extract: fn(DateTime<FixedOffset>) -> i64) -> CallResult {
    let time = &args[0];
    if time.is_empty() {
        return Ok(Value::Null);
    }
    let zone = resolve_zone(time, args.get(1))?;
    Ok(extract(local_time(time, zone)?).into())
}

/// Evaluates a call such as `getHours(value, zone)`. A time is treated as in [`date_part`], and a
/// time of day needs no zone. A duration gives its total length in whole units of `unit_seconds`.
fn time_part(
    args: &[Value],
    unit_seconds: i64,
    extract: fn(DateTime<FixedOffset>) -> i64,
) -> CallResult {
    match args[0] {
        Value::Duration(micros) => Ok((micros / MICROS_PER_SECOND / unit_seconds).into()),
        Value::Text(_, _, TextType::TimeOfDay) if args.len() == 1 => {
            let since_midnight = args[0].time_of_day()?;
            // The end of the day, 24:00:00, has the hour 24.
            if unit_seconds == 3600 {
                return Ok(since_midnight.num_hours().into());
            }
            let time = DateTime::UNIX_EPOCH + since_midnight;
            Ok(extract(time.into()).into())
        }
        _ => date_part(args, extract),
    }
}

/// Evaluates `formatTime(time, pattern, zone)`, where the pattern is as for `strftime`. The text
/// keeps the zone in its locale, so that a later step reads the text as a time in that zone.
fn format_time(args: &[Value]) -> CallResult {
    let time = &args[0];
    let pattern = &args[1];
    let mut text = CompactString::default();
    if time.is_empty() {
        return Ok(text.into());
    }
    let zone = resolve_zone(time, args.get(2))?;
    let local = local_time(time, zone)?;
    write!(text, "{}", local.format(&pattern.text())).map_err(|_| {
        format!(
            "{} is not a pattern such as `%Y-%m-%d %H:%M`",
            pattern.quoted()
        )
    })?;
    Ok(Value::Text(text, zone_locale(Some(zone)), TextType::Plain))
}

/// Evaluates `parseTime(text, pattern, zone)`, where the pattern is as for `strftime`.
fn parse_time(args: &[Value]) -> CallResult {
    let value = &args[0];
    if value.is_empty() {
        return Ok(Value::Null);
    }
    let zone = resolve_zone(value, args.get(2))?;
    let pattern = args[1].text();
    // Without a zone argument, a pattern that ends in a literal `Z`, for example, reads the text as
    // UTC. The result still carries the input's zone, for later functions such as `formatTime`.
    let is_utc = args.len() == 2 && time_pattern::names_utc(&pattern);
    let written_zone = if is_utc {
        resolve_zone(value, Some(&"UTC".into()))?
    } else {
        zone
    };
    let time =
        time_pattern::parse(value.text().trim(), &pattern, written_zone).map_err(|cause| {
            format!(
                "{} is not a time in the format {}: {cause}",
                value.quoted(),
                args[1].quoted()
            )
        })?;
    let has_stated_zone = args.len() > 2 || value.locale().times.zone.is_some();
    Ok(Value::Time(time, has_stated_zone.then_some(zone)))
}

/// Evaluates `isTime(value)` or `isTime(text, pattern, zone)`, which say whether `timestamp` or
/// `parseTime` can read the value.
fn is_time(args: &[Value]) -> CallResult {
    let Some(pattern) = args.get(1) else {
        return Ok(args[0].time().is_ok().into());
    };
    // An invalid zone or pattern is reported as an error. It would otherwise make `isTime` false
    // for every value.
    resolve_zone(&args[0], args.get(2))?;
    time_pattern::check(&pattern.text())?;
    Ok(matches!(parse_time(args), Ok(Value::Time(..))).into())
}

/// Evaluates `parseJson(text)`.
fn parse_json(args: &[Value]) -> CallResult {
    match &args[0] {
        value if value.is_empty() => Ok(Value::Null),
        value @ Value::Text(text, ..) => match crate::json::parse(text) {
            Some(parsed) => Ok(parsed.with_locale_of(args)),
            None => Err(format!("{} is not valid JSON", value.quoted())),
        },
        other => Ok(other.clone()),
    }
}

/// Returns text that a function has computed, in the locale of the function's arguments. The result
/// is null if the first argument is.
fn text_result(args: &[Value], text: impl Into<Value>) -> CallResult {
    if matches!(args[0], Value::Null) {
        return Ok(Value::Null);
    }
    Ok(text.into().with_locale_of(args))
}

/// Evaluates `size(value)`: the number of items, fields or characters.
fn size(args: &[Value]) -> CallResult {
    let size = match &args[0] {
        Value::List(items) => items.len(),
        Value::Map(row) => row.fields.len(),
        other => other.text().chars().count(),
    };
    Ok((size as u64).into())
}

/// Evaluates `replace(text, old, new)`.
fn replace(args: &[Value]) -> CallResult {
    if matches!(args[0], Value::Null) {
        return Ok(Value::Null);
    }
    let text = args[0].text();
    let old = args[1].text();
    let new = args[2].text();
    let mut replaced = Value::from(text.replace(&*old, &new)).with_locale_of(args);
    // Once a decimal comma has been replaced with a point, the point marks the decimals.
    let comma_became_point = old == "," && new == "." && text.contains(',');
    if comma_became_point && let Value::Text(_, locale, _) = &mut replaced {
        locale.decimal_comma = false;
    }
    Ok(replaced)
}

/// Evaluates `split(text, separator)`.
fn split(args: &[Value]) -> CallResult {
    let text = args[0].text();
    let separator = args[1].text();
    // As in CEL, an empty separator gives the characters, with no empty text around them.
    let pieces = text
        .split(&*separator)
        .filter(|piece| !(separator.is_empty() && piece.is_empty()))
        .map(Value::from)
        .collect();
    Ok(Value::List(pieces).with_locale_of(args))
}

/// Evaluates `substring(text, start, end)`. Positions count characters from 0, and `end` is
/// exclusive and optional.
fn substring(args: &[Value]) -> CallResult {
    let start = to_unsigned(&args[1])?;
    let end = match args.get(2) {
        Some(end) => to_unsigned(end)?,
        None => u32::MAX,
    };
    let text: String = args[0]
        .text()
        .chars()
        .take(end as usize)
        .skip(start as usize)
        .collect();
    text_result(args, text)
}
