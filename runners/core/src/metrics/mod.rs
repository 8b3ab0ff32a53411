//! A job's counts: those that a checkpoint gave it, and those of each instance since.

mod checkpoints;
mod finding;
pub mod probe;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::ops::AddAssign;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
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
use probe::{GroupingTap, StageProbe};

const KEPT_NOTICES: usize = 100;
const LISTED: usize = 20;

/// [`Counters`] at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub received: u64,
    pub emitted: u64,
    pub late: u64,
    pub dropped: u64,
    pub stragglers: u64,
    pub rejected: u64,
    pub premature: u64,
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

#[derive(Default)]
pub struct JobMetrics(Mutex<Totals>);

#[derive(Default)]
pub struct Totals {
    /// By step. It may be short.
    restored: Vec<Counts>,
    /// Each with the position of its step.
    instances: Vec<(usize, Arc<Counters>)>,
    /// By sink: what its commits have counted in this attempt.
    commits: BTreeMap<usize, Arc<Counters>>,
    /// Whether too-late elements are kept, for the test kit.
    pub records_dropped_elements: bool,
    pub checkpoints: CheckpointReport,
    pub notices: Vec<String>,
    /// What the workers on a cluster have said.
    pub remote: RemoteMetrics,
    pub start_up: Duration,
    /// One for each instance of a stage.
    pub probes: Vec<Arc<StageProbe>>,
    /// What the probes of later attempts show their groupings' batches to.
    pub tap: Option<Arc<dyn GroupingTap>>,
    /// How many attempts have begun. The probes and the instances' counts are those of the latest.
    pub attempts: u64,
    /// When the checkpoint that is in progress began.
    pub checkpoint_began: Option<Instant>,
    /// The latest diagnosis, with problems first.
    pub findings: Vec<Finding>,
    pub page: Option<SocketAddr>,
    pub page_url: Option<String>,
    /// The latest checkpoints, each with its time and bytes, and the latest errors.
    pub checkpoint_list: VecDeque<(u64, Timestamp, u64)>,
    pub failures: VecDeque<Failure>,
}

pub struct Failure {
    pub time: Timestamp,
    pub step: Option<String>,
    pub kind: String,
    pub text: String,
}

/// What one or several processes have counted since their attempt began.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RemoteMetrics {
    /// By step: its counts, and its lag.
    pub steps: BTreeMap<usize, StepMetrics>,
    pub statuses: BTreeMap<usize, OperatorStatus>,
    pub metrics: BTreeMap<String, Reading>,
}

/// What one or several processes have counted of one step.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StepMetrics {
    /// The counts of the step's elements.
    pub counts: Counts,
    /// For a source that knows: how much input waits for it.
    pub lag: Option<u64>,
}

impl AddAssign<&Self> for RemoteMetrics {
    fn add_assign(&mut self, other: &Self) {
        for (&step, &StepMetrics { counts, lag }) in &other.steps {
            let own = self.steps.entry(step).or_default();
            own.counts += counts;
            own.lag = own.lag.into_iter().chain(lag).reduce(u64::saturating_add);
        }
        other
            .statuses
            .iter()
            .for_each(|(&step, status)| self.statuses.entry(step).or_default().merge(status));
        for (name, reading) in &other.metrics {
            self.metrics
                .entry(name.clone())
                .and_modify(|own| own.merge(reading))
                .or_insert(reading.clone());
        }
    }
}

impl JobMetrics {
    pub fn lock(&self) -> MutexGuard<'_, Totals> {
        lock(&self.0)
    }
}

impl Totals {
    /// Begins an attempt, with the counts of each step so far.
    pub fn restart(&mut self, restored: Vec<Counts>) {
        (self.restored, self.instances, self.remote) =
            (restored, Vec::new(), RemoteMetrics::default());
        self.probes.clear();
        self.commits.clear();
        self.attempts += 1;
        self.checkpoint_began = None;
    }

    pub fn took(&mut self, id: u64, bytes: u64, pause: Duration) {
        self.checkpoints.took(id, bytes, pause);
        self.checkpoint_list
            .drain(..self.checkpoint_list.len().saturating_sub(LISTED - 1));
        self.checkpoint_list
            .push_back((id, SystemTime::now().into(), bytes));
    }

    /// Notes an error that the job outlives.
    pub fn failed(&mut self, error: &Error) {
        let (step, kind) = (
            error.step().map(|step| step.name.clone()),
            format!("{:?}", error.kind()),
        );
        self.failures
            .drain(..self.failures.len().saturating_sub(LISTED - 1));
        self.failures.push_back(Failure {
            time: SystemTime::now().into(),
            step,
            kind,
            text: error.to_string(),
        });
    }

    /// The counts of each of this many steps.
    pub fn all(&self, steps: usize) -> Vec<Counts> {
        let mut all = Vec::from_iter((0..steps).map(|step| self.restored(step)));
        self.remote
            .steps
            .iter()
            .for_each(|(&step, remote)| all[step] += remote.counts);
        self.instances
            .iter()
            .for_each(|(step, counters)| all[*step] += Counts::from(&**counters));
        all
    }

    /// What each has last shown.
    pub fn statuses(&self, steps: usize) -> Vec<OperatorStatus> {
        let mut all = Vec::from_iter(
            (0..steps).map(|step| self.remote.statuses.get(&step).cloned().unwrap_or_default()),
        );
        self.probes
            .iter()
            .flat_map(|probe| &probe.nodes)
            .for_each(|operator| all[operator.step].merge(&lock(&operator.status)));
        all
    }

    pub fn note(&mut self, notice: &str) {
        self.notices
            .drain(..self.notices.len().saturating_sub(KEPT_NOTICES - 1));
        self.notices.push(notice.into());
    }

    pub(crate) fn register(&mut self, step: usize, counters: &Arc<Counters>) {
        if self.records_dropped_elements {
            counters.dropped_elements.get_or_init(Mutex::default);
        }
        self.instances.push((step, Arc::clone(counters)));
    }

    /// Where a sink's commits count the records that its server rejects.
    pub(crate) fn commit_counters(&mut self, step: usize) -> Arc<Counters> {
        if !self.commits.contains_key(&step) {
            let counters = Arc::default();
            self.register(step, &counters);
            self.commits.insert(step, counters);
        }
        Arc::clone(&self.commits[&step])
    }

    /// Returns, for each of this many steps, what its commits have counted in this attempt.
    pub fn commit_counts(&self, steps: usize) -> Vec<Counts> {
        let mut all = vec![Counts::default(); steps];
        for (&step, counters) in &self.commits {
            all[step] = Counts::from(&**counters);
        }
        all
    }

    pub fn restored(&self, step: usize) -> Counts {
        self.restored.get(step).copied().unwrap_or_default()
    }

    pub fn of(&self, step: usize) -> Counts {
        let mut counts = self.restored(step);
        self.remote
            .steps
            .get(&step)
            .into_iter()
            .for_each(|remote| counts += remote.counts);
        self.instances
            .iter()
            .filter(|(own, _)| *own == step)
            .for_each(|(_, counters)| counts += Counts::from(&**counters));
        counts
    }

    pub fn lag(&self, step: usize) -> Option<u64> {
        let own = self.instances.iter().filter(|(own, _)| *own == step);
        let remote = self.remote.steps.get(&step).and_then(|remote| remote.lag);
        own.filter_map(|(_, counters)| *counters.lag.lock().ok()?)
            .chain(remote)
            .reduce(u64::saturating_add)
    }

    pub fn missed(&self) -> Vec<DroppedElement> {
        let lists = self
            .instances
            .iter()
            .filter_map(|(_, counters)| counters.dropped_elements.get());
        lists
            .flat_map(|missed| {
                missed
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .clone()
            })
            .collect()
    }
}
