//! A file system in memory, in which a power cut loses unsynced changes as it may on a real disk.
//!
//! The file system also plays a *reader*: another program that watches the job's output. The reader
//! sees every file outside the checkpoint folder whose name does not start with `.` or `_`, and may
//! *take* (delete) *part files*, which are the output files that a sink publishes while the job
//! runs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Result};
use std::path::{Path, PathBuf};

use rand::Rng;

use super::CHECKPOINTS;

/// The content of one file, apart from its name.
#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    /// The number of leading bytes that survive a power cut.
    synced_len: usize,
    /// Whether a sync has failed. As on Linux, a later sync then succeeds without saving the bytes
    /// that the failed sync lost.
    has_failed_sync: bool,
}

/// The path of each file, with the index of its inode.
type Names = BTreeMap<PathBuf, usize>;

/// A change to the entries of a folder.
enum NameChange {
    Create {
        path: PathBuf,
        inode: usize,
    },
    Rename {
        from: PathBuf,
        to: PathBuf,
        inode: usize,
    },
    Remove {
        path: PathBuf,
    },
}

impl NameChange {
    fn apply(&self, names: &mut Names) {
        match self {
            Self::Create { path, inode } => {
                names.insert(path.clone(), *inode);
            }
            Self::Rename { from, to, inode } => {
                names.remove(from);
                names.insert(to.clone(), *inode);
            }
            Self::Remove { path } => {
                names.remove(path);
            }
        }
    }

    /// Returns the folder whose sync makes this change durable.
    fn folder(&self) -> Option<&Path> {
        match self {
            Self::Create { path, .. } | Self::Remove { path } => path.parent(),
            Self::Rename { to, .. } => to.parent(),
        }
    }
}

/// The simulated file system. Every folder exists.
#[derive(Default)]
pub(super) struct FileSystem {
    inodes: Vec<Inode>,
    /// The files that exist now.
    names: Names,
    /// The files that would exist if every change in `unsynced_changes` were lost.
    durable_names: Names,
    /// The changes whose folder has not been synced, oldest first.
    unsynced_changes: Vec<NameChange>,
    /// Each file that the reader has seen, with the content that the file had at first.
    pub(super) seen: BTreeMap<PathBuf, Vec<u8>>,
    /// The files that the reader has taken away.
    pub(super) taken: BTreeSet<PathBuf>,
    /// The first file that appeared again after the reader had taken it.
    pub(super) reappeared: Option<PathBuf>,
    /// The first file whose content changed after the reader had seen it.
    pub(super) changed_after_seen: Option<PathBuf>,
}

impl FileSystem {
    fn inode_of(&self, file: &Path) -> Result<usize> {
        self.names
            .get(file)
            .copied()
            .ok_or(ErrorKind::NotFound.into())
    }

    fn check_absent(&self, file: &Path) -> Result<()> {
        if self.names.contains_key(file) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        Ok(())
    }

    /// Makes a change visible. The change is not durable until its folder is synced.
    fn change_names(&mut self, change: NameChange) {
        change.apply(&mut self.names);
        if let NameChange::Create { path, .. } | NameChange::Rename { to: path, .. } = &change {
            self.show_to_reader(path);
            if self.reappeared.is_none() && self.taken.contains(path) {
                self.reappeared = Some(path.clone());
            }
        }
        self.unsynced_changes.push(change);
    }

    /// Records the content that the reader sees in a file, if the file is visible to the reader.
    fn show_to_reader(&mut self, file: &Path) {
        let is_hidden = file
            .file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(['.', '_']));
        // `CHECKPOINTS` is the path of the job's checkpoint folder.
        if is_hidden || file.starts_with(CHECKPOINTS) {
            return;
        }
        let Ok(inode) = self.inode_of(file) else {
            return;
        };
        let content = &self.inodes[inode].bytes;
        let first_content = self
            .seen
            .entry(file.into())
            .or_insert_with(|| content.clone());
        if first_content != content && self.changed_after_seen.is_none() {
            self.changed_after_seen = Some(file.into());
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.names.keys()
    }

    /// Returns the names of the files that are directly in a folder.
    pub(super) fn list(&self, folder: &Path) -> Vec<String> {
        self.paths()
            .filter(|path| path.parent() == Some(folder))
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into()))
            .collect()
    }

    pub(super) fn read(&self, file: &Path) -> Result<Vec<u8>> {
        Ok(self.inodes[self.inode_of(file)?].bytes.clone())
    }

    /// Creates a file. Fails if the file exists.
    pub(super) fn create(&mut self, file: &Path, bytes: &[u8]) -> Result<()> {
        self.check_absent(file)?;
        let inode = self.inodes.len();
        self.inodes.push(Inode {
            bytes: bytes.into(),
            ..Inode::default()
        });
        self.change_names(NameChange::Create {
            path: file.into(),
            inode,
        });
        Ok(())
    }

    pub(super) fn append(&mut self, file: &Path, bytes: &[u8]) -> Result<()> {
        let inode = self.inode_of(file)?;
        self.inodes[inode].bytes.extend(bytes);
        self.show_to_reader(file);
        Ok(())
    }

    /// Makes a file's content durable if the sync `succeeds`, and otherwise records the failure.
    pub(super) fn sync(&mut self, file: &Path, succeeds: bool) -> Result<()> {
        let index = self.inode_of(file)?;
        let inode = &mut self.inodes[index];
        if !succeeds && inode.synced_len < inode.bytes.len() {
            inode.has_failed_sync = true;
        }
        if !inode.has_failed_sync {
            inode.synced_len = inode.bytes.len();
        }
        Ok(())
    }

    /// Makes the changes to a folder's entries durable.
    pub(super) fn sync_folder(&mut self, folder: &Path) {
        for change in self
            .unsynced_changes
            .extract_if(.., |change| change.folder() == Some(folder))
        {
            change.apply(&mut self.durable_names);
        }
    }

    /// Renames a file. Fails if `to` exists.
    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        // A missing source is reported before an existing target.
        self.inode_of(from)?;
        self.check_absent(to)?;
        self.replace(from, to)
    }

    /// Renames a file, and replaces `to` if it exists.
    pub(super) fn replace(&mut self, from: &Path, to: &Path) -> Result<()> {
        let inode = self.inode_of(from)?;
        self.change_names(NameChange::Rename {
            from: from.into(),
            to: to.into(),
            inode,
        });
        Ok(())
    }

    pub(super) fn remove(&mut self, file: &Path) {
        self.change_names(NameChange::Remove { path: file.into() });
    }

    /// Lets the reader take the first part file away, durably.
    pub(super) fn take_part_file(&mut self) {
        let is_part_file = |file: &&PathBuf| {
            self.names.contains_key(*file) && file.to_string_lossy().contains("part-")
        };
        if let Some(file) = self.seen.keys().find(is_part_file).cloned() {
            self.remove(&file);
            self.sync_folder(file.parent().unwrap_or(&file));
            self.taken.insert(file);
        }
    }

    /// Simulates a power cut. A random subset of the unsynced changes to folders survives. Each
    /// file keeps a random prefix of its unsynced bytes, and that prefix may turn into zeros.
    pub(super) fn cut_power(&mut self, random: &mut impl Rng) {
        for change in self.unsynced_changes.drain(..) {
            let survives: bool = random.random();
            if survives {
                change.apply(&mut self.durable_names);
            }
        }
        self.names = self.durable_names.clone();

        for inode in &mut self.inodes {
            let surviving_len = random.random_range(inode.synced_len..=inode.bytes.len());
            inode.bytes.truncate(surviving_len);
            let is_zeroed: bool = random.random();
            if is_zeroed {
                inode.bytes[inode.synced_len..].fill(0);
            }
            inode.synced_len = inode.bytes.len();
            inode.has_failed_sync = false;
        }

        let files: Vec<_> = self.paths().cloned().collect();
        for file in &files {
            self.show_to_reader(file);
        }
    }
}
