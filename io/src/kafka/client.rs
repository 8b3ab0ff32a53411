//! Makes librdkafka's clients, and asks the cluster about its topics.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use panewise_sdk::{Error, Result};
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Offset, Statistics, TopicPartitionList};

use crate::service::{Address, Dialect, TIMEOUT, lock, program, refused};

pub(super) static KAFKA: Dialect = Dialect {
    schemes: &["kafka", "kafkas"],
    port: 9092,
    options: None,
};

/// How long closing a client is waited for. It can block for as long as its brokers are away.
const CLOSING: Duration = Duration::from_secs(1);

/// A topic and one of its partitions.
pub(super) type Place = (String, i32);

/// What a client has reported by the way.
#[derive(Default)]
pub(super) struct Reports {
    /// The last trouble with a broker, and whether that was about logging in.
    pub(super) trouble: Mutex<Option<(String, bool)>>,
    /// Why the first record that could not be delivered has failed, unless that was a fault of the records.
    pub(super) undelivered: Mutex<Option<KafkaError>>,
    /// The id of each record in a batch that was rejected for what it holds, with the reason.
    pub(super) rejected: Mutex<HashMap<usize, Code>>,
    /// For each partition whose broker is up, the offset up to which it can be read.
    pub(super) ends: Mutex<Option<HashMap<Place, i64>>>,
}

impl ClientContext for Reports {
    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown | Code::PartitionEOF) | None => {}
            Some(code) => {
                *lock(&self.trouble) = Some((reason.into(), code == Code::Authentication))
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
        let partitions = statistics.topics.iter().flat_map(|(name, topic)| {
            let served = topic
                .partitions
                .values()
                .filter(|partition| is_up(partition.broker));
            served.map(|partition| ((name.clone(), partition.partition), partition.ls_offset))
        });
        *lock(&self.ends) = Some(partitions.collect());
    }
}

impl ConsumerContext for Reports {}

impl Reports {
    /// Notes that the record with this id has not been delivered.
    pub(super) fn add_failure(&self, id: usize, error: &KafkaError) {
        match error.rdkafka_error_code() {
            Some(
                code @ (Code::MessageSizeTooLarge
                | Code::MessageBatchTooLarge
                | Code::InvalidRecord
                | Code::InvalidDifferentRecord),
            ) => {
                lock(&self.rejected).insert(id, code);
            }
            _ => {
                lock(&self.undelivered).get_or_insert_with(|| error.clone());
            }
        }
    }
}

impl ProducerContext for Reports {
    /// The record's id.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, id: usize) {
        if let Err((error, _)) = result {
            self.add_failure(id, error);
        }
    }
}

/// Something that is dropped on another thread, so that it cannot keep the job from ending.
pub(super) struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Detached<T> {
    pub(super) fn new(inner: T) -> Self {
        Self(Some(inner))
    }
}

impl<T: Send + 'static> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
            .as_ref()
            .expect("it is taken only when it is dropped")
    }
}

impl<T: Send + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let inner = self.0.take();
        within(CLOSING, move || drop(inner));
    }
}

/// Does some work on another thread, and waits for it no longer than `limit`.
pub(super) fn within(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let (done, wait) = mpsc::channel::<()>();
    _ = crate::feed::spawn(move || {
        work();
        drop(done);
    });
    _ = wait.recv_timeout(limit);
}

/// A client with some `defaults`, then the URL's settings, and then the `fixed` ones, on which the guarantees rest.
pub(super) fn create<C: FromClientConfigAndContext<Reports>>(
    address: &Address,
    defaults: &[(&str, &str)],
    fixed: &[(&str, &str)],
) -> Result<C> {
    let protocol = match (address.user.is_some(), address.scheme == "kafkas") {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    let (mut config, name) = (ClientConfig::new(), program());
    let mut set = |name: &str, value: &str| _ = config.set(name, value);
    set(
        "bootstrap.servers",
        if address.hosts.is_empty() {
            "127.0.0.1"
        } else {
            &address.hosts
        },
    );
    set("security.protocol", protocol);
    set("client.id", &name);
    set("reconnect.backoff.max.ms", "2000");
    if let Some(user) = &address.user {
        set(
            "sasl.mechanism",
            address.option("sasl.mechanisms").unwrap_or("PLAIN"),
        );
        set("sasl.username", user);
        set("sasl.password", address.password.as_deref().unwrap_or(""));
    }
    defaults.iter().for_each(|(name, value)| set(name, value));
    address
        .options
        .iter()
        .for_each(|(name, value)| set(name, value));
    fixed.iter().for_each(|(name, value)| set(name, value));
    config
        .create_with_context(Reports::default())
        .map_err(|error| {
            let cause = match error {
                // Its own message has the value, which may be a secret.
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

pub(super) fn consumer(address: &Address, fixed: &[(&str, &str)]) -> Result<BaseConsumer<Reports>> {
    let defaults = [
        ("group.id", &*program()),
        // These three count for each partition, and a partition that is full must not wait long for one that is silent.
        ("queued.max.messages.kbytes", "8192"),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "100"),
    ];
    let always = [
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("allow.auto.create.topics", "false"),
    ];
    create(address, &defaults, &[&always, fixed].concat())
}

/// A client that reads no records.
pub(super) struct Cluster {
    pub(super) address: Address,
    pub(super) client: Detached<BaseConsumer<Reports>>,
}

impl Cluster {
    pub(super) fn new(address: Address, fixed: &[(&str, &str)]) -> Result<Self> {
        Ok(Self {
            client: Detached::new(consumer(&address, fixed)?),
            address,
        })
    }

    /// Takes what has been reported, which would otherwise pile up.
    pub(super) fn trouble(&self) -> Option<(String, bool)> {
        // Without a wait it would stop at the first line of the log.
        while self.client.poll(Duration::from_millis(10)).is_some() {}
        lock(&self.client.context().trouble).take()
    }

    pub(super) fn explain(&self, error: KafkaError) -> Error {
        match self.trouble() {
            Some((reason, true)) => {
                refused(format_args!("cannot log in to {}: {reason}", self.address))
                    .help("check the user, the password and `sasl.mechanism`")
            }
            Some((reason, false)) => self.address.unreachable(reason),
            None => self.address.unreachable(error),
        }
    }

    /// The partitions of a topic, or of all. There are none if it does not exist.
    pub(super) fn partitions(&self, topic: Option<&str>) -> Result<Vec<Place>> {
        let metadata = self
            .client
            .fetch_metadata(topic, TIMEOUT)
            .map_err(|error| self.explain(error))?;
        let mut places = Vec::new();
        for topic in metadata.topics() {
            match topic.error().map(Code::from) {
                None | Some(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable) => {}
                Some(code) => {
                    return Err(refused(format_args!(
                        "cannot use the topic `{}` at {}: {code}",
                        topic.name(),
                        self.address.hosts
                    ))
                    .help("check its name, and the user's rights"));
                }
            }
            places.extend(
                topic
                    .partitions()
                    .iter()
                    .map(|partition| (topic.name().into(), partition.id())),
            );
        }
        places.sort();
        Ok(places)
    }

    /// The same for a topic that must exist.
    pub(super) fn require(&self, topic: &str) -> Result<Vec<Place>> {
        Some(self.partitions(Some(topic))?)
            .filter(|places| !places.is_empty())
            .ok_or_else(|| {
                refused(format_args!(
                    "there is no topic `{topic}` at {}",
                    self.address.hosts
                ))
                .help("check its name, or create it")
            })
    }

    /// Each partition's first offset, its end, or the first from a time in milliseconds, if it has one.
    pub(super) fn offsets(&self, places: &[Place], wanted: Offset) -> Result<Vec<Option<i64>>> {
        let ask = |list| {
            let found = self.client.offsets_for_times(list, TIMEOUT * 2)?;
            found
                .elements()
                .iter()
                .try_for_each(|element| element.error())
                .map(|()| found.to_topic_map())
        };
        // The cluster has just named these partitions, so a fault is likely to be an election.
        let (began, list) = (
            Instant::now(),
            list(places.iter().map(|place| (place, wanted)))?,
        );
        let found = loop {
            match ask(list.clone()) {
                Err(_) if began.elapsed() < TIMEOUT * 2 => {
                    std::thread::sleep(Duration::from_millis(200));
                    self.partitions(None)?;
                }
                found => break found.map_err(|error| self.explain(error))?,
            }
        };
        Ok(places
            .iter()
            .map(|place| found.get(place)?.to_raw().filter(|&offset| offset >= 0))
            .collect())
    }
}

pub(super) fn list<'a>(
    offsets: impl IntoIterator<Item = (&'a Place, Offset)>,
) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in offsets {
        list.add_partition(topic, *partition)
            .set_offset(offset)
            .map_err(refused)?;
    }
    Ok(list)
}
