//! The file and line that a record came from.
//!
//! A *piece* is the range of a file that one reader reads. A reader counts lines only from the
//! start of its piece.

use std::fmt;
use std::sync::{Arc, OnceLock};

use panewise_sdk::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::blocks::unreadable;
use super::hive::PartitionValues;
use super::pieces::Piece;

/// Converts line counts within one piece to line numbers in the file. The lines before the piece
/// are counted only when a number is first needed.
pub(super) struct Lines {
    pub(super) piece: Piece,
    /// The fields and values of the partition folders (`field=value`) that the piece's file is in.
    partition: PartitionValues,
    /// The number of lines before the piece.
    before: OnceLock<u64>,
}

impl Lines {
    pub(super) fn new(piece: Piece, partition: PartitionValues) -> Arc<Self> {
        Arc::new(Self {
            piece,
            partition,
            before: OnceLock::new(),
        })
    }

    /// Returns the line number, in the file, of the line that follows the first `lines` lines of
    /// the piece.
    pub(super) fn number(&self, lines: u64) -> Result<u64> {
        let before = match self.before.get() {
            Some(&before) => before,
            None => self
                .piece
                .lines_before()
                .map_err(|error| unreadable(error).context(self.piece.name()))?,
        };
        Ok(self.before.get_or_init(|| before) + lines + 1)
    }
}

/// The file and line of a record, for use in error messages. See
/// [`Files::with_origin`](super::Files::with_origin).
///
/// An origin is serialized as text such as `sales.csv:12`, so it survives spilling, checkpoints and
/// transfer between processes.
#[derive(Clone)]
pub struct Origin(Location);

#[derive(Clone)]
enum Location {
    /// The origin of a record that this process has read. Its line number is computed on demand.
    InPiece {
        lines: Arc<Lines>,
        /// The number of lines of the piece that precede the record.
        lines_before: u64,
    },
    /// An origin that has been deserialized.
    Decoded { file: Arc<str>, line: Option<u64> },
}

impl Origin {
    pub(super) fn new(lines: Arc<Lines>, lines_before: u64) -> Self {
        Self(Location::InPiece {
            lines,
            lines_before,
        })
    }

    /// Returns the origin that is `count` lines further on in the same file.
    #[doc(hidden)]
    pub fn plus_lines(&self, count: u64) -> Self {
        Self(match &self.0 {
            Location::InPiece {
                lines,
                lines_before,
            } => Location::InPiece {
                lines: Arc::clone(lines),
                lines_before: lines_before + count,
            },
            Location::Decoded { file, line } => Location::Decoded {
                file: Arc::clone(file),
                line: line.map(|line| line + count),
            },
        })
    }

    /// Returns the name of the file.
    pub fn file(&self) -> String {
        match &self.0 {
            Location::InPiece { lines, .. } => lines.piece.name(),
            Location::Decoded { file, .. } => file.to_string(),
        }
    }

    /// Returns the fields and values of the [partition folders](super::partition_of) that the file
    /// is in. These values are not serialized with the origin, so copy them into the record when it
    /// is read.
    pub fn partition(&self) -> &[(String, Option<String>)] {
        match &self.0 {
            Location::InPiece { lines, .. } => &lines.partition,
            Location::Decoded { .. } => &[],
        }
    }

    /// Returns the line on which the record starts, counted from 1. Finding the line may require
    /// reading the start of the file, and the result is `None` if that fails, as when the file has
    /// been removed.
    pub fn line(&self) -> Option<u64> {
        match &self.0 {
            Location::InPiece {
                lines,
                lines_before,
            } => lines.number(*lines_before).ok(),
            Location::Decoded { line, .. } => *line,
        }
    }
}

impl Serialize for Origin {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.line() {
            Some(line) => serializer.collect_str(&format_args!("{}:{line}", self.file())),
            None => serializer.collect_str(&format_args!("{}:", self.file())),
        }
    }
}

impl<'de> Deserialize<'de> for Origin {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let (file, line) = text.rsplit_once(':').unwrap_or((&text, ""));
        Ok(Self(Location::Decoded {
            file: file.into(),
            line: line.parse().ok(),
        }))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file())?;
        if let Some(line) = self.line() {
            write!(f, ", line {line}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
