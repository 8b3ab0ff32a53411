//! A YAML file as a tree that knows its lines.

mod de;
mod variables;

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use panewise::{Error, Result};
use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::mistake::{mistake, unknown};
pub(crate) use de::EXPRESSION;
pub(crate) use variables::open_quote;

const MOST_BYTES: u64 = 1 << 20;
/// These two count what aliases stand for.
const MOST_EXPANDED: usize = 8 << 20;
const DEEPEST: usize = 64;

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) line: usize,
    pub(crate) content: Content,
}

#[derive(Clone)]
pub(crate) enum Content {
    /// Its text, and whether that has no quotes.
    Scalar(Rc<str>, bool),
    List(Rc<[Node]>),
    Map(Rc<[(Node, Node)]>),
}

impl Node {
    pub(crate) fn null(line: usize) -> Self {
        Self {
            line,
            content: Content::Scalar("".into(), true),
        }
    }

    pub(crate) fn map(line: usize, entries: Vec<(Self, Self)>) -> Self {
        Self {
            line,
            content: Content::Map(entries.into()),
        }
    }

    pub(crate) fn text(&self) -> Option<&str> {
        if let Content::Scalar(text, _) = &self.content {
            Some(text)
        } else {
            None
        }
    }

    fn is_null(&self) -> bool {
        matches!(&self.content, Content::Scalar(text, true) if ["", "~", "null"].contains(&&**text))
    }

    /// Its entries. A bare name is one without a value.
    pub(crate) fn entries(&self) -> Vec<(Self, Self)> {
        match &self.content {
            Content::Map(entries) => entries.to_vec(),
            Content::Scalar(..) if !self.is_null() => vec![(self.clone(), Self::null(self.line))],
            _ => Vec::new(),
        }
    }

    /// Its entries that have one of these names, and the others.
    pub(crate) fn split(&self, names: &[&str]) -> (Self, Self) {
        let (named, others) = self
            .entries()
            .into_iter()
            .partition(|(key, _)| key.text().is_some_and(|key| names.contains(&key)));
        (Self::map(self.line, named), Self::map(self.line, others))
    }

    /// Appends it in one form for every layout.
    pub(crate) fn write_plain(&self, text: &mut String) {
        text.push('(');
        match &self.content {
            Content::Scalar(scalar, _) => *text += &format!("{scalar:?}"),
            Content::List(items) => items.iter().for_each(|item| item.write_plain(text)),
            Content::Map(entries) => {
                for (key, value) in entries.iter() {
                    key.write_plain(text);
                    value.write_plain(text);
                }
            }
        }
        text.push(')');
    }

    pub(crate) fn get(&self, name: &str) -> Option<Self> {
        self.entries()
            .into_iter()
            .find(|(key, _)| key.text() == Some(name))
            .map(|(_, value)| value)
    }

    /// The line of the first value that is this text.
    pub(crate) fn line_of(&self, text: &str) -> Option<usize> {
        match &self.content {
            Content::Scalar(own, _) => (**own == *text).then_some(self.line),
            Content::List(items) => items.iter().find_map(|item| item.line_of(text)),
            Content::Map(entries) => entries.iter().find_map(|(_, value)| value.line_of(text)),
        }
    }
}

pub(crate) struct Document {
    pub(crate) path: PathBuf,
    pub(crate) root: Node,
    /// Those that were given, which come before the environment's.
    variables: Vec<(String, String)>,
}

/// A node, with its weight in bytes and its depth once its aliases are expanded.
type Weighed = (Node, usize, usize);

impl Document {
    pub(crate) fn read(path: &Path, variables: &[(String, String)]) -> Result<Self> {
        let mut text = String::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| {
                mistake(format_args!("cannot read {}: {error}", path.display()))
                    .help("name a YAML file that is saved as UTF-8")
            })?;
        let mut document = Self {
            path: path.into(),
            root: Node::null(1),
            variables: variables.into(),
        };
        if text.len() as u64 > MOST_BYTES {
            return Err(document
                .mistake(1, "the file is larger than the limit of 1 MiB")
                .help("name the job file, and not its data"));
        }
        if let Some((name, _)) = variables.iter().find(|(name, _)| {
            !["}", ":-"]
                .iter()
                .any(|end| text.contains(&format!("${{{name}{end}")))
        }) {
            let known = text
                .split("${")
                .skip(1)
                .filter_map(|rest| rest.split([':', '}']).next());
            return Err(mistake(unknown("variable", name, known)).context(path.display()));
        }
        document.root = document.parse(text.trim_start_matches('\u{feff}'))?;
        Ok(document)
    }

    pub(crate) fn place(&self, line: usize) -> String {
        format!("{}:{line}", self.path.display())
    }

    pub(crate) fn mistake(&self, line: usize, cause: impl std::fmt::Display) -> Error {
        mistake(cause).context(self.place(line))
    }

    fn parse(&self, text: &str) -> Result<Node> {
        // Each list or map that is open: its line, its anchor and its children.
        let (mut open, mut anchors, mut root) = (
            Vec::<(usize, usize, Vec<Weighed>)>::new(),
            HashMap::<usize, Weighed>::new(),
            None,
        );
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| {
                self.mistake(error.marker().line(), format_args!("this is not valid YAML: {}", error.info())).help(
                    "check the indentation, and put quotes round a value that starts with `!` or a quote, that has `: ` in it, or that has `${`, `[` or a comma within braces",
                )
            })?;
            let (line, is_map) = (span.start.line(), event == Event::MappingEnd);
            let (anchor, weighed) = match event {
                Event::Scalar(.., Some(_))
                | Event::SequenceStart(_, Some(_))
                | Event::MappingStart(_, Some(_)) => {
                    return Err(self
                        .mistake(line, "YAML takes a value that starts with `!` for a tag")
                        .help("put quotes round it"));
                }
                Event::Scalar(text, style, anchor, None) => (
                    anchor,
                    (
                        Node {
                            line,
                            content: Content::Scalar(
                                text.as_ref().into(),
                                style == ScalarStyle::Plain,
                            ),
                        },
                        text.len() + 64,
                        0,
                    ),
                ),
                Event::Alias(anchor) => (
                    0,
                    anchors.get(&anchor).cloned().ok_or_else(|| {
                        self.mistake(line, "an alias is within what it stands for")
                    })?,
                ),
                Event::SequenceStart(anchor, None) | Event::MappingStart(anchor, None) => {
                    open.push((line, anchor, Vec::new()));
                    continue;
                }
                Event::SequenceEnd | Event::MappingEnd => {
                    let Some((line, anchor, children)) = open.pop() else {
                        continue;
                    };
                    (anchor, self.close(line, children, is_map)?)
                }
                _ => continue,
            };
            if anchor != 0 {
                anchors.insert(anchor, weighed.clone());
            }
            match open.last_mut() {
                Some((.., children)) => children.push(weighed),
                None if root.is_some() => {
                    return Err(self
                        .mistake(line, "a second document starts here")
                        .help("keep one in each file"));
                }
                None => root = Some(weighed.0),
            }
        }
        Ok(root.unwrap_or(Node::null(1)))
    }

    fn close(&self, line: usize, children: Vec<Weighed>, is_map: bool) -> Result<Weighed> {
        let (weight, depth) = children.iter().fold((64, 1), |(weight, depth), child| {
            (weight + child.1, depth.max(child.2 + 1))
        });
        if weight > MOST_EXPANDED {
            return Err(self
                .mistake(
                    line,
                    "this is larger than the limit of 8 MiB once its aliases are expanded",
                )
                .help("use fewer aliases within aliases"));
        } else if depth > DEEPEST {
            return Err(self
                .mistake(
                    line,
                    format_args!("this is nested more than {DEEPEST} deep"),
                )
                .help("flatten it"));
        }
        let mut children = children.into_iter().map(|(node, ..)| node);
        if !is_map {
            return Ok((
                Node {
                    line,
                    content: Content::List(children.collect()),
                },
                weight,
                depth,
            ));
        }
        let (entries, mut seen) = (
            Vec::from_iter(std::iter::from_fn(|| children.next().zip(children.next()))),
            HashSet::new(),
        );
        match entries
            .iter()
            .map(|(key, _)| (key.line, key.text()))
            .find(|&(_, key)| key.is_none() || !seen.insert(key))
        {
            Some((line, Some(key))) => Err(self
                .mistake(line, format_args!("`{key}` is given twice"))
                .help("remove one, or start another step with `- `")),
            Some((line, None)) => {
                Err(self.mistake(line, "a list or a map stands where a name should"))
            }
            None => Ok((Node::map(line, entries), weight, depth)),
        }
    }
}
