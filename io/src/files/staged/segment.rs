//! What checkpoints store about a file sink. A *segment* is a hidden file of encoded records, which
//! becomes a visible *part file* or a piece of a single output file.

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
    /// That attempt's random number, which tells it from an attempt of another job.
    pub(super) token: u32,
    pub(super) serial: u64,
}

/// A checkpoint's record of one segment.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Segment {
    pub(super) id: SegmentId,
    /// The first hidden file that held the segment's rows, which differs from `id` once the rows
    /// have been copied. The part file is named after that file.
    pub(super) origin: SegmentId,
    /// How many bytes of the file the checkpoint covers.
    pub(super) length: u64,
    /// The CRC-32 of those bytes.
    pub(super) crc: u32,
    /// The checkpoint that the part file is named after, or 0 for whichever checkpoint commits the
    /// segment.
    pub(super) checkpoint: u64,
    /// The window of the segment's records, if part files are cut by window.
    pub(super) window: Option<Interval>,
    /// The partition folders that the part file goes into, each followed by a slash.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) within: String,
    /// The part file's extension, which gives the format and the compression.
    pub(super) extension: String,
    /// The checksum of the rows' schema, for a format such as Parquet. See `Encode::schema`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) schema: Option<u32>,
    /// The header that must precede the records, if the segment does not start with it.
    pub(super) header: String,
    /// The sink's folder, as the pipeline gave it.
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

/// The state of a writer that gives each window one file, apart from its segments.
#[derive(Serialize, Deserialize)]
pub(super) struct ClosedWindows {
    /// The writer's watermark at the checkpoint. The windows that had expired by then are closed.
    pub(super) closed_at: Timestamp,
}

/// Returns the segments among a checkpoint's items, which may also include [`ClosedWindows`].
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
