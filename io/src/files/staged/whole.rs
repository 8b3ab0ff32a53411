//! A single output file in a job with checkpoints. Worker threads write rows to hidden files,
//! called *segments*, which outlive crashes and are joined when the job ends. An *epoch* is the
//! data that the sink's writers stored in one checkpoint: its `items` describe the segments, and
//! its `is_last` says that the job finishes with that checkpoint. An *attempt* is one run of the
//! job, from a start or a restore.
//!
//! Rows that are [appended](StagedFile::append) between checkpoints are not listed in any
//! checkpoint. Such rows occur when this file receives another sink's rejects (dead letters), and
//! that sink rejects records during its commit, when the checkpoint has already been written. Each
//! group of such rows is a hidden file that holds both the rows and their `Segment` records, and is
//! found by its name.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded};
use panewise_sdk::sink::{Epoch, Writer};
use panewise_sdk::{Element, Error, Result};

use super::fields::PartitionFields;
use super::writer::SegmentWriter;
use super::{Segment, Staging, names_in};
use crate::files::compression::Compression;
use crate::files::format::Encode;
use crate::files::stored::is_remote;

/// An output file whose rows are staged in segments until the job ends.
pub(in crate::files) struct StagedFile {
    target: PathBuf,
    compression: Compression,
    /// The folder and the naming of the hidden files, and the operations on them.
    staging: Staging,
}

impl StagedFile {
    /// Names the output file `target`, without creating any file. The path must have a folder and a
    /// file name. `serials` is the counter that numbers the hidden files.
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
            // There is no rolling policy (rules for closing files), so the segments never become
            // separate output files.
            None,
            PartitionFields::new(),
            attempt,
        ))
    }

    /// Checks that the file can be written. A job that starts from scratch also removes the
    /// appended rows of an earlier job.
    pub(in crate::files) fn prepare<T>(
        &self,
        format: &impl Encode<T>,
        epoch: &Epoch<'_>,
    ) -> Result<()> {
        // `restored` is the checkpoint that the attempt resumes from, or 0 for a fresh start.
        if epoch.attempt.restored == 0 {
            self.remove_appended(epoch.attempt)?;
        }
        self.staging
            .check_writable(format, self.compression, epoch.attempt)
    }

    /// Returns the start of the name of each file of appended rows.
    fn appended_prefix(&self) -> String {
        format!(
            ".{}.appended-",
            self.target.file_name().unwrap_or_default().display()
        )
    }

    /// Returns the files of appended rows, in the order in which they were written.
    fn appended_files(&self, disk: &dyn Disk) -> Result<Vec<PathBuf>> {
        let folder = &self.staging.folder;
        let prefix = self.appended_prefix();
        let mut names = names_in(disk, folder).map_err(|error| self.staging.failed(error))?;
        names.retain(|name| name.starts_with(&prefix));
        names.sort();
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }

    /// Returns the appended segments, each with its bytes inline.
    fn appended(&self, attempt: &Attempt) -> Result<Vec<Encoded>> {
        let disk = self.staging.disk(&attempt.disk)?;
        let mut segments = Vec::new();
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

    /// Stores rows outside any checkpoint, in a new file of appended rows. See
    /// [`Publish::append`](panewise_sdk::sink::Publish::append).
    pub(in crate::files) fn append(&self, epoch: &Epoch<'_>) -> Result<()> {
        // `with_content` returns the segments with their bytes inline.
        let Encoded(bytes) = Encoded::new(&self.staging.with_content(epoch)?)?;
        let disk = self.staging.disk(&epoch.attempt.disk)?;
        // The id is the attempt's number, the attempt's random `token`, and a serial number.
        let id = self.staging.new_id(epoch.attempt);
        let name = format!(
            "{}{:08}-{:08x}-{:08}",
            self.appended_prefix(),
            id.attempt,
            id.token,
            id.serial
        );
        let path = self.staging.folder.join(name);
        // In an object store the file is written directly under its final name, because the write
        // is atomic there. A rename would also make the file unreadable for this sink: `Disk`
        // stores an unfinished file as numbered objects, a rename joins them into one object, and
        // `Disk::open` reads only the numbered objects.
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

    /// Fails unless the checkpoint's segments exist and have this sink's format.
    pub(in crate::files) fn check<T, F: Encode<T>>(
        &self,
        format: &F,
        epoch: &Epoch<'_>,
    ) -> Result<()> {
        self.staging.check_schema(format, epoch)?;
        let segments = Encoded::decode_all::<Segment>(epoch.items)?;
        let folder = &self.staging.folder;
        if let Some(Segment { extension, .. }) = segments
            .iter()
            .find(|segment| segment.extension != self.compression.extension(F::EXTENSION))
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
        let paths: Vec<PathBuf> = names.iter().map(|name| folder.join(name)).collect();
        for segment in &segments {
            // A segment from a savepoint has its bytes inline, in `content`, and needs no file.
            if segment.content.is_none() && !paths.contains(&self.staging.path(segment.id)) {
                return Err(self.staging.missing(segment));
            }
        }
        Ok(())
    }

    /// Returns all segments with their bytes inline, so that a savepoint does not depend on the
    /// hidden files.
    pub(in crate::files) fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        Ok([
            self.staging.with_content(epoch)?,
            self.appended(epoch.attempt)?,
        ]
        .concat())
    }

    /// Checks that all segments have the same header (such as CSV column names), and syncs them.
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

    /// At the end of the job, joins all segments and replaces the output file with the result. For
    /// a format such as Parquet, the format's `packer` converts the rows as they are joined.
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
        let header = match segments.first() {
            Some(segment) => segment.header.clone().into(),
            None => format.header()?,
        };
        let header = self
            .compression
            .compress(header)
            .map_err(|error| self.staging.failed(error))?;
        let joined = self
            .staging
            .join(epoch.attempt, &header, &segments, format.packer()?)?;
        let joined = self.staging.path(joined.id);
        let failed = |error| self.staging.failed(error);
        disk.sync(&joined).map_err(failed)?;
        disk.replace(&joined, &self.target).map_err(failed)?;
        disk.sync_folder(&self.staging.folder).map_err(failed)
    }

    /// Returns the highest attempt number in the names of the segments, or 0 if there are none.
    pub(in crate::files) fn latest_attempt(&self, disk: &dyn Disk) -> Result<u64> {
        self.staging.latest_attempt(disk)
    }

    /// Removes the hidden files that are no longer needed.
    pub(in crate::files) fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        if epoch.is_last {
            self.remove_appended(epoch.attempt)?;
        }
        self.staging.sweep(epoch)
    }
}
