//! Runs a pattern over one key's events.
//!
//! A *run* is a partial match together with the one step that it waits for. Taking an event makes a run for each step
//! that could come next. The events themselves are kept once, as rows.

use std::collections::BTreeSet;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::matches::{Match, PartialMatch, StepNames, Taken};
use super::{Link, Pattern, Skip, Step};
use crate::element::{Data, Key};
use crate::error::Error;
use crate::operators::keyed::{self, Cell, KeyedFn, TimeDomain};
use crate::time::Timestamp;

/// A match, or a partial one that has timed out.
pub(super) type Outcome<K, V> = Result<(K, Match<V>), (K, Match<V>)>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    taken: Taken,
    /// The position of the step that it waits for. Beyond the last, it waits only to outlast the negated steps.
    target: usize,
    /// How many events that step has taken.
    count: usize,
    /// Whether no event has come since the last that it took.
    is_adjacent: bool,
    /// Whether its events are a match as they are, so that they cannot also time out.
    has_matched: bool,
}

pub(super) struct Matcher<K, V> {
    pattern: Pattern<V>,
    names: StepNames,
    keeps_timeouts: bool,
    /// The runs that have taken nothing.
    starts: Vec<Run>,
    keys: PhantomData<fn(K)>,
}

/// The steps that can take the event after one of the step before `from`, and the end if that can be reached.
fn reachable<V>(steps: &[Step<V>], from: usize) -> impl Iterator<Item = usize> {
    let last = steps[from..]
        .iter()
        .position(Step::is_needed)
        .map_or(steps.len(), |needed| from + needed);
    (from..=last).filter(|&target| steps.get(target).is_none_or(|step| !step.is_negated))
}

impl<K: Key, V: Data> Matcher<K, V> {
    pub(super) fn new(pattern: Pattern<V>, keeps_timeouts: bool) -> Self {
        let start = |target| Run {
            taken: Vec::new(),
            target,
            count: 0,
            is_adjacent: true,
            has_matched: false,
        };
        Self {
            names: StepNames::of(&pattern.steps),
            starts: reachable(&pattern.steps, 0).map(start).collect(),
            pattern,
            keeps_timeouts,
            keys: PhantomData,
        }
    }

    /// The negated steps between a run's last event and its target.
    fn guards(&self, run: &Run) -> impl Iterator<Item = &Step<V>> {
        let from = run
            .taken
            .last()
            .map_or(run.target, |&(step, _)| (step + 1).min(run.target));
        self.pattern.steps[from..run.target]
            .iter()
            .filter(|step| step.is_negated)
    }

    /// Appends what a run becomes by taking an event.
    fn take(&self, run: &Run, number: u64, runs: &mut Vec<Run>, found: &mut Vec<Taken>) {
        let (steps, count) = (&self.pattern.steps, run.count + 1);
        let taken = [&run.taken[..], &[(run.target, number)]].concat();
        let again = (count < steps[run.target].most).then_some((run.target, count));
        let onwards = reachable(steps, run.target + 1)
            .filter(|_| count >= steps[run.target].least)
            .map(|target| (target, 0));
        let next = again.into_iter().chain(onwards);
        let mut next = Vec::from_iter(next.map(|(target, count)| Run {
            taken: taken.clone(),
            target,
            count,
            is_adjacent: true,
            has_matched: false,
        }));
        if next
            .pop_if(|last| last.target == steps.len() && self.guards(last).next().is_none())
            .is_some()
        {
            next.iter_mut().for_each(|run| run.has_matched = true);
            found.push(taken);
        }
        runs.append(&mut next);
    }

    /// Emits the matches that the skip rule leaves, and gives up the runs that it does not.
    fn emit(
        &self,
        cell: &mut Cell<'_, Self>,
        mut found: Vec<Taken>,
        runs: &mut Vec<Run>,
        time: Timestamp,
    ) {
        found.sort_by(|a, b| (b[0].1, a.len(), b).cmp(&(a[0].1, b.len(), a)));
        while let Some(taken) = found.pop() {
            let so_far = PartialMatch {
                steps: &self.pattern.steps,
                names: &self.names,
                taken: &taken,
                events: cell.rows,
            };
            cell.call
                .emit_signed(Ok((cell.call.key.clone(), so_far.to_match())), time, false);
            let (first, last) = (taken[0].1, taken[taken.len() - 1].1);
            let of = |name: &'static str| {
                taken
                    .iter()
                    .filter(move |&&(step, _)| *self.pattern.steps[step].name == *name)
                    .map(|&(_, number)| number)
            };
            let skipped = match self.pattern.skip {
                Skip::Nothing => continue,
                Skip::ToNext => first..first + 1,
                Skip::PastLast => 0..last + 1,
                Skip::ToFirst(name) => 0..of(name).next().unwrap_or(0).max(first + 1),
                Skip::ToLast(name) => 0..of(name).next_back().unwrap_or(0).max(first + 1),
            };
            found.retain(|other| !skipped.contains(&other[0].1));
            runs.retain(|run| !skipped.contains(&run.taken[0].1));
        }
    }

    fn deadline(&self, cell: &Cell<'_, Self>, run: &Run) -> Option<Timestamp> {
        Some(cell.rows.get(&run.taken[0].1)?.0 + self.pattern.within?)
    }

    /// Ends the runs that began with the earliest event.
    fn time_out(&self, cell: &mut Cell<'_, Self>, runs: &mut Vec<Run>) {
        let Some(oldest) = runs.iter().min_by_key(|run| run.taken[0].1) else {
            return;
        };
        let (first, time) = (
            oldest.taken[0].1,
            self.deadline(cell, oldest)
                .unwrap_or(Timestamp::END)
                .min(cell.call.window.last()),
        );
        let ended = runs.extract_if(.., |run| run.taken[0].1 == first);
        let (found, unfinished): (Vec<_>, Vec<_>) =
            ended.partition(|run| run.target == self.pattern.steps.len());
        let found = Vec::from_iter(found.into_iter().map(|run| run.taken));
        let unfinished = unfinished
            .iter()
            .filter(|run| self.keeps_timeouts && !run.has_matched && !found.contains(&run.taken));
        let is_skipped = !found.is_empty() && self.pattern.skip != Skip::Nothing;
        for taken in BTreeSet::from_iter(unfinished.filter(|_| !is_skipped).map(|run| &run.taken)) {
            let so_far = PartialMatch {
                steps: &self.pattern.steps,
                names: &self.names,
                taken,
                events: cell.rows,
            };
            cell.call
                .emit_signed(Err((cell.call.key.clone(), so_far.to_match())), time, false);
        }
        self.emit(cell, found, runs, time);
    }

    /// Stores the runs, drops the events that none has taken, and sets the timer.
    fn keep(&self, cell: &mut Cell<'_, Self>, runs: Vec<Run>) -> keyed::Outcome<Self> {
        let longest = runs.iter().map(|run| run.taken.len()).max().unwrap_or(0);
        if runs.len().max(longest) > self.pattern.limit {
            let cause = format!(
                "one key has more than {} partial matches, or events in one",
                self.pattern.limit
            );
            return Err(Error::failed(cause)
                .help("add `within`, a `skip` rule or stricter conditions, or raise `max_partial_matches`"));
        }
        if cell.rows.len() > 2 * runs.iter().map(|run| run.taken.len()).sum::<usize>() {
            let taken = BTreeSet::from_iter(
                runs.iter()
                    .flat_map(|run| &run.taken)
                    .map(|&(_, number)| number),
            );
            let unused = Vec::from_iter(
                cell.rows
                    .range(..)
                    .map(|(&number, _)| number)
                    .filter(|number| !taken.contains(number)),
            );
            unused
                .iter()
                .for_each(|number| _ = cell.rows.remove(number));
        }
        match runs
            .iter()
            .min_by_key(|run| run.taken[0].1)
            .and_then(|oldest| self.deadline(cell, oldest))
        {
            Some(deadline) => cell.call.set_timer("limit", TimeDomain::Event, deadline)?,
            None => cell.call.clear_timer("limit"),
        }
        *cell.state = Some(runs).filter(|runs| !runs.is_empty());
        Ok(None)
    }
}

impl<K: Key, V: Data> KeyedFn for Matcher<K, V> {
    type Key = K;
    type Input = V;
    type Output = Outcome<K, V>;
    type State = Vec<Run>;
    type Path = u64;
    type Row = (Timestamp, V);
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: V) -> keyed::Outcome<Self> {
        let (steps, number, time) = (
            &self.pattern.steps,
            cell.call.next_number(),
            cell.call.invocation.time,
        );
        let (mut runs, mut found, mut is_taken) = (Vec::new(), Vec::new(), false);
        for mut run in cell
            .state
            .take()
            .into_iter()
            .flatten()
            .chain(self.starts.iter().cloned())
        {
            let so_far = PartialMatch {
                steps,
                names: &self.names,
                taken: &run.taken,
                events: cell.rows,
            };
            let passes = |step: &Step<V>| step.tests.iter().all(|test| test(&value, &so_far));
            let is_barred_by = |link| {
                self.guards(&run)
                    .any(|guard| guard.link == link && passes(guard))
            };
            if run.is_adjacent && is_barred_by(Link::Nothing) {
                continue;
            }
            let waits_on = match steps.get(run.target) {
                Some(step) => {
                    let fits = passes(step);
                    if fits {
                        self.take(&run, number, &mut runs, &mut found);
                    }
                    is_taken |= fits;
                    let link = if run.count > 0 {
                        step.inner_link
                    } else {
                        step.link
                    };
                    !run.taken.is_empty()
                        && (link == Link::Anything || (link == Link::Misfits && !fits))
                }
                None if self.guards(&run).all(|guard| guard.link == Link::Nothing) => {
                    found.push(run.taken);
                    continue;
                }
                None => true,
            };
            if waits_on && !is_barred_by(Link::Misfits) {
                run.is_adjacent = false;
                runs.push(run);
            }
        }
        if is_taken {
            cell.rows.insert(number, (time, value));
        }
        // What has outlasted its negated step is a match now, and so cannot time out while it waits for more.
        runs.iter_mut()
            .filter(|run| !run.is_adjacent)
            .for_each(|run| run.has_matched |= found.contains(&run.taken));
        self.emit(cell, found, &mut runs, time);
        self.keep(cell, runs)
    }

    fn timer(&self, cell: &mut Cell<'_, Self>, _: &str) -> keyed::Outcome<Self> {
        let mut runs = cell.state.take().unwrap_or_default();
        let deadline = |cell: &Cell<'_, Self>, runs: &[Run]| {
            runs.iter().filter_map(|run| self.deadline(cell, run)).min()
        };
        let due = deadline(cell, &runs);
        while due.is_some() && deadline(cell, &runs) == due {
            self.time_out(cell, &mut runs);
        }
        self.keep(cell, runs)
    }

    fn expire(&self, cell: &mut Cell<'_, Self>) -> keyed::Outcome<Self> {
        let mut runs = cell.state.take().unwrap_or_default();
        while !runs.is_empty() {
            self.time_out(cell, &mut runs);
        }
        Ok(None)
    }
}
