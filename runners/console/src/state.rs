//! Builds the response to `/api/state`: everything that the page shows, as JSON.
//!
//! `page/state.d.ts` describes the fields. The response includes the user's data (keys, values and
//! the text of errors) only while the page's switch "Sample data" is on.
//!
//! A *notice* is a log message for whoever operates the job, and a *finding* explains what delays
//! its output. A *trace* is the latest elements and panes of one key that the user has chosen.
//! `is_sampling` is the state of the switch "Sample data".

use panewise_runner::control::ControlHandle;
use panewise_runner::explain::{layout, windowing};
use panewise_runner::plan::Plan;
use panewise_runner::report::Report;
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;
use panewise_sdk::time::Timestamp;
use serde_json::{Value, json};

use crate::live::{JobStats, StepStats, is_finite, now};
use crate::monitor::Monitor;
use crate::trace::{TraceDiagram, value_text};

/// The number of a step's most frequent keys that are listed.
const MAX_LISTED_KEYS: usize = 8;

/// Returns the job's current state.
pub(crate) fn to_json(monitor: &Monitor, control: &ControlHandle) -> Value {
    let plan = &monitor.plan;
    let report = Report::new(plan, Ending::Running);
    let status = control.status().to_string();
    let is_sampling = monitor.tracer.is_sampling();
    let job_stats = lock(&monitor.stats);
    let totals = plan.metrics().lock();

    // An error may quote a record, and a notice may quote an error.
    let notices = if is_sampling || report.notices.is_empty() {
        report.notices.clone()
    } else {
        let count = report.notices.len();
        vec![format!(
            "Notices: {count}. Turn on “Sample data” to see them."
        )]
    };
    let errors: Vec<_> = totals
        .failures
        .iter()
        .map(|failure| {
            json!({
                "time": failure.time.as_millis(),
                "step": failure.step,
                "kind": failure.kind,
                "text": is_sampling.then_some(&failure.text),
            })
        })
        .collect();
    let checkpoints: Vec<_> = totals
        .recent_checkpoints
        .iter()
        .map(|&(id, time, bytes)| json!({ "id": id, "time": time.as_millis(), "bytes": bytes }))
        .collect();
    let metrics: Vec<_> = report
        .metrics
        .iter()
        .map(|(name, reading)| json!({ "name": name, "value": reading.to_string() }))
        .collect();
    let edges: Vec<_> = plan.edges().collect();
    let trace = if is_sampling {
        monitor.tracer.diagram()
    } else {
        None
    };

    json!({
        "name": plan.options().display_name(),
        "status": status,
        "time": now().as_millis(),
        "sampling": is_sampling,
        "has_checkpoints": plan.is_durable(),
        "read": report.read,
        "written": report.written,
        "late": report.late(),
        "dropped": report.dropped(),
        "rejected": report.rejected(),
        "steps": steps_json(plan, &report, &job_stats, is_sampling),
        "edges": edges,
        "findings": report.findings,
        "history": job_stats.history,
        "checkpoints": checkpoints,
        "errors": errors,
        "metrics": metrics,
        "trace": trace.map(trace_json),
        "notices": notices,
    })
}

fn steps_json(plan: &Plan, report: &Report, job_stats: &JobStats, is_sampling: bool) -> Vec<Value> {
    let positions = layout::grid_positions(plan.graph());
    let descriptions = plan.graph().describe().steps;
    // `job_stats.steps` is empty until the monitor's first update.
    let empty_stats = StepStats::default();

    let mut steps = Vec::new();
    for (index, step) in plan.graph().steps().iter().enumerate() {
        let stats = job_stats.steps.get(index).unwrap_or(&empty_stats);
        let counts = &report.steps[index];
        let (row, lane) = positions[index];
        // `place` is the step's source file and line. `row` and `lane` are its row and column in
        // the drawing. `stage` numbers its chain of fused steps, and `workers` counts its
        // instances. `busy` and `blocked` are the shares of time spent working and under back
        // pressure. `lag` is a source's backlog, and `fast_paths` are the step's optimisations.
        // `has_panes` says whether the step's keys can be traced.
        steps.push(json!({
            "name": step.label.name,
            "place": step.label.place,
            "kind": descriptions[index].kind,
            "windowing": windowing(step),
            "row": row,
            "lane": lane,
            "stage": plan.stage_of(index) + 1,
            "workers": stats.workers,
            "received": counts.received,
            "emitted": counts.emitted,
            "late": counts.late,
            "dropped": counts.dropped,
            "rejected": counts.rejected,
            "rate_in": stats.input_rate,
            "rate_out": stats.output_rate,
            "busy": stats.busy,
            "blocked": stats.blocked,
            "lag": counts.lag,
            "watermark": watermark_json(stats.output_watermark),
            "state_keys": stats.status.keys,
            "state_bytes": stats.status.bytes,
            "fast_paths": stats.status.fast_paths,
            "keys": frequent_keys_json(stats, is_sampling),
            "has_panes": step.grouping.is_some() && !plan.placement().is_cluster(),
        }));
    }
    steps
}

/// Returns the shares of a step's most frequent keys, and with `is_sampling` also the keys.
fn frequent_keys_json(stats: &StepStats, is_sampling: bool) -> Vec<Value> {
    let most_frequent = stats.key_shares().into_iter().take(MAX_LISTED_KEYS);
    most_frequent
        .map(|entry| {
            let text = if is_sampling {
                value_text(entry.key)
            } else {
                None
            };
            json!({ "share": entry.share, "text": text })
        })
        .collect()
}

/// Returns a watermark as a time, as "ended", or as null if it has not advanced yet.
fn watermark_json(watermark: Option<Timestamp>) -> Value {
    match watermark {
        Some(time) if time >= Timestamp::END => "ended".into(),
        _ => json!(watermark.filter(is_finite)),
    }
}

fn trace_json(TraceDiagram { step, key, sheet }: TraceDiagram) -> Value {
    // A `Sheet` is the data of a pane diagram. Its `causes` are the elements and watermarks that
    // were recorded for the key that the user has chosen to trace.
    let svg = if sheet.causes.is_empty() {
        None
    } else {
        Some(sheet.to_live_svg())
    };
    json!({ "step": step, "key": key, "svg": svg, "table": sheet.to_string() })
}
