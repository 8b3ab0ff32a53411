//! Temporary files for state that does not fit in memory. They have no names, so the system removes them however the
//! process ends.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use panewise_sdk::spill::{ColdStore, Scratch, Space};
use panewise_sdk::{Error, Result};
use redb::{Database, ReadableTable, StorageBackend, Table, TableDefinition, WriteTransaction};

/// The memory of this machine or its container.
pub(crate) fn memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let known = [Some(system.total_memory()), system.cgroup_limits().map(|limits| limits.total_memory)];
    known.into_iter().flatten().filter(|&bytes| bytes > 0).min().unwrap_or(u64::MAX)
}

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

/// A folder that says so when it is first used.
pub(crate) struct Announced<F>(pub(crate) Folder, pub(crate) LazyLock<(), F>);

impl Folder {
    fn failed(&self, error: impl std::fmt::Display) -> Error {
        Error::failed(format_args!(
            "its state is over the memory limit, and cannot be spilled in {}: {error}",
            self.0.display()
        ))
        .help("make room there, name another folder with --spill-dir, or raise --memory-limit")
    }

    fn create(&self) -> Result<Temporary> {
        let file = std::fs::create_dir_all(&self.0).and_then(|()| tempfile::tempfile_in(&self.0));
        Ok(Temporary(Mutex::new(file.map_err(|error| self.failed(error))?), self.clone()))
    }

    fn store(&self, cache: usize) -> Result<Box<dyn ColdStore>> {
        let database =
            Database::builder().set_cache_size(cache.max(1 << 20)).create_with_backend(self.create()?);
        let database = database.map_err(|error| self.failed(error))?;
        let transaction = database.begin_write().map_err(|error| self.failed(error))?;
        Ok(Box::new(Tree { transaction, _database: database, folder: self.clone() }))
    }
}

impl<F: FnOnce() + Send> Space for Announced<F> {
    fn file(&self) -> Result<Arc<dyn Scratch>> {
        LazyLock::force(&self.1);
        Ok(Arc::new(self.0.create()?))
    }

    fn store(&self, cache: usize) -> Result<Box<dyn ColdStore>> {
        LazyLock::force(&self.1);
        self.0.store(cache)
    }
}

#[derive(Debug)]
struct Temporary(Mutex<File>, Folder);

impl Temporary {
    fn at<T>(&self, offset: u64, act: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset)).and_then(|_| act(&mut file))
    }
}

impl Scratch for Temporary {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.at(offset, |file| file.write_all(bytes)).map_err(|error| self.1.failed(error))
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.at(offset, |file| file.read_exact(bytes)).map_err(|error| self.1.failed(error))
    }
}

impl StorageBackend for Temporary {
    fn len(&self) -> io::Result<u64> {
        self.at(0, |file| Ok(file.metadata()?.len()))
    }

    fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.at(offset, |file| file.read_exact(&mut bytes)).map(|()| bytes)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.at(0, |file| file.set_len(len))
    }

    /// Nothing here has to survive a crash.
    fn sync_data(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.at(offset, |file| file.write_all(bytes))
    }
}

/// A B-tree in one transaction that is never committed, so its pages are changed in place and never copied.
struct Tree {
    /// It must be dropped first.
    transaction: WriteTransaction,
    _database: Database,
    folder: Folder,
}

type Bytes = &'static [u8];

impl Tree {
    fn with<T>(&self, act: impl FnOnce(&mut Table<'_, Bytes, Bytes>) -> redb::Result<T>) -> Result<T> {
        let mut table = self
            .transaction
            .open_table(TableDefinition::new("cold"))
            .map_err(|error| self.folder.failed(error))?;
        act(&mut table).map_err(|error| self.folder.failed(error))
    }
}

impl ColdStore for Tree {
    fn insert(&mut self, entries: &mut dyn Iterator<Item = (&[u8], &[u8])>) -> Result<()> {
        self.with(|table| {
            for (key, value) in entries {
                table.insert(key, value)?;
            }
            Ok(())
        })
    }

    fn take(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.with(|table| Ok(table.remove(key)?.map(|value| value.value().to_vec())))
    }

    fn scan(&mut self, from: &[u8], visit: &mut dyn FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        self.with(|table| {
            for entry in table.range(from..)? {
                let (key, value) = entry?;
                if !visit(key.value(), value.value()) {
                    break;
                }
            }
            Ok(())
        })
    }
}
