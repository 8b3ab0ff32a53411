//! A script and what came of it, as text: what the table and the picture of panes are made from.

use std::fmt;

use panewise_sdk::pane::Pane;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

/// Wider cells do not widen their column.
const WIDEST: usize = 60;

/// A script and its panes. It prints as a table, and [draws](Self::to_svg) as a picture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sheet {
    /// The script.
    pub causes: Vec<Cause>,
    /// What came of it, in order of step.
    pub lines: Vec<Line>,
    /// How times are written.
    pub times: TimeStyle,
}

/// One step of a script.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    /// The name of its input, if the script has several.
    pub input: Option<&'static str>,
    /// The step. An element is its key, which may be empty, and its value.
    pub step: ScriptStep<(String, String)>,
}

/// One line of a transcript.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// The position of its cause. The end of the input comes after the last.
    pub step: usize,
    /// The key, which may be empty.
    pub key: String,
    /// What happened.
    pub entry: Entry,
}

/// What a [`Line`] records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A pane or a retraction.
    Pane(Pane<String>),
    /// An element that came too late for a window.
    TooLate {
        /// Its value.
        value: String,
        /// Its event time.
        time: Timestamp,
        /// The window.
        window: Interval,
    },
}

/// How a [`Sheet`] writes times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeStyle {
    /// As `12:00:30`, after the date unless that is 1970-01-01.
    Clock,
    /// As milliseconds since the epoch, rounded down.
    Millis,
}

impl TimeStyle {
    pub(super) fn time(self, time: Timestamp) -> String {
        let is_finite = Timestamp::MIN < time && time < Timestamp::END;
        if self == Self::Millis && is_finite {
            time.as_millis().to_string()
        } else {
            short_time(time)
        }
    }

    /// Returns a window as text.
    pub fn window(self, window: Interval) -> String {
        if window == Interval::GLOBAL {
            "global".into()
        } else {
            format!("[{}, {})", self.time(window.start), self.time(window.end))
        }
    }
}

impl Entry {
    pub(super) fn window(&self) -> Interval {
        match self {
            Self::Pane(pane) => pane.window,
            Self::TooLate { window, .. } => *window,
        }
    }
}

impl Sheet {
    /// Puts the lines in an order that does not depend on the runner: by step, key and window, with each
    /// retraction before its replacement. It holds if no window fires twice in a step.
    pub fn sort(&mut self) {
        self.lines.sort_by_cached_key(|Line { step, key, entry }| {
            let (rank, value) = match entry {
                Entry::TooLate { value, .. } => (0, value),
                Entry::Pane(pane) => (if pane.retraction { 1 } else { 2 }, &pane.value),
            };
            (
                *step,
                key.clone(),
                entry.window().end,
                rank,
                entry.window().start,
                value.clone(),
            )
        });
    }

    pub(super) fn cause(&self, step: usize) -> String {
        let Some(Cause { input, step }) = self.causes.get(step) else {
            return "end of input".into();
        };
        let what = match step {
            ScriptStep::Element((key, value), time) => {
                format!("{key} {value} at {}", self.times.time(*time))
            }
            ScriptStep::Watermark(time) => format!("watermark {}", self.times.time(*time)),
            ScriptStep::Clock(time) => format!("clock {}", self.times.time(*time)),
        };
        input.map_or_else(String::new, |input| format!("{input}: ")) + what.trim_start()
    }
}

/// One line for each pane. The columns for keys and for pane times appear only where they say something.
impl fmt::Display for Sheet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lines.is_empty() {
            return writeln!(f, "no panes");
        }
        let mut rows = vec![["cause", "key", "window", "time", "pane", "value"].map(String::from)];
        let mut previous = None;
        for Line { step, key, entry } in &self.lines {
            let cause = if previous.replace(step) == Some(step) {
                String::new()
            } else {
                self.cause(*step)
            };
            let (time, pane, value) = match entry {
                Entry::TooLate { value, .. } => {
                    (String::new(), "too late".into(), format!("  {value}"))
                }
                Entry::Pane(pane) => (
                    if pane.time == pane.window.last() {
                        String::new()
                    } else {
                        self.times.time(pane.time)
                    },
                    format!(
                        "#{} {}{}",
                        pane.index,
                        pane.timing,
                        if pane.last { ", last" } else { "" }
                    ),
                    format!("{} {}", if pane.retraction { '-' } else { '+' }, pane.value),
                ),
            };
            rows.push([
                cause,
                key.clone(),
                self.times.window(entry.window()),
                time,
                pane,
                value,
            ]);
        }
        let widths: [Option<usize>; 6] = std::array::from_fn(|column| {
            let widths = rows.iter().map(|row| row[column].chars().count());
            widths
                .clone()
                .skip(1)
                .any(|width| width > 0)
                .then(|| widths.filter(|&width| width <= WIDEST).max().unwrap_or(0))
        });
        rows.iter().try_for_each(|row| {
            let cells = row
                .iter()
                .zip(widths)
                .filter_map(|(cell, width)| Some(format!("{cell:0$}", width?)));
            writeln!(f, "{}", Vec::from_iter(cells).join("  ").trim_end())
        })
    }
}

/// A time of day if it falls on the first day of the epoch, as those of `at` do, and otherwise with its date.
pub fn short_time(time: Timestamp) -> String {
    let text = time.to_string();
    let Some((date, clock)) = text.strip_suffix('Z').and_then(|text| text.split_once('T')) else {
        return text;
    };
    let clock = clock.strip_suffix(":00").unwrap_or(clock);
    if date == "1970-01-01" {
        clock.into()
    } else {
        format!("{date} {clock}")
    }
}
