//! The submitting program's side of a cluster job. It writes the output that the cluster sends back
//! to this program, such as for `collect` and standard output, and keeps the job's metrics.
//!
//! That side is called the *client*. The *leader* is the one process of a cluster job that starts
//! the workers and commits the sinks. A *worker* is a process that runs one parallel instance of a
//! stage (a chain of steps between two shuffles). An *attempt* is one run of the job, from a start
//! or a restore until the job ends or fails.

use std::io::{ErrorKind::BrokenPipe, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use panewise_runner::control::ControlHandle;
use panewise_runner::environment::LocalEnvironment;
use panewise_runner::metrics::{Counts, RemoteMetrics};
use panewise_runner::plan::Plan;
use panewise_runner::status::{Ending, JobStatus};
use panewise_runner::sync::lock;
use panewise_sdk::checkpoint::{Attempt, Encoded, Notifier};
use panewise_sdk::graph::StepBody;
use panewise_sdk::sink::{Epoch, Publish, Reach};
use panewise_sdk::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// What the leader tells the client.
#[derive(Serialize, Deserialize)]
pub enum JobEvent {
    /// An attempt has begun.
    Started {
        /// The checkpoint that the attempt has restored, or 0.
        restored: u64,
        /// The counts of each step in that checkpoint.
        counts: Vec<Counts>,
    },
    /// A sink's writer has sent output that only the client can write.
    Output {
        /// The position of the sink's step.
        step: usize,
        /// The encoded output, which the client passes to the sink's method `receive`.
        bytes: Encoded,
    },
    /// A worker's closures have printed these bytes.
    Printed(Encoded),
    /// A sentence for whoever operates the job.
    Notice(String),
    /// The metrics of all workers together.
    Metrics(RemoteMetrics),
    /// A checkpoint has been stored and committed.
    CheckpointCommitted {
        /// The number of the checkpoint.
        id: u64,
        /// The size of its keyed-state records.
        bytes: u64,
    },
    /// The job's last output has been committed.
    Ended(Ending),
}

/// The leader's connection to the client.
pub trait ClientLink: Send + Sync {
    /// Sends an event. It may block while the client is behind.
    fn send(&self, event: JobEvent) -> Result<()>;

    /// Waits until the client has every event that has been sent, or has gone.
    fn flush(&self) {}

    /// Returns whether there is a client. Without one, the leader logs the events itself.
    fn is_connected(&self) -> bool {
        true
    }
}

/// Acts on a job's events. A leader in the same process can use it directly as its [`ClientLink`].
pub struct Client {
    plan: Arc<Plan>,
    control: ControlHandle,
    /// The context that the sinks are called with.
    attempt: Mutex<Attempt>,
    /// How the job has ended, once the leader has said so.
    ending: Mutex<Option<Ending>>,
}

impl Client {
    /// Returns a client that publishes to this plan's metrics, and sets the job's status in
    /// `control`.
    pub fn new(plan: Arc<Plan>, control: ControlHandle, notify: &Notifier) -> Self {
        let attempt = plan.new_attempt(&LocalEnvironment::default(), notify);
        Self {
            plan,
            control,
            attempt: Mutex::new(attempt),
            ending: Mutex::new(None),
        }
    }

    /// Returns how the job has ended, once the leader has said so.
    pub fn ending(&self) -> Option<Ending> {
        *lock(&self.ending)
    }

    /// Calls each sink that writes in the submitting program, which is each sink whose `Reach` is
    /// not `Anywhere`. A sink's `Epoch` argument normally lists the output that it has staged for a
    /// checkpoint, and here lists none. `is_last` tells the sinks that the job is finishing for
    /// good.
    fn call_sinks(
        &self,
        is_last: bool,
        method: impl Fn(&dyn Publish, &Epoch<'_>) -> Result<()>,
    ) -> Result<()> {
        let attempt = lock(&self.attempt).clone();
        let epoch = Epoch::new(&attempt, &[], &[], is_last);
        for step in self.plan.graph().steps() {
            if let StepBody::Sink(_, sink) = &step.body
                && step
                    .sink()
                    .is_some_and(|info| info.reach != Reach::Anywhere)
            {
                Error::catch(|| method(&**sink, &epoch))
                    .map_err(|error| error.in_step(&step.label))?;
            }
        }
        Ok(())
    }

    /// Begins an attempt that has restored checkpoint `restored`, and prepares the sinks.
    fn start(&self, restored: u64, counts: Vec<Counts>) -> Result<()> {
        lock(&self.attempt).restored = restored;
        let mut totals = self.plan.metrics().lock();
        totals.begin_attempt(counts);
        totals.checkpoints.record_restore(restored, Duration::ZERO);
        drop(totals);
        self.call_sinks(false, |sink, epoch| sink.prepare(epoch))?;
        self.control.set_status(JobStatus::Running);
        Ok(())
    }

    /// Records how the job has ended. Then seals the sinks (makes their output durable), and
    /// commits them (makes their output visible).
    fn end(&self, ending: Ending) -> Result<()> {
        // If the job restarts after its last commit, the leader reports the end a second time.
        if self.ending().is_some() {
            return Ok(());
        }
        let has_restarted = self.plan.metrics().lock().checkpoints.restarts > 0;
        *lock(&self.ending) = Some(match ending {
            // An earlier attempt that this same client followed has finished the job, so the user
            // should see a normal completion.
            Ending::AlreadyFinished if has_restarted => Ending::Completed,
            _ => ending,
        });
        if ending == Ending::AlreadyFinished {
            return Ok(());
        }
        self.call_sinks(true, |sink, epoch| {
            sink.seal(epoch)?;
            sink.commit(epoch)
        })
    }
}

impl ClientLink for Client {
    fn send(&self, event: JobEvent) -> Result<()> {
        match event {
            JobEvent::Started { restored, counts } => self.start(restored, counts)?,
            JobEvent::Output { step, bytes } => {
                if let Some(step) = self.plan.graph().steps().get(step)
                    && let StepBody::Sink(_, sink) = &step.body
                {
                    Error::catch(|| sink.receive(bytes.0))
                        .map_err(|error| error.in_step(&step.label))?;
                }
            }
            JobEvent::Printed(text) => print(&text.0)?,
            JobEvent::Notice(notice) => {
                let notify = Arc::clone(&lock(&self.attempt).notify);
                notify(&notice);
            }
            JobEvent::Metrics(metrics) => self.plan.metrics().lock().remote = metrics,
            JobEvent::CheckpointCommitted { id, bytes } => self
                .plan
                .metrics()
                .lock()
                .record_checkpoint(id, bytes, Duration::ZERO),
            JobEvent::Ended(ending) => self.end(ending)?,
        }
        Ok(())
    }
}

fn print(text: &[u8]) -> Result<()> {
    std::io::stdout().write_all(text).map_err(|error| {
        let kind = if error.kind() == BrokenPipe {
            ErrorKind::OutputClosed
        } else {
            ErrorKind::Failed
        };
        Error::new(kind, format_args!("cannot write standard output: {error}"))
    })
}
