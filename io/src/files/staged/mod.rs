//! Output that commits with checkpoints. Each worker appends to hidden files of its own, called segments,
//! and a checkpoint records how long each was at the barrier.
//!
//! A segment that an earlier attempt left open may be longer than that, and may still be growing if that
//! attempt is alive. So it is never renamed or cut: its recorded bytes are copied, and the copy is what is committed.

mod fields;
mod parts;
mod whole;
mod writer;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded, help_for};
use panewise_sdk::sink::Epoch;
use panewise_sdk::window::Interval;
use panewise_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use super::compression::Compression;
use super::format::{Encode, Pack};
use super::stored::{explain, is_remote, remote};
pub use parts::Parts;
pub(super) use parts::is_part;
pub(super) use whole::Whole;

const COPY_BYTES: u64 = 4 << 20;
/// How many serial numbers each process of a cluster has.
const SERIALS: u64 = 10_000_000_000;

/// What tells one hidden file from every other.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Id {
    attempt: u64,
    token: u32,
    serial: u64,
}

/// A hidden file as a checkpoint knows it.
#[derive(Clone, Serialize, Deserialize)]
struct Segment {
    id: Id,
    /// The first file that held its rows, after which its part is named.
    origin: Id,
    length: u64,
    crc: u32,
    /// The checkpoint that its part is named after, or 0 for the one that is to commit it.
    checkpoint: u64,
    /// The window of its records, if parts are cut by window.
    window: Option<Interval>,
    /// The folders within the sink's that its part goes into, each followed by a slash.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    within: String,
    /// Its format and compression, as its part's name ends.
    extension: String,
    /// See [`Encode::schema`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    schema: Option<u32>,
    /// What must precede its records, if it does not start with that itself.
    header: String,
    /// The sink's folder, as the program gave it.
    folder: String,
    /// Its bytes, in a savepoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    content: Option<Encoded>,
}

/// The hidden files of one sink.
#[derive(Clone, Debug)]
struct Staging {
    /// The file or the folder that they become.
    output: PathBuf,
    folder: PathBuf,
    /// How their names start.
    prefix: String,
    serials: Arc<AtomicU64>,
}

impl Staging {
    /// The attempt's own, unless the folder is in an object store.
    fn disk(&self, local: &Arc<dyn Disk>) -> Result<Arc<dyn Disk>> {
        let Some(remote) = remote(&self.folder)? else {
            return Ok(Arc::clone(local));
        };
        Ok(remote)
    }

    fn new_id(&self, attempt: &Attempt) -> Id {
        let first = attempt
            .remote
            .as_ref()
            .map_or(0, |remote| u64::from(remote.process) * SERIALS);
        Id {
            attempt: attempt.number,
            token: attempt.token,
            serial: first + self.serials.fetch_add(1, Relaxed),
        }
    }

    fn path(
        &self,
        Id {
            attempt,
            token,
            serial,
        }: Id,
    ) -> PathBuf {
        self.folder
            .join(format!("{}{attempt}-{token:08x}-{serial}", self.prefix))
    }

    fn failed(&self, error: io::Error) -> Error {
        let help = help_for(
            &error,
            "check that it is a folder that may be written to and has space",
        );
        let error = Error::failed(format_args!(
            "cannot write in {}: {error}",
            self.folder.display()
        ));
        explain(&self.folder, error.help(help))
    }

    fn missing(&self, segment: &Segment) -> Error {
        let path = self.path(segment.id);
        let cause = format!(
            "{}, which holds rows that the checkpoint covers, is missing or damaged",
            path.display()
        );
        Error::refused("staged_output_missing", cause).help(
            "write to the place that the job had and put the file back, or give --drop-state with this step's name \
             if those rows have been taken or are not wanted",
        )
    }

    /// Fails unless this format can pack the rows that are staged, or leave them as they are.
    fn check_schema<T>(&self, format: &impl Encode<T>, epoch: &Epoch<'_>) -> Result<()> {
        let schema = format.schema()?;
        if Encoded::decode_all::<Segment>(epoch.items)?
            .iter()
            .all(|segment| segment.schema == schema)
        {
            return Ok(());
        }
        Err(Error::refused("state_mismatch", format_args!("the rows that are staged in {} have another format or schema", self.folder.display()))
.help("run the old program until it has published them, which for parts a stop does, or use a new --checkpoint-dir"))
    }

    /// Fails now if no file can be made in this format.
    fn try_out<T>(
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
        let (disk, path) = (self.disk(&attempt.disk)?, self.path(self.new_id(attempt)));
        let tried = disk.create(&path, &[]).and_then(|()| {
            if is_remote(&path) {
                disk.sync(&path)
            } else {
                Ok(())
            }
        });
        tried
            .and_then(|()| disk.remove(&path))
            .map_err(|error| self.failed(error))
    }

    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        let (number, disk) = (&epoch.attempt.number, self.disk(&epoch.attempt.disk)?);
        let mut segments = Encoded::decode_all::<Segment>(&[epoch.receipts, epoch.items].concat())?;
        segments.retain(|segment| segment.id.attempt == *number);
        if segments.is_empty() {
            return Ok(());
        }
        let synced = segments
            .iter()
            .try_for_each(|segment| disk.sync(&self.path(segment.id)));
        synced
            .and_then(|()| disk.sync_folder(&self.folder))
            .map_err(|error| self.failed(error))
    }

    /// Gives a segment's recorded bytes, a few megabytes at a time, and fails if they are not what was written.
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
        if let Some(Encoded(content)) = &segment.content {
            return take(content).map_err(|error| self.failed(error));
        }
        let (mut file, mut crc) = (
            disk.open(&self.path(segment.id))
                .map_err(failed)?
                .take(segment.length),
            crc32fast::Hasher::new(),
        );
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

    /// Makes a hidden file of `start` and the recorded bytes of each segment, as they are or packed.
    fn join(
        &self,
        attempt: &Attempt,
        start: &[u8],
        segments: &[Segment],
        mut packer: Option<Box<dyn Pack>>,
    ) -> Result<Id> {
        let (disk, id) = (&*self.disk(&attempt.disk)?, self.new_id(attempt));
        let append = |bytes: &[u8]| disk.append(&self.path(id), bytes);
        disk.create(&self.path(id), start)
            .map_err(|error| self.failed(error))?;
        for segment in segments {
            self.read(disk, segment, |bytes| match &mut packer {
                Some(packer) => append(&packer.push(bytes)?),
                None => append(bytes),
            })?;
        }
        packer
            .map_or(Ok(()), |packer| append(&packer.finish()?))
            .map(|()| id)
            .map_err(|error| self.failed(error))
    }

    /// See [`Publish::sweep`](panewise_sdk::sink::Publish::sweep).
    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        let (Attempt { number, token, .. }, disk) =
            (epoch.attempt, &self.disk(&epoch.attempt.disk)?);
        let kept = Encoded::decode_all::<Segment>(if epoch.is_last { &[] } else { epoch.items })?;
        let kept = Vec::from_iter(kept.iter().map(|segment| self.path(segment.id)));
        let is_finished_with = |name: &&String| {
            let mut fields = name
                .strip_prefix(&self.prefix)
                .into_iter()
                .flat_map(|id| id.split('-'));
            let (Some(Ok(attempt)), Some(Ok(owner))) = (
                fields.next().map(str::parse::<u64>),
                fields.next().map(|token| u32::from_str_radix(token, 16)),
            ) else {
                return false;
            };
            attempt <= *number && (epoch.is_last || (attempt, owner) != (*number, *token))
        };
        let names = names_in(&**disk, &self.folder).map_err(|error| self.failed(error))?;
        let paths = names
            .iter()
            .filter(is_finished_with)
            .map(|name| self.folder.join(name));
        paths
            .filter(|path| !kept.contains(path))
            .try_for_each(|path| disk.remove(&path))
            .map_err(|error| self.failed(error))
    }
}

/// The names in a folder, which need not exist.
fn names_in(disk: &dyn Disk, folder: &Path) -> io::Result<Vec<String>> {
    disk.list(folder).or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound {
            Ok(Vec::new())
        } else {
            Err(error)
        }
    })
}

/// The same, with the names in its folders by field.
fn names_under(disk: &dyn Disk, folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for name in names_in(disk, folder)? {
        match (name.contains('=') && !name.starts_with('.'))
            .then(|| names_under(disk, &folder.join(&name)))
        {
            Some(Ok(inner)) => names.extend(inner),
            Some(Err(error)) if error.kind() != io::ErrorKind::NotADirectory => return Err(error),
            _ => names.push(name),
        }
    }
    Ok(names)
}
