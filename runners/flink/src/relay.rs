//! The leader's side of the relay, through which the leader reaches the client (the submitting
//! program).
//!
//! The leader queues its events, such as metrics and output, here. A background thread sends the
//! queue to the relay in chunks, and reads the client's acknowledgements and requests from the
//! answers. [`crate::relay_message`] describes the messages.
//!
//! The *leader* is the one process of a cluster job that starts the workers and commits the sinks.
//! The *relay* is a Flink `OperatorCoordinator`, which runs on the JobManager and passes messages
//! between the leader and the client. The *host* is Panewise's Java code inside Flink, which starts
//! the user's program as child processes. A *frame* is one message between the host and a child
//! process. An *attempt* is one run of the job, from a start or a restore until the job ends or
//! fails.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use panewise_cluster::frame::{ChildFrame, HostFrame};
use panewise_cluster::process::{HostSender, host_gone, unexpected_frame};
use panewise_cluster::{ClientLink, JobEvent};
use panewise_runner::sync::lock;
use panewise_sdk::Result;

use crate::relay_message::{CLIENT_TIMEOUT, RelayMessage, append_event};

/// The size of the largest chunk. Flink's remote calls carry 10 MiB at most.
const MAX_CHUNK_BYTES: usize = 2 << 20;
/// The size of the queue above which sending an event blocks.
const MAX_QUEUED_BYTES: usize = 2 * MAX_CHUNK_BYTES;
/// The wait after a message with a new chunk. The wait grows by half with each further message.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The longest wait between two messages.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The state that the leader's thread shares with the background thread.
struct RelayState {
    /// The bytes of the event stream that the client has not acknowledged.
    unacknowledged: VecDeque<u8>,
    /// The bit flags for the leader's next message, such as a request for a checkpoint.
    leader_flags: u8,
    /// The flags of the client's latest message, which are its requests.
    client_flags: u8,
    /// The time of the client's latest heartbeat, or `None` if no client is attached to the job.
    last_heartbeat: Option<Instant>,
}

impl RelayState {
    fn is_client_connected(&self) -> bool {
        self.last_heartbeat
            .is_some_and(|heartbeat| heartbeat.elapsed() < CLIENT_TIMEOUT)
    }
}

/// The leader's connection to the relay. Clones share one queue and one background thread.
#[derive(Clone)]
pub(crate) struct RelayLink {
    state: Arc<Mutex<RelayState>>,
    /// Signals a change to the queue or to the leader's flags.
    changed: Arc<Condvar>,
}

impl RelayLink {
    /// Starts the background thread. `attempt_token` is the random id of this attempt of the job.
    /// `is_client_attached` says whether the submitting program stays to receive events. `answers`
    /// receives the host's frames that carry the relay's answers.
    pub(crate) fn start(
        attempt_token: u32,
        is_client_attached: bool,
        host: HostSender,
        answers: Receiver<HostFrame>,
    ) -> Result<Self> {
        let state = RelayState {
            unacknowledged: VecDeque::new(),
            leader_flags: 0,
            client_flags: 0,
            last_heartbeat: is_client_attached.then(Instant::now),
        };
        let link = Self {
            state: Arc::new(Mutex::new(state)),
            changed: Arc::new(Condvar::new()),
        };
        let thread_link = link.clone();
        thread::Builder::new()
            .name("panewise-relay".into())
            .spawn(move || thread_link.poll_relay(attempt_token, &host, &answers))?;
        Ok(link)
    }

    fn state(&self) -> MutexGuard<'_, RelayState> {
        lock(&self.state)
    }

    /// Exchanges messages with the relay until the host has gone.
    fn poll_relay(
        &self,
        attempt_token: u32,
        host: &HostSender,
        answers: &Receiver<HostFrame>,
    ) -> Result<()> {
        let mut message = RelayMessage {
            // Chunk ids start from the token, so that an acknowledgement of an earlier attempt's
            // chunk does not match a chunk of this attempt.
            chunk_id: u64::from(attempt_token) << 32,
            // The leader sends the attempt's id in this field, and the client sends a counter that
            // serves as its heartbeat. The value 0 would mean that there is no leader yet.
            attempt_or_heartbeat: u64::from(attempt_token) + 1,
            ..RelayMessage::default()
        };
        let mut poll_interval = MIN_POLL_INTERVAL;
        let mut client_heartbeat = 0;
        loop {
            let state = self.state();
            if message.chunk.is_empty() && !state.unacknowledged.is_empty() {
                let next_chunk = state.unacknowledged.iter().take(MAX_CHUNK_BYTES);
                message.chunk.extend(next_chunk);
                message.chunk_id = message.chunk_id.wrapping_add(1);
                poll_interval = MIN_POLL_INTERVAL;
            }
            message.flags = state.leader_flags;
            // A job without a client uses the relay only to ask for checkpoints.
            let needs_relay = state.last_heartbeat.is_some() || state.leader_flags != 0;
            drop(state);

            let answer = if needs_relay {
                exchange(&message, host, answers)?
            } else {
                None
            };

            let mut state = self.state();
            if let Some(answer) = answer {
                state.client_flags = answer.flags;
                if answer.attempt_or_heartbeat != client_heartbeat {
                    client_heartbeat = answer.attempt_or_heartbeat;
                    state.last_heartbeat = Some(Instant::now());
                }
                if answer.chunk_id == message.chunk_id {
                    state.unacknowledged.drain(..message.chunk.len());
                    message.chunk = Vec::new();
                    self.changed.notify_all();
                }
            }

            let has_nothing_new = |state: &mut RelayState| {
                let has_next_chunk = message.chunk.is_empty() && !state.unacknowledged.is_empty();
                state.leader_flags == message.flags && !has_next_chunk
            };
            drop(
                self.changed
                    .wait_timeout_while(state, poll_interval, has_nothing_new),
            );
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval + poll_interval / 2);
        }
    }

    /// Returns the flags of the client's latest message.
    pub(crate) fn client_requests(&self) -> u8 {
        self.state().client_flags
    }

    /// Sets or clears a flag in the leader's messages.
    pub(crate) fn set_flag(&self, flag: u8, is_set: bool) {
        let mut state = self.state();
        if is_set {
            state.leader_flags |= flag;
        } else {
            state.leader_flags &= !flag;
        }
        self.changed.notify_all();
    }

    /// Waits until at most `max_bytes` are unacknowledged, or until the client has gone.
    fn wait_for_acknowledgements(&self, max_bytes: usize) {
        let mut state = self.state();
        while state.unacknowledged.len() > max_bytes && state.is_client_connected() {
            let waited = self.changed.wait_timeout(state, MAX_POLL_INTERVAL);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// Sends a message to the relay through the host, and returns the client's latest message. Returns
/// `None` if the client has sent none yet, or if the host could not reach the relay.
fn exchange(
    message: &RelayMessage,
    host: &HostSender,
    answers: &Receiver<HostFrame>,
) -> Result<Option<RelayMessage>> {
    host.send_frame(&ChildFrame::Relay(message.encode().into()))?;
    let HostFrame::RelayAnswer(bytes) = answers.recv().map_err(host_gone)? else {
        return Err(unexpected_frame());
    };
    Ok(RelayMessage::decode(&bytes).filter(|answer| answer.is_from_client))
}

impl ClientLink for RelayLink {
    /// Queues an event. Blocks while the queue is full, which puts back pressure on the job.
    fn send(&self, event: JobEvent) -> Result<()> {
        append_event(&event, &mut self.state().unacknowledged)?;
        self.changed.notify_all();
        self.wait_for_acknowledgements(MAX_QUEUED_BYTES);
        Ok(())
    }

    fn flush(&self) {
        self.wait_for_acknowledgements(0);
    }

    fn is_connected(&self) -> bool {
        self.state().is_client_connected()
    }
}
