//! Kafka, MQTT, AMQP and TCP.

use panewise::Result;
use panewise::io::codec::{self, Decode, Encode};
use serde::Deserialize;

use super::files::only_field;
use crate::context::Context;
use crate::reading::{Input, line};
use crate::record::{Decimals, Record};
use crate::rows::Rows;
use crate::steps::{Reader, Writer};

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Json,
    Text,
    #[cfg(feature = "avro")]
    Avro {
        registry: String,
        schema: Option<String>,
    },
}

enum Codec {
    Json,
    Text,
    #[cfg(feature = "avro")]
    Avro(codec::Avro),
}

impl Format {
    fn codec(&self) -> Codec {
        match self {
            Self::Json => Codec::Json,
            Self::Text => Codec::Text,
            #[cfg(feature = "avro")]
            Self::Avro { registry, schema } => Codec::Avro(
                schema
                    .iter()
                    .fold(codec::Avro::new(registry), codec::Avro::with_schema),
            ),
        }
    }

    fn decimals(&self) -> Decimals {
        if matches!(self, Self::Json) {
            Decimals::Json
        } else {
            Decimals::Float
        }
    }
}

impl Decode<Record> for Codec {
    fn decode(&self, topic: &str, bytes: &[u8]) -> Result<Record> {
        match self {
            Self::Json => codec::Json.decode(topic, bytes),
            Self::Text => codec::Utf8.decode(topic, bytes).map(|text| Record {
                row: line(&text),
                decimals: Decimals::Text,
            }),
            #[cfg(feature = "avro")]
            Self::Avro(avro) => avro.decode(topic, bytes),
        }
    }
}

impl Encode<Record> for Codec {
    fn encode(&self, topic: &str, record: &Record, bytes: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Json => codec::Json.encode(topic, record, bytes),
            Self::Text => codec::Utf8.encode(topic, &only_field(&record.row)?, bytes),
            #[cfg(feature = "avro")]
            Self::Avro(avro) => avro.encode(topic, record, bytes),
        }
    }

    fn show(&self, record: &Record) -> Option<String> {
        codec::Json.show(&Record {
            row: record.row.clone(),
            decimals: Decimals::Json,
        })
    }
}

macro_rules! broker {
    ($feature:literal, $module:ident, $source:ident, $sink:ident) => {
        #[cfg(feature = $feature)]
        mod $module {
            use panewise::io::$module::{$sink, $source};

            use super::*;

            #[derive(Deserialize)]
            struct Broker {
                url: String,
                #[serde(default)]
                format: Format,
            }

            #[typetag::deserialize(name = $feature)]
            impl Reader for Broker {
                fn read(&self, input: Input<'_>) -> Result<Rows> {
                    input.read($source::new(&self.url, self.format.codec()))
                }
            }

            #[typetag::deserialize(name = $feature)]
            impl Writer for Broker {
                fn write(&self, rows: Rows, _: &Context<'_>) -> Result<()> {
                    rows.into_records(self.format.decimals())
                        .write($sink::new(&self.url, self.format.codec()));
                    Ok(())
                }
            }
        }
    };
}

broker!("amqp", amqp, AmqpSource, AmqpSink);
broker!("mqtt", mqtt, MqttSource, MqttSink);
broker!("tcp", tcp, TcpSource, TcpSink);

#[cfg(feature = "kafka")]
mod kafka {
    use panewise::io::kafka::{Bound, KafkaSink, KafkaSource};
    use panewise::prelude::*;

    use super::*;
    use crate::expression::Expression;
    use crate::mistake::mistake;

    #[derive(Deserialize)]
    #[serde(try_from = "String")]
    struct Place(Bound);

    impl TryFrom<String> for Place {
        type Error = String;

        fn try_from(text: String) -> Result<Self, String> {
            Ok(Self(match &*text {
                "earliest" => Bound::Earliest,
                "latest" => Bound::Latest,
                _ => Bound::Time(
                    text.parse()
                        .map_err(|_| format!("`{text}` is not `earliest`, `latest` or a time"))?,
                ),
            }))
        }
    }

    #[derive(Deserialize)]
    struct Topics {
        url: String,
        #[serde(default)]
        format: Format,
        matching: Option<String>,
        start: Option<Place>,
        until: Option<Place>,
    }

    #[typetag::deserialize(name = "kafka")]
    impl Reader for Topics {
        fn read(&self, input: Input<'_>) -> Result<Rows> {
            let source = self.matching.iter().fold(
                KafkaSource::new(&self.url, self.format.codec()),
                KafkaSource::matching,
            );
            let source = self
                .start
                .iter()
                .fold(source, |source, Place(start)| source.start(start.clone()));
            input.read(
                self.until
                    .iter()
                    .fold(source, |source, Place(end)| source.until(end.clone())),
            )
        }
    }

    #[derive(Deserialize)]
    struct Topic {
        url: String,
        #[serde(default)]
        format: Format,
        key: Option<Expression>,
        #[serde(default)]
        upserts: bool,
        id: Option<String>,
    }

    impl Encode<(String, Record)> for Codec {
        fn encode(
            &self,
            topic: &str,
            (_, record): &(String, Record),
            bytes: &mut Vec<u8>,
        ) -> Result<()> {
            self.encode(topic, record, bytes)
        }

        fn show(&self, (_, record): &(String, Record)) -> Option<String> {
            self.show(record)
        }
    }

    #[typetag::deserialize(name = "kafka")]
    impl Writer for Topic {
        fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
            context.check(&rows, &self.key)?;
            let (Self { url, id, .. }, codec, decimals) =
                (self, self.format.codec(), self.format.decimals());
            match (self.key.clone(), self.upserts) {
                (Some(_), true) => {
                    return Err(
                        mistake("upserts have the key of their `combine`").help("remove `key`")
                    );
                }
                (None, true) => {
                    let names = rows.key;
                    let upserts = rows.keyed.upserts().map(
                        move |Upsert {
                                  key,
                                  window,
                                  value,
                                  delete,
                              }| Upsert {
                            key: Record {
                                row: value.key(&names, &key),
                                decimals: Decimals::Json,
                            },
                            value: Record {
                                row: value,
                                decimals,
                            },
                            window,
                            delete,
                        },
                    );
                    upserts.write(
                        id.iter()
                            .fold(KafkaSink::upserts(url, codec), KafkaSink::id),
                    )
                }
                (Some(key), false) => {
                    let keyed = rows.into_records(decimals).try_map(move |record| {
                        key.evaluate(&record.row)
                            .map(|key| (key.text().into_owned(), record))
                    });
                    let sink = KafkaSink::new(url, codec)
                        .key(codec::Utf8, |(key, _): &(String, Record)| key.clone());
                    keyed.write(id.iter().fold(sink, KafkaSink::id))
                }
                (None, false) => rows
                    .into_records(decimals)
                    .write(id.iter().fold(KafkaSink::new(url, codec), KafkaSink::id)),
            };
            Ok(())
        }
    }
}
