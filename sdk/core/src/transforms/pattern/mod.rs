//! Patterns over each key's elements, in order of event time.

mod matcher;
mod matches;

use std::sync::Arc;
use std::time::Duration;

use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::operators::keyed::{KeyedSpec, Order};
use matcher::Matcher;
pub use matches::{Event, Match, PartialMatch};

/// The default limit on the partial matches of one key, and on the events of one match.
pub const MAX_PARTIAL_MATCHES: usize = 10_000;
const MAX_STEPS: usize = 256;

type Test<V> = Arc<dyn Fn(&V, &PartialMatch<'_, V>) -> bool + Send + Sync>;

/// What may come between an event and the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Link {
    Nothing,
    /// Events that do not fit.
    Misfits,
    Anything,
}

#[derive(Clone)]
struct Step<V> {
    name: Arc<str>,
    tests: Vec<Test<V>>,
    /// To the step before, and between its own repetitions.
    link: Link,
    inner_link: Link,
    least: usize,
    most: usize,
    is_optional: bool,
    is_negated: bool,
}

/// Which partial matches are given up when a match is found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Skip {
    /// None, so that matches may overlap in every way.
    #[default]
    Nothing,
    /// Those that begin with the same event.
    ToNext,
    /// Those that begin with or before its last event, so that matches never overlap.
    PastLast,
    /// Those that begin with or before its first event, or before the first that this step took.
    ToFirst(&'static str),
    /// The same, before the last that this step took.
    ToLast(&'static str),
}

/// A sequence of named steps, each with a condition. See [`PCollection::find`].
///
/// A method that does not add a step applies to the one before it.
#[derive(Clone)]
#[must_use = "pass it to `find`"]
pub struct Pattern<V> {
    steps: Vec<Step<V>>,
    within: Option<Duration>,
    skip: Skip,
    limit: usize,
}

impl<V: Data> Pattern<V> {
    fn then(
        mut self,
        name: &str,
        link: Link,
        is_negated: bool,
        test: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        let tests: Vec<Test<V>> = vec![Arc::new(move |value, _| test(value))];
        self.steps.push(Step {
            name: name.into(),
            tests,
            link,
            inner_link: Link::Misfits,
            least: 1,
            most: 1,
            is_optional: false,
            is_negated,
        });
        self
    }

    fn last(mut self, change: impl FnOnce(&mut Step<V>)) -> Self {
        self.steps.last_mut().map(change);
        self
    }

    /// A pattern that any event which passes the test can begin.
    pub fn begin(name: &str, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        let empty = Self {
            steps: Vec::new(),
            within: None,
            skip: Skip::Nothing,
            limit: MAX_PARTIAL_MATCHES,
        };
        empty.then(name, Link::Misfits, false, test)
    }

    /// The key's very next event must pass.
    pub fn next(self, name: &str, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.then(name, Link::Nothing, false, test)
    }

    /// The first later event that passes is taken.
    pub fn followed_by(
        self,
        name: &str,
        test: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.then(name, Link::Misfits, false, test)
    }

    /// Each later event that passes is taken, in a match of its own.
    pub fn followed_by_any(
        self,
        name: &str,
        test: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.then(name, Link::Anything, false, test)
    }

    /// The key's very next event must not pass. As the last step, it also holds if none comes in time.
    pub fn not_next(self, name: &str, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.then(name, Link::Nothing, true, test)
    }

    /// No event may pass before the one that a later step takes. As the last step, none may until the time is up, so
    /// the pattern needs [`within`](Self::within).
    pub fn not_followed_by(
        self,
        name: &str,
        test: impl Fn(&V) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.then(name, Link::Misfits, true, test)
    }

    /// A further condition, which sees the events that have been taken so far.
    pub fn and(
        self,
        test: impl Fn(&V, &PartialMatch<'_, V>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.last(|step| step.tests.push(Arc::new(test)))
    }

    /// The step takes this many events. Those that do not pass may come between them.
    pub fn times(self, count: usize) -> Self {
        self.times_between(count, count)
    }

    /// The step takes from `least` to `most` events. Each number that fits gives a match of its own.
    pub fn times_between(self, least: usize, most: usize) -> Self {
        self.last(|step| (step.least, step.most) = (least, most))
    }

    /// The step takes any number of events, and at least one.
    pub fn one_or_more(self) -> Self {
        self.times_between(1, usize::MAX)
    }

    /// The step may also take no event.
    pub fn optional(self) -> Self {
        self.last(|step| step.is_optional = true)
    }

    /// Nothing may come between the step's own events.
    pub fn consecutive(self) -> Self {
        self.last(|step| step.inner_link = Link::Nothing)
    }

    /// A match's last event must be less than this after its first. A partial match times out then.
    pub fn within(self, limit: Duration) -> Self {
        Self {
            within: Some(limit),
            ..self
        }
    }

    /// What to give up after each match. Of matches that are found at once, the one that began first goes first, and
    /// then the longest, and then the one with the earlier step, or else the earlier event, where they first differ.
    pub fn skip(self, skip: Skip) -> Self {
        Self { skip, ..self }
    }

    /// Changes the number of partial matches of one key, or of events in one, above which the job fails, from
    /// [`MAX_PARTIAL_MATCHES`].
    pub fn max_partial_matches(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// What is wrong with it, and the way out.
    fn fault(&self) -> Option<(&'static str, &'static str)> {
        let steps = &self.steps;
        let end = &steps[steps.iter().rposition(Step::is_needed).unwrap_or(0)..];
        let before_first = &steps[..steps.iter().position(Step::is_needed).unwrap_or(0)];
        let skips_to_none = match self.skip {
            Skip::ToFirst(name) | Skip::ToLast(name) => !steps
                .iter()
                .any(|step| *step.name == *name && !step.is_negated),
            _ => false,
        };
        let faults = [
            (
                steps.len() > MAX_STEPS,
                "it has more than 256 steps",
                "use `times` for steps that are alike",
            ),
            (
                steps
                    .iter()
                    .any(|step| step.most == 0 || step.least > step.most),
                "a step can take no number of events",
                "give `times` a positive number, the lesser first",
            ),
            (
                steps
                    .iter()
                    .any(|step| step.is_negated && (step.is_optional || step.most != 1)),
                "a negated step is optional or repeats",
                "leave it as it is",
            ),
            (
                !steps.iter().any(Step::is_needed),
                "every step is optional, so it would match nothing at all",
                "require one",
            ),
            (
                before_first.iter().any(|step| step.is_negated),
                "a negated step has only optional ones before it",
                "require one of those",
            ),
            (
                self.within.is_none()
                    && end
                        .iter()
                        .any(|step| step.is_negated && step.link != Link::Nothing),
                "it ends in `not_followed_by` without a time limit, so it could never be sure",
                "add `within`",
            ),
            (
                self.within == Some(Duration::ZERO),
                "its time limit is zero",
                "give a longer one",
            ),
            (
                skips_to_none,
                "its `skip` rule names no step that takes an event",
                "check the spelling",
            ),
        ];
        faults
            .into_iter()
            .find(|&(applies, ..)| applies)
            .map(|(_, cause, help)| (cause, help))
    }
}

impl<V> Step<V> {
    /// Whether every match has an event for it.
    fn is_needed(&self) -> bool {
        !self.is_negated && !self.is_optional && self.least > 0
    }
}

/// Each key with a match, or with a partial one.
pub type Matches<K, V> = PCollection<(K, Match<V>)>;

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// The matches of a pattern among the elements of each key and window, in order of event time and then of arrival.
    /// Each has the time at which it was complete.
    ///
    /// An element waits until the watermark is the allowed lateness beyond it, and one that comes later than that is too
    /// late. A partial match is kept until it fails or times out, which without [`within`](Pattern::within) may be never.
    /// Retractions and merging windows are refused.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let charges = [(1, "12:00"), (5, "12:01"), (900, "12:02")].map(|(amount, time)| (amount, at(time)));
    /// let charges = pipeline.create(charges).with_timestamps(|charge| charge.1).map(|(amount, _)| ("card".to_string(), amount));
    /// let probing = Pattern::begin("probe", |&amount| amount < 2)
    ///     .followed_by("large", |&amount| amount > 500)
    ///     .within(mins(10));
    /// let alerts = charges.find(probing).map(|(_, found)| found.last("large").copied()).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(alerts.take(), [Some(900)]);
    /// ```
    #[track_caller]
    pub fn find(self, pattern: Pattern<V>) -> Matches<K, V> {
        let _nesting = self.pipeline.nest("find");
        self.outcomes(pattern, false).filter_map(Result::ok)
    }

    /// As [`find`](Self::find), and also the partial matches that time out, or that are left when their window or the
    /// input ends. Each has the time at which its time was up, or else the last instant of its window. Those that fail,
    /// are skipped or are matches as they stand are not among them.
    #[track_caller]
    pub fn find_with_timeouts(self, pattern: Pattern<V>) -> (Matches<K, V>, Matches<K, V>) {
        let _nesting = self.pipeline.nest("find");
        self.outcomes(pattern, true).split_results()
    }

    #[track_caller]
    fn outcomes(
        self,
        pattern: Pattern<V>,
        keeps_timeouts: bool,
    ) -> PCollection<matcher::Outcome<K, V>> {
        let steps = pattern.steps.iter().map(
            |Step {
                 name,
                 link,
                 inner_link,
                 least,
                 most,
                 is_optional,
                 is_negated,
                 ..
             }| {
                format!(
                    "{}{name}{}{{{least},{most}}} {link:?} {inner_link:?}",
                    if *is_negated { "!" } else { "" },
                    if *is_optional { "?" } else { "" }
                )
            },
        );
        let (form, fault) = (
            format!("the pattern {}", Vec::from_iter(steps).join(", ")),
            pattern.fault(),
        );
        let spec = KeyedSpec {
            order: Order::EventTime,
            needs_order: [true; 2],
            ..KeyedSpec::default()
        };
        let outcomes = self.keyed("match", form, spec, Matcher::new(pattern, keeps_timeouts));
        if let Some((cause, help)) = fault {
            outcomes.pipeline.builder().refuse(
                outcomes.port.step,
                "invalid",
                format!("the pattern is not valid: {cause}"),
                help,
            );
        }
        outcomes
    }
}
