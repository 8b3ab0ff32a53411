//! Keeps track of the other folders to which rotation moves a followed log, as logrotate does with
//! its `olddir` setting. Such a folder is an *old directory* of the log.
//!
//! A *log* is a log file's path, such as `app.log`, and a *numbered name* is one such as
//! `app.log.1`. An *entry* (`Seen`) is what the source stores about one file.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::content::ContentCache;
use super::names::Listing;
use super::rotation::{is_written_since, known_text};
use super::seen::Seen;
use crate::files::folder_of;

/// The old directories of a source's logs.
#[derive(Default)]
pub(super) struct OldDirs {
    /// The folder that the user has named for every log, relative to the log's own folder.
    pub(super) stated: Option<PathBuf>,
    /// The subfolders in which this run has found a rotated file, by the path of the file's log.
    found: HashMap<PathBuf, BTreeSet<PathBuf>>,
}

impl OldDirs {
    /// Returns the old directories of a log. The paths in the log's `entries` show the folders that
    /// earlier runs have found.
    pub(super) fn of(&self, log: &Path, entries: &[Seen]) -> BTreeSet<PathBuf> {
        let own = folder_of(log);
        let mut folders = self.found.get(log).cloned().unwrap_or_default();
        folders.extend(self.stated.iter().map(|stated| own.join(stated)));
        for seen in entries {
            folders.insert(folder_of(&seen.piece.path).into());
        }
        folders.remove(own);
        folders
    }

    /// Looks for an entry's missing file in the subfolders of its log's folder. Returns whether
    /// that has revealed another old directory. A subfolder that has a log of the same name keeps
    /// that log's rotated files, and is passed over.
    pub(super) fn search(&mut self, seen: &Seen, contents: &mut ContentCache) -> io::Result<bool> {
        let Some(log) = &seen.log else {
            return Ok(false);
        };
        let name = log.file_name().unwrap_or_default();
        let mut listing = Listing::default();
        for child in folder_of(log).read_dir().into_iter().flatten().flatten() {
            let folder = log.with_file_name(child.file_name());
            let namesake = folder.join(name);
            if !folder.is_dir() || namesake.exists() {
                continue;
            }
            for file in listing.numbered_files(&namesake) {
                // An archive that is still being written may turn out to have the entry's text.
                let is_rotated_file = file.identity == seen.identity
                    || (is_written_since(&file, seen.date())
                        && (contents.starts_with(&file, known_text(seen))?
                            || contents.is_unfinished_archive(&file)?));
                if is_rotated_file {
                    return Ok(self.found.entry(log.clone()).or_default().insert(folder));
                }
            }
        }
        Ok(false)
    }
}
