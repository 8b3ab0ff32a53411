//! Finds the new file to which a watched file's text has moved, as it does under `gzip app.log` and
//! under copy-and-truncate rotation. The new file is then read on from where the old one was.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. An entry is *lost* if its file has been removed or truncated, and *retired* if
//! the file has been missing for some time. A file is *live* if it matches the source's pattern, and
//! *repacked* if it has only been compressed or decompressed. A *sample* is a checksum of both ends of
//! a file's first bytes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Read};
use std::path::Path;

use panewise_sdk::time::Timestamp;

use super::names::{Numbering, numbering, unnumbered_name, without_compression};
use super::replacements::{Extent, has_read_text, is_distinctive};
use super::seen::{FoundFile, Seen};
use super::{PollResult, SETTLE_TIME, Tracked};
use crate::files::Files;
use crate::files::format::Decode;
use crate::files::pieces::Piece;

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
        // Moved text usually keeps its name, apart from a number, or its modification time.
        let mut lost_by_name: HashMap<String, Vec<usize>> = HashMap::new();
        let mut lost_by_time: HashMap<i64, Vec<usize>> = HashMap::new();
        for (index, Tracked { seen, found }) in self.result.entries.iter().enumerate() {
            if found.is_none() {
                let time = seen.modified.as_micros();
                lost_by_time.entry(time).or_default().push(index);
                if !seen.is_retired() {
                    let name = unnumbered_name(&seen.piece.path);
                    lost_by_name.entry(name).or_default().push(index);
                }
            }
        }
        for (index, file) in &unread {
            let by_name = lost_by_name.get(&unnumbered_name(&file.path));
            let by_time = lost_by_time.get(&file.modified.as_micros());
            let candidates = by_name.into_iter().chain(by_time).flatten();
            let candidates = candidates.chain(self.truncated).copied().collect();
            if let Some(original) = self.find_original(file, candidates)? {
                self.take_over(original, file.clone())?;
                superseded.insert(*index);
            }
        }

        unread.retain(|(index, file)| file.is_live && !superseded.contains(index));
        let mut entries_by_path: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, entry) in self.result.entries.iter().enumerate() {
            let path = entry.seen.piece.path.clone();
            entries_by_path.entry(path).or_default().push(index);
        }
        for (index, file) in &unread {
            let log = file.path.with_file_name(unnumbered_name(&file.path));
            if numbering(&log, &file.path) == Some(Numbering::Certain) {
                for &original in entries_by_path.get(&log).into_iter().flatten() {
                    self.check_copy(*index, file, original)?;
                }
            }
        }
        Ok(superseded)
    }

    /// Returns the index of the lost entry among `candidates` whose text has moved to `file`.
    fn find_original(
        &self,
        file: &FoundFile,
        mut candidates: Vec<usize>,
    ) -> io::Result<Option<usize>> {
        let entries = &self.result.entries;
        // `adopt_copies` deals with a file that has just been replaced under its own path.
        candidates.retain(|&index| {
            let Tracked { seen, found } = &entries[index];
            found.is_none() && (seen.piece.path != file.path || seen.is_retired())
        });
        if candidates.is_empty() {
            return Ok(None);
        }
        // One pass over the file's text checks the read positions of all the candidates.
        candidates.sort_by_key(|&index| entries[index].seen.read_end().offset);
        let encoding = self.files.format.encoding().unwrap_or_default();
        let text = Piece::whole(file.path.clone()).bytes(0, encoding)?;
        let mut text = flate2::CrcReader::new(text);
        let mut offset = 0;
        let mut original = None;
        for index in candidates {
            let seen = &entries[index].seen;
            let end = seen.read_end();
            let mut part = text.by_ref().take(end.offset - offset);
            // An archive that is still being written ends with an error.
            offset += io::copy(&mut part, &mut io::sink()).unwrap_or(0);
            if offset < end.offset {
                break;
            }
            if text.crc().sum() == end.crc && self.is_move(index, file)? {
                original = Some(index);
            }
        }
        Ok(original)
    }

    /// Returns whether it is no accident that `file` starts with all that the lost entry at `index`
    /// has read.
    fn is_move(&self, index: usize, file: &FoundFile) -> io::Result<bool> {
        let lost = &self.result.entries[index].seen;
        let is_repacked = has_same_uncompressed_name(&lost.piece.path, &file.path);
        if lost.read_end().offset == 0 {
            // No text can be compared, so only a name in the same folder shows a move.
            let is_beside = lost.piece.path.parent() == file.path.parent();
            return Ok(is_repacked && is_beside && !lost.is_retired());
        }
        let has_same_time = file.modified == lost.modified;
        let is_named_alike = unnumbered_name(&lost.piece.path) == unnumbered_name(&file.path);
        let is_rotation = is_named_alike && (self.truncated.contains(&index) || !file.is_live);
        if is_rotation || (has_same_time && is_named_alike) {
            return Ok(true);
        }
        // Files that are unpacked from one archive may all have the same time.
        let may_have_grown = has_same_time || !self.are_whole;
        if may_have_grown && is_distinctive(lost, file)? {
            return Ok(true);
        }
        let is_other_format = lost.piece.path.extension() != file.path.extension();
        Ok(is_repacked && is_other_format && has_read_text(file, lost, self.files, Extent::Whole))
    }

    /// Points the lost entry at `index` at the file to which its text has moved.
    fn take_over(&mut self, index: usize, file: FoundFile) -> io::Result<()> {
        let Tracked { seen, found } = &mut self.result.entries[index];
        self.result.notices.push(format!(
            "{} has the text of {}, and is read on from where that file was",
            file.path.display(),
            seen.piece.name(),
        ));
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
                    self.result.paused_files.push(file.path.clone());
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

fn has_same_uncompressed_name(left: &Path, right: &Path) -> bool {
    without_compression(left).file_name() == without_compression(right).file_name()
}
