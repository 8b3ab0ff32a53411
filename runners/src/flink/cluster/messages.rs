//! The records that Flink carries between the workers and the leader.
//!
//! ```text
//! record = a key group of the receiver (1 byte), number of elements (4 bytes), sender (4 bytes), content
//! ```
//!
//! The content of a sender's record is a row of batches, or nothing for its end. That of another is an [`Order`] or a [`Note`].

use std::ops::Range;

use panewise_sdk::checkpoint::{Encoded, KeyGroups};
use panewise_sdk::graph::{BatchCodec, StepBody};
use panewise_sdk::{Error, Result, WakeupReply};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frames::{LEADER, Outlet, Tag};
use crate::checkpoint::manifest::StepState;
use crate::checkpoint::matching::Matched;
use crate::flink::post::News;
use crate::plan::Plan;
use crate::stage::Message;
use crate::tally::Figures;

const HEAD: usize = 9;
const NO_SENDER: u32 = u32::MAX;

/// From the leader to every worker.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// There is none if the job has finished already.
    Start(Option<Start>),
    Drain,
    /// The job is stopping. From now on, barriers leave nothing unpublished or unprocessed that would be lost.
    Close,
    Wakeup(WakeupReply),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) numbers: Numbers,
    /// The state of this stage's steps, and of those that it sends to.
    pub(super) matched: Matched,
    /// Whether this stage's source has been read before.
    pub(super) is_resumed: bool,
    /// A local runner's checkpoints, if the records are still there.
    pub(super) origin: Option<String>,
}

/// Those of an attempt.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Numbers {
    pub(super) attempt: u64,
    pub(super) token: u32,
    pub(super) restored: u64,
    /// Flink's number for that checkpoint, or 0.
    pub(super) restored_by_flink: u64,
}

impl Numbers {
    /// Our number for one of Flink's checkpoints. Parts and markers have ours, which go on from those of any runner before.
    pub(super) fn of(self, checkpoint: u64) -> u64 {
        self.attempt + checkpoint.saturating_sub(self.restored_by_flink)
    }
}

/// From a worker to the leader. A worker is known by its number among all.
#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Snapshot(u32, Summary),
    Figures(u32, Figures),
    WantsCheckpoint,
    /// The leader passes it on to the workers that send to its step.
    Wakeup(WakeupReply),
    News(News),
}

/// A worker's snapshot without its records.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) is_final: bool,
    pub(super) is_draining: bool,
    pub(super) groups: KeyGroups,
    /// For each operator: its step, its part, and the oldest checkpoint whose records it needs.
    pub(super) parts: Vec<(usize, StepState, u64)>,
}

/// One instance of a stage, and the number by which it knows this one among its senders.
pub(super) struct Link {
    stage: usize,
    group: u8,
    sender: u32,
    batch_codec: BatchCodec,
}

fn head(group: u8, elements: usize, sender: u32) -> Vec<u8> {
    [&[group][..], &(elements as u32).to_be_bytes(), &sender.to_be_bytes()].concat()
}

fn first_group(plan: &Plan, stage: usize, index: usize) -> u8 {
    KeyGroups::of_instance(index, plan.stages[stage].instances).0.trailing_zeros() as u8
}

fn batch_codec(plan: &Plan, stage: usize) -> Result<BatchCodec> {
    let StepBody::Shuffled { batch_codec: Some(batch_codec), .. } = plan.root(stage).body else {
        return Err(Error::failed("its input cannot be encoded").in_step(&plan.root(stage).label));
    };
    Ok(batch_codec)
}

/// The links of one instance, in the order in which its stage numbers them.
pub(super) fn links(plan: &Plan, (stage, index): (usize, usize)) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for (position, node) in plan.stages[stage].nodes.iter().enumerate() {
        let Some(exit) = node.exit else { continue };
        let (sender, batch_codec) =
            (plan.sender_number(stage, index, position) as u32, batch_codec(plan, exit)?);
        let link =
            |receiver| Link { stage: exit, group: first_group(plan, exit, receiver), sender, batch_codec };
        links.extend((0..plan.stages[exit].instances).map(link));
    }
    Ok(links)
}

impl Link {
    /// Flink sends the barriers.
    pub(super) fn send(&self, plan: &Plan, message: &Message, outlet: &Outlet) -> Result<()> {
        let batches = match message {
            Message::Batches(batches) => &batches[..],
            Message::End => &[],
            Message::Barrier(_) => return Ok(()),
        };
        let mut record = head(self.group, batches.iter().map(|batch| batch.len()).sum(), self.sender);
        Error::catch(|| batches.iter().try_for_each(|batch| (self.batch_codec.encode)(batch, &mut record)))
            .map_err(|error| error.in_step(&plan.root(self.stage).label))?;
        outlet.send(Tag::Data, self.stage as i32, 0, &record)
    }
}

/// The sender of a record, unless it is an order or a note.
pub(super) fn sender(record: &[u8]) -> Option<usize> {
    let sender = u32::from_be_bytes(*record.get(..HEAD)?.last_chunk()?);
    (sender != NO_SENDER).then_some(sender as usize)
}

/// The content of a sender's record to this stage.
pub(super) fn message(plan: &Plan, stage: usize, record: &[u8]) -> Result<Message> {
    let (mut rest, mut batches, batch_codec) = (&record[HEAD..], Vec::new(), batch_codec(plan, stage)?);
    while !rest.is_empty() {
        batches.push(
            Error::catch(|| (batch_codec.decode)(&mut rest))
                .map_err(|error| error.in_step(&plan.root(stage).label))?,
        );
    }
    Ok(if batches.is_empty() { Message::End } else { Message::Batches(batches) })
}

/// The content of any other.
pub(super) fn content<T: DeserializeOwned>(mut record: Vec<u8>) -> Result<T> {
    record.drain(..HEAD.min(record.len()));
    Encoded(record).decode()
}

impl Order {
    pub(super) fn send(
        &self,
        plan: &Plan,
        stage: usize,
        mut instances: Range<usize>,
        outlet: &Outlet,
    ) -> Result<()> {
        let mut record = [head(0, 0, NO_SENDER), Encoded::new(self)?.0].concat();
        instances.try_for_each(|index| {
            record[0] = first_group(plan, stage, index);
            outlet.send(Tag::Data, stage as i32, 0, &record)
        })
    }
}

impl Note {
    pub(super) fn send(&self, outlet: &Outlet) -> Result<()> {
        outlet.send(Tag::Data, LEADER, 0, &[head(0, 0, NO_SENDER), Encoded::new(self)?.0].concat())
    }
}
