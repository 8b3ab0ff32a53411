//! Keeps a job from writing over its input, or from reading its own output.

use std::path::{Path, PathBuf};

use glob::Pattern;
use panewise_sdk::sink::OutputFiles;

use super::is_standard;
use super::stored::{MATCHING, is_pattern, is_remote, walk};

/// Whether a path or pattern to read takes in a sink's files, now or on the next run.
pub fn would_read(input: &str, output: &OutputFiles) -> bool {
    let (input, path) = (Path::new(input), &output.path);
    let name = Path::new(input.file_name().unwrap_or_default());
    let is_read = match output.is_folder {
        // Parts have so many names that no pattern may look among them.
        true if name == Path::new("**") => would_match(input, &path.join("part")),
        true if is_pattern(name) => would_match(&input.with_file_name("*"), &path.join("part")),
        true => None,
        // A device can be both read and written.
        false if is_standard(path) || (path.exists() && !path.is_file()) => None,
        false => would_match(input, path).max(reads_now(input, path)),
    };
    is_read == Some(true)
}

/// The nearest folder above a path that exists, in its one spelling, and the rest.
fn divided(path: &Path) -> Option<(PathBuf, &Path)> {
    path.ancestors().skip(1).find_map(|folder| {
        Some((
            Path::new(".").join(folder).canonicalize().ok()?,
            path.strip_prefix(folder).ok()?,
        ))
    })
}

/// Whether an input is a file that exists, or matches it under any name.
fn reads_now(input: &Path, output: &Path) -> Option<bool> {
    let (file, (from, pattern)) = (
        output.canonicalize().ok().filter(|file| file.is_file())?,
        divided(input)?,
    );
    let pattern = Path::new(&Pattern::escape(from.to_str()?)).join(pattern);
    let found = walk(pattern.to_str()?).flatten();
    Some(
        found
            .chain([input.into()])
            .any(|path| path.canonicalize().is_ok_and(|path| path == file)),
    )
}

/// Whether a pattern would match a file once that is there.
fn would_match(pattern: &Path, output: &Path) -> Option<bool> {
    if is_remote(pattern) || is_remote(output) {
        return Some(
            Pattern::new(pattern.to_str()?)
                .ok()?
                .matches_path_with(output, MATCHING),
        );
    }
    let ((from, pattern), (to, name)) = (divided(pattern)?, divided(output)?);
    let output = to.join(name);
    Some(
        Pattern::new(pattern.to_str()?)
            .ok()?
            .matches_path_with(output.strip_prefix(from).ok()?, MATCHING),
    )
}
