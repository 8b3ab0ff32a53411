//! The hidden file that a job without checkpoints writes its output to, and renames when the job
//! succeeds.
//!
//! The job holds a lock on the file. An unlocked file is *abandoned*: it was left by a job that was
//! killed. The next job that creates a hidden file in the same folder removes it.

use std::fs::File;
use std::io;
use std::path::Path;

use tempfile::TempPath;

/// The start of each hidden file's name.
const PREFIX: &str = ".panewise-partial-";

/// A hidden output file, which is removed when this value is dropped.
pub(super) struct Partial {
    path: TempPath,
    /// The open file, which holds the lock.
    file: File,
}

impl Partial {
    /// Creates a hidden file in a folder, and removes the abandoned hidden files there.
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        remove_abandoned(folder);
        loop {
            let created = tempfile::Builder::new()
                .prefix(PREFIX)
                .make_in(folder, |path| File::create_new(path))?;
            let (file, path) = created.into_parts();
            // In the moment before the lock was taken, another job may have removed the file as
            // abandoned.
            if try_lock(&file) != Some(false) && path.exists() {
                return Ok(Self { path, file });
            }
        }
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// Renames the file to its final path.
    pub(super) fn publish(self, target: &Path) -> io::Result<()> {
        Ok(self.path.persist(target)?)
    }
}

/// Removes a folder's unlocked hidden files. A failure to remove one does not fail this job.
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

/// Tries to lock a file. Returns whether the lock is now held, or `None` where files cannot be
/// locked.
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
