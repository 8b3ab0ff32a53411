//! The writer that fills one worker thread's segments, and closes them by size, age or window.
//!
//! A *segment* is a hidden file of encoded records. A closed segment is handed to a checkpoint as a
//! *committable*, and is renamed to a visible *part file* once that checkpoint is durable. A
//! segment that is not committed yet is stored as writer state. An *attempt* is one run of the job,
//! from a start or a restore.

mod checkpoints;

use std::collections::BTreeMap;
use std::time::Duration;

use panewise_sdk::batch::{Batch, ControlMessage};
use panewise_sdk::checkpoint::{Attempt, Encoded, Snapshot};
use panewise_sdk::sink::Writer;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;
use panewise_sdk::{Error, Result};

use super::fields::PartitionFields;
use super::per_window::no_window;
use super::{Segment, Staging};
use crate::files::compression::Compression;
use crate::files::format::{Encode, encode_or_reject};
use crate::rejects::Rejects;

/// How many bytes may wait in memory for each of a writer's open segments, on average.
const BUFFERED_BYTES_EACH: usize = 16 << 10;
/// The lower and upper bounds of the limit on a writer's total buffered bytes. Between them, the
/// limit is `BUFFERED_BYTES_EACH` for each open segment.
const MIN_BUFFERED_BYTES: usize = 1 << 20;
const MAX_BUFFERED_BYTES: usize = 32 << 20;
/// The most segments that a writer has open. No file handle stays open, so the limit has one
/// purpose: a job that partitions by a field with very many values, such as an id, fails before it
/// fills the file system.
const MAX_OPEN_SEGMENTS: usize = 100_000;

/// The rules that say when a segment closes and becomes a part file. Without any rule, a segment
/// closes at every checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RollingPolicy {
    /// Whether each window has its own segments, which close once the watermark has passed the
    /// window.
    pub(super) by_window: bool,
    pub(super) max_bytes: Option<u64>,
    pub(super) max_age: Option<Duration>,
    /// The allowed lateness of the windows, if each window gets exactly one file.
    pub(super) window_lateness: Option<Duration>,
    /// Whether a batch job (one with only bounded sources) publishes nothing until it has
    /// succeeded. `as_one_result` sets this.
    pub(super) waits_for_batch: bool,
}

/// What the records of one segment have in common.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Partition {
    /// The records' window, if each window has its own part files and the window is not global.
    window: Option<Interval>,
    /// The partition folders (`field=value`), each followed by a slash.
    folders: String,
}

/// A segment that still takes records.
struct OpenSegment {
    segment: Segment,
    /// The encoded records that have not been written to the segment's file.
    buffer: Vec<u8>,
    /// The segment's size before compression, including the buffer.
    size: u64,
    /// The time from which the segment's age is counted. It is the wall-clock time of the last
    /// checkpoint before the segment's first record or, if there was none, of the first checkpoint
    /// after that record.
    opened_at: Option<Timestamp>,
    /// Whether an earlier attempt wrote the segment's header. This attempt's records may have other
    /// columns, so the header must be checked before one is added.
    has_older_header: bool,
}

/// One worker thread's writer of segments. It takes elements of type `E`, and writes the record of
/// type `T` that each element contains.
pub(super) struct SegmentWriter<F, T, E = T> {
    format: F,
    /// The folder and the naming of the hidden files, and the operations on them.
    staging: Staging,
    compression: Compression,
    /// The rolling policy, or `None` if the segments never become part files and are joined when
    /// the job ends.
    policy: Option<RollingPolicy>,
    attempt: Attempt,
    open_segments: BTreeMap<Partition, OpenSegment>,
    /// The number of bytes added since all buffers were last flushed.
    buffered: usize,
    /// The segments that take no more records and have not become committables.
    closed: Vec<Segment>,
    watermark: Timestamp,
    /// The wall-clock time of this writer's latest checkpoint.
    last_checkpoint: Option<Timestamp>,
    /// The watermark of this writer's latest checkpoint, at which it closed the expired windows.
    closed_at: Timestamp,
    /// Whether the input has ended.
    is_finished: bool,
    /// The functions that give an element's partition folders (`field=value`) and its record.
    fields: PartitionFields<T, E>,
    /// The records that the format cannot represent (dead letters).
    rejects: Rejects,
}

impl<F: Encode<T>, T, E> SegmentWriter<F, T, E> {
    pub(super) fn new(
        format: &F,
        staging: &Staging,
        compression: Compression,
        policy: Option<RollingPolicy>,
        fields: PartitionFields<T, E>,
        attempt: &Attempt,
    ) -> Self {
        Self {
            format: format.clone(),
            staging: staging.clone(),
            compression,
            policy,
            attempt: attempt.clone(),
            open_segments: BTreeMap::new(),
            buffered: 0,
            closed: Vec::new(),
            watermark: Timestamp::MIN,
            last_checkpoint: None,
            closed_at: Timestamp::MIN,
            is_finished: false,
            fields,
            rejects: Rejects::new(attempt),
        }
    }

    /// Starts a segment. Its file is created by the first flush.
    fn open_segment(&self, partition: Partition) -> Result<OpenSegment> {
        if self.open_segments.len() >= MAX_OPEN_SEGMENTS {
            return Err(Error::failed(format_args!(
                "it would write more than {MAX_OPEN_SEGMENTS} partitions or windows at once"
            ))
            .help("partition by a field that has fewer values, such as a day in place of a time"));
        }
        let format_header = self.format.header()?;
        // A segment that is to become its window's only file is marked by `window_file_header`, the
        // CRC of its header. Records that arrive after that file has been closed go into an
        // ordinary part file.
        let window_file_header = match (self.window_lateness(), partition.window) {
            (Some(_), None) => return Err(no_window()),
            (Some(lateness), Some(window)) if window.end + lateness > self.closed_at => {
                Some(crc32fast::hash(&format_header))
            }
            _ => None,
        };
        let id = self.staging.new_id(&self.attempt);
        // Each part file starts with the header. Segments that are joined into a single file have
        // no header of their own, because the header is written once, when they are joined.
        let mut buffer = Vec::new();
        let mut header = String::new();
        if self.policy.is_some() {
            buffer = format_header;
        } else {
            header = String::from_utf8_lossy(&format_header).into();
        }
        // `origin` keeps the first id if the rows are later copied to another file. `checkpoint` is
        // the number for the part file's name, and is set later. `content` is set only when the
        // bytes are stored inline, as in a savepoint.
        let segment = Segment {
            id,
            origin: id,
            length: 0,
            crc: 0,
            checkpoint: 0,
            window: partition.window,
            within: partition.folders,
            extension: self.compression.extension(F::EXTENSION),
            schema: self.format.schema()?,
            header,
            folder: self.staging.folder.display().to_string(),
            content: None,
            is_complete: false,
            window_file_header,
        };
        Ok(OpenSegment {
            segment,
            size: buffer.len() as u64,
            buffer,
            opened_at: self.last_checkpoint,
            has_older_header: false,
        })
    }

    /// Returns the allowed lateness of the windows, if each window gets exactly one file.
    fn window_lateness(&self) -> Option<Duration> {
        self.policy?.window_lateness
    }

    /// Fails unless a segment that was restored from a checkpoint has the header that this attempt
    /// would write.
    fn check_header(&self, segment: &Segment) -> Result<()> {
        if segment.window_file_header == Some(crc32fast::hash(&self.format.header()?)) {
            return Ok(());
        }
        let cause = format!(
            "the rows that are staged in {} for an open window have other columns",
            self.staging.folder.display()
        );
        Err(Error::refused("state_mismatch", cause)
            .help("write the same columns in the same order, or use a new --checkpoint-dir"))
    }

    /// Adds records of one partition. A part file exceeds its maximum size only if a single record
    /// does.
    fn add(&mut self, partition: &Partition, records: &[T]) -> Result<()> {
        let mut bytes = Vec::new();
        // The report of a rejected record names the partition's folder, because the record may lack
        // the partition's fields.
        let mut folder = self.staging.output.clone();
        folder.extend(partition.folders.split_terminator('/'));
        let rejected = encode_or_reject(
            &self.format,
            records,
            &mut bytes,
            &folder,
            &mut self.rejects,
        )?;
        if !rejected.is_empty() {
            // Add each run of good records separately, so that no record is rejected twice when a
            // run is halved below.
            let mut start = 0;
            for end in rejected.into_iter().chain([records.len()]) {
                if start < end {
                    self.add(partition, &records[start..end])?;
                }
                start = end + 1;
            }
            return Ok(());
        }
        let (mut open, is_new) = match self.open_segments.remove(partition) {
            Some(open) => (open, false),
            None => (self.open_segment(partition.clone())?, true),
        };
        if open.has_older_header {
            self.check_header(&open.segment)?;
            open.has_older_header = false;
        }
        let limit = self
            .policy
            .and_then(|policy| policy.max_bytes)
            .unwrap_or(u64::MAX);
        // The records would take the segment over `max_bytes`. Halve them until they fit, and start
        // a new segment when even a single record does not fit.
        if open.size + bytes.len() as u64 > limit && !(is_new && records.len() == 1) {
            if records.len() == 1 {
                self.close(open)?;
                return self.add(partition, records);
            }
            if !is_new {
                self.open_segments.insert(partition.clone(), open);
            }
            for half in records.chunks(records.len().div_ceil(2)) {
                self.add(partition, half)?;
            }
            return Ok(());
        }
        open.size += bytes.len() as u64;
        self.buffered += bytes.len();
        open.buffer.append(&mut bytes);
        self.open_segments.insert(partition.clone(), open);
        let max_buffered = self.open_segments.len() * BUFFERED_BYTES_EACH;
        if self.buffered > max_buffered.clamp(MIN_BUFFERED_BYTES, MAX_BUFFERED_BYTES) {
            self.flush_all()?;
        }
        Ok(())
    }

    /// Writes a segment's buffer to its file. Each flush writes one complete gzip member or zstd
    /// frame, so a compressed segment is valid up to any flushed length.
    fn flush(&self, open: &mut OpenSegment) -> Result<()> {
        let OpenSegment {
            segment, buffer, ..
        } = open;
        if buffer.is_empty() {
            return Ok(());
        }
        let disk = self.staging.disk(&self.attempt.disk)?;
        let path = self.staging.path(segment.id);
        let failed = |error| self.staging.failed(error);
        let bytes = self
            .compression
            .compress(std::mem::take(buffer))
            .map_err(failed)?;
        let is_first_flush = segment.length == 0;
        let mut crc = crc32fast::Hasher::new_with_initial(segment.crc);
        crc.update(&bytes);
        segment.crc = crc.finalize();
        segment.length += bytes.len() as u64;
        if is_first_flush {
            disk.create(&path, &bytes).map_err(failed)
        } else {
            disk.append(&path, &bytes).map_err(failed)
        }
    }

    fn flush_all(&mut self) -> Result<()> {
        let mut open_segments = std::mem::take(&mut self.open_segments);
        for open in open_segments.values_mut() {
            self.flush(open)?;
        }
        self.open_segments = open_segments;
        self.buffered = 0;
        Ok(())
    }

    fn close(&mut self, mut open: OpenSegment) -> Result<()> {
        self.flush(&mut open)?;
        self.closed.push(open.segment);
        Ok(())
    }
}

impl<F: Encode<T>, T, E> Writer<E> for SegmentWriter<F, T, E> {
    /// Adds a batch of records. The batch's `columns` hold each record's window, and control
    /// messages such as watermarks.
    fn write(&mut self, Batch { values, columns }: Batch<E>) -> Result<()> {
        for (_, message) in &columns.control_messages {
            if let ControlMessage::Watermark(watermark) = *message {
                self.watermark = self.watermark.max(watermark);
            }
        }
        let by_window = self.policy.is_some_and(|policy| policy.by_window);
        if !by_window && self.fields.is_empty() {
            return if values.is_empty() {
                Ok(())
            } else {
                self.add(&Partition::default(), &(self.fields.into_records)(values))
            };
        }
        let mut partitions = BTreeMap::<Partition, Vec<E>>::new();
        for (row, value) in values.into_iter().enumerate() {
            let window = match columns.windows.get(row) {
                Some(&window) if by_window && window != Interval::GLOBAL => Some(window),
                _ => None,
            };
            let folders = self.fields.folders(&value)?;
            partitions
                .entry(Partition { window, folders })
                .or_default()
                .push(value);
        }
        for (partition, values) in partitions {
            self.add(&partition, &(self.fields.into_records)(values))?;
        }
        Ok(())
    }

    /// Hands the segments to the checkpoint that is being taken.
    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.hand_over(snapshot)
    }

    /// Takes over the segments that the restored checkpoint stored as writer state.
    fn inherit(&mut self, items: &[Encoded]) -> Result<()> {
        self.take_over(items)
    }

    fn finish(&mut self) -> Result<()> {
        self.is_finished = true;
        Ok(())
    }
}
