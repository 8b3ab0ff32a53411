//! The program as a child of the host: the planner, a worker or the leader.

mod courier;
mod frames;
mod keyed;
mod leader;
mod messages;
mod recovery;
mod reporting;
mod worker;

use std::collections::BTreeMap;
use std::thread;

use panewise_sdk::graph::StepBody;
use panewise_sdk::{Error, KEY_GROUPS, Result};

use super::{Brief, jar};
use crate::plan::Plan;
use frames::{Frame, Inlet, LEADER, Outlet, PLANNER, Tag};

/// What the planner has found, so that all processes make the same plan: the parallelism, and each source's instances.
type Layout = (usize, BTreeMap<usize, usize>);

/// Does what the host asks, and ends the process.
pub(super) fn serve(plan: &Plan, brief: &Brief) -> ! {
    let serve = || {
        let (outlet, inlet) = frames::connect(plan.options.checkpoints.restarts > 0)?;
        Error::catch(|| act(plan, brief, &outlet, inlet)).inspect_err(|error| outlet.fail(error))
    };
    // The caller's thread may belong to an async runtime, which connectors cannot block.
    let served = thread::scope(|scope| {
        thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, serve).map(|thread| thread.join())
    });
    std::process::exit(i32::from(!matches!(served, Ok(Ok(Ok(()))))))
}

fn act(own: &Plan, brief: &Brief, outlet: &Outlet, inlet: Inlet) -> Result<()> {
    if super::fingerprint(own) != brief.fingerprint {
        return Err(Error::refused("plan_mismatch", "on the cluster, the program builds another pipeline than it did when it was submitted")
            .help("let the pipeline depend on the arguments alone, and build any --flink-binary from the same source"));
    }
    let replan =
        |parallelism, readers| Plan::new(own.graph.clone(), parallelism, own.tuning, &own.options, readers);
    let Ok(Frame { a: role, b: number, payload, .. }) = inlet.input.recv() else { return Ok(()) };
    let number = number as usize;
    if role == PLANNER {
        if !(1..=KEY_GROUPS).contains(&number) {
            let cause = format!("Flink's parallelism of {number} cannot be used");
            return Err(Error::refused("invalid_option", cause).help("give a number from 1 to 128"));
        }
        return outlet.send(Tag::Done, 0, 0, &describe(&replan(number, None)?, number));
    }
    let (parallelism, readers): Layout = serde_json::from_slice(&payload).map_err(Error::failed)?;
    let plan = replan(parallelism, Some(&readers))?;
    let result = match role {
        LEADER => leader::run(&plan, outlet, inlet),
        stage => worker::run(&plan, (stage as usize, number), outlet, inlet),
    };
    plan.close();
    result
}

/// The layout, and for each stage what the host's `Layout` has.
fn describe(plan: &Plan, parallelism: usize) -> Vec<u8> {
    let sources = plan
        .stages
        .iter()
        .enumerate()
        .filter(|&(stage, _)| matches!(plan.root(stage).body, StepBody::Source(_)));
    let layout: Layout =
        (parallelism, sources.map(|(_, stage)| (stage.nodes[0].step, stage.instances)).collect());
    let stages = plan.describe().stages.into_iter().enumerate().flat_map(|(number, stage)| {
        let (root, exits) = (plan.root(number), Vec::from_iter(stage.feeds.iter().map(usize::to_string)));
        let is_keyed = root.grouping.is_some() || root.state.is_some();
        // Flink's pages show a description as HTML.
        let steps = stage.steps.join(", ").replace('&', "&amp;").replace('<', "&lt;");
        [
            root.label.name.replace('\0', " "),
            steps.replace('\0', " "),
            stage.parallelism.to_string(),
            is_keyed.to_string(),
            exits.join(" "),
        ]
    });
    jar::texts([serde_json::json!(layout).to_string()].into_iter().chain(stages))
}
