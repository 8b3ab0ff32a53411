//! Rotation that moves the log to another folder, as logrotate's `olddir` does.

use std::fs;

use panewise::prelude::*;

use super::{Following, LogFolder};

impl LogFolder {
    /// Appends a line to the log, and shifts the log and its rotated files into a folder.
    fn rotate_into(&self, old_dir: &str, line: &str, copies: bool, compresses: bool) {
        fs::create_dir_all(self.path(old_dir)).unwrap();
        self.append("app.log", &format!("{line}\n"));
        let extension = if compresses { ".gz" } else { "" };
        let path = |number: u32| self.path(&format!("{old_dir}/app.log.{number}{extension}"));
        for number in (1..9).rev().filter(|&number| path(number).exists()) {
            fs::rename(path(number), path(number + 1)).unwrap();
        }
        let newest = format!("{old_dir}/app.log.1");
        if copies {
            self.copy_and_truncate(&newest);
        } else {
            self.rename_log(&newest);
            self.append("app.log", "");
        }
        if compresses {
            self.gzip(&newest);
        }
        // Dates order the files, and the file system's clock is coarse.
        std::thread::sleep(millis(15));
    }

    fn watch_logs(&self, options: RunOptions) -> Following {
        self.read_with(Text::new(self.path("*.log")).watch(), options)
    }
}

#[test]
fn rotations_into_a_subfolder_are_found_without_an_option() {
    for (copies, compresses) in [(false, false), (false, true), (true, false), (true, true)] {
        let folder = LogFolder::already_read("a\n");
        for lines in [["b", "c"], ["d", "e"]] {
            for line in lines {
                folder.rotate_into("old", line, copies, compresses);
            }
            folder.follow().expect(lines).stop();
        }
        let job = folder.follow();
        folder.rotate_into("old", "f", copies, compresses);
        job.expect(["f"]).stop();
    }
}

#[test]
fn a_subfolder_with_its_own_log_is_left_alone() {
    let folder = LogFolder::already_read("a\n");
    fs::create_dir(folder.path("other")).unwrap();
    folder.append("other/app.log", "");
    folder.append("other/app.log.1", "a\nnot ours\n");
    fs::remove_file(folder.path("app.log")).unwrap();
    assert!(folder.follow().error().contains("out of reach"));
}

#[test]
fn any_other_folder_is_an_error_until_it_is_named() {
    let folder = LogFolder::already_read("a\n");
    for line in ["b", "c"] {
        folder.rotate_into("far/away", line, false, true);
    }
    assert!(folder.follow().error().contains("`old_dir`"));
    let source = Text::new(folder.path("app.log"))
        .follow()
        .old_dir("far/away");
    folder
        .read_with(source, RunOptions::default())
        .expect(["b", "c"])
        .stop();
}

#[test]
fn a_watched_log_is_read_on_in_a_subfolder() {
    for (copies, compresses) in [(false, false), (false, true), (true, false), (true, true)] {
        let folder = LogFolder(tempfile::TempDir::new().unwrap());
        folder.append("app.log", "a\n");
        folder.watch().expect(["a"]).stop();
        folder.rotate_into("old", "b", copies, compresses);
        folder.watch().expect(["b"]).stop();
    }
}

#[test]
fn a_copy_of_a_log_that_was_empty_is_an_error_until_its_folder_is_named() {
    let folder = LogFolder::already_read("a\n");
    folder.copy_and_truncate("app.log.1");
    folder.append("app.log.1", "b\n");
    folder.follow().expect(["b"]).stop();
    std::thread::sleep(millis(15));
    folder.rotate_into("old", "c", true, false);
    assert!(
        folder
            .follow()
            .error()
            .contains("old/app.log.1 has been rotated out of")
    );
    let source = Text::new(folder.path("app.log")).follow().old_dir("old");
    folder
        .read_with(source, RunOptions::default())
        .expect(["c"])
        .stop();
}

#[test]
fn unseen_rotations_of_a_watched_log_that_start_alike_are_all_read() {
    let banner = "#".repeat(5000);
    let heartbeats = [
        "alive\nalive\nalive".to_owned(),
        "alive\nalive\nalive".to_owned(),
    ];
    let with_banner = [format!("{banner}\nb"), format!("{banner}\nc")];
    for texts in [heartbeats, with_banner] {
        for (copies, compresses) in [(false, false), (false, true), (true, false), (true, true)] {
            let folder = LogFolder(tempfile::TempDir::new().unwrap());
            folder.append("app.log", "a\n");
            folder
                .watch_logs(RunOptions::default())
                .expect(["a"])
                .stop();
            std::thread::sleep(millis(15));
            folder.rotate_into(".", "z", copies, compresses);
            for text in &texts {
                folder.rotate_into(".", text, copies, compresses);
            }
            let lines = texts.iter().flat_map(|text| text.lines());
            let job = folder.watch_logs(RunOptions::default());
            job.expect(["z"]).expect(lines).stop();
        }
    }
}

#[test]
fn a_watched_log_that_was_absent_is_read_in_its_later_rotations() {
    for compresses in [false, true] {
        let folder = LogFolder(tempfile::TempDir::new().unwrap());
        let watch = || folder.watch_logs(RunOptions::default());
        let rotate = |line| {
            folder.rotate_into(".", line, false, compresses);
            fs::remove_file(folder.path("app.log")).unwrap();
        };
        folder.append("app.log", "a\n");
        watch().expect(["a"]).stop();
        rotate("b");
        watch().expect(["b"]).stop();
        rotate("c");
        folder.append("app.log", "d\n");
        watch().expect(["c", "d"]).stop();
    }
}

#[test]
fn a_watched_log_that_was_rotated_until_it_was_removed_fails_the_job() {
    let folder = LogFolder(tempfile::TempDir::new().unwrap());
    folder.append("app.log", "a\n");
    let options = RunOptions::default().with_checkpoint_interval(hours(1));
    let job = folder.watch_logs(options).expect(["a"]);
    // The first file is in a checkpoint at once, so that a crash cannot hide its rotation.
    crate::support::eventually(|| job.job.report().checkpoints.count > 0);
    job.stop();
    for line in ["b", "c"] {
        folder.rotate_into(".", line, false, false);
    }
    fs::remove_file(folder.path("app.log.2")).unwrap();
    let error = folder.watch_logs(RunOptions::default()).error();
    assert!(error.contains("lines may be lost"), "{error}");
}

#[test]
fn an_unseen_rotation_that_may_be_a_backup_fails_a_watching_job() {
    let folder = LogFolder(tempfile::TempDir::new().unwrap());
    folder.append("app.log", "a\n");
    folder
        .watch_logs(RunOptions::default())
        .expect(["a"])
        .stop();
    std::thread::sleep(millis(15));
    for text in ["z", "begin\nend", "begin\nend"] {
        folder.rotate_into(".", text, false, true);
    }
    let error = folder.watch_logs(RunOptions::default()).error();
    assert!(error.contains("app.log.2.gz is a backup of"), "{error}");
    let mut options = RunOptions::default();
    options.checkpoints.allow_duplicates = true;
    let lines = ["z", "begin", "end", "begin", "end"];
    folder.watch_logs(options).expect(lines).stop();
}

#[test]
fn a_watched_log_that_is_written_and_rotated_between_runs_is_read() {
    for (copies, compresses) in [(false, false), (false, true), (true, false), (true, true)] {
        for old_dir in [".", "old"] {
            let folder = LogFolder(tempfile::TempDir::new().unwrap());
            let watch = || {
                let source = Text::new(folder.path("*.log")).watch().old_dir(old_dir);
                folder.read_with(source, RunOptions::default())
            };
            folder.append("app.log", "a\n");
            watch().expect(["a"]).stop();
            // The first round ends with an empty log, which the second round starts from.
            for lines in [["b", "c"], ["d", "e"]] {
                std::thread::sleep(millis(15));
                for line in lines {
                    folder.rotate_into(old_dir, line, copies, compresses);
                }
                watch().expect(lines).stop();
            }
        }
    }
}
