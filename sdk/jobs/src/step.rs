//! Decodes one step of a job file (a pipeline written in YAML), and adds the step to a pipeline.
//!
//! A step is a YAML map. One key, the step's *keyword*, says what the step does: `read`, `write`,
//! `window`, or the name of a registered [`Transform`] such as `filter`. The optional keys `name`
//! and `from` link the step to other steps.

use std::rc::Rc;

use panewise::Result;
use panewise::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::connectors::missing_feature;
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::field_types::SourceTypes;
use crate::reading::{DeclaredFields, FieldLookup, Input, ReadSettings};
use crate::row_schema::{FieldUsage, RowSchema};
use crate::rows::Rows;
use crate::steps::window::WindowStep;
use crate::steps::{Reader, Transform, Writer};
use crate::yaml::{Document, Entry, Node};

/// The keywords of the steps that are not registered [`Transform`]s.
const BUILT_IN_KEYWORDS: &[&str] = &["read", "write", "window"];

/// The keywords of the steps that record, in their input's schema, each field that they use or keep
/// in state. A source may leave out the fields that no step uses. Any step that is not listed is
/// assumed to use all fields of its input.
const STEPS_THAT_MARK_FIELDS: &[&str] = &[
    "window",
    "filter",
    "compute",
    "select",
    "explode",
    "flatten",
    "combine",
    "join",
    "with_panes",
];

/// The connector options that [`Step::definition`] leaves out. They do not affect the rows that a
/// step gives, and they may contain secrets. `registry` is the URL of a schema registry.
const OPTIONS_OUTSIDE_DEFINITION: &[&str] = &["url", "registry", "rejects"];

/// One item of a job file's `steps:` list.
pub(crate) struct Step {
    /// The YAML of the step.
    pub(crate) node: Node,
    /// The key that says what the step does, such as `read` or `filter`.
    pub(crate) keyword: String,
    pub(crate) links: Links,
    pub(crate) action: Action,
    /// The field names that the step's source declares in a header or a schema. Only a `read` sets
    /// them.
    pub(crate) declared_fields: DeclaredFields,
    /// For a `read`, the conditions of the `filter` steps that all of its rows pass through before
    /// any other step.
    pub(crate) first_filters: Vec<Expression>,
}

/// The keys that connect a step to other steps.
#[derive(Deserialize)]
pub(crate) struct Links {
    /// The name by which later steps refer to this step.
    pub(crate) name: Option<String>,
    /// The name of the step whose output this step reads. The default is the step just above.
    pub(crate) from: Option<String>,
}

impl Links {
    /// The YAML keys of the fields above.
    const KEYS: &[&str] = &["name", "from"];
}

/// The operation of a step, with its decoded options.
pub(crate) enum Action {
    Read {
        reader: Box<dyn Reader>,
        settings: Box<ReadSettings>,
        /// The fields that later steps use. The pipeline is built several times, so that a source
        /// can be configured with what its later steps use. The list of fields accumulates over all
        /// builds.
        usage: Rc<FieldUsage>,
    },
    Window(WindowStep),
    Transform(Box<dyn Transform>),
    Write {
        writer: Box<dyn Writer>,
        settings: WriteSettings,
    },
}

/// The options that every `write` has, whatever its `type`.
#[derive(Deserialize)]
pub(crate) struct WriteSettings {
    /// The path of the CSV output for the records that the sink cannot write (dead letters).
    rejects: Option<String>,
}

impl WriteSettings {
    /// The YAML keys of the fields above.
    const KEYS: &[&str] = &["rejects"];
}

/// The choice between a job's real sources and sinks, and stand-ins for a test.
#[derive(Clone, Copy)]
pub(crate) enum BuildMode<'a> {
    /// The pipeline uses the sources and sinks that the job file names. The value says whether the
    /// sources are asked for their field names.
    Real(FieldLookup),
    /// The function gives the rows of each `read`, and a `write` adds no sink.
    Scripted(&'a dyn Fn(&Step) -> Rows),
}

/// Decodes the reader or writer that the `type` in `node` names. The caller has already removed
/// `common_options` from `node`, and passes them so that an error can suggest them.
fn decode_connector<T: DeserializeOwned>(
    document: &Document,
    node: &Node,
    common_options: &[&str],
) -> Result<T> {
    let missing_type = || {
        document
            .error_at(node.line, "`type` is missing")
            .help("write `{type: csv, path: FILE}`, for example")
    };
    let type_node = node.get("type").ok_or_else(missing_type)?;
    let type_name = type_node.text().ok_or_else(missing_type)?;
    let line = type_node.line;
    if let Some(feature) = missing_feature(type_name) {
        let cause = format!("this program was built without the feature `{feature}`");
        let help = format!("install the program again with `--features {feature}`");
        return Err(document.error_at(line, cause).help(help));
    }
    // `typetag` decodes a registered type from `{csv: {path: …}}`, so the job file's form,
    // `{type: csv, path: …}`, is rearranged into that.
    let entry = Entry {
        key: type_node,
        value: node.without(&["type"]),
    };
    document
        .decode_registered(&Node::map(line, vec![entry]), "type", &[], common_options)?
        .ok_or_else(missing_type)
}

/// Decodes the registered transform that a step names. Returns `None` if the step names none.
/// `body` is the step without its keys `name` and `from`.
fn decode_transform(document: &Document, body: &Node) -> Result<Option<Box<dyn Transform>>> {
    let other_keys = [BUILT_IN_KEYWORDS, Links::KEYS].concat();
    document
        .decode_registered(&body.without(BUILT_IN_KEYWORDS), "step", &other_keys, &[])
        .map_err(
            |error| match body.only(BUILT_IN_KEYWORDS).entries().first() {
                Some(built_in) => error.help(format_args!(
                    "if this is an option of `{}`, indent it further",
                    built_in.name()
                )),
                None => error,
            },
        )
}

impl Step {
    /// Decodes a step from its YAML.
    pub(crate) fn decode(document: &Document, node: &Node) -> Result<Self> {
        let body = node.without(Links::KEYS);
        let transform = decode_transform(document, &body)?;
        let entries = body.entries();
        let [entry] = &entries[..] else {
            let line = entries.get(1).map_or(node.line, |second| second.key.line);
            return Err(document
                .error_at(
                    line,
                    "a step must do just one thing, such as `read` or `filter`",
                )
                .help("start each step with `- `"));
        };
        let keyword = entry.name();
        let options = &entry.value;
        let action = match transform {
            Some(transform) => Action::Transform(transform),
            None if keyword == "window" => Action::Window(WindowStep::decode(document, options)?),
            None if keyword == "write" => {
                let common = WriteSettings::KEYS;
                Action::Write {
                    writer: decode_connector(document, &options.without(common), common)?,
                    settings: document.decode(&options.only(common))?,
                }
            }
            // `read` is the only keyword left.
            None => {
                let common = ReadSettings::KEYS;
                Action::Read {
                    reader: decode_connector(document, &options.without(common), common)?,
                    settings: document.decode(&options.only(common))?,
                    usage: Rc::default(),
                }
            }
        };
        Ok(Self {
            node: node.clone(),
            keyword: keyword.into(),
            links: document.decode(&node.only(Links::KEYS))?,
            action,
            declared_fields: DeclaredFields::new(),
            first_filters: Vec::new(),
        })
    }

    /// Returns the step's `name`, or its keyword if the step has no name.
    pub(crate) fn name(&self) -> &str {
        self.links.name.as_ref().unwrap_or(&self.keyword)
    }

    /// Returns whether the step writes Parquet without a `schema` option, and so must infer the
    /// column types.
    pub(crate) fn infers_parquet_types(&self) -> bool {
        let Some(options) = self.node.get("write") else {
            return false;
        };
        options.get("schema").is_none()
            && options
                .get("type")
                .is_some_and(|name| name.text() == Some("parquet"))
    }

    pub(crate) fn is_write(&self) -> bool {
        matches!(self.action, Action::Write { .. })
    }

    /// Adds the step to `pipeline`, and returns the step's output. The output of a `write` is its
    /// input. `previous` is the output of the step just above.
    pub(crate) fn add_to(
        &self,
        pipeline: &Pipeline,
        previous: Option<&Rows>,
        context: &Context<'_>,
        mode: BuildMode<'_>,
    ) -> Result<Rows> {
        let input = || self.input_rows(previous, context);
        match (&self.action, mode) {
            (Action::Read { .. }, _) if self.links.from.is_some() => {
                Err(invalid_job("a `read` cannot take rows from another step")
                    .help("remove `from`"))
            }
            (Action::Read { .. }, BuildMode::Scripted(scripted_rows)) => Ok(scripted_rows(self)),
            (
                Action::Read {
                    reader,
                    settings,
                    usage,
                },
                BuildMode::Real(lookup),
            ) => reader.read(Input {
                context,
                pipeline,
                settings,
                usage,
                declared_fields: &self.declared_fields,
                lookup,
                // An open schema allows any field, and records the used fields in `usage`.
                schema: RowSchema::open(usage),
                filters: &self.first_filters,
                // This skips the `field=value` folders whose rows the filters would all remove.
                pruning: settings.pruning(&self.first_filters),
                // The reader sets the field types and the input's size, if it knows them.
                types: SourceTypes::Unknown,
                bytes: None,
            }),
            (Action::Window(window), _) => window.apply(input()?),
            (Action::Transform(transform), _) => transform.apply(input()?, context),
            (Action::Write { .. }, BuildMode::Scripted(_)) => input(),
            (Action::Write { writer, settings }, BuildMode::Real(_)) => {
                let (result, mut sinks) =
                    pipeline.sinks_added_by(|| writer.write(input()?, context));
                result?;
                if let Some(path) = &settings.rejects {
                    if sinks.len() != 1 {
                        return Err(invalid_job("`rejects` needs a `write` that has one output")
                            .help("remove `rejects`"));
                    }
                    let sink = sinks.remove(0);
                    // If any input never ends, the rejects go to a folder instead of one file.
                    context.write_rejects(sink.rejects(), path, context.has_endless_input.get());
                }
                input()
            }
        }
    }

    /// Returns the output of the step that `from` names, or else `previous`.
    fn input_rows(&self, previous: Option<&Rows>, context: &Context<'_>) -> Result<Rows> {
        let rows = match (&self.links.from, previous) {
            (Some(name), _) => context.find_rows(name)?,
            (None, Some(previous)) => previous.clone(),
            (None, None) => {
                return Err(invalid_job("nothing has been read yet")
                    .help("start the job with a `read` step"));
            }
        };
        if !STEPS_THAT_MARK_FIELDS.contains(&self.keyword.as_str()) {
            rows.schema.use_all_fields();
        }
        Ok(rows)
    }

    /// Returns the step's keys and values, as text that does not depend on the layout of the file.
    /// When a finished job is run again, this text shows whether the job has changed.
    pub(crate) fn definition(&self) -> String {
        let is_connector = matches!(self.action, Action::Read { .. } | Action::Write { .. });
        let mut text = String::new();
        for Entry { key, value } in self.node.entries() {
            key.write_canonical(&mut text);
            if is_connector && value.text().is_none() {
                value
                    .without(OPTIONS_OUTSIDE_DEFINITION)
                    .write_canonical(&mut text);
            } else {
                value.write_canonical(&mut text);
            }
        }
        text
    }
}
