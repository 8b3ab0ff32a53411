//! A checkpoint that version 0.1.0 took while it was copying a Parquet file, with
//! `panewise run job.yaml --checkpoint-dir state`. The fixture is never rewritten.

use std::path::Path;
use std::process::Command;

use panewise::prelude::*;
use panewise_jobs::JobFile;
use panewise_service_tests::output;
use tempfile::TempDir;

use crate::duckdb;

#[test]
fn rows_that_the_first_release_has_staged_are_packed_with_new_rows() {
    let folder = TempDir::new().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1/parquet/.");
    output(Command::new("cp").arg("-R").arg(fixture).arg(folder.path()));
    // The checkpoint holds a relative path. No other test here depends on the current folder.
    std::env::set_current_dir(folder.keep()).unwrap();
    let pipeline = JobFile::read("job.yaml", &[]).unwrap().pipeline().unwrap();
    let options = RunOptions::default().with_checkpoint_dir("state");
    pipeline.run(&options).unwrap();
    let rows = |file| {
        duckdb(
            ".",
            &format!("SELECT COLUMNS(*)::TEXT FROM '{file}' f ORDER BY f.id"),
        )
    };
    assert_eq!(rows("out.parquet"), rows("in.parquet"));
    assert_eq!(rows("out.parquet").lines().count(), 40);
    let folder = std::env::current_dir().unwrap();
    std::env::set_current_dir(env!("CARGO_MANIFEST_DIR")).unwrap();
    std::fs::remove_dir_all(folder).unwrap();
}
