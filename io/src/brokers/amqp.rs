//! AMQP 0-9-1, as RabbitMQ speaks it, at least once.
//!
//! The URL is `amqp://user:password@host:5672/vhost?queue=NAME`, or `amqps://` for TLS with the options `ca`, `cert` and `key`. A sink
//! may have the options `exchange` and `routing_key` in place of `queue`. Queues and exchanges must exist.
//!
//! ```no_run
//! use panewise::io::amqp::{AmqpSink, AmqpSource};
//! use panewise::io::codec::Utf8;
//! use panewise::prelude::*;
//!
//! # let pipeline = Pipeline::new();
//! let lines = pipeline.read(AmqpSource::new("amqp://app:secret@localhost?queue=logs", Utf8));
//! lines.filter(|line| line.contains("ERROR")).write(AmqpSink::new("amqp://app:secret@localhost?queue=errors", Utf8));
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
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
use tokio::task::JoinSet;

use super::{
    Event, Events, History, Messages, Publication, Publisher, Rejection, Subscriber, Subscription,
    WINDOW,
};
use crate::service::{Address, Dialect, refused, runtime};

/// The messages of a queue. Its lag is the number that are ready there.
pub type AmqpSource<T> = Subscription<Amqp, T>;
/// Publishes persistent messages, and waits for their confirmation. One that no queue takes is rejected.
pub type AmqpSink<T> = Publication<Amqp, T>;

static AMQP: Dialect = Dialect {
    schemes: &["amqp", "amqps"],
    port: 5672,
    options: Some(&["queue", "exchange", "routing_key", "ca", "cert", "key"]),
};
const REVIEW: Duration = Duration::from_secs(2);
const PERSISTENT: u8 = 2;
const REPLY_SUCCESS: u16 = 200;

/// The protocol of [`AmqpSource`] and [`AmqpSink`].
#[derive(Debug)]
pub struct Amqp {
    channel: Channel,
    tasks: JoinSet<()>,
    /// Is notified of each acknowledgement.
    acknowledged: Arc<Notify>,
    connection: Arc<Connection>,
}

/// The library keeps a connection open for ever if a request on it was given up, and the server its messages with it.
impl Drop for Amqp {
    fn drop(&mut self) {
        let connection = Arc::clone(&self.connection);
        if let Ok(runtime) = runtime() {
            runtime.spawn(async move { connection.close(REPLY_SUCCESS, "".into()).await });
        }
    }
}

fn explain(address: &Address, error: lapin::Error) -> Error {
    let cause = error.to_string();
    // A queue whose node is starting is reported as missing too.
    let is_starting = ["home node", "is stopped", "timeout"]
        .iter()
        .any(|sign| cause.contains(sign));
    match [
        "ACCESS_REFUSED",
        "NOT_ALLOWED",
        "NOT_FOUND",
        "PRECONDITION_FAILED",
    ]
    .iter()
    .any(|code| cause.contains(code))
    {
        true if !is_starting => refused(format_args!("{address} says: {cause}"))
            .help("check the user, the password and the names in the URL"),
        _ => address.unreachable(cause),
    }
}

fn short(name: &str) -> Result<ShortString> {
    Some(name)
        .filter(|name| name.len() < 256)
        .map(ShortString::from)
        .ok_or_else(|| {
            refused(format_args!("the name `{name:.40}…` is too long for AMQP"))
                .help("use at most 255 bytes")
        })
}

impl Amqp {
    async fn open(address: &Address) -> Result<Self> {
        let (mut uri, is_secure, fault) =
            (AMQPUri::default(), address.scheme == "amqps", |error| {
                explain(address, error)
            });
        let (host, port) = address.endpoint_or(if is_secure { 5671 } else { 5672 });
        (uri.authority.host, uri.authority.port, uri.query.heartbeat) =
            (host.into(), port, Some(30));
        uri.scheme = if is_secure {
            AMQPScheme::AMQPS
        } else {
            AMQPScheme::AMQP
        };
        if let Some(user) = &address.user {
            uri.authority.userinfo.username = user.clone();
            uri.authority.userinfo.password = address.password.clone().unwrap_or_default();
        }
        if !address.path.is_empty() {
            uri.vhost = address.path.clone();
        }
        let tls = OwnedTLSConfig {
            identity: address
                .file("cert")?
                .zip(address.file("key")?)
                .map(|(pem, key)| OwnedIdentity::PKCS8 { pem, key }),
            cert_chain: address
                .file("ca")?
                .map(|pem| String::from_utf8_lossy(&pem).into()),
        };
        let builder = DefaultConnectionBuilder::new()
            .map_err(fault)?
            .with_uri(uri)
            .with_tls_config(tls);
        let connection = builder.connect().await.map_err(fault)?;
        Ok(Self {
            channel: connection.create_channel().await.map_err(fault)?,
            tasks: JoinSet::new(),
            acknowledged: Arc::default(),
            connection: connection.into(),
        })
    }
}

/// How many messages are ready in a queue, which must exist.
async fn length(channel: &Channel, queue: ShortString) -> lapin::Result<u64> {
    let options = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    Ok(channel
        .queue_declare(queue, options, Default::default())
        .await?
        .message_count()
        .into())
}

/// How many messages to fetch ahead after this one.
///
/// A quorum queue counts a delivery for each message that a job has fetched when it fails, and drops a message after 20 of them.
/// So the more often a message has come, the fewer are put at risk beside it.
fn prefetch_after(delivery: &Delivery) -> u16 {
    let count = delivery
        .properties
        .headers()
        .as_ref()
        .and_then(|headers| headers.inner().get("x-delivery-count"));
    let count = match count {
        Some(&AMQPValue::LongLongInt(count)) => count,
        Some(&AMQPValue::LongInt(count)) => count.into(),
        _ => 0,
    };
    match count {
        ..=0 => WINDOW,
        1 => 256,
        2 => 16,
        _ => 1,
    }
}

fn event(delivery: Delivery) -> Event<u64> {
    Event::Message {
        topic: delivery.routing_key.to_string(),
        payload: delivery.data,
        tag: delivery.delivery_tag,
    }
}

/// Passes a queue's messages on, starting with `first`, and fits the prefetch to them.
async fn consume(
    channel: Channel,
    queue: ShortString,
    first: Option<Delivery>,
    acknowledged: &Notify,
    events: &Events<u64>,
) -> lapin::Result<()> {
    // An empty queue may yet get back what a run that has just died had fetched.
    let mut prefetch = first.as_ref().map_or(1, prefetch_after);
    let mut next_tag = 1;
    if let Some(first) = first {
        next_tag = first.delivery_tag + 1;
        _ = events.send(Ok(event(first))).await;
        if prefetch == 1 {
            _ = events.send(Ok(Event::Window(1))).await;
            acknowledged.notified().await;
        }
    }
    let start = async |prefetch: u16| {
        _ = events.send(Ok(Event::Window(prefetch.into()))).await;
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
    let mut consumer = start(prefetch).await?;
    // An acknowledgement covers all earlier tags, so the messages of two consumers are passed on in order of their tags.
    let mut by_tag = BTreeMap::new();
    while let Some(delivery) = consumer.next().await.transpose()? {
        let wanted = prefetch_after(&delivery);
        by_tag.insert(delivery.delivery_tag, delivery);
        if wanted > prefetch {
            // A new prefetch holds only for a new consumer. That starts first, since a queue may be deleted when it has none.
            prefetch = wanted;
            let mut old = std::mem::replace(&mut consumer, start(prefetch).await?);
            channel.basic_cancel(old.tag(), Default::default()).await?;
            while let Some(delivery) = old.next().await.transpose()? {
                by_tag.insert(delivery.delivery_tag, delivery);
            }
        }
        while let Some(delivery) = by_tag.remove(&next_tag) {
            next_tag += 1;
            _ = events.send(Ok(event(delivery))).await;
        }
    }
    Ok(())
}

impl Subscriber for Amqp {
    const DIALECT: &'static Dialect = &AMQP;
    const REREADING: Rereading = Rereading::Redelivery;
    /// Quorum queues allow at most 2,000.
    const HASTY_AT: usize = 1000;
    type Tag = u64;

    async fn subscribe(address: &Address, _: History, events: Events<u64>) -> Result<Self> {
        let lacking = || {
            Error::refused("invalid_url", "it has no queue to read")
                .help("end the URL with ?queue=NAME")
        };
        let (queue, fault) = (
            short(address.option("queue").ok_or_else(lacking)?)?,
            |error| explain(address, error),
        );
        let mut amqp = Self::open(address).await?;
        let first = match amqp
            .channel
            .basic_get(queue.clone(), Default::default())
            .await
        {
            Ok(first) => first.map(|message| message.delivery),
            // Of all kinds of queue, only a stream has no `basic.get`.
            Err(error) if error.to_string().contains("NOT_IMPLEMENTED") => {
                return Err(refused(format_args!(
                    "`{queue}` is a stream, from which the job would miss all that arrives while it is stopped"
                ))
                .help("bind a classic or a quorum queue to the same exchange, and read that"));
            }
            // A quorum queue with a single active consumer closes the channel instead.
            Err(error) if error.to_string().contains("RESOURCE_LOCKED") => {
                amqp.channel = amqp.connection.create_channel().await.map_err(fault)?;
                None
            }
            Err(error) => return Err(fault(error)),
        };
        let (channel, address) = (amqp.channel.clone(), address.clone());
        let (lags, mut reviews) = (events.downgrade(), tokio::time::interval(REVIEW));
        let (consuming, consumed, acknowledged) = (
            channel.clone(),
            queue.clone(),
            Arc::clone(&amqp.acknowledged),
        );
        amqp.tasks.spawn(async move {
            if let Err(error) = consume(consuming, consumed, first, &acknowledged, &events).await {
                _ = events.send(Err(explain(&address, error))).await;
            }
        });
        amqp.tasks.spawn(async move {
            while let (_, Ok(lag), Some(events)) = (
                reviews.tick().await,
                length(&channel, queue.clone()).await,
                lags.upgrade(),
            ) {
                _ = events.send(Ok(Event::Lag(lag))).await;
            }
        });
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
    const DIALECT: &'static Dialect = &AMQP;

    async fn connect(address: &Address) -> Result<Self> {
        let (amqp, fault) = (Self::open(address).await?, |error| explain(address, error));
        if let Some(exchange) = address.option("exchange") {
            let options = ExchangeDeclareOptions {
                passive: true,
                ..Default::default()
            };
            amqp.channel
                .exchange_declare(
                    short(exchange)?,
                    ExchangeKind::Direct,
                    options,
                    Default::default(),
                )
                .await
                .map_err(fault)?;
        } else if let Some(queue) = address.option("queue") {
            length(&amqp.channel, short(queue)?).await.map_err(fault)?;
        }
        amqp.channel
            .confirm_select(Default::default())
            .await
            .map_err(fault)?;
        Ok(amqp)
    }

    fn topic(address: &Address) -> &str {
        address
            .option("routing_key")
            .or(address.option("queue"))
            .unwrap_or("")
    }

    async fn publish(
        &mut self,
        address: &Address,
        messages: &mut Messages,
        rejected: &mut Vec<Rejection>,
    ) -> Result<()> {
        for (topic, payload) in std::mem::take(messages) {
            match short(&topic) {
                Ok(_) => messages.push((topic, payload)),
                Err(error) => rejected.push(Rejection {
                    topic,
                    payload,
                    error,
                    is_about_topic: true,
                }),
            }
        }
        let confirmations = match self
            .send(short(address.option("exchange").unwrap_or(""))?, messages)
            .await
        {
            Ok(confirmations) => confirmations,
            Err(error) => {
                let Some(limit) = size_limit(&error) else {
                    return Err(explain(address, error));
                };
                for (topic, payload) in
                    messages.extract_if(.., |(_, payload)| payload.len() > limit)
                {
                    let error = refused(format_args!(
                        "it has {} bytes, and {address} takes {limit}",
                        payload.len()
                    ))
                    .help("make it smaller, or raise the server's max_message_size");
                    rejected.push(Rejection {
                        topic,
                        payload,
                        error,
                        is_about_topic: false,
                    });
                }
                return Err(Error::failed(format_args!(
                    "{address} has closed the channel for a message that is too large"
                )));
            }
        };
        let mut are_confirmed = confirmations.iter().map(Confirmation::is_ack);
        messages.retain(|_| are_confirmed.next() != Some(true));
        // The server confirms a message that it has nowhere to put, after returning it.
        for returned in confirmations
            .into_iter()
            .filter_map(Confirmation::take_message)
        {
            let topic = returned.delivery.routing_key.to_string();
            let error = refused(format_args!(
                "no queue at {address} takes the routing key `{topic}`"
            ))
            .help("bind a queue to it, or name one with ?queue=NAME");
            rejected.push(Rejection {
                topic,
                payload: returned.delivery.data,
                error,
                is_about_topic: true,
            });
        }
        if messages.is_empty() {
            Ok(())
        } else {
            Err(Error::failed(format_args!(
                "{address} has not taken some messages, as when a queue is full"
            )))
        }
    }
}

impl Amqp {
    /// Publishes messages, and returns the server's answer to each.
    async fn send(
        &self,
        exchange: ShortString,
        messages: &Messages,
    ) -> lapin::Result<Vec<Confirmation>> {
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let mut pending = Vec::new();
        for (key, payload) in messages {
            let sent = self.channel.basic_publish(
                exchange.clone(),
                key.as_str().into(),
                options,
                payload,
                properties.clone(),
            );
            match sent.await {
                Ok(confirmation) => pending.push(confirmation),
                // The reason why the channel has been closed is with the messages that were waiting.
                Err(error) => return futures::future::try_join_all(pending).await.and(Err(error)),
            }
        }
        futures::future::try_join_all(pending).await
    }
}

/// The most bytes in a message, if the error is about one that has more.
fn size_limit(error: &lapin::Error) -> Option<usize> {
    let text = error.to_string();
    let (_, rest) = text
        .split_once("message size ")?
        .1
        .split_once("max size ")?;
    rest.split(|letter: char| !letter.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}
