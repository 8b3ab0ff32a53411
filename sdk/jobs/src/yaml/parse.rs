//! Builds the tree of [`Node`]s from the events of the YAML parser.
//!
//! An *alias* (`*name`) repeats the node that has the *anchor* `&name`. Aliases within aliases can
//! make a small file expand exponentially, so the limits here count the expanded size and depth.

use std::collections::{HashMap, HashSet};

use panewise::{Error, Result};
use saphyr_parser::{Event, Parser, ScalarStyle, ScanError};

use super::{Content, Document, Entry, Node};

/// The largest expanded size of a list or map.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// The deepest nesting of lists and maps.
const MAX_DEPTH: usize = 64;
/// The size that each node counts for, in addition to its text.
const NODE_OVERHEAD_BYTES: usize = 64;
/// The anchor number that the parser gives to a node that has no anchor.
const NO_ANCHOR: usize = 0;

/// A complete node, with the size and depth that the node has once its aliases are expanded.
#[derive(Clone)]
struct MeasuredNode {
    node: Node,
    bytes: usize,
    depth: usize,
}

/// A list or map whose end has not been read yet.
struct OpenCollection {
    line: usize,
    anchor: usize,
    /// The items of a list, or the keys and values of a map in turn.
    children: Vec<MeasuredNode>,
}

impl Document {
    /// Parses `text`, which must hold at most one YAML document. An empty file gives null.
    pub(super) fn parse(&self, text: &str) -> Result<Node> {
        // The collections that enclose the current event, innermost last.
        let mut open: Vec<OpenCollection> = Vec::new();
        let mut anchored: HashMap<usize, MeasuredNode> = HashMap::new();
        let mut root = None;
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| self.syntax_error(&error))?;
            let line = span.start.line();
            let (anchor, complete) = match event {
                Event::Scalar(.., Some(_))
                | Event::SequenceStart(_, Some(_))
                | Event::MappingStart(_, Some(_)) => {
                    return Err(self
                        .error_at(line, "a value that starts with `!` is a YAML tag, and tags are not supported")
                        .help("put quotes round the value"));
                }
                Event::Scalar(text, style, anchor, None) => (anchor, scalar(line, &text, style)),
                Event::Alias(anchor) => {
                    // The parser rejects an unknown anchor. So if `anchored` lacks this anchor, its
                    // list or map has not ended yet, and contains the alias.
                    let Some(target) = anchored.get(&anchor) else {
                        return Err(self
                            .error_at(line, "an alias refers to a list or map that contains it"));
                    };
                    (NO_ANCHOR, target.clone())
                }
                Event::SequenceStart(anchor, None) | Event::MappingStart(anchor, None) => {
                    open.push(OpenCollection {
                        line,
                        anchor,
                        children: Vec::new(),
                    });
                    continue;
                }
                Event::SequenceEnd | Event::MappingEnd => {
                    let Some(collection) = open.pop() else {
                        continue;
                    };
                    let is_map = event == Event::MappingEnd;
                    (
                        collection.anchor,
                        self.close_collection(collection, is_map)?,
                    )
                }
                _ => continue,
            };
            if anchor != NO_ANCHOR {
                anchored.insert(anchor, complete.clone());
            }
            match open.last_mut() {
                Some(parent) => parent.children.push(complete),
                None if root.is_some() => {
                    return Err(self
                        .error_at(line, "a second document starts here")
                        .help("keep one YAML document in each file"));
                }
                None => root = Some(complete.node),
            }
        }
        Ok(root.unwrap_or(Node::null(1)))
    }

    fn syntax_error(&self, error: &ScanError) -> Error {
        let cause = format!("this is not valid YAML: {}", error.info());
        self.error_at(error.marker().line(), cause).help(
            "check the indentation, and put quotes round a value that starts with `!` or a quote, \
             that has `: ` in it, or that has `${`, `[` or a comma within braces",
        )
    }

    /// Checks a list or map against the limits, and turns it into a node.
    fn close_collection(&self, collection: OpenCollection, is_map: bool) -> Result<MeasuredNode> {
        let OpenCollection { line, children, .. } = collection;
        let bytes = NODE_OVERHEAD_BYTES + children.iter().map(|child| child.bytes).sum::<usize>();
        let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
        if bytes > MAX_EXPANDED_BYTES {
            let cause =
                "this value is larger than the limit of 8 MiB once its aliases are expanded";
            return Err(self
                .error_at(line, cause)
                .help("use fewer aliases within aliases"));
        }
        if depth > MAX_DEPTH {
            let cause = format!("this value is nested more than {MAX_DEPTH} deep");
            return Err(self.error_at(line, cause).help("nest fewer lists and maps"));
        }
        let children = children.into_iter().map(|child| child.node);
        let content = if is_map {
            Content::Map(self.pair_up(children)?.into())
        } else {
            Content::List(children.collect())
        };
        Ok(MeasuredNode {
            node: Node { line, content },
            bytes,
            depth,
        })
    }

    /// Turns alternating keys and values into entries. Fails unless the keys are distinct scalars.
    fn pair_up(&self, mut children: impl Iterator<Item = Node>) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        while let (Some(key), Some(value)) = (children.next(), children.next()) {
            entries.push(Entry { key, value });
        }
        let mut seen = HashSet::new();
        for Entry { key, .. } in &entries {
            let Some(name) = key.text() else {
                return Err(
                    self.error_at(key.line, "a key must be a name, and not a list or a map")
                );
            };
            if !seen.insert(name) {
                return Err(self
                    .error_at(key.line, format_args!("`{name}` is given twice"))
                    .help("remove one of the two keys or, if the second begins another step of the job, put `- ` before it"));
            }
        }
        Ok(entries)
    }
}

fn scalar(line: usize, text: &str, style: ScalarStyle) -> MeasuredNode {
    let content = Content::Scalar {
        text: text.into(),
        is_plain: style == ScalarStyle::Plain,
    };
    MeasuredNode {
        node: Node { line, content },
        bytes: NODE_OVERHEAD_BYTES + text.len(),
        depth: 0,
    }
}
