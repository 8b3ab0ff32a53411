//! Stores many spill files in one temporary file of the operating system, so that a job needs few
//! file descriptors. The temporary file is divided into *blocks*, and a spill file is a list of
//! blocks. A *spill file* holds state that does not fit in memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use panewise_sdk::checkpoint::help_for;
use panewise_sdk::spill::SpillFile;
use panewise_sdk::{Error, Result};

use crate::sync::lock;

const BLOCK_BYTES: usize = 256 << 10;

/// Returns the error for a spill file in `folder` that cannot be created, written or read.
fn spill_error(folder: &Path, error: io::Error) -> Error {
    Error::failed(format_args!(
        "its state is over the memory limit, and cannot be spilled in {}: {error}",
        folder.display()
    ))
    .help(help_for(
        &error,
        "make room there, name another folder with --spill-dir, or raise --memory-limit",
    ))
}

/// A temporary file that has no name, so the operating system removes it however the process ends.
pub(super) struct TemporaryFile {
    file: File,
    /// The folder that holds the file, for error messages.
    folder: PathBuf,
    block_count: u64,
    /// The numbers of the blocks that no spill file uses.
    free_blocks: Vec<u64>,
}

impl TemporaryFile {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        let file = std::fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .map_err(|error| spill_error(folder, error))?;
        Ok(Self {
            file,
            folder: folder.into(),
            block_count: 0,
            free_blocks: Vec::new(),
        })
    }

    fn allocate_block(&mut self) -> u64 {
        self.free_blocks.pop().unwrap_or_else(|| {
            self.block_count += 1;
            self.block_count - 1
        })
    }
}

/// A spill file that is stored in blocks of a [`TemporaryFile`].
pub(super) struct BlockFile {
    storage: Arc<Mutex<TemporaryFile>>,
    /// The numbers of the file's blocks, in order.
    blocks: Mutex<Vec<u64>>,
}

impl BlockFile {
    pub(super) fn new(storage: Arc<Mutex<TemporaryFile>>) -> Self {
        Self {
            storage,
            blocks: Mutex::default(),
        }
    }

    /// Divides the `length` bytes at `offset` among blocks. For each part, seeks to the part and
    /// calls `transfer` with its range within those bytes.
    fn for_each_part(
        &self,
        offset: u64,
        length: usize,
        mut transfer: impl FnMut(&mut File, Range<usize>) -> io::Result<()>,
    ) -> Result<()> {
        let mut blocks = lock(&self.blocks);
        let mut storage = lock(&self.storage);
        let mut start = 0;
        while start < length {
            let position = offset + start as u64;
            let index = (position / BLOCK_BYTES as u64) as usize;
            let within_block = position % BLOCK_BYTES as u64;
            while blocks.len() <= index {
                blocks.push(storage.allocate_block());
            }
            let end = length.min(start + BLOCK_BYTES - within_block as usize);
            let TemporaryFile { file, folder, .. } = &mut *storage;
            file.seek(SeekFrom::Start(
                blocks[index] * BLOCK_BYTES as u64 + within_block,
            ))
            .and_then(|_| transfer(file, start..end))
            .map_err(|error| spill_error(folder, error))?;
            start = end;
        }
        Ok(())
    }
}

impl SpillFile for BlockFile {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.for_each_part(offset, bytes.len(), |file, part| {
            file.write_all(&bytes[part])
        })
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.for_each_part(offset, bytes.len(), |file, part| {
            file.read_exact(&mut bytes[part])
        })
    }
}

impl Drop for BlockFile {
    fn drop(&mut self) {
        let blocks = std::mem::take(&mut *lock(&self.blocks));
        lock(&self.storage).free_blocks.extend(blocks);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_share_their_storage_stay_apart_and_reuse_blocks() {
        let storage = Arc::new(Mutex::new(
            TemporaryFile::create(&std::env::temp_dir()).unwrap(),
        ));
        let content = |file: usize| {
            (0..900_000)
                .map(|at| (at % (251 - file)) as u8)
                .collect::<Vec<_>>()
        };
        for _ in 0..2 {
            let files = [(); 2].map(|()| BlockFile::new(Arc::clone(&storage)));
            for start in [0, 300_000, 600_000] {
                for (number, file) in files.iter().enumerate() {
                    file.write(start as u64, &content(number)[start..][..300_000])
                        .unwrap();
                }
            }
            for (number, file) in files.iter().enumerate() {
                let mut bytes = vec![0; 899_993];
                file.read(7, &mut bytes).unwrap();
                assert!(bytes == content(number)[7..]);
            }
            assert_eq!(lock(&storage).block_count, 8);
        }
    }
}
