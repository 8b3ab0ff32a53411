//! A job's metrics. A step's counts are the sum of the counts restored from a checkpoint, and of
//! what each instance of the step has counted since.
//!
//! An *attempt* is one run of the job, from a start or a restore until the job ends or fails. An
//! *observer* is code that watches a running job, such as the console behind `--ui`. A *probe* is
//! the shared memory in which a stage shows what it is doing. *Rejects* are dead letters: records
//! that a source cannot decode or a sink cannot write. A *stage* is a chain of steps between two
//! shuffles, like an operator chain in Flink. A *worker* is one parallel instance of a stage, and
//! on a cluster each worker is a process. A *run* is one execution of the program, which may have
//! several attempts. An element is *too late* if its window had expired. The *leader* is the
//! process that coordinates a job on a cluster. A *notice* is a log message for whoever operates
//! the job. "By step" means indexed by the step's position in the graph.

mod checkpoints;
mod finding;
pub mod probe;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::ops::AddAssign;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use panewise_sdk::Error;
use panewise_sdk::metrics::Reading;
use panewise_sdk::operator::{Counters, DroppedElement};
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::sync::lock;
pub use checkpoints::CheckpointReport;
pub use finding::{Finding, Symptom};
use probe::{GroupingListener, StageProbe};

/// How many of the latest notices are kept.
const MAX_NOTICES: usize = 100;
/// How many of the latest checkpoints, and of the latest failures, are kept.
const MAX_HISTORY_ENTRIES: usize = 20;

/// The values of a step's [`Counters`] at one moment. [`StepReport`](crate::report::StepReport)
/// defines each count in full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// Elements taken in.
    pub received: u64,
    /// Elements sent on through the step's first output.
    pub emitted: u64,
    /// Elements that arrived behind the watermark.
    pub late: u64,
    /// Elements dropped as too late.
    pub dropped: u64,
    /// Elements kept in a session window, although they might have merged with a session that had
    /// already expired.
    pub stragglers: u64,
    /// Records that a source or a sink sent to its rejects.
    pub rejected: u64,
    /// Elements that did not advance the watermark, because their event times were too far ahead of
    /// the wall clock or of neighbouring elements.
    pub premature: u64,
    /// Timers that never fired, because they were set while the input was ending or their state was
    /// expiring.
    pub discarded_timers: u64,
}

impl From<&Counters> for Counts {
    fn from(counters: &Counters) -> Self {
        Self {
            received: counters.received.get(),
            emitted: counters.emitted.get(),
            late: counters.late.get(),
            dropped: counters.dropped.get(),
            stragglers: counters.stragglers.get(),
            rejected: counters.rejected.get(),
            premature: counters.premature.get(),
            discarded_timers: counters.discarded_timers.get(),
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.received += other.received;
        self.emitted += other.emitted;
        self.late += other.late;
        self.dropped += other.dropped;
        self.stragglers += other.stragglers;
        self.rejected += other.rejected;
        self.premature += other.premature;
        self.discarded_timers += other.discarded_timers;
    }
}

/// A job's metrics, behind a lock that all the job's threads share.
#[derive(Default)]
pub struct JobMetrics(Mutex<MetricsState>);

/// The contents of [`JobMetrics`].
#[derive(Default)]
pub struct MetricsState {
    /// The counts from the restored checkpoint, by step. A missing entry counts as zero.
    restored: Vec<Counts>,
    /// The counters of each operator instance in this process.
    instances: Vec<InstanceCounters>,
    /// For the index of each sink step, what the sink has counted while committing in this attempt,
    /// which is the records that its server rejected.
    commits: BTreeMap<usize, Arc<Counters>>,
    /// Whether the elements that are dropped as too late are recorded, so that tests can show them.
    pub records_dropped_elements: bool,
    /// The statistics of this run's checkpoints.
    pub checkpoints: CheckpointReport,
    /// The latest notices for the user, oldest first.
    pub notices: Vec<String>,
    /// The metrics that the workers on a cluster have reported.
    pub remote: RemoteMetrics,
    /// On a cluster, the time from submitting the job until the workers were told to start.
    pub start_up: Duration,
    /// The probe of each stage instance.
    pub probes: Vec<Arc<StageProbe>>,
    /// The listener that sees the batches which enter and leave each grouping (a step that groups
    /// by key and window). Only stages that are built after this field is set use the listener.
    pub grouping_listener: Option<Arc<dyn GroupingListener>>,
    /// How many attempts have begun. The probes and the instances' counters belong to the latest
    /// attempt.
    pub attempts: u64,
    /// When the checkpoint that is in progress began.
    pub checkpoint_began: Option<Instant>,
    /// The latest findings about what delays the job's output or drops its input. Findings that are
    /// problems come before those that only inform.
    pub findings: Vec<Finding>,
    /// The address of the job's web page, which `--ui` serves.
    pub page: Option<SocketAddr>,
    /// The URL that opens the web page. The URL may contain the page's access token.
    pub page_url: Option<String>,
    /// The number, wall-clock time and size in bytes of each of the latest checkpoints, oldest
    /// first.
    pub recent_checkpoints: VecDeque<(u64, Timestamp, u64)>,
    /// The latest errors that the job has survived, oldest first.
    pub failures: VecDeque<Failure>,
}

/// The counters of one operator instance.
struct InstanceCounters {
    /// The position of the operator's step in the graph.
    step: usize,
    counters: Arc<Counters>,
}

/// An error after which the job was restarted.
pub struct Failure {
    /// The wall-clock time of the error.
    pub time: Timestamp,
    /// The name of the step that failed, if the error names one.
    pub step: Option<String>,
    /// The error's kind, as text that quotes none of the user's data.
    pub kind: String,
    /// The error's full message.
    pub text: String,
}

/// The metrics that one or several of a cluster's worker processes have reported since their
/// attempt began.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RemoteMetrics {
    /// The counts and lag of each step, by step.
    pub steps: BTreeMap<usize, StepMetrics>,
    /// The status of each step's operators, by step.
    pub statuses: BTreeMap<usize, OperatorStatus>,
    /// The user's own metrics, by name.
    pub metrics: BTreeMap<String, Reading>,
    /// Whether the job's sources have read all the input that this run should read, so that a job
    /// which stops when it has caught up can stop. Only the leader sets this field.
    pub has_caught_up: bool,
}

/// The metrics of one step, from one or several of a cluster's worker processes.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StepMetrics {
    /// The counts of the step's elements.
    pub counts: Counts,
    /// How much input waits to be read, if the step is a source that can measure its backlog.
    pub lag: Option<u64>,
    /// How many of a source's instances have ended, or have read all the input that this run should
    /// read.
    pub finished_readers: usize,
}

impl AddAssign<&Self> for RemoteMetrics {
    fn add_assign(&mut self, other: &Self) {
        for (&step, metrics) in &other.steps {
            let total = self.steps.entry(step).or_default();
            total.counts += metrics.counts;
            let lags = total.lag.into_iter().chain(metrics.lag);
            total.lag = lags.reduce(u64::saturating_add);
            total.finished_readers += metrics.finished_readers;
        }
        for (&step, status) in &other.statuses {
            self.statuses.entry(step).or_default().merge(status);
        }
        for (name, reading) in &other.metrics {
            self.metrics
                .entry(name.clone())
                .and_modify(|total| total.merge(reading))
                .or_insert(reading.clone());
        }
    }
}

impl JobMetrics {
    /// Locks the metrics for reading or updating.
    pub fn lock(&self) -> MutexGuard<'_, MetricsState> {
        lock(&self.0)
    }
}

impl MetricsState {
    /// Begins an attempt. `restored` has each step's counts from the attempt's checkpoint.
    pub fn begin_attempt(&mut self, restored: Vec<Counts>) {
        self.restored = restored;
        self.instances = Vec::new();
        self.remote = RemoteMetrics::default();
        self.probes.clear();
        self.commits.clear();
        self.attempts += 1;
        self.checkpoint_began = None;
    }

    /// Records a checkpoint that wrote `bytes`, and that paused a worker for `pause` at most.
    pub fn record_checkpoint(&mut self, id: u64, bytes: u64, pause: Duration) {
        self.checkpoints.record_checkpoint(id, bytes, pause);
        self.recent_checkpoints.drain(
            ..self
                .recent_checkpoints
                .len()
                .saturating_sub(MAX_HISTORY_ENTRIES - 1),
        );
        self.recent_checkpoints
            .push_back((id, SystemTime::now().into(), bytes));
    }

    /// Records an error that the job survives.
    pub fn record_failure(&mut self, error: &Error) {
        let step = error.step().map(|step| step.name.clone());
        let kind = format!("{:?}", error.kind());
        self.failures
            .drain(..self.failures.len().saturating_sub(MAX_HISTORY_ENTRIES - 1));
        self.failures.push_back(Failure {
            time: SystemTime::now().into(),
            step,
            kind,
            text: error.to_string(),
        });
    }

    /// Returns the counts of every step. `steps` is the number of steps in the graph.
    pub fn all_counts(&self, steps: usize) -> Vec<Counts> {
        let mut counts: Vec<_> = (0..steps).map(|step| self.restored_counts(step)).collect();
        for (&step, remote) in &self.remote.steps {
            counts[step] += remote.counts;
        }
        for instance in &self.instances {
            counts[instance.step] += Counts::from(&*instance.counters);
        }
        counts
    }

    /// Returns the status that each step last published, merged over its instances. `steps` is the
    /// number of steps in the graph.
    pub fn statuses(&self, steps: usize) -> Vec<OperatorStatus> {
        let mut statuses: Vec<_> = (0..steps)
            .map(|step| self.remote.statuses.get(&step).cloned().unwrap_or_default())
            .collect();
        for operator in self.probes.iter().flat_map(|probe| &probe.nodes) {
            statuses[operator.step].merge(&lock(&operator.status));
        }
        statuses
    }

    /// Records a notice for the user, and drops the oldest notice if there are too many.
    pub fn record_notice(&mut self, notice: &str) {
        self.notices
            .drain(..self.notices.len().saturating_sub(MAX_NOTICES - 1));
        self.notices.push(notice.into());
    }

    /// Adds the counters of one instance of a step.
    pub(crate) fn register(&mut self, step: usize, counters: &Arc<Counters>) {
        if self.records_dropped_elements {
            counters.dropped_elements.get_or_init(Mutex::default);
        }
        self.instances.push(InstanceCounters {
            step,
            counters: Arc::clone(counters),
        });
    }

    /// Returns the counters in which a sink's commits count the records that its server rejects.
    pub(crate) fn commit_counters(&mut self, step: usize) -> Arc<Counters> {
        if !self.commits.contains_key(&step) {
            let counters = Arc::default();
            self.register(step, &counters);
            self.commits.insert(step, counters);
        }
        Arc::clone(&self.commits[&step])
    }

    /// Returns what each step's commits have counted in this attempt. `steps` is the number of
    /// steps in the graph.
    pub fn commit_counts(&self, steps: usize) -> Vec<Counts> {
        let mut all = vec![Counts::default(); steps];
        for (&step, counters) in &self.commits {
            all[step] = Counts::from(&**counters);
        }
        all
    }

    /// Returns a step's counts from the checkpoint that the attempt started from.
    pub fn restored_counts(&self, step: usize) -> Counts {
        self.restored.get(step).copied().unwrap_or_default()
    }

    /// Returns the counters of a step's instances in this process.
    fn local_counters(&self, step: usize) -> impl Iterator<Item = &Counters> {
        self.instances
            .iter()
            .filter(move |instance| instance.step == step)
            .map(|instance| &*instance.counters)
    }

    /// Returns the counts of one step.
    pub fn step_counts(&self, step: usize) -> Counts {
        let mut counts = self.restored_counts(step);
        if let Some(remote) = self.remote.steps.get(&step) {
            counts += remote.counts;
        }
        for counters in self.local_counters(step) {
            counts += Counts::from(counters);
        }
        counts
    }

    /// Returns how much input waits for a source, if the source can measure its backlog.
    pub fn lag(&self, step: usize) -> Option<u64> {
        let remote = self.remote.steps.get(&step).and_then(|remote| remote.lag);
        self.local_counters(step)
            .filter_map(|counters| *counters.lag.lock().ok()?)
            .chain(remote)
            .reduce(u64::saturating_add)
    }

    /// Returns how many of a source's instances in this process have read all of this run's input.
    pub fn finished_readers(&self, step: usize) -> usize {
        self.local_counters(step)
            .filter(|counters| counters.has_read_all.load(SeqCst))
            .count()
    }

    /// Returns the elements that were dropped as too late, if `records_dropped_elements` is set.
    pub fn dropped_elements(&self) -> Vec<DroppedElement> {
        self.instances
            .iter()
            .filter_map(|instance| instance.counters.dropped_elements.get())
            .flat_map(|dropped| lock(dropped).clone())
            .collect()
    }
}
