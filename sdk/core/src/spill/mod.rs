//! What lets a job's state be larger than its memory: a shared [`MemoryBudget`], and the [`SpillStorage`] that takes the rest.
//!
//! Steps estimate what they hold. While the total is within the budget that is all they do, and nothing is created.

mod buffer;
pub(crate) mod sorted;
mod weigh;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::error::Result;
pub use buffer::SpillBuffer;
pub(crate) use weigh::{sampled_weight, weight};
pub use writer::{SpillExtent, SpillWriter};

/// Where a runner lets steps keep what does not fit in memory. None of it outlives the process.
pub trait SpillStorage: Send + Sync {
    /// An empty file, which is gone when the last handle is.
    fn file(&self) -> Result<Arc<dyn SpillFile>>;
}

/// A temporary file.
pub trait SpillFile: Send + Sync {
    /// Writes all of `bytes`, from an offset.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes`, from an offset.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;
}

/// The memory that the steps of one job share.
pub struct MemoryBudget {
    /// The bytes of state at which steps begin to spill.
    limit: usize,
    used: AtomicUsize,
    meters: AtomicUsize,
    /// The bytes of evicted state that stay in memory until the next checkpoint.
    unsaved: AtomicUsize,
    is_checkpoint_demanded: AtomicBool,
    space: Box<dyn SpillStorage>,
}

impl MemoryBudget {
    /// A budget for a job that should stay within `memory` bytes. State gets two thirds, since an estimate is rough, and
    /// batches and tables that grow need room too.
    pub fn new(memory: usize, space: Box<dyn SpillStorage>) -> Arc<Self> {
        Arc::new(Self {
            limit: memory / 3 * 2,
            used: 0.into(),
            meters: 0.into(),
            unsaved: 0.into(),
            is_checkpoint_demanded: false.into(),
            space,
        })
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn file(&self) -> Result<Arc<dyn SpillFile>> {
        self.space.file()
    }

    /// Whether a checkpoint has been asked for, or would free enough memory to be worth taking early.
    pub fn wants_checkpoint(&self) -> bool {
        self.is_checkpoint_demanded.load(Relaxed)
            || self.unsaved.load(Relaxed) > self.worth_saving()
    }

    /// Whether so much waits for the next checkpoint that the sources should pause until it begins.
    pub fn awaits_checkpoint(&self) -> bool {
        self.unsaved.load(Relaxed) > self.worth_saving() * 2
    }

    fn worth_saving(&self) -> usize {
        (self.limit / 16).max(16 << 20)
    }

    pub(crate) fn demand_checkpoint(&self) {
        self.is_checkpoint_demanded.store(true, Relaxed);
    }

    /// Notes that a checkpoint has begun.
    pub fn note_checkpoint(&self) {
        self.unsaved.store(0, Relaxed);
        self.is_checkpoint_demanded.store(false, Relaxed);
    }
}

/// One container's part of a [`MemoryBudget`].
pub(crate) struct Meter {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl Meter {
    pub(crate) fn new(budget: &Arc<MemoryBudget>) -> Self {
        budget.meters.fetch_add(1, Relaxed);
        Self {
            budget: Arc::clone(budget),
            bytes: 0,
        }
    }

    pub(crate) fn budget(&self) -> &Arc<MemoryBudget> {
        &self.budget
    }

    /// What each container could have, if they were all alike.
    pub(crate) fn share(&self) -> usize {
        self.budget.limit / self.budget.meters.load(Relaxed).max(1)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn set(&mut self, bytes: usize) {
        self.budget.used.fetch_add(
            bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes)),
            Relaxed,
        );
    }

    pub(crate) fn add_unsaved(&self, bytes: usize) {
        self.budget.unsaved.fetch_add(bytes, Relaxed);
    }

    /// Whether this container should spill. One that is small need not, since that would be slow and gain little.
    pub(crate) fn is_over(&self) -> bool {
        self.bytes > self.share() / 4 && self.budget.used.load(Relaxed) > self.budget.limit
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.set(0);
        self.budget.meters.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[derive(Default)]
    struct Memory(Mutex<Vec<u8>>);

    impl SpillStorage for Memory {
        fn file(&self) -> Result<Arc<dyn SpillFile>> {
            Ok(Arc::new(Self::default()))
        }
    }

    impl SpillFile for Memory {
        fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
            let mut file = self.0.lock().unwrap();
            assert_eq!(offset as usize, file.len());
            file.extend(bytes);
            Ok(())
        }

        fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
            bytes.copy_from_slice(&self.0.lock().unwrap()[offset as usize..][..bytes.len()]);
            Ok(())
        }
    }

    impl MemoryBudget {
        pub(crate) fn in_memory(memory: usize) -> Arc<Self> {
            Self::new(memory, Box::new(Memory::default()))
        }
    }
}
