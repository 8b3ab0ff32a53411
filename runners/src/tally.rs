//! A job's counts: those that a checkpoint gave it, and those of each instance since.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::ops::AddAssign;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use panewise_sdk::Error;
use panewise_sdk::metrics::Reading;
use panewise_sdk::operator::{Counters, DroppedElement};
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::control::lock;
use crate::report::CheckpointReport;
use crate::stage::Probe;
use crate::watch::live::Live;

const KEPT_NOTICES: usize = 100;
const LISTED: usize = 20;

/// [`Counters`] at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Counts {
    pub(crate) received: u64,
    pub(crate) emitted: u64,
    pub(crate) late: u64,
    pub(crate) dropped: u64,
    pub(crate) stragglers: u64,
    pub(crate) rejected: u64,
    pub(crate) premature: u64,
    pub(crate) discarded_timers: u64,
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
pub(crate) struct Tally(Mutex<Totals>);

#[derive(Default)]
pub(crate) struct Totals {
    /// By step. It may be short.
    restored: Vec<Counts>,
    /// Each with the position of its step.
    instances: Vec<(usize, Arc<Counters>)>,
    /// By sink: what its commits have counted in this attempt.
    commits: BTreeMap<usize, Arc<Counters>>,
    /// Whether too-late elements are kept, for the test kit.
    pub(crate) keeps_missed: bool,
    pub(crate) checkpoints: CheckpointReport,
    pub(crate) notices: Vec<String>,
    /// What the workers on a cluster have said.
    pub(crate) remote: Figures,
    pub(crate) start_up: Duration,
    /// One for each instance of a stage.
    pub(crate) probes: Vec<Arc<Probe>>,
    pub(crate) live: Live,
    pub(crate) page: Option<SocketAddr>,
    pub(crate) page_url: Option<String>,
    /// The latest checkpoints, each with its time and bytes, and the latest errors.
    pub(crate) checkpoint_list: VecDeque<(u64, Timestamp, u64)>,
    pub(crate) failures: VecDeque<Failure>,
}

pub(crate) struct Failure {
    pub(crate) time: Timestamp,
    pub(crate) step: Option<String>,
    pub(crate) kind: String,
    pub(crate) text: String,
}

/// What one or several processes have counted since their attempt began.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Figures {
    /// By step: its counts, and its lag.
    pub(crate) steps: BTreeMap<usize, (Counts, Option<u64>)>,
    pub(crate) statuses: BTreeMap<usize, OperatorStatus>,
    pub(crate) metrics: BTreeMap<String, Reading>,
}

impl AddAssign<&Self> for Figures {
    fn add_assign(&mut self, other: &Self) {
        for (&step, &(counts, lag)) in &other.steps {
            let own = self.steps.entry(step).or_default();
            own.0 += counts;
            own.1 = own.1.into_iter().chain(lag).reduce(u64::saturating_add);
        }
        other
            .statuses
            .iter()
            .for_each(|(&step, status)| self.statuses.entry(step).or_default().merge(status));
        for (name, reading) in &other.metrics {
            self.metrics.entry(name.clone()).and_modify(|own| own.merge(reading)).or_insert(reading.clone());
        }
    }
}

impl Tally {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Totals> {
        lock(&self.0)
    }
}

impl Totals {
    /// Begins an attempt, with the counts of each step so far.
    pub(crate) fn restart(&mut self, restored: Vec<Counts>) {
        (self.restored, self.instances, self.remote) = (restored, Vec::new(), Figures::default());
        self.probes.clear();
        self.commits.clear();
        self.live.restart();
    }

    pub(crate) fn took(&mut self, id: u64, bytes: u64, pause: Duration) {
        self.checkpoints.took(id, bytes, pause);
        self.checkpoint_list.drain(..self.checkpoint_list.len().saturating_sub(LISTED - 1));
        self.checkpoint_list.push_back((id, SystemTime::now().into(), bytes));
    }

    /// Notes an error that the job outlives.
    pub(crate) fn failed(&mut self, error: &Error) {
        let (step, kind) = (error.step().map(|step| step.name.clone()), format!("{:?}", error.kind()));
        self.failures.drain(..self.failures.len().saturating_sub(LISTED - 1));
        self.failures.push_back(Failure {
            time: SystemTime::now().into(),
            step,
            kind,
            text: error.to_string(),
        });
    }

    /// The counts of each of this many steps.
    pub(crate) fn all(&self, steps: usize) -> Vec<Counts> {
        let mut all = Vec::from_iter((0..steps).map(|step| self.restored(step)));
        self.remote.steps.iter().for_each(|(&step, &(counts, _))| all[step] += counts);
        self.instances.iter().for_each(|(step, counters)| all[*step] += Counts::from(&**counters));
        all
    }

    /// What each has last shown.
    pub(crate) fn statuses(&self, steps: usize) -> Vec<OperatorStatus> {
        let mut all = Vec::from_iter(
            (0..steps).map(|step| self.remote.statuses.get(&step).cloned().unwrap_or_default()),
        );
        self.probes
            .iter()
            .flat_map(|probe| &probe.nodes)
            .for_each(|spot| all[spot.step].merge(&lock(&spot.status)));
        all
    }

    pub(crate) fn note(&mut self, notice: &str) {
        self.notices.drain(..self.notices.len().saturating_sub(KEPT_NOTICES - 1));
        self.notices.push(notice.into());
    }

    pub(crate) fn enrol(&mut self, step: usize, counters: &Arc<Counters>) {
        if self.keeps_missed {
            counters.dropped_elements.get_or_init(Mutex::default);
        }
        self.instances.push((step, Arc::clone(counters)));
    }

    /// Where a sink's commits count the records that its server rejects.
    pub(crate) fn commit_counters(&mut self, step: usize) -> Arc<Counters> {
        if !self.commits.contains_key(&step) {
            let counters = Arc::default();
            self.enrol(step, &counters);
            self.commits.insert(step, counters);
        }
        Arc::clone(&self.commits[&step])
    }

    /// What a sink's commits have counted so far.
    pub(crate) fn of_commits(&self, step: usize) -> Counts {
        self.commits.get(&step).map(|counters| Counts::from(&**counters)).unwrap_or_default()
    }

    pub(crate) fn restored(&self, step: usize) -> Counts {
        self.restored.get(step).copied().unwrap_or_default()
    }

    pub(crate) fn of(&self, step: usize) -> Counts {
        let mut counts = self.restored(step);
        self.remote.steps.get(&step).into_iter().for_each(|&(remote, _)| counts += remote);
        self.instances
            .iter()
            .filter(|(own, _)| *own == step)
            .for_each(|(_, counters)| counts += Counts::from(&**counters));
        counts
    }

    pub(crate) fn lag(&self, step: usize) -> Option<u64> {
        let own = self.instances.iter().filter(|(own, _)| *own == step);
        let remote = self.remote.steps.get(&step).and_then(|&(_, lag)| lag);
        own.filter_map(|(_, counters)| *counters.lag.lock().ok()?).chain(remote).reduce(u64::saturating_add)
    }

    pub(crate) fn missed(&self) -> Vec<DroppedElement> {
        let lists = self.instances.iter().filter_map(|(_, counters)| counters.dropped_elements.get());
        lists.flat_map(|missed| missed.lock().unwrap_or_else(PoisonError::into_inner).clone()).collect()
    }
}
