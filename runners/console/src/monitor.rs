//! Samples a running job, and keeps its statistics and its diagnosis up to date.
//!
//! A *sample* records which step each stage (a chain of steps between two shuffles) is running. The
//! *diagnosis* is a list of findings, and a *problem* is a finding about something that delays or
//! loses output.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use panewise_runner::control::ControlHandle;
use panewise_runner::metrics::Finding;
use panewise_runner::plan::Plan;
use panewise_runner::sync::lock;
use panewise_sdk::checkpoint::Notifier;
use tokio::time::MissedTickBehavior;

use crate::diagnosis;
use crate::live::JobStats;
use crate::trace::Tracer;

/// How often the monitor samples what each stage is doing.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(25);
/// The number of samples between two updates of the statistics and the diagnosis.
const SAMPLES_PER_REFRESH: usize = 20;
/// How long a problem must last before it is logged.
const FIRST_LOG_DELAY: Duration = Duration::from_secs(10);
/// How often a lasting problem is logged again.
const REMINDER_INTERVAL: Duration = Duration::from_secs(300);

/// The console's view of one job: its plan, its statistics and the latest elements and panes of a
/// key that the user has chosen.
pub(crate) struct Monitor {
    pub(crate) plan: Arc<Plan>,
    /// The job's statistics. Code that also locks the plan's metrics must take this lock first.
    pub(crate) stats: Mutex<JobStats>,
    pub(crate) tracer: Arc<Tracer>,
}

impl Monitor {
    /// Creates a monitor, and registers its tracer with the plan. The tracer records the elements
    /// and panes of the key that the user chooses on the web page.
    pub(crate) fn new(plan: &Arc<Plan>) -> Self {
        let tracer = Arc::new(Tracer::default());
        plan.metrics().lock().grouping_listener = Some(tracer.clone());
        Self {
            plan: Arc::clone(plan),
            stats: Mutex::default(),
            tracer,
        }
    }

    /// Recomputes the statistics and the diagnosis from what the stages have last published.
    pub(crate) fn refresh(&self) {
        let mut stats = lock(&self.stats);
        // `totals` is the job's metrics, in which the findings are stored for others to read.
        let mut totals = self.plan.metrics().lock();
        stats.update(&self.plan, &totals);
        totals.findings = diagnosis::diagnose(&self.plan, &stats);
    }

    /// Samples the job until the future is dropped, and logs the problems that last, through
    /// `notify`.
    pub(crate) async fn watch(&self, control: &ControlHandle, notify: &Notifier) -> Infallible {
        let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let identity = |finding: &Finding| (finding.symptom, finding.step.name.clone());
        // The time at which each current problem is logged next.
        let mut log_times = HashMap::new();
        loop {
            for sample in 1..=SAMPLES_PER_REFRESH {
                ticks.tick().await;
                // The stages get one tick in which to publish their operators' statuses.
                let asks_for_status = sample == SAMPLES_PER_REFRESH - 1;
                lock(&self.stats).sample(&self.plan.metrics().lock(), asks_for_status);
                if asks_for_status {
                    // A stage that waits for input sees the request only if it is woken.
                    control.wake_tasks();
                }
            }
            self.refresh();
            let now = Instant::now();
            let mut problems = self.plan.metrics().lock().findings.clone();
            problems.retain(|finding| finding.is_problem);
            log_times.retain(|known, _| problems.iter().any(|problem| identity(problem) == *known));
            for problem in problems {
                let log_time = log_times
                    .entry(identity(&problem))
                    .or_insert(now + FIRST_LOG_DELAY);
                if *log_time <= now {
                    *log_time = now + REMINDER_INTERVAL;
                    notify(&problem.to_string());
                }
            }
        }
    }
}
