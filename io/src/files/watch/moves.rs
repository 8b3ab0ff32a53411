//! Finds the new file to which a watched file's text has moved, as it does under `gzip app.log` and
//! under copy-and-truncate rotation. The new file is then read on from where the old one was.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. An entry is *lost* if its file has been removed or truncated, and *retired* if
//! the file has been missing for some time. A file is *live* if it matches the source's pattern, and
//! *repacked* if it has only been compressed or decompressed. A *sample* is a checksum of both ends of
//! a file's first bytes.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use panewise_sdk::time::Timestamp;

use super::content::head;
use super::names::{Numbering, numbering, unnumbered_name, without_compression};
use super::replacements::{Extent, has_read_text, is_distinctive};
use super::seen::{FoundFile, Seen};
use super::times::{is_precise, is_rounded_down};
use super::{PollResult, SETTLE_TIME, Tracked};
use crate::files::format::Decode;
use crate::files::pieces::Piece;
use crate::files::{Files, folder_of};

/// How many older lost files a new archive with an unrelated name is compared with.
const MAX_OLDER_CANDIDATES: usize = 32;

/// The search for moved text during one poll.
pub(super) struct Moves<'a, F, T> {
    pub(super) files: &'a Files<F, T>,
    /// Whether each file is complete when it appears.
    pub(super) are_whole: bool,
    /// Whether the user accepts that a file which may repeat lines is read.
    pub(super) allows_duplicates: bool,
    pub(super) now: Timestamp,
    pub(super) result: &'a mut PollResult,
    /// The indices of the entries whose files no longer start with what was read.
    pub(super) truncated: &'a BTreeSet<usize>,
    /// For each file in a folder to which rotation may move a lost file, that lost file's path.
    pub(super) logs_of_moved: &'a HashMap<PathBuf, PathBuf>,
    /// Retired entries for the files that a copy has taken over from, but that may come back.
    pub(super) may_return: Vec<Seen>,
}

impl<T, F: Decode<T>> Moves<'_, F, T> {
    /// Points each lost entry at the unread file that has its text, if there is one. Returns the
    /// indices of those files' own entries, which are no longer needed.
    pub(super) fn follow(&mut self) -> io::Result<HashSet<usize>> {
        let mut superseded = HashSet::new();
        let mut unread = Vec::new();
        for (index, Tracked { seen, found }) in self.result.entries.iter().enumerate() {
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
        // A backup has the start of a lost file's text too, so the latest copy gets the entry.
        unread.sort_by_key(|(_, file)| Reverse(file.modified));
        // Moved text keeps its name, apart from a number. In another folder it also keeps its time.
        let mut lost_by_path: HashMap<PathBuf, Vec<usize>> = HashMap::new();
        let mut lost_by_time: HashMap<(String, i64), Vec<usize>> = HashMap::new();
        let uncompressed = self.uncompressed_by_time();
        for (index, Tracked { seen, found }) in self.result.entries.iter().enumerate() {
            let path = &seen.piece.path;
            if found.is_none() {
                let path = unnumbered_path(path);
                lost_by_path.entry(path).or_default().push(index);
            }
            if found.is_none() && is_precise(seen.modified) {
                let key = (unnumbered_name(path), seen.modified.as_micros());
                lost_by_time.entry(key).or_default().push(index);
            }
        }
        for (index, file) in &unread {
            let mut candidates = Vec::new();
            let key = (unnumbered_name(&file.path), file.modified.as_micros());
            candidates.extend(lost_by_time.get(&key).into_iter().flatten());
            let same_name = lost_by_path.get(&unnumbered_path(&file.path));
            candidates.extend(same_name.into_iter().flatten());
            if let Some(log) = self.logs_of_moved.get(&file.path) {
                candidates.extend(
                    lost_by_path
                        .get(&unnumbered_path(log))
                        .into_iter()
                        .flatten(),
                );
            }
            // A file that is compressed may also be renamed within its folder.
            if file.is_compressed()
                && let Some(lost) = uncompressed.get(folder_of(&file.path))
            {
                candidates.extend(last_written_before(file, lost));
            }
            // A name such as `app.1.log` may be another file's own, so it needs a sign of rotation.
            for log in logs_with_inner_number(&file.path) {
                let lost = lost_by_path.get(&log).into_iter().flatten();
                candidates
                    .extend(lost.filter(|lost| !file.is_live || self.truncated.contains(lost)));
            }
            let alike = self.with_same_start(file, candidates)?;
            if let Some(original) = self.find_original(file, &alike)? {
                self.take_over(original, file.clone())?;
                superseded.insert(*index);
            } else if let Some(&longest) = alike.last() {
                self.report_repeat(*index, file, longest);
            }
        }

        unread.retain(|(index, file)| file.is_live && !superseded.contains(index));
        self.check_twins(&unread)?;
        let mut entries_by_path: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, entry) in self.result.entries.iter().enumerate() {
            let path = entry.seen.piece.path.clone();
            entries_by_path.entry(path).or_default().push(index);
        }
        for (index, file) in &unread {
            let log = unnumbered_path(&file.path);
            if numbering(&log, &file.path) == Some(Numbering::Certain) {
                for &original in entries_by_path.get(&log).into_iter().flatten() {
                    self.check_copy(*index, file, original)?;
                }
            }
        }
        Ok(superseded)
    }

    /// Returns the modification time and the index of each lost entry that has read an uncompressed
    /// file, by folder and in order of time.
    fn uncompressed_by_time(&self) -> HashMap<PathBuf, Vec<(Timestamp, usize)>> {
        let mut by_folder: HashMap<PathBuf, Vec<_>> = HashMap::new();
        for (index, Tracked { seen, found }) in self.result.entries.iter().enumerate() {
            let is_lost = found.is_none() && !seen.is_retired();
            if is_lost && !seen.is_compressed() && seen.read_end().offset > 0 {
                let folder = folder_of(&seen.piece.path).into();
                by_folder
                    .entry(folder)
                    .or_default()
                    .push((seen.modified, index));
            }
        }
        for lost in by_folder.values_mut() {
            lost.sort_unstable();
        }
        by_folder
    }

    /// Holds back each `unread` file that is being compressed or unpacked from a file beside it,
    /// until the unread file stops changing, since the tool then removes the other file. If both
    /// files stay, both are input, and the job says so.
    fn check_twins(&mut self, unread: &[(usize, FoundFile)]) -> io::Result<()> {
        let mut present: HashMap<PathBuf, Vec<usize>> = HashMap::new();
        for (index, entry) in self.result.entries.iter().enumerate() {
            if let Some(file) = entry.found.as_ref().filter(|file| file.is_live) {
                let path = without_compression(&file.path);
                present.entry(path).or_default().push(index);
            }
        }
        for (index, file) in unread {
            let entries = &mut self.result.entries;
            let namesakes = present.get(&without_compression(&file.path));
            let other = namesakes
                .into_iter()
                .flatten()
                .find(|&other| other != index);
            let Some(Tracked {
                seen,
                found: Some(twin),
            }) = other.map(|&other| &entries[other])
            else {
                continue;
            };
            // A file that is being unpacked never outgrows the text of its archive.
            let may_be_copy = file.is_compressed() || file.size <= seen.read_end().offset;
            if !may_be_copy || !head(twin)?.starts_with(&head(file)?) {
                continue;
            }
            let twin_name = seen.piece.name();
            if self.now < entries[*index].seen.observe(Some(file), self.now) + SETTLE_TIME {
                self.result.paused_files.insert(file.path.clone());
            } else {
                self.result.notices.push(format!(
                    "{} and {} both match the pattern, so both are read; if one is a copy of the \
                     other, narrow the pattern",
                    file.path.display(),
                    twin_name,
                ));
            }
        }
        Ok(())
    }

    /// Returns the index of the entry among `alike` whose text has moved to `file`.
    fn find_original(&self, file: &FoundFile, alike: &[usize]) -> io::Result<Option<usize>> {
        for &index in alike.iter().rev() {
            if self.is_move(index, file)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Gives a notice, once, that the new `file` of the entry at `index` repeats the lines of the
    /// lost entry at `other`.
    fn report_repeat(&mut self, index: usize, file: &FoundFile, other: usize) {
        let lost = &self.result.entries[other].seen;
        let is_first_poll = !self.result.entries[index].seen.has_been_found();
        if file.is_live && is_first_poll && lost.read_end().offset > 0 {
            self.result.notices.push(format!(
                "{} starts with the lines that were read from an earlier {}, but may be a new \
                 delivery, so it is read from its start; keep old files outside the pattern",
                file.path.display(),
                lost.piece.name(),
            ));
        }
    }

    /// Returns the indices of those lost entries among `candidates` whose read text `file` starts
    /// with, from the shortest text to the longest.
    fn with_same_start(
        &self,
        file: &FoundFile,
        mut candidates: Vec<usize>,
    ) -> io::Result<Vec<usize>> {
        let entries = &self.result.entries;
        // `adopt_copies` deals with a file that has just been replaced under its own path.
        candidates.retain(|&index| {
            let Tracked { seen, found } = &entries[index];
            found.is_none() && (seen.piece.path != file.path || seen.is_retired())
        });
        if candidates.is_empty() {
            return Ok(candidates);
        }
        // One pass over the file's text checks the read positions of all the candidates.
        candidates.sort_by_key(|&index| entries[index].seen.read_end().offset);
        let encoding = self.files.format.encoding().unwrap_or_default();
        let text = Piece::whole(file.path.clone()).bytes(0, encoding)?;
        let mut text = flate2::CrcReader::new(text);
        let mut offset = 0;
        let mut alike = Vec::new();
        for index in candidates {
            let seen = &entries[index].seen;
            let end = seen.read_end();
            let mut part = text.by_ref().take(end.offset - offset);
            // An archive that is still being written ends with an error.
            offset += io::copy(&mut part, &mut io::sink()).unwrap_or(0);
            if offset < end.offset {
                break;
            }
            if text.crc().sum() == end.crc {
                alike.push(index);
            }
        }
        Ok(alike)
    }

    /// Returns whether it is no accident that `file` starts with all that the lost entry at `index`
    /// has read.
    fn is_move(&self, index: usize, file: &FoundFile) -> io::Result<bool> {
        let lost = &self.result.entries[index].seen;
        let has_same_time = file.modified == lost.modified && is_precise(lost.modified);
        let is_whole_text = || has_read_text(file, lost, self.files, Extent::Whole);
        let is_repacked = without_compression(&lost.piece.path) == without_compression(&file.path);
        let is_nearby = lost.piece.path.parent() == file.path.parent()
            || self.logs_of_moved.contains_key(&file.path);
        if lost.is_retired() || !is_nearby {
            let is_restored = is_repacked && is_rounded_down(file.modified, lost.modified);
            let has_text = lost.read_end().offset > 0;
            return Ok((has_same_time || is_restored) && has_text && is_whole_text());
        }
        if lost.read_end().offset == 0 {
            // No text can be compared.
            return Ok(is_repacked || has_same_time);
        }
        let log = unnumbered_path(&lost.piece.path);
        if !is_repacked
            && numbering(&log, &file.path).is_none()
            && unnumbered_name(&file.path) != unnumbered_name(&log)
        {
            // Under an unrelated name, the same lines may be a new delivery.
            return Ok(has_same_time);
        }
        let is_rotation = numbering(&log, &file.path) == Some(Numbering::Certain)
            && (self.truncated.contains(&index) || !file.is_live);
        Ok(has_same_time
            || is_rotation
            || (!self.are_whole && is_distinctive(lost, file)?)
            || (is_repacked && is_whole_text()))
    }

    /// Points the lost entry at `index` at the file to which its text has moved.
    fn take_over(&mut self, index: usize, file: FoundFile) -> io::Result<()> {
        let Tracked { seen, found } = &mut self.result.entries[index];
        self.result.notices.push(format!(
            "{} has the text of {}, and is read on from where that file was",
            file.path.display(),
            seen.piece.name(),
        ));
        if !file.is_live && file.size == seen.size && !self.truncated.contains(&index) {
            // The file may be a backup, whose original has only been moved away.
            let mut original = seen.clone();
            original.retire();
            self.may_return.push(original);
        }
        let was_skipped = seen.piece.progress.is_none() && seen.size > 0;
        seen.move_to_watched(&file);
        if was_skipped {
            seen.skip_to_end(&file)?;
        } else {
            seen.forget_bytes();
        }
        *found = Some(file);
        Ok(())
    }

    /// Checks whether the unread `file` of the entry at `index` is the copy that rotation makes of
    /// the file of the entry `original`, before it truncates that file. Such a copy waits for the
    /// truncation. If the original has been read beyond the copy's end by then, the copy is skipped.
    fn check_copy(&mut self, index: usize, file: &FoundFile, original: usize) -> io::Result<()> {
        let Tracked { seen, found } = &self.result.entries[original];
        let Seen { identity, size, .. } = *seen;
        let original_name = seen.piece.name();
        if let Some(found) = found {
            if found.sample(file.size)? == file.sample(file.size)? {
                let copy = &mut self.result.entries[index].seen;
                copy.copy_of = Some(identity);
                if self.now < copy.observe(Some(file), self.now) + SETTLE_TIME {
                    self.result.paused_files.insert(file.path.clone());
                }
            }
        } else if self.truncated.contains(&original) && (file.size < size || file.is_compressed()) {
            let copy = &mut self.result.entries[index].seen;
            if copy.copy_of == Some(identity) {
                copy.skip_to_end(file)?;
            } else if !self.allows_duplicates {
                self.result.possible_backups.push(format!(
                    "it cannot be told whether {} only has lines that were read from \
                     {original_name} before that file was truncated",
                    file.path.display(),
                ));
                copy.skip_to_end(file)?;
            }
        }
        Ok(())
    }
}

/// Returns the indices of the `lost` entries that have an archive's modification time, and of the
/// few latest before them, which may have grown before they were compressed.
fn last_written_before(archive: &FoundFile, lost: &[(Timestamp, usize)]) -> Vec<usize> {
    let end = lost.partition_point(|&(time, _)| time <= archive.modified);
    let mut start = end;
    if is_precise(archive.modified) {
        start = lost.partition_point(|&(time, _)| time < archive.modified);
    }
    let nearest = &lost[start.saturating_sub(MAX_OLDER_CANDIDATES)..end];
    nearest.iter().map(|&(_, index)| index).collect()
}

fn unnumbered_path(path: &Path) -> PathBuf {
    path.with_file_name(unnumbered_name(path))
}

/// Returns the logs whose rotation could give this name by a number before the extension. For
/// `app.1.log.gz`, that is `app.log`.
fn logs_with_inner_number(file: &Path) -> Vec<PathBuf> {
    let file = without_compression(file);
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let extension = file.extension().unwrap_or_default().to_string_lossy();
    let starts = stem
        .match_indices(['.', '-', '_'])
        .map(|(end, _)| &stem[..end]);
    let logs = starts.map(|start| file.with_file_name(format!("{start}.{extension}")));
    logs.filter(|log| numbering(log, &file).is_some()).collect()
}
