//! Runs the job's [`Leader`] in a child process of the Java host's `LeaderOperator`.
//!
//! The host's frames bring the leader its records, barriers and notices that a checkpoint is
//! stored. The relay brings the requests of the client, which is the submitting program.
//!
//! The *leader* is the one process of a cluster job that starts the workers and commits the sinks.
//! The *host* is Panewise's Java code inside Flink, which starts the user's program as child
//! processes. A *frame* is one message between the host and a child process. The *relay* is a Flink
//! `OperatorCoordinator`, which runs on the JobManager and passes messages between the leader and
//! the client. To *drain* a job is to end its sources, fire every window and finish for good.

use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use panewise_cluster::frame::{ChildFrame, HostFrame};
use panewise_cluster::process::{HostReceiver, HostSender, host_gone, unexpected_frame};
use panewise_cluster::{EngineCheckpoint, Leader};
use panewise_runner::environment::{Environment, LocalEnvironment};
use panewise_runner::plan::{Placement, Plan, Submission};
use panewise_sdk::Result;

use crate::relay::RelayLink;
use crate::relay_message::flag;

/// The longest wait for a frame, after which the leader checks the client's requests anyway.
const TICK_INTERVAL: Duration = Duration::from_millis(50);

/// Restores the leader from the host's first frame, and then drives it until the host has gone.
pub(crate) fn run(plan: Arc<Plan>, host: &HostSender, frames: HostReceiver) -> Result<()> {
    let environment = Arc::new(LocalEnvironment::default());
    // An attached job is one whose client stays to receive its output and metrics.
    let is_attached = plan.placement() == Placement::Cluster(Submission::Attached);
    // The token is the random id of this run of the job. The host has two sockets: `control`
    // carries the relay's answers, and `data` carries all other frames.
    let relay = RelayLink::start(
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
    // The host sends the number 0 if Flink has restored no checkpoint.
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
    let mut driver = LeaderDriver {
        leader,
        host,
        relay,
        has_sent_finish: false,
    };
    driver.answer(request, &[])?;
    loop {
        match frames.data.recv_timeout(TICK_INTERVAL) {
            Ok(frame) => driver.handle(frame)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        driver.apply_client_requests()?;
        driver.leader.tick()?;
    }
}

/// The adapter between a leader and Flink.
struct LeaderDriver<'a> {
    leader: Leader,
    host: &'a HostSender,
    relay: RelayLink,
    /// Whether the host has been told to end the job's input.
    has_sent_finish: bool,
}

impl LeaderDriver<'_> {
    /// Passes a frame to the leader, and answers the frame if it is a request.
    fn handle(&mut self, frame: HostFrame) -> Result<()> {
        match frame {
            HostFrame::Record(record) => {
                self.leader.receive(record)?;
                self.forward_leader_requests()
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
                // An answer that is not empty tells the host that the job has ended for good.
                let answer: &[u8] = if self.leader.has_ended() { &[1] } else { &[] };
                self.answer(request, answer)
            }
            HostFrame::End { request } => {
                self.leader.end_input();
                self.answer(request, &[])
            }
            _ => Err(unexpected_frame()),
        }
    }

    /// Answers a request of the host, after forwarding any request that the leader has for Flink.
    fn answer(&mut self, request: i32, answer: &[u8]) -> Result<()> {
        self.forward_leader_requests()?;
        self.host.answer(request, answer)
    }

    /// Asks Flink for a checkpoint if the leader wants one. Asks Flink to end the input once the
    /// leader `is_finishing`, which means that the job's last output is committed.
    fn forward_leader_requests(&mut self) -> Result<()> {
        self.relay
            .set_flag(flag::WANTS_CHECKPOINT, self.leader.wants_checkpoint());
        if self.leader.is_finishing() && !self.has_sent_finish {
            self.has_sent_finish = true;
            self.host.send_frame(&ChildFrame::Finish)?;
        }
        Ok(())
    }

    /// Acts on the client's requests, which are flags in its messages. The leader confirms each
    /// request by setting the same flag in its own messages.
    fn apply_client_requests(&mut self) -> Result<()> {
        let requests = self.relay.client_requests();
        if requests & flag::DRAIN != 0 {
            self.leader.drain()?;
            self.relay.set_flag(flag::DRAIN, true);
        }
        // The client is about to stop the job with a savepoint, so sinks should publish all they
        // can.
        if requests & flag::PREPARE_STOP != 0 {
            self.leader.prepare_stop()?;
            self.relay.set_flag(flag::PREPARE_STOP, true);
        }
        Ok(())
    }
}
