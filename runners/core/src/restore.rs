//! Checks that a job can continue from a checkpoint, and gives each operator its share of the
//! state.
//!
//! The *matched state* is a checkpoint's state after it has been assigned to the pipeline's steps.
//! `items` is a step's list state, and keyed state is stored as a *log* of changes. `floors` are
//! the times up to which windows have expired. A *stage* is a chain of steps between two shuffles,
//! like an operator chain in Flink. A *manifest* is the file that describes one checkpoint. A
//! *grouping* is a step that groups by key and window.

use panewise_sdk::checkpoint::{Attempt, KeyGroups, Replay, RestoredState};
use panewise_sdk::graph::{Step, StepBody};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};

use crate::checkpoint::finished;
use crate::checkpoint::manifest::{Manifest, StepState};
use crate::checkpoint::matching::{MatchedState, start_empty_help};
use crate::plan::Plan;
use crate::sinks::Sinks;
use crate::stage::Stage;

/// Turns an error in decoding a step's state into a validation error that says how to migrate the
/// state.
fn state_mismatch(error: Error, step: &Step) -> Error {
    let help = format!(
        "a new field needs a serde default, a renamed one an alias, and a removed one \
         --keep-state '{}'; otherwise {}",
        step.label.name,
        start_empty_help(step)
    );
    error
        .context("its state in the checkpoint does not fit")
        .into_refusal("state_mismatch")
        .help(help)
        .in_step(&step.label)
}

/// Lets each source update its stored positions against its current input, and checks that the
/// sinks can continue from a checkpoint. `is_committed` says whether the checkpoint's output has
/// been published. Nothing outside the process is changed, since another copy of the job may still
/// be running.
pub fn check_checkpoint(
    sinks: &Sinks<'_>,
    manifest: &Manifest,
    is_committed: bool,
    steps: &mut [StepState],
) -> Result<()> {
    update_sources(sinks.plan, steps)?;
    let has_job_finished = manifest.phase.is_last();
    if has_job_finished && is_committed {
        finished::check_unchanged(manifest, &sinks.plan.graph)?;
    } else {
        sinks.check_staged_output(steps, has_job_finished)?;
    }
    if is_committed || !has_job_finished {
        sinks.check_committed_output(manifest, steps)?;
    }
    Ok(())
}

/// Lets each source compare its stored positions with its input, and update them.
fn update_sources(plan: &Plan, steps: &mut [StepState]) -> Result<()> {
    for (index, (step, state)) in plan.graph.steps().iter().zip(steps).enumerate() {
        if let StepBody::Source(source) = &step.body
            && state.holds_state()
        {
            let updated = Error::catch(|| source.update(&state.items, plan.split_request(index)));
            state.items = updated.map_err(|error| match error.kind() {
                ErrorKind::Undecodable => state_mismatch(error, step),
                _ => error.in_step(&step.label),
            })?;
        }
    }
    Ok(())
}

/// A function that replays the keyed-state records of some key groups from a step's log, oldest
/// first.
type LogReader<'a> = &'a dyn Fn(&StepState, KeyGroups, Replay<'_>) -> Result<()>;

/// Gives each operator of instance `index` of a stage its share of the matched state.
pub fn restore_stage(
    plan: &Plan,
    instance: &mut Stage,
    (stage, index): (usize, usize),
    matched: &MatchedState,
    attempt: &Attempt,
    replay: LogReader<'_>,
) -> Result<()> {
    // The revision is the version of the rules by which steps derive keys and stored values. A
    // restored job keeps the rules that it first started with.
    plan.graph.state_revision().set(matched.revision);
    let stage_plan = &plan.stages[stage];
    let steps = plan.graph.steps();
    // Errors other than a failure to decode already say what to do.
    let explain_error = |error: Error, step: usize| {
        if error.kind() == ErrorKind::Undecodable {
            state_mismatch(error, &steps[step])
        } else {
            error
        }
    };
    for (position, node) in stage_plan
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| matched.steps[node.step].holds_state())
    {
        // A step after a flatten is copied into several stages. Some list-state items, such as a
        // sink's unfinished files, may have only one owner, which is the first instance in the
        // first of those stages.
        let is_first = plan.stages[..stage]
            .iter()
            .flat_map(|earlier| &earlier.nodes)
            .all(|other| other.step != node.step);
        let state = &matched.steps[node.step];
        let saved = RestoredState {
            items: &state.items,
            owns_shared_items: index == 0 && is_first,
            watermark: state.watermark.unwrap_or(Timestamp::MIN),
            floors: &state.floors,
            groups: KeyGroups::of_instance(index, stage_plan.instances),
            replay: &|groups, visit| {
                // With `--keep-state`, the user accepts that stored fields which the state's type
                // no longer has are dropped.
                let is_kept_by_flag = matched.kept_by_flag.contains(&steps[node.step].label.name);
                replay(state, groups, &mut |record| {
                    visit(if is_kept_by_flag {
                        record.dropping_unknown_fields()
                    } else {
                        record
                    })
                })
            },
        };
        instance
            .restore(position, &saved)
            .map_err(|error| explain_error(error, node.step))?;
    }
    // A grouping that retracts its panes (cancels each pane before replacing it) stores a few of
    // the panes as samples. The first instance runs the samples through the current closures, to
    // check that later groupings would get the same elements as before. Otherwise a retraction
    // would not cancel its pane.
    let root = stage_plan.nodes[0].step;
    let needs_same_input = |step: usize| {
        matched.steps[step].holds_state() && !matched.kept_by_flag.contains(&steps[step].label.name)
    };
    let samples = if index == 0 {
        &matched.steps[root].samples[..]
    } else {
        &[]
    };
    instance
        .inherit_samples(plan, stage, attempt, samples, needs_same_input)
        .map_err(|error| explain_error(error, root))
}
