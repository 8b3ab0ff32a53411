//! Apache Parquet files. [`ParquetSource`] and [`ParquetSink`] read and write serde types, and
//! [`ParquetBatches`] and [`ParquetBatchSink`] read and write Arrow record batches.
//!
//! | Rust | Parquet |
//! | --- | --- |
//! | Numbers, `bool`, `String`, an enum without fields | The same numbers and booleans, and text |
//! | `Option`, `Vec`, a map, a struct or tuple | Null, a list, a map, a group. `Vec<u8>` is binary |
//! | `Timestamp` and similar types | A timestamp, written in microseconds. Any unit, and a date, can be read |
//! | `String`, or a type that serializes as a string | A decimal of up to 38 digits, which [`decimal`](crate::Files::decimal) writes |
//!
//! ```no_run
//! use panewise::io::parquet::{ParquetSink, ParquetSource};
//! use panewise::prelude::*;
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Sale {
//!     at: Timestamp,
//!     price: String,
//!     tags: Vec<String>,
//! }
//!
//! # let pipeline = Pipeline::new();
//! let sales = pipeline.read(ParquetSource::<Sale>::new("sales/*.parquet"));
//! let tagged = sales.filter(|sale| !sale.tags.is_empty());
//! tagged.write(ParquetSink::new("tagged.parquet").decimal("price", 12, 2));
//! ```

#[doc(hidden)]
pub mod arrow;
mod batch_sink;
mod batches;
mod file;
mod frames;
mod listing;
mod old_frames;
mod pack;
mod scan;
mod source;
mod trace;
mod types;
mod write;

pub use batch_sink::{ParquetBatchFormat, ParquetBatchSink};
pub use batches::ParquetBatches;
pub use scan::{ParquetBatch, RowGroups};
pub use source::ParquetSource;
pub use write::{ParquetFormat, ParquetSink};
pub use {arrow_array, arrow_schema};
