//! Writes the response to `/metrics`, in version 0.0.4 of Prometheus's text format.
//!
//! The names of steps and of user metrics appear only as label values, so they can be any text. A
//! *problem* is a finding of the job's diagnosis about something that delays or loses output. A
//! *worker* is one parallel instance of a stage (a chain of steps between two shuffles).
//!
//! A `Report` has the job's counts so far, and `StepStats` has the statistics that the `Monitor`
//! computes by sampling the running job.

use std::fmt::Write;

use panewise_runner::report::{Report, StepReport};
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;
use panewise_sdk::metrics::Reading;
use panewise_sdk::time::Timestamp;

use crate::live::{StepStats, is_finite};
use crate::monitor::Monitor;

/// The quantiles that are exported for a user's distribution.
const QUANTILES: [f64; 3] = [0.5, 0.9, 0.99];

/// One line of a metric family.
struct Sample {
    /// The text that follows the family's name, such as `{step="read"}` or `_sum{name="size"}`.
    suffix: String,
    value: f64,
}

impl Sample {
    /// Returns a sample with `labels`, which are separated by commas.
    fn labelled(labels: &str, value: f64) -> Self {
        Self {
            suffix: format!("{{{labels}}}"),
            value,
        }
    }
}

/// A metric family that has a sample for each step.
struct StepMetric {
    name: &'static str,
    help: &'static str,
    /// Returns a step's value, or `None` if the step has no sample.
    value: fn(&StepReport, &StepStats) -> Option<f64>,
}

const STEP_METRICS: [StepMetric; 11] = [
    StepMetric {
        name: "step_received_total",
        help: "Elements that a step has received.",
        value: |step, _| Some(step.received as f64),
    },
    StepMetric {
        name: "step_emitted_total",
        help: "Elements that a step has emitted.",
        value: |step, _| Some(step.emitted as f64),
    },
    StepMetric {
        name: "step_late_total",
        help: "Elements that arrived behind the watermark.",
        value: |step, _| Some(step.late as f64),
    },
    StepMetric {
        name: "step_dropped_total",
        help: "Elements dropped as too late.",
        value: |step, _| Some(step.dropped as f64),
    },
    StepMetric {
        name: "step_rejected_total",
        help: "Records that a source could not decode, or a sink could not write.",
        value: |step, _| Some(step.rejected as f64),
    },
    StepMetric {
        name: "source_lag",
        help: "The backlog of input that a source has not read yet.",
        value: |step, _| Some(step.lag? as f64),
    },
    StepMetric {
        name: "step_watermark_timestamp_seconds",
        help: "A step's output watermark.",
        // `is_finite` leaves out a watermark that is at the start or the end of time.
        value: |_, stats| stats.output_watermark.filter(is_finite).map(epoch_seconds),
    },
    StepMetric {
        name: "step_busy_ratio",
        help: "The greatest share of time that any worker spends in a step.",
        value: |_, stats| Some(stats.busy),
    },
    StepMetric {
        name: "step_backpressure_ratio",
        help: "The greatest share of time for which any worker of a step is under back pressure.",
        value: |_, stats| Some(stats.blocked),
    },
    StepMetric {
        name: "step_state_keys",
        help: "Keys that have state, not counting elements that are only buffered.",
        value: |_, stats| Some(stats.status.keys as f64),
    },
    StepMetric {
        name: "step_state_bytes",
        help: "The estimated size of a step's state in memory.",
        value: |_, stats| Some(stats.status.bytes as f64),
    },
];

/// Returns all the job's metrics as text.
pub(crate) fn render(monitor: &Monitor) -> String {
    let report = Report::new(&monitor.plan, Ending::Running);
    let job_stats = lock(&monitor.stats);
    let totals = monitor.plan.metrics().lock();
    let last_checkpoint = totals.recent_checkpoints.back().map(|&(_, time, _)| time);

    let mut text = String::new();
    write_job_metrics(&mut text, &report, last_checkpoint);
    write_step_metrics(&mut text, &report, &job_stats.steps);
    write_problems(&mut text, &report);
    write_user_metrics(&mut text, &report);
    text
}

fn write_job_metrics(text: &mut String, report: &Report, last_checkpoint: Option<Timestamp>) {
    let mut write_metric = |name: &str, help: &str, value: Option<f64>| {
        let sample = value.map(|value| Sample {
            suffix: String::new(),
            value,
        });
        write_family(text, name, help, sample);
    };
    let checkpoints = &report.checkpoints;
    write_metric(
        "read_total",
        "Records that the sources have read, including those that they rejected.",
        Some(report.read as f64),
    );
    write_metric(
        "written_total",
        "Elements that the sinks have received.",
        Some(report.written as f64),
    );
    write_metric(
        "restarts_total",
        "Restarts within this run.",
        Some(checkpoints.restarts.into()),
    );
    write_metric(
        "checkpoints_total",
        "Checkpoints that this run has completed.",
        Some(checkpoints.count as f64),
    );
    write_metric(
        "checkpoint_failures_total",
        "Checkpoints that could not be stored or committed.",
        Some(checkpoints.failures as f64),
    );
    write_metric(
        "checkpoint_bytes_total",
        "Bytes that the checkpoints have written.",
        Some(checkpoints.total_bytes as f64),
    );
    write_metric(
        "last_checkpoint_timestamp_seconds",
        "The time at which the latest checkpoint was completed.",
        last_checkpoint.map(epoch_seconds),
    );
}

fn write_step_metrics(text: &mut String, report: &Report, step_stats: &[StepStats]) {
    // `step_stats` is empty until the monitor's first update.
    let empty_stats = StepStats::default();
    for metric in STEP_METRICS {
        let samples = report.steps.iter().enumerate().filter_map(|(index, step)| {
            let stats = step_stats.get(index).unwrap_or(&empty_stats);
            let value = (metric.value)(step, stats)?;
            Some(Sample::labelled(&label("step", &step.label.name), value))
        });
        write_family(text, metric.name, metric.help, samples);
    }
}

fn write_problems(text: &mut String, report: &Report) {
    let problems = report.findings.iter().filter(|finding| finding.is_problem);
    let samples = problems.map(|finding| {
        let step = label("step", &finding.step.name);
        let quoted_symptom = serde_json::json!(finding.symptom);
        Sample::labelled(&format!("{step},symptom={quoted_symptom}"), 1.0)
    });
    write_family(
        text,
        "problem",
        "A problem that the diagnosis currently reports.",
        samples,
    );
}

/// Writes the counters, gauges and distributions that the pipeline defines.
fn write_user_metrics(text: &mut String, report: &Report) {
    let mut counters = Vec::new();
    let mut gauges = Vec::new();
    let mut distributions = Vec::new();
    for (name, reading) in report.metrics.iter() {
        let name = label("name", name);
        match reading {
            Reading::Counter(total) => counters.push(Sample::labelled(&name, *total as f64)),
            Reading::Gauge(Some(value)) => gauges.push(Sample::labelled(&name, *value)),
            Reading::Gauge(None) => {}
            Reading::Distribution(summary) => {
                for quantile in QUANTILES {
                    if let Some(value) = summary.quantile(quantile) {
                        let labels = format!("{name},quantile=\"{quantile}\"");
                        distributions.push(Sample::labelled(&labels, value));
                    }
                }
                distributions.push(Sample {
                    suffix: format!("_sum{{{name}}}"),
                    value: summary.sum,
                });
                distributions.push(Sample {
                    suffix: format!("_count{{{name}}}"),
                    value: summary.count as f64,
                });
            }
        }
    }
    write_family(text, "user_total", "The pipeline's own counters.", counters);
    write_family(text, "user_value", "The pipeline's own gauges.", gauges);
    write_family(
        text,
        "user_distribution",
        "The pipeline's own distributions.",
        distributions,
    );
}

/// Writes the metric family `panewise_{name}`. The family's type follows from its name.
fn write_family(
    text: &mut String,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = Sample>,
) {
    let metric_type = if name == "user_distribution" {
        "summary"
    } else if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    // Writing to a `String` cannot fail.
    _ = writeln!(text, "# HELP panewise_{name} {help}");
    _ = writeln!(text, "# TYPE panewise_{name} {metric_type}");
    for Sample { suffix, value } in samples {
        if value == f64::INFINITY {
            _ = writeln!(text, "panewise_{name}{suffix} +Inf");
        } else {
            _ = writeln!(text, "panewise_{name}{suffix} {value}");
        }
    }
}

/// Returns `name="value"`, with the value escaped.
fn label(name: &str, value: &str) -> String {
    let escaped = value
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('\n', "\\n");
    format!("{name}=\"{escaped}\"")
}

fn epoch_seconds(time: Timestamp) -> f64 {
    time.as_micros() as f64 / 1e6
}
