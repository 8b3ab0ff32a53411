//! A record that a source cannot decode or a sink cannot write.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An input record that could not be decoded, or a record that an output has rejected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reject {
    /// The file that it is in, or the topic, partition and offset or the like. For an output: the table, topic or file.
    pub input: String,
    /// The line on which it starts, from 1, if its input has lines.
    pub line: Option<u64>,
    /// The name or number of the column at fault, if that is known.
    pub column: Option<String>,
    /// What is wrong with it.
    pub cause: String,
    /// The record as it was, with any bytes that are not UTF-8 replaced.
    pub record: String,
}

impl fmt::Display for Reject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.input)?;
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        if let Some(column) = &self.column {
            write!(f, ", column {column}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl std::error::Error for Reject {}
