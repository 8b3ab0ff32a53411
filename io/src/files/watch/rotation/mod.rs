//! Accounts for the files of one followed log, which rotation renames, copies, truncates,
//! compresses and removes.
//!
//! A *log* is a log file's path, such as `app.log`, and the *live file* is the file at that path. A
//! *numbered name* is one such as `app.log.1`. An *archive* is a compressed file, and a file's
//! *text* is its decompressed content. A file's *identity* is its inode and creation time. An
//! *entry* (`Seen`) is what the source stores about one file, and the entry's `Role` says whether
//! the file is input to read, a copy of such input, or ignored. An entry *claims* a file when it is
//! matched to that file. A *poll* is one scan of the files.
//!
//! Every poll applies one rule. Each stored entry claims the one file that now has its content,
//! first by identity and then by text. Any file with a numbered name that is left over, and is no
//! older than the log was at the previous poll, has been rotated out between the two polls and is
//! read from its start, unless it is or may be a [backup](backups).

mod backups;
mod claims;
mod copies;
mod losses;
mod roles;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use panewise_sdk::time::Timestamp;

use super::content::{ContentCache, Prefix};
use super::gaps::PendingGap;
use super::names::{Listing, Numbering, numbering};
use super::seen::{FoundFile, Identity, Role, Seen};
use super::times::is_rounded_down;
use super::{PollResult, RECENT_LOGS, Tracked};
pub(super) use losses::unreadable_archive_loss;

/// The state of one poll of one log.
pub(super) struct LogPoll<'a> {
    pub(super) log: &'a Path,
    /// The log's entries, oldest first, each with the file that it has claimed.
    pub(super) entries: Vec<Tracked>,
    pub(super) live_file: Option<FoundFile>,
    /// All of the files with numbered names.
    pub(super) numbered: &'a [FoundFile],
    /// The files with numbered names that no entry has claimed.
    pub(super) unclaimed: Vec<FoundFile>,
    /// The files that belong to the source's other logs, or match the source's path.
    pub(super) reserved: &'a HashSet<Identity>,
    /// The cached file names of the log's folder.
    pub(super) listing: &'a mut Listing,
    /// The cache through which the texts of files are compared.
    pub(super) contents: &'a mut ContentCache,
    /// The gaps in rotation counters that may still close, by the path of their log.
    pub(super) pending_gaps: &'a mut HashMap<PathBuf, PendingGap>,
    /// The poll's result. Its `losses` describe input that may have been lost, and fail the job
    /// unless data loss is allowed.
    pub(super) poll_result: &'a mut PollResult,
    pub(super) before: Before,
    /// Whether the user accepts that a file which may be a backup is read.
    pub(super) allows_duplicates: bool,
    pub(super) now: Timestamp,
}

/// What the entries said about a log before the current poll.
pub(super) struct Before {
    /// The entry of the live file.
    live: Option<Seen>,
    /// The log's latest known modification time. An unclaimed file that was last written before
    /// this time is not new, and is left alone.
    pub(super) horizon: Timestamp,
    /// The files that had entries.
    identities: HashSet<Identity>,
    /// Whether any entry was for a file to read.
    has_input: bool,
    /// The size of each file that was known to be a copy.
    copy_sizes: HashMap<Identity, u64>,
}

impl Before {
    pub(super) fn new(entries: &[Seen]) -> Self {
        let live = entries.iter().find(|seen| seen.is_live).cloned();
        let latest = entries
            .iter()
            .map(Seen::date)
            .max()
            .unwrap_or(Timestamp::MIN);
        let copies = entries.iter().filter(|seen| seen.role == Role::Copy);
        Self {
            horizon: live.as_ref().map_or(latest, Seen::date),
            live,
            identities: entries.iter().map(|seen| seen.identity).collect(),
            has_input: entries.iter().any(|seen| seen.role.is_input()),
            copy_sizes: copies.map(|seen| (seen.identity, seen.size)).collect(),
        }
    }
}

/// Returns whether a file was last written at or after a time. Some tools give an archive its log's
/// modification time rounded down to the second.
pub(super) fn is_written_since(file: &FoundFile, time: Timestamp) -> bool {
    file.modified >= time || is_rounded_down(file.modified, time)
}

/// Returns when a file was created, if the file system records that.
fn created(file: &FoundFile) -> Option<Timestamp> {
    let (_, created) = file.identity;
    created
}

/// Returns whether a file is known to have been created before an entry's file.
fn is_created_before(file: &FoundFile, seen: &Seen) -> bool {
    match (file.identity, seen.identity) {
        ((_, Some(file_created)), (_, Some(entry_created))) => file_created < entry_created,
        _ => false,
    }
}

/// Returns the length and the checksum of the text that an entry's file had when it was last
/// opened.
pub(super) fn known_text(seen: &Seen) -> Prefix {
    Prefix {
        size: seen.size,
        sample: seen.sample,
    }
}

impl LogPoll<'_> {
    /// Starts to follow a log. The files that were rotated earlier are never read.
    pub(super) fn start(mut self) -> io::Result<()> {
        self.sort_unclaimed();
        let files = std::mem::take(&mut self.unclaimed);
        let first_recent = files.len().saturating_sub(RECENT_LOGS);
        for (index, file) in files.into_iter().enumerate() {
            // Later polls skip files that are older than the live file (see `Before::horizon`). So
            // only the newest files need an entry that marks them as ignored.
            let live_file = self.live_file.as_ref();
            let is_new = live_file.is_some_and(|live| is_written_since(&file, live.modified));
            let is_empty_rotation = file.size == 0 && self.is_rotated_name(&file);
            if (index >= first_recent || is_new) && !is_empty_rotation {
                self.add(file, Role::Ignored)?;
            }
        }
        self.finish()
    }

    /// Finds each entry's file again, and adds the files that are new.
    pub(super) fn update(mut self) -> io::Result<()> {
        let horizon = self.before.horizon;
        let previous_live = self.entries.iter().position(|entry| entry.seen.is_live);
        let first_new = self.entries.len();
        self.sort_unclaimed();
        self.pair_archives_with_their_text()?;
        self.claim_by_identity()?;
        for file in &self.unclaimed {
            if is_written_since(file, horizon) && self.contents.is_unfinished_archive(file)? {
                self.poll_result.is_inconclusive = true;
                return Ok(());
            }
        }
        self.claim_by_text()?;
        for file in self.unclaimed.clone() {
            if is_written_since(&file, horizon)
                && let Some(role) = self.role_of(&file)?
            {
                self.unclaimed
                    .retain(|other| other.identity != file.identity);
                self.add(file, role)?;
            }
        }
        self.check_counters(previous_live, first_new);
        self.check_other_names(previous_live)?;
        self.finish()
    }

    /// Puts the unclaimed files in the order in which they were written.
    fn sort_unclaimed(&mut self) {
        self.unclaimed.sort_by_key(|file| {
            let (_, created) = file.identity;
            (file.modified, created)
        });
    }

    /// Returns the index of the entry that has claimed the live file.
    fn live_index(&self) -> Option<usize> {
        self.entries
            .iter()
            .position(|entry| entry.found.as_ref().is_some_and(|file| file.is_live))
    }

    /// Returns whether a file's name shows that it has been rotated out of this log. An ambiguous
    /// name, such as `app-2.log`, could be another log's. It counts once a file of this log has
    /// been found under a name that differs only in its digits, such as `app-1.log`.
    fn is_rotated_name(&self, file: &FoundFile) -> bool {
        let own = numbering(self.log, &file.path);
        let has_same_template = |entry: &Tracked| {
            entry.seen.role.is_input() && numbering(self.log, &entry.seen.piece.path) == own
        };
        match own {
            Some(Numbering::Certain) => true,
            Some(Numbering::Ambiguous(_)) => self.entries.iter().any(has_same_template),
            None => false,
        }
    }

    /// Adds an entry for a new file.
    fn add(&mut self, file: FoundFile, role: Role) -> io::Result<()> {
        let mut seen = Seen::new(&file);
        seen.role = role;
        if !role.is_input() {
            seen.skip_to_end(&file)?;
        }
        self.entries.push(Tracked {
            seen,
            found: Some(file),
        });
        if role == Role::Copy {
            self.check_copy(self.entries.len() - 1)?;
        }
        Ok(())
    }

    /// Adds the live file if it is new, reports the files that have gone, and adds the entries to
    /// the poll's result.
    fn finish(mut self) -> io::Result<()> {
        let is_replaced = self.live_index().is_none();
        if is_replaced && let Some(live_file) = self.live_file.take() {
            self.add(live_file, Role::Input)?;
        }
        let is_live_file_lost = self
            .entries
            .iter()
            .any(|entry| entry.seen.is_live && entry.found.is_none());
        for mut entry in std::mem::take(&mut self.entries) {
            let seen = &mut entry.seen;
            seen.log = Some(self.log.into());
            // A log that was empty may have been written, copied and truncated without a trace.
            let is_written = |file: &FoundFile| file.is_live && file.modified > seen.modified;
            if seen.size == 0 && entry.found.as_ref().is_some_and(is_written) {
                let moved = (self.log.into(), seen.clone());
                self.poll_result.possibly_moved.push(moved);
            }
            match &entry.found {
                None if !seen.role.is_input() => continue,
                None => {
                    if seen.is_live || seen.has_unread() {
                        let moved = (self.log.into(), seen.clone());
                        self.poll_result.possibly_moved.push(moved);
                    }
                    self.report_gone(seen);
                    seen.mark_gone();
                }
                // The copy is shorter than what was read of its original, so it is of no more use.
                Some(_) if seen.role == Role::Copy && is_live_file_lost => {
                    seen.role = Role::Ignored;
                }
                Some(file) if file.is_live && file.size == 0 => seen.modified = file.modified,
                Some(_) => {}
            }
            self.poll_result.entries.push(entry);
        }
        Ok(())
    }
}
