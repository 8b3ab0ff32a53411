//! Keeps a job from writing over its input, or from reading its own output.

use std::path::{Path, PathBuf};

use glob::Pattern;
use panewise_sdk::sink::OutputFiles;

use super::is_standard;
use super::stored::{MATCH_OPTIONS, is_pattern, is_remote, walk};

/// Returns whether a source's path or glob pattern matches a sink's output files, either now or
/// once those files have been written.
pub fn would_read(input: &str, output: &OutputFiles) -> bool {
    let input = Path::new(input);
    let path = &output.path;
    let name = Path::new(input.file_name().unwrap_or_default());
    if output.is_folder {
        // The sink writes many files into a folder, and their names are not known in advance. So
        // any wildcard for the file names in that folder counts as matching them. `part` is a
        // placeholder for such a name.
        let part_file = path.join("part");
        if name == Path::new("**") {
            return would_match(input, &part_file) == Some(true);
        }
        return is_pattern(name)
            && would_match(&input.with_file_name("*"), &part_file) == Some(true);
    }
    // Standard output (the path `-`), a pipe or a device can safely be both read and written.
    if is_standard(path) || (path.exists() && !path.is_file()) {
        return false;
    }
    would_match(input, path) == Some(true) || reads_now(input, path) == Some(true)
}

/// Splits a path into its nearest existing folder, in canonical form, and the path relative to that
/// folder.
fn split_at_existing_folder(path: &Path) -> Option<(PathBuf, &Path)> {
    path.ancestors().skip(1).find_map(|folder| {
        Some((
            Path::new(".").join(folder).canonicalize().ok()?,
            path.strip_prefix(folder).ok()?,
        ))
    })
}

/// Returns whether the output is an existing file that the input names or matches, even through a
/// link. Returns `None` if that cannot be determined.
fn reads_now(input: &Path, output: &Path) -> Option<bool> {
    let file = output.canonicalize().ok().filter(|file| file.is_file())?;
    let (input_folder, pattern) = split_at_existing_folder(input)?;
    let pattern = Path::new(&Pattern::escape(input_folder.to_str()?)).join(pattern);
    // `walk` lists the existing paths that match a glob pattern.
    let found = walk(pattern.to_str()?).flatten();
    Some(
        found
            .chain([input.into()])
            .any(|path| path.canonicalize().is_ok_and(|path| path == file)),
    )
}

/// Returns whether a pattern would match the output file once that file exists. Returns `None` if
/// that cannot be determined.
fn would_match(pattern: &Path, output: &Path) -> Option<bool> {
    // A remote path is the URL of an object store, so it has no canonical form on this machine.
    if is_remote(pattern) || is_remote(output) {
        return Some(
            Pattern::new(pattern.to_str()?)
                .ok()?
                .matches_path_with(output, MATCH_OPTIONS),
        );
    }
    let (input_folder, pattern) = split_at_existing_folder(pattern)?;
    let (output_folder, name) = split_at_existing_folder(output)?;
    let output = output_folder.join(name);
    Some(
        Pattern::new(pattern.to_str()?)
            .ok()?
            .matches_path_with(output.strip_prefix(input_folder).ok()?, MATCH_OPTIONS),
    )
}
