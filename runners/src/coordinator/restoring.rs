//! Builds an attempt's stages, and gives each operator its share of a checkpoint.

use std::thread;

use panewise_sdk::checkpoint::{Attempt, KeyGroups, Replay, RestoredState};
use panewise_sdk::graph::{Step, StepBody};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, ErrorKind, Result};

use super::Coordinator;
use super::recovery::Recovery;
use crate::checkpoint::finished;
use crate::checkpoint::manifest::StepState;
use crate::checkpoint::matching::{Matched, start_empty};
use crate::plan::Plan;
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

impl Coordinator<'_> {
    /// Does all that could show the checkpoint not to fit, and changes nothing outside. Returns the stages.
    pub(super) fn load(&self, recovery: &mut Recovery) -> Result<Vec<Vec<Stage>>> {
        self.plan.tally.lock().restart(recovery.matched.steps.iter().map(|step| step.counts).collect());
        update_sources(self.plan, &mut recovery.matched.steps)?;
        let is_last = recovery.manifest.phase.is_last();
        if is_last && recovery.is_committed {
            finished::check_unchanged(&recovery.manifest, &self.plan.graph)?;
        } else {
            self.plan.each_sink(&recovery.attempt, &recovery.matched.steps, is_last, |sink, epoch| {
                sink.check(epoch)
            })?;
        }
        if recovery.is_committed || !is_last {
            self.plan.check_output_kept(&recovery.attempt, &recovery.manifest, &recovery.matched.steps)?;
        }
        if is_last { Ok(Vec::new()) } else { self.stages(recovery) }
    }

    /// The instances of each stage, restored side by side.
    fn stages(&self, recovery: &Recovery) -> Result<Vec<Vec<Stage>>> {
        let stages = self.plan.stages.iter().enumerate().map(|(stage, layout)| {
            let instances =
                (0..layout.instances).map(|index| Stage::new(self.plan, stage, index, &recovery.attempt));
            let mut instances = instances.collect::<Result<Vec<_>>>()?;
            let restore = |(index, instance)| self.restore(instance, stage, index, recovery);
            if self.host.has_threads() && !recovery.matched.steps[layout.nodes[0].step].pieces.is_empty() {
                thread::scope(|scope| {
                    let threads = Vec::from_iter(
                        instances
                            .iter_mut()
                            .enumerate()
                            .map(|instance| scope.spawn(move || restore(instance))),
                    );
                    threads.into_iter().try_for_each(|thread| {
                        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    })
                })?;
            } else {
                instances.iter_mut().enumerate().try_for_each(restore)?;
            }
            Ok(instances)
        });
        stages.collect()
    }

    fn restore(&self, instance: &mut Stage, stage: usize, index: usize, recovery: &Recovery) -> Result<()> {
        let Some(ledger) = recovery.origin.as_ref().or(self.ledger.as_ref()) else { return Ok(()) };
        let replay =
            |state: &StepState, groups, visit: Replay<'_>| ledger.replay(&state.pieces, groups, visit);
        restore(self.plan, instance, (stage, index), &recovery.matched, &recovery.attempt, &replay)
    }
}

/// Has each source compare its positions with its input.
pub(crate) fn update_sources(plan: &Plan, steps: &mut [StepState]) -> Result<()> {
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
pub(crate) fn restore(
    plan: &Plan,
    instance: &mut Stage,
    (stage, index): (usize, usize),
    matched: &Matched,
    attempt: &Attempt,
    replay: Log<'_>,
) -> Result<()> {
    let (layout, steps) = (&plan.stages[stage], plan.graph.steps());
    let explain = |error: Error, step: usize| {
        if error.kind() == ErrorKind::Undecodable { unfit(error, &steps[step]) } else { error }
    };
    for (position, node) in
        layout.nodes.iter().enumerate().filter(|(_, node)| matched.steps[node.step].holds_state())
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
                    visit(if is_vouched { record.dropping_unknown_fields() } else { record })
                })
            },
        };
        instance.restore(position, &saved).map_err(|error| explain(error, node.step))?;
    }
    let root = layout.nodes[0].step;
    let depends =
        |step: usize| matched.steps[step].holds_state() && !matched.vouched.contains(&steps[step].label.name);
    let samples = if index == 0 { &matched.steps[root].samples[..] } else { &[] };
    instance.inherit_samples(plan, stage, attempt, samples, depends).map_err(|error| explain(error, root))
}
