//! Turns elements into records.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::sink::{Sink, SinkInfo, Writer};
use panewise_sdk::transforms::Upsert;
use panewise_sdk::window::Interval;
use panewise_sdk::{Element, Error, Result};
use serde::Serialize;

use super::Header;
use super::client::KAFKA;
use super::producer::{Topics, put};
use crate::codec::{Encode, Json};
use crate::service::outbox::{Outbox, Unsent, publish_by_outbox};
use crate::service::{Url, persist};

/// librdkafka's default for `message.max.bytes`, and what it counts for a record besides its fields.
const LARGEST: usize = 1_000_000;
const OVERHEAD: usize = 64;

/// Appends a key or a value for a topic, and says whether there is one.
type Field<T> = Arc<dyn Fn(&str, &T, &mut Vec<u8>) -> Result<bool> + Send + Sync>;
type Part<T, P> = Option<Arc<dyn Fn(&T) -> P + Send + Sync>>;

/// Writes to the URL's topic, which must exist.
///
/// It is exactly once for consumers with `isolation.level=read_committed`, who see records when the checkpoint that covers them is
/// durable. That needs the topic `panewise-commits`, which it creates. Under `at-least-once` records leave at once.
#[must_use = "pass it to `write`"]
pub struct KafkaSink<T> {
    outbox: Outbox<Topics>,
    value: Field<T>,
    key: Option<Field<T>>,
    topic: Part<T, String>,
    headers: Part<T, Vec<Header>>,
}

impl<T: 'static> KafkaSink<T> {
    /// A record without a key for each element. For a changelog, call `with_panes()` before it.
    pub fn new(url: impl Into<String>, codec: impl Encode<T>) -> Self {
        Self::with(
            url,
            Arc::new(move |topic, element, bytes| codec.encode(topic, element, bytes).map(|()| true)),
            None,
        )
    }

    fn with(url: impl Into<String>, value: Field<T>, key: Option<Field<T>>) -> Self {
        let url = Url::new(url, &KAFKA);
        let id = Some(url.path()).filter(|topic| !topic.is_empty()).unwrap_or_else(crate::service::program);
        Self {
            outbox: Outbox::new(Topics { url, cluster: OnceLock::new() }, id),
            value,
            key,
            topic: None,
            headers: None,
        }
    }

    /// Gives each record a key, which decides its partition as it does for Java's clients.
    pub fn key<K>(self, codec: impl Encode<K>, key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        let key: Field<T> = Arc::new(move |topic, element, bytes| {
            codec.encode_key(topic, &key(element), bytes).map(|()| true)
        });
        Self { key: Some(key), ..self }
    }

    /// Sends each record to a topic of its own, which must exist.
    pub fn topic(self, topic: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        Self { topic: Some(Arc::new(topic)), ..self }
    }

    /// Gives each record headers.
    pub fn headers(self, headers: impl Fn(&T) -> Vec<Header> + Send + Sync + 'static) -> Self {
        Self { headers: Some(Arc::new(headers)), ..self }
    }

    /// Names its transactions and its marker, in place of the URL's topic. Jobs that write to one topic need different names.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.outbox.id = id.into();
        self
    }
}

impl<K: Serialize + 'static, V: 'static> KafkaSink<Upsert<K, V>> {
    /// A table, for a compacted topic: each row's value, or a tombstone when it is deleted. The record's key is the row's as JSON, or
    /// outside the global window `{"key": …, "window": …}`.
    pub fn upserts(url: impl Into<String>, codec: impl Encode<V>) -> Self {
        #[derive(Serialize)]
        struct Windowed<'a, K> {
            key: &'a K,
            window: Interval,
        }

        let value: Field<Upsert<K, V>> = Arc::new(move |topic, row, bytes| match row.delete {
            true => Ok(false),
            false => codec.encode(topic, &row.value, bytes).map(|()| true),
        });
        let key: Field<Upsert<K, V>> =
            Arc::new(|topic, &Upsert { ref key, window, .. }, bytes| match window == Interval::GLOBAL {
                true => Json.encode(topic, key, bytes).map(|()| true),
                false => Json.encode(topic, &Windowed { key, window }, bytes).map(|()| true),
            });
        Self::with(url, value, Some(key))
    }
}

publish_by_outbox!(KafkaSink);

impl<T: Element> Sink<T> for KafkaSink<T> {
    fn info(&self) -> SinkInfo {
        self.outbox.info("Kafka")
    }

    /// What the cluster would refuse is refused here, since a checkpoint that held it could never be committed.
    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let cluster = Arc::clone(self.outbox.destination.cluster()?);
        if cluster.address.path.is_empty() && self.topic.is_none() {
            return Err(Error::refused("invalid_url", "it has no topic to write to")
                .help("end the URL with /TOPIC, or call `topic`"));
        }
        let largest =
            cluster.address.option("message.max.bytes").and_then(|size| size.parse().ok()).unwrap_or(LARGEST);
        let (fields, topic, headers) =
            ([self.key.clone(), Some(self.value.clone())], self.topic.clone(), self.headers.clone());
        let (mut known, mut bytes, say) = (HashSet::new(), Vec::new(), attempt.say.clone());
        self.outbox.writer(attempt, move |batch: Batch<T>, unsent: &mut Unsent| {
            for element in &batch.values {
                let own = topic.as_ref().map(|topic| topic(element));
                if let Some(own) = own.as_ref().filter(|own| !known.contains(*own)) {
                    check_name(own)?;
                    persist(&*say, || cluster.require(own))?;
                    known.insert(own.clone());
                }
                let (topic, block) = (own.as_ref().unwrap_or(&cluster.address.path), &mut unsent.open);
                put(block, Some(topic.as_bytes()));
                let start = block.len();
                for field in &fields {
                    bytes.clear();
                    let exists = field.as_ref().map_or(Ok(false), |field| field(topic, element, &mut bytes))?;
                    put(block, exists.then_some(&bytes));
                }
                for (name, value) in headers.iter().flat_map(|headers| headers(element)) {
                    put(block, Some(name.as_bytes()));
                    put(block, value.as_deref());
                }
                put(block, None);
                let size = block.len() - start + OVERHEAD;
                if size > largest {
                    return Err(Error::failed(format_args!("a record for `{topic}` has about {size} bytes, and the limit is {largest}"))
                        .help("make it smaller, or raise message.max.bytes in the URL and max.message.bytes of the topic"));
                }
                unsent.cut(false);
            }
            Ok(())
        })
    }
}

fn check_name(topic: &str) -> Result<()> {
    if (1..250).contains(&topic.len())
        && topic.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
    {
        return Ok(());
    }
    Err(Error::failed(format_args!("{topic:?} cannot be the name of a topic"))
        .help("use up to 249 letters, digits, `.`, `_` and `-`"))
}

impl<T> fmt::Debug for KafkaSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSink").field("url", &self.outbox.destination.url).finish_non_exhaustive()
    }
}
