//! Blocks of bytes that wait in memory, or on disk once the job is over its budget.

use std::sync::Arc;

use super::{MemoryBudget, Meter, SpillExtent, SpillWriter};
use crate::codec::Encoded;
use crate::error::Result;

/// A list of blocks of bytes within a job's [`MemoryBudget`], as for output that must wait until the job has succeeded.
pub struct SpillBuffer {
    /// These come first.
    shelved: Vec<SpillExtent>,
    held: Vec<Encoded>,
    meter: Meter,
    shelf: SpillWriter,
}

impl SpillBuffer {
    /// An empty one.
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            shelved: [].into(),
            held: [].into(),
            meter: Meter::new(budget),
            shelf: SpillWriter::new(budget),
        }
    }

    /// Adds a block at the back.
    pub fn push(&mut self, block: Vec<u8>) -> Result<()> {
        self.meter.set(self.meter.bytes() + block.capacity());
        self.held.push(Encoded(block));
        if self.meter.is_over() {
            for block in self.held.drain(..) {
                self.shelved.push(self.shelf.put([block])?);
            }
            self.meter.set(0);
        }
        Ok(())
    }

    /// How many blocks there are.
    pub fn count(&self) -> usize {
        self.shelved.len() + self.held.len()
    }

    /// A copy of a block, which is empty beyond the last.
    pub fn get(&self, index: usize) -> Result<Vec<u8>> {
        let block = match self.shelved.get(index) {
            Some(extent) => extent.clone().next_block()?.pop(),
            None => self.held.get(index - self.shelved.len()).cloned(),
        };
        Ok(block.map_or(Vec::new(), |Encoded(block)| block))
    }
}
