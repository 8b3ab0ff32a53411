//! Finds a log again after it has been rotated: renamed, copied and emptied, compressed, or removed.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use panewise_sdk::time::Timestamp;

use super::seen::{Found, Identity, SAMPLE, Seen, beside, checksum, standard_output};
use crate::files::compression::Compression;
use crate::files::staged::is_part;

fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Whether a file may be a job's output. One that copies a log starts just as the log did.
fn is_output(own: &Identity, found: &Found) -> bool {
    let name = name(&found.path);
    name.starts_with('.') || is_part(&name) || standard_output() == Some(*own)
}

/// Where a log is now that has left its path, if it is still a plain file or is held open. `wanted` is what the path matches.
pub(super) fn trace(
    seen: &Seen,
    wanted: &HashMap<Identity, Found>,
) -> io::Result<Option<(Identity, Found)>> {
    // A log that has been emptied in place was copied first, and the copy is younger than any file that is merely like it.
    let is_emptied = wanted.contains_key(&seen.identity) && seen.size > 0;
    for (own, found) in beside(&seen.piece.path)? {
        let is_copy = is_emptied
            && !wanted.contains_key(&own)
            && found.modified >= seen.modified
            && !is_output(&own, &found);
        if (own == seen.identity || is_copy) && seen.is_start_of(&found)? {
            return Ok(Some((own, found)));
        }
    }
    let Some(handle) = &seen.piece.handle else {
        return Ok(None);
    };
    let found = Found {
        handle: Some(handle.clone()),
        ..Found::new(seen.piece.path.clone(), &handle.metadata()?, false)
    };
    Ok(seen.is_start_of(&found)?.then_some((seen.identity, found)))
}

/// The files beside a log whose names are the log's with a number or a date, and that are no older than `since`, oldest first.
pub(super) fn rotated_logs(log: &Path, since: Timestamp) -> io::Result<Vec<(Identity, Found)>> {
    let log_name = name(log);
    let is_rotated = |found: &Found| {
        let plain = if found.is_compressed() {
            found.path.with_extension("")
        } else {
            found.path.clone()
        };
        let is_numbered = |rest: &str| {
            rest.chars()
                .all(|letter| letter.is_ascii_digit() || ".-_T".contains(letter))
        };
        name(&plain)
            .strip_prefix(&log_name)
            .is_some_and(is_numbered)
    };
    // Gzip and logrotate give an archive its log's date, which some round down to the second.
    let since = Timestamp::from_secs(since.as_micros().div_euclid(1_000_000));
    let mut logs = Vec::from_iter(beside(log)?);
    logs.retain(|(_, found)| found.modified >= since && is_rotated(found));
    logs.sort_by_key(|(_, found)| found.modified);
    Ok(logs)
}

/// Whether an archive starts with the `size` bytes that have this sample.
pub(super) fn unpacks_to(archive: &Found, size: u64, sample: Option<u32>) -> bool {
    let ends = || -> io::Result<Vec<u8>> {
        let mut ends = Vec::new();
        for offset in [0, size.saturating_sub(SAMPLE)] {
            let mut text = Compression::of(&archive.path).reader(archive.open()?)?;
            io::copy(&mut text.by_ref().take(offset), &mut io::sink())?;
            text.take(size.min(SAMPLE)).read_to_end(&mut ends)?;
        }
        Ok(ends)
    };
    size > 0
        && ends().is_ok_and(|ends| checksum(&ends, size).is_some_and(|own| Some(own) == sample))
}

/// Whether an archive is still being made from a plain file beside it, which is read instead.
pub(super) fn is_being_packed(archive: &Found) -> bool {
    archive.path.with_extension("").is_file()
}

/// Whether a file is a copy of the start of a log that has not been emptied yet, which is read instead.
pub(super) fn is_being_copied(copy: &Found, log: &Path) -> io::Result<bool> {
    let Ok(file) = log.metadata() else {
        return Ok(false);
    };
    let log = Found::new(log.into(), &file, true);
    Ok(log.sample(copy.size)? == copy.sample(copy.size)?)
}
