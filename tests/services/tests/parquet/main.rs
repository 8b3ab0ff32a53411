//! Reading and writing Parquet by column, against DuckDB, whose Python package must be installed.

mod reading;
mod stored;
mod writing;

use std::path::Path;
use std::process::Command;

use panewise::prelude::*;
use panewise::source::Source;
use panewise_service_tests::output;

/// Runs SQL in a folder, and returns a line for each row.
fn duckdb(folder: impl AsRef<Path>, sql: &str) -> String {
    let program = "import duckdb, sys\nduckdb.execute(\"SET TimeZone = 'UTC'\")\n\
                   for row in duckdb.execute(sys.argv[1]).fetchall(): print(*row, sep=' | ')";
    let mut python = Command::new("python3");
    output(python.current_dir(folder).args(["-c", program, sql]))
}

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
