//! Parses and evaluates expressions. An *expression* is a formula over a row's fields, such as
//! `price * count`, in a job file (a pipeline written in YAML). Its syntax is that of CEL, the
//! Common Expression Language.
//!
//! The `cel` crate parses an expression, but this module evaluates it. That crate's evaluator does
//! not fit, because its numbers are not decimal, and because a CSV field has no type until it is
//! used.
//!
//! A *path* is a field's name followed by the names of any nested fields, so `shop.city` has the
//! path `["shop", "city"]`.
//!
//! Types and schemas in this file describe a row's fields before the job runs, with Arrow's data
//! types. A `Selection` is some of the rows of one `RowBatch`, a group of rows that is stored by
//! column.

mod by_column;
mod by_row;
mod compile;
mod functions;
mod kernels;
mod named_fields;
mod operators;
mod patterns;
#[cfg(test)]
mod tests;
mod time_pattern;
mod tree;
mod types;

use std::fmt;
use std::sync::Arc;

use arrow_schema::FieldRef;
use panewise::{Error, Result};
use serde::de::{self, Deserialize, Deserializer};

use crate::row_schema::RowSchema;
use crate::table::{Column, RowView, Selection};
use crate::value::Value;
use crate::value::key::KeyRule;
use crate::value::row::Row;
use crate::yaml::{EXPRESSION_NEWTYPE, unclosed_quote};
use by_column::ColumnFrame;
use by_row::Frame;
use compile::Compiler;
pub(crate) use named_fields::{FromBareName, NamedFields};
use tree::Node;

/// The most characters of a row that an error message shows.
const MAX_SHOWN_ROW_CHARS: usize = 200;
/// The greatest length that an expression may have.
const MAX_EXPRESSION_BYTES: usize = 4000;
/// The length of the longest text that is taken for a field's name when it does not parse as an
/// expression.
const MAX_NAME_BYTES: usize = 200;
/// The recursion limit of the `cel` parser.
const MAX_PARSER_DEPTH: u16 = 64;
/// The stack size of the thread that parses. The parser recurses for each operator in a chain such
/// as `1+1+1`, which could overflow an ordinary stack.
const PARSER_STACK_BYTES: usize = 256 << 20;

/// An expression over the fields of a row. It is deserialized from its text in a job file.
///
/// Pass the expression to [`Context::check`](crate::Context::check), so that a field that does not
/// exist is reported before the job runs.
#[derive(Clone)]
pub struct Expression {
    /// The expression as it is written, before its variables (`${NAME}`) are substituted.
    pub(crate) text: Arc<str>,
    root: Arc<Node>,
    /// The reason why the text is not a valid expression, if it has been taken for a field's name
    /// instead, as `Order Date` is.
    pub(crate) syntax_error: Option<Arc<str>>,
    /// Whether the expression is a part of a join's key, and the matching part on the join's other
    /// side is a call of `string(…)`. Both parts are then compared character by character.
    pub(crate) is_paired_with_string: bool,
    /// The paths of the fields that a row must have.
    pub(crate) required_paths: Vec<Vec<String>>,
    /// The paths of the fields that a row may lack, because they are read only within `has` (a test
    /// for a field) or `coalesce` (the first of several values that is present).
    pub(crate) optional_paths: Vec<Vec<String>>,
    /// The path of the field, if the whole expression is just one field.
    pub(crate) bare_path: Option<Vec<String>>,
}

/// The reason why an expression has no value for a row.
#[derive(Debug, thiserror::Error)]
pub(crate) enum EvalError {
    /// A field or a list item does not exist. The expression functions `has` and `coalesce` catch
    /// this error.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Other(String),
}

impl From<String> for EvalError {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

/// Returns advice about the most likely mistake in text that does not parse.
fn syntax_advice(text: &str) -> &'static str {
    if text.matches('(').count() > text.matches(')').count() {
        "close the bracket; within YAML's braces a comma ends the value, unless the value has \
         quotes round it"
    } else if text.contains('\\') {
        "write each backslash twice, or write the text as `r\"…\"`"
    } else {
        "write `==`, `!=`, `&&` and `||`, and text within quotes"
    }
}

/// Returns whether text that is not a valid expression looks like the title of a column, such as
/// `Net Total $` or `Price (EUR)`, and not like a mistake in an expression.
fn could_be_name(text: &str) -> bool {
    let is_keyword =
        |word: &str| ["and", "or", "not", "is", "like"].contains(&&*word.to_lowercase());
    let has_call = text
        .match_indices('(')
        .any(|(at, _)| !text[..at].ends_with(' '));
    text.len() <= MAX_NAME_BYTES
        && text.contains(char::is_alphabetic)
        && !text.contains(['=', '&', '|', '<', '>', '"', '\\', '*', '+', '{', '!'])
        && text.matches('(').count() == text.matches(')').count()
        && !has_call
        && !text.split(' ').any(is_keyword)
}

/// Returns the first date that has no quotes, such as `2013-01-01`, which would be a subtraction.
fn find_unquoted_date(text: &str) -> Option<&str> {
    let date = regex_lite::Regex::new(r"\b(19|20)\d\d[-/]\d\d[-/]\d\d\b").ok()?;
    date.find_iter(text)
        .find(|date| unclosed_quote(&text[..date.start()]).is_none())
        .map(|date| date.as_str())
}

impl Expression {
    /// Parses and compiles `substituted`, which is `as_written` with its variables substituted.
    /// Messages quote `as_written`, since the values of variables may be secrets.
    fn parse(substituted: &str, as_written: &str) -> Result<Self, String> {
        Self::parse_cel(substituted, as_written).or_else(|error| {
            if substituted != as_written || !could_be_name(as_written) {
                return Err(error);
            }
            let path = vec![as_written.to_owned()];
            Ok(Self {
                text: as_written.into(),
                root: Node::Field(path.clone()).into(),
                syntax_error: Some(error.into()),
                is_paired_with_string: false,
                required_paths: vec![path.clone()],
                optional_paths: Vec::new(),
                bare_path: Some(path),
            })
        })
    }

    fn parse_cel(substituted: &str, as_written: &str) -> Result<Self, String> {
        if substituted.len() > MAX_EXPRESSION_BYTES {
            return Err(format!(
                "the expression is longer than the limit of {MAX_EXPRESSION_BYTES} bytes; compute \
                 it in several steps"
            ));
        }
        if let Some(date) = find_unquoted_date(substituted) {
            return Err(format!(
                "in `{as_written}`: {date} would be arithmetic; write a date within quotes"
            ));
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(PARSER_STACK_BYTES)
                .spawn_scoped(scope, || {
                    Self::parse_on_this_thread(substituted, as_written)
                })
                .map_err(|error| error.to_string())?;
            match thread.join() {
                Ok(result) => result,
                Err(_panic) => Err(format!("`{as_written}` is not a valid expression")),
            }
        })
    }

    fn parse_on_this_thread(substituted: &str, as_written: &str) -> Result<Self, String> {
        let parser = cel::parser::Parser::new()
            .max_recursion_depth(MAX_PARSER_DEPTH)
            .error_recovery_limit(1)
            .enable_ident_escape_syntax(true);
        let tree = parser.parse(substituted).map_err(|errors| {
            let first = errors.errors.first();
            let column = first.map_or(0, |error| error.pos.1);
            // Keep the parser's message, without its prefix and its list of expected tokens.
            let cause = first
                .map_or("", |error| &*error.msg)
                .trim_start_matches("Syntax error: ")
                .split(" expecting {")
                .next()
                .unwrap_or_default();
            let advice = syntax_advice(as_written);
            format!(
                "`{as_written}` is not a valid expression: {cause}, at character {column}; {advice}"
            )
        })?;
        let mut compiler = Compiler::default();
        let root = compiler
            .compile(&tree)
            .map_err(|cause| format!("in `{as_written}`: {cause}"))?;
        Ok(Self {
            text: as_written.into(),
            root: root.into(),
            syntax_error: None,
            is_paired_with_string: false,
            bare_path: compiler.field_path(&tree),
            required_paths: compiler.required_paths,
            optional_paths: compiler.optional_paths,
        })
    }

    /// Returns the value of the expression for a row.
    pub fn evaluate(&self, row: &Row) -> Result<Value> {
        self.evaluate_as(row.into(), Ok)
    }

    /// Evaluates the expression and converts the value. An error from the evaluation or from
    /// `convert` names the expression and the row.
    pub(crate) fn evaluate_as<T>(
        &self,
        row: RowView<'_>,
        convert: impl FnOnce(Value) -> Result<T, String>,
    ) -> Result<T> {
        self.try_evaluate(row, convert)
            .map_err(|error| self.error_for_row(&error, row))
    }

    /// Evaluates the expression and converts the value. An error has only its cause, and names
    /// neither the expression nor the row.
    pub(crate) fn try_evaluate<T>(
        &self,
        row: RowView<'_>,
        convert: impl FnOnce(Value) -> Result<T, String>,
    ) -> Result<T, EvalError> {
        let value = match Frame::new(row).evaluate(&self.root) {
            // Text that parses as a formula may instead be the name of one field, as `net-total`
            // may.
            Err(error @ EvalError::Missing(_)) => row.get(&self.text).ok_or(error)?,
            result => result?,
        };
        Ok(convert(value)?)
    }

    /// Evaluates the expression a column at a time. Returns `None` if any part of the expression
    /// fails for any row. The caller must then evaluate each row, to see whether the whole
    /// expression fails.
    pub(crate) fn try_column(&self, rows: &Selection<'_>) -> Option<Column> {
        ColumnFrame::new(rows).evaluate(&self.root)
    }

    /// Returns the values of the expression for some rows.
    pub(crate) fn column(&self, rows: &Selection<'_>) -> Result<Column> {
        if let Some(column) = self.try_column(rows) {
            return Ok(column);
        }
        let values = (0..rows.len()).map(|row| self.evaluate_as(rows.row(row), Ok));
        Ok(Column::from_values(values.collect::<Result<_>>()?))
    }

    /// Converts one value of the expression's [column](Self::column) for `rows`. An error names the
    /// expression and the row.
    #[inline]
    pub(crate) fn convert<T>(
        &self,
        rows: &Selection<'_>,
        column: &Column,
        row: usize,
        convert: impl FnOnce(Value) -> Result<T, String>,
    ) -> Result<T> {
        convert(column.value(row)).map_err(|cause| self.error_for_row(&cause.into(), rows.row(row)))
    }

    /// Returns whether the expression is certainly not true for any row that has the fields and
    /// values of `known`, whatever its other fields are. This lets a source skip a `field=value`
    /// folder.
    pub(crate) fn excludes(&self, known: &Row) -> bool {
        // `has`, `coalesce` and the identifier `row` (the whole row) would treat a field that is
        // not in `known` as absent, although the real rows may have it.
        let is_known =
            |path: &Vec<String>| path.first().is_some_and(|name| known.get(name).is_some());
        let is_decidable = self.optional_paths.iter().all(is_known)
            && !self.required_paths.iter().any(Vec::is_empty);
        is_decidable
            && matches!(
                self.try_evaluate(known.into(), |value| value.to_bool()),
                Ok(None | Some(false))
            )
    }

    /// Returns the type of the expression's values for rows that have this schema, if that is
    /// known.
    pub(crate) fn value_type(&self, schema: &RowSchema) -> Option<FieldRef> {
        types::type_of(&self.root, &|path| schema.type_at(path))
    }

    /// Returns the schema of the expression's values. An expression that is just a field keeps that
    /// field's nested fields, and a call of `capture` has a field for each named group of its
    /// regular expression.
    pub(crate) fn schema(&self, input: &RowSchema) -> RowSchema {
        if let Node::Capture(_, pattern) = &*self.root
            && pattern.group_names().next().is_some()
        {
            return RowSchema::of_struct(pattern.group_names());
        }
        input
            .schema_at(self.bare_path.as_deref())
            .with_type(self.value_type(input))
    }

    /// Returns the rule by which the expression's values are compared as part of a grouping or join
    /// key: by spelling (character by character), or by meaning (so that `1.5` equals `1.50`).
    /// `is_first_revision` says that the job first started under version 0 of those rules, which it
    /// must keep so that its checkpoints stay valid.
    pub(crate) fn key_rule(&self, is_first_revision: bool) -> KeyRule {
        match &*self.root {
            _ if is_first_revision => KeyRule::FirstRevision,
            _ if self.is_paired_with_string => KeyRule::BySpelling,
            Node::Call(function, _) if function.name == "string" => KeyRule::BySpelling,
            _ => KeyRule::ByMeaning,
        }
    }

    /// Returns an error that identifies the row by its file and line, or else by its content.
    #[cold]
    fn error_for_row(&self, error: &EvalError, row: RowView<'_>) -> Error {
        let row = row.to_row();
        let help = match error {
            EvalError::Missing(_) => {
                "if only some rows have the field, write `coalesce(FIELD, DEFAULT)`"
            }
            EvalError::Other(_) => {
                "correct the input, or first remove such rows with a `filter` that uses `isNumber`, \
                 `isTime` or `matches`"
            }
        };
        let which_row = match &row.origin {
            Some(origin) => origin.to_string(),
            None => {
                let start: String = format!("{row:?}")
                    .chars()
                    .take(MAX_SHOWN_ROW_CHARS)
                    .collect();
                format!("the row {start}")
            }
        };
        Error::failed(format_args!("in `{}`, for {which_row}: {error}", self.text)).help(help)
    }
}

/// Writes the expression's text. Checkpoints store this output as part of the name of a `combine`
/// step's combiner, so it must not change.
impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Expression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// The two texts that the YAML deserializer gives to a struct whose serde name is the value
        /// of `EXPRESSION_NEWTYPE`: the expression with its variables substituted, and as written.
        #[derive(serde::Deserialize)]
        #[serde(rename = "Expression")]
        struct Texts((String, String));
        // `rename` takes only a literal, so check that the literal agrees with the constant.
        const _: () = assert!(matches!(EXPRESSION_NEWTYPE.as_bytes(), b"Expression"));

        let Texts((substituted, as_written)) = Texts::deserialize(deserializer)?;
        Self::parse(&substituted, &as_written).map_err(de::Error::custom)
    }
}
