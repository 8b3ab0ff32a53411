//! What can be known about each collection before the job runs.

use std::collections::BTreeSet;

use super::{Kind, Step};
use crate::error::StepLabel;
use crate::source::{Clock, SourceInfo, Watermark};
use crate::trigger::Trigger;
use crate::window::{Mode, Strategy};

/// What is known about a collection.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// Whether it ends by itself, and has no watermark or clock steps until then.
    pub bounded: bool,
    /// The settings that a grouping of it would use.
    pub strategy: Strategy,
    pub(crate) timed: bool,
    /// The weakest among its unbounded sources.
    pub(crate) watermark: Watermark,
    /// Whether processing time is the machine's, and not recorded in the data.
    pub(crate) wall_clock: bool,
    /// Whether elements keep the windows that an earlier grouping gave them.
    pub(crate) keeps_windows: bool,
    pub(crate) timing_dependent: bool,
    /// The settings that differ between flattened inputs and have not been restated.
    pub(crate) conflicts: BTreeSet<&'static str>,
    /// The nearest groupings upstream.
    pub(crate) origins: Vec<Origin>,
}

/// A grouping upstream, and what has become of its panes since.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) step: StepLabel,
    pub(crate) strategy: Strategy,
    pub(crate) bounded: bool,
    /// The mode, while elements are still several panes for one window and not plain records.
    pub(crate) multi_pane: Option<Mode>,
    pub(crate) retimed: bool,
}

impl Shape {
    /// Whether some of its elements can be retractions.
    pub fn has_retractions(&self) -> bool {
        self.retracting_origin().is_some()
    }

    pub(crate) fn retracting_origin(&self) -> Option<&Origin> {
        self.origins.iter().find(|origin| origin.multi_pane == Some(Mode::Retracting) && !origin.bounded)
    }

    /// Whether it comes in firings, each of which must cross a shuffle in one piece.
    pub fn arrives_in_firings(&self) -> bool {
        self.origins.iter().any(|origin| !origin.bounded)
    }

    /// Whether it can hold several panes of one window, or records of them, whose order then matters.
    pub(crate) fn has_several_panes(&self) -> bool {
        self.origins.iter().any(|origin| !origin.bounded && origin.strategy.is_multi_pane())
    }

    /// Whether a grouping of it merges windows.
    pub(crate) fn merges(&self) -> bool {
        self.strategy.window.is_merging() && !self.keeps_windows
    }

    fn of_source(info: &SourceInfo) -> Self {
        Self {
            bounded: info.bounded,
            timed: info.timed,
            watermark: if info.bounded { Watermark::Exact } else { info.watermark },
            wall_clock: !info.bounded && info.clock == Clock::Wall,
            ..Self::default()
        }
    }

    fn flatten(mut self, other: Self) -> Self {
        self.conflicts.extend(self.strategy.differences(&other.strategy).chain(other.conflicts));
        if self.strategy.window.is_merging() && self.keeps_windows != other.keeps_windows {
            self.conflicts.insert("window");
        }
        for origin in other.origins {
            let same = |known: &Origin| {
                (&known.step, known.multi_pane, known.retimed)
                    == (&origin.step, origin.multi_pane, origin.retimed)
            };
            if !self.origins.iter().any(same) {
                self.origins.push(origin);
            }
        }
        Self {
            bounded: self.bounded && other.bounded,
            timed: self.timed && other.timed,
            watermark: self.watermark.min(other.watermark),
            wall_clock: self.wall_clock || other.wall_clock,
            keeps_windows: self.keeps_windows && other.keeps_windows,
            timing_dependent: self.timing_dependent && other.timing_dependent,
            ..self
        }
    }
}

/// What the steps after a collection need of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// A grouping follows, so the watermark must be held back for panes that are still to come.
    pub(crate) progress: bool,
    /// A step other than a grouping can tell whether windows have been assigned.
    pub(crate) windows: bool,
    /// A step can tell a window's earlier panes from their absence.
    every_pane: bool,
    /// A step wants only each window's last pane.
    last_pane: bool,
}

/// Fills in the input and the needs of each step.
pub(super) fn infer(steps: &mut [Step]) {
    for index in (0..steps.len()).rev() {
        let Step { kind, needs, inputs, .. } = &steps[index];
        let progress = needs.progress || matches!(kind, Kind::Grouping);
        let windows = match kind {
            Kind::Grouping => false,
            Kind::Map { reads_windows: false } | Kind::Flatten | Kind::Reshuffle => needs.windows,
            Kind::Window(window) if window.function.is_none() => needs.windows,
            _ => true,
        };
        let (every_pane, wants_last) = match kind {
            Kind::Finals => (false, true),
            Kind::Grouping | Kind::Changelog | Kind::Sink(_) => (true, false),
            _ => (needs.every_pane, needs.last_pane),
        };
        for port in inputs.clone() {
            let Step { kind, needs, .. } = &mut steps[port.step];
            let is_too_late = matches!(kind, Kind::Grouping) && port.output == 1;
            needs.progress |= progress;
            needs.windows |= windows;
            needs.every_pane |= every_pane && !is_too_late;
            needs.last_pane |= wants_last && !is_too_late;
        }
    }
    for index in 0..steps.len() {
        let Step { kind, needs, inputs, .. } = &steps[index];
        let mut input = match kind {
            Kind::Source(info) => Shape::of_source(info),
            _ => inputs
                .iter()
                .map(|port| output(&steps[port.step], port.output))
                .reduce(Shape::flatten)
                .unwrap_or_default(),
        };
        // Panes that do not retract cannot be netted out later, so only the closing one is fired.
        let strategy = &mut input.strategy;
        let only_last = matches!(kind, Kind::Grouping) && needs.last_pane && !needs.every_pane;
        if only_last && strategy.is_multi_pane() && strategy.mode != Some(Mode::Retracting) {
            strategy.trigger = Trigger::Never;
        }
        steps[index].input = input;
    }
}

/// The shape of one of a step's outputs.
pub(super) fn output(step: &Step, output: usize) -> Shape {
    let mut shape = step.input.clone();
    match &step.kind {
        // Rejected records have no time.
        Kind::Source(info) if output == 1 => {
            shape = Shape::of_source(&SourceInfo {
                timed: false,
                watermark: Watermark::None,
                clock: Clock::Wall,
                ..info.clone()
            });
        }
        Kind::Retime { .. } => {
            // The panes of a global window can come back from the end of time to any time at all.
            if !shape.bounded && shape.origins.iter().any(|origin| origin.strategy.window.is_global()) {
                shape.watermark = shape.watermark.min(Watermark::Estimated);
            }
            shape.timed = true;
            shape.origins.iter_mut().for_each(|origin| origin.retimed = true);
        }
        Kind::Changelog => shape.origins.iter_mut().for_each(|origin| origin.multi_pane = None),
        Kind::Finals => {
            shape.origins.iter_mut().for_each(|origin| origin.multi_pane = None);
            shape.strategy.trigger = Trigger::Never;
        }
        Kind::Window(window) => {
            window.stated().for_each(|setting| _ = shape.conflicts.remove(setting));
            shape.keeps_windows &= window.function.is_none();
            shape.timing_dependent |= window.timing_dependent;
            shape.strategy = shape.strategy.restated(window.clone());
        }
        // Too-late elements are plain records behind the watermark, in the window that never expires.
        Kind::Grouping if output == 1 => {
            shape.strategy = Strategy::default();
            shape.origins.clear();
            shape.watermark = shape.watermark.min(Watermark::Estimated);
            shape.keeps_windows = false;
        }
        Kind::Grouping => {
            let strategy = shape.strategy.clone();
            let multi_pane = strategy.mode.filter(|_| strategy.is_multi_pane());
            if strategy.trigger.validate().is_ok() {
                shape.strategy.trigger = strategy.trigger.continuation();
            }
            shape.origins = vec![Origin {
                step: step.label.clone(),
                strategy,
                bounded: shape.bounded,
                multi_pane,
                retimed: false,
            }];
            // Holds make sure that no pane is too late downstream.
            if shape.watermark == Watermark::Estimated {
                shape.watermark = Watermark::Exact;
            }
            (shape.timed, shape.keeps_windows, shape.timing_dependent) = (true, true, false);
            shape.conflicts.clear();
        }
        Kind::Source(_) | Kind::Map { .. } | Kind::Flatten | Kind::Reshuffle | Kind::Sink(_) => {}
    }
    shape
}
