//! Servers that push messages and take them, without positions or transactions. A protocol is a small [`Subscriber`] and [`Publisher`], and
//! [`Subscription`] and [`Publication`] do the rest.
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

use crate::service::{Address, Dialect};
pub use publication::Publication;
pub use subscription::Subscription;

/// The most messages that wait for their acknowledgement.
const WINDOW: u16 = 8192;

/// What a connection has to tell.
#[allow(dead_code, reason = "each protocol uses some")]
pub enum Event<Tag> {
    Message {
        topic: String,
        payload: Vec<u8>,
        tag: Tag,
    },
    /// A message that is only to be acknowledged.
    Unwanted(Tag),
    /// The server sends no more than so many messages ahead of their acknowledgement.
    Window(usize),
    Lag(u64),
    Notice(String),
}

/// A connection's events. An error is its last.
pub type Events<Tag> = Sender<Result<Event<Tag>>>;

/// Each with its topic.
pub type Messages = Vec<(String, Vec<u8>)>;

/// A message that the server will never take.
pub struct Rejection {
    topic: String,
    payload: Vec<u8>,
    error: Error,
    /// Whether every message with this topic would be rejected.
    is_about_topic: bool,
}

/// What a new connection is told about the job's earlier ones.
#[allow(dead_code, reason = "each protocol uses some")]
pub struct History {
    /// The job's name at the server, if it has checkpoints.
    name: Option<u64>,
    /// Whether the job has been resumed, or has lost a connection.
    may_have_connected: bool,
    /// The path of the URL that it last subscribed with, if that is known.
    path: Option<Arc<str>>,
    allows_data_loss: bool,
}

/// One connection that receives. The trait is public in name only. Dropping it ends the connection.
pub trait Subscriber: Sized + 'static {
    const DIALECT: &'static Dialect;
    const REREADING: Rereading;
    /// So many messages that wait for their acknowledgement bring a checkpoint forward.
    const HASTY_AT: usize;
    /// What acknowledges a message on the connection that it came by.
    type Tag: 'static;

    fn subscribe(
        address: &Address,
        history: History,
        events: Events<Self::Tag>,
    ) -> impl Future<Output = Result<Self>>;

    /// Acknowledges the oldest messages.
    fn acknowledge(&mut self, tags: Vec<Self::Tag>) -> impl Future<Output = Result<()>>;

    /// For a protocol whose server cannot send again: passes on what has arrived, and then ends the events. It returns
    /// whether it does.
    fn close(&mut self) -> bool {
        false
    }
}

/// One connection that sends.
pub trait Publisher: Sized + Send + 'static {
    const DIALECT: &'static Dialect;
    /// Whether the server says that it has a message.
    const CONFIRMS: bool = true;

    fn connect(address: &Address) -> impl Future<Output = Result<Self>>;

    /// The topic of the messages that have none of their own.
    fn topic(address: &Address) -> &str;

    /// Returns when the server has taken or rejected them all. If it fails, it removes those that were rejected, and may remove
    /// those that were taken.
    fn publish(
        &mut self,
        address: &Address,
        messages: &mut Messages,
        rejected: &mut Vec<Rejection>,
    ) -> impl Future<Output = Result<()>>;
}

/// Trusts the system's authorities and the option `ca`, and shows the options `cert` and `key` if the server asks.
#[cfg(any(feature = "mqtt", feature = "tcp"))]
fn tls(address: &Address) -> Result<native_tls::TlsConnector> {
    let mut builder = native_tls::TlsConnector::builder();
    if let Some(pem) = address.file("ca")? {
        let authorities = native_tls::Certificate::stack_from_pem(&pem).map_err(unusable)?;
        authorities
            .into_iter()
            .for_each(|authority| _ = builder.add_root_certificate(authority));
    }
    identity(address)?.map(|identity| builder.identity(identity));
    builder.build().map_err(unusable)
}

#[cfg(any(feature = "mqtt", feature = "tcp"))]
fn identity(address: &Address) -> Result<Option<native_tls::Identity>> {
    let files = address.file("cert")?.zip(address.file("key")?);
    files
        .map(|(certificate, key)| {
            native_tls::Identity::from_pkcs8(&certificate, &key).map_err(unusable)
        })
        .transpose()
}

#[cfg(any(feature = "mqtt", feature = "tcp"))]
fn unusable(error: native_tls::Error) -> panewise_sdk::Error {
    panewise_sdk::Error::refused(
        "invalid_url",
        format_args!("its certificates cannot be used: {error}"),
    )
    .help("`ca` and `cert` are PEM files, and `key` is one in PKCS #8")
}
