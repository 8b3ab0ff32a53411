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
//! read from its start.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use panewise_sdk::time::Timestamp;

use super::content::{ContentCache, Prefix, head, repeats_itself};
use super::gaps::{PendingGap, find_gap};
use super::names::{
    Listing, Numbering, counter, is_named_alike, may_be_output, numbering, unreadable_format,
    without_compression,
};
use super::seen::{FoundFile, Identity, Role, Seen};
use super::{PollResult, RECENT_LOGS, SETTLE_TIME, Tracked, is_linked};
use crate::files::folder_of;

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
    pub(super) now: Timestamp,
}

/// What the entries said about a log before the current poll.
struct Before {
    /// The entry of the live file.
    live: Option<Seen>,
    /// The log's latest known modification time. An unclaimed file that was last written before
    /// this time is not new, and is left alone.
    horizon: Timestamp,
    /// The files that had entries.
    identities: HashSet<Identity>,
    /// Whether any entry was for a file to read.
    has_input: bool,
}

/// Returns whether a file was last written at or after a time. Some tools give an archive its log's
/// modification time rounded down to the second.
fn is_written_since(file: &FoundFile, time: Timestamp) -> bool {
    const MICROS_PER_SECOND: i64 = 1_000_000;
    let modified = file.modified.as_micros();
    let is_rounded = modified % MICROS_PER_SECOND == 0;
    file.modified >= time
        || (is_rounded && time.as_micros().saturating_sub(modified) < MICROS_PER_SECOND)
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
fn known_text(seen: &Seen) -> Prefix {
    Prefix {
        size: seen.size,
        sample: seen.sample,
    }
}

/// Describes the loss of the lines in an archive whose format the source cannot read.
fn unreadable_archive_loss(log: &Path, archive: &FoundFile) -> String {
    format!(
        "{} has been rotated to {}, which may have lines that were not read, but the {} format \
         cannot be read (decompress the file, and have rotation compress with gzip or zstd)",
        log.display(),
        archive.path.display(),
        unreadable_format(&archive.path).unwrap_or_default(),
    )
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
        let before = self.before();
        let previous_live = self.entries.iter().position(|entry| entry.seen.is_live);
        let first_new = self.entries.len();
        self.sort_unclaimed();
        self.drop_archives_of_present_files()?;
        self.claim_by_identity()?;
        for file in &self.unclaimed {
            if is_written_since(file, before.horizon)
                && self.contents.is_unfinished_archive(file)?
            {
                self.poll_result.is_inconclusive = true;
                return Ok(());
            }
        }
        self.claim_by_text()?;
        self.unclaimed.reverse();
        while let Some(file) = self.unclaimed.pop() {
            if is_written_since(&file, before.horizon)
                && let Some(role) = self.role_of(&file, &before)?
            {
                self.add(file, role)?;
            }
        }
        self.check_counters(previous_live, first_new);
        self.finish()
    }

    /// Reports a loss if the counters of the newly rotated files have a gap. A rotation that shifts
    /// the files one by one leaves a gap too, so polls are inconclusive until the gap has stayed
    /// the same for `SETTLE_TIME`.
    fn check_counters(&mut self, previous_live: Option<usize>, first_new: usize) {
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

    fn before(&self) -> Before {
        let all = || self.entries.iter().map(|entry| &entry.seen);
        let live = all().find(|seen| seen.is_live).cloned();
        let latest = all().map(Seen::date).max().unwrap_or(Timestamp::MIN);
        Before {
            horizon: live.as_ref().map_or(latest, Seen::date),
            live,
            identities: all().map(|seen| seen.identity).collect(),
            has_input: all().any(|seen| seen.role.is_input()),
        }
    }

    /// Puts the unclaimed files in the order in which they were written.
    fn sort_unclaimed(&mut self) {
        self.unclaimed.sort_by_key(|file| {
            let (_, created) = file.identity;
            (file.modified, created)
        });
    }

    /// Leaves out each archive that is being made from a file that is still there.
    fn drop_archives_of_present_files(&mut self) -> io::Result<()> {
        let files = self.unclaimed.iter().chain(&self.live_file);
        let files_by_path: HashMap<&Path, &FoundFile> =
            files.map(|file| (&*file.path, file)).collect();
        let mut redundant = Vec::new();
        for archive in self.unclaimed.iter().filter(|file| file.is_compressed()) {
            if let Some(original) = files_by_path.get(&*without_compression(&archive.path))
                && head(original)?.starts_with(&head(archive)?)
            {
                redundant.push(archive.identity);
            }
        }
        self.unclaimed
            .retain(|file| !redundant.contains(&file.identity));
        Ok(())
    }

    /// Gives each entry its own file, under whatever name, if the file still has the entry's bytes.
    fn claim_by_identity(&mut self) -> io::Result<()> {
        for index in 0..self.entries.len() {
            let seen = &self.entries[index].seen;
            // A copy's entry claims its file later. If the original has been truncated or removed,
            // the original's entry must be able to claim the copy first.
            if seen.role == Role::Copy || seen.is_gone {
                continue;
            }
            let is_own = |file: &&FoundFile| file.identity == seen.identity;
            let mut own = self.unclaimed.iter().find(is_own).cloned();
            if own.is_none() && seen.role.is_input() {
                own = self.live_file.iter().find(is_own).cloned();
                if own.is_none() {
                    let others = self.listing.other_files(self.log);
                    own = others.iter().find(is_own).cloned();
                }
            }
            if let Some(file) = own
                && seen.is_start_of(&file)?
            {
                self.claim(index, file);
            }
        }
        Ok(())
    }

    fn claim(&mut self, index: usize, file: FoundFile) {
        self.unclaimed
            .retain(|other| other.identity != file.identity);
        let entry = &mut self.entries[index];
        entry.seen.move_to(&file);
        entry.found = Some(file);
    }

    /// Gives an entry a copy or an archive of its file.
    fn claim_copy(&mut self, index: usize, file: FoundFile) -> io::Result<()> {
        let seen = &mut self.entries[index].seen;
        if file.is_compressed() {
            let is_all_read =
                seen.is_read.to_end && self.contents.text_size(&file)? == Some(seen.size);
            if is_all_read || !seen.role.is_input() {
                seen.skip_to_end(&file)?;
            } else {
                seen.restart_in_archive();
            }
        }
        self.claim(index, file);
        Ok(())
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

    /// Notices that the live file has been copied and truncated, although it starts with the same
    /// bytes as before. The evidence is a copy that continues differently from the live file.
    fn detect_truncation(&mut self) -> io::Result<()> {
        let (Some(index), Some(live_file)) = (self.live_index(), &self.live_file) else {
            return Ok(());
        };
        let seen = &self.entries[index].seen;
        // If nothing has been read, every copy is simply read from its start.
        if seen.size == 0 {
            return Ok(());
        }
        for file in &self.unclaimed {
            if is_written_since(file, seen.date())
                && self.is_rotated_name(file)
                && self.contents.starts_with(file, known_text(seen))?
                && !self.contents.starts_with_file(live_file, file)?
            {
                let entry = &mut self.entries[index];
                entry.found = None;
                entry.seen.piece.handle = None;
                break;
            }
        }
        Ok(())
    }

    /// Gives each entry whose own file has gone the oldest file that starts with the entry's text.
    /// Different logs can start alike, so the surest matches are made first.
    fn claim_by_text(&mut self) -> io::Result<()> {
        self.claim_matches(Match::Whole, |seen| {
            seen.role != Role::Copy && !seen.is_live
        })?;
        self.claim_held_files()?;
        self.detect_truncation()?;
        self.claim_matches(Match::Start, |seen| seen.is_live)?;
        self.claim_matches(Match::Start, |seen| {
            seen.role != Role::Copy && !seen.is_gone
        })?;
        self.claim_unchanged_copies()?;
        self.claim_matches(Match::Any, |seen| seen.role.is_input() && seen.has_unread())
    }

    /// Looks for a copy of the given kind for each entry that has no file and that `applies_to`
    /// selects.
    fn claim_matches(&mut self, kind: Match, applies_to: fn(&Seen) -> bool) -> io::Result<()> {
        for index in 0..self.entries.len() {
            let Tracked { seen, found } = &self.entries[index];
            let has_text = seen.size > 0;
            if found.is_some()
                || !applies_to(seen)
                || seen.is_compressed()
                || has_text == (kind == Match::Any)
            {
                continue;
            }
            if let Some(file) = self.find_copy(index, known_text(seen), kind)? {
                self.claim_copy(index, file)?;
            }
        }
        Ok(())
    }

    /// Returns the oldest unclaimed file that can be a copy of an entry's file and matches `text`.
    fn find_copy(
        &mut self,
        index: usize,
        text: Prefix,
        kind: Match,
    ) -> io::Result<Option<FoundFile>> {
        let seen = &self.entries[index].seen;
        let mut files = self.unclaimed.clone();
        let is_truncated = self
            .live_file
            .as_ref()
            .is_some_and(|live| live.identity == seen.identity);
        if is_truncated {
            // The copy of a truncated log may have any name.
            let is_claimed = |file: &FoundFile| {
                self.reserved.contains(&file.identity)
                    || self
                        .entries
                        .iter()
                        .any(|entry| entry.seen.identity == file.identity)
            };
            let others = self.listing.other_files(self.log).into_iter();
            files.extend(others.filter(|file| !is_claimed(file) && !may_be_output(file)));
        }
        files.retain(|file| {
            let may_be_other_log = kind == Match::Any || is_created_before(file, seen);
            is_written_since(file, seen.date()) && (self.is_rotated_name(file) || !may_be_other_log)
        });
        files.sort_by_key(|file| !self.is_rotated_name(file));
        for file in &files {
            if (kind != Match::Whole || self.contents.text_size(file)? == Some(text.size))
                && self.contents.starts_with(file, text)?
            {
                // A backup that was made before the rotation may lack the log's last lines.
                let original = match kind {
                    Match::Whole => None,
                    Match::Start | Match::Any => self.original_of_backup(file, &files)?,
                };
                return Ok(original.or_else(|| Some(file.clone())));
            }
        }
        Ok(None)
    }

    /// Returns the rotated file among `candidates` of which `file` is a backup: a copy that was not
    /// made by rotation, such as `app.log.20270102` beside `app.log.1`. Files that are named alike
    /// are separate rotations even if they have the same text, and so are the files of a log that
    /// only repeats the same lines.
    fn original_of_backup(
        &mut self,
        file: &FoundFile,
        candidates: &[FoundFile],
    ) -> io::Result<Option<FoundFile>> {
        for candidate in candidates {
            if self.is_rotated_name(candidate)
                && !is_named_alike(self.log, &candidate.path, &file.path)
                && self.contents.starts_with_file(candidate, file)?
                && !repeats_itself(candidate)?
            {
                return Ok(Some(candidate.clone()));
            }
        }
        Ok(None)
    }

    /// Gives each entry whose file has left the folder the open file, if the source holds one. The
    /// archive of a removed file is preferred, since a restarted job can find that again.
    fn claim_held_files(&mut self) -> io::Result<()> {
        for index in 0..self.entries.len() {
            let Tracked { seen, found } = &self.entries[index];
            let (None, Some(handle)) = (found, &seen.piece.handle) else {
                continue;
            };
            let mut held = FoundFile::new(seen.piece.path.clone(), &handle.metadata()?, false);
            held.handle = Some(handle.clone());
            if self.reserved.contains(&held.identity) || !seen.is_start_of(&held)? {
                continue;
            }
            if !is_linked(handle) && held.size > 0 && !held.is_compressed() {
                let text = self.contents.whole_text(&held)?;
                if let Some(file) = self.find_copy(index, text, Match::Whole)? {
                    self.claim_copy(index, file)?;
                    continue;
                }
            }
            self.claim(index, held);
        }
        Ok(())
    }

    /// Gives each copy's entry its own file or an archive of it. A copy that has grown is left
    /// unclaimed, to be judged again.
    fn claim_unchanged_copies(&mut self) -> io::Result<()> {
        for index in 0..self.entries.len() {
            let seen = &self.entries[index].seen;
            if seen.role != Role::Copy {
                continue;
            }
            let is_own =
                |file: &&FoundFile| file.identity == seen.identity && file.size == seen.size;
            let file = match self.unclaimed.iter().find(is_own) {
                Some(file) if seen.is_start_of(file)? => Some(file.clone()),
                _ if seen.size == 0 || seen.is_compressed() => None,
                _ => self.find_copy(index, known_text(seen), Match::Whole)?,
            };
            let Some(file) = file else {
                continue;
            };
            if self.has_lines_of_unread_log(&file)? {
                continue;
            }
            if file.identity == self.entries[index].seen.identity {
                self.claim(index, file);
            } else {
                self.claim_copy(index, file)?;
            }
            self.check_copy(index)?;
        }
        Ok(())
    }

    /// Returns whether a copy holds lines that the live file lost before any of it was read.
    fn has_lines_of_unread_log(&mut self, copy: &FoundFile) -> io::Result<bool> {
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
    fn check_copy(&mut self, index: usize) -> io::Result<()> {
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
            && self.contents.text_size(&copy)? >= Some(live.size)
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
            self.poll_result.paused_logs.push(self.log.into());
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

    /// Decides what a new file with a numbered name is. Returns `None` if it is too early to tell.
    fn role_of(&mut self, file: &FoundFile, before: &Before) -> io::Result<Option<Role>> {
        let is_certain = numbering(self.log, &file.path) == Some(Numbering::Certain);
        if file.size == 0 {
            return Ok((!is_certain).then_some(Role::Copy));
        }
        if self.is_copy_of_input(file)? {
            return Ok(Some(Role::Copy));
        }
        if is_certain {
            return Ok(Some(Role::Input));
        }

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
            return Ok(Some(Role::Ignored));
        }
        let is_in_doubt = if self.is_rotated_name(file) {
            let is_newer_than_log = |live_file: &FoundFile| file.modified > live_file.modified;
            if file.is_compressed() || !self.live_file.as_ref().is_some_and(is_newer_than_log) {
                return Ok(Some(Role::Input));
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
            self.poll_result.losses.push(format!(
                "it cannot be told whether {file} has been rotated out of {log} or is another log \
                 (to have it read, rename it to {log}.NUMBER)",
                file = file.path.display(),
                log = self.log.display(),
            ));
        }
        Ok(Some(Role::Ignored))
    }

    /// Returns whether a file is a copy of the start of the live file or of a rotated file. The
    /// archive of a numbered file is recognized by its name instead.
    fn is_copy_of_input(&mut self, file: &FoundFile) -> io::Result<bool> {
        for Tracked { seen, found } in &self.entries {
            if let Some(original) = found
                && seen.role.is_input()
                && (original.handle.is_some() || numbering(self.log, &original.path).is_none())
                && is_written_since(file, seen.date().min(original.modified))
                && self.contents.starts_with_file(original, file)?
            {
                return Ok(true);
            }
        }
        // The files that are still unclaimed are newer than this one, and are added after it.
        let originals: Vec<_> = self
            .entries
            .iter()
            .filter(|entry| entry.seen.role != Role::Copy)
            .filter_map(|entry| entry.found.clone())
            .chain(self.unclaimed.iter().cloned())
            .collect();
        Ok(self.original_of_backup(file, &originals)?.is_some()
            || self.is_backup_of_new_live_file(file)?)
    }

    /// Returns whether a file is a backup of a live file that has no entry yet. The name that
    /// rotation gave to an earlier file shows that this file's name is not a rotated one.
    fn is_backup_of_new_live_file(&mut self, file: &FoundFile) -> io::Result<bool> {
        let (None, Some(live_file)) = (self.live_index(), &self.live_file) else {
            return Ok(false);
        };
        let rotation_names_differently = self
            .entries
            .iter()
            .filter(|entry| entry.seen.role.is_input())
            .filter_map(|entry| entry.found.as_ref())
            .any(|rotated| !is_named_alike(self.log, &rotated.path, &file.path));
        Ok(rotation_names_differently
            && self.contents.starts_with_file(live_file, file)?
            && !repeats_itself(live_file)?)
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
            match &entry.found {
                None if !seen.role.is_input() => continue,
                None => {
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

    /// Reports an entry whose file cannot be found: as a loss if the file may have had unread
    /// lines, and as a notice if it was a live file that had been read in full.
    fn report_gone(&mut self, seen: &Seen) {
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
        if is_lost {
            let folder = folder_of(self.log);
            let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
            self.poll_result.losses.push(format!(
                "{name} has been rotated out of reach, and may have had lines that were not read: \
                 the file that had this name and was last written at {} or later is not in {}, \
                 and neither is a copy or an archive of it",
                seen.date(),
                folder.display(),
            ));
        } else if had_lines {
            self.poll_result.notices.push(format!(
                "{name} has been emptied, and is read from its start"
            ));
        }
    }
}

/// How a file's text must match an entry's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Match {
    /// The file has exactly the entry's text.
    Whole,
    /// The file starts with the entry's text.
    Start,
    /// Nothing has been read of the entry's file, so any rotated file matches that was last written
    /// no earlier than the entry's file.
    Any,
}
