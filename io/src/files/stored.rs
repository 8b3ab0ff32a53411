//! Finds and opens files, either on this machine or, if a path is a URL, in an object store.
//!
//! A *pattern* is a glob, such as `logs/**/*.csv`. The path `-` is standard input or output.
#![allow(unreachable_pub)]

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use panewise_sdk::checkpoint::{Disk, help_for};
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use super::blocks::unreadable;
use super::is_standard;

/// The options for matching patterns. Wildcards skip names that start with a dot, because
/// unfinished outputs have such names.
pub(super) const MATCH_OPTIONS: glob::MatchOptions = glob::MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// An open file.
pub trait Seekable: Read + Seek + Send {}

impl<F: Read + Seek + Send> Seekable for F {}

/// A file's *stamp*: its size and modification time. If a file has the stamp that a checkpoint
/// stored, a resumed job assumes that the file is unchanged, and does not read it again to check.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FileVersion {
    pub(crate) bytes: u64,
    /// Seconds and nanoseconds since the Unix epoch. Checkpoints store this tuple.
    modified: Option<(u64, u32)>,
}

impl FileVersion {
    pub(crate) fn new(bytes: u64, modified: Option<SystemTime>) -> Self {
        let modified = modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self {
            bytes,
            modified: modified.map(|time| (time.as_secs(), time.subsec_nanos())),
        }
    }
}

/// A file that exists.
pub(crate) struct Stored {
    /// The file's stamp, or `None` for a pipe.
    pub(crate) stamp: Option<FileVersion>,
    /// Opens the file.
    pub(crate) open: Box<dyn Fn() -> io::Result<Box<dyn Seekable>> + Send + Sync>,
}

/// The operations that reading files needs from an object store. The SDK's trait `Disk` has the
/// operations for writing.
pub(crate) trait Remote: Disk {
    /// Looks up a file.
    fn find(self: Arc<Self>, file: &Path) -> io::Result<Stored>;

    /// Returns the files under a folder, at any depth.
    fn files_under(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;
}

/// Returns whether a path is a URL.
pub(crate) fn is_remote(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|path| path.split_once("://"));
    scheme.is_some_and(|(scheme, _)| {
        scheme.len() > 1 && scheme.bytes().all(|letter| letter.is_ascii_alphanumeric())
    })
}

/// Returns the object store that a path is in, or `None` for a local path.
pub(crate) fn remote(path: &Path) -> Result<Option<Arc<dyn Remote>>> {
    if !is_remote(path) {
        return Ok(None);
    }
    #[cfg(feature = "object-store")]
    return super::bucket_files::of(path).map(Some);
    #[cfg(not(feature = "object-store"))]
    Err(Error::refused("invalid_url", "its path is a URL")
        .help("give a local path, or build with the feature `object-store`"))
}

impl Stored {
    /// Looks up the file at a local path or a URL.
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        if let Some(remote) = remote(path).map_err(io::Error::other)? {
            return remote.find(path);
        }
        let mut stamp = None;
        if !is_standard(path) {
            let file = path.metadata()?;
            if file.is_file() {
                stamp = Some(FileVersion::new(file.len(), file.modified().ok()));
            }
        }
        let path = path.to_owned();
        Ok(Self {
            stamp,
            open: Box::new(move || Ok(Box::new(File::open(&path)?))),
        })
    }
}

/// Replaces an error's help with advice about object stores, if the path is a URL.
pub(super) fn explain(path: &Path, error: Error) -> Error {
    let help = "check the bucket, the name, and the endpoint and credentials in the environment; \
                read a folder by a pattern such as FOLDER/**";
    if is_remote(path) {
        error.help(help)
    } else {
        error
    }
}

pub(crate) fn open(path: &Path) -> io::Result<Box<dyn Seekable>> {
    (Stored::at(path)?.open)()
}

/// Returns the files that a path or pattern names, in order of their names. Fails if there is none.
pub(crate) fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    let paths = matches(path)?;
    let with_path = |error: Error| error.context(path.display());
    if paths.is_empty() {
        return Err(with_path(
            Error::failed("no file matches this pattern").help("check its folder and its spelling"),
        ));
    } else if path.is_dir() && !is_standard(path) {
        let is_nested = path.read_dir().is_ok_and(|mut entries| {
            entries.any(|entry| entry.is_ok_and(|entry| entry.path().is_dir()))
        });
        let help = format!(
            "to read the files in it, give a pattern such as {}",
            path.join(if is_nested { "**" } else { "*" }).display()
        );
        return Err(with_path(Error::failed("it is a folder").help(help)));
    } else if paths == [path] {
        Stored::at(path).map_err(|error| with_path(explain(path, unreadable(error))))?;
    }
    Ok(paths)
}

/// Returns whether a path has wildcards.
pub(crate) fn is_pattern(path: &Path) -> bool {
    path.to_string_lossy().contains(['*', '?', '['])
}

/// Returns the components of the path `file`, starting at the first one for which `pattern` has a
/// wildcard. For example, `logs/*/a.csv` and `logs/x/a.csv` give `x` and `a.csv`. An escaped
/// character, such as `[*]`, is not a wildcard.
pub(super) fn names_from_first_wildcard<'a>(pattern: &Path, file: &'a Path) -> Vec<&'a str> {
    fn names(path: &Path) -> impl Iterator<Item = &str> {
        path.components()
            .filter(|component| *component != Component::CurDir)
            .map(|component| component.as_os_str().to_str().unwrap_or_default())
    }
    let has_wildcard = |name: &str| {
        let escapes = ["[[]", "[]]", "[*]", "[?]"];
        let rest = escapes
            .iter()
            .fold(name.to_owned(), |rest, escape| rest.replace(escape, ""));
        is_pattern(Path::new(&rest))
    };
    match names(pattern).position(has_wildcard) {
        Some(first) => names(file).skip(first).collect(),
        None => Vec::new(),
    }
}

/// Returns the files that a pattern matches. A path that is not a pattern is returned as it is,
/// whether or not it exists.
pub(crate) fn matches(path: &Path) -> Result<Vec<PathBuf>> {
    let remote = remote(path)?;
    let with_path = |error: Error| error.context(path.display());
    let pattern = match path.to_str() {
        Some(pattern) if is_pattern(path) && !path.exists() => pattern,
        _ => return Ok(vec![path.into()]),
    };
    let invalid = |error: glob::PatternError| {
        with_path(Error::failed(error.msg).help("write patterns with *, **, ? and [a-z]"))
    };
    // By itself a final `**` matches only folders.
    let pattern = format!(
        "{pattern}{}",
        if pattern.ends_with("**") { "/*" } else { "" }
    );
    let Some(remote) = remote else {
        glob::Pattern::new(&pattern).map_err(invalid)?;
        check_folders(Path::new(&pattern)).map_err(with_path)?;
        let mut paths = Vec::new();
        for found in walk(&pattern) {
            paths.extend(unless_gone(found).map_err(with_path)?);
        }
        paths.retain(|path| !path.is_dir());
        return Ok(paths);
    };
    let pattern = glob::Pattern::new(&pattern).map_err(invalid)?;
    let folder = path.ancestors().find(|folder| !is_pattern(folder));
    let mut paths = remote
        .files_under(folder.unwrap_or(path))
        .map_err(|error| with_path(explain(path, unreadable(error))))?;
    paths.retain(|path| pattern.matches_path_with(path, MATCH_OPTIONS));
    paths.sort();
    Ok(paths)
}

/// Returns the matches of a local pattern. A path with a component that starts with a dot is left
/// out, unless the pattern contains that exact component.
pub(super) fn walk(pattern: &str) -> impl Iterator<Item = glob::GlobResult> {
    // With `require_literal_leading_dot`, the `glob` crate panics in a folder that has a name which
    // is not UTF-8.
    let options = glob::MatchOptions {
        require_literal_leading_dot: false,
        ..MATCH_OPTIONS
    };
    let is_hidden = move |path: &Path| {
        path.iter().any(|name| {
            name.as_encoded_bytes().starts_with(b".")
                && !Path::new(pattern).iter().any(|part| part == name)
        })
    };
    let all = glob::glob_with(pattern, options).into_iter().flatten();
    all.filter(move |found| {
        !is_hidden(
            found
                .as_ref()
                .map_or_else(glob::GlobError::path, PathBuf::as_path),
        )
    })
}

/// Returns the path of a match, or `None` if its folder was removed during the search.
fn unless_gone(found: glob::GlobResult) -> Result<Option<PathBuf>> {
    match found {
        Ok(path) => Ok(Some(path)),
        Err(error) if error.error().kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(cannot_enter(error.path(), error.error())),
    }
}

fn cannot_enter(folder: &Path, error: &io::Error) -> Error {
    Error::failed(format_args!(
        "cannot look into {}: {error}",
        folder.display()
    ))
    .help(help_for(
        error,
        "check the folder's permissions, or write a pattern that leaves it out",
    ))
}

/// Fails if a local pattern leads through a folder that cannot be entered, or matches a name that
/// is not UTF-8. The `glob` crate would silently skip both.
fn check_folders(pattern: &Path) -> Result<()> {
    let mut parent = PathBuf::new();
    for component in pattern.components() {
        let component = Path::new(component.as_os_str());
        let mut folders = Vec::new();
        if is_pattern(&parent) {
            for found in walk(&parent.to_string_lossy()) {
                folders.extend(unless_gone(found)?);
            }
        } else if is_pattern(component) {
            folders.push(parent.clone());
        }
        for folder in folders {
            check_folder(&folder, component)?;
        }
        parent.push(component);
    }
    Ok(())
}

/// Checks one folder in which `component` of a pattern is about to be matched.
fn check_folder(folder: &Path, component: &Path) -> Result<()> {
    let inside = folder.join(".");
    match inside.metadata() {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            return Ok(());
        }
        Err(error) => return Err(cannot_enter(folder, &error)),
        Ok(_) if !is_pattern(component) => return Ok(()),
        Ok(_) => {}
    }
    let pattern = glob::Pattern::new(&component.to_string_lossy()).map_err(Error::failed)?;
    for name in inside
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name())
    {
        if name.to_str().is_none() && pattern.matches_with(&name.to_string_lossy(), MATCH_OPTIONS) {
            let path = folder.join(name);
            if component == Path::new("**") && !path.is_dir() {
                continue;
            }
            return Err(
                Error::failed(format_args!("the name of {} is not UTF-8", path.display()))
                    .help("rename it"),
            );
        }
    }
    Ok(())
}
