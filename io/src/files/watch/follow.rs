//! Polls the logs of a followed source, which reads log files through their rotations, like
//! `tail -F`.
//!
//! A *log* is a path that matches the source's path or glob, such as `app.log`. Its *live* file is
//! the file at that path now, and its *numbered* files have names such as `app.log.1`. An *entry*
//! (`Seen`) is what the source stores about one file, and the entry is an *input* if that file is
//! to be read. A *poll* matches the entries to the present files, and its result is a `PollResult`.
//! A file's `Identity` is its inode and creation time.
//!
//! Listing a folder and reading its files is not atomic, and rotation may happen meanwhile. So a
//! poll works on a copy of the entries, and counts only if no log was rotated while it ran.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use panewise_sdk::Result;
use panewise_sdk::time::Timestamp;

use super::content::ContentCache;
use super::gaps::PendingGap;
use super::names::{Listing, numbering};
use super::old_dirs::{OldDirs, Search};
use super::rotation::{Before, LogPoll, is_written_since};
use super::seen::{FoundFile, Identity, Seen};
use super::{PollResult, Tracked, live_files, unreadable_at};
use crate::files::selection::Selection;
use crate::files::stored::is_pattern;

/// How many times a poll is tried before the source waits for the next poll.
const MAX_ATTEMPTS: usize = 3;

/// What a followed source keeps between polls, apart from its entries.
#[derive(Default)]
pub(super) struct Follower {
    /// The rules for which of a pattern's matches are followed.
    pub(super) selection: Selection,
    /// The other folders to which rotation moves the logs.
    pub(super) old_dirs: OldDirs,
    contents: ContentCache,
    /// The gaps in rotation counters that may still close, by the path of their log.
    pending_gaps: HashMap<PathBuf, PendingGap>,
    /// Whether a poll of this run has succeeded, or the job has resumed from a checkpoint.
    pub(super) has_polled: bool,
    /// Whether the user accepts that a file which may be a backup is read.
    pub(super) allows_duplicates: bool,
}

/// The files of a source at one moment. This is unrelated to checkpoints.
struct Snapshot {
    /// The files that match the source's path.
    live: HashMap<Identity, FoundFile>,
    /// The files with numbered names, by the path of their log.
    numbered: BTreeMap<PathBuf, Vec<FoundFile>>,
    /// The cached file names of the logs' folders.
    listing: Listing,
}

impl Snapshot {
    /// `old_dirs` has the path of each log, with the other folders that rotation moves it to.
    fn new(
        live: HashMap<Identity, FoundFile>,
        old_dirs: &BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    ) -> Self {
        let mut listing = Listing::default();
        let mut numbered = BTreeMap::new();
        for (log, folders) in old_dirs {
            let mut files = listing.numbered_files(log);
            for folder in folders {
                files.extend(listing.numbered_files_in(folder, log));
            }
            if !folders.is_empty() {
                // Two paths may lead to one folder.
                let mut identities = HashSet::new();
                files.retain(|file| identities.insert(file.identity));
            }
            numbered.insert(log.clone(), files);
        }
        Self {
            live,
            numbered,
            listing,
        }
    }

    /// Returns which file each path leads to.
    fn names(&self) -> HashSet<(&Path, Identity)> {
        let files = self.live.values().chain(self.numbered.values().flatten());
        files.map(|file| (&*file.path, file.identity)).collect()
    }
}

impl Follower {
    /// Finds out where the entries' files are now, and which files are new.
    pub(super) fn poll(
        &mut self,
        path: &Path,
        entries: &[Seen],
        now: Timestamp,
    ) -> Result<PollResult> {
        self.contents.start_poll(now);
        for _ in 0..MAX_ATTEMPTS {
            if let Some(poll_result) = self.try_poll(path, entries, now)? {
                self.has_polled |= !poll_result.is_inconclusive;
                return Ok(poll_result);
            }
        }
        Ok(PollResult::inconclusive())
    }

    /// Polls once. Returns `None` if a log was rotated meanwhile, or if the poll must be repeated
    /// with a further folder.
    fn try_poll(
        &mut self,
        path: &Path,
        all: &[Seen],
        now: Timestamp,
    ) -> Result<Option<PollResult>> {
        let unreadable = |error| unreadable_at(path, error);
        let live = live_files(path, &self.selection, all)?;
        let samples_before = samples(&live).map_err(unreadable)?;
        let logs = group_by_log(path, all, &live);
        let old_dirs = logs
            .iter()
            .map(|(log, entries)| (log.clone(), self.old_dirs.of(log, entries)))
            .collect();
        let mut snapshot = Snapshot::new(live, &old_dirs);

        let poll_result = self.poll_logs(path, logs, &mut snapshot, now);

        let live_after = live_files(path, &self.selection, all)?;
        let after = Snapshot::new(live_after, &old_dirs);
        let is_truncated = samples(&snapshot.live).map_err(unreadable)? != samples_before
            || samples_before.values().any(Option::is_none);
        if is_truncated || after.names() != snapshot.names() {
            return Ok(None);
        }
        let search = |result| self.search_subfolders(result, &old_dirs, &mut snapshot.listing);
        match poll_result.and_then(search) {
            Ok(poll_result) => Ok(poll_result),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unreadable(error)),
        }
    }

    /// Looks in subfolders for the files that a poll has not found. Returns the poll's result, or
    /// `None` if a subfolder has one of those files.
    fn search_subfolders(
        &mut self,
        mut poll_result: PollResult,
        old_dirs: &BTreeMap<PathBuf, BTreeSet<PathBuf>>,
        listing: &mut Listing,
    ) -> io::Result<Option<PollResult>> {
        let mut has_found_folder = false;
        for (log, seen) in &poll_result.possibly_moved {
            let known = &old_dirs[log];
            match self
                .old_dirs
                .search(log, seen, known, listing, &mut self.contents)?
            {
                Search::Nothing => {}
                Search::Found => has_found_folder = true,
                Search::Doubt(doubt) => poll_result.losses.push(doubt),
            }
        }
        Ok((!has_found_folder).then_some(poll_result))
    }

    /// Polls each log in turn, and combines the results.
    fn poll_logs(
        &mut self,
        path: &Path,
        logs: BTreeMap<PathBuf, Vec<Seen>>,
        snapshot: &mut Snapshot,
        now: Timestamp,
    ) -> io::Result<PollResult> {
        let live_by_path: HashMap<&Path, &FoundFile> = snapshot
            .live
            .values()
            .map(|file| (&*file.path, file))
            .collect();
        let inputs = |entries: &[Seen]| -> Vec<Identity> {
            let inputs = entries.iter().filter(|seen| seen.role.is_input());
            inputs.map(|seen| seen.identity).collect()
        };
        // A log must not claim a live file or another log's input as one of its rotated files.
        // Those files are reserved, and a log's own rotated files are released when its turn comes.
        let mut reserved: HashSet<Identity> = snapshot.live.keys().copied().collect();
        reserved.extend(logs.values().flat_map(|entries| inputs(entries)));

        // A log that has appeared since the previous poll was written no earlier than this time.
        let latest_date = logs.values().flatten().map(Seen::date).max();
        let latest_date = latest_date.unwrap_or(Timestamp::MIN);

        let mut poll_result = PollResult::default();
        for (log, entries) in logs {
            for own in inputs(&entries) {
                if !snapshot.live.contains_key(&own) {
                    reserved.remove(&own);
                }
            }
            let mut unclaimed = snapshot.numbered[&log].clone();
            unclaimed.retain(|file| !reserved.contains(&file.identity));
            // The numbered files of a new log are not read if they were rotated before the job's
            // first start. But a log may also appear and be rotated between two polls.
            let mut before = Before::new(&entries);
            let mut is_new_log = entries.is_empty();
            if is_new_log && self.has_polled {
                before.horizon = latest_date;
                let is_recent = |file| is_written_since(file, latest_date);
                is_new_log = log != path && !unclaimed.iter().any(is_recent);
            }
            let first_entry = poll_result.entries.len();
            let poll = LogPoll {
                log: &log,
                before,
                entries: entries.into_iter().map(Tracked::not_yet_found).collect(),
                live_file: live_by_path.get(&*log).map(|&file| file.clone()),
                numbered: &snapshot.numbered[&log],
                unclaimed,
                reserved: &reserved,
                listing: &mut snapshot.listing,
                contents: &mut self.contents,
                pending_gaps: &mut self.pending_gaps,
                poll_result: &mut poll_result,
                allows_duplicates: self.allows_duplicates,
                now,
            };
            if is_new_log {
                poll.start()?;
            } else {
                poll.update()?;
            }
            let claimed = poll_result.entries[first_entry..]
                .iter()
                .map(|entry| &entry.seen);
            let claimed = claimed.filter(|seen| seen.role.is_input());
            reserved.extend(claimed.map(|seen| seen.identity));
        }
        Ok(poll_result)
    }
}

/// Samples each live file: computes a checksum of both ends of the bytes that it had when it was
/// found. A sample changes only if the file is truncated or replaced.
fn samples(live: &HashMap<Identity, FoundFile>) -> io::Result<HashMap<Identity, Option<u32>>> {
    live.values()
        .map(|file| Ok((file.identity, file.sample(file.size)?)))
        .collect()
}

/// Groups the entries by the path of their log. A log that is new gets an empty group.
fn group_by_log(
    path: &Path,
    entries: &[Seen],
    live: &HashMap<Identity, FoundFile>,
) -> BTreeMap<PathBuf, Vec<Seen>> {
    let mut logs: BTreeMap<PathBuf, Vec<Seen>> = BTreeMap::new();
    for file in live.values() {
        logs.insert(file.path.clone(), Vec::new());
    }
    if !is_pattern(path) {
        logs.insert(path.into(), Vec::new());
    }
    for seen in entries {
        let own_path = &seen.piece.path;
        let log = match (live.get(&seen.identity), &seen.log) {
            (Some(file), _) if seen.role.is_input() => &file.path,
            (_, Some(log)) => log,
            // Earlier releases did not store the log's path.
            _ if seen.is_live => own_path,
            _ if !is_pattern(path) => path,
            _ => logs
                .keys()
                .find(|log| log.parent() == own_path.parent() && numbering(log, own_path).is_some())
                .unwrap_or(own_path),
        };
        let log = log.to_path_buf();
        logs.entry(log).or_default().push(seen.clone());
    }
    logs
}
