//! The file operations from which durable output is built.

use std::io::{Read, Result};
use std::path::Path;

use crate::time::Timestamp;

/// A file system: the machine's, or the simulator's.
///
/// A power cut may undo any write to a file until [`sync`](Self::sync) has returned, and any creation,
/// renaming or removal until [`sync_folder`](Self::sync_folder) has.
pub trait Disk: Send + Sync {
    /// Makes a folder and those above it, durably, unless they exist.
    fn create_folder(&self, folder: &Path) -> Result<()>;

    /// Whether a folder is missing, or is known to have been made after this time.
    fn is_created_after(&self, _folder: &Path, _time: Timestamp) -> bool {
        false
    }

    /// The names in a folder, in no order.
    fn list(&self, folder: &Path) -> Result<Vec<String>>;

    /// Makes a file, and fails if there is one.
    fn create(&self, file: &Path, bytes: &[u8]) -> Result<()>;

    /// Adds to a file, and fails if there is none.
    fn append(&self, file: &Path, bytes: &[u8]) -> Result<()>;

    /// Starts to read a file.
    fn open(&self, file: &Path) -> Result<Box<dyn Read + Send>>;

    /// Makes a file's content durable.
    fn sync(&self, file: &Path) -> Result<()>;

    /// Makes a folder's names durable.
    fn sync_folder(&self, folder: &Path) -> Result<()>;

    /// Renames a file in one step, and fails if the new name is taken.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;

    /// Renames a file in one step, in place of any that has the new name, and with that one's permissions.
    fn replace(&self, from: &Path, to: &Path) -> Result<()>;

    /// Removes a file, if it exists.
    fn remove(&self, file: &Path) -> Result<()>;
}

/// The advice for a failed file operation. It is `usual` unless the process has run out of file descriptors, which has
/// nothing to do with the file.
pub fn help_for(error: &std::io::Error, usual: &'static str) -> &'static str {
    // These are ENFILE and EMFILE on every Unix.
    match error.raw_os_error() {
        Some(23 | 24) if cfg!(unix) => {
            "raise the limit on open files with `ulimit -n`, or lower --parallelism"
        }
        _ => usual,
    }
}
