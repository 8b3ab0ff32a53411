//! Reports a worker's metrics to the leader, and shows them to the engine.
//!
//! A *worker* runs one parallel instance of a stage (a chain of steps between two shuffles). The
//! *leader* is the one process of a cluster job that starts the workers and commits the sinks. The
//! *engine* is the cluster system that runs the job, such as Flink. `Plan::promises` gives the
//! delivery guarantee of each sink.

use std::time::Duration;

use panewise_runner::metrics::{RemoteMetrics, StepMetrics};
use panewise_runner::plan::Plan;
use panewise_runner::stage::Stage;
use panewise_sdk::Result;
use panewise_sdk::checkpoint::Guarantee;
use panewise_sdk::metrics::Reading;
use panewise_sdk::status::OperatorStatus;
use panewise_sdk::time::Timestamp;

use super::WorkerContext;
use crate::messages::WorkerReport;

/// How often a worker reports its metrics.
pub(super) const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// What one worker has last reported, so that it reports only changes.
pub(super) struct Reporter {
    reported: RemoteMetrics,
    shown_watermark: Timestamp,
    reported_at: Timestamp,
}

impl Reporter {
    pub(super) fn new() -> Self {
        Self {
            reported: RemoteMetrics::default(),
            shown_watermark: Timestamp::MIN,
            reported_at: Timestamp::MIN,
        }
    }

    /// Returns whether `REPORT_INTERVAL` has passed, or the wall clock has been set back.
    pub(super) fn is_due(&self, now: Timestamp) -> bool {
        now < self.reported_at || now >= self.reported_at + REPORT_INTERVAL
    }

    /// Reports the metrics if they have changed. Returns whether an at-most-once sink has received
    /// more elements. Such a sink writes them only after a checkpoint, so the caller then asks for
    /// one.
    pub(super) fn report(
        &mut self,
        context: &WorkerContext,
        stage: &mut Stage,
        now: Timestamp,
    ) -> Result<bool> {
        self.reported_at = now;
        stage.publish_status();
        if stage.watermark() > self.shown_watermark {
            self.shown_watermark = stage.watermark();
            context.transport.show_watermark(stage.watermark())?;
        }
        let metrics = read_metrics(&context.plan, context.id.stage);
        if metrics == self.reported {
            return Ok(false);
        }
        self.show_changes(context, &metrics)?;
        let has_waiting_output = context.plan.promises().iter().any(|sink| {
            sink.target_guarantee == Guarantee::AtMostOnce
                && metrics.steps.get(&sink.index) != self.reported.steps.get(&sink.index)
        });
        self.reported = metrics.clone();
        WorkerReport::Metrics {
            worker: context.number(),
            metrics,
        }
        .send(&*context.transport)?;
        Ok(has_waiting_output)
    }

    /// Gives the engine the steps' counts and the user's counters, to show among the engine's own
    /// metrics.
    fn show_changes(&self, context: &WorkerContext, metrics: &RemoteMetrics) -> Result<()> {
        for (&step, current) in &metrics.steps {
            if self.reported.steps.get(&step) == Some(current) {
                continue;
            }
            let step_name = &context.plan.graph().steps()[step].label.name;
            let counts = [
                ("received", current.counts.received),
                ("emitted", current.counts.emitted),
                ("dropped", current.counts.dropped),
                ("rejected", current.counts.rejected),
            ];
            for (name, count) in counts {
                if count > 0 {
                    context
                        .transport
                        .show_metric(&format!("{step_name} {name}"), count)?;
                }
            }
            if let Some(lag) = current.lag {
                context
                    .transport
                    .show_metric(&format!("{step_name} lag"), lag)?;
            }
        }
        for (name, reading) in &metrics.metrics {
            if let Reading::Counter(total @ 1..) = *reading {
                context.transport.show_metric(name, total)?;
            }
        }
        Ok(())
    }
}

/// Returns what this process has counted of one stage's steps.
fn read_metrics(plan: &Plan, stage: usize) -> RemoteMetrics {
    let totals = plan.metrics().lock();
    let steps = plan.stages()[stage].nodes.iter().map(|node| {
        (
            node.step,
            StepMetrics {
                counts: totals.step_counts(node.step),
                lag: totals.lag(node.step),
                finished_readers: totals.finished_readers(node.step),
            },
        )
    });
    let statuses = totals
        .statuses(plan.graph().steps().len())
        .into_iter()
        .enumerate()
        .filter(|(_, status)| *status != OperatorStatus::default());
    RemoteMetrics {
        steps: steps.collect(),
        statuses: statuses.collect(),
        metrics: plan.graph().metrics().read(),
        // Only the leader knows whether all of the job's sources have read their input.
        has_caught_up: false,
    }
}
