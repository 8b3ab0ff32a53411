//! Runs one instance of a stage (a chain of steps between two shuffles) on the records and barriers
//! that an engine delivers.
//!
//! That instance is called a *worker*. The *engine* is the cluster system that runs the job, such
//! as Flink. The *leader* is the one process of a cluster job that starts the workers and commits
//! the sinks. A *record* is one message that the engine carries. A *data record* holds batches of
//! elements from another worker, and any other record holds a command from the leader.

mod callbacks;
mod reporting;
mod running;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use panewise_runner::environment::Environment;
use panewise_runner::plan::Plan;
use panewise_runner::task::time_until;
use panewise_sdk::{Error, Result};

use crate::messages::{self, Command, Transport};
use crate::state_log::KeyedStateStore;
pub use callbacks::CommitCallbacks;
use reporting::REPORT_INTERVAL;
use running::RunningStage;

/// Identifies one instance of one stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkerId {
    /// The position of the stage in the plan.
    pub stage: usize,
    /// The number of the instance, from 0.
    pub index: usize,
}

impl WorkerId {
    /// Returns all the workers of a plan, each after those that send to it.
    pub fn all(plan: &Plan) -> impl Iterator<Item = Self> {
        let stages = plan.stages().iter().enumerate();
        stages.flat_map(|(stage, stage_plan)| {
            (0..stage_plan.instances).map(move |index| Self { stage, index })
        })
    }
}

/// What an engine delivers to a worker.
#[derive(Debug)]
pub enum Input {
    /// A record from another worker or from the leader.
    Record(Vec<u8>),
    /// A barrier that the engine has aligned. The worker answers with [`Progress::BarrierPassed`].
    Barrier {
        /// The engine's number for the checkpoint.
        checkpoint: u64,
        /// Whether the engine stops the job at this checkpoint.
        stops: bool,
    },
    /// The engine has ended the input, which makes a source stop reading, so that every window
    /// fires. The worker answers with [`Progress::Ended`].
    End,
}

/// The outcome of [`Worker::work`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The worker has done something, and may have more to do.
    Worked,
    /// The worker has nothing to do until it gets input, its waker is woken, or its
    /// [idle time](Worker::idle_time) has passed.
    Idle,
    /// The worker has sent all that precedes the barrier. The engine must take its snapshot of the
    /// [`KeyedStateStore`] before the worker works again.
    BarrierPassed,
    /// The worker has sent its last record.
    Ended,
}

/// What the parts of a worker share.
struct WorkerContext {
    plan: Arc<Plan>,
    id: WorkerId,
    /// The wall clock, disk and memory of this process.
    environment: Arc<dyn Environment>,
    /// The connection through which the engine carries the worker's records.
    transport: Arc<dyn Transport>,
    /// The functions to run once a checkpoint is stored, such as acknowledgements to a broker.
    callbacks: CommitCallbacks,
}

impl WorkerContext {
    /// Returns the worker's number among all the job's workers.
    fn number(&self) -> usize {
        WorkerId::all(&self.plan)
            .take_while(|&id| id < self.id)
            .count()
    }
}

/// One instance of a stage on a cluster. Call [`work`](Self::work) in a loop, and give the worker
/// one input whenever it [accepts one](Self::accepts_input).
pub struct Worker {
    context: WorkerContext,
    /// The engine's storage for keyed state, until the leader's first command takes it.
    store: Option<Box<dyn KeyedStateStore>>,
    /// The running stage. It is `None` before the leader's first command, and stays `None` if the
    /// job had finished already.
    stage: Option<RunningStage>,
    /// The data records that arrived before the leader's start command, from workers that started
    /// earlier than this one.
    early_records: VecDeque<Vec<u8>>,
    /// The answer that is due for a barrier or for the end of the input, if there is no stage.
    answer: Option<Progress>,
}

impl Worker {
    /// Returns a worker that waits for the leader to start it. `plan` holds the worker's metrics,
    /// so it must not be shared with another worker.
    pub fn new(
        plan: Arc<Plan>,
        id: WorkerId,
        environment: Arc<dyn Environment>,
        transport: Arc<dyn Transport>,
        store: Box<dyn KeyedStateStore>,
    ) -> Self {
        Self {
            context: WorkerContext {
                plan,
                id,
                environment,
                transport,
                callbacks: CommitCallbacks::default(),
            },
            store: Some(store),
            stage: None,
            early_records: VecDeque::new(),
            answer: None,
        }
    }

    /// Returns the handle that takes the engine's notices of stored checkpoints.
    pub fn commit_callbacks(&self) -> CommitCallbacks {
        self.context.callbacks.clone()
    }

    /// Returns whether the worker can be given an input now.
    pub fn accepts_input(&self) -> bool {
        match &self.stage {
            Some(stage) => stage.accepts_input() && self.early_records.is_empty(),
            None => self.answer.is_none(),
        }
    }

    /// Returns how long a worker that has nothing to do may wait before it must work again.
    pub fn idle_time(&self) -> Duration {
        match self.stage.as_ref().and_then(RunningStage::deadline) {
            Some(deadline) => {
                time_until(deadline, self.context.environment.now()).min(REPORT_INTERVAL)
            }
            None => REPORT_INTERVAL,
        }
    }

    /// Takes one input.
    pub fn receive(&mut self, input: Input) -> Result<()> {
        if let Some(stage) = &mut self.stage {
            return stage.receive(&self.context, input);
        }
        match input {
            // Only a data record has a sender.
            Input::Record(record) if messages::sender_of(&record).is_some() => {
                self.early_records.push_back(record)
            }
            Input::Record(record) => {
                let command = messages::decode_control(record)?;
                if let Some(store) = self.store.take()
                    && let Command::Start(start) = command
                {
                    self.stage = Some(RunningStage::start(&self.context, &start, store)?);
                }
            }
            _ if self.store.is_some() => {
                return Err(Error::failed(
                    "a barrier has reached a worker before the leader has started it",
                ));
            }
            Input::Barrier { .. } => self.answer = Some(Progress::BarrierPassed),
            Input::End => self.answer = Some(Progress::Ended),
        }
        Ok(())
    }

    /// Works on about one batch, and sends the resulting records.
    pub fn work(&mut self, waker: &Waker) -> Result<Progress> {
        let Some(stage) = &mut self.stage else {
            return Ok(self.answer.take().unwrap_or(Progress::Idle));
        };
        let progress = stage.work(&self.context, waker)?;
        if stage.accepts_input()
            && let Some(record) = self.early_records.pop_front()
        {
            stage.receive(&self.context, Input::Record(record))?;
            return Ok(Progress::Worked);
        }
        Ok(progress)
    }
}
