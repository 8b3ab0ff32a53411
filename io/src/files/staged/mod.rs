//! File output that commits with checkpoints. Each worker thread appends to its own hidden files,
//! called *segments*, and a checkpoint records how long each segment was at the barrier. A segment
//! that is still open is stored as a list-state item (writer state that a restore gives back). A
//! closed segment is a *committable*: once the checkpoint is durable, it is renamed to a visible
//! *part file*. For a single output file, all segments stay list-state items, and are joined when
//! the job ends.
//!
//! An *attempt* is one run of the job, from a start or a restore. Each attempt has a number, and a
//! random id called its *token*. An *epoch* is the data that the sink's writers stored in one
//! checkpoint: its `receipts` are the committables, its `items` are the list-state items, and its
//! `is_last` says that the job finishes with that checkpoint. Rows are *staged* while they are in a
//! segment. A *packer* converts staged rows to a format that cannot be appended to, such as
//! Parquet.
//!
//! A segment that an earlier attempt left open may be longer than the checkpoint records, and may
//! still be growing if that attempt is still running. So such a segment is never renamed or
//! truncated. Its *recorded bytes*, which are those up to the length in the checkpoint, are copied,
//! and the copy is committed.

mod fields;
mod names;
mod parts;
mod per_window;
mod publish;
mod segment;
mod whole;
mod writer;

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded, help_for};
use panewise_sdk::sink::Epoch;
use panewise_sdk::{Error, Result};

use super::compression::Compression;
use super::format::{Encode, Pack, PackError};
use super::stored::{explain, is_remote, remote};
pub(super) use names::is_part;
pub use parts::Parts;
pub use per_window::PerWindow;
use segment::{Segment, SegmentId, segments_among};
pub(super) use whole::StagedFile;

/// How many bytes of a segment are copied at a time.
const COPY_BYTES: u64 = 4 << 20;
/// The size of the range of serial numbers that each process of a cluster has. A serial number
/// makes a hidden file's name unique within an attempt.
const SERIALS_PER_PROCESS: u64 = 10_000_000_000;

/// A hidden file that has been made from segments.
struct JoinedFile {
    id: SegmentId,
    length: u64,
    crc: crc32fast::Hasher,
}

/// The hidden files of one sink.
#[derive(Clone, Debug)]
struct Staging {
    /// The output file or folder that the hidden files become.
    output: PathBuf,
    /// The folder that holds the hidden files.
    folder: PathBuf,
    /// The start of each hidden file's name.
    prefix: String,
    /// The counter from which this process takes the serial numbers of new hidden files.
    serials: Arc<AtomicU64>,
}

impl Staging {
    /// Returns the object store that the folder is in, or else the local disk.
    fn disk(&self, local: &Arc<dyn Disk>) -> Result<Arc<dyn Disk>> {
        let Some(remote) = remote(&self.folder)? else {
            return Ok(Arc::clone(local));
        };
        Ok(remote)
    }

    /// Returns the id for a new hidden file.
    fn new_id(&self, attempt: &Attempt) -> SegmentId {
        // `remote` is set only on a cluster, where each process has its own range of serial
        // numbers.
        let first = attempt
            .remote
            .as_ref()
            .map_or(0, |remote| u64::from(remote.process) * SERIALS_PER_PROCESS);
        SegmentId {
            attempt: attempt.number,
            token: attempt.token,
            serial: first + self.serials.fetch_add(1, Relaxed),
        }
    }

    /// Returns the path of a hidden file.
    fn path(&self, id: SegmentId) -> PathBuf {
        let SegmentId {
            attempt,
            token,
            serial,
        } = id;
        self.folder
            .join(format!("{}{attempt}-{token:08x}-{serial}", self.prefix))
    }

    /// Converts a write error to an error with the folder's name and advice.
    fn failed(&self, error: io::Error) -> Error {
        // A packer's error about the rows has its own advice.
        let error = match error.downcast::<PackError>() {
            Ok(PackError(error)) => return error.context(self.output.display()),
            Err(error) => error,
        };
        let help = help_for(
            &error,
            "check that it is a folder that may be written to and has space",
        );
        let error = Error::failed(format_args!(
            "cannot write in {}: {error}",
            self.folder.display()
        ));
        // If the folder is in an object store, `explain` gives advice about object stores instead.
        explain(&self.folder, error.help(help))
    }

    /// Returns the error for a segment whose file is missing or damaged.
    fn missing(&self, segment: &Segment) -> Error {
        let path = self.path(segment.id);
        let cause = format!(
            "{}, which holds rows that the checkpoint covers, is missing or damaged",
            path.display()
        );
        Error::refused("staged_output_missing", cause).help(
            "write to the path that the job had before and put the file back, or give --drop-state \
             with this step's name if those rows have been taken or are not wanted",
        )
    }

    /// Fails unless the staged rows have the schema that this format writes.
    fn check_schema<T>(&self, format: &impl Encode<T>, epoch: &Epoch<'_>) -> Result<()> {
        let schema = format.schema()?;
        if segments_among(epoch.items)?
            .iter()
            .all(|segment| segment.schema == schema)
        {
            return Ok(());
        }
        let cause = format!(
            "the rows that are staged in {} have another format or schema",
            self.folder.display()
        );
        Err(Error::refused("state_mismatch", cause).help(
            "run the old program until it has published them, which for part files a stop does, or \
             use a new --checkpoint-dir",
        ))
    }

    /// Fails early if no file can be written in this format, by creating and removing an empty
    /// file.
    fn check_writable<T>(
        &self,
        format: &impl Encode<T>,
        compression: Compression,
        attempt: &Attempt,
    ) -> Result<()> {
        if format.packer()?.is_some() && compression != Compression::None {
            return Err(
                Error::refused("invalid", "its format is compressed already")
                    .help("leave out gzip or zstd"),
            );
        }
        let disk = self.disk(&attempt.disk)?;
        let path = self.path(self.new_id(attempt));
        let failed = |error| self.failed(error);
        disk.create(&path, &[]).map_err(failed)?;
        // An object store is not contacted until a file is synced.
        if is_remote(&path) {
            disk.sync(&path).map_err(failed)?;
        }
        disk.remove(&path).map_err(failed)
    }

    /// Syncs the segments that this attempt has written, before a checkpoint refers to them.
    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        let disk = self.disk(&epoch.attempt.disk)?;
        let mut segments = segments_among(&[epoch.receipts, epoch.items].concat())?;
        segments.retain(|segment| segment.id.attempt == epoch.attempt.number);
        if segments.is_empty() {
            return Ok(());
        }
        let failed = |error| self.failed(error);
        for segment in &segments {
            disk.sync(&self.path(segment.id)).map_err(failed)?;
        }
        disk.sync_folder(&self.folder).map_err(failed)
    }

    /// Passes a segment's recorded bytes to `take`, a few megabytes at a time. Fails if the bytes
    /// differ from what was written.
    fn read(
        &self,
        disk: &dyn Disk,
        segment: &Segment,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let failed = |error: io::Error| {
            if error.kind() == io::ErrorKind::NotFound {
                self.missing(segment)
            } else {
                self.failed(error)
            }
        };
        // A segment from a savepoint has its bytes inline, in `content`.
        if let Some(Encoded(content)) = &segment.content {
            return take(content).map_err(|error| self.failed(error));
        }
        let file = disk.open(&self.path(segment.id)).map_err(failed)?;
        let mut file = file.take(segment.length);
        let mut crc = crc32fast::Hasher::new();
        let mut bytes = Vec::new();
        while file
            .by_ref()
            .take(COPY_BYTES)
            .read_to_end(&mut bytes)
            .map_err(failed)?
            > 0
        {
            crc.update(&bytes);
            take(&bytes).map_err(|error| self.failed(error))?;
            bytes.clear();
        }
        if file.limit() == 0 && crc.finalize() == segment.crc {
            Ok(())
        } else {
            Err(self.missing(segment))
        }
    }

    /// Returns a checkpoint's list-state items with the bytes of each segment inline, so that they
    /// do not depend on the hidden files.
    fn with_content(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        let disk = self.disk(&epoch.attempt.disk)?;
        let detach = |item: &Encoded| {
            let Some(segment) = segments_among(std::slice::from_ref(item))?.pop() else {
                return Ok(item.clone());
            };
            let mut content = Vec::new();
            self.read(&*disk, &segment, |bytes| content.write_all(bytes))?;
            Encoded::new(&Segment {
                content: Some(Encoded(content)),
                ..segment
            })
        };
        let items = if epoch.is_last { &[] } else { epoch.items };
        items.iter().map(detach).collect()
    }

    /// Copies a segment's recorded bytes to a new hidden file, and returns the copy. With a packer,
    /// the bytes are converted as they are copied.
    fn copy(
        &self,
        attempt: &Attempt,
        segment: Segment,
        packer: Option<Box<dyn Pack>>,
    ) -> Result<Segment> {
        let joined = self.join(attempt, &[], std::slice::from_ref(&segment), packer)?;
        Ok(Segment {
            id: joined.id,
            length: joined.length,
            crc: joined.crc.finalize(),
            folder: self.folder.display().to_string(),
            content: None,
            ..segment
        })
    }

    /// Creates a hidden file that holds `start` and then the recorded bytes of each segment. With a
    /// packer, the segments' bytes are converted as they are copied.
    fn join(
        &self,
        attempt: &Attempt,
        start: &[u8],
        segments: &[Segment],
        mut packer: Option<Box<dyn Pack>>,
    ) -> Result<JoinedFile> {
        let disk = &*self.disk(&attempt.disk)?;
        let id = self.new_id(attempt);
        let mut length = start.len() as u64;
        let mut crc = crc32fast::Hasher::new();
        crc.update(start);
        let mut append = |bytes: &[u8]| {
            length += bytes.len() as u64;
            crc.update(bytes);
            disk.append(&self.path(id), bytes)
        };
        disk.create(&self.path(id), start)
            .map_err(|error| self.failed(error))?;
        // A packer that does not know the schema yet first reads all the rows (a survey).
        if let Some(packer) = packer.as_mut().filter(|packer| packer.needs_survey()) {
            for segment in segments {
                self.read(disk, segment, |bytes| packer.survey(bytes))?;
            }
        }
        for segment in segments {
            self.read(disk, segment, |bytes| match &mut packer {
                Some(packer) => append(&packer.push(bytes)?),
                None => append(bytes),
            })?;
        }
        if let Some(packer) = packer {
            let rest = packer.finish().map_err(|error| self.failed(error))?;
            append(&rest).map_err(|error| self.failed(error))?;
        }
        Ok(JoinedFile { id, length, crc })
    }

    /// Removes the hidden files that no checkpoint needs. The files of later attempts are left
    /// alone, and so are this attempt's files until the job ends. See
    /// [`Publish::sweep`](panewise_sdk::sink::Publish::sweep).
    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        let attempt = epoch.attempt;
        let disk = self.disk(&attempt.disk)?;
        let kept = segments_among(if epoch.is_last { &[] } else { epoch.items })?;
        let kept: HashSet<PathBuf> = kept.iter().map(|segment| self.path(segment.id)).collect();
        let failed = |error| self.failed(error);
        for name in names_in(&*disk, &self.folder).map_err(failed)? {
            let Some((number, token)) = self.creator(&name) else {
                continue;
            };
            let is_own = number == attempt.number && token == attempt.token;
            let may_be_in_use = number > attempt.number || (is_own && !epoch.is_last);
            let path = self.folder.join(name);
            if !may_be_in_use && !kept.contains(&path) {
                disk.remove(&path).map_err(failed)?;
            }
        }
        Ok(())
    }

    /// Returns the highest attempt number in the names of the hidden files, or 0 if there are none.
    fn latest_attempt(&self, local_disk: &dyn Disk) -> Result<u64> {
        let remote = remote(&self.folder)?;
        let disk = remote.as_deref().map_or(local_disk, |remote| remote);
        let names = names_in(disk, &self.folder).map_err(|error| self.failed(error))?;
        let numbers = names
            .iter()
            .filter_map(|name| self.creator(name))
            .map(|(number, _)| number);
        Ok(numbers.max().unwrap_or(0))
    }

    /// Returns the number and the token of the attempt that created a hidden file, or `None` if
    /// the name is not that of a hidden file of this sink.
    fn creator(&self, name: &str) -> Option<(u64, u32)> {
        let mut fields = name.strip_prefix(&self.prefix)?.split('-');
        let number = fields.next()?.parse().ok()?;
        let token = u32::from_str_radix(fields.next()?, 16).ok()?;
        Some((number, token))
    }
}

/// Returns the names in a folder, or no names if the folder does not exist.
fn names_in(disk: &dyn Disk, folder: &Path) -> io::Result<Vec<String>> {
    match disk.list(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => names,
    }
}

/// Returns the names of the files in a folder and in its partition folders, which are the
/// subfolders named `field=value`.
fn names_under(disk: &dyn Disk, folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for name in names_in(disk, folder)? {
        let may_be_partition = name.contains('=') && !name.starts_with('.');
        if !may_be_partition {
            names.push(name);
            continue;
        }
        match names_under(disk, &folder.join(&name)) {
            Ok(inner) => names.extend(inner),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => names.push(name),
            Err(error) => return Err(error),
        }
    }
    Ok(names)
}
