//! Each method of rotation, and each form of name, gives every line once.

use std::fs;
use std::io::Write;

use panewise::prelude::*;

use super::{LogFolder, compress};

#[test]
fn archives_with_the_same_date_are_all_read_once() {
    let folder = LogFolder::already_read("a\n");
    let date = folder.modified("app.log");
    for (name, text) in [
        ("app.log.1", "b\n"),
        ("app.log.2", "c\n"),
        ("app.log.3", "d\n"),
    ] {
        folder.append("app.log", text);
        folder.open("app.log").set_modified(date).unwrap();
        folder.rename_log(name);
        folder.gzip(name);
    }
    folder.append("app.log", "e\n");
    folder.follow().expect(["b", "c", "d", "e"]).stop();

    folder.rename_log("app.log.4");
    folder.gzip("app.log.4");
    folder.append("app.log", "f\n");
    folder.follow().expect(["f"]).stop();
}

#[test]
fn a_half_written_archive_is_waited_for() {
    let folder = LogFolder::already_read("a\n");
    let archive = compress(b"a\nb\n");
    let (start, end) = archive.split_at(12);
    folder.open("app.log.1.gz").write_all(start).unwrap();
    fs::remove_file(folder.path("app.log")).unwrap();
    folder.append("app.log", "c\n");
    let job = folder.follow();
    assert!(job.lines.recv_timeout(millis(300)).is_err());
    folder.open("app.log.1.gz").write_all(end).unwrap();
    job.expect(["b", "c"]).stop();
}

#[test]
fn a_running_job_reads_every_line_of_a_burst_of_compressed_rotations() {
    let folder = LogFolder::already_read("first\n");
    let job = folder.follow();
    let lines: Vec<String> = (0..200).map(|number| format!("line {number}")).collect();
    for (number, line) in lines.iter().enumerate() {
        let name = format!("app.log.{number}");
        folder.append("app.log", &format!("{line}\n"));
        folder.rename_log(&name);
        folder.append("app.log", "");
        folder.gzip(&name);
        std::thread::sleep(millis(5));
    }
    job.expect(lines.iter().map(String::as_str)).stop();
}

#[test]
fn a_truncated_log_that_starts_as_before_is_recognized_by_its_copy() {
    let folder = LogFolder::already_read("started\n");
    folder.append("app.log", "old\n");
    folder.copy_and_truncate("app.log.1");
    folder.append("app.log", "started\nnew and longer\n");
    let expected = ["old", "started", "new and longer"];
    folder.follow().expect(expected).stop();

    // A copy without a truncation is not read.
    folder.append("app.log", "before\n");
    fs::copy(folder.path("app.log"), folder.path("app.log.2")).unwrap();
    folder.append("app.log", "after\n");
    folder.follow().expect(["before", "after"]).stop();
}

#[test]
fn numbers_before_the_extension_are_followed_and_other_logs_are_left_alone() {
    for name in [
        "app.N.log",
        "app-2027-01-0N.log",
        "app_2027010N.log",
        "app.log.N.old",
        "app.log-2027010N.log",
    ] {
        let folder = LogFolder::already_read("a\n");
        for (number, text) in [("1", "b\n"), ("2", "c\n"), ("3", "d\n")] {
            folder.append("app.log", text);
            folder.rename_log(&name.replace('N', number));
            // Dates order the files, and the file system's clock is coarse.
            std::thread::sleep(millis(15));
        }
        folder.gzip(&name.replace('N', "2"));
        folder.append("app-1.log", "another log\n");
        folder.append("app2.log", "another log\n");
        folder.append("app.log", "e\n");
        folder.follow().expect(["b", "c", "d", "e"]).stop();
    }
}

#[test]
fn the_hole_that_a_writer_leaves_after_a_truncation_is_skipped() {
    let folder = LogFolder::already_read("a\n");
    folder.copy_and_truncate("app.log.1");
    folder.open("app.log").set_len(200_000).unwrap();
    folder.append("app.log", "b\n");
    folder.follow().expect(["b"]).stop();
    folder.append("app.log", "c\n");
    folder.follow().expect(["c"]).stop();
}

#[test]
fn the_log_that_logrotate_sets_aside_in_the_middle_of_a_rotation_is_read() {
    let folder = LogFolder::already_read("a\n");
    let names = ["app.log.1", "app.log-2027010417.backup"];
    folder.rotate_to(&names);
    folder.append("app.log", "b\n");
    folder.follow().expect(names).expect(["b"]).stop();
}

#[test]
fn a_log_that_appears_and_is_rotated_between_runs_is_read_from_its_start() {
    for (pattern, has_other_log) in [("*.log", true), ("*.log", false), ("app.log", false)] {
        let folder = LogFolder(tempfile::TempDir::new().unwrap());
        let follow = || {
            let source = Text::new(folder.path(pattern)).follow();
            folder.read_with(source, RunOptions::default())
        };
        if has_other_log {
            folder.append("app.log.9", "before the first start\n");
            std::thread::sleep(millis(15));
            folder.append("other.log", "a\n");
            follow().expect(["a"]).stop();
        } else {
            follow().stop();
        }
        folder.rotate_to(&["app.log.2", "app.log.1"]);
        folder.append("app.log", "b\n");
        follow().expect(["app.log.2", "app.log.1", "b"]).stop();
        follow().stop();
    }
}

#[test]
fn a_truncated_log_that_is_refilled_with_the_same_text_is_read_again() {
    let text = "starting\ncopying\ndone\n";
    let folder = LogFolder::already_read(text);
    for name in ["app.log-20270101", "app.log-20270102", "app.log-20270103"] {
        folder.copy_and_truncate(name);
        std::thread::sleep(millis(15));
        folder.append("app.log", text);
        folder.follow().expect(text.lines()).stop();
        folder.follow().stop();
    }
}
