//! A sink that writes a folder of part files. Each part file appears whole when a checkpoint covers
//! it.
//!
//! Workers write rows to hidden files, called *segments*. A closed segment is a *committable*: it
//! is renamed to a part file once its checkpoint is durable. An *attempt* is one run of the job,
//! from a start or a restore, and has a random *token*. An *epoch* is what the sink's writers gave
//! to one checkpoint: its `receipts` are the committables, and its `items` are the open segments.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded};
use panewise_sdk::sink::{Delivery, Epoch, OutputFiles, Publish, Sink, SinkInfo, Writer};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};

use super::fields::PartitionFields;
use super::writer::{RollingPolicy, SegmentWriter};
use super::{Segment, SegmentId, Staging, names_under};
use crate::files::compression::Compression;
use crate::files::format::Encode;
use crate::files::stored::{is_remote, remote};
use crate::files::{Files, is_standard};

/// A sink that writes a folder of part files. [`Files::parts`] creates it. Readers never see an
/// incomplete file, or a row twice.
///
/// Each worker writes its own part files, each with the format's header. By default, every
/// checkpoint publishes them all. With `by_window`, `max_bytes` or `max_age`, a part file stays
/// hidden until a checkpoint at which one of those rules closes it, or until the job stops or ends.
/// Files whose names start with a dot are unfinished.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let counts = Pipeline::new().create([("red", 3)]);
/// let parts = Csv::new("counts").header(["team", "count"]).parts();
/// counts.write(parts.max_bytes(64 << 20).max_age(mins(5)).gzip());
/// ```
#[derive(Debug)]
#[must_use = "pass it to `write`"]
pub struct Parts<F, T> {
    format: F,
    staging: Staging,
    compression: Compression,
    policy: RollingPolicy,
    fields: PartitionFields<T>,
}

impl<F, T> Files<F, T> {
    /// Treats the path as a folder, and writes [part files](Parts) into it while the job runs. The
    /// folder is created if it is missing, and must belong to this sink alone.
    pub fn parts(self) -> Parts<F, T> {
        let staging = Staging {
            output: self.path.clone(),
            folder: self.path,
            prefix: ".part-".into(),
            serials: Default::default(),
        };
        Parts {
            format: self.format,
            staging,
            compression: Compression::None,
            policy: RollingPolicy::default(),
            fields: PartitionFields::new(),
        }
    }
}

impl<F, T> Parts<F, T> {
    /// Gives each window its own part files, whose names start with the window's bounds. The files
    /// close once the watermark has passed the window, so late panes go into further files. The
    /// files of the global window close at the next checkpoint.
    pub fn by_window(self) -> Self {
        Self {
            policy: RollingPolicy {
                by_window: true,
                ..self.policy
            },
            ..self
        }
    }

    /// Puts each record into a part file in the folder `field=value`, which query engines read as a
    /// column. Each further call adds a level of folders. Punctuation in a value is escaped as in a
    /// URL.
    pub fn folder_by<V: ToString>(
        mut self,
        field: &str,
        value: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Self {
        self.fields
            .push(field, move |record| value(record).to_string());
        self
    }

    /// Closes a part file before the record that would take it over this size, measured before
    /// compression.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self {
            policy: RollingPolicy {
                max_bytes: Some(bytes),
                ..self.policy
            },
            ..self
        }
    }

    /// Closes a part file at the first checkpoint at which the file is this old by the wall clock.
    pub fn max_age(self, age: Duration) -> Self {
        Self {
            policy: RollingPolicy {
                max_age: Some(age),
                ..self.policy
            },
            ..self
        }
    }

    /// Compresses the part files, whose names then end in `.gz`.
    pub fn gzip(self) -> Self {
        Self {
            compression: Compression::Gzip,
            ..self
        }
    }

    /// Compresses the part files, whose names then end in `.zst`.
    pub fn zstd(self) -> Self {
        Self {
            compression: Compression::Zstd,
            ..self
        }
    }
}

/// The numbers in the name of a part file.
struct PartName {
    checkpoint: u64,
    token: u32,
    serial: u64,
}

/// Parses the name of a published part file.
fn parse(name: &str) -> Option<PartName> {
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
    parse(name).is_some()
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
/// files of one window hold each key's records in the order in which they were written.
fn part_path(segment: &Segment) -> String {
    let Segment {
        origin,
        checkpoint,
        window,
        within,
        extension,
        ..
    } = segment;
    let SegmentId { token, serial, .. } = origin;
    let compact = |time: Timestamp| time.to_string().replace(['-', ':'], "");
    let window = window.map(|window| format!("{}-{}-", compact(window.start), compact(window.end)));
    format!(
        "{within}{}part-{checkpoint:08}-{token:08x}-{serial:08}.{extension}",
        window.unwrap_or_default()
    )
}

impl<F, T> Parts<F, T> {
    /// Returns the names of all files in the sink's folder and its partition folders.
    fn names(&self, disk: &dyn Disk) -> Result<Vec<String>> {
        names_under(disk, &self.staging.folder).map_err(|error| self.staging.failed(error))
    }

    /// Fails unless each segment exists, either as a hidden file or as a part file. After a
    /// rollback to an older checkpoint, the part file may be longer than the segment.
    fn check_present(&self, disk: &dyn Disk, segments: &[Segment]) -> Result<()> {
        if segments.is_empty() {
            return Ok(());
        }
        let names = self.names(disk)?;
        let published = parts_among(&names);
        let folder = &self.staging.folder;
        let paths: HashSet<_> = names.iter().map(|name| folder.join(name)).collect();
        for segment in segments {
            let is_published = published.contains(&(segment.origin.token, segment.origin.serial));
            if !is_published && !paths.contains(&self.staging.path(segment.id)) {
                return Err(self.staging.missing(segment));
            }
        }
        Ok(())
    }
}

impl<F: Encode<T>, T: Element> Publish for Parts<F, T> {
    /// Returns the number of the latest checkpoint that has a part file, or 0 if there is none.
    fn published(&self, disk: &dyn Disk) -> Result<u64> {
        let remote = remote(&self.staging.folder)?;
        Ok(self
            .names(remote.as_deref().map_or(disk, |remote| remote))?
            .iter()
            .filter_map(|name| parse(name))
            .map(|part| part.checkpoint)
            .max()
            .unwrap_or(0))
    }

    fn latest_staging_attempt(&self, disk: &dyn Disk) -> Result<u64> {
        self.staging.latest_attempt(disk)
    }

    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        if is_standard(&self.staging.folder) {
            return Err(
                Error::refused("invalid", "standard output cannot hold part files")
                    .help("name a folder, or leave out `parts()`"),
            );
        }
        let created = self
            .staging
            .disk(&epoch.attempt.disk)?
            .create_folder(&self.staging.folder);
        created.map_err(|error| self.staging.failed(error))?;
        self.staging
            .check_writable(&self.format, self.compression, epoch.attempt)
    }

    /// Checks that the open segments exist. A committable's hidden file disappears only by being
    /// published, and a consumer may then have moved or deleted the part file. So a missing
    /// committable is an error only if the sink now has another folder than the one that the
    /// segment was written in.
    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.check_schema(&self.format, epoch)?;
        let mut needed = Encoded::decode_all::<Segment>(epoch.receipts)?;
        needed.retain(|segment| segment.folder != self.staging.folder.display().to_string());
        self.check_present(
            &*self.staging.disk(&epoch.attempt.disk)?,
            &[needed, Encoded::decode_all(epoch.items)?].concat(),
        )
    }

    /// Reports a folder that has been removed. Consumers may move or delete every part file, but
    /// they have no reason to remove the folder.
    fn vanished(&self, epoch: &Epoch<'_>, taken_at: Timestamp) -> Option<String> {
        let folder = &self.staging.folder;
        if is_remote(folder) || !epoch.attempt.disk.is_created_after(folder, taken_at) {
            return None;
        }
        let is_empty = parts_among(&self.names(&*epoch.attempt.disk).ok()?).is_empty();
        is_empty.then(|| {
            format!(
                "the folder {}, to which the job has committed output, has been removed since",
                folder.display()
            )
        })
    }

    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.seal(epoch)
    }

    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        if epoch.receipts.is_empty() {
            return Ok(());
        }
        let disk = self.staging.disk(&epoch.attempt.disk)?;
        let folder = &self.staging.folder;
        let failed = |error| self.staging.failed(error);
        let segments = Encoded::decode_all::<Segment>(epoch.receipts)?;
        let partition_folders: BTreeSet<_> = segments
            .iter()
            .filter(|segment| !segment.within.is_empty())
            .map(|segment| folder.join(&segment.within))
            .collect();
        for partition in &partition_folders {
            disk.create_folder(partition).map_err(failed)?;
        }
        let mut gone = Vec::new();
        for segment in segments {
            let hidden = self.staging.path(segment.id);
            match disk.rename(&hidden, &folder.join(part_path(&segment))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => gone.push(segment),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    disk.remove(&hidden).map_err(failed)?;
                }
                renamed => renamed.map_err(failed)?,
            }
        }
        // An earlier attempt may have published its files already. This attempt commits each of its
        // own files only once, so those must not be missing.
        gone.retain(|segment| {
            segment.id.attempt == epoch.attempt.number && segment.id.token == epoch.attempt.token
        });
        self.check_present(&*disk, &gone)?;
        for changed in partition_folders.iter().chain([folder]) {
            disk.sync_folder(changed).map_err(failed)?;
        }
        Ok(())
    }

    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.sweep(epoch)
    }
}

impl<F: Encode<T>, T: Element> Sink<T> for Parts<F, T> {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        let folder = &self.staging.folder;
        let folder = if is_remote(folder) {
            Some(folder.clone())
        } else {
            std::path::absolute(folder).ok()
        };
        info.target = folder.map(|folder| folder.components().as_path().display().to_string());
        info.files = Some(OutputFiles {
            path: self.staging.folder.clone(),
            is_folder: true,
        });
        // The output becomes visible as each checkpoint is committed.
        info.delivery = Delivery::Staged;
        info
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(SegmentWriter::new(
            &self.format,
            &self.staging,
            self.compression,
            Some(self.policy),
            self.fields.clone(),
            attempt,
        )))
    }
}
