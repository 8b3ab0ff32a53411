//! Writes the SVG shapes that a picture of panes is made of.
//!
//! Coordinates are pixels from the top left. Colour is never the only cue: a word or a shape always
//! gives the same information.
//!
//! A *panel* is the rectangle in which one key is drawn. A *retraction* cancels an earlier pane. An
//! element is *too late* if its window had expired.

use std::fmt::{Display, Write};

use panewise_sdk::pane::Timing;

/// A generous estimate of the width of one character.
pub(crate) const CHARACTER_WIDTH: f64 = 7.0;
/// The space between a label and the shape that it describes.
const LABEL_GAP: f64 = 4.0;

/// The style sheet. The fills are from Okabe and Ito's palette for colour-blind readers.
///
/// The class `mark` is the watermark's line, and `passed` is the area behind the watermark. `dot`
/// is an element, and `miss` is an element that was too late. `halo` outlines text in the
/// background colour.
const STYLE: &str = "\
text{font:12px sans-serif;fill:#1f2328}.head{font-weight:bold}.note{fill:#59636e}.page{fill:#fff}\
.grid{stroke:#d1d9e0;fill:none}.passed{fill:#818b98;fill-opacity:.16}.mark{stroke:#1f2328;stroke-width:2;fill:none}\
.dot{fill:#1f2328}.miss{stroke:#d55e00;stroke-width:2.5}\
.early{fill:#56b4e9;stroke:#56b4e9}.on-time{fill:#009e73;stroke:#009e73}.late{fill:#e69f00;stroke:#e69f00}\
.pane{fill-opacity:.38}.retraction{fill:none;stroke-width:1.5;stroke-dasharray:4 3}.halo{paint-order:stroke;stroke:#fff;stroke-width:3}.struck{text-decoration:line-through}\
@media(prefers-color-scheme:dark){text,.dot{fill:#f0f6fc}.note{fill:#9198a1}.page{fill:#0d1117}.grid{stroke:#3d444d}\
.mark{stroke:#f0f6fc}.halo{stroke:#0d1117}}";

/// Escapes text for the content of an XML element. Replaces control characters, and the other
/// characters that XML forbids, with U+FFFD.
pub fn escaped(text: &str) -> String {
    let is_illegal =
        |character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}');
    text.replace(is_illegal, "\u{fffd}")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

/// Shortens text to at most `max_chars` characters. Shortened text ends with an ellipsis.
pub fn clipped(text: &str, max_chars: usize) -> String {
    if text.chars().count() <= max_chars {
        text.into()
    } else {
        text.chars().take(max_chars - 1).chain(['…']).collect()
    }
}

fn width_of(text: &str) -> f64 {
    text.chars().count() as f64 * CHARACTER_WIDTH
}

/// A horizontal range of pixels.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) left: f64,
    pub(crate) right: f64,
}

impl Span {
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.left < other.right && other.left < self.right
    }
}

/// The text that describes a shape, with its position in the shape's panel.
pub(crate) struct Label {
    text: String,
    /// The distance from the panel's left edge to the start of the text.
    left: f64,
    /// Whether the text is inside the shape, and not beside it.
    is_inside: bool,
}

impl Label {
    /// Places text inside `shape` if it fits, or else to the right, or else to the left.
    pub(crate) fn new(text: String, shape: Span, panel_width: f64) -> Self {
        let width = width_of(&text);
        let is_inside = width + LABEL_GAP < shape.right - shape.left;
        let left = if is_inside {
            (shape.left + shape.right - width) / 2.0
        } else if shape.right + LABEL_GAP + width < panel_width {
            shape.right + LABEL_GAP
        } else {
            shape.left - LABEL_GAP - width
        };
        Self {
            text,
            left,
            is_inside,
        }
    }

    /// Returns the span that the label and its shape cover together.
    pub(crate) fn span_with(&self, shape: Span) -> Span {
        Span {
            left: shape.left.min(self.left),
            right: shape.right.max(self.left + width_of(&self.text)),
        }
    }

    pub(crate) fn draw(&self, panel_left: f64, y: f64, class: &str, canvas: &mut Canvas) {
        let halo = if self.is_inside { "" } else { " halo" };
        let classes = format!("{class}{halo}");
        let centre = panel_left + self.left + width_of(&self.text) / 2.0;
        canvas.text(centre, y, "middle", classes.trim_start(), &self.text);
    }
}

/// An SVG image that is being drawn.
#[derive(Default)]
pub(crate) struct Canvas {
    /// The shapes so far, one on each line.
    body: String,
}

impl Canvas {
    /// Appends a line of SVG, without escaping it.
    pub(crate) fn push_markup(&mut self, markup: impl Display) {
        _ = writeln!(self.body, "{markup}");
    }

    /// Draws text that is vertically centred on `y`. `anchor` is SVG's `text-anchor`.
    pub(crate) fn text(&mut self, x: f64, y: f64, anchor: &str, class: &str, text: &str) {
        // The baseline of 12-pixel text is about 4 pixels below its middle.
        let baseline = y + 4.0;
        self.push_markup(format_args!(
            r#"<text x="{x:.0}" y="{baseline:.0}" text-anchor="{anchor}" class="{class}">{}</text>"#,
            escaped(text)
        ));
    }

    pub(crate) fn path(&mut self, class: &str, path: impl Display) {
        self.push_markup(format_args!(r#"<path class="{class}" d="{path}"/>"#));
    }

    /// Draws the bar of a pane or of a retraction, vertically centred on `y`.
    pub(crate) fn bar(&mut self, span: Span, y: f64, timing: Timing, is_retraction: bool) {
        let timing = timing.to_string().replace(' ', "-");
        let kind = if is_retraction { "retraction" } else { "pane" };
        let left = span.left + 1.0;
        let top = y - 9.0;
        let width = (span.right - span.left - 2.0).max(2.0);
        self.push_markup(format_args!(
            r#"<rect x="{left:.0}" y="{top:.0}" width="{width:.0}" height="18" rx="3" class="{timing} {kind}"/>"#
        ));
    }

    /// Draws an element as a dot, or as a cross if the element was too late.
    pub(crate) fn element(&mut self, x: f64, y: f64, is_too_late: bool) {
        if is_too_late {
            self.path(
                "miss",
                format_args!("M{:.0} {:.0}l10 10m0 -10l-10 10", x - 5.0, y - 5.0),
            );
        } else {
            self.push_markup(format_args!(
                r#"<circle cx="{x:.0}" cy="{y:.0}" r="4" class="dot"/>"#
            ));
        }
    }

    /// Draws a row that shows each symbol with its name, starting at `x`.
    pub(crate) fn legend(&mut self, mut x: f64, y: f64) {
        for name in [
            "element",
            "too late",
            "watermark",
            "early",
            "on time",
            "late",
            "retraction",
        ] {
            let span = Span {
                left: x,
                right: x + 22.0,
            };
            match name {
                "element" => self.element(x + 14.0, y, false),
                "too late" => self.element(x + 14.0, y, true),
                "watermark" => self.path("mark", format_args!("M{x} {}h10v-10h10", y + 5.0)),
                "early" => self.bar(span, y, Timing::Early, false),
                "on time" => self.bar(span, y, Timing::OnTime, false),
                "late" => self.bar(span, y, Timing::Late, false),
                _retraction => self.bar(span, y, Timing::Early, true),
            }
            self.text(x + 27.0, y, "start", "note", name);
            x += width_of(name) + 42.0;
        }
    }

    /// Returns the complete SVG document.
    pub(crate) fn finish(self, width: f64, height: f64) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} {height:.0}\" role=\"img\">\n\
         <title>Panes by event time and processing time</title>\n<style>{STYLE}</style>\n\
         <rect width=\"100%\" height=\"100%\" class=\"page\"/>\n{}</svg>\n",
            self.body
        )
    }
}
