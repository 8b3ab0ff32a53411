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

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use panewise_sdk::source::Rereading;
use panewise_sdk::{Error, Result};
use rumqttc::v5::mqttbytes::v5::{
    ConnectReturnCode, DisconnectReasonCode, Filter, Packet, PubAckReason, Publish, RetainForwardRule,
    SubscribeReasonCode,
};
use rumqttc::v5::mqttbytes::{QoS, valid_filter, valid_topic};
use rumqttc::v5::{AsyncClient, ConnectionError, Event as Traffic, EventLoop, MqttOptions, StateError};
use rumqttc::{NetworkOptions, Outgoing, Transport};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;

use super::{Event, Events, Messages, Publication, Publisher, Subscriber, Subscription, WINDOW};
use crate::service::{Address, Dialect, program, refused};

/// The messages of a topic.
pub type MqttSource<T> = Subscription<Mqtt, T>;
/// Publishes with QoS 1.
pub type MqttSink<T> = Publication<Mqtt, T>;

static MQTT: Dialect =
    Dialect { schemes: &["mqtt", "mqtts"], port: 1883, options: Some(&["client_id", "ca", "cert", "key"]) };
/// The protocol's own limit. A broker silently drops what is over a client's.
const LARGEST: u32 = 268_435_455;

/// The protocol of [`MqttSource`] and [`MqttSink`].
#[derive(Debug)]
pub struct Mqtt {
    client: AsyncClient,
    /// One for each acknowledgement that has been sent, or that has come for a message.
    receipts: UnboundedReceiver<Result<()>>,
    _tasks: JoinSet<()>,
}

fn explain(address: &Address, error: ConnectionError) -> Error {
    use ConnectReturnCode::{
        BadUserNamePassword, Banned, NotAuthorized, RefusedProtocolVersion, UnsupportedProtocolVersion,
    };
    match error {
        ConnectionError::ConnectionRefused(code @ (BadUserNamePassword | NotAuthorized | Banned)) => {
            refused(format_args!("cannot log in to {address}: {code:?}"))
                .help("check the user and the password")
        }
        ConnectionError::ConnectionRefused(RefusedProtocolVersion | UnsupportedProtocolVersion) => {
            refused(format_args!("{address} does not speak MQTT 5")).help("use a broker that does")
        }
        ConnectionError::MqttState(StateError::ServerDisconnect {
            reason_code: DisconnectReasonCode::SessionTakenOver,
            ..
        }) => refused(format_args!("another client has taken over its session at {address}"))
            .help("give each job a `client_id` of its own, or none"),
        ConnectionError::MqttState(error @ StateError::OutgoingPacketTooLarge { .. }) => {
            refused(error).help("make the message smaller")
        }
        other => address.unreachable(other),
    }
}

impl Mqtt {
    /// Connects, under a `session` that outlives the connection or else under a random name, and says whether the broker knew it.
    async fn open(address: &Address, session: Option<String>) -> Result<(AsyncClient, EventLoop, bool)> {
        let (host, port) = address.endpoint_or(if address.scheme == "mqtts" { 8883 } else { 1883 });
        let once = || format!("{}-{:016x}", program(), RandomState::new().hash_one(()));
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let (mut options, mut network) =
            (MqttOptions::new(session.clone().unwrap_or_else(once), host, port), NetworkOptions::new());
        network.set_tcp_nodelay(true);
        options
            .set_clean_start(session.is_none())
            .set_session_expiry_interval(session.map(|_| u32::MAX))
            .set_manual_acks(true);
        options.set_receive_maximum(Some(WINDOW)).set_max_packet_size(Some(LARGEST));
        options.set_keep_alive(Duration::from_secs(30)).set_network_options(network);
        if let Some(user) = &address.user {
            options.set_credentials(user, address.password.clone().unwrap_or_default());
        }
        if address.scheme == "mqtts" {
            options.set_transport(Transport::tls_with_config(super::tls(address)?.into()));
        }
        let (client, mut traffic) = AsyncClient::new(options, usize::from(WINDOW) * 2);
        let first = traffic.poll().await.map_err(|error| explain(address, error))?;
        Ok((
            client,
            traffic,
            matches!(first, Traffic::Incoming(Packet::ConnAck(answer)) if answer.session_present),
        ))
    }

    /// Keeps a connection going until it fails. A new one is then made from nothing, so no acknowledgement can be on the wrong one.
    fn run(
        address: &Address,
        client: AsyncClient,
        mut traffic: EventLoop,
        events: Option<Events<Publish>>,
    ) -> Self {
        let (address, (receipt, receipts), mut tasks) =
            (address.clone(), unbounded_channel(), JoinSet::new());
        tasks.spawn(async move {
            let error = loop {
                match traffic.poll().await {
                    Ok(Traffic::Incoming(Packet::Publish(mut tag))) => {
                        let (topic, payload) = (
                            String::from_utf8_lossy(&tag.topic).into(),
                            std::mem::take(&mut tag.payload).into(),
                        );
                        let Some(events) = &events else { continue };
                        _ = events.send(Ok(Event::Message { topic, payload, tag })).await;
                    }
                    Ok(Traffic::Incoming(Packet::SubAck(answer)))
                        if answer.return_codes != [SubscribeReasonCode::Success(QoS::AtLeastOnce)] =>
                    {
                        let cause =
                            format!("cannot subscribe to {address} with QoS 1: {:?}", answer.return_codes);
                        break refused(cause).help("check the user's rights");
                    }
                    Ok(Traffic::Incoming(Packet::PubAck(answer))) => match answer.reason {
                        PubAckReason::Success | PubAckReason::NoMatchingSubscribers => {
                            _ = receipt.send(Ok(()))
                        }
                        PubAckReason::QuotaExceeded => break address.unreachable("its quota is exceeded"),
                        reason => {
                            break refused(format_args!("{address} refuses a message: {reason:?}"))
                                .help("check the user's rights");
                        }
                    },
                    Ok(Traffic::Outgoing(Outgoing::PubAck(_))) => _ = receipt.send(Ok(())),
                    Ok(_) => {}
                    Err(error) => break explain(&address, error),
                }
            };
            match events {
                Some(events) => _ = events.send(Err(error)).await,
                None => _ = receipt.send(Err(error)),
            }
        });
        Self { client, receipts, _tasks: tasks }
    }

    async fn await_receipts(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            self.receipts
                .recv()
                .await
                .ok_or_else(|| Error::failed("the connection to the MQTT broker has ended"))??;
        }
        Ok(())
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
        name: Option<u64>,
        has_history: bool,
        events: Events<Publish>,
    ) -> Result<Self> {
        if !valid_filter(&address.path) {
            return Err(Error::refused(
                "invalid_url",
                format_args!("`{}` is no topic to subscribe to", address.path),
            )
            .help("end the URL with /TOPIC, in which `+` stands for one level and a last `#` for any"));
        }
        let session = name.map(|name| {
            address.option("client_id").map_or(format!("panewise{:015x}", name >> 4), String::from)
        });
        let (client, traffic, is_known) = Self::open(address, session).await?;
        if has_history && !is_known {
            let notice =
                format!("{address} has no session for it, so what was published while it was away is lost");
            _ = events.send(Ok(Event::Notice(notice))).await;
        }
        let filter = Filter {
            retain_forward_rule: RetainForwardRule::OnNewSubscribe,
            ..Filter::new(&address.path, QoS::AtLeastOnce)
        };
        client.subscribe_many([filter]).await.map_err(|error| address.unreachable(error))?;
        Ok(Self::run(address, client, traffic, Some(events)))
    }

    async fn acknowledge(&mut self, mut tags: Vec<Publish>) -> Result<()> {
        tags.retain(|tag| tag.qos == QoS::AtLeastOnce);
        for tag in &tags {
            // If the connection has ended, the receipts say so.
            _ = self.client.ack(tag).await;
        }
        self.await_receipts(tags.len()).await
    }
}

impl Publisher for Mqtt {
    const DIALECT: &'static Dialect = &MQTT;

    async fn connect(address: &Address) -> Result<Self> {
        Self::open(address, None).await.map(|(client, traffic, _)| Self::run(address, client, traffic, None))
    }

    fn topic(address: &Address) -> &str {
        &address.path
    }

    async fn publish(&mut self, _: &Address, messages: &mut Messages) -> Result<()> {
        for (topic, payload) in &*messages {
            if topic.is_empty()
                || topic.len() > u16::MAX.into()
                || !valid_topic(topic)
                || topic.contains(char::is_control)
            {
                return Err(refused(format_args!("{topic:?} is no topic to publish to"))
                    .help("give one without `+`, `#` or control characters"));
            }
            _ = self.client.publish(topic, QoS::AtLeastOnce, false, payload.clone()).await;
        }
        self.await_receipts(messages.len()).await
    }
}
