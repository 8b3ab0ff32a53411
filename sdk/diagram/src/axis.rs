//! The event-time axis of a picture: its range, and round times to label.

use panewise_sdk::time::Timestamp;

use super::sheet::TimeStyle;

const SECOND: i128 = 1_000_000;
/// The steps between ticks from a second to a day. Outside that range they are 1, 2 and 5 times a power of ten.
const CLOCK_STEPS: [i128; 16] = [
    1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 21_600, 43_200,
];

/// A range of microseconds, wide enough for any two timestamps.
pub(super) struct Axis {
    from: i128,
    to: i128,
}

fn decimal_steps(unit: i128) -> impl Iterator<Item = i128> {
    (0..20).flat_map(move |power| [1, 2, 5].map(|digit| unit * digit * 10_i128.pow(power)))
}

impl Axis {
    /// The range of the finite ones among `times`, with a margin.
    pub(super) fn covering(times: impl Iterator<Item = Timestamp>) -> Self {
        let finite = times
            .filter(|&time| Timestamp::MIN < time && time < Timestamp::END)
            .map(|time| i128::from(time.as_micros()));
        let (from, to) = finite
            .fold(None, |range: Option<(i128, i128)>, time| {
                Some(range.map_or((time, time), |(from, to)| (from.min(time), to.max(time))))
            })
            .unwrap_or_default();
        let margin = if from == to {
            SECOND
        } else {
            (to - from) / 16 + 1
        };
        Self {
            from: from - margin,
            to: to + margin,
        }
    }

    /// How far along a time lies, from 0 to 1.
    pub(super) fn fraction(&self, time: Timestamp) -> f64 {
        ((i128::from(time.as_micros()) - self.from) as f64 / (self.to - self.from) as f64)
            .clamp(0.0, 1.0)
    }

    /// As many round times as have room for their labels in `pixels`.
    pub(super) fn ticks(&self, style: TimeStyle, pixels: f64) -> Vec<(Timestamp, String)> {
        let steps: Vec<i128> = match style {
            TimeStyle::Millis => decimal_steps(1000).collect(),
            TimeStyle::Clock => {
                let fractions = decimal_steps(1).take_while(|&step| step < SECOND);
                fractions
                    .chain(CLOCK_STEPS.map(|step| step * SECOND))
                    .chain(decimal_steps(86_400 * SECOND))
                    .collect()
            }
        };
        let ticks_at = |step: i128| {
            let micros = (self.from.div_euclid(step) + 1..=self.to.div_euclid(step))
                .filter_map(|nth| i64::try_from(nth * step).ok());
            Vec::from_iter(
                micros
                    .map(Timestamp::from_micros)
                    .map(|time| (time, style.time(time))),
            )
        };
        let room = |step: i128| pixels * step as f64 / (self.to - self.from) as f64;
        let mut candidates = steps
            .into_iter()
            .filter(|&step| room(step) >= 48.0)
            .map(|step| (room(step), ticks_at(step)));
        let fitting = candidates.find(|(room, ticks)| {
            ticks
                .iter()
                .all(|(_, label)| label.len() as f64 * 7.0 + 14.0 <= *room)
        });
        fitting.map(|(_, ticks)| ticks).unwrap_or_default()
    }
}
