//! Days, weeks and months as a time zone's calendar has them.

use chrono::{Datelike, Days, Months, NaiveDate, NaiveTime, TimeDelta, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::{Interval, Window, WindowFn};
use crate::time::{Timestamp, Zone};

/// Windows from one local midnight to another, so a day may last 23 or 25 hours. Where the clocks skip midnight, a day
/// starts at its first instant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calendar {
    unit: Unit,
    zone: Named,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Unit {
    Day,
    Week,
    Month,
}

/// A zone, or a name that is none, which is refused with the rest of the pipeline's mistakes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct Named(Result<Zone, String>);

impl From<String> for Named {
    fn from(name: String) -> Self {
        Self(name.parse().map_err(|_| name))
    }
}

impl From<Named> for String {
    fn from(Named(zone): Named) -> Self {
        zone.map_or_else(|name| name, Self::from)
    }
}

fn first_instant(zone: Tz, date: NaiveDate) -> Option<Timestamp> {
    let minutes = (0..=48 * 60).map(|minutes| {
        date.and_time(NaiveTime::MIN)
            .checked_add_signed(TimeDelta::minutes(minutes))
    });
    minutes
        .flatten()
        .find_map(|local| zone.from_local_datetime(&local).earliest())
        .map(Timestamp::from)
}

impl Calendar {
    fn window_of(&self, time: Timestamp) -> Option<Interval> {
        let (zone, utc) = (
            self.zone.0.as_ref().ok()?.0,
            time.to_chrono()
                .filter(|time| time.year().abs() < 200_000)?,
        );
        let date = utc.with_timezone(&zone).date_naive();
        let mut first = match self.unit {
            Unit::Day => date,
            Unit::Week => {
                date.checked_sub_days(Days::new(date.weekday().num_days_from_monday().into()))?
            }
            Unit::Month => date.with_day(1)?,
        };
        // Clocks that go back over midnight show the old date again, after the new day has begun.
        loop {
            let next = match self.unit {
                Unit::Day => first.succ_opt(),
                Unit::Week => first.checked_add_days(Days::new(7)),
                Unit::Month => first.checked_add_months(Months::new(1)),
            }?;
            let end = first_instant(zone, next)?;
            if time < end {
                return Some(Interval::new(first_instant(zone, first)?, end));
            }
            first = next;
        }
    }
}

#[typetag::serde(name = "calendar")]
impl WindowFn for Calendar {
    /// A time beyond the calendar gets a window of its own, so that its element is not lost.
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.push(
            self.window_of(time)
                .unwrap_or(Interval::new(time, time.plus(1))),
        );
    }

    fn validate(&self) -> Result<(), String> {
        self.zone
            .0
            .as_ref()
            .map(drop)
            .map_err(|name| Zone::unknown(name))
    }
}

impl Window {
    fn calendar(unit: Unit, zone: &str) -> Self {
        Self::new(Calendar {
            unit,
            zone: zone.to_owned().into(),
        })
    }

    /// The [calendar](Calendar) days of a time zone, such as `America/New_York`.
    pub fn calendar_days(zone: &str) -> Self {
        Self::calendar(Unit::Day, zone)
    }

    /// The [calendar](Calendar) weeks of a time zone, from Monday.
    pub fn calendar_weeks(zone: &str) -> Self {
        Self::calendar(Unit::Week, zone)
    }

    /// The [calendar](Calendar) months of a time zone.
    pub fn calendar_months(zone: &str) -> Self {
        Self::calendar(Unit::Month, zone)
    }
}
