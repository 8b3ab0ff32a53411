//! Sequences of values in temporary files.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MemoryBudget, SpillFile};
use crate::codec;
use crate::error::Result;

/// Values are written and read in blocks of about this size, each after its length.
const BLOCK: usize = 64 << 10;
const HEAD: usize = size_of::<u64>();
/// A file is freed only as a whole, so one of this size takes no more.
const LARGEST_FILE: u64 = 4 << 30;

/// Writes sequences of values to temporary files.
#[doc(hidden)]
pub struct SpillWriter {
    budget: Arc<MemoryBudget>,
    /// The file that is being filled, for as long as anything in it is wanted, and its length.
    file: Option<(std::sync::Weak<dyn SpillFile>, u64)>,
}

/// A sequence of values in a temporary file.
#[doc(hidden)]
#[derive(Clone)]
pub struct SpillExtent {
    file: Arc<dyn SpillFile>,
    bytes: std::ops::Range<u64>,
}

impl SpillWriter {
    pub(crate) fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            budget: Arc::clone(budget),
            file: None,
        }
    }

    pub(crate) fn put<T: Serialize>(
        &mut self,
        values: impl IntoIterator<Item = T>,
    ) -> Result<SpillExtent> {
        let open = self
            .file
            .take()
            .filter(|&(_, length)| length < LARGEST_FILE);
        let (file, start) = match open.and_then(|(file, length)| Some((file.upgrade()?, length))) {
            Some(open) => open,
            None => (self.budget.file()?, 0),
        };
        let (mut values, mut block, mut end) =
            (values.into_iter().peekable(), vec![0; HEAD], start);
        while let Some(value) = values.next() {
            codec::append(&mut block, &value)?;
            if block.len() >= BLOCK || values.peek().is_none() {
                let length = block.len() as u64;
                block[..HEAD].copy_from_slice(&length.to_le_bytes());
                file.write(end, &block)?;
                end += length;
                block.truncate(HEAD);
            }
        }
        self.file = Some((Arc::downgrade(&file), end));
        Ok(SpillExtent {
            file,
            bytes: start..end,
        })
    }
}

impl SpillExtent {
    /// Takes the values of the next block. There are none only at the end.
    pub(crate) fn next_block<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        let (mut head, mut values) = ([0; HEAD], Vec::new());
        if !self.bytes.is_empty() {
            self.file.read(self.bytes.start, &mut head)?;
            let mut block = vec![0; u64::from_le_bytes(head) as usize];
            self.file.read(self.bytes.start, &mut block)?;
            self.bytes.start += block.len() as u64;
            let mut rest = block.get(HEAD..).unwrap_or_default();
            while !rest.is_empty() {
                values.push(codec::take(&mut rest)?);
            }
        }
        Ok(values)
    }
}
