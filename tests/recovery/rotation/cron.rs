//! Runs from cron that watch a folder in which logs are rotated, archived and restored.

use std::fs;
use std::time::UNIX_EPOCH;

use panewise::prelude::*;

use super::LogFolder;

impl LogFolder {
    fn empty() -> Self {
        Self(tempfile::TempDir::new().unwrap())
    }

    /// Returns the sorted lines that a run finds new in the files that match the pattern.
    fn run(&self, pattern: &str) -> String {
        let source = Text::new(self.path(pattern)).watch().until_caught_up();
        let run = self.read_with(source, RunOptions::default());
        run.job.wait().unwrap();
        let mut lines: Vec<String> = run.lines.try_iter().collect();
        lines.sort();
        lines.join(" ")
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }
}

#[test]
fn each_line_is_read_once_under_delayed_compression_inside_or_outside_the_pattern() {
    let rotations = [LogFolder::rename_log, LogFolder::copy_and_truncate];
    for (pattern, rotate) in ["app.log*", "*.log"].into_iter().zip(rotations) {
        let folder = LogFolder::empty();
        folder.append("app.log", "a\n");
        assert_eq!(folder.run(pattern), "a");
        folder.append("app.log", "b\n");
        rotate(&folder, "app.log.1");
        folder.append("app.log", "c\n");
        assert_eq!(folder.run(pattern), "b c");
        folder.rename("app.log.1", "app.log.2");
        folder.gzip("app.log.2");
        folder.append("app.log", "d\n");
        folder.rename_log("app.log.1");
        folder.append("app.log", "e\n");
        assert_eq!(folder.run(pattern), "d e");
    }
}

#[test]
fn two_compressed_copies_of_a_truncated_log_are_told_apart() {
    let folder = LogFolder::empty();
    folder.append("app.log", "a\n");
    assert_eq!(folder.run("app.log*"), "a");
    for (name, line) in [("app.log.2", "b\n"), ("app.log.1", "c\n")] {
        folder.append("app.log", line);
        folder.copy_and_truncate(name);
        folder.gzip(name);
    }
    assert_eq!(folder.run("app.log*"), "b c");
}

#[test]
fn a_file_that_is_moved_back_or_archived_in_a_subfolder_is_not_read_again() {
    let folder = LogFolder::empty();
    fs::create_dir_all(folder.path("in/done")).unwrap();
    folder.append("in/a.log", "a\n");
    assert_eq!(folder.run("in/**/*"), "a");
    folder.rename("in/a.log", "a.log");
    assert_eq!(folder.run("in/**/*"), "");
    folder.rename("a.log", "in/a.log");
    assert_eq!(folder.run("in/**/*"), "");
    folder.rename("in/a.log", "in/done/a.log");
    folder.gzip("in/done/a.log");
    assert_eq!(folder.run("in/**/*"), "");
}

#[test]
fn a_file_that_is_restored_with_a_rounded_time_is_not_read_again() {
    let folder = LogFolder::empty();
    folder.append("a.log", "a\n");
    let modified = folder.modified("a.log").duration_since(UNIX_EPOCH);
    assert_eq!(folder.run("*.log"), "a");
    fs::remove_file(folder.path("a.log")).unwrap();
    assert_eq!(folder.run("*.log"), "");
    folder.append("a.log", "a\n");
    let rounded = UNIX_EPOCH + secs(modified.unwrap().as_secs());
    folder.open("a.log").set_modified(rounded).unwrap();
    assert_eq!(folder.run("*.log"), "");
}

#[test]
fn a_file_of_the_same_name_and_text_in_another_folder_is_new() {
    let folder = LogFolder::empty();
    let fixed_time = UNIX_EPOCH + secs(1_700_000_000);
    let deliver = |day: &str| {
        fs::create_dir_all(folder.path(day)).unwrap();
        let name = format!("{day}/stock");
        folder.append(&name, "a\nb\nc\n");
        folder.open(&name).set_modified(fixed_time).unwrap();
    };
    deliver("in/monday");
    assert_eq!(folder.run("in/*/stock"), "a b c");
    deliver("in/tuesday");
    fs::remove_dir_all(folder.path("in/monday")).unwrap();
    assert_eq!(folder.run("in/*/stock"), "a b c");
    fs::write(folder.path("in/tuesday/stock"), "d\n").unwrap();
    deliver("in/wednesday");
    assert_eq!(folder.run("in/*/stock"), "a b c d");
}
