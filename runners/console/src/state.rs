//! All that the page shows, as JSON. Users' data is in it only while sampling is on.

use panewise_sdk::metrics::Reading;
use panewise_sdk::time::Timestamp;
use serde_json::{Value, json};

use super::live::{is_finite, now};
use super::trace;
use crate::monitor::Monitor;
use panewise_runner::control::ControlHandle;
use panewise_runner::explain::{layout, windowing};
use panewise_runner::report::Report;
use panewise_runner::status::Ending;
use panewise_runner::sync::lock;

/// How many of a step's most frequent keys are listed.
const KEYS: usize = 8;

fn watermark(time: Option<Timestamp>) -> Value {
    match time {
        Some(time) if time >= Timestamp::END => "ended".into(),
        _ => json!(time.filter(is_finite)),
    }
}

pub(crate) fn of(monitor: &Monitor, control: &ControlHandle) -> Value {
    let plan = &monitor.plan;
    let (report, status, is_sampling) = (
        Report::new(plan, Ending::Running),
        control.status().to_string(),
        monitor.tracer.is_sampling(),
    );
    let job_live = lock(&monitor.live);
    let (totals, places, unseen) = (
        plan.metrics().lock(),
        layout::places(&plan.graph()),
        Default::default(),
    );
    let steps = plan.graph().steps().iter().zip(plan.graph().describe().steps).enumerate().map(|(index, (step, described))| {
        let (live, counts) = (job_live.steps.get(index).unwrap_or(&unseen), &report.steps[index]);
        let keys = live.keys().0.into_iter().take(KEYS).map(|(key, share)| {
            json!({ "share": share, "text": trace::text(key).filter(|_| is_sampling) })
        });
        json!({
            "name": step.label.name, "place": step.label.place, "kind": described.kind, "windowing": windowing(step),
            "row": places[index].0, "lane": places[index].1, "stage": plan.stage_of(index) + 1, "workers": live.workers,
            "received": counts.received, "emitted": counts.emitted, "late": counts.late, "dropped": counts.dropped, "rejected": counts.rejected,
            "rate_in": live.rates[0], "rate_out": live.rates[1], "busy": live.busy, "blocked": live.blocked, "lag": counts.lag,
            "watermark": watermark(live.watermarks[1]), "state_keys": live.status.keys, "state_bytes": live.status.bytes,
            "fast_paths": live.status.fast_paths, "keys": Vec::from_iter(keys),
            "has_panes": step.grouping.is_some() && !plan.placement().is_cluster(),
        })
    });
    // An error may quote a record, and a notice may quote an error.
    let notices = match report.notices.len() {
        count @ 1.. if !is_sampling => vec![format!(
            "Notices: {count}. They show while data is sampled."
        )],
        _ => report.notices.clone(),
    };
    let failures = totals.failures.iter().map(|failure| {
        json!({ "time": failure.time.as_millis(), "step": failure.step, "kind": failure.kind, "text": is_sampling.then_some(&failure.text) })
    });
    let checkpoints = totals
        .checkpoint_list
        .iter()
        .map(|&(id, time, bytes)| json!({ "id": id, "time": time.as_millis(), "bytes": bytes }));
    let metrics = report.metrics.iter().map(
        |(name, reading): (_, &Reading)| json!({ "name": name, "value": reading.to_string() }),
    );
    let trace = monitor.tracer.sheet().filter(|_| is_sampling).map(|(step, key, sheet)| {
        json!({ "step": step, "key": key, "svg": (!sheet.causes.is_empty()).then(|| sheet.to_live_svg()), "table": sheet.to_string() })
    });
    json!({
        "name": plan.options().display_name(),
        "status": status, "time": now().as_millis(), "sampling": is_sampling, "has_checkpoints": plan.is_durable(),
        "read": report.read, "written": report.written, "late": report.late(), "dropped": report.dropped(), "rejected": report.rejected(),
        "steps": Vec::from_iter(steps), "edges": Vec::from_iter(plan.edges()), "findings": report.findings, "history": job_live.history,
        "checkpoints": Vec::from_iter(checkpoints), "errors": Vec::from_iter(failures), "metrics": Vec::from_iter(metrics), "trace": trace,
        "notices": notices,
    })
}
