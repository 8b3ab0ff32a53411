//! Infers the properties of each collection before the job runs, from the sources forwards.
//!
//! A *grouping* is a step that groups or combines by key and window, and emits panes. A *keyed
//! step* runs a function with state and timers for each key, as a stateful `DoFn` or a join does.
//! In retracting mode, a *retraction* is a flagged copy of an earlier pane, which cancels that
//! pane. *Plain records* are elements that later steps treat as independent data, and not as
//! versions of a window's result. An element is *too late* if it arrives after its window has
//! expired.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::{Kind, Mapping, Step};
use crate::connector::source::{Clock, SourceInfo, Watermark};
use crate::error::StepLabel;
use crate::graph::keyed_spec::{KeyedSpec, Order};
use crate::model::trigger::Trigger;
use crate::model::window::{Global, Mode, PaneTime, Strategy};

/// The properties of a collection that are known before the job runs.
#[derive(Clone, Debug, Default)]
pub struct CollectionInfo {
    /// Whether the collection ends by itself, with no watermark or processing-time updates before
    /// its end. This is false for a replay, which is a finite input that is read as a stream.
    pub bounded: bool,
    /// The windowing strategy that a grouping of the collection would use.
    pub strategy: Strategy,
    /// The longest idle timeout among the collection's sources, if any source has one. A source
    /// that has no input for that long stops holding the watermark back.
    pub idle_after: Option<Duration>,
    /// Whether the elements have event times.
    pub(crate) timed: bool,
    /// The guarantee that the collection's watermark gives: `None` (it does not move until the
    /// input ends), `Estimated` (elements may arrive behind it) or `Exact` (none should). A step
    /// with several inputs has the weakest of their guarantees, where `None` is the weakest and
    /// `Exact` the strongest. A bounded source counts as `Exact`.
    pub(crate) watermark: Watermark,
    /// Whether processing time is the wall clock, as opposed to times that the source supplies.
    pub(crate) wall_clock: bool,
    /// Whether elements keep the windows that an earlier grouping gave them.
    pub(crate) has_assigned_windows: bool,
    /// Whether the user has accepted, with `timing_dependent()`, that the next grouping's results
    /// may depend on when an earlier grouping fired.
    pub(crate) timing_dependent: bool,
    /// Whether each element has a copy in each of several overlapping windows, which no step has
    /// grouped yet.
    pub(crate) has_sliding_copies: bool,
    /// Whether the trigger is the `Never` that the `final_values` transform sets on its output, and
    /// the user has not set another since. That transform keeps only each window's final result.
    pub(crate) trigger_is_implied: bool,
    /// The name of the nearest source, grouping or keyed step on each path upstream from the
    /// collection.
    producers: BTreeSet<String>,
    /// Whether two branches from the output of one of the `producers` have been flattened together,
    /// which loses the order of the elements.
    pub(crate) is_rejoined: bool,
    /// The window settings that differ between flattened inputs and have not been set again since.
    pub(crate) conflicts: BTreeSet<&'static str>,
    /// The *origins*, which are the steps whose panes the collection holds: usually the nearest
    /// grouping on each path upstream. The list is empty if the elements do not come from panes.
    pub(crate) origins: Vec<Origin>,
}

/// An upstream step that produces panes, usually a grouping, and what later steps have done to
/// those panes.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) step: StepLabel,
    /// The windowing strategy of the upstream step.
    pub(crate) strategy: Strategy,
    /// Whether the input of the upstream step is bounded.
    pub(crate) bounded: bool,
    /// The accumulation mode, if a window can have several panes and no later step has turned the
    /// panes into plain records.
    pub(crate) multi_pane_mode: Option<Mode>,
    /// Whether later elements update earlier ones, so that their order must be kept. This stays
    /// true when the panes are turned into a changelog of plain records.
    pub(crate) order_matters: bool,
    /// Whether a later step has given the panes new event times.
    pub(crate) retimed: bool,
    /// Whether there is still one element for each key and window.
    pub(crate) uniqueness: Uniqueness,
}

impl Origin {
    /// Returns whether the panes can include retractions.
    fn retracts(&self) -> bool {
        self.multi_pane_mode == Some(Mode::Retracting) && !self.bounded
    }
}

/// The degree to which each element is still the only result for its key and window. The variants
/// are ordered from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Uniqueness {
    /// Keys or windows may have changed, or several elements may share them.
    Reshaped,
    /// Each element is the only result for its key and window, but some may have been removed.
    Filtered,
    /// Every result is present, with its original key and window.
    Intact,
}

impl CollectionInfo {
    /// Returns whether the collection can contain retractions.
    pub fn has_retractions(&self) -> bool {
        self.retracting_origin().is_some()
    }

    /// Returns the names of the steps whose retractions the collection contains.
    pub fn retracting_steps(&self) -> impl Iterator<Item = &str> {
        self.origins
            .iter()
            .filter(|origin| origin.retracts())
            .map(|origin| &*origin.step.name)
    }

    /// Returns whether the collection can hold several panes of one window that do not retract each
    /// other.
    pub fn has_unretracted_panes(&self) -> bool {
        self.multi_pane_origin_without_retractions().is_some()
    }

    /// Returns the first origin that emits several panes per window without retractions.
    pub(crate) fn multi_pane_origin_without_retractions(&self) -> Option<&Origin> {
        self.origins.iter().find(|origin| {
            matches!(
                origin.multi_pane_mode,
                Some(Mode::Accumulating | Mode::Discarding)
            )
        })
    }

    /// Returns the first origin whose retractions the collection contains.
    pub(crate) fn retracting_origin(&self) -> Option<&Origin> {
        self.origins.iter().find(|origin| origin.retracts())
    }

    /// Returns whether elements can arrive behind the watermark. The late panes of a grouping do
    /// not count, because that grouping has already counted the late elements that caused them.
    pub(crate) fn has_late_elements(&self) -> bool {
        let can_be_late = self.watermark == Watermark::Estimated || self.strategy.allows_lateness();
        !self.bounded && can_be_late && !self.arrives_in_firings()
    }

    /// Returns whether the elements arrive as the firings of an upstream grouping. A firing is a
    /// new pane together with the retractions of the panes that it replaces. A downstream grouping
    /// must add a whole firing before it evaluates its trigger.
    pub(crate) fn arrives_in_firings(&self) -> bool {
        self.origins.iter().any(|origin| !origin.bounded)
    }

    /// Returns whether the collection can hold several panes of one window, or records made from
    /// such panes. The order of the elements then matters.
    pub(crate) fn has_several_panes(&self) -> bool {
        self.origins.iter().any(|origin| origin.order_matters)
    }

    /// Returns whether a grouping of the collection merges windows.
    pub fn merges(&self) -> bool {
        self.strategy.window.is_merging() && !self.has_assigned_windows
    }

    /// Lowers the [`Uniqueness`] of every origin to at most `uniqueness`.
    fn limit_uniqueness(&mut self, uniqueness: Uniqueness) {
        for origin in &mut self.origins {
            origin.uniqueness = origin.uniqueness.min(uniqueness);
        }
    }

    /// Records that the elements have been given new event times.
    fn set_retimed(&mut self) {
        self.timed = true;
        for origin in &mut self.origins {
            origin.retimed = true;
        }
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

    /// For a collection that is used as a side input, returns whether a window's contents can
    /// change after they are first read.
    pub(crate) fn changes(&self) -> bool {
        !self.bounded && (self.strategy.window.is_global() || self.strategy.allows_lateness())
    }

    /// Combines the two inputs of a join. The window settings and processing time come from the
    /// first input, except that the allowed lateness is the greater of the two, and the second
    /// input's policy for too-late elements (drop them or fail) applies if the first input has
    /// none.
    fn join(self, other: Self) -> Self {
        let Self {
            mut strategy,
            conflicts,
            timed,
            wall_clock,
            has_assigned_windows,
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
            has_assigned_windows,
            ..self.flatten(other)
        }
    }

    /// Combines two inputs of a flatten, and records the window settings in which they differ.
    fn flatten(mut self, other: Self) -> Self {
        self.conflicts.extend(
            self.strategy
                .differences(&other.strategy)
                .chain(other.conflicts),
        );
        if self.strategy.window.is_merging()
            && self.has_assigned_windows != other.has_assigned_windows
        {
            self.conflicts.insert("window");
        }
        self.is_rejoined |= other.is_rejoined || !self.producers.is_disjoint(&other.producers);
        self.producers.extend(other.producers);
        for origin in other.origins {
            let same = |known: &Origin| {
                (&known.step, known.multi_pane_mode, known.retimed)
                    == (&origin.step, origin.multi_pane_mode, origin.retimed)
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
            has_assigned_windows: self.has_assigned_windows && other.has_assigned_windows,
            has_sliding_copies: self.has_sliding_copies || other.has_sliding_copies,
            timing_dependent: self.timing_dependent && other.timing_dependent,
            trigger_is_implied: self.trigger_is_implied || other.trigger_is_implied,
            ..self
        }
    }
}

/// Fills in `input` and `input_infos` of each step. The steps' `needs`, which say what later steps
/// require of their output, must already be inferred.
pub(super) fn infer(steps: &mut [Step]) {
    for index in 0..steps.len() {
        let Step {
            kind,
            needs,
            inputs,
            ..
        } = &steps[index];
        let input_infos: Vec<_> = inputs
            .iter()
            .map(|port| output(&steps[port.step], port.output))
            .collect();
        let mut input = match kind {
            Kind::Source(info) => CollectionInfo::of_source(info),
            Kind::Flatten => input_infos
                .iter()
                .cloned()
                .reduce(CollectionInfo::flatten)
                .unwrap_or_default(),
            // A side input does not affect the properties of the main input.
            Kind::Side { .. } => input_infos[0].clone(),
            _ => input_infos
                .iter()
                .cloned()
                .reduce(CollectionInfo::join)
                .unwrap_or_default(),
        };
        // If only each window's last pane is needed and the panes do not retract, no later step
        // could cancel the earlier panes. So the grouping gets the trigger `Never`, and fires only
        // when a window expires.
        let strategy = &mut input.strategy;
        let only_last = matches!(kind, Kind::Grouping) && needs.last_pane && !needs.every_pane;
        if only_last && strategy.is_multi_pane() && strategy.mode != Some(Mode::Retracting) {
            strategy.trigger = Trigger::Never;
        }
        steps[index].input = input;
        steps[index].input_infos = input_infos;
    }
}

/// Returns the properties of one of a step's outputs.
pub(super) fn output(step: &Step, output: usize) -> CollectionInfo {
    let mut info = step.input.clone();
    // The `Values` mappings change only the value of each key-value pair, and `Retime` changes only
    // event times.
    info.limit_uniqueness(match &step.kind {
        Kind::Map(Mapping::Values | Mapping::ValuesByWindow)
        | Kind::Retime { .. }
        | Kind::Reshuffle => Uniqueness::Intact,
        Kind::Window(window) if window.function.is_none() => Uniqueness::Intact,
        Kind::Map(Mapping::Filter) => Uniqueness::Filtered,
        _ => Uniqueness::Reshaped,
    });
    match &step.kind {
        // A source's output 1 holds the records that it could not decode, which have no time.
        Kind::Source(source) if output == 1 => {
            info = CollectionInfo::of_source(&SourceInfo {
                timed: false,
                watermark: Watermark::None,
                clock: Clock::Wall,
                ..source.clone()
            });
        }
        // A sink's output holds the records that it could not write.
        Kind::Sink(_) => {
            info = CollectionInfo {
                bounded: info.bounded,
                wall_clock: !info.bounded,
                ..CollectionInfo::default()
            }
        }
        Kind::Retime { .. } => {
            // Panes of the global window have the end of time as their event time, so a new event
            // time can be any distance behind the watermark.
            if !info.bounded
                && info
                    .origins
                    .iter()
                    .any(|origin| origin.strategy.window.is_global() && !origin.retimed)
            {
                info.watermark = info.watermark.min(Watermark::Estimated);
            }
            info.set_retimed();
        }
        // These steps turn panes and retractions into plain records that describe changes.
        Kind::ToChangelog | Kind::Upserts => {
            for origin in &mut info.origins {
                origin.multi_pane_mode = None;
            }
        }
        // This step turns plain records into insertions and retractions.
        Kind::FromChanges => {
            info.strategy.mode = Some(Mode::Retracting);
            info.origins.push(Origin {
                step: step.label.clone(),
                strategy: Strategy::default(),
                bounded: false,
                multi_pane_mode: Some(Mode::Retracting),
                order_matters: true,
                retimed: true,
                uniqueness: Uniqueness::Reshaped,
            });
        }
        // This step leaves one pane for each window, whose event time is the window's last instant
        // (`PaneTime::End`).
        Kind::FinalValues if !info.origins.is_empty() => {
            info.strategy.trigger = Trigger::Never;
            info.strategy.timestamp = PaneTime::End;
            info.trigger_is_implied = true;
            for origin in &mut info.origins {
                origin.multi_pane_mode = None;
                origin.order_matters = false;
                origin.retimed = false;
                origin.strategy.timestamp = PaneTime::End;
            }
        }
        Kind::Window(window) => {
            for setting in window.explicit_settings() {
                info.conflicts.remove(setting);
            }
            info.has_assigned_windows &= window.function.is_none();
            if let Some(function) = &window.function {
                // A window function has a `grid` if its windows have a fixed size and period.
                info.has_sliding_copies = function
                    .grid()
                    .is_some_and(|grid| grid.windows_per_element() > 1);
            }
            info.trigger_is_implied &= window.trigger.is_none();
            info.timing_dependent |= window.timing_dependent;
            info.strategy = info.strategy.overridden_by(window.clone());
        }
        // Output 1 holds the too-late elements, which are plain records behind the watermark. They
        // are in the global window, which never expires.
        Kind::Grouping | Kind::Keyed { .. } if output == 1 => {
            info.strategy = Strategy::default();
            info.origins.clear();
            info.watermark = info.watermark.min(Watermark::Estimated);
            info.has_assigned_windows = false;
        }
        Kind::Grouping => {
            let strategy = info.strategy.clone();
            let bounded = info.bounded;
            let multi_pane_mode = if strategy.is_multi_pane() {
                strategy.mode
            } else {
                None
            };
            let order_matters = multi_pane_mode.is_some() && !bounded;
            info.origins = vec![Origin {
                step: step.label.clone(),
                strategy,
                bounded,
                multi_pane_mode,
                order_matters,
                retimed: false,
                uniqueness: Uniqueness::Intact,
            }];
            // As in Beam, the next grouping inherits the continuation of the trigger, which passes
            // each pane on without further waiting.
            if info.strategy.trigger.validate().is_ok() {
                info.strategy.trigger = info.strategy.trigger.continuation();
            }
            // Watermark holds ensure that no pane is too late downstream.
            if info.watermark == Watermark::Estimated {
                info.watermark = Watermark::Exact;
            }
            info.timed = true;
            info.has_assigned_windows = true;
            info.timing_dependent = false;
            info.conflicts.clear();
        }
        Kind::Keyed { spec, .. } => apply_keyed_step(&mut info, spec, step),
        Kind::Side { .. } => {
            // The step cannot end before its side input is ready. An unbounded side input becomes
            // ready only while the job runs as a stream, so such a side input makes the output
            // unbounded too.
            info.wall_clock |= info.bounded && !step.input_infos[1].bounded;
            info.bounded &= step.input_infos[1].bounded;
        }
        // This step gives each element the processing time as its event time.
        Kind::ProcessingTimeStamps => {
            info.watermark = Watermark::Exact;
            info.set_retimed();
        }
        Kind::Async
        | Kind::Source(_)
        | Kind::Map(_)
        | Kind::FinalValues
        | Kind::Flatten
        | Kind::Reshuffle => {}
    }
    if matches!(
        step.kind,
        Kind::Source(_) | Kind::Grouping | Kind::Keyed { .. }
    ) {
        info.producers = [step.label.name.clone()].into();
        info.is_rejoined = false;
        info.has_sliding_copies = false;
    }
    info
}

/// Turns the properties of a keyed step's input into the properties of its results, which are plain
/// records unless the step emits retractions.
fn apply_keyed_step(info: &mut CollectionInfo, spec: &KeyedSpec, step: &Step) {
    if spec.ignores_windows {
        info.strategy.window = Arc::new(Global);
        info.conflicts.remove("window");
    }
    // In a join with a lookup table, the table is the second input, and the step never waits for
    // the table's watermark.
    if spec.waits_for_lookup_side {
        info.watermark = step.input_infos[0].watermark;
    } else if spec.order != Order::Arrival || spec.retracts {
        info.watermark = Watermark::Exact;
    }
    // Panes of the global window keep the end of time as their event time. Their origins are kept
    // so that validation can reject a later step that assigns windows by that time.
    info.origins.retain(|origin| {
        origin.strategy.window.is_global() && !origin.retimed && !spec.ignores_windows
    });
    for origin in &mut info.origins {
        origin.multi_pane_mode = None;
        origin.order_matters = false;
    }
    // Output that is emitted when the global window's state expires also has the end of time as its
    // event time. A `lifetime` (time to live) would make the state expire earlier.
    if spec.emits_on_expiry && spec.lifetime.is_none() && info.strategy.window.is_global() {
        info.origins.push(Origin {
            step: step.label.clone(),
            strategy: Strategy::default(),
            bounded: true,
            multi_pane_mode: None,
            order_matters: false,
            retimed: false,
            uniqueness: Uniqueness::Reshaped,
        });
    }
    info.has_assigned_windows = !info.strategy.window.is_global() || !info.origins.is_empty();
    if spec.retracts {
        info.strategy.mode = Some(Mode::Retracting);
        info.timed = true;
        info.has_assigned_windows = true;
        info.origins = vec![Origin {
            step: step.label.clone(),
            strategy: Strategy::default(),
            bounded: false,
            multi_pane_mode: Some(Mode::Retracting),
            order_matters: true,
            retimed: false,
            uniqueness: Uniqueness::Reshaped,
        }];
    }
}
