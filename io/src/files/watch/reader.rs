//! The reader of a watched or followed source. It polls for changes, queues the files that have
//! something new, and reads those files one at a time.
//!
//! A *watched* source reads each file that matches a glob. A *followed* source also tracks each log
//! file through its rotations. An *entry* (`Seen`) is what checkpoints store about one file, and is
//! an *input* if that file is to be read. A *poll* matches the entries to the present files
//! (`FoundFile`). A file is *live* if it matches the source's path, and *settled* once it has not
//! changed for `SETTLE_TIME`. An *archive* is a compressed file. A *sample* is a checksum of both
//! ends of a file's bytes.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::time::Duration;

use panewise_sdk::source::{Chunk, Read, Reader, Source};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};

use super::catch_up::CatchUp;
use super::follow::Follower;
use super::replacements::adopt_copies;
use super::seen::{FoundFile, ReadExtent, Seen};
use super::watched::WatchPoll;
use super::{PollResult, RECENT_LOGS, SETTLE_TIME, Tracked, Watch, is_linked, unreadable_at};
use crate::files::Files;
use crate::files::format::Decode;
use crate::files::pieces::Piece;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A poll looks at every file. After a poll that finds nothing new, the next waits this long for each
/// file, within the limits of [`POLL_INTERVAL`] and [`MAX_POLL_INTERVAL`].
const IDLE_WAIT_PER_FILE: Duration = Duration::from_micros(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);

/// How long a watched file may be missing before its unread lines count as lost. Until then, it may
/// only be on its way to another name.
const MISSING_FILE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Watcher<F, T> {
    files: Files<F, T>,
    /// The state for following rotations, or `None` if the files are only watched.
    follower: Option<Follower>,
    /// Whether each file is complete when it appears.
    are_whole: bool,
    /// The folder to which the user says that rotation moves a log.
    old_dir: Option<PathBuf>,
    /// The state of a single run that reads only what is new, or `None` if polling never ends.
    catch_up: Option<CatchUp>,
    entries: Vec<Seen>,
    /// The files that have something to read, in reading order.
    queue: VecDeque<QueuedFile>,
    /// The file that is being read, and its reader.
    current: Option<(QueuedFile, Box<dyn Reader<T, Piece>>)>,
    next_poll: Timestamp,
    /// Whether some input must wait until its file is known to be complete.
    is_unsettled: bool,
    /// Whether the job has given the notice that no file matches.
    has_reported_no_match: bool,
    /// The notices of the previous poll, which are not given again while their cause lasts.
    last_notices: HashSet<String>,
}

/// A file that has something to read.
struct QueuedFile {
    /// The index of the file's entry.
    index: usize,
    found: FoundFile,
    /// Whether the file has stopped growing, so that a last line without a line break is read too.
    is_complete: bool,
}

impl<T: Element, F: Decode<T>> Watcher<F, T> {
    pub(super) fn new(source: Watch<F, T>, entries: Vec<Seen>) -> Self {
        let mut follower = Follower::default();
        follower.selection = source.files.selection.clone();
        follower.old_dirs.stated = source.old_dir.clone();
        Self {
            files: source.files,
            follower: source.follows.then_some(follower),
            are_whole: source.are_whole,
            old_dir: source.old_dir,
            catch_up: source.stops_when_caught_up.then(CatchUp::default),
            entries,
            queue: VecDeque::new(),
            current: None,
            next_poll: Timestamp::MIN,
            is_unsettled: false,
            has_reported_no_match: false,
            last_notices: HashSet::new(),
        }
    }

    /// Returns whether the source reads only what is new since the last run, and has done so.
    fn has_caught_up(&self) -> bool {
        let is_done = |catch_up: &CatchUp| catch_up.is_done(self.is_unsettled);
        self.current.is_none()
            && self.queue.is_empty()
            && self.catch_up.as_ref().is_some_and(is_done)
    }

    /// Returns the time from the poll that has just been made to the next.
    fn poll_interval(&self) -> Duration {
        if self.is_unsettled || !self.queue.is_empty() || self.follows() {
            return POLL_INTERVAL;
        }
        IDLE_WAIT_PER_FILE
            .mul_f64(self.entries.len() as f64)
            .clamp(POLL_INTERVAL, MAX_POLL_INTERVAL)
    }

    /// Drops the queued files, which the next poll finds again.
    fn abandon_queue(&mut self) {
        self.queue.clear();
        self.is_unsettled |= self.catch_up.is_some();
    }

    /// Gives a notice if a watched file's last line lacks its line break, once for each size.
    fn report_unfinished_line(seen: &mut Seen, found: &FoundFile, chunk: &mut Chunk<'_, T>) {
        if !F::HAS_LINES || seen.checked_size == found.size {
            return;
        }
        seen.checked_size = found.size;
        if found.lacks_line_break() {
            chunk.say(format!(
                "the last line of {} waits for its line break; if files appear whole, call \
                 `whole_files`, or in a job file give `mode: watch_whole_files` or \
                 `new_whole_files`",
                found.path.display()
            ));
        }
    }

    fn follows(&self) -> bool {
        self.follower.is_some()
    }

    fn has_input(&self) -> bool {
        self.entries.iter().any(|seen| seen.role.is_input())
    }

    /// Matches the entries to the present files.
    fn find_files(&mut self, chunk: &Chunk<'_, T>) -> Result<PollResult> {
        match &mut self.follower {
            Some(follower) => {
                follower.has_polled |= chunk.attempt().restored > 0;
                follower.allows_duplicates = chunk.attempt().allows_duplicates;
                follower.poll(&self.files.path, &self.entries, chunk.now())
            }
            None => {
                let poll = WatchPoll {
                    files: &self.files,
                    are_whole: self.are_whole,
                    old_dir: self.old_dir.as_deref(),
                    allows_duplicates: chunk.attempt().allows_duplicates,
                    // A single run is too short for the usual timeout, and would never report a loss.
                    missing_file_timeout: match self.catch_up {
                        Some(_) => SETTLE_TIME,
                        None => MISSING_FILE_TIMEOUT,
                    },
                    now: chunk.now(),
                };
                poll.run(&self.entries)
            }
        }
    }

    /// Updates the entries, and queues the files that have something new.
    fn poll(&mut self, chunk: &mut Chunk<'_, T>) -> Result<()> {
        let mut poll_result = self.find_files(chunk)?;
        if adopt_copies(
            &mut self.entries,
            &poll_result,
            &self.files,
            self.are_whole,
            chunk,
        )? {
            poll_result = self.find_files(chunk)?;
        }
        self.is_unsettled = poll_result.is_inconclusive || !poll_result.paused_files.is_empty();
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.record_poll(chunk.now());
            let is_missing = |entry: &Tracked| entry.found.is_none() && !entry.seen.is_retired();
            self.is_unsettled |= !self.follows() && poll_result.entries.iter().any(is_missing);
        }
        if poll_result.is_inconclusive {
            return Ok(());
        }
        // `report_loss` fails the job unless data loss is allowed. `say` shows a notice to the
        // person who operates the job.
        for doubt in &poll_result.possible_backups {
            chunk.report_loss(doubt).map_err(|error| {
                error.help(
                    "if a file is a backup or has been restored, move it to another folder and run \
                     the job again; otherwise run the job once with --allow-duplicates",
                )
            })?;
        }
        for loss in &poll_result.losses {
            chunk.report_loss(format_args!("{loss}"))?;
        }
        for notice in &poll_result.notices {
            if !self.last_notices.contains(notice) {
                chunk.say(notice);
            }
        }
        self.last_notices = poll_result.notices.into_iter().collect();

        let had_input = self.has_input();
        let recent_since = recent_since(&poll_result.entries);
        let mut present = Vec::new();
        self.entries.clear();
        for Tracked { seen, found } in poll_result.entries {
            if seen.is_gone && seen.date() < recent_since {
                continue;
            }
            if let Some(file) = found
                && seen.role.is_input()
                && !poll_result.paused_files.contains(&file.path)
            {
                present.push((self.entries.len(), file));
            }
            self.entries.push(seen);
        }
        if !self.has_input() && !self.has_reported_no_match {
            self.has_reported_no_match = true;
            chunk.say(format!("no file matches {} yet", self.files.path.display()));
        }
        // Checkpoint as soon as the first log is found. A job that restarted without a checkpoint
        // could not tell that the log had been rotated in the meantime.
        let may_be_log = !self.are_whole && self.catch_up.is_none();
        if (self.follows() || may_be_log) && !had_input && self.has_input() {
            chunk.attempt().ask_for_checkpoint();
        }

        // A log is read after the files that have been rotated out of it.
        present.sort_by_key(|(_, file)| file.is_live);
        for (index, file) in present {
            let is_recent = self.entries[index].date() >= recent_since;
            self.schedule(index, file, is_recent, chunk);
        }
        Ok(())
    }

    /// Queues a file if it has anything new, and holds a followed file open while that is needed.
    fn schedule(
        &mut self,
        index: usize,
        mut found: FoundFile,
        is_recent: bool,
        chunk: &mut Chunk<'_, T>,
    ) {
        let follows = self.follows();
        let seen = &mut self.entries[index];
        let now = chunk.now();
        let is_single_run = self.catch_up.is_some();
        let mut unchanged_since = seen.observe(Some(&found), now);
        if is_single_run {
            // The run has not watched the file, so it goes by the modification time.
            unchanged_since = unchanged_since.min(found.modified);
        }
        // A poll accepts a rotated archive only when it has been written in full.
        let is_rotated_archive = !found.is_live && found.is_compressed();
        let is_settled = is_rotated_archive || now >= unchanged_since + SETTLE_TIME;
        let may_grow = found.is_live && !self.are_whole && !found.is_compressed();
        let is_complete = is_settled && !may_grow;

        // A single run may have no later poll at which to give the notice.
        let is_time_to_report = is_single_run || (is_settled && seen.is_read.whole_lines);
        if is_time_to_report && may_grow && !follows {
            Self::report_unfinished_line(seen, &found, chunk);
        }

        if follows && found.size > seen.size {
            // A job that is restored from a checkpoint must know that the file has unread lines.
            seen.is_read.whole_lines = false;
        }
        let has_new_input = found.size > seen.size
            || !seen.is_read.whole_lines
            || (is_complete && !seen.is_read.to_end);
        // A recent file that has been moved to another folder may still be written to, and can be
        // reached only through its open handle.
        let is_moved_away = is_recent && found.handle.as_ref().is_some_and(is_linked);
        if is_complete && !has_new_input && !is_moved_away {
            seen.piece.handle = None;
        } else if follows && seen.piece.handle.is_none() {
            // A log is held open until all of it has been read, since it may be removed at any
            // time.
            seen.piece.handle = found.open().ok();
        }
        found.handle = seen.piece.handle.clone();

        // A single run waits for the last line of a file that has only just appeared whole.
        self.is_unsettled |= is_single_run && !may_grow && !is_settled;
        if has_new_input && !is_settled && found.is_compressed() {
            self.is_unsettled = true;
        } else if has_new_input {
            self.queue.push_back(QueuedFile {
                index,
                found,
                is_complete,
            });
        }
    }

    /// Opens a queued file, unless it has been moved or truncated since the poll, or does not have
    /// its whole header yet.
    fn open(&mut self, file: QueuedFile, now: Timestamp) -> Result<()> {
        let seen = &mut self.entries[file.index];
        let found = &file.found;
        let sample = found.sample(found.size);
        let mut piece = seen.piece.up_to(found.size, file.is_complete);
        piece.is_log = self.follower.is_some();
        let reader = self.files.open(piece);
        let sample = sample.map_err(|error| unreadable_at(&seen.piece.path, error))?;
        if sample.is_none() || !has_same_start(seen, found) {
            // The next poll finds out what has happened. Later files wait, to keep lines in order.
            self.abandon_queue();
            return Ok(());
        }
        if seen.is_read.to_end && found.is_cut_at(seen.size) {
            let cause = format!(
                "the last line of {} has grown since it was read as a whole record",
                found.path.display()
            );
            return Err(Error::refused("input_changed", cause).help(
                "correct the output for that record and move the file away; write slow files \
                 under a name that starts with a dot, or do not say that files appear whole",
            ));
        }
        // The header may be only partly written, so an error counts only once the file has settled.
        if reader.is_err() && now < seen.observe(Some(found), now) + SETTLE_TIME {
            self.is_unsettled = true;
            return Ok(());
        }
        seen.size = found.size;
        seen.sample = sample;
        seen.modified = found.modified;
        seen.is_read = ReadExtent::UNFINISHED;
        self.current = Some((file, reader?));
        Ok(())
    }
}

/// Returns whether a file still starts with the bytes that its entry has sampled.
fn has_same_start(seen: &Seen, found: &FoundFile) -> bool {
    found
        .sample(seen.size)
        .is_ok_and(|sample| sample == seen.sample)
}

/// Returns the modification time from which a followed file counts as [recent](RECENT_LOGS).
fn recent_since(entries: &[Tracked]) -> Timestamp {
    let inputs = entries
        .iter()
        .map(|entry| &entry.seen)
        .filter(|seen| seen.role.is_input());
    let live_count = inputs.clone().filter(|seen| seen.is_live).count();
    let mut dates: Vec<Timestamp> = inputs.map(Seen::date).collect();
    dates.sort_unstable();
    let first_recent = dates.len().saturating_sub(RECENT_LOGS * live_count.max(1));
    dates.get(first_recent).copied().unwrap_or(Timestamp::MIN)
}

impl<T: Element, F: Decode<T>> Reader<T, Vec<Seen>> for Watcher<F, T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        let follows = self.follows();
        if let Some((file, reader)) = &mut self.current {
            let seen = &mut self.entries[file.index];
            if follows && file.found.is_live && !has_same_start(seen, &file.found) {
                // The log has been truncated. The next poll finds the rest in the log's copy.
                seen.piece = reader.rest();
                self.current = None;
                self.abandon_queue();
            } else if reader.read(chunk)? == Read::Done {
                seen.piece = reader.rest();
                seen.is_read = ReadExtent {
                    whole_lines: true,
                    to_end: file.is_complete,
                };
                self.current = None;
            }
        } else if let Some(file) = self.queue.pop_front() {
            self.open(file, chunk.now())?;
        } else if chunk.now() >= self.next_poll && !self.has_caught_up() {
            self.poll(chunk)?;
            self.next_poll = chunk.now() + self.poll_interval();
        }

        // `More` says that input is ready. `Fetching` says that input exists but must wait, so the
        // source is not idle. `PendingUntil` says that the source has caught up.
        if self.current.is_some() || !self.queue.is_empty() {
            Ok(Read::More)
        } else if self.has_caught_up() {
            Ok(Read::Pending)
        } else if self.is_unsettled {
            Ok(Read::Fetching(Some(self.next_poll)))
        } else {
            Ok(Read::PendingUntil(self.next_poll))
        }
    }

    /// Returns the entries with their current read positions, for a checkpoint.
    fn rest(&self) -> Vec<Seen> {
        let mut entries = self.entries.clone();
        if let Some((file, reader)) = &self.current {
            entries[file.index].piece = reader.rest();
        }
        // A position must not keep a removed log's disk space from being freed.
        for seen in &mut entries {
            seen.piece.handle = None;
        }
        entries
    }

    fn lag(&self) -> Option<u64> {
        let unread_bytes = |file: &QueuedFile| {
            file.found
                .size
                .saturating_sub(self.entries[file.index].size)
        };
        let mut lag = self.queue.iter().map(unread_bytes).sum();
        if let Some((file, reader)) = &self.current {
            let offset = reader.rest().progress.map_or(0, |read| read.start.offset);
            lag += self.entries[file.index].size.saturating_sub(offset);
        }
        Some(lag)
    }
}
