//! The [`Context`] that a step is given while it adds itself to the pipeline.
//!
//! A *job file* is a pipeline written in YAML, as a list of steps. An *expression* is a formula
//! over a row's fields, such as `price * count`.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use panewise::prelude::{Csv, PCollection};
use panewise::sink::OutputFiles;
use panewise::source::Reject;
use panewise::{Error, Result, StepLabel};

use crate::errors::{invalid_job, suggests_a_name, unknown_name};
use crate::expression::Expression;
use crate::paths::{JobPaths, OutputPath};
use crate::row_schema::RowSchema;
use crate::rows::Rows;
use crate::yaml::{Document, Node};

/// One step's access to the rest of its job file. The context resolves paths, finds the outputs of
/// earlier steps, and checks the field names in expressions.
pub struct Context<'a> {
    pub(crate) document: &'a Document,
    /// The YAML of the step.
    pub(crate) node: &'a Node,
    pub(crate) step_name: &'a str,
    /// The outputs of the earlier steps that have a `name`.
    pub(crate) named_outputs: &'a [NamedOutput],
    pub(crate) paths: &'a RefCell<JobPaths>,
    /// Whether any `read` so far has an input that never ends. Files that are read as a stream are
    /// unbounded, but do end, and so do not count.
    pub(crate) has_endless_input: &'a Cell<bool>,
    /// Whether a `join` may keep a small input in each worker thread's memory, outside the job's
    /// state. That is allowed only in a single-process run with neither checkpoints nor
    /// `--memory-limit`.
    pub(crate) may_hold_tables: bool,
    /// Whether the sources have been asked for their fields. The pipeline is built several times,
    /// and the first build does not ask.
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    pub(crate) has_looked_up_inputs: bool,
}

/// The output of a step that has a `name`, by which later steps can refer to the output.
pub(crate) struct NamedOutput {
    pub(crate) name: String,
    pub(crate) rows: Rows,
}

impl Context<'_> {
    /// Resolves a path that is written in the job file against the job file's folder. A URL, or `-`
    /// for a standard stream, is returned unchanged.
    pub fn path(&self, path: &str) -> PathBuf {
        if path == "-" || path.contains("://") {
            return path.into();
        }
        let folder = self.document.path.parent().unwrap_or(Path::new(""));
        folder.join(path)
    }

    /// Resolves an input path as [`path`](Self::path) does, and records that the job reads it.
    ///
    /// The path may be a glob pattern. In that case any glob characters in the name of the job
    /// file's folder are escaped.
    pub fn pattern(&self, pattern: &str) -> PathBuf {
        let path = self.path(pattern);
        self.paths.borrow_mut().inputs.push(path.clone());
        if !pattern.contains(['*', '?', '[']) {
            return path;
        }
        let folder = self.path("");
        let Ok(relative) = path.strip_prefix(&folder) else {
            return path;
        };
        let escaped_folder = glob::Pattern::escape(&folder.to_string_lossy());
        Path::new(&escaped_folder).join(relative)
    }

    /// Resolves the path of an output file or folder as [`path`](Self::path) does, and records that
    /// the job writes it. The job fails validation if it would also read that output.
    pub fn output(&self, path: &str, is_folder: bool) -> PathBuf {
        let path = self.path(path);
        let output = OutputPath {
            files: OutputFiles {
                path: path.clone(),
                is_folder,
            },
            line: self.node.line,
        };
        self.paths.borrow_mut().outputs.push(output);
        path
    }

    /// Writes a step's rejects (dead letters) as CSV. They go to one file or, if the input never
    /// ends, to a folder in which files are published while the job runs.
    pub(crate) fn write_rejects(&self, rejects: PCollection<Reject>, path: &str, is_endless: bool) {
        let is_folder = is_endless && path != "-";
        let file = Csv::new(self.output(path, is_folder));
        if is_folder {
            rejects.write(file.parts());
        } else {
            rejects.write(file);
        }
    }

    /// Returns the output of the earlier step that has this name. All of its fields are marked as
    /// used, so that no source leaves any of them out.
    pub fn rows(&self, name: &str) -> Result<Rows> {
        let rows = self.find_rows(name)?;
        rows.schema.use_all_fields();
        Ok(rows)
    }

    /// Returns the output of the earlier step that has this name. Unlike [`rows`](Self::rows), this
    /// does not mark all of the fields as used, so the caller must mark the fields that it uses.
    pub(crate) fn find_rows(&self, name: &str) -> Result<Rows> {
        if let Some(output) = self.named_outputs.iter().find(|output| output.name == name) {
            return Ok(output.rows.clone());
        }
        let known = self.named_outputs.iter().map(|output| &*output.name);
        let error = invalid_job(unknown_name("earlier step named", name, known))
            .help("give the step a `name:`, and put it above the steps that read it");
        Err(self.locate_at_value(name, error))
    }

    /// Fails if an expression reads a field that the rows are known to lack. The check also records
    /// which fields are used, which tells a CSV input which columns to look for.
    pub fn check<'e>(
        &self,
        rows: &Rows,
        expressions: impl IntoIterator<Item = &'e Expression>,
    ) -> Result<()> {
        self.check_against(&rows.schema, expressions)
    }

    /// Checks expressions against a schema, as [`check`](Self::check) does for the schema of rows.
    pub(crate) fn check_against<'e>(
        &self,
        schema: &RowSchema,
        expressions: impl IntoIterator<Item = &'e Expression>,
    ) -> Result<()> {
        let mut errors = Vec::new();
        for expression in expressions {
            if let Err(cause) = use_fields_of(expression, schema) {
                errors.push(self.unknown_field_error(expression, &cause));
            }
        }
        Error::all(errors)
    }

    /// Returns the error for an unknown field in an expression. If the author may have meant the
    /// name as a text literal, the error's help says to add quotes.
    fn unknown_field_error(&self, expression: &Expression, cause: &str) -> Error {
        let text = &expression.text;
        // Whether the whole expression is just the name of one field.
        let is_bare_field = expression.bare_path.is_some();
        // Text that does not parse, such as `Order Date`, has been taken for a field's name. If no
        // field has a similar name, the syntax error is the more useful message.
        if let Some(syntax_error) = expression
            .syntax_error
            .as_deref()
            .filter(|_| !suggests_a_name(cause))
        {
            return self.locate_at_value(text, invalid_job(syntax_error));
        }
        let mut error = invalid_job(cause);
        if !suggests_a_name(cause) {
            if !is_bare_field && text.contains("==") {
                error = error.help("if the name is meant as text, write it within quotes");
            } else if is_bare_field && self.node.get("compute").is_some() {
                error = error.help(format_args!(
                    "if the name is meant as text, write `'\"{text}\"'`, since YAML removes one \
                     pair of quotes"
                ));
            }
        }
        self.locate_at_value(text, error)
    }

    /// Adds the step's name to an error, with the line on which the step has `value`. Falls back to
    /// the step's first line.
    pub(crate) fn locate_at_value(&self, value: &str, error: Error) -> Error {
        match self.node.line_of(value) {
            Some(line) if !value.is_empty() => self.locate_at_line(line, error),
            _ => self.locate_at_line(self.node.line, error),
        }
    }

    /// Adds the step's name and a line of the job file to an error.
    pub(crate) fn locate_at_line(&self, line: usize, error: Error) -> Error {
        error.in_step(&StepLabel {
            name: self.step_name.into(),
            place: self.document.location(line),
        })
    }
}

/// Marks the fields that an expression reads as used. Fails at the first field that `schema` lacks.
/// A field's *path* is its name followed by the names of any nested fields.
fn use_fields_of(expression: &Expression, schema: &RowSchema) -> Result<(), String> {
    for path in &expression.required_paths {
        let used = schema.use_field(path, false);
        // Text that parses as a formula may instead be the name of one field, as `net-total` may.
        if expression.bare_path.is_none()
            && schema.has_field_named(&expression.text)
            && used.is_err()
        {
            return Ok(());
        }
        used?;
    }
    for path in &expression.optional_paths {
        // An optional field, which is one within the functions `has` or `coalesce`, may be absent.
        // Its absence is an error only if a known field has a similar name.
        if let Err(cause) = schema.use_field(path, true)
            && suggests_a_name(&cause)
        {
            return Err(cause);
        }
    }
    Ok(())
}
