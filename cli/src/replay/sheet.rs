//! The outcome of a case as a [`Sheet`], which prints as a table and draws as a picture.

use panewise::diagram::{Cause, Entry, Line, Sheet, TimeStyle};
use panewise::source::ScriptStep;
use serde_json::json;

use super::case::Case;
use super::outcome::{Record, Records};

pub(super) fn of(case: &Case, Records { panes, too_late }: &Records) -> Sheet {
    let mut sheet = Sheet {
        causes: Vec::new(),
        lines: Vec::new(),
        times: TimeStyle::Millis,
    };
    let printable = |key: &str| key.escape_debug().to_string();
    let line = |Record { step, pane }: &Record, is_too_late: bool| {
        let value = json!(pane.value.1).to_string();
        let entry = match is_too_late {
            true => Entry::TooLate {
                value,
                time: pane.time,
                window: pane.window,
            },
            false => Entry::Pane(pane.as_ref().map(|_| value)),
        };
        Line {
            step: *step,
            key: printable(&pane.value.0),
            entry,
        }
    };
    let script = case.script();
    let steps = script
        .steps()
        .iter()
        .map(|step| step.map(|(key, value)| (printable(key), value.to_string())));
    sheet
        .causes
        .extend(steps.map(|step| Cause { input: None, step }));
    sheet.lines.extend(
        too_late
            .iter()
            .map(|record| line(record, true))
            .chain(panes.iter().map(|record| line(record, false))),
    );
    if script.is_bounded() {
        // A batch skips the other steps, and has all its panes at the end.
        sheet
            .causes
            .retain(|cause| matches!(cause.step, ScriptStep::Element(..)));
        sheet
            .lines
            .iter_mut()
            .for_each(|line| line.step = sheet.causes.len());
    }
    if case.then.is_none() {
        sheet.sort();
    } else {
        sheet.lines.sort_by_key(|line| line.step);
    }
    sheet
}
