//! Files as a sink.
//!
//! Workers encode side by side and append whole records to a hidden file beside the target. On success
//! that is synced and renamed, so a reader sees the old file or the new one, and never a part. With
//! checkpoints the records must outlive the process, and `staged` keeps them.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use panewise_sdk::batch::Batch;
use panewise_sdk::checkpoint::{Attempt, Encoded, Remote, help_for};
use panewise_sdk::sink::{Delivery, Epoch, OutputFiles, Publish, Reach, Sink, SinkInfo, Writer};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, ErrorKind, Result};

use super::compression::{Compression, Finish};
use super::format::{Encode, encode_or_reject};
use super::partial::Partial;
use super::staged::Whole;
use super::stored::{Stored, is_remote, remote};
use super::{Files, is_standard};
use crate::rejects::Rejects;

/// What the writers of one sink share.
#[derive(Clone, Default)]
pub(super) struct Output {
    /// It has a lock of its own, so that closing never waits for a writer that is blocked.
    staged: Arc<Mutex<Option<Partial>>>,
    open: Arc<Mutex<Open>>,
    serials: Arc<AtomicU64>,
}

#[derive(Default)]
struct Open {
    /// `None` for standard output.
    file: Option<Box<dyn Finish>>,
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

fn unwritable(path: &Path, error: io::Error) -> Error {
    let name = if is_standard(path) {
        "standard output".into()
    } else {
        path.display().to_string()
    };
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

/// The file that a path leads to through any links, whether or not it exists yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    if is_remote(path) {
        return Ok(path.into());
    }
    path.canonicalize().or_else(|error| {
        let folder = path
            .parent()
            .filter(|folder| *folder != Path::new(""))
            .unwrap_or(Path::new("."));
        Ok(folder.canonicalize()?.join(path.file_name().ok_or(error)?))
    })
}

/// A pipe, a device or a name for an open descriptor must be written to, and not replaced.
fn is_replaced(path: &Path) -> bool {
    let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
        .iter()
        .any(|name| path.starts_with(name));
    !is_standard(path)
        && !is_descriptor
        && path.metadata().map_or(true, |existing| existing.is_file())
}

impl Output {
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

    /// Appends whole records, after the header if they are the first.
    fn append(
        &self,
        path: &Path,
        header: impl FnOnce() -> Result<Vec<u8>>,
        records: &[u8],
    ) -> Result<()> {
        let mut open = lock(&self.open);
        let header = if std::mem::replace(&mut open.has_header, true) {
            Vec::new()
        } else {
            header()?
        };
        let write = |to: &mut dyn Write| to.write_all(&header).and_then(|()| to.write_all(records));
        let written = match &mut open.file {
            Some(file) => write(file),
            None => {
                let mut stdout = io::stdout().lock();
                if stdout.is_terminal() && io::stderr().is_terminal() {
                    // The job's status line may be where the records are about to go.
                    _ = io::stderr().write_all(b"\x1b[K");
                }
                write(&mut stdout).and_then(|()| stdout.flush())
            }
        };
        written.map_err(|error| unwritable(path, error))
    }
}

impl<F, T> Files<F, T> {
    /// The staging of a file whose rows must outlive the process, or that cannot be written as they come.
    fn durable(&self, attempt: &Attempt) -> Result<Option<Whole>>
    where
        F: Encode<T>,
    {
        if F::IS_PACKED && !is_replaced(&self.path) {
            return Err(
                Error::refused("invalid", "its format cannot be written to a pipe")
                    .help("name a file"),
            );
        } else if !(attempt.is_durable || F::IS_PACKED || remote(&self.path)?.is_some())
            || !is_replaced(&self.path)
        {
            return Ok(None);
        }
        let target = resolve(&self.path).map_err(|error| unwritable(&self.path, error))?;
        Ok(Some(Whole::new(
            target,
            Compression::of(&self.path),
            Arc::clone(&self.output.serials),
        )))
    }
}

impl<T: Element, F: Encode<T>> Publish for Files<F, T> {
    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        if let Some(whole) = self.durable(epoch.attempt)? {
            return whole.prepare(&self.format, epoch);
        }
        // After a restart, a pipe is open already and has had its header.
        if epoch.is_last || is_standard(&self.path) || lock(&self.output.open).file.is_some() {
            return Ok(());
        }
        self.output
            .create(&self.path)
            .map_err(|error| unwritable(&self.path, error))
    }

    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        if let Some(whole) = self.durable(epoch.attempt)? {
            return whole.seal(epoch);
        }
        if !epoch.is_last {
            let flushed = lock(&self.output.open)
                .file
                .as_mut()
                .map_or(Ok(()), |file| file.flush());
            return flushed.map_err(|error| unwritable(&self.path, error));
        }
        match self.output.append(&self.path, || self.format.header(), &[]) {
            // With no record to write, nothing is lost on a reader that has gone.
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
        if let Some(whole) = self.durable(epoch.attempt)? {
            return whole.commit::<T>(&self.format, epoch);
        }
        let Some(staged) = lock(&self.output.staged).take() else {
            return Ok(());
        };
        let publish = |target: PathBuf| {
            staged.publish(&target)?;
            target
                .parent()
                .map_or(Ok(()), |folder| epoch.attempt.disk.sync_folder(folder))
        };
        resolve(&self.path)
            .and_then(publish)
            .map_err(|error| unwritable(&self.path, error))
    }

    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.durable(epoch.attempt)?
            .map_or(Ok(()), |whole| whole.check(&self.format, epoch))
    }

    fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        self.durable(epoch.attempt)?
            .map_or(Ok(Vec::new()), |whole| whole.detach(epoch))
    }

    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.durable(epoch.attempt)?
            .map_or(Ok(()), |whole| whole.sweep(epoch))
    }

    fn append(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.durable(epoch.attempt)?
            .map_or(Ok(()), |whole| whole.append(epoch))
    }

    fn vanished(&self, epoch: &Epoch<'_>, _: Timestamp) -> Option<String> {
        let is_not_found = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        let is_missing = || match is_remote(&self.path) {
            true => Stored::at(&self.path).as_ref().is_err_and(is_not_found),
            // Opening a pipe would wait for its writer.
            false if !is_replaced(&self.path) => false,
            false => resolve(&self.path)
                .and_then(|target| epoch.attempt.disk.open(&target))
                .as_ref()
                .is_err_and(is_not_found),
        };
        (epoch.is_last && is_missing()).then(|| {
            format!(
                "the job has finished, but its output {} has been removed since",
                self.path.display()
            )
        })
    }

    fn receive(&self, bytes: Vec<u8>) -> Result<()> {
        let [header, records]: [Encoded; 2] = Encoded(bytes).decode()?;
        self.output.append(&self.path, || Ok(header.0), &records.0)
    }

    fn close(&self) {
        lock(&self.output.staged).take();
        _ = self
            .output
            .open
            .try_lock()
            .map(|mut open| *open = Open::default());
    }
}

impl<T: Element, F: Encode<T>> Sink<T> for Files<F, T> {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        if is_replaced(&self.path) {
            info.target = resolve(&self.path)
                .ok()
                .map(|target| target.display().to_string());
            info.files = Some(OutputFiles {
                path: self.path.clone(),
                is_folder: false,
            });
            info.delivery = Delivery::Whole;
        } else {
            info.reach = Reach::Console;
        }
        info
    }

    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<T>>> {
        if let Some(whole) = self.durable(attempt)? {
            return Ok(whole.writer(&self.format, attempt));
        }
        let (format, path, output) = (self.format.clone(), self.path.clone(), self.output.clone());
        Ok(Box::new(FileWriter {
            format,
            path,
            output,
            remote: attempt.remote.clone(),
            bytes: Vec::new(),
            rejects: Rejects::new(attempt),
            records: PhantomData,
        }))
    }
}

struct FileWriter<F, T> {
    format: F,
    path: PathBuf,
    output: Output,
    remote: Option<Remote>,
    bytes: Vec<u8>,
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
        match &self.remote {
            // Only a process that has seen a record may know the header.
            Some(remote) => remote.relay(
                Encoded::new(
                    &[self.format.header()?, std::mem::take(&mut self.bytes)].map(Encoded),
                )?
                .0,
            ),
            None => self
                .output
                .append(&self.path, || self.format.header(), &self.bytes),
        }
    }
}
