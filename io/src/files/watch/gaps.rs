//! Detects a rotated file that was removed before the source saw it, from a gap in the counters of
//! the files that remain.
//!
//! A *counter* is the small number in a name such as `app.log.2`. Rotation either *shifts* the
//! files, so that the newest has the counter 1, or *counts up*, so that the newest has the highest
//! counter. An *entry* is what the source stores about one file, and a *poll* is one scan of the
//! files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use panewise_sdk::time::Timestamp;

use super::Tracked;
use super::names::{Numbering, counter, numbering};
use super::seen::FoundFile;

/// A counter that no file has, although a file rotated since the previous poll must have had it.
#[derive(PartialEq, Eq)]
pub(super) struct Gap {
    pub(super) missing: u32,
    /// The oldest of the files that have been rotated since the previous poll.
    pub(super) oldest: PathBuf,
}

/// A gap that has not been reported yet, because a rotation in progress may still close it.
pub(super) struct PendingGap {
    pub(super) gap: Gap,
    /// The processing time of the first poll that found the gap.
    pub(super) since: Timestamp,
}

/// Returns the first gap between the oldest newly rotated file and the live file.
///
/// `previous_live` is the index of the entry that was live at the previous poll, and the entries
/// from `first_new` on have been added by this poll. `numbered` has all of the log's files with
/// numbered names.
pub(super) fn find_gap(
    log: &Path,
    entries: &[Tracked],
    previous_live: Option<usize>,
    first_new: usize,
    numbered: &[FoundFile],
) -> Option<Gap> {
    // The files that have been rotated since the previous poll, oldest first.
    let rotated: Vec<&Path> = previous_live
        .into_iter()
        .chain(first_new..entries.len())
        .map(|index| &entries[index])
        .filter(|entry| entry.seen.role.is_input())
        .filter_map(|entry| Some(&*entry.found.as_ref()?.path))
        .filter(|path| counter(log, path).is_some())
        .collect();
    let oldest = *rotated.first()?;
    let oldest_counter = counter(log, oldest)?;
    let form = numbering(log, oldest);
    let counter_of = |path: &Path| counter(log, path).filter(|_| numbering(log, path) == form);
    let newer: Vec<u32> = rotated[1..]
        .iter()
        .filter_map(|path| counter_of(path))
        .collect();

    let mut expected = if newer.is_empty() {
        // One file does not show the direction. The files are taken to have been shifted only if
        // the job was stopped, and knows of no earlier file with a lower counter.
        let previous = &entries[previous_live?].seen;
        let counts_up = entries
            .iter()
            .filter_map(|entry| counter_of(&entry.seen.piece.path))
            .any(|other| other < oldest_counter);
        let is_shifted = previous.piece.path == oldest
            && form == Some(Numbering::Certain)
            && !previous.has_been_found()
            && !counts_up;
        if !is_shifted {
            return None;
        }
        1..oldest_counter
    } else if newer.iter().all(|&other| other < oldest_counter) {
        1..oldest_counter
    } else if newer.iter().all(|&other| other > oldest_counter) {
        oldest_counter..*newer.iter().max()?
    } else {
        return None;
    };
    let present: HashSet<u32> = numbered
        .iter()
        .filter_map(|file| counter_of(&file.path))
        .collect();
    Some(Gap {
        missing: expected.find(|number| !present.contains(number))?,
        oldest: oldest.into(),
    })
}
