//! The outcome of a case as a table for people.

use panewise::prelude::*;
use serde_json::json;

use super::case::{Case, Step};
use super::outcome::{self, Outcome, Record};

const HEADER: [&str; 8] = ["step", "cause", "key", "window", "timing", "index", "value", "time"];

fn row(case: &Case, Record { step, pane }: &Record, too_late: bool) -> [String; 8] {
    let cause = match case.steps.get(*step) {
        Some(Step::Element { value, time, .. }) => format!("element {value} at {time}"),
        Some(Step::Watermark { watermark }) => format!("watermark {watermark}"),
        Some(Step::Clock { clock }) => format!("clock {clock}"),
        None => "end of input".into(),
    };
    let window = match pane.window {
        Interval::GLOBAL => "global".into(),
        Interval { start, end } => format!("[{}, {})", start.as_millis(), end.as_millis()),
    };
    let (timing, index) = match (too_late, pane.last) {
        (true, _) => ("too late".into(), String::new()),
        (false, last) => {
            (format!("{}{}", pane.timing, if last { ", last" } else { "" }), pane.index.to_string())
        }
    };
    let value = format!("{}{}", if pane.retraction { "retract " } else { "" }, json!(pane.value.1));
    let time = outcome::time(pane.time).to_string().replace('"', "");
    [step.to_string(), cause, pane.value.0.escape_debug().to_string(), window, timing, index, value, time]
}

pub(super) fn render(title: &str, case: &Case, outcome: &Outcome) -> String {
    let title = title.escape_debug();
    let (panes, too_late) = match outcome {
        Outcome::Refused(code, error) => return format!("{title}: refused ({code})\n{error}\n"),
        Outcome::Ran { panes, too_late } => (panes, too_late),
    };
    let mut records = Vec::from_iter(
        too_late.iter().map(|record| (record, true)).chain(panes.iter().map(|record| (record, false))),
    );
    records.sort_by_key(|(record, _)| record.step);
    let mut rows = vec![HEADER.map(String::from)];
    rows.extend(records.into_iter().map(|(record, too_late)| row(case, record, too_late)));

    let widths: [usize; 8] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60)
    });
    let mut text = format!("{title}\n");
    for row in rows {
        let cells = Vec::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")));
        text.extend([cells.join("  ").trim_end(), "\n"]);
    }
    text
}
