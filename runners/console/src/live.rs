//! Computes the live statistics of a job, such as rates, watermarks and load.
//!
//! A *worker* is one parallel instance of a stage (a chain of steps between two shuffles). Each
//! worker has a *probe*, which is shared memory in which it stores what it is doing. The console's
//! monitor *samples* the probes often, and from time to time *updates* the statistics from those
//! samples and from the job's counters.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. A
//! watermark *hold* is state, such as a timer, that keeps a step's output watermark back. A
//! *grouping* is a step that groups by key and window. `totals` is the job's metrics, which include
//! the probes. A probe's `nodes` are the operators of its stage.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use panewise_runner::metrics::probe::BLOCKED;
use panewise_runner::metrics::{Counts, MetricsState};
use panewise_runner::plan::Plan;
use panewise_runner::sync::lock;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::graph::Step;
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;
use serde::Serialize;

/// The number of samples over which shares of time are computed. They cover two seconds.
const MAX_ACTIVITY_SAMPLES: usize = 80;
/// The number of updates over which rates are computed. They cover two seconds.
const MAX_COUNT_SNAPSHOTS: usize = 4;
/// The number of keys that each router (the operator that sends elements into a shuffle) picks from
/// its elements between two samples of the probes. The keys show which are hot.
const KEYS_PER_SAMPLE: usize = 8;
/// The number of sampled keys that are kept for each step.
const MAX_SAMPLED_KEYS: usize = 1024;
/// The length at which a sampled key is cut. A longer key is counted by its prefix, and not shown.
const MAX_KEY_BYTES: usize = 256;
/// The number of points in the history. They cover five minutes.
const MAX_HISTORY_POINTS: usize = 600;

/// The live statistics of a job.
#[derive(Default)]
pub(crate) struct JobStats {
    /// The statistics of each step, in the graph's order. Empty before the first update.
    pub(crate) steps: Vec<StepStats>,
    /// The share of time for which the busiest worker is busy. If the sum of all workers' shares,
    /// divided by the parallelism, is greater, the load is that instead. The workers of several
    /// stages can share one thread, so their shares can add up.
    pub(crate) load: f64,
    /// The start of the checkpoint that is not yet committed, if there is one.
    pub(crate) checkpoint_began: Option<Instant>,
    /// The points of the page's charts, oldest first.
    pub(crate) history: VecDeque<HistoryPoint>,
    /// The number of the attempt that `activity_samples` and `count_snapshots` belong to.
    attempt: u64,
    /// What each probe's stage was doing at the latest samples, oldest first. A sample is the
    /// position of the operator that was working, or a constant such as [`BLOCKED`].
    activity_samples: Vec<VecDeque<usize>>,
    /// The steps' counts at the latest updates, oldest first.
    count_snapshots: VecDeque<CountSnapshot>,
}

/// The counts of every step at one moment.
struct CountSnapshot {
    taken_at: Instant,
    counts: Vec<Counts>,
}

/// The live statistics of one step, over all its instances.
#[derive(Default)]
pub(crate) struct StepStats {
    /// What the step's operators last published, such as their watermarks and state sizes.
    pub(crate) status: OperatorStatus,
    /// The step's counts of elements (received, emitted, late and so on).
    pub(crate) counts: Counts,
    /// Elements received per second.
    pub(crate) input_rate: f64,
    /// Elements emitted per second.
    pub(crate) output_rate: f64,
    pub(crate) input_watermark: Option<Timestamp>,
    /// The output watermark. For a step without state, it equals the input watermark.
    pub(crate) output_watermark: Option<Timestamp>,
    /// The greatest share of time that any worker spends in this step.
    pub(crate) busy: f64,
    /// The greatest share of time for which any worker of this step is under back pressure.
    pub(crate) blocked: f64,
    /// The number of this step's instances in this process.
    pub(crate) workers: usize,
    /// The moment since which the same watermark hold has held back the output watermark.
    pub(crate) held_since: Option<Instant>,
    /// The elements that this attempt has dropped because their windows had expired, if there are
    /// any.
    pub(crate) drops: Option<Drops>,
    /// The latest keys that were sampled from the step's input, oldest first.
    sampled_keys: VecDeque<Encoded>,
}

/// The number of elements that a step has dropped, and when the number last changed.
#[derive(Clone, Copy)]
pub(crate) struct Drops {
    pub(crate) count: u64,
    pub(crate) changed_at: Instant,
}

/// A key, and its share of a step's sampled keys.
pub(crate) struct KeyShare<'a> {
    pub(crate) key: &'a Encoded,
    pub(crate) share: f64,
}

/// The statistics of the whole job at one moment. The field names are part of `/api/state`.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct HistoryPoint {
    /// Milliseconds since the epoch.
    time: i64,
    /// Elements that the sources emit per second.
    pub(crate) read: f64,
    /// Elements that the sinks receive per second.
    written: f64,
    /// The seconds by which the lowest watermark is behind the wall clock.
    watermark_lag: Option<f64>,
    /// The largest backlog of any source.
    source_lag: Option<u64>,
}

/// Returns the wall-clock time.
pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Returns the time from `from` to `to`, or zero if `from` is later.
pub(crate) fn time_between(from: Timestamp, to: Timestamp) -> Duration {
    let micros = to.as_micros().saturating_sub(from.as_micros());
    Duration::from_micros(micros.max(0).unsigned_abs())
}

/// Returns whether a watermark has started to advance, and has not reached the end of time.
pub(crate) fn is_finite(time: &Timestamp) -> bool {
    Timestamp::MIN < *time && *time < Timestamp::END
}

/// Appends `value`, and removes the oldest values beyond `max_len`.
fn push_bounded<T>(queue: &mut VecDeque<T>, value: T, max_len: usize) {
    while queue.len() >= max_len {
        queue.pop_front();
    }
    queue.push_back(value);
}

impl StepStats {
    pub(crate) fn sampled_key_count(&self) -> usize {
        self.sampled_keys.len()
    }

    /// Returns each distinct sampled key with its share, most frequent first.
    pub(crate) fn key_shares(&self) -> Vec<KeyShare<'_>> {
        let mut share_by_key = BTreeMap::<_, f64>::new();
        for key in &self.sampled_keys {
            *share_by_key.entry(key).or_default() += 1.0 / self.sampled_keys.len() as f64;
        }
        let mut shares: Vec<_> = share_by_key
            .into_iter()
            .map(|(key, share)| KeyShare { key, share })
            .collect();
        shares.sort_by(|a, b| b.share.total_cmp(&a.share));
        shares
    }

    /// Stores the step's new status, and derives its watermarks. `upstream_watermark` is the lowest
    /// output watermark of the steps that this step reads.
    fn update_status(
        &mut self,
        step: &Step,
        status: OperatorStatus,
        upstream_watermark: Option<Timestamp>,
        updated_at: Instant,
    ) {
        // A grouping receives only the watermarks that fire or expire a window, so its own input
        // watermark may be out of date. The upstream watermark is shown instead, as long as it is
        // below the next watermark that the grouping waits for (`status.next`).
        self.input_watermark = upstream_watermark
            .filter(|&watermark| status.next.is_none_or(|next| watermark < next))
            .max(status.input_watermark);

        let is_held = status
            .hold
            .as_ref()
            .is_some_and(|&(hold, _)| Some(hold) < self.input_watermark);
        // `needs.progress` says that a later step uses the watermark, so this step holds its output
        // watermark back for panes that are still to come.
        let output_may_lag = is_held || step.grouping.is_none() || step.needs.progress;
        self.output_watermark = if output_may_lag {
            status.watermark.or(self.input_watermark)
        } else {
            self.input_watermark
        };

        if !is_held {
            self.held_since = None;
        } else if self.held_since.is_none() || self.status.hold != status.hold {
            self.held_since = Some(updated_at);
        }
        self.status = status;
    }

    /// Stores the number of elements that this attempt has dropped so far.
    fn update_drops(&mut self, count: u64, updated_at: Instant) {
        if count == 0 {
            self.drops = None;
        } else if self.drops.is_none_or(|drops| drops.count != count) {
            self.drops = Some(Drops {
                count,
                changed_at: updated_at,
            });
        }
    }
}

impl JobStats {
    pub(crate) fn latest(&self) -> Option<HistoryPoint> {
        self.history.back().copied()
    }

    /// Forgets the samples and counts of an earlier attempt, if the job has restarted.
    fn reset_after_restart(&mut self, totals: &MetricsState) {
        if self.attempt != totals.attempts {
            self.attempt = totals.attempts;
            self.activity_samples.clear();
            self.count_snapshots.clear();
        }
    }

    /// Records what each stage is doing, and asks each stage to sample some keys from its output,
    /// for finding hot keys. With `asks_for_status`, also asks each stage to publish the statuses
    /// of its operators.
    pub(crate) fn sample(&mut self, totals: &MetricsState, asks_for_status: bool) {
        self.reset_after_restart(totals);
        self.activity_samples
            .resize_with(totals.probes.len(), VecDeque::new);
        for (probe, samples) in totals.probes.iter().zip(&mut self.activity_samples) {
            push_bounded(samples, probe.activity.load(Relaxed), MAX_ACTIVITY_SAMPLES);
            probe.wants_status.fetch_or(asks_for_status, Relaxed);
            for operator in &probe.nodes {
                // `wanted` is the number of keys that the operator should still sample.
                operator.wanted.fetch_max(KEYS_PER_SAMPLE, Relaxed);
            }
        }
    }

    /// Recomputes all statistics, and adds a point to the history.
    pub(crate) fn update(&mut self, plan: &Plan, totals: &MetricsState) {
        self.reset_after_restart(totals);
        self.checkpoint_began = totals.checkpoint_began;
        let steps = plan.graph().steps();
        self.update_steps(steps, totals);
        self.update_from_probes(totals);
        let point = self.history_point(steps, totals);
        push_bounded(&mut self.history, point, MAX_HISTORY_POINTS);
    }

    /// Updates each step's status, watermarks, counts and rates.
    fn update_steps(&mut self, steps: &[Step], totals: &MetricsState) {
        let updated_at = Instant::now();
        let all_counts = totals.all_counts(steps.len());
        let statuses = totals.statuses(steps.len());
        self.steps.resize_with(steps.len(), StepStats::default);
        // A step comes after the steps that it reads, so their watermarks are already updated.
        for (index, status) in statuses.into_iter().enumerate() {
            let upstream_watermark = steps[index]
                .inputs
                .iter()
                .filter_map(|port| self.steps[port.step].output_watermark)
                .min();
            let counts = all_counts[index];
            let rate_of = |counter: fn(&Counts) -> u64| {
                let Some(oldest) = self.count_snapshots.front() else {
                    return 0.0;
                };
                let increase = counter(&counts).saturating_sub(counter(&oldest.counts[index]));
                let seconds = (updated_at - oldest.taken_at).as_secs_f64();
                increase as f64 / seconds.max(1e-3)
            };

            let stats = &mut self.steps[index];
            stats.update_status(&steps[index], status, upstream_watermark, updated_at);
            stats.update_drops(
                counts.dropped - totals.restored_counts(index).dropped,
                updated_at,
            );
            stats.counts = counts;
            stats.input_rate = rate_of(|counts| counts.received);
            stats.output_rate = rate_of(|counts| counts.emitted);
        }
        let snapshot = CountSnapshot {
            taken_at: updated_at,
            counts: all_counts,
        };
        push_bounded(&mut self.count_snapshots, snapshot, MAX_COUNT_SNAPSHOTS);
    }

    /// Updates the job's load, and each step's shares of time, workers and sampled keys.
    fn update_from_probes(&mut self, totals: &MetricsState) {
        for stats in &mut self.steps {
            stats.busy = 0.0;
            stats.blocked = 0.0;
            stats.workers = 0;
        }
        let mut max_stage_load = 0.0_f64;
        let mut total_load = 0.0;
        for (probe, samples) in totals.probes.iter().zip(&self.activity_samples) {
            // The divisor has a minimum, so that a job's first few samples give no large share.
            let share_of = |activity: usize| {
                let count = samples.iter().filter(|&&sample| sample == activity).count();
                count as f64 / samples.len().max(MAX_ACTIVITY_SAMPLES / 2) as f64
            };
            let blocked = share_of(BLOCKED);
            let stage_load: f64 = (0..probe.nodes.len()).map(share_of).sum();
            max_stage_load = max_stage_load.max(stage_load);
            total_load += stage_load;

            for (position, operator) in probe.nodes.iter().enumerate() {
                let stats = &mut self.steps[operator.step];
                stats.busy = stats.busy.max(share_of(position));
                // A router belongs to the step that it sends to, but runs in the stage before that
                // step, so it is not one of that step's instances.
                if !operator.is_router {
                    stats.blocked = stats.blocked.max(blocked);
                    stats.workers += 1;
                }
                for Encoded(key) in lock(&operator.keys).drain(..) {
                    let prefix = Encoded(key[..key.len().min(MAX_KEY_BYTES)].into());
                    push_bounded(&mut stats.sampled_keys, prefix, MAX_SAMPLED_KEYS);
                }
            }
        }
        let workers = self
            .steps
            .iter()
            .map(|stats| stats.workers)
            .fold(1, usize::max);
        self.load = max_stage_load.max(total_load / workers as f64);
    }

    fn history_point(&self, steps: &[Step], totals: &MetricsState) -> HistoryPoint {
        let mut read = 0.0;
        let mut written = 0.0;
        for (step, stats) in steps.iter().zip(&self.steps) {
            if step.source().is_some() {
                read += stats.output_rate;
            }
            if step.sink().is_some_and(|sink| !sink.discards) {
                written += stats.input_rate;
            }
        }
        let lowest_watermark = self
            .steps
            .iter()
            .filter_map(|stats| stats.output_watermark)
            .filter(is_finite)
            .min();
        HistoryPoint {
            time: now().as_millis(),
            read,
            written,
            watermark_lag: lowest_watermark.map(|lowest| time_between(lowest, now()).as_secs_f64()),
            source_lag: (0..steps.len()).filter_map(|step| totals.lag(step)).max(),
        }
    }
}
