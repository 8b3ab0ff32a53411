//! Temporary files for state that does not fit in memory. They have no names, so the system removes them however the
//! process ends.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use bytesize::ByteSize;
use panewise_sdk::checkpoint::{Notifier, help_for};
use panewise_sdk::spill::{MemoryBudget, SpillFile, SpillStorage};
use panewise_sdk::{Error, Result};

use crate::options::RunOptions;

/// The memory of one attempt in this process, and where it spills.
pub(crate) fn budget(options: &RunOptions, notify: Notifier) -> Arc<MemoryBudget> {
    let memory = options.memory_limit.unwrap_or_else(|| memory() / 4 * 3);
    let folder = options.spill_dir.clone().unwrap_or_else(std::env::temp_dir);
    let notice = format!(
        "the state has outgrown --memory-limit {}, and part of it now goes to {}, which is slower",
        ByteSize(memory),
        folder.display()
    );
    let space = Folder(folder, LazyLock::new(move || notify(&notice)));
    MemoryBudget::new(memory.try_into().unwrap_or(usize::MAX), Box::new(space))
}

/// The memory of this machine or its container.
fn memory() -> u64 {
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

/// A folder, and what to do when it is first used.
struct Folder<F>(PathBuf, LazyLock<(), F>);

fn failed(folder: &Path, error: io::Error) -> Error {
    Error::failed(format_args!(
        "its state is over the memory limit, and cannot be spilled in {}: {error}",
        folder.display()
    ))
    .help(help_for(
        &error,
        "make room there, name another folder with --spill-dir, or raise --memory-limit",
    ))
}

impl<F: FnOnce() + Send> SpillStorage for Folder<F> {
    fn file(&self) -> Result<Arc<dyn SpillFile>> {
        LazyLock::force(&self.1);
        let file = std::fs::create_dir_all(&self.0).and_then(|()| tempfile::tempfile_in(&self.0));
        Ok(Arc::new(Temporary(
            Mutex::new(file.map_err(|error| failed(&self.0, error))?),
            self.0.clone(),
        )))
    }
}

struct Temporary(Mutex<File>, PathBuf);

impl Temporary {
    fn at(&self, offset: u64, act: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| act(&mut file))
            .map_err(|error| failed(&self.1, error))
    }
}

impl SpillFile for Temporary {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.at(offset, |file| file.write_all(bytes))
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.at(offset, |file| file.read_exact(bytes))
    }
}
