//! When, in processing time, a window's panes come out.
//!
//! A trigger is a tree of plain data. Write its leaves as [`AtWatermark`], [`AtCount`], [`AtPeriod`],
//! [`AfterDelay`] and [`Never`], and combine them with the methods of [`Compose`].

pub(crate) mod machine;
mod syntax;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::in_micros;

pub use syntax::{AfterDelay, AtCount, AtPeriod, AtWatermark, Compose, Never, WatermarkTrigger};

/// The most nodes that a trigger may have.
pub const MAX_TRIGGER_NODES: usize = 256;

/// A condition on which a window fires. The manual's page on pane semantics defines each exactly.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    /// When the watermark passes the window's end, then for each late element.
    #[default]
    Default,
    /// Never, which leaves only the closing firing.
    Never,
    /// Once, after this many elements.
    Count(u64),
    /// Once, this long on the clock after the first element.
    Delay(#[serde(with = "humantime_serde")] Duration),
    /// Once, at the first instant after the first element at which the clock is `offset (mod period)`.
    Aligned {
        /// The time between such instants.
        #[serde(with = "humantime_serde")]
        period: Duration,
        /// How long after the Unix epoch one of them falls.
        #[serde(default, with = "humantime_serde")]
        offset: Duration,
    },
    /// When the watermark passes the window's end.
    Watermark {
        /// Also each time this is ready before then.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        early: Option<Box<Trigger>>,
        /// Also each time this is ready after then.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        late: Option<Box<Trigger>>,
    },
    /// Once, when any of these is ready.
    Any(Vec<Trigger>),
    /// Once, when all of these are ready.
    All(Vec<Trigger>),
    /// Each time this is ready, starting it afresh whenever it is done.
    Repeat(Box<Trigger>),
    /// As each of these in turn, moving on when it is done.
    Sequence(Vec<Trigger>),
    /// As `run`, and one last time when `stop` is ready.
    Until {
        /// The trigger that fires meanwhile.
        run: Box<Trigger>,
        /// The trigger that ends it.
        stop: Box<Trigger>,
    },
}

impl Trigger {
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

    /// Says what is wrong with it, if anything.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let (mut unseen, mut seen) = (vec![self], 0);
        while let Some(node) = unseen.pop() {
            seen += 1;
            if seen > MAX_TRIGGER_NODES {
                return Err(format!("it has more than {MAX_TRIGGER_NODES} parts"));
            }
            let children = node.children();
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
                    "{child:?} can fire more than once, so it cannot be an early or late trigger (those repeat \
                     by themselves), the stop of `until`, or a part of `any` or `all`"
                ));
            }
            unseen.extend(children);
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

    /// Whether it can be done while its window still takes elements.
    pub(crate) fn can_finish(&self) -> bool {
        match self {
            Self::Default | Self::Repeat(_) | Self::Watermark { late: Some(_), .. } => false,
            Self::Sequence(children) => children.iter().all(Self::can_finish),
            _ => true,
        }
    }

    /// Whether it is ready when the watermark passes the window's end, and never before.
    pub fn waits_for_watermark(&self) -> bool {
        matches!(self, Self::Default | Self::Watermark { early: None, .. })
    }

    /// The default trigger of the next grouping, which passes on each pane of this one without waiting.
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
