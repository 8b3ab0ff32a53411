//! What checkpoints store about a file sink. A *segment* is a hidden file of encoded records, which
//! becomes a visible *part file* (one of the files in an output folder) or is joined with other
//! segments into a single output file. An *attempt* is one run of the job, from a start or a
//! restore.

use std::ops::Not;

use panewise_sdk::Result;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;
use serde::{Deserialize, Serialize};

/// The unique identifier of a hidden file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct SegmentId {
    /// The number of the attempt that created the file.
    pub(super) attempt: u64,
    /// That attempt's random id, which distinguishes it from another job's attempt with the same
    /// number.
    pub(super) token: u32,
    /// A number that is unique among the hidden files that the attempt created for this sink.
    pub(super) serial: u64,
}

/// A checkpoint's record of one segment.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Segment {
    pub(super) id: SegmentId,
    /// The first hidden file that held the segment's rows. It differs from `id` once the rows have
    /// been copied, as after a restore. The part file's name is derived from `origin`.
    pub(super) origin: SegmentId,
    /// How many bytes of the file the checkpoint covers.
    pub(super) length: u64,
    /// The CRC-32 of those bytes.
    pub(super) crc: u32,
    /// The checkpoint number in the part file's name, or 0 to use the number of whichever
    /// checkpoint commits the segment.
    pub(super) checkpoint: u64,
    /// The window of the segment's records, if each window has its own part files.
    pub(super) window: Option<Interval>,
    /// The partition folders (`field=value`) that the part file goes into, each followed by a
    /// slash.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) within: String,
    /// The part file's extension, which gives the format and the compression.
    pub(super) extension: String,
    /// The checksum of the rows' schema, for a format such as Parquet, with which a resumed job
    /// detects that the schema has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) schema: Option<u32>,
    /// The format's header, such as CSV column names, if the segment does not start with it.
    /// Otherwise this is empty.
    pub(super) header: String,
    /// The path of the sink's folder when the segment's file was written.
    pub(super) folder: String,
    /// The segment's bytes, if they are stored inline, as in a savepoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) content: Option<Encoded>,
    /// Whether the file takes no more rows and is in its final format, so that it only waits to be
    /// renamed.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) is_complete: bool,
    /// The CRC-32 of the header that the file starts with, if the segment is to become its window's
    /// only file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) window_file_header: Option<u32>,
}

/// The state that a writer stores in addition to its segments, if it writes one file for each
/// window.
#[derive(Serialize, Deserialize)]
pub(super) struct ClosedWindows {
    /// The writer's watermark at the checkpoint. The files of the windows that had expired at this
    /// watermark are closed.
    pub(super) closed_at: Timestamp,
}

/// Returns the segments among the items of writer state in a checkpoint, which may also include
/// [`ClosedWindows`].
pub(super) fn segments_among(items: &[Encoded]) -> Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for item in items {
        match item.decode() {
            Ok(segment) => segments.push(segment),
            Err(_) if item.decode::<ClosedWindows>().is_ok() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(segments)
}
