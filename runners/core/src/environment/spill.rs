//! Temporary files for state that does not fit in memory. The files have no names, so the operating
//! system removes them however the process ends.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use bytesize::ByteSize;
use panewise_sdk::checkpoint::{Notifier, help_for};
use panewise_sdk::spill::{MemoryBudget, SpillFile, SpillStorage};
use panewise_sdk::{Error, Result};

use crate::options::RunOptions;
use crate::sync::lock;

/// Returns the memory budget of one attempt (one run of the job between restarts) in this process.
/// The budget calls `notify` when it first spills.
pub(crate) fn budget(options: &RunOptions, notify: Notifier) -> Arc<MemoryBudget> {
    let memory = options
        .memory_limit
        .unwrap_or_else(|| total_memory() / 4 * 3);
    let folder = options.spill_dir.clone().unwrap_or_else(std::env::temp_dir);
    let notice = format!(
        "the state has outgrown --memory-limit {}, and part of it now goes to {}, which is slower",
        ByteSize(memory),
        folder.display()
    );
    let space = SpillFolder {
        path: folder,
        first_use: LazyLock::new(move || notify(&notice)),
    };
    MemoryBudget::new(memory.try_into().unwrap_or(usize::MAX), Box::new(space))
}

/// Returns the bytes of memory that this machine has, or its container's limit if that is lower.
fn total_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let known = [
        Some(system.total_memory()),
        system.cgroup_limits().map(|limits| limits.total_memory),
    ];
    known
        .into_iter()
        .flatten()
        .filter(|&bytes| bytes > 0)
        .min()
        .unwrap_or(u64::MAX)
}

/// The folder in which spill files are created.
struct SpillFolder<F> {
    path: PathBuf,
    /// Notifies the user when the first file is created.
    first_use: LazyLock<(), F>,
}

/// Returns the error for a spill file in `folder` that cannot be created, written or read.
fn spill_error(folder: &Path, error: io::Error) -> Error {
    Error::failed(format_args!(
        "its state is over the memory limit, and cannot be spilled in {}: {error}",
        folder.display()
    ))
    .help(help_for(
        &error,
        "make room there, name another folder with --spill-dir, or raise --memory-limit",
    ))
}

impl<F: FnOnce() + Send> SpillStorage for SpillFolder<F> {
    fn file(&self) -> Result<Arc<dyn SpillFile>> {
        LazyLock::force(&self.first_use);
        let file = std::fs::create_dir_all(&self.path)
            .and_then(|()| tempfile::tempfile_in(&self.path))
            .map_err(|error| spill_error(&self.path, error))?;
        Ok(Arc::new(TemporaryFile {
            file: Mutex::new(file),
            folder: self.path.clone(),
        }))
    }
}

/// A spill file that has no name.
struct TemporaryFile {
    file: Mutex<File>,
    /// The folder that holds the file, for error messages.
    folder: PathBuf,
}

impl TemporaryFile {
    /// Seeks to `offset`, and runs `act` on the file.
    fn at_offset(&self, offset: u64, act: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| act(&mut file))
            .map_err(|error| spill_error(&self.folder, error))
    }
}

impl SpillFile for TemporaryFile {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.at_offset(offset, |file| file.write_all(bytes))
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.at_offset(offset, |file| file.read_exact(bytes))
    }
}
