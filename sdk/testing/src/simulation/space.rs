//! Where a simulated process spills: memory, which goes with it.

use std::sync::{Arc, Mutex, PoisonError};

use panewise_sdk::spill::{SpillFile, SpillStorage};
use panewise_sdk::{Error, Result};

pub(super) struct InMemory;

struct File(Mutex<Vec<u8>>);

impl SpillStorage for InMemory {
    fn file(&self) -> Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(File(Mutex::default())))
    }
}

impl SpillFile for File {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (mut file, end) = (
            self.0.lock().unwrap_or_else(PoisonError::into_inner),
            offset as usize + bytes.len(),
        );
        let len = file.len().max(end);
        file.resize(len, 0);
        file[offset as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let stored = file.get(offset as usize..offset as usize + bytes.len());
        stored
            .map(|stored| bytes.copy_from_slice(stored))
            .ok_or_else(|| Error::failed("a read is beyond the end of its file"))
    }
}
