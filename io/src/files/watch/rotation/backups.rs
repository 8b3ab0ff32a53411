//! Tells a backup from a rotated file.
//!
//! A *backup* is a copy that rotation did not make, such as the result of `cp app.log app.log.0`.
//! A file can be a backup only if another file of the log, its *original*, starts with all of its
//! text. Such a file is skipped if there is evidence that it is a copy, and is read if there is
//! evidence that it is not. Otherwise the job fails. A file's name is never evidence.
//!
//! The [parent module](super) defines the other terms.

use std::io;
use std::path::PathBuf;

use panewise_sdk::time::Timestamp;

use super::{LogPoll, created, is_written_since, known_text};
use crate::files::watch::Tracked;
use crate::files::watch::content::{head, is_single_line, repeats_itself};
use crate::files::watch::seen::{FoundFile, Role};

/// Where a file with a numbered name has come from.
#[derive(PartialEq, Eq)]
pub(super) enum Origin {
    /// The file's lines are in another file too, and are not read from this one.
    Backup,
    /// The file has lines of its own.
    Rotation,
    /// The file may be a backup of `original`, or may only have the same lines.
    Unknown { original: PathBuf },
}

impl LogPoll<'_> {
    /// Returns the origin of a file that no entry has claimed.
    pub(super) fn origin_of(&mut self, file: &FoundFile) -> io::Result<Origin> {
        if self.is_copy_of_open_file(file)? {
            return Ok(Origin::Backup);
        }
        let mut origin = Origin::Rotation;
        for original in self.files_of_log() {
            if original.identity == file.identity {
                continue;
            }
            match self.compare(file, &original)? {
                Origin::Backup => return Ok(Origin::Backup),
                Origin::Rotation => {}
                unknown @ Origin::Unknown { .. } => origin = unknown,
            }
        }
        Ok(origin)
    }

    /// Returns whether an entry should claim `later` instead of `file`, which may be a backup of
    /// it. If the two have the same text, the choice matters only for a known copy.
    pub(super) fn supersedes(&mut self, later: &FoundFile, file: &FoundFile) -> io::Result<bool> {
        Ok(self.is_rotated_name(later)
            && (self.is_known_copy(file)
                || self.contents.text_size(later)? > self.contents.text_size(file)?)
            && self.compare(file, later)? != Origin::Rotation)
    }

    /// Returns the origin of `file`, as far as a comparison with `original` shows it.
    fn compare(&mut self, file: &FoundFile, original: &FoundFile) -> io::Result<Origin> {
        // Comparing the heads first avoids decompressing all of each old archive.
        let file_head = head(file)?;
        if file_head.is_empty()
            || !head(original)?.starts_with(&file_head)
            || !self.contents.starts_with_file(original, file)?
        {
            return Ok(Origin::Rotation);
        }
        let is_repetitive = repeats_itself(original)?;
        if (self.is_known_copy(file) && !is_repetitive) || self.rules_out_rotation(file)? {
            return Ok(Origin::Backup);
        }
        if self.is_made_while_live(file, original) {
            self.notify(format!(
                "{} is a copy of the start of {}, and is not read",
                file.path.display(),
                original.path.display(),
            ));
            return Ok(Origin::Backup);
        }
        if self.predates(file, original) {
            return Ok(Origin::Rotation);
        }
        if !(is_repetitive || self.allows_duplicates || self.is_header(file)?) {
            let original = original.path.clone();
            return Ok(Origin::Unknown { original });
        }
        self.notify(format!(
            "{} has only lines that another file of {} starts with, and is read as a rotated file",
            file.path.display(),
            self.log.display(),
        ));
        Ok(Origin::Rotation)
    }

    /// Adds a notice to the poll's result, unless an earlier comparison has added it.
    fn notify(&mut self, notice: String) {
        if !self.poll_result.notices.contains(&notice) {
            self.poll_result.notices.push(notice);
        }
    }

    /// Returns the live file and the files that have been rotated out of it, without the files that
    /// are copies or that this poll has decided to ignore.
    fn files_of_log(&self) -> Vec<FoundFile> {
        let mut files = Vec::new();
        for Tracked { seen, found } in &self.entries {
            let Some(file) = found else {
                continue;
            };
            let is_included = match seen.role {
                Role::Input => !file.is_live,
                Role::Ignored => {
                    self.is_rotated_name(file) && self.before.identities.contains(&file.identity)
                }
                Role::Copy => false,
            };
            if is_included {
                files.push(file.clone());
            }
        }
        let unclaimed = self.unclaimed.iter();
        files.extend(unclaimed.filter(|file| self.is_rotated_name(file)).cloned());
        files.extend(self.live_file.clone());
        files
    }

    /// Returns whether a file is a copy of the start of a file that the source is following: the
    /// live file of the previous poll if that is still in place, or a removed file that is held
    /// open.
    fn is_copy_of_open_file(&mut self, file: &FoundFile) -> io::Result<bool> {
        for Tracked { seen, found } in &self.entries {
            if let Some(original) = found
                && seen.role.is_input()
                && (original.is_live || original.handle.is_some())
                && is_written_since(file, seen.date().min(original.modified))
                && self.contents.starts_with_file(original, file)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether an earlier poll found a file to be a copy, and the file has not grown since.
    fn is_known_copy(&self, file: &FoundFile) -> bool {
        self.before.copy_sizes.get(&file.identity) == Some(&file.size)
    }

    /// Returns whether a file was written entirely while `original` was the live file. A log has
    /// only one live file at a time, so such a file is a copy. An archive's times do not show when
    /// its text was first written.
    fn is_made_while_live(&self, file: &FoundFile, original: &FoundFile) -> bool {
        let (Some(began), Some(original_created)) = (first_written(file), created(original)) else {
            return false;
        };
        if file.is_compressed() || began <= original_created {
            return false;
        }
        if original.is_live {
            // A live file that already had an entry may have been truncated and refilled.
            let previous = self.before.live.as_ref();
            previous.is_none_or(|seen| seen.identity != original.identity)
        } else {
            file.modified < original.modified
        }
    }

    /// Returns whether the live file shows that `file` cannot have been rotated out of it since the
    /// previous poll.
    pub(super) fn rules_out_rotation(&mut self, file: &FoundFile) -> io::Result<bool> {
        let (Some(_), Some(seen), Some(live_file)) =
            (self.live_index(), &self.before.live, &self.live_file)
        else {
            return Ok(false);
        };
        Ok(live_file.modified == seen.modified
            || !self.contents.starts_with(file, known_text(seen))?)
    }

    /// Returns whether a file was written before `original` received its first line. The creation
    /// time of `original` shows that only if it was created as the live file, unlike an archive or
    /// the copy that is made before a truncation.
    fn predates(&self, file: &FoundFile, original: &FoundFile) -> bool {
        let live_created = self.live_file.as_ref().and_then(created);
        let (Some(began), Some(original_created), Some(live_created)) =
            (first_written(file), created(original), live_created)
        else {
            return false;
        };
        !original.is_compressed() && original_created <= live_created && began < original_created
    }

    /// Returns whether a file holds only one line, with which every recently written file of the
    /// log starts.
    fn is_header(&self, file: &FoundFile) -> io::Result<bool> {
        if !is_single_line(file)? {
            return Ok(false);
        }
        let header = head(file)?;
        for other in self.files_of_log() {
            if is_written_since(&other, self.before.horizon) {
                let start = head(&other)?;
                // A new file may not have all of its header yet.
                if !start.starts_with(&header) && !header.starts_with(&start) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// Returns the earliest time at which a file's text is known to have existed. An archive or a copy
/// that keeps its original's modification time was created later than that time.
fn first_written(file: &FoundFile) -> Option<Timestamp> {
    created(file).map(|created| created.min(file.modified))
}
