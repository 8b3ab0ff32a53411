//! Polls the files of a watched source, which reads every file that matches a glob pattern.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. An entry is *lost* if its file has been removed or truncated. Its text may have
//! moved to a new file, as it does under `gzip app.log` and under copy-and-truncate rotation. The
//! new file then takes over the entry, and is read on from the entry's position. A file is
//! *repacked* if it has only been compressed or decompressed. A *sample* is a checksum of both ends
//! of a file's first bytes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::time::Timestamp;

use super::names::{Numbering, numbering, without_compression};
use super::replacements::{Extent, has_read_text, is_distinctive};
use super::seen::{FoundFile, Seen};
use super::{PollResult, SETTLE_TIME, Tracked, live_files, unreadable_at};
use crate::files::Files;
use crate::files::format::Decode;

/// One poll of a watched source.
pub(super) struct WatchPoll<'a, F, T> {
    pub(super) files: &'a Files<F, T>,
    /// Whether each file is complete when it appears.
    pub(super) are_whole: bool,
    /// Whether the user accepts that a file which may repeat lines is read.
    pub(super) allows_duplicates: bool,
    /// How long an entry is kept after its file has gone.
    pub(super) missing_file_timeout: Duration,
    pub(super) now: Timestamp,
}

impl<T, F: Decode<T>> WatchPoll<'_, F, T> {
    /// Finds each entry's file again, and adds the new files in order of their names.
    pub(super) fn run(&self, entries: &[Seen]) -> Result<PollResult> {
        let unreadable = |error| unreadable_at(&self.files.path, error);
        let mut unclaimed = live_files(&self.files.path, &self.files.selection, entries)?;
        let mut result = PollResult::default();
        // The indices of the entries whose files no longer start with what was read.
        let mut truncated = BTreeSet::new();
        for mut seen in entries.iter().cloned() {
            let mut found = None;
            if let Some(file) = unclaimed.get(&seen.identity) {
                if seen.is_start_of(file).map_err(unreadable)? {
                    seen.move_to(file);
                    found = unclaimed.remove(&seen.identity);
                } else {
                    truncated.insert(result.entries.len());
                }
            }
            result.entries.push(Tracked { seen, found });
        }
        let mut new_files: Vec<FoundFile> = unclaimed.into_values().collect();
        new_files.sort_by(|left, right| left.path.cmp(&right.path));
        result
            .entries
            .extend(new_files.into_iter().map(|file| Tracked {
                seen: Seen::new(&file),
                found: Some(file),
            }));

        let superseded = match self.follow_moved_text(&mut result, &truncated) {
            Ok(superseded) => superseded,
            // A file has gone during the poll. The next poll finds out where it is.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(PollResult::inconclusive());
            }
            Err(error) => return Err(unreadable(error)),
        };
        for (index, mut entry) in std::mem::take(&mut result.entries).into_iter().enumerate() {
            if superseded.contains(&index) {
                continue;
            }
            let is_gone = entry.found.is_none()
                && (truncated.contains(&index)
                    || self.now >= entry.seen.observe(None, self.now) + self.missing_file_timeout);
            if !is_gone {
                result.entries.push(entry);
            } else if entry.seen.has_unread() {
                result.losses.push(format!(
                    "{} has gone or been replaced before all of it was read",
                    entry.seen.piece.name()
                ));
            }
        }
        Ok(result)
    }

    /// Points each lost entry at the unread file that has its text, if there is one. Returns the
    /// indices of those files' own entries, which are no longer needed.
    fn follow_moved_text(
        &self,
        result: &mut PollResult,
        truncated: &BTreeSet<usize>,
    ) -> io::Result<HashSet<usize>> {
        let mut superseded = HashSet::new();
        let mut unread = Vec::new();
        for (index, Tracked { seen, found }) in result.entries.iter().enumerate() {
            if let Some(file) = found
                && file.size > 0
                && seen.size == 0
                && seen.piece.progress.is_none()
            {
                unread.push((index, file.clone()));
            }
        }
        if unread.is_empty() {
            return Ok(superseded);
        }
        let mut entries_by_name: HashMap<PathBuf, Vec<usize>> = HashMap::new();
        for (index, entry) in result.entries.iter().enumerate() {
            let name = without_compression(&entry.seen.piece.path);
            entries_by_name.entry(name).or_default().push(index);
        }

        for (index, file) in unread {
            let names = possible_original_names(&file.path);
            let by_name = names.iter().filter_map(|name| entries_by_name.get(name));
            let mut named_after: Vec<usize> = by_name.flatten().copied().collect();
            named_after.retain(|&other| result.entries[other].seen.piece.path != file.path);
            match self.find_original(&result.entries, &file, &named_after, truncated)? {
                Some(original) => {
                    take_over(&mut result.entries[original], file, &mut result.notices)?;
                    superseded.insert(index);
                }
                None => self.check_copy(result, index, &file, &named_after, truncated)?,
            }
        }
        Ok(superseded)
    }

    /// Returns the index of the lost entry whose text has moved to `file`. `named_after` has the
    /// indices of the entries whose names start the file's name.
    fn find_original(
        &self,
        entries: &[Tracked],
        file: &FoundFile,
        named_after: &[usize],
        truncated: &BTreeSet<usize>,
    ) -> io::Result<Option<usize>> {
        let mut candidates = named_after.to_vec();
        // The copy of a truncated file may have any name. The samples rule most files out quickly.
        for &other in truncated {
            let lost = &entries[other].seen;
            if lost.piece.path != file.path
                && lost.size <= file.size
                && file.sample(lost.size)? == lost.sample
            {
                candidates.push(other);
            }
        }
        for other in candidates {
            let Tracked { seen, found } = &entries[other];
            let is_rotation = truncated.contains(&other) && named_after.contains(&other);
            if found.is_none() && self.has_moved_to(seen, file, is_rotation)? {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }

    /// Returns whether the text of a lost entry has moved to `file`. `is_rotation` says that the
    /// entry's file has been truncated, and that `file` is named after it.
    fn has_moved_to(&self, lost: &Seen, file: &FoundFile, is_rotation: bool) -> io::Result<bool> {
        let is_repacked = without_compression(&lost.piece.path) == without_compression(&file.path);
        if lost.piece.progress.is_none() {
            return Ok(is_repacked);
        }
        if is_repacked && has_read_text(file, lost, self.files, Extent::Whole) {
            return Ok(true);
        }
        let may_have_more = is_rotation
            || file.modified == lost.modified
            || (!self.are_whole && is_distinctive(lost, file)?);
        Ok(may_have_more && has_read_text(file, lost, self.files, Extent::Start))
    }

    /// Checks whether the unread file of the entry at `index` is the copy that rotation makes before
    /// it truncates a file. Such a copy waits for the truncation. If the original has been read
    /// beyond the end of the copy by then, the copy has nothing new.
    fn check_copy(
        &self,
        result: &mut PollResult,
        index: usize,
        file: &FoundFile,
        named_after: &[usize],
        truncated: &BTreeSet<usize>,
    ) -> io::Result<()> {
        for other in named_after {
            let Tracked { seen, found } = &result.entries[*other];
            let (identity, read_bytes) = (seen.identity, seen.size);
            let original_path = seen.piece.path.clone();
            if let Some(original) = found {
                if original.sample(file.size)? == file.sample(file.size)? {
                    let copy = &mut result.entries[index].seen;
                    copy.copy_of = Some(identity);
                    if self.now < copy.observe(Some(file), self.now) + SETTLE_TIME {
                        result.paused_files.push(file.path.clone());
                    }
                }
            } else if truncated.contains(other) && file.size < read_bytes {
                let copy = &mut result.entries[index].seen;
                if copy.copy_of == Some(identity) {
                    return copy.skip_to_end(file);
                }
                let is_rotated = numbering(&original_path, &file.path) == Some(Numbering::Certain);
                if is_rotated && !self.allows_duplicates {
                    result.possible_backups.push(format!(
                        "it cannot be told whether {} only has lines that were read from {} before \
                         that file was truncated",
                        file.path.display(),
                        original_path.display(),
                    ));
                    return copy.skip_to_end(file);
                }
            }
        }
        Ok(())
    }
}

/// Points a lost entry at the file to which its text has moved.
fn take_over(lost: &mut Tracked, file: FoundFile, notices: &mut Vec<String>) -> io::Result<()> {
    let seen = &mut lost.seen;
    notices.push(format!(
        "{} has the text of {}, and is read on from where that file was",
        file.path.display(),
        seen.piece.name(),
    ));
    let was_skipped = seen.piece.progress.is_none() && seen.size > 0;
    seen.move_to(&file);
    if was_skipped {
        seen.skip_to_end(&file)?;
    } else {
        seen.forget_bytes();
    }
    lost.found = Some(file);
    Ok(())
}

/// Returns the uncompressed names of the files that a file may be a copy of: its own name, and each
/// start of it that ends before a separator. `app.log.1.gz` gives `app.log.1`, `app.log` and `app`.
fn possible_original_names(path: &Path) -> Vec<PathBuf> {
    let path = without_compression(path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let separators = name.rmatch_indices(['.', '-', '_']);
    let mut names = vec![path.clone()];
    names.extend(separators.map(|(end, _)| path.with_file_name(&name[..end])));
    names
}
