//! The case format, and its translation into the public API. Times and durations are milliseconds.

use std::collections::HashMap;

use panewise::prelude::*;
use panewise::window::{Fixed, Sliding};
use panewise::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

/// One case, or under `then` its second grouping.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Case {
    pub(super) name: Option<String>,
    window: Option<WindowSpec>,
    trigger: Option<TriggerSpec>,
    mode: Option<Mode>,
    lateness: Option<i64>,
    timestamp: Option<PaneTime>,
    on_time: Option<Emit>,
    closing: Option<Emit>,
    #[serde(default)]
    timing_dependent: bool,
    #[serde(default)]
    pub(super) aggregate: Aggregate,
    pub(super) rekey: Option<Rekey>,
    pub(super) then: Option<Box<Case>>,
    #[serde(default)]
    bounded: bool,
    #[serde(default)]
    steps: Vec<Step>,
    #[serde(rename = "note")]
    _note: Option<IgnoredAny>,
    #[serde(rename = "source")]
    _source: Option<IgnoredAny>,
    #[serde(rename = "expect")]
    _expect: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aggregate {
    #[default]
    Sum,
    Count,
    Max,
    List,
}

#[derive(Clone, Deserialize)]
#[serde(
    rename_all = "snake_case",
    expecting = "rekey must be \"value\", or a map from old keys to new ones"
)]
pub(super) enum Rekey {
    Value,
    #[serde(untagged)]
    Map(HashMap<String, String>),
}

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

/// A [`Node`], where `"watermark"` is short for `{"watermark":{}}`.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct TriggerSpec(Box<Node>);

impl TryFrom<Value> for TriggerSpec {
    type Error = serde_json::Error;

    fn try_from(value: Value) -> serde_json::Result<Self> {
        serde_json::from_value(if value == "watermark" {
            json!({"watermark": {}})
        } else {
            value
        })
        .map(Self)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Node {
    Default,
    Never,
    Count(i64),
    Delay(i64),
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
    Until {
        run: TriggerSpec,
        stop: TriggerSpec,
    },
}

/// The API's types hold no negative amounts, so these are refused here.
fn unsigned(what: &str, amount: i64) -> Result<u64> {
    amount
        .try_into()
        .map_err(|_| Error::refused("invalid", format_args!("the {what} cannot be {amount}")))
}

fn duration(what: &str, amount: i64) -> Result<Duration> {
    unsigned(what, amount).map(millis)
}

/// Any offset is the same as its remainder, which is not negative.
fn offset_within(period: i64, offset: Option<i64>) -> Duration {
    millis(
        offset
            .and_then(|offset| offset.checked_rem_euclid(period))
            .unwrap_or(0)
            .unsigned_abs(),
    )
}

impl TriggerSpec {
    fn to_trigger(&self) -> Result<Trigger> {
        let one = |spec: &Self| spec.to_trigger().map(Box::new);
        let each = |specs: &[Self]| specs.iter().map(Self::to_trigger).collect::<Result<_>>();
        Ok(match &*self.0 {
            Node::Default => Trigger::Default,
            Node::Never => Trigger::Never,
            Node::Count(count) => Trigger::Count(unsigned("count", *count)?),
            Node::Delay(delay) => Trigger::Delay(duration("delay", *delay)?),
            Node::Aligned { period, offset } => {
                AtPeriod(duration("period", *period)?).offset(offset_within(*period, *offset))
            }
            Node::Watermark { early, late } => Trigger::Watermark {
                early: early.as_ref().map(one).transpose()?,
                late: late.as_ref().map(one).transpose()?,
            },
            Node::Any(children) => Trigger::Any(each(children)?),
            Node::All(children) => Trigger::All(each(children)?),
            Node::Repeat(child) => Trigger::Repeat(one(child)?),
            Node::Sequence(children) => Trigger::Sequence(each(children)?),
            Node::Until { run, stop } => Trigger::Until {
                run: one(run)?,
                stop: one(stop)?,
            },
        })
    }
}

/// Applies a setting if the case states it.
fn state<T>(window: Window, setting: Option<T>, apply: impl FnOnce(Window, T) -> Window) -> Window {
    match setting {
        Some(setting) => apply(window, setting),
        None => window,
    }
}

impl Case {
    /// The settings that it states.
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
        let lateness = self
            .lateness
            .map(|lateness| duration("lateness", lateness))
            .transpose()?;
        window = state(
            window,
            self.trigger
                .as_ref()
                .map(TriggerSpec::to_trigger)
                .transpose()?,
            Window::trigger,
        );
        window = state(window, lateness, Window::allowed_lateness);
        window = state(window, self.mode, Window::mode);
        window = state(window, self.timestamp, Window::pane_time);
        window = state(window, self.on_time, Window::on_time_pane);
        window = state(window, self.closing, Window::closing_pane);
        Ok(if self.timing_dependent {
            window.timing_dependent()
        } else {
            window
        })
    }

    pub(super) fn script(&self) -> TestStream<(String, i64)> {
        let at = Timestamp::from_millis;
        let script = self
            .steps
            .iter()
            .fold(TestStream::new(), |script, step| match step {
                Step::Element { key, value, time } => {
                    script.element((key.clone(), *value), at(*time))
                }
                Step::Watermark { watermark } => script.watermark(at(*watermark)),
                Step::Clock { clock } => script.clock(at(*clock)),
            });
        if self.bounded {
            script.bounded()
        } else {
            script
        }
    }
}
