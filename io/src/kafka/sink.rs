//! The Kafka sink, and the encoding of its elements into blocks of records. [`super::producer`]
//! sends the blocks.
//!
//! A *block* is about 1 MiB of encoded records. The `Outbox` stores the blocks in checkpoints, and
//! has them written once the checkpoint is durable. *Rejects* are the records that are set aside as
//! dead letters.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Notifier};
use panewise_sdk::sink::{Sink, SinkInfo, Writer};
use panewise_sdk::transforms::Upsert;
use panewise_sdk::window::Interval;
use panewise_sdk::{Element, Error, Result};
use serde::Serialize;

use super::Header;
use super::client::{Cluster, KAFKA};
use super::producer::KafkaDestination;
use super::records::{parse_records, write_field};
use super::topic_rules::TopicRules;
use crate::codec::{Encode, Json};
use crate::rejects::Rejects;
use crate::service::outbox::{BlockBuffer, Outbox, impl_publish_by_outbox};
use crate::service::{Url, client_name, retry};

/// A function that appends an element's key or value to a buffer, given the topic. It returns
/// `false` if the key or value is null.
type EncodeFn<T> = Arc<dyn Fn(&str, &T, &mut Vec<u8>) -> Result<bool> + Send + Sync>;
/// A function that computes something from an element.
type ElementFn<T, R> = Arc<dyn Fn(&T) -> R + Send + Sync>;

/// A sink that writes to the URL's topic, which must exist.
///
/// The output is exactly once for consumers with `isolation.level=read_committed`, which see a
/// record once the checkpoint that covers it is durable. Exactly once needs the topic
/// `panewise-commits`, which the sink creates and in which it records how much output has been
/// written. If the job's delivery guarantee is `at-least-once`, records are sent immediately.
#[must_use = "pass it to `write`"]
pub struct KafkaSink<T> {
    outbox: Outbox<KafkaDestination>,
    encode_value: EncodeFn<T>,
    encode_key: Option<EncodeFn<T>>,
    /// The function that formats an element for the sink's rejects, if the codec can do that.
    show: ElementFn<T, Option<String>>,
    topic: Option<ElementFn<T, String>>,
    headers: Option<ElementFn<T, Vec<Header>>>,
}

impl<T: 'static> KafkaSink<T> {
    /// Creates a sink that writes a record without a key for each element. To write a changelog,
    /// call `with_panes()` on the collection first. Every pane, and every retraction (the
    /// cancellation of an earlier pane), then becomes a record of its own.
    pub fn new(url: impl Into<String>, codec: impl Encode<T>) -> Self {
        let codec = Arc::new(codec);
        let show_codec = Arc::clone(&codec);
        let encode_value: EncodeFn<T> = Arc::new(move |topic, element, bytes| {
            codec.encode(topic, element, bytes)?;
            Ok(true)
        });
        let show: ElementFn<T, Option<String>> = Arc::new(move |element| show_codec.show(element));
        Self::with_encoders(url, None, encode_value, show)
    }

    fn with_encoders(
        url: impl Into<String>,
        encode_key: Option<EncodeFn<T>>,
        encode_value: EncodeFn<T>,
        show: ElementFn<T, Option<String>>,
    ) -> Self {
        let url = Url::new(url, &KAFKA);
        let topic = url.path();
        let id = if topic.is_empty() {
            client_name()
        } else {
            topic
        };
        let destination = KafkaDestination {
            url,
            cluster: OnceLock::new(),
        };
        Self {
            outbox: Outbox::new(destination, id),
            encode_value,
            encode_key,
            show,
            topic: None,
            headers: None,
        }
    }

    /// Gives each record a key. The key selects the same partition as it does in Java's clients.
    pub fn key<K>(
        self,
        codec: impl Encode<K>,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Self {
        let encode_key: EncodeFn<T> = Arc::new(move |topic, element, bytes| {
            codec.encode_key(topic, &key(element), bytes)?;
            Ok(true)
        });
        Self {
            encode_key: Some(encode_key),
            ..self
        }
    }

    /// Chooses the topic for each record. The topic must exist.
    pub fn topic(self, topic: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        Self {
            topic: Some(Arc::new(topic)),
            ..self
        }
    }

    /// Gives each record headers.
    pub fn headers(self, headers: impl Fn(&T) -> Vec<Header> + Send + Sync + 'static) -> Self {
        Self {
            headers: Some(Arc::new(headers)),
            ..self
        }
    }

    /// Sets the sink's id, which names its transactions and its entry in `panewise-commits`. The
    /// default is the URL's topic, or `panewise-PROGRAM` if the URL has no topic, where `PROGRAM`
    /// is the executable's name. Jobs that write to the same topic need different ids.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.outbox.id = id.into();
        self
    }
}

impl<K: Serialize + 'static, V: 'static> KafkaSink<Upsert<K, V>> {
    /// Creates a sink that keeps a table in a compacted topic. Each element is an `Upsert`, which
    /// sets or deletes the row of one key and window. The sink writes the row's value, or a
    /// tombstone when the row is deleted.
    ///
    /// The record's key is the row's key as JSON. Outside the global window, the record's key is
    /// `{"key": …, "window": …}`.
    pub fn upserts(url: impl Into<String>, codec: impl Encode<V>) -> Self {
        #[derive(Serialize)]
        struct WindowedKey<'a, K> {
            key: &'a K,
            window: Interval,
        }

        let codec = Arc::new(codec);
        let show_codec = Arc::clone(&codec);
        let show: ElementFn<Upsert<K, V>, Option<String>> = Arc::new(move |row| {
            let key = Json.show(&row.key)?;
            let value = show_codec.show(&row.value)?;
            Some(format!(r#"{{"key":{key},"value":{value}}}"#))
        });
        let encode_value: EncodeFn<Upsert<K, V>> = Arc::new(move |topic, row, bytes| {
            if row.delete {
                return Ok(false);
            }
            codec.encode(topic, &row.value, bytes)?;
            Ok(true)
        });
        let encode_key: EncodeFn<Upsert<K, V>> = Arc::new(|topic, row, bytes| {
            if row.window == Interval::GLOBAL {
                Json.encode(topic, &row.key, bytes)?;
            } else {
                Json.encode(
                    topic,
                    &WindowedKey {
                        key: &row.key,
                        window: row.window,
                    },
                    bytes,
                )?;
            }
            Ok(true)
        });
        Self::with_encoders(url, Some(encode_key), encode_value, show)
    }
}

// This implements `Publish`, the SDK's trait for committing output, by calling the outbox.
impl_publish_by_outbox!(KafkaSink);

impl<T: Element> Sink<T> for KafkaSink<T> {
    fn info(&self) -> SinkInfo {
        self.outbox
            .info("Kafka", self.outbox.destination.url.resource_name())
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let cluster = Arc::clone(self.outbox.destination.cluster()?);
        if cluster.address.path.is_empty() && self.topic.is_none() {
            return Err(
                Error::refused("invalid_url", "the sink has no topic to write to")
                    .help("end the URL with /TOPIC, or call `topic`"),
            );
        }
        let mut encoder = RecordEncoder {
            cluster,
            encode_key: self.encode_key.clone(),
            encode_value: self.encode_value.clone(),
            show: self.show.clone(),
            topic: self.topic.clone(),
            headers: self.headers.clone(),
            rules: HashMap::new(),
            scratch: Vec::new(),
            notify: attempt.notify.clone(),
        };
        let encode_batch =
            move |batch: Batch<T>, buffer: &mut BlockBuffer, rejects: &mut Rejects| {
                // A topic that was missing may have been created since the last batch.
                encoder.rules.retain(|_, rules| rules.is_some());
                for element in &batch.values {
                    encoder.write(element, buffer, rejects)?;
                }
                Ok(())
            };
        self.outbox.writer(attempt, encode_batch)
    }
}

/// One writer's encoder of elements into records. The functions are those of the [`KafkaSink`].
struct RecordEncoder<T> {
    /// The client that queries Kafka's metadata. Its `address.path` is the URL's topic.
    cluster: Arc<Cluster>,
    encode_key: Option<EncodeFn<T>>,
    encode_value: EncodeFn<T>,
    show: ElementFn<T, Option<String>>,
    topic: Option<ElementFn<T, String>>,
    headers: Option<ElementFn<T, Vec<Header>>>,
    /// The rules (the size limit, and whether keys are required) of each topic that has been used,
    /// or `None` if the topic does not exist.
    rules: HashMap<String, Option<TopicRules>>,
    /// A reusable buffer for one key or value.
    scratch: Vec<u8>,
    /// The function that shows a message to the person who runs the job.
    notify: Notifier,
}

impl<T> RecordEncoder<T> {
    /// Appends an element to the open block as a record, or adds it to the rejects.
    fn write(
        &mut self,
        element: &T,
        buffer: &mut BlockBuffer,
        rejects: &mut Rejects,
    ) -> Result<()> {
        let element_topic = self.topic.as_ref().map(|topic| topic(element));
        let topic = element_topic.as_ref().unwrap_or(&self.cluster.address.path);
        let rules = match self.rules.get(topic) {
            Some(&rules) => rules,
            None => {
                let rules = fetch_rules(&self.cluster, topic, &self.notify)?;
                self.rules.insert(topic.clone(), rules);
                rules
            }
        };
        let block = &mut buffer.open;
        let start = block.len();
        // A record is its topic, key, value and headers, and a null field that ends the headers.
        write_field(block, Some(topic.as_bytes()));
        for encode in [self.encode_key.as_ref(), Some(&self.encode_value)] {
            let Some(encode) = encode else {
                write_field(block, None);
                continue;
            };
            self.scratch.clear();
            match encode(topic, element, &mut self.scratch) {
                Ok(is_present) => write_field(block, is_present.then_some(&self.scratch)),
                Err(error) => {
                    block.truncate(start);
                    let record = (self.show)(element);
                    return rejects.add_unencoded(format!("topic `{topic}`"), record, error);
                }
            }
        }
        if let Some(headers) = &self.headers {
            for (name, value) in headers(element) {
                write_field(block, Some(name.as_bytes()));
                write_field(block, value.as_deref());
            }
        }
        write_field(block, None);

        let Some(record) = parse_records(&block[start..]).next() else {
            return Ok(());
        };
        let checked = match rules {
            Some(rules) => rules.check(&record),
            None => Err(missing_topic_error(topic)),
        };
        if let Err(error) = checked {
            // A problem that every record would have fails the job, instead of sending every record
            // to the rejects. `into_refusal` makes the error permanent, so that it is not retried.
            let affects_every_record = element_topic.is_none()
                && rules.is_none_or(|rules| rules.is_compacted && record.key.is_none());
            if affects_every_record {
                return Err(error
                    .context(format_args!("a record for `{topic}`"))
                    .into_refusal("refused_by_server"));
            }
            record.reject(&error, rejects)?;
            block.truncate(start);
        }
        buffer.close_block_if_full();
        Ok(())
    }
}

/// Returns a topic's rules, or `None` if the topic does not exist.
fn fetch_rules(cluster: &Cluster, topic: &str, notify: &Notifier) -> Result<Option<TopicRules>> {
    if !is_valid_topic_name(topic) || !retry(&**notify, || cluster.has_topic(topic))? {
        return Ok(None);
    }
    TopicRules::fetch(&cluster.address, topic).map(Some)
}

fn is_valid_topic_name(topic: &str) -> bool {
    (1..250).contains(&topic.len())
        && topic
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
}

fn missing_topic_error(topic: &str) -> Error {
    if is_valid_topic_name(topic) {
        return Error::failed(format_args!("there is no topic `{topic}`"))
            .help("check its name, or create it");
    }
    Error::failed(format_args!("{topic:?} cannot be the name of a topic"))
        .help("use up to 249 letters, digits, `.`, `_` and `-`")
}

impl<T> fmt::Debug for KafkaSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSink")
            .field("url", &self.outbox.destination.url)
            .finish_non_exhaustive()
    }
}
