//! The Parquet source. A *split*, which is the part of the input that one reader reads, is a range
//! of one file's row groups.

use std::collections::BTreeSet;
use std::io::{BufReader, Read as _, Seek, SeekFrom};
use std::marker::PhantomData;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use panewise_sdk::source::{
    Chunk, Position, Read, Reader, Reject, Source, SourceInfo, SplitRequest,
};
use panewise_sdk::{Element, Error, Result};
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::assemble::{AssembleError, ValueDeserializer};
use super::columns::{Columns, Cursors};
use super::schema::Node;
use crate::fields::RequestedFields;
use crate::files::stored::{self, Seekable};

/// How many of a file's last bytes its fingerprint covers. Those bytes describe the file's columns.
const FOOTER_BYTES: u64 = 64 << 10;

/// A file's size and a checksum of its last bytes, which show whether the file has changed.
/// Checkpoints store this tuple.
type Fingerprint = (u64, u32);

/// A bounded source of the rows of Parquet files. A struct's fields are found by name, in any
/// letter case, and other columns are not read.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct ParquetSource<T> {
    path: PathBuf,
    rows: PhantomData<fn() -> T>,
}

impl<T> ParquetSource<T> {
    /// Reads the file at `path`, or the files that match a glob pattern such as
    /// `sales/**/*.parquet`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
            rows: PhantomData,
        }
    }
}

/// The unread part of a range of row groups. Checkpoints store this.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct RowGroups {
    path: PathBuf,
    stamp: Fingerprint,
    groups: Range<usize>,
    /// How many rows of the first row group have been read.
    given: u64,
}

/// An open file whose clones each have their own position. Reading continues from the original file
/// even if another file is renamed to its path.
#[derive(Clone)]
struct SharedFile {
    file: Arc<Mutex<Box<dyn Seekable>>>,
    size: u64,
    position: u64,
}

impl std::io::Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let count = file
            .seek(SeekFrom::Start(self.position))
            .and_then(|_| file.read(buffer))?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for SharedFile {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for SharedFile {
    type T = BufReader<Self>;

    fn get_read(&self, position: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::with_capacity(
            1 << 10,
            Self {
                position,
                ..self.clone()
            },
        ))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<bytes::Bytes> {
        if start.saturating_add(length as u64) > self.size {
            return Err(parquet::errors::ParquetError::EOF(
                "a part lies beyond its end".into(),
            ));
        }
        let mut bytes = vec![0; length];
        self.get_read(start)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// Returns the error for a file that cannot be read as Parquet.
fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!(
        "{}: cannot read it as Parquet: {cause}",
        path.display()
    ))
    .help("check that it is a whole Parquet file")
}

/// Opens a file, and reads its metadata and its fingerprint.
fn open(path: &Path) -> Result<(SerializedFileReader<SharedFile>, Fingerprint)> {
    let open = || -> parquet::errors::Result<_> {
        let mut file = stored::open(path)?;
        let size = file.seek(SeekFrom::End(0))?;
        let shared = SharedFile {
            file: Arc::new(Mutex::new(file)),
            size,
            position: 0,
        };
        let end = shared.get_bytes(
            size.saturating_sub(FOOTER_BYTES),
            size.min(FOOTER_BYTES) as usize,
        )?;
        Ok((
            SerializedFileReader::new(shared)?,
            (size, crc32fast::hash(&end)),
        ))
    };
    open().map_err(|error| damaged(path, error))
}

/// Returns the validation error for a file that has changed since the splits were made.
fn changed(path: &Path) -> Error {
    Error::refused(
        "input_changed",
        format_args!("{} has changed since the job began", path.display()),
    )
    .help("put the input back as it was, or start again with a new --checkpoint-dir")
}

impl<T: Element + DeserializeOwned> Source for ParquetSource<T> {
    type Item = T;
    type Split = RowGroups;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::bounded();
        info.target = Some(self.path.display().to_string());
        // This function lets validation check that no sink writes files that this source reads.
        info.would_read = Some(crate::would_read);
        info
    }

    /// Returns the column names of the first file.
    fn fields(&self) -> Result<Option<Vec<String>>> {
        let paths = stored::expand(&self.path)?;
        let Some(path) = paths.first() else {
            return Ok(None);
        };
        let (file, _) = open(path)?;
        let columns = file.metadata().file_metadata().schema().get_fields();
        Ok(Some(
            columns.iter().map(|column| column.name().into()).collect(),
        ))
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<RowGroups>> {
        let mut splits = Vec::new();
        for path in stored::expand(&self.path)? {
            let (file, stamp) = open(&path)?;
            let count = file.num_row_groups();
            // Splits that are read one after another gain nothing from cutting a file.
            let parts = if request.ordered {
                1
            } else {
                request.parallelism.min(count).max(1)
            };
            let groups = (0..parts).map(|part| count * part / parts..count * (part + 1) / parts);
            splits.extend(groups.map(|groups| RowGroups {
                path: path.clone(),
                stamp,
                groups,
                given: 0,
            }));
        }
        Ok(splits)
    }

    /// Fails unless the pattern matches the same, unchanged files as when the checkpoint was taken.
    fn resume(&self, splits: &mut Vec<Position<RowGroups>>, request: SplitRequest) -> Result<()> {
        let file_of = |split: &RowGroups| (split.path.clone(), split.stamp);
        let current: BTreeSet<_> = self.splits(request)?.iter().map(file_of).collect();
        let stored: BTreeSet<_> = splits.iter().map(|split| file_of(&split.rest)).collect();
        match current.symmetric_difference(&stored).next() {
            Some((path, _)) => Err(changed(path)),
            None => Ok(()),
        }
    }

    fn open(&self, rest: RowGroups) -> Result<Box<dyn Reader<T, RowGroups>>> {
        let (file, stamp) = open(&rest.path)?;
        if stamp != rest.stamp {
            return Err(changed(&rest.path));
        }
        let columns = file.metadata().file_metadata().schema().get_fields();
        RequestedFields::by::<T>()
            .check_spelling(
                &columns
                    .iter()
                    .map(|column| column.name())
                    .collect::<Vec<_>>(),
            )
            .map_err(|error| error.context(rest.path.display()))?;
        let root = Node::of(file.metadata().file_metadata().schema())
            .map_err(|cause| damaged(&rest.path, cause))?;
        Ok(Box::new(RowReader {
            file,
            root,
            cursors: Cursors::new(rest.groups.start),
            rest,
        }))
    }

    fn summary(&self, rest: &RowGroups) -> Option<String> {
        Some(format!(
            "{}, row group {}, row {}",
            rest.path.display(),
            rest.groups.start,
            rest.given
        ))
    }
}

/// The reader of one split.
struct RowReader {
    file: SerializedFileReader<SharedFile>,
    /// The file's schema.
    root: Node,
    cursors: Cursors,
    rest: RowGroups,
}

impl<T: DeserializeOwned> Reader<T, RowGroups> for RowReader {
    /// Adds rows to `chunk`, the buffer for the source's output, as far as it has room.
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        let RowGroups {
            path,
            groups,
            given,
            ..
        } = &mut self.rest;
        let row_groups = self.file.metadata().row_groups();
        let group = match row_groups.get(groups.start) {
            Some(group) if groups.start < groups.end => group,
            _ => return Ok(Read::Done),
        };
        let count = group.num_rows().max(0).unsigned_abs();
        for row in (*given..count).take(chunk.room()) {
            let mut columns = Columns {
                file: &self.file,
                cursors: &mut self.cursors,
                row,
            };
            let deserializer = ValueDeserializer {
                node: &self.root,
                columns: &mut columns,
            };
            match T::deserialize(deserializer) {
                Ok(record) => chunk.push(record),
                Err(AssembleError::BadRow { column, cause }) => {
                    let earlier_groups = &row_groups[..groups.start];
                    let rows_before: i64 =
                        earlier_groups.iter().map(|group| group.num_rows()).sum();
                    let row_number = rows_before.unsigned_abs() + row + 1;
                    // The row becomes a dead letter, or fails the job if the pipeline does not set
                    // such rows aside.
                    chunk.reject(Reject {
                        input: format!("{}, row {row_number}", path.display()),
                        line: None,
                        column,
                        cause,
                        record: String::new(),
                    })?;
                }
                Err(error @ AssembleError::MissingColumn(field)) => {
                    // The field may be a Hive partition, which is stored only in a folder name:
                    // `field=value`.
                    let is_partition = path.to_string_lossy().contains(&format!("{field}="));
                    let help = if is_partition {
                        "a folder's name is not read as a column, so write that column into the \
                         files too"
                    } else {
                        "rename the field, or make it an `Option`"
                    };
                    return Err(
                        Error::failed(format_args!("{}: {error}", path.display())).help(help)
                    );
                }
                Err(AssembleError::File(error)) => return Err(damaged(path, error)),
            }
            *given += 1;
        }
        if *given >= count {
            groups.start += 1;
            *given = 0;
            self.cursors = Cursors::new(groups.start);
        }
        Ok(Read::More)
    }

    fn rest(&self) -> RowGroups {
        self.rest.clone()
    }
}
