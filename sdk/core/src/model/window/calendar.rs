//! Windows that follow the days, weeks or months of a time zone's calendar.

use chrono::{Datelike, Days, Months};
use serde::{Deserialize, Serialize};

use super::{Interval, Window, WindowFn};
use crate::time::{Timestamp, Zone};

/// Windows from one local midnight to another, so a day may last 23 or 25 hours. If a clock change
/// skips midnight, the day starts when the clocks change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calendar {
    unit: Unit,
    zone: ZoneSetting,
}

/// The length of a calendar window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Unit {
    Day,
    Week,
    Month,
}

/// A time zone, or else a name that is not a time zone. An unknown name is kept so that validation
/// can report it together with the pipeline's other errors.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct ZoneSetting(Result<Zone, String>);

impl From<String> for ZoneSetting {
    fn from(name: String) -> Self {
        Self(name.parse().map_err(|_| name))
    }
}

impl From<ZoneSetting> for String {
    fn from(ZoneSetting(zone): ZoneSetting) -> Self {
        match zone {
            Ok(zone) => zone.into(),
            Err(unknown_name) => unknown_name,
        }
    }
}

impl Calendar {
    /// Returns the window that contains `time`, or `None` if the zone is unknown or `time` is
    /// beyond the calendar's range of 200,000 years before and after the year 0.
    fn window_of(&self, time: Timestamp) -> Option<Interval> {
        let ZoneSetting(Ok(Zone(zone))) = self.zone else {
            return None;
        };
        let utc = time.to_calendar_time()?;
        let date = utc.with_timezone(&zone).date_naive();
        let mut first = match self.unit {
            Unit::Day => date,
            Unit::Week => {
                date.checked_sub_days(Days::new(date.weekday().num_days_from_monday().into()))?
            }
            Unit::Month => date.with_day(1)?,
        };
        // When clocks go back across midnight, they show the old date again after the new day has
        // begun. `time` then belongs to the following window.
        loop {
            let next = match self.unit {
                Unit::Day => first.succ_opt(),
                Unit::Week => first.checked_add_days(Days::new(7)),
                Unit::Month => first.checked_add_months(Months::new(1)),
            }?;
            let end = Zone(zone).start_of_day(next)?;
            if time < end {
                return Some(Interval::new(Zone(zone).start_of_day(first)?, end));
            }
            first = next;
        }
    }
}

#[typetag::serde(name = "calendar")]
impl WindowFn for Calendar {
    /// Assigns the calendar window. A time beyond the calendar's range gets a window of one
    /// microsecond, so that the element is not lost.
    fn assign(&self, time: Timestamp, windows: &mut Vec<Interval>) {
        windows.push(
            self.window_of(time)
                .unwrap_or(Interval::new(time, time.plus(1))),
        );
    }

    fn validate(&self) -> Result<(), String> {
        match &self.zone {
            ZoneSetting(Ok(_)) => Ok(()),
            ZoneSetting(Err(name)) => Err(Zone::unknown_name_message(name)),
        }
    }
}

impl Window {
    fn calendar(unit: Unit, zone: &str) -> Self {
        Self::new(Calendar {
            unit,
            zone: zone.to_owned().into(),
        })
    }

    /// Creates windows for the [calendar](Calendar) days of a time zone, such as
    /// `America/New_York`.
    pub fn calendar_days(zone: &str) -> Self {
        Self::calendar(Unit::Day, zone)
    }

    /// Creates windows for the [calendar](Calendar) weeks of a time zone. Weeks start on Monday.
    pub fn calendar_weeks(zone: &str) -> Self {
        Self::calendar(Unit::Week, zone)
    }

    /// Creates windows for the [calendar](Calendar) months of a time zone.
    pub fn calendar_months(zone: &str) -> Self {
        Self::calendar(Unit::Month, zone)
    }
}
