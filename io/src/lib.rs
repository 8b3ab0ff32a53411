//! File formats and connectors for [Panewise](https://docs.rs/panewise).
//!
//! Programs depend on the `panewise` crate, which re-exports this one.

#[cfg(any(feature = "amqp", feature = "mqtt", feature = "tcp"))]
mod brokers;
#[cfg(feature = "object-store")]
#[doc(hidden)]
pub mod bucket;
pub mod codec;
mod csv;
mod datum;
#[cfg(any(feature = "avro", feature = "postgres"))]
mod exact_number;
mod feed;
mod fields;
mod files;
mod finite;
mod jsonl;
#[cfg(feature = "kafka")]
pub mod kafka;
mod live_iter;
mod local_text;
#[cfg(feature = "parquet")]
pub mod parquet;
#[cfg(feature = "postgres")]
pub mod postgres;
mod rejects;
// Each connector uses only a part of this module.
#[cfg(feature = "service")]
#[cfg_attr(
    not(all(feature = "kafka", feature = "postgres", feature = "mqtt")),
    allow(dead_code, unused_imports)
)]
mod service;
#[cfg(test)]
mod stored_forms;
mod text;
mod text_type;

#[cfg(feature = "amqp")]
pub use brokers::amqp;
#[cfg(feature = "mqtt")]
pub use brokers::mqtt;
#[cfg(feature = "tcp")]
pub use brokers::tcp;
#[cfg(any(feature = "amqp", feature = "mqtt", feature = "tcp"))]
pub use brokers::{Publication, Subscription};
pub use csv::{Csv, CsvFormat, Locale};
pub use files::{Files, MAX_RECORD_BYTES, Origin, Parts, Watch, would_read};
pub use jsonl::{Jsonl, JsonlFormat};
pub use live_iter::LiveIter;
pub use local_text::{LocalMeaning, LocalText};
pub use text::{Text, TextFormat};
pub use text_type::{DeclaredValue, TextType, TypedText};
