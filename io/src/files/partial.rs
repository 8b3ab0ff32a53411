//! The hidden file that a job without checkpoints writes, until that takes its real name.
//!
//! The job holds a lock on the file. One without a lock was left by a job that was killed, so the next job removes it.

use std::fs::File;
use std::io;
use std::path::Path;

use tempfile::TempPath;

const PREFIX: &str = ".panewise-partial-";

/// A hidden file, which is removed when this is dropped.
pub(super) struct Partial {
    path: TempPath,
    /// It holds the lock.
    file: File,
}

impl Partial {
    /// Makes one in a folder, and removes those there that have been abandoned.
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        remove_abandoned(folder);
        loop {
            let created = tempfile::Builder::new()
                .prefix(PREFIX)
                .make_in(folder, |path| File::create_new(path))?;
            let (file, path) = created.into_parts();
            // Another job may have taken it for abandoned, in the moment before the lock.
            if try_lock(&file) != Some(false) && path.exists() {
                return Ok(Self { path, file });
            }
        }
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn publish(self, target: &Path) -> io::Result<()> {
        Ok(self.path.persist(target)?)
    }
}

/// Whatever cannot be removed is no reason to fail this job.
fn remove_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(entry.path())
            && try_lock(&file) == Some(true)
        {
            _ = std::fs::remove_file(entry.path());
        }
    }
}

/// Whether the lock was free and is now held, or `None` where files cannot be locked.
#[cfg(unix)]
fn try_lock(file: &File) -> Option<bool> {
    match rustix::fs::flock(file, rustix::fs::FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Some(true),
        Err(rustix::io::Errno::WOULDBLOCK) => Some(false),
        Err(_) => None,
    }
}

#[cfg(not(unix))]
fn try_lock(_: &File) -> Option<bool> {
    None
}
