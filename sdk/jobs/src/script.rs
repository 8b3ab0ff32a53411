//! Runs a job on a scripted input.

use std::fmt::{self, Write};
use std::path::Path;

use panewise::prelude::*;
use panewise::source::{Input, Inputs, Script};
use panewise::{Error, Result};
use serde::Deserialize;

use crate::job::{Action, Ends, JobFile, Step};
use crate::mistake::{mistake, reworded, unknown};
use crate::reading::Asking;
use crate::record::Record;
use crate::row::Row;
use crate::rows::Rows;
use crate::value::Value;
use crate::yaml::{Content, Document, Node};

#[derive(Deserialize)]
struct Entry {
    input: Option<String>,
    row: Option<Record>,
    time: Option<Timestamp>,
    watermark: Option<Timestamp>,
    clock: Option<Timestamp>,
}

/// A row as a transcript shows it, which takes a pair for a key and a value.
struct Shown(Row, Row);

impl fmt::Debug for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(key, row) = self;
        match &Vec::from_iter(key.fields.iter().map(|(_, part)| part))[..] {
            [] => write!(f, "{row:?}"),
            [Value::Text(text, _)] if !text.is_empty() => write!(f, "({text:?}, {row:?})"),
            [key] => write!(f, "({key:?}, {row:?})"),
            parts => write!(f, "({parts:?}, {row:?})"),
        }
    }
}

/// Each `read` with its input.
type Reads<'a> = [(&'a Step, Input<Row>)];

fn push(script: Script, entry: Entry, reads: &Reads<'_>, is_batch: bool) -> Result<Script> {
    let read = || match (&entry.input, reads) {
        (None, [only]) => Ok(only),
        (None, _) => Err(mistake("the job reads several inputs")
            .help("give each `read` a name, and say which is meant with `input:`")),
        (Some(name), _) => {
            let found = reads.iter().find(|(step, _)| step.name() == name);
            found.ok_or_else(|| {
                mistake(unknown(
                    "input",
                    name,
                    reads.iter().map(|(step, _)| step.name()),
                ))
            })
        }
    };
    match (&entry.row, entry.watermark, entry.clock) {
        (None, Some(_), None) | (None, None, Some(_)) if is_batch => Err(mistake(
            "the job is a batch, which has no watermark or clock",
        )
        .help("remove this, or give the job's `read` a `replay` or a `watermark_lag`")),
        (None, Some(watermark), None) => Ok(script.watermark(read()?.1, watermark)),
        (None, None, Some(clock)) => Ok(script.clock(clock)),
        (Some(Record { row, .. }), None, None) => {
            let &(
                Step {
                    action: Action::Read(_, settings, _),
                    ..
                },
                input,
            ) = read()?
            else {
                return Ok(script);
            };
            let (row, own_time) = settings.scripted(row);
            Ok(script.element(
                input,
                row,
                entry
                    .time
                    .map(Ok)
                    .or(own_time)
                    .unwrap_or(Ok(Timestamp::EPOCH))?,
            ))
        }
        _ => Err(mistake(
            "an entry has just one of `row`, `watermark` and `clock`",
        )),
    }
}

impl JobFile {
    /// The panes that reach each `write` when a script stands in for the inputs, on which all local runners must agree. Nothing is
    /// read or written.
    pub fn transcript(&self, script: impl AsRef<Path>) -> Result<String> {
        let real = Pipeline::new();
        self.build(&real, Ends::Real(Asking::No))?;
        let is_batch = real.graph().map_err(reworded)?.is_bounded();
        let steps = |is_wanted: fn(&Action) -> bool| {
            self.steps
                .iter()
                .filter(move |step| is_wanted(&step.action))
        };
        let mut reads = Vec::<(&Step, _)>::new();
        for step in steps(|action| matches!(action, Action::Read(..))) {
            let taken = reads
                .iter()
                .filter(|(other, _)| other.name() == step.name())
                .count();
            reads.push((
                step,
                Input::named(format!("{}{}", step.name(), "'".repeat(taken)).leak()),
            ));
        }

        if !script.as_ref().exists() {
            return Err(mistake(format_args!(
                "there is no script {}",
                script.as_ref().display()
            ))
            .help("write one, with entries such as `- row: {shop: north, price: 2.50}`"));
        }
        let document = Document::read(script.as_ref(), &[])?;
        let Node {
            content: Content::List(entries),
            ..
        } = &document.root
        else {
            return Err(document
                .mistake(1, "a script is a list")
                .help("start each entry with `- row:`, `- watermark:` or `- clock:`"));
        };
        let script = entries.iter().try_fold(Script::new(), |script, node| {
            push(script, document.decode(node)?, &reads, is_batch)
                .map_err(|error| error.context(document.place(node.line)))
        })?;
        let (script, mut text) = (
            if is_batch { script.bounded() } else { script },
            String::new(),
        );

        for (index, write) in steps(|action| matches!(action, Action::Write(..))).enumerate() {
            let fault = std::cell::Cell::new(None::<Error>);
            let transcript = script.try_panes_of(|inputs: Inputs| {
                let all =
                    Vec::from_iter(reads.iter().map(|&(step, input)| (step, inputs.get(input))));
                let pipeline = all[0].1.pipeline().clone();
                let read = |step: &Step| {
                    Rows::from(
                        all[all
                            .iter()
                            .position(|(own, _)| std::ptr::eq(*own, step))
                            .unwrap_or(0)]
                        .1
                        .clone(),
                    )
                };
                let mut written =
                    self.build(&pipeline, Ends::Scripted(&read))
                        .unwrap_or_else(|error| {
                            fault.set(Some(error));
                            vec![read(write); index + 1]
                        });
                let Rows {
                    keyed, key: names, ..
                } = written.remove(index);
                let shown = keyed
                    .map(move |(key, row)| Shown(row.key(&names, &key), row.apart_from(&names)));
                written.into_iter().for_each(|rows| rows.keyed.discard());
                shown
            });
            _ = writeln!(
                text,
                "# {}\n{}",
                write.name(),
                fault.take().map_or(transcript, Err)?.to_string().trim_end()
            );
        }
        Ok(text)
    }
}
