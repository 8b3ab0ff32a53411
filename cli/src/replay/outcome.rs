//! What a case gives, and its JSON form.

use panewise::Error;
use panewise::prelude::*;
use panewise::sink::Recorded;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::case::Case;

/// The value of a pane.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Value {
    Number(Option<i64>),
    List(Vec<i64>),
}

impl Value {
    pub(super) fn numbers(&self) -> &[i64] {
        match self {
            Self::Number(number) => number.as_slice(),
            Self::List(numbers) => numbers,
        }
    }
}

pub(super) type Record = Recorded<(String, Value)>;

pub(super) enum Outcome {
    Refused(&'static str, Error),
    Ran(Records),
}

/// Each list is in order of step and key, and otherwise as it was emitted.
pub(super) struct Records {
    pub(super) panes: Vec<Record>,
    pub(super) too_late: Vec<Record>,
}

impl Outcome {
    pub(super) fn ran(
        mut panes: Vec<Record>,
        too_late: Vec<Recorded<Pane<(String, i64)>>>,
    ) -> Self {
        let unwrap = |Recorded { step, pane }: Recorded<Pane<(String, i64)>>| Record {
            step,
            pane: pane
                .value
                .map(|(key, value)| (key, Value::Number(Some(value)))),
        };
        let mut too_late: Vec<_> = too_late.into_iter().map(unwrap).collect();
        for records in [&mut panes, &mut too_late] {
            records.sort_by(|a, b| (a.step, &a.pane.value.0).cmp(&(b.step, &b.pane.value.0)));
        }
        Self::Ran(Records { panes, too_late })
    }

    pub(super) fn to_json(&self, case: &Case) -> serde_json::Value {
        let (panes, too_late) = match self {
            Self::Refused(code, _) => return json!({"name": case.name, "refused": code}),
            Self::Ran(Records { panes, too_late }) => (panes, too_late),
        };
        let element = |Recorded { step, pane }: &Record| json!({"step": step, "key": pane.value.0, "window": window(pane.window), "value": pane.value.1, "time": time(pane.time)});
        let pane = |record: &Record| {
            let (mut fields, pane) = (element(record), &record.pane);
            (fields["timing"], fields["index"]) = (json!(pane.timing), json!(pane.index));
            for (flag, _) in [("last", pane.last), ("retraction", pane.retraction)]
                .into_iter()
                .filter(|&(_, set)| set)
            {
                fields[flag] = json!(true);
            }
            fields
        };
        json!({
            "name": case.name,
            "panes": Vec::from_iter(panes.iter().map(pane)),
            "too_late": Vec::from_iter(too_late.iter().map(element)),
        })
    }
}

fn window(window: Interval) -> serde_json::Value {
    if window == Interval::GLOBAL {
        json!("global")
    } else {
        json!([window.start.as_millis(), window.end.as_millis()])
    }
}

fn time(time: Timestamp) -> serde_json::Value {
    if time == Timestamp::END {
        json!("end")
    } else {
        json!(time.as_millis())
    }
}
