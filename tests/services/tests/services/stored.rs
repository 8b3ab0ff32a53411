//! Checkpoints of each connector that format 1's release wrote, by `panewise run job.yaml --checkpoint-dir state`. They are never
//! rewritten.
//!
//! A position may name something that no test can make again: a place in a server's log, or a
//! file's inode. The readers here put the present number in its place, and leave the rest as it was
//! stored.

use std::fs;
use std::path::Path;
use std::process::Command;

use panewise::Result;
use panewise::io::postgres::PostgresChanges;
use panewise::prelude::*;
use panewise::runner::Job;
use panewise::source::{Position, Reader, Source, SourceInfo, SplitRequest};
use panewise_jobs::{Input, JobFile, Record, Rows};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::brokers::{mqtt, publish};
use crate::support::*;

/// A source whose stored position gets these values, each at a JSON pointer.
struct Moved<S>(S, Vec<(&'static str, Value)>);

impl<S: Source> Source for Moved<S> {
    type Item = S::Item;
    type Split = S::Split;

    fn info(&self) -> SourceInfo {
        self.0.info()
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<S::Split>> {
        self.0.splits(request)
    }

    fn resume(&self, splits: &mut Vec<Position<S::Split>>, request: SplitRequest) -> Result<()> {
        let mut position = serde_json::to_value(&splits[0].rest).unwrap();
        for (pointer, value) in &self.1 {
            *position.pointer_mut(pointer).unwrap() = value.clone();
        }
        splits[0].rest = serde_json::from_value(position).unwrap();
        self.0.resume(splits, request)
    }

    fn open(&self, split: S::Split) -> Result<Box<dyn Reader<S::Item, S::Split>>> {
        self.0.open(split)
    }

    fn acknowledge(&self, splits: &[S::Split]) -> Result<()> {
        self.0.acknowledge(splits)
    }
}

#[derive(Deserialize)]
struct MovedChanges {
    url: String,
    table: String,
}

#[typetag::deserialize(name = "moved_postgres_changes")]
impl panewise_jobs::Reader for MovedChanges {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let number = |sql| json!(psql(sql).parse::<u64>().unwrap());
        let log = number(
            "SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots WHERE slot_name = 'panewise_stored_changes'",
        );
        let table = number("SELECT 'stored_changes'::regclass::oid");
        input.read(Moved(
            PostgresChanges::<Record>::new(&self.url, &self.table),
            vec![("/at/0", log), ("/at/1/oid", table)],
        ))
    }
}

#[derive(Deserialize)]
struct MovedText {
    path: String,
    mode: String,
}

#[typetag::deserialize(name = "moved_text")]
impl panewise_jobs::Reader for MovedText {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let file = input.context.path("in/a.txt").metadata().unwrap();
        let identity = json!([
            std::os::unix::fs::MetadataExt::ino(&file),
            file.created().ok().map(Timestamp::from)
        ]);
        let files = Text::<String>::new(input.context.pattern(&self.path));
        let source = if self.mode == "follow" {
            files.follow()
        } else {
            files.watch()
        };
        input.read(Moved(source, vec![("/0/identity", identity)]))
    }
}

/// A copy of a fixture, with one edit to its job file.
fn fixture(name: &str, (old, new): (&str, &str)) -> TempDir {
    let folder = TempDir::new().unwrap();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures/v1")
        .join(name);
    output(
        Command::new("cp")
            .arg("-R")
            .arg(stored.join("."))
            .arg(folder.path()),
    );
    // Git keeps no empty folder.
    fs::create_dir_all(folder.path().join("out")).unwrap();
    let job = folder.path().join("job.yaml");
    fs::write(
        &job,
        fs::read_to_string(&job).unwrap().replacen(old, new, 1),
    )
    .unwrap();
    folder
}

fn resume(folder: &TempDir, url: Option<&str>) -> Job {
    let variables = Vec::from_iter(url.map(|url| ("URL".into(), url.into())));
    let job = JobFile::read(folder.path().join("job.yaml"), &variables).unwrap();
    let options = RunOptions::default().with_checkpoint_dir(folder.path().join("state"));
    job.pipeline()
        .unwrap()
        .spawn(&options.with_checkpoint_interval(millis(200)))
        .unwrap()
}

/// Drains the job when it has read so many elements since its very start, and returns all its
/// output.
fn finish(job: Job, folder: &TempDir, read: u64) -> Vec<String> {
    until(|| job.report().read >= read || job.status().has_ended());
    job.drain();
    job.wait().unwrap();
    crate::support::read(Text::new(folder.path().join("out/part-*")))
        .map(|mut lines: Vec<String>| {
            lines.sort();
            lines
        })
        .unwrap()
}

#[test]
fn kafka_goes_on_from_its_offsets() {
    let (_servers, folder) = (shared(), fixture("kafka", ("", "")));
    delete_topic("stored_input");
    create_topic("stored_input", 3);
    let records = [(0, 1), (0, 2), (0, 3), (1, 4), (0, 5), (2, 6)];
    produce(
        "stored_input",
        records.map(|(partition, n)| {
            (
                partition,
                json!({"n": n, "at": format!("2026-01-01T00:00:0{n}Z")}),
            )
        }),
    );
    let lines = finish(
        resume(&folder, Some(&format!("kafka://{BROKER}"))),
        &folder,
        6,
    );
    assert!(
        lines.len() == 1 && lines[0].contains(r#""total":21"#),
        "{lines:?}"
    );
}

#[test]
fn change_capture_goes_on_without_a_new_snapshot() {
    let (_servers, folder) = (
        shared(),
        fixture("postgres", ("postgres_changes", "moved_postgres_changes")),
    );
    drop_slot("stored_changes");
    psql(
        "DROP PUBLICATION IF EXISTS panewise_stored_changes; DROP TABLE IF EXISTS stored_changes; \
         CREATE TABLE stored_changes (id int PRIMARY KEY, shop text, price numeric); ALTER TABLE stored_changes REPLICA IDENTITY FULL; \
         INSERT INTO stored_changes VALUES (1, 'north', 1.5), (2, 'south', 2); \
         CREATE PUBLICATION panewise_stored_changes FOR TABLE stored_changes",
    );
    psql("SELECT pg_create_logical_replication_slot('panewise_stored_changes', 'pgoutput')");
    psql("DELETE FROM stored_changes WHERE id = 1");
    let lines = finish(resume(&folder, Some(DATABASE)), &folder, 3);
    // The drain replaces the last early pane with an on-time one.
    let panes = [
        (2.0, false),
        (2.0, false),
        (2.0, true),
        (3.5, false),
        (3.5, true),
    ];
    assert_eq!(
        lines,
        panes
            .map(|(total, retraction)| format!(r#"{{"total":{total},"retraction":{retraction}}}"#))
    );
    drop_slot("stored_changes");
}

#[test]
fn mqtt_takes_up_its_session() {
    let (_servers, folder) = (shared(), fixture("mqtt", ("", "")));
    let subscribe = [
        "-L",
        &mqtt("tests/stored"),
        "-V",
        "5",
        "-q",
        "1",
        "-c",
        "-E",
        "-i",
        "panewisea15652e06b7b0e6",
    ];
    output(
        Command::new("mosquitto_sub")
            .args(subscribe)
            .args(["-x", "600"]),
    );
    publish("tests/stored", &[], [r#"{"n":2}"#]);
    assert_eq!(
        finish(
            resume(&folder, Some(mqtt("").trim_end_matches('/'))),
            &folder,
            2
        ),
        [r#"{"n":1}"#, r#"{"n":2}"#]
    );
}

#[test]
fn watched_and_followed_files_go_on_from_their_offsets() {
    for name in ["watch", "follow"] {
        let folder = fixture(name, ("type: text", "type: moved_text"));
        fs::write(folder.path().join("in/a.txt"), "one\ntwo\nthree\n").unwrap();
        assert_eq!(
            finish(resume(&folder, None), &folder, 3),
            ["one", "three", "two"],
            "{name}"
        );
    }
}

#[test]
fn a_job_that_was_stuck_on_a_row_goes_on_with_rejects() {
    let _servers = shared();
    psql(
        "DROP TABLE IF EXISTS stored_output; CREATE TABLE stored_output (id int, v int); \
         DO $$ BEGIN DELETE FROM panewise_commits WHERE sink = 'stored_output'; EXCEPTION WHEN undefined_table THEN END $$",
    );
    let stuck = fixture("stuck-postgres", ("", ""));
    assert_fails(r#"record: {"id":2,"v":3000000000}"#, || {
        resume(&stuck, Some(DATABASE)).wait()
    });
    let folder = fixture(
        "stuck-postgres",
        ("stored_output", "stored_output, rejects: rejects.csv"),
    );
    resume(&folder, Some(DATABASE)).wait().unwrap();
    assert_eq!(
        psql("SELECT string_agg(id::text, ' ' ORDER BY id) FROM stored_output"),
        "0 1 3 4"
    );
    assert!(
        fs::read_to_string(folder.path().join("rejects.csv"))
            .unwrap()
            .contains("3000000000")
    );
}
