//! Where a record is in its file.

use std::fmt;
use std::sync::{Arc, OnceLock};

use panewise_sdk::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::blocks::unreadable;
use super::pieces::Piece;

/// Numbers the lines of one piece. Those before the piece are counted only when a number is first needed.
pub(super) struct Lines {
    pub(super) piece: Piece,
    before: OnceLock<u64>,
}

impl Lines {
    pub(super) fn new(piece: Piece) -> Arc<Self> {
        Arc::new(Self {
            piece,
            before: OnceLock::new(),
        })
    }

    /// The number in the file of the line that follows `lines` of the piece.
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

/// The file and line of a record, for a message. See [`Files::with_origin`](super::Files::with_origin).
///
/// Its serde form is text such as `sales.csv:12`, so it survives spilling, checkpoints and a cluster.
#[derive(Clone)]
pub struct Origin(Location);

#[derive(Clone)]
enum Location {
    /// After this many lines of a piece.
    InPiece(Arc<Lines>, u64),
    Decoded {
        file: Arc<str>,
        line: Option<u64>,
    },
}

impl Origin {
    pub(super) fn new(piece: Arc<Lines>, lines_before: u64) -> Self {
        Self(Location::InPiece(piece, lines_before))
    }

    /// The name of the file.
    pub fn file(&self) -> String {
        match &self.0 {
            Location::InPiece(lines, _) => lines.piece.name(),
            Location::Decoded { file, .. } => file.to_string(),
        }
    }

    /// The line on which the record starts, from 1. Finding it may mean reading the start of the file, so there is none if that has gone.
    pub fn line(&self) -> Option<u64> {
        match &self.0 {
            Location::InPiece(lines, before) => lines.number(*before).ok(),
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
        self.line()
            .map_or(Ok(()), |line| write!(f, ", line {line}"))
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
