//! Recognizes the names that rotation gives to a log, and lists the files that have such names.
//!
//! A *log* is a log file that the source follows, such as `app.log`. A *numbered name* is the log's
//! name with a counter or a date added, or a compression extension, or both.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::seen::{FoundFile, standard_output};
use crate::files::compression::Compression;
use crate::files::folder_of;
use crate::files::staged::is_part;

/// A run of at least this many digits is a date, and a shorter run is a counter or part of a date.
const MIN_DATE_DIGITS: usize = 6;

/// The most digits that a counter has. A longer number may be a year.
const MAX_COUNTER_DIGITS: usize = 3;

/// The English month names. A date may shorten one to three or more letters.
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// The extensions of the compression formats that the source recognizes but cannot read.
const UNREADABLE_FORMATS: [&str; 10] = [
    "7z", "Z", "br", "bz2", "lz", "lz4", "lzma", "lzo", "xz", "zip",
];

/// The extensions that rotation may put after a rotated file's number.
const ADDED_EXTENSIONS: [&str; 5] = ["bak", "log", "old", "rotated", "txt"];

/// How a file's name adds a number or a date to a log's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Numbering {
    /// Only rotation gives such a name: `app.log.1` or `app.log-20270101.gz` for `app.log`.
    Certain,
    /// Another log could have such a name too: `app-1.log` or `app.2027-01-01.log`. The text is the
    /// name's template: the added part with its digits masked, such as `-#` or `.#-#-#`.
    Ambiguous(String),
}

/// Returns how the name of `file` is numbered, or `None` if it is no numbered name of `log`.
pub(super) fn numbering(log: &Path, file: &Path) -> Option<Numbering> {
    split_name(log, file).map(|(numbering, _)| numbering)
}

/// Returns the counter in a numbered name, such as 2 for `app.log.2.gz`. A number with a leading
/// zero is taken to be part of a date.
pub(super) fn counter(log: &Path, file: &Path) -> Option<u32> {
    let (_, added) = split_name(log, file)?;
    let digits = added.trim_matches(['.', '-', '_']);
    let is_padded = digits.len() > 1 && digits.starts_with('0');
    if is_padded || digits.len() > MAX_COUNTER_DIGITS {
        return None;
    }
    digits.parse().ok()
}

/// Returns how the name of `file` is numbered, and the text that the name adds to the log's name.
fn split_name(log: &Path, file: &Path) -> Option<(Numbering, String)> {
    if file == log || unreadable_format(file).is_some() {
        return None;
    }
    let name = file_name(&without_compression(file));
    let name = without_backup_suffix(&name);
    let log_name = file_name(log);
    let ambiguous = |added: &str| Numbering::Ambiguous(template(&mask_months(added)));
    if let Some(added) = name.strip_prefix(&log_name)
        && is_number(added)
    {
        if log.extension().is_some() || added.is_empty() || added.starts_with('.') {
            return Some((Numbering::Certain, added.into()));
        }
        return Some((ambiguous(added), added.into()));
    }
    // logrotate's `addextension` gives a name such as `app.log.1.old`.
    if let Some((added, suffix)) = name
        .strip_prefix(&log_name)
        .and_then(|rest| rest.rsplit_once('.'))
        && ADDED_EXTENSIONS.contains(&suffix)
        && has_digit(added)
        && is_number(added)
    {
        return Some((ambiguous(&format!("{added}.{suffix}")), added.into()));
    }
    let stem = log.file_stem()?.to_string_lossy();
    let extension = &log_name[stem.len()..];
    let added = name.strip_prefix(&*stem)?.strip_suffix(extension)?;
    (has_digit(added) && is_number(added)).then(|| (ambiguous(added), added.into()))
}

/// Removes `.backup` from a name such as `app.log-2027013114.backup`. logrotate gives that name to
/// a log that its writer has created again in the middle of a rotation.
fn without_backup_suffix(name: &str) -> &str {
    let has_hour = |start: &&str| {
        let (_, digits) = start.rsplit_once('-').unwrap_or_default();
        digits.len() == "YYYYMMDDHH".len() && digits.parse::<u64>().is_ok()
    };
    name.strip_suffix(".backup")
        .filter(has_hour)
        .unwrap_or(name)
}

/// Returns a file's name without a compression extension, and without a counter or date after its
/// own extension. `app.log.2.gz` and `app.log-20270101` both give `app.log`, but `part-2` stays.
pub(super) fn unnumbered_name(file: &Path) -> String {
    let name = file_name(&without_compression(file));
    let mut starts = name
        .match_indices(['.', '-', '_'])
        .map(|(end, _)| &name[..end]);
    let is_log =
        |log: &&str| numbering(Path::new(log), Path::new(&name)) == Some(Numbering::Certain);
    starts.find(is_log).unwrap_or(&name).into()
}

/// Returns the date in a numbered name as a number such as 20270131, if the date starts with its year.
pub(super) fn date(log: &Path, file: &Path) -> Option<u32> {
    let (_, added) = split_name(log, file)?;
    let digits = added.chars().filter(char::is_ascii_digit);
    let date: u32 = digits.take(8).collect::<String>().parse().ok()?;
    let (year, month) = (date / 10_000, date / 100 % 100);
    ((2000..2100).contains(&year) && (1..=12).contains(&month)).then_some(date)
}

/// Returns whether a file's name marks it as an old version of the log, as `app.log.old` does.
pub(super) fn is_named_as_old(log: &Path, file: &Path) -> bool {
    let name = file_name(&without_compression(file));
    let added = name.strip_prefix(&file_name(log)).unwrap_or_default();
    let word = added.trim_start_matches(['.', '-', '_']).to_lowercase();
    let markers = ["old", "bak", "backup", "prev", "last", "~"];
    markers.iter().any(|marker| word.starts_with(marker))
}

/// Returns a file's extension, if that names a compression format that the source cannot read.
pub(super) fn unreadable_format(file: &Path) -> Option<&str> {
    let extension = file.extension()?.to_str()?;
    UNREADABLE_FORMATS.contains(&extension).then_some(extension)
}

fn has_digit(text: &str) -> bool {
    text.contains(|letter: char| letter.is_ascii_digit())
}

/// Returns whether a text has only the characters and month names of a counter, a date or a time.
fn is_number(text: &str) -> bool {
    mask_months(text)
        .chars()
        .all(|letter| letter.is_ascii_digit() || ".-_:TZ".contains(letter))
}

/// Replaces each English month name with `00`. A text without digits is no date, and is unchanged.
fn mask_months(text: &str) -> String {
    let mut masked = text.to_string();
    if has_digit(text) {
        for word in text.split(|letter: char| !letter.is_ascii_alphabetic()) {
            let lowercase = word.to_ascii_lowercase();
            if word.len() >= 3 && MONTHS.iter().any(|month| month.starts_with(&lowercase)) {
                masked = masked.replacen(word, "00", 1);
            }
        }
    }
    masked
}

/// Replaces each run of digits with `D` if it is a date, and otherwise with `#`.
fn template(number: &str) -> String {
    let runs = number
        .as_bytes()
        .chunk_by(|left, right| left.is_ascii_digit() && right.is_ascii_digit());
    runs.map(|run| match run[0] {
        b'0'..=b'9' if run.len() >= MIN_DATE_DIGITS => 'D',
        b'0'..=b'9' => '#',
        separator => char::from(separator),
    })
    .collect()
}

/// Returns a path without the extension that marks it as compressed.
pub(super) fn without_compression(path: &Path) -> PathBuf {
    if Compression::of(path) == Compression::None {
        path.into()
    } else {
        path.with_extension("")
    }
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Returns whether a file may be a job's output. Output is a hidden file, a sink's published part
/// file, or the file that standard output is redirected to. The output of a job that copies a log
/// starts with the same bytes as the log, and must not be mistaken for a rotated copy.
pub(super) fn may_be_output(found: &FoundFile) -> bool {
    let name = file_name(&found.path);
    name.starts_with('.') || is_part(&name) || standard_output() == Some(found.identity)
}

/// The file names in some folders. Each folder is listed once, however many logs it has.
#[derive(Default)]
pub(super) struct Listing {
    names_by_folder: HashMap<PathBuf, BTreeSet<String>>,
    subfolders_by_folder: HashMap<PathBuf, Vec<PathBuf>>,
}

impl Listing {
    /// Returns the files that have a numbered name of `log`, in order of their names.
    pub(super) fn numbered_files(&mut self, log: &Path) -> Vec<FoundFile> {
        self.paths_with_stem(log)
            .filter(|path| numbering(log, path).is_some())
            .filter_map(regular_file)
            .collect()
    }

    /// Returns the files in another folder that have a numbered name of `log`.
    pub(super) fn numbered_files_in(&mut self, folder: &Path, log: &Path) -> Vec<FoundFile> {
        self.numbered_files(&folder.join(file_name(log)))
    }

    /// Returns the subfolders of a log's folder to which rotation may move the log. A subfolder
    /// that has a log of the same name keeps that log's rotated files, and is left out.
    pub(super) fn subfolders(&mut self, log: &Path) -> Vec<PathBuf> {
        let list = || {
            let entries = folder_of(log).read_dir().into_iter().flatten().flatten();
            let not_files =
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file()));
            let paths = not_files.map(|entry| log.with_file_name(entry.file_name()));
            paths.filter(|path| path.is_dir()).collect()
        };
        let cached = self.subfolders_by_folder.entry(folder_of(log).into());
        let mut folders = cached.or_insert_with(list).clone();
        let name = file_name(log);
        folders.retain(|folder| !self.names(&folder.join(&name)).contains(&name));
        folders
    }

    /// Returns the files in the folder of `log` that do not have a numbered name.
    pub(super) fn other_files(&mut self, log: &Path) -> Vec<FoundFile> {
        self.names(log)
            .iter()
            .map(|name| log.with_file_name(name))
            .filter(|path| numbering(log, path).is_none())
            .filter_map(regular_file)
            .collect()
    }

    /// Returns the files that have been rotated out of `log` into a format that cannot be read.
    pub(super) fn unreadable_archives(&mut self, log: &Path) -> Vec<FoundFile> {
        self.paths_with_stem(log)
            .filter(|path| unreadable_format(path).is_some())
            .filter(|path| numbering(log, &path.with_extension("")).is_some())
            .filter_map(regular_file)
            .collect()
    }

    /// Returns the paths in a log's folder that start like the log's name without its extension.
    fn paths_with_stem(&mut self, log: &Path) -> impl Iterator<Item = PathBuf> {
        let stem = log.file_stem().unwrap_or_default().to_string_lossy();
        self.names(log)
            .range(stem.to_string()..)
            .take_while(move |name| name.starts_with(&*stem))
            .map(|name| log.with_file_name(name))
    }

    fn names(&mut self, log: &Path) -> &BTreeSet<String> {
        let folder = folder_of(log);
        let list = || {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            entries
                .filter_map(|entry| entry.file_name().into_string().ok())
                .collect()
        };
        self.names_by_folder
            .entry(folder.into())
            .or_insert_with(list)
    }
}

pub(super) fn regular_file(path: PathBuf) -> Option<FoundFile> {
    let file = path.metadata().ok()?;
    // `false` says that the file is not live, which means not matched by the source's own path.
    file.is_file().then(|| FoundFile::new(path, &file, false))
}
