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
mod json_array;
mod jsonl;
#[cfg(feature = "kafka")]
pub mod kafka;
mod live_iter;
mod local_text;
mod locale;
#[cfg(feature = "parquet")]
pub mod parquet;
#[cfg(feature = "postgres")]
pub mod postgres;
mod record_error;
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
#[doc(hidden)]
pub use csv::checks::check_csv;
pub use csv::{Csv, CsvFormat};
pub use files::{
    Files, MAX_RECORD_BYTES, Origin, PartitionValues, Parts, PerWindow, Watch, partition_of,
    would_read,
};
pub use json_array::{JsonArray, JsonArrayFormat};
pub use jsonl::{Jsonl, JsonlFormat};
pub use live_iter::LiveIter;
pub use local_text::LocalText;
pub use locale::Locale;
pub use text::{Text, TextFormat};
pub use text_type::{DeclaredValue, TextType, TypedText};

/// The parts from which `panewise-jobs`, the crate that runs pipelines written in YAML, builds its
/// column-oriented readers and writers of files. They may change in any release.
#[doc(hidden)]
pub mod format {
    pub use encoding_rs::Encoding;

    pub use crate::csv::read::{CsvDecoder, CsvRow};
    pub use crate::csv::write::CsvWriter;
    pub use crate::files::blocks::{Block, Blocks};
    pub use crate::files::format::{BadRecord, Decode, Decoded, Decoder, Encode};
    pub use crate::jsonl::JsonItems;
}
