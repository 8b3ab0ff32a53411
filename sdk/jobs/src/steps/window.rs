//! The `window` step of a job file (a pipeline written in YAML). The step's YAML map has at most
//! one window function, such as `fixed`, together with settings such as `trigger` and `mode`.
//! Whatever the map leaves out is inherited from the input.

use panewise::Result;
use panewise::prelude::*;
use panewise::time::Zone;
use panewise::window::WindowFn;
use serde::Deserialize;

use crate::duration::{FixedDuration, NO_FIXED_SIZE, has_calendar_unit};
use crate::errors::invalid_job;
use crate::rows::{Rows, WindowStatus};
use crate::yaml::{Document, Node};

/// The options of a `window` step, apart from the window function.
#[derive(Deserialize)]
struct WindowSettings {
    trigger: Option<Trigger>,
    /// The accumulation mode.
    mode: Option<Mode>,
    #[serde(alias = "allowed_lateness")]
    lateness: Option<FixedDuration>,
    /// Whether a row that is later than `lateness` allows is dropped or fails the job.
    too_late: Option<TooLate>,
    /// The event time that each pane gets, like Beam's `TimestampCombiner`.
    timestamp: Option<PaneTime>,
    /// Whether the on-time firing emits a pane even if no row has arrived since the last pane.
    on_time: Option<Emit>,
    /// Whether the firing at the window's expiry emits a pane even if no row has arrived since the
    /// last pane.
    closing: Option<Emit>,
    /// Whether to accept that the results of the next grouping may depend on when an earlier
    /// grouping fired. Such a job otherwise fails validation.
    #[serde(default)]
    timing_dependent: bool,
}

impl WindowSettings {
    /// The YAML keys of the struct's fields.
    const KEYS: &[&str] = &[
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

    /// Returns `window` with each setting that is given.
    fn apply_to(self, mut window: Window) -> Window {
        if let Some(trigger) = self.trigger {
            window = window.trigger(trigger);
        }
        if let Some(mode) = self.mode {
            window = window.mode(mode);
        }
        if let Some(FixedDuration(lateness)) = self.lateness {
            window = window.allowed_lateness(lateness);
        }
        if let Some(too_late) = self.too_late {
            window = window.too_late(too_late);
        }
        if let Some(pane_time) = self.timestamp {
            window = window.pane_time(pane_time);
        }
        if let Some(emit) = self.on_time {
            window = window.on_time_pane(emit);
        }
        if let Some(emit) = self.closing {
            window = window.closing_pane(emit);
        }
        if self.timing_dependent {
            window = window.timing_dependent();
        }
        window
    }
}

/// A decoded `window` step.
pub(crate) struct WindowStep {
    window: Window,
    /// Whether the step's window function puts each row in one window or in several, or `None` if
    /// the step has no window function.
    new_status: Option<WindowStatus>,
    /// The time zone of a calendar window.
    zone: Option<Zone>,
}

impl WindowStep {
    /// Decodes the value of the step's key `window`.
    pub(crate) fn decode(document: &Document, node: &Node) -> Result<Self> {
        let settings_node = node.only(WindowSettings::KEYS);
        let function_node = node.without(WindowSettings::KEYS);
        check_no_calendar_units(document, &function_node)?;
        // The remaining key is the name under which a window function is registered.
        let function: Option<Box<dyn WindowFn>> = document.decode_registered(
            &function_node,
            "window or setting",
            WindowSettings::KEYS,
            &[],
        )?;
        // A *grid* describes fixed or sliding windows. `windows_per_element` is the largest number
        // of windows that contain one instant.
        let new_status = function.as_ref().map(|function| match function.grid() {
            Some(grid) if grid.windows_per_element() > 1 => WindowStatus::Overlapping,
            _ => WindowStatus::Normal,
        });
        let window = match function {
            Some(function) => function.into(),
            None if settings_node.entries().is_empty() => {
                return Err(document
                    .error_at(node.line, "the window is missing")
                    .help("write `window: {fixed: {size: 1h}}`, for example"));
            }
            None => Window::inherited(),
        };
        let settings: WindowSettings = document.decode(&settings_node)?;
        Ok(Self {
            window: settings.apply_to(window),
            new_status,
            zone: function_node
                .get("calendar")
                .and_then(|calendar| calendar.get("zone"))
                .and_then(|zone| document.decode(&zone).ok()),
        })
    }

    /// Applies the window function and the settings to `rows`.
    pub(crate) fn apply(&self, rows: Rows) -> Result<Rows> {
        if self.new_status.is_some() && rows.window_status == WindowStatus::Overlapping {
            let cause =
                "this step would take each row once for every sliding window that the row is in";
            let help = "`combine` the rows first, or use `from` to read a step above the sliding \
                        `window`";
            return Err(invalid_job(cause).help(help));
        }
        Ok(Rows {
            table: rows.table.window_into(self.window.clone()),
            window_zone: if self.new_status.is_some() {
                self.zone
            } else {
                rows.window_zone
            },
            // A later `join` may broadcast only rows that have not been windowed since they were
            // read.
            plain_input: None,
            window_status: self.new_status.unwrap_or(rows.window_status),
            ..rows
        })
    }
}

/// Fails if a window function that takes fixed durations is given one in months or years.
fn check_no_calendar_units(document: &Document, function_node: &Node) -> Result<()> {
    for function in function_node
        .only(&["fixed", "sliding", "sessions"])
        .entries()
    {
        for option in function.value.entries() {
            let text: Result<String> = document.decode(&option.value);
            if text.is_ok_and(|text| has_calendar_unit(&text)) {
                return Err(document
                    .error_at(option.value.line, NO_FIXED_SIZE)
                    .help("write `calendar: {unit: month, zone: UTC}`, or a number of days"));
            }
        }
    }
    Ok(())
}
