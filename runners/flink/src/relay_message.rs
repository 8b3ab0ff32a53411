//! The messages between a job's leader and its client, which is the program that submitted the job.
//!
//! Neither side can connect to the other, but both can reach the *relay*, which is the host's class
//! `Relay` on the JobManager. Each side keeps sending a [`RelayMessage`] to the relay, which
//! answers with the other side's latest message.
//!
//! ```text
//! message = is_from_client (1 byte), flags (1), chunk_id (8), attempt_or_heartbeat (8), chunk
//! ```
//!
//! The leader encodes its [`JobEvent`]s, such as metrics and output, as one stream of bytes, and
//! cuts that stream into *chunks*. The leader repeats each chunk until the client acknowledges it.
//!
//! The *leader* is the one process of a cluster job that starts the workers and commits the sinks.
//! The *host* is Panewise's Java code inside Flink, which starts the user's program as child
//! processes. An *attempt* is one run of the job, from a start or a restore until the job ends or
//! fails.

use std::time::Duration;

use panewise_cluster::JobEvent;
use panewise_sdk::Result;
use panewise_sdk::checkpoint::Encoded;

/// The time without a heartbeat after which the leader assumes that the client has gone.
pub(crate) const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

/// The bits of [`RelayMessage::flags`].
pub(crate) mod flag {
    /// The leader wants a checkpoint now. The relay itself triggers that checkpoint.
    pub(crate) const WANTS_CHECKPOINT: u8 = 1;
    /// The client is about to stop the job with a savepoint, so sinks should publish all that they
    /// can. The leader confirms by setting this flag in its own messages, once it has told the
    /// workers.
    pub(crate) const PREPARE_STOP: u8 = 2;
    /// The client asks the job to drain: to end its sources, fire every window and finish for good.
    /// The leader confirms by setting this flag in its own messages, once it has told the workers.
    pub(crate) const DRAIN: u8 = 4;
}

/// A message from the leader to the client, or from the client to the leader.
#[derive(Default)]
pub(crate) struct RelayMessage {
    pub(crate) is_from_client: bool,
    /// Any of the bits in [`flag`].
    pub(crate) flags: u8,
    /// From the leader: the id of its current chunk. From the client: the id of the last chunk that
    /// it has accepted, which acknowledges that chunk.
    pub(crate) chunk_id: u64,
    /// From the leader: a random number that identifies the attempt, and so changes at a restart.
    /// From the client: a counter that grows with each message. The relay answers with 0 for a side
    /// that has not sent a message yet.
    pub(crate) attempt_or_heartbeat: u64,
    /// The next bytes of the leader's event stream. The client's messages have none.
    pub(crate) chunk: Vec<u8>,
}

impl RelayMessage {
    /// Returns the bytes of the message. Numbers are big-endian.
    pub(crate) fn encode(&self) -> Vec<u8> {
        [
            &[self.is_from_client.into(), self.flags][..],
            &self.chunk_id.to_be_bytes(),
            &self.attempt_or_heartbeat.to_be_bytes(),
            &self.chunk,
        ]
        .concat()
    }

    /// Parses a message. Returns `None` if the bytes are too short to hold the header.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[sender, flags], rest) = bytes.split_first_chunk()?;
        let (chunk_id, rest) = rest.split_first_chunk()?;
        let (attempt_or_heartbeat, chunk) = rest.split_first_chunk()?;
        Some(Self {
            is_from_client: sender == 1,
            flags,
            chunk_id: u64::from_be_bytes(*chunk_id),
            attempt_or_heartbeat: u64::from_be_bytes(*attempt_or_heartbeat),
            chunk: chunk.into(),
        })
    }
}

/// Appends an event to the leader's event stream, as its length followed by its bytes.
pub(crate) fn append_event(event: &JobEvent, stream: &mut impl Extend<u8>) -> Result<()> {
    let Encoded(bytes) = Encoded::new(event)?;
    stream.extend((bytes.len() as u64).to_be_bytes());
    stream.extend(bytes);
    Ok(())
}

/// Removes the complete events from the front of the stream, and returns them.
pub(crate) fn take_events(stream: &mut Vec<u8>) -> Result<Vec<JobEvent>> {
    let mut rest = &stream[..];
    let mut events = Vec::new();
    while let Some((length, after_length)) = rest.split_first_chunk()
        && let Some((event, after_event)) =
            after_length.split_at_checked(u64::from_be_bytes(*length) as usize)
    {
        events.push(Encoded(event.into()).decode()?);
        rest = after_event;
    }
    stream.drain(..stream.len() - rest.len());
    Ok(events)
}
