//! The machine's own files.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Result, Write};
use std::path::Path;

use panewise_sdk::checkpoint::Disk;
use panewise_sdk::time::Timestamp;
use tempfile::TempPath;

pub struct LocalDisk;

fn or_here(folder: &Path) -> &Path {
    if folder == Path::new("") {
        Path::new(".")
    } else {
        folder
    }
}

impl Disk for LocalDisk {
    fn create_folder(&self, folder: &Path) -> Result<()> {
        let missing = folder
            .ancestors()
            .take_while(|folder| !or_here(folder).exists())
            .count();
        fs::create_dir_all(or_here(folder))?;
        folder
            .ancestors()
            .skip(1)
            .take(missing)
            .try_for_each(|parent| self.sync_folder(parent))
    }

    fn is_created_after(&self, folder: &Path, time: Timestamp) -> bool {
        match or_here(folder).metadata() {
            Ok(folder) => folder
                .created()
                .is_ok_and(|created| Timestamp::from(created) > time),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        fs::read_dir(or_here(folder))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn create(&self, file: &Path, bytes: &[u8]) -> Result<()> {
        File::create_new(file)?.write_all(bytes)
    }

    fn append(&self, file: &Path, bytes: &[u8]) -> Result<()> {
        File::options().append(true).open(file)?.write_all(bytes)
    }

    fn open(&self, file: &Path) -> Result<Box<dyn Read + Send>> {
        Ok(Box::new(File::open(file)?))
    }

    fn sync(&self, file: &Path) -> Result<()> {
        File::options().append(true).open(file)?.sync_all()
    }

    /// Windows has no call for this.
    fn sync_folder(&self, folder: &Path) -> Result<()> {
        if cfg!(unix) {
            File::open(or_here(folder))?.sync_all()
        } else {
            Ok(())
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let mut from = TempPath::try_from_path(from)?;
        from.disable_cleanup(true);
        from.persist_noclobber(to).map_err(|failure| failure.error)
    }

    fn replace(&self, from: &Path, to: &Path) -> Result<()> {
        to.metadata().map_or(Ok(()), |existing| {
            fs::set_permissions(from, existing.permissions())
        })?;
        fs::rename(from, to)
    }

    fn remove(&self, file: &Path) -> Result<()> {
        fs::remove_file(file).or_else(|error| {
            if error.kind() == ErrorKind::NotFound {
                Ok(())
            } else {
                Err(error)
            }
        })
    }
}
