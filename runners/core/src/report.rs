//! The report of what a job has done.
//!
//! *Rejects* are dead letters: records that a source cannot decode or a sink cannot write. To
//! *reject* a record is to set it aside in that way. A *run* is one execution of the program. A
//! *worker* is one parallel instance of a stage (a chain of steps between two shuffles).

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use panewise_sdk::StepLabel;
use panewise_sdk::graph::{Graph, Port, StepBody};
use panewise_sdk::metrics::Reading;

use crate::metrics::{CheckpointReport, Counts, Finding};
use crate::plan::Plan;
use crate::status::Ending;

/// The counts of a job. The counts of a resumed job include its earlier runs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// How the job ended.
    pub ending: Ending,
    /// The number of records that the job's sources read, including those that they rejected.
    pub read: u64,
    /// The number of elements that the job's sinks took, without the elements that they rejected.
    /// A sink that writes only rejects is not counted.
    pub written: u64,
    /// The counts of each step.
    pub steps: Vec<StepReport>,
    /// The checkpoints of this run.
    pub checkpoints: CheckpointReport,
    /// The last hundred lines that the job has logged, such as why a watermark waits. The lines
    /// also go to `tracing`.
    pub notices: Vec<String>,
    /// The user's own metrics, by name.
    pub metrics: BTreeMap<String, Reading>,
    /// On a cluster, how long it took from submitting until the worker processes were told to
    /// start.
    pub start_up: Duration,
    /// The job's own findings about what delays its output or drops its input, at most a second
    /// old. Findings that are problems come before those that only inform.
    pub findings: Vec<Finding>,
    /// The address of the job's web page, which `--ui` serves.
    pub page: Option<SocketAddr>,
    /// The URL that opens the web page. Keep the URL secret: it contains the page's access token,
    /// unless the token is from `PANEWISE_UI_TOKEN`.
    pub page_url: Option<String>,
}

/// The counts of one step, over all workers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's name and source location.
    pub label: StepLabel,
    /// Elements taken in.
    pub received: u64,
    /// Elements sent on through the step's first output.
    pub emitted: u64,
    /// Elements that came behind their input's watermark, whether they were kept or not, once for
    /// each window that they were late for.
    pub late: u64,
    /// Elements dropped as too late, once for each of their windows that had expired.
    pub dropped: u64,
    /// Elements more than the allowed lateness behind the watermark that were kept in a session
    /// window, although they may have belonged to a session that had expired.
    pub stragglers: u64,
    /// Records that a source or a sink sent to its rejects.
    pub rejected: u64,
    /// Elements that were kept but did not advance the watermark, because their event times were
    /// too far ahead of the wall clock or of neighbouring elements.
    pub premature: u64,
    /// Timers that never fired, because they were set while the input was ending or their state was
    /// expiring.
    pub discarded_timers: u64,
    /// How much input waits to be read, if the step is a source that can measure its backlog. The
    /// unit is records, unless the source says otherwise.
    pub lag: Option<u64>,
}

impl Report {
    /// Returns a report of the plan's current metrics.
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
        // `remote` has the metrics that a cluster's workers have reported.
        report.metrics.extend(totals.remote.metrics.clone());
        let takes_only_rejects = takes_only_rejects(&plan.graph);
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
            } = totals.step_counts(index);
            if matches!(step.body, StepBody::Source(_)) {
                report.read += emitted + rejected;
            }
            // A sink that `discards` its elements writes nothing.
            if step.sink().is_some_and(|sink| !sink.discards) && !takes_only_rejects[index] {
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

    /// Returns the number of late elements, over all steps.
    pub fn late(&self) -> u64 {
        self.steps.iter().map(|step| step.late).sum()
    }

    /// Returns the job's totals as one line.
    pub fn summary(&self) -> String {
        let read = format_count(self.read);
        let written = format_count(self.written);
        let late = format_count(self.late());
        let dropped = format_count(self.dropped());
        let rejected = format_count(self.rejected());
        format!("read {read}, wrote {written}, late {late}, dropped {dropped}, rejected {rejected}")
    }

    /// Returns the number of elements that were dropped as too late, over all steps.
    pub fn dropped(&self) -> u64 {
        self.steps.iter().map(|step| step.dropped).sum()
    }

    /// Returns the number of records that were rejected, over all sources and sinks.
    pub fn rejected(&self) -> u64 {
        self.steps.iter().map(|step| step.rejected).sum()
    }

    /// Returns the warnings of all steps. A step has one sentence for each of these counts that is
    /// not zero: `dropped`, `stragglers`, `premature`, `discarded_timers` and `rejected`.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.steps.iter().flat_map(StepReport::notes)
    }
}

impl StepReport {
    /// Returns a warning for each of the step's counts that should normally be zero, and is not.
    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let mut add = |count: u64, verb: &str, noun: &str, detail: &str| {
            if count > 0 {
                let plural = if count == 1 { "" } else { "s" };
                let count = format_count(count);
                notes.push(format!(
                    "step {} {verb} {count} {noun}{plural}{detail}",
                    self.label
                ));
            }
        };
        add(self.dropped, "dropped", "too-late element", "");
        add(
            self.stragglers,
            "kept",
            "element",
            " that may have missed an expired session",
        );
        add(
            self.premature,
            "read",
            "element",
            " stamped too far in the future to move the watermark: beyond `max_ahead`, or far \
             ahead of the next element",
        );
        add(
            self.discarded_timers,
            "discarded",
            "timer",
            " set as the input ended or the state expired; see `is_closing`",
        );
        add(self.rejected, "rejected", "bad record", "");
        notes
    }
}

/// Returns, for each step, whether all of its input comes from the rejects of sources and sinks.
fn takes_only_rejects(graph: &Graph) -> Vec<bool> {
    let mut by_step: Vec<bool> = Vec::new();
    for step in graph.steps() {
        let has_rejects = |port: &Port| match graph.steps()[port.step].body {
            // A source's first output has its elements, and its second has its rejects.
            StepBody::Source(_) => port.output == 1,
            StepBody::Sink(..) => true,
            StepBody::Fused(_) | StepBody::Shuffled { .. } => by_step[port.step],
        };
        let has_only_rejects = !step.inputs.is_empty() && step.inputs.iter().all(has_rejects);
        by_step.push(has_only_rejects);
    }
    by_step
}

/// Formats a number with commas between its thousands.
pub fn format_count(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", format_count(number / 1000), number % 1000)
    }
}
