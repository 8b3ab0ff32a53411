//! What a job has done.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use panewise_sdk::StepLabel;
use panewise_sdk::graph::StepBody;
use panewise_sdk::metrics::Reading;

use crate::metrics::{CheckpointReport, Counts, Finding};
use crate::plan::Plan;
use crate::status::Ending;

/// The counts of a job. Those of one that has resumed include the runs before.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// How it ended.
    pub ending: Ending,
    /// The elements that its sources gave.
    pub read: u64,
    /// The elements that its sinks took, without those that they rejected.
    pub written: u64,
    /// The counts of each step.
    pub steps: Vec<StepReport>,
    /// The checkpoints of this run.
    pub checkpoints: CheckpointReport,
    /// The last hundred lines that it has logged, such as why a watermark waits. They also go to `tracing`.
    pub notices: Vec<String>,
    /// The user's own metrics, by name.
    pub metrics: BTreeMap<String, Reading>,
    /// On a cluster, how long it took from submitting until the workers were told to start.
    pub start_up: Duration,
    /// Its diagnosis, at most a second old, with problems first.
    pub findings: Vec<Finding>,
    /// Where `--ui` listens.
    pub page: Option<SocketAddr>,
    /// The URL that opens the page. It has the token, unless that is from `PANEWISE_UI_TOKEN`, so keep it secret.
    pub page_url: Option<String>,
}

/// The counts of one step, over all workers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepReport {
    /// Its name and place.
    pub label: StepLabel,
    /// Elements taken in.
    pub received: u64,
    /// Elements sent on through its first output.
    pub emitted: u64,
    /// Elements that came behind their input's watermark, whether they were kept or not, once for each window that
    /// they were late for.
    pub late: u64,
    /// Elements dropped as too late, once for each window that they missed.
    pub dropped: u64,
    /// Elements more than the allowed lateness behind the watermark that were kept in a session, although
    /// they may have belonged to one that had expired.
    pub stragglers: u64,
    /// Records that a source or a sink sent to its rejects.
    pub rejected: u64,
    /// Elements that were kept, but were stamped too far ahead, of the wall clock or of their neighbours, to move the
    /// watermark.
    pub premature: u64,
    /// Timers that never fired, because they were set while their state was closing.
    pub discarded_timers: u64,
    /// For a source that knows, how much input waits for it: in records, unless the source says otherwise.
    pub lag: Option<u64>,
}

impl Report {
    pub fn new(plan: &Plan, ending: Ending) -> Self {
        let totals = plan.metrics.lock();
        let mut report = Self {
            ending,
            read: 0,
            written: 0,
            steps: Vec::new(),
            checkpoints: totals.checkpoints.clone(),
            notices: totals.notices.clone(),
            metrics: plan.graph.metrics().read(),
            start_up: totals.start_up,
            findings: totals.findings.clone(),
            page: totals.page,
            page_url: totals.page_url.clone(),
        };
        report.metrics.extend(totals.remote.metrics.clone());
        for (index, step) in plan.graph.steps().iter().enumerate() {
            let Counts {
                received,
                emitted,
                late,
                dropped,
                stragglers,
                rejected,
                premature,
                discarded_timers,
            } = totals.of(index);
            report.read += if matches!(step.body, StepBody::Source(_)) {
                emitted
            } else {
                0
            };
            if step.sink().is_some_and(|sink| !sink.discards) && !step.takes_rejects {
                report.written += received.saturating_sub(rejected);
            }
            report.steps.push(StepReport {
                label: step.label.clone(),
                received,
                emitted,
                late,
                dropped,
                stragglers,
                rejected,
                premature,
                discarded_timers,
                lag: totals.lag(index),
            });
        }
        report
    }

    /// The elements that came late, over all steps.
    pub fn late(&self) -> u64 {
        self.steps.iter().map(|step| step.late).sum()
    }

    /// Its totals in one line.
    pub fn summary(&self) -> String {
        let [read, written, late, dropped, rejected] = [
            self.read,
            self.written,
            self.late(),
            self.dropped(),
            self.rejected(),
        ]
        .map(grouped);
        format!("read {read}, wrote {written}, late {late}, dropped {dropped}, rejected {rejected}")
    }

    /// The elements that were dropped as too late, over all steps.
    pub fn dropped(&self) -> u64 {
        self.steps.iter().map(|step| step.dropped).sum()
    }

    /// The records that were rejected, over all sources and sinks.
    pub fn rejected(&self) -> u64 {
        self.steps.iter().map(|step| step.rejected).sum()
    }

    /// A sentence for each step at which something did not reach a pane in the usual way.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.steps.iter().flat_map(|step| {
            let notes = [
                (step.dropped, "dropped", "too-late element", ""),
                (step.stragglers, "kept", "element", " that may have missed an expired session"),
                (
                    step.premature,
                    "read",
                    "element",
                    " stamped too far in the future to move the watermark: beyond `max_ahead`, or far ahead of the next element",
                ),
                (step.discarded_timers, "discarded", "timer", " set as the input ended or the state expired; see `is_closing`"),
                (step.rejected, "rejected", "bad record", ""),
            ];
            notes.into_iter().filter(|&(count, ..)| count > 0).map(|(count, verb, noun, rest)| {
                format!(
                    "step {} {verb} {} {noun}{}{rest}",
                    step.label,
                    grouped(count),
                    if count == 1 { "" } else { "s" }
                )
            })
        })
    }
}

/// A number with commas between its thousands.
pub fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}
