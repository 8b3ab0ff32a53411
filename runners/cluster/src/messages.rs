//! The records that an engine carries between the workers and the leader.
//!
//! ```text
//! record = key group of the receiver (1 byte), number of elements (4 bytes), sender (4 bytes), content
//! ```
//!
//! A data record's content is a sequence of batches, or nothing if its sender has ended. A *batch*
//! is a group of elements, like a Beam bundle. A control record has a placeholder for its sender,
//! and its content is a [`Command`] or a [`WorkerReport`].
//!
//! The *engine* is the cluster system that runs the job, such as Flink. A *worker* is a process
//! that runs one parallel instance of a stage (a chain of steps between two shuffles). The *leader*
//! is the one process of a cluster job that starts the workers and commits the sinks. The *client*
//! is the program that submitted the job. An *attempt* is one run of the job, from a start or a
//! restore until the job ends or fails.

use panewise_runner::checkpoint::matching::MatchedState;
use panewise_runner::metrics::RemoteMetrics;
use panewise_runner::plan::Plan;
use panewise_runner::protocol::TaskSnapshot;
use panewise_runner::stage::Message;
use panewise_sdk::checkpoint::{Encoded, KeyGroups};
use panewise_sdk::graph::{BatchCodec, StepBody};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Error, Result, WakeupReply};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::client::JobEvent;

const HEADER_BYTES: usize = 9;
/// The sender in the header of a control record.
const NO_SENDER: u32 = u32::MAX;

/// Where a record goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To the job's leader.
    Leader,
    /// To the instance of this stage that [`receiver_of`] returns.
    Stage(usize),
}

/// The engine, as a worker or the leader sends to it.
pub trait Transport: Send + Sync {
    /// Sends a record. It must arrive after this process's earlier records to the same receiver,
    /// and before this process's next barrier.
    ///
    /// The leader's records enter the engine's dataflow upstream of the sources, where barriers
    /// enter too. The records that the leader sends at the start of an attempt must arrive before
    /// any barrier.
    fn send(&self, destination: Destination, record: &[u8]) -> Result<()>;

    /// Shows a worker's watermark in the engine's own monitoring.
    fn show_watermark(&self, _watermark: Timestamp) -> Result<()> {
        Ok(())
    }

    /// Shows a number in the engine's own monitoring.
    fn show_metric(&self, _name: &str, _value: u64) -> Result<()> {
        Ok(())
    }
}

/// Returns the instance that a record is for, if the receiving stage has `instances` instances.
/// That instance is the owner of the key group in the record's first byte.
pub fn receiver_of(record: &[u8], instances: usize) -> Option<usize> {
    // `KeyGroups` is a bit mask, with one bit for each key group.
    let group = 1_u128.checked_shl((*record.first()?).into())?;
    (0..instances).find(|&index| KeyGroups::of_instance(index, instances).0 & group != 0)
}

/// A message from the leader to a worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// The first command of an attempt.
    Start(WorkerStart),
    /// The first command of an attempt whose job has finished already. The worker then runs no
    /// stage, and only answers barriers and the end of the input.
    StayIdle,
    /// The sources must end, so that every window fires and the job finishes for good.
    Drain,
    /// The job is about to stop at a checkpoint. At each barrier from now on, steps finish all the
    /// work, and sinks all the output, that the stop would otherwise lose.
    PrepareStop,
    /// A receiver's watermark, for a sender that has stopped being idle. As in Flink, an *idle*
    /// sender has no input, and is left out of its receivers' watermarks.
    Wakeup(WakeupReply),
}

/// All that a worker needs in order to start.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerStart {
    pub(crate) ids: AttemptIds,
    /// The state of the steps in the worker's stage, and of the steps that it sends to.
    pub(crate) state: MatchedState,
    /// Whether the stage's source resumes from stored positions, and is not being read for the
    /// first time.
    pub(crate) is_resumed: bool,
    /// The path or URL of a checkpoint that a single-process runner wrote, if the keyed state must
    /// be imported from there.
    pub(crate) import_from: Option<String>,
}

/// Identifies one run of the job, and the checkpoint that it was restored from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct AttemptIds {
    /// The attempt's number. Its checkpoints are numbered above this.
    pub(crate) attempt: u64,
    /// The random number that identifies the attempt.
    pub(crate) token: u32,
    /// Panewise's number for the restored checkpoint, or 0.
    pub(crate) restored: u64,
    /// The engine's number for the restored checkpoint, or 0.
    pub(crate) restored_by_engine: u64,
}

impl AttemptIds {
    /// Returns Panewise's number for one of the engine's checkpoints. Sinks see Panewise's numbers,
    /// which keep rising even if the job ran on another runner before.
    pub(crate) fn checkpoint_id(self, engine_checkpoint: u64) -> u64 {
        self.attempt + engine_checkpoint.saturating_sub(self.restored_by_engine)
    }
}

/// A message from a worker to the leader. `worker` is the sender's number among all the job's
/// workers.
#[derive(Serialize, Deserialize)]
pub(crate) enum WorkerReport {
    /// The worker's part of a checkpoint, without its keyed state.
    Snapshot {
        worker: usize,
        snapshot: TaskSnapshot,
        /// Whether the worker reads a source, and has been told to end that source.
        is_draining: bool,
    },
    /// The worker's latest metrics.
    Metrics {
        worker: usize,
        metrics: RemoteMetrics,
    },
    /// The worker asks for a checkpoint ahead of the interval.
    WantsCheckpoint,
    /// The worker's watermark, for the leader to pass on as `Command::Wakeup` to the workers that
    /// send to the reply's step.
    Wakeup(WakeupReply),
    /// An event for the leader to pass on to the client.
    Event(JobEvent),
}

/// The connection from one worker to one instance of a later stage.
pub(crate) struct Link {
    /// The receiver's stage.
    stage: usize,
    /// A key group that the receiver owns.
    key_group: u8,
    /// The number by which the receiver knows this worker among its senders.
    sender: u32,
    codec: BatchCodec,
}

fn header(key_group: u8, elements: usize, sender: u32) -> Vec<u8> {
    [
        &[key_group][..],
        &(elements as u32).to_be_bytes(),
        &sender.to_be_bytes(),
    ]
    .concat()
}

/// Returns the lowest key group that instance `index` of a stage owns. A record with that key group
/// reaches that instance.
fn first_key_group(plan: &Plan, stage: usize, index: usize) -> u8 {
    KeyGroups::of_instance(index, plan.stages()[stage].instances)
        .0
        .trailing_zeros() as u8
}

/// Returns the codec of the batches that a stage receives.
fn input_codec(plan: &Plan, stage: usize) -> Result<BatchCodec> {
    let root = plan.root(stage);
    match root.body {
        StepBody::Shuffled {
            batch_codec: Some(codec),
            ..
        } => Ok(codec),
        _ => Err(Error::failed("its input cannot be encoded").in_step(&root.label)),
    }
}

/// Returns the links of one instance of a stage, in the order in which the stage numbers them.
pub(crate) fn links(plan: &Plan, stage: usize, index: usize) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for (position, node) in plan.stages()[stage].nodes.iter().enumerate() {
        // Only an operator that sends into a shuffle has a `target_stage`.
        let Some(next_stage) = node.target_stage else {
            continue;
        };
        let sender = plan.sender_number(stage, index, position) as u32;
        let codec = input_codec(plan, next_stage)?;
        for receiver in 0..plan.stages()[next_stage].instances {
            let key_group = first_key_group(plan, next_stage, receiver);
            links.push(Link {
                stage: next_stage,
                key_group,
                sender,
                codec,
            });
        }
    }
    Ok(links)
}

impl Link {
    /// Sends a stage's message as a data record. Barriers are left out, since the engine sends its
    /// own.
    pub(crate) fn send(
        &self,
        plan: &Plan,
        message: &Message,
        transport: &dyn Transport,
    ) -> Result<()> {
        let batches = match message {
            Message::Batches(batches) => &batches[..],
            Message::End => &[],
            Message::Barrier(_) => return Ok(()),
        };
        let elements = batches.iter().map(|batch| batch.len()).sum();
        let mut record = header(self.key_group, elements, self.sender);
        for batch in batches {
            Error::catch(|| (self.codec.encode)(batch, &mut record))
                .map_err(|error| error.in_step(&plan.root(self.stage).label))?;
        }
        transport.send(Destination::Stage(self.stage), &record)
    }
}

/// Returns the sender of a data record, or `None` for a control record.
pub(crate) fn sender_of(record: &[u8]) -> Option<usize> {
    let sender = u32::from_be_bytes(*record.get(..HEADER_BYTES)?.last_chunk()?);
    (sender != NO_SENDER).then_some(sender as usize)
}

/// Decodes a data record for a stage.
pub(crate) fn decode_data(plan: &Plan, stage: usize, record: &[u8]) -> Result<Message> {
    let codec = input_codec(plan, stage)?;
    let mut rest = record.get(HEADER_BYTES..).unwrap_or_default();
    let mut batches = Vec::new();
    while !rest.is_empty() {
        let batch = Error::catch(|| (codec.decode)(&mut rest));
        batches.push(batch.map_err(|error| error.in_step(&plan.root(stage).label))?);
    }
    Ok(if batches.is_empty() {
        Message::End
    } else {
        Message::Batches(batches)
    })
}

/// Decodes a control record.
pub(crate) fn decode_control<T: DeserializeOwned>(mut record: Vec<u8>) -> Result<T> {
    record.drain(..HEADER_BYTES.min(record.len()));
    Encoded(record).decode()
}

fn encode_control(key_group: u8, content: &impl Serialize) -> Result<Vec<u8>> {
    Ok([header(key_group, 0, NO_SENDER), Encoded::new(content)?.0].concat())
}

impl Command {
    /// Sends the command to one instance of a stage.
    pub(crate) fn send(
        &self,
        plan: &Plan,
        stage: usize,
        index: usize,
        transport: &dyn Transport,
    ) -> Result<()> {
        let record = encode_control(first_key_group(plan, stage, index), self)?;
        transport.send(Destination::Stage(stage), &record)
    }

    /// Sends the command to every instance of a stage.
    pub(crate) fn broadcast(
        &self,
        plan: &Plan,
        stage: usize,
        transport: &dyn Transport,
    ) -> Result<()> {
        for index in 0..plan.stages()[stage].instances {
            self.send(plan, stage, index, transport)?;
        }
        Ok(())
    }
}

impl WorkerReport {
    pub(crate) fn send(&self, transport: &dyn Transport) -> Result<()> {
        transport.send(Destination::Leader, &encode_control(0, self)?)
    }
}
