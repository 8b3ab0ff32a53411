//! Finds the files that a watched log was rotated to without any poll having seen them as the log,
//! and tells them from backups, whose lines are in another file too.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. A rotated file's *log* is the path that the file is named after.
//!
//! A file can be a backup only if another file starts with all of its text. Its name then decides.
//! A rotation tool names all of a log's files in one style, and a backup is named in another.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::content::{
    ContentCache, head, is_single_line, repeats_after_first_line, repeats_itself,
};
use super::names::{Numbering, numbering, without_compression};
use super::seen::{FoundFile, Seen};
use super::{PollResult, Tracked};
use crate::files::folder_of;

/// The search for unseen rotations during one poll.
pub(super) struct UnseenRotations<'a> {
    /// The log of each rotated file that was written after that log was last read.
    pub(super) logs_of_newer: &'a HashMap<PathBuf, PathBuf>,
    /// The logs whose last read text is in no file any more.
    pub(super) missing_logs: HashSet<PathBuf>,
    /// The folder to which the user says that rotation moves a log.
    pub(super) old_dir: Option<&'a Path>,
    /// Whether the user accepts that a file which may repeat lines is read.
    pub(super) allows_duplicates: bool,
    pub(super) result: &'a mut PollResult,
}

impl UnseenRotations<'_> {
    /// Adds an entry, oldest first, for each of the `unmatched` files that was both written and
    /// rotated since the previous poll.
    pub(super) fn add(&mut self, mut unmatched: Vec<FoundFile>) -> io::Result<()> {
        if unmatched.is_empty() {
            return Ok(());
        }
        let mut files_by_log: HashMap<PathBuf, Vec<FoundFile>> = HashMap::new();
        for Tracked { seen, found } in &self.result.entries {
            let log = seen.log.as_ref().unwrap_or(&seen.piece.path);
            let files = files_by_log.entry(log.clone()).or_default();
            files.extend(found.clone());
        }
        // Each backup must come after the file that it was made from, to be compared with it.
        unmatched.sort_by_cached_key(|file| {
            let log = self.logs_of_newer.get(&file.path);
            let others = log.and_then(|log| files_by_log.get(log));
            let is_usual = others.is_some_and(|others| is_named_like_any(file, others));
            (!is_usual, Reverse(file.modified), file.is_compressed())
        });
        let mut new_entries = Vec::new();
        for file in unmatched {
            let Some(log) = self.logs_of_newer.get(&file.path) else {
                continue;
            };
            let others = files_by_log.entry(log.clone()).or_default();
            if self.belongs_to(&file, log, others) && self.is_input(&file, others)? {
                if self.missing_logs.remove(log) {
                    self.result.losses.push(format!(
                        "{} has been rotated to {}, and the earlier file that the job was reading \
                         has gone, so lines may be lost",
                        log.display(),
                        file.path.display(),
                    ));
                }
                let mut seen = Seen::new(&file);
                seen.log = Some(log.clone());
                others.push(file.clone());
                let found = Some(file);
                new_entries.push(Tracked { seen, found });
            }
        }
        new_entries.reverse();
        new_entries.sort_by_key(|entry| entry.found.as_ref().map(|file| file.modified));
        self.result.entries.extend(new_entries);
        Ok(())
    }

    /// Returns whether a file's folder and name show that it is from `log`, and not from another.
    fn belongs_to(&self, file: &FoundFile, log: &Path, others: &[FoundFile]) -> bool {
        let mut other_paths = others.iter().map(|other| &other.path);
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

    /// Returns whether a file has lines of its own, and reports the file if that is in doubt.
    fn is_input(&mut self, file: &FoundFile, others: &[FoundFile]) -> io::Result<bool> {
        // A file that is being compressed or unpacked has only a part of its text so far.
        let start = head(file)?;
        let plain_path = without_compression(&file.path);
        let mut contents = ContentCache::default();
        let mut original = None;
        for other in others {
            if !head(other)?.starts_with(&start) {
                continue;
            }
            if start.is_empty() || without_compression(&other.path) == plain_path {
                return Ok(false);
            }
            if original.is_none() && contents.starts_with_file(other, file)? {
                original = Some(other);
            }
        }
        let Some(original) = original else {
            return Ok(!start.is_empty());
        };

        let is_repetitive = repeats_itself(original)? || repeats_after_first_line(original)?;
        let has_rotated_files = others.iter().any(|other| !other.is_live);
        let is_usual = is_named_like_any(file, others);
        let name = file.path.display();
        let original_name = original.path.display();
        if !is_usual && (has_rotated_files || !is_repetitive) {
            let notice =
                format!("{name} is a copy of the start of {original_name}, and is not read");
            self.result.notices.push(notice);
            return Ok(false);
        }
        // Files often share a header, and every file of a repetitive log starts alike.
        if self.allows_duplicates || (is_usual && (is_repetitive || is_single_line(file)?)) {
            let notice =
                format!("{name} starts like {original_name}, but is read as a rotated file");
            self.result.notices.push(notice);
            return Ok(true);
        }
        self.result.possible_backups.push(format!(
            "it cannot be told whether {name} is a backup of {original_name}, or a rotated file \
             with the same lines"
        ));
        Ok(false)
    }
}

/// Returns whether a file is named in the style of one of a log's rotated files.
fn is_named_like_any(file: &FoundFile, others: &[FoundFile]) -> bool {
    let style = name_style(&file.path);
    let mut rotated = others.iter().filter(|other| !other.is_live);
    rotated.any(|other| name_style(&other.path) == style)
}

/// Returns a file's name with a placeholder for each number, such as `app.log.#` for `app.log.2.gz`
/// and `app.log-@` for `app.log-20270104`.
fn name_style(path: &Path) -> Vec<u8> {
    let path = without_compression(path);
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let parts = name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let placeholder = |part: &[u8]| match part {
        [b'0'..=b'9', _, _, _, ..] => b'@',
        [b'1'..=b'9'] | [_, _, ..] => b'#',
        // A lone 0 is kept, since `app.log.0` is a common name for a backup.
        _ => part[0],
    };
    parts.map(placeholder).collect()
}
