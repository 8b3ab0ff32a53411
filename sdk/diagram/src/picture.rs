//! Draws a [`Sheet`] as SVG, with a panel for each key.
//!
//! Event time runs from left to right. Processing time, which is the order of the script's steps,
//! runs upwards. Each step is drawn in one or more *lanes* (rows), which the [`Layout`] assigns.
//!
//! A sheet lists the *steps* of a pipeline's scripted input (elements, watermarks and advances of
//! processing time) as its `causes`. The sheet's *lines* are the panes and too-late elements (those
//! whose window had expired) that each step caused. Strings such as `head`, `note` and `mark` are
//! CSS classes, which `canvas` defines.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use panewise_sdk::source::ScriptStep;
use panewise_sdk::time::Timestamp;

use crate::axis::Tick;
use crate::canvas::{Canvas, Label, Span, clipped};
use crate::layout::{LEFT_MARGIN, Layout, MIN_PICTURE_WIDTH, PlacedLine};
use crate::sheet::{Entry, Sheet};

/// The height of a lane, and of a heading, in pixels.
const LANE_HEIGHT: f64 = 22.0;
/// The height of the legend at the top of a picture, in pixels.
const LEGEND_HEIGHT: f64 = 38.0;
const MAX_KEY_CHARS: usize = 40;
const MAX_TITLE_CHARS: usize = 100;

/// Draws several sheets in one SVG image, each under its title. See [`Sheet::to_svg`].
pub fn picture<'a>(sheets: impl IntoIterator<Item = (&'a str, &'a Sheet)>) -> String {
    draw_sheets(sheets, true)
}

impl Sheet {
    /// Returns the picture of the panes, as SVG that follows the viewer's light or dark theme.
    ///
    /// Event time runs from left to right, and processing time upwards, with a row for each step of
    /// the script. The picture shows the elements, the watermark, each pane as a bar over its
    /// window, and retractions (which cancel earlier panes) as dashed bars. It has a panel for each
    /// of the first four keys, and shows the first 300 steps.
    pub fn to_svg(&self) -> String {
        picture([("", self)])
    }

    /// Returns the same picture as [`to_svg`](Self::to_svg), for an input that has not ended.
    pub fn to_live_svg(&self) -> String {
        draw_sheets([("", self)], false)
    }
}

/// Draws the legend, and then each sheet under its title. If `has_input_ended`, each sheet gets a
/// last row for the end of the input.
fn draw_sheets<'a>(
    sheets: impl IntoIterator<Item = (&'a str, &'a Sheet)>,
    has_input_ended: bool,
) -> String {
    let mut canvas = Canvas::default();
    let mut width = MIN_PICTURE_WIDTH;
    let mut height = LEGEND_HEIGHT;
    canvas.legend(LEFT_MARGIN, 18.0);
    for (title, sheet) in sheets {
        if !title.is_empty() {
            canvas.text(
                8.0,
                height + 10.0,
                "start",
                "head",
                &clipped(title, MAX_TITLE_CHARS),
            );
            height += LANE_HEIGHT;
        }
        let layout = Layout::new(sheet, has_input_ended);
        width = width.max(layout.total_width());
        height = draw_sheet(&layout, height, &mut canvas);
    }
    canvas.finish(width, height)
}

/// Draws one sheet below `sheet_top`, and returns the y coordinate at which the drawing ends.
fn draw_sheet(layout: &Layout<'_>, sheet_top: f64, canvas: &mut Canvas) -> f64 {
    // A single panel with the empty string as its key shows values without keys, and has no
    // heading.
    let heading_height = if layout.keys == [""] {
        4.0
    } else {
        LANE_HEIGHT
    };
    let top = sheet_top + heading_height;
    let bottom = top + layout.lane_count() as f64 * LANE_HEIGHT + 4.0;

    draw_processing_time_axis(layout, top, bottom, canvas);
    for (index, key) in layout.keys.iter().enumerate() {
        let left = layout.panel_left(index);
        let right = left + layout.panel_width();
        let panel = Panel {
            layout,
            key,
            left,
            right,
            top,
            bottom,
        };
        panel.draw_grid(canvas);
        panel.draw_watermark(canvas);
        panel.draw_panes(canvas);
        panel.draw_elements(canvas);
    }

    let mut caption = String::from("event time →");
    for note in &layout.truncation_notes {
        caption += &format!("; {note}");
    }
    canvas.text(LEFT_MARGIN, bottom + 32.0, "start", "note", &caption);
    bottom + 50.0
}

/// Draws the title of the vertical axis, and labels the advances of processing time and the end of
/// the input.
fn draw_processing_time_axis(layout: &Layout<'_>, top: f64, bottom: f64, canvas: &mut Canvas) {
    let middle = (top + bottom) / 2.0;
    let rotation = format!(r#"transform="translate(14 {middle:.0}) rotate(-90)""#);
    canvas.push_markup(format_args!(
        r#"<text {rotation} text-anchor="middle" class="note">processing time →</text>"#
    ));

    let mut label_step = |step: usize, text: &str| {
        let y = lane_centre(bottom, layout.first_lanes[step]);
        canvas.text(LEFT_MARGIN - 8.0, y, "end", "note", text);
    };
    for (step, cause) in layout.drawn_steps() {
        // `Clock` is an advance of processing time. `times` is the sheet's format for times.
        if let ScriptStep::Clock(time) = cause.step {
            let time = layout.sheet.times.time(time);
            let without_date = time.rsplit(' ').next().unwrap_or(&time);
            label_step(step, &format!("clock {without_date}"));
        }
    }
    if layout.shows_end {
        label_step(layout.sheet.causes.len(), "end of input");
    }
}

/// Returns the y coordinate of the middle of a lane, in a panel whose lower edge is at `bottom`.
fn lane_centre(bottom: f64, lane: usize) -> f64 {
    bottom - 2.0 - (lane as f64 + 0.5) * LANE_HEIGHT
}

/// The rectangle in which one key is drawn.
struct Panel<'a> {
    layout: &'a Layout<'a>,
    key: &'a str,
    left: f64,
    right: f64,
    top: f64,
    bottom: f64,
}

impl Panel<'_> {
    fn x(&self, time: Timestamp) -> f64 {
        self.left + self.layout.x_in_panel(time)
    }

    /// Returns the y coordinate of the middle of a script step's first lane.
    fn step_y(&self, step: usize) -> f64 {
        lane_centre(self.bottom, self.layout.first_lanes[step])
    }

    /// Returns the lines of this panel's key.
    fn lines(&self) -> impl Iterator<Item = &PlacedLine<'_>> {
        self.layout
            .lines
            .iter()
            .filter(|placed| placed.line.key == self.key)
    }

    /// Draws the panel's border, its heading and the ticks of event time.
    fn draw_grid(&self, canvas: &mut Canvas) {
        let Self {
            layout,
            key,
            left,
            right,
            top,
            bottom,
        } = *self;
        canvas.path(
            "grid",
            format_args!("M{left} {top}H{right:.0}V{bottom}H{left}Z"),
        );
        if !key.is_empty() {
            canvas.text(
                left,
                top - 11.0,
                "start",
                "head",
                &clipped(key, MAX_KEY_CHARS),
            );
        }
        for Tick { time, label } in layout.axis.ticks(layout.sheet.times, right - left) {
            let x = self.x(time);
            canvas.path("grid", format_args!("M{x} {top}V{}", bottom + 4.0));
            canvas.text(x, bottom + 14.0, "middle", "note", &label);
        }
    }

    /// Draws the lowest of the inputs' watermarks as a staircase, and shades the event time that
    /// the watermark has passed.
    fn draw_watermark(&self, canvas: &mut Canvas) {
        let causes = &self.layout.sheet.causes;
        let mut input_watermarks: BTreeMap<_, _> = causes
            .iter()
            .filter(|cause| !matches!(cause.step, ScriptStep::Clock(_)))
            .map(|cause| (cause.input, Timestamp::MIN))
            .collect();
        let mut staircase = format!("M{} {}", self.left, self.bottom);
        let mut add_stair = |step: usize, watermark: Timestamp| {
            let y = self.step_y(step) + LANE_HEIGHT / 2.0;
            _ = write!(staircase, "V{y}H{}", self.x(watermark));
        };
        for (step, cause) in self.layout.drawn_steps() {
            if let ScriptStep::Watermark(time) = cause.step {
                if let Some(watermark) = input_watermarks.get_mut(&cause.input) {
                    *watermark = time.max(*watermark);
                }
                let lowest = input_watermarks
                    .values()
                    .copied()
                    .fold(Timestamp::MAX, Timestamp::min);
                add_stair(step, lowest);
            }
        }
        if self.layout.shows_end {
            add_stair(causes.len(), Timestamp::MAX);
        }
        canvas.path(
            "passed",
            format_args!("{staircase}V{}H{}Z", self.top, self.left),
        );
        canvas.path("mark", format_args!("{staircase}V{}", self.top));
    }

    fn draw_panes(&self, canvas: &mut Canvas) {
        for &PlacedLine { line, lane } in self.lines() {
            let Entry::Pane(pane) = &line.entry else {
                continue;
            };
            let y = lane_centre(self.bottom, lane);
            let span = Span {
                left: self.x(pane.window.start),
                right: self.x(pane.window.end),
            };
            canvas.bar(span, y, pane.timing, pane.retraction);
            let class = if pane.retraction {
                "note struck"
            } else {
                "head"
            };
            self.layout
                .pane_label(pane)
                .draw(self.left, y, class, canvas);
        }
    }

    /// Draws the elements of this panel's key. An element without a key, or with a key that has no
    /// lines, is drawn in every panel.
    fn draw_elements(&self, canvas: &mut Canvas) {
        let layout = self.layout;
        let keys_with_lines: BTreeSet<_> =
            layout.sheet.lines.iter().map(|line| &line.key).collect();
        for (step, cause) in layout.drawn_steps() {
            let ScriptStep::Element((key, value), time) = &cause.step else {
                continue;
            };
            let text = if key == self.key {
                value.clone()
            } else if key.is_empty() || !keys_with_lines.contains(key) {
                format!("{key} {value}")
            } else {
                continue;
            };
            let is_too_late = self.lines().any(|placed| {
                placed.line.step == step && matches!(placed.line.entry, Entry::TooLate { .. })
            });
            let y = self.step_y(step);
            canvas.element(self.x(*time), y, is_too_late);

            let mut text = clipped(text.trim_start(), layout.max_value_chars());
            if is_too_late {
                text += " too late";
            }
            let centre = layout.x_in_panel(*time);
            let span = Span {
                left: centre - 5.0,
                right: centre + 5.0,
            };
            Label::new(text, span, layout.panel_width()).draw(self.left, y, "", canvas);
        }
    }
}
