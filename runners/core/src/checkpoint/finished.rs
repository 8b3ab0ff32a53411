//! What may be run on the checkpoints of a job that has finished: only that same job, for which nothing is left to do.

use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::source::SourceInfo;
use panewise_sdk::{Error, Result};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::identity::{self, BUILD};
use super::manifest::Manifest;

const START_AFRESH: &str = "to run it from the start, give it a new --checkpoint-dir";

/// A hash of all that is known to decide what a step does. Closures cannot be compared, so for a step of a Rust program
/// that includes the executable.
pub(crate) fn definition(step: &Step) -> u64 {
    let input = step.source().map(|source| &source.address);
    let output = step.sink().map(|sink| [&sink.target, &sink.address]);
    let strategy = step.grouping.as_ref().map(|_| &step.input.strategy);
    xxh3_64(
        json!([step.description.or(*BUILD), input, output, strategy])
            .to_string()
            .as_bytes(),
    )
}

/// Whether a step is one that the planner adds for some parallelisms only.
fn is_planned(name: &str) -> bool {
    name.ends_with("/spread")
}

/// Refuses a pipeline that differs from the one that has finished, since it would seem to have run.
pub(crate) fn check_unchanged(manifest: &Manifest, graph: &Graph) -> Result<()> {
    let changed = |how: &str| {
        Error::refused(
            "job_changed",
            format_args!("the job has finished already, {how}"),
        )
        .help(START_AFRESH)
    };
    // A manifest without definitions is of a release that may have made other element-wise steps of the same job.
    let has_definitions = manifest
        .steps
        .values()
        .any(|state| state.definition.is_some());
    for (step, identity) in graph.steps().iter().zip(identity::of(graph)) {
        if is_planned(&step.label.name)
            || step.takes_rejects
            || (!has_definitions && identity.is_none())
        {
            continue;
        }
        let Some(state) = manifest.steps.get(&step.label.name) else {
            return Err(changed("without this step").in_step(&step.label));
        };
        let is_same = match state.definition {
            Some(then) => then == definition(step),
            // A manifest without definitions still tells where each sink wrote, and from which inputs and groupings.
            None if step.sink().is_some() => {
                state.identity.as_ref().map(|then| then.look) == identity.map(|now| now.look)
            }
            None => true,
        };
        if !is_same {
            let how = match step.description {
                Some(_) => "and this step was different then",
                None => "with other settings for this step, or as another build of the program",
            };
            return Err(changed(how).in_step(&step.label));
        }
    }
    if !has_definitions {
        return Ok(());
    }
    let is_gone = |name: &&String| {
        !is_planned(name) && graph.steps().iter().all(|step| step.label.name != **name)
    };
    match manifest.steps.keys().find(is_gone) {
        Some(name) => Err(changed(&format!(
            "with a step `{name}` that it no longer has"
        ))),
        None => Ok(()),
    }
}

/// For a job that has finished: refuses it if it has a live input, which nobody would read.
pub fn check_live_input(graph: &Graph, is_live: fn(&SourceInfo) -> bool) -> Result<()> {
    let Some(step) = graph
        .steps()
        .iter()
        .find(|step| step.source().is_some_and(is_live))
    else {
        return Ok(());
    };
    let cause = "the job has been drained or its input has ended, which finished it for good, so nothing would read this input";
    Err(Error::refused("job_finished", cause)
        .help("give it a new --checkpoint-dir; to shut down and resume later, call `stop` before closing any sender")
        .in_step(&step.label))
}
