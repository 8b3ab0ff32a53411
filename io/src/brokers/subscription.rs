//! The source for brokers and sockets. It acknowledges each message once a checkpoint covers it.
//!
//! The source's position is a count of messages, which only says what to acknowledge. A later
//! reader does not resume from that count, because the broker itself resends every unacknowledged
//! message. The connection outlives the reader, because the last checkpoint completes after the
//! reader has ended.
//!
//! A *split* is the part of the input that one reader reads. This source has a single split, the
//! `Session`. A *tag* is the handle that acknowledges a message on its connection. The receiving
//! loop passes records, positions and requests to the reader by pushing them into a `Feeder`.
//! `Feeder::wait` awaits a future, and fails if the reader is closed first. Its `bool` argument
//! says whether having to wait means that the source has caught up with its input.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use panewise_sdk::source::{
    Position, Reader, Rereading, Source, SourceInfo, SplitRequest, Watermark,
};
use panewise_sdk::{Element, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{Receiver, UnboundedReceiver, UnboundedSender, channel, unbounded_channel};

use super::{Event, MAX_PREFETCH, Message, SessionHistory, Subscriber};
use crate::codec::Decode;
use crate::service::async_reader::{self, Feeder, Item};
use crate::service::{Address, BackOff, Url, lock, reject_message};

/// The time that a checkpoint waits for its acknowledgements to be sent. If they are never sent,
/// messages are repeated but not lost.
const MAX_ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(1);
/// The time that a connection must last to reset the back-off.
const STABLE_CONNECTION_TIME: Duration = Duration::from_secs(5);
/// The total payload size above which messages are passed to the reader, however few they are.
const MAX_UNFLUSHED_BYTES: usize = 1 << 20;
/// The capacity of the channel of events, for a server that cannot resend messages. It is small
/// because a crash loses the messages in the channel.
const SMALL_CHANNEL_CAPACITY: usize = 256;
/// The number of messages between two reports of the lag, while there is a backlog. The lag is the
/// number of messages that wait at the broker or in this process.
const LAG_REPORT_INTERVAL: u64 = 256;

/// The source's position, which checkpoints store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Session {
    /// A random number that identifies the job at the broker.
    #[serde(rename = "name")]
    id: u64,
    /// The number of messages that the current reader has received.
    count: u64,
    /// The path of the URL, once the job has subscribed with it. A checkpoint in version 1 of the
    /// checkpoint format may lack the path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    path: Option<Arc<str>>,
}

/// A request to acknowledge messages, which is made when a checkpoint has completed.
struct AckRequest {
    /// The [`Session::count`] in the checkpoint.
    count: u64,
    /// A sender that is never used. Dropping it tells the requester that the request is done.
    _done: std::sync::mpsc::Sender<()>,
}

/// An unbounded source of the messages from a server. Use it as `MqttSource`, `AmqpSource` or
/// `TcpSource`.
///
/// `P` is the protocol, and `T` is the type of the elements.
#[must_use = "pass it to `read`"]
pub struct Subscription<P, T> {
    url: Url,
    codec: Arc<dyn Decode<T>>,
    /// Whether the job has checkpoints. `splits` and `resume` set this flag and the next two for
    /// `open`.
    is_durable: AtomicBool,
    /// Whether the job has been restored from a checkpoint.
    is_resumed: AtomicBool,
    /// Whether the job runs with `--allow-data-loss`, and so continues if the broker has lost the
    /// job's session.
    allows_data_loss: AtomicBool,
    /// The channel to the current `MessageReceiver`. It is `None` if the receiver acknowledges
    /// messages without waiting for checkpoints.
    ack_requests: Mutex<Option<UnboundedSender<AckRequest>>>,
    protocol: PhantomData<fn() -> P>,
}

impl<P: Subscriber, T> Subscription<P, T> {
    /// Creates a source of the messages at the URL, which `codec` decodes.
    pub fn new(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        Self {
            url: Url::new(url, P::URL_SYNTAX),
            codec: Arc::new(codec),
            is_durable: false.into(),
            is_resumed: false.into(),
            allows_data_loss: false.into(),
            ack_requests: Mutex::default(),
            protocol: PhantomData,
        }
    }
}

impl<P: Subscriber, T: Element> Source for Subscription<P, T> {
    type Item = T;
    type Split = Session;

    fn info(&self) -> SourceInfo {
        // The reader reports no watermark. The user can add an estimated one with `watermark_lag`.
        let mut info = SourceInfo::unbounded(Watermark::None);
        // `rereading` says whether the server resends messages after a crash. `target` is the name
        // by which a checkpoint tells this source from the job's other sources. `address` adds any
        // queue or exchange to that name, and must not change if a finished job is run again on its
        // checkpoints.
        info.rereading = P::REREADING;
        info.target = Some(self.url.path());
        info.address = Some(self.url.resource_name());
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Session>> {
        self.is_durable.store(request.is_durable, SeqCst);
        self.allows_data_loss
            .store(request.allows_data_loss, SeqCst);
        // Parsing the URL reports a mistake in it before the job starts.
        self.url.parse()?;
        Ok(vec![Session {
            id: RandomState::new().hash_one(()),
            count: 0,
            path: None,
        }])
    }

    fn resume(&self, splits: &mut Vec<Position<Session>>, request: SplitRequest) -> Result<()> {
        self.allows_data_loss
            .store(request.allows_data_loss, SeqCst);
        self.is_resumed.store(true, SeqCst);
        for split in splits {
            // `rest` is the stored session. Each reader counts its messages from zero.
            split.rest.count = 0;
        }
        Ok(())
    }

    fn open(&self, session: Session) -> Result<Box<dyn Reader<T, Session>>> {
        let address = self.url.parse()?;
        let codec = Arc::clone(&self.codec);
        let is_resumed = self.is_resumed.load(SeqCst);
        let allows_data_loss = self.allows_data_loss.load(SeqCst);
        let cannot_replay = self.info().cannot_replay(self.is_durable.load(SeqCst));
        let (sender, ack_requests) = unbounded_channel();
        *lock(&self.ack_requests) = if cannot_replay { None } else { Some(sender) };
        async_reader::spawn(session.clone(), cannot_replay, async move |feeder| {
            let receiver = MessageReceiver::<P, T> {
                address,
                codec,
                feeder,
                ack_requests,
                cannot_replay,
                allows_data_loss,
                session,
                checkpoint_threshold: P::CHECKPOINT_THRESHOLD,
                broker_backlog: 0,
                unflushed_bytes: 0,
                unacknowledged: VecDeque::new(),
                buffered_events: VecDeque::new(),
            };
            receiver.run(is_resumed).await
        })
    }

    /// Acknowledges the messages up to the position in a checkpoint that has just completed.
    fn acknowledge(&self, sessions: &[Session]) -> Result<()> {
        let Some(session) = sessions.first() else {
            return Ok(());
        };
        let Some(requests) = lock(&self.ack_requests).clone() else {
            return Ok(());
        };
        let (done, wait) = std::sync::mpsc::channel();
        _ = requests.send(AckRequest {
            count: session.count,
            _done: done,
        });
        drop(requests);
        _ = wait.recv_timeout(MAX_ACKNOWLEDGEMENT_WAIT);
        Ok(())
    }

    /// Ends the connection, so that the broker can give the unacknowledged messages to another job.
    fn close(&self) {
        *lock(&self.ack_requests) = None;
    }
}

/// The state of the loop that receives messages for one reader, over any number of connections.
struct MessageReceiver<'a, P: Subscriber, T> {
    address: Address,
    codec: Arc<dyn Decode<T>>,
    feeder: &'a mut Feeder<T, Session>,
    ack_requests: UnboundedReceiver<AckRequest>,
    /// Whether messages are never read twice, because the server cannot resend them or the job has
    /// no checkpoints. Each message is then acknowledged without waiting for a checkpoint.
    cannot_replay: bool,
    allows_data_loss: bool,
    session: Session,
    /// The number of unacknowledged messages at which the source asks for an early checkpoint.
    checkpoint_threshold: usize,
    /// The number of messages that the broker last said were waiting there.
    broker_backlog: u64,
    /// The total size of the payloads that have been emitted since this count last exceeded
    /// [`MAX_UNFLUSHED_BYTES`].
    unflushed_bytes: usize,
    /// The tags of the unacknowledged messages on the current connection, oldest first.
    unacknowledged: VecDeque<P::Tag>,
    /// The events that arrived while acknowledgements were being sent.
    buffered_events: VecDeque<Result<Event<P::Tag>>>,
}

/// An open connection, and the receiving end of its events.
struct Connection<P: Subscriber> {
    subscriber: P,
    events: Receiver<Result<Event<P::Tag>>>,
}

/// The next thing for a [`MessageReceiver`] to handle.
enum Input<Tag> {
    AckRequest(AckRequest),
    /// An event, or `None` if the connection has closed its channel.
    Event(Option<Result<Event<Tag>>>),
}

impl<P: Subscriber, T: 'static> MessageReceiver<'_, P, T> {
    /// Receives messages, and reconnects after transient errors. Returns only with an error.
    async fn run(mut self, is_resumed: bool) -> Result<()> {
        if !self.cannot_replay && !is_resumed {
            // The broker keeps messages under the session's id, so a checkpoint must record that
            // id before the first connection.
            self.feeder.push(Item::RequestCheckpoint);
            self.feeder.wait(false, self.ack_requests.recv()).await?;
        }
        // The first connection is tried only once, so that a wrong address is reported at once.
        let mut connection = self.connect(is_resumed).await?;
        let mut back_off = BackOff::default();
        loop {
            let start = Instant::now();
            let mut error = self.receive_until_error(connection).await;
            if start.elapsed() >= STABLE_CONNECTION_TIME {
                back_off = BackOff::default();
            }
            connection = loop {
                self.feeder.back_off(&mut back_off, error).await?;
                match self.connect(true).await {
                    Ok(connection) => break connection,
                    Err(connect_error) => error = connect_error,
                }
            };
        }
    }

    /// Opens a connection, and forgets the tags and events of the previous one.
    async fn connect(&mut self, may_have_connected: bool) -> Result<Connection<P>> {
        self.unacknowledged.clear();
        self.buffered_events.clear();
        // `Rereading::Never` means that the server cannot resend messages.
        let capacity = if P::REREADING == Rereading::Never {
            SMALL_CHANNEL_CAPACITY
        } else {
            usize::from(MAX_PREFETCH) * 2
        };
        let (sender, events) = channel(capacity);
        let history = SessionHistory {
            session_id: (!self.cannot_replay).then_some(self.session.id),
            may_have_connected,
            previous_path: self.session.path.clone(),
            allows_data_loss: self.allows_data_loss,
        };
        let subscriber = self
            .address
            .with_timeout(P::subscribe(&self.address, history, sender))
            .await?;
        self.session.path = Some(self.address.path.as_str().into());
        Ok(Connection { subscriber, events })
    }

    /// Acknowledges the messages up to the position `count`.
    async fn acknowledge(&mut self, connection: &mut Connection<P>, count: u64) -> Result<()> {
        let later_messages = self.session.count.saturating_sub(count) as usize;
        let due = self.unacknowledged.len().saturating_sub(later_messages);
        if due == 0 {
            return Ok(());
        }
        let tags = self.unacknowledged.drain(..due).collect();
        let mut sending = pin!(
            self.address
                .with_timeout(connection.subscriber.acknowledge(tags))
        );
        // Events are taken in the meantime. A broker may send more than its prefetch limit, and a
        // connection whose channel is full would not send the acknowledgements.
        loop {
            tokio::select! {
                biased;
                result = &mut sending => return result,
                Some(event) = connection.events.recv() => self.buffered_events.push_back(event),
            }
        }
    }

    /// Returns the number of events that have arrived and have not been handled.
    fn local_backlog(&self, connection: &Connection<P>) -> u64 {
        (connection.events.len() + self.buffered_events.len()) as u64
    }

    fn report_lag(&mut self, connection: &Connection<P>) {
        let lag = self.broker_backlog + self.local_backlog(connection);
        self.feeder.push(Item::Lag(lag));
    }

    /// Returns whether so many messages wait for a checkpoint that the broker may stop sending.
    fn needs_checkpoint(&self) -> bool {
        !self.cannot_replay && self.unacknowledged.len() >= self.checkpoint_threshold
    }

    /// Emits messages until the connection fails or the reader is closed, and returns that error.
    async fn receive_until_error(&mut self, mut connection: Connection<P>) -> Error {
        self.feeder.push(Item::Position(self.session.clone()));
        let error = loop {
            if let Err(error) = self.handle_next_input(&mut connection).await {
                break error;
            }
        };
        // The last lag included the local backlog, which is discarded with the connection.
        self.feeder.push(Item::Lag(self.broker_backlog));
        // `OutputClosed` means that the reader has been closed, or that the job is stopping.
        if error.kind() == ErrorKind::OutputClosed {
            // A protocol that cannot resend messages, such as TCP, now passes on those that have
            // already arrived.
            if connection.subscriber.begin_drain() {
                self.feeder.ignore_stop_signal();
                while self.handle_next_input(&mut connection).await.is_ok() {}
            }
            // The job's last checkpoint is still to come, and its messages must be acknowledged.
            // The channel of requests ends when the source is closed.
            while let Some(request) = self.ack_requests.recv().await {
                _ = self.acknowledge(&mut connection, request.count).await;
            }
        }
        error
    }

    /// Waits for an event or for a request to acknowledge, and handles it.
    async fn handle_next_input(&mut self, connection: &mut Connection<P>) -> Result<()> {
        if self.unflushed_bytes > MAX_UNFLUSHED_BYTES {
            self.unflushed_bytes = 0;
            self.feeder.flush().await?;
        }
        // If messages do not wait for a checkpoint, they are acknowledged whenever no event is
        // queued, or else once `checkpoint_threshold` of them have accumulated.
        let min_count = if connection.events.is_empty() {
            1
        } else {
            self.checkpoint_threshold
        };
        if self.cannot_replay && self.unacknowledged.len() >= min_count {
            // When the job is stopped, it emits only the messages that have reached the reader. So
            // the messages are flushed to the reader before they are acknowledged.
            self.feeder.flush().await?;
            self.acknowledge(connection, self.session.count).await?;
        }
        // If the broker may be waiting for acknowledgements, silence does not mean that it has no
        // more messages.
        let silence_means_caught_up = !self.needs_checkpoint();
        let next_event = async {
            match self.buffered_events.pop_front() {
                Some(event) => Some(event),
                None => connection.events.recv().await,
            }
        };
        let next_input = async {
            tokio::select! {
                biased;
                Some(request) = self.ack_requests.recv() => Input::AckRequest(request),
                event = next_event => Input::Event(event),
            }
        };
        match self
            .feeder
            .wait(silence_means_caught_up, next_input)
            .await?
        {
            Input::AckRequest(request) => {
                self.acknowledge(connection, request.count).await?;
                if self.needs_checkpoint() {
                    self.feeder.push(Item::RequestCheckpoint);
                }
                Ok(())
            }
            Input::Event(Some(event)) => self.handle_event(event?, connection),
            Input::Event(None) => Err(self.address.unreachable("the connection has ended")),
        }
    }

    fn handle_event(&mut self, event: Event<P::Tag>, connection: &Connection<P>) -> Result<()> {
        match event {
            Event::Message { message, tag } => {
                self.emit(&message)?;
                self.advance(tag, connection);
            }
            // A skipped message is left over from a topic that the job no longer reads.
            Event::Skipped(tag) => self.advance(tag, connection),
            // The broker now stops sending at this number of unacknowledged messages.
            Event::Prefetch(prefetch) => {
                self.checkpoint_threshold = prefetch.min(P::CHECKPOINT_THRESHOLD);
                if self.needs_checkpoint() {
                    self.feeder.push(Item::RequestCheckpoint);
                }
            }
            Event::Lag(backlog) => {
                self.broker_backlog = backlog;
                self.report_lag(connection);
            }
            Event::Notice(notice) => {
                self.feeder.push(Item::Notice(notice));
                self.report_lag(connection);
            }
        }
        Ok(())
    }

    /// Decodes a message, and emits it as a record or, if it cannot be decoded, as a reject (a dead
    /// letter).
    fn emit(&mut self, message: &Message) -> Result<()> {
        let Message { topic, payload } = message;
        match self.codec.decode(topic, payload) {
            Ok(record) => self.feeder.push(Item::Record(record)),
            Err(error) => {
                let input = format!(
                    "message {} of this run, from `{topic}` at {}",
                    self.session.count + 1,
                    self.address.hosts
                );
                // `reject_message` fails if the message did not cause the error. `into_refusal`
                // makes that error permanent, since the source would otherwise reconnect and retry.
                let reject = reject_message(error, input, payload)
                    .map_err(|error| error.into_refusal("refused_by_server"))?;
                self.feeder.push(Item::Reject(reject.into()));
            }
        }
        self.unflushed_bytes += payload.len();
        Ok(())
    }

    /// Moves the position past a message, and keeps the message's tag for its acknowledgement.
    fn advance(&mut self, tag: P::Tag, connection: &Connection<P>) {
        self.session.count += 1;
        self.unacknowledged.push_back(tag);
        let local_backlog = self.local_backlog(connection);
        if local_backlog == 0 || self.session.count.is_multiple_of(LAG_REPORT_INTERVAL) {
            self.feeder
                .push(Item::Lag(self.broker_backlog + local_backlog));
        }
        self.feeder.push(Item::Position(self.session.clone()));
        // Only the message that reaches the threshold asks for a checkpoint.
        if !self.cannot_replay && self.unacknowledged.len() == self.checkpoint_threshold {
            self.feeder.push(Item::RequestCheckpoint);
        }
    }
}

impl<P, T> fmt::Debug for Subscription<P, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}
