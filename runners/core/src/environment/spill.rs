//! The memory budget of a job, and the folder for the state that does not fit in memory.
//!
//! To *spill* is to move state from memory to a file. A *worker* is one unit of `--parallelism`. A
//! *spill file* is a logical file, which is stored in blocks of a temporary file of the operating
//! system.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use bytesize::ByteSize;
use panewise_sdk::Result;
use panewise_sdk::checkpoint::Notifier;
use panewise_sdk::spill::{MemoryBudget, SpillFile, SpillStorage};

use super::spill_file::{BlockFile, TemporaryFile};
use crate::options::RunOptions;
use crate::sync::lock;

/// The most temporary files that a job has open. Beyond this number, several spill files are stored
/// in one temporary file.
const MAX_OPEN_FILES: usize = 64;

/// The memory that is set aside for each worker's buffers, and is not available for state.
const RESERVED_BYTES_PER_WORKER: u64 = 1 << 20;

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
        open_files: Mutex::default(),
        first_use: LazyLock::new(move || notify(&notice)),
    };
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let workers = options.parallelism.unwrap_or_else(cores) as u64;
    let reserved = workers
        .saturating_mul(RESERVED_BYTES_PER_WORKER)
        .min(memory / 2);
    let available = (memory - reserved).try_into().unwrap_or(usize::MAX);
    MemoryBudget::new(available, Box::new(space))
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
    /// The temporary files. The one that was handed out last is at the back.
    open_files: Mutex<VecDeque<Weak<Mutex<TemporaryFile>>>>,
    /// Notifies the user when the first file is created.
    first_use: LazyLock<(), F>,
}

impl<F: FnOnce() + Send> SpillStorage for SpillFolder<F> {
    fn file(&self) -> Result<Arc<dyn SpillFile>> {
        LazyLock::force(&self.first_use);
        let mut open_files = lock(&self.open_files);
        open_files.retain(|file| file.strong_count() > 0);
        let shared = match open_files.len() {
            MAX_OPEN_FILES => open_files.pop_front().and_then(|file| file.upgrade()),
            _ => None,
        };
        let storage = match shared {
            Some(storage) => storage,
            None => Arc::new(Mutex::new(TemporaryFile::create(&self.path)?)),
        };
        open_files.push_back(Arc::downgrade(&storage));
        Ok(Arc::new(BlockFile::new(storage)))
    }
}
