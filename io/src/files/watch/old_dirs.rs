//! Keeps track of the other folders to which rotation moves a followed log, as logrotate does with
//! its `olddir` setting. Such a folder is an *old directory* of the log.
//!
//! A *log* is a log file's path, such as `app.log`, and a *numbered name* is one such as
//! `app.log.1`. An *entry* (`Seen`) is what the source stores about one file.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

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

    /// Looks in the subfolders of a log's folder for the file that an entry's lines have been
    /// rotated to. `known` has the log's known old directories. If the entry's file was empty, only its identity can prove a match.
    pub(super) fn search(
        &mut self,
        log: &Path,
        seen: &Seen,
        known: &BTreeSet<PathBuf>,
        listing: &mut Listing,
        contents: &mut ContentCache,
    ) -> io::Result<Search> {
        let mut result = Search::Nothing;
        let known_paths: Vec<_> = known.iter().flat_map(fs::canonicalize).collect();
        for folder in listing.subfolders(log) {
            for file in listing.numbered_files_in(&folder, log) {
                if fs::canonicalize(&folder).is_ok_and(|path| known_paths.contains(&path)) {
                    break;
                }
                // An archive that is still being written may turn out to have the entry's text.
                let has_text = seen.size > 0
                    && is_written_since(&file, seen.date())
                    && (contents.starts_with(&file, known_text(seen))?
                        || contents.is_unfinished_archive(&file)?);
                if has_text || file.identity == seen.identity {
                    self.found.entry(log.into()).or_default().insert(folder);
                    return Ok(Search::Found);
                }
                if seen.size == 0
                    && file.modified > seen.date()
                    && contents.text_size(&file)? != Some(0)
                {
                    result = Search::Doubt(format!(
                        "it cannot be told whether {} has been rotated out of {} (to have it \
                         read, name its folder with `old_dir`)",
                        file.path.display(),
                        log.display(),
                    ));
                }
            }
        }
        Ok(result)
    }
}

/// The result of a search for a further old directory.
pub(super) enum Search {
    Nothing,
    Found,
    /// The description of a file that may or may not have been rotated out of the log.
    Doubt(String),
}
