//! MQTT 5, with at-least-once delivery.
//!
//! The URL is `mqtt://user:password@host:1883/topic`, or `mqtts://` for TLS with the options `ca`,
//! `cert` and `key`. A source's topic may have the wildcards `+` and `#`.
//!
//! If the job has checkpoints, the broker keeps the source's session under the option `client_id`,
//! or else under a random id that the checkpoints store. The session holds the subscription and the
//! unacknowledged messages while the job is not running. A message that was published with QoS 0
//! can be lost.
//!
//! ```no_run
//! use panewise::io::codec::{Json, WithTopic};
//! use panewise::io::mqtt::{MqttSink, MqttSource};
//! use panewise::prelude::*;
//!
//! # let pipeline = Pipeline::new();
//! pipeline
//!     .read(MqttSource::new("mqtt://localhost/rooms/+/celsius", WithTopic(Json)))
//!     .filter(|&(_, celsius): &(String, f64)| celsius > 40.0)
//!     .write(MqttSink::new("mqtt://localhost/alerts", Json));
//! ```

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, ErrorKind, Result};
use rumqttc::v5::mqttbytes::v5::{
    ConnAck, ConnectReturnCode, DisconnectReasonCode, Filter, Packet, PubAck, PubAckReason,
    Publish, RetainForwardRule, SubAck, SubscribeReasonCode,
};
use rumqttc::v5::mqttbytes::{self, QoS, valid_filter, valid_topic};
use rumqttc::v5::{
    AsyncClient, ConnectionError, Event as MqttEvent, EventLoop, MqttOptions, StateError,
};
use rumqttc::{NetworkOptions, Outgoing, Transport};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use super::{
    Event, EventSender, MAX_PREFETCH, Message, Publication, Publisher, Rejection, SessionHistory,
    Subscriber, Subscription, tls_connector,
};
use crate::service::{Address, UrlSyntax, client_name, permanent_error};

/// A source of the messages that match a topic filter.
pub type MqttSource<T> = Subscription<Mqtt, T>;
/// A sink that publishes messages with QoS 1.
pub type MqttSink<T> = Publication<Mqtt, T>;

/// The syntax of MQTT URLs.
static MQTT: UrlSyntax = UrlSyntax {
    schemes: &["mqtt", "mqtts"],
    default_port: 1883,
    options: Some(&["client_id", "ca", "cert", "key"]),
};
/// The default port for `mqtts://`.
const TLS_PORT: u16 = 8883;
/// The protocol's limit on a packet. The client accepts this much, because a broker silently drops
/// a message that is over the client's limit.
const MAX_PACKET_BYTES: u32 = 268_435_455;
/// The largest number of bytes in a message's packet in addition to its topic and its payload.
const PACKET_OVERHEAD: usize = 10;
/// MQTT's reason code "Packet too large".
const PACKET_TOO_LARGE: u8 = 0x95;
/// The advice for a message that is too large.
const TOO_LARGE_HELP: &str = "make it smaller, or raise the broker's limit";

/// The protocol of [`MqttSource`] and [`MqttSink`].
#[derive(Debug)]
pub struct Mqtt {
    client: AsyncClient,
    /// One item for each PUBACK packet that a source has sent or a sink has received.
    acks: UnboundedReceiver<Result<Ack>>,
    /// The number of messages that have been published on this connection.
    published_count: usize,
    /// The largest packet that the broker accepts.
    max_packet_bytes: usize,
    /// The [`ConnectionTask`], which is aborted when this struct is dropped.
    _task: JoinSet<()>,
}

/// A PUBACK packet, which acknowledges one message.
#[derive(Debug)]
struct Ack {
    /// For a sink, the number of messages that were published before this one. For a source, 0.
    message_number: usize,
    reason: PubAckReason,
}

/// Converts an error of `rumqttc` into a transient error, which is retried, or a permanent error,
/// which is not.
fn mqtt_error(address: &Address, error: ConnectionError) -> Error {
    use ConnectReturnCode::{
        BadUserNamePassword, Banned, NotAuthorized, RefusedProtocolVersion,
        UnsupportedProtocolVersion,
    };
    match error {
        ConnectionError::ConnectionRefused(
            code @ (BadUserNamePassword | NotAuthorized | Banned),
        ) => permanent_error(format_args!("cannot log in to {address}: {code:?}"))
            .help("check the user and the password"),
        ConnectionError::ConnectionRefused(RefusedProtocolVersion | UnsupportedProtocolVersion) => {
            permanent_error(format_args!("{address} does not speak MQTT 5"))
                .help("use a broker that does")
        }
        ConnectionError::MqttState(StateError::ServerDisconnect {
            reason_code: DisconnectReasonCode::SessionTakenOver,
            ..
        }) => permanent_error(format_args!(
            "another client has taken over the job's session at {address}"
        ))
        .help("give each job its own `client_id`, or none"),
        other => address.unreachable(other),
    }
}

/// Returns whether a topic filter matches a topic. `rumqttc`'s own function panics on some topics.
fn filter_matches(filter: &str, topic: &str) -> bool {
    // A shared subscription has the form `$share/GROUP/FILTER`.
    let shared = filter
        .strip_prefix("$share/")
        .and_then(|rest| rest.split_once('/'));
    let filter = shared.map_or(filter, |(_group, filter)| filter);
    let mut levels = topic.split('/');
    for pattern in filter.split('/') {
        if pattern == "#" {
            return true;
        }
        let is_match = levels
            .next()
            .is_some_and(|level| pattern == "+" || pattern == level);
        if !is_match {
            return false;
        }
    }
    levels.next().is_none()
}

/// A connection that the broker has accepted, and that nothing is polling yet.
struct NewConnection {
    client: AsyncClient,
    event_loop: EventLoop,
    /// The broker's answer to the CONNECT packet.
    conn_ack: ConnAck,
}

impl NewConnection {
    /// Connects. With a `session_id`, the broker keeps the session after the connection has ended.
    /// Without one, the session is temporary and has a random client id.
    async fn open(address: &Address, session_id: Option<String>) -> Result<Self> {
        let uses_tls = address.scheme == "mqtts";
        let (host, port) = if uses_tls {
            address.endpoint_or(TLS_PORT)
        } else {
            address.endpoint()
        };
        // `rumqttc` needs an IPv6 address in brackets.
        let host = if host.contains(':') {
            format!("[{host}]")
        } else {
            host.into()
        };
        // A persistent session gets the expiry interval `u32::MAX`, which in MQTT means never.
        let is_persistent = session_id.is_some();
        let client_id = session_id.unwrap_or_else(|| {
            format!("{}-{:016x}", client_name(), RandomState::new().hash_one(()))
        });
        let mut network = NetworkOptions::new();
        network.set_tcp_nodelay(true);
        let mut options = MqttOptions::new(client_id, host, port);
        options
            .set_clean_start(!is_persistent)
            .set_session_expiry_interval(is_persistent.then_some(u32::MAX))
            .set_manual_acks(true)
            .set_receive_maximum(Some(MAX_PREFETCH))
            .set_max_packet_size(Some(MAX_PACKET_BYTES))
            .set_keep_alive(Duration::from_secs(30))
            .set_network_options(network);
        if let Some(user) = &address.user {
            options.set_credentials(user, address.password.clone().unwrap_or_default());
        }
        if uses_tls {
            options.set_transport(Transport::tls_with_config(tls_connector(address)?.into()));
        }
        let (client, mut event_loop) = AsyncClient::new(options, usize::from(MAX_PREFETCH) * 2);
        let first_event = event_loop
            .poll()
            .await
            .map_err(|error| mqtt_error(address, error))?;
        let MqttEvent::Incoming(Packet::ConnAck(conn_ack)) = first_event else {
            return Err(address.unreachable("the server does not answer as an MQTT broker"));
        };
        Ok(Self {
            client,
            event_loop,
            conn_ack,
        })
    }

    /// Spawns the task that polls the connection. `source` is `None` for a sink.
    fn start(self, address: &Address, source: Option<SourceState>) -> Mqtt {
        let (ack_sender, acks) = unbounded_channel();
        let connection_task = ConnectionTask {
            address: address.clone(),
            source,
            acks: ack_sender,
            unacknowledged: HashMap::new(),
            published_count: 0,
        };
        let mut task = JoinSet::new();
        task.spawn(connection_task.run(self.event_loop));
        let broker_limit = self
            .conn_ack
            .properties
            .and_then(|properties| properties.max_packet_size);
        Mqtt {
            client: self.client,
            acks,
            published_count: 0,
            max_packet_bytes: broker_limit.unwrap_or(MAX_PACKET_BYTES) as usize,
            _task: task,
        }
    }
}

/// The state that only a source's connection has.
struct SourceState {
    events: EventSender<Publish>,
    /// The job's previous topic filter, for which the session may still hold messages.
    old_filter: Option<Arc<str>>,
    /// The error to report if the broker no longer had the job's session. It is reported only once
    /// the new subscription is in place, so that the broker keeps messages for the next run.
    lost_session_error: Option<Error>,
}

/// The task that polls one connection until it fails.
///
/// `rumqttc` could reconnect by itself, but the task ends instead, so that an acknowledgement can
/// never be sent on a different connection from its message.
struct ConnectionTask {
    address: Address,
    source: Option<SourceState>,
    /// The sender for [`Mqtt::acks`].
    acks: UnboundedSender<Result<Ack>>,
    /// The numbers of the published messages that wait for a PUBACK, by packet id, oldest first.
    unacknowledged: HashMap<u16, VecDeque<usize>>,
    /// The number of messages that have been sent to the broker.
    published_count: usize,
}

impl ConnectionTask {
    /// Handles the connection's events until there is an error, and then reports that error.
    async fn run(mut self, mut event_loop: EventLoop) {
        let error = loop {
            let result = match event_loop.poll().await {
                Ok(event) => self.handle_event(event).await,
                Err(error) => Err(self.connection_error(error)),
            };
            if let Err(error) = result {
                break error;
            }
        };
        match self.source {
            Some(source) => _ = source.events.send(Err(error)).await,
            None => _ = self.acks.send(Err(error)),
        }
    }

    async fn handle_event(&mut self, event: MqttEvent) -> Result<()> {
        match event {
            MqttEvent::Incoming(Packet::Publish(packet)) => self.handle_message(packet).await,
            MqttEvent::Incoming(Packet::SubAck(answer)) => self.handle_sub_ack(&answer)?,
            MqttEvent::Incoming(Packet::PubAck(answer)) => self.handle_pub_ack(&answer)?,
            MqttEvent::Outgoing(Outgoing::Publish(packet_id)) => {
                self.unacknowledged
                    .entry(packet_id)
                    .or_default()
                    .push_back(self.published_count);
                self.published_count += 1;
            }
            MqttEvent::Outgoing(Outgoing::PubAck(_)) => {
                _ = self.acks.send(Ok(Ack {
                    message_number: 0,
                    reason: PubAckReason::Success,
                }));
            }
            _ => {}
        }
        Ok(())
    }

    /// Passes a received message to the source. The packet, without its payload, is the tag. The
    /// source later acknowledges the message with that tag.
    async fn handle_message(&mut self, mut packet: Publish) {
        let Some(source) = &self.source else {
            return;
        };
        let topic = String::from_utf8_lossy(&packet.topic).into_owned();
        let payload = std::mem::take(&mut packet.payload).into();
        let matches_old_filter = source
            .old_filter
            .as_ref()
            .is_some_and(|filter| filter_matches(filter, &topic));
        let event = if matches_old_filter && !filter_matches(&self.address.path, &topic) {
            // The message is acknowledged without being emitted.
            Event::Skipped(packet)
        } else {
            Event::Message {
                message: Message { topic, payload },
                tag: packet,
            }
        };
        _ = source.events.send(Ok(event)).await;
    }

    /// Handles the broker's answer to the subscription.
    fn handle_sub_ack(&mut self, answer: &SubAck) -> Result<()> {
        if answer.return_codes != [SubscribeReasonCode::Success(QoS::AtLeastOnce)] {
            let cause = format!(
                "cannot subscribe to {} with QoS 1: {:?}",
                self.address, answer.return_codes
            );
            return Err(permanent_error(cause).help("check the user's rights"));
        }
        if let Some(source) = &mut self.source
            && let Some(error) = source.lost_session_error.take()
        {
            return Err(error);
        }
        Ok(())
    }

    /// Passes the broker's answer to a published message to the sink.
    fn handle_pub_ack(&mut self, answer: &PubAck) -> Result<()> {
        if answer.reason == PubAckReason::QuotaExceeded {
            return Err(self.address.unreachable("the broker's quota is exceeded"));
        }
        let waiting = self.unacknowledged.get_mut(&answer.pkid);
        if let Some(message_number) = waiting.and_then(VecDeque::pop_front) {
            _ = self.acks.send(Ok(Ack {
                message_number,
                reason: answer.reason,
            }));
        }
        Ok(())
    }

    /// Converts the error that has ended the connection. The result has the kind `BadRecord` if the
    /// broker has rejected a sink's message as too large.
    fn connection_error(&self, error: ConnectionError) -> Error {
        match error {
            // Mosquitto answers a message over its `message_size_limit` with this reason code. The
            // protocol does not allow that code in a PUBACK, so `rumqttc` cannot parse the packet.
            ConnectionError::MqttState(StateError::Deserialization(
                mqttbytes::Error::InvalidConnectReturnCode(PACKET_TOO_LARGE),
            )) if self.source.is_none() => {
                let cause = format!("{} refuses the message as too large", self.address);
                Error::new(ErrorKind::BadRecord, cause).help(TOO_LARGE_HELP)
            }
            other => mqtt_error(&self.address, other),
        }
    }
}

impl Mqtt {
    async fn next_ack(&mut self) -> Result<Ack> {
        match self.acks.recv().await {
            Some(result) => result,
            None => Err(Error::failed("the connection to the MQTT broker has ended")),
        }
    }

    /// Moves the messages with an invalid topic, and those that are too large, to `rejected`.
    fn reject_invalid(
        &self,
        address: &Address,
        messages: &mut Vec<Message>,
        rejected: &mut Vec<Rejection>,
    ) {
        for message in std::mem::take(messages) {
            let topic = &message.topic;
            let size = topic.len() + message.payload.len() + PACKET_OVERHEAD;
            if topic.is_empty()
                || topic.len() > u16::MAX.into()
                || !valid_topic(topic)
                || topic.contains(char::is_control)
            {
                let error = permanent_error(format_args!("{topic:?} is no topic to publish to"))
                    .help("give a topic without `+`, `#` or control characters");
                rejected.push(Rejection::of_topic(message, error));
            } else if size > self.max_packet_bytes {
                let error = permanent_error(format_args!(
                    "the message has about {size} bytes, and {address} takes {}",
                    self.max_packet_bytes
                ))
                .help(TOO_LARGE_HELP);
                rejected.push(Rejection::of_payload(message, error));
            } else {
                messages.push(message);
            }
        }
    }

    /// Publishes the messages, and stores the broker's answer to each at its index in `answers`.
    /// After an error, the messages that have had no answer still have `None`.
    async fn send(
        &mut self,
        messages: &[Message],
        answers: &mut [Option<PubAckReason>],
    ) -> Result<()> {
        // The argument `false` below is MQTT's retain flag.
        for Message { topic, payload } in messages {
            // If the connection has ended, `next_ack` returns the reason.
            _ = self
                .client
                .publish(topic, QoS::AtLeastOnce, false, payload.clone())
                .await;
        }
        let first_number = self.published_count;
        self.published_count += messages.len();
        for _ in messages {
            let ack = self.next_ack().await?;
            answers[ack.message_number - first_number] = Some(ack.reason);
        }
        Ok(())
    }
}

impl Subscriber for Mqtt {
    const URL_SYNTAX: &'static UrlSyntax = &MQTT;
    /// The broker sends unacknowledged messages again.
    const REREADING: Rereading = Rereading::Redelivery;
    /// The number of unacknowledged messages at which the source asks for an early checkpoint,
    /// after which they can be acknowledged. It is low because some brokers allow only ten or
    /// twenty unacknowledged messages, whatever the client asks for.
    const CHECKPOINT_THRESHOLD: usize = 10;
    type Tag = Publish;

    /// Connects and subscribes. `history` describes the job's earlier connections: its `session_id`
    /// is set if the job has checkpoints, and its `previous_path` is the topic filter that the job
    /// last subscribed with.
    async fn subscribe(
        address: &Address,
        history: SessionHistory,
        events: EventSender<Publish>,
    ) -> Result<Self> {
        if !valid_filter(&address.path) {
            let cause = format!("`{}` is no topic to subscribe to", address.path);
            return Err(Error::refused("invalid_url", cause).help(
                "end the URL with /TOPIC, in which `+` stands for one level and a last `#` for any",
            ));
        }
        let session_id = history
            .session_id
            .map(|id| match address.option("client_id") {
                Some(client_id) => client_id.to_owned(),
                // Without its lowest four bits, the id has 15 digits. The client id then has 23
                // characters, which is the most that every broker must accept.
                None => format!("panewise{:015x}", id >> 4),
            });
        let connection = NewConnection::open(address, session_id).await?;
        let mut lost_session_error = None;
        if history.may_have_connected && !connection.conn_ack.session_present {
            let cause = format!(
                "the source has connected again, but {address} has no session for it, so what was \
                 published while the job was away is lost"
            );
            let had_session = history.session_id.is_some() && history.previous_path.is_some();
            if had_session && !history.allows_data_loss {
                lost_session_error = Some(Error::refused("input_changed", cause).help(
                    "make the broker keep its sessions, and run the job again; under \
                     --allow-data-loss the job goes on by itself",
                ));
            } else {
                _ = events.send(Ok(Event::Notice(cause))).await;
            }
        }
        let client = &connection.client;
        let old_filter = history.previous_path.filter(|path| **path != address.path);
        if let Some(old) = &old_filter {
            client
                .unsubscribe(&**old)
                .await
                .map_err(|error| address.unreachable(error))?;
            let notice = format!(
                "the source has left `{old}`, and skips the messages that the broker has kept for that topic"
            );
            _ = events.send(Ok(Event::Notice(notice))).await;
        }
        // Retained messages are sent only for a new subscription, and not at each reconnection.
        let filter = Filter {
            retain_forward_rule: RetainForwardRule::OnNewSubscribe,
            ..Filter::new(&address.path, QoS::AtLeastOnce)
        };
        client
            .subscribe_many([filter])
            .await
            .map_err(|error| address.unreachable(error))?;
        let source = SourceState {
            events,
            old_filter,
            lost_session_error,
        };
        Ok(connection.start(address, Some(source)))
    }

    async fn acknowledge(&mut self, mut tags: Vec<Publish>) -> Result<()> {
        // A message with QoS 0 takes no acknowledgement.
        tags.retain(|tag| tag.qos == QoS::AtLeastOnce);
        for tag in &tags {
            // If the connection has ended, `next_ack` fails.
            _ = self.client.ack(tag).await;
        }
        for _ in &tags {
            self.next_ack().await?;
        }
        Ok(())
    }
}

impl Publisher for Mqtt {
    const URL_SYNTAX: &'static UrlSyntax = &MQTT;

    async fn connect(address: &Address) -> Result<Self> {
        let connection = NewConnection::open(address, None).await?;
        Ok(connection.start(address, None))
    }

    fn default_topic(address: &Address) -> &str {
        &address.path
    }

    /// Publishes the messages, and moves those that the broker will never accept to `rejected`.
    /// After an error, `messages` holds those to send again.
    async fn publish(
        &mut self,
        address: &Address,
        messages: &mut Vec<Message>,
        rejected: &mut Vec<Rejection>,
    ) -> Result<()> {
        self.reject_invalid(address, messages, rejected);
        let mut answers = vec![None; messages.len()];
        let result = self.send(messages, &mut answers).await;
        for (message, answer) in std::mem::take(messages).into_iter().zip(answers) {
            match answer {
                None => messages.push(message),
                Some(PubAckReason::Success | PubAckReason::NoMatchingSubscribers) => {}
                Some(reason) => {
                    let error = permanent_error(format_args!(
                        "{address} refuses the message: {reason:?}"
                    ))
                    .help(
                        "check the user's rights, and the broker's limit on the size of a message",
                    );
                    // This says that every message with the same topic would be rejected too.
                    let is_about_topic = matches!(
                        reason,
                        PubAckReason::NotAuthorized | PubAckReason::TopicNameInvalid
                    );
                    rejected.push(Rejection {
                        message,
                        error,
                        is_about_topic,
                    });
                }
            }
        }
        let Err(error) = result else {
            return Ok(());
        };
        // `rumqttc` does not say which message was too large, but the largest one must be.
        if error.kind() == ErrorKind::BadRecord
            && let Some(largest) =
                (0..messages.len()).max_by_key(|&index| messages[index].payload.len())
        {
            rejected.push(Rejection::of_payload(messages.remove(largest), error));
            return Err(Error::failed(format_args!(
                "the connection to {address} has ended over a message that is too large"
            )));
        }
        Err(error)
    }
}
