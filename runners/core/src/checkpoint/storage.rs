//! Storage for files that are written once: a local folder, or a prefix in an object store.

use std::io::{self, ErrorKind::NotFound, Read};
use std::path::PathBuf;
use std::sync::Arc;

use panewise_sdk::checkpoint::Disk;
use panewise_sdk::{Error, Result};

use super::store::NewFile;

/// A root with one level of folders, which hold files. A write is durable once it has returned.
pub(super) trait Storage: Send + Sync {
    /// Returns the names of the files in a folder, in no order. A folder that does not exist is
    /// empty.
    fn list(&self, folder_name: &str) -> io::Result<Vec<String>>;

    /// Reads a whole file.
    fn get(&self, folder_name: &str, name: &str) -> io::Result<Vec<u8>>;

    /// Writes files under unused names. A crash may leave any of them cut short.
    fn put(&self, folder_name: &str, files: Vec<NewFile>) -> io::Result<()>;

    /// Writes a file atomically, and fails with `AlreadyExists` if its name is taken. Any temporary
    /// file is named after `name` and `unique`.
    fn create(&self, folder_name: &str, name: &str, unique: &str, bytes: Vec<u8>)
    -> io::Result<()>;

    /// Removes a file, if it exists.
    fn remove(&self, folder_name: &str, name: &str) -> io::Result<()>;
}

/// Opens the storage at a path or URL.
pub(super) fn open(location: &str, disk: Arc<dyn Disk>) -> Result<Box<dyn Storage>> {
    let root = match location.split_once("://") {
        None => location.into(),
        Some((scheme, _)) => {
            // The URL is not repeated, since it may hold a password.
            let invalid = |problem: &str, help| {
                Error::refused("invalid_option", format_args!("the {scheme} URL {problem}"))
                    .help(help)
            };
            let url = url::Url::parse(location)
                .map_err(|error| invalid(&format!("is not valid: {error}"), "correct the URL"))?;
            if url.password().is_some() || url.query().is_some() {
                return Err(invalid(
                    "has a password or a query",
                    "give credentials and settings in the environment",
                ));
            }
            match scheme {
                "file" => url
                    .to_file_path()
                    .map_err(|()| invalid("names no local path", "write file:///path"))?,
                #[cfg(feature = "object-store")]
                _ => return Ok(Box::new(super::bucket::Bucket::new(&url)?)),
                #[cfg(not(feature = "object-store"))]
                _ => {
                    return Err(invalid(
                        "needs support for object stores",
                        "build with Panewise's feature `object-store`",
                    ));
                }
            }
        }
    };
    Ok(Box::new(Folder { root, disk }))
}

/// Storage in a folder of a file system.
struct Folder {
    root: PathBuf,
    disk: Arc<dyn Disk>,
}

impl Folder {
    /// Creates and syncs a file, and returns its path. Creates the folder too if it is missing.
    fn write(&self, folder_name: &str, name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
        let folder = self.root.join(folder_name);
        let file = folder.join(name);
        match self.disk.create(&file, bytes) {
            Err(error) if error.kind() == NotFound => self
                .disk
                .create_folder(&folder)
                .and_then(|()| self.disk.create(&file, bytes)),
            created => created,
        }?;
        self.disk.sync(&file)?;
        Ok(file)
    }
}

impl Storage for Folder {
    fn list(&self, folder_name: &str) -> io::Result<Vec<String>> {
        match self.disk.list(&self.root.join(folder_name)) {
            Err(error) if error.kind() == NotFound => Ok(Vec::new()),
            result => result,
        }
    }

    fn get(&self, folder_name: &str, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.disk
            .open(&self.root.join(folder_name).join(name))?
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn put(&self, folder_name: &str, files: Vec<NewFile>) -> io::Result<()> {
        for file in &files {
            self.write(folder_name, &file.name, &file.bytes)?;
        }
        self.disk.sync_folder(&self.root.join(folder_name))
    }

    fn create(
        &self,
        folder_name: &str,
        name: &str,
        unique: &str,
        bytes: Vec<u8>,
    ) -> io::Result<()> {
        let folder = self.root.join(folder_name);
        let temporary_name = format!("{name}.{unique}.tmp");
        self.remove(folder_name, &temporary_name)?;
        let temporary = self.write(folder_name, &temporary_name, &bytes)?;
        self.disk.rename(&temporary, &folder.join(name))?;
        self.disk.sync_folder(&folder)
    }

    fn remove(&self, folder_name: &str, name: &str) -> io::Result<()> {
        self.disk.remove(&self.root.join(folder_name).join(name))
    }
}
