//! Polls the files of a watched source, which reads every file that matches a glob pattern.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. A file is *live* if it matches the pattern. A file that rotation renames out of
//! the pattern, as from `app.log` to `app.log.1`, is still read to its end, and its entry's `log` is
//! then the path that it had. An entry is *retired* once its file has been missing for some time.
//! The latest retired entries are kept, so that a file which is moved back is not read again.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::Path;
use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::time::Timestamp;

use super::moves::Moves;
use super::replacements::rewritten;
use super::rotated::RotatedFiles;
use super::seen::{FoundFile, Identity, Seen};
use super::unseen::UnseenRotations;
use super::{PollResult, Tracked, live_files, unreadable_at};
use crate::files::Files;
use crate::files::format::Decode;

/// How many retired entries are kept.
const MAX_RETIRED: usize = 1000;

/// One poll of a watched source.
pub(super) struct WatchPoll<'a, F, T> {
    pub(super) files: &'a Files<F, T>,
    /// Whether each file is complete when it appears.
    pub(super) are_whole: bool,
    /// The folder to which the user says that rotation moves a log.
    pub(super) old_dir: Option<&'a Path>,
    /// Whether the user accepts that a file which may repeat lines is read.
    pub(super) allows_duplicates: bool,
    /// How long a file must be missing before its entry is retired.
    pub(super) missing_file_timeout: Duration,
    pub(super) now: Timestamp,
}

impl<T, F: Decode<T>> WatchPoll<'_, F, T> {
    /// Finds each entry's file again, and adds the new files in order of their names.
    pub(super) fn run(&self, entries: &[Seen]) -> Result<PollResult> {
        let live = live_files(&self.files.path, &self.files.selection, entries)?;
        match self.match_entries(entries, live) {
            Ok(result) => Ok(result),
            // A file has gone during the poll. The next poll finds out where it is.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(PollResult::inconclusive()),
            Err(error) => Err(unreadable_at(&self.files.path, error)),
        }
    }

    fn match_entries(
        &self,
        entries: &[Seen],
        mut unclaimed: HashMap<Identity, FoundFile>,
    ) -> io::Result<PollResult> {
        let mut result = PollResult::default();
        let mut known: HashSet<Identity> = unclaimed.keys().copied().collect();
        // The indices of the entries whose files no longer start with what was read.
        let mut truncated = BTreeSet::new();
        let mut rotated = RotatedFiles::default();
        for mut seen in entries.iter().cloned() {
            let mut found = None;
            if let Some(file) = unclaimed.get(&seen.identity) {
                if seen.is_start_of(file)? {
                    found = unclaimed.remove(&seen.identity);
                } else {
                    truncated.insert(result.entries.len());
                }
            }
            if let Some(file) = &found
                && seen.size == 0
                && file.modified > seen.modified
            {
                // A file that was empty may have been written, copied and truncated since.
                rotated.find(&seen, self.old_dir)?;
                seen.modified = file.modified;
            }
            if found.is_none() && !seen.is_retired() {
                found = rotated.find(&seen, self.old_dir)?;
                found = found.filter(|file| known.insert(file.identity));
            }
            if let Some(file) = &found {
                seen.move_to_watched(file);
            }
            result.entries.push(Tracked { seen, found });
        }
        for (log, last_written) in absent_logs(entries) {
            rotated.find_newer(log, last_written, self.old_dir);
        }
        let mut new_files: Vec<FoundFile> = unclaimed.into_values().collect();
        new_files.sort_by(|left, right| left.path.cmp(&right.path));
        let copies = rotated.possible_copies.values().cloned();
        let copies = copies.filter(|file| known.insert(file.identity));
        let first_new = result.entries.len();
        for file in new_files.into_iter().chain(copies) {
            result.entries.push(Tracked {
                seen: Seen::new(&file),
                found: Some(file),
            });
        }

        let mut moves = Moves {
            files: self.files,
            are_whole: self.are_whole,
            allows_duplicates: self.allows_duplicates,
            now: self.now,
            result: &mut result,
            truncated: &truncated,
            logs_of_moved: &rotated.logs_of_moved,
            may_return: Vec::new(),
        };
        let superseded = moves.follow()?;
        let may_return = moves.may_return.into_iter().map(Tracked::not_yet_found);
        let mut unmatched = Vec::new();
        let mut missing_logs = HashSet::new();
        for (index, mut entry) in std::mem::take(&mut result.entries).into_iter().enumerate() {
            if superseded.contains(&index) {
                continue;
            }
            if index >= first_new && !entry.seen.is_live {
                unmatched.extend(entry.found);
                continue;
            }
            let Tracked { seen, found } = &entry;
            let was_read = seen.read_end().offset > 0;
            if found.is_none() && was_read && seen.log.is_none() && !seen.is_retired() {
                missing_logs.insert(seen.piece.path.clone());
            }
            let is_truncated = truncated.contains(&index);
            if entry.found.is_some()
                || self.keeps(&mut entry.seen, is_truncated, &mut rotated, &mut result)
            {
                result.entries.push(entry);
            }
        }
        let mut unseen = UnseenRotations {
            logs_of_newer: &rotated.logs_of_newer,
            missing_logs,
            old_dir: self.old_dir,
            allows_duplicates: self.allows_duplicates,
            result: &mut result,
        };
        unseen.add(unmatched)?;
        result.entries.extend(may_return);
        forget_oldest_retired(&mut result.entries);
        Ok(result)
    }

    /// Returns whether an entry without a file is kept. Retires the entry if that is due, and then
    /// reports any lines that have not been read.
    fn keeps(
        &self,
        seen: &mut Seen,
        is_truncated: bool,
        rotated: &mut RotatedFiles,
        result: &mut PollResult,
    ) -> bool {
        let is_due = self.now >= seen.observe(None, self.now) + self.missing_file_timeout;
        if !seen.is_retired() && (is_truncated || is_due) {
            if let Some(loss) = rotated.unreadable_loss(seen) {
                result.losses.push(loss);
            } else if seen.has_unread() {
                result.losses.push(format!(
                    "{} has gone or been replaced before all of it was read",
                    seen.piece.name()
                ));
            }
            if is_truncated && seen.read_end().offset > 0 {
                result.notices.push(rewritten(&seen.piece.path));
            }
            seen.retire();
        }
        !is_truncated && (!seen.is_retired() || seen.size > 0)
    }
}

/// Returns each log that had been rotated and not yet created again at the previous poll, with the
/// latest modification time of its files.
fn absent_logs(entries: &[Seen]) -> HashMap<&Path, Timestamp> {
    let mut logs: HashMap<&Path, Timestamp> = HashMap::new();
    for seen in entries {
        if let Some(log) = &seen.log {
            let latest = logs.entry(log).or_insert(seen.modified);
            *latest = seen.modified.max(*latest);
        }
    }
    for seen in entries {
        if !logs.is_empty() && seen.log.is_none() && !seen.is_retired() {
            logs.remove(&*seen.piece.path);
        }
    }
    logs
}

fn forget_oldest_retired(entries: &mut Vec<Tracked>) {
    let retired = entries.iter().filter(|entry| entry.seen.is_retired());
    let mut excess = retired.count().saturating_sub(MAX_RETIRED);
    entries.retain(|entry| {
        let is_forgotten = excess > 0 && entry.seen.is_retired();
        excess -= usize::from(is_forgotten);
        !is_forgotten
    });
}
