//! Runs a job file (a pipeline written in YAML) on scripted input, for `panewise test`.
//!
//! A *script* is a YAML list of rows, watermarks and advances of processing time. It stands in for
//! the job's sources. A *transcript* is a table of the panes that reach each `write`.

use std::cell::Cell;
use std::fmt::{self, Write};
use std::path::Path;

use panewise::prelude::*;
use panewise::source::{Input, Inputs, Script};
use panewise::{Error, Result};
use serde::Deserialize;

use crate::errors::{invalid_job, unknown_name, with_job_file_help};
use crate::job::JobFile;
use crate::reading::{FieldLookup, ReadSettings};
use crate::record::Record;
use crate::rows::Rows;
use crate::step::{Action, BuildMode, Step};
use crate::value::Value;
use crate::value::row::Row;
use crate::yaml::{Content, Document};

/// One item of a script. Exactly one of `row`, `watermark` and `clock` must be set.
#[derive(Deserialize)]
struct ScriptEntry {
    /// The name of the `read` that the row or watermark is for. A job with one `read` needs none.
    input: Option<String>,
    row: Option<Record>,
    /// The event time of the row, which overrides the `event_time` of the `read`.
    time: Option<Timestamp>,
    watermark: Option<Timestamp>,
    /// The time to which processing time advances.
    clock: Option<Timestamp>,
}

/// A row as a transcript shows it.
///
/// `Script::try_panes_of` splits `Debug` text of the form `(key, value)` into a key column and a
/// value column, so a row that has a key is formatted as such a pair.
struct TranscriptRow {
    /// The fields of the grouping key.
    key: Row,
    /// The other fields.
    value: Row,
}

impl fmt::Debug for TranscriptRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value } = self;
        let key_parts: Vec<&Value> = key.fields.iter().map(|(_, part)| part).collect();
        match &key_parts[..] {
            [] => write!(f, "{value:?}"),
            [Value::Text(text, ..)] if !text.is_empty() => write!(f, "({text:?}, {value:?})"),
            [key] => write!(f, "({key:?}, {value:?})"),
            parts => write!(f, "({parts:?}, {value:?})"),
        }
    }
}

/// A `read` step, with the script input that stands in for its source.
struct ScriptedRead<'a> {
    step: &'a Step,
    settings: &'a ReadSettings,
    input: Input<Row>,
}

/// Returns the `read` that has this name, or the job's only `read` if no name is given.
fn find_read<'r, 'a>(
    reads: &'r [ScriptedRead<'a>],
    name: Option<&str>,
) -> Result<&'r ScriptedRead<'a>> {
    match (name, reads) {
        (None, [only]) => Ok(only),
        (None, _) => Err(invalid_job("the job reads several inputs")
            .help("give each `read` a name, and say which is meant with `input:`")),
        (Some(name), _) => {
            let known = reads.iter().map(|read| read.step.name());
            let found = reads.iter().find(|read| read.step.name() == name);
            found.ok_or_else(|| invalid_job(unknown_name("input", name, known)))
        }
    }
}

/// Returns `script` with one more entry. `is_batch` says that the sources which the job file names
/// are all bounded, so that the script may not advance the watermark or processing time.
fn append_entry(
    script: Script,
    entry: ScriptEntry,
    reads: &[ScriptedRead<'_>],
    is_batch: bool,
) -> Result<Script> {
    let input_name = entry.input.as_deref();
    match (&entry.row, entry.watermark, entry.clock) {
        (None, Some(_), None) | (None, None, Some(_)) if is_batch => {
            let help =
                "remove this entry, or give the job's `read` a `replay` or a `watermark_lag`";
            Err(invalid_job("the job is a batch, which has no `watermark` or `clock`").help(help))
        }
        (None, Some(watermark), None) => {
            let read = find_read(reads, input_name)?;
            Ok(script.watermark(read.input, watermark))
        }
        (None, None, Some(processing_time)) => Ok(script.clock(processing_time)),
        (Some(record), None, None) => {
            let read = find_read(reads, input_name)?;
            // Apply the `read` step's options for text, such as its time zone and decimal
            // separator.
            let row = read.settings.localize_scripted_row(&record.row);
            let time = match entry.time {
                Some(time) => time,
                None => read.settings.scripted_event_time(&row)?,
            };
            Ok(script.element(read.input, row, time))
        }
        _ => Err(invalid_job(
            "an entry must have just one of `row`, `watermark` and `clock`",
        )),
    }
}

/// Reads the script in the YAML file at `path`.
fn read_script(path: &Path, reads: &[ScriptedRead<'_>], is_batch: bool) -> Result<Script> {
    if !path.exists() {
        return Err(
            invalid_job(format_args!("there is no script {}", path.display()))
                .help("write a script, with entries such as `- row: {shop: north, price: 2.50}`"),
        );
    }
    let document = Document::read(path, &[])?;
    let Content::List(nodes) = &document.root.content else {
        return Err(document
            .error_at(1, "a script must be a list")
            .help("start each entry with `- row:`, `- watermark:` or `- clock:`"));
    };
    let mut script = Script::new();
    for node in nodes.iter() {
        script = append_entry(script, document.decode(node)?, reads, is_batch)
            .map_err(|error| error.context(document.location(node.line)))?;
    }
    if is_batch {
        script = script.bounded();
    }
    Ok(script)
}

impl JobFile {
    /// Runs the job with a script in place of its inputs, and returns a table of the panes that
    /// reach each `write`. The script runs on each of the runners that use one process (`direct`,
    /// `microbatch` and `streaming`), and all must give the same panes. The job's own inputs and
    /// outputs are not touched.
    pub fn transcript(&self, script: impl AsRef<Path>) -> Result<String> {
        // The real pipeline is never run. It is built to validate the job and to see whether the
        // job is bounded. `FieldLookup::Skip` keeps the build from opening any input.
        let real_pipeline = Pipeline::new();
        self.build(&real_pipeline, BuildMode::Real(FieldLookup::Skip))?;
        let is_batch = real_pipeline
            .graph()
            .map_err(with_job_file_help)?
            .is_bounded();
        let reads = self.scripted_reads();
        let script = read_script(script.as_ref(), &reads, is_batch)?;

        let mut text = String::new();
        let writes = self.steps.iter().filter(|step| step.is_write());
        for (write_index, write) in writes.enumerate() {
            let panes = self.panes_of_write(write_index, &script, &reads)?;
            _ = writeln!(text, "# {}\n{}", write.name(), panes.trim_end());
        }
        Ok(text)
    }

    /// Creates a script input for each `read`. An `Input` is a named handle by which the script's
    /// entries, and later the pipeline, refer to one stand-in source.
    fn scripted_reads(&self) -> Vec<ScriptedRead<'_>> {
        let mut reads: Vec<ScriptedRead<'_>> = Vec::new();
        for step in &self.steps {
            let Action::Read { settings, .. } = &step.action else {
                continue;
            };
            // Inputs need distinct names, so unnamed steps become `read`, `read'`, and so on.
            let namesakes = reads
                .iter()
                .filter(|read| read.step.name() == step.name())
                .count();
            let input_name = format!("{}{}", step.name(), "'".repeat(namesakes));
            reads.push(ScriptedRead {
                step,
                settings,
                input: Input::named(input_name.leak()),
            });
        }
        reads
    }

    /// Runs the script, and returns the table of panes for one `write`. `write_index` counts only
    /// the `write` steps.
    fn panes_of_write(
        &self,
        write_index: usize,
        script: &Script,
        reads: &[ScriptedRead<'_>],
    ) -> Result<String> {
        // The closure below must return a collection, so it leaves any error here.
        let build_error = Cell::new(None::<Error>);
        let transcript = script.try_panes_of(|inputs: Inputs| {
            let collections: Vec<_> = reads.iter().map(|read| inputs.get(read.input)).collect();
            let pipeline = collections[0].pipeline().clone();
            let scripted_rows = |step: &Step| {
                let index = reads.iter().position(|read| std::ptr::eq(read.step, step));
                Rows::from(collections[index.unwrap_or(0)].clone())
            };
            let mut written = match self.build(&pipeline, BuildMode::Scripted(&scripted_rows)) {
                Ok(written) => written,
                Err(error) => {
                    build_error.set(Some(error));
                    // Any rows serve as a placeholder, since the transcript will not be used.
                    vec![Rows::from(collections[0].clone()); write_index + 1]
                }
            };
            let rows = written.remove(write_index);
            // The names of the fields by which an earlier `combine` step grouped the rows, if any.
            // A transcript shows the key and the window in columns of their own.
            let key_names = rows.key_names.clone();
            let shown = rows.into_keyed().map(move |(key, row)| TranscriptRow {
                key: row.key_fields(&key_names, &key),
                value: row.without_key_and_window(&key_names),
            });
            // An unused collection would fail validation, so the other outputs are discarded.
            for other_output in written {
                other_output.table.discard();
            }
            shown
        });
        if let Some(error) = build_error.take() {
            return Err(error);
        }
        Ok(transcript?.to_string())
    }
}
