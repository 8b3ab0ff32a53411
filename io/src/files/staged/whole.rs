//! A single output file in a job with checkpoints. Its segments outlive crashes, and are joined at the end.
//!
//! Rows that are [appended](Whole::append) between checkpoints are in no manifest. Each such group is a hidden file that holds
//! its own description, and is found by its name.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded};
use panewise_sdk::sink::{Epoch, Writer};
use panewise_sdk::{Element, Error, Result};

use super::fields::Fields;
use super::writer::SegmentWriter;
use super::{Segment, Staging, names_in};
use crate::files::compression::Compression;
use crate::files::format::Encode;
use crate::files::stored::is_remote;

pub(in crate::files) struct Whole {
    target: PathBuf,
    compression: Compression,
    staging: Staging,
}

impl Whole {
    /// `target` must have a folder and a name.
    pub(in crate::files) fn new(
        target: PathBuf,
        compression: Compression,
        serials: Arc<AtomicU64>,
    ) -> Self {
        let prefix = format!(
            ".{}.part-",
            target.file_name().unwrap_or_default().display()
        );
        let staging = Staging {
            output: target.clone(),
            folder: target.parent().unwrap_or(&target).into(),
            prefix,
            serials,
        };
        Self {
            target,
            compression,
            staging,
        }
    }

    pub(in crate::files) fn writer<T: Element>(
        &self,
        format: &impl Encode<T>,
        attempt: &Attempt,
    ) -> Box<dyn Writer<T>> {
        Box::new(SegmentWriter::new(
            format,
            &self.staging,
            self.compression,
            None,
            Fields(Vec::new()),
            attempt,
        ))
    }

    pub(in crate::files) fn prepare<T>(
        &self,
        format: &impl Encode<T>,
        epoch: &Epoch<'_>,
    ) -> Result<()> {
        if epoch.attempt.restored == 0 {
            self.remove_appended(epoch.attempt)?;
        }
        self.staging
            .try_out(format, self.compression, epoch.attempt)
    }

    fn appended_prefix(&self) -> String {
        format!(
            ".{}.appended-",
            self.target.file_name().unwrap_or_default().display()
        )
    }

    fn appended_files(&self, disk: &dyn Disk) -> Result<Vec<PathBuf>> {
        let (folder, prefix) = (&self.staging.folder, self.appended_prefix());
        let mut names = names_in(disk, folder).map_err(|error| self.staging.failed(error))?;
        names.retain(|name| name.starts_with(&prefix));
        names.sort();
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }

    /// The segments that have been appended, each with its bytes inside it.
    fn appended(&self, attempt: &Attempt) -> Result<Vec<Encoded>> {
        let (disk, mut segments) = (self.staging.disk(&attempt.disk)?, Vec::new());
        for path in self.appended_files(&*disk)? {
            let mut bytes = Vec::new();
            disk.open(&path)
                .and_then(|mut file| file.read_to_end(&mut bytes))
                .map_err(|error| self.staging.failed(error))?;
            segments.append(&mut Encoded(bytes).decode()?);
        }
        Ok(segments)
    }

    fn remove_appended(&self, attempt: &Attempt) -> Result<()> {
        let disk = self.staging.disk(&attempt.disk)?;
        for path in self.appended_files(&*disk)? {
            disk.remove(&path)
                .map_err(|error| self.staging.failed(error))?;
        }
        Ok(())
    }

    /// See [`Publish::append`](panewise_sdk::sink::Publish::append).
    pub(in crate::files) fn append(&self, epoch: &Epoch<'_>) -> Result<()> {
        let Encoded(bytes) = Encoded::new(&self.with_content(epoch)?)?;
        let (disk, id) = (
            self.staging.disk(&epoch.attempt.disk)?,
            self.staging.new_id(epoch.attempt),
        );
        let name = format!(
            "{}{:08}-{:08x}-{:08}",
            self.appended_prefix(),
            id.attempt,
            id.token,
            id.serial
        );
        let path = self.staging.folder.join(name);
        // An object store writes a file whole, and can read back only a file that it has not renamed.
        let unfinished = if is_remote(&path) {
            path.clone()
        } else {
            self.staging.path(id)
        };
        let write = || {
            disk.create(&unfinished, &bytes)?;
            disk.sync(&unfinished)?;
            if unfinished != path {
                disk.rename(&unfinished, &path)?;
            }
            disk.sync_folder(&self.staging.folder)
        };
        write().map_err(|error| self.staging.failed(error))
    }

    pub(in crate::files) fn check<T, F: Encode<T>>(
        &self,
        format: &F,
        epoch: &Epoch<'_>,
    ) -> Result<()> {
        self.staging.check_schema(format, epoch)?;
        let (segments, folder) = (
            Encoded::decode_all::<Segment>(epoch.items)?,
            &self.staging.folder,
        );
        if let Some(Segment { extension, .. }) = segments
            .iter()
            .find(|segment| segment.extension != self.compression.name(F::EXTENSION))
        {
            let cause = format!(
                "the rows that are staged for {} are in another format, {extension}",
                self.target.display()
            );
            return Err(Error::refused("state_mismatch", cause)
                .help("write the same format, or use a new --checkpoint-dir"));
        }
        let names = names_in(&*self.staging.disk(&epoch.attempt.disk)?, folder)
            .map_err(|error| self.staging.failed(error))?;
        let paths = Vec::from_iter(names.iter().map(|name| folder.join(name)));
        let missing = segments.iter().find(|segment| {
            segment.content.is_none() && !paths.contains(&self.staging.path(segment.id))
        });
        missing.map_or(Ok(()), |segment| Err(self.staging.missing(segment)))
    }

    pub(in crate::files) fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        Ok([self.with_content(epoch)?, self.appended(epoch.attempt)?].concat())
    }

    /// The items with their bytes inside them.
    fn with_content(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        let segments =
            Encoded::decode_all::<Segment>(if epoch.is_last { &[] } else { epoch.items })?;
        let detach = |segment: Segment| {
            let mut content = Vec::new();
            self.staging.read(
                &*self.staging.disk(&epoch.attempt.disk)?,
                &segment,
                |bytes| content.write_all(bytes),
            )?;
            Encoded::new(&Segment {
                content: Some(Encoded(content)),
                ..segment
            })
        };
        segments.into_iter().map(detach).collect()
    }

    pub(in crate::files) fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        let segments = Encoded::decode_all::<Segment>(epoch.items)?;
        if segments
            .windows(2)
            .any(|pair| pair[0].header != pair[1].header)
        {
            let cause = format!(
                "the rows that are staged for {} have other columns",
                self.target.display()
            );
            return Err(Error::refused("state_mismatch", cause)
                .help("write the same columns, or use a new --checkpoint-dir"));
        }
        self.staging.seal(epoch)
    }

    pub(in crate::files) fn commit<T>(
        &self,
        format: &impl Encode<T>,
        epoch: &Epoch<'_>,
    ) -> Result<()> {
        if !epoch.is_last {
            return Ok(());
        }
        let segments = Encoded::decode_all::<Segment>(
            &[epoch.items, &self.appended(epoch.attempt)?].concat(),
        )?;
        let disk = &self.staging.disk(&epoch.attempt.disk)?;
        let header = segments.first().map_or_else(
            || format.header(),
            |segment| Ok(segment.header.clone().into()),
        )?;
        let header = self
            .compression
            .compress(header)
            .map_err(|error| self.staging.failed(error))?;
        let joined = self.staging.path(self.staging.join(
            epoch.attempt,
            &header,
            &segments,
            format.packer()?,
        )?);
        let published = disk
            .sync(&joined)
            .and_then(|()| disk.replace(&joined, &self.target))
            .and_then(|()| disk.sync_folder(&self.staging.folder));
        published.map_err(|error| self.staging.failed(error))
    }

    pub(in crate::files) fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        if epoch.is_last {
            self.remove_appended(epoch.attempt)?;
        }
        self.staging.sweep(epoch)
    }
}
