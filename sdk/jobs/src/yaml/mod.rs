//! A YAML file as a tree of nodes. Each node knows its line, so that an error can name that line.

mod de;
mod decode_error;
mod parse;
mod variables;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use panewise::{Error, Result};

use crate::errors::invalid_job;
pub(crate) use de::EXPRESSION_NEWTYPE;
pub(crate) use variables::unclosed_quote;

/// The size of the largest file that is read.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A YAML value, with the line on which the value starts. Cloning a node is cheap.
#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) line: usize,
    pub(crate) content: Content,
}

/// The value of a [`Node`].
#[derive(Clone)]
pub(crate) enum Content {
    Scalar {
        /// The text as it is written, before any variable (`${NAME}`) is substituted.
        text: Rc<str>,
        /// Whether the scalar has no quotes. Only such a scalar can be null.
        is_plain: bool,
    },
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

/// One entry of a YAML map. The key is always a scalar.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) key: Node,
    pub(crate) value: Node,
}

impl Entry {
    /// Returns the text of the key.
    pub(crate) fn name(&self) -> &str {
        self.key.text().unwrap_or_default()
    }
}

impl Node {
    pub(crate) fn null(line: usize) -> Self {
        let content = Content::Scalar {
            text: "".into(),
            is_plain: true,
        };
        Self { line, content }
    }

    pub(crate) fn map(line: usize, entries: Vec<Entry>) -> Self {
        Self {
            line,
            content: Content::Map(entries.into()),
        }
    }

    /// Returns the text of a scalar, or `None` for a list or a map.
    pub(crate) fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    fn is_null(&self) -> bool {
        match &self.content {
            Content::Scalar {
                text,
                is_plain: true,
            } => matches!(&**text, "" | "~" | "null"),
            _ => false,
        }
    }

    /// Returns the entries of a map. A scalar, such as `global` in `window: global`, counts as a
    /// map with that one key and a null value. Null and lists have no entries.
    pub(crate) fn entries(&self) -> Vec<Entry> {
        match &self.content {
            Content::Map(entries) => entries.to_vec(),
            Content::Scalar { .. } if !self.is_null() => {
                vec![Entry {
                    key: self.clone(),
                    value: Self::null(self.line),
                }]
            }
            _ => Vec::new(),
        }
    }

    /// Returns a map of the entries whose keys are among `keys`.
    pub(crate) fn only(&self, keys: &[&str]) -> Self {
        let mut entries = self.entries();
        entries.retain(|entry| keys.contains(&entry.name()));
        Self::map(self.line, entries)
    }

    /// Returns a map of the entries whose keys are not among `keys`.
    pub(crate) fn without(&self, keys: &[&str]) -> Self {
        let mut entries = self.entries();
        entries.retain(|entry| !keys.contains(&entry.name()));
        Self::map(self.line, entries)
    }

    /// Returns the value of the entry that has this key.
    pub(crate) fn get(&self, key: &str) -> Option<Self> {
        let entry = self
            .entries()
            .into_iter()
            .find(|entry| entry.name() == key)?;
        Some(entry.value)
    }

    /// Appends the node to `output`, in a form that does not depend on the layout of the file. When
    /// a finished job is run again, this form is compared with the form stored by the earlier run,
    /// to detect that the job has been edited. The form must therefore be the same in every
    /// release.
    pub(crate) fn write_canonical(&self, output: &mut String) {
        output.push('(');
        match &self.content {
            Content::Scalar { text, .. } => output.push_str(&format!("{text:?}")),
            Content::List(items) => {
                for item in items.iter() {
                    item.write_canonical(output);
                }
            }
            Content::Map(entries) => {
                for Entry { key, value } in entries.iter() {
                    key.write_canonical(output);
                    value.write_canonical(output);
                }
            }
        }
        output.push(')');
    }

    /// Returns the line of the first scalar in this node that equals `wanted`. Keys are skipped.
    pub(crate) fn line_of(&self, wanted: &str) -> Option<usize> {
        match &self.content {
            Content::Scalar { text, .. } if **text == *wanted => Some(self.line),
            Content::Scalar { .. } => None,
            Content::List(items) => items.iter().find_map(|item| item.line_of(wanted)),
            Content::Map(entries) => entries.iter().find_map(|entry| entry.value.line_of(wanted)),
        }
    }
}

/// A parsed YAML file: a job file (a pipeline written in YAML), or the scripted input for
/// `panewise test`.
pub(crate) struct Document {
    pub(crate) path: PathBuf,
    pub(crate) root: Node,
    /// The names and values that were given with `--var`. They override environment variables.
    variables: Vec<(String, String)>,
}

impl Document {
    /// Reads and parses the file at `path`. Fails if any of `variables` is unused in the file.
    pub(crate) fn read(path: &Path, variables: &[(String, String)]) -> Result<Self> {
        let mut text = String::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| {
                invalid_job(format_args!("cannot read {}: {error}", path.display()))
                    .help("name a YAML file that is saved as UTF-8")
            })?;
        let mut document = Self {
            path: path.into(),
            root: Node::null(1),
            variables: variables.into(),
        };
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(document
                .error_at(1, "the file is larger than the limit of 1 MiB")
                .help("name the job file, and not its data"));
        }
        document.check_variables_are_used(&text)?;
        let without_byte_order_mark = text.trim_start_matches('\u{feff}');
        document.root = document.parse(without_byte_order_mark)?;
        Ok(document)
    }

    /// Returns the source location of a line, such as `job.yaml:7`.
    pub(crate) fn location(&self, line: usize) -> String {
        format!("{}:{line}", self.path.display())
    }

    /// Returns a validation error that names a line of this file.
    pub(crate) fn error_at(&self, line: usize, cause: impl std::fmt::Display) -> Error {
        invalid_job(cause).context(self.location(line))
    }
}
