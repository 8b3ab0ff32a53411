//! Recognizes a file that has been replaced with a copy of itself, as `rsync`, `sed -i` and a move
//! to another disk do. The copy has a new inode, but is read on from where its original was.
//!
//! An *entry* (`Seen`) is what the source stores about one file, and a *poll* matches the entries to
//! the present files. A file is *live* if it matches the source's path.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

use panewise_sdk::source::Chunk;
use panewise_sdk::{Element, Result};

use super::content::repeats_after_first_line;
use super::seen::{FoundFile, Identity, Seen};
use super::times::is_rounded_down;
use super::{PollResult, Tracked, is_linked, unreadable_at};
use crate::files::Files;
use crate::files::format::Decode;
use crate::files::pieces::Piece;

/// The remedy in a notice that a replaced file may repeat lines.
const ONLY_NEW: &str = "to avoid repeated lines, deliver only the new lines in each file";

/// Returns the notice for a file whose text is no longer what has been read.
pub(super) fn rewritten(path: &Path) -> String {
    format!(
        "{} no longer starts with the text that was read, so it is read from its start as a new \
         file; if it was edited, its other lines are repeated, and if rotation has moved it to \
         another folder, its last lines may be lost unless `old_dir` names that folder",
        path.display()
    )
}

/// Points each entry whose file a poll has lost at the copy that has taken the file's path, if there
/// is one. Returns whether any entry has changed, in which case the poll must be repeated.
/// `are_whole` says that each file is complete when it appears.
pub(super) fn adopt_copies<T: Element, F: Decode<T>>(
    entries: &mut [Seen],
    poll_result: &PollResult,
    files: &Files<F, T>,
    are_whole: bool,
    chunk: &mut Chunk<'_, T>,
) -> Result<bool> {
    let mut lost: HashMap<&Path, Vec<&Tracked>> = HashMap::new();
    for entry in poll_result.entries.iter().filter(|entry| is_lost(entry)) {
        lost.entry(&entry.seen.piece.path).or_default().push(entry);
    }
    if lost.is_empty() {
        return Ok(false);
    }
    let known: HashSet<Identity> = entries.iter().map(|seen| seen.identity).collect();
    let found = poll_result.entries.iter().flat_map(|entry| &entry.found);
    let mut new_files: HashMap<&Path, &FoundFile> = found
        .filter(|file| file.is_live && !known.contains(&file.identity))
        .map(|file| (&*file.path, file))
        .collect();

    let mut has_changed = false;
    for seen in entries.iter_mut().rev().filter(|seen| seen.is_live) {
        let path = &*seen.piece.path;
        // If several entries have one path, only the latest is compared with the new file.
        let file = new_files.remove(path);
        let is_own = |entry: &&&Tracked| entry.seen.sample == seen.sample;
        let own = lost.get(path).and_then(|lost| lost.iter().find(is_own));
        let (Some(own), Some(file)) = (own, file) else {
            continue;
        };
        let unreadable = |error| unreadable_at(&file.path, error);
        // Two archives of one text may have different bytes.
        let is_archive = file.is_compressed() && seen.read_end().offset > 0;
        if !(is_archive || has_same_samples(file, own).map_err(unreadable)?)
            || !has_read_text(file, seen, files, Extent::Start)
        {
            if seen.read_end().offset > 0 {
                chunk.say(rewritten(&file.path));
            }
            continue;
        }
        let is_unchanged = (file.modified == seen.modified
            || is_rounded_down(file.modified, seen.modified))
            && (is_archive || file.size == seen.size);
        let name = file.path.display();
        if !is_unchanged && (are_whole || file.is_compressed()) {
            chunk.say(format!(
                "{name} has been replaced with a file that starts with the same lines, and is read \
                 from its start, because each whole or compressed file counts as new; {ONLY_NEW}"
            ));
            continue;
        }
        if !is_unchanged && !is_distinctive(seen, file).map_err(unreadable)? {
            chunk.say(format!(
                "{name} has been replaced with a file that starts with the same lines, but those \
                 are too few or too alike to show that it is a copy, so it is read from its start; \
                 {ONLY_NEW}"
            ));
            continue;
        }
        chunk.say(format!(
            "{name} has been replaced with a copy of itself, and is read on from where it was"
        ));
        seen.move_to(file);
        if is_archive {
            seen.forget_bytes();
        } else if file.size == seen.size {
            // Later polls then need not sample the file to see that it is unchanged.
            seen.modified = file.modified;
        }
        has_changed = true;
    }
    Ok(has_changed)
}

/// Returns whether an entry's file is in no folder that the source can see.
fn is_lost(entry: &Tracked) -> bool {
    let is_removed = |file: &FoundFile| file.handle.as_ref().is_some_and(|open| !is_linked(open));
    entry.seen.role.is_input() && entry.found.as_ref().is_none_or(is_removed)
}

/// Returns whether a file has the same samples (checksums of both ends) as a lost file.
fn has_same_samples(file: &FoundFile, lost: &Tracked) -> io::Result<bool> {
    let seen = &lost.seen;
    if seen.size == 0 || file.sample(seen.size)? != seen.sample {
        return Ok(false);
    }
    match &lost.found {
        // A removed file that is still open may have lines that the copy lacks.
        Some(open) => Ok(file.sample(open.size)? == open.sample(open.size)?),
        None => Ok(true),
    }
}

/// Returns whether the text that an entry has read is unlikely to start another file by chance,
/// given a `file` that starts with it. Different files often share a header and a first row, and a
/// repetitive log always starts alike.
pub(super) fn is_distinctive(seen: &Seen, file: &FoundFile) -> io::Result<bool> {
    Ok(seen.read_end().lines > 2 && !repeats_after_first_line(file)?)
}

/// How much of a file some text makes up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Start,
    Whole,
}

/// Returns whether the text that has been read of an entry's file is the start or the whole of `file`.
pub(super) fn has_read_text<T, F: Decode<T>>(
    file: &FoundFile,
    seen: &Seen,
    files: &Files<F, T>,
    extent: Extent,
) -> bool {
    // The size differs from the entry's, because `resume` does not check a file of the same size.
    let mut piece = Piece::whole(file.path.clone()).up_to(u64::MAX, true);
    let is_done = extent == Extent::Whole;
    piece
        .resume(&seen.piece, is_done, &files.format, files.max_record_bytes)
        .is_ok()
}
