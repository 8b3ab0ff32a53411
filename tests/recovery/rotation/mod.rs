//! Following a log through rotations that happen faster than the job polls.

mod backups;
mod cron;
mod losses;
mod methods;
mod old_dirs;
mod replacements;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::time::SystemTime;

use flate2::write::GzEncoder;
use panewise::prelude::*;
use panewise::runner::{Job, JobStatus};
use panewise::source::Source;
use tempfile::TempDir;

use crate::support::eventually;

/// A folder with the log `app.log`.
struct LogFolder(TempDir);

/// A job that follows the log, and the lines that it reads.
struct Following {
    job: Job,
    lines: Receiver<String>,
}

impl LogFolder {
    /// Creates the log, and has a job read it and stop.
    fn already_read(text: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.append("app.log", text);
        folder.follow().expect(text.lines()).stop();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self, name: &str) -> File {
        let path = self.path(name);
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap()
    }

    fn append(&self, name: &str, text: &str) {
        self.open(name).write_all(text.as_bytes()).unwrap();
    }

    fn modified(&self, name: &str) -> SystemTime {
        self.path(name).metadata().unwrap().modified().unwrap()
    }

    fn rename_log(&self, name: &str) {
        fs::rename(self.path("app.log"), self.path(name)).unwrap();
    }

    fn copy_and_truncate(&self, name: &str) {
        fs::copy(self.path("app.log"), self.path(name)).unwrap();
        fs::write(self.path("app.log"), "").unwrap();
    }

    /// Writes the name to the log and renames the log, once for each name.
    fn rotate_to(&self, names: &[&str]) {
        for name in names {
            self.append("app.log", &format!("{name}\n"));
            self.rename_log(name);
            // Dates order the files, and the file system's clock is coarse.
            std::thread::sleep(millis(15));
        }
    }

    /// Replaces a file with its archive, which keeps the file's date, as `gzip` does.
    fn gzip(&self, name: &str) {
        let mut archive = self.open(&format!("{name}.gz"));
        let text = fs::read(self.path(name)).unwrap();
        archive.write_all(&compress(&text)).unwrap();
        archive.set_modified(self.modified(name)).unwrap();
        fs::remove_file(self.path(name)).unwrap();
    }

    fn follow(&self) -> Following {
        self.follow_with(RunOptions::default())
    }

    fn follow_with(&self, options: RunOptions) -> Following {
        self.read_with(Text::new(self.path("app.log")).follow(), options)
    }

    fn read_with(&self, source: impl Source<Item = String>, options: RunOptions) -> Following {
        let pipeline = Pipeline::new();
        let (sender, lines) = channel();
        pipeline
            .read(source)
            .for_each(move |line| _ = sender.send(line));
        let options = options.with_checkpoint_dir(self.path("state"));
        let job = pipeline.spawn(&options).unwrap();
        Following { job, lines }
    }
}

impl Following {
    #[track_caller]
    fn expect<'a>(self, lines: impl IntoIterator<Item = &'a str>) -> Self {
        for line in lines {
            assert_eq!(self.lines.recv_timeout(secs(20)).unwrap(), line);
        }
        self
    }

    #[track_caller]
    fn stop(self) {
        self.job.stop();
        self.job.wait().unwrap();
        assert_eq!(self.lines.try_recv().ok(), None);
    }

    /// Returns the job's error, which must come before any line.
    #[track_caller]
    fn error(self) -> String {
        eventually(|| matches!(self.job.status(), JobStatus::Failed(_)));
        assert_eq!(self.lines.try_recv().ok(), None);
        self.job.wait().unwrap_err().to_string()
    }
}

fn compress(text: &[u8]) -> Vec<u8> {
    let mut archive = GzEncoder::new(Vec::new(), Default::default());
    archive.write_all(text).unwrap();
    archive.finish().unwrap()
}
