//! Reading and writing files of records, whatever their format.
//!
//! ```text
//! pattern -> pieces -> bytes (decompressed, UTF-8) -> blocks of whole records -> decoder
//! ```
//!
//! A *piece* is a range of one file, and is the source's split: the unit of input that one reader
//! reads. A *pattern* is a glob. A *block* is a run of whole records that is decoded in one call.
//! Large uncompressed files are cut into pieces that worker threads read in parallel. If a file
//! cannot be cut, or must be read in order, its blocks are decoded on several threads and put back
//! in order.

pub(crate) mod blocks;
#[cfg(feature = "object-store")]
mod bucket_files;
mod compression;
mod extensions;
pub(crate) mod format;
mod handle;
pub(crate) mod hive;
pub(crate) mod json_items;
mod origin;
mod overlap;
mod partial;
mod pieces;
mod progress;
mod read;
mod selection;
pub(crate) mod special_bytes;
mod staged;
pub(crate) mod stored;
mod supply;
mod watch;
mod write;

use std::path::{Path, PathBuf};

pub use hive::{PartitionValues, partition_of};
pub use origin::Origin;
pub use overlap::would_read;
pub use staged::{Parts, PerWindow};
pub use watch::Watch;

/// The default limit on the size of one record: 16 MiB.
pub const MAX_RECORD_BYTES: usize = 16 << 20;

/// A function that stores a record's origin (its file and line) in the record.
type NoteOrigin<T> = fn(&mut T, Origin);

/// Files of records of type `T` in the format `F`, to read or to write. Use this type through its
/// aliases [`Text`](crate::Text), [`Csv`](crate::Csv), [`Jsonl`](crate::Jsonl) and
/// [`JsonArray`](crate::JsonArray). With the feature `object-store`, a path may be
/// `s3://bucket/path`.
///
/// A file whose name ends in `.gz` or `.zst` is compressed, and `-` is standard input or output.
/// Input is UTF-8, or UTF-16 with a byte-order mark. An output file appears, whole, only when the
/// job has succeeded. For output that appears while the job runs, see [`parts`](Self::parts).
#[derive(Debug)]
#[must_use = "pass it to `read` or `write`"]
pub struct Files<F, T> {
    pub(crate) format: F,
    path: PathBuf,
    /// The rules that choose which of the files that match a glob pattern are read.
    selection: selection::Selection,
    /// Whether the source's fields include the field names of the partition folders, which are
    /// named `field=value`.
    has_partition_fields: bool,
    max_record_bytes: usize,
    /// Whether the input is read as a bounded source. `unbounded` clears this flag.
    bounded: bool,
    /// The state that the writers share, if the files are used as a sink.
    output: write::Output,
    note_origin: Option<NoteOrigin<T>>,
}

impl<F: Default, T> Files<F, T> {
    /// Names the file at `path`. For reading, the path may be a glob pattern such as
    /// `logs/2013-*.csv.gz`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self::with_format(path.as_ref(), F::default())
    }

    /// Names standard input. The input is bounded unless you call [`unbounded`](Self::unbounded) or
    /// `replay`. `replay` reads the input in order, as a stream with a watermark.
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
            selection: selection::Selection::new(path),
            has_partition_fields: false,
            max_record_bytes: MAX_RECORD_BYTES,
            bounded: true,
            output: write::Output::default(),
            note_origin: None,
        }
    }

    /// Returns the same files for records of type `U`, in the format that `wrap` makes from the
    /// current format.
    #[doc(hidden)]
    pub fn map_format<G, U>(self, wrap: impl FnOnce(F) -> G) -> Files<G, U> {
        Files {
            format: wrap(self.format),
            path: self.path,
            selection: self.selection,
            has_partition_fields: self.has_partition_fields,
            max_record_bytes: self.max_record_bytes,
            bounded: self.bounded,
            output: self.output,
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

    /// Calls `note` with each record that is read and with the record's `Origin` (its file and
    /// line), so that `note` can store the origin in the record for a later step's error messages.
    pub fn with_origin(self, note: fn(&mut T, Origin)) -> Self {
        Self {
            note_origin: Some(note),
            ..self
        }
    }

    /// Calls `keep` with each file's [partition](partition_of), which is the fields and values of
    /// the `field=value` folders that the file is in, and reads the file only if `keep` returns
    /// true. The other files are not opened. A resumed job still reads the files that its
    /// checkpoint lists.
    pub fn partition_filter(
        mut self,
        keep: impl Fn(&[(String, Option<String>)]) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.selection.add_filter(keep);
        self
    }

    /// Adds the [names of the partitions](Self::partition_names) to the source's
    /// [fields](panewise_sdk::source::Source::fields), if the files name their own fields, as in a
    /// CSV header. The caller must add the partition values to each record, from
    /// [`Origin::partition`].
    pub fn with_partition_fields(self) -> Self {
        Self {
            has_partition_fields: true,
            ..self
        }
    }

    /// Returns the distinct field names of the `field=value` folders that the input files are in.
    pub fn partition_names(&self) -> panewise_sdk::Result<Vec<String>> {
        let mut names = Vec::new();
        for path in self.selection.files()? {
            for (name, _) in partition_of(&self.path, &path) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        Ok(names)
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
