//! Converts between the integers of Avro's dates, times and timestamps, and their text.
//!
//! Avro stores such a value as a *count* of its unit, such as days or milliseconds, since 1970 or
//! since midnight. A `Spelling` holds the input's settings for parsing times: the order of day and
//! month, and the time zone for text that names none.

use apache_avro::Schema;
use apache_avro::types::Value;
use panewise_sdk::time::{Spelling, Timestamp};

use crate::text_type::TextType;

const MICROSECOND: i128 = 1_000;
const MILLISECOND: i128 = 1_000_000;
const DAY: i128 = 86_400_000_000_000;

/// The date that a time of day is parsed and formatted with.
const EPOCH_DATE: &str = "1970-01-01T";
/// The text that follows a date in the timestamp of its start.
const MIDNIGHT: &str = "T00:00:00Z";

/// One of Avro's logical types for dates and times.
#[derive(Clone, Copy)]
pub(super) struct TimeType {
    /// Whether the value is a date, a time of day, an instant, or a date and time without a zone.
    pub(super) text_type: TextType,
    /// The length of the unit that the integer counts, in nanoseconds.
    unit: i128,
    /// Returns the value with a given count, if the count is in range.
    pub(super) value: fn(i64) -> Option<Value>,
}

impl TimeType {
    pub(super) fn of(schema: &Schema) -> Option<Self> {
        use TextType::{Date, Instant, LocalDateTime, TimeOfDay};

        macro_rules! time_types {
            ($($variant:ident => $text_type:expr, $unit:expr;)*) => {
                match schema {
                    $(Schema::$variant => Some(Self {
                        text_type: $text_type,
                        unit: $unit,
                        value: |count| i128::from(count).try_into().ok().map(Value::$variant),
                    }),)*
                    _ => None,
                }
            };
        }
        time_types! {
            Date => Date, DAY;
            TimeMillis => TimeOfDay, MILLISECOND;
            TimeMicros => TimeOfDay, MICROSECOND;
            TimestampMillis => Instant, MILLISECOND;
            TimestampMicros => Instant, MICROSECOND;
            TimestampNanos => Instant, 1;
            LocalTimestampMillis => LocalDateTime, MILLISECOND;
            LocalTimestampMicros => LocalDateTime, MICROSECOND;
            LocalTimestampNanos => LocalDateTime, 1;
        }
    }

    /// Returns the text for a count, or `None` if the count is out of range.
    pub(super) fn format(self, count: i64) -> Option<String> {
        let nanos = i128::from(count) * self.unit;
        let micros = i64::try_from(nanos.div_euclid(MICROSECOND)).ok()?;
        // The minimum and maximum `Timestamp` are displayed as names without a final `Z`, and so
        // count as out of range.
        let timestamp = Timestamp::from_micros(micros).to_string();
        let mut text = timestamp.strip_suffix('Z')?.to_owned();
        if nanos % MICROSECOND != 0 {
            text.truncate(text.find('.').unwrap_or(text.len()));
            text = format!("{text}.{:09}", nanos.rem_euclid(1_000 * MILLISECOND));
        }
        match self.text_type {
            TextType::Date => timestamp.strip_suffix(MIDNIGHT).map(String::from),
            TextType::TimeOfDay => text.strip_prefix(EPOCH_DATE).map(String::from),
            TextType::Instant => Some(text + "Z"),
            _ => Some(text),
        }
    }

    /// Returns the count for a text. Fails with the reason if the Avro type cannot hold the text's
    /// value.
    pub(super) fn parse(self, text: &str, spelling: Spelling) -> Result<i64, String> {
        let text = text.trim();
        let nanos = match self.text_type {
            TextType::TimeOfDay => {
                let is_time = text.contains(':');
                let nanos = self.parse_nanos(&format!("{EPOCH_DATE}{text}"), spelling);
                let nanos = nanos
                    .ok()
                    .filter(|nanos| is_time && (0..DAY).contains(nanos));
                nanos.ok_or("write a time of day without a zone, as 14:30:00")?
            }
            _ => self.parse_nanos(text, spelling)?,
        };
        if nanos % self.unit != 0 {
            return Err("a part of its time would be dropped".into());
        }
        i64::try_from(nanos / self.unit).map_err(|_| "it is out of range".into())
    }

    /// Returns the nanoseconds since 1970. The time zone in `spelling` applies only to an instant
    /// (Avro's `timestamp-*` types), and not to a date, a time of day or a local timestamp.
    fn parse_nanos(self, text: &str, spelling: Spelling) -> Result<i128, String> {
        let in_utc = Spelling {
            zone: None,
            ..spelling
        };
        // If the text parses with a UTC suffix appended, it names no zone of its own.
        let local = ["Z", MIDNIGHT]
            .iter()
            .find_map(|suffix| in_utc.parse(&format!("{text}{suffix}")).ok());
        let is_instant = self.text_type == TextType::Instant;
        let time = match local {
            Some(local) if !is_instant || spelling.zone.is_none() => local,
            _ => spelling.parse(text).map_err(|error| error.to_string())?,
        };
        let is_utc = ["Z", "z", "UTC", "GMT", "+00", "+0000", "+00:00"]
            .iter()
            .any(|suffix| text.ends_with(suffix));
        if local.is_none() && !is_instant && !is_utc {
            return Err("its offset from UTC would be dropped".into());
        }
        Ok(i128::from(time.as_micros()) * MICROSECOND + nanos_of_microsecond(text)?)
    }
}

/// Returns the seventh to ninth decimals of a time's second, which a `Timestamp` drops.
fn nanos_of_microsecond(text: &str) -> Result<i128, String> {
    let time = text.split_once(':').map_or("", |(_, time)| time);
    let fraction = time.split_once('.').map_or("", |(_, fraction)| fraction);
    let digits = &fraction[..fraction.bytes().take_while(u8::is_ascii_digit).count()];
    let digits = digits.trim_end_matches('0').get(6..).unwrap_or("");
    if digits.len() > 3 {
        return Err("it has more than nine decimals".into());
    }
    Ok(format!("{digits:0<3}").parse().unwrap_or(0))
}
