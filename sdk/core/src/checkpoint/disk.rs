//! The file operations from which durable output is built.

use std::io::{Read, Result};
use std::path::Path;

use crate::time::Timestamp;

/// A file system, either the machine's or the in-memory one with which the test utility
/// `testing::simulate` injects failures.
///
/// A power cut may undo any write to a file until [`sync`](Self::sync) has returned. It may undo
/// any creation, renaming or removal until [`sync_folder`](Self::sync_folder) has returned.
pub trait Disk: Send + Sync {
    /// Creates a folder and its parents durably, unless they exist.
    fn create_folder(&self, folder: &Path) -> Result<()>;

    /// Returns whether a folder is missing, or is known to have been created after the given time.
    /// A sink uses this to detect that its output folder has been removed since a checkpoint.
    fn is_created_after(&self, _folder: &Path, _time: Timestamp) -> bool {
        false
    }

    /// Returns the names of a folder's entries, in no particular order.
    fn list(&self, folder: &Path) -> Result<Vec<String>>;

    /// Creates a file with the given content. Fails if the file exists.
    fn create(&self, file: &Path, bytes: &[u8]) -> Result<()>;

    /// Appends to a file. Fails if the file does not exist.
    fn append(&self, file: &Path, bytes: &[u8]) -> Result<()>;

    /// Opens a file for reading.
    fn open(&self, file: &Path) -> Result<Box<dyn Read + Send>>;

    /// Makes a file's content durable.
    fn sync(&self, file: &Path) -> Result<()>;

    /// Makes the creation, renaming and removal of a folder's entries durable.
    fn sync_folder(&self, folder: &Path) -> Result<()>;

    /// Renames a file atomically. Fails if the new name is taken.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;

    /// Renames a file atomically. If a file has the new name, the renamed file replaces it and
    /// takes over its permissions.
    fn replace(&self, from: &Path, to: &Path) -> Result<()>;

    /// Removes a file, if it exists.
    fn remove(&self, file: &Path) -> Result<()>;
}

/// Returns the help text for the error of a failed file operation. The text is `usual`, unless the
/// process has run out of file descriptors, in which case the file itself is not the problem.
pub fn help_for(error: &std::io::Error, usual: &'static str) -> &'static str {
    // The codes 23 and 24 are ENFILE and EMFILE on every Unix.
    match error.raw_os_error() {
        Some(23 | 24) if cfg!(unix) => {
            "raise the limit on open files with `ulimit -n`, or lower --parallelism"
        }
        _ => usual,
    }
}
