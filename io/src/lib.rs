//! File formats and connectors for [Panewise](https://docs.rs/panewise).
//!
//! Programs depend on the `panewise` crate, which re-exports this one.

mod csv;
mod feed;
mod files;
mod jsonl;
mod live_iter;
mod text;

pub use csv::{Csv, CsvFormat};
pub use files::{Files, MAX_RECORD_BYTES, Parts};
pub use jsonl::{Jsonl, JsonlFormat};
pub use live_iter::LiveIter;
pub use text::{Text, TextFormat};
