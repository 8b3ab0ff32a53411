//! Instants of event time and processing time, and short ways to write durations.
//!
//! A [`Spelling`] holds the date order and the time zone with which text is parsed as an instant.

mod spelling;
mod text;

use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use chrono::{DateTime, Datelike, TimeZone, Utc};

pub use spelling::{DateOrder, ParseTimestampError, Spelling, Zone};

/// Time zones and calendar windows apply only to years whose absolute value is below this limit.
const CALENDAR_YEAR_LIMIT: i32 = 200_000;

/// An instant, as a signed count of microseconds since the Unix epoch.
///
/// A timestamp prints and serialises as RFC 3339 in UTC. Arithmetic saturates at [`MIN`](Self::MIN)
/// and [`MAX`](Self::MAX).
///
/// ```
/// # use panewise::prelude::*;
/// let noon: Timestamp = "2013-01-01 12:00".parse()?;
/// assert_eq!((noon + mins(90)).to_string(), "2013-01-01T13:30:00Z");
/// # Ok::<(), BoxError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(i64);

impl Timestamp {
    /// −∞: the initial watermark, and the time of an element that has no event time.
    pub const MIN: Self = Self(i64::MIN);
    /// +∞: the watermark once the input has ended.
    pub const MAX: Self = Self(i64::MAX);
    /// The Unix epoch, 1970-01-01T00:00:00Z.
    pub const EPOCH: Self = Self(0);
    /// The last instant of the global window, one microsecond before [`MAX`](Self::MAX).
    pub const END: Self = Self(i64::MAX - 1);

    /// Returns the instant `micros` microseconds after the epoch.
    #[inline]
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// Returns the instant `millis` milliseconds after the epoch.
    #[inline]
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis.saturating_mul(1_000))
    }

    /// Returns the instant `secs` seconds after the epoch.
    #[inline]
    pub const fn from_secs(secs: i64) -> Self {
        Self(secs.saturating_mul(1_000_000))
    }

    /// Returns the microseconds since the epoch.
    #[inline]
    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Returns the milliseconds since the epoch, rounded down.
    #[inline]
    pub const fn as_millis(self) -> i64 {
        self.0.div_euclid(1_000)
    }

    /// Converts the instant to chrono's type. Returns `None` beyond chrono's range of about 262,000
    /// years.
    pub fn to_chrono(self) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp_micros(self.0)
    }

    /// Converts the instant to chrono's type, unless the instant is so near the ends of chrono's
    /// range that time-zone or calendar arithmetic could overflow.
    pub(crate) fn to_calendar_time(self) -> Option<DateTime<Utc>> {
        self.to_chrono()
            .filter(|time| time.year().abs() < CALENDAR_YEAR_LIMIT)
    }

    /// Adds a signed number of microseconds, saturating.
    #[inline]
    pub(crate) const fn plus(self, micros: i64) -> Self {
        Self(self.0.saturating_add(micros))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        self.plus(in_micros(duration))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        self.plus(-in_micros(duration))
    }
}

impl<Zone: TimeZone> From<DateTime<Zone>> for Timestamp {
    fn from(time: DateTime<Zone>) -> Self {
        Self(time.timestamp_micros())
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => Self::EPOCH + after,
            Err(before) => Self::EPOCH - before.duration(),
        }
    }
}

/// Returns the whole microseconds in `duration`, saturating.
#[inline]
pub(crate) fn in_micros(duration: Duration) -> i64 {
    let whole = i64::try_from(duration.as_secs())
        .unwrap_or(i64::MAX)
        .saturating_mul(1_000_000);
    whole.saturating_add(duration.subsec_micros().into())
}

/// Returns a duration of `count` milliseconds.
pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Returns a duration of `count` seconds.
pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Returns a duration of `count` minutes.
pub const fn mins(count: u64) -> Duration {
    secs(count.saturating_mul(60))
}

/// Returns a duration of `count` hours.
pub const fn hours(count: u64) -> Duration {
    mins(count.saturating_mul(60))
}

/// Returns a duration of `count` times 24 hours. A calendar day may be longer or shorter.
pub const fn days(count: u64) -> Duration {
    hours(count.saturating_mul(24))
}

/// Returns the lesser of two optional values, or the one that is present.
pub(crate) fn least<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}
