//! The keyed function that matches a pattern against one key's events, as a nondeterministic
//! finite automaton (NFA).
//!
//! A step of the pattern *takes* an event by adding the event to a partial match. A *run* is a
//! partial match together with the one step that it waits for, which is its *target*. When a run's
//! target takes an event, the run forks into one new run for each step that could come next.
//!
//! Runs refer to events by sequence number. Each event is stored once, in `key_context.rows`.
//!
//! A *negated* step (`not_next` or `not_followed_by`) takes no event. An event that satisfies its
//! condition *violates* the step, which ends the run. A run's *deadline* is the event time at which
//! it times out. *Contiguity* says which events may come between two taken events: none (`Strict`),
//! those that do not satisfy the step (`Relaxed`), or any. `not_next` is a negated `Strict` step,
//! and `not_followed_by` is a negated `Relaxed` step. The *skip rule* is Flink's after-match skip
//! strategy: it says which other matches and runs each emitted match discards.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key and window: `key_context.state` is a small state
//! value, `key_context.rows` is a sorted map for state that may be large, and `key_context.call`
//! gives access to times, timers and the output. `call.invocation` describes the element or timer
//! that caused the call. A call returns `Ok(None)` when it has no work left. The last argument of
//! `emit_with_sign` says whether the output is a retraction.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::matches::{Match, PartialMatch, StepNames, TakenEvent};
use super::{Contiguity, Pattern, Skip, Step};
use crate::element::{Data, Key};
use crate::error::Error;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, TimeDomain};
use crate::time::Timestamp;

/// The name of the event-time timer that times out the oldest runs.
const TIMEOUT_TIMER: &str = "limit";

/// A key with a complete match (`Ok`), or with a partial match that has timed out (`Err`).
pub(super) type MatchResult<K, V> = Result<(K, Match<V>), (K, Match<V>)>;

/// The events of a partial or complete match, in order. Short matches need no allocation.
type TakenEvents = SmallVec<[TakenEvent; 3]>;

/// A partial match and the step that it waits for.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    /// The events taken so far, in order. The list is empty only in [`Matcher::initial_runs`].
    taken: TakenEvents,
    /// The index of the step that the run waits for. If it equals the number of steps, the run has
    /// all its events, and waits only to confirm that the final negated steps are not violated.
    target: usize,
    /// The number of events that the target step has taken.
    count: usize,
    /// Whether the last event that the run took is also the key's most recent event.
    is_adjacent: bool,
    /// Whether `taken` is already a complete match, and so must not be reported as timed out.
    has_matched: bool,
}

impl Run {
    fn new(taken: TakenEvents, target: usize, count: usize) -> Self {
        Self {
            taken,
            target,
            count,
            is_adjacent: true,
            has_matched: false,
        }
    }

    /// Returns the sequence number of the run's first event.
    fn first_event(&self) -> u64 {
        first_event(&self.taken)
    }
}

/// The effect of one event on a run.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Outcome {
    /// Whether the run's target takes the event, so that the run forks.
    takes_event: bool,
    /// Whether the run becomes a match without taking the event, because the event does not violate
    /// the pattern's final `not_next` steps.
    is_confirmed: bool,
    /// Whether the run itself ignores the event, and waits for a later event.
    waits: bool,
}

impl Outcome {
    /// The outcome for a stored run that the event does not affect.
    const UNAFFECTED: Self = Self {
        takes_event: false,
        is_confirmed: false,
        waits: true,
    };
}

/// Returns the sequence number of the first event of a nonempty match.
fn first_event(taken: &[TakenEvent]) -> u64 {
    let (_, sequence) = taken[0];
    sequence
}

/// Returns the run whose first event is the earliest.
fn oldest_run(runs: &[Run]) -> Option<&Run> {
    runs.iter().min_by_key(|run| run.first_event())
}

/// Returns the possible targets of a run that has finished the steps before index `from`.
///
/// These are the non-negated steps from `from` through the next required step. If no required step
/// is left, they also include `steps.len()`, which stands for the end of the pattern.
fn reachable_targets<V>(steps: &[Step<V>], from: usize) -> impl Iterator<Item = usize> {
    let last = steps[from..]
        .iter()
        .position(Step::is_required)
        .map_or(steps.len(), |offset| from + offset);
    (from..=last).filter(|&target| steps.get(target).is_none_or(|step| !step.is_negated))
}

/// The keyed function that advances a key's runs with each event.
pub(super) struct Matcher<K, V> {
    pattern: Pattern<V>,
    step_names: StepNames,
    /// Whether partial matches are emitted when they time out.
    emits_timeouts: bool,
    /// The runs that have taken no events. Every event is offered to them, to start new matches.
    initial_runs: Vec<Run>,
    key_type: PhantomData<fn(K)>,
}

impl<K: Key, V: Data> Matcher<K, V> {
    pub(super) fn new(pattern: Pattern<V>, emits_timeouts: bool) -> Self {
        let initial_runs = reachable_targets(&pattern.steps, 0)
            .map(|target| Run::new(TakenEvents::new(), target, 0))
            .collect();
        Self {
            step_names: StepNames::of(&pattern.steps),
            initial_runs,
            pattern,
            emits_timeouts,
            key_type: PhantomData,
        }
    }

    /// Returns a `PartialMatch`, which looks up the stored values of the `taken` events.
    fn partial_match<'a>(
        &'a self,
        key_context: &'a KeyedContext<'_, Self>,
        taken: &'a [TakenEvent],
    ) -> PartialMatch<'a, V> {
        PartialMatch {
            steps: &self.pattern.steps,
            step_names: &self.step_names,
            taken,
            events: key_context.rows,
        }
    }

    /// Returns the negated steps between the step that took a run's last event and its target.
    fn negated_steps(&self, run: &Run) -> impl Iterator<Item = &Step<V>> {
        let from = run
            .taken
            .last()
            .map_or(run.target, |&(step, _)| (step + 1).min(run.target));
        self.pattern.steps[from..run.target]
            .iter()
            .filter(|step| step.is_negated)
    }

    /// Lets a run's target take the event with number `sequence`. Appends the resulting runs to
    /// `runs`, and appends the result to `matches` if the event completes a match.
    fn take_event(
        &self,
        run: &Run,
        sequence: u64,
        runs: &mut Vec<Run>,
        matches: &mut Vec<TakenEvents>,
    ) {
        let steps = &self.pattern.steps;
        let step = &steps[run.target];
        let count = run.count + 1;
        let mut taken = TakenEvents::from_slice(&run.taken);
        taken.push((run.target, sequence));

        let first_fork = runs.len();
        if count < step.max_count {
            runs.push(Run::new(taken.clone(), run.target, count));
        }
        if count >= step.min_count {
            for target in reachable_targets(steps, run.target + 1) {
                runs.push(Run::new(taken.clone(), target, 0));
            }
        }
        // A fork at the end of the pattern is a match at once, unless negated steps remain to be
        // checked. Such a fork is the last one, and is moved from `runs` to `matches`.
        let is_complete = runs[first_fork..].last().is_some_and(|fork| {
            fork.target == steps.len() && self.negated_steps(fork).next().is_none()
        });
        if is_complete {
            runs.pop();
            for fork in &mut runs[first_fork..] {
                fork.has_matched = true;
            }
            matches.push(taken);
        }
    }

    /// Offers an event to a run, and returns the event's effect on the run.
    #[inline]
    fn offer(&self, key_context: &KeyedContext<'_, Self>, run: &Run, value: &V) -> Outcome {
        let partial = self.partial_match(key_context, &run.taken);
        let satisfies = |step: &Step<V>| {
            step.conditions
                .iter()
                .all(|condition| condition(value, &partial))
        };
        let violates_negated_step = |contiguity| {
            self.negated_steps(run)
                .any(|step| step.contiguity == contiguity && satisfies(step))
        };
        let mut outcome = Outcome::default();
        // A `not_next` step applies only to the event directly after the run's last event.
        if run.is_adjacent && violates_negated_step(Contiguity::Strict) {
            return outcome;
        }
        let can_ignore_event = match self.pattern.steps.get(run.target) {
            Some(step) => {
                outcome.takes_event = satisfies(step);
                // `inner_contiguity` applies between the events of a step that repeats.
                let contiguity = if run.count > 0 {
                    step.inner_contiguity
                } else {
                    step.contiguity
                };
                // An initial run is never stored, because every event is offered to it.
                !run.taken.is_empty() && contiguity.allows_ignoring(outcome.takes_event)
            }
            // If only `not_next` steps were left, this event violates none, so the run matches.
            // Otherwise the run ends in `not_followed_by`, and waits for its deadline.
            None => {
                let mut negated = self.negated_steps(run);
                outcome.is_confirmed = negated.all(|step| step.contiguity == Contiguity::Strict);
                !outcome.is_confirmed
            }
        };
        outcome.waits = can_ignore_event && !violates_negated_step(Contiguity::Relaxed);
        outcome
    }

    /// Applies the skip rule to an emitted match. Returns a range of sequence numbers: the other
    /// matches and runs that begin in this range are discarded. `None` discards nothing.
    fn skipped_range(&self, taken: &[TakenEvent]) -> Option<Range<u64>> {
        let after_first = first_event(taken) + 1;
        let (_, last) = taken[taken.len() - 1];
        let events_of_step = |name: &'static str| {
            taken
                .iter()
                .filter(move |&&(step, _)| *self.pattern.steps[step].name == *name)
                .map(|&(_, sequence)| sequence)
        };
        Some(match self.pattern.skip {
            Skip::Nothing => return None,
            Skip::ToNext => first_event(taken)..after_first,
            Skip::PastLast => 0..last + 1,
            Skip::ToFirst(name) => 0..events_of_step(name).next().unwrap_or(0).max(after_first),
            Skip::ToLast(name) => {
                0..events_of_step(name)
                    .next_back()
                    .unwrap_or(0)
                    .max(after_first)
            }
        })
    }

    /// Emits matches at event time `time`. After each match, discards the other matches and the
    /// runs that the skip rule excludes.
    fn emit_matches(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        mut matches: Vec<TakenEvents>,
        runs: &mut Vec<Run>,
        time: Timestamp,
    ) {
        // Matches are popped from the end, so sort in reverse order of priority. The earliest start
        // has priority, then the longest match, then the match whose (step index, sequence number)
        // pairs sort first.
        matches.sort_by(|a, b| {
            first_event(b)
                .cmp(&first_event(a))
                .then(a.len().cmp(&b.len()))
                .then_with(|| b.cmp(a))
        });
        while let Some(taken) = matches.pop() {
            let found = self.partial_match(key_context, &taken).to_match();
            key_context
                .call
                .emit_with_sign(Ok((key_context.call.key.clone(), found)), time, false);
            if let Some(skipped) = self.skipped_range(&taken) {
                matches.retain(|other| !skipped.contains(&first_event(other)));
                runs.retain(|run| !skipped.contains(&run.first_event()));
            }
        }
    }

    /// Returns the event time at which a run times out, if the pattern has a time limit.
    fn deadline(&self, key_context: &KeyedContext<'_, Self>, run: &Run) -> Option<Timestamp> {
        let (start_time, _) = key_context.rows.get(&run.first_event())?;
        // `within` is the pattern's time limit.
        Some(*start_time + self.pattern.within?)
    }

    /// Returns the earliest deadline of any run.
    fn earliest_deadline(
        &self,
        key_context: &KeyedContext<'_, Self>,
        runs: &[Run],
    ) -> Option<Timestamp> {
        // Events are numbered in the order of their times.
        self.deadline(key_context, oldest_run(runs)?)
    }

    /// Ends all runs that began with the earliest event. A run that was waiting only on negated
    /// steps becomes a match. The other runs time out.
    fn time_out_oldest(&self, key_context: &mut KeyedContext<'_, Self>, runs: &mut Vec<Run>) {
        let Some(oldest) = oldest_run(runs) else {
            return;
        };
        let start = oldest.first_event();
        let time = self
            .deadline(key_context, oldest)
            .unwrap_or(Timestamp::END)
            .min(key_context.call.window.last());

        let mut matches = Vec::new();
        let mut incomplete = Vec::new();
        for run in runs.extract_if(.., |run| run.first_event() == start) {
            if run.target == self.pattern.steps.len() {
                matches.push(run.taken);
            } else if self.emits_timeouts {
                incomplete.push(run);
            }
        }

        // Every skip rule except `Nothing` discards the runs that begin with a match's first event.
        let are_skipped = !matches.is_empty() && self.pattern.skip != Skip::Nothing;
        if self.emits_timeouts && !are_skipped {
            // Runs with different targets can have the same events. Report those events once.
            let timed_out: BTreeSet<_> = incomplete
                .iter()
                .filter(|run| !run.has_matched && !matches.contains(&run.taken))
                .map(|run| &run.taken)
                .collect();
            for taken in timed_out {
                let partial = self.partial_match(key_context, taken).to_match();
                key_context.call.emit_with_sign(
                    Err((key_context.call.key.clone(), partial)),
                    time,
                    false,
                );
            }
        }
        self.emit_matches(key_context, matches, runs, time);
    }

    /// Removes the stored events that no run refers to, once there are more than twice as many
    /// stored events as references to them.
    fn remove_unused_events(key_context: &mut KeyedContext<'_, Self>, runs: &[Run]) {
        let references: usize = runs.iter().map(|run| run.taken.len()).sum();
        if runs.is_empty() {
            key_context.rows.clear();
        }
        if key_context.rows.len() <= 2 * references {
            return;
        }
        let used: BTreeSet<u64> = runs
            .iter()
            .flat_map(|run| &run.taken)
            .map(|&(_, sequence)| sequence)
            .collect();
        let unused: Vec<u64> = key_context
            .rows
            .range(..)
            .map(|(&sequence, _)| sequence)
            .filter(|sequence| !used.contains(sequence))
            .collect();
        for sequence in &unused {
            key_context.rows.remove(sequence);
        }
    }

    /// Stores the runs as the key's state, and sets the timer for the oldest run. Fails if the runs
    /// exceed the pattern's limit.
    fn store_runs(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        runs: Vec<Run>,
    ) -> CallResult<Self> {
        let limit = self.pattern.max_partial_matches;
        let longest = runs.iter().map(|run| run.taken.len()).max().unwrap_or(0);
        if runs.len() > limit || longest > limit {
            let cause = format!(
                "one key has more than {limit} partial matches, or a partial match with more \
                 than {limit} events"
            );
            let help = "add `within`, a `skip` rule or stricter conditions, or raise \
                        `max_partial_matches`";
            return Err(Error::failed(cause).help(help));
        }
        Self::remove_unused_events(key_context, &runs);
        match self.earliest_deadline(key_context, &runs) {
            Some(deadline) => {
                key_context
                    .call
                    .set_timer(TIMEOUT_TIMER, TimeDomain::Event, deadline)?
            }
            None => key_context.call.clear_timer(TIMEOUT_TIMER),
        }
        *key_context.state = if runs.is_empty() { None } else { Some(runs) };
        Ok(None)
    }
}

impl<K: Key, V: Data> KeyedFn for Matcher<K, V> {
    type Key = K;
    type Input = V;
    type Output = MatchResult<K, V>;
    type State = Vec<Run>;
    /// An event's sequence number.
    type RowKey = u64;
    /// An event's time and value.
    type Row = (Timestamp, V);
    type Continuation = ();

    fn element(&self, key_context: &mut KeyedContext<'_, Self>, value: V) -> CallResult<Self> {
        let stored_runs = key_context.state.as_deref().unwrap_or_default();
        let outcomes: SmallVec<[Outcome; 16]> = stored_runs
            .iter()
            .chain(&self.initial_runs)
            .map(|run| self.offer(key_context, run, &value))
            .collect();
        // Most events neither start, advance nor end a run.
        let (of_stored, of_initial) = outcomes.split_at(stored_runs.len());
        if of_stored
            .iter()
            .all(|&outcome| outcome == Outcome::UNAFFECTED)
            && of_initial
                .iter()
                .all(|&outcome| outcome == Outcome::default())
        {
            for run in key_context.state.iter_mut().flatten() {
                run.is_adjacent = false;
            }
            return Ok(None);
        }

        let sequence = key_context.call.next_number();
        let time = key_context.call.invocation.time;
        let old_runs = key_context.state.take().unwrap_or_default();
        let mut runs = Vec::with_capacity(old_runs.len() + 1);
        let mut matches = Vec::new();
        let all_runs = old_runs
            .into_iter()
            .chain(self.initial_runs.iter().cloned());
        for (mut run, outcome) in all_runs.zip(&outcomes) {
            if outcome.takes_event {
                self.take_event(&run, sequence, &mut runs, &mut matches);
            }
            if outcome.is_confirmed {
                matches.push(run.taken);
            } else if outcome.waits {
                run.is_adjacent = false;
                runs.push(run);
            }
        }
        if outcomes.iter().any(|outcome| outcome.takes_event) {
            key_context.rows.insert(sequence, (time, value));
        }
        // A match that this event confirmed, by not violating `not_next`, can have the same events
        // as a run that still waits. That run must not report the events as timed out later.
        for run in &mut runs {
            if !run.is_adjacent && matches.contains(&run.taken) {
                run.has_matched = true;
            }
        }
        self.emit_matches(key_context, matches, &mut runs, time);
        self.store_runs(key_context, runs)
    }

    /// Times out all runs that have the earliest deadline.
    fn timer(&self, key_context: &mut KeyedContext<'_, Self>, _: &str) -> CallResult<Self> {
        let mut runs = key_context.state.take().unwrap_or_default();
        if let Some(due) = self.earliest_deadline(key_context, &runs) {
            while self.earliest_deadline(key_context, &runs) == Some(due) {
                self.time_out_oldest(key_context, &mut runs);
            }
        }
        self.store_runs(key_context, runs)
    }

    /// Times out all remaining runs when the window or the input ends.
    fn expire(&self, key_context: &mut KeyedContext<'_, Self>) -> CallResult<Self> {
        let mut runs = key_context.state.take().unwrap_or_default();
        while !runs.is_empty() {
            self.time_out_oldest(key_context, &mut runs);
        }
        Ok(None)
    }
}
