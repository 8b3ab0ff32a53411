//! Checks that a job can continue from a checkpoint, and gives each operator its share of the state.

use panewise_sdk::checkpoint::{Attempt, KeyGroups, Replay, RestoredState};
use panewise_sdk::graph::{Step, StepBody};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};

use crate::checkpoint::finished;
use crate::checkpoint::manifest::{Manifest, StepState};
use crate::checkpoint::matching::{MatchedState, start_empty};
use crate::plan::Plan;
use crate::sinks::Sinks;
use crate::stage::Stage;

/// State that the program cannot take over is a refusal. Other errors say for themselves what to do.
fn unfit(error: Error, step: &Step) -> Error {
    let help = format!(
        "a new field needs a serde default, a renamed one an alias, and a removed one --keep-state '{}'; otherwise {}",
        step.label.name,
        start_empty(step)
    );
    error
        .context("its state in the checkpoint does not fit")
        .into_refusal("state_mismatch")
        .help(help)
        .in_step(&step.label)
}

/// Brings the sources' positions up to date, and checks that the sinks can continue from a checkpoint.
/// Nothing outside the process is changed, since another copy of the job may still be running.
pub fn check_checkpoint(
    sinks: &Sinks<'_>,
    manifest: &Manifest,
    is_committed: bool,
    steps: &mut [StepState],
) -> Result<()> {
    update_sources(sinks.plan, steps)?;
    let is_last = manifest.phase.is_last();
    if is_last && is_committed {
        finished::check_unchanged(manifest, &sinks.plan.graph)?;
    } else {
        sinks.check_staged_output(steps, is_last)?;
    }
    if is_committed || !is_last {
        sinks.check_committed_output(manifest, steps)?;
    }
    Ok(())
}

/// Has each source compare its positions with its input.
fn update_sources(plan: &Plan, steps: &mut [StepState]) -> Result<()> {
    for (index, (step, state)) in plan.graph.steps().iter().zip(steps).enumerate() {
        if let (StepBody::Source(source), true) = (&step.body, state.holds_state()) {
            let updated = Error::catch(|| source.update(&state.items, plan.split_request(index)));
            state.items = updated.map_err(|error| match error.kind() {
                ErrorKind::Undecodable => unfit(error, step),
                _ => error.in_step(&step.label),
            })?;
        }
    }
    Ok(())
}

/// Gives the records of some key groups in a step's log, oldest first.
type Log<'a> = &'a dyn Fn(&StepState, KeyGroups, Replay<'_>) -> Result<()>;

/// Gives each operator of one instance its share.
pub fn restore_stage(
    plan: &Plan,
    instance: &mut Stage,
    (stage, index): (usize, usize),
    matched: &MatchedState,
    attempt: &Attempt,
    replay: Log<'_>,
) -> Result<()> {
    let (layout, steps) = (&plan.stages[stage], plan.graph.steps());
    let explain = |error: Error, step: usize| {
        if error.kind() == ErrorKind::Undecodable {
            unfit(error, &steps[step])
        } else {
            error
        }
    };
    for (position, node) in layout
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| matched.steps[node.step].holds_state())
    {
        // A step after a flatten is in several stages.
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
            groups: KeyGroups::of_instance(index, layout.instances),
            replay: &|groups, visit| {
                let is_vouched = matched.vouched.contains(&steps[node.step].label.name);
                replay(state, groups, &mut |record| {
                    visit(if is_vouched {
                        record.dropping_unknown_fields()
                    } else {
                        record
                    })
                })
            },
        };
        instance
            .restore(position, &saved)
            .map_err(|error| explain(error, node.step))?;
    }
    let root = layout.nodes[0].step;
    let depends = |step: usize| {
        matched.steps[step].holds_state() && !matched.vouched.contains(&steps[step].label.name)
    };
    let samples = if index == 0 {
        &matched.steps[root].samples[..]
    } else {
        &[]
    };
    instance
        .inherit_samples(plan, stage, attempt, samples, depends)
        .map_err(|error| explain(error, root))
}
