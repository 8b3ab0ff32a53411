//! Pattern matching over each key's elements in event-time order, like Flink's CEP library.
//!
//! A [`Pattern`] is a sequence of named *steps*, each with a condition. The elements are called
//! *events*. A step *takes* an event that satisfies its condition, which adds the event to a
//! *partial match*. When every step is satisfied, the partial match becomes a [`Match`]. A
//! *negated* step takes no event, and instead rules out a partial match if an event satisfies its
//! condition.

mod matcher;
mod matches;

use std::sync::Arc;
use std::time::Duration;

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{KeyedSpec, Order};
use matcher::{MatchResult, Matcher};
pub use matches::{Event, Match, PartialMatch};

/// The default limit on the number of partial matches per key, and on the events in one match.
pub const MAX_PARTIAL_MATCHES: usize = 10_000;
/// The greatest number of steps in a pattern.
const MAX_STEPS: usize = 256;

/// A step's condition on an event, given the partial match that the event would extend.
type Condition<V> = Arc<dyn Fn(&V, &PartialMatch<'_, V>) -> bool + Send + Sync>;

/// The rule for which events may come between two consecutive events of a match.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Contiguity {
    /// No events may come between them.
    Strict,
    /// Events that do not satisfy the step's condition may come between them.
    Relaxed,
    /// Any events may come between them.
    NonDeterministic,
}

impl Contiguity {
    /// Returns whether a partial match may ignore an event and keep waiting for the same step.
    fn allows_ignoring(self, satisfies_step: bool) -> bool {
        match self {
            Self::Strict => false,
            Self::Relaxed => !satisfies_step,
            Self::NonDeterministic => true,
        }
    }

    /// Returns the name that checkpoints store. Changing a name would prevent restoring existing
    /// checkpoints.
    fn stored_name(self) -> &'static str {
        match self {
            Self::Strict => "Nothing",
            Self::Relaxed => "Misfits",
            Self::NonDeterministic => "Anything",
        }
    }
}

/// One step of a [`Pattern`].
#[derive(Clone)]
struct Step<V> {
    name: Arc<str>,
    /// The conditions, all of which an event must satisfy.
    conditions: Vec<Condition<V>>,
    /// The contiguity between the previous step's last event and this step's first event.
    contiguity: Contiguity,
    /// The contiguity between this step's own events, if the step repeats.
    inner_contiguity: Contiguity,
    /// The least number of events that the step takes.
    min_count: usize,
    /// The greatest number of events that the step takes.
    max_count: usize,
    is_optional: bool,
    /// Whether an event that satisfies the conditions discards the partial match instead of
    /// extending it.
    is_negated: bool,
}

impl<V> Step<V> {
    /// Returns whether every match must contain an event for this step.
    fn is_required(&self) -> bool {
        !self.is_negated && !self.is_optional && self.min_count > 0
    }

    /// Describes the step. Checkpoints store this text to detect that the pattern has changed.
    fn stored_description(&self) -> String {
        let Self {
            name,
            min_count,
            max_count,
            ..
        } = self;
        let negated = if self.is_negated { "!" } else { "" };
        let optional = if self.is_optional { "?" } else { "" };
        let contiguity = self.contiguity.stored_name();
        let inner_contiguity = self.inner_contiguity.stored_name();
        format!(
            "{negated}{name}{optional}{{{min_count},{max_count}}} {contiguity} {inner_contiguity}"
        )
    }
}

/// The after-match skip rule, which selects the partial matches to discard when a match is found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Skip {
    /// Discards no partial matches, so matches may overlap in any way.
    #[default]
    Nothing,
    /// Discards the partial matches that begin with the same event as the match.
    ToNext,
    /// Discards the partial matches that begin at or before the match's last event, so matches
    /// never overlap.
    PastLast,
    /// Discards the partial matches that begin before the first event that the named step took, and
    /// also any that begin at or before the match's first event.
    ToFirst(&'static str),
    /// Discards the partial matches that begin before the last event that the named step took, and
    /// also any that begin at or before the match's first event.
    ToLast(&'static str),
}

/// A sequence of named steps, each with a condition. See [`PCollection::find`] for an example.
///
/// Start with [`begin`](Self::begin), and add steps with methods such as [`next`](Self::next) and
/// [`followed_by`](Self::followed_by). Modifiers such as [`and`](Self::and), [`times`](Self::times)
/// and [`optional`](Self::optional) apply to the most recently added step.
#[derive(Clone)]
#[must_use = "pass it to `find`"]
pub struct Pattern<V> {
    steps: Vec<Step<V>>,
    /// The time limit from a match's first event to its last event.
    within: Option<Duration>,
    skip: Skip,
    max_partial_matches: usize,
}

/// The reason why a pattern is invalid, and how to fix the pattern.
struct InvalidPattern {
    cause: &'static str,
    help: &'static str,
}

impl<V: Data> Pattern<V> {
    /// Appends a step that takes exactly one event.
    fn add_step(
        mut self,
        name: &str,
        contiguity: Contiguity,
        condition: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        let condition: Condition<V> = Arc::new(move |value, _| condition(value));
        self.steps.push(Step {
            name: name.into(),
            conditions: vec![condition],
            contiguity,
            inner_contiguity: Contiguity::Relaxed,
            min_count: 1,
            max_count: 1,
            is_optional: false,
            is_negated: false,
        });
        self
    }

    /// Changes the most recently added step.
    fn modify_last_step(mut self, modify: impl FnOnce(&mut Step<V>)) -> Self {
        if let Some(step) = self.steps.last_mut() {
            modify(step);
        }
        self
    }

    /// Starts a pattern. Every event that satisfies `condition` begins a partial match.
    pub fn begin(name: &str, condition: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        let empty = Self {
            steps: Vec::new(),
            within: None,
            skip: Skip::Nothing,
            max_partial_matches: MAX_PARTIAL_MATCHES,
        };
        empty.add_step(name, Contiguity::Relaxed, condition)
    }

    /// Adds a step that takes the key's very next event, which must satisfy `condition`.
    pub fn next(self, name: &str, condition: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.add_step(name, Contiguity::Strict, condition)
    }

    /// Adds a step that takes the first later event that satisfies `condition`. Other events in
    /// between are ignored.
    pub fn followed_by(
        self,
        name: &str,
        condition: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.add_step(name, Contiguity::Relaxed, condition)
    }

    /// Adds a step that takes any later event that satisfies `condition`. Each such event leads to
    /// a separate match.
    pub fn followed_by_any(
        self,
        name: &str,
        condition: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.add_step(name, Contiguity::NonDeterministic, condition)
    }

    /// Adds a negated step: the key's very next event must not satisfy `condition`.
    ///
    /// At the end of a pattern, this step also succeeds if no further event arrives before the
    /// partial match would time out.
    pub fn not_next(
        self,
        name: &str,
        condition: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.add_step(name, Contiguity::Strict, condition)
            .modify_last_step(|step| step.is_negated = true)
    }

    /// Adds a negated step: no event may satisfy `condition` before a later step takes an event.
    ///
    /// At the end of a pattern, no event may satisfy `condition` until the time limit is reached,
    /// so the pattern needs [`within`](Self::within).
    pub fn not_followed_by(
        self,
        name: &str,
        condition: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.add_step(name, Contiguity::Relaxed, condition)
            .modify_last_step(|step| step.is_negated = true)
    }

    /// Adds another condition to the last step. This condition also receives the partial match, so
    /// it can compare an event with the events taken so far.
    pub fn and(
        self,
        condition: impl Fn(&V, &PartialMatch<'_, V>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.modify_last_step(|step| step.conditions.push(Arc::new(condition)))
    }

    /// Makes the last step take exactly `count` events. Events that do not satisfy the step's
    /// condition may come between them.
    pub fn times(self, count: usize) -> Self {
        self.times_between(count, count)
    }

    /// Makes the last step take from `min` to `max` events, inclusive. Each possible number of
    /// events leads to a separate match.
    pub fn times_between(self, min: usize, max: usize) -> Self {
        self.modify_last_step(|step| {
            step.min_count = min;
            step.max_count = max;
        })
    }

    /// Makes the last step take one or more events.
    pub fn one_or_more(self) -> Self {
        self.times_between(1, usize::MAX)
    }

    /// Allows the last step to take no events.
    pub fn optional(self) -> Self {
        self.modify_last_step(|step| step.is_optional = true)
    }

    /// Requires the events of the last step to be consecutive, with no other events between them.
    pub fn consecutive(self) -> Self {
        self.modify_last_step(|step| step.inner_contiguity = Contiguity::Strict)
    }

    /// Sets a time limit: a match's last event must be less than `limit` after its first event, in
    /// event time. A partial match that reaches the limit times out.
    pub fn within(self, limit: Duration) -> Self {
        Self {
            within: Some(limit),
            ..self
        }
    }

    /// Sets which partial matches are discarded after each match.
    ///
    /// If several matches are found at once, they are emitted in this order, and the skip rule is
    /// applied after each:
    ///
    /// 1. The match that began first comes first.
    /// 2. Among matches that began together, the longest comes first.
    /// 3. Among matches of equal length, the first event at which they differ decides: the match
    ///    with the earlier step comes first, or else the match with the earlier event.
    pub fn skip(self, skip: Skip) -> Self {
        Self { skip, ..self }
    }

    /// Sets the limit on the number of partial matches per key, and on the events in one partial
    /// match. The job fails if either exceeds the limit. The default is [`MAX_PARTIAL_MATCHES`].
    pub fn max_partial_matches(self, limit: usize) -> Self {
        Self {
            max_partial_matches: limit,
            ..self
        }
    }

    /// Returns the first reason why the pattern is invalid, if there is one.
    fn validate(&self) -> Result<(), InvalidPattern> {
        let invalid = |cause, help| Err(InvalidPattern { cause, help });
        let steps = &self.steps;
        if steps.len() > MAX_STEPS {
            return invalid(
                "it has more than 256 steps",
                "use `times` for repeated steps",
            );
        }
        if steps
            .iter()
            .any(|step| step.max_count == 0 || step.min_count > step.max_count)
        {
            return invalid(
                "a step's number of events is zero or an empty range",
                "give `times` a positive number, and give `times_between` the smaller number first",
            );
        }
        if steps
            .iter()
            .any(|step| step.is_negated && (step.is_optional || step.max_count != 1))
        {
            return invalid(
                "a negated step is optional or repeats",
                "do not use `optional` or a repeat count on a negated step",
            );
        }
        let Some(first_required) = steps.iter().position(Step::is_required) else {
            return invalid(
                "every step is optional, so a match could have no events",
                "make at least one step required",
            );
        };
        if steps[..first_required].iter().any(|step| step.is_negated) {
            return invalid(
                "a negated step has only optional steps before it",
                "make one of the earlier steps required",
            );
        }
        let ends_in_not_followed_by = steps
            .iter()
            .rev()
            .take_while(|step| !step.is_required())
            .any(|step| step.is_negated && step.contiguity != Contiguity::Strict);
        if ends_in_not_followed_by && self.within.is_none() {
            return invalid(
                "it ends in `not_followed_by` without a time limit, so a match could never be \
                 confirmed",
                "add `within`",
            );
        }
        if self.within == Some(Duration::ZERO) {
            return invalid("its time limit is zero", "give `within` a longer duration");
        }
        if let Skip::ToFirst(name) | Skip::ToLast(name) = self.skip
            && !steps
                .iter()
                .any(|step| *step.name == *name && !step.is_negated)
        {
            return invalid(
                "its `skip` rule names no step that takes an event",
                "check the spelling of the step's name",
            );
        }
        Ok(())
    }
}

/// A collection of complete or partial matches, each paired with its key.
pub type Matches<K, V> = PCollection<(K, Match<V>)>;

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Finds the matches of a [`Pattern`] among the values of each key and window.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let charges = pipeline
    ///     .create([(1, at("12:00")), (5, at("12:01")), (900, at("12:02"))])
    ///     .with_timestamps(|&(_, time)| time)
    ///     .map(|(amount, _)| ("card".to_string(), amount));
    /// let probing = Pattern::begin("probe", |&amount| amount < 2)
    ///     .followed_by("large", |&amount| amount > 500)
    ///     .within(mins(10));
    /// let alerts = charges.find(probing).map(|(_, found)| found.last("large").copied()).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(alerts.take(), [Some(900)]);
    /// ```
    ///
    /// Values are matched in event-time order, and values with equal event times in order of
    /// arrival. A match's event time is the time at which the match became complete.
    ///
    /// Each value is buffered until the watermark passes its event time plus the allowed lateness.
    /// A value that arrives after that is [too late](Self::with_too_late).
    ///
    /// A partial match stays in state until an event rules it out or it times out. Without
    /// [`within`](Pattern::within), that may never happen.
    ///
    /// The pipeline fails validation if the input has retractions (elements that cancel earlier
    /// elements) or merging windows, such as sessions.
    #[track_caller]
    pub fn find(self, pattern: Pattern<V>) -> Matches<K, V> {
        let _nesting = self.pipeline.nest("find");
        self.add_matcher(pattern, false).filter_map(Result::ok)
    }

    /// Works like [`find`](Self::find), and also returns a second collection with the partial
    /// matches that time out.
    ///
    /// A partial match times out when it reaches the pattern's time limit, and then has that time
    /// as its event time. It also times out when its window or the input ends, and then has the
    /// last instant of its window as its event time.
    ///
    /// The second collection excludes partial matches that an event ruled out, that the skip rule
    /// discarded, or whose events already form a complete match.
    #[track_caller]
    pub fn find_with_timeouts(self, pattern: Pattern<V>) -> (Matches<K, V>, Matches<K, V>) {
        let _nesting = self.pipeline.nest("find");
        self.add_matcher(pattern, true).split_results()
    }

    /// Adds the pipeline step that runs a pattern for each key and window, and validates the
    /// pattern.
    #[track_caller]
    fn add_matcher(
        self,
        pattern: Pattern<V>,
        emits_timeouts: bool,
    ) -> PCollection<MatchResult<K, V>> {
        let steps: Vec<String> = pattern.steps.iter().map(Step::stored_description).collect();
        // Checkpoints store this description, to detect that the pattern has changed.
        let description = format!("the pattern {}", steps.join(", "));
        let validation = pattern.validate();
        let spec = KeyedSpec {
            order: Order::EventTime,
            // Arrival order decides between equal event times, so a bounded input must be read in
            // order. The array has a flag for each of the two inputs that a keyed step can have.
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let results = self.keyed(
            "match",
            description,
            spec,
            Matcher::new(pattern, emits_timeouts),
        );
        if let Err(InvalidPattern { cause, help }) = validation {
            results.pipeline.builder().add_validation_error(
                results.port.step,
                "invalid",
                format!("the pattern is not valid: {cause}"),
                help,
            );
        }
        results
    }
}
