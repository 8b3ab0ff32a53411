//! Follows one key through one grouping, for the page's pane diagram. Until a key is chosen it costs a load for each batch.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use panewise_sdk::batch::{AnyBatch, ControlMessage};
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::pane::Pane;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::status::FindKey;
use panewise_sdk::time::Timestamp;
use serde_json::Value;

use panewise_diagram::{Cause, Entry, Line, Sheet, TimeStyle};
use panewise_runner::checkpoint::json::Json;
use panewise_runner::metrics::probe::GroupingTap;
use panewise_runner::sync::lock;

/// How many of the latest elements are kept, and how many of the latest panes.
const EVENTS: usize = 6;

#[derive(Default)]
pub(crate) struct Tracer {
    /// Whether users' data may be shown.
    is_sampling: AtomicBool,
    /// One more than the step that is traced, or 0.
    step: AtomicUsize,
    trace: Mutex<Trace>,
}

#[derive(Default)]
struct Trace {
    typed: String,
    /// What that may mean.
    keys: Vec<Encoded>,
    /// By sender.
    watermarks: BTreeMap<usize, Timestamp>,
    /// Each with the watermark at the time, and whether it is a pane and not an element.
    events: VecDeque<(Timestamp, bool, Pane<String>)>,
}

/// A value as JSON, where text by itself has no quotes.
pub(crate) fn text(value: &Encoded) -> Option<String> {
    let Json(json) = value.decode().ok()?;
    Some(json.as_str().map_or_else(|| json.to_string(), String::from))
}

impl Trace {
    fn watermark(&self) -> Timestamp {
        self.watermarks
            .values()
            .copied()
            .min()
            .unwrap_or(Timestamp::MIN)
    }

    fn add(&mut self, is_pane: bool, event: Pane<String>) {
        let mut alike = (0..self.events.len()).filter(|&index| self.events[index].1 == is_pane);
        if let Some(oldest) = alike.next().filter(|_| alike.count() + 1 == EVENTS) {
            self.events.remove(oldest);
        }
        self.events.push_back((self.watermark(), is_pane, event));
    }
}

impl Tracer {
    pub(crate) fn is_sampling(&self) -> bool {
        self.is_sampling.load(Relaxed)
    }

    pub(crate) fn set_sampling(&self, is_on: bool) {
        self.is_sampling.store(is_on, Relaxed);
        if !is_on {
            self.step.store(0, Relaxed);
            *lock(&self.trace) = Trace::default();
        }
    }

    /// A key is text, or JSON if its type is anything else.
    pub(crate) fn choose(&self, step: usize, typed: &str) {
        let meanings = [Value::from(typed)]
            .into_iter()
            .chain(serde_json::from_str(typed).ok());
        let keys = meanings.filter_map(|key| Encoded::new(&key).ok()).collect();
        let mut trace = lock(&self.trace);
        *trace = Trace {
            typed: typed.into(),
            keys,
            ..Trace::default()
        };
        self.step.store(step + 1, Relaxed);
    }

    /// The step, the key and what has happened to it, if one is chosen.
    pub(crate) fn sheet(&self) -> Option<(usize, String, Sheet)> {
        let (step, trace) = (self.step.load(Relaxed).checked_sub(1)?, lock(&self.trace));
        let (mut sheet, mut drawn) = (
            Sheet {
                causes: Vec::new(),
                lines: Vec::new(),
                times: TimeStyle::Clock,
            },
            Timestamp::MIN,
        );
        for (watermark, is_pane, event) in &trace.events {
            if std::mem::replace(&mut drawn, *watermark) != *watermark
                || (*is_pane && sheet.causes.is_empty())
            {
                sheet.causes.push(Cause {
                    input: None,
                    step: ScriptStep::Watermark(*watermark),
                });
            }
            if *is_pane {
                let entry = Entry::Pane(event.clone());
                sheet.lines.push(Line {
                    step: sheet.causes.len() - 1,
                    key: String::new(),
                    entry,
                });
            } else {
                let value = format!(
                    "{}{}",
                    if event.retraction { "retract " } else { "" },
                    event.value
                );
                sheet.causes.push(Cause {
                    input: None,
                    step: ScriptStep::Element((String::new(), value), event.time),
                });
            }
        }
        Some((step, trace.typed.clone(), sheet))
    }
}

impl GroupingTap for Tracer {
    fn see_elements(&self, step: usize, sender: usize, find: FindKey, batch: &AnyBatch) {
        if self.step.load(Relaxed) != step + 1 {
            return;
        }
        let keys = lock(&self.trace).keys.clone();
        let (found, mut control_messages) = (
            find(batch, &keys, EVENTS),
            batch.columns.control_messages.iter().peekable(),
        );
        let mut trace = lock(&self.trace);
        for (row, element) in found
            .into_iter()
            .map(|(row, element)| (row, Some(element)))
            .chain([(usize::MAX, None)])
        {
            while let Some(&(_, mark)) = control_messages.next_if(|&&(at, _)| at <= row) {
                if let ControlMessage::Watermark(watermark) = mark {
                    trace.watermarks.insert(sender, watermark);
                }
            }
            element
                .into_iter()
                .for_each(|element| trace.add(false, element));
        }
    }

    fn see_panes(&self, step: usize, find: FindKey, batch: &AnyBatch) {
        if self.step.load(Relaxed) == step + 1 {
            let keys = lock(&self.trace).keys.clone();
            find(batch, &keys, EVENTS)
                .into_iter()
                .for_each(|(_, pane)| lock(&self.trace).add(true, pane));
        }
    }
}
