//! Generates `docs/tour.md` and its pictures, and fails if those files are out of date.
//!
//! The page quotes the code between the `<name>` comments below. To rewrite the page and its
//! pictures, run this test with `UPDATE_TOUR=1`.

use std::fs;

use panewise::prelude::*;

// <data>
type Scores = PCollection<(String, i64)>;

fn scores() -> TestStream<(String, i64)> {
    let red = |points| ("red".to_owned(), points);
    TestStream::new()
        .element(red(4), at("12:00:40"))
        .element(red(6), at("12:02:30"))
        .clock(at("12:04"))
        .watermark(at("12:02"))
        .element(red(1), at("12:03:10"))
        .element(red(8), at("12:04:50"))
        .clock(at("12:06"))
        .element(red(7), at("12:01:40")) // from a phone that was offline
        .watermark(at("12:04:30"))
        .element(red(2), at("12:05:20"))
        .watermark(at("12:07"))
}
// </data>

// <classic>
fn classic(scores: Scores) -> Scores {
    scores.sum_per_key()
}
// </classic>

// <windowed>
fn windowed(scores: Scores) -> Scores {
    scores
        .window_into(Window::fixed(mins(2)).too_late(TooLate::Drop))
        .sum_per_key()
}
// </windowed>

// <early_and_late>
fn early_and_late(scores: Scores) -> Scores {
    let window = Window::fixed(mins(2))
        .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1)))
        .allowed_lateness(mins(10))
        .accumulating();
    scores.window_into(window).sum_per_key()
}
// </early_and_late>

// <sessions>
fn sessions(scores: Scores) -> Scores {
    let window = Window::sessions(secs(75))
        .trigger(AtWatermark.early(AtPeriod(mins(1))).late(AtCount(1)))
        .allowed_lateness(mins(10))
        .retracting();
    scores.window_into(window).sum_per_key()
}
// </sessions>

const INTRODUCTION: &str = "\
This page computes five different results from one data set. A team scores points in a mobile \
game, and the scores arrive out of order. The script below lists the scores in their order of \
arrival. Between the scores, `clock` advances processing time and `watermark` advances the \
watermark:";

const HOW_TO_READ: &str = "\
Each table below is the output of [`panes_of`](testing.md). In each picture, event time runs \
from left to right, and the steps of the script run from bottom to top. `tests/tour.rs` \
generates this page.";

/// The width at which the page's paragraphs are wrapped.
const MAX_LINE_LENGTH: usize = 120;

/// One section of the tour.
struct Section {
    title: &'static str,
    /// The name of the transform's function, and of the comments that enclose its code.
    name: &'static str,
    transform: fn(Scores) -> Scores,
    /// Whether the script is run as a batch, and not as a stream.
    is_batch: bool,
    /// The section's paragraph.
    text: &'static str,
}

const SECTIONS: [Section; 5] = [
    Section {
        title: "Classic batch",
        name: "classic",
        transform: classic,
        is_batch: true,
        text: "The transform says **what** is computed: here, a sum for each team. Without \
               windowing there is one result, which is emitted when the input ends.",
    },
    Section {
        title: "Windowed batch",
        name: "windowed",
        transform: windowed,
        is_batch: true,
        text: "Windowing says **where** in event time the scores are grouped: here, in fixed \
               windows of two minutes. In a batch, the order of arrival does not affect the \
               result.",
    },
    Section {
        title: "Streaming",
        name: "windowed",
        transform: windowed,
        is_batch: false,
        text: "This is the same transform, run on a stream. Each window fires when the watermark \
               passes the window's end. But the watermark is only an estimate. The score of 7 \
               arrives behind the watermark and is dropped, so the first window's sum is 4, and \
               not 11 as in the batch.",
    },
    Section {
        title: "Early and late firings",
        name: "early_and_late",
        transform: early_and_late,
        is_batch: false,
        text: "A trigger says **when** panes are emitted. This trigger fires at the watermark, \
               every minute before that, and once for each late score. Ten minutes of allowed \
               lateness keep the score of 7, so each window's last pane now equals the batch \
               result.",
    },
    Section {
        title: "Retracting sessions",
        name: "sessions",
        transform: sessions,
        is_batch: false,
        text: "The accumulation mode says **how** the panes of a window relate. In retracting \
               mode, each pane is preceded by retractions of the panes that it replaces. The \
               score of 7 merges two sessions that have both fired, so both of their panes are \
               retracted. The signed values add up to the true total of 28, which is why \
               retracting panes can [feed another grouping](retractions.md).",
    },
];

/// Returns the code in this file between the opening and the closing comment with this name.
fn code(name: &str) -> &'static str {
    let source = include_str!("tour.rs");
    let (_, rest) = source.split_once(&format!("// <{name}>")).unwrap();
    let (code, _) = rest.split_once(&format!("// </{name}>")).unwrap();
    code.trim()
}

/// Breaks a paragraph into lines of at most `MAX_LINE_LENGTH` characters.
fn wrapped(paragraph: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in paragraph.split(' ') {
        if let Some(line) = lines.last_mut()
            && line.len() + 1 + word.len() <= MAX_LINE_LENGTH
        {
            line.push(' ');
            line.push_str(word);
        } else {
            lines.push(word.to_owned());
        }
    }
    lines.join("\n")
}

/// Asserts that a file under `docs/` has this content. With `UPDATE_TOUR`, writes the file first.
fn assert_up_to_date(name: &str, content: &str) {
    let path = format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_TOUR").is_some() {
        fs::write(&path, content).unwrap();
    }
    let published = fs::read_to_string(&path).unwrap().replace('\r', "");
    assert!(
        published == content.replace('\r', ""),
        "{path} is out of date: run `UPDATE_TOUR=1 cargo test --test tour`"
    );
}

#[test]
fn the_tour_shows_what_the_code_does() {
    let mut page = format!(
        "# A tour\n\n{}\n\n```rust\n{}\n```\n\n{}\n",
        wrapped(INTRODUCTION),
        code("data"),
        wrapped(HOW_TO_READ)
    );
    for Section {
        title,
        name,
        transform,
        is_batch,
        text,
    } in SECTIONS
    {
        let mut script = scores();
        let mut call = String::from("scores()");
        if is_batch {
            script = script.bounded();
            call += ".bounded()";
        }
        let transcript = script.panes_of(transform);
        let picture = format!("tour/{}.svg", title.to_lowercase().replace(' ', "-"));
        assert_up_to_date(&picture, &transcript.to_svg());
        page += &format!(
            "\n## {title}\n\n{}\n\n```rust\n{}\n\nprintln!(\"{{}}\", {call}.panes_of({name}));\n```\n\n\
             ```text\n{transcript}```\n\n![The panes of the table above, by event time and processing time]({picture})\n",
            wrapped(text),
            code(name),
        );
    }
    assert_up_to_date("tour.md", &page);
}

#[test]
fn the_tours_claims_hold() {
    let red = |points| ("red".to_owned(), points);
    let batch = scores().bounded().panes_of(windowed);
    batch.assert_net([red(11), red(7), red(10)]);
    scores()
        .panes_of(windowed)
        .assert_net([red(4), red(7), red(10)]);
    assert_eq!(scores().panes_of(early_and_late).net(), batch.net());

    let signed = |pane: &Pane<(String, i64)>| {
        if pane.retraction {
            -pane.value.1
        } else {
            pane.value.1
        }
    };
    assert_eq!(
        scores().panes_of(sessions).panes().map(signed).sum::<i64>(),
        28
    );
}
