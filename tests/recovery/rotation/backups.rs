//! A backup of a log is skipped or fails the job, and a rotated file that looks like one is read.

use std::fs;

use panewise::prelude::*;

use super::LogFolder;
use crate::support::eventually;

/// Rotates the log to a name, and returns the name of the rotated file.
type Rotate = fn(&LogFolder, &str) -> String;

const RENAME: Rotate = |folder, name| {
    folder.rename_log(name);
    tick();
    folder.write("");
    name.into()
};
const COPY_AND_TRUNCATE: Rotate = |folder, name| {
    folder.copy_and_truncate(name);
    tick();
    name.into()
};
const RENAME_AND_GZIP: Rotate = |folder, name| {
    RENAME(folder, name);
    folder.gzip(name);
    tick();
    format!("{name}.gz")
};
const METHODS: [Rotate; 3] = [RENAME, COPY_AND_TRUNCATE, RENAME_AND_GZIP];

/// Pairs of a backup's name and a rotated file's name.
const NAMES: [(&str, &str); 3] = [
    ("app.log-20270101", "app.log-20270102"),
    ("app.log.0", "app.log.1"),
    ("app.log.20270102", "app.log.1"),
];

/// Waits until the file system's coarse clock has advanced, because times order the files.
fn tick() {
    std::thread::sleep(millis(15));
}

impl LogFolder {
    fn write(&self, text: &str) {
        self.append("app.log", text);
        tick();
    }

    fn back_up(&self, name: &str, backup: &str) {
        fs::copy(self.path(name), self.path(backup)).unwrap();
        tick();
    }

    /// Asserts that the job fails with an error that names both files and the remedy.
    #[track_caller]
    fn expect_doubt(&self, backup: &str, original: &str) {
        let error = self.follow().error();
        let (backup, original) = (self.path(backup), self.path(original));
        let question = format!(
            "whether {} is a backup of {} ",
            backup.display(),
            original.display()
        );
        assert!(
            error.contains(&question) && error.contains("move it to another folder"),
            "{error}"
        );
    }
}

#[test]
fn a_backup_that_a_running_job_has_seen_beside_the_log_is_skipped() {
    for rotate in METHODS {
        let folder = LogFolder::already_read("a\nb\n");
        folder.back_up("app.log", "app.log-20270101");
        folder.write("");
        let following = folder.follow();
        eventually(|| {
            let notices = following.job.report().notices;
            notices.iter().any(|notice| notice.contains("its copy"))
        });
        folder.append("app.log", "c\n");
        rotate(&folder, "app.log-20270102");
        folder.write("d\n");
        following.expect(["c", "d"]).stop();
        folder.write("e\n");
        folder.follow().expect(["e"]).stop();
    }
}

#[test]
fn a_backup_of_a_rotated_file_is_skipped_if_the_log_has_not_been_rotated_since() {
    for text in ["", "c\n"] {
        let folder = LogFolder::already_read("a\n");
        folder.write("b\n");
        RENAME(&folder, "app.log.1");
        folder.write(text);
        folder.follow().expect(["b"]).expect(text.lines()).stop();
        folder.back_up("app.log.1", "app.log.0");
        let following = folder.follow();
        assert!(following.lines.recv_timeout(millis(400)).is_err());
        folder.write("d\n");
        following.expect(["d"]).stop();
    }
}

#[test]
fn a_backup_that_was_made_while_a_renamed_log_was_written_is_skipped() {
    for (backup, rotated) in NAMES {
        let folder = LogFolder::already_read("a\n");
        folder.write("b\n");
        folder.back_up("app.log", backup);
        folder.write("c\n");
        RENAME(&folder, rotated);
        folder.write("d\n");
        folder.follow().expect(["b", "c", "d"]).stop();
        folder.write("e\n");
        folder.follow().expect(["e"]).stop();
    }
}

#[test]
fn a_backup_of_a_log_that_the_job_never_saw_is_skipped() {
    let folder = LogFolder::already_read("a\n");
    RENAME(&folder, "app.log.2");
    folder.write("b\n");
    folder.back_up("app.log", "app.log.20270102");
    folder.write("c\n");
    RENAME(&folder, "app.log.1");
    folder.write("d\n");
    folder.back_up("app.log", "app.log.0");
    folder.write("e\n");
    folder.follow().expect(["b", "c", "d", "e"]).stop();
    folder.write("f\n");
    folder.follow().expect(["f"]).stop();
}

#[test]
fn a_backup_that_may_be_a_rotation_fails_the_job_until_it_is_moved_away() {
    let cases = [
        (RENAME, ""),
        (COPY_AND_TRUNCATE, ""),
        (COPY_AND_TRUNCATE, "c\n"),
        (RENAME_AND_GZIP, "c\n"),
    ];
    for (rotate, after_backup) in cases {
        for (backup, rotated) in NAMES {
            let folder = LogFolder::already_read("a\n");
            folder.write("b\n");
            folder.back_up("app.log", backup);
            folder.write(after_backup);
            let rotated = rotate(&folder, rotated);
            folder.write("d\n");
            if after_backup.is_empty() {
                // Either of two equal files may be named as the backup.
                let error = folder.follow().error();
                assert!(
                    error.contains(backup) && error.contains(&rotated),
                    "{error}"
                );
            } else {
                folder.expect_doubt(backup, &rotated);
            }
            fs::remove_file(folder.path(backup)).unwrap();
            let following = folder.follow().expect(["b"]).expect(after_backup.lines());
            following.expect(["d"]).stop();
        }
    }
}

#[test]
fn a_backup_of_a_file_from_before_the_first_start_is_not_read() {
    let folder = LogFolder(tempfile::TempDir::new().unwrap());
    for day in 1..8 {
        folder.write(&format!("day\n{day}\n"));
        RENAME(&folder, &format!("app.log-2027010{day}"));
    }
    folder.write("a\n");
    folder.follow().expect(["a"]).stop();
    folder.back_up("app.log-20270101", "app.log-20261231");
    folder.write("b\n");
    folder.follow().expect(["b"]).stop();
}

#[test]
fn a_renamed_log_whose_text_starts_a_later_file_is_read() {
    let folder = LogFolder::already_read("a\n");
    RENAME(&folder, "app.log.20270101");
    folder.write("b\nc\n");
    RENAME(&folder, "app.log.20270102");
    folder.write("b\nc\nd\n");
    RENAME(&folder, "app.log.1");
    folder.write("b\nc\ne\n");
    let expected = ["b", "c", "b", "c", "d", "b", "c", "e"];
    folder.follow().expect(expected).stop();
}

#[test]
fn a_flag_decides_whether_a_file_in_doubt_is_read() {
    for is_read in [true, false] {
        let folder = LogFolder::already_read("a\n");
        folder.write("b\n");
        COPY_AND_TRUNCATE(&folder, "app.log.20270102");
        folder.write("a\nb\nc\n");
        COPY_AND_TRUNCATE(&folder, "app.log.1");
        folder.write("d\n");
        folder.expect_doubt("app.log.20270102", "app.log.1");

        let mut options = RunOptions::default();
        options.checkpoints.allow_duplicates = is_read;
        options.checkpoints.allow_data_loss = !is_read;
        let expected = if is_read { "b a b c d" } else { "b c d" };
        folder
            .follow_with(options)
            .expect(expected.split(' '))
            .stop();
        folder.write("e\n");
        folder.follow().expect(["e"]).stop();
    }
}

#[test]
fn files_that_start_with_the_same_header_or_hold_only_that_header_are_all_read() {
    let texts = ["id\n1\n", "id\n", "id\n", "id\n2\n", "id\n"];
    for rotate in METHODS {
        let folder = LogFolder::already_read("id\n0\n");
        for (day, text) in texts.iter().enumerate() {
            rotate(&folder, &format!("app.log-2027010{day}"));
            folder.write(text);
        }
        folder.follow().expect(texts.concat().lines()).stop();
    }
}

#[test]
fn a_log_with_the_same_text_every_day_is_read_after_each_rotation() {
    for rotate in [RENAME, RENAME_AND_GZIP] {
        let folder = LogFolder::already_read("start\nend\n");
        for day in 1..4 {
            rotate(&folder, &format!("app.log-2027010{day}"));
            folder.write("start\nend\n");
            folder.follow().expect(["start", "end"]).stop();
        }
    }
}
