//! A single output file in a job with checkpoints. Its segments outlive crashes, and are joined at the end.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use panewise_sdk::checkpoint::{Attempt, Encoded};
use panewise_sdk::sink::{Epoch, Writer};
use panewise_sdk::{Element, Error, Result};

use super::fields::Fields;
use super::writer::SegmentWriter;
use super::{Segment, Staging, names_in};
use crate::files::compression::Compression;
use crate::files::format::Encode;

pub(in crate::files) struct Whole {
    target: PathBuf,
    compression: Compression,
    staging: Staging,
}

impl Whole {
    /// `target` must have a folder and a name.
    pub(in crate::files) fn new(target: PathBuf, compression: Compression, serials: Arc<AtomicU64>) -> Self {
        let prefix = format!(".{}.part-", target.file_name().unwrap_or_default().display());
        let staging = Staging { folder: target.parent().unwrap_or(&target).into(), prefix, serials };
        Self { target, compression, staging }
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

    pub(in crate::files) fn prepare<T>(&self, format: &impl Encode<T>, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.try_out(format, self.compression, epoch.attempt)
    }

    pub(in crate::files) fn check<T, F: Encode<T>>(&self, format: &F, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.check_schema(format, epoch)?;
        let (segments, folder) = (Encoded::decode_all::<Segment>(epoch.items)?, &self.staging.folder);
        if let Some(Segment { extension, .. }) =
            segments.iter().find(|segment| segment.extension != self.compression.name(F::EXTENSION))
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
        let missing = segments
            .iter()
            .find(|segment| segment.content.is_none() && !paths.contains(&self.staging.path(segment.id)));
        missing.map_or(Ok(()), |segment| Err(self.staging.missing(segment)))
    }

    /// The items with their bytes inside them.
    pub(in crate::files) fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        let segments = Encoded::decode_all::<Segment>(if epoch.is_last { &[] } else { epoch.items })?;
        let detach = |segment: Segment| {
            let mut content = Vec::new();
            self.staging.read(&*self.staging.disk(&epoch.attempt.disk)?, &segment, |bytes| {
                content.write_all(bytes)
            })?;
            Encoded::new(&Segment { content: Some(Encoded(content)), ..segment })
        };
        segments.into_iter().map(detach).collect()
    }

    pub(in crate::files) fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        let segments = Encoded::decode_all::<Segment>(epoch.items)?;
        if segments.windows(2).any(|pair| pair[0].header != pair[1].header) {
            let cause = format!("the rows that are staged for {} have other columns", self.target.display());
            return Err(Error::refused("state_mismatch", cause)
                .help("write the same columns, or use a new --checkpoint-dir"));
        }
        self.staging.seal(epoch)
    }

    pub(in crate::files) fn commit<T>(&self, format: &impl Encode<T>, epoch: &Epoch<'_>) -> Result<()> {
        if !epoch.is_last {
            return Ok(());
        }
        let (segments, disk) =
            (Encoded::decode_all::<Segment>(epoch.items)?, &self.staging.disk(&epoch.attempt.disk)?);
        let header =
            segments.first().map_or_else(|| format.header(), |segment| Ok(segment.header.clone().into()))?;
        let header = self.compression.compress(header).map_err(|error| self.staging.failed(error))?;
        let joined =
            self.staging.path(self.staging.join(epoch.attempt, &header, &segments, format.packer()?)?);
        let published = disk
            .sync(&joined)
            .and_then(|()| disk.replace(&joined, &self.target))
            .and_then(|()| disk.sync_folder(&self.staging.folder));
        published.map_err(|error| self.staging.failed(error))
    }

    pub(in crate::files) fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.sweep(epoch)
    }
}
