//! Tells a sender that was idle how far its receivers' watermarks have advanced without it.
//!
//! A *sender* is a parallel instance before a shuffle, and its *receivers* are the instances of the
//! step after the shuffle. As in Flink, an *idle* sender has no input, and is left out of its
//! receivers' watermarks. A sender may combine an element before the shuffle only if the element is
//! on time at the receiver. While a sender is idle, the receivers' watermarks can pass the sender's
//! watermark. When the sender has input again (*wakes up*), it holds the receivers' watermarks back
//! again, and each receiver replies with its current watermark. The sender resumes combining once
//! it has every reply.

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

/// The replies that have reached one process during one attempt (one run of the job, from a start
/// or a restore). The runner delivers the replies.
#[derive(Debug, Default)]
pub struct WakeupReplies(Mutex<HashMap<SenderId, Replies>>);

/// A sender, identified as in a [`WakeupReply`].
#[derive(Debug, PartialEq, Eq, Hash)]
struct SenderId {
    step: usize,
    sender: usize,
}

/// A summary of the replies to one sender.
#[derive(Debug)]
struct Replies {
    count: usize,
    greatest_watermark: Timestamp,
}

impl WakeupReplies {
    fn lock(&self) -> MutexGuard<'_, HashMap<SenderId, Replies>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Delivers a reply.
    pub fn add(&self, reply: WakeupReply) {
        let mut all = self.lock();
        let id = SenderId {
            step: reply.step,
            sender: reply.sender,
        };
        let replies = all.entry(id).or_insert(Replies {
            count: 0,
            greatest_watermark: Timestamp::MIN,
        });
        replies.count += 1;
        replies.greatest_watermark = replies.greatest_watermark.max(reply.watermark);
    }

    /// Returns the greatest watermark among the replies to a sender, if exactly `count` replies to
    /// that sender have arrived during the attempt. The sender passes the number of replies that it
    /// expects: one from each receiver for each time that it has woken up.
    pub(crate) fn watermark(&self, step: usize, sender: usize, count: usize) -> Option<Timestamp> {
        let all = self.lock();
        let replies = all.get(&SenderId { step, sender })?;
        (replies.count == count).then_some(replies.greatest_watermark)
    }
}
