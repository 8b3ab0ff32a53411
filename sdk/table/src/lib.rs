//! Typed tables: collections whose rows are stored by column, in Apache Arrow's record batches.
//!
//! Programs enable the feature `table` of the `panewise` crate, which then re-exports this crate.

mod parquet;
mod records;
mod rows;
mod table;

pub use records::ToTable;
pub use rows::TableRow;
pub use table::Table;
pub use {arrow_array, arrow_schema};
