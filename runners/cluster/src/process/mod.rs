//! The program as a child process of an engine's host: the planner, a worker or the leader.
//!
//! A host starts the program with its original arguments, with the environment variables that tell
//! it which of its jobs to run (see [`worker_process`]), and with [`SOCKET_VARIABLE`]. The host's
//! first frame (message) gives the child a role. The child has two connections to the host, a data
//! socket and a control socket, and exits when the host closes the control socket.
//!
//! The *engine* is the cluster system that runs the job, such as Flink. The *host* is Panewise's
//! code inside the engine, which starts the user's program as child processes. The *planner* is a
//! short run of the program that decides how many instances each stage has, which is called the
//! *layout*. A *stage* is a chain of steps between two shuffles, like an operator chain in Flink. A
//! *worker* is a child process that runs one parallel instance of a stage. The *leader* is the one
//! process of a cluster job that starts the workers and commits the sinks. The *client* is the
//! program that submitted the job.

mod connection;
mod worker;

use std::sync::Arc;

use panewise_runner::plan::Plan;
use panewise_runner::worker_process;
use panewise_sdk::{Error, Result};

use crate::frame::{HostFrame, Role};
use crate::planning::Layout;
pub use connection::{HostReceiver, HostSender, SOCKET_VARIABLE, host_gone, unexpected_frame};

/// Runs the leader in a child process. How the leader reaches the client depends on the engine.
pub type LeaderMain = fn(Arc<Plan>, &HostSender, HostReceiver) -> Result<()>;

/// Connects to the host, and does the work of the role that the host gives. Call it from
/// `Runner::run_worker`. A runner whose leader is not a child process passes no `leader_main`.
pub fn serve(plan: &Plan, leader_main: Option<LeaderMain>) -> Result<()> {
    let (sender, receiver) = connection::connect(plan.options().checkpoints.restarts > 0)?;
    let result = Error::catch(|| take_role(plan, &sender, receiver, leader_main));
    if let Err(error) = &result {
        sender.fail(error);
    }
    result
}

fn take_role(
    plan: &Plan,
    sender: &HostSender,
    receiver: HostReceiver,
    leader_main: Option<LeaderMain>,
) -> Result<()> {
    worker_process::check_same_pipeline(plan)?;
    let Ok(HostFrame::Open { role, layout }) = receiver.data.recv() else {
        return Ok(());
    };
    if let Role::Planner { parallelism } = role {
        // `Open` has no request number, so the answer has the number 0.
        return sender.answer(0, &describe(plan, &Layout::new(plan, parallelism)?)?);
    }
    let layout: Layout = serde_json::from_slice(&layout).map_err(Error::failed)?;
    let plan = Arc::new(layout.apply(plan)?);
    let result = match (role, leader_main) {
        (Role::Worker(id), _) => worker::run(Arc::clone(&plan), id, sender, receiver),
        (_, Some(leader_main)) => leader_main(Arc::clone(&plan), sender, receiver),
        (_, None) => Err(unexpected_frame()),
    };
    plan.close_connectors();
    result
}

/// Returns the planner's answer, which is a list of texts that each end in a zero byte. The first
/// text is the layout as JSON. Five texts follow for each stage: its name, its steps, its number of
/// instances, whether it has keyed state, and the stages that it sends to.
fn describe(plan: &Plan, layout: &Layout) -> Result<Vec<u8>> {
    let plan = layout.apply(plan)?;
    let mut texts = vec![serde_json::json!(layout).to_string()];
    for (number, stage) in plan.describe().stages.into_iter().enumerate() {
        // Only a stage's first step, its root, can have keyed state.
        let root = plan.root(number);
        let is_keyed = root.grouping.is_some() || root.state.is_some();
        let receivers: Vec<String> = stage.feeds.iter().map(usize::to_string).collect();
        texts.extend([
            root.label.name.replace('\0', " "),
            stage.steps.join(", ").replace('\0', " "),
            stage.parallelism.to_string(),
            is_keyed.to_string(),
            receivers.join(" "),
        ]);
    }
    Ok(crate::frame::zero_terminated(texts))
}
