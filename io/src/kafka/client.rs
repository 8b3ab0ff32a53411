//! Creates librdkafka's clients, collects their events, and queries the cluster's metadata.
//!
//! A *client* here is a librdkafka consumer, producer or admin client. An `Address` is a parsed
//! URL. `Error::failed` and `Address::unreachable` make transient errors, which may be retried.
//! `permanent_error` and `Error::refused` make errors that are never retried.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use panewise_sdk::{Error, Result};
use rdkafka::admin::AdminClient;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Offset, Statistics, TopicPartitionList};

use crate::service::{Address, REQUEST_TIMEOUT, UrlSyntax, client_name, lock, permanent_error};

/// The syntax of Kafka URLs. `options: None` allows any option.
pub(super) static KAFKA: UrlSyntax = UrlSyntax {
    schemes: &["kafka", "kafkas"],
    default_port: 9092,
    options: None,
};

/// The longest wait for a client to close. Closing can block for as long as the brokers are down.
const MAX_CLOSE_WAIT: Duration = Duration::from_secs(1);

/// A topic and the number of one of its partitions. Checkpoints store this as a pair.
pub(super) type TopicPartition = (String, i32);

/// The name and the value of a librdkafka setting.
pub(super) type Setting<'a> = (&'a str, &'a str);

/// An error in the connection to a broker.
pub(super) struct BrokerError {
    pub(super) reason: String,
    is_authentication: bool,
}

/// The events that a client has reported through its callbacks.
#[derive(Default)]
pub(super) struct ClientEvents {
    /// The latest error in the connection to a broker.
    pub(super) broker_error: Mutex<Option<BrokerError>>,
    /// The first delivery error that was not caused by the content of the records.
    pub(super) delivery_error: Mutex<Option<KafkaError>>,
    /// The error code for each record in a Kafka record batch that the cluster or the client
    /// rejected for its content. The map's key is the id that the sink attached to the record when
    /// sending it.
    pub(super) rejected: Mutex<HashMap<usize, Code>>,
    /// The last stable offset (up to which committed records can be read) of each partition whose
    /// broker is up, from the latest statistics.
    pub(super) stable_offsets: Mutex<Option<HashMap<TopicPartition, i64>>>,
}

impl ClientContext for ClientEvents {
    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown | Code::PartitionEOF) | None => {}
            Some(code) => {
                *lock(&self.broker_error) = Some(BrokerError {
                    reason: reason.into(),
                    is_authentication: code == Code::Authentication,
                });
            }
        }
    }

    fn stats(&self, statistics: Statistics) {
        let is_up = |id| {
            statistics
                .brokers
                .values()
                .any(|broker| broker.nodeid == id && broker.state == "UP")
        };
        let mut offsets = HashMap::new();
        for (name, topic) in &statistics.topics {
            for partition in topic.partitions.values() {
                if is_up(partition.broker) {
                    offsets.insert((name.clone(), partition.partition), partition.ls_offset);
                }
            }
        }
        *lock(&self.stable_offsets) = Some(offsets);
    }
}

impl ConsumerContext for ClientEvents {}

impl ClientEvents {
    /// Notes that the record with this id has not been delivered. An error that a record's content
    /// has caused goes to `rejected`, and any other to `delivery_error`.
    pub(super) fn add_delivery_failure(&self, record_id: usize, error: &KafkaError) {
        match error.rdkafka_error_code() {
            Some(
                code @ (Code::MessageSizeTooLarge
                | Code::MessageBatchTooLarge
                | Code::InvalidRecord
                | Code::InvalidDifferentRecord),
            ) => {
                lock(&self.rejected).insert(record_id, code);
            }
            _ => {
                lock(&self.delivery_error).get_or_insert_with(|| error.clone());
            }
        }
    }
}

impl ProducerContext for ClientEvents {
    /// The record's id.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, record_id: usize) {
        if let Err((error, _)) = result {
            self.add_delivery_failure(record_id, error);
        }
    }
}

/// A client that is dropped on another thread, so that closing it cannot keep the job from ending.
pub(super) struct DropInBackground<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DropInBackground<T> {
    pub(super) fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send + 'static> Deref for DropInBackground<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the client is taken only by `drop`")
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        run_with_time_limit(MAX_CLOSE_WAIT, move || drop(client));
    }
}

/// Runs `work` on another thread, and waits for it for at most `limit`. The work continues after
/// that.
pub(super) fn run_with_time_limit(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let (sender, receiver) = mpsc::channel::<()>();
    _ = crate::feed::spawn(move || {
        work();
        drop(sender);
    });
    _ = receiver.recv_timeout(limit);
}

/// Creates a client. The URL's options override the `defaults`, but not the `fixed` settings, on
/// which the delivery guarantees depend.
pub(super) fn create_client<C: FromClientConfigAndContext<ClientEvents>>(
    address: &Address,
    defaults: &[Setting<'_>],
    fixed: &[Setting<'_>],
) -> Result<C> {
    let uses_tls = address.scheme == "kafkas";
    let protocol = match &address.user {
        None if uses_tls => "ssl",
        None => "plaintext",
        Some(_) if uses_tls => "sasl_ssl",
        Some(_) => "sasl_plaintext",
    };
    let hosts = if address.hosts.is_empty() {
        "127.0.0.1"
    } else {
        &address.hosts
    };
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", hosts);
    config.set("security.protocol", protocol);
    config.set("client.id", client_name());
    config.set("reconnect.backoff.max.ms", "2000");
    if let Some(user) = &address.user {
        // `sasl.mechanisms` is an alias, which must not be contradicted by the default.
        let mechanism = address.option("sasl.mechanisms").unwrap_or("PLAIN");
        config.set("sasl.mechanism", mechanism);
        config.set("sasl.username", user);
        config.set("sasl.password", address.password.as_deref().unwrap_or(""));
    }
    for &(name, value) in defaults {
        config.set(name, value);
    }
    for (name, value) in &address.options {
        config.set(name, value);
    }
    for &(name, value) in fixed {
        config.set(name, value);
    }
    config
        .create_with_context(ClientEvents::default())
        .map_err(|error| {
            let cause = match error {
                // The full message includes the setting's value, which may be a secret.
                KafkaError::ClientConfig(_, cause, ..) => cause,
                other => other.to_string(),
            };
            Error::refused(
                "invalid_url",
                format_args!("the settings for {address} do not work: {cause}"),
            )
            .help("the URL's options are librdkafka's settings")
        })
}

/// Creates a client for creating and describing topics.
pub(super) fn create_admin_client(
    address: &Address,
) -> Result<DropInBackground<AdminClient<ClientEvents>>> {
    create_client(address, &[], &[]).map(DropInBackground::new)
}

/// Creates a consumer that never commits or resets offsets by itself. The URL's options do not
/// override the `fixed` settings.
pub(super) fn create_consumer(
    address: &Address,
    fixed: &[Setting<'_>],
) -> Result<BaseConsumer<ClientEvents>> {
    let group_id = client_name();
    let defaults = [
        ("group.id", group_id.as_str()),
        // The next three settings apply to each partition. They keep a partition with a full queue
        // from waiting long for a partition that has no new records.
        ("queued.max.messages.kbytes", "8192"),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "100"),
    ];
    let always_fixed = [
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("allow.auto.create.topics", "false"),
    ];
    create_client(address, &defaults, &[&always_fixed, fixed].concat())
}

/// A client for the cluster's metadata, offsets and commit markers, as opposed to the job's data. A
/// *commit marker* records how much of a sink's output has been written.
pub(super) struct Cluster {
    pub(super) address: Address,
    pub(super) client: DropInBackground<BaseConsumer<ClientEvents>>,
}

impl Cluster {
    pub(super) fn new(address: Address, fixed: &[Setting<'_>]) -> Result<Self> {
        let client = DropInBackground::new(create_consumer(&address, fixed)?);
        Ok(Self { address, client })
    }

    /// Handles the client's queued events, and takes the latest broker error.
    pub(super) fn take_broker_error(&self) -> Option<BrokerError> {
        // With a zero timeout, `poll` would return `None` at the first log event.
        while self.client.poll(Duration::from_millis(10)).is_some() {}
        lock(&self.client.context().broker_error).take()
    }

    /// Converts librdkafka's error for a request to a Panewise error. The latest broker error, if
    /// any, is given as the cause, because it says more.
    pub(super) fn request_error(&self, error: KafkaError) -> Error {
        match self.take_broker_error() {
            Some(BrokerError {
                reason,
                is_authentication: true,
            }) => permanent_error(format_args!("cannot log in to {}: {reason}", self.address))
                .help("check the user, the password and `sasl.mechanism`"),
            Some(BrokerError { reason, .. }) => self.address.unreachable(reason),
            None => self.address.unreachable(error),
        }
    }

    /// Returns the sorted partitions of one topic, or of all topics. A topic that does not exist
    /// has none.
    pub(super) fn partitions(&self, topic: Option<&str>) -> Result<Vec<TopicPartition>> {
        let metadata = self
            .client
            .fetch_metadata(topic, REQUEST_TIMEOUT)
            .map_err(|error| self.request_error(error))?;
        let mut partitions = Vec::new();
        for topic in metadata.topics() {
            match topic.error().map(Code::from) {
                None | Some(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable) => {}
                Some(code) => {
                    return Err(permanent_error(format_args!(
                        "cannot use the topic `{}` at {}: {code}",
                        topic.name(),
                        self.address.hosts
                    ))
                    .help("check its name, and the user's rights"));
                }
            }
            for partition in topic.partitions() {
                partitions.push((topic.name().into(), partition.id()));
            }
        }
        partitions.sort();
        Ok(partitions)
    }

    pub(super) fn has_topic(&self, topic: &str) -> Result<bool> {
        Ok(!self.partitions(Some(topic))?.is_empty())
    }

    /// Fails unless the topic exists.
    pub(super) fn require_topic(&self, topic: &str) -> Result<()> {
        if !self.has_topic(topic)? {
            let hosts = &self.address.hosts;
            return Err(
                permanent_error(format_args!("there is no topic `{topic}` at {hosts}"))
                    .help("check its name, or create it"),
            );
        }
        Ok(())
    }

    /// Looks up an offset in each partition, or `None` where there is no such offset. `wanted` is
    /// `Beginning`, `End`, or `Offset(time)` for the first record from that time in milliseconds.
    pub(super) fn offsets(
        &self,
        partitions: &[TopicPartition],
        wanted: Offset,
    ) -> Result<Vec<Option<i64>>> {
        let timeout = REQUEST_TIMEOUT * 2;
        let look_up = |request| -> KafkaResult<_> {
            let answer = self.client.offsets_for_times(request, timeout)?;
            for element in answer.elements() {
                element.error()?;
            }
            Ok(answer.to_topic_map())
        };
        let start = Instant::now();
        let request = offset_list(partitions.iter().map(|partition| (partition, wanted)))?;
        let found = loop {
            match look_up(request.clone()) {
                Ok(found) => break found,
                // The cluster has just listed these partitions, so the likely cause of an error is
                // the election of a partition's leader. Refresh the metadata and try again.
                Err(_) if start.elapsed() < timeout => {
                    std::thread::sleep(Duration::from_millis(200));
                    self.partitions(None)?;
                }
                Err(error) => return Err(self.request_error(error)),
            }
        };
        let offset_of = |partition| found.get(partition)?.to_raw().filter(|&offset| offset >= 0);
        Ok(partitions.iter().map(offset_of).collect())
    }
}

/// Builds librdkafka's list of partitions with an offset for each.
pub(super) fn offset_list<'a>(
    offsets: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, number), offset) in offsets {
        list.add_partition(topic, *number)
            .set_offset(offset)
            .map_err(permanent_error)?;
    }
    Ok(list)
}
