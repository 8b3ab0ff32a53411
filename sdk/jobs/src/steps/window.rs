//! `window`: a window function, and the settings beside it.

use panewise::Result;
use panewise::prelude::*;
use panewise::window::WindowFn;
use serde::Deserialize;

use crate::length::{BY_CALENDAR, Length, is_by_calendar};
use crate::mistake::mistake;
use crate::rows::{Rows, Windows};
use crate::yaml::{Document, Node};

const NAMES: &[&str] = &[
    "trigger",
    "mode",
    "lateness",
    "allowed_lateness",
    "too_late",
    "timestamp",
    "on_time",
    "closing",
    "timing_dependent",
];

#[derive(Deserialize)]
struct Settings {
    trigger: Option<Trigger>,
    mode: Option<Mode>,
    #[serde(alias = "allowed_lateness")]
    lateness: Option<Length>,
    too_late: Option<TooLate>,
    timestamp: Option<PaneTime>,
    on_time: Option<Emit>,
    closing: Option<Emit>,
    #[serde(default)]
    timing_dependent: bool,
}

fn with<T>(window: Window, setting: Option<T>, set: fn(Window, T) -> Window) -> Window {
    setting.into_iter().fold(window, set)
}

pub(crate) struct Windowing {
    window: Window,
    /// What its window function makes of rows, if it has one.
    windows: Option<Windows>,
}

impl Windowing {
    pub(crate) fn apply(&self, rows: Rows) -> Result<Rows> {
        if self.windows.is_some() && rows.windows == Windows::Overlapping {
            return Err(mistake(
                "it would take each row once for every sliding window that it is in",
            )
            .help("`combine` the rows first, or read a step above that `window` with `from`"));
        }
        let windows = self.windows.unwrap_or(rows.windows);
        Ok(Rows {
            keyed: rows.keyed.window_into(self.window.clone()),
            windows,
            ..rows
        })
    }
}

pub(crate) fn decode(document: &Document, node: &Node) -> Result<Windowing> {
    let (settings, function) = node.split(NAMES);
    let by_length = function
        .split(&["fixed", "sliding", "sessions"])
        .0
        .entries();
    for (_, length) in by_length.iter().flat_map(|(_, options)| options.entries()) {
        if document
            .decode(&length)
            .is_ok_and(|text: String| is_by_calendar(&text))
        {
            return Err(document
                .mistake(length.line, BY_CALENDAR)
                .help("write `calendar: {unit: month, zone: UTC}`, or a number of days"));
        }
    }
    let function =
        document.choice::<Box<dyn WindowFn>>(&function, "window or setting", NAMES, &[])?;
    let windows = function.as_ref().map(|function| match function.grid() {
        Some(grid) if grid.overlap() > 1 => Windows::Overlapping,
        _ => Windows::Plain,
    });
    let mut window = match function {
        Some(function) => function.into(),
        None if settings.entries().is_empty() => {
            return Err(document
                .mistake(node.line, "the window is missing")
                .help("write `window: {fixed: {size: 1h}}`, for example"));
        }
        None => Window::inherited(),
    };
    let Settings {
        trigger,
        mode,
        lateness,
        too_late,
        timestamp,
        on_time,
        closing,
        timing_dependent,
    } = document.decode(&settings)?;
    window = with(window, trigger, Window::trigger);
    window = with(window, mode, Window::mode);
    window = with(
        window,
        lateness.map(|Length(lateness)| lateness),
        Window::allowed_lateness,
    );
    window = with(window, too_late, Window::too_late);
    window = with(window, timestamp, Window::pane_time);
    window = with(window, on_time, Window::on_time_pane);
    window = with(window, closing, Window::closing_pane);
    window = if timing_dependent {
        window.timing_dependent()
    } else {
        window
    };
    Ok(Windowing { window, windows })
}
