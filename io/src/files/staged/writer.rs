//! One worker's segments: fills them, and closes them by size, age or window.

use std::collections::BTreeMap;
use std::time::Duration;

use panewise_sdk::Result;
use panewise_sdk::batch::{Batch, ControlMessage};
use panewise_sdk::checkpoint::{Attempt, Encoded, Snapshot};
use panewise_sdk::sink::Writer;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

use super::fields::Fields;
use super::parts::parts_among;
use super::{Segment, Staging, names_under};
use crate::files::compression::Compression;
use crate::files::format::{Encode, encode_or_reject};
use crate::rejects::Rejects;

/// How many bytes wait in memory, over all of a writer's segments. No file stays open, so there can be many.
const BUFFERED: usize = 1 << 20;

/// When a segment becomes a part. With no rule, that is at every checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Rules {
    pub(super) by_window: bool,
    pub(super) max_bytes: Option<u64>,
    pub(super) max_age: Option<Duration>,
}

/// The window and the folders that a segment's records share.
type Place = (Option<Interval>, String);

struct Filling {
    segment: Segment,
    buffer: Vec<u8>,
    /// Its bytes before compression, with those in the buffer.
    size: u64,
    /// The checkpoint before its first record, or else the one after.
    born: Option<Timestamp>,
}

pub(super) struct SegmentWriter<F, T> {
    format: F,
    staging: Staging,
    compression: Compression,
    /// `None` if the segments are never parts, and are joined when the job ends.
    rules: Option<Rules>,
    attempt: Attempt,
    filling: BTreeMap<Place, Filling>,
    buffered: usize,
    /// Those that take no more records, and have not been given up for commit.
    full: Vec<Segment>,
    watermark: Timestamp,
    last_checkpoint: Option<Timestamp>,
    fields: Fields<T>,
    rejects: Rejects,
}

impl<F: Encode<T>, T> SegmentWriter<F, T> {
    pub(super) fn new(
        format: &F,
        staging: &Staging,
        compression: Compression,
        rules: Option<Rules>,
        fields: Fields<T>,
        attempt: &Attempt,
    ) -> Self {
        Self {
            format: format.clone(),
            staging: staging.clone(),
            compression,
            rules,
            attempt: attempt.clone(),
            filling: BTreeMap::new(),
            buffered: 0,
            full: Vec::new(),
            watermark: Timestamp::MIN,
            last_checkpoint: None,
            fields,
            rejects: Rejects::new(attempt),
        }
    }

    fn begin(&self, (window, within): Place) -> Result<Filling> {
        let (header, id) = (self.format.header()?, self.staging.new_id(&self.attempt));
        let (buffer, header) = if self.rules.is_some() {
            (header, Vec::new())
        } else {
            (Vec::new(), header)
        };
        let header = String::from_utf8_lossy(&header).into();
        let (extension, folder) = (
            self.compression.name(F::EXTENSION),
            self.staging.folder.display().to_string(),
        );
        let segment = Segment {
            id,
            origin: id,
            length: 0,
            crc: 0,
            checkpoint: 0,
            window,
            within,
            extension,
            schema: self.format.schema()?,
            header,
            folder,
            content: None,
        };
        Ok(Filling {
            segment,
            size: buffer.len() as u64,
            buffer,
            born: self.last_checkpoint,
        })
    }

    /// Adds records of one place. A part exceeds its size only if one record does.
    fn add(&mut self, place: &Place, records: &[T]) -> Result<()> {
        let mut bytes = Vec::new();
        let rejected = encode_or_reject(
            &self.format,
            records,
            &mut bytes,
            &self.staging.output,
            &mut self.rejects,
        )?;
        if !rejected.is_empty() {
            let mut start = 0;
            for end in rejected.into_iter().chain([records.len()]) {
                if start < end {
                    self.add(place, &records[start..end])?;
                }
                start = end + 1;
            }
            return Ok(());
        }
        let (mut filling, is_new) = match self.filling.remove(place) {
            Some(filling) => (filling, false),
            None => (self.begin(place.clone())?, true),
        };
        let limit = self
            .rules
            .and_then(|rules| rules.max_bytes)
            .unwrap_or(u64::MAX);
        if filling.size + bytes.len() as u64 > limit && !(is_new && records.len() == 1) {
            if records.len() == 1 {
                self.close(filling)?;
                return self.add(place, records);
            }
            self.filling
                .extend((!is_new).then(|| (place.clone(), filling)));
            return records
                .chunks(records.len().div_ceil(2))
                .try_for_each(|half| self.add(place, half));
        }
        (filling.size, self.buffered) = (
            filling.size + bytes.len() as u64,
            self.buffered + bytes.len(),
        );
        filling.buffer.append(&mut bytes);
        self.filling.insert(place.clone(), filling);
        if self.buffered > BUFFERED {
            self.flush_all()
        } else {
            Ok(())
        }
    }

    /// A compressed segment is a row of whole archives, so it can be cut wherever it has been flushed.
    fn flush(
        &self,
        Filling {
            segment, buffer, ..
        }: &mut Filling,
    ) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let (disk, path) = (
            self.staging.disk(&self.attempt.disk)?,
            self.staging.path(segment.id),
        );
        let written = self
            .compression
            .compress(std::mem::take(buffer))
            .and_then(|bytes| {
                let mut crc = crc32fast::Hasher::new_with_initial(segment.crc);
                crc.update(&bytes);
                (segment.length, segment.crc) =
                    (segment.length + bytes.len() as u64, crc.finalize());
                if segment.length == bytes.len() as u64 {
                    disk.create(&path, &bytes)
                } else {
                    disk.append(&path, &bytes)
                }
            });
        written.map_err(|error| self.staging.failed(error))
    }

    fn flush_all(&mut self) -> Result<()> {
        let mut filling = std::mem::take(&mut self.filling);
        filling
            .values_mut()
            .try_for_each(|filling| self.flush(filling))?;
        (self.filling, self.buffered) = (filling, 0);
        Ok(())
    }

    fn close(&mut self, mut filling: Filling) -> Result<()> {
        self.flush(&mut filling)?;
        self.full.push(filling.segment);
        Ok(())
    }
}

impl<F: Encode<T>, T> Writer<T> for SegmentWriter<F, T> {
    fn write(&mut self, Batch { values, columns }: Batch<T>) -> Result<()> {
        for (_, mark) in &columns.control_messages {
            if let ControlMessage::Watermark(watermark) = *mark {
                self.watermark = watermark;
            }
        }
        let by_window = self.rules.is_some_and(|rules| rules.by_window);
        if !by_window && self.fields.0.is_empty() {
            return if values.is_empty() {
                Ok(())
            } else {
                self.add(&Place::default(), &values)
            };
        }
        let mut places = BTreeMap::<Place, Vec<T>>::new();
        for (row, value) in values.into_iter().enumerate() {
            let window = columns
                .windows
                .get(row)
                .copied()
                .filter(|&window| by_window && window != Interval::GLOBAL);
            places
                .entry((window, self.fields.folders(&value)?))
                .or_default()
                .push(value);
        }
        places
            .iter()
            .try_for_each(|(place, values)| self.add(place, values))
    }

    fn stage(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.flush_all()?;
        self.last_checkpoint = Some(snapshot.now);
        for (place, mut filling) in std::mem::take(&mut self.filling) {
            let born = *filling.born.get_or_insert(snapshot.now);
            let is_due = |rules: Rules| {
                snapshot.barrier.closes
                    || rules == Rules::default()
                    || rules.max_age.is_some_and(|age| born + age <= snapshot.now)
                    || (rules.by_window
                        && place.0.is_none_or(|window| window.end <= self.watermark))
            };
            if self.rules.is_some_and(is_due) {
                self.close(filling)?;
            } else {
                snapshot.keep(&Segment {
                    checkpoint: snapshot.barrier.id,
                    ..filling.segment.clone()
                })?;
                self.filling.insert(place, filling);
            }
        }
        if self.rules.is_none() {
            return self
                .full
                .iter()
                .try_for_each(|segment| snapshot.keep(segment));
        }
        self.full.drain(..).try_for_each(|mut segment| {
            if let packer @ Some(_) = self.format.packer()? {
                // The last checkpoint may need the rows as they are, until this one is durable.
                let (disk, staged) = (
                    self.staging.disk(&self.attempt.disk)?,
                    self.staging.path(segment.id),
                );
                segment.id = self.staging.join(
                    &self.attempt,
                    &[],
                    std::slice::from_ref(&segment),
                    packer,
                )?;
                snapshot.then(move || Ok(disk.remove(&staged)?));
            }
            let checkpoint = if segment.checkpoint == 0 {
                snapshot.barrier.id
            } else {
                segment.checkpoint
            };
            snapshot.commit(&Segment {
                checkpoint,
                ..segment
            })
        })
    }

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
            if self.rules.is_none() && segment.content.is_none() {
                self.full.push(segment);
            // After a rollback, its rows may be in a part already.
            } else if self.rules.is_none()
                || !published.contains(&(segment.origin.token, segment.origin.serial))
            {
                let id =
                    self.staging
                        .join(&self.attempt, &[], std::slice::from_ref(&segment), None)?;
                self.full.push(Segment {
                    id,
                    folder: self.staging.folder.display().to_string(),
                    content: None,
                    ..segment
                });
            }
        }
        Ok(())
    }
}
