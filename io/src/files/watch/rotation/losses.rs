//! Reports the lines that rotation may have put out of the source's reach.
//!
//! The [parent module](super) defines the terms.

use std::io;
use std::path::Path;

use super::{LogPoll, created, is_written_since};
use crate::files::folder_of;
use crate::files::watch::gaps::{PendingGap, find_gap};
use crate::files::watch::names::{counter, is_named_as_old, unreadable_format};
use crate::files::watch::seen::{FoundFile, Seen};
use crate::files::watch::{SETTLE_TIME, Tracked};

impl LogPoll<'_> {
    /// Reports a loss if the counters of the newly rotated files have a gap. A rotation that shifts
    /// the files one by one leaves a gap too, so polls are inconclusive until the gap has stayed
    /// the same for `SETTLE_TIME`.
    pub(super) fn check_counters(&mut self, previous_live: Option<usize>, first_new: usize) {
        let log = self.log;
        let pending = self.pending_gaps.remove(log);
        let Some(gap) = find_gap(log, &self.entries, previous_live, first_new, self.numbered)
        else {
            return;
        };
        let since = match pending {
            Some(pending) if pending.gap == gap => pending.since,
            _ => self.now,
        };
        if self.now < since + SETTLE_TIME {
            self.poll_result.is_inconclusive = true;
        } else {
            let archives = self.listing.unreadable_archives(log);
            let fills_gap = |archive: &&FoundFile| {
                counter(log, &archive.path.with_extension("")) == Some(gap.missing)
            };
            let loss = match archives.iter().find(fills_gap) {
                Some(archive) => unreadable_archive_loss(log, archive),
                None => format!(
                    "{} has been rotated to {}, but the later rotated file with the number {} is \
                     missing, and may have had lines that were not read",
                    log.display(),
                    gap.oldest.display(),
                    gap.missing,
                ),
            };
            self.poll_result.losses.push(loss);
        }
        self.pending_gaps
            .insert(log.into(), PendingGap { gap, since });
    }

    /// Reports a loss if the log may have been rotated to a name without a number, such as
    /// `app.log.old`, since the previous poll. Such a file was created and written between the last
    /// write to the previous live file and the creation of the present one.
    pub(super) fn check_other_names(&mut self, previous_live: Option<usize>) -> io::Result<()> {
        let previous = previous_live.and_then(|index| self.entries[index].found.as_ref());
        let live_created = self.live_file.as_ref().and_then(created);
        let (Some(previous), Some(live_created)) = (previous, live_created) else {
            return Ok(());
        };
        if previous.is_live {
            return Ok(());
        }
        let between = previous.modified..=live_created;
        for file in self.listing.other_files(self.log) {
            let has_entry = |entry: &Tracked| entry.seen.identity == file.identity;
            if is_named_as_old(self.log, &file.path)
                && created(&file).is_some_and(|created| between.contains(&created))
                && between.contains(&file.modified)
                && file.size > 0
                && !self.reserved.contains(&file.identity)
                && !self.entries.iter().any(has_entry)
                && !self.contents.starts_with_file(previous, &file)?
            {
                let doubt = rotation_in_doubt(self.log, &file);
                self.poll_result.losses.push(doubt);
            }
        }
        Ok(())
    }

    /// Reports an entry whose file cannot be found: as a loss if the file may have had unread
    /// lines, and as a notice if it was a live file that had been read in full.
    pub(super) fn report_gone(&mut self, seen: &Seen) {
        let name = seen.piece.name();
        let had_lines = seen.is_live && seen.size > 0;
        // Lines may have been added to the live file while the job was stopped.
        let is_lost = seen.has_unread() || (had_lines && !seen.has_been_found());
        if is_lost || (seen.is_live && !seen.has_been_found()) {
            // A log that was empty has had lines only if it has been written to since.
            let archives = self.listing.unreadable_archives(self.log).into_iter();
            let oldest = archives
                .filter(|file| is_written_since(file, seen.date()))
                .filter(|file| is_lost || file.modified > seen.date())
                .min_by_key(|file| file.modified);
            if let Some(archive) = oldest {
                let loss = unreadable_archive_loss(self.log, &archive);
                self.poll_result.losses.push(loss);
                return;
            }
        }
        let is_recent = |file| is_written_since(file, seen.date());
        if is_lost {
            let folder = folder_of(self.log);
            let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
            self.poll_result.losses.push(format!(
                "{name} has been rotated out of reach, and may have had lines that were not read: \
                 the file that had this name and was last written at {} or later is not in {}, \
                 and neither is a copy or an archive of it (if rotation moves the log to \
                 another folder, name that folder with `old_dir`)",
                seen.date(),
                folder.display(),
            ));
        } else if had_lines {
            self.poll_result.notices.push(format!(
                "{name} has been emptied, and is read from its start; no copy of it has been found, so \
                 if rotation copies it to another folder, name that folder with `old_dir`, or its \
                 last lines are lost"
            ));
        } else if seen.is_live && !seen.has_been_found() && !self.numbered.iter().any(is_recent) {
            self.poll_result.notices.push(format!(
                "{name} was empty at the last checkpoint, and has been removed or moved since; if \
                 rotation moves it to another folder, name that folder with `old_dir`, or its \
                 lines are lost"
            ));
        }
    }
}

/// Describes a file that may have been rotated out of the log, but is not named so.
pub(super) fn rotation_in_doubt(log: &Path, file: &FoundFile) -> String {
    format!(
        "it cannot be told whether {file} has been rotated out of {log} or is another log (to have \
         it read, rename it to {log}.NUMBER)",
        file = file.path.display(),
        log = log.display(),
    )
}

/// Describes the loss of the lines in an archive whose format the source cannot read.
pub(in crate::files::watch) fn unreadable_archive_loss(log: &Path, archive: &FoundFile) -> String {
    format!(
        "{} has been rotated to {}, which may have lines that were not read, but the {} format \
         cannot be read (decompress the file, and have rotation compress with gzip or zstd)",
        log.display(),
        archive.path.display(),
        unreadable_format(&archive.path).unwrap_or_default(),
    )
}
