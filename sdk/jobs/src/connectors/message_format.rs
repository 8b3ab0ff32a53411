//! The `format` option of Kafka, MQTT, AMQP and TCP in a job file (a pipeline written in YAML),
//! which says how a message encodes a row. A `Record` is a row that serializes as a map, together
//! with the way to serialize its decimal numbers (`Decimals`).

use std::sync::Arc;

use panewise::Result;
use panewise::io::codec::{self, Decode, Encode};
use serde::Deserialize;

use super::file_output::text_of_only_field;
use crate::json;
use crate::reading::line_row;
#[cfg(feature = "avro")]
use crate::record::TypedRecord;
use crate::record::{Decimals, Record};
use crate::value::Value;

/// The value of the `format` option.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum MessageFormat {
    /// A message is a JSON object.
    #[default]
    Json,
    /// A message is UTF-8 text. It is read into the field `line`, or written from a row's only
    /// field.
    Text,
    /// A message is an Avro record, whose schema is in a schema registry.
    #[cfg(feature = "avro")]
    Avro {
        /// The URL of the schema registry.
        registry: String,
        /// The Avro schema to write with, as JSON. Reading needs none.
        schema: Option<String>,
    },
}

/// The encoder and decoder for a [`MessageFormat`].
pub(super) enum MessageCodec {
    Json,
    Text,
    #[cfg(feature = "avro")]
    Avro(codec::Avro),
}

impl MessageFormat {
    pub(super) fn codec(&self) -> MessageCodec {
        match self {
            Self::Json => MessageCodec::Json,
            Self::Text => MessageCodec::Text,
            #[cfg(feature = "avro")]
            Self::Avro { registry, schema } => {
                let mut avro = codec::Avro::new(registry);
                if let Some(schema) = schema {
                    avro = avro.with_schema(schema);
                }
                MessageCodec::Avro(avro)
            }
        }
    }

    /// Returns the way to serialize decimal numbers in this format.
    pub(super) fn decimals(&self) -> Decimals {
        match self {
            Self::Json => Decimals::Json,
            _ => Decimals::Float,
        }
    }
}

impl Decode<Record> for MessageCodec {
    fn decode(&self, topic: &str, bytes: &[u8]) -> Result<Record> {
        match self {
            Self::Json => match str::from_utf8(bytes).ok().and_then(json::parse) {
                Some(Value::Map(row)) => Ok(Record {
                    row: Arc::unwrap_or_clone(row),
                    decimals: Decimals::Json,
                }),
                // The message is not a JSON object. `codec::Json` gives the error that says why.
                _ => codec::Json.decode(topic, bytes),
            },
            Self::Text => {
                let text: String = codec::Utf8.decode(topic, bytes)?;
                Ok(Record {
                    row: line_row(&text),
                    decimals: Decimals::Text,
                })
            }
            #[cfg(feature = "avro")]
            Self::Avro(avro) => avro.decode(topic, bytes),
        }
    }
}

impl Encode<Record> for MessageCodec {
    fn encode(&self, topic: &str, record: &Record, bytes: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Json => codec::Json.encode(topic, record, bytes),
            Self::Text => codec::Utf8.encode(topic, &text_of_only_field(&record.row)?, bytes),
            // `TypedRecord` lets the encoder convert each value to its type in the Avro schema.
            #[cfg(feature = "avro")]
            Self::Avro(avro) => avro.encode(topic, &TypedRecord(&record.row), bytes),
        }
    }

    /// Formats a record as JSON for the sink's rejects (dead letters), whatever the format of the
    /// messages is.
    fn show(&self, record: &Record) -> Option<String> {
        let show = |decimals| {
            let row = record.row.clone();
            codec::Json.show(&Record { row, decimals })
        };
        // `Decimals::Json` fails for a NaN or an infinity. `Decimals::Text` shows null in place of
        // such a number.
        show(Decimals::Json).or_else(|| show(Decimals::Text))
    }
}
