//! A folder of part files, each of which appears whole when a checkpoint covers it.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded};
use panewise_sdk::sink::{Delivery, Epoch, OutputFiles, Publish, Sink, SinkInfo, Writer};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};

use super::fields::Fields;
use super::writer::{Rules, SegmentWriter};
use super::{Id, Segment, Staging, names_under};
use crate::files::compression::Compression;
use crate::files::format::Encode;
use crate::files::stored::{is_remote, remote};
use crate::files::{Files, is_standard};

/// A folder of part files, which [`Files::parts`] makes. Readers never see a part of a file, or a row twice.
///
/// Each worker writes parts of its own, each with the format's header. By default every checkpoint
/// publishes them all. With one of the rules below, a part stays hidden until a checkpoint at which a rule
/// closes it, or until the job stops or ends. Names that start with a dot are not finished.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let counts = Pipeline::new().create([("red", 3)]);
/// counts.write(Csv::new("counts").header(["team", "count"]).parts().max_bytes(64 << 20).max_age(mins(5)).gzip());
/// ```
#[derive(Debug)]
#[must_use = "pass it to `write`"]
pub struct Parts<F, T> {
    format: F,
    staging: Staging,
    compression: Compression,
    rules: Rules,
    fields: Fields<T>,
}

impl<F, T> Files<F, T> {
    /// Takes the path for a folder, and writes [`Parts`] into it as the job goes on. The folder is made if it
    /// is missing, and belongs to this sink alone.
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
            rules: Rules::default(),
            fields: Fields(Vec::new()),
        }
    }
}

impl<F, T> Parts<F, T> {
    /// Gives each window parts of its own, whose names start with its bounds. They close once the watermark has
    /// passed the window, so late panes go into further ones. Those of the global window close at once.
    pub fn by_window(self) -> Self {
        Self {
            rules: Rules {
                by_window: true,
                ..self.rules
            },
            ..self
        }
    }

    /// Puts each record's part in the folder `field=value`, which query engines read as a column. Each further call adds a
    /// level. Punctuation in a value is escaped as in a URL.
    pub fn folder_by<V: ToString>(
        mut self,
        field: &str,
        value: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Self {
        self.fields.0.push((
            field.into(),
            Arc::new(move |record| value(record).to_string()),
        ));
        self
    }

    /// Closes a part before the record that would take it over this size, measured before compression.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self {
            rules: Rules {
                max_bytes: Some(bytes),
                ..self.rules
            },
            ..self
        }
    }

    /// Closes a part at the first checkpoint at which it is this old by the wall clock.
    pub fn max_age(self, age: Duration) -> Self {
        Self {
            rules: Rules {
                max_age: Some(age),
                ..self.rules
            },
            ..self
        }
    }

    /// Compresses the parts, whose names then end in `.gz`.
    pub fn gzip(self) -> Self {
        Self {
            compression: Compression::Gzip,
            ..self
        }
    }

    /// Compresses the parts, whose names then end in `.zst`.
    pub fn zstd(self) -> Self {
        Self {
            compression: Compression::Zstd,
            ..self
        }
    }
}

/// The checkpoint, the token and the serial number in the name of a part.
fn parse(name: &str) -> Option<(u64, u32, u64)> {
    let mut fields = name
        .rsplit_once("part-")
        .filter(|_| !name.starts_with('.'))?
        .1
        .split(['-', '.']);
    Some((
        fields.next()?.parse().ok()?,
        u32::from_str_radix(fields.next()?, 16).ok()?,
        fields.next()?.parse().ok()?,
    ))
}

/// Whether a file has the name of a part, of any job.
pub(in crate::files) fn is_part(name: &str) -> bool {
    parse(name).is_some()
}

/// The token and the serial number of each part.
pub(super) fn parts_among(names: &[String]) -> HashSet<(u32, u64)> {
    names
        .iter()
        .filter_map(|name| parse(name))
        .map(|(_, token, serial)| (token, serial))
        .collect()
}

/// In order of name, the parts of one window hold each key's records in the order of their writing.
fn name(
    Segment {
        origin: Id { token, serial, .. },
        checkpoint,
        window,
        within,
        extension,
        ..
    }: &Segment,
) -> String {
    let plain = |time: Timestamp| time.to_string().replace(['-', ':'], "");
    let window = window.map(|window| format!("{}-{}-", plain(window.start), plain(window.end)));
    format!(
        "{within}{}part-{checkpoint:08}-{token:08x}-{serial:08}.{extension}",
        window.unwrap_or_default()
    )
}

impl<F, T> Parts<F, T> {
    fn names(&self, disk: &dyn Disk) -> Result<Vec<String>> {
        names_under(disk, &self.staging.folder).map_err(|error| self.staging.failed(error))
    }

    /// Makes sure that each segment is there, hidden or as a part. After a rollback, that part may be longer.
    fn find(&self, disk: &dyn Disk, segments: &[Segment]) -> Result<()> {
        let names = if segments.is_empty() {
            Vec::new()
        } else {
            self.names(disk)?
        };
        let (parts, paths) = (
            parts_among(&names),
            HashSet::<_>::from_iter(names.iter().map(|name| self.staging.folder.join(name))),
        );
        let is_missing = |&&Segment { id, origin, .. }: &&Segment| {
            !parts.contains(&(origin.token, origin.serial))
                && !paths.contains(&self.staging.path(id))
        };
        segments
            .iter()
            .find(is_missing)
            .map_or(Ok(()), |segment| Err(self.staging.missing(segment)))
    }
}

impl<F: Encode<T>, T: Element> Publish for Parts<F, T> {
    fn published(&self, disk: &dyn Disk) -> Result<u64> {
        let remote = remote(&self.staging.folder)?;
        Ok(self
            .names(remote.as_deref().map_or(disk, |remote| remote))?
            .iter()
            .filter_map(|name| parse(name))
            .map(|(checkpoint, ..)| checkpoint)
            .max()
            .unwrap_or(0))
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
            .try_out(&self.format, self.compression, epoch.attempt)
    }

    /// A file of a receipt goes only by being published, and a reader may then have taken it. So that is no fault, as long as
    /// this is the folder that it was in.
    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.check_schema(&self.format, epoch)?;
        let mut needed = Encoded::decode_all::<Segment>(epoch.receipts)?;
        needed.retain(|segment| segment.folder != self.staging.folder.display().to_string());
        self.find(
            &*self.staging.disk(&epoch.attempt.disk)?,
            &[needed, Encoded::decode_all(epoch.items)?].concat(),
        )
    }

    /// Readers may take every part, but they have no reason to remove the folder.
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
        let (disk, mut gone) = (&self.staging.disk(&epoch.attempt.disk)?, Vec::new());
        let segments = Encoded::decode_all::<Segment>(epoch.receipts)?;
        let inner = segments.iter().filter(|segment| !segment.within.is_empty());
        let inner =
            BTreeSet::from_iter(inner.map(|segment| self.staging.folder.join(&segment.within)));
        inner
            .iter()
            .try_for_each(|folder| disk.create_folder(folder))
            .map_err(|error| self.staging.failed(error))?;
        for segment in segments {
            let hidden = self.staging.path(segment.id);
            match disk.rename(&hidden, &self.staging.folder.join(name(&segment))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => gone.push(segment),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => disk
                    .remove(&hidden)
                    .map_err(|error| self.staging.failed(error))?,
                renamed => renamed.map_err(|error| self.staging.failed(error))?,
            }
        }
        // An attempt commits its own files once, so nobody should have taken those.
        gone.retain(|segment| {
            (segment.id.attempt, segment.id.token) == (epoch.attempt.number, epoch.attempt.token)
        });
        self.find(&**disk, &gone)?;
        let mut folders = inner.iter().chain([&self.staging.folder]);
        folders
            .try_for_each(|folder| disk.sync_folder(folder))
            .map_err(|error| self.staging.failed(error))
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
        info.delivery = Delivery::Staged;
        info
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        Ok(Box::new(SegmentWriter::new(
            &self.format,
            &self.staging,
            self.compression,
            Some(self.rules),
            self.fields.clone(),
            attempt,
        )))
    }
}
