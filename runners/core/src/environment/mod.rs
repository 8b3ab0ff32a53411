//! The machine's resources that a job uses: the wall clock, the disk and memory. The simulator,
//! which tests jobs under crashes, replaces all of them.

mod disk;
mod spill;
mod spill_file;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::SystemTime;

use panewise_sdk::checkpoint::{Disk, Notifier};
use panewise_sdk::spill::MemoryBudget;
use panewise_sdk::time::Timestamp;

use crate::options::RunOptions;
pub use disk::LocalDisk;

/// The wall clock, disk and memory of one process.
pub trait Environment: Send + Sync {
    /// Returns the wall-clock time.
    fn now(&self) -> Timestamp;

    /// Returns the local file system.
    fn disk(&self) -> Arc<dyn Disk>;

    /// Returns a memory budget for one attempt (one run of the job between restarts). The budget
    /// calls `notify` with a message for the user when state is first spilled to disk.
    fn budget(&self, options: &RunOptions, notify: &Notifier) -> Arc<MemoryBudget>;

    /// Returns a random number that distinguishes this process's run of the job from any other run.
    fn token(&self) -> u32;
}

/// The machine that this process runs on.
#[derive(Debug)]
pub struct LocalEnvironment {
    token: u32,
}

impl Default for LocalEnvironment {
    fn default() -> Self {
        Self {
            token: RandomState::new().hash_one(()) as u32,
        }
    }
}

impl Environment for LocalEnvironment {
    fn now(&self) -> Timestamp {
        SystemTime::now().into()
    }

    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(LocalDisk)
    }

    fn budget(&self, options: &RunOptions, notify: &Notifier) -> Arc<MemoryBudget> {
        spill::budget(options, Arc::clone(notify))
    }

    fn token(&self) -> u32 {
        self.token
    }
}
