//! Files that appear and grow while the job runs.

mod rotation;
mod seen;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use panewise_sdk::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};

use super::Files;
use super::blocks::unreadable;
use super::format::Decode;
use super::handle::Handle;
use super::pieces::Piece;
use super::stored::{expand, is_pattern, matches};
use seen::{Found, Identity, Seen, find, identity, standard_output};

const POLL: Duration = Duration::from_millis(250);
/// A file that has not changed for this long is taken to be complete, if it is compressed, rotated or said to appear whole.
const SETTLED: Duration = Duration::from_secs(2);
/// A file that is missing is remembered for this long, since it may only be on its way to another name.
const MISSED: Duration = Duration::from_secs(60);

/// So many of the latest logs are remembered in any case, since an archive of one may turn up with a later date. One that has been
/// moved to another folder is held open for as long.
const RECENT_LOGS: usize = 4;

/// The records of files as they appear and grow, which [`Files::watch`] and [`Files::follow`] make. Its lag is in bytes.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct Watch<F, T> {
    files: Files<F, T>,
    follows: bool,
    are_whole: bool,
}

impl<F, T> Files<F, T> {
    /// Reads each file that matches the pattern, now or later, as a stream. A compressed file is read when it has not changed for
    /// two seconds. A last line without a line break may be half written, so it waits and the job says so, unless the files
    /// [appear whole](Watch::whole_files).
    pub fn watch(self) -> Watch<F, T> {
        Watch {
            files: self,
            follows: false,
            are_whole: false,
        }
    }

    /// Reads a log from its start and as it grows. When it is rotated, its rest is read from wherever that has gone,
    /// and then the new log. A line is read when it has its line break. The path must not match the rotated files.
    pub fn follow(self) -> Watch<F, T> {
        Watch {
            files: self,
            follows: true,
            are_whole: false,
        }
    }
}

impl<F, T> Watch<F, T> {
    /// Says that each file is complete when it appears, as when it is renamed into place, so its last line needs no line break.
    pub fn whole_files(self) -> Self {
        Self {
            are_whole: true,
            ..self
        }
    }
}

impl<T: Element, F: Decode<T>> Source for Watch<F, T> {
    type Item = T;
    type Split = Vec<Seen>;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::None);
        info.target = Some(self.files.path.display().to_string());
        info.would_read = Some(super::would_read);
        info
    }

    fn splits(&self, _: SplitRequest) -> Result<Vec<Vec<Seen>>> {
        let path = &self.files.path;
        let folder = path
            .ancestors()
            .skip(1)
            .find(|folder| !is_pattern(folder))
            .filter(|folder| *folder != Path::new(""));
        if path.is_dir() {
            return expand(path).map(|_| Vec::new());
        } else if super::is_standard(path) || folder.is_some_and(|folder| !folder.is_dir()) {
            return Err(Error::failed(format_args!(
                "{} is no file or pattern in a local folder that exists",
                path.display()
            ))
            .help("give a path such as incoming/*.csv, and create the folder"));
        }
        matches(path).map(|_| vec![Vec::new()])
    }

    fn open(&self, seen: Vec<Seen>) -> Result<Box<dyn Reader<T, Vec<Seen>>>> {
        let files = Files {
            format: self.files.format.clone(),
            path: self.files.path.clone(),
            output: Default::default(),
            ..self.files
        };
        let (follows, next_look) = (self.follows, Timestamp::MIN);
        Ok(Box::new(Watcher {
            files,
            follows,
            seen,
            due: Vec::new(),
            current: None,
            next_look,
            is_unsettled: false,
            has_said: false,
            are_whole: self.are_whole,
        }))
    }

    fn summary(&self, seen: &Vec<Seen>) -> Option<String> {
        Some(format!("{} files", seen.len()))
    }
}

/// The file that is being read: its position in `seen`, whether it is complete, and its reader.
type Current<T> = (usize, bool, Box<dyn Reader<T, Piece>>);

struct Watcher<F, T> {
    files: Files<F, T>,
    follows: bool,
    are_whole: bool,
    seen: Vec<Seen>,
    /// The files with something to read, last first: the position in `seen`, the file, and whether it is complete.
    due: Vec<(usize, Found, bool)>,
    current: Option<Current<T>>,
    next_look: Timestamp,
    /// Whether a file has input that must wait until it is known to be complete.
    is_unsettled: bool,
    /// Whether it has said that there is no file.
    has_said: bool,
}

/// What one look at the folder has found.
#[derive(Default)]
struct Survey {
    /// The files that are not known yet.
    new: HashMap<Identity, Found>,
    /// The known files that exist, each with its position in `seen`.
    present: Vec<(usize, Found)>,
    /// The logs that have been rotated since the last look: the path that each had, and its date.
    rotations: Vec<(PathBuf, Timestamp)>,
}

/// Whether a file that is held open is still in some folder, so that its writer may go on and holding it wastes no space.
fn has_a_name(handle: &Handle) -> bool {
    #[cfg(unix)]
    return handle
        .metadata()
        .is_ok_and(|file| std::os::unix::fs::MetadataExt::nlink(&file) > 0);
    #[cfg(not(unix))]
    return handle.metadata().is_ok();
}

impl<T: Element, F: Decode<T>> Watcher<F, T> {
    fn unreadable(&self, error: io::Error) -> Error {
        unreadable(error).context(self.files.path.display())
    }

    /// Where a file that has been seen is now, if it still has what it had.
    fn trace(
        &self,
        seen: &mut Seen,
        wanted: &mut HashMap<Identity, Found>,
    ) -> io::Result<Option<(Identity, Found)>> {
        if wanted
            .get(&seen.identity)
            .map(|found| seen.is_start_of(found))
            .transpose()?
            == Some(true)
        {
            return Ok(wanted.remove_entry(&seen.identity));
        } else if !self.follows {
            return Ok(None);
        } else if let Some(traced) = rotation::trace(seen, wanted)? {
            return Ok(Some(traced));
        } else if seen.is_read[1] && !seen.is_live {
            return Ok(None);
        }
        for log in [self.files.path.clone(), seen.piece.path.clone()] {
            for (identity, found) in rotation::rotated_logs(&log, seen.date())? {
                if found.is_compressed() && rotation::unpacks_to(&found, seen.size, seen.sample) {
                    // Positions count the text after decompression, so reading goes on where it was.
                    seen.restart_in_archive();
                    return Ok(Some((identity, found)));
                }
            }
        }
        Ok(None)
    }

    /// The position in `seen` from which logs count as [recent](RECENT_LOGS).
    fn first_recent(&self) -> usize {
        let live = self.seen.iter().filter(|seen| seen.is_live).count();
        if self.follows {
            self.seen.len().saturating_sub(RECENT_LOGS * live.max(1))
        } else {
            usize::MAX
        }
    }

    /// Finds each known file again, or reports what has been lost with it.
    fn trace_all(&mut self, survey: &mut Survey, chunk: &mut Chunk<'_, T>) -> Result<()> {
        let now = chunk.now();
        let first_recent = self.first_recent();
        for (index, mut seen) in std::mem::take(&mut self.seen).into_iter().enumerate() {
            let is_remembered = index >= first_recent && !seen.has_unread();
            let traced = self
                .trace(&mut seen, &mut survey.new)
                .map_err(|error| self.unreadable(error))?;
            let name = seen.piece.name();
            if let Some((identity, found)) = traced {
                if !found.is_wanted && seen.is_live {
                    survey
                        .rotations
                        .push((seen.piece.path.clone(), found.modified));
                }
                // A log of which nothing has been read looks the same after it has been filled, copied and emptied.
                if self.follows
                    && found.is_wanted
                    && seen.size == 0
                    && found.modified != seen.modified
                {
                    survey
                        .rotations
                        .push((seen.piece.path.clone(), seen.date()));
                    if found.size == 0 {
                        seen.modified = found.modified;
                    }
                }
                if identity != seen.identity {
                    seen.piece.handle = None;
                }
                seen.identity = identity;
                seen.piece.path = found.path.clone();
                seen.is_live = found.is_wanted;
                survey.present.push((self.seen.len(), found));
            } else if self.follows && seen.is_live {
                survey
                    .rotations
                    .push((seen.piece.path.clone(), seen.date()));
                if seen.has_unread() || (!seen.has_been_found() && seen.size > 0) {
                    chunk.report_loss(format_args!(
                        "{name} has been rotated out of reach, and may have had lines that were not read"
                    ))?;
                } else if seen.size > 0 {
                    chunk.notify(format!(
                        "{name} has been emptied, and is read from its start"
                    ));
                }
                continue;
            } else if survey.new.contains_key(&seen.identity)
                || (now >= seen.note(None, now) + MISSED && !is_remembered)
            {
                if seen.has_unread() {
                    chunk.report_loss(format_args!(
                        "{name} has gone or been replaced before all of it was read"
                    ))?;
                }
                continue;
            }
            self.seen.push(seen);
        }
        Ok(())
    }

    /// Adds the logs that have come and been rotated between two looks.
    fn add_missed_logs(&self, survey: &mut Survey) -> io::Result<()> {
        for (log, rotated) in &survey.rotations {
            for (identity, found) in rotation::rotated_logs(log, *rotated)? {
                let is_new = found.modified > *rotated
                    && self.seen.iter().all(|seen| seen.identity != identity);
                let is_known = || match found.is_compressed() {
                    true => self.is_archive_of_known_log(&found, &survey.present),
                    false => rotation::is_being_copied(&found, log),
                };
                if is_new && !is_known()? {
                    survey.new.entry(identity).or_insert(found);
                }
            }
        }
        Ok(())
    }

    fn is_archive_of_known_log(
        &self,
        archive: &Found,
        present: &[(usize, Found)],
    ) -> io::Result<bool> {
        if rotation::is_being_packed(archive) {
            return Ok(true);
        }
        for (index, seen) in self.seen.iter().enumerate() {
            let (size, sample) = match present.iter().find(|(own, _)| *own == index) {
                Some((_, found)) => (found.size, found.sample(found.size)?),
                None => (seen.size, seen.sample),
            };
            if rotation::unpacks_to(archive, size, sample) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn look(&mut self, chunk: &mut Chunk<'_, T>) -> Result<()> {
        let mut new =
            find(matches(&self.files.path)?, true).map_err(|error| self.unreadable(error))?;
        if let Some(printed) = standard_output() {
            new.remove(&printed);
        }
        let mut survey = Survey {
            new,
            ..Survey::default()
        };
        // While there is no log, a new one may come and be rotated between two looks.
        if self.follows && !self.seen.iter().any(|seen| seen.is_live) {
            survey.rotations.extend(
                self.seen
                    .iter()
                    .map(Seen::date)
                    .max()
                    .map(|date| (self.files.path.clone(), date)),
            );
        }
        // After a crash, only a checkpoint can tell that the log has been rotated since.
        if self.follows && self.seen.is_empty() && !survey.new.is_empty() {
            chunk.attempt().ask_for_checkpoint();
        }
        self.trace_all(&mut survey, chunk)?;
        self.add_missed_logs(&mut survey)
            .map_err(|error| self.unreadable(error))?;
        if self.seen.is_empty()
            && survey.new.is_empty()
            && !std::mem::replace(&mut self.has_said, true)
        {
            chunk.notify(format!("no file matches {} yet", self.files.path.display()));
        }
        let mut new = Vec::from_iter(survey.new);
        new.sort_by_cached_key(|(_, found)| {
            (
                found.is_wanted,
                (!found.is_wanted).then_some(found.modified),
                found.path.clone(),
            )
        });
        for (identity, found) in new {
            self.seen.push(Seen::new(identity, &found));
            survey.present.push((self.seen.len() - 1, found));
        }

        self.is_unsettled = false;
        let first_recent = self.first_recent();
        if self.follows {
            // A log is read after those that have been rotated out of it.
            survey.present.sort_by_key(|(_, found)| found.is_wanted);
        }
        for (index, found) in survey.present.into_iter().rev() {
            self.schedule(index, found, index >= first_recent, chunk);
        }
        Ok(())
    }

    /// Queues a file to be read ahead of those that are due already, if it has anything new.
    fn schedule(
        &mut self,
        index: usize,
        mut found: Found,
        is_recent: bool,
        chunk: &mut Chunk<'_, T>,
    ) {
        let (seen, now) = (&mut self.seen[index], chunk.now());
        let is_settled = now >= seen.note(Some(&found), now) + SETTLED;
        let has_ended = self.are_whole || !found.is_wanted || found.is_compressed();
        let is_complete = is_settled && has_ended;
        if is_settled
            && !has_ended
            && !self.follows
            && seen.is_read[0]
            && std::mem::replace(&mut seen.reviewed, found.size) != found.size
            && found.lacks_line_break()
        {
            chunk.notify(format!(
                "the last line of {} waits for its line break; if files appear whole, call `whole_files`, or in a job file give \
                 `mode: watch_whole_files`",
                found.path.display()
            ));
        }
        let has_news = found.size > seen.size || !seen.is_read[usize::from(is_complete)];
        let is_moved_away = is_recent && found.handle.as_ref().is_some_and(has_a_name);
        if is_complete && !has_news && !is_moved_away {
            seen.piece.handle = None;
        } else if self.follows && seen.piece.handle.is_none() {
            // A log is held open until all of it has been read, since it may be removed at any moment.
            let is_same = |file: std::fs::Metadata| identity(&file) == seen.identity;
            seen.piece.handle = found
                .open()
                .ok()
                .filter(|handle| handle.metadata().is_ok_and(is_same));
        }
        found.handle = seen.piece.handle.clone();
        if has_news && !is_settled && found.is_compressed() {
            self.is_unsettled = true;
            // Later logs wait, so that the lines stay in order.
            if self.follows {
                self.due.clear();
            }
        } else if has_news {
            self.due.push((index, found, is_complete));
        }
    }

    /// Opens a file, unless it has moved since it was found or has too little for its header yet.
    fn begin(
        &mut self,
        index: usize,
        found: Found,
        is_complete: bool,
        now: Timestamp,
    ) -> Result<()> {
        let (seen, path) = (&mut self.seen[index], &found.path);
        let is_same = |seen: &Seen| {
            let file = found
                .handle
                .as_ref()
                .map_or_else(|| path.metadata(), |handle| handle.metadata());
            file.is_ok_and(|file| identity(&file) == seen.identity && file.len() >= found.size)
                && found
                    .sample(seen.size)
                    .is_ok_and(|sample| sample == seen.sample)
        };
        let (sample, reader) = (
            found.sample(found.size),
            self.files.open(seen.piece.up_to(found.size, is_complete)),
        );
        let sample = sample.map_err(|error| unreadable(error).context(seen.piece.name()))?;
        match reader {
            _ if !is_same(seen) => self.due.clear(),
            _ if seen.is_read[1] && found.is_cut_at(seen.size) => {
                let cause = format!(
                    "the last line of {} has grown since it was read as a whole record",
                    path.display()
                );
                return Err(Error::refused("input_changed", cause).help(
                    "correct the output for that record and move the file away; write slow files under a name that starts with a \
                     dot, or do not say that files appear whole",
                ));
            }
            Err(_) if now < seen.note(Some(&found), now) + SETTLED => self.is_unsettled = true,
            reader => {
                seen.size = found.size;
                seen.sample = sample;
                seen.modified = found.modified;
                seen.is_read = [false; 2];
                self.current = Some((index, is_complete, reader?));
            }
        }
        Ok(())
    }
}

impl<T: Element, F: Decode<T>> Reader<T, Vec<Seen>> for Watcher<F, T> {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if let Some((index, is_complete, reader)) = &mut self.current {
            if reader.read(chunk)? == Read::Done {
                (self.seen[*index].piece, self.seen[*index].is_read) =
                    (reader.rest(), [true, *is_complete]);
                self.current = None;
            }
        } else if let Some((index, found, is_complete)) = self.due.pop() {
            self.begin(index, found, is_complete, chunk.now())?;
        } else if chunk.now() >= self.next_look {
            self.next_look = chunk.now() + POLL;
            self.look(chunk)?;
        }
        Ok(match self.current.is_some() || !self.due.is_empty() {
            true => Read::More,
            false if self.is_unsettled => Read::Fetching(Some(self.next_look)),
            false => Read::PendingUntil(self.next_look),
        })
    }

    fn rest(&self) -> Vec<Seen> {
        let mut all = self.seen.clone();
        if let Some((index, _, reader)) = &self.current {
            all[*index].piece = reader.rest();
        }
        // A position must not keep a removed log's space from being freed.
        for seen in &mut all {
            seen.piece.handle = None;
        }
        all
    }

    fn lag(&self) -> Option<u64> {
        let due = self
            .due
            .iter()
            .map(|(index, found, _)| found.size.saturating_sub(self.seen[*index].size));
        let left = |(index, _, reader): &Current<T>| {
            self.seen[*index]
                .size
                .saturating_sub(reader.rest().progress.map_or(0, |read| read.start.offset))
        };
        Some(due.chain(self.current.as_ref().map(left)).sum())
    }
}
