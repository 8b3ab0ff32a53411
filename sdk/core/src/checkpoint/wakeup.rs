//! How a sender that was idle learns how far its receivers have moved on without it.
//!
//! A sender may combine an element ahead of the shuffle only if the element is on time at the receiver. While a sender is
//! idle, its receivers' watermarks can pass its own. They stop again when it wakes up, so each receiver then replies with
//! its watermark, and the sender resumes combining once it has every reply.

use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// One receiver's reply to a sender that has stopped being idle.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WakeupReply {
    /// The position of the receiving step in the graph.
    pub step: usize,
    /// The sender's number among all the senders to that step.
    pub sender: usize,
    /// The receiver's watermark, which the sender holds back from now on.
    pub watermark: Timestamp,
}

/// The replies that have reached one process during one attempt. The runner delivers them.
#[derive(Debug, Default)]
pub struct WakeupReplies(Mutex<HashMap<(usize, usize), Replies>>);

/// The replies to one sender.
#[derive(Debug)]
struct Replies {
    count: usize,
    greatest_watermark: Timestamp,
}

impl WakeupReplies {
    fn lock(&self) -> MutexGuard<'_, HashMap<(usize, usize), Replies>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Delivers a reply.
    pub fn add(&self, reply: WakeupReply) {
        let mut all = self.lock();
        let none = Replies {
            count: 0,
            greatest_watermark: Timestamp::MIN,
        };
        let replies = all.entry((reply.step, reply.sender)).or_insert(none);
        replies.count += 1;
        replies.greatest_watermark = replies.greatest_watermark.max(reply.watermark);
    }

    /// The greatest watermark among the replies to a sender, once there are `count` of them.
    pub(crate) fn watermark(&self, step: usize, sender: usize, count: usize) -> Option<Timestamp> {
        let all = self.lock();
        let replies = all.get(&(step, sender))?;
        (replies.count == count).then_some(replies.greatest_watermark)
    }
}
