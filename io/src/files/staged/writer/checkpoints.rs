//! Hands a writer's segments (hidden files) to checkpoints, and takes them back after a restore.
//!
//! A closed segment becomes a *committable*, which is published once its checkpoint is durable. Any
//! other segment is stored as writer state. An *attempt* is one run of the job, from a start or a
//! restore.
//!
//! A published segment is a *part file* in the output folder. A writer without a rolling `policy`
//! publishes no part files: its segments are joined into a single output file when the job ends.
//!
//! With `per_window`, each window gets exactly one file, which is closed when the window expires.
//! The policy's `window_lateness` is set only in that mode, and is the windows' allowed lateness.

use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::checkpoint::{Encoded, Guarantee, Snapshot};

use super::{OpenSegment, Partition, SegmentWriter};
use crate::files::format::Encode;
use crate::files::staged::names::parts_among;
use crate::files::staged::names_under;
use crate::files::staged::segment::{ClosedWindows, Segment, segments_among};

impl<F: Encode<T>, T, E> SegmentWriter<F, T, E> {
    /// Returns whether closed segments stay writer state until the job's final checkpoint, so that
    /// a job with bounded input publishes nothing until it has succeeded. Without checkpoints,
    /// nothing is committed before the end anyway.
    fn waits_for_job(&self) -> bool {
        let attempt = &self.attempt;
        // The sink's option `as_one_result` sets `waits_for_batch`. `is_batch` says that all
        // sources are bounded, and `is_durable` that the job stores checkpoints.
        self.policy.is_some_and(|policy| policy.waits_for_batch)
            && attempt.is_batch
            && attempt.is_durable
            && attempt.guarantee == Guarantee::ExactlyOnce
    }

    /// Returns whether a checkpoint closes a segment.
    fn is_due(&self, open: &OpenSegment, snapshot: &Snapshot) -> bool {
        let Some(policy) = self.policy else {
            return false;
        };
        // At the end of the input (`is_finished`), every segment closes. If the output waits for
        // the job to succeed, no checkpoint closes a segment before that.
        if self.is_finished || self.waits_for_job() {
            return self.is_finished;
        }
        let has_passed = |lateness: Duration| {
            let window = open.segment.window;
            window.is_none_or(|window| window.end + lateness <= self.watermark)
        };
        if let Some(lateness) = policy.window_lateness {
            return has_passed(lateness);
        }
        let has_rule = policy.by_window || policy.max_bytes.is_some() || policy.max_age.is_some();
        let age = policy.max_age.zip(open.opened_at);
        // `barrier.closes` asks for all files to be closed, as for a stop or a savepoint.
        snapshot.barrier.closes
            || !has_rule
            || age.is_some_and(|(age, opened_at)| opened_at + age <= snapshot.now)
            || (policy.by_window && has_passed(Duration::ZERO))
    }

    /// Converts a closed segment to its final file format, and sets the checkpoint number that its
    /// part file's name will contain.
    fn complete(&self, mut segment: Segment, snapshot: &mut Snapshot) -> Result<Segment> {
        // `is_complete` marks a segment that an earlier call has converted, and that has stayed
        // writer state since.
        if segment.is_complete {
            return Ok(segment);
        }
        // A format such as Parquet cannot be appended to, so the rows are converted to it (packed)
        // only now.
        if let Some(packer) = self.format.packer()? {
            let disk = self.staging.disk(&self.attempt.disk)?;
            let unpacked = self.staging.path(segment.id);
            segment = self.staging.copy(&self.attempt, segment, Some(packer))?;
            // The previous checkpoint may need the unpacked rows until this checkpoint is durable,
            // which is when `then` runs its callback.
            snapshot.then(move || Ok(disk.remove(&unpacked)?));
        }
        if segment.checkpoint == 0 {
            segment.checkpoint = snapshot.barrier.id;
        }
        segment.is_complete = self.waits_for_job();
        Ok(segment)
    }

    /// Hands the segments to a checkpoint. `snapshot.keep` stores a segment as writer state, and
    /// `snapshot.commit` stores it as a committable.
    pub(super) fn hand_over(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.flush_all()?;
        self.last_checkpoint = Some(snapshot.now);
        for (partition, mut open) in std::mem::take(&mut self.open_segments) {
            open.opened_at.get_or_insert(snapshot.now);
            if self.is_due(&open, snapshot) {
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
        // `closed_at` is the watermark at which the expired windows were last closed. With
        // `per_window` it is stored too, so that a restored writer knows which windows have had
        // their file.
        if !self.waits_for_job() {
            self.closed_at = self.watermark;
        }
        if self.window_lateness().is_some() && self.attempt.is_durable {
            snapshot.keep(&ClosedWindows {
                closed_at: self.closed_at,
            })?;
        }
        for segment in std::mem::take(&mut self.closed) {
            let segment = self.complete(segment, snapshot)?;
            if self.waits_for_job() {
                snapshot.keep(&segment)?;
                self.closed.push(segment);
            } else {
                snapshot.commit(&segment)?;
            }
        }
        Ok(())
    }

    /// Takes over the segments that the restored checkpoint kept as writer state, and treats them
    /// as closed, except that with `per_window` the segment of a window that has not expired is
    /// reopened. The earlier attempt may have written past the length that the checkpoint recorded,
    /// so only the bytes up to that length are ever copied.
    pub(super) fn take_over(&mut self, items: &[Encoded]) -> Result<()> {
        let segments = segments_among(items)?;
        if let Some(ClosedWindows { closed_at }) = items.iter().find_map(|item| item.decode().ok())
        {
            self.closed_at = closed_at;
            self.watermark = closed_at;
        }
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
            // `content` is set if the segment's bytes are inline, as in a savepoint.
            if self.policy.is_none() && segment.content.is_none() {
                // The recorded bytes are copied into the single output file when the job ends, so
                // the segment need not be copied now.
                self.closed.push(segment);
                continue;
            }
            // After a restore from a checkpoint older than the latest, the rows may be in a part
            // file already. That file's name would contain the random `token` and the serial number
            // of `origin`, the first hidden file that held the rows.
            let origin = segment.origin;
            if self.policy.is_some() && published.contains(&(origin.token, origin.serial)) {
                continue;
            }
            if segment.is_complete && segment.content.is_none() {
                // No attempt writes to this file any more.
                self.closed.push(segment);
                continue;
            }
            let segment = self.staging.copy(&self.attempt, segment, None)?;
            // Only a segment that is to become its window's only file has a `window_file_header`.
            let is_window_file = segment.window_file_header.is_some();
            if !is_window_file || segment.is_complete || self.window_lateness().is_none() {
                self.closed.push(segment);
                continue;
            }
            let partition = Partition {
                window: segment.window,
                folders: segment.within.clone(),
            };
            let open = OpenSegment {
                size: segment.length,
                segment,
                buffer: Vec::new(),
                opened_at: None,
                // The columns may have changed since the earlier attempt, so the header is checked
                // before the next record is added.
                has_older_header: true,
            };
            self.open_segments.insert(partition, open);
        }
        Ok(())
    }
}
