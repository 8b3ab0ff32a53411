//! Files that appear, grow and are rotated while a job runs or is stopped, and folders by field.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};

use flate2::write::GzEncoder;
use panewise::ErrorKind;
use panewise::prelude::*;
use panewise::runner::Job;
use panewise::source::Source;
use serde::Deserialize;
use tempfile::TempDir;

use crate::support::eventually;

struct Running<T>(Job, Receiver<T>);

impl<T: Debug> Running<T> {
    #[track_caller]
    fn expect<U: Debug>(&self, items: impl IntoIterator<Item = U>)
    where
        T: PartialEq<U>,
    {
        items
            .into_iter()
            .for_each(|item| assert_eq!(self.1.recv_timeout(secs(60)).unwrap(), item));
    }
}

fn start<S: Source>(source: S, folder: &TempDir) -> Running<S::Item> {
    let (pipeline, (sender, items)) = (Pipeline::new(), channel());
    pipeline
        .read(source)
        .for_each(move |item| _ = sender.send(item));
    Running(
        pipeline
            .spawn(&RunOptions::default().with_checkpoint_dir(folder.path().join("state")))
            .unwrap(),
        items,
    )
}

#[track_caller]
fn stop<T>(Running(job, items): Running<T>) {
    job.stop();
    job.wait().unwrap();
    assert_eq!(items.try_iter().count(), 0);
}

fn append(path: &Path, text: &str) {
    File::options()
        .create(true)
        .append(true)
        .open(path)
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
}

#[test]
fn a_log_is_followed_through_both_sorts_of_rotation_even_while_the_job_is_stopped() {
    let folder = TempDir::new().unwrap();
    let [log, renamed, copied] =
        ["app.log", "app.log.1", "app.log.2"].map(|name| folder.path().join(name));
    let job = start(Text::new(&log).follow(), &folder);
    append(&log, "\u{feff}a\r\nha");
    job.expect(["a"]);
    append(&log, "lf\n");
    job.expect(["half"]);
    append(&log, "b\n");
    fs::rename(&log, &renamed).unwrap();
    append(&log, "a\n");
    job.expect(["b", "a"]);
    stop(job);

    append(&renamed, "straggler\n");
    append(&log, "c\n");
    fs::copy(&log, &copied).unwrap();
    fs::write(&log, "d\nlonger than before\n").unwrap();
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["straggler", "c", "d", "longer than before"]);
    stop(job);

    // Twice in a row. Dates order the logs, and the file system's clock is coarse.
    for (number, text) in [(3, "between\n"), (4, "last\n")] {
        fs::rename(&log, folder.path().join(format!("app.log.{number}"))).unwrap();
        append(&log, text);
        File::options()
            .append(true)
            .open(&log)
            .unwrap()
            .set_modified(std::time::SystemTime::now() + secs(number))
            .unwrap();
    }
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["between", "last"]);
    stop(job);
}

#[test]
fn a_log_that_is_renamed_compressed_and_removed_is_read_to_its_end_or_reported() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("app.log");
    let rotate = |number: u32, last_line: &str| {
        append(&log, last_line);
        let renamed = folder.path().join(format!("app.log.{number}"));
        fs::rename(&log, &renamed).unwrap();
        let archive = File::create(folder.path().join(format!("app.log.{number}.gz"))).unwrap();
        GzEncoder::new(archive, Default::default())
            .write_all(&fs::read(&renamed).unwrap())
            .unwrap();
        fs::remove_file(renamed).unwrap();
    };
    append(&log, "a\n");
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["a"]);
    rotate(1, "b\n");
    append(&log, "c\n");
    job.expect(["b", "c"]);
    stop(job);

    rotate(2, "d\n");
    append(&log, "e\n");
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["d", "e"]);
    stop(job);

    append(&log, "lost\n");
    fs::remove_file(&log).unwrap();
    append(&log, "another log\n");
    let error = start(Text::new(&log).follow(), &folder)
        .0
        .wait()
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("rotated out of reach") && error.contains("--allow-data-loss"),
        "{error}"
    );
}

#[test]
fn an_empty_log_that_is_rotated_brings_no_old_archive_back_and_a_moved_log_is_read_on() {
    let folder = TempDir::new().unwrap();
    let (log, moved) = (
        folder.path().join("app.log"),
        folder.path().join("old/app.log"),
    );
    let archive = File::create(folder.path().join("app.log.9.gz")).unwrap();
    GzEncoder::new(&archive, Default::default())
        .write_all(b"ancient\n")
        .unwrap();
    archive
        .set_modified(std::time::UNIX_EPOCH + days(9000))
        .unwrap();
    append(&log, "");
    let job = start(Text::new(&log).follow(), &folder);
    std::thread::sleep(millis(600));
    stop(job);

    fs::remove_file(&log).unwrap();
    append(&log, "a\n");
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["a"]);
    fs::create_dir(folder.path().join("old")).unwrap();
    fs::rename(&log, &moved).unwrap();
    std::thread::sleep(secs(3));
    append(&moved, "b\n");
    job.expect(["b"]);
    stop(job);
}

#[test]
fn a_log_that_is_filled_copied_and_emptied_between_two_looks_is_read_from_its_copy() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("app.log");
    append(&log, "");
    let job = start(Text::new(&log).follow(), &folder);
    std::thread::sleep(millis(600));
    stop(job);

    append(&log, "a\n");
    fs::copy(&log, folder.path().join("app.log.1")).unwrap();
    fs::write(&log, "b\n").unwrap();
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["a", "b"]);
    stop(job);
}

#[test]
fn a_new_log_brings_a_checkpoint_forward_and_one_that_comes_while_there_was_none_is_found() {
    let folder = TempDir::new().unwrap();
    let [log, first, second] =
        ["app.log", "app.log.1", "app.log.2"].map(|name| folder.path().join(name));
    append(&log, "a\n");
    let (pipeline, (sender, items)) = (Pipeline::new(), channel());
    pipeline
        .read(Text::new(&log).follow())
        .for_each(move |item| _ = sender.send(item));
    let options = RunOptions::default().with_checkpoint_dir(folder.path().join("state"));
    let job = Running(
        pipeline
            .spawn(&options.with_checkpoint_interval(hours(1)))
            .unwrap(),
        items,
    );
    job.expect(["a"]);
    eventually(|| job.0.report().checkpoints.count > 0);
    fs::rename(&log, &first).unwrap();
    std::thread::sleep(millis(600));
    stop(job);

    append(&second, "b\n");
    append(&log, "c\n");
    let job = start(Text::new(&log).follow(), &folder);
    job.expect(["b", "c"]);
    stop(job);
}

#[test]
fn a_job_never_takes_its_own_output_for_input() {
    let folder = TempDir::new().unwrap();
    let pipeline = Pipeline::new();
    pipeline
        .read(Text::new(folder.path().join("*")).watch())
        .write(Text::new(folder.path()).parts());
    assert_eq!(
        pipeline.graph().err().unwrap().kind(),
        ErrorKind::Refused("reads_own_output")
    );

    // A part that starts as the log did is no copy of the log.
    let (log, pipeline) = (folder.path().join("app.log"), Pipeline::new());
    append(&log, "a\n");
    pipeline
        .read(Text::new(&log).follow())
        .write(Text::new(folder.path()).parts());
    let options = RunOptions::default().with_checkpoint_dir(folder.path().join("state"));
    let job = pipeline
        .spawn(&options.with_checkpoint_interval(millis(20)))
        .unwrap();
    let parts = || {
        fs::read_dir(&folder)
            .unwrap()
            .filter(|entry| {
                entry
                    .as_ref()
                    .unwrap()
                    .file_name()
                    .to_string_lossy()
                    .starts_with("part")
            })
            .count()
    };
    eventually(|| parts() == 1);
    for (count, text) in [(2, "bb\n"), (3, "ccc\n")] {
        fs::write(&log, text).unwrap();
        eventually(|| parts() >= count);
    }
    job.drain();
    assert_eq!(job.wait().unwrap().read, 3);
}

#[test]
fn each_new_file_is_read_from_its_start_whatever_it_shares_with_another() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Row {
        n: u32,
    }

    let folder = TempDir::new().unwrap();
    let (file, rows) = (
        |name: &str| folder.path().join(name),
        |all: &[u32]| Vec::from_iter(all.iter().map(|&n| Row { n })),
    );
    let job = start(
        Csv::<Row>::new(file("*.csv*")).watch().whole_files(),
        &folder,
    );
    append(&file("a.csv"), "n\n1\n2\n");
    job.expect(rows(&[1, 2]));
    append(&file("b.csv"), "n\n1\n2\n3");
    job.expect(rows(&[1, 2, 3]));
    // It keeps its inode and its first lines.
    File::options()
        .write(true)
        .open(file("a.csv"))
        .unwrap()
        .write_all(b"n\n1\n4\n5\n")
        .unwrap();
    job.expect(rows(&[1, 4, 5]));
    stop(job);

    fs::rename(file("b.csv"), file("c.csv")).unwrap();
    fs::write(
        file("d.csv.zst"),
        zstd::encode_all(&b"x;N\n;6\n"[..], 0).unwrap(),
    )
    .unwrap();
    let job = start(
        Csv::<Row>::new(file("*.csv*")).watch().whole_files(),
        &folder,
    );
    job.expect(rows(&[6]));
    append(&file("c.csv"), "4\n");
    assert!(
        job.0
            .wait()
            .unwrap_err()
            .to_string()
            .contains("c.csv has grown since it was read")
    );
}

#[test]
fn parts_go_into_folders_by_field_and_a_value_cannot_leave_its_own() {
    let (folder, pipeline) = (TempDir::new().unwrap(), Pipeline::new());
    let sink = || {
        Text::new(&folder)
            .parts()
            .folder_by("name", |name: &&str| name.to_string())
            .folder_by("size", |name| name.len())
    };
    pipeline.create(["../é", "a b", "", "a b"]).write(sink());
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .unwrap();
    for (path, text) in [
        ("name=..%2Fé/size=5", "../é\n"),
        ("name=a%20b/size=3", "a b\na b\n"),
        ("name=__HIVE_DEFAULT_PARTITION__/size=0", "\n"),
    ] {
        let parts = folder
            .path()
            .join(path)
            .read_dir()
            .unwrap()
            .map(|part| fs::read_to_string(part.unwrap().path()).unwrap());
        assert_eq!(Vec::from_iter(parts), [text]);
    }
    let pipeline = Pipeline::new();
    pipeline.create(["again"]).write(sink());
    assert!(
        pipeline
            .run(&RunOptions::default())
            .unwrap_err()
            .to_string()
            .contains("output from an earlier run")
    );
}

#[test]
fn text_for_a_spreadsheet_is_no_formula() {
    let (folder, pipeline) = (TempDir::new().unwrap(), Pipeline::new());
    let path = folder.path().join("out.csv");
    pipeline
        .create([
            ("=1+1", -2),
            (" @x", 3),
            ("a;=b", 4),
            ("-5", 5),
            ("-5+1", 6),
        ])
        .write(Csv::new(&path).header(["+h", "n"]).for_spreadsheet());
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .unwrap();
    assert_eq!(
        fs::read_to_string(path).unwrap(),
        "'+h,n\n'=1+1,-2\n' @x,3\na;'=b,4\n-5,5\n'-5+1,6\n"
    );
}

#[test]
fn a_line_that_a_stalled_writer_has_left_half_done_waits_and_the_job_says_so() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("slow.txt");
    append(&path, "1\n12");
    let job = start(Text::new(folder.path().join("*.txt")).watch(), &folder);
    job.expect(["1"]);
    let began = std::time::Instant::now();
    while !job
        .0
        .report()
        .notices
        .iter()
        .any(|notice| notice.contains("waits for its line break"))
    {
        assert!(began.elapsed() < secs(60));
        std::thread::sleep(millis(20));
    }
    append(&path, "34\n");
    job.expect(["1234"]);
    stop(job);
}
