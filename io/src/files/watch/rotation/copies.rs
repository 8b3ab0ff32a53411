//! Checks whether a copy of the live file hides a truncation that no poll has seen.
//!
//! The [parent module](super) defines the terms.

use std::io;

use super::{LogPoll, is_written_since};
use crate::files::watch::SETTLE_TIME;
use crate::files::watch::content::repeats_itself;
use crate::files::watch::seen::{FoundFile, Role};

impl LogPoll<'_> {
    /// Returns whether a copy holds lines that the live file lost before any of it was read.
    pub(super) fn has_lines_of_unread_log(&mut self, copy: &FoundFile) -> io::Result<bool> {
        let (Some(index), Some(live_file)) = (self.live_index(), &self.live_file) else {
            return Ok(false);
        };
        let live = &self.entries[index].seen;
        Ok(live.size == 0
            && is_written_since(copy, live.date())
            && !self.contents.starts_with_file(live_file, copy)?)
    }

    /// Checks whether the live file may have been truncated after it was copied, although it still
    /// starts with all of the copy's text. That can happen if the log repeats the same lines,
    /// because it refills with the same text. Reading of such a log pauses for `SETTLE_TIME`, in
    /// case a poll sees the truncation. If none does, the job reports that lines may have been
    /// lost.
    pub(super) fn check_copy(&mut self, index: usize) -> io::Result<()> {
        let (Some(copy), Some(live_file)) = (self.entries[index].found.clone(), &self.live_file)
        else {
            return Ok(());
        };
        let Some(live_index) = self.live_index() else {
            return Ok(());
        };
        let live = &self.entries[live_index].seen;
        let may_hide_truncation = copy.size > 0
            && self.is_rotated_name(&copy)
            && is_written_since(&copy, live.date())
            && self.contents.text_size(&copy)? >= Some(live.size.max(1))
            && self.contents.starts_with_file(live_file, &copy)?;
        if !may_hide_truncation {
            return Ok(());
        }
        if !repeats_itself(live_file)? {
            if !live.has_been_found() {
                self.poll_result.notices.push(format!(
                    "{} still starts with all of its copy {}, so it is taken not to have been \
                     emptied",
                    self.log.display(),
                    copy.path.display(),
                ));
            }
            return Ok(());
        }
        let seen = &mut self.entries[index].seen;
        if self.now < seen.observe(Some(&copy), self.now) + SETTLE_TIME {
            self.poll_result.paused_files.insert(self.log.into());
            return Ok(());
        }
        seen.role = Role::Ignored;
        self.poll_result.losses.push(format!(
            "{log} has been copied to {copy} and still starts with the same lines, which repeat, \
             so it cannot be told whether {log} has been emptied and refilled since (if it has \
             not, move {copy} to another folder)",
            log = self.log.display(),
            copy = copy.path.display(),
        ));
        Ok(())
    }
}
