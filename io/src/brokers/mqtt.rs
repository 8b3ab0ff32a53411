//! MQTT 5, at least once.
//!
//! The URL is `mqtt://user:password@host:1883/topic`, or `mqtts://` for TLS with the options `ca`, `cert` and `key`. A source's topic
//! may have the wildcards `+` and `#`. With checkpoints its session stays at the broker under the option `client_id`, or else under a
//! random name that the checkpoints keep. A message that was published with QoS 0 can be lost.
//!
//! ```no_run
//! use panewise::io::codec::{Json, WithTopic};
//! use panewise::io::mqtt::{MqttSink, MqttSource};
//! use panewise::prelude::*;
//!
//! # let pipeline = Pipeline::new();
//! let readings = pipeline.read(MqttSource::new("mqtt://localhost/rooms/+/celsius", WithTopic(Json)));
//! readings.filter(|&(_, celsius): &(String, f64)| celsius > 40.0).write(MqttSink::new("mqtt://localhost/alerts", Json));
//! ```

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, ErrorKind, Result};
use rumqttc::v5::mqttbytes::v5::{
    ConnAck, ConnectReturnCode, DisconnectReasonCode, Filter, Packet, PubAckReason, Publish,
    RetainForwardRule, SubscribeReasonCode,
};
use rumqttc::v5::mqttbytes::{self, QoS, valid_filter, valid_topic};
use rumqttc::v5::{
    AsyncClient, ConnectionError, Event as Traffic, EventLoop, MqttOptions, StateError,
};
use rumqttc::{NetworkOptions, Outgoing, Transport};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;

use super::{
    Event, Events, History, Messages, Publication, Publisher, Rejection, Subscriber, Subscription,
    WINDOW,
};
use crate::service::{Address, Dialect, program, refused};

/// The messages of a topic.
pub type MqttSource<T> = Subscription<Mqtt, T>;
/// Publishes with QoS 1.
pub type MqttSink<T> = Publication<Mqtt, T>;

static MQTT: Dialect = Dialect {
    schemes: &["mqtt", "mqtts"],
    port: 1883,
    options: Some(&["client_id", "ca", "cert", "key"]),
};
/// The protocol's own limit. A broker silently drops what is over a client's.
const LARGEST: u32 = 268_435_455;
/// The most bytes in a message's packet besides its topic and its payload.
const OVERHEAD: usize = 10;
const PACKET_TOO_LARGE: u8 = 0x95;

/// The protocol of [`MqttSource`] and [`MqttSink`].
#[derive(Debug)]
pub struct Mqtt {
    client: AsyncClient,
    /// One for each acknowledgement that has been sent, or that has come for a message.
    receipts: UnboundedReceiver<Result<Receipt>>,
    /// How many messages it has published.
    published: usize,
    /// The most bytes that the broker takes in a packet.
    largest: usize,
    _tasks: JoinSet<()>,
}

/// How many messages were published before the one that it is about, and the broker's answer.
type Receipt = (usize, PubAckReason);

fn explain(address: &Address, error: ConnectionError) -> Error {
    use ConnectReturnCode::{
        BadUserNamePassword, Banned, NotAuthorized, RefusedProtocolVersion,
        UnsupportedProtocolVersion,
    };
    match error {
        ConnectionError::ConnectionRefused(
            code @ (BadUserNamePassword | NotAuthorized | Banned),
        ) => refused(format_args!("cannot log in to {address}: {code:?}"))
            .help("check the user and the password"),
        ConnectionError::ConnectionRefused(RefusedProtocolVersion | UnsupportedProtocolVersion) => {
            refused(format_args!("{address} does not speak MQTT 5")).help("use a broker that does")
        }
        ConnectionError::MqttState(StateError::ServerDisconnect {
            reason_code: DisconnectReasonCode::SessionTakenOver,
            ..
        }) => refused(format_args!(
            "another client has taken over its session at {address}"
        ))
        .help("give each job a `client_id` of its own, or none"),
        other => address.unreachable(other),
    }
}

/// Whether a subscription's filter takes in a topic. The library's function for this panics at some topics.
fn matches(filter: &str, topic: &str) -> bool {
    let shared = filter
        .strip_prefix("$share/")
        .and_then(|rest| rest.split_once('/'));
    let mut levels = topic.split('/');
    for wanted in shared.map_or(filter, |(_, filter)| filter).split('/') {
        if wanted == "#" {
            return true;
        } else if levels
            .next()
            .is_none_or(|level| wanted != "+" && wanted != level)
        {
            return false;
        }
    }
    levels.next().is_none()
}

/// A source's side of a connection.
struct Receiving {
    events: Events<Publish>,
    /// The filter that the job had before, of which the session may still hold messages.
    old_filter: Option<Arc<str>>,
    /// The error to end with once the subscription stands, so that the broker keeps messages for the next run.
    loss: Option<Error>,
}

impl Mqtt {
    /// Connects, under a `session` that outlives the connection or else under a random name.
    async fn open(
        address: &Address,
        session: Option<String>,
    ) -> Result<(AsyncClient, EventLoop, ConnAck)> {
        let (host, port) = address.endpoint_or(if address.scheme == "mqtts" {
            8883
        } else {
            1883
        });
        let once = || format!("{}-{:016x}", program(), RandomState::new().hash_one(()));
        let host = if host.contains(':') {
            format!("[{host}]")
        } else {
            host.into()
        };
        let (mut options, mut network) = (
            MqttOptions::new(session.clone().unwrap_or_else(once), host, port),
            NetworkOptions::new(),
        );
        network.set_tcp_nodelay(true);
        options
            .set_clean_start(session.is_none())
            .set_session_expiry_interval(session.map(|_| u32::MAX))
            .set_manual_acks(true);
        options
            .set_receive_maximum(Some(WINDOW))
            .set_max_packet_size(Some(LARGEST));
        options
            .set_keep_alive(Duration::from_secs(30))
            .set_network_options(network);
        if let Some(user) = &address.user {
            options.set_credentials(user, address.password.clone().unwrap_or_default());
        }
        if address.scheme == "mqtts" {
            options.set_transport(Transport::tls_with_config(super::tls(address)?.into()));
        }
        let (client, mut traffic) = AsyncClient::new(options, usize::from(WINDOW) * 2);
        match traffic
            .poll()
            .await
            .map_err(|error| explain(address, error))?
        {
            Traffic::Incoming(Packet::ConnAck(answer)) => Ok((client, traffic, answer)),
            _ => Err(address.unreachable("it does not answer as a broker does")),
        }
    }

    /// Keeps a connection going until it fails. A new one is then made from nothing, so no acknowledgement can be on the wrong one.
    fn run(
        address: &Address,
        (client, mut traffic, answer): (AsyncClient, EventLoop, ConnAck),
        mut receiving: Option<Receiving>,
    ) -> Self {
        let (address, (receipt, receipts), mut tasks) =
            (address.clone(), unbounded_channel(), JoinSet::new());
        tasks.spawn(async move {
            // The number of each message that waits for its answer, by its packet's id.
            let (mut unanswered, mut published) = (HashMap::new(), 0);
            let error = loop {
                match traffic.poll().await {
                    Ok(Traffic::Incoming(Packet::Publish(mut tag))) => {
                        let Some(Receiving {
                            events, old_filter, ..
                        }) = &receiving
                        else {
                            continue;
                        };
                        let topic = String::from_utf8_lossy(&tag.topic).into_owned();
                        let payload = std::mem::take(&mut tag.payload).into();
                        let is_old = old_filter.as_ref().is_some_and(|old| matches(old, &topic));
                        let is_wanted = !is_old || matches(&address.path, &topic);
                        let event = if is_wanted {
                            Event::Message {
                                topic,
                                payload,
                                tag,
                            }
                        } else {
                            Event::Unwanted(tag)
                        };
                        _ = events.send(Ok(event)).await;
                    }
                    Ok(Traffic::Incoming(Packet::SubAck(answer)))
                        if answer.return_codes
                            != [SubscribeReasonCode::Success(QoS::AtLeastOnce)] =>
                    {
                        let cause = format!(
                            "cannot subscribe to {address} with QoS 1: {:?}",
                            answer.return_codes
                        );
                        break refused(cause).help("check the user's rights");
                    }
                    Ok(Traffic::Incoming(Packet::SubAck(_))) => {
                        if let Some(loss) = receiving
                            .as_mut()
                            .and_then(|receiving| receiving.loss.take())
                        {
                            break loss;
                        }
                    }
                    Ok(Traffic::Incoming(Packet::PubAck(answer)))
                        if answer.reason == PubAckReason::QuotaExceeded =>
                    {
                        break address.unreachable("its quota is exceeded");
                    }
                    Ok(Traffic::Outgoing(Outgoing::Publish(id))) => {
                        unanswered
                            .entry(id)
                            .or_insert_with(VecDeque::new)
                            .push_back(published);
                        published += 1;
                    }
                    Ok(Traffic::Incoming(Packet::PubAck(answer))) => {
                        if let Some(number) = unanswered
                            .get_mut(&answer.pkid)
                            .and_then(VecDeque::pop_front)
                        {
                            _ = receipt.send(Ok((number, answer.reason)));
                        }
                    }
                    Ok(Traffic::Outgoing(Outgoing::PubAck(_))) => {
                        _ = receipt.send(Ok((0, PubAckReason::Success)))
                    }
                    Ok(_) => {}
                    // Mosquitto gives this reason for a message over its `message_size_limit`, though the protocol has it for
                    // other packets only.
                    Err(ConnectionError::MqttState(StateError::Deserialization(
                        mqttbytes::Error::InvalidConnectReturnCode(PACKET_TOO_LARGE),
                    ))) if receiving.is_none() => {
                        let cause = format!("{address} refuses the message as too large");
                        break Error::new(ErrorKind::BadRecord, cause)
                            .help("make it smaller, or raise the broker's limit");
                    }
                    Err(error) => break explain(&address, error),
                }
            };
            match receiving {
                Some(Receiving { events, .. }) => _ = events.send(Err(error)).await,
                None => _ = receipt.send(Err(error)),
            }
        });
        let largest = answer
            .properties
            .and_then(|properties| properties.max_packet_size)
            .unwrap_or(LARGEST);
        Self {
            client,
            receipts,
            published: 0,
            largest: largest as usize,
            _tasks: tasks,
        }
    }

    async fn next_receipt(&mut self) -> Result<Receipt> {
        self.receipts
            .recv()
            .await
            .ok_or_else(|| Error::failed("the connection to the MQTT broker has ended"))?
    }
}

impl Subscriber for Mqtt {
    const DIALECT: &'static Dialect = &MQTT;
    const REREADING: Rereading = Rereading::Redelivery;
    /// Some brokers allow only ten or twenty, whatever the client asks for.
    const HASTY_AT: usize = 10;
    type Tag = Publish;

    async fn subscribe(
        address: &Address,
        history: History,
        events: Events<Publish>,
    ) -> Result<Self> {
        if !valid_filter(&address.path) {
            return Err(Error::refused(
                "invalid_url",
                format_args!("`{}` is no topic to subscribe to", address.path),
            )
            .help(
                "end the URL with /TOPIC, in which `+` stands for one level and a last `#` for any",
            ));
        }
        let session = history.name.map(|name| {
            address
                .option("client_id")
                .map_or(format!("panewise{:015x}", name >> 4), String::from)
        });
        let (client, traffic, answer) = Self::open(address, session).await?;
        let mut loss = None;
        if history.may_have_connected && !answer.session_present {
            let cause = format!(
                "{address} has no session for it, so what was published while it was away is lost"
            );
            if history.name.is_some() && history.path.is_some() && !history.allows_data_loss {
                loss = Some(Error::refused("input_changed", cause).help(
                    "make the broker keep its sessions, and run the job again; under --allow-data-loss it goes on by itself",
                ));
            } else {
                _ = events.send(Ok(Event::Notice(cause))).await;
            }
        }
        let old_filter = history.path.filter(|old| **old != address.path);
        if let Some(old) = &old_filter {
            client
                .unsubscribe(&**old)
                .await
                .map_err(|error| address.unreachable(error))?;
            _ = events
                .send(Ok(Event::Notice(format!(
                    "it has left `{old}`, and passes over what the broker has kept of that"
                ))))
                .await;
        }
        let filter = Filter {
            retain_forward_rule: RetainForwardRule::OnNewSubscribe,
            ..Filter::new(&address.path, QoS::AtLeastOnce)
        };
        client
            .subscribe_many([filter])
            .await
            .map_err(|error| address.unreachable(error))?;
        let receiving = Receiving {
            events,
            old_filter,
            loss,
        };
        Ok(Self::run(
            address,
            (client, traffic, answer),
            Some(receiving),
        ))
    }

    async fn acknowledge(&mut self, mut tags: Vec<Publish>) -> Result<()> {
        tags.retain(|tag| tag.qos == QoS::AtLeastOnce);
        for tag in &tags {
            // If the connection has ended, the receipts say so.
            _ = self.client.ack(tag).await;
        }
        for _ in &tags {
            self.next_receipt().await?;
        }
        Ok(())
    }
}

impl Publisher for Mqtt {
    const DIALECT: &'static Dialect = &MQTT;

    async fn connect(address: &Address) -> Result<Self> {
        Self::open(address, None)
            .await
            .map(|connection| Self::run(address, connection, None))
    }

    fn topic(address: &Address) -> &str {
        &address.path
    }

    async fn publish(
        &mut self,
        address: &Address,
        messages: &mut Messages,
        rejected: &mut Vec<Rejection>,
    ) -> Result<()> {
        for (topic, payload) in std::mem::take(messages) {
            let size = topic.len() + payload.len() + OVERHEAD;
            if topic.is_empty()
                || topic.len() > u16::MAX.into()
                || !valid_topic(&topic)
                || topic.contains(char::is_control)
            {
                let error = refused(format_args!("{topic:?} is no topic to publish to"))
                    .help("give one without `+`, `#` or control characters");
                rejected.push(Rejection {
                    topic,
                    payload,
                    error,
                    is_about_topic: true,
                });
            } else if size > self.largest {
                let error = refused(format_args!(
                    "it has about {size} bytes, and {address} takes {}",
                    self.largest
                ))
                .help("make it smaller, or raise the broker's limit");
                rejected.push(Rejection {
                    topic,
                    payload,
                    error,
                    is_about_topic: false,
                });
            } else {
                messages.push((topic, payload));
            }
        }
        for (topic, payload) in &*messages {
            // If the connection has ended, the receipts say so.
            _ = self
                .client
                .publish(topic, QoS::AtLeastOnce, false, payload.clone())
                .await;
        }
        let first = self.published;
        self.published += messages.len();
        let mut answers = vec![None; messages.len()];
        let mut outcome = Ok(());
        for _ in 0..messages.len() {
            match self.next_receipt().await {
                Ok((number, reason)) => answers[number - first] = Some(reason),
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
        }
        for ((topic, payload), answer) in std::mem::take(messages).into_iter().zip(answers) {
            match answer {
                None => messages.push((topic, payload)),
                Some(PubAckReason::Success | PubAckReason::NoMatchingSubscribers) => {}
                Some(reason) => {
                    let error = refused(format_args!("{address} refuses the message: {reason:?}"))
                        .help("check the user's rights, and the broker's limit on the size of a message");
                    let is_about_topic = matches!(
                        reason,
                        PubAckReason::NotAuthorized | PubAckReason::TopicNameInvalid
                    );
                    rejected.push(Rejection {
                        topic,
                        payload,
                        error,
                        is_about_topic,
                    });
                }
            }
        }
        let largest = (0..messages.len()).max_by_key(|&index| messages[index].1.len());
        match (outcome, largest) {
            // The library does not say which message was too large, but then the largest is.
            (Err(error), Some(index)) if error.kind() == ErrorKind::BadRecord => {
                let (topic, payload) = messages.remove(index);
                rejected.push(Rejection {
                    topic,
                    payload,
                    error,
                    is_about_topic: false,
                });
                Err(Error::failed(format_args!(
                    "the connection to {address} has ended over a message that is too large"
                )))
            }
            (outcome, _) => outcome,
        }
    }
}
