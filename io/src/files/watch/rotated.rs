//! Finds the files that rotation has moved or copied out of a watched source's pattern, as from
//! `app.log` to `app.log.1` under `*.log`.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. A rotated file's *log* is the path that the file is named after.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::Tracked;
use super::content::head;
use super::names::{Listing, Numbering, numbering, regular_file};
use super::rotation::{is_written_since, unreadable_archive_loss};
use super::seen::{FoundFile, Seen};
use crate::files::folder_of;

/// The files that have the name of a missing file, with a number or a compression extension added.
#[derive(Default)]
pub(super) struct RotatedFiles {
    listing: Listing,
    /// The files, by the path that they are named after.
    by_log: HashMap<PathBuf, Vec<FoundFile>>,
    /// The files that are recent enough to have the text of a missing file.
    pub(super) possible_copies: BTreeMap<PathBuf, FoundFile>,
    /// The log of each possible copy that was written after the log was last read.
    logs_of_newer: HashMap<PathBuf, PathBuf>,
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
        let files = self.by_log.entry(log.clone());
        let files = files.or_insert_with(|| {
            let mut files = self.listing.numbered_files(log);
            let mut folders = self.listing.subfolders(log);
            folders.extend(old_dir.map(|folder| folder_of(log).join(folder)));
            for folder in folders {
                for file in self.listing.numbered_files_in(&folder, log) {
                    self.logs_of_moved.insert(file.path.clone(), log.clone());
                    files.push(file);
                }
            }
            files
        });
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

    /// Picks out those of the `unmatched` possible copies that were both written and rotated since
    /// the previous poll, and returns an entry for each, oldest first. `entries` has the poll's
    /// other entries.
    pub(super) fn never_seen(
        &self,
        mut unmatched: Vec<FoundFile>,
        entries: &[Tracked],
        old_dir: Option<&Path>,
    ) -> io::Result<Vec<Tracked>> {
        let mut new_entries = Vec::new();
        if unmatched.is_empty() {
            return Ok(new_entries);
        }
        let mut files_by_log: HashMap<&Path, Vec<FoundFile>> = HashMap::new();
        for Tracked { seen, found } in entries {
            let log = seen.log.as_ref().unwrap_or(&seen.piece.path);
            files_by_log.entry(log).or_default().extend(found.clone());
        }
        // A backup is older than the file that it was made from, and must be compared with it.
        unmatched.sort_by_key(|file| (Reverse(file.modified), file.is_compressed()));
        for file in unmatched {
            let Some(log) = self.logs_of_newer.get(&file.path) else {
                continue;
            };
            let others = files_by_log.entry(log).or_default();
            // A file in a subfolder that this log has not used may belong to another log.
            let folder = folder_of(&file.path);
            let is_own_folder = folder == folder_of(log)
                || old_dir.is_some_and(|old_dir| folder == folder_of(log).join(old_dir))
                || others.iter().any(|other| folder == folder_of(&other.path));
            // A name such as `app.1.log` counts only if this log has another file named so.
            let form = numbering(log, &file.path);
            let is_own_name = form == Some(Numbering::Certain)
                || others
                    .iter()
                    .any(|other| numbering(log, &other.path) == form);
            if !is_own_folder || !is_own_name {
                continue;
            }
            let start = head(&file)?;
            let mut is_copy = start.is_empty();
            for other in others.iter() {
                is_copy = is_copy || head(other)?.starts_with(&start);
            }
            if !is_copy {
                let mut seen = Seen::new(&file);
                seen.log = Some(log.clone());
                others.push(file.clone());
                let found = Some(file);
                new_entries.push(Tracked { seen, found });
            }
        }
        new_entries.reverse();
        Ok(new_entries)
    }
}
