//! What a step may ask of its job while the pipeline is built.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use panewise::prelude::{Csv, PCollection};
use panewise::sink::OutputFiles;
use panewise::source::Reject;
use panewise::{Error, Result, StepLabel};

use crate::expression::Expression;
use crate::mistake::{mistake, unknown};
use crate::paths::Paths;
use crate::rows::Rows;
use crate::scope::Scope;
use crate::yaml::{Document, Node};

/// One step's view of its job file.
pub struct Context<'a> {
    pub(crate) document: &'a Document,
    pub(crate) node: &'a Node,
    pub(crate) name: &'a str,
    /// The outputs of the earlier steps that have names.
    pub(crate) named: &'a [(String, Rows)],
    pub(crate) paths: &'a RefCell<Paths>,
    /// Whether an earlier step reads an input that does not end.
    pub(crate) is_endless: &'a Cell<bool>,
}

impl Context<'_> {
    /// A path of the job file as the program must give it: relative to that file, unless it is `-` or a URL.
    pub fn path(&self, path: &str) -> PathBuf {
        let folder = self
            .document
            .path
            .parent()
            .filter(|_| path != "-" && !path.contains("://"));
        folder.unwrap_or(Path::new("")).join(path)
    }

    /// The same for a path to read, which may be a pattern. The job file's own folder is none.
    pub fn pattern(&self, pattern: &str) -> PathBuf {
        let (path, folder) = (self.path(pattern), self.path(""));
        self.paths.borrow_mut().inputs.push(path.clone());
        match path
            .strip_prefix(&folder)
            .ok()
            .filter(|_| pattern.contains(['*', '?', '[']))
        {
            Some(rest) => Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(rest),
            None => path,
        }
    }

    /// The same for a file to write, or a folder of them. The job is refused if it would read there.
    pub fn output(&self, path: &str, is_folder: bool) -> PathBuf {
        let path = self.path(path);
        let output = OutputFiles {
            path: path.clone(),
            is_folder,
        };
        self.paths
            .borrow_mut()
            .outputs
            .push((output, self.node.line));
        path
    }

    /// Writes a step's rejects as CSV: to a file, or if the job does not end, to a folder of parts.
    pub(crate) fn write_rejects(&self, rejects: PCollection<Reject>, path: &str, is_endless: bool) {
        let is_folder = is_endless && path != "-";
        let file = Csv::new(self.output(path, is_folder));
        if is_folder {
            rejects.write(file.parts());
        } else {
            rejects.write(file);
        }
    }

    /// The output of an earlier step, by its name.
    pub fn rows(&self, name: &str) -> Result<Rows> {
        self.earlier_rows(name)
            .inspect(|rows| rows.scope.ask_for_all())
    }

    /// The same for a step that asks for each field that it uses.
    pub(crate) fn earlier_rows(&self, name: &str) -> Result<Rows> {
        let found = self
            .named
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, rows)| rows.clone());
        found.ok_or_else(|| {
            let cause = unknown(
                "earlier step named",
                name,
                self.named.iter().map(|(name, _)| &**name),
            );
            self.at(
                name,
                mistake(cause).help("name a step with `name:`, above those that read it"),
            )
        })
    }

    /// Fails if an expression reads a field that the rows are known to lack. It also tells a CSV input which columns to look for.
    pub fn check<'e>(
        &self,
        rows: &Rows,
        expressions: impl IntoIterator<Item = &'e Expression>,
    ) -> Result<()> {
        self.check_scope(&rows.scope, expressions)
    }

    pub(crate) fn check_scope<'e>(
        &self,
        scope: &Scope,
        expressions: impl IntoIterator<Item = &'e Expression>,
    ) -> Result<()> {
        Error::all(expressions.into_iter().filter_map(|expression| {
            // A field that may be missing is a mistake only if it is nearly another's name.
            let misspelt = expression
                .optional
                .iter()
                .filter_map(|path| scope.ask(path).err())
                .filter(|cause| cause.ends_with('?'));
            let cause = expression
                .paths
                .iter()
                .filter_map(|path| scope.ask(path).err())
                .chain(misspelt)
                .next()?;
            let error = mistake(&cause);
            let error = match expression.path {
                _ if cause.ends_with('?') => error,
                None if expression.text.contains("==") => {
                    error.help("if it is meant as text, write it within quotes")
                }
                Some(_) if self.node.get("compute").is_some() => error.help(format_args!(
                    "if it is meant as text, write `'\"{}\"'`, since YAML takes one pair of quotes",
                    expression.text
                )),
                _ => error,
            };
            Some(self.at(&expression.text, error))
        }))
    }

    /// Places an error at the line that has this value, or else at the step.
    pub(crate) fn at(&self, value: &str, error: Error) -> Error {
        let line = self
            .node
            .line_of(value)
            .filter(|_| !value.is_empty())
            .unwrap_or(self.node.line);
        error.in_step(&StepLabel {
            name: self.name.into(),
            place: self.document.place(line),
        })
    }
}
