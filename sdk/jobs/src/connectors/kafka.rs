//! The source and the sink for `type: kafka` in a job file (a pipeline written in YAML).
//!
//! `typetag` registers each `Reader` and `Writer` under the name that a `read` or `write` step
//! gives as its `type`.

use panewise::Result;
use panewise::io::codec::{self, Encode};
use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
use panewise::prelude::*;
use serde::Deserialize;

use super::message_format::{MessageCodec, MessageFormat};
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::reading::Input;
use crate::record::{Decimals, Record};
use crate::rows::Rows;
use crate::steps::{Reader, Writer};

/// A position in a topic, which is written as `earliest`, `latest` or a time.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct TopicPosition(Bound);

impl TryFrom<String> for TopicPosition {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "earliest" => Ok(Self(Bound::Earliest)),
            "latest" => Ok(Self(Bound::Latest)),
            _ => match text.parse() {
                Ok(time) => Ok(Self(Bound::Time(time))),
                Err(_) => Err(format!("`{text}` is not `earliest`, `latest` or a time")),
            },
        }
    }
}

/// The options for reading from Kafka.
#[derive(Deserialize)]
struct KafkaInput {
    url: String,
    /// The way in which a message encodes a row, such as JSON or text.
    #[serde(default)]
    format: MessageFormat,
    /// A regular expression for the names of further topics to read.
    matching: Option<String>,
    /// The position at which reading starts.
    start: Option<TopicPosition>,
    /// The position at which reading ends. Without this option the input is unbounded.
    until: Option<TopicPosition>,
}

#[typetag::deserialize(name = "kafka")]
impl Reader for KafkaInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let mut source = KafkaSource::new(&self.url, self.format.codec());
        if let Some(pattern) = &self.matching {
            source = source.matching(pattern);
        }
        if let Some(TopicPosition(start)) = &self.start {
            source = source.start(start.clone());
        }
        if let Some(TopicPosition(end)) = &self.until {
            source = source.until(end.clone());
        }
        input.read(source)
    }
}

/// The options for writing to Kafka.
#[derive(Deserialize)]
struct KafkaOutput {
    url: String,
    #[serde(default)]
    format: MessageFormat,
    /// The expression (a formula over a row's fields) whose value, as text, is the key of each
    /// message.
    key: Option<Expression>,
    /// Whether to write the results of a `combine` step (an aggregation by key and window) as
    /// upserts: the message's key is the result's key and window, and a deleted result is a
    /// tombstone.
    #[serde(default)]
    upserts: bool,
    /// The name of the sink's transactions. Jobs that write to one topic need different names.
    id: Option<String>,
}

/// A record (a row that serializes as a map), with the key of its Kafka message.
#[derive(Clone)]
struct KeyedRecord {
    key: String,
    record: Record,
}

/// Encodes only the record, as the value of the message. `show` formats the record for a dead
/// letter.
impl Encode<KeyedRecord> for MessageCodec {
    fn encode(&self, topic: &str, keyed: &KeyedRecord, bytes: &mut Vec<u8>) -> Result<()> {
        self.encode(topic, &keyed.record, bytes)
    }

    fn show(&self, keyed: &KeyedRecord) -> Option<String> {
        self.show(&keyed.record)
    }
}

impl KafkaOutput {
    /// Returns `sink` with the option `id`, if that option is given.
    fn with_id<T: panewise::Element>(&self, sink: KafkaSink<T>) -> KafkaSink<T> {
        match &self.id {
            Some(id) => sink.id(id),
            None => sink,
        }
    }

    fn write_upserts(&self, rows: Rows) {
        // The names of the fields by which the `combine` grouped the rows.
        let key_names = rows.key_names.clone();
        // Whether the format takes decimal numbers as exact JSON numbers or as floats.
        let decimals = self.format.decimals();
        let upserts = rows.into_upserts().map(move |upsert| Upsert {
            // The sink always encodes an upsert's key as JSON.
            key: Record {
                row: upsert.value.key_fields(&key_names, &upsert.key),
                decimals: Decimals::Json,
            },
            value: Record {
                row: upsert.value,
                decimals,
            },
            window: upsert.window,
            delete: upsert.delete,
        });
        upserts.write(self.with_id(KafkaSink::upserts(&self.url, self.format.codec())));
    }

    fn write_with_key(&self, rows: Rows, key: Expression) {
        let keyed = rows
            .into_records(self.format.decimals())
            .try_map(move |record| {
                let key = key.evaluate(&record.row)?.text().into_owned();
                Ok::<_, panewise::Error>(KeyedRecord { key, record })
            });
        let sink = KafkaSink::new(&self.url, self.format.codec())
            .key(codec::Utf8, |keyed: &KeyedRecord| keyed.key.clone());
        keyed.write(self.with_id(sink));
    }

    fn write_without_key(&self, rows: Rows) {
        let sink = KafkaSink::new(&self.url, self.format.codec());
        rows.into_records(self.format.decimals())
            .write(self.with_id(sink));
    }
}

#[typetag::deserialize(name = "kafka")]
impl Writer for KafkaOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        // This fails if the expression `key` reads a field that the rows lack.
        context.check(&rows, &self.key)?;
        match &self.key {
            Some(_) if self.upserts => {
                return Err(
                    invalid_job("upserts have the key of their `combine`").help("remove `key`")
                );
            }
            Some(key) => self.write_with_key(rows, key.clone()),
            None if self.upserts => self.write_upserts(rows),
            None => self.write_without_key(rows),
        }
        Ok(())
    }
}
