//! Triggers, which decide when in processing time a window emits its panes.
//!
//! A trigger is a tree of plain data. Write its leaves as [`AtWatermark`], [`AtCount`],
//! [`AtPeriod`], [`AfterDelay`] and [`Never`], and combine them with the methods of [`Compose`].
//!
//! A trigger is *ready* when its condition holds, and *done* when it can never fire again. A window
//! *expires* when the watermark passes its end plus the allowed lateness.

pub(crate) mod machine;
mod syntax;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::in_micros;

pub use syntax::{AfterDelay, AtCount, AtPeriod, AtWatermark, Compose, Never, WatermarkTrigger};

/// The most nodes that a trigger may have.
pub const MAX_TRIGGER_NODES: usize = 256;

/// A condition on which a window fires. The manual's page on pane semantics defines each variant
/// exactly.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    /// Fires when the watermark passes the window's end, and then for each late element.
    #[default]
    Default,
    /// Never fires, so the window emits only one pane, when it expires.
    Never,
    /// Fires once, after this many elements.
    Count(u64),
    /// Fires once, this long in processing time after the first element.
    Delay(#[serde(with = "humantime_serde")] Duration),
    /// Fires once, at the first instant after the first element at which processing time is
    /// `offset (mod period)`.
    Aligned {
        /// The time between such instants.
        #[serde(with = "humantime_serde")]
        period: Duration,
        /// The time from the Unix epoch to one such instant.
        #[serde(default, with = "humantime_serde")]
        offset: Duration,
    },
    /// Fires when the watermark passes the window's end.
    Watermark {
        /// The early trigger. The window also fires each time this trigger is ready before the
        /// watermark passes the window's end.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        early: Option<Box<Trigger>>,
        /// The late trigger. The window also fires each time this trigger is ready after the
        /// watermark has passed the window's end.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        late: Option<Box<Trigger>>,
    },
    /// Fires once, when any of these triggers is ready.
    Any(Vec<Trigger>),
    /// Fires once, when all of these triggers are ready.
    All(Vec<Trigger>),
    /// Fires each time the inner trigger is ready, and restarts that trigger whenever it is done.
    Repeat(Box<Trigger>),
    /// Fires whenever the first of these triggers fires, until that trigger is done, and then
    /// continues in the same way with the next.
    Sequence(Vec<Trigger>),
    /// Fires whenever `run` fires, and one last time when `stop` is ready.
    Until {
        /// The trigger that fires until `stop` is ready.
        run: Box<Trigger>,
        /// The trigger that causes the last firing.
        stop: Box<Trigger>,
    },
}

impl Trigger {
    /// Returns the triggers that are nested directly in this trigger.
    fn children(&self) -> Vec<&Trigger> {
        match self {
            Self::Default
            | Self::Never
            | Self::Count(_)
            | Self::Delay(_)
            | Self::Aligned { .. } => Vec::new(),
            Self::Watermark { early, late } => early.iter().chain(late).map(Box::as_ref).collect(),
            Self::Any(children) | Self::All(children) | Self::Sequence(children) => {
                children.iter().collect()
            }
            Self::Repeat(child) => vec![child],
            Self::Until { run, stop } => vec![run, stop],
        }
    }

    /// Checks the trigger, and returns a description of the first problem.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let mut unvisited = vec![self];
        let mut node_count = 0;
        while let Some(node) = unvisited.pop() {
            node_count += 1;
            if node_count > MAX_TRIGGER_NODES {
                return Err(format!("it has more than {MAX_TRIGGER_NODES} parts"));
            }
            let children = node.children();
            // `single_use` lists the children that are required to fire at most once.
            let single_use = match node {
                Self::Count(0) => return Err("a count must be at least 1".into()),
                Self::Aligned { period, .. } if in_micros(*period) == 0 => {
                    return Err("a period must be at least a microsecond".into());
                }
                Self::Any(_) | Self::All(_) | Self::Sequence(_) if children.len() < 2 => {
                    return Err("`any`, `all` and `sequence` need at least two triggers".into());
                }
                Self::Watermark { .. } | Self::Any(_) | Self::All(_) => &children[..],
                Self::Until { .. } => &children[1..],
                _ => &[],
            };
            if let Some(child) = single_use.iter().find(|child| !child.fires_at_most_once()) {
                return Err(format!(
                    "{child:?} can fire more than once, so it cannot be an early or late trigger \
                     (those repeat by themselves), the stop of `until`, or a part of `any` or `all`"
                ));
            }
            unvisited.extend(children);
        }
        Ok(())
    }

    fn fires_at_most_once(&self) -> bool {
        match self {
            Self::Watermark { early, late } => early.is_none() && late.is_none(),
            Self::Default | Self::Repeat(_) | Self::Sequence(_) | Self::Until { .. } => false,
            _ => true,
        }
    }

    /// Returns whether the trigger can be done while its window still accepts elements.
    pub(crate) fn can_finish(&self) -> bool {
        match self {
            Self::Default | Self::Repeat(_) | Self::Watermark { late: Some(_), .. } => false,
            Self::Sequence(children) => children.iter().all(Self::can_finish),
            _ => true,
        }
    }

    /// Returns whether the trigger is ready when the watermark passes the window's end, and never
    /// before.
    pub fn waits_for_watermark(&self) -> bool {
        matches!(self, Self::Default | Self::Watermark { early: None, .. })
    }

    /// Returns the continuation trigger, as in Beam. After a step that groups by key and window has
    /// used this trigger, the continuation is the default trigger of the next such step. The
    /// continuation fires as soon as a pane of the first step arrives, instead of waiting for a
    /// count or a delay a second time.
    pub(crate) fn continuation(&self) -> Self {
        let one = |child: &Self| Box::new(child.continuation());
        let each = |children: &[Self]| children.iter().map(Self::continuation).collect();
        match self {
            Self::Default | Self::Never => self.clone(),
            Self::Count(_) | Self::Delay(_) | Self::Aligned { .. } => Self::Count(1),
            Self::Watermark { early, late } => Self::Watermark {
                early: early.as_deref().map(one),
                late: late.as_deref().map(one),
            },
            Self::Any(children) => Self::Any(each(children)),
            Self::All(children) => Self::All(each(children)),
            Self::Repeat(child) => Self::Repeat(one(child)),
            Self::Sequence(children) => Self::Sequence(each(children)),
            Self::Until { run, stop } => Self::Until {
                run: one(run),
                stop: one(stop),
            },
        }
    }
}
