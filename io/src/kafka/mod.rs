//! Apache Kafka, through librdkafka.
//!
//! The URL is `kafka://user:password@host:9092,other:9092/topic?setting=value`, or `kafkas://` for
//! TLS. The URL's options are librdkafka's settings, such as `group.id`, `ssl.ca.location` and
//! `sasl.mechanism`, which is `PLAIN` by default.
//!
//! ```no_run
//! use panewise::io::codec::Json;
//! use panewise::io::kafka::{KafkaSink, KafkaSource};
//! use panewise::prelude::*;
//!
//! #[derive(serde::Deserialize)]
//! struct Click {
//!     page: String,
//!     at: Timestamp,
//! }
//!
//! # let pipeline = Pipeline::new();
//! let clicks = KafkaSource::new("kafka://localhost/clicks", Json)
//!     .event_time(|click: &Click| click.at);
//! pipeline
//!     .read(clicks.watermark_lag(secs(30)))
//!     .map(|click| click.page)
//!     .window_into(Window::fixed(mins(1)).too_late(TooLate::Drop))
//!     .count_per_element()
//!     .upserts()
//!     .write(KafkaSink::upserts("kafka://localhost/counts", Json));
//! ```

mod background;
mod client;
mod markers;
mod partitions;
mod producer;
mod reader;
mod records;
mod sink;
mod source;
mod topic_ids;
mod topic_rules;

pub use partitions::Bound;
pub use sink::KafkaSink;
pub use source::{Header, KafkaSource, Message};
