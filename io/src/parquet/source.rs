//! Parquet files as a source. A split is a run of one file's row groups.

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

use super::assemble::{Fault, Place};
use super::columns::{Columns, Cursors};
use super::shape::Node;
use crate::fields::Wanted;
use crate::files::stored::{self, Seekable};

/// A file is known by its size and a checksum of so many of its last bytes, which describe its columns.
const FOOTER: u64 = 64 << 10;
type Stamp = (u64, u32);

/// The rows of Parquet files. A struct's fields are found by name, in any letter case, and other columns are not read.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct ParquetSource<T> {
    path: PathBuf,
    rows: PhantomData<fn() -> T>,
}

impl<T> ParquetSource<T> {
    /// The file at `path`, or those that match a pattern such as `sales/**/*.parquet`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
            rows: PhantomData,
        }
    }
}

/// What is left of some row groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct Groups {
    path: PathBuf,
    stamp: Stamp,
    groups: Range<usize>,
    /// How many rows of the first have been read.
    given: u64,
}

/// One open file, with its size and a position of the holder's own. It stays the same file if another takes its name.
#[derive(Clone)]
struct Pages {
    file: Arc<Mutex<Box<dyn Seekable>>>,
    size: u64,
    position: u64,
}

impl std::io::Read for Pages {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let count = file
            .seek(SeekFrom::Start(self.position))
            .and_then(|_| file.read(buffer))?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Pages {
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

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!(
        "{}: cannot read it as Parquet: {cause}",
        path.display()
    ))
    .help("check that it is a whole Parquet file")
}

fn open(path: &Path) -> Result<(SerializedFileReader<Pages>, Stamp)> {
    let open = || -> parquet::errors::Result<_> {
        let mut file = stored::open(path)?;
        let size = file.seek(SeekFrom::End(0))?;
        let pages = Pages {
            file: Arc::new(Mutex::new(file)),
            size,
            position: 0,
        };
        let end = pages.get_bytes(size.saturating_sub(FOOTER), size.min(FOOTER) as usize)?;
        Ok((
            SerializedFileReader::new(pages)?,
            (size, crc32fast::hash(&end)),
        ))
    };
    open().map_err(|error| damaged(path, error))
}

fn changed(path: &Path) -> Error {
    Error::refused(
        "input_changed",
        format_args!("{} has changed since the job began", path.display()),
    )
    .help("put the input back as it was, or start again with a new --checkpoint-dir")
}

impl<T: Element + DeserializeOwned> Source for ParquetSource<T> {
    type Item = T;
    type Split = Groups;

    fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::bounded();
        info.target = Some(self.path.display().to_string());
        info.would_read = Some(crate::would_read);
        info
    }

    /// Those of the first file.
    fn fields(&self) -> Result<Option<Vec<String>>> {
        let of = |path: &PathBuf| {
            let (file, _) = open(path)?;
            Ok(file
                .metadata()
                .file_metadata()
                .schema()
                .get_fields()
                .iter()
                .map(|field| field.name().into())
                .collect())
        };
        stored::expand(&self.path)?.first().map(of).transpose()
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<Groups>> {
        let mut splits = Vec::new();
        for path in stored::expand(&self.path)? {
            let (file, stamp) = open(&path)?;
            let count = file.num_row_groups();
            let parts = if request.ordered {
                1
            } else {
                request.parallelism.min(count).max(1)
            };
            let groups = (0..parts).map(|part| count * part / parts..count * (part + 1) / parts);
            splits.extend(groups.map(|groups| Groups {
                path: path.clone(),
                stamp,
                groups,
                given: 0,
            }));
        }
        Ok(splits)
    }

    fn resume(&self, splits: &mut Vec<Position<Groups>>, request: SplitRequest) -> Result<()> {
        let (now, file) = (self.splits(request)?, |split: &Groups| {
            (split.path.clone(), split.stamp)
        });
        let [now, then] = [
            BTreeSet::from_iter(now.iter().map(file)),
            splits.iter().map(|split| file(&split.rest)).collect(),
        ];
        now.symmetric_difference(&then)
            .next()
            .map_or(Ok(()), |(path, _)| Err(changed(path)))
    }

    fn open(&self, rest: Groups) -> Result<Box<dyn Reader<T, Groups>>> {
        let (file, stamp) = open(&rest.path)?;
        if stamp != rest.stamp {
            return Err(changed(&rest.path));
        }
        let columns = file.metadata().file_metadata().schema().get_fields();
        Wanted::by::<T>()
            .check_spelling(&Vec::from_iter(columns.iter().map(|column| column.name())))
            .map_err(|error| error.context(rest.path.display()))?;
        let root = Node::of(file.metadata().file_metadata().schema())
            .map_err(|cause| damaged(&rest.path, cause))?;
        Ok(Box::new(Rows {
            file,
            root,
            cursors: Cursors::new(rest.groups.start),
            rest,
        }))
    }

    fn summary(&self, rest: &Groups) -> Option<String> {
        Some(format!(
            "{}, row group {}, row {}",
            rest.path.display(),
            rest.groups.start,
            rest.given
        ))
    }
}

struct Rows {
    file: SerializedFileReader<Pages>,
    root: Node,
    cursors: Cursors,
    rest: Groups,
}

impl<T: DeserializeOwned> Reader<T, Groups> for Rows {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        let Groups {
            path,
            groups,
            given,
            ..
        } = &mut self.rest;
        let all = self.file.metadata().row_groups();
        let Some(group) = all.get(groups.start).filter(|_| groups.start < groups.end) else {
            return Ok(Read::Done);
        };
        let count = group.num_rows().max(0).unsigned_abs();
        for row in (*given..count).take(chunk.room()) {
            match T::deserialize(Place(
                &self.root,
                &mut Columns {
                    file: &self.file,
                    cursors: &mut self.cursors,
                    row,
                },
            )) {
                Ok(record) => chunk.push(record),
                Err(Fault::Unfit(column, cause)) => {
                    let before: i64 = all[..groups.start]
                        .iter()
                        .map(|group| group.num_rows())
                        .sum();
                    let input = format!(
                        "{}, row {}",
                        path.display(),
                        before.unsigned_abs() + row + 1
                    );
                    chunk.reject(Reject {
                        input,
                        line: None,
                        column,
                        cause,
                        record: String::new(),
                    })?;
                }
                Err(fault @ Fault::Missing(field)) => {
                    let is_folder = path.to_string_lossy().contains(&format!("{field}="));
                    return Err(Error::failed(format_args!("{}: {fault}", path.display())).help(
                        if is_folder {
                            "a folder's name is not read as a column, so write that column into the files too"
                        } else {
                            "rename the field, or make it an `Option`"
                        },
                    ));
                }
                Err(Fault::File(error)) => return Err(damaged(path, error)),
            }
            *given += 1;
        }
        if *given >= count {
            (groups.start, *given) = (groups.start + 1, 0);
            self.cursors = Cursors::new(groups.start);
        }
        Ok(Read::More)
    }

    fn rest(&self) -> Groups {
        self.rest.clone()
    }
}
