//! Runs cases on a cluster, such as Flink's. A cluster job takes seconds to start, so many cases
//! share one job. The JSON of those cases reaches the cluster's worker processes, which are copies
//! of this program, as a payload in the job's jar.
//!
//! A *case* is one input line of `panewise replay`: a windowing strategy, an aggregate, and a
//! *script* of elements, watermarks and advances of processing time.

use panewise::prelude::*;
use panewise::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::case::Case;
use super::outcome::Outcome;
use super::pipeline::run_together;

/// The most cases in one job at a parallelism of 1. Each case takes a few worker processes for each
/// unit of parallelism, so a job with a higher parallelism gets fewer cases.
const MAX_CASES_PER_JOB: usize = 48;

/// A case, together with the JSON that it was parsed from.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct CaseWithJson {
    pub(super) case: Case,
    pub(super) json: Value,
}

impl TryFrom<Value> for CaseWithJson {
    type Error = serde_json::Error;

    fn try_from(json: Value) -> serde_json::Result<Self> {
        let case = Case::deserialize(&json)?;
        Ok(Self { case, json })
    }
}

/// Runs the cases on the cluster, and returns their outcomes in order. `texts` has the JSON of each
/// case. If `texts` is empty, nothing runs and there are no outcomes.
pub(super) fn run(cases: &[Case], texts: &[Value], options: &RunOptions) -> Result<Vec<Outcome>> {
    let cases_per_job = MAX_CASES_PER_JOB.div_ceil(options.parallelism.unwrap_or(1));
    let mut options = options.clone();
    let mut outcomes = Vec::new();
    // A case has very little state. Opening an on-disk state store for each grouping would take
    // longer than running the case, so the state is kept in memory.
    options.workers.has_small_state = true;
    for (cases, texts) in cases.chunks(cases_per_job).zip(texts.chunks(cases_per_job)) {
        options.workers.payload = Some(json!(texts).to_string().into());
        outcomes.extend(run_together(cases, &options)?);
    }
    Ok(outcomes)
}

/// Runs this process as a worker of the cluster. The worker rebuilds its job from the cases in
/// `payload`.
pub(super) fn run_worker(payload: &[u8], options: &RunOptions) -> Result<()> {
    let cases: Vec<Case> = serde_json::from_slice(payload).map_err(Error::failed)?;
    run_together(&cases, options)?;
    Ok(())
}
