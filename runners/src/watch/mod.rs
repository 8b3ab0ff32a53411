//! Seeing inside a running job.
//!
//! ```text
//! stages' probes -> live (rates, shares of time, keys) -> diagnosis -> report, status line, log
//!                                                                   -> server: page, JSON, Prometheus
//! ```

mod diagnosis;
pub(crate) mod explain;
mod layout;
pub(crate) mod live;
mod prometheus;
pub(crate) mod server;
mod state;
pub(crate) mod trace;

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use panewise_sdk::checkpoint::Notifier;
use tokio::time::MissedTickBehavior;

use crate::control::JobControl;
use crate::plan::Plan;
pub use diagnosis::{Finding, Symptom};

/// How often it looks at what each stage is doing, and after how many looks it works out the rest.
const TICK: Duration = Duration::from_millis(25);
const TICKS: usize = 20;
/// A problem is logged once it has lasted so long, and again after so long.
const PATIENCE: Duration = Duration::from_secs(10);
const REMINDER: Duration = Duration::from_secs(300);

/// Works out the figures and the diagnosis from what the stages have last shown.
pub(crate) fn refresh(plan: &Plan) {
    let mut totals = plan.tally.lock();
    totals.roll(plan);
    totals.live.findings = diagnosis::of(plan, &totals.live);
}

/// Watches the job for as long as it is polled.
pub(crate) async fn observe(plan: &Plan, control: &JobControl, notify: &Notifier) -> Infallible {
    let (mut ticks, mut due) = (tokio::time::interval(TICK), HashMap::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        for tick in 1..=TICKS {
            ticks.tick().await;
            let asks = tick == TICKS - 1;
            plan.tally.lock().sample(asks);
            if asks {
                control.wake_tasks();
            }
        }
        refresh(plan);
        let (mut problems, now) = (plan.tally.lock().live.findings.clone(), Instant::now());
        problems.retain(|finding| finding.is_problem);
        let identity = |finding: &Finding| (finding.symptom, finding.step.name.clone());
        due.retain(|known, _| problems.iter().any(|problem| identity(problem) == *known));
        for problem in problems {
            let due = due.entry(identity(&problem)).or_insert(now + PATIENCE);
            if *due <= now {
                *due = now + REMINDER;
                notify(&problem.to_string());
            }
        }
    }
}
