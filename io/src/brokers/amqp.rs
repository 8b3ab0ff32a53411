//! AMQP 0-9-1, as RabbitMQ implements it, with at-least-once delivery.
//!
//! The URL is `amqp://user:password@host:5672/vhost?queue=NAME`, or `amqps://` for TLS with the
//! options `ca`, `cert` and `key`. A sink may have the options `exchange` and `routing_key` in
//! place of `queue`. Queues and exchanges must exist.
//!
//! ```no_run
//! use panewise::io::amqp::{AmqpSink, AmqpSource};
//! use panewise::io::codec::Utf8;
//! use panewise::prelude::*;
//!
//! # let pipeline = Pipeline::new();
//! pipeline
//!     .read(AmqpSource::new("amqp://app:secret@localhost?queue=logs", Utf8))
//!     .filter(|line| line.contains("ERROR"))
//!     .write(AmqpSink::new("amqp://app:secret@localhost?queue=errors", Utf8));
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions,
};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, ShortString};
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, DefaultConnectionBuilder, ExchangeKind,
};
use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, Result};
use tokio::sync::Notify;
use tokio::sync::mpsc::WeakSender;
use tokio::task::JoinSet;

use super::{
    Event, EventSender, MAX_PREFETCH, Message, Publication, Publisher, Rejection, SessionHistory,
    Subscriber, Subscription,
};
use crate::service::{Address, UrlSyntax, permanent_error, runtime};

/// A source of the messages in a queue. Its lag is the number of messages that are ready there.
pub type AmqpSource<T> = Subscription<Amqp, T>;
/// A sink that publishes persistent messages, and waits for the broker to confirm them. A message
/// that is routed to no queue goes to the sink's rejects (dead letters). If the routing key comes
/// from the URL, and so is the same for all messages, the job fails instead.
pub type AmqpSink<T> = Publication<Amqp, T>;

/// The syntax of AMQP URLs.
static AMQP: UrlSyntax = UrlSyntax {
    schemes: &["amqp", "amqps"],
    default_port: 5672,
    options: Some(&["queue", "exchange", "routing_key", "ca", "cert", "key"]),
};
/// The default port for `amqps://`.
const TLS_PORT: u16 = 5671;
/// The interval at which a source asks for the length of its queue.
const LAG_INTERVAL: Duration = Duration::from_secs(2);
/// The delivery mode that makes the broker store a message on disk.
const PERSISTENT: u8 = 2;
/// The reply code for closing a connection normally.
const REPLY_SUCCESS: u16 = 200;

/// The protocol of [`AmqpSource`] and [`AmqpSink`].
#[derive(Debug)]
pub struct Amqp {
    channel: Channel,
    /// A source's tasks, which are aborted when this struct is dropped.
    tasks: JoinSet<()>,
    /// A signal that is given after each acknowledgement that a source sends. `consume` may wait
    /// for it.
    acknowledged: Arc<Notify>,
    connection: Arc<Connection>,
}

impl Drop for Amqp {
    /// Closes the connection. `lapin` would keep it open forever if a request on it was cancelled,
    /// and the broker would then not requeue the unacknowledged messages.
    fn drop(&mut self) {
        let connection = Arc::clone(&self.connection);
        if let Ok(runtime) = runtime() {
            runtime.spawn(async move { connection.close(REPLY_SUCCESS, "".into()).await });
        }
    }
}

/// Converts an error of `lapin` into a transient error, which is retried, or a permanent error,
/// which is not.
fn amqp_error(address: &Address, error: lapin::Error) -> Error {
    let cause = error.to_string();
    let mentions_any = |phrases: &[&str]| phrases.iter().any(|phrase| cause.contains(phrase));
    let is_denied = mentions_any(&[
        "ACCESS_REFUSED",
        "NOT_ALLOWED",
        "NOT_FOUND",
        "PRECONDITION_FAILED",
    ]);
    // A queue whose node is still starting is also reported as not found.
    let is_starting = mentions_any(&["home node", "is stopped", "timeout"]);
    if is_denied && !is_starting {
        permanent_error(format_args!("{address} says: {cause}"))
            .help("check the user, the password and the names in the URL")
    } else {
        address.unreachable(cause)
    }
}

/// Converts a name to AMQP's short string, and fails if the name has more than 255 bytes.
fn short_string(name: &str) -> Result<ShortString> {
    if name.len() > 255 {
        return Err(
            permanent_error(format_args!("the name `{name:.40}…` is too long for AMQP"))
                .help("use at most 255 bytes"),
        );
    }
    Ok(name.into())
}

/// Converts a URL to `lapin`'s form.
fn amqp_uri(address: &Address) -> AMQPUri {
    let mut uri = AMQPUri::default();
    let uses_tls = address.scheme == "amqps";
    uri.scheme = if uses_tls {
        AMQPScheme::AMQPS
    } else {
        AMQPScheme::AMQP
    };
    let (host, port) = if uses_tls {
        address.endpoint_or(TLS_PORT)
    } else {
        address.endpoint()
    };
    uri.authority.host = host.into();
    uri.authority.port = port;
    // The heartbeat interval is in seconds.
    uri.query.heartbeat = Some(30);
    if let Some(user) = &address.user {
        uri.authority.userinfo.username = user.clone();
        uri.authority.userinfo.password = address.password.clone().unwrap_or_default();
    }
    if !address.path.is_empty() {
        uri.vhost = address.path.clone();
    }
    uri
}

impl Amqp {
    /// Opens a connection with one channel.
    async fn open(address: &Address) -> Result<Self> {
        let certificate = address.read_file("cert")?;
        let key = address.read_file("key")?;
        let authorities = address.read_file("ca")?;
        let tls = OwnedTLSConfig {
            identity: certificate
                .zip(key)
                .map(|(pem, key)| OwnedIdentity::PKCS8 { pem, key }),
            cert_chain: authorities.map(|pem| String::from_utf8_lossy(&pem).into()),
        };
        let to_error = |error| amqp_error(address, error);
        let builder = DefaultConnectionBuilder::new()
            .map_err(to_error)?
            .with_uri(amqp_uri(address))
            .with_tls_config(tls);
        let connection = builder.connect().await.map_err(to_error)?;
        Ok(Self {
            channel: connection.create_channel().await.map_err(to_error)?,
            tasks: JoinSet::new(),
            acknowledged: Arc::default(),
            connection: connection.into(),
        })
    }

    /// Fetches a queue's first message without starting a consumer. That message's delivery count
    /// decides the first *prefetch limit*, which is the number of unacknowledged messages at which
    /// the broker stops sending.
    async fn get_first(
        &mut self,
        address: &Address,
        queue: &ShortString,
    ) -> Result<Option<Delivery>> {
        let to_error = |error| amqp_error(address, error);
        match self.channel.basic_get(queue.clone(), Default::default()).await {
            Ok(first) => Ok(first.map(|message| message.delivery)),
            // A RabbitMQ stream is the only kind of queue that has no `basic.get`.
            Err(error) if error.to_string().contains("NOT_IMPLEMENTED") => Err(permanent_error(format_args!(
                "`{queue}` is a stream, from which the job would miss all that arrives while it is stopped"
            ))
            .help("bind a classic or a quorum queue to the same exchange, and read that")),
            // A quorum queue with a single active consumer answers by closing the channel.
            Err(error) if error.to_string().contains("RESOURCE_LOCKED") => {
                self.channel = self.connection.create_channel().await.map_err(to_error)?;
                Ok(None)
            }
            Err(error) => Err(to_error(error)),
        }
    }

    /// Publishes messages, and returns the broker's answer to each.
    async fn send(
        &self,
        exchange: ShortString,
        messages: &[Message],
    ) -> lapin::Result<Vec<Confirmation>> {
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let mut confirmations = Vec::new();
        for message in messages {
            let sent = self.channel.basic_publish(
                exchange.clone(),
                message.topic.as_str().into(),
                options,
                &message.payload,
                properties.clone(),
            );
            match sent.await {
                Ok(confirmation) => confirmations.push(confirmation),
                Err(error) => {
                    // Only the pending confirmations say why the channel has been closed.
                    try_join_all(confirmations).await?;
                    return Err(error);
                }
            }
        }
        try_join_all(confirmations).await
    }
}

/// Returns the number of messages that are ready in a queue. Fails if the queue does not exist.
async fn queue_length(channel: &Channel, queue: ShortString) -> lapin::Result<u64> {
    let options = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    let queue = channel
        .queue_declare(queue, options, Default::default())
        .await?;
    Ok(queue.message_count().into())
}

/// Reports the queue's length periodically. The sender is weak, so that this task does not keep the
/// channel of events open after the consumer has ended.
async fn report_lag(channel: Channel, queue: ShortString, events: WeakSender<Result<Event<u64>>>) {
    let mut timer = tokio::time::interval(LAG_INTERVAL);
    loop {
        timer.tick().await;
        let Ok(lag) = queue_length(&channel, queue.clone()).await else {
            return;
        };
        let Some(events) = events.upgrade() else {
            return;
        };
        _ = events.send(Ok(Event::Lag(lag))).await;
    }
}

/// Returns the prefetch limit that is safe once `delivery` has arrived.
///
/// When a job fails, a quorum queue counts one delivery for each message that the job has fetched,
/// and it drops a message after 20 deliveries. So the more often a message has been delivered, the
/// fewer other messages are put at risk together with it.
fn prefetch_after(delivery: &Delivery) -> u16 {
    let headers = delivery.properties.headers().as_ref();
    let delivery_count = match headers.and_then(|headers| headers.inner().get("x-delivery-count")) {
        Some(&AMQPValue::LongLongInt(count)) => count,
        Some(&AMQPValue::LongInt(count)) => count.into(),
        _ => 0,
    };
    match delivery_count {
        ..=0 => MAX_PREFETCH,
        1 => 256,
        2 => 16,
        _ => 1,
    }
}

fn message_event(delivery: Delivery) -> Event<u64> {
    let message = Message {
        topic: delivery.routing_key.to_string(),
        payload: delivery.data,
    };
    Event::Message {
        message,
        tag: delivery.delivery_tag,
    }
}

/// Sends a queue's messages to `events`, starting with `first`, which `get_first` has fetched.
/// Raises the prefetch limit as soon as [`prefetch_after`] allows that.
async fn consume(
    channel: Channel,
    queue: ShortString,
    first: Option<Delivery>,
    acknowledged: &Notify,
    events: &EventSender<u64>,
) -> lapin::Result<()> {
    // An empty queue starts with a limit of 1, because the broker may yet requeue the messages that
    // an earlier run of the job had fetched just before it crashed.
    // `Event::Prefetch` reports each limit, so that the source asks for a checkpoint before the
    // broker stops sending.
    let mut prefetch = first.as_ref().map_or(1, prefetch_after);
    let mut next_tag = 1;
    if let Some(first) = first {
        next_tag = first.delivery_tag + 1;
        _ = events.send(Ok(message_event(first))).await;
        // The first message does not count against the consumer's limit, so with a limit of 1 the
        // consumer must wait for that message's acknowledgement.
        if prefetch == 1 {
            _ = events.send(Ok(Event::Prefetch(1))).await;
            acknowledged.notified().await;
        }
    }
    let start_consumer = async |prefetch: u16| {
        _ = events.send(Ok(Event::Prefetch(prefetch.into()))).await;
        channel.basic_qos(prefetch, Default::default()).await?;
        channel
            .basic_consume(
                queue.clone(),
                "".into(),
                Default::default(),
                Default::default(),
            )
            .await
    };
    let mut consumer = start_consumer(prefetch).await?;
    // An acknowledgement covers all earlier tags, so the messages of an old and a new consumer are
    // merged in the order of their tags.
    let mut by_tag = BTreeMap::new();
    while let Some(delivery) = consumer.next().await.transpose()? {
        let allowed_prefetch = prefetch_after(&delivery);
        by_tag.insert(delivery.delivery_tag, delivery);
        if allowed_prefetch > prefetch {
            // A new limit applies only to a new consumer. The new consumer starts before the old
            // one is cancelled, because a queue may be deleted when it has no consumer.
            prefetch = allowed_prefetch;
            let new_consumer = start_consumer(prefetch).await?;
            let mut old_consumer = std::mem::replace(&mut consumer, new_consumer);
            channel
                .basic_cancel(old_consumer.tag(), Default::default())
                .await?;
            while let Some(delivery) = old_consumer.next().await.transpose()? {
                by_tag.insert(delivery.delivery_tag, delivery);
            }
        }
        while let Some(delivery) = by_tag.remove(&next_tag) {
            next_tag += 1;
            _ = events.send(Ok(message_event(delivery))).await;
        }
    }
    Ok(())
}

impl Subscriber for Amqp {
    const URL_SYNTAX: &'static UrlSyntax = &AMQP;
    /// The broker sends unacknowledged messages again.
    const REREADING: Rereading = Rereading::Redelivery;
    /// The number of unacknowledged messages at which the source asks for an early checkpoint. It
    /// is half of the 2,000 that a quorum queue allows.
    const CHECKPOINT_THRESHOLD: usize = 1000;
    type Tag = u64;

    async fn subscribe(
        address: &Address,
        _: SessionHistory,
        events: EventSender<u64>,
    ) -> Result<Self> {
        let Some(queue) = address.option("queue") else {
            return Err(
                Error::refused("invalid_url", "the source has no queue to read")
                    .help("end the URL with ?queue=NAME"),
            );
        };
        let queue = short_string(queue)?;
        let mut amqp = Self::open(address).await?;
        let first = amqp.get_first(address, &queue).await?;
        let lag_task = report_lag(amqp.channel.clone(), queue.clone(), events.downgrade());
        let channel = amqp.channel.clone();
        let address = address.clone();
        let acknowledged = Arc::clone(&amqp.acknowledged);
        amqp.tasks.spawn(async move {
            if let Err(error) = consume(channel, queue, first, &acknowledged, &events).await {
                _ = events.send(Err(amqp_error(&address, error))).await;
            }
        });
        amqp.tasks.spawn(lag_task);
        Ok(amqp)
    }

    async fn acknowledge(&mut self, tags: Vec<u64>) -> Result<()> {
        let Some(&last) = tags.last() else {
            return Ok(());
        };
        self.channel
            .basic_ack(last, BasicAckOptions { multiple: true })
            .await
            .map_err(Error::failed)?;
        self.acknowledged.notify_one();
        Ok(())
    }
}

impl Publisher for Amqp {
    const URL_SYNTAX: &'static UrlSyntax = &AMQP;

    async fn connect(address: &Address) -> Result<Self> {
        let amqp = Self::open(address).await?;
        let to_error = |error| amqp_error(address, error);
        // A passive declaration only checks that the exchange or the queue exists.
        if let Some(exchange) = address.option("exchange") {
            let options = ExchangeDeclareOptions {
                passive: true,
                ..Default::default()
            };
            amqp.channel
                .exchange_declare(
                    short_string(exchange)?,
                    ExchangeKind::Direct,
                    options,
                    Default::default(),
                )
                .await
                .map_err(to_error)?;
        } else if let Some(queue) = address.option("queue") {
            queue_length(&amqp.channel, short_string(queue)?)
                .await
                .map_err(to_error)?;
        }
        amqp.channel
            .confirm_select(Default::default())
            .await
            .map_err(to_error)?;
        Ok(amqp)
    }

    fn default_topic(address: &Address) -> &str {
        address
            .option("routing_key")
            .or(address.option("queue"))
            .unwrap_or("")
    }

    /// Publishes the messages, each with its `topic` as the routing key. Moves those that the
    /// broker will never accept to `rejected`. After an error, `messages` holds those to send
    /// again.
    async fn publish(
        &mut self,
        address: &Address,
        messages: &mut Vec<Message>,
        rejected: &mut Vec<Rejection>,
    ) -> Result<()> {
        for message in std::mem::take(messages) {
            match short_string(&message.topic) {
                Ok(_) => messages.push(message),
                Err(error) => rejected.push(Rejection::of_topic(message, error)),
            }
        }
        let exchange = short_string(address.option("exchange").unwrap_or(""))?;
        let confirmations = match self.send(exchange, messages).await {
            Ok(confirmations) => confirmations,
            Err(error) => {
                let Some(limit) = size_limit(&error) else {
                    return Err(amqp_error(address, error));
                };
                // The broker has closed the channel. The oversized messages are rejected, and the
                // error below makes the caller send the others again on a new connection.
                for message in messages.extract_if(.., |message| message.payload.len() > limit) {
                    let size = message.payload.len();
                    let error = permanent_error(format_args!(
                        "the message has {size} bytes, and {address} takes {limit}"
                    ))
                    .help("make it smaller, or raise the server's max_message_size");
                    rejected.push(Rejection::of_payload(message, error));
                }
                return Err(Error::failed(format_args!(
                    "{address} has closed the channel for a message that is too large"
                )));
            }
        };
        for (message, confirmation) in std::mem::take(messages).into_iter().zip(confirmations) {
            if !confirmation.is_ack() {
                messages.push(message);
            }
            // The broker returns a message that it cannot route, and then confirms it anyway.
            if let Some(returned) = confirmation.take_message() {
                let topic = returned.delivery.routing_key.to_string();
                let error = permanent_error(format_args!(
                    "no queue at {address} takes the routing key `{topic}`"
                ))
                .help("bind a queue to it, or name one with ?queue=NAME");
                let message = Message {
                    topic,
                    payload: returned.delivery.data,
                };
                rejected.push(Rejection::of_topic(message, error));
            }
        }
        if !messages.is_empty() {
            return Err(Error::failed(format_args!(
                "{address} has not taken some messages, as when a queue is full"
            )));
        }
        Ok(())
    }
}

/// Returns the broker's limit on a message's size, if the error says that a message exceeds it.
/// Such an error reads "message size 300 is larger than configured max size 200".
fn size_limit(error: &lapin::Error) -> Option<usize> {
    let text = error.to_string();
    let (_, rest) = text.split_once("message size ")?;
    let (_, rest) = rest.split_once("max size ")?;
    let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next()?;
    digits.parse().ok()
}
