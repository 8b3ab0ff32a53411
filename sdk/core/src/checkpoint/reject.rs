//! A *reject* (dead letter): a record that a source cannot decode or a sink cannot write.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An input record that could not be decoded, or an output record that could not be written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Reject {
    /// The origin of an input record, such as its file, or its topic, partition and offset. For an
    /// output record, the table, topic or file that the record could not be written to.
    pub input: String,
    /// The line on which the record starts, counted from 1, if the input has lines.
    pub line: Option<u64>,
    /// The name or number of the offending column, if it is known.
    pub column: Option<String>,
    /// A description of what is wrong with the record.
    pub cause: String,
    /// The original record, with any bytes that are not UTF-8 replaced.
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
