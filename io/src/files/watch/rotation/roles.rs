//! Decides whether a file that no entry has claimed is input, a copy of input, or ignored.
//!
//! The [parent module](super) defines the terms.

use std::io;

use super::backups::Origin;
use super::losses::rotation_in_doubt;
use super::{LogPoll, is_created_before, known_text};
use crate::files::watch::names::{Numbering, date, numbering};
use crate::files::watch::seen::{FoundFile, Role, Seen};

impl LogPoll<'_> {
    /// Decides what a new file with a numbered name is. Returns `None` if it is too early to tell.
    pub(super) fn role_of(&mut self, file: &FoundFile) -> io::Result<Option<Role>> {
        let is_certain = numbering(self.log, &file.path) == Some(Numbering::Certain);
        if file.size == 0 {
            return Ok((!is_certain).then_some(Role::Copy));
        }
        let doubted_original = match self.origin_of(file)? {
            Origin::Backup => return Ok(Some(Role::Copy)),
            Origin::Rotation => None,
            Origin::Unknown { original } => Some(original),
        };
        if !is_certain && !self.is_from_this_log(file)? {
            return Ok(Some(Role::Ignored));
        }
        if let Some(original) = doubted_original {
            self.poll_result.possible_backups.push(format!(
                "it cannot be told whether {} is a backup of {} or another rotated file that starts \
                 with the same lines",
                file.path.display(),
                original.display(),
            ));
            return Ok(Some(Role::Ignored));
        }
        if !self.allows_duplicates && (self.rules_out_rotation(file)? || self.has_old_date(file)) {
            self.poll_result.possible_backups.push(format!(
                "{} has appeared, but not through a new rotation of {}, so it may be an old file \
                 that has been restored",
                file.path.display(),
                self.log.display(),
            ));
            return Ok(Some(Role::Ignored));
        }
        Ok(Some(Role::Input))
    }

    /// Returns whether the date in a file's name is before that of a file which the job has read.
    fn has_old_date(&self, file: &FoundFile) -> bool {
        let entries = self.entries.iter().map(|entry| &entry.seen);
        let read = entries.filter(|seen| seen.piece.progress.is_some());
        let latest = read
            .filter_map(|seen| date(self.log, &seen.piece.path))
            .max();
        date(self.log, &file.path).is_some_and(|own| Some(own) < latest)
    }

    /// Returns whether a file with an ambiguous name has been rotated out of this log. Reports a
    /// loss if the file may just as well be another log.
    fn is_from_this_log(&mut self, file: &FoundFile) -> io::Result<bool> {
        let before = &self.before;
        // The file may be another log. It certainly is, if this log could not have produced it.
        // `is_in_place` says that an existing entry has claimed the live file, so the live file has
        // not been replaced.
        let is_in_place = self.live_index().is_some();
        let could_be_rotation = match (&before.live, &self.live_file) {
            (Some(seen), _) if is_created_before(file, seen) => false,
            (Some(seen), Some(live_file)) if is_in_place => {
                live_file.modified != seen.modified
                    && self.contents.starts_with(file, known_text(seen))?
            }
            _ => before.has_input,
        };
        if !could_be_rotation {
            return Ok(false);
        }
        let is_in_doubt = if self.is_rotated_name(file) {
            let is_newer_than_log = |live_file: &FoundFile| file.modified > live_file.modified;
            if file.is_compressed() || !self.live_file.as_ref().is_some_and(is_newer_than_log) {
                return Ok(true);
            }
            true
        } else {
            let has_other_names = self
                .entries
                .iter()
                .any(|entry| entry.seen.role.is_input() && entry.seen.piece.path != self.log);
            // A running job would have seen the log grow before it was copied and truncated.
            let was_watched = is_in_place && before.live.as_ref().is_some_and(Seen::has_been_found);
            let has_log = before.live.is_some() || self.live_file.is_some();
            has_log
                && !has_other_names
                && !was_watched
                && !before.identities.contains(&file.identity)
        };
        if is_in_doubt {
            let doubt = rotation_in_doubt(self.log, file);
            self.poll_result.losses.push(doubt);
        }
        Ok(false)
    }
}
