//! A source for files that appear and grow while the job runs.
//!
//! The source has one split (the unit of input whose position a checkpoint stores), which is a list
//! of entries (`Seen`), one for each file that it has seen. Its reader *polls* up to four times a second:
//! it finds each entry's file again, adds entries for new files, and then reads whatever is new.
//!
//! A *log* is a log file that the source follows through its rotations, such as `app.log`. A file
//! is *live* if it matches the source's path or glob pattern. An *archive* is a compressed copy of
//! a rotated file.

mod catch_up;
mod content;
mod follow;
mod gaps;
mod moves;
mod names;
mod old_dirs;
mod reader;
mod replacements;
mod rotated;
mod rotation;
mod seen;
mod times;
mod unseen;
mod watched;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use panewise_sdk::source::{Reader, Source, SourceInfo, SplitRequest, Watermark};
use panewise_sdk::{Element, Error, Result};

use super::Files;
use super::blocks::unreadable;
use super::format::Decode;
use super::handle::Handle;
use super::selection::Selection;
use super::stored::{expand, is_pattern, matches};
use reader::Watcher;
use seen::{FoundFile, Identity, Seen, find_live};

/// How long a file must be unchanged before it counts as complete. This applies to files that are
/// compressed, rotated or declared to appear whole.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// How many of a log's latest files are remembered even after they have gone, since an archive of
/// one may still turn up. A file that has been moved to another folder is held open while it is
/// among those latest files.
const RECENT_LOGS: usize = 4;

/// An unbounded source of the records of files that appear and grow. [`Files::watch`] and
/// [`Files::follow`] create it. Its lag is measured in bytes.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct Watch<F, T> {
    files: Files<F, T>,
    /// Whether the files are logs that are followed through their rotations.
    follows: bool,
    /// Whether each file is complete when it appears.
    are_whole: bool,
    /// Whether the job stops once the source has read what is new.
    stops_when_caught_up: bool,
    /// The folder to which rotation moves a log, relative to the log's own folder.
    old_dir: Option<PathBuf>,
}

impl<F, T> Files<F, T> {
    /// Reads each file that matches the glob pattern, now or later, as a stream. A compressed file
    /// is read when it has not changed for two seconds. A last line without a line break may be
    /// half written, so the line is not read until its line break arrives, and the job prints a
    /// notice, unless the files [appear whole](Watch::whole_files).
    pub fn watch(self) -> Watch<F, T> {
        Watch {
            files: self,
            follows: false,
            stops_when_caught_up: false,
            are_whole: false,
            old_dir: None,
        }
    }

    /// Reads a log from its start and as it grows. After a rotation, the source reads the rest of
    /// the rotated file and then the new log. A line is read when it has its line break. The path
    /// must not match the rotated files.
    pub fn follow(self) -> Watch<F, T> {
        Watch {
            files: self,
            follows: true,
            stops_when_caught_up: false,
            are_whole: false,
            old_dir: None,
        }
    }
}

impl<F, T> Watch<F, T> {
    /// Declares that each file is complete when it appears, for example because it is renamed into
    /// place. A file's last line then needs no line break.
    pub fn whole_files(self) -> Self {
        Self {
            are_whole: true,
            ..self
        }
    }

    /// Names the folder to which rotation moves a log, as logrotate's
    /// `olddir` does. A relative path starts at the log's folder. The source finds a direct
    /// subfolder of the log's folder without this call.
    pub fn old_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            old_dir: Some(folder.into()),
            ..self
        }
    }

    /// Reads only the files and lines that have appeared since the job's last run, and then stops
    /// the job, which suits a run from cron. The job commits its output, keeps its open windows for
    /// the next run, and ends as `Ending::CaughtUp`. The job must have checkpoints.
    pub fn until_caught_up(self) -> Self {
        Self {
            stops_when_caught_up: true,
            ..self
        }
    }
}

impl<T: Element, F: Decode<T>> Source for Watch<F, T> {
    type Item = T;
    type Split = Vec<Seen>;

    fn info(&self) -> SourceInfo {
        // The source itself has no watermark.
        let mut info = SourceInfo::unbounded(Watermark::None);
        info.stops_when_caught_up = self.stops_when_caught_up;
        info.target = Some(self.files.path.display().to_string());
        // This function lets validation check that no sink writes files that this source reads.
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
            // This fails, with advice on the pattern to give.
            expand(path)?;
            return Ok(Vec::new());
        }
        if super::is_standard(path) || folder.is_some_and(|folder| !folder.is_dir()) {
            return Err(Error::failed(format_args!(
                "{} is no file or pattern in a local folder that exists",
                path.display()
            ))
            .help("give a path such as incoming/*.csv, and create the folder"));
        }
        // An invalid pattern fails here, before the job starts.
        matches(path)?;
        Ok(vec![Vec::new()])
    }

    fn open(&self, seen: Vec<Seen>) -> Result<Box<dyn Reader<T, Vec<Seen>>>> {
        let files = Files {
            format: self.files.format.clone(),
            path: self.files.path.clone(),
            selection: self.files.selection.clone(),
            output: Default::default(),
            ..self.files
        };
        let source = Self {
            files,
            old_dir: self.old_dir.clone(),
            ..*self
        };
        let reader = Watcher::new(source, seen);
        Ok(Box::new(reader))
    }

    fn summary(&self, seen: &Vec<Seen>) -> Option<String> {
        let inputs = seen.iter().filter(|seen| seen.role.is_input());
        let inputs = inputs.filter(|seen| self.follows || !seen.is_retired());
        Some(format!("{} files", inputs.count()))
    }
}

/// An entry, with the file that the current poll has found for it.
struct Tracked {
    seen: Seen,
    found: Option<FoundFile>,
}

impl Tracked {
    /// Wraps an entry whose file has not been found.
    fn not_yet_found(seen: Seen) -> Self {
        Self { seen, found: None }
    }
}

/// The result of one poll.
#[derive(Default)]
struct PollResult {
    /// The entries that replace those of the previous poll.
    entries: Vec<Tracked>,
    /// Descriptions of input that may have been lost. Each fails the job unless the job runs with
    /// `--allow-data-loss`.
    losses: Vec<String>,
    /// Descriptions of files that may be backups or rotated files. Each fails the job unless the
    /// job runs with `--allow-data-loss`.
    possible_backups: Vec<String>,
    /// Messages for the person who operates the job.
    notices: Vec<String>,
    /// The followed logs whose lines may have been rotated into a subfolder since the previous
    /// poll, each with the entry of the file that had those lines.
    possibly_moved: Vec<(PathBuf, Seen)>,
    /// The live files that must not be read yet.
    paused_files: HashSet<PathBuf>,
    /// Whether a rotation is under way, so that this result must be discarded.
    is_inconclusive: bool,
}

impl PollResult {
    fn inconclusive() -> Self {
        Self {
            is_inconclusive: true,
            ..Self::default()
        }
    }
}

/// Returns the files that match a source's path, and either are selected or have an entry.
fn live_files(
    path: &Path,
    selection: &Selection,
    entries: &[Seen],
) -> Result<HashMap<Identity, FoundFile>> {
    let known: HashSet<&PathBuf> = entries.iter().map(|seen| &seen.piece.path).collect();
    let mut paths = matches(path)?;
    paths.retain(|file| known.contains(file) || selection.includes(file));
    find_live(paths).map_err(|error| unreadable_at(path, error))
}

fn unreadable_at(path: &Path, error: io::Error) -> Error {
    unreadable(error).context(path.display())
}

/// Returns whether an open file is still in some folder. If so, its writer may continue, and
/// holding it open wastes no disk space.
fn is_linked(handle: &Handle) -> bool {
    #[cfg(unix)]
    return handle
        .metadata()
        .is_ok_and(|file| std::os::unix::fs::MetadataExt::nlink(&file) > 0);
    #[cfg(not(unix))]
    return handle.metadata().is_ok();
}
