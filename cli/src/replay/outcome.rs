//! The outcome of running a case, and the JSON that `--json` prints for the outcome.
//!
//! A *case* is one input line of `panewise replay`: a windowing strategy, an aggregate, and a
//! *script* of elements, watermarks and advances of processing time.

use panewise::Error;
use panewise::prelude::*;
use panewise::sink::Recorded;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::case::Case;

/// The result of a case's aggregate.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum PaneValue {
    /// A sum, a count or a maximum. The maximum of no elements is `None`.
    Number(Option<i64>),
    /// All values of a group, in ascending order.
    List(Vec<i64>),
}

impl PaneValue {
    /// Returns the numbers that the value holds.
    pub(super) fn numbers(&self) -> &[i64] {
        match self {
            Self::Number(number) => number.as_slice(),
            Self::List(numbers) => numbers,
        }
    }
}

/// A pane, or a *too-late* element (one that arrived after its window had expired), as a key and a
/// value, with the index of the script's entry (its `step`) that caused it.
pub(super) type Record = Recorded<(String, PaneValue)>;

/// The outcome of a case that did not fail while it ran.
pub(super) enum Outcome {
    /// The case failed validation, with this error code.
    Invalid {
        code: &'static str,
        error: Error,
    },
    Ran(Records),
}

/// The output of a case. Each list is sorted by script step and key, and is otherwise in the order
/// of emission.
pub(super) struct Records {
    pub(super) panes: Vec<Record>,
    /// The elements that arrived after their window had expired.
    pub(super) too_late: Vec<Record>,
}

impl Outcome {
    /// Returns the outcome of a case that ran, from its recorded outputs.
    pub(super) fn ran(
        mut panes: Vec<Record>,
        too_late: Vec<Recorded<Pane<(String, i64)>>>,
    ) -> Self {
        // Each too-late element is itself a `Pane`, which has the element's time and window.
        let mut too_late: Vec<Record> = too_late
            .into_iter()
            .map(|Recorded { step, pane }| Record {
                step,
                pane: pane
                    .value
                    .map(|(key, value)| (key, PaneValue::Number(Some(value)))),
            })
            .collect();
        sort_by_step_and_key(&mut panes);
        sort_by_step_and_key(&mut too_late);
        Self::Ran(Records { panes, too_late })
    }

    pub(super) fn to_json(&self, case: &Case) -> Value {
        match self {
            Self::Invalid { code, .. } => json!({"name": case.name, "refused": code}),
            Self::Ran(records) => {
                let panes: Vec<Value> = records.panes.iter().map(pane_json).collect();
                let too_late: Vec<Value> = records.too_late.iter().map(element_json).collect();
                json!({"name": case.name, "panes": panes, "too_late": too_late})
            }
        }
    }
}

fn sort_by_step_and_key(records: &mut [Record]) {
    records.sort_by(|a, b| {
        let (a_key, _) = &a.pane.value;
        let (b_key, _) = &b.pane.value;
        a.step.cmp(&b.step).then_with(|| a_key.cmp(b_key))
    });
}

/// Returns the fields that a too-late element and a pane both have.
fn element_json(Recorded { step, pane }: &Record) -> Value {
    let (key, value) = &pane.value;
    json!({
        "step": step,
        "key": key,
        "window": window_json(pane.window),
        "value": value,
        "time": time_json(pane.time),
    })
}

/// Returns the fields of a pane. The flags `last` (the pane fired because its window expired) and
/// `retraction` are left out unless they are set.
fn pane_json(record: &Record) -> Value {
    let pane = &record.pane;
    let mut fields = element_json(record);
    fields["timing"] = json!(pane.timing);
    fields["index"] = json!(pane.index);
    if pane.last {
        fields["last"] = json!(true);
    }
    if pane.retraction {
        fields["retraction"] = json!(true);
    }
    fields
}

fn window_json(window: Interval) -> Value {
    if window == Interval::GLOBAL {
        json!("global")
    } else {
        json!([window.start.as_millis(), window.end.as_millis()])
    }
}

/// Returns a time in milliseconds, or `"end"` for the last instant of the global window.
fn time_json(time: Timestamp) -> Value {
    if time == Timestamp::END {
        json!("end")
    } else {
        json!(time.as_millis())
    }
}
