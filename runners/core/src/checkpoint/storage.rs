//! A place for files that are written once: a folder, or a prefix in an object store.

use std::io::{self, ErrorKind::NotFound, Read};
use std::path::PathBuf;
use std::sync::Arc;

use panewise_sdk::checkpoint::Disk;
use panewise_sdk::{Error, Result};

/// Each file is on a *shelf*, which is a folder one level down. A write that has returned is durable.
pub(super) trait Storage: Send + Sync {
    /// The names on a shelf, in no order. One that does not exist is empty.
    fn list(&self, folder_name: &str) -> io::Result<Vec<String>>;

    fn get(&self, folder_name: &str, name: &str) -> io::Result<Vec<u8>>;

    /// Writes files under unused names. A crash may leave any of them cut short.
    fn put(&self, folder_name: &str, files: Vec<(String, Vec<u8>)>) -> io::Result<()>;

    /// Writes a file, whole or not at all, and fails with `AlreadyExists` if its name is taken. Any temporary
    /// file is named after it and `unique`.
    fn create(&self, folder_name: &str, name: &str, unique: &str, bytes: Vec<u8>)
    -> io::Result<()>;

    /// Removes a file, if it exists.
    fn remove(&self, folder_name: &str, name: &str) -> io::Result<()>;
}

/// The store at a path or URL.
pub(super) fn open(location: &str, disk: Arc<dyn Disk>) -> Result<Box<dyn Storage>> {
    let root = match location.split_once("://") {
        None => location.into(),
        Some((scheme, _)) => {
            // The URL is not repeated, since it may hold a password.
            let invalid = |fault: &str, help| {
                Error::refused("invalid_option", format_args!("the {scheme} URL {fault}"))
                    .help(help)
            };
            let url = url::Url::parse(location)
                .map_err(|error| invalid(&format!("is not valid: {error}"), "correct it"))?;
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

struct Folder {
    root: PathBuf,
    disk: Arc<dyn Disk>,
}

impl Folder {
    fn write(&self, folder_name: &str, name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
        let (folder, file) = (
            self.root.join(folder_name),
            self.root.join(folder_name).join(name),
        );
        match self.disk.create(&file, bytes) {
            Err(error) if error.kind() == NotFound => self
                .disk
                .create_folder(&folder)
                .and_then(|()| self.disk.create(&file, bytes)),
            created => created,
        }?;
        self.disk.sync(&file).map(|()| file)
    }
}

impl Storage for Folder {
    fn list(&self, folder_name: &str) -> io::Result<Vec<String>> {
        self.disk
            .list(&self.root.join(folder_name))
            .or_else(|error| {
                if error.kind() == NotFound {
                    Ok(Vec::new())
                } else {
                    Err(error)
                }
            })
    }

    fn get(&self, folder_name: &str, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.disk
            .open(&self.root.join(folder_name).join(name))?
            .read_to_end(&mut bytes)
            .map(|_| bytes)
    }

    fn put(&self, folder_name: &str, files: Vec<(String, Vec<u8>)>) -> io::Result<()> {
        files
            .iter()
            .try_for_each(|(name, bytes)| self.write(folder_name, name, bytes).map(drop))?;
        self.disk.sync_folder(&self.root.join(folder_name))
    }

    fn create(
        &self,
        folder_name: &str,
        name: &str,
        unique: &str,
        bytes: Vec<u8>,
    ) -> io::Result<()> {
        let (folder, temporary) = (self.root.join(folder_name), format!("{name}.{unique}.tmp"));
        self.remove(folder_name, &temporary)?;
        self.disk.rename(
            &self.write(folder_name, &temporary, &bytes)?,
            &folder.join(name),
        )?;
        self.disk.sync_folder(&folder)
    }

    fn remove(&self, folder_name: &str, name: &str) -> io::Result<()> {
        self.disk.remove(&self.root.join(folder_name).join(name))
    }
}
