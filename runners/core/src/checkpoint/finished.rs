//! Validates a job whose checkpoint directory shows that the job has already finished. The job is
//! accepted only if its pipeline is unchanged, and it then has nothing left to do.
//!
//! A *manifest* describes one checkpoint, and a finished job's manifest has a *definition* (a hash)
//! of each step. A *grouping* is a step that groups by key and window. `Error::refused` makes a
//! validation error with the given code.

use panewise_sdk::graph::{Graph, Step};
use panewise_sdk::source::SourceInfo;
use panewise_sdk::{Error, Result};
use serde_json::json;

use super::identity::{self, EXECUTABLE_HASH};
use super::manifest::Manifest;

/// The help text for a job that differs from the finished job.
const NEW_CHECKPOINT_DIR_HELP: &str = "to run it from the start, give it a new --checkpoint-dir";

/// Returns a hash of everything known to decide what a step does. A step from a job file (a
/// pipeline written in YAML) has a `description`, which is a hash of its text. Rust closures cannot
/// be compared, so any other step uses the hash of the executable instead.
pub(crate) fn definition(step: &Step) -> u64 {
    // `address` is where a source or a sink connects on a server, and `target` is the path or URL
    // that a sink overwrites. `strategy` is the windowing strategy.
    let input = step.source().map(|source| &source.address);
    let output = step.sink().map(|sink| [&sink.target, &sink.address]);
    let strategy = step.grouping.as_ref().map(|_| &step.input.strategy);
    identity::hash_json(&json!([
        step.description.or(*EXECUTABLE_HASH),
        input,
        output,
        strategy
    ]))
}

/// Returns whether the named step is a reshuffle that planning adds after a source with fewer
/// splits than the parallelism. Such a step comes and goes with the parallelism.
fn is_added_by_planner(name: &str) -> bool {
    name.ends_with("/spread")
}

/// Rejects a pipeline that differs from the finished pipeline. Otherwise the changed pipeline would
/// report success without having run.
pub(crate) fn check_unchanged(manifest: &Manifest, graph: &Graph) -> Result<()> {
    let changed = |how: &str| {
        Error::refused(
            "job_changed",
            format_args!("the job has finished already, {how}"),
        )
        .help(NEW_CHECKPOINT_DIR_HELP)
    };
    // A manifest without definitions is from an earlier release, which may have built other
    // element-wise steps for the same job. So only the steps that can have state (those with an
    // `identity`) are compared with such a manifest.
    let has_definitions = manifest
        .steps
        .values()
        .any(|state| state.definition.is_some());
    for (step, identity) in graph.steps().iter().zip(identity::step_identities(graph)) {
        // A step that `takes_rejects` is downstream of a sink's dead-letter output.
        if is_added_by_planner(&step.label.name)
            || step.takes_rejects
            || (!has_definitions && identity.is_none())
        {
            continue;
        }
        let Some(state) = manifest.steps.get(&step.label.name) else {
            return Err(changed("without this step").in_step(&step.label));
        };
        let is_same = match state.definition {
            Some(stored) => stored == definition(step),
            // In a manifest without definitions, a sink's `settings_hash` still covers where the
            // sink wrote, and the sources and groupings that fed it.
            None if step.sink().is_some() => {
                state.identity.as_ref().map(|stored| stored.settings_hash)
                    == identity.map(|current| current.settings_hash)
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
        !is_added_by_planner(name) && graph.steps().iter().all(|step| step.label.name != **name)
    };
    match manifest.steps.keys().find(is_gone) {
        Some(name) => Err(changed(&format!(
            "with a step `{name}` that it no longer has"
        ))),
        None => Ok(()),
    }
}

/// Rejects a finished job that has a source for which `is_live` returns true, since nothing would
/// read that source. `is_live` selects the sources whose input would then be lost.
pub fn check_live_input(graph: &Graph, is_live: fn(&SourceInfo) -> bool) -> Result<()> {
    let Some(step) = graph
        .steps()
        .iter()
        .find(|step| step.source().is_some_and(is_live))
    else {
        return Ok(());
    };
    let cause = "the job has been drained or its input has ended, which finished it for good, so \
                 nothing would read this input";
    let help = "give it a new --checkpoint-dir; to shut down and resume later, call `stop` before \
                closing any sender";
    Err(Error::refused("job_finished", cause)
        .help(help)
        .in_step(&step.label))
}
