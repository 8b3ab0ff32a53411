//! [`Sheet`], the data from which the table and the picture of panes are made.
//!
//! A *script* is a pipeline's input as a list of *steps*. Each step is an element, a watermark or
//! an advance of processing time. A sheet lists the steps, and the panes that each step caused.
//!
//! A *retraction* is a flagged copy of an earlier pane, which cancels that pane. An element is *too
//! late* if its window had expired. `ScriptStep::Clock` is an advance of processing time.

use std::fmt;

use panewise_sdk::pane::Pane;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

/// The greatest width of a table's column. A wider cell overflows, and does not widen its column.
const MAX_COLUMN_WIDTH: usize = 60;
const HEADINGS: [&str; 6] = ["cause", "key", "window", "time", "pane", "value"];

/// The cells of one row of the table.
type Row = [String; HEADINGS.len()];

/// A script and the panes that it caused, with keys and values as text. A sheet prints as a table,
/// and [`to_svg`](Self::to_svg) draws it as a picture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sheet {
    /// The steps of the script.
    pub causes: Vec<Cause>,
    /// The panes and the too-late elements, ordered by the step that caused them.
    pub lines: Vec<Line>,
    /// The format of times.
    pub times: TimeStyle,
}

/// One step of a script, which may cause panes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    /// The name of the input that the step belongs to, if the script has several inputs.
    pub input: Option<&'static str>,
    /// The step. An element is a pair of its key and its value. The key is the empty string if the
    /// element has none.
    pub step: ScriptStep<(String, String)>,
}

/// One row of the table, holding a pane or a too-late element.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// The index of the line's cause in [`Sheet::causes`]. The index after the last cause means
    /// the end of the input.
    pub step: usize,
    /// The key, or the empty string if the value has no key.
    pub key: String,
    /// The pane or the too-late element.
    pub entry: Entry,
}

/// The content of a [`Line`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A pane or a retraction.
    Pane(Pane<String>),
    /// An element that came too late for a window.
    TooLate {
        /// The element's value.
        value: String,
        /// The element's event time.
        time: Timestamp,
        /// The window that had expired.
        window: Interval,
    },
}

/// The format in which a [`Sheet`] writes times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeStyle {
    /// A time of day such as `12:00:30`, preceded by the date unless the date is 1970-01-01.
    Clock,
    /// Milliseconds since the epoch, rounded down.
    Millis,
}

impl TimeStyle {
    /// Returns a time as text.
    pub(crate) fn time(self, time: Timestamp) -> String {
        if self == Self::Millis && is_finite(time) {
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
    pub(crate) fn window(&self) -> Interval {
        match self {
            Self::Pane(pane) => pane.window,
            Self::TooLate { window, .. } => *window,
        }
    }
}

impl Sheet {
    /// Sorts the lines into an order that does not depend on the runner: by step, key and window,
    /// with each retraction before its replacement. The order is right only if no window fires
    /// twice in one step.
    pub fn sort(&mut self) {
        self.lines.sort_by_cached_key(|Line { step, key, entry }| {
            let (rank, value) = match entry {
                Entry::TooLate { value, .. } => (0, value),
                Entry::Pane(pane) if pane.retraction => (1, &pane.value),
                Entry::Pane(pane) => (2, &pane.value),
            };
            let window = entry.window();
            (
                *step,
                key.clone(),
                window.end,
                rank,
                window.start,
                value.clone(),
            )
        });
    }

    /// Describes the script step at `index`, for the table's column "cause".
    fn cause_text(&self, index: usize) -> String {
        let Some(Cause { input, step }) = self.causes.get(index) else {
            return "end of input".into();
        };
        let text = match step {
            ScriptStep::Element((key, value), time) => {
                format!("{key} {value} at {}", self.times.time(*time))
            }
            ScriptStep::Watermark(time) => format!("watermark {}", self.times.time(*time)),
            ScriptStep::Clock(time) => format!("clock {}", self.times.time(*time)),
        };
        let text = text.trim_start();
        match input {
            Some(input) => format!("{input}: {text}"),
            None => text.into(),
        }
    }

    /// Returns the cells of a line's row, in the order of [`HEADINGS`].
    fn row(&self, line: &Line, cause: String) -> Row {
        let key = line.key.clone();
        let window = self.times.window(line.entry.window());
        match &line.entry {
            Entry::TooLate { value, .. } => [
                cause,
                key,
                window,
                String::new(),
                "too late".into(),
                format!("  {value}"),
            ],
            Entry::Pane(pane) => {
                // A pane's time is shown only if it is not the default, the end of its window.
                let time = if pane.time == pane.window.last() {
                    String::new()
                } else {
                    self.times.time(pane.time)
                };
                // `last` marks a pane that fired because its window expired.
                let last = if pane.last { ", last" } else { "" };
                let pane_info = format!("#{} {}{last}", pane.index, pane.timing);
                let sign = if pane.retraction { '-' } else { '+' };
                [
                    cause,
                    key,
                    window,
                    time,
                    pane_info,
                    format!("{sign} {}", pane.value),
                ]
            }
        }
    }
}

/// Returns the width of a column, or `None` if the column is empty below its heading.
fn column_width(rows: &[Row], column: usize) -> Option<usize> {
    if rows[1..].iter().all(|row| row[column].is_empty()) {
        return None;
    }
    let widths = rows.iter().map(|row| row[column].chars().count());
    Some(
        widths
            .filter(|&width| width <= MAX_COLUMN_WIDTH)
            .max()
            .unwrap_or(0),
    )
}

/// Writes the table, with one row for each line. Empty columns are left out.
impl fmt::Display for Sheet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lines.is_empty() {
            return writeln!(f, "no panes");
        }
        let mut rows = vec![HEADINGS.map(String::from)];
        let mut previous_step = None;
        for line in &self.lines {
            // Only the first row of each step shows the cause.
            let cause = if previous_step == Some(line.step) {
                String::new()
            } else {
                self.cause_text(line.step)
            };
            previous_step = Some(line.step);
            rows.push(self.row(line, cause));
        }

        let widths: Vec<_> = (0..HEADINGS.len())
            .map(|column| column_width(&rows, column))
            .collect();
        for row in &rows {
            let mut cells = Vec::new();
            for (cell, &width) in row.iter().zip(&widths) {
                if let Some(width) = width {
                    cells.push(format!("{cell:width$}"));
                }
            }
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// Returns whether a time lies strictly between the start and the end of time.
pub(crate) fn is_finite(time: Timestamp) -> bool {
    Timestamp::MIN < time && time < Timestamp::END
}

/// Formats a time as `12:00` or `12:00:30`, preceded by its date unless the date is 1970-01-01.
/// Tests write times as `at("12:00")`, which means that time of day on 1970-01-01.
pub fn short_time(time: Timestamp) -> String {
    let text = time.to_string();
    let Some((date, time_of_day)) = text.strip_suffix('Z').and_then(|text| text.split_once('T'))
    else {
        return text;
    };
    let time_of_day = time_of_day.strip_suffix(":00").unwrap_or(time_of_day);
    if date == "1970-01-01" {
        time_of_day.into()
    } else {
        format!("{date} {time_of_day}")
    }
}
