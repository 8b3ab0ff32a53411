//! The marks that a picture of panes is made of, as SVG. Colour only repeats what a word or a shape says.

use std::fmt::{Display, Write};

use panewise_sdk::pane::Timing;

/// A generous width for one character.
const LETTER: f64 = 7.0;

/// The fills are from Okabe and Ito's palette for colour-blind readers.
const STYLE: &str = "\
text{font:12px sans-serif;fill:#1f2328}.head{font-weight:bold}.note{fill:#59636e}.page{fill:#fff}\
.grid{stroke:#d1d9e0;fill:none}.passed{fill:#818b98;fill-opacity:.16}.mark{stroke:#1f2328;stroke-width:2;fill:none}\
.dot{fill:#1f2328}.miss{stroke:#d55e00;stroke-width:2.5}\
.early{fill:#56b4e9;stroke:#56b4e9}.on-time{fill:#009e73;stroke:#009e73}.late{fill:#e69f00;stroke:#e69f00}\
.pane{fill-opacity:.38}.retraction{fill:none;stroke-width:1.5;stroke-dasharray:4 3}.halo{paint-order:stroke;stroke:#fff;stroke-width:3}.struck{text-decoration:line-through}\
@media(prefers-color-scheme:dark){text,.dot{fill:#f0f6fc}.note{fill:#9198a1}.page{fill:#0d1117}.grid{stroke:#3d444d}\
.mark{stroke:#f0f6fc}.halo{stroke:#0d1117}}";

pub fn escaped(text: &str) -> String {
    let legal = text.replace(
        |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    );
    legal
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

pub fn clipped(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        text.into()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

pub(super) fn width_of(text: &str) -> f64 {
    text.chars().count() as f64 * LETTER
}

/// Where a label goes that belongs to a span of a panel's x axis: inside it, or else beside it.
pub(super) struct Label {
    pub(super) text: String,
    pub(super) from: f64,
    is_inside: bool,
}

impl Label {
    pub(super) fn new(text: String, (from, to): (f64, f64), panel_width: f64) -> Self {
        let width = width_of(&text);
        let is_inside = width + 4.0 < to - from;
        let from = match is_inside {
            true => (from + to - width) / 2.0,
            false if to + 4.0 + width < panel_width => to + 4.0,
            false => from - 4.0 - width,
        };
        Self {
            text,
            from,
            is_inside,
        }
    }

    pub(super) fn draw(&self, left: f64, y: f64, class: &str, canvas: &mut Canvas) {
        let class = format!("{class}{}", if self.is_inside { "" } else { " halo" });
        canvas.text(
            (left + self.from + width_of(&self.text) / 2.0, y),
            "middle",
            class.trim_start(),
            &self.text,
        );
    }
}

#[derive(Default)]
pub(super) struct Canvas(String);

impl Canvas {
    pub(super) fn put(&mut self, markup: impl Display) {
        _ = writeln!(self.0, "{markup}");
    }

    /// Text whose middle is at the height `y`.
    pub(super) fn text(&mut self, (x, y): (f64, f64), anchor: &str, class: &str, text: &str) {
        let y = y + 4.0;
        self.put(format_args!(
            r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" class="{class}">{}</text>"#,
            escaped(text)
        ));
    }

    pub(super) fn path(&mut self, class: &str, path: impl Display) {
        self.put(format_args!(r#"<path class="{class}" d="{path}"/>"#));
    }

    pub(super) fn bar(&mut self, (from, to): (f64, f64), y: f64, timing: Timing, retraction: bool) {
        let (timing, sort) = (
            timing.to_string().replace(' ', "-"),
            if retraction { "retraction" } else { "pane" },
        );
        let (x, y, width) = (from + 1.0, y - 9.0, (to - from - 2.0).max(2.0));
        self.put(format_args!(
            r#"<rect x="{x:.0}" y="{y:.0}" width="{width:.0}" height="18" rx="3" class="{timing} {sort}"/>"#
        ));
    }

    pub(super) fn element(&mut self, (x, y): (f64, f64), too_late: bool) {
        if too_late {
            self.path(
                "miss",
                format_args!("M{:.0} {:.0}l10 10m0 -10l-10 10", x - 5.0, y - 5.0),
            );
        } else {
            self.put(format_args!(
                r#"<circle cx="{x:.0}" cy="{y:.0}" r="4" class="dot"/>"#
            ));
        }
    }

    pub(super) fn legend(&mut self, (mut x, y): (f64, f64)) {
        for name in [
            "element",
            "too late",
            "watermark",
            "early",
            "on time",
            "late",
            "retraction",
        ] {
            match name {
                "element" | "too late" => self.element((x + 14.0, y), name == "too late"),
                "watermark" => self.path("mark", format_args!("M{x} {}h10v-10h10", y + 5.0)),
                "early" | "retraction" => {
                    self.bar((x, x + 22.0), y, Timing::Early, name == "retraction")
                }
                _ => self.bar(
                    (x, x + 22.0),
                    y,
                    if name == "late" {
                        Timing::Late
                    } else {
                        Timing::OnTime
                    },
                    false,
                ),
            }
            self.text((x + 27.0, y), "start", "note", name);
            x += width_of(name) + 42.0;
        }
    }

    /// The whole image.
    pub(super) fn finish(self, width: f64, height: f64) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} {height:.0}\" role=\"img\">\n\
         <title>Panes by event time and processing time</title>\n<style>{STYLE}</style>\n\
         <rect width=\"100%\" height=\"100%\" class=\"page\"/>\n{}</svg>\n",
            self.0
        )
    }
}
