//! Writes sequences of values to spill files, and reads them back.
//!
//! A *spill file* is a temporary file for state that exceeds the job's memory budget. An *extent*
//! is the range of such a file that holds one sequence.

use std::ops::Range;
use std::sync::{Arc, Weak};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MemoryBudget, SpillFile};
use crate::codec;
use crate::error::Result;

/// The bounds on the approximate size of the blocks in which values are written and read.
const MIN_BLOCK_BYTES: usize = 4 << 10;
const MAX_BLOCK_BYTES: usize = 64 << 10;
/// The size of a block's header, which holds the length of the block including the header.
const HEADER_BYTES: usize = size_of::<u64>();
/// The size at which the writer starts a new file, because a file is freed only as a whole.
const MAX_FILE_BYTES: u64 = 4 << 30;

/// A writer of sequences of values to spill files.
#[doc(hidden)]
pub struct SpillWriter {
    budget: Arc<MemoryBudget>,
    /// The file that is being filled.
    current: Option<CurrentFile>,
}

/// The spill file that a [`SpillWriter`] appends to.
struct CurrentFile {
    /// The file, which exists only while a [`SpillExtent`] refers to it.
    file: Weak<dyn SpillFile>,
    length: u64,
}

/// A sequence of values in a spill file.
#[doc(hidden)]
#[derive(Clone)]
pub struct SpillExtent {
    file: Arc<dyn SpillFile>,
    /// The range of the file that has not been read yet.
    bytes: Range<u64>,
}

impl SpillWriter {
    pub(crate) fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            budget: Arc::clone(budget),
            current: None,
        }
    }

    /// Returns the file to write to and its length. Creates a file if the current file is full or
    /// has been freed.
    fn take_file(&mut self) -> Result<(Arc<dyn SpillFile>, u64)> {
        if let Some(current) = self.current.take()
            && current.length < MAX_FILE_BYTES
            && let Some(file) = current.file.upgrade()
        {
            return Ok((file, current.length));
        }
        Ok((self.budget.file()?, 0))
    }

    /// Writes `values` to a spill file, and returns the extent from which to read them back.
    pub(crate) fn put<T: Serialize>(
        &mut self,
        values: impl IntoIterator<Item = T>,
    ) -> Result<SpillExtent> {
        let (file, start) = self.take_file()?;
        let mut values = values.into_iter().peekable();
        let mut block = vec![0; HEADER_BYTES];
        let mut end = start;
        // Code that merges sorted sequences holds one block of each in memory, so a block is a
        // small fraction of `share`, the part of the memory budget that one table or buffer can
        // expect.
        let block_bytes = (self.budget.share() / 128).clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
        while let Some(value) = values.next() {
            codec::append(&mut block, &value)?;
            if block.len() >= block_bytes || values.peek().is_none() {
                let length = block.len() as u64;
                block[..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
                file.write(end, &block)?;
                end += length;
                block.truncate(HEADER_BYTES);
            }
        }
        self.current = Some(CurrentFile {
            file: Arc::downgrade(&file),
            length: end,
        });
        Ok(SpillExtent {
            file,
            bytes: start..end,
        })
    }
}

impl SpillExtent {
    /// Reads the values of the next block. The result is empty only at the end of the extent.
    pub(crate) fn next_block<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        let mut values = Vec::new();
        if self.bytes.is_empty() {
            return Ok(values);
        }
        let mut header = [0; HEADER_BYTES];
        self.file.read(self.bytes.start, &mut header)?;
        let mut block = vec![0; u64::from_le_bytes(header) as usize];
        self.file.read(self.bytes.start, &mut block)?;
        self.bytes.start += block.len() as u64;
        let mut rest = block.get(HEADER_BYTES..).unwrap_or_default();
        while !rest.is_empty() {
            values.push(codec::take(&mut rest)?);
        }
        Ok(values)
    }
}
