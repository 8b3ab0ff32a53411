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

use std::time::Duration;

use futures::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::ShortString;
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{BasicProperties, Channel, Confirmation, Connection, DefaultConnectionBuilder, ExchangeKind};
use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, Result};
use tokio::task::JoinSet;

use super::{Event, Events, Messages, Publication, Publisher, Subscriber, Subscription, WINDOW};
use crate::service::{Address, Dialect, refused};

/// The messages of a queue. Its lag is the number that are ready there.
pub type AmqpSource<T> = Subscription<Amqp, T>;
/// Publishes persistent messages, and waits for their confirmation. One that no queue takes fails the job.
pub type AmqpSink<T> = Publication<Amqp, T>;

static AMQP: Dialect = Dialect {
    schemes: &["amqp", "amqps"],
    port: 5672,
    options: Some(&["queue", "exchange", "routing_key", "ca", "cert", "key"]),
};
const REVIEW: Duration = Duration::from_secs(2);
const PERSISTENT: u8 = 2;

/// The protocol of [`AmqpSource`] and [`AmqpSink`].
#[derive(Debug)]
pub struct Amqp {
    channel: Channel,
    tasks: JoinSet<()>,
    _connection: Connection,
}

fn explain(address: &Address, error: lapin::Error) -> Error {
    let cause = error.to_string();
    // A queue whose node is starting is reported as missing too.
    let is_starting = ["home node", "is stopped", "timeout"].iter().any(|sign| cause.contains(sign));
    match ["ACCESS_REFUSED", "NOT_ALLOWED", "NOT_FOUND", "PRECONDITION_FAILED"]
        .iter()
        .any(|code| cause.contains(code))
    {
        true if !is_starting => refused(format_args!("{address} says: {cause}"))
            .help("check the user, the password and the names in the URL"),
        _ => address.unreachable(cause),
    }
}

fn short(name: &str) -> Result<ShortString> {
    Some(name).filter(|name| name.len() < 256).map(ShortString::from).ok_or_else(|| {
        refused(format_args!("the name `{name:.40}…` is too long for AMQP")).help("use at most 255 bytes")
    })
}

impl Amqp {
    async fn open(address: &Address) -> Result<Self> {
        let (mut uri, is_secure, fault) =
            (AMQPUri::default(), address.scheme == "amqps", |error| explain(address, error));
        let (host, port) = address.endpoint_or(if is_secure { 5671 } else { 5672 });
        (uri.authority.host, uri.authority.port, uri.query.heartbeat) = (host.into(), port, Some(30));
        uri.scheme = if is_secure { AMQPScheme::AMQPS } else { AMQPScheme::AMQP };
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
            cert_chain: address.file("ca")?.map(|pem| String::from_utf8_lossy(&pem).into()),
        };
        let builder = DefaultConnectionBuilder::new().map_err(fault)?.with_uri(uri).with_tls_config(tls);
        let connection = builder.connect().await.map_err(fault)?;
        Ok(Self {
            channel: connection.create_channel().await.map_err(fault)?,
            tasks: JoinSet::new(),
            _connection: connection,
        })
    }
}

/// How many messages are ready in a queue, which must exist.
async fn length(channel: &Channel, queue: ShortString) -> lapin::Result<u64> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    Ok(channel.queue_declare(queue, options, Default::default()).await?.message_count().into())
}

impl Subscriber for Amqp {
    const DIALECT: &'static Dialect = &AMQP;
    const REREADING: Rereading = Rereading::Redelivery;
    /// Quorum queues allow at most 2,000.
    const HASTY_AT: usize = 1000;
    type Tag = u64;

    async fn subscribe(address: &Address, _: Option<u64>, _: bool, events: Events<u64>) -> Result<Self> {
        let lacking =
            || Error::refused("invalid_url", "it has no queue to read").help("end the URL with ?queue=NAME");
        let (queue, fault) =
            (short(address.option("queue").ok_or_else(lacking)?)?, |error| explain(address, error));
        let mut amqp = Self::open(address).await?;
        amqp.channel.basic_qos(WINDOW, Default::default()).await.map_err(fault)?;
        let consumer =
            amqp.channel.basic_consume(queue.clone(), "".into(), Default::default(), Default::default());
        let (mut consumer, channel, address) =
            (consumer.await.map_err(fault)?, amqp.channel.clone(), address.clone());
        let (lags, mut reviews) = (events.downgrade(), tokio::time::interval(REVIEW));
        amqp.tasks.spawn(async move {
            while let Some(delivery) = consumer.next().await {
                let message = delivery.map(|own| Event::Message {
                    topic: own.routing_key.to_string(),
                    payload: own.data,
                    tag: own.delivery_tag,
                });
                _ = events.send(message.map_err(|error| address.unreachable(error))).await;
            }
        });
        amqp.tasks.spawn(async move {
            while let (_, Ok(lag), Some(events)) =
                (reviews.tick().await, length(&channel, queue.clone()).await, lags.upgrade())
            {
                _ = events.send(Ok(Event::Lag(lag))).await;
            }
        });
        Ok(amqp)
    }

    async fn acknowledge(&mut self, tags: Vec<u64>) -> Result<()> {
        let Some(&last) = tags.last() else { return Ok(()) };
        self.channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(Error::failed)
    }
}

impl Publisher for Amqp {
    const DIALECT: &'static Dialect = &AMQP;

    async fn connect(address: &Address) -> Result<Self> {
        let (amqp, fault) = (Self::open(address).await?, |error| explain(address, error));
        if let Some(exchange) = address.option("exchange") {
            let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
            amqp.channel
                .exchange_declare(short(exchange)?, ExchangeKind::Direct, options, Default::default())
                .await
                .map_err(fault)?;
        } else if let Some(queue) = address.option("queue") {
            length(&amqp.channel, short(queue)?).await.map_err(fault)?;
        }
        amqp.channel.confirm_select(Default::default()).await.map_err(fault)?;
        Ok(amqp)
    }

    fn topic(address: &Address) -> &str {
        address.option("routing_key").or(address.option("queue")).unwrap_or("")
    }

    async fn publish(&mut self, address: &Address, messages: &mut Messages) -> Result<()> {
        let (exchange, fault) =
            (short(address.option("exchange").unwrap_or(""))?, |error| explain(address, error));
        let (options, properties) = (
            BasicPublishOptions { mandatory: true, immediate: false },
            BasicProperties::default().with_delivery_mode(PERSISTENT),
        );
        let mut confirmations = Vec::new();
        for (key, payload) in &*messages {
            let sent = self.channel.basic_publish(
                exchange.clone(),
                short(key)?,
                options,
                payload,
                properties.clone(),
            );
            confirmations.push(sent.await.map_err(fault)?);
        }
        let mut are_taken = Vec::new();
        for confirmation in confirmations {
            match confirmation.await.map_err(fault)? {
                Confirmation::Ack(None) => are_taken.push(true),
                // The server confirms a message that it has nowhere to put, after returning it.
                Confirmation::Ack(Some(returned)) => {
                    return Err(refused(format_args!(
                        "no queue at {address} takes the routing key `{}`",
                        returned.routing_key
                    ))
                    .help("bind a queue to it, or name one with ?queue=NAME"));
                }
                _ => are_taken.push(false),
            }
        }
        let mut are_taken = are_taken.into_iter();
        messages.retain(|_| are_taken.next() != Some(true));
        if messages.is_empty() {
            Ok(())
        } else {
            Err(Error::failed(format_args!("{address} has not taken some messages, as when a queue is full")))
        }
    }
}
