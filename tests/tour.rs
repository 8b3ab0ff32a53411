//! Generates the manual's tour from the code between the marks below, and fails if the page is out of date.
//! To rewrite the page and its pictures, run it with `UPDATE_TOUR=1`.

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
# A tour

One data set, five ways. A team scores points in a mobile game, and the scores reach us out of order. This script has \
them in their order of arrival, with the clock and the watermark between them:";

const HOW_TO_READ: &str = "\
Each table is what [`panes_of`](testing.md) prints. In each picture, event time runs across and the script runs upwards. \
`tests/tour.rs` generates this page.";

struct Stop {
    title: &'static str,
    name: &'static str,
    transform: fn(Scores) -> Scores,
    is_batch: bool,
    text: &'static str,
}

const STOPS: [Stop; 5] = [
    Stop {
        title: "Classic batch",
        name: "classic",
        transform: classic,
        is_batch: true,
        text: "**What** is computed: a sum for each team. With no window there is one answer, when the input ends.",
    },
    Stop {
        title: "Windowed batch",
        name: "windowed",
        transform: windowed,
        is_batch: true,
        text: "**Where** in event time: in windows of two minutes. The order of arrival plays no part.",
    },
    Stop {
        title: "Streaming",
        name: "windowed",
        transform: windowed,
        is_batch: false,
        text: "The same transform on a stream. Each window fires as the watermark passes its end. But the watermark is \
               a guess: the 7 comes behind it and is dropped, so the first window says 4 where the batch said 11.",
    },
    Stop {
        title: "Early and late firings",
        name: "early_and_late",
        transform: early_and_late,
        is_batch: false,
        text: "**When** panes come out: also each minute before the watermark, and for each late score. Every \
               window's last pane now equals the batch's.",
    },
    Stop {
        title: "Retracting sessions",
        name: "sessions",
        transform: sessions,
        is_batch: false,
        text: "**How** panes relate: each retracts those that it replaces. The 7 bridges two sessions that have both \
               fired, so both are taken back. Adding up the signed values gives the true total, 28, which is why such \
               panes can [feed another grouping](retractions.md).",
    },
];

fn code(name: &str) -> &'static str {
    let (_, rest) = include_str!("tour.rs")
        .split_once(&format!("// <{name}>"))
        .unwrap();
    rest.split_once(&format!("// </{name}>")).unwrap().0.trim()
}

/// Breaks a paragraph into lines of at most 120 characters.
fn wrapped(text: &str) -> String {
    text.split(' ').fold(String::new(), |text, word| {
        let line = text.lines().last().unwrap_or_default().len();
        let gap = if line == 0 {
            ""
        } else if line + 1 + word.len() > 120 {
            "\n"
        } else {
            " "
        };
        text + gap + word
    })
}

fn publish(name: &str, content: &str) {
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
        "{}\n\n```rust\n{}\n```\n\n{}\n",
        wrapped(INTRODUCTION),
        code("data"),
        wrapped(HOW_TO_READ)
    );
    for Stop {
        title,
        name,
        transform,
        is_batch,
        text,
    } in STOPS
    {
        let (script, call) = if is_batch {
            (scores().bounded(), "scores().bounded()")
        } else {
            (scores(), "scores()")
        };
        let (transcript, picture) = (
            script.panes_of(transform),
            format!("tour/{}.svg", title.to_lowercase().replace(' ', "-")),
        );
        publish(&picture, &transcript.to_svg());
        page += &format!(
            "\n## {title}\n\n{}\n\n```rust\n{}\n\nprintln!(\"{{}}\", {call}.panes_of({name}));\n```\n\n\
             ```text\n{transcript}```\n\n![The panes of the table above, by event time and processing time]({picture})\n",
            wrapped(text),
            code(name),
        );
    }
    publish("tour.md", &page);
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
