//! Where a simulated process spills: memory, which goes with it.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::sync::{Arc, Mutex, PoisonError};

use panewise_sdk::spill::{ColdStore, Scratch, Space};
use panewise_sdk::{Error, Result};

pub(super) struct InMemory;

struct File(Mutex<Vec<u8>>);

struct Store(BTreeMap<Vec<u8>, Vec<u8>>);

impl Space for InMemory {
    fn file(&self) -> Result<Arc<dyn Scratch>> {
        Ok(Arc::new(File(Mutex::default())))
    }

    fn store(&self, _: usize) -> Result<Box<dyn ColdStore>> {
        Ok(Box::new(Store(BTreeMap::new())))
    }
}

impl Scratch for File {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (mut file, end) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), offset as usize + bytes.len());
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

impl ColdStore for Store {
    fn insert(&mut self, entries: &mut dyn Iterator<Item = (&[u8], &[u8])>) -> Result<()> {
        self.0.extend(entries.map(|(key, value)| (key.into(), value.into())));
        Ok(())
    }

    fn take(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.0.remove(key))
    }

    fn scan(&mut self, from: &[u8], visit: &mut dyn FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        self.0.range::<[u8], _>((Included(from), Unbounded)).all(|(key, value)| visit(key, value));
        Ok(())
    }
}
