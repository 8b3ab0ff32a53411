//! Rotation that moves the log to another folder, as logrotate's `olddir` does.

use std::fs;

use panewise::prelude::*;

use super::LogFolder;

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
