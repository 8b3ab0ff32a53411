//! The names of the files that a sink publishes in its folder.
//!
//! A *part file* is named after the checkpoint and the *segment* (the hidden file) that it comes
//! from, as in `part-CHECKPOINT-TOKEN-SERIAL.csv`. The *token* is the random id of the run of the
//! job that created the segment, and the *serial number* distinguishes that run's segments. A
//! *window file* is a window's only file, and is named after the window alone.

use std::collections::HashSet;

use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

use super::{Segment, SegmentId};

/// The numbers in the name of a part file.
pub(super) struct PartName {
    pub(super) checkpoint: u64,
    token: u32,
    serial: u64,
}

/// Parses the name of a published part file.
pub(super) fn parse(name: &str) -> Option<PartName> {
    if name.starts_with('.') {
        return None;
    }
    let (_, numbers) = name.rsplit_once("part-")?;
    let mut fields = numbers.split(['-', '.']);
    Some(PartName {
        checkpoint: fields.next()?.parse().ok()?,
        token: u32::from_str_radix(fields.next()?, 16).ok()?,
        serial: fields.next()?.parse().ok()?,
    })
}

/// Returns whether a file is named like a part file of any job.
pub(in crate::files) fn is_part(name: &str) -> bool {
    parse(name).is_some() || is_window_file(name)
}

/// Returns the token and the serial number of each part file among the names. The pair identifies
/// the segment that the file came from.
pub(super) fn parts_among(names: &[String]) -> HashSet<(u32, u64)> {
    names
        .iter()
        .filter_map(|name| parse(name))
        .map(|part| (part.token, part.serial))
        .collect()
}

/// Returns the path of a segment's part file within the sink's folder. Sorted by name, the part
/// files of one window hold the records of each grouping key in the order in which they were
/// written.
pub(super) fn part_path(segment: &Segment) -> String {
    // `origin` is the id of the first hidden file that held the rows, which stays the same if they
    // are copied. `within` is the partition folders (`field=value/`), if any.
    let Segment {
        origin,
        checkpoint,
        window,
        within,
        extension,
        ..
    } = segment;
    let SegmentId { token, serial, .. } = origin;
    let window = window.map(|window| window_name(window) + "-");
    format!(
        "{within}{}part-{checkpoint:08}-{token:08x}-{serial:08}.{extension}",
        window.unwrap_or_default()
    )
}

/// Returns a window's bounds in a form that suits a file name.
fn window_name(window: Interval) -> String {
    let compact = |time: Timestamp| time.to_string().replace(['-', ':'], "");
    format!("{}-{}", compact(window.start), compact(window.end))
}

/// Returns the name of a segment's window file, or `None` if the segment becomes a part file.
pub(super) fn window_file_name(segment: &Segment) -> Option<String> {
    // Only a segment that is to become a window file has a `window_file_header`.
    segment.window_file_header?;
    let window = window_name(segment.window?);
    Some(format!("{window}.{}", segment.extension))
}

/// Returns whether a file is named like a window file of any job.
fn is_window_file(name: &str) -> bool {
    let is_time = |text: &str| {
        text.contains('T')
            && text
                .bytes()
                .all(|byte| byte.is_ascii_digit() || b"T.".contains(&byte))
    };
    name.split_once("Z-")
        .and_then(|(start, rest)| Some((start, rest.split_once("Z.")?.0)))
        .is_some_and(|(start, end)| is_time(start) && is_time(end))
}
