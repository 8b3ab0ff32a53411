//! Runs the job's leader by the frames of the host's `Leader` operator.

use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use panewise_cluster::frame::{ChildFrame, HostFrame};
use panewise_cluster::process::{HostReceiver, HostSender, host_gone, unexpected_frame};
use panewise_cluster::{EngineCheckpoint, Leader};
use panewise_runner::environment::{Environment, LocalEnvironment};
use panewise_runner::plan::{Placement, Plan, Submission};
use panewise_sdk::Result;

use crate::relay::Courier;
use crate::relay_message::{CHECKPOINT, CLOSE, DRAIN};

/// How often the leader looks at the program's requests while no frame comes.
const TICK: Duration = Duration::from_millis(50);

/// Works until the host has gone.
pub(crate) fn run(plan: Arc<Plan>, host: &HostSender, frames: HostReceiver) -> Result<()> {
    let environment = Arc::new(LocalEnvironment::default());
    let is_attached = plan.placement() == Placement::Cluster(Submission::Attached);
    let relay = Courier::start(
        environment.token(),
        is_attached,
        host.clone(),
        frames.control,
    )?;
    let HostFrame::Restore {
        request,
        checkpoint,
        state,
    } = frames.data.recv().map_err(host_gone)?
    else {
        return Err(unexpected_frame());
    };
    let restored = (checkpoint > 0).then_some(EngineCheckpoint {
        id: checkpoint,
        leader_state: &state,
    });
    let leader = Leader::start(
        plan,
        environment,
        Arc::new(host.clone()),
        Arc::new(relay.clone()),
        restored,
    )?;
    drop(state);
    let mut driver = Driver {
        leader,
        host,
        relay,
        has_sent_finish: false,
    };
    driver.answer(request, &[])?;
    loop {
        match frames.data.recv_timeout(TICK) {
            Ok(frame) => driver.handle(frame)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        driver.obey_program()?;
        driver.leader.tick()?;
    }
}

/// Connects a leader to Flink.
struct Driver<'a> {
    leader: Leader,
    host: &'a HostSender,
    relay: Courier,
    has_sent_finish: bool,
}

impl Driver<'_> {
    fn handle(&mut self, frame: HostFrame) -> Result<()> {
        match frame {
            HostFrame::Record(record) => {
                self.leader.receive(record)?;
                self.pass_on_requests()
            }
            HostFrame::Barrier {
                request,
                checkpoint,
                is_savepoint,
            } => {
                let state = self.leader.snapshot(checkpoint, is_savepoint)?;
                self.answer(request, &state)
            }
            HostFrame::Stored {
                request,
                checkpoint,
            } => {
                self.leader.checkpoint_stored(checkpoint)?;
                self.answer(request, if self.leader.has_ended() { &[1] } else { &[] })
            }
            HostFrame::End { request } => {
                self.leader.end_input();
                self.answer(request, &[])
            }
            _ => Err(unexpected_frame()),
        }
    }

    fn answer(&mut self, request: i32, answer: &[u8]) -> Result<()> {
        self.pass_on_requests()?;
        self.host.answer(request, answer)
    }

    /// Asks Flink for a checkpoint or for the end of the input, if the leader wants that.
    fn pass_on_requests(&mut self) -> Result<()> {
        self.relay.set(CHECKPOINT, self.leader.wants_checkpoint());
        if self.leader.is_finishing() && !self.has_sent_finish {
            self.has_sent_finish = true;
            self.host.send_frame(&ChildFrame::Finish)?;
        }
        Ok(())
    }

    /// Acts on the submitting program's requests, and confirms each by repeating its flag.
    fn obey_program(&mut self) -> Result<()> {
        let requests = self.relay.wishes();
        if requests & DRAIN != 0 {
            self.leader.drain()?;
            self.relay.set(DRAIN, true);
        }
        if requests & CLOSE != 0 {
            self.leader.prepare_stop()?;
            self.relay.set(CLOSE, true);
        }
        Ok(())
    }
}
