//! Connectors for message brokers and sockets: servers that push and accept messages, but have no
//! offsets or transactions.
//!
//! Each protocol implements the small traits [`Subscriber`] and [`Publisher`]. [`Subscription`] and
//! [`Publication`] turn those into a source and a sink.
//!
//! A *session* is the state that a broker keeps for a client between its connections, as in MQTT.
//! An `Address` is a parsed URL.
#![allow(unreachable_pub)]

#[cfg(feature = "amqp")]
pub mod amqp;
#[cfg(feature = "mqtt")]
pub mod mqtt;
mod publication;
mod subscription;
#[cfg(feature = "tcp")]
pub mod tcp;

use std::sync::Arc;

use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, Result};
use tokio::sync::mpsc::Sender;

use crate::service::{Address, UrlSyntax};
pub use publication::Publication;
pub use subscription::Subscription;

/// The largest number of unacknowledged messages that a source asks its broker for.
const MAX_PREFETCH: u16 = 8192;

/// An event from a subscriber's connection. A `Tag` is the handle with which the source later
/// acknowledges a message.
#[allow(dead_code, reason = "each protocol uses only some of the variants")]
pub enum Event<Tag> {
    /// A message to decode and emit.
    Message { message: Message, tag: Tag },
    /// A message that is acknowledged without being emitted, because it is left over from a topic
    /// that the job no longer reads.
    Skipped(Tag),
    /// The number of unacknowledged messages at which the broker now stops sending.
    Prefetch(usize),
    /// The number of messages that wait at the broker.
    Lag(u64),
    /// A notice for the person who operates the job.
    Notice(String),
}

/// The channel through which a connection reports its events. An error is the last event.
pub type EventSender<Tag> = Sender<Result<Event<Tag>>>;

/// An encoded message.
pub struct Message {
    /// The topic, the routing key, or the address of the TCP peer.
    topic: String,
    payload: Vec<u8>,
}

/// A message that the server will never accept.
pub struct Rejection {
    message: Message,
    error: Error,
    /// Whether every message with the same topic would be rejected.
    is_about_topic: bool,
}

impl Rejection {
    /// Creates a rejection that is caused by the message's content, such as its size.
    fn of_payload(message: Message, error: Error) -> Self {
        Self {
            message,
            error,
            is_about_topic: false,
        }
    }

    /// Creates a rejection that is caused by the message's topic.
    #[cfg(any(feature = "amqp", feature = "mqtt"))]
    fn of_topic(message: Message, error: Error) -> Self {
        Self {
            message,
            error,
            is_about_topic: true,
        }
    }
}

/// What a new connection needs to know about the job's earlier connections.
#[allow(dead_code, reason = "each protocol uses only some of the fields")]
pub struct SessionHistory {
    /// The random number that identifies the job at the broker, if the job has checkpoints.
    session_id: Option<u64>,
    /// Whether the job may have connected before, because it has been resumed from a checkpoint or
    /// has lost a connection.
    may_have_connected: bool,
    /// The path of the URL that the job last subscribed with (for MQTT, the topic filter), if that
    /// is known.
    previous_path: Option<Arc<str>>,
    /// Whether the job runs with `--allow-data-loss`, and so continues if the broker has lost the
    /// job's session.
    allows_data_loss: bool,
}

/// A connection that receives messages. Dropping the subscriber closes the connection.
///
/// The trait is `pub` only because [`Subscription`] names it. Other crates cannot implement it.
pub trait Subscriber: Sized + 'static {
    /// The URLs that the protocol accepts.
    const URL_SYNTAX: &'static UrlSyntax;
    /// Whether the server sends unacknowledged messages again (`Redelivery`) or not (`Never`).
    const REREADING: Rereading;
    /// The number of unacknowledged messages at which the source asks for an early checkpoint.
    /// Messages are acknowledged only after a checkpoint, and a broker stops sending when too many
    /// are unacknowledged.
    const CHECKPOINT_THRESHOLD: usize;
    /// The handle that acknowledges a message, which is valid only on the message's connection.
    type Tag: 'static;

    /// Connects, and starts passing messages to `events`.
    fn subscribe(
        address: &Address,
        history: SessionHistory,
        events: EventSender<Self::Tag>,
    ) -> impl Future<Output = Result<Self>>;

    /// Acknowledges the messages with these tags, which are the oldest unacknowledged ones.
    fn acknowledge(&mut self, tags: Vec<Self::Tag>) -> impl Future<Output = Result<()>>;

    /// Makes the connection pass on the messages that have arrived, and then close its channel of
    /// events. This is called when the job is stopped (to resume later) or drained (to finish for
    /// good). Returns `false` if the protocol does not support it. A protocol whose server cannot
    /// resend messages must support it.
    fn begin_drain(&mut self) -> bool {
        false
    }
}

/// A connection that sends messages.
pub trait Publisher: Sized + Send + 'static {
    /// The URLs that the protocol accepts.
    const URL_SYNTAX: &'static UrlSyntax;
    /// Whether the server confirms that it has received a message.
    const CONFIRMS: bool = true;

    /// Opens a connection.
    fn connect(address: &Address) -> impl Future<Output = Result<Self>>;

    /// Returns the topic that the URL names, which is used unless the sink chooses one per message.
    fn default_topic(address: &Address) -> &str;

    /// Sends the messages, and waits until the server has accepted or rejected each of them.
    ///
    /// Rejected messages are added to `rejected`. After an error, `messages` holds those that
    /// should be sent again: never a rejected one, but possibly one that the server has accepted.
    fn publish(
        &mut self,
        address: &Address,
        messages: &mut Vec<Message>,
        rejected: &mut Vec<Rejection>,
    ) -> impl Future<Output = Result<()>>;
}

/// Returns a TLS client that trusts the system's certificate authorities and those in the option
/// `ca`. If the server asks for a client certificate, the client presents the files that the URL's
/// options `cert` and `key` name.
#[cfg(any(feature = "mqtt", feature = "tcp"))]
fn tls_connector(address: &Address) -> Result<native_tls::TlsConnector> {
    let mut builder = native_tls::TlsConnector::builder();
    if let Some(pem) = address.read_file("ca")? {
        for authority in native_tls::Certificate::stack_from_pem(&pem).map_err(certificate_error)? {
            builder.add_root_certificate(authority);
        }
    }
    if let Some(identity) = tls_identity(address)? {
        builder.identity(identity);
    }
    builder.build().map_err(certificate_error)
}

/// Reads the certificate and the private key in the options `cert` and `key`, if both are given.
#[cfg(any(feature = "mqtt", feature = "tcp"))]
fn tls_identity(address: &Address) -> Result<Option<native_tls::Identity>> {
    let certificate = address.read_file("cert")?;
    let key = address.read_file("key")?;
    let Some((certificate, key)) = certificate.zip(key) else {
        return Ok(None);
    };
    native_tls::Identity::from_pkcs8(&certificate, &key)
        .map(Some)
        .map_err(certificate_error)
}

#[cfg(any(feature = "mqtt", feature = "tcp"))]
fn certificate_error(error: native_tls::Error) -> Error {
    Error::refused(
        "invalid_url",
        format_args!("the URL's certificates cannot be used: {error}"),
    )
    .help("`ca` and `cert` are PEM files, and `key` is a PEM file in PKCS #8")
}
