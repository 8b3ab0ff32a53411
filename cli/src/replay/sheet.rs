//! Converts the output of a case into a [`Sheet`], which can be printed as a table or drawn as a
//! picture. A sheet's *causes* are the steps of the script, and its *lines* are the panes and
//! too-late elements that those steps caused. An element is *too late* if its window has expired.
//!
//! A *case* is one input line of `panewise replay`: a windowing strategy, an aggregate, and a
//! *script* of elements, watermarks and advances of processing time.

use panewise::diagram::{Cause, Entry, Line, Sheet, TimeStyle};
use panewise::source::ScriptStep;
use serde_json::json;

use super::case::Case;
use super::outcome::{Record, Records};

/// Returns the sheet for a case that has run.
pub(super) fn build(case: &Case, records: &Records) -> Sheet {
    let script = case.script();
    let causes = script.steps().iter().map(|step| Cause {
        // A case has only one input, which needs no name.
        input: None,
        step: step.map(|(key, value)| (printable(key), value.to_string())),
    });
    let too_late_lines = records.too_late.iter().map(too_late_line);
    let pane_lines = records.panes.iter().map(pane_line);
    let mut sheet = Sheet {
        causes: causes.collect(),
        lines: too_late_lines.chain(pane_lines).collect(),
        times: TimeStyle::Millis,
    };
    if script.is_bounded() {
        // A bounded input ignores watermarks and processing time, and emits all of its panes at the
        // end.
        sheet
            .causes
            .retain(|cause| matches!(cause.step, ScriptStep::Element(..)));
        for line in &mut sheet.lines {
            // An index after the last cause stands for the end of the input.
            line.step = sheet.causes.len();
        }
    }
    // `Sheet::sort` also reorders the lines within a script step, which is right only if no window
    // fires twice in one step. A window can fire twice in a second grouping (`then`), whose lines
    // are therefore sorted only by step.
    if case.then.is_none() {
        sheet.sort();
    } else {
        sheet.lines.sort_by_key(|line| line.step);
    }
    sheet
}

/// Escapes the characters of a key that would break the table, such as line breaks.
fn printable(key: &str) -> String {
    key.escape_debug().to_string()
}

fn pane_line(Record { step, pane }: &Record) -> Line {
    let (key, value) = &pane.value;
    let entry = Entry::Pane(pane.as_ref().map(|_| json!(value).to_string()));
    Line {
        step: *step,
        key: printable(key),
        entry,
    }
}

fn too_late_line(Record { step, pane }: &Record) -> Line {
    let (key, value) = &pane.value;
    let entry = Entry::TooLate {
        value: json!(value).to_string(),
        time: pane.time,
        window: pane.window,
    };
    Line {
        step: *step,
        key: printable(key),
        entry,
    }
}
