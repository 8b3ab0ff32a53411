//! Finds the Parquet files that a path names, and the values that their folders' names hold.
//!
//! Hive, Spark and DuckDB write a *partitioned* table as folders named `field=value`, and leave the
//! field out of the files. They also write files that hold no rows, such as `_SUCCESS`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use panewise_sdk::sink::OutputFiles;
use panewise_sdk::{Error, Result};

use crate::files::hive::partition_values;
use crate::files::stored::{self, Stored};

/// The field and the value of one `field=value` folder.
pub(super) type Partition = (String, Option<String>);

/// Returns the pattern for all the files under a folder.
fn all_under(folder: &Path) -> PathBuf {
    Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join("**")
}

/// Returns whether a path names a folder. In an object store, any path without wildcards at which
/// no object exists is taken to be a folder.
fn is_folder(path: &Path) -> bool {
    if !stored::is_remote(path) {
        return path.is_dir();
    }
    !stored::is_pattern(path)
        && (path.to_string_lossy().ends_with('/')
            || Stored::at(path).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound))
}

/// Returns the files that a file's path, a folder's path or a pattern names, in order of their
/// names. Fails if there is none.
pub(super) fn files(path: &Path) -> Result<Vec<PathBuf>> {
    // Both calls list the files that match a pattern. `expand` also fails if there is none.
    let mut files = if is_folder(path) {
        stored::matches(&all_under(path))?
    } else {
        stored::expand(path)?
    };
    files.retain(|file| !is_ignored(path, file));
    if files.is_empty() {
        let error = Error::failed("there is no file to read")
            .help("check the path; names that start with `_` or `.` are ignored");
        return Err(error.context(path.display()));
    }
    Ok(files)
}

/// Returns whether a source's path, which may be a folder, includes a sink's output files, either
/// now or once those files have been written.
pub(super) fn would_read(input: &str, output: &OutputFiles) -> bool {
    let path = Path::new(input);
    if crate::would_read(input, output) {
        return true;
    }
    if stored::is_remote(path) {
        return output.path.starts_with(path);
    }
    let is_hidden = is_ignored(path, &output.path) && output.path.starts_with(path);
    path.is_dir() && !is_hidden && crate::would_read(&path.join("**").to_string_lossy(), output)
}

/// Returns the components of a path, without the `.` of a leading `./`, which glob matching may
/// drop.
fn names(path: &Path) -> Vec<&OsStr> {
    path.iter().filter(|name| *name != ".").collect()
}

/// Returns the index of the first component of `path` that has a wildcard. A component that is
/// identical in `file` is a literal name, and does not count.
fn first_wildcard(path: &[&OsStr], file: &[&OsStr]) -> Option<usize> {
    let mut pairs = path.iter().zip(file);
    pairs.position(|(part, name)| part != name && stored::is_pattern(Path::new(part)))
}

/// Returns whether a file is left out because its name, or a folder's name, starts with `_` or `.`.
/// A name is allowed if `path` contains it literally, or if it matches a component of `path` that
/// itself starts with `_` or `.`, such as `_*.parquet`. A partition folder such as `_day=1` is
/// allowed too.
pub(super) fn is_ignored(path: &Path, file: &Path) -> bool {
    let (path, file) = (names(path), names(file));
    let start = first_wildcard(&path, &file).unwrap_or(path.len());
    let is_spelled_out = |name: &OsStr| {
        path[start..].iter().any(|part| {
            let part = part.to_string_lossy();
            part.starts_with(['_', '.'])
                && glob::Pattern::new(&part).is_ok_and(|part| part.matches(&name.to_string_lossy()))
        })
    };
    file.iter().skip(start).any(|name| {
        let bytes = name.as_encoded_bytes();
        let is_hidden =
            bytes.starts_with(b".") || (bytes.starts_with(b"_") && !bytes.contains(&b'='));
        is_hidden && !is_spelled_out(name)
    })
}

/// Returns the `field=value` folders of a file that `path` names. Only folders at or below the
/// pattern's first wildcard, or at or below the folder `path`, count. If two folders have the same
/// field, the inner one wins.
pub(super) fn partitions(path: &Path, file: &Path) -> Vec<Partition> {
    let (path, file) = (names(path), names(file));
    let start = first_wildcard(&path, &file).unwrap_or(path.len().saturating_sub(1));
    let folders = file.iter().take(file.len().saturating_sub(1)).skip(start);
    partition_values(folders.filter_map(|folder| folder.to_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_start_at_the_first_wildcard_or_at_the_folder() {
        let of = |path: &str| {
            let file = Path::new("a=1/b=x%2Fy/c=__HIVE_DEFAULT_PARTITION__/d=4.parquet");
            partitions(Path::new(path), file)
        };
        let b = ("b".to_owned(), Some("x/y".to_owned()));
        let c = ("c".to_owned(), None);
        assert_eq!(of("./a=1/**/*.parquet"), [b.clone(), c.clone()]);
        assert_eq!(of("a=1/b=x%2Fy/"), [b, c.clone()]);
        assert_eq!(of("a=1/b=x%2Fy/c=*/*"), [c]);
        assert_eq!(
            of("a=1/b=x%2Fy/c=__HIVE_DEFAULT_PARTITION__/d=4.parquet"),
            []
        );
    }

    #[test]
    fn hidden_names_are_ignored_unless_the_path_spells_them_out() {
        for (path, file, expected) in [
            ("out", "out/_SUCCESS", true),
            ("out/*", "out/_SUCCESS", true),
            ("out/**", "out/_temporary/a.parquet", true),
            ("out", "out/.a.parquet.crc", true),
            ("out", "out/_day=1/a.parquet", false),
            ("../_out", "../_out/a.parquet", false),
            ("_a.parquet", "_a.parquet", false),
            ("out/_*.parquet", "out/_a.parquet", false),
        ] {
            let is_ignored = is_ignored(Path::new(path), Path::new(file));
            assert_eq!(is_ignored, expected, "{path} {file}");
        }
    }
}
