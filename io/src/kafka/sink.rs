//! Turns elements into records.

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
use super::producer::Topics;
use super::records::{put, records};
use super::rules::Rules;
use crate::codec::{Encode, Json};
use crate::rejects::Rejects;
use crate::service::outbox::{Outbox, Unsent, publish_by_outbox};
use crate::service::{Url, persist};

/// Appends a key or a value for a topic, and says whether there is one.
type Field<T> = Arc<dyn Fn(&str, &T, &mut Vec<u8>) -> Result<bool> + Send + Sync>;
/// Gives an element as text, if its codec can.
type Show<T> = Arc<dyn Fn(&T) -> Option<String> + Send + Sync>;
type Part<T, P> = Option<Arc<dyn Fn(&T) -> P + Send + Sync>>;

/// Writes to the URL's topic, which must exist.
///
/// It is exactly once for consumers with `isolation.level=read_committed`, who see records when the checkpoint that covers them is
/// durable. That needs the topic `panewise-commits`, which it creates. Under `at-least-once` records leave at once.
#[must_use = "pass it to `write`"]
pub struct KafkaSink<T> {
    outbox: Outbox<Topics>,
    value: Field<T>,
    show: Show<T>,
    key: Option<Field<T>>,
    topic: Part<T, String>,
    headers: Part<T, Vec<Header>>,
}

impl<T: 'static> KafkaSink<T> {
    /// A record without a key for each element. For a changelog, call `with_panes()` before it.
    pub fn new(url: impl Into<String>, codec: impl Encode<T>) -> Self {
        let codec = Arc::new(codec);
        let shower = Arc::clone(&codec);
        let value: Field<T> = Arc::new(move |topic, element, bytes| {
            codec.encode(topic, element, bytes).map(|()| true)
        });
        Self::with(
            url,
            value,
            Arc::new(move |element| shower.show(element)),
            None,
        )
    }

    fn with(url: impl Into<String>, value: Field<T>, show: Show<T>, key: Option<Field<T>>) -> Self {
        let url = Url::new(url, &KAFKA);
        let id = Some(url.path())
            .filter(|topic| !topic.is_empty())
            .unwrap_or_else(crate::service::program);
        Self {
            outbox: Outbox::new(
                Topics {
                    url,
                    cluster: OnceLock::new(),
                },
                id,
            ),
            value,
            show,
            key,
            topic: None,
            headers: None,
        }
    }

    /// Gives each record a key, which decides its partition as it does for Java's clients.
    pub fn key<K>(
        self,
        codec: impl Encode<K>,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Self {
        let key: Field<T> = Arc::new(move |topic, element, bytes| {
            codec.encode_key(topic, &key(element), bytes).map(|()| true)
        });
        Self {
            key: Some(key),
            ..self
        }
    }

    /// Sends each record to a topic of its own, which must exist.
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

        let codec = Arc::new(codec);
        let shower = Arc::clone(&codec);
        let show: Show<Upsert<K, V>> = Arc::new(move |row| {
            Some(format!(
                r#"{{"key":{},"value":{}}}"#,
                Json.show(&row.key)?,
                shower.show(&row.value)?
            ))
        });
        let value: Field<Upsert<K, V>> = Arc::new(move |topic, row, bytes| match row.delete {
            true => Ok(false),
            false => codec.encode(topic, &row.value, bytes).map(|()| true),
        });
        let key: Field<Upsert<K, V>> = Arc::new(
            |topic,
             &Upsert {
                 ref key, window, ..
             },
             bytes| match window == Interval::GLOBAL {
                true => Json.encode(topic, key, bytes).map(|()| true),
                false => Json
                    .encode(topic, &Windowed { key, window }, bytes)
                    .map(|()| true),
            },
        );
        Self::with(url, value, show, Some(key))
    }
}

publish_by_outbox!(KafkaSink);

impl<T: Element> Sink<T> for KafkaSink<T> {
    fn info(&self) -> SinkInfo {
        self.outbox
            .info("Kafka", self.outbox.destination.url.names())
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        let cluster = Arc::clone(self.outbox.destination.cluster()?);
        if cluster.address.path.is_empty() && self.topic.is_none() {
            return Err(Error::refused("invalid_url", "it has no topic to write to")
                .help("end the URL with /TOPIC, or call `topic`"));
        }
        let mut encoder = Encoder {
            cluster,
            fields: [self.key.clone(), Some(self.value.clone())],
            show: self.show.clone(),
            topic: self.topic.clone(),
            headers: self.headers.clone(),
            rules: HashMap::new(),
            field: Vec::new(),
            notify: attempt.notify.clone(),
        };
        self.outbox.writer(
            attempt,
            move |batch: Batch<T>, unsent: &mut Unsent, rejects: &mut Rejects| {
                // A topic that was missing may have been created since the last batch.
                encoder.rules.retain(|_, rules| rules.is_some());
                batch
                    .values
                    .iter()
                    .try_for_each(|element| encoder.write(element, unsent, rejects))
            },
        )
    }
}

/// One writer's way from elements to records.
struct Encoder<T> {
    cluster: Arc<Cluster>,
    /// The key and the value.
    fields: [Option<Field<T>>; 2],
    show: Show<T>,
    topic: Part<T, String>,
    headers: Part<T, Vec<Header>>,
    /// Those of each topic so far, or `None` if it does not exist.
    rules: HashMap<String, Option<Rules>>,
    /// A buffer for one field.
    field: Vec<u8>,
    notify: Notifier,
}

impl<T> Encoder<T> {
    fn write(&mut self, element: &T, unsent: &mut Unsent, rejects: &mut Rejects) -> Result<()> {
        let own = self.topic.as_ref().map(|topic| topic(element));
        let topic = own.as_ref().unwrap_or(&self.cluster.address.path);
        let rules = match self.rules.get(topic) {
            Some(rules) => *rules,
            None => *self.rules.entry(topic.clone()).or_insert(rules_of(
                &self.cluster,
                topic,
                &self.notify,
            )?),
        };
        let block = &mut unsent.open;
        let start = block.len();
        put(block, Some(topic.as_bytes()));
        for field in &self.fields {
            self.field.clear();
            match field
                .as_ref()
                .map_or(Ok(false), |field| field(topic, element, &mut self.field))
            {
                Ok(exists) => put(block, exists.then_some(&self.field)),
                Err(error) => {
                    block.truncate(start);
                    return rejects.add_unencoded(
                        format!("topic `{topic}`"),
                        (self.show)(element),
                        error,
                    );
                }
            }
        }
        for (name, value) in self.headers.iter().flat_map(|headers| headers(element)) {
            put(block, Some(name.as_bytes()));
            put(block, value.as_deref());
        }
        put(block, None);

        let Some(record) = records(&block[start..]).next() else {
            return Ok(());
        };
        if let Err(error) = rules.map_or_else(|| Err(no_topic(topic)), |rules| rules.check(&record))
        {
            // What is wrong with every record is a mistake in the job.
            if own.is_none() && rules.is_none_or(|rules| rules.is_compacted && record.key.is_none())
            {
                return Err(error
                    .context(format_args!("a record for `{topic}`"))
                    .into_refusal("refused_by_server"));
            }
            record.reject(&error, rejects)?;
            block.truncate(start);
        }
        unsent.cut(false);
        Ok(())
    }
}

/// A topic's rules, if it exists.
fn rules_of(cluster: &Cluster, topic: &str, notify: &Notifier) -> Result<Option<Rules>> {
    if !is_valid_name(topic) || persist(&**notify, || cluster.partitions(Some(topic)))?.is_empty() {
        return Ok(None);
    }
    Rules::of(&cluster.address, topic).map(Some)
}

fn is_valid_name(topic: &str) -> bool {
    (1..250).contains(&topic.len())
        && topic
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
}

fn no_topic(topic: &str) -> Error {
    if is_valid_name(topic) {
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
