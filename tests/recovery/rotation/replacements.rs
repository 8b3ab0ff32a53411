//! A file that is replaced with a copy of itself is read on, and any other replacement is read from
//! its start.

use std::fs;
use std::time::UNIX_EPOCH;

use panewise::prelude::*;

use super::{Following, LogFolder, compress};
use crate::support::eventually;

/// Starts a job on the log.
type Start = fn(&LogFolder) -> Following;

const FOLLOW_AND_WATCH: [Start; 2] = [LogFolder::follow, LogFolder::watch];

impl LogFolder {
    pub(super) fn watch(&self) -> Following {
        let source = Text::new(self.path("*.log*")).watch();
        self.read_with(source, RunOptions::default())
    }

    /// Renames a new file over the log, as `rsync` does.
    fn replace_log(&self, text: &str) {
        self.append(".new", text);
        fs::rename(self.path(".new"), self.path("app.log")).unwrap();
    }
}

/// Returns a folder whose log a running job has read.
fn reading(start: Start, text: &str) -> (LogFolder, Following) {
    let folder = LogFolder(tempfile::TempDir::new().unwrap());
    folder.append("app.log", text);
    let job = start(&folder).expect(text.lines());
    (folder, job)
}

#[test]
fn a_longer_copy_gives_only_its_new_lines() {
    for start in FOLLOW_AND_WATCH {
        let (folder, job) = reading(start, "a\nb\nc\n");
        folder.replace_log("a\nb\nc\nd\n");
        job.expect(["d"]).stop();
        folder.replace_log("a\nb\nc\nd\ne\n");
        start(&folder).expect(["e"]).stop();
    }
}

#[test]
fn a_copy_that_keeps_the_size_and_the_date_is_the_same_file() {
    for start in FOLLOW_AND_WATCH {
        let (folder, job) = reading(start, "a\n");
        job.stop();
        let modified = folder.modified("app.log");
        folder.replace_log("a\n");
        folder.open("app.log").set_modified(modified).unwrap();
        let job = start(&folder);
        assert!(job.lines.recv_timeout(millis(600)).is_err());
        folder.append("app.log", "b\n");
        job.expect(["b"]).stop();
    }
}

#[test]
fn a_file_that_only_starts_alike_is_read_from_its_start() {
    let long: String = (0..5000).map(|number| format!("{number}\n")).collect();
    let changed_in_the_middle = long.replace("\n2500\n", "\nxxxx\n") + "end\n";
    for start in FOLLOW_AND_WATCH {
        for (first, second) in [
            ("started\n", "started\na\n"),
            ("item\napple\n", "item\napple\npear\n"),
            ("ping\nping\nping\n", "ping\nping\nping\nping\n"),
            ("event\nping\nping\n", "event\nping\nping\nping\n"),
            (&*long, &*changed_in_the_middle),
        ] {
            let (folder, job) = reading(start, first);
            folder.replace_log(second);
            job.expect(second.lines()).stop();
        }
    }
}

#[test]
fn a_file_that_is_unpacked_from_an_archive_is_not_read_again() {
    let folder = LogFolder::already_read("a\n");
    folder.rename_log("app.log.1");
    folder.gzip("app.log.1");
    folder.append("app.log", "b\n");
    folder.follow().expect(["b"]).stop();

    std::thread::sleep(millis(15));
    folder.append("app.log.1", "a\n");
    folder.append("app.log", "c\n");
    folder.follow().expect(["c"]).stop();
    fs::remove_file(folder.path("app.log.1.gz")).unwrap();
    folder.append("app.log", "d\n");
    folder.follow().expect(["d"]).stop();
}

#[test]
fn a_file_is_compared_only_with_the_file_that_it_has_replaced() {
    for start in FOLLOW_AND_WATCH {
        let (folder, mut job) = reading(start, "a\nb\nc\n");
        for text in ["d\ne\nf\n", "a\nb\nc\ng\n"] {
            folder.replace_log(text);
            job = job.expect(text.lines());
        }
        job.stop();
    }
}

#[test]
fn a_rotated_copy_that_is_named_like_an_old_archive_is_read() {
    let folder = LogFolder::already_read("old\n");
    folder.rename_log("app.log.1");
    folder.gzip("app.log.1");
    folder.append("app.log", "a\n");
    let job = folder.follow().expect(["a"]);
    // A poll sees the copy before it has any text.
    folder.append("app.log.1", "");
    std::thread::sleep(millis(600));
    job.stop();
    folder.append("app.log", "b\n");
    folder.copy_and_truncate("app.log.1");
    folder.append("app.log", "c\n");
    folder.follow().expect(["b", "c"]).stop();
}

#[test]
fn an_archive_that_is_unpacked_or_compressed_again_under_a_new_date_is_not_read_again() {
    let text = "\u{feff}a\n";
    let recompressed = zstd::encode_all(text.as_bytes(), 0).unwrap();
    for (name, bytes) in [
        ("app.log-20270101", text.as_bytes()),
        ("app.log-20270101.zst", &recompressed),
    ] {
        let folder = LogFolder(tempfile::TempDir::new().unwrap());
        folder.append("app.log", text);
        folder.follow().expect(["a"]).stop();
        folder.rename_log("app.log-20270101");
        folder.gzip("app.log-20270101");
        folder.append("app.log", "d\n");
        folder.follow().expect(["d"]).stop();

        std::thread::sleep(millis(15));
        fs::write(folder.path(name), bytes).unwrap();
        fs::remove_file(folder.path("app.log-20270101.gz")).unwrap();
        folder.rename_log("app.log-20270102");
        folder.append("app.log", "e\n");
        folder.follow().expect(["e"]).stop();
    }
}

#[test]
fn a_file_that_is_restored_beside_a_log_that_has_not_been_rotated_fails_the_job() {
    let folder = LogFolder::already_read("a\n");
    std::thread::sleep(millis(15));
    folder.append("app.log-20200101", "old\n");
    folder.append("app.log", "b\n");
    let error = folder.follow().error();
    assert!(error.contains("app.log-20200101 has appeared"), "{error}");
    fs::remove_file(folder.path("app.log-20200101")).unwrap();
    folder.follow().expect(["b"]).stop();
}

#[test]
fn a_missed_rotation_to_a_name_without_a_number_fails_the_job() {
    let folder = LogFolder::already_read("a\n");
    folder.append("app.log.pos", "2");
    std::thread::sleep(millis(15));
    folder.rotate_to(&["app.log.old", "app.log.older"]);
    folder.append("app.log", "b\n");
    let error = folder.follow().error();
    assert!(error.contains("app.log.older has been rotated"), "{error}");
    fs::rename(folder.path("app.log.older"), folder.path("app.log.1")).unwrap();
    let lines = ["app.log.old", "app.log.older", "b"];
    folder.follow().expect(lines).stop();
}

#[test]
fn a_watched_file_that_is_compressed_is_read_on_in_its_archive() {
    for (read, unread) in [("a\n", ""), ("a\nb\nc\n", "d\n")] {
        let (folder, job) = reading(LogFolder::watch, read);
        job.stop();
        folder.append("app.log", unread);
        folder.gzip("app.log");
        let job = folder.watch().expect(unread.lines());
        // An archive is read once it has settled, and archives are read in the order of their names.
        folder.append("last.log", "z\n");
        folder.gzip("last.log");
        job.expect(["z"]).stop();
    }
}

#[test]
fn a_watched_file_that_is_copied_and_truncated_is_read_on_in_its_copy() {
    let (folder, job) = reading(LogFolder::watch, "a\n");
    fs::copy(folder.path("app.log"), folder.path("app.log.1")).unwrap();
    // A poll sees the copy before the truncation.
    std::thread::sleep(millis(400));
    fs::write(folder.path("app.log"), "b\n").unwrap();
    job.expect(["b"]).stop();
    folder.append("app.log", "c\n");
    folder.copy_and_truncate("app.log.2");
    folder.append("app.log", "d\n");
    folder.watch().expect(["c", "d"]).stop();
}

#[test]
fn a_copy_beside_a_watched_file_is_input_too() {
    let (folder, job) = reading(LogFolder::watch, "a\nb\nc\n");
    fs::copy(folder.path("app.log"), folder.path("app.log.1")).unwrap();
    job.expect(["a", "b", "c"]).stop();
}

#[test]
fn a_copy_that_is_shorter_than_what_was_read_before_the_truncation_is_not_read() {
    let (folder, job) = reading(LogFolder::watch, "a\n");
    fs::copy(folder.path("app.log"), folder.path("app.log.1")).unwrap();
    folder.append("app.log", "b\n");
    let job = job.expect(["b"]);
    fs::write(folder.path("app.log"), "c\n").unwrap();
    job.expect(["c"]).stop();

    folder.gzip("app.log.1");
    folder.append("last.log", "z\n");
    folder.gzip("last.log");
    folder.watch().expect(["z"]).stop();
}

#[test]
fn a_rotated_file_with_the_text_of_a_removed_archive_is_not_skipped_in_silence() {
    let text = "a\nb\nc\n";
    let folder = LogFolder::already_read(text);
    folder.rename_log("app.log.1");
    folder.gzip("app.log.1");
    folder.append("app.log", "");
    let job = folder.follow();
    assert!(job.lines.recv_timeout(millis(600)).is_err());
    job.stop();

    fs::remove_file(folder.path("app.log.1.gz")).unwrap();
    folder.append("app.log", text);
    folder.rename_log("app.log.1");
    folder.gzip("app.log.1");
    folder.append("app.log", "d\n");
    let error = folder.follow().error();
    assert!(error.contains("with the same lines"), "{error}");
    let mut options = RunOptions::default();
    options.checkpoints.allow_duplicates = true;
    let lines = ["a", "b", "c", "d"];
    folder.follow_with(options).expect(lines).stop();
}

#[test]
fn a_restored_file_with_an_old_date_fails_the_job_even_after_a_rotation() {
    let folder = LogFolder::already_read("a\n");
    std::thread::sleep(millis(15));
    folder.rename_log("app.log-20270102");
    folder.append("app.log", "b\n");
    folder.append("app.log-20200101", "old\n");
    let error = folder.follow().error();
    assert!(error.contains("app.log-20200101 has appeared"), "{error}");
}

#[test]
fn a_watched_file_that_is_renamed_and_compressed_is_read_on_in_its_archive() {
    let (folder, job) = reading(LogFolder::watch, "a\nb\nc\n");
    job.stop();
    folder.rename_log("done.log");
    folder.gzip("done.log");
    fs::write(folder.path("next.log.gz"), compress(b"z\n")).unwrap();
    folder.watch().expect(["z"]).stop();
}

#[test]
fn an_archive_with_another_name_and_date_is_a_new_delivery() {
    let (folder, job) = reading(LogFolder::watch, "a\nb\nc\n");
    job.stop();
    fs::remove_file(folder.path("app.log")).unwrap();
    fs::write(folder.path("next.log.gz"), compress(b"a\nb\nc\nd\n")).unwrap();
    folder.watch().expect(["a", "b", "c", "d"]).stop();
}

#[test]
fn a_watched_archive_that_is_compressed_again_is_not_read_again() {
    let folder = LogFolder(tempfile::TempDir::new().unwrap());
    fs::write(
        folder.path("app.log.gz"),
        [compress(b"a\n"), compress(b"b\n")].concat(),
    )
    .unwrap();
    folder.watch().expect(["a", "b"]).stop();
    fs::write(folder.path(".new"), compress(b"a\nb\n")).unwrap();
    folder
        .open(".new")
        .set_modified(folder.modified("app.log.gz"))
        .unwrap();
    fs::rename(folder.path(".new"), folder.path("app.log.gz")).unwrap();
    fs::write(folder.path("next.log.gz"), compress(b"z\n")).unwrap();
    folder.watch().expect(["z"]).stop();
}

#[test]
fn a_watched_archive_that_is_unpacked_slowly_is_not_read_again() {
    let folder = LogFolder(tempfile::TempDir::new().unwrap());
    folder.append("app.log", "a\nb\nc\n");
    folder.gzip("app.log");
    let job = folder.watch().expect(["a", "b", "c"]);
    for text in ["a\nb\n", "c\n"] {
        folder.append("app.log", text);
        std::thread::sleep(millis(400));
    }
    fs::remove_file(folder.path("app.log.gz")).unwrap();
    folder.append("app.log", "d\n");
    let job = job.expect(["d"]);

    // A busy log beside an archive with other text is read as it grows.
    folder.gzip("app.log");
    let is_read = (0..40).any(|_| {
        folder.append("app.log", "e\n");
        job.lines.recv_timeout(millis(500)).is_ok()
    });
    assert!(is_read);
    job.job.stop();
    job.job.wait().unwrap();
}

#[test]
fn lines_that_a_watched_source_reads_again_come_with_a_notice() {
    let has_notice = |job: &Following, text: &str| {
        eventually(|| {
            job.job
                .report()
                .notices
                .iter()
                .any(|notice| notice.contains(text))
        });
    };
    let (folder, job) = reading(LogFolder::watch, "a\nb\nc\n");
    folder.replace_log("a\nB\nc\n");
    let job = job.expect(["a", "B", "c"]);
    has_notice(&job, "no longer starts with");

    fs::write(folder.path("app.log.gz"), compress(b"a\nB\nc\n")).unwrap();
    let job = job.expect(["a", "B", "c"]);
    has_notice(&job, "both match the pattern");
    job.stop();
}

#[test]
fn a_backup_outside_a_watched_pattern_repeats_no_line() {
    let back_up = |folder: &LogFolder| {
        fs::copy(folder.path("app.log"), folder.path("app.log.20270104")).unwrap();
        std::thread::sleep(millis(15));
    };
    let watch = |folder: &LogFolder| {
        folder.read_with(
            Text::new(folder.path("*.log")).watch(),
            RunOptions::default(),
        )
    };
    // The backup is made of a log that the job never sees.
    let (folder, job) = reading(watch, "a\n");
    job.stop();
    folder.rotate_to(&["app.log.2"]);
    folder.append("app.log", "b\n");
    back_up(&folder);
    folder.rotate_to(&["app.log.1"]);
    watch(&folder)
        .expect(["app.log.2", "b", "app.log.1"])
        .stop();

    // The backup has all of the log's text, and is newer than the rotated file.
    for text in ["b\n", "b\nc\nd\n", "b\nb\nb\n"] {
        let (folder, job) = reading(watch, "a\n");
        job.stop();
        folder.rotate_to(&["app.log.2"]);
        folder.append("app.log", text);
        std::thread::sleep(millis(15));
        back_up(&folder);
        folder.rename_log("app.log.1");
        watch(&folder)
            .expect(["app.log.2"])
            .expect(text.lines())
            .stop();
    }

    // The original grows, and is compressed.
    let (folder, job) = reading(watch, "a\n");
    job.stop();
    back_up(&folder);
    folder.append("app.log", "b\n");
    folder.gzip("app.log");
    watch(&folder).expect(["b"]).stop();

    // The original is moved away and back.
    let (folder, job) = reading(watch, "a\n");
    back_up(&folder);
    folder.rename_log("away");
    folder.append("other.log", "z\n");
    let job = job.expect(["z"]);
    folder.append("away", "b\n");
    fs::rename(folder.path("away"), folder.path("app.log")).unwrap();
    job.expect(["b"]).stop();
}

#[test]
fn a_whole_file_that_tar_has_restored_is_not_read_again() {
    let watch = |folder: &LogFolder| {
        let source = Text::new(folder.path("*.log")).watch().whole_files();
        folder.read_with(source, RunOptions::default())
    };
    let (folder, job) = reading(watch, "a\n");
    job.stop();
    let seconds = folder
        .modified("app.log")
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs();
    folder.replace_log("a\n");
    folder
        .open("app.log")
        .set_modified(UNIX_EPOCH + secs(seconds))
        .unwrap();
    folder.append("next.log", "z\n");
    watch(&folder).expect(["z"]).stop();
}

#[test]
fn a_watched_log_is_read_under_inner_numbers_and_an_unreadable_archive_is_an_error() {
    let watch = |folder: &LogFolder| {
        folder.read_with(
            Text::new(folder.path("app.log")).watch(),
            RunOptions::default(),
        )
    };
    let (folder, job) = reading(watch, "a\n");
    job.stop();
    let names = ["app.2.log", "app.1.log"];
    folder.rotate_to(&names);
    folder.append("app.log", "b\n");
    watch(&folder).expect(names).expect(["b"]).stop();

    std::thread::sleep(millis(15));
    folder.append("app.log.1.xz", "compressed");
    fs::write(folder.path("app.log"), "").unwrap();
    assert!(watch(&folder).error().contains("the xz format"));
}
