//! Records the latest elements and panes of one key in one grouping, for the page's pane diagram.
//!
//! Until the user chooses a key, tracing costs one atomic load for each batch.
//!
//! A *grouping* is a step that groups by key and window. A *sender* is one upstream instance that
//! feeds the grouping. A *control message* is a marker between a batch's elements, such as a
//! watermark. A `Sheet` is the diagram's data: the elements and watermarks (its `causes`), and the
//! panes that they fired (its `lines`).

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use panewise_diagram::{Cause, Entry, Line, Sheet, TimeStyle};
use panewise_runner::checkpoint::json::Json;
use panewise_runner::metrics::probe::GroupingListener;
use panewise_runner::sync::lock;
use panewise_sdk::batch::{AnyBatch, ControlMessage};
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::pane::Pane;
use panewise_sdk::source::ScriptStep;
use panewise_sdk::status::FindKey;
use panewise_sdk::time::Timestamp;
use serde_json::Value;

/// The number of elements that a trace keeps, and also the number of panes.
const MAX_EVENTS_PER_KIND: usize = 6;

/// The observer of a job's groupings, which records the trace of at most one key.
#[derive(Default)]
pub(crate) struct Tracer {
    /// Whether the page's switch "Sample data" is on, so that the user's data may be shown.
    is_sampling: AtomicBool,
    /// The index of the traced step plus one, or 0 if no step is traced.
    step_plus_one: AtomicUsize,
    trace: Mutex<Trace>,
}

/// The traced key, and its latest events.
#[derive(Default)]
struct Trace {
    /// The key as the user typed it.
    key_text: String,
    /// The keys that `key_text` may mean. The grouping uses the first that fits its key type.
    candidate_keys: Vec<Encoded>,
    /// The latest watermark of each sender to the grouping.
    sender_watermarks: BTreeMap<usize, Timestamp>,
    /// The latest events, oldest first.
    events: VecDeque<Event>,
}

/// An element that entered the grouping, or a pane that left the grouping.
struct Event {
    kind: EventKind,
    /// The grouping's input watermark when the event was recorded.
    watermark: Timestamp,
    /// The value as text, with its event time, window and pane information. The record may be a
    /// retraction, which cancels an earlier pane.
    record: Pane<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum EventKind {
    Element,
    Pane,
}

/// A trace, in the form in which it is drawn.
pub(crate) struct TraceDiagram {
    /// The index of the traced step.
    pub(crate) step: usize,
    /// The key as the user typed it.
    pub(crate) key: String,
    pub(crate) sheet: Sheet,
}

/// Returns a value as JSON, but a string without its quotes. Returns `None` if decoding fails.
pub(crate) fn value_text(value: &Encoded) -> Option<String> {
    let Json(json) = value.decode().ok()?;
    match json.as_str() {
        Some(text) => Some(text.to_owned()),
        None => Some(json.to_string()),
    }
}

impl Trace {
    /// Returns the lowest of the senders' watermarks.
    fn watermark(&self) -> Timestamp {
        let lowest = self.sender_watermarks.values().copied().min();
        lowest.unwrap_or(Timestamp::MIN)
    }

    /// Records an event, and removes the oldest event of the same kind if there are too many.
    fn add_event(&mut self, kind: EventKind, record: Pane<String>) {
        let count = self
            .events
            .iter()
            .filter(|event| event.kind == kind)
            .count();
        if count == MAX_EVENTS_PER_KIND
            && let Some(oldest) = self.events.iter().position(|event| event.kind == kind)
        {
            self.events.remove(oldest);
        }
        let watermark = self.watermark();
        self.events.push_back(Event {
            kind,
            watermark,
            record,
        });
    }

    /// Records the sender's watermark, if the control message is a watermark.
    fn see_control_message(&mut self, sender: usize, message: ControlMessage) {
        if let ControlMessage::Watermark(watermark) = message {
            self.sender_watermarks.insert(sender, watermark);
        }
    }

    /// Returns the events as a list of elements and watermarks, with the panes that each of those
    /// caused. The diagram calls each cause a `ScriptStep`, and a line's `step` is the index of its
    /// cause. The diagram's keys are empty text, since a trace has only one key.
    fn to_sheet(&self) -> Sheet {
        let mut causes = Vec::new();
        let mut lines = Vec::new();
        let mut previous_watermark = Timestamp::MIN;
        for Event {
            kind,
            watermark,
            record,
        } in &self.events
        {
            // Every pane needs a cause, so a watermark is added if the first event is a pane.
            let lacks_cause = *kind == EventKind::Pane && causes.is_empty();
            if *watermark != previous_watermark || lacks_cause {
                causes.push(Cause {
                    input: None,
                    step: ScriptStep::Watermark(*watermark),
                });
            }
            previous_watermark = *watermark;

            match kind {
                EventKind::Pane => lines.push(Line {
                    step: causes.len() - 1,
                    key: String::new(),
                    entry: Entry::Pane(record.clone()),
                }),
                EventKind::Element => {
                    let prefix = if record.retraction { "retract " } else { "" };
                    let value = format!("{prefix}{}", record.value);
                    causes.push(Cause {
                        input: None,
                        step: ScriptStep::Element((String::new(), value), record.time),
                    });
                }
            }
        }
        Sheet {
            causes,
            lines,
            times: TimeStyle::Clock,
        }
    }
}

impl Tracer {
    pub(crate) fn is_sampling(&self) -> bool {
        self.is_sampling.load(Relaxed)
    }

    /// Turns sampling on or off. Turning sampling off discards the trace.
    pub(crate) fn set_sampling(&self, is_on: bool) {
        self.is_sampling.store(is_on, Relaxed);
        if !is_on {
            self.step_plus_one.store(0, Relaxed);
            *lock(&self.trace) = Trace::default();
        }
    }

    /// Starts to trace a key in the grouping `step`, in place of any earlier trace. `key_text` is
    /// the key itself if the keys are strings, and otherwise the key's JSON.
    pub(crate) fn start_trace(&self, step: usize, key_text: &str) {
        let mut candidates = vec![Value::from(key_text)];
        if let Ok(json) = serde_json::from_str(key_text) {
            candidates.push(json);
        }
        let candidate_keys = candidates
            .iter()
            .filter_map(|key| Encoded::new(key).ok())
            .collect();
        let mut trace = lock(&self.trace);
        *trace = Trace {
            key_text: key_text.into(),
            candidate_keys,
            ..Trace::default()
        };
        self.step_plus_one.store(step + 1, Relaxed);
    }

    /// Returns the current trace, if a key is being traced.
    pub(crate) fn diagram(&self) -> Option<TraceDiagram> {
        let step = self.step_plus_one.load(Relaxed).checked_sub(1)?;
        let trace = lock(&self.trace);
        Some(TraceDiagram {
            step,
            key: trace.key_text.clone(),
            sheet: trace.to_sheet(),
        })
    }

    fn is_tracing(&self, step: usize) -> bool {
        self.step_plus_one.load(Relaxed) == step + 1
    }
}

impl GroupingListener for Tracer {
    fn is_listening(&self, step: usize) -> bool {
        self.is_tracing(step)
    }

    fn see_elements(&self, sender: usize, find: FindKey, batch: &AnyBatch) {
        let keys = lock(&self.trace).candidate_keys.clone();
        // `find` returns up to that many of the batch's elements with the key, each with its index.
        let elements = find(batch, &keys, MAX_EVENTS_PER_KIND);
        let mut messages = batch.columns.control_messages.iter().peekable();
        let mut trace = lock(&self.trace);
        // Elements and control messages are recorded in the order that they have in the batch.
        for (row, element) in elements {
            while let Some(&(_, message)) = messages.next_if(|&&(position, _)| position <= row) {
                trace.see_control_message(sender, message);
            }
            trace.add_event(EventKind::Element, element);
        }
        for &(_, message) in messages {
            trace.see_control_message(sender, message);
        }
    }

    fn see_panes(&self, step: usize, find: FindKey, batch: &AnyBatch) {
        if !self.is_tracing(step) {
            return;
        }
        let keys = lock(&self.trace).candidate_keys.clone();
        for (_, pane) in find(batch, &keys, MAX_EVENTS_PER_KIND) {
            lock(&self.trace).add_event(EventKind::Pane, pane);
        }
    }
}
