//! Finds the files that rotation has moved or copied out of a watched source's pattern, as from
//! `app.log` to `app.log.1` under `*.log`.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. A rotated file's *log* is the path that the file is named after.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use panewise_sdk::time::Timestamp;

use super::names::{Listing, regular_file};
use super::rotation::{is_written_since, unreadable_archive_loss};
use super::seen::{FoundFile, Seen};
use crate::files::folder_of;

/// The files that have the name of a missing file, with a number or a compression extension added.
#[derive(Default)]
pub(super) struct RotatedFiles {
    listing: Listing,
    /// The files, by the path that they are named after.
    by_log: HashMap<PathBuf, Rc<[FoundFile]>>,
    /// The files that are recent enough to have the text of a missing file.
    pub(super) possible_copies: BTreeMap<PathBuf, FoundFile>,
    /// The log of each possible copy that was written after the log was last read.
    pub(super) logs_of_newer: HashMap<PathBuf, PathBuf>,
    /// For each file in another folder, the path that it is named after.
    pub(super) logs_of_moved: HashMap<PathBuf, PathBuf>,
}

impl RotatedFiles {
    /// Returns an entry's own file if it has been renamed. Otherwise notes its possible copies.
    /// The search covers the file's folder, its subfolders, and `old_dir`.
    pub(super) fn find(
        &mut self,
        seen: &Seen,
        old_dir: Option<&Path>,
    ) -> io::Result<Option<FoundFile>> {
        let is_own = |file: &FoundFile| file.identity == seen.identity;
        if seen.log.is_some()
            && let Some(file) = regular_file(seen.piece.path.clone()).filter(is_own)
        {
            return Ok(seen.is_start_of(&file)?.then_some(file));
        }
        let log = seen.log.as_ref().unwrap_or(&seen.piece.path);
        let files = self.files_of(log, old_dir);
        let own = files.iter().find(|file| is_own(file)).cloned();
        // An entry that has been rotated before says nothing about the log's newer files.
        let is_log = seen.log.is_none();
        for file in files.iter().filter(|file| !is_own(file)) {
            if !is_written_since(file, seen.modified) || (own.is_some() && !is_log) {
                continue;
            }
            self.possible_copies.insert(file.path.clone(), file.clone());
            if is_log && file.modified > seen.modified {
                self.logs_of_newer.insert(file.path.clone(), log.clone());
            }
        }
        match own {
            Some(file) if seen.is_start_of(&file)? => Ok(Some(file)),
            _ => Ok(None),
        }
    }

    /// Notes the files that a log has been rotated to after the time `since`.
    pub(super) fn find_newer(&mut self, log: &Path, since: Timestamp, old_dir: Option<&Path>) {
        let files = self.files_of(log, old_dir);
        for file in files.iter().filter(|file| file.modified > since) {
            self.possible_copies.insert(file.path.clone(), file.clone());
            self.logs_of_newer.insert(file.path.clone(), log.into());
        }
    }

    /// Returns the files that are named after a log.
    fn files_of(&mut self, log: &Path, old_dir: Option<&Path>) -> Rc<[FoundFile]> {
        let files = self.by_log.entry(log.into()).or_insert_with(|| {
            let mut files = self.listing.numbered_files(log);
            let mut folders = self.listing.subfolders(log);
            folders.extend(old_dir.map(|folder| folder_of(log).join(folder)));
            for folder in folders {
                for file in self.listing.numbered_files_in(&folder, log) {
                    self.logs_of_moved.insert(file.path.clone(), log.into());
                    files.push(file);
                }
            }
            files.into()
        });
        Rc::clone(files)
    }

    /// Describes the loss if an entry's missing log has been written to, and then rotated into a
    /// format that cannot be read.
    pub(super) fn unreadable_loss(&mut self, seen: &Seen) -> Option<String> {
        let log = &seen.piece.path;
        let archives = self.listing.unreadable_archives(log);
        let newer = archives
            .iter()
            .find(|file| seen.is_live && file.modified > seen.date())?;
        Some(unreadable_archive_loss(log, newer))
    }
}
