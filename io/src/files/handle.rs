//! A local file that is held open, so that it can be read after it has been renamed or removed.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// An open file. Each clone has a position of its own.
#[derive(Clone, Debug)]
pub(super) struct Handle {
    file: Arc<Mutex<File>>,
    position: u64,
}

impl Handle {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            file: Arc::new(Mutex::new(File::open(path)?)),
            position: 0,
        })
    }

    fn lock(&self) -> MutexGuard<'_, File> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        self.lock().metadata()
    }

    /// Runs an operation on the file at this handle's position, and keeps the resulting position.
    fn at_position<T>(
        &mut self,
        operation: impl FnOnce(&mut File) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut file = self.lock();
        file.seek(SeekFrom::Start(self.position))?;
        let result = operation(&mut file)?;
        let position = file.stream_position()?;
        drop(file);
        self.position = position;
        Ok(result)
    }
}

impl Read for Handle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.at_position(|file| file.read(buffer))
    }
}

impl Seek for Handle {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.at_position(|file| file.seek(to))
    }
}
