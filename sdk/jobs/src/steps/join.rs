//! `join`: each row with those of another step that have its key, nested under that step's name.

use panewise::prelude::*;
use panewise::{Error, Result};
use serde::Deserialize;

use super::Transform;
use crate::context::Context;
use crate::expression::Expression;
use crate::length::Length;
use crate::mistake::mistake;
use crate::row::Row;
use crate::rows::{Rows, Windows};
use crate::value::Value;

#[derive(Deserialize)]
struct Join {
    with: String,
    on: Vec<Expression>,
    other_on: Option<Vec<Expression>>,
    #[serde(default)]
    rule: Rule,
    #[serde(default)]
    keep_unmatched: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Rule {
    #[default]
    ByWindow,
    Between {
        least: Length,
        most: Length,
    },
    Within {
        before: Length,
        after: Length,
    },
    AsOf,
    Latest,
    Tables,
}

/// Keys are text, so that a number in JSON meets the same one in CSV. As under `==`, 1.50 is 1.5, and 007 is not 7.
fn text(part: Value) -> Result<String, String> {
    let has_decimals = part.text().contains(['.', ','])
        && !matches!(part.text().as_bytes(), [b'0', b'0'..=b'9', ..]);
    let number = (has_decimals && matches!(part, Value::Text(..)))
        .then(|| part.number().ok())
        .flatten();
    Ok(number
        .map_or(part, Value::Number)
        .key()?
        .text()
        .into_owned())
}

/// A key with an empty part has its side, and meets nothing.
fn keyed(rows: Rows, on: Vec<Expression>, side: u8) -> PCollection<((Vec<String>, u8), Row)> {
    rows.keyed.try_map(move |(_, row)| {
        let parts = on
            .iter()
            .map(|part| part.evaluate_as(&row, text))
            .collect::<Result<Vec<_>>>()?;
        let side = if parts.iter().any(String::is_empty) {
            side
        } else {
            0
        };
        Ok::<_, Error>(((parts, side), row))
    })
}

#[typetag::deserialize(name = "join")]
impl Transform for Join {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let (other, other_on) = (
            context.rows(&self.with)?,
            self.other_on.as_ref().unwrap_or(&self.on),
        );
        context.check(&rows, &self.on)?;
        context.check(&other, other_on)?;
        if other_on.len() != self.on.len() {
            return Err(
                mistake("`on` and `other_on` have different numbers of fields")
                    .help("give one in each for every part of the key"),
            );
        }
        let (mut scope, name) = (rows.scope.clone(), self.with.clone());
        scope.nest(&name, other.scope.clone())?;

        let windows = match self.rule {
            Rule::ByWindow => rows
                .check_window()
                .and(other.check_window())
                .map(|()| rows.windows)?,
            _ if rows.keyed.shape().strategy.window.is_global() => rows.windows,
            _ => Windows::Lost,
        };
        let join = keyed(rows, self.on.clone(), 1).join(keyed(other, other_on.clone(), 2));
        macro_rules! pairs {
            ($pairing:expr) => {
                match self.keep_unmatched {
                    true => $pairing.left_outer(),
                    false => $pairing
                        .inner()
                        .map_values(|(own, other)| (own, Some(other))),
                }
            };
        }
        let pairs = match self.rule {
            Rule::ByWindow => pairs!(join.by_window()),
            Rule::Between { least, most } => pairs!(join.between(least.0, most.0)),
            Rule::Within { before, after } => pairs!(join.within(before.0, after.0)),
            Rule::AsOf => pairs!(join.as_of()),
            Rule::Latest => pairs!(join.latest()),
            Rule::Tables => pairs!(join.tables()),
        };
        let joined = pairs.try_map(move |(_, (mut row, other))| {
            if row.get(&name).is_some() {
                return Err(mistake(format_args!("a row has a field `{name}` already"))
                    .help("give the other step another name"));
            }
            row.set(&name, other.map_or(Value::Null, Value::from));
            Ok(row)
        });
        Ok(Rows {
            windows,
            ..Rows::new(joined, scope)
        })
    }
}
