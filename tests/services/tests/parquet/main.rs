//! Reading and writing Parquet by column, against DuckDB, whose Python package must be installed.

mod job_files;
mod job_values;
mod reading;
mod stored;
mod writing;

use panewise::prelude::*;
use panewise::source::Source;
use panewise_service_tests::duckdb;

fn one_worker() -> RunOptions {
    RunOptions::default().with_parallelism(1)
}

fn read<S: Source>(source: S) -> panewise::Result<Vec<S::Item>> {
    let pipeline = Pipeline::new();
    let items = pipeline.read(source).collect_local();
    pipeline.run(&one_worker()).map(|_| items.take())
}

#[track_caller]
fn assert_contains(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "{text}");
}
