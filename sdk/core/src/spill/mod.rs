//! Lets a job's state grow larger than memory. The job's steps (transforms) share a
//! [`MemoryBudget`], and spill the state that exceeds the budget to a [`SpillStorage`].
//!
//! A *container* is a part of a step that holds state, such as a table or a buffer. Each container
//! estimates how much memory it takes. While the total, with the serialised copy that a checkpoint
//! makes, is within the budget, nothing is spilled and no file is created.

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

/// The storage that a runner provides for state that does not fit in memory. Spilled state does not
/// outlive the process.
pub trait SpillStorage: Send + Sync {
    /// Creates an empty file, which is deleted when its last handle is dropped.
    fn file(&self) -> Result<Arc<dyn SpillFile>>;
}

/// A temporary file.
pub trait SpillFile: Send + Sync {
    /// Writes all of `bytes`, starting at `offset`.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Fills `bytes` with the file's content, starting at `offset`.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;
}

/// The memory that the steps of one job share.
pub struct MemoryBudget {
    /// The bytes of state at which steps begin to spill.
    limit: usize,
    /// The sum of the estimates of all [`MemoryMeter`]s, in bytes.
    used: AtomicUsize,
    /// The number of live [`MemoryMeter`]s.
    meter_count: AtomicUsize,
    /// Whether a spill file has been created.
    has_spilled: AtomicBool,
    /// Whether a step has requested a checkpoint before the next one is due, for example to free
    /// the data that it keeps for that checkpoint.
    is_checkpoint_demanded: AtomicBool,
    storage: Box<dyn SpillStorage>,
}

impl MemoryBudget {
    /// Creates the budget for a job that should stay within `memory` bytes. State gets two thirds
    /// of the memory, because estimates are rough, and because elements in flight and growing hash
    /// tables need room too.
    pub fn new(memory: usize, storage: Box<dyn SpillStorage>) -> Arc<Self> {
        Arc::new(Self {
            limit: memory / 3 * 2,
            used: 0.into(),
            meter_count: 0.into(),
            has_spilled: false.into(),
            is_checkpoint_demanded: false.into(),
            storage,
        })
    }

    /// Returns the bytes of state at which steps begin to spill.
    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Returns the bytes that each container would get if the budget were divided equally.
    pub(crate) fn share(&self) -> usize {
        self.limit / self.meter_count.load(Relaxed).max(1)
    }

    /// Creates an empty spill file.
    pub(crate) fn file(&self) -> Result<Arc<dyn SpillFile>> {
        self.has_spilled.store(true, Relaxed);
        self.storage.file()
    }

    /// Returns whether a container should spill the serialised copy of its state that it is making
    /// for a checkpoint. `copied_bytes` is the size of that copy so far. The result is true if the
    /// job has ever spilled, or if the state plus such a copy for every container may exceed the
    /// limit.
    #[inline]
    pub(crate) fn must_spill_copy(&self, copied_bytes: usize) -> bool {
        let used = self.used.load(Relaxed);
        // A copy is no larger than its state.
        let copies = used.min(copied_bytes.saturating_mul(self.meter_count.load(Relaxed)));
        self.has_spilled.load(Relaxed) || used.saturating_add(copies) > self.limit
    }

    /// Returns whether an early checkpoint has been requested.
    pub fn wants_checkpoint(&self) -> bool {
        self.is_checkpoint_demanded.load(Relaxed)
    }

    /// Requests an early checkpoint.
    pub(crate) fn demand_checkpoint(&self) {
        self.is_checkpoint_demanded.store(true, Relaxed);
    }

    /// Notes that a checkpoint has begun, which clears any request for one.
    pub fn note_checkpoint(&self) {
        self.is_checkpoint_demanded.store(false, Relaxed);
    }
}

/// A meter that charges the memory of one container, such as a table or a buffer, to a
/// [`MemoryBudget`].
pub(crate) struct MemoryMeter {
    budget: Arc<MemoryBudget>,
    /// The container's estimated size.
    bytes: usize,
}

impl MemoryMeter {
    pub(crate) fn new(budget: &Arc<MemoryBudget>) -> Self {
        budget.meter_count.fetch_add(1, Relaxed);
        Self {
            budget: Arc::clone(budget),
            bytes: 0,
        }
    }

    pub(crate) fn budget(&self) -> &Arc<MemoryBudget> {
        &self.budget
    }

    /// Returns the bytes that each container would get if the budget were divided equally.
    pub(crate) fn share(&self) -> usize {
        self.budget.share()
    }

    /// Returns the container's estimated size.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Replaces the container's estimated size, and updates the budget's total.
    pub(crate) fn set(&mut self, bytes: usize) {
        // If the container has shrunk, the difference wraps around, and adding it subtracts.
        let difference = bytes.wrapping_sub(self.bytes);
        self.bytes = bytes;
        self.budget.used.fetch_add(difference, Relaxed);
    }

    /// Returns whether this container should spill, which it should if the job is over its budget.
    /// A container with at most a quarter of its equal share of the budget need not spill, because
    /// that would be slow and free little memory.
    pub(crate) fn is_over(&self) -> bool {
        self.bytes > self.share() / 4 && self.budget.used.load(Relaxed) > self.budget.limit
    }
}

impl Drop for MemoryMeter {
    fn drop(&mut self) {
        self.set(0);
        self.budget.meter_count.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// A spill storage, and a spill file, that is kept in memory.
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
