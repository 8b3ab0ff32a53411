//! Sends the leader's events to the client, or logs them if there is none.
//!
//! The *leader* is the one process of a cluster job that starts the workers and commits the sinks.
//! Its *events* carry the job's metrics, log messages and output. The *client* is the program that
//! submitted the job. A sink's `Reach` says which processes can write its output: any (`Anywhere`),
//! or only the submitting program.

use std::sync::Arc;

use panewise_runner::control::ControlHandle;
use panewise_runner::plan::{Placement, Plan, Submission};
use panewise_runner::terminal;
use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::sink::Reach;
use panewise_sdk::{Error, Result};

use crate::client::{Client, ClientLink, JobEvent};

/// The destination of the leader's events: the client if one is connected, and otherwise the log.
pub(super) struct EventSender {
    plan: Arc<Plan>,
    client: Arc<dyn ClientLink>,
    /// The stand-in that takes the events while no client is connected, and writes to this
    /// process's output and log.
    fallback: Client,
}

impl EventSender {
    pub(super) fn new(plan: &Arc<Plan>, client: Arc<dyn ClientLink>) -> Self {
        let log: Notifier = Arc::new(terminal::print_line);
        let fallback = Client::new(Arc::clone(plan), ControlHandle::default(), &log);
        Self {
            plan: Arc::clone(plan),
            client,
            fallback,
        }
    }

    pub(super) fn send(&self, event: JobEvent) -> Result<()> {
        self.check_client()?;
        if self.client.is_connected() {
            self.client.send(event)
        } else {
            self.fallback.send(event)
        }
    }

    /// Waits until the client has every event that has been sent.
    pub(super) fn flush(&self) -> Result<()> {
        self.client.flush();
        self.check_client()
    }

    /// Fails if a sink's output must go to a client that has gone.
    pub(super) fn check_client(&self) -> Result<()> {
        // An `Attached` job is one whose submitting program stays to receive its output.
        if self.plan.placement() != Placement::Cluster(Submission::Attached)
            || self.client.is_connected()
        {
            return Ok(());
        }
        let mut steps = self.plan.graph().steps().iter();
        let Some(step) = steps.find(|step| {
            step.sink()
                .is_some_and(|sink| sink.reach != Reach::Anywhere)
        }) else {
            return Ok(());
        };
        Err(Error::refused(
            "needs_one_process",
            "the program that takes its output has been silent for a minute",
        )
        .help("run the program again, or write to files or a server")
        .in_step(&step.label))
    }
}
