//! A buffer of byte blocks that stay in memory, and move to disk once the job is over its memory
//! budget.

use std::sync::Arc;

use super::{MemoryBudget, MemoryMeter, SpillExtent, SpillWriter};
use crate::codec::Encoded;
use crate::error::Result;

/// A list of byte blocks that stays within a job's [`MemoryBudget`]. One use is output that must
/// wait until the job has succeeded.
pub struct SpillBuffer {
    /// The older blocks, which are on disk. Each extent (a range of a temporary file) holds one
    /// block.
    spilled: Vec<SpillExtent>,
    /// The newer blocks, which are still in memory. `Encoded` serves here only to serialise a block
    /// as raw bytes.
    in_memory: Vec<Encoded>,
    /// The meter that charges `in_memory` to the budget, and says when to spill.
    meter: MemoryMeter,
    writer: SpillWriter,
}

impl SpillBuffer {
    /// Creates an empty buffer.
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            spilled: Vec::new(),
            in_memory: Vec::new(),
            meter: MemoryMeter::new(budget),
            writer: SpillWriter::new(budget),
        }
    }

    /// Appends a block.
    pub fn push(&mut self, block: Vec<u8>) -> Result<()> {
        self.meter.set(self.meter.bytes() + block.capacity());
        self.in_memory.push(Encoded(block));
        if self.meter.is_over() {
            for block in self.in_memory.drain(..) {
                self.spilled.push(self.writer.put([block])?);
            }
            self.meter.set(0);
        }
        Ok(())
    }

    /// Returns the number of blocks.
    pub fn count(&self) -> usize {
        self.spilled.len() + self.in_memory.len()
    }

    /// Returns a copy of the block at `index`, or an empty block if `index` is past the end.
    pub fn get(&self, index: usize) -> Result<Vec<u8>> {
        let block = match self.spilled.get(index) {
            Some(extent) => extent.clone().next_block()?.pop(),
            None => self.in_memory.get(index - self.spilled.len()).cloned(),
        };
        Ok(block.map_or(Vec::new(), |Encoded(block)| block))
    }
}
