//! `/metrics`, in version 0.0.4 of Prometheus's text format. Users' names are labels, so they can be any text.

use std::fmt::Write;

use panewise_sdk::metrics::Reading;

use super::live::{Step, is_finite};
use crate::monitor::Monitor;
use panewise_runner::report::{Report, StepReport};
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;

/// A sample's suffix and labels, and its value.
type PaneSample = (String, f64);

fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        value
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n")
    )
}

fn family(
    text: &mut String,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = PaneSample>,
) {
    let kind = match name {
        "user_distribution" => "summary",
        _ if name.ends_with("_total") => "counter",
        _ => "gauge",
    };
    _ = writeln!(
        text,
        "# HELP panewise_{name} {help}\n# TYPE panewise_{name} {kind}"
    );
    for (rest, value) in samples {
        _ = writeln!(
            text,
            "panewise_{name}{rest} {}",
            if value == f64::INFINITY {
                "+Inf".into()
            } else {
                value.to_string()
            }
        );
    }
}

type OfStep = fn(&StepReport, &Step) -> Option<f64>;

const OF_STEPS: [(&str, &str, OfStep); 11] = [
    (
        "step_received_total",
        "Elements that a step has taken in.",
        |step, _| Some(step.received as f64),
    ),
    (
        "step_emitted_total",
        "Elements that a step has sent on.",
        |step, _| Some(step.emitted as f64),
    ),
    (
        "step_late_total",
        "Elements that came behind the watermark.",
        |step, _| Some(step.late as f64),
    ),
    (
        "step_dropped_total",
        "Elements dropped as too late.",
        |step, _| Some(step.dropped as f64),
    ),
    (
        "step_rejected_total",
        "Records that could not be decoded.",
        |step, _| Some(step.rejected as f64),
    ),
    (
        "source_lag",
        "How much input waits for a source.",
        |step, _| Some(step.lag? as f64),
    ),
    (
        "step_watermark_timestamp_seconds",
        "A step's output watermark.",
        |_, live| Some(live.watermarks[1].filter(is_finite)?.as_micros() as f64 / 1e6),
    ),
    (
        "step_busy_ratio",
        "The greatest share of a worker's time that goes to a step.",
        |_, live| Some(live.busy),
    ),
    (
        "step_backpressure_ratio",
        "The greatest share of a worker's time in which it cannot send.",
        |_, live| Some(live.blocked),
    ),
    (
        "step_state_keys",
        "Keys that have state, not counting elements that are only buffered.",
        |_, live| Some(live.status.keys as f64),
    ),
    (
        "step_state_bytes",
        "An estimate of the state in memory.",
        |_, live| Some(live.status.bytes as f64),
    ),
];

pub(crate) fn of(monitor: &Monitor) -> String {
    let plan = &monitor.plan;
    let (report, mut text) = (Report::new(plan, Ending::Running), String::new());
    let live = lock(&monitor.live);
    let (totals, unseen, checkpoints) =
        (plan.metrics().lock(), Step::default(), &report.checkpoints);
    let latest = totals
        .checkpoint_list
        .back()
        .map(|(_, time, _)| time.as_micros() as f64 / 1e6);
    let of_job = [
        (
            "read_total",
            "Elements that the sources have given.",
            Some(report.read as f64),
        ),
        (
            "written_total",
            "Elements that the sinks have taken.",
            Some(report.written as f64),
        ),
        (
            "restarts_total",
            "Restarts within this run.",
            Some(checkpoints.restarts.into()),
        ),
        (
            "checkpoints_total",
            "Checkpoints that this run has completed.",
            Some(checkpoints.count as f64),
        ),
        (
            "checkpoint_failures_total",
            "Checkpoints that could not be stored or committed.",
            Some(checkpoints.failures as f64),
        ),
        (
            "checkpoint_bytes_total",
            "What the checkpoints have written.",
            Some(checkpoints.total_bytes as f64),
        ),
        (
            "last_checkpoint_timestamp_seconds",
            "When the latest was completed.",
            latest,
        ),
    ];
    for (name, help, value) in of_job {
        family(
            &mut text,
            name,
            help,
            value.map(|value| (String::new(), value)),
        );
    }
    for (name, help, value) in OF_STEPS {
        let samples = report.steps.iter().enumerate().filter_map(|(index, step)| {
            Some((
                format!("{{{}}}", label("step", &step.label.name)),
                value(step, live.steps.get(index).unwrap_or(&unseen))?,
            ))
        });
        family(&mut text, name, help, samples);
    }
    let problems = report
        .findings
        .iter()
        .filter(|finding| finding.is_problem)
        .map(|finding| {
            (
                format!(
                    "{{{},symptom={}}}",
                    label("step", &finding.step.name),
                    serde_json::json!(finding.symptom)
                ),
                1.0,
            )
        });
    family(
        &mut text,
        "problem",
        "A problem that the diagnosis sees now.",
        problems,
    );

    let mut own: [Vec<PaneSample>; 3] = Default::default();
    for (name, reading) in report
        .metrics
        .iter()
        .map(|(name, reading)| (label("name", name), reading))
    {
        match reading {
            Reading::Counter(total) => own[0].push((format!("{{{name}}}"), *total as f64)),
            Reading::Gauge(value) => {
                own[1].extend(value.map(|value| (format!("{{{name}}}"), value)))
            }
            Reading::Distribution(summary) => {
                let quantile = |fraction| {
                    Some((
                        format!("{{{name},quantile=\"{fraction}\"}}"),
                        summary.quantile(fraction)?,
                    ))
                };
                own[2].extend([0.5, 0.9, 0.99].into_iter().filter_map(quantile));
                own[2].extend([
                    (format!("_sum{{{name}}}"), summary.sum),
                    (format!("_count{{{name}}}"), summary.count as f64),
                ]);
            }
        }
    }
    for (name, samples) in ["user_total", "user_value", "user_distribution"]
        .into_iter()
        .zip(own)
    {
        family(
            &mut text,
            name,
            "The pipeline's own metrics of this sort.",
            samples,
        );
    }
    text
}
