//! Files that appear and grow while the job runs.
//!
//! A file is known by its inode and birth, and by samples of what it held when it was last opened. So it can be renamed, and
//! one that only takes another's name or inode is new.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, Read as _, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use panewise_sdk::source::{Chunk, Read, Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};
use serde::{Deserialize, Serialize};

use super::Files;
use super::blocks::unreadable;
use super::compression::Compression;
use super::format::Decode;
use super::pieces::Piece;
use super::stored::{expand, is_pattern, matches};

const POLL: Duration = Duration::from_millis(250);
/// A file that has not changed for this long is taken to be complete, if it is compressed, rotated or said to appear whole.
const SETTLED: Duration = Duration::from_secs(2);
/// A file that is missing is remembered for this long, since it may only be on its way to another name.
const MISSED: Duration = Duration::from_secs(60);
/// How many bytes are sampled at each end.
const SAMPLE: u64 = 4096;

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
        Watch { files: self, follows: false, are_whole: false }
    }

    /// Reads a log from its start and as it grows. When it is renamed or copied within its folder, the rest is read from there,
    /// and then the new log. A line is read when it has its line break. The path must not match the rotated files.
    pub fn follow(self) -> Watch<F, T> {
        Watch { files: self, follows: true, are_whole: false }
    }
}

impl<F, T> Watch<F, T> {
    /// Says that each file is complete when it appears, as when it is renamed into place, so its last line needs no line break.
    pub fn whole_files(self) -> Self {
        Self { are_whole: true, ..self }
    }
}

/// A file's inode, where there are any, and when it was made.
type Identity = (u64, Option<Timestamp>);

fn identity(file: &Metadata) -> Identity {
    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(file);
    #[cfg(not(unix))]
    let inode = 0;
    (inode, file.created().ok().map(Timestamp::from))
}

/// A checksum of both ends of a file's first `size` bytes, if it has as many.
fn sample(path: &Path, size: u64) -> io::Result<Option<u32>> {
    let (mut file, mut bytes) = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => (file?, Vec::new()),
    };
    for start in [0, size.saturating_sub(SAMPLE)] {
        file.seek(SeekFrom::Start(start))?;
        (&file).take(size.min(SAMPLE)).read_to_end(&mut bytes)?;
    }
    Ok((bytes.len() as u64 == 2 * size.min(SAMPLE)).then(|| crc32fast::hash(&bytes)))
}

fn lacks_line_break(path: &Path, size: u64) -> bool {
    let mut last = [b'\n'];
    _ = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(size.saturating_sub(1))).and_then(|_| file.read(&mut last))
    });
    !b"\r\n\0".contains(&last[0])
}

/// Whether a line of a plain file goes on past its first `size` bytes.
fn is_cut_at(path: &Path, size: u64) -> io::Result<bool> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(size.saturating_sub(1)))?;
    file.take(2).read_to_end(&mut bytes)?;
    Ok(size > 0
        && bytes.len() == 2
        && !bytes.iter().any(|byte| b"\r\n\0".contains(byte))
        && Compression::of(path) == Compression::None)
}

/// A file that has been seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct Seen {
    piece: Piece,
    identity: Identity,
    /// Its size when it was last opened, with the sample of that.
    size: u64,
    sample: Option<u32>,
    modified: Timestamp,
    /// Whether all its whole lines up to that size have been read, and whether what follows those has too.
    is_read: [bool; 2],
    /// Whether it matched the path when it was last found.
    is_live: bool,
    /// The size at which its last line was last looked at.
    #[serde(skip)]
    reviewed: u64,
    /// Its size and date at the last look, or none if it was missing, and since when by the job's own clock.
    #[serde(skip)]
    steady: Option<(Option<(u64, Timestamp)>, Timestamp)>,
}

impl Seen {
    /// Notes how it is now, and returns since when it has been so.
    fn note(&mut self, found: Option<&Found>, now: Timestamp) -> Timestamp {
        let state = found.map(|found| (found.size, found.modified));
        self.steady.insert(self.steady.filter(|(before, _)| *before == state).unwrap_or((state, now))).1
    }
}

/// A file as it is now.
struct Found {
    path: PathBuf,
    size: u64,
    modified: Timestamp,
    is_wanted: bool,
}

fn find(paths: impl IntoIterator<Item = PathBuf>, is_wanted: bool) -> io::Result<HashMap<Identity, Found>> {
    let mut found = HashMap::new();
    for path in paths {
        match path.metadata() {
            Err(error) if is_wanted && error.kind() != io::ErrorKind::NotFound => return Err(error),
            Ok(file) if file.is_file() => {
                let modified = file.modified().unwrap_or(SystemTime::UNIX_EPOCH).into();
                found.insert(identity(&file), Found { path, size: file.len(), modified, is_wanted });
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The files in the same folder.
fn beside(path: &Path) -> io::Result<HashMap<Identity, Found>> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    find(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()), false)
}

impl<T: Element, F: Decode<T>> Source for Watch<F, T> {
    type Item = T;
    type Split = Vec<Seen>;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::unbounded(Watermark::None);
        info.target = Some(self.files.path.display().to_string());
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

impl<T: Element, F: Decode<T>> Watcher<F, T> {
    /// Where a file that has been seen is now, if it still has what it had.
    fn trace(
        &self,
        seen: &Seen,
        wanted: &mut HashMap<Identity, Found>,
    ) -> io::Result<Option<(Identity, Found)>> {
        let is_same = |found: &Found| {
            let is_unchanged = (found.size, found.modified) == (seen.size, seen.modified);
            Ok::<_, io::Error>(is_unchanged || sample(&found.path, seen.size)? == seen.sample)
        };
        if wanted.get(&seen.identity).map(is_same).transpose()? == Some(true) {
            return Ok(wanted.remove_entry(&seen.identity));
        } else if !self.follows {
            return Ok(None);
        }
        // A log that has been emptied in place was copied first, and the copy is younger than any file that is merely like it.
        let is_copy = |own: &Identity, found: &Found| {
            wanted.contains_key(&seen.identity)
                && !wanted.contains_key(own)
                && seen.size > 0
                && found.modified >= seen.modified
        };
        for (own, found) in beside(&seen.piece.path)? {
            if (own == seen.identity || is_copy(&own, &found)) && is_same(&found)? {
                return Ok(Some((own, found)));
            }
        }
        Ok(None)
    }

    fn look(&mut self, chunk: &mut Chunk<'_, T>) -> Result<()> {
        let (pattern, now) = (self.files.path.clone(), chunk.now());
        let fault = |error| unreadable(error).context(pattern.display());
        let (mut wanted, mut present, mut rotations) =
            (find(matches(&pattern)?, true).map_err(fault)?, Vec::new(), Vec::new());
        for mut seen in std::mem::take(&mut self.seen) {
            let traced = self.trace(&seen, &mut wanted).map_err(fault)?;
            if traced.is_none() && self.follows && std::mem::take(&mut seen.is_live) {
                rotations.push((seen.piece.path.clone(), seen.modified));
                chunk.say(format!(
                    "{} has been rotated out of reach, with any lines that it got after the last look",
                    seen.piece.name()
                ));
            }
            match traced {
                Some((identity, found)) => {
                    if !found.is_wanted && seen.is_live {
                        rotations.push((seen.piece.path.clone(), found.modified));
                    }
                    (seen.identity, seen.piece.path, seen.is_live) =
                        (identity, found.path.clone(), found.is_wanted);
                    present.push((self.seen.len(), found));
                }
                None if !wanted.contains_key(&seen.identity) && now < seen.note(None, now) + MISSED => {}
                None if seen.is_read[0] => continue,
                None => {
                    chunk.say(format!(
                        "{} has gone or been replaced before all of it was read",
                        seen.piece.name()
                    ));
                    continue;
                }
            }
            self.seen.push(seen);
        }
        // A log may have been rotated again since the last look. Those in between are named like it, and are younger.
        for (log, rotated) in rotations {
            let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            for (identity, found) in beside(&log).map_err(fault)? {
                let is_numbered = |rest: &str| {
                    rest.chars().all(|letter| letter.is_ascii_digit() || ".-_T".contains(letter))
                };
                let is_new =
                    self.seen.iter().all(|seen| seen.identity != identity) && found.modified > rotated;
                if is_new && name(&found.path).strip_prefix(&name(&log)).is_some_and(is_numbered) {
                    wanted.entry(identity).or_insert(found);
                }
            }
        }
        if self.seen.is_empty() && wanted.is_empty() && !std::mem::replace(&mut self.has_said, true) {
            chunk.say(format!("no file matches {} yet", pattern.display()));
        }
        let mut new = Vec::from_iter(wanted);
        new.sort_by_cached_key(|(_, found)| {
            (found.is_wanted, (!found.is_wanted).then_some(found.modified), found.path.clone())
        });
        for (identity, found) in new {
            let (piece, sample, is_live) =
                (Piece::whole(found.path.clone()), Some(crc32fast::hash(&[])), found.is_wanted);
            present.push((self.seen.len(), found));
            self.seen.push(Seen {
                piece,
                identity,
                size: 0,
                sample,
                modified: Timestamp::MIN,
                is_read: [true; 2],
                is_live,
                steady: None,
                reviewed: 0,
            });
        }
        self.is_unsettled = false;
        for (index, found) in present.into_iter().rev() {
            let is_settled = now >= self.seen[index].note(Some(&found), now) + SETTLED;
            let has_ended =
                self.are_whole || !found.is_wanted || Compression::of(&found.path) != Compression::None;
            let (is_complete, seen) = (is_settled && has_ended, &mut self.seen[index]);
            if is_settled
                && !has_ended
                && !self.follows
                && seen.is_read[0]
                && std::mem::replace(&mut seen.reviewed, found.size) != found.size
                && lacks_line_break(&found.path, found.size)
            {
                chunk.say(format!(
                    "the last line of {} waits for its line break; if files appear whole, call `whole_files`",
                    found.path.display()
                ));
            }
            let has_news = found.size > seen.size || !seen.is_read[usize::from(is_complete)];
            if has_news && !is_settled && Compression::of(&found.path) != Compression::None {
                self.is_unsettled = true;
            } else if has_news {
                self.due.push((index, found, is_complete));
            }
        }
        Ok(())
    }

    /// Opens a file, unless it has moved since it was found or has too little for its header yet.
    fn begin(&mut self, index: usize, found: Found, is_complete: bool, now: Timestamp) -> Result<()> {
        let (seen, path) = (&mut self.seen[index], &found.path);
        let is_same = |seen: &Seen| {
            path.metadata().is_ok_and(|file| identity(&file) == seen.identity && file.len() >= found.size)
                && sample(path, seen.size).is_ok_and(|sample| sample == seen.sample)
        };
        let (sample, reader) =
            (sample(path, found.size), self.files.open(seen.piece.up_to(found.size, is_complete)));
        let sample = sample.map_err(|error| unreadable(error).context(seen.piece.name()))?;
        match reader {
            _ if !is_same(seen) => self.due.clear(),
            _ if seen.is_read[1] && is_cut_at(path, seen.size).is_ok_and(|is_cut| is_cut) => {
                return Err(Error::refused("input_changed", format_args!("the last line of {} has grown since it was read as a whole record", path.display()))
.help("correct the output for that record and move the file away; write slow files under a name that starts with a dot, or leave out `whole_files`"));
            }
            Err(_) if now < seen.note(Some(&found), now) + SETTLED => self.is_unsettled = true,
            reader => {
                (seen.size, seen.sample, seen.modified, seen.is_read) =
                    (found.size, sample, found.modified, [false; 2]);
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
                (self.seen[*index].piece, self.seen[*index].is_read) = (reader.rest(), [true, *is_complete]);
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
        let mut seen = self.seen.clone();
        self.current.iter().for_each(|(index, _, reader)| seen[*index].piece = reader.rest());
        seen
    }

    fn lag(&self) -> Option<u64> {
        let due = self.due.iter().map(|(index, found, _)| found.size.saturating_sub(self.seen[*index].size));
        let left = |(index, _, reader): &Current<T>| {
            self.seen[*index].size.saturating_sub(reader.rest().progress.map_or(0, |read| read.start.offset))
        };
        Some(due.chain(self.current.as_ref().map(left)).sum())
    }
}
