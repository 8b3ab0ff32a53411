//! Reading and writing files of records, whatever their format.
//!
//! ```text
//! pattern -> pieces -> bytes (decompressed, UTF-8) -> blocks of whole records -> decoder
//! ```
//!
//! A *piece* is a range of one file, and is the source's split: the unit of input that one reader
//! reads. A *pattern* is a glob. Large uncompressed files are cut into pieces that workers read in
//! parallel. If a piece cannot be cut, or must stay in order, its blocks are decoded on several
//! threads and put back in order.

pub(crate) mod blocks;
#[cfg(feature = "object-store")]
mod bucket_files;
mod compression;
pub(crate) mod format;
mod handle;
mod origin;
mod overlap;
mod partial;
mod pieces;
mod progress;
mod read;
mod staged;
pub(crate) mod stored;
mod supply;
mod watch;
mod write;

use std::path::{Path, PathBuf};

pub use origin::Origin;
pub use overlap::would_read;
pub use staged::Parts;
pub use watch::Watch;

/// The default limit on the size of one record: 16 MiB.
pub const MAX_RECORD_BYTES: usize = 16 << 20;

/// A function that stores a record's origin in the record.
type NoteOrigin<T> = fn(&mut T, Origin);

/// Files of records of type `T` in the format `F`, to read or to write. Use this type through its
/// aliases [`Text`](crate::Text), [`Csv`](crate::Csv) and [`Jsonl`](crate::Jsonl). With the feature
/// `object-store`, a path may be `s3://bucket/path`.
///
/// A file whose name ends in `.gz` or `.zst` is compressed, and `-` is standard input or output.
/// Input is UTF-8, or UTF-16 with a byte-order mark. An output file appears, whole, only when the
/// job has succeeded. For output that appears while the job runs, see [`parts`](Self::parts).
#[derive(Debug)]
#[must_use = "pass it to `read` or `write`"]
pub struct Files<F, T> {
    pub(crate) format: F,
    path: PathBuf,
    max_record_bytes: usize,
    bounded: bool,
    output: write::Output,
    note_origin: Option<NoteOrigin<T>>,
}

impl<F: Default, T> Files<F, T> {
    /// Names the file at `path`. For reading, the path may be a glob pattern such as
    /// `logs/2013-*.csv.gz`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self::with_format(path.as_ref(), F::default())
    }

    /// Names standard input. The input is bounded unless it is made [`unbounded`](Self::unbounded)
    /// or replayed, which reads it in order as a stream with a watermark.
    pub fn stdin() -> Self {
        Self::new("-")
    }

    /// Names standard output, which gets each record as soon as the record is ready.
    pub fn stdout() -> Self {
        Self::new("-")
    }
}

impl<F, T> Files<F, T> {
    pub(crate) fn with_format(path: &Path, format: F) -> Self {
        Self {
            format,
            path: path.into(),
            max_record_bytes: MAX_RECORD_BYTES,
            bounded: true,
            output: write::Output::default(),
            note_origin: None,
        }
    }

    /// Reads the input in order as an unbounded stream, so that triggers fire before the input
    /// ends.
    pub fn unbounded(self) -> Self {
        Self {
            bounded: false,
            ..self
        }
    }

    /// Calls `note` with each record that is read and its file and line, so that `note` can store
    /// the origin in the record for a later step's error messages.
    pub fn with_origin(self, note: fn(&mut T, Origin)) -> Self {
        Self {
            note_origin: Some(note),
            ..self
        }
    }

    /// Sets the size above which a record fails the job. The default is [`MAX_RECORD_BYTES`].
    pub fn max_record_bytes(self, limit: usize) -> Self {
        Self {
            max_record_bytes: limit,
            ..self
        }
    }
}

/// Returns whether a path stands for standard input or output.
fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// Returns the folder that a file is in, which is `.` for a bare name.
fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."))
}
