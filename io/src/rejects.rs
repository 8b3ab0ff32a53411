//! How a sink reports a record that it cannot write.

use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::source::Reject;
use panewise_sdk::{Error, Result};
use serde::Serialize;

/// Records that an output cannot take, on their way to the sink's rejects.
pub(crate) struct Rejects {
    attempt: Attempt,
    records: Vec<Reject>,
    /// The records of a commit that have been added, each by its block and its position there.
    #[cfg(feature = "postgres")]
    known: std::collections::HashSet<(usize, usize)>,
}

impl Rejects {
    pub(crate) fn new(attempt: &Attempt) -> Self {
        Self {
            attempt: attempt.clone(),
            records: Vec::new(),
            #[cfg(feature = "postgres")]
            known: Default::default(),
        }
    }

    /// Sets a record aside, for the reason that `error` gives. If nobody wants rejects, it fails at once and names the record.
    pub(crate) fn add(
        &mut self,
        output: impl Into<String>,
        record: String,
        error: &Error,
    ) -> Result<()> {
        let reject = Reject {
            input: output.into(),
            line: None,
            column: None,
            cause: error.cause_text().into(),
            record,
        };
        if self.attempt.rejects.is_some() {
            self.records.push(reject);
            return Ok(());
        }
        self.attempt
            .reject(vec![reject])
            .map_err(|named| match error.way_out() {
                Some(way_out) => named.help(format_args!(
                    "{way_out}; or set such records aside with `rejects` on this `write`"
                )),
                None => named,
            })
    }

    /// The same for a record that a codec has turned down. Any error but a bad record's, or one without `record`, is returned.
    #[cfg(any(feature = "amqp", feature = "kafka", feature = "mqtt", feature = "tcp"))]
    pub(crate) fn add_unencoded(
        &mut self,
        output: impl Into<String>,
        record: Option<String>,
        error: Error,
    ) -> Result<()> {
        match record {
            Some(record) if error.kind() == panewise_sdk::ErrorKind::BadRecord => {
                self.add(output, record, &error)
            }
            _ => Err(error),
        }
    }

    /// Whether this record of a commit is rejected for the first time. A transaction that is tried again must not repeat it.
    #[cfg(feature = "postgres")]
    pub(crate) fn is_new(&mut self, block: usize, position: usize) -> bool {
        self.known.insert((block, position))
    }

    /// Reports the records that have been added. They are safe when it returns.
    pub(crate) fn report(&mut self) -> Result<()> {
        self.attempt.reject(std::mem::take(&mut self.records))
    }
}

/// A record as JSON, or a note if JSON cannot hold it.
pub(crate) fn json_text(record: &impl Serialize) -> String {
    serde_json::to_string(record)
        .unwrap_or_else(|error| format!("(it cannot be shown as JSON: {error})"))
}

/// A message as text. Bytes that are not UTF-8 are given in hexadecimal after `\x`, so that none is lost.
#[cfg(any(feature = "amqp", feature = "kafka", feature = "mqtt", feature = "tcp"))]
pub(crate) fn message_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("\\x{}", hex::encode(bytes)), String::from)
}
