//! The channels of a simulated cluster, and the alignment of barriers across them.
//!
//! A *worker* runs a part of the job, and the *leader* drives the checkpoint protocol. Besides its
//! channels from workers, each receiver has a *control channel*. That channel carries the leader's
//! commands, and the barriers and the end of input that the cluster injects.

use std::collections::VecDeque;
use std::mem;
use std::sync::Mutex;

use panewise_cluster::{Destination, Transport};
use panewise_runner::sync::lock;
use panewise_sdk::Result;

/// A message in a channel: an encoded record, the barrier of the checkpoint with this number, or
/// the end of the input.
#[derive(Clone)]
pub(super) enum Packet {
    Record(Vec<u8>),
    Barrier(u64),
    End,
}

/// The records that a worker or the leader has sent, and that the cluster has yet to put into
/// channels.
#[derive(Default)]
pub(super) struct Outbox(Mutex<Vec<(Destination, Vec<u8>)>>);

impl Outbox {
    pub(super) fn take(&self) -> Vec<(Destination, Vec<u8>)> {
        mem::take(&mut lock(&self.0))
    }
}

impl Transport for Outbox {
    fn send(&self, destination: Destination, record: &[u8]) -> Result<()> {
        lock(&self.0).push((destination, record.into()));
        Ok(())
    }
}

/// An ordered channel from one sender.
struct Channel {
    /// The number of the sending worker, or `None` for the control channel.
    sender: Option<usize>,
    queue: VecDeque<Packet>,
    /// The barrier at which the channel waits for the other channels.
    waits_at: Option<u64>,
    has_ended: bool,
}

/// All the channels to one receiver.
pub(super) struct Inbox(Vec<Channel>);

impl Inbox {
    /// Returns an inbox with a channel from each of these workers, and the control channel.
    pub(super) fn new(workers: impl Iterator<Item = usize>) -> Self {
        let senders = workers.map(Some).chain([None]);
        Self(
            senders
                .map(|sender| Channel {
                    sender,
                    queue: VecDeque::new(),
                    waits_at: None,
                    has_ended: false,
                })
                .collect(),
        )
    }

    /// Queues a packet, if there is a channel from its sender.
    pub(super) fn push(&mut self, sender: Option<usize>, packet: Packet) {
        if let Some(channel) = self.0.iter_mut().find(|channel| channel.sender == sender) {
            channel.queue.push_back(packet);
        }
    }

    /// Returns the next record, or a barrier or the end once that has come on every channel.
    ///
    /// `choice` picks the channel to try first. `live_barrier` is the checkpoint in progress. Other
    /// barriers have been aborted, and are dropped.
    pub(super) fn pop(&mut self, choice: usize, live_barrier: Option<u64>) -> Option<Packet> {
        let count = self.0.len();
        for position in (choice..choice + count).map(|position| position % count) {
            let channel = &mut self.0[position];
            if channel.waits_at.is_some() && channel.waits_at == live_barrier {
                continue;
            }
            match channel.queue.pop_front() {
                Some(Packet::Barrier(id)) if Some(id) == live_barrier => {
                    channel.waits_at = Some(id);
                    if self.0.iter().all(|channel| channel.waits_at == Some(id)) {
                        for channel in &mut self.0 {
                            channel.waits_at = None;
                        }
                        return Some(Packet::Barrier(id));
                    }
                }
                Some(Packet::End) => {
                    channel.has_ended = true;
                    if self.0.iter().all(|channel| channel.has_ended) {
                        return Some(Packet::End);
                    }
                }
                Some(Packet::Record(record)) => return Some(Packet::Record(record)),
                Some(Packet::Barrier(_)) | None => {}
            }
        }
        None
    }
}
