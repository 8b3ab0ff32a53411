//! Samples a running job, and keeps its figures and its diagnosis up to date.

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
use crate::live::Live;
use crate::trace::Tracer;

/// How often the monitor samples what each stage is doing.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(25);
/// After how many samples the monitor works out the figures and the diagnosis.
const SAMPLES_PER_REFRESH: usize = 20;
/// How long a problem must last before it is logged, and how long before it is logged again.
const FIRST_LOG_DELAY: Duration = Duration::from_secs(10);
const REMINDER_INTERVAL: Duration = Duration::from_secs(300);

/// All that the console knows about a job.
pub(crate) struct Monitor {
    pub(crate) plan: Arc<Plan>,
    /// The job's figures. Whoever also locks the plan's metrics must lock this first.
    pub(crate) live: Mutex<Live>,
    pub(crate) tracer: Arc<Tracer>,
}

impl Monitor {
    pub(crate) fn new(plan: &Arc<Plan>) -> Self {
        let tracer = Arc::new(Tracer::default());
        plan.metrics().lock().tap = Some(tracer.clone());
        Self {
            plan: Arc::clone(plan),
            live: Mutex::default(),
            tracer,
        }
    }

    /// Works out the figures and the diagnosis from what the stages have last published.
    pub(crate) fn refresh(&self) {
        let mut live = lock(&self.live);
        let mut totals = self.plan.metrics().lock();
        live.roll(&self.plan, &totals);
        totals.findings = diagnosis::of(&self.plan, &live);
    }

    /// Watches the job for as long as the future is polled, and logs the problems that last.
    pub(crate) async fn watch(&self, control: &ControlHandle, notify: &Notifier) -> Infallible {
        let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let identity = |finding: &Finding| (finding.symptom, finding.step.name.clone());
        // When each current problem is next to be logged.
        let mut log_times = HashMap::new();
        loop {
            for sample in 1..=SAMPLES_PER_REFRESH {
                ticks.tick().await;
                // The stages are asked for their operators' statuses one tick before those are needed.
                let asks_for_status = sample == SAMPLES_PER_REFRESH - 1;
                lock(&self.live).sample(&self.plan.metrics().lock(), asks_for_status);
                if asks_for_status {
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
