//! Finds the file that now has each entry's content, first by identity and then by text.
//!
//! The [parent module](super) defines the terms.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use super::{LogPoll, is_created_before, is_written_since, known_text};
use crate::files::watch::content::{ContentCache, Prefix, ends_at, head};
use crate::files::watch::names::{counter, may_be_output, without_compression};
use crate::files::watch::replacements::is_distinctive;
use crate::files::watch::seen::{FoundFile, Role, Seen};
use crate::files::watch::{Tracked, is_linked};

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

impl LogPoll<'_> {
    /// Settles which file counts, if an archive and an uncompressed file have the same name and text.
    /// An archive that is being made from the other file is left out. A file that has been unpacked
    /// from the archive is ignored.
    pub(super) fn pair_archives_with_their_text(&mut self) -> io::Result<()> {
        let files = self.unclaimed.iter().chain(&self.live_file);
        let files_by_path: HashMap<&Path, &FoundFile> =
            files.map(|file| (&*file.path, file)).collect();
        let mut redundant = Vec::new();
        let mut unpacked = Vec::new();
        for archive in self.unclaimed.iter().filter(|file| file.is_compressed()) {
            let Some(&plain) = files_by_path.get(&*without_compression(&archive.path)) else {
                continue;
            };
            // The copy that is made before a truncation may be named like an old archive.
            let may_be_copy_of_log = match &self.before.live {
                Some(live) if live.size > 0 => {
                    self.contents.starts_with(plain, known_text(live))?
                }
                _ => false,
            };
            let is_later = !plain.is_live && is_created_after(plain, archive);
            if is_later && !may_be_copy_of_log && self.contents.starts_with_file(archive, plain)? {
                if !self.before.identities.contains(&plain.identity) {
                    // A file that has only part of the text so far is judged again by the next poll.
                    redundant.push(plain.identity);
                    if self.contents.text_size(archive)? == Some(plain.size) {
                        unpacked.push(plain.clone());
                    }
                }
            } else if head(plain)?.starts_with(&head(archive)?) {
                redundant.push(archive.identity);
            }
        }
        self.unclaimed
            .retain(|file| !redundant.contains(&file.identity));
        for file in unpacked {
            self.add(file, Role::Ignored)?;
        }
        Ok(())
    }

    /// Gives each entry its own file, under whatever name, if the file still has the entry's bytes.
    pub(super) fn claim_by_identity(&mut self) -> io::Result<()> {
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
                seen.forget_bytes();
            }
        }
        self.claim(index, file);
        Ok(())
    }

    /// Notices that the live file has been copied and truncated, although it starts with the same
    /// bytes as before. The evidence is a copy that continues differently from the live file, or a
    /// copy that is as long as the live file although that has been written to since.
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
                && (!is_start_of_claimed_file(&self.entries, file, self.contents)?
                    || is_refilled(live_file, file, self.contents)?)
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
    pub(super) fn claim_by_text(&mut self) -> io::Result<()> {
        self.claim_matches(Match::Whole, |seen| {
            seen.role != Role::Copy && !seen.is_live
        })?;
        self.claim_held_files()?;
        self.detect_truncation()?;
        self.claim_matches(Match::Start, |seen| seen.is_live)?;
        self.claim_matches(Match::Start, |seen| {
            seen.role != Role::Copy && !seen.is_gone
        })?;
        self.claim_repacked_archives()?;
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
    /// A backup is passed over in favour of the rotated file, which may have more lines.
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
        let mut files = files.into_iter();
        while let Some(file) = files.next() {
            if self.is_match(&file, text, kind)? {
                let mut copy = file;
                for later in files {
                    if self.supersedes(&later, &copy)? && self.is_match(&later, text, kind)? {
                        copy = later;
                    }
                }
                return Ok(Some(copy));
            }
        }
        Ok(None)
    }

    fn is_match(&mut self, file: &FoundFile, text: Prefix, kind: Match) -> io::Result<bool> {
        Ok(
            (kind != Match::Whole || self.contents.text_size(file)? == Some(text.size))
                && self.contents.starts_with(file, text)?,
        )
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
            if self.entries[index].seen.is_live {
                let seen = self.entries[index].seen.clone();
                self.poll_result
                    .possibly_moved
                    .push((self.log.into(), seen));
            }
            self.claim(index, held);
        }
        Ok(())
    }

    /// Gives each entry of an archive that has been read, and has gone, a file with the same text.
    /// Such a file has been unpacked, compressed again or restored.
    fn claim_repacked_archives(&mut self) -> io::Result<()> {
        for index in 0..self.entries.len() {
            let Tracked { seen, found } = &self.entries[index];
            if found.is_some() || !seen.is_compressed() || !seen.is_read.to_end {
                continue;
            }
            for file in self.unclaimed.clone() {
                if is_written_since(&file, self.before.horizon) && self.is_repacked(index, &file)? {
                    self.entries[index].seen.skip_to_end(&file)?;
                    self.claim(index, file);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns whether `file` is the archive of the entry at `index` in another form. Reports the
    /// file if it may instead be a newly rotated file with the same lines.
    fn is_repacked(&mut self, index: usize, file: &FoundFile) -> io::Result<bool> {
        let seen = self.entries[index].seen.clone();
        // Rotation uses a counter again, but not a date.
        let has_same_date = counter(self.log, &file.path).is_none()
            && without_compression(&file.path) == without_compression(&seen.piece.path);
        let is_no_rotation = has_same_date || self.rules_out_rotation(file)?;
        let is_in_doubt = !self.allows_duplicates && is_distinctive(&seen, file)?;
        if !(is_no_rotation || is_in_doubt) || !ends_at(file, seen.read_end())? {
            return Ok(false);
        }
        let (name, archive) = (file.path.display(), seen.piece.name());
        if is_no_rotation {
            self.poll_result.notices.push(format!(
                "{name} has the text of {archive}, which has been read, and is not read again"
            ));
        } else {
            self.poll_result.possible_backups.push(format!(
                "it cannot be told whether {name} has been restored from {archive}, which has been \
                 read, or is another rotated file with the same lines"
            ));
        }
        Ok(true)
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
}

/// Returns whether a file is known to have been created after another.
fn is_created_after(file: &FoundFile, other: &FoundFile) -> bool {
    match (file.identity, other.identity) {
        ((_, Some(created)), (_, Some(other_created))) => created > other_created,
        _ => false,
    }
}

/// Returns whether a file that an entry has claimed starts with all of the text of `file`.
fn is_start_of_claimed_file(
    entries: &[Tracked],
    file: &FoundFile,
    contents: &mut ContentCache,
) -> io::Result<bool> {
    for claimed in entries.iter().filter_map(|entry| entry.found.as_ref()) {
        if contents.starts_with_file(claimed, file)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns whether a log has been written to since a copy was made, but is no longer than the copy.
fn is_refilled(log: &FoundFile, copy: &FoundFile, contents: &mut ContentCache) -> io::Result<bool> {
    Ok(!is_written_since(copy, log.modified) && contents.text_size(copy)? == Some(log.size))
}
