//! The machine's own file system.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Result, Write};
use std::path::Path;

use panewise_sdk::checkpoint::Disk;
use panewise_sdk::time::Timestamp;
use tempfile::TempPath;

/// The [`Disk`] that reads and writes the machine's real files.
pub struct LocalDisk;

/// Returns `folder`, or the current folder if the path is empty.
fn or_current_folder(folder: &Path) -> &Path {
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
            .take_while(|folder| !or_current_folder(folder).exists())
            .count();
        fs::create_dir_all(or_current_folder(folder))?;
        // A new folder is durable only once its parent has been synced.
        for parent in folder.ancestors().skip(1).take(missing) {
            self.sync_folder(parent)?;
        }
        Ok(())
    }

    fn is_created_after(&self, folder: &Path, time: Timestamp) -> bool {
        match or_current_folder(folder).metadata() {
            Ok(folder) => folder
                .created()
                .is_ok_and(|created| Timestamp::from(created) > time),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        fs::read_dir(or_current_folder(folder))?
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

    /// Does nothing on Windows, which has no call to sync a folder.
    fn sync_folder(&self, folder: &Path) -> Result<()> {
        if cfg!(unix) {
            File::open(or_current_folder(folder))?.sync_all()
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
        if let Ok(existing) = to.metadata() {
            fs::set_permissions(from, existing.permissions())?;
        }
        fs::rename(from, to)
    }

    fn remove(&self, file: &Path) -> Result<()> {
        match fs::remove_file(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
