//! Draws a [`Sheet`] as SVG: event time across, processing time up, and a panel for each key.
//!
//! Processing time is the order of the script's steps, each of which gets as many lanes as it needs, so that
//! nothing is drawn over anything else.

use std::collections::BTreeSet;
use std::fmt::Write;

use panewise_sdk::pane::Pane;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::time::Timestamp;

use super::axis::Axis;
use super::canvas::{Canvas, Label, clipped, width_of};
use super::sheet::{Cause, Entry, Line, Sheet};

const MOST_KEYS: usize = 4;
const MOST_STEPS: usize = 300;

const LANE: f64 = 22.0;
const LEFT: f64 = 110.0;
const GUTTER: f64 = 28.0;
const WIDTH: f64 = 800.0;

/// Where the things of one sheet go. Heights are in lanes, from the bottom.
struct Layout<'a> {
    sheet: &'a Sheet,
    axis: Axis,
    keys: Vec<&'a str>,
    /// The lines that are drawn, each with its lane.
    lines: Vec<(&'a Line, usize)>,
    /// The lowest lane of each step that is drawn, and then the number of lanes.
    floors: Vec<usize>,
    /// What was left out.
    omissions: Vec<String>,
    /// Whether the end of the input is drawn.
    ends: bool,
}

impl<'a> Layout<'a> {
    fn new(sheet: &'a Sheet, ends: bool) -> Self {
        let mut keys = Vec::from_iter(BTreeSet::from_iter(
            sheet.lines.iter().map(|line| &*line.key),
        ));
        let steps = sheet.causes.len() + usize::from(ends);
        let excess = [
            (keys.len(), MOST_KEYS, "keys"),
            (steps, MOST_STEPS, "steps"),
        ]
        .into_iter()
        .filter(|(count, most, _)| count > most);
        let omissions = excess
            .map(|(count, most, things)| format!("the first {most} of {count} {things}"))
            .collect();
        keys.resize(keys.len().clamp(1, MOST_KEYS), "");

        let drawn = || {
            sheet
                .lines
                .iter()
                .filter(|line| line.step < MOST_STEPS && keys.contains(&&*line.key))
        };
        let scripted = sheet
            .causes
            .iter()
            .take(MOST_STEPS)
            .filter_map(|cause| match cause.step {
                ScriptStep::Element(_, time) => Some(time),
                _ => None,
            });
        let bounds = drawn().flat_map(|line| [line.entry.window().start, line.entry.window().end]);
        let axis = Axis::covering(scripted.chain(bounds));
        let mut layout = Self {
            sheet,
            axis,
            keys: keys.clone(),
            lines: Vec::new(),
            floors: vec![0],
            omissions,
            ends: ends && steps <= MOST_STEPS,
        };
        for step in 0..steps.min(MOST_STEPS) {
            layout.stack(
                step,
                drawn().filter(|line| line.step == step).take(MOST_STEPS),
            );
        }
        layout
    }

    /// Gives each line of a step the lowest lane above the earlier ones that it would run into.
    fn stack(&mut self, step: usize, lines: impl Iterator<Item = &'a Line>) {
        let is_element = matches!(
            self.sheet.causes.get(step),
            Some(Cause {
                step: ScriptStep::Element(..),
                ..
            })
        );
        let (floor, mut taken) = (self.floors[step], Vec::<(&str, f64, f64, usize)>::new());
        for line in lines {
            let Entry::Pane(pane) = &line.entry else {
                self.lines.push((line, floor));
                continue;
            };
            let ((from, to), label) = self.bar(pane);
            let (from, to) = (
                from.min(label.from),
                to.max(label.from + width_of(&label.text)),
            );
            let under = taken
                .iter()
                .filter(|other| other.0 == line.key && other.1 < to && from < other.2);
            let lane = under
                .map(|other| other.3 + 1)
                .max()
                .unwrap_or(floor + usize::from(is_element));
            taken.push((&line.key, from, to, lane));
            self.lines.push((line, lane));
        }
        self.floors
            .push(taken.iter().map(|other| other.3).fold(floor, usize::max) + 1);
    }

    /// The most characters of a value that are shown, which take under half of a panel.
    fn longest_label(&self) -> usize {
        (self.panel_width() / 2.0 / width_of("x")) as usize - 9
    }

    /// How far a time is from the left of its panel.
    fn x(&self, time: Timestamp) -> f64 {
        (self.panel_width() * self.axis.fraction(time)).round()
    }

    fn bar(&self, pane: &Pane<String>) -> ((f64, f64), Label) {
        let span = (self.x(pane.window.start), self.x(pane.window.end));
        (
            span,
            Label::new(
                format!(
                    "{} {}",
                    clipped(&pane.value, self.longest_label()),
                    pane.timing
                ),
                span,
                self.panel_width(),
            ),
        )
    }

    fn panel_width(&self) -> f64 {
        ((WIDTH - LEFT) / self.keys.len() as f64).max(345.0).round() - GUTTER
    }

    fn steps(&self) -> impl Iterator<Item = (usize, &'a Cause)> {
        self.sheet.causes.iter().take(MOST_STEPS).enumerate()
    }

    /// Draws below the height `top`, and returns the height at which it ends.
    fn draw(&self, top: f64, canvas: &mut Canvas) -> f64 {
        let top = top + if self.keys == [""] { 4.0 } else { LANE };
        let bottom = top + self.floors.last().map_or(0.0, |&lanes| lanes as f64 * LANE) + 4.0;
        let y = |lane: usize| bottom - 2.0 - (lane as f64 + 0.5) * LANE;

        let turned = format!(
            r#"transform="translate(14 {:.0}) rotate(-90)""#,
            (top + bottom) / 2.0
        );
        canvas.put(format_args!(
            r#"<text {turned} text-anchor="middle" class="note">processing time →</text>"#
        ));
        for (step, cause) in self.steps() {
            if let ScriptStep::Clock(time) = cause.step {
                let time = self.sheet.times.time(time);
                canvas.text(
                    (LEFT - 8.0, y(self.floors[step])),
                    "end",
                    "note",
                    &format!("clock {}", time.rsplit(' ').next().unwrap_or(&time)),
                );
            }
        }
        if let Some(&floor) = self
            .floors
            .get(self.sheet.causes.len())
            .filter(|_| self.ends)
        {
            canvas.text((LEFT - 8.0, y(floor)), "end", "note", "end of input");
        }
        for (number, key) in self.keys.iter().enumerate() {
            let left = LEFT + number as f64 * (self.panel_width() + GUTTER);
            let panel = Panel {
                layout: self,
                key,
                left,
                right: left + self.panel_width(),
                top,
                bottom,
            };
            panel.frame(canvas);
            panel.watermark(&y, canvas);
            panel.panes(&y, canvas);
            panel.elements(&y, canvas);
        }
        let omissions = String::from_iter(
            self.omissions
                .iter()
                .map(|omission| format!("; {omission}")),
        );
        canvas.text(
            (LEFT, bottom + 32.0),
            "start",
            "note",
            &format!("event time →{omissions}"),
        );
        bottom + 50.0
    }
}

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
        self.left + self.layout.x(time)
    }

    fn frame(&self, canvas: &mut Canvas) {
        let Self {
            layout,
            left,
            right,
            top,
            bottom,
            ..
        } = *self;
        canvas.path(
            "grid",
            format_args!("M{left} {top}H{right:.0}V{bottom}H{left}Z"),
        );
        if !self.key.is_empty() {
            canvas.text((left, top - 11.0), "start", "head", &clipped(self.key, 40));
        }
        for (tick, label) in layout.axis.ticks(layout.sheet.times, right - left) {
            canvas.path(
                "grid",
                format_args!("M{} {top}V{}", self.x(tick), bottom + 4.0),
            );
            canvas.text((self.x(tick), bottom + 14.0), "middle", "note", &label);
        }
    }

    /// The least of the inputs' watermarks, as stairs with the time that has passed shaded.
    fn watermark(&self, y: &impl Fn(usize) -> f64, canvas: &mut Canvas) {
        let Layout { sheet, floors, .. } = self.layout;
        let inputs = sheet
            .causes
            .iter()
            .filter(|cause| !matches!(cause.step, ScriptStep::Clock(_)));
        let mut watermarks = std::collections::BTreeMap::from_iter(
            inputs.map(|cause| (cause.input, Timestamp::MIN)),
        );
        let mut stairs = format!("M{} {}", self.left, self.bottom);
        let mut climb = |step: usize, time| {
            _ = write!(stairs, "V{}H{}", y(floors[step]) + LANE / 2.0, self.x(time))
        };
        for (step, cause) in self.layout.steps() {
            if let ScriptStep::Watermark(time) = cause.step {
                watermarks
                    .entry(cause.input)
                    .and_modify(|watermark| *watermark = time.max(*watermark));
                climb(
                    step,
                    watermarks
                        .values()
                        .copied()
                        .fold(Timestamp::MAX, Timestamp::min),
                );
            }
        }
        if self.layout.ends {
            climb(sheet.causes.len(), Timestamp::MAX);
        }
        canvas.path(
            "passed",
            format_args!("{stairs}V{}H{}Z", self.top, self.left),
        );
        canvas.path("mark", format_args!("{stairs}V{}", self.top));
    }

    fn lines(&self) -> impl Iterator<Item = &(&Line, usize)> {
        self.layout
            .lines
            .iter()
            .filter(|(line, _)| line.key == self.key)
    }

    fn panes(&self, y: &impl Fn(usize) -> f64, canvas: &mut Canvas) {
        for &(line, lane) in self.lines() {
            let Entry::Pane(pane) = &line.entry else {
                continue;
            };
            let ((from, to), label) = self.layout.bar(pane);
            canvas.bar(
                (self.left + from, self.left + to),
                y(lane),
                pane.timing,
                pane.retraction,
            );
            label.draw(
                self.left,
                y(lane),
                if pane.retraction {
                    "note struck"
                } else {
                    "head"
                },
                canvas,
            );
        }
    }

    /// The elements of this key, and those whose key no pane has.
    fn elements(&self, y: &impl Fn(usize) -> f64, canvas: &mut Canvas) {
        let Layout { sheet, floors, .. } = self.layout;
        let keys = BTreeSet::from_iter(sheet.lines.iter().map(|line| &line.key));
        for (step, cause) in self.layout.steps() {
            let ScriptStep::Element((key, value), time) = &cause.step else {
                continue;
            };
            let label = match key {
                _ if key == self.key => value.clone(),
                _ if keys.contains(key) && !key.is_empty() => continue,
                _ => format!("{key} {value}"),
            };
            let too_late = self
                .lines()
                .any(|(line, _)| line.step == step && matches!(line.entry, Entry::TooLate { .. }));
            let (x, y) = (self.x(*time), y(floors[step]));
            canvas.element((x, y), too_late);
            let label = clipped(label.trim_start(), self.layout.longest_label())
                + if too_late { " too late" } else { "" };
            let span = (x - self.left - 5.0, x - self.left + 5.0);
            Label::new(label, span, self.right - self.left).draw(self.left, y, "", canvas);
        }
    }
}

/// Several sheets in one SVG image, each under its title. See [`Sheet::to_svg`].
pub fn picture<'a>(sheets: impl IntoIterator<Item = (&'a str, &'a Sheet)>) -> String {
    draw(sheets, true)
}

fn draw<'a>(sheets: impl IntoIterator<Item = (&'a str, &'a Sheet)>, ends: bool) -> String {
    let (mut canvas, mut width, mut height) = (Canvas::default(), WIDTH, 38.0);
    canvas.legend((LEFT, 18.0));
    for (title, sheet) in sheets {
        if !title.is_empty() {
            canvas.text((8.0, height + 10.0), "start", "head", &clipped(title, 100));
            height += LANE;
        }
        let layout = Layout::new(sheet, ends);
        width = width.max(LEFT + layout.keys.len() as f64 * (layout.panel_width() + GUTTER));
        height = layout.draw(height, &mut canvas);
    }
    canvas.finish(width, height)
}

impl Sheet {
    /// The picture of the panes, as SVG that follows the viewer's light or dark theme.
    ///
    /// Event time runs across and processing time up, a row for each step of the script. It shows the
    /// elements, the watermark, each pane as a bar over its window, and retractions as dashed bars. It has a
    /// panel for each of the first four keys, and draws the first 300 steps.
    pub fn to_svg(&self) -> String {
        picture([("", self)])
    }

    /// The same for an input that has not ended.
    pub fn to_live_svg(&self) -> String {
        draw([("", self)], false)
    }
}
