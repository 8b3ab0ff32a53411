//! Expressions in CEL's syntax. The `cel` crate parses them. They are evaluated here, since its numbers are not decimal, and a
//! CSV field has no type until it is used.

mod compile;
mod functions;
mod operators;

use std::fmt;
use std::sync::Arc;

use panewise::{Error, Result};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::row::Row;
use crate::value::Value;
use crate::yaml::{EXPRESSION, open_quote};
use compile::{Code, Compiler, Frame};
pub(crate) use functions::float;

/// How much of a row an error shows.
const SHOWN: usize = 200;
const LONGEST: usize = 4000;
const DEEPEST: u16 = 64;
/// The parser recurses for each operator of a chain.
const STACK: usize = 256 << 20;

/// An expression over the fields of a row, which deserialises from its text in a job file.
///
/// Pass it to [`Context::check`](crate::Context::check), so that a field which is not there is reported before the job runs.
#[derive(Clone)]
pub struct Expression {
    /// As it is written, without the values of its variables.
    pub(crate) text: Arc<str>,
    code: Code,
    /// The fields that it needs, each with the nested ones that it goes on to.
    pub(crate) paths: Vec<Vec<String>>,
    /// The same for those that it only tests for.
    pub(crate) optional: Vec<Vec<String>>,
    /// The path, if it is no more than one.
    pub(crate) path: Option<Vec<String>>,
}

#[derive(Debug)]
pub(crate) enum Fault {
    Missing(String),
    Other(String),
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

/// What may be wrong with text that does not parse.
fn likely_slip(text: &str) -> &'static str {
    if text.matches('(').count() > text.matches(')').count() {
        "close the bracket; within YAML's braces a comma ends the value, unless that has quotes round it"
    } else if text.contains('\\') {
        "write a backslash twice, or the text as `r\"…\"`"
    } else {
        "write `==`, `!=`, `&&` and `||`, and text within quotes"
    }
}

fn bare_date(text: &str) -> Option<&str> {
    let date = regex_lite::Regex::new(r"\b(19|20)\d\d[-/]\d\d[-/]\d\d\b").ok()?;
    date.find_iter(text)
        .find(|date| open_quote(&text[..date.start()]).is_none())
        .map(|date| date.as_str())
}

impl Expression {
    fn parse(filled: &str, text: &str) -> Result<Self, String> {
        if filled.len() > LONGEST {
            return Err(format!(
                "an expression is longer than the limit of {LONGEST} bytes; compute it in several steps"
            ));
        }
        if let Some(date) = bare_date(filled) {
            return Err(format!(
                "in `{text}`: {date} would be arithmetic; write a date within quotes"
            ));
        }
        let parse = || {
            let parser = cel::parser::Parser::new()
                .max_recursion_depth(DEEPEST)
                .error_recovery_limit(1)
                .enable_ident_escape_syntax(true);
            let tree = parser.parse(filled).map_err(|errors| {
                let (cause, column) = errors
                    .errors
                    .first()
                    .map_or(("", 0), |error| (&*error.msg, error.pos.1));
                let cause = cause
                    .trim_start_matches("Syntax error: ")
                    .split(" expecting {")
                    .next()
                    .unwrap_or_default();
                format!(
                    "`{text}` is not a valid expression: {cause}, at letter {column}; {}",
                    likely_slip(text)
                )
            })?;
            let mut compiler = Compiler::default();
            let code = compiler
                .compile(&tree)
                .map_err(|cause| format!("in `{text}`: {cause}"))?;
            Ok(Self {
                text: text.into(),
                code,
                path: compiler.path(&tree),
                paths: compiler.paths,
                optional: compiler.optional,
            })
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(STACK)
                .spawn_scoped(scope, parse)
                .map_err(|error| error.to_string())?;
            thread
                .join()
                .unwrap_or_else(|_| Err(format!("`{text}` is not a valid expression")))
        })
    }

    /// Its value for a row.
    pub fn evaluate(&self, row: &Row) -> Result<Value> {
        self.evaluate_as(row, Ok)
    }

    pub(crate) fn evaluate_as<T>(
        &self,
        row: &Row,
        convert: impl FnOnce(Value) -> Result<T, String>,
    ) -> Result<T> {
        self.try_on(row, convert).map_err(|fault| {
            let (cause, help) = match fault {
                Fault::Missing(cause) => (
                    cause,
                    "if only some rows have it, write `coalesce(FIELD, DEFAULT)`",
                ),
                Fault::Other(cause) => (
                    cause,
                    "correct the input, or `filter` such rows out first, as by `isNumber(FIELD)`",
                ),
            };
            let place = row.origin.as_ref().map_or_else(
                || {
                    format!(
                        "the row {}",
                        String::from_iter(format!("{row:?}").chars().take(SHOWN))
                    )
                },
                ToString::to_string,
            );
            Error::failed(format_args!("in `{}`, for {place}: {cause}", self.text)).help(help)
        })
    }

    pub(crate) fn try_on<T>(
        &self,
        row: &Row,
        convert: impl FnOnce(Value) -> Result<T, String>,
    ) -> Result<T, Fault> {
        (self.code)(&Frame { row, local: None }).and_then(|value| Ok(convert(value)?))
    }
}

impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Expression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        #[serde(rename = "Expression")]
        struct Texts((String, String));
        const _: () = assert!(matches!(EXPRESSION.as_bytes(), b"Expression"));

        let Texts((filled, text)) = Texts::deserialize(deserializer)?;
        Self::parse(&filled, &text).map_err(de::Error::custom)
    }
}

/// Things with names, in order. In a list, a field has its own name.
#[derive(Clone, Debug)]
pub(crate) struct Named<T>(pub(crate) Vec<(String, T)>);

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Named<T> {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }
}

/// What can be written in a list or a map of fields.
pub(crate) trait Field: Sized {
    /// The field that a bare name stands for, or a name without a value.
    fn of(expression: Expression) -> Option<Self>;
}

impl Field for Expression {
    fn of(expression: Self) -> Option<Self> {
        Some(expression)
    }
}

impl<'de, T: Field + Deserialize<'de>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<T: Field> Named<T> {
    fn push_bare<E: de::Error>(&mut self, bare: Expression) -> Result<(), E> {
        let (name, unnamed) = (
            bare.path.iter().flatten().last().cloned(),
            format!("`{bare:?}` needs a name and a value, as in `{{NAME: VALUE}}`"),
        );
        let (name, field) = name.zip(T::of(bare)).ok_or_else(|| E::custom(unnamed))?;
        self.push(name, field)
    }

    fn push<E: de::Error>(&mut self, name: String, field: T) -> Result<(), E> {
        if self.0.iter().any(|(own, _)| *own == name) {
            return Err(E::custom(format_args!(
                "two fields are named `{name}`; name each, as in `{{NAME: VALUE}}`"
            )));
        }
        self.0.push((name, field));
        Ok(())
    }
}

impl<'de, T: Field + Deserialize<'de>> Visitor<'de> for Named<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a map of fields")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(bare) = items.next_element()? {
            self.push_bare(bare)?;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, field)) = entries.next_entry::<String, Option<T>>()? {
            match field {
                Some(field) => self.push(name, field)?,
                None => {
                    self.push_bare(Expression::parse(&name, &name).map_err(de::Error::custom)?)?
                }
            }
        }
        Ok(self)
    }
}
