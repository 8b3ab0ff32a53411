//! The storage to which a simulated process spills the state that exceeds its memory budget. It is
//! in memory, and is lost with the process.

use std::sync::{Arc, Mutex};

use panewise_runner::sync::lock;
use panewise_sdk::spill::{SpillFile, SpillStorage};
use panewise_sdk::{Error, Result};

/// Spill storage whose files are byte vectors.
pub(super) struct MemorySpillStorage;

#[derive(Default)]
struct MemorySpillFile {
    content: Mutex<Vec<u8>>,
}

impl SpillStorage for MemorySpillStorage {
    fn file(&self) -> Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(MemorySpillFile::default()))
    }
}

impl SpillFile for MemorySpillFile {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut content = lock(&self.content);
        let start = offset as usize;
        let end = start + bytes.len();
        if content.len() < end {
            content.resize(end, 0);
        }
        content[start..end].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let content = lock(&self.content);
        let start = offset as usize;
        let Some(stored) = content.get(start..start + bytes.len()) else {
            return Err(Error::failed("cannot read beyond the end of a spill file"));
        };
        bytes.copy_from_slice(stored);
        Ok(())
    }
}
