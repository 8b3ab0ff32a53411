//! Turns samples of what the stages do into figures for each step, and keeps some minutes of the job's.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;
use serde::Serialize;

use panewise_runner::metrics::probe::BLOCKED;
use panewise_runner::metrics::{Counts, Totals};
use panewise_runner::plan::Plan;
use panewise_runner::sync::lock;

/// Shares of time are over this many samples, and rates over this many rolls: two seconds.
const SAMPLES: usize = 80;
const ROLLS: usize = 4;
/// How many keys a router picks between two samples, and how many a step keeps.
const PICKED: usize = 8;
const KEYS: usize = 1024;
/// A longer key is counted by its start, and not shown.
const LONGEST_KEY: usize = 256;
const HISTORY: usize = 600;

#[derive(Default)]
pub(crate) struct Live {
    pub(crate) steps: Vec<Step>,
    /// The share of its time for which the busiest instance of a stage works, or the mean worker if that is more.
    pub(crate) load: f64,
    /// When the checkpoint that is not yet committed began.
    pub(crate) checkpoint_began: Option<Instant>,
    /// The attempt that `doings` and `rolls` are of.
    attempt: u64,
    pub(crate) history: VecDeque<Point>,
    /// What each probe was doing, latest last.
    doings: Vec<VecDeque<usize>>,
    rolls: VecDeque<(Instant, Vec<Counts>)>,
}

#[derive(Default)]
pub(crate) struct Step {
    pub(crate) status: OperatorStatus,
    pub(crate) counts: Counts,
    /// Elements a second, in and out.
    pub(crate) rates: [f64; 2],
    /// The watermark that comes in, and the one that goes out. That of a step without state is that of the step before.
    pub(crate) watermarks: [Option<Timestamp>; 2],
    /// The greatest share of its time that any worker spends in it, and spends unable to send its results on.
    pub(crate) busy: f64,
    pub(crate) blocked: f64,
    pub(crate) workers: usize,
    /// Since when its hold has not moved.
    pub(crate) held_since: Option<Instant>,
    /// How many elements this attempt has dropped, and when it last did.
    pub(crate) drops: Option<(u64, Instant)>,
    keys: VecDeque<Encoded>,
}

/// The whole job at one moment.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Point {
    /// Milliseconds since the epoch.
    time: i64,
    pub(crate) read: f64,
    written: f64,
    /// How many seconds the least watermark is behind the machine's clock.
    watermark_lag: Option<f64>,
    source_lag: Option<u64>,
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Nothing if `from` is later.
pub(crate) fn between(from: Timestamp, to: Timestamp) -> Duration {
    Duration::from_micros(
        to.as_micros()
            .saturating_sub(from.as_micros())
            .max(0)
            .unsigned_abs(),
    )
}

/// Whether a watermark has begun to move, and has not ended.
pub(crate) fn is_finite(time: &Timestamp) -> bool {
    Timestamp::MIN < *time && *time < Timestamp::END
}

impl Step {
    /// The sampled keys with their shares, most frequent first, and how many samples there are.
    pub(crate) fn keys(&self) -> (Vec<(&Encoded, f64)>, usize) {
        let mut shares = BTreeMap::<_, f64>::new();
        self.keys
            .iter()
            .for_each(|key| *shares.entry(key).or_default() += 1.0 / self.keys.len() as f64);
        let mut shares = Vec::from_iter(shares);
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        (shares, self.keys.len())
    }
}

impl Live {
    pub(crate) fn latest(&self) -> Option<Point> {
        self.history.back().copied()
    }

    /// Forgets the samples of an earlier attempt.
    fn follow_attempt(&mut self, totals: &Totals) {
        if self.attempt != totals.attempts {
            self.attempt = totals.attempts;
            self.doings.clear();
            self.rolls.clear();
        }
    }

    /// Notes what each stage is doing, and has it pick some keys. If it `asks`, each will also show its operators.
    pub(crate) fn sample(&mut self, totals: &Totals, asks: bool) {
        self.follow_attempt(totals);
        self.doings.resize_with(totals.probes.len(), VecDeque::new);
        for (probe, doings) in totals.probes.iter().zip(&mut self.doings) {
            doings.drain(..doings.len().saturating_sub(SAMPLES - 1));
            doings.push_back(probe.doing.load(Relaxed));
            probe.wants_status.fetch_or(asks, Relaxed);
            probe
                .nodes
                .iter()
                .for_each(|operator| _ = operator.wanted.fetch_max(PICKED, Relaxed));
        }
    }

    pub(crate) fn roll(&mut self, plan: &Plan, totals: &Totals) {
        self.follow_attempt(totals);
        self.checkpoint_began = totals.checkpoint_began;
        let (graph, moment) = (plan.graph().steps(), Instant::now());
        let (counts, statuses) = (totals.all(graph.len()), totals.statuses(graph.len()));
        let lags = Vec::from_iter((0..graph.len()).map(|step| totals.lag(step)));
        let dropped = Vec::from_iter(
            (0..graph.len()).map(|step| counts[step].dropped - totals.restored(step).dropped),
        );
        let Live {
            steps,
            load,
            history,
            doings,
            rolls,
            ..
        } = self;
        steps.resize_with(graph.len(), Step::default);
        for (index, status) in statuses.into_iter().enumerate() {
            let inputs = graph[index]
                .inputs
                .iter()
                .filter_map(|port| steps[port.step].watermarks[1])
                .min();
            // A grouping is told only of the watermarks that matter to it.
            let input = inputs
                .filter(|&input| status.next.is_none_or(|next| input < next))
                .max(status.input_watermark);
            let is_held = status
                .hold
                .as_ref()
                .is_some_and(|&(hold, _)| Some(hold) < input);
            let is_behind =
                is_held || graph[index].grouping.is_none() || graph[index].needs.progress;
            let output = if is_behind {
                status.watermark.or(input)
            } else {
                input
            };
            let step = &mut steps[index];
            step.held_since = is_held.then(|| {
                step.held_since
                    .filter(|_| step.status.hold == status.hold)
                    .unwrap_or(moment)
            });
            let rate = |count: fn(&Counts) -> u64| {
                let since = |(then, old): &(Instant, Vec<Counts>)| {
                    count(&counts[index]).saturating_sub(count(&old[index])) as f64
                        / (moment - *then).as_secs_f64().max(1e-3)
                };
                rolls.front().map_or(0.0, since)
            };
            let (rates, keys) = (
                [
                    rate(|counts| counts.received),
                    rate(|counts| counts.emitted),
                ],
                std::mem::take(&mut step.keys),
            );
            let (counts, watermarks) = (counts[index], [input, output]);
            *step = Step {
                status,
                counts,
                rates,
                watermarks,
                keys,
                held_since: step.held_since,
                drops: step
                    .drops
                    .filter(|&(count, _)| count == dropped[index])
                    .or((dropped[index] > 0).then_some((dropped[index], moment))),
                ..Step::default()
            };
        }
        rolls.drain(..rolls.len().saturating_sub(ROLLS - 1));
        rolls.push_back((moment, counts));

        let (mut busiest, mut total) = (0.0_f64, 0.0);
        for (probe, doings) in totals.probes.iter().zip(doings) {
            let share = |what: usize| {
                doings.iter().filter(|&&doing| doing == what).count() as f64
                    / doings.len().max(SAMPLES / 2) as f64
            };
            let (blocked, own) = (share(BLOCKED), (0..probe.nodes.len()).map(share).sum());
            (busiest, total) = (busiest.max(own), total + own);
            for (position, operator) in probe.nodes.iter().enumerate() {
                let (step, busy) = (&mut steps[operator.step], share(position));
                step.busy = step.busy.max(busy);
                if !operator.is_router {
                    (step.blocked, step.workers) = (step.blocked.max(blocked), step.workers + 1);
                }
                step.keys.extend(
                    lock(&operator.keys)
                        .drain(..)
                        .map(|Encoded(key)| Encoded(key[..key.len().min(LONGEST_KEY)].into())),
                );
                step.keys.drain(..step.keys.len().saturating_sub(KEYS));
            }
        }

        *load =
            busiest.max(total / steps.iter().fold(1, |most, step| step.workers.max(most)) as f64);

        let own = || graph.iter().zip(&*steps);
        let least = steps
            .iter()
            .filter_map(|step| step.watermarks[1])
            .filter(is_finite)
            .min();
        history.drain(..history.len().saturating_sub(HISTORY - 1));
        history.push_back(Point {
            time: now().as_millis(),
            read: own()
                .filter(|(step, _)| step.source().is_some())
                .fold(0.0, |sum, (_, live)| sum + live.rates[1]),
            written: own()
                .filter(|(step, _)| step.sink().is_some_and(|sink| !sink.discards))
                .fold(0.0, |sum, (_, live)| sum + live.rates[0]),
            watermark_lag: least.map(|least| between(least, now()).as_secs_f64()),
            source_lag: lags.into_iter().flatten().max(),
        });
    }
}
