//! The writer that fills one worker's segments, and closes them by size, age or window.
//!
//! A *segment* is a hidden file of encoded records. A closed segment is handed to a checkpoint as a
//! *committable*, and is renamed to a visible *part file* once that checkpoint is durable. A
//! segment that is not committed yet is stored as writer state. An *attempt* is one run of the job,
//! from a start or a restore.

use std::collections::BTreeMap;
use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::batch::{Batch, ControlMessage};
use panewise_sdk::checkpoint::{Attempt, Encoded, Snapshot};
use panewise_sdk::sink::Writer;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

use super::fields::PartitionFields;
use super::parts::parts_among;
use super::{Segment, Staging, names_under};
use crate::files::compression::Compression;
use crate::files::format::{Encode, encode_or_reject};
use crate::rejects::Rejects;

/// The maximum number of bytes that wait in memory, over all of a writer's segments. No file handle
/// stays open, so a writer can have many segments.
const MAX_BUFFERED_BYTES: usize = 1 << 20;

/// The rules that say when a segment closes and becomes a part file. Without any rule, a segment
/// closes at every checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RollingPolicy {
    pub(super) by_window: bool,
    pub(super) max_bytes: Option<u64>,
    pub(super) max_age: Option<Duration>,
}

/// What the records of one segment have in common.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Partition {
    /// The records' window, if part files are cut by window and the window is not global.
    window: Option<Interval>,
    /// The partition folders, each followed by a slash.
    folders: String,
}

/// A segment that still takes records.
struct OpenSegment {
    segment: Segment,
    /// The encoded records that have not been written to the segment's file.
    buffer: Vec<u8>,
    /// The segment's size before compression, including the buffer.
    size: u64,
    /// The time from which the segment's age is counted: that of the checkpoint before its first
    /// record or, if there was none, of the checkpoint after.
    opened_at: Option<Timestamp>,
}

/// One worker's writer for a staged output.
pub(super) struct SegmentWriter<F, T> {
    format: F,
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
    fields: PartitionFields<T>,
    /// The records that the format cannot represent (dead letters).
    rejects: Rejects,
}

impl<F: Encode<T>, T> SegmentWriter<F, T> {
    pub(super) fn new(
        format: &F,
        staging: &Staging,
        compression: Compression,
        policy: Option<RollingPolicy>,
        fields: PartitionFields<T>,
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
            fields,
            rejects: Rejects::new(attempt),
        }
    }

    /// Starts a segment. Its file is created by the first flush.
    fn open_segment(&self, partition: Partition) -> Result<OpenSegment> {
        let format_header = self.format.header()?;
        let id = self.staging.new_id(&self.attempt);
        // Each part file starts with the header. Segments that are joined get one header at the
        // end.
        let mut buffer = Vec::new();
        let mut header = String::new();
        if self.policy.is_some() {
            buffer = format_header;
        } else {
            header = String::from_utf8_lossy(&format_header).into();
        }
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
        };
        Ok(OpenSegment {
            segment,
            size: buffer.len() as u64,
            buffer,
            opened_at: self.last_checkpoint,
        })
    }

    /// Adds records of one partition. A part file exceeds its maximum size only if a single record
    /// does.
    fn add(&mut self, partition: &Partition, records: &[T]) -> Result<()> {
        let mut bytes = Vec::new();
        let rejected = encode_or_reject(
            &self.format,
            records,
            &mut bytes,
            &self.staging.output,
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
        let limit = self
            .policy
            .and_then(|policy| policy.max_bytes)
            .unwrap_or(u64::MAX);
        // The records do not fit. Halve them until they do, and start a new segment when even a
        // single record does not.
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
        if self.buffered > MAX_BUFFERED_BYTES {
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

impl<F: Encode<T>, T> Writer<T> for SegmentWriter<F, T> {
    /// Adds a batch of records. The batch's `columns` hold each record's window, and control
    /// messages such as watermarks.
    fn write(&mut self, Batch { values, columns }: Batch<T>) -> Result<()> {
        for (_, message) in &columns.control_messages {
            if let ControlMessage::Watermark(watermark) = *message {
                self.watermark = watermark;
            }
        }
        let by_window = self.policy.is_some_and(|policy| policy.by_window);
        if !by_window && self.fields.is_empty() {
            return if values.is_empty() {
                Ok(())
            } else {
                self.add(&Partition::default(), &values)
            };
        }
        let mut partitions = BTreeMap::<Partition, Vec<T>>::new();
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
        for (partition, values) in &partitions {
            self.add(partition, values)?;
        }
        Ok(())
    }

    /// Hands the segments to a checkpoint. `snapshot.keep` stores a segment as writer state, and
    /// `snapshot.commit` stores it as a committable.
    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.flush_all()?;
        self.last_checkpoint = Some(snapshot.now);
        for (partition, mut open) in std::mem::take(&mut self.open_segments) {
            let opened_at = *open.opened_at.get_or_insert(snapshot.now);
            let is_due = |policy: RollingPolicy| {
                // The barrier asks for all files to be closed, as when the job stops or ends.
                snapshot.barrier.closes
                    || policy == RollingPolicy::default()
                    || policy
                        .max_age
                        .is_some_and(|age| opened_at + age <= snapshot.now)
                    || (policy.by_window
                        && partition
                            .window
                            .is_none_or(|window| window.end <= self.watermark))
            };
            if self.policy.is_some_and(is_due) {
                self.close(open)?;
            } else {
                snapshot.keep(&Segment {
                    checkpoint: snapshot.barrier.id,
                    ..open.segment.clone()
                })?;
                self.open_segments.insert(partition, open);
            }
        }
        if self.policy.is_none() {
            for segment in &self.closed {
                snapshot.keep(segment)?;
            }
            return Ok(());
        }
        for mut segment in self.closed.drain(..) {
            // A format such as Parquet cannot be appended to, so the rows are converted to it
            // (packed) only now.
            if let Some(packer) = self.format.packer()? {
                let disk = self.staging.disk(&self.attempt.disk)?;
                let unpacked = self.staging.path(segment.id);
                let segments = std::slice::from_ref(&segment);
                segment.id = self
                    .staging
                    .join(&self.attempt, &[], segments, Some(packer))?;
                // The previous checkpoint may need the unpacked rows until this checkpoint is
                // durable, which is when `then` runs its callback.
                snapshot.then(move || Ok(disk.remove(&unpacked)?));
            }
            if segment.checkpoint == 0 {
                segment.checkpoint = snapshot.barrier.id;
            }
            snapshot.commit(&segment)?;
        }
        Ok(())
    }

    /// Takes over the segments that the restored checkpoint kept as writer state, and treats them
    /// as closed. The earlier attempt may have written past the recorded length, so only the
    /// recorded bytes are ever copied.
    fn inherit(&mut self, items: &[Encoded]) -> Result<()> {
        let segments = Encoded::decode_all::<Segment>(items)?;
        let names = if segments.is_empty() {
            Vec::new()
        } else {
            names_under(
                &*self.staging.disk(&self.attempt.disk)?,
                &self.staging.folder,
            )
            .map_err(|error| self.staging.failed(error))?
        };
        let published = parts_among(&names);
        for segment in segments {
            if self.policy.is_none() && segment.content.is_none() {
                // The final join copies the recorded bytes, so the segment need not be copied now.
                self.closed.push(segment);
                continue;
            }
            // After a rollback to an older checkpoint, the rows may be in a part file already.
            let origin = segment.origin;
            if self.policy.is_some() && published.contains(&(origin.token, origin.serial)) {
                continue;
            }
            let segments = std::slice::from_ref(&segment);
            let id = self.staging.join(&self.attempt, &[], segments, None)?;
            self.closed.push(Segment {
                id,
                folder: self.staging.folder.display().to_string(),
                content: None,
                ..segment
            });
        }
        Ok(())
    }
}
