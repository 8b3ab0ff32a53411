//! Draws a [`Sheet`] as SVG: event time across, processing time up, and a panel for each key.
//!
//! Processing time is the order of the script's steps, each of which gets as many lanes as it needs, so that
//! nothing is drawn over anything else. Colour only repeats what a word or a shape says already.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};

use panewise_sdk::pane::Timing;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::time::Timestamp;

use super::axis::Axis;
use super::sheet::{Cause, Entry, Line, Sheet};

const MOST_KEYS: usize = 4;
const MOST_STEPS: usize = 300;

const LANE: f64 = 22.0;
const LEFT: f64 = 110.0;
const GUTTER: f64 = 28.0;
const WIDTH: f64 = 800.0;
/// A generous width for one character.
const LETTER: f64 = 7.0;

/// The fills are from Okabe and Ito's palette for colour-blind readers.
const STYLE: &str = "\
text{font:12px sans-serif;fill:#1f2328}.head{font-weight:bold}.note{fill:#59636e}.page{fill:#fff}\
.grid{stroke:#d1d9e0;fill:none}.passed{fill:#818b98;fill-opacity:.16}.mark{stroke:#1f2328;stroke-width:2;fill:none}\
.dot{fill:#1f2328}.miss{stroke:#d55e00;stroke-width:2.5}\
.early{fill:#56b4e9;stroke:#56b4e9}.on-time{fill:#009e73;stroke:#009e73}.late{fill:#e69f00;stroke:#e69f00}\
.pane{fill-opacity:.38}.retraction{fill:none;stroke-width:1.5;stroke-dasharray:4 3}.struck{text-decoration:line-through}\
@media(prefers-color-scheme:dark){text,.dot{fill:#f0f6fc}.note{fill:#9198a1}.page{fill:#0d1117}.grid{stroke:#3d444d}\
.mark{stroke:#f0f6fc}}";

fn escaped(text: &str) -> String {
    let legal = text
        .replace(|letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'), "\u{fffd}");
    legal.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn clipped(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        text.into()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

fn width_of(text: &str) -> f64 {
    text.chars().count() as f64 * LETTER
}

#[derive(Default)]
struct Canvas(String);

impl Canvas {
    fn put(&mut self, markup: impl Display) {
        _ = writeln!(self.0, "{markup}");
    }

    /// Text whose middle is at the height `y`.
    fn text(&mut self, (x, y): (f64, f64), anchor: &str, class: &str, text: &str) {
        let y = y + 4.0;
        self.put(format_args!(
            r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" class="{class}">{}</text>"#,
            escaped(text)
        ));
    }

    fn path(&mut self, class: &str, path: impl Display) {
        self.put(format_args!(r#"<path class="{class}" d="{path}"/>"#));
    }

    fn bar(&mut self, (from, to): (f64, f64), y: f64, timing: Timing, retraction: bool) {
        let (timing, sort) =
            (timing.to_string().replace(' ', "-"), if retraction { "retraction" } else { "pane" });
        let (x, y, width) = (from + 1.0, y - 9.0, (to - from - 2.0).max(2.0));
        self.put(format_args!(
            r#"<rect x="{x:.0}" y="{y:.0}" width="{width:.0}" height="18" rx="3" class="{timing} {sort}"/>"#
        ));
    }

    fn element(&mut self, (x, y): (f64, f64), too_late: bool) {
        if too_late {
            self.path("miss", format_args!("M{:.0} {:.0}l10 10m0 -10l-10 10", x - 5.0, y - 5.0));
        } else {
            self.put(format_args!(r#"<circle cx="{x:.0}" cy="{y:.0}" r="4" class="dot"/>"#));
        }
    }

    /// Text beside a span of the x axis: on the right, unless it would cross `edge`.
    fn beside(&mut self, (from, to): (f64, f64), y: f64, edge: f64, class: &str, text: &str) {
        let (x, anchor) =
            if to + 4.0 + width_of(text) < edge { (to + 4.0, "start") } else { (from - 4.0, "end") };
        self.text((x, y), anchor, class, text);
    }

    fn legend(&mut self, y: f64) {
        let mut x = LEFT;
        for name in ["element", "too late", "watermark", "early", "on time", "late", "retraction"] {
            match name {
                "element" | "too late" => self.element((x + 14.0, y), name == "too late"),
                "watermark" => self.path("mark", format_args!("M{x} {}h10v-10h10", y + 5.0)),
                "early" | "retraction" => self.bar((x, x + 22.0), y, Timing::Early, name == "retraction"),
                _ => self.bar(
                    (x, x + 22.0),
                    y,
                    if name == "late" { Timing::Late } else { Timing::OnTime },
                    false,
                ),
            }
            self.text((x + 27.0, y), "start", "note", name);
            x += width_of(name) + 42.0;
        }
    }
}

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
}

impl<'a> Layout<'a> {
    fn new(sheet: &'a Sheet) -> Self {
        let mut keys = Vec::from_iter(BTreeSet::from_iter(sheet.lines.iter().map(|line| &*line.key)));
        let steps = sheet.causes.len() + 1;
        let excess = [(keys.len(), MOST_KEYS, "keys"), (steps, MOST_STEPS, "steps")]
            .into_iter()
            .filter(|(count, most, _)| count > most);
        let omissions =
            excess.map(|(count, most, things)| format!("the first {most} of {count} {things}")).collect();
        keys.resize(keys.len().clamp(1, MOST_KEYS), "");

        let (mut lines, mut floors) = (Vec::<(&Line, usize)>::new(), vec![0]);
        for step in 0..steps.min(MOST_STEPS) {
            let is_element =
                matches!(sheet.causes.get(step), Some(Cause { step: ScriptStep::Element(..), .. }));
            let (floor, first) = (floors[step], lines.len());
            for line in sheet
                .lines
                .iter()
                .filter(|line| line.step == step && keys.contains(&&*line.key))
                .take(MOST_STEPS)
            {
                let is_pane = |line: &Line| matches!(line.entry, Entry::Pane(_));
                let under =
                    lines[first..].iter().filter(|(other, _)| is_pane(other) && other.key == line.key);
                // Labels may stand beside their bars, so only bars that touch can share a lane.
                let clashes =
                    under.filter(|(other, _)| other.entry.window().end != line.entry.window().start);
                let lane = clashes.map(|(_, lane)| lane + 1).max().unwrap_or(floor + usize::from(is_element));
                lines.push((line, if is_pane(line) { lane } else { floor }));
            }
            floors.push(lines[first..].iter().map(|&(_, lane)| lane).fold(floor, usize::max) + 1);
        }

        let scripted = sheet.causes.iter().take(MOST_STEPS).filter_map(|cause| match cause.step {
            ScriptStep::Element(_, time) => Some(time),
            _ => None,
        });
        let bounds = lines.iter().flat_map(|(line, _)| [line.entry.window().start, line.entry.window().end]);
        Self { sheet, axis: Axis::covering(scripted.chain(bounds)), keys, lines, floors, omissions }
    }

    fn panel_width(&self) -> f64 {
        ((WIDTH - LEFT) / self.keys.len() as f64).max(345.0) - GUTTER
    }

    fn steps(&self) -> impl Iterator<Item = (usize, &'a Cause)> {
        self.sheet.causes.iter().take(MOST_STEPS).enumerate()
    }

    /// Draws below the height `top`, and returns the height at which it ends.
    fn draw(&self, top: f64, canvas: &mut Canvas) -> f64 {
        let top = top + if self.keys == [""] { 4.0 } else { LANE };
        let bottom = top + self.floors.last().map_or(0.0, |&lanes| lanes as f64 * LANE) + 4.0;
        let y = |lane: usize| bottom - 2.0 - (lane as f64 + 0.5) * LANE;

        let turned = format!(r#"transform="translate(14 {:.0}) rotate(-90)""#, (top + bottom) / 2.0);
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
        if let Some(&floor) =
            self.floors.get(self.sheet.causes.len()).filter(|_| self.sheet.causes.len() < MOST_STEPS)
        {
            canvas.text((LEFT - 8.0, y(floor)), "end", "note", "end of input");
        }
        for (number, key) in self.keys.iter().enumerate() {
            let left = LEFT + number as f64 * (self.panel_width() + GUTTER);
            let panel = Panel { layout: self, key, left, right: left + self.panel_width(), top, bottom };
            panel.frame(canvas);
            panel.watermark(&y, canvas);
            panel.panes(&y, canvas);
            panel.elements(&y, canvas);
        }
        let omissions = String::from_iter(self.omissions.iter().map(|omission| format!("; {omission}")));
        canvas.text((LEFT, bottom + 32.0), "start", "note", &format!("event time →{omissions}"));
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
        (self.left + (self.right - self.left) * self.layout.axis.fraction(time)).round()
    }

    fn frame(&self, canvas: &mut Canvas) {
        let Self { layout, left, right, top, bottom, .. } = *self;
        canvas.path("grid", format_args!("M{left} {top}H{right:.0}V{bottom}H{left}Z"));
        if !self.key.is_empty() {
            canvas.text((left, top - 11.0), "start", "head", &clipped(self.key, 40));
        }
        for (tick, label) in layout.axis.ticks(layout.sheet.times, right - left) {
            canvas.path("grid", format_args!("M{} {top}V{}", self.x(tick), bottom + 4.0));
            canvas.text((self.x(tick), bottom + 14.0), "middle", "note", &label);
        }
    }

    /// The least of the inputs' watermarks, as stairs with the time that has passed shaded.
    fn watermark(&self, y: &impl Fn(usize) -> f64, canvas: &mut Canvas) {
        let Layout { sheet, floors, .. } = self.layout;
        let inputs = sheet.causes.iter().filter(|cause| !matches!(cause.step, ScriptStep::Clock(_)));
        let mut watermarks =
            std::collections::BTreeMap::from_iter(inputs.map(|cause| (cause.input, Timestamp::MIN)));
        let mut stairs = format!("M{} {}", self.left, self.bottom);
        let mut climb =
            |step: usize, time| _ = write!(stairs, "V{}H{}", y(floors[step]) + LANE / 2.0, self.x(time));
        for (step, cause) in self.layout.steps() {
            if let ScriptStep::Watermark(time) = cause.step {
                watermarks.entry(cause.input).and_modify(|watermark| *watermark = time.max(*watermark));
                climb(step, watermarks.values().copied().fold(Timestamp::MAX, Timestamp::min));
            }
        }
        if sheet.causes.len() < MOST_STEPS {
            climb(sheet.causes.len(), Timestamp::MAX);
        }
        canvas.path("passed", format_args!("{stairs}V{}H{}Z", self.top, self.left));
        canvas.path("mark", format_args!("{stairs}V{}", self.top));
    }

    fn lines(&self) -> impl Iterator<Item = &(&Line, usize)> {
        self.layout.lines.iter().filter(|(line, _)| line.key == self.key)
    }

    fn panes(&self, y: &impl Fn(usize) -> f64, canvas: &mut Canvas) {
        for &(line, lane) in self.lines() {
            let Entry::Pane(pane) = &line.entry else { continue };
            let (from, to) = (self.x(pane.window.start), self.x(pane.window.end));
            canvas.bar((from, to), y(lane), pane.timing, pane.retraction);
            let class = if pane.retraction { "note struck" } else { "head" };
            let label = format!("{} {}", clipped(&pane.value, 24), pane.timing);
            if width_of(&label) + 4.0 < to - from {
                canvas.text(((from + to) / 2.0, y(lane)), "middle", class, &label);
            } else {
                canvas.beside((from, to), y(lane), self.right, class, &label);
            }
        }
    }

    /// The elements of this key, and those whose key no pane has.
    fn elements(&self, y: &impl Fn(usize) -> f64, canvas: &mut Canvas) {
        let Layout { sheet, floors, .. } = self.layout;
        let keys = BTreeSet::from_iter(sheet.lines.iter().map(|line| &line.key));
        for (step, cause) in self.layout.steps() {
            let ScriptStep::Element((key, value), time) = &cause.step else { continue };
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
            let label = clipped(label.trim_start(), 24) + if too_late { " too late" } else { "" };
            canvas.beside((x - 5.0, x + 5.0), y, self.right, "", &label);
        }
    }
}

/// Several sheets in one SVG image, each under its title. See [`Sheet::to_svg`].
pub fn picture<'a>(sheets: impl IntoIterator<Item = (&'a str, &'a Sheet)>) -> String {
    let (mut canvas, mut width, mut height) = (Canvas::default(), WIDTH, 38.0);
    canvas.legend(18.0);
    for (title, sheet) in sheets {
        if !title.is_empty() {
            canvas.text((8.0, height + 10.0), "start", "head", &clipped(title, 100));
            height += LANE;
        }
        let layout = Layout::new(sheet);
        width = width.max(LEFT + layout.keys.len() as f64 * (layout.panel_width() + GUTTER));
        height = layout.draw(height, &mut canvas);
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} {height:.0}\" role=\"img\">\n\
         <title>Panes by event time and processing time</title>\n<style>{STYLE}</style>\n\
         <rect width=\"100%\" height=\"100%\" class=\"page\"/>\n{}</svg>\n",
        canvas.0
    )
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
}
