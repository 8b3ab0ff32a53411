//! The results of a job's diagnosis, which an observer publishes.

use std::fmt;

use panewise_sdk::StepLabel;
use serde::Serialize;

/// What sort of [`Finding`] it is, from the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Symptom {
    /// A sink takes most of the time, so the steps before it wait.
    SlowSink,
    /// Another step does.
    Bottleneck,
    /// A checkpoint or its commit takes long, so exactly-once output waits.
    SlowCheckpoint,
    /// A split of a source gives nothing.
    SilentSplit,
    /// A step's state, such as a timer, keeps its watermark behind its input's.
    HeldWatermark,
    /// A session keeps growing.
    OpenSession,
    /// Elements come behind the watermark.
    LateData,
    /// One key has much of a step's input.
    HotKey,
    /// What a step's next window waits for.
    NextWindow,
}

/// One sentence of a job's diagnosis. It quotes none of the user's data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What sort it is.
    pub symptom: Symptom,
    /// The step that it is about.
    pub step: StepLabel,
    /// What has been seen.
    pub text: String,
    /// What could be done about it.
    pub help: Option<String>,
    /// Whether it delays or loses output, and does not just describe a healthy job.
    pub is_problem: bool,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}: {}", self.step, self.text)?;
        self.help
            .iter()
            .try_for_each(|help| write!(f, "\n  help: {help}"))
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
