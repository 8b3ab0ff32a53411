//! Decides where the parts of a [`Sheet`] go in its picture.
//!
//! A sheet lists the *steps* of a pipeline's scripted input (elements, watermarks and advances of
//! processing time) as its `causes`. The sheet's *lines* are the panes and too-late elements (those
//! whose window had expired) that each step caused. The picture has a *panel* for each key, in
//! which event time runs from left to right. The steps of the script run upwards. Each step gets as
//! many *lanes* (rows of equal height) as it needs for its panes not to overlap. Lanes are numbered
//! from the bottom.

use std::collections::BTreeSet;

use panewise_sdk::pane::Pane;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::time::Timestamp;

use crate::axis::Axis;
use crate::canvas::{CHARACTER_WIDTH, Label, Span, clipped};
use crate::sheet::{Cause, Entry, Line, Sheet};

/// The greatest number of keys that are drawn.
const MAX_KEYS: usize = 4;
/// The greatest number of script steps that are drawn.
const MAX_STEPS: usize = 300;
/// The greatest number of panes and too-late elements that are drawn for one step.
const MAX_LINES_PER_STEP: usize = 300;

/// The space to the left of the first panel, in pixels.
pub(crate) const LEFT_MARGIN: f64 = 110.0;
/// The space to the right of each panel, in pixels.
const PANEL_GAP: f64 = 28.0;
/// The least width of a picture, in pixels.
pub(crate) const MIN_PICTURE_WIDTH: f64 = 800.0;
/// The least width of a panel together with its gap, in pixels.
const MIN_PANEL_SPACING: f64 = 345.0;

/// The positions of the parts of one sheet.
pub(crate) struct Layout<'a> {
    pub(crate) sheet: &'a Sheet,
    pub(crate) axis: Axis,
    /// The key of each panel. A sheet without lines has one panel, whose key is the empty string.
    pub(crate) keys: Vec<&'a str>,
    /// The lines that are drawn.
    pub(crate) lines: Vec<PlacedLine<'a>>,
    /// The lowest lane of each step that is drawn, followed by the total number of lanes.
    pub(crate) first_lanes: Vec<usize>,
    /// Notes on the limits that the sheet exceeds, such as "the first 4 of 9 keys".
    pub(crate) truncation_notes: Vec<String>,
    /// Whether the end of the input is drawn, as a step after the script's last step.
    pub(crate) shows_end: bool,
}

/// A line of the sheet, and the lane in which it is drawn.
pub(crate) struct PlacedLine<'a> {
    pub(crate) line: &'a Line,
    pub(crate) lane: usize,
}

/// The space that a pane's bar and label take up.
struct OccupiedSpace<'a> {
    key: &'a str,
    span: Span,
    lane: usize,
}

impl<'a> Layout<'a> {
    pub(crate) fn new(sheet: &'a Sheet, has_input_ended: bool) -> Self {
        let all_keys: BTreeSet<&str> = sheet.lines.iter().map(|line| &*line.key).collect();
        let mut step_count = sheet.causes.len();
        if has_input_ended {
            step_count += 1;
        }
        let mut truncation_notes = Vec::new();
        if all_keys.len() > MAX_KEYS {
            truncation_notes.push(format!("the first {MAX_KEYS} of {} keys", all_keys.len()));
        }
        if step_count > MAX_STEPS {
            truncation_notes.push(format!("the first {MAX_STEPS} of {step_count} steps"));
        }
        let mut keys: Vec<_> = all_keys.into_iter().take(MAX_KEYS).collect();
        if keys.is_empty() {
            keys.push("");
        }

        let drawn_lines: Vec<&Line> = sheet
            .lines
            .iter()
            .filter(|line| line.step < MAX_STEPS && keys.contains(&line.key.as_str()))
            .collect();
        let element_times =
            sheet
                .causes
                .iter()
                .take(MAX_STEPS)
                .filter_map(|cause| match cause.step {
                    ScriptStep::Element(_, time) => Some(time),
                    _ => None,
                });
        let window_bounds = drawn_lines
            .iter()
            .flat_map(|line| [line.entry.window().start, line.entry.window().end]);

        let mut layout = Self {
            sheet,
            axis: Axis::covering(element_times.chain(window_bounds)),
            keys,
            lines: Vec::new(),
            first_lanes: vec![0],
            truncation_notes,
            shows_end: has_input_ended && step_count <= MAX_STEPS,
        };
        for step in 0..step_count.min(MAX_STEPS) {
            let lines = drawn_lines.iter().copied().filter(|line| line.step == step);
            layout.assign_lanes(step, lines.take(MAX_LINES_PER_STEP));
        }
        layout
    }

    /// Assigns lanes to the lines of one step. Each pane gets the lowest lane that is above all the
    /// earlier panes that it would overlap.
    fn assign_lanes(&mut self, step: usize, lines: impl Iterator<Item = &'a Line>) {
        let first_lane = self.first_lanes[step];
        let is_element = self
            .sheet
            .causes
            .get(step)
            .is_some_and(|cause| matches!(cause.step, ScriptStep::Element(..)));
        // An element is drawn in the first lane of its step, below the panes that it caused.
        let first_pane_lane = if is_element {
            first_lane + 1
        } else {
            first_lane
        };

        let mut occupied = Vec::<OccupiedSpace<'_>>::new();
        for line in lines {
            // Any other entry is a too-late element, which is drawn in the step's first lane.
            let Entry::Pane(pane) = &line.entry else {
                self.lines.push(PlacedLine {
                    line,
                    lane: first_lane,
                });
                continue;
            };
            let span = self.pane_label(pane).span_with(self.pane_span(pane));
            let lane = occupied
                .iter()
                .filter(|other| other.key == line.key && other.span.overlaps(span))
                .map(|other| other.lane + 1)
                .max()
                .unwrap_or(first_pane_lane);
            occupied.push(OccupiedSpace {
                key: &line.key,
                span,
                lane,
            });
            self.lines.push(PlacedLine { line, lane });
        }
        let last_lane = occupied
            .iter()
            .map(|space| space.lane)
            .fold(first_lane, usize::max);
        self.first_lanes.push(last_lane + 1);
    }

    pub(crate) fn lane_count(&self) -> usize {
        self.first_lanes.last().copied().unwrap_or(0)
    }

    /// Returns how many characters of a value are shown. With the timing that follows the value,
    /// a label takes less than half of a panel.
    pub(crate) fn max_value_chars(&self) -> usize {
        // Nine characters are left for the timing, such as " on time".
        (self.panel_width() / 2.0 / CHARACTER_WIDTH) as usize - 9
    }

    /// Returns the distance from a panel's left edge to a time.
    pub(crate) fn x_in_panel(&self, time: Timestamp) -> f64 {
        (self.panel_width() * self.axis.fraction(time)).round()
    }

    /// Returns the span of a pane's window within its panel.
    pub(crate) fn pane_span(&self, pane: &Pane<String>) -> Span {
        Span {
            left: self.x_in_panel(pane.window.start),
            right: self.x_in_panel(pane.window.end),
        }
    }

    pub(crate) fn pane_label(&self, pane: &Pane<String>) -> Label {
        let value = clipped(&pane.value, self.max_value_chars());
        let text = format!("{value} {}", pane.timing);
        Label::new(text, self.pane_span(pane), self.panel_width())
    }

    pub(crate) fn panel_width(&self) -> f64 {
        let even_spacing = (MIN_PICTURE_WIDTH - LEFT_MARGIN) / self.keys.len() as f64;
        even_spacing.max(MIN_PANEL_SPACING).round() - PANEL_GAP
    }

    /// Returns the distance from the picture's left edge to the panel at `index`.
    pub(crate) fn panel_left(&self, index: usize) -> f64 {
        LEFT_MARGIN + index as f64 * (self.panel_width() + PANEL_GAP)
    }

    /// Returns the width of all panels, with the margin and the gaps.
    pub(crate) fn total_width(&self) -> f64 {
        self.panel_left(self.keys.len())
    }

    /// Returns the script steps that are drawn, each with its index.
    pub(crate) fn drawn_steps(&self) -> impl Iterator<Item = (usize, &'a Cause)> {
        self.sheet.causes.iter().take(MAX_STEPS).enumerate()
    }
}
