//! A source that acknowledges each message once a checkpoint covers it.
//!
//! The count in its position means nothing to a later reader: the server sends again
//! what was not acknowledged. The connection outlives the reader, since the last checkpoint follows that one's end.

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
use panewise_sdk::{Element, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{Receiver, UnboundedReceiver, UnboundedSender, channel, unbounded_channel};

use super::{Event, History, Subscriber, WINDOW};
use crate::codec::Decode;
use crate::service::fed::{self, Feeder, Item};
use crate::service::{Address, Url, lock, reject};

/// How long a checkpoint waits for its acknowledgements to leave. If they do not, messages are only repeated.
const ACKNOWLEDGING: Duration = Duration::from_secs(1);

/// A connection that has lasted this long starts the back-off afresh.
const LASTING: Duration = Duration::from_secs(5);
/// The bytes of messages at which they go to the reader, however few they are.
const HEAVY: usize = 1 << 20;

/// A position: a random name for the job at the server, and how many messages this reader has given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Session {
    name: u64,
    count: u64,
    /// The path of the URL, once the job has subscribed with it. A position of format 1 may lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    path: Option<Arc<str>>,
}

/// A count of messages to acknowledge, and something to drop when that is done.
type Order = (u64, std::sync::mpsc::Sender<()>);

/// The messages from a server, as a stream. Use it as `MqttSource`, `AmqpSource` or `TcpSource`.
#[must_use = "pass it to `read`"]
pub struct Subscription<B, T> {
    url: Url,
    codec: Arc<dyn Decode<T>>,
    is_durable: AtomicBool,
    is_resumed: AtomicBool,
    allows_data_loss: AtomicBool,
    orders: Mutex<Option<UnboundedSender<Order>>>,
    protocol: PhantomData<fn() -> B>,
}

impl<B: Subscriber, T> Subscription<B, T> {
    /// The messages that the URL names, as `codec` reads them.
    pub fn new(url: impl Into<String>, codec: impl Decode<T>) -> Self {
        let (url, codec) = (Url::new(url, B::DIALECT), Arc::new(codec));
        Self {
            url,
            codec,
            is_durable: false.into(),
            is_resumed: false.into(),
            allows_data_loss: false.into(),
            orders: Mutex::default(),
            protocol: PhantomData,
        }
    }
}

impl<B: Subscriber, T: Element> Source for Subscription<B, T> {
    type Item = T;
    type Split = Session;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::None);
        info.rereading = B::REREADING;
        info.target = Some(self.url.path());
        info.address = Some(self.url.names());
        info
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Session>> {
        self.is_durable.store(request.is_durable, SeqCst);
        self.allows_data_loss
            .store(request.allows_data_loss, SeqCst);
        self.url.parse().map(|_| {
            vec![Session {
                name: RandomState::new().hash_one(()),
                count: 0,
                path: None,
            }]
        })
    }

    fn resume(&self, splits: &mut Vec<Position<Session>>, request: SplitRequest) -> Result<()> {
        self.allows_data_loss
            .store(request.allows_data_loss, SeqCst);
        self.is_resumed.store(true, SeqCst);
        splits.iter_mut().for_each(|split| split.rest.count = 0);
        Ok(())
    }

    fn open(&self, session: Session) -> Result<Box<dyn Reader<T, Session>>> {
        let (address, codec, (sender, orders)) = (
            self.url.parse()?,
            Arc::clone(&self.codec),
            unbounded_channel(),
        );
        let (is_durable, is_resumed) = (self.is_durable.load(SeqCst), self.is_resumed.load(SeqCst));
        let forgets = self.info().forgets(is_durable);
        *lock(&self.orders) = Some(sender).filter(|_| !forgets);
        let allows_data_loss = self.allows_data_loss.load(SeqCst);
        fed::reader(session.clone(), forgets, async move |feeder| {
            let mut inbox = Inbox::<B, T> {
                address,
                codec,
                orders,
                forgets,
                allows_data_loss,
                session,
                hasty_at: B::HASTY_AT,
                at_server: 0,
                bytes: 0,
                unacknowledged: VecDeque::new(),
                early: VecDeque::new(),
            };
            if !forgets && !is_resumed {
                // The server keeps messages under the name, so a checkpoint must have that first.
                feeder.push(Item::WantsCheckpoint);
                feeder.wait(false, inbox.orders.recv()).await?;
            }
            let (mut connection, mut back_off) = (inbox.connect(is_resumed).await, None);
            loop {
                let error = match connection {
                    Ok(connection) => {
                        let (began, error) =
                            (Instant::now(), inbox.follow(connection, feeder).await);
                        back_off = Some(
                            back_off
                                .filter(|_| began.elapsed() < LASTING)
                                .unwrap_or_default(),
                        );
                        error
                    }
                    Err(error) => error,
                };
                let Some(back_off) = &mut back_off else {
                    return Err(error);
                };
                feeder.back_off(back_off, error).await?;
                connection = inbox.connect(true).await;
            }
        })
    }

    fn acknowledge(&self, sessions: &[Session]) -> Result<()> {
        let (done, wait) = std::sync::mpsc::channel();
        lock(&self.orders)
            .as_ref()
            .zip(sessions.first())
            .map(|(orders, session)| orders.send((session.count, done.clone())));
        drop(done);
        _ = wait.recv_timeout(ACKNOWLEDGING);
        Ok(())
    }

    /// The connection ends, so that the server can give what it has not had acknowledged to another job.
    fn close(&self) {
        lock(&self.orders).take();
    }
}

struct Inbox<B: Subscriber, T> {
    address: Address,
    codec: Arc<dyn Decode<T>>,
    orders: UnboundedReceiver<Order>,
    /// Whether each message is acknowledged at once.
    forgets: bool,
    allows_data_loss: bool,
    session: Session,
    /// So many messages that wait for their acknowledgement bring a checkpoint forward.
    hasty_at: usize,
    /// How many messages the server has said that it holds.
    at_server: u64,
    /// Those of the messages that have been pushed since the last flush for their size.
    bytes: usize,
    /// The tags of the last messages, on the current connection.
    unacknowledged: VecDeque<B::Tag>,
    /// What has come while acknowledgements were leaving.
    early: VecDeque<Result<Event<B::Tag>>>,
}

type Connection<B> = (B, Receiver<Result<Event<<B as Subscriber>::Tag>>>);

impl<B: Subscriber, T: 'static> Inbox<B, T> {
    async fn connect(&mut self, may_have_connected: bool) -> Result<Connection<B>> {
        self.unacknowledged.clear();
        self.early.clear();
        let (sender, events) = channel(if B::REREADING == Rereading::Never {
            256
        } else {
            usize::from(WINDOW) * 2
        });
        let history = History {
            name: (!self.forgets).then_some(self.session.name),
            may_have_connected,
            path: self.session.path.clone(),
            allows_data_loss: self.allows_data_loss,
        };
        let broker = self
            .address
            .in_time(B::subscribe(&self.address, history, sender))
            .await?;
        self.session.path = Some(self.address.path.as_str().into());
        Ok((broker, events))
    }

    /// A broker may send more than its window, and its connection would then wait for room and send nothing.
    async fn acknowledge(
        &mut self,
        (broker, events): &mut Connection<B>,
        count: u64,
    ) -> Result<()> {
        let due = self
            .unacknowledged
            .len()
            .saturating_sub(self.session.count.saturating_sub(count) as usize);
        if due == 0 {
            return Ok(());
        }
        let mut sent = pin!(
            self.address
                .in_time(broker.acknowledge(self.unacknowledged.drain(..due).collect()))
        );
        loop {
            tokio::select! {
                biased;
                sent = &mut sent => return sent,
                Some(event) = events.recv() => self.early.push_back(event),
            }
        }
    }

    /// How many events have come and are not yet taken.
    fn waiting(&self, (_, events): &Connection<B>) -> u64 {
        (events.len() + self.early.len()) as u64
    }

    /// Feeds the messages until that fails.
    async fn follow(
        &mut self,
        mut connection: Connection<B>,
        feeder: &mut Feeder<T, Session>,
    ) -> panewise_sdk::Error {
        feeder.push(Item::Place(self.session.clone()));
        let error = loop {
            if let Err(error) = self.step(&mut connection, feeder).await {
                break error;
            }
        };
        // The error was counted among what waited, and the rest of that goes with the connection.
        feeder.push(Item::Lag(self.at_server));
        if error.kind() == ErrorKind::OutputClosed {
            if connection.0.close() {
                feeder.wind_down();
                while self.step(&mut connection, feeder).await.is_ok() {}
            }
            while let Some((count, _done)) = self.orders.recv().await {
                _ = self.acknowledge(&mut connection, count).await;
            }
        }
        error
    }

    async fn step(
        &mut self,
        connection: &mut Connection<B>,
        feeder: &mut Feeder<T, Session>,
    ) -> Result<()> {
        if self.bytes > HEAVY {
            self.bytes = 0;
            feeder.flush().await?;
        }
        let is_due = self.unacknowledged.len()
            >= if connection.1.is_empty() {
                1
            } else {
                self.hasty_at
            };
        if self.forgets && is_due {
            // A stop gives what the reader has, and no more.
            feeder.flush().await?;
            self.acknowledge(connection, self.session.count).await?;
        }
        // The server may be holding more back, so silence does not mean that there is none.
        let is_held_up = !self.forgets && self.unacknowledged.len() >= self.hasty_at;
        let next = async {
            tokio::select! {
                biased;
                Some(order) = self.orders.recv() => Err(order),
                event = async { if self.early.is_empty() { connection.1.recv().await } else { self.early.pop_front() } } => Ok(event),
            }
        };
        match feeder.wait(!is_held_up, next).await? {
            Err((count, _done)) => {
                self.acknowledge(connection, count).await?;
                if self.unacknowledged.len() >= self.hasty_at {
                    feeder.push(Item::WantsCheckpoint);
                }
            }
            Ok(event) => match event
                .ok_or_else(|| self.address.unreachable("the connection has ended"))??
            {
                Event::Lag(lag) => {
                    self.at_server = lag;
                    feeder.push(Item::Lag(lag + self.waiting(connection)));
                }
                Event::Notice(notice) => {
                    feeder.push(Item::Notice(notice));
                    feeder.push(Item::Lag(self.at_server + self.waiting(connection)));
                }
                Event::Message {
                    topic,
                    payload,
                    tag,
                } => {
                    feeder.push(match self.codec.decode(&topic, &payload) {
                        Ok(record) => Item::Record(record),
                        Err(error) => {
                            let input = format!(
                                "message {} of this run, from `{topic}` at {}",
                                self.session.count + 1,
                                self.address.hosts
                            );
                            Item::Reject(
                                reject(error, input, &payload)
                                    .map_err(|error| error.into_refusal("refused_by_server"))?
                                    .into(),
                            )
                        }
                    });
                    self.bytes += payload.len();
                    self.count(tag, connection, feeder);
                }
                Event::Unwanted(tag) => self.count(tag, connection, feeder),
                Event::Window(window) => {
                    self.hasty_at = window.min(B::HASTY_AT);
                    if !self.forgets && self.unacknowledged.len() >= self.hasty_at {
                        feeder.push(Item::WantsCheckpoint);
                    }
                }
            },
        }
        Ok(())
    }

    /// Moves the position past a message.
    fn count(&mut self, tag: B::Tag, connection: &Connection<B>, feeder: &mut Feeder<T, Session>) {
        self.session.count += 1;
        self.unacknowledged.push_back(tag);
        let here = self.waiting(connection);
        if here == 0 || self.session.count.is_multiple_of(256) {
            feeder.push(Item::Lag(self.at_server + here));
        }
        feeder.push(Item::Place(self.session.clone()));
        if !self.forgets && self.unacknowledged.len() == self.hasty_at {
            feeder.push(Item::WantsCheckpoint);
        }
    }
}

impl<B, T> fmt::Debug for Subscription<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}
