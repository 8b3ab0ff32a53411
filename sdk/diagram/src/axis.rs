//! The event-time axis of a picture of panes: its range, and its ticks at round times.

use panewise_sdk::time::Timestamp;

use crate::canvas::CHARACTER_WIDTH;
use crate::sheet::{TimeStyle, is_finite};

const MICROS_PER_MILLI: i128 = 1000;
const MICROS_PER_SECOND: i128 = 1_000_000;
const MICROS_PER_DAY: i128 = 86_400 * MICROS_PER_SECOND;
/// The possible intervals between ticks, from a second to half a day. Shorter and longer intervals
/// are 1, 2 or 5 times a power of ten.
const TICK_INTERVAL_SECONDS: [i128; 16] = [
    1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 21_600, 43_200,
];
/// The least distance between two ticks, in pixels.
const MIN_TICK_SPACING: f64 = 48.0;
/// The least distance between the labels of two ticks, in pixels.
const MIN_LABEL_GAP: f64 = 14.0;

/// A range of event time, in microseconds. `i128` holds the difference of any two timestamps.
pub(crate) struct Axis {
    from: i128,
    to: i128,
}

/// A labelled time on the axis.
pub(crate) struct Tick {
    pub(crate) time: Timestamp,
    pub(crate) label: String,
}

/// Returns `unit` times 1, 2, 5, 10, 20, 50 and so on.
fn decimal_intervals(unit: i128) -> impl Iterator<Item = i128> {
    (0..20).flat_map(move |power| [1, 2, 5].map(|digit| unit * digit * 10_i128.pow(power)))
}

/// Returns the possible intervals between ticks, in microseconds, shortest first.
fn tick_intervals(style: TimeStyle) -> Vec<i128> {
    match style {
        TimeStyle::Millis => decimal_intervals(MICROS_PER_MILLI).collect(),
        // This style writes times of day, so its intervals are round seconds, minutes and hours.
        TimeStyle::Clock => decimal_intervals(1)
            .take_while(|&interval| interval < MICROS_PER_SECOND)
            .chain(TICK_INTERVAL_SECONDS.map(|seconds| seconds * MICROS_PER_SECOND))
            .chain(decimal_intervals(MICROS_PER_DAY))
            .collect(),
    }
}

impl Axis {
    /// Returns an axis that covers `times`, with a margin on both sides. The minimum and maximum
    /// timestamps, such as the bounds of the global window, are ignored.
    pub(crate) fn covering(times: impl Iterator<Item = Timestamp>) -> Self {
        let micros: Vec<_> = times
            .filter(|&time| is_finite(time))
            .map(|time| i128::from(time.as_micros()))
            .collect();
        let from = micros.iter().copied().min().unwrap_or(0);
        let to = micros.iter().copied().max().unwrap_or(0);
        let margin = if from == to {
            MICROS_PER_SECOND
        } else {
            (to - from) / 16 + 1
        };
        Self {
            from: from - margin,
            to: to + margin,
        }
    }

    /// Returns the position of a time on the axis, from 0 to 1.
    pub(crate) fn fraction(&self, time: Timestamp) -> f64 {
        let offset = i128::from(time.as_micros()) - self.from;
        (offset as f64 / (self.to - self.from) as f64).clamp(0.0, 1.0)
    }

    /// Returns the densest ticks whose labels fit on an axis that is `width` pixels long.
    pub(crate) fn ticks(&self, style: TimeStyle, width: f64) -> Vec<Tick> {
        for interval in tick_intervals(style) {
            let spacing = width * interval as f64 / (self.to - self.from) as f64;
            if spacing < MIN_TICK_SPACING {
                continue;
            }
            let ticks = self.ticks_every(interval, style);
            let fits =
                |tick: &Tick| tick.label.len() as f64 * CHARACTER_WIDTH + MIN_LABEL_GAP <= spacing;
            if ticks.iter().all(fits) {
                return ticks;
            }
        }
        Vec::new()
    }

    /// Returns a tick at each multiple of `interval` microseconds on the axis.
    fn ticks_every(&self, interval: i128, style: TimeStyle) -> Vec<Tick> {
        let first = self.from.div_euclid(interval) + 1;
        let last = self.to.div_euclid(interval);
        (first..=last)
            .filter_map(|multiple| i64::try_from(multiple * interval).ok())
            .map(Timestamp::from_micros)
            .map(|time| Tick {
                time,
                label: style.time(time),
            })
            .collect()
    }
}
