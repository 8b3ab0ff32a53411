//! The results of a job's *diagnosis*, which explains what delays the job's output or drops its
//! input. The crate `panewise-console` computes the findings while the job runs, and stores them in
//! the job's metrics, from where they reach the report, the log and the web page.

use std::fmt;

use panewise_sdk::StepLabel;
use serde::Serialize;

/// The kind of a [`Finding`]. The most informative kinds come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Symptom {
    /// A sink takes most of the time, so the steps before it wait.
    SlowSink,
    /// A step other than a sink takes most of the time.
    Bottleneck,
    /// A checkpoint or its commit takes long, so exactly-once output waits.
    SlowCheckpoint,
    /// A split of a source, such as a Kafka partition, gives no elements.
    SilentSplit,
    /// A step's state, such as a timer, holds the step's watermark behind its input watermark.
    HeldWatermark,
    /// A session window keeps growing, and so does not close.
    OpenSession,
    /// Elements arrive behind the watermark.
    LateData,
    /// One grouping key has a large share of a step's input.
    HotKey,
    /// A step's next window is waiting to fire. The finding says what the window waits for.
    NextWindow,
}

/// One sentence of a job's diagnosis. It quotes none of the user's data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of finding.
    pub symptom: Symptom,
    /// The step that the finding is about.
    pub step: StepLabel,
    /// What has been observed.
    pub text: String,
    /// What the user could do about the finding.
    pub help: Option<String>,
    /// Whether the symptom delays or loses output. Other findings only describe a healthy job.
    pub is_problem: bool,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: {}", self.step, self.text)?;
        if let Some(help) = &self.help {
            write!(f, "\n  help: {help}")?;
        }
        Ok(())
    }
}

impl Finding {
    /// Returns a finding with these fields.
    pub fn new(
        symptom: Symptom,
        step: StepLabel,
        text: String,
        help: Option<String>,
        is_problem: bool,
    ) -> Self {
        Self {
            symptom,
            step,
            text,
            help,
            is_problem,
        }
    }
}
