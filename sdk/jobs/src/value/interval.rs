//! Converts between Parquet's `INTERVAL` and the field values of a job file (a pipeline written in
//! YAML). An interval has 12 bytes: its months, its days and its milliseconds.
#![cfg_attr(not(feature = "parquet"), allow(dead_code))]

use compact_str::format_compact;
use rust_decimal::Decimal;

use super::{StoredForm, Value};

const MILLIS_PER_DAY: i64 = 86_400_000;

/// Returns an interval as a duration, in which a day has 24 hours. A month has no fixed length, so
/// an interval with months becomes text, such as `14 months 3 days 90.5 seconds`.
pub(crate) fn from_bytes(bytes: &[u8]) -> Value {
    let &[months, days, millis] = bytes.as_chunks().0 else {
        return Value::Null;
    };
    let [months, days, millis] =
        [months, days, millis].map(|count| i64::from(u32::from_le_bytes(count)));
    match (days * MILLIS_PER_DAY + millis).checked_mul(1000) {
        Some(micros) if months == 0 => Value::Duration(micros),
        _ => {
            let seconds = Decimal::new(millis, 3).normalize();
            format_compact!("{months} months {days} days {seconds} seconds").into()
        }
    }
}

/// Reverses [`from_bytes`]. Returns `None` for a value that is no interval.
pub(crate) fn to_bytes(value: &Value) -> Option<Vec<u8>> {
    let counts = match value {
        Value::Verbatim(verbatim) => match &verbatim.stored {
            StoredForm::Interval(bytes) => return Some(bytes.clone()),
            _ => return None,
        },
        Value::Duration(micros) if micros % 1000 == 0 => {
            let millis = micros / 1000;
            [0, millis / MILLIS_PER_DAY, millis % MILLIS_PER_DAY]
        }
        Value::Text(text, ..) => {
            let words: Vec<&str> = text.split(' ').collect();
            let [months, "months", days, "days", seconds, "seconds"] = words[..] else {
                return None;
            };
            let millis = seconds.parse::<Decimal>().ok()?.checked_mul(1000.into())?;
            let millis = Some(millis).filter(Decimal::is_integer)?;
            [
                months.parse().ok()?,
                days.parse().ok()?,
                millis.try_into().ok()?,
            ]
        }
        _ => return None,
    };
    let mut bytes = Vec::new();
    for count in counts {
        bytes.extend(u32::try_from(count).ok()?.to_le_bytes());
    }
    Some(bytes)
}
