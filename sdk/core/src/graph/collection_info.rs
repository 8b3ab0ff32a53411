//! What can be known about each collection before the job runs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::{Kind, Mapping, Step};
use crate::connector::source::{Clock, SourceInfo, Watermark};
use crate::error::StepLabel;
use crate::graph::keyed_spec::{KeyedSpec, Order};
use crate::model::trigger::Trigger;
use crate::model::window::{Global, Mode, PaneTime, Strategy};

/// What is known about a collection.
#[derive(Clone, Debug, Default)]
pub struct CollectionInfo {
    /// Whether it ends by itself, and has no watermark or clock steps until then.
    pub bounded: bool,
    /// The settings that a grouping of it would use.
    pub strategy: Strategy,
    /// The longest idle timeout among its sources, if any of them can fall idle.
    pub idle_after: Option<Duration>,
    pub(crate) timed: bool,
    /// The weakest among its unbounded sources.
    pub(crate) watermark: Watermark,
    /// Whether processing time is the machine's, and not recorded in the data.
    pub(crate) wall_clock: bool,
    /// Whether elements keep the windows that an earlier grouping gave them.
    pub(crate) keeps_windows: bool,
    pub(crate) timing_dependent: bool,
    /// Whether each element has a copy in each of several overlapping windows, which no step has grouped yet.
    pub(crate) has_copies: bool,
    /// Whether the trigger is the one that `final_values` leaves, which the user never chose.
    pub(crate) trigger_is_implied: bool,
    /// The sources and groupings that it comes from.
    feeders: BTreeSet<String>,
    /// Whether branches of one of those have met again, so that its order is lost.
    pub(crate) is_rejoined: bool,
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
    /// Whether the order of the elements matters, even as plain records.
    pub(crate) is_ordered: bool,
    pub(crate) retimed: bool,
    pub(crate) rows: Rows,
}

impl Origin {
    fn retracts(&self) -> bool {
        self.multi_pane == Some(Mode::Retracting) && !self.bounded
    }
}

/// How far elements are still the one result of their key and window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rows {
    /// Keys or windows may have changed, or several elements may share them.
    Reshaped,
    /// They are, but some may have been left out.
    Filtered,
    Intact,
}

impl CollectionInfo {
    /// Whether some of its elements can be retractions.
    pub fn has_retractions(&self) -> bool {
        self.retracting_origin().is_some()
    }

    /// The names of the steps whose retractions it has.
    pub fn retracting_steps(&self) -> impl Iterator<Item = &str> {
        self.origins
            .iter()
            .filter(|origin| origin.retracts())
            .map(|origin| &*origin.step.name)
    }

    /// Whether it can hold several panes of one window that do not retract each other.
    pub fn has_unretracted_panes(&self) -> bool {
        self.unretracting_origin().is_some()
    }

    pub(crate) fn unretracting_origin(&self) -> Option<&Origin> {
        self.origins.iter().find(|origin| {
            matches!(
                origin.multi_pane,
                Some(Mode::Accumulating | Mode::Discarding)
            )
        })
    }

    pub(crate) fn retracting_origin(&self) -> Option<&Origin> {
        self.origins.iter().find(|origin| origin.retracts())
    }

    /// Whether elements can come behind the watermark. The late panes of a grouping do not count, since that grouping
    /// has counted the elements that caused them.
    pub(crate) fn has_late_elements(&self) -> bool {
        let can_be_late = self.watermark == Watermark::Estimated || self.strategy.allows_lateness();
        !self.bounded && can_be_late && !self.arrives_in_firings()
    }

    /// Whether it comes in firings, each of which a grouping must add whole before it evaluates its trigger.
    pub(crate) fn arrives_in_firings(&self) -> bool {
        self.origins.iter().any(|origin| !origin.bounded)
    }

    /// Whether it can hold several panes of one window, or records of them, whose order then matters.
    pub(crate) fn has_several_panes(&self) -> bool {
        self.origins.iter().any(|origin| origin.is_ordered)
    }

    /// Whether a grouping of it merges windows.
    pub fn merges(&self) -> bool {
        self.strategy.window.is_merging() && !self.keeps_windows
    }

    fn degrade(&mut self, rows: Rows) {
        self.origins
            .iter_mut()
            .for_each(|origin| origin.rows = origin.rows.min(rows));
    }

    fn of_source(info: &SourceInfo) -> Self {
        Self {
            bounded: info.bounded,
            idle_after: info.idle_timeout(),
            timed: info.timed,
            watermark: if info.bounded {
                Watermark::Exact
            } else {
                info.watermark
            },
            wall_clock: !info.bounded && info.clock == Clock::Wall,
            ..Self::default()
        }
    }

    /// Whether, as a side input, a window of it can change after it is first read.
    pub(crate) fn changes(&self) -> bool {
        !self.bounded && (self.strategy.window.is_global() || self.strategy.allows_lateness())
    }

    /// The two inputs of a join together. The settings and the clock are the first's, but for what concerns lateness.
    fn join(self, other: Self) -> Self {
        let Self {
            mut strategy,
            conflicts,
            timed,
            wall_clock,
            keeps_windows,
            bounded,
            ..
        } = self.clone();
        strategy.lateness = strategy.lateness.max(other.strategy.lateness);
        strategy.too_late = strategy.too_late.or(other.strategy.too_late);
        let wall_clock = wall_clock || (bounded && !other.bounded);
        Self {
            strategy,
            conflicts,
            timed,
            wall_clock,
            keeps_windows,
            ..self.flatten(other)
        }
    }

    fn flatten(mut self, other: Self) -> Self {
        self.conflicts.extend(
            self.strategy
                .differences(&other.strategy)
                .chain(other.conflicts),
        );
        if self.strategy.window.is_merging() && self.keeps_windows != other.keeps_windows {
            self.conflicts.insert("window");
        }
        self.is_rejoined |= other.is_rejoined || !self.feeders.is_disjoint(&other.feeders);
        self.feeders.extend(other.feeders);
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
            idle_after: self.idle_after.max(other.idle_after),
            timed: self.timed && other.timed,
            watermark: self.watermark.min(other.watermark),
            wall_clock: self.wall_clock || other.wall_clock,
            keeps_windows: self.keeps_windows && other.keeps_windows,
            has_copies: self.has_copies || other.has_copies,
            timing_dependent: self.timing_dependent && other.timing_dependent,
            trigger_is_implied: self.trigger_is_implied || other.trigger_is_implied,
            ..self
        }
    }
}

/// Fills in the input of each step, whose needs must be known.
pub(super) fn infer(steps: &mut [Step]) {
    for index in 0..steps.len() {
        let Step {
            kind,
            needs,
            inputs,
            ..
        } = &steps[index];
        let sides = Vec::from_iter(
            inputs
                .iter()
                .map(|port| output(&steps[port.step], port.output)),
        );
        let mut input = match kind {
            Kind::Source(info) => CollectionInfo::of_source(info),
            Kind::Flatten => sides
                .iter()
                .cloned()
                .reduce(CollectionInfo::flatten)
                .unwrap_or_default(),
            Kind::Side { .. } => sides[0].clone(),
            _ => sides
                .iter()
                .cloned()
                .reduce(CollectionInfo::join)
                .unwrap_or_default(),
        };
        // Panes that do not retract cannot be netted out later, so only the closing one is fired.
        let strategy = &mut input.strategy;
        let only_last = matches!(kind, Kind::Grouping) && needs.last_pane && !needs.every_pane;
        if only_last && strategy.is_multi_pane() && strategy.mode != Some(Mode::Retracting) {
            strategy.trigger = Trigger::Never;
        }
        (steps[index].input, steps[index].sides) = (input, sides);
    }
}

/// The shape of one of a step's outputs.
pub(super) fn output(step: &Step, output: usize) -> CollectionInfo {
    let mut shape = step.input.clone();
    shape.degrade(match &step.kind {
        Kind::Map(Mapping::Values | Mapping::ValuesByWindow)
        | Kind::Retime { .. }
        | Kind::Reshuffle => Rows::Intact,
        Kind::Window(window) if window.function.is_none() => Rows::Intact,
        Kind::Map(Mapping::Filter) => Rows::Filtered,
        _ => Rows::Reshaped,
    });
    match &step.kind {
        // Rejected records have no time.
        Kind::Source(info) if output == 1 => {
            shape = CollectionInfo::of_source(&SourceInfo {
                timed: false,
                watermark: Watermark::None,
                clock: Clock::Wall,
                ..info.clone()
            });
        }
        Kind::Sink(_) => {
            shape = CollectionInfo {
                bounded: shape.bounded,
                wall_clock: !shape.bounded,
                ..CollectionInfo::default()
            }
        }
        Kind::Retime { .. } => {
            // The panes of a global window can come back from the end of time to any time at all.
            if !shape.bounded
                && shape
                    .origins
                    .iter()
                    .any(|origin| origin.strategy.window.is_global() && !origin.retimed)
            {
                shape.watermark = shape.watermark.min(Watermark::Estimated);
            }
            shape.timed = true;
            shape
                .origins
                .iter_mut()
                .for_each(|origin| origin.retimed = true);
        }
        Kind::Changelog | Kind::Upserts => shape
            .origins
            .iter_mut()
            .for_each(|origin| origin.multi_pane = None),
        Kind::Changes => {
            shape.strategy.mode = Some(Mode::Retracting);
            shape.origins.push(Origin {
                step: step.label.clone(),
                strategy: Strategy::default(),
                bounded: false,
                multi_pane: Some(Mode::Retracting),
                is_ordered: true,
                retimed: true,
                rows: Rows::Reshaped,
            });
        }
        Kind::Finals if !shape.origins.is_empty() => {
            (shape.strategy.trigger, shape.strategy.timestamp) = (Trigger::Never, PaneTime::End);
            shape.trigger_is_implied = true;
            for origin in &mut shape.origins {
                (origin.multi_pane, origin.is_ordered, origin.retimed) = (None, false, false);
                origin.strategy.timestamp = PaneTime::End;
            }
        }
        Kind::Window(window) => {
            window
                .stated()
                .for_each(|setting| _ = shape.conflicts.remove(setting));
            shape.keeps_windows &= window.function.is_none();
            if let Some(function) = &window.function {
                shape.has_copies = function.grid().is_some_and(|grid| grid.overlap() > 1);
            }
            shape.trigger_is_implied &= window.trigger.is_none();
            shape.timing_dependent |= window.timing_dependent;
            shape.strategy = shape.strategy.restated(window.clone());
        }
        // Too-late elements are plain records behind the watermark, in the window that never expires.
        Kind::Grouping | Kind::Keyed(..) if output == 1 => {
            shape.strategy = Strategy::default();
            shape.origins.clear();
            shape.watermark = shape.watermark.min(Watermark::Estimated);
            shape.keeps_windows = false;
        }
        Kind::Grouping => {
            let (strategy, bounded) = (shape.strategy.clone(), shape.bounded);
            let multi_pane = strategy.mode.filter(|_| strategy.is_multi_pane());
            let is_ordered = multi_pane.is_some() && !bounded;
            shape.origins = vec![Origin {
                step: step.label.clone(),
                strategy,
                bounded,
                multi_pane,
                is_ordered,
                retimed: false,
                rows: Rows::Intact,
            }];
            if shape.strategy.trigger.validate().is_ok() {
                shape.strategy.trigger = shape.strategy.trigger.continuation();
            }
            // Holds make sure that no pane is too late downstream.
            if shape.watermark == Watermark::Estimated {
                shape.watermark = Watermark::Exact;
            }
            (shape.timed, shape.keeps_windows, shape.timing_dependent) = (true, true, false);
            shape.conflicts.clear();
        }
        Kind::Keyed(spec, _) => keyed(&mut shape, spec, step),
        Kind::Side { .. } => {
            // It cannot end before its side input is ready, and a stream's readiness shows only as it goes on.
            shape.wall_clock |= shape.bounded && !step.sides[1].bounded;
            shape.bounded &= step.sides[1].bounded;
        }
        Kind::Stamp => {
            (shape.timed, shape.watermark) = (true, Watermark::Exact);
            shape
                .origins
                .iter_mut()
                .for_each(|origin| origin.retimed = true);
        }
        Kind::Async
        | Kind::Source(_)
        | Kind::Map(_)
        | Kind::Finals
        | Kind::Flatten
        | Kind::Reshuffle => {}
    }
    if matches!(
        step.kind,
        Kind::Source(_) | Kind::Grouping | Kind::Keyed(..)
    ) {
        (shape.feeders, shape.is_rejoined) = ([step.label.name.clone()].into(), false);
        shape.has_copies = false;
    }
    shape
}

/// Turns the shape of a keyed step's input into that of its results, which are plain elements.
fn keyed(shape: &mut CollectionInfo, spec: &KeyedSpec, step: &Step) {
    if spec.ignores_windows {
        shape.strategy.window = Arc::new(Global);
        shape.conflicts.remove("window");
    }
    if spec.waits_for_table {
        shape.watermark = step.sides[0].watermark;
    } else if spec.order != Order::Arrival || spec.retracts {
        shape.watermark = Watermark::Exact;
    }
    // The panes of a global window keep the end of time as their time, which later windows must know.
    shape.origins.retain(|origin| {
        origin.strategy.window.is_global() && !origin.retimed && !spec.ignores_windows
    });
    shape
        .origins
        .iter_mut()
        .for_each(|origin| (origin.multi_pane, origin.is_ordered) = (None, false));
    // So has what is left of a state that lasts as long as the global window.
    if spec.emits_on_expiry && spec.lifetime.is_none() && shape.strategy.window.is_global() {
        shape.origins.push(Origin {
            step: step.label.clone(),
            strategy: Strategy::default(),
            bounded: true,
            multi_pane: None,
            is_ordered: false,
            retimed: false,
            rows: Rows::Reshaped,
        });
    }
    shape.keeps_windows = !shape.strategy.window.is_global() || !shape.origins.is_empty();
    if spec.retracts {
        (shape.strategy.mode, shape.timed, shape.keeps_windows) =
            (Some(Mode::Retracting), true, true);
        shape.origins = vec![Origin {
            step: step.label.clone(),
            strategy: Strategy::default(),
            bounded: false,
            multi_pane: Some(Mode::Retracting),
            is_ordered: true,
            retimed: false,
            rows: Rows::Reshaped,
        }];
    }
}
