//! The JSON format of a case, and its translation into the SDK's `Window` and `TestStream`. All
//! times and durations in a case are milliseconds.
//!
//! A *case* is one input line of `panewise replay`: a windowing strategy, an aggregate, and a
//! *script* of elements, watermarks and advances of processing time.

use std::collections::HashMap;

use panewise::prelude::*;
use panewise::window::{Fixed, Sliding};
use panewise::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

/// One case: a grouping and the script of its input. Under `then`, the same type describes a
/// further grouping, which inherits each window setting that it leaves out.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Case {
    pub(super) name: Option<String>,
    window: Option<WindowSpec>,
    trigger: Option<TriggerSpec>,
    /// The accumulation mode.
    mode: Option<Mode>,
    /// The allowed lateness.
    lateness: Option<i64>,
    /// The event time that each pane gets, like Beam's `TimestampCombiner`.
    timestamp: Option<PaneTime>,
    /// Whether the on-time firing emits a pane even if no element has arrived since the last pane.
    on_time: Option<Emit>,
    /// Whether the firing at the window's expiry emits a pane even if no element has arrived since
    /// the last pane.
    closing: Option<Emit>,
    /// Whether to accept that this grouping may depend on when the grouping before it fired. Such a
    /// case otherwise fails validation.
    #[serde(default)]
    timing_dependent: bool,
    #[serde(default)]
    pub(super) aggregate: Aggregate,
    /// The change of key between the previous grouping and this grouping.
    pub(super) rekey: Option<Rekey>,
    /// The next grouping, whose input is this grouping's panes.
    pub(super) then: Option<Box<Case>>,
    /// Whether the script runs as a bounded input, which ignores its watermarks and processing
    /// times.
    #[serde(default)]
    bounded: bool,
    /// The script.
    #[serde(default)]
    steps: Vec<Step>,
    // The remaining fields are allowed in a case, and are ignored.
    #[serde(rename = "note")]
    _note: Option<IgnoredAny>,
    #[serde(rename = "source")]
    _source: Option<IgnoredAny>,
    #[serde(rename = "expect")]
    _expect: Option<IgnoredAny>,
}

/// The function that a grouping computes for each key and window.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aggregate {
    #[default]
    Sum,
    Count,
    Max,
    /// All values, in ascending order.
    List,
}

/// The rule that gives new keys to the panes of the previous grouping.
#[derive(Clone, Deserialize)]
#[serde(
    rename_all = "snake_case",
    expecting = "rekey must be \"value\", or a map from old keys to new ones"
)]
pub(super) enum Rekey {
    /// The new key is the element's value, as text.
    Value,
    /// The map gives the new key for an old key. A key that the map lacks is kept.
    #[serde(untagged)]
    Map(HashMap<String, String>),
}

/// One step of a script: an element, a new watermark, or a new processing time (`clock`).
#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(
    expecting = "a step must be {\"key\", \"value\", \"time\"}, {\"watermark\"} or {\"clock\"}, with whole numbers"
)]
enum Step {
    Element { key: String, value: i64, time: i64 },
    Watermark { watermark: i64 },
    Clock { clock: i64 },
}

/// A window function, as a case writes it.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum WindowSpec {
    Global,
    Fixed {
        size: i64,
        offset: Option<i64>,
    },
    Sliding {
        size: i64,
        period: i64,
        offset: Option<i64>,
    },
    Sessions {
        gap: i64,
    },
}

/// A trigger, as a case writes it. The text `"watermark"` is short for `{"watermark":{}}`.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct TriggerSpec(Box<TriggerNode>);

impl TryFrom<Value> for TriggerSpec {
    type Error = serde_json::Error;

    fn try_from(mut value: Value) -> serde_json::Result<Self> {
        if value == "watermark" {
            value = json!({"watermark": {}});
        }
        serde_json::from_value(value).map(Self)
    }
}

/// One node of a trigger tree. The variants are those of [`Trigger`].
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum TriggerNode {
    Default,
    Never,
    Count(i64),
    /// Fires once, this long in processing time after the first element.
    Delay(i64),
    /// Fires once, when processing time reaches the next multiple of `period`, shifted by `offset`.
    Aligned {
        period: i64,
        offset: Option<i64>,
    },
    Watermark {
        early: Option<TriggerSpec>,
        late: Option<TriggerSpec>,
    },
    Any(Vec<TriggerSpec>),
    All(Vec<TriggerSpec>),
    Repeat(TriggerSpec),
    Sequence(Vec<TriggerSpec>),
    /// Fires whenever `run` does, and one last time when `stop` is ready, like Beam's `orFinally`.
    Until {
        run: TriggerSpec,
        stop: TriggerSpec,
    },
}

/// Returns a validation error for a negative amount, which the API's types cannot hold. `what`
/// names the amount in that error.
fn unsigned(what: &str, amount: i64) -> Result<u64> {
    amount
        .try_into()
        .map_err(|_| Error::refused("invalid", format_args!("the {what} cannot be {amount}")))
}

/// Converts milliseconds to a duration, and fails if they are negative.
fn duration(what: &str, amount: i64) -> Result<Duration> {
    unsigned(what, amount).map(millis)
}

/// Reduces an offset modulo `period`. The result is equivalent to the offset, and is not negative.
fn offset_within(period: i64, offset: Option<i64>) -> Duration {
    let remainder = offset.and_then(|offset| offset.checked_rem_euclid(period));
    millis(remainder.unwrap_or(0).unsigned_abs())
}

impl TriggerSpec {
    fn to_trigger(&self) -> Result<Trigger> {
        let convert_one = |spec: &Self| spec.to_trigger().map(Box::new);
        let convert_all =
            |specs: &[Self]| specs.iter().map(Self::to_trigger).collect::<Result<_>>();
        Ok(match &*self.0 {
            TriggerNode::Default => Trigger::Default,
            TriggerNode::Never => Trigger::Never,
            TriggerNode::Count(count) => Trigger::Count(unsigned("count", *count)?),
            TriggerNode::Delay(delay) => Trigger::Delay(duration("delay", *delay)?),
            TriggerNode::Aligned { period, offset } => {
                AtPeriod(duration("period", *period)?).offset(offset_within(*period, *offset))
            }
            TriggerNode::Watermark { early, late } => Trigger::Watermark {
                early: early.as_ref().map(convert_one).transpose()?,
                late: late.as_ref().map(convert_one).transpose()?,
            },
            TriggerNode::Any(children) => Trigger::Any(convert_all(children)?),
            TriggerNode::All(children) => Trigger::All(convert_all(children)?),
            TriggerNode::Repeat(child) => Trigger::Repeat(convert_one(child)?),
            TriggerNode::Sequence(children) => Trigger::Sequence(convert_all(children)?),
            TriggerNode::Until { run, stop } => Trigger::Until {
                run: convert_one(run)?,
                stop: convert_one(stop)?,
            },
        })
    }
}

impl Case {
    /// Returns the window function and settings that the case gives. The settings that it leaves
    /// out are inherited from the input.
    pub(super) fn window(&self) -> Result<Window> {
        let mut window = match self.window {
            None => Window::inherited(),
            Some(WindowSpec::Global) => Window::global(),
            Some(WindowSpec::Fixed { size, offset }) => Window::new(Fixed {
                size: duration("size", size)?,
                offset: offset_within(size, offset),
            }),
            Some(WindowSpec::Sliding {
                size,
                period,
                offset,
            }) => Window::new(Sliding {
                size: duration("size", size)?,
                period: duration("period", period)?,
                offset: offset_within(period, offset),
            }),
            Some(WindowSpec::Sessions { gap }) => Window::sessions(duration("gap", gap)?),
        };
        if let Some(lateness) = self.lateness {
            window = window.allowed_lateness(duration("lateness", lateness)?);
        }
        if let Some(trigger) = &self.trigger {
            window = window.trigger(trigger.to_trigger()?);
        }
        if let Some(mode) = self.mode {
            window = window.mode(mode);
        }
        if let Some(pane_time) = self.timestamp {
            window = window.pane_time(pane_time);
        }
        if let Some(emit) = self.on_time {
            window = window.on_time_pane(emit);
        }
        if let Some(emit) = self.closing {
            window = window.closing_pane(emit);
        }
        if self.timing_dependent {
            window = window.timing_dependent();
        }
        Ok(window)
    }

    /// Returns the case's steps as a source of keys and values.
    pub(super) fn script(&self) -> TestStream<(String, i64)> {
        let mut script = TestStream::new();
        for step in &self.steps {
            script = match step {
                Step::Element { key, value, time } => {
                    script.element((key.clone(), *value), Timestamp::from_millis(*time))
                }
                Step::Watermark { watermark } => {
                    script.watermark(Timestamp::from_millis(*watermark))
                }
                Step::Clock { clock } => script.clock(Timestamp::from_millis(*clock)),
            };
        }
        if self.bounded {
            script = script.bounded();
        }
        script
    }
}
