//! Implements [`Sink`] for [`Files`]: a single output file, a pipe or standard output.
//!
//! Worker threads encode in parallel and append whole records to a hidden file beside the output
//! file. When the job succeeds, the hidden file is synced and renamed, so a reader sees the old
//! file or the new file and never a partial one. With checkpoints, the records must outlive the
//! process, so `StagedFile` stores them instead, in hidden files called *segments*. `StagedFile` is
//! also used for an object store, and for a *packed* format such as Parquet, which cannot be
//! appended to.
//!
//! An *attempt* is one run of the job, from a start or a restore. An *epoch* is the data that this
//! sink's writers stored in one checkpoint, and the end of the job counts as the last checkpoint.
//! `prepare` is called before each attempt. At each checkpoint, `seal` makes the output durable and
//! then `commit` makes it visible. An epoch's `is_last` says that the job finishes with that
//! checkpoint. An attempt's `is_durable` says that the job has checkpoints.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Disk, Encoded, Remote, help_for};
use panewise_sdk::sink::{Delivery, Epoch, OutputFiles, Publish, Reach, Sink, SinkInfo, Writer};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, ErrorKind, Result};

use super::compression::{Compression, Finish};
use super::extensions::check_extension;
use super::format::{Encode, encode_or_reject};
use super::partial::Partial;
use super::staged::StagedFile;
use super::stored::{Stored, is_remote, remote};
use super::{Files, folder_of, is_standard};
use crate::rejects::Rejects;

/// The state that all writers of one sink share.
#[derive(Clone, Default)]
pub(super) struct Output {
    /// The hidden file of a job without checkpoints. It has its own lock, so that closing the sink
    /// never waits for a blocked writer.
    staged: Arc<Mutex<Option<Partial>>>,
    open: Arc<Mutex<OpenOutput>>,
    /// The counter that numbers the segments, so that their file names are unique.
    serials: Arc<AtomicU64>,
}

/// The stream that records are appended to.
#[derive(Default)]
struct OpenOutput {
    /// The open file, or `None` for standard output.
    file: Option<Box<dyn Finish>>,
    /// Whether the header has been written.
    has_header: bool,
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Output")
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns an output's name for messages.
pub(super) fn output_name(path: &Path) -> String {
    if is_standard(path) {
        "standard output".into()
    } else {
        path.display().to_string()
    }
}

/// Converts a write error to an error with the output's name and advice.
fn unwritable(path: &Path, error: io::Error) -> Error {
    let name = output_name(path);
    if error.kind() == io::ErrorKind::BrokenPipe {
        return Error::new(
            ErrorKind::OutputClosed,
            format_args!("the reader of {name} has gone"),
        );
    }
    Error::failed(format_args!("cannot write {name}: {error}")).help(help_for(
        &error,
        "check that it names a file in a folder that exists, may be written to and has space",
    ))
}

/// Returns the file that a path leads to through any links, whether or not the file exists yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    if is_remote(path) {
        return Ok(path.into());
    }
    path.canonicalize().or_else(|error| {
        let folder = folder_of(path);
        // A loop of links gives another kind of error.
        if error.kind() == io::ErrorKind::NotFound
            && let Ok(target) = path.read_link()
        {
            return resolve(&folder.join(target));
        }
        Ok(folder.canonicalize()?.join(path.file_name().ok_or(error)?))
    })
}

/// Returns whether the output replaces the file at a path. A pipe, a device or the path of an open
/// file descriptor, such as `/dev/stdout`, is written to in place instead.
fn is_replaced(path: &Path) -> bool {
    let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
        .iter()
        .any(|name| path.starts_with(name));
    !is_standard(path)
        && !is_descriptor
        && path.metadata().map_or(true, |existing| existing.is_file())
}

impl Output {
    /// Opens the output: a new hidden file, or the pipe or device itself.
    fn create(&self, path: &Path) -> io::Result<()> {
        let file = if !is_replaced(path) {
            File::options().append(true).open(path)?
        } else {
            let target = resolve(path)?;
            let staged = Partial::create(target.parent().unwrap_or(&target))?;
            let file = staged.file().try_clone()?;
            if let Ok(existing) = path.metadata() {
                file.set_permissions(existing.permissions())?;
            }
            *lock(&self.staged) = Some(staged);
            file
        };
        lock(&self.open).file = Some(Compression::of(path).writer(file)?);
        Ok(())
    }

    /// Appends whole records, preceded by the header if it has not been written yet.
    fn append(
        &self,
        path: &Path,
        header: impl FnOnce() -> Result<Vec<u8>>,
        records: &[u8],
    ) -> Result<()> {
        let mut open = lock(&self.open);
        let header = if open.has_header {
            Vec::new()
        } else {
            open.has_header = true;
            header()?
        };
        let write = |to: &mut dyn Write| to.write_all(&header).and_then(|()| to.write_all(records));
        let written = match &mut open.file {
            Some(file) => write(file),
            None => {
                let mut stdout = io::stdout().lock();
                if stdout.is_terminal() && io::stderr().is_terminal() {
                    // Erase the job's status line, which may be where the records are about to
                    // appear.
                    _ = io::stderr().write_all(b"\x1b[K");
                }
                write(&mut stdout).and_then(|()| stdout.flush())
            }
        };
        written.map_err(|error| unwritable(path, error))
    }
}

impl<F, T> Files<F, T> {
    /// Returns the `StagedFile` that handles the output, if its records must outlive the process or
    /// cannot be written as they arrive.
    fn staged_file(&self, attempt: &Attempt) -> Result<Option<StagedFile>>
    where
        F: Encode<T>,
    {
        // `is_replaced` is false for a pipe or a device. `remote`, below, returns the object store
        // that a URL is in.
        if F::IS_PACKED && !is_replaced(&self.path) {
            return Err(
                Error::refused("invalid", "its format cannot be written to a pipe")
                    .help("name a file"),
            );
        }
        let needs_staging = attempt.is_durable || F::IS_PACKED || remote(&self.path)?.is_some();
        if !needs_staging || !is_replaced(&self.path) {
            return Ok(None);
        }
        let target = resolve(&self.path).map_err(|error| unwritable(&self.path, error))?;
        Ok(Some(StagedFile::new(
            target,
            Compression::of(&self.path),
            Arc::clone(&self.output.serials),
        )))
    }
}

impl<T: Element, F: Encode<T>> Publish for Files<F, T> {
    /// Returns the number of the latest attempt that has left segments, or 0 if there are none.
    fn latest_staging_attempt(&self, disk: &dyn Disk) -> Result<u64> {
        if !is_replaced(&self.path) {
            return Ok(0);
        }
        let target = resolve(&self.path).map_err(|error| unwritable(&self.path, error))?;
        StagedFile::new(target, Compression::of(&self.path), Arc::default()).latest_attempt(disk)
    }

    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        // The extension is checked only on a fresh start (`restored` is 0). A resumed job cannot
        // change its output path, because the names of its segments are derived from that path.
        if epoch.attempt.restored == 0 && is_replaced(&self.path) {
            check_extension(&self.path, F::EXTENSION)?;
        }
        if let Some(staged) = self.staged_file(epoch.attempt)? {
            return staged.prepare(&self.format, epoch);
        }
        // Nothing is opened if the restored job has already finished. If an earlier attempt in this
        // process opened a pipe, the pipe is still open and must not get a second header.
        if epoch.is_last || is_standard(&self.path) || lock(&self.output.open).file.is_some() {
            return Ok(());
        }
        self.output
            .create(&self.path)
            .map_err(|error| unwritable(&self.path, error))
    }

    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        if let Some(staged) = self.staged_file(epoch.attempt)? {
            return staged.seal(epoch);
        }
        if !epoch.is_last {
            if let Some(file) = &mut lock(&self.output.open).file {
                file.flush()
                    .map_err(|error| unwritable(&self.path, error))?;
            }
            return Ok(());
        }
        match self.output.append(&self.path, || self.format.header(), &[]) {
            // There is no record to write, so nothing is lost if the pipe's reader has gone.
            Err(error) if error.kind() == ErrorKind::OutputClosed => {}
            appended => appended?,
        }
        let Some(file) = std::mem::take(&mut *lock(&self.output.open)).file else {
            return Ok(());
        };
        let is_staged = lock(&self.output.staged).is_some();
        let synced = file
            .finish()
            .and_then(|file| if is_staged { file.sync_all() } else { Ok(()) });
        synced.map_err(|error| unwritable(&self.path, error))
    }

    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        if let Some(staged) = self.staged_file(epoch.attempt)? {
            return staged.commit::<T>(&self.format, epoch);
        }
        let Some(staged) = lock(&self.output.staged).take() else {
            return Ok(());
        };
        let publish = |target: PathBuf| {
            staged.publish(&target)?;
            if let Some(folder) = target.parent() {
                epoch.attempt.disk.sync_folder(folder)?;
            }
            Ok(())
        };
        resolve(&self.path)
            .and_then(publish)
            .map_err(|error| unwritable(&self.path, error))
    }

    /// Fails if the job cannot resume from the segments that the checkpoint lists.
    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        match self.staged_file(epoch.attempt)? {
            Some(staged) => staged.check(&self.format, epoch),
            None => Ok(()),
        }
    }

    /// Returns the segments with their bytes inline, for a savepoint.
    fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        match self.staged_file(epoch.attempt)? {
            Some(staged) => staged.detach(epoch),
            None => Ok(Vec::new()),
        }
    }

    /// Removes the hidden files that are no longer needed.
    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        match self.staged_file(epoch.attempt)? {
            Some(staged) => staged.sweep(epoch),
            None => Ok(()),
        }
    }

    /// Stores rows that arrive outside any checkpoint. They are the rejects (dead letters) that
    /// another sink finds during its commit, and writes to this file.
    fn append(&self, epoch: &Epoch<'_>) -> Result<()> {
        match self.staged_file(epoch.attempt)? {
            Some(staged) => staged.append(epoch),
            None => Ok(()),
        }
    }

    /// Returns a message if a finished job's output file has since been removed.
    fn vanished(&self, epoch: &Epoch<'_>, _: Timestamp) -> Option<String> {
        if !epoch.is_last {
            return None;
        }
        let error = if is_remote(&self.path) {
            Stored::at(&self.path).err()?
        } else if is_replaced(&self.path) {
            let opened = resolve(&self.path).and_then(|target| epoch.attempt.disk.open(&target));
            opened.err()?
        } else {
            // Opening a pipe would wait for its writer.
            return None;
        };
        (error.kind() == io::ErrorKind::NotFound).then(|| {
            format!(
                "the job has finished, but its output {} has been removed since",
                self.path.display()
            )
        })
    }

    /// Writes the header and the records that a `FileWriter` in another process of a cluster has
    /// sent.
    fn receive(&self, bytes: Vec<u8>) -> Result<()> {
        let [Encoded(header), Encoded(records)] = Encoded(bytes).decode()?;
        self.output.append(&self.path, || Ok(header), &records)
    }

    fn close(&self) {
        lock(&self.output.staged).take();
        if let Ok(mut open) = self.output.open.try_lock() {
            *open = OpenOutput::default();
        }
    }
}

impl<T: Element, F: Encode<T>> Sink<T> for Files<F, T> {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        if is_replaced(&self.path) {
            // Validation checks that no other sink has the same `target`, and that no source reads
            // the `files`.
            info.target = resolve(&self.path)
                .ok()
                .map(|target| target.display().to_string());
            info.files = Some(OutputFiles {
                path: self.path.clone(),
                is_folder: false,
            });
            // The file becomes visible all at once, when the job ends.
            info.delivery = Delivery::Whole;
        } else {
            // On a cluster, the writers send their output to the program that submitted the job.
            info.reach = Reach::Console;
        }
        info
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        if let Some(staged) = self.staged_file(attempt)? {
            return Ok(staged.writer(&self.format, attempt));
        }
        Ok(Box::new(FileWriter {
            format: self.format.clone(),
            path: self.path.clone(),
            output: self.output.clone(),
            remote: attempt.remote.clone(),
            bytes: Vec::new(),
            rejects: Rejects::new(attempt),
            records: PhantomData,
        }))
    }
}

/// One worker's writer for an output that does not use `StagedFile`.
struct FileWriter<F, T> {
    format: F,
    path: PathBuf,
    output: Output,
    /// The link to the process that owns the output, if this worker runs in another process of a
    /// cluster.
    remote: Option<Remote>,
    /// A reused buffer for the encoded records of one call of `write`.
    bytes: Vec<u8>,
    /// The records that the format cannot represent (dead letters).
    rejects: Rejects,
    records: PhantomData<fn(T)>,
}

impl<T, F: Encode<T>> Writer<T> for FileWriter<F, T> {
    fn write(&mut self, batch: Batch<T>) -> Result<()> {
        if batch.values.is_empty() {
            return Ok(());
        }
        self.bytes.clear();
        encode_or_reject(
            &self.format,
            &batch.values,
            &mut self.bytes,
            &self.path,
            &mut self.rejects,
        )?;
        if self.bytes.is_empty() {
            return Ok(());
        }
        let Some(remote) = &self.remote else {
            return self
                .output
                .append(&self.path, || self.format.header(), &self.bytes);
        };
        // The header is sent too, since it may be known only to a process that has seen a record.
        let header = Encoded(self.format.header()?);
        let records = Encoded(std::mem::take(&mut self.bytes));
        let Encoded(message) = Encoded::new(&[header, records])?;
        // The process that owns the output gets the message in `receive`.
        remote.relay(message)
    }
}
