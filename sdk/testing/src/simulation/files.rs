//! Files in memory, which a power cut treats as a real disk may.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Result};
use std::path::{Path, PathBuf};

use rand::Rng;

#[derive(Default)]
struct Content {
    bytes: Vec<u8>,
    /// How many of them are durable.
    synced: usize,
    /// Whether a sync has failed. As on Linux, a later one then succeeds without saving what that lost.
    is_spoilt: bool,
}

/// A change to a folder: a name that goes, and one that comes with its file. A renaming has both.
struct Change(Option<PathBuf>, Option<(PathBuf, usize)>);

/// Every folder exists.
#[derive(Default)]
pub(super) struct Files {
    contents: Vec<Content>,
    names: BTreeMap<PathBuf, usize>,
    durable_names: BTreeMap<PathBuf, usize>,
    unsynced: Vec<Change>,
    /// What a reader found in each file whose name is not hidden, when it first appeared.
    pub(super) seen: BTreeMap<PathBuf, Vec<u8>>,
    /// The files that a reader has taken away.
    pub(super) taken: BTreeSet<PathBuf>,
    /// One of those that has appeared again.
    pub(super) repeated: Option<PathBuf>,
    /// A file that a reader has found in two states.
    pub(super) torn: Option<PathBuf>,
}

impl Change {
    fn apply(&self, names: &mut BTreeMap<PathBuf, usize>) {
        self.0.iter().for_each(|gone| _ = names.remove(gone));
        names.extend(self.1.clone());
    }

    fn is_in(&self, folder: &Path) -> bool {
        self.1
            .as_ref()
            .map(|(name, _)| name)
            .or(self.0.as_ref())
            .and_then(|name| name.parent())
            == Some(folder)
    }
}

impl Files {
    fn find(&self, file: &Path) -> Result<usize> {
        self.names
            .get(file)
            .copied()
            .ok_or(ErrorKind::NotFound.into())
    }

    fn check_free(&self, file: &Path) -> Result<()> {
        if self.names.contains_key(file) {
            Err(ErrorKind::AlreadyExists.into())
        } else {
            Ok(())
        }
    }

    fn change(&mut self, change: Change) {
        change.apply(&mut self.names);
        change.1.iter().for_each(|(name, _)| self.look_at(name));
        self.repeated = self.repeated.take().or(change
            .1
            .as_ref()
            .and_then(|(name, _)| self.taken.get(name))
            .cloned());
        self.unsynced.push(change);
    }

    fn look_at(&mut self, file: &Path) {
        let is_hidden = |path: &Path| {
            path.file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(['.', '_']))
        };
        if let Ok(content) = self.find(file).map(|content| &self.contents[content].bytes)
            && !is_hidden(file)
            && !file.starts_with(super::CHECKPOINTS)
            && self
                .seen
                .entry(file.into())
                .or_insert_with(|| content.clone())
                != content
        {
            self.torn.get_or_insert(file.into());
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.names.keys()
    }

    pub(super) fn list(&self, folder: &Path) -> Vec<String> {
        let inside = self.paths().filter(|path| path.parent() == Some(folder));
        inside
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into()))
            .collect()
    }

    pub(super) fn read(&self, file: &Path) -> Result<Vec<u8>> {
        Ok(self.contents[self.find(file)?].bytes.clone())
    }

    pub(super) fn create(&mut self, file: &Path, bytes: &[u8]) -> Result<()> {
        self.check_free(file)?;
        self.contents.push(Content {
            bytes: bytes.into(),
            ..Content::default()
        });
        self.change(Change(None, Some((file.into(), self.contents.len() - 1))));
        Ok(())
    }

    pub(super) fn append(&mut self, file: &Path, bytes: &[u8]) -> Result<()> {
        let content = self.find(file)?;
        self.contents[content].bytes.extend(bytes);
        self.look_at(file);
        Ok(())
    }

    pub(super) fn sync(&mut self, file: &Path, succeeds: bool) -> Result<()> {
        let content = self.find(file)?;
        let content = &mut self.contents[content];
        content.is_spoilt |= !succeeds && content.synced < content.bytes.len();
        if !content.is_spoilt {
            content.synced = content.bytes.len();
        }
        Ok(())
    }

    pub(super) fn sync_folder(&mut self, folder: &Path) {
        self.unsynced
            .extract_if(.., |change| change.is_in(folder))
            .for_each(|change| change.apply(&mut self.durable_names));
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path, replaces: bool) -> Result<()> {
        let content = self.find(from)?;
        if !replaces {
            self.check_free(to)?;
        }
        self.change(Change(Some(from.into()), Some((to.into(), content))));
        Ok(())
    }

    pub(super) fn remove(&mut self, file: &Path) {
        self.change(Change(Some(file.into()), None));
    }

    /// A reader moves the first part file elsewhere, durably.
    pub(super) fn take_part(&mut self) {
        let is_part = |file: &&PathBuf| {
            self.names.contains_key(*file) && file.to_string_lossy().contains("part-")
        };
        if let Some(part) = self.seen.keys().find(is_part).cloned() {
            self.remove(&part);
            self.sync_folder(part.parent().unwrap_or(&part));
            self.taken.insert(part);
        }
    }

    /// Keeps any subset of the changes to folders that were not synced, and any part of such writes.
    pub(super) fn cut_power(&mut self, random: &mut impl Rng) {
        self.unsynced
            .drain(..)
            .filter(|_| random.random())
            .for_each(|change| change.apply(&mut self.durable_names));
        self.names = self.durable_names.clone();
        for Content {
            bytes,
            synced,
            is_spoilt,
        } in &mut self.contents
        {
            bytes.truncate(random.random_range(*synced..=bytes.len()));
            if random.random() {
                bytes[*synced..].fill(0);
            }
            (*synced, *is_spoilt) = (bytes.len(), false);
        }
        Vec::from_iter(self.paths().cloned())
            .iter()
            .for_each(|file| self.look_at(file));
    }
}
