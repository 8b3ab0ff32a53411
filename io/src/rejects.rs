//! Reports the records that a sink cannot write. Such records are called rejects (dead letters).

use panewise_sdk::checkpoint::Attempt;
use panewise_sdk::source::Reject;
use panewise_sdk::{Error, Result};
use serde::Serialize;

/// A buffer of records that an output cannot take, until they are reported as the sink's rejects.
pub(crate) struct Rejects {
    /// The context of the current run of the job. Its `rejects` field is the handler that takes the
    /// records, and is `None` if the pipeline does not read the sink's rejects.
    attempt: Attempt,
    records: Vec<Reject>,
    /// The records that have been set aside during one commit to PostgreSQL. A commit is written in
    /// numbered blocks of encoded records, so a record is identified by its block's number and its
    /// position in the block.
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

    /// Sets a record aside, for the reason that `error` gives. `output` names the file, table or
    /// topic that the record was meant for. If the pipeline does not read the sink's rejects, fails
    /// at once with an error that names the record.
    pub(crate) fn add(
        &mut self,
        output: impl Into<String>,
        record: String,
        error: &Error,
    ) -> Result<()> {
        let reject = Reject {
            // Sources use `Reject` too. For a sink, its `input` field names the output.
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
        // Without a handler, `reject` returns the error that names the record.
        self.attempt
            .reject(vec![reject])
            .map_err(|named| match error.remedy() {
                Some(remedy) => named.help(format_args!(
                    "{remedy}; or set such records aside with `rejects` on this `write`"
                )),
                None => named,
            })
    }

    /// Sets aside a record that a codec could not encode. Returns `error` instead if it is not a
    /// bad-record error, or if `record` is `None`, which means that the codec cannot format the
    /// record as text.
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

    /// Notes that a record of a commit is rejected, and returns whether that is the first time. A
    /// retried transaction must not report the record again.
    #[cfg(feature = "postgres")]
    pub(crate) fn is_new(&mut self, block: usize, position: usize) -> bool {
        self.known.insert((block, position))
    }

    /// Reports the records that have been added. The records are safely stored when this returns.
    pub(crate) fn report(&mut self) -> Result<()> {
        self.attempt.reject(std::mem::take(&mut self.records))
    }
}

/// Returns a record as JSON, or a note if JSON cannot represent the record.
pub(crate) fn json_text(record: &impl Serialize) -> String {
    serde_json::to_string(record)
        .unwrap_or_else(|error| format!("(it cannot be shown as JSON: {error})"))
}

/// Returns the payload of a broker's message as text. A message that is not UTF-8 is given in
/// hexadecimal after `\x`, so that no byte is lost.
#[cfg(any(feature = "amqp", feature = "kafka", feature = "mqtt", feature = "tcp"))]
pub(crate) fn message_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("\\x{}", hex::encode(bytes)), String::from)
}
