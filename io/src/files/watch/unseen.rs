//! Finds the files that a watched log was rotated to without any poll having seen them as the log,
//! and tells them from backups, whose lines are in another file too.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. A rotated file's *log* is the path that the file is named after.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use super::content::{
    ContentCache, head, is_single_line, repeats_after_first_line, repeats_itself,
};
use super::names::{Numbering, numbering, without_compression};
use super::rotation::created;
use super::seen::{FoundFile, Seen};
use super::{PollResult, Tracked};
use crate::files::folder_of;

/// The search for unseen rotations during one poll.
pub(super) struct UnseenRotations<'a> {
    /// The log of each rotated file that was written after that log was last read.
    pub(super) logs_of_newer: &'a HashMap<PathBuf, PathBuf>,
    /// The folder to which the user says that rotation moves a log.
    pub(super) old_dir: Option<&'a Path>,
    /// Whether the user accepts that a file which may repeat lines is read.
    pub(super) allows_duplicates: bool,
    pub(super) result: &'a mut PollResult,
}

/// A present file of a log.
struct LogFile {
    file: FoundFile,
    /// Whether an earlier poll has read from the file.
    is_known: bool,
}

/// What a file is, given that another file of its log starts with all of its text.
enum Likeness {
    Backup,
    /// The file is a rotation that only happens to have the same lines.
    Coincidence,
    Unclear,
}

impl UnseenRotations<'_> {
    /// Adds an entry, oldest first, for each of the `unmatched` files that was both written and
    /// rotated since the previous poll.
    pub(super) fn add(&mut self, mut unmatched: Vec<FoundFile>) -> io::Result<()> {
        if unmatched.is_empty() {
            return Ok(());
        }
        let mut files_by_log: HashMap<PathBuf, Vec<LogFile>> = HashMap::new();
        for Tracked { seen, found } in &self.result.entries {
            let log = seen.log.as_ref().unwrap_or(&seen.piece.path);
            let is_known = seen.read_end().offset > 0;
            let file = found.clone().map(|file| LogFile { file, is_known });
            files_by_log.entry(log.clone()).or_default().extend(file);
        }
        // A backup is older than the file that it was made from, and must be compared with it.
        unmatched.sort_by_key(|file| (Reverse(file.modified), file.is_compressed()));
        let mut contents = ContentCache::default();
        let mut new_entries = Vec::new();
        for file in unmatched {
            let Some(log) = self.logs_of_newer.get(&file.path) else {
                continue;
            };
            let others = files_by_log.entry(log.clone()).or_default();
            if self.belongs_to(&file, log, others) && self.is_input(&file, others, &mut contents)? {
                let mut seen = Seen::new(&file);
                seen.log = Some(log.clone());
                let found = Some(file.clone());
                new_entries.push(Tracked { seen, found });
                let is_known = false;
                others.push(LogFile { file, is_known });
            }
        }
        self.result.entries.extend(new_entries.into_iter().rev());
        Ok(())
    }

    /// Returns whether a file's folder and name show that it is from `log`, and not from another.
    fn belongs_to(&self, file: &FoundFile, log: &Path, others: &[LogFile]) -> bool {
        let mut other_paths = others.iter().map(|other| &other.file.path);
        // A file in a subfolder that this log has not used may belong to another log.
        let folder = folder_of(&file.path);
        let old_dir = self.old_dir.map(|old_dir| folder_of(log).join(old_dir));
        let is_own_folder = folder == folder_of(log)
            || old_dir.is_some_and(|old_dir| folder == old_dir)
            || other_paths.clone().any(|path| folder == folder_of(path));
        // A name such as `app.1.log` counts only if this log has another file named so.
        let form = numbering(log, &file.path);
        let is_own_name = form == Some(Numbering::Certain)
            || other_paths.any(|path| numbering(log, path) == form);
        is_own_folder && is_own_name
    }

    /// Returns whether a file has lines of its own, and reports the file if that is unclear.
    fn is_input(
        &mut self,
        file: &FoundFile,
        others: &[LogFile],
        contents: &mut ContentCache,
    ) -> io::Result<bool> {
        let start = head(file)?;
        if start.is_empty() {
            return Ok(false);
        }
        let mut possible_original = None;
        for other in others {
            if !head(&other.file)?.starts_with(&start) {
                continue;
            }
            // A file that is being compressed has only a part of its text so far.
            if without_compression(&file.path) == without_compression(&other.file.path) {
                return Ok(false);
            }
            if contents.starts_with_file(&other.file, file)? {
                match likeness(file, other)? {
                    Likeness::Backup => return Ok(false),
                    Likeness::Coincidence => {}
                    Likeness::Unclear => possible_original = Some(&other.file),
                }
            }
        }
        match possible_original {
            Some(original) if !self.allows_duplicates => {
                self.result.possible_backups.push(format!(
                    "it cannot be told whether {} is a backup of {}, or a rotated file with the \
                     same lines",
                    file.path.display(),
                    original.path.display(),
                ));
                Ok(false)
            }
            _ => Ok(true),
        }
    }
}

/// Decides what `file` is, given that `original` starts with all of its text.
fn likeness(file: &FoundFile, original: &LogFile) -> io::Result<Likeness> {
    let LogFile {
        file: original,
        is_known,
    } = original;
    // Every file of a log that only repeats the same lines starts alike.
    if repeats_itself(original)? || repeats_after_first_line(original)? {
        return Ok(Likeness::Coincidence);
    }
    // A backup is written while its original is the log. A truncated log is older than its
    // rotations too, so the creation time counts only for a file that has been renamed.
    let began = created(original).filter(|_| !original.is_compressed());
    let was_the_log =
        *is_known || (!original.is_live && began.is_some_and(|at| at <= file.modified));
    if was_the_log && file.modified < original.modified {
        return Ok(Likeness::Backup);
    }
    // A single line is usually a header.
    if began.is_some_and(|at| at >= file.modified) || is_single_line(file)? {
        return Ok(Likeness::Coincidence);
    }
    Ok(Likeness::Unclear)
}
