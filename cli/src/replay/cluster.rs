//! Cases on a cluster, where a job takes seconds to start. Many share one, and go to its workers in its jar.

use panewise::prelude::*;
use panewise::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::case::Case;
use super::outcome::Outcome;
use super::pipeline::run_together;

/// The cases in one job at a parallelism of 1. Each takes a few processes.
const CASES: usize = 48;

/// A case with its JSON.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Line(pub(super) Case, pub(super) Value);

impl TryFrom<Value> for Line {
    type Error = serde_json::Error;

    fn try_from(text: Value) -> serde_json::Result<Self> {
        Ok(Self(Case::deserialize(&text)?, text))
    }
}

/// The outcomes of the cases that have `texts`.
pub(super) fn run(cases: &[Case], texts: &[Value], options: &RunOptions) -> Result<Vec<Outcome>> {
    let (size, mut options, mut outcomes) = (
        CASES.div_ceil(options.parallelism.unwrap_or(1)),
        options.clone(),
        Vec::new(),
    );
    // Their state is tiny, and a database for each grouping would take longer to open than the case to run.
    options.workers.has_small_state = true;
    for (cases, texts) in cases.chunks(size).zip(texts.chunks(size)) {
        options.workers.payload = Some(json!(texts).to_string().into());
        outcomes.extend(run_together(cases, &options)?);
    }
    Ok(outcomes)
}

/// In a worker: builds the job that it is part of.
pub(super) fn serve(payload: &[u8], options: &RunOptions) -> Result<()> {
    run_together(
        &serde_json::from_slice::<Vec<Case>>(payload).map_err(Error::failed)?,
        options,
    )
    .map(drop)
}
