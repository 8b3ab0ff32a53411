//! `combine`: a grouping, with a column for each aggregate.

use panewise::Result;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

use super::Transform;
use super::aggregate::{Aggregate, State, Tally};
use crate::context::Context;
use crate::expression::{Expression, Named};
use crate::mistake::mistake;
use crate::row::{Row, WINDOW_FIELDS, parts};
use crate::rows::{Rows, Windows};
use crate::scope::Scope;
use crate::value::Value;

#[derive(Clone, Deserialize)]
struct Combine {
    #[serde(default)]
    by: Named<Expression>,
    #[serde(default)]
    fields: Named<Aggregate>,
}

/// A value for each field, and after those the key, if that is not plain text.
type Values = Vec<Value>;

#[derive(Clone, Serialize, Deserialize)]
struct Totals {
    fields: Vec<State>,
    /// Rows are grouped by the text of their keys. These are the keys that were something else, so that a number stays one.
    keys: Tally,
}

impl Combine {
    fn add_times(&self, totals: &mut Totals, values: &[Value], times: i64) {
        for ((aggregate, state), value) in self.fields.values().zip(&mut totals.fields).zip(values)
        {
            state.add(aggregate, value, times);
        }
        values
            .iter()
            .skip(totals.fields.len())
            .for_each(|key| totals.keys.add(key, times));
    }

    fn take(&self, row: &Row) -> Result<(Value, Values)> {
        let mut values: Values = self
            .fields
            .values()
            .map(|aggregate| aggregate.input(row))
            .collect::<Result<_>>()?;
        let part = |part: &Expression| part.evaluate_as(row, Value::key);
        let key = match &self.by.0[..] {
            [(_, only)] => part(only)?,
            _ => Value::List(self.by.values().map(part).collect::<Result<_>>()?),
        };
        let text = key.grouped();
        values.extend((key != text).then_some(key));
        Ok((text, values))
    }
}

impl CombineFn<Values> for Combine {
    type Accumulator = Totals;
    type Output = Values;

    fn empty(&self) -> Totals {
        Totals {
            fields: self.fields.values().map(Aggregate::empty).collect(),
            keys: Tally::default(),
        }
    }

    fn add(&self, totals: &mut Totals, values: &Values) {
        self.add_times(totals, values, 1);
    }

    fn merge(&self, totals: &mut Totals, other: Totals) {
        for ((aggregate, state), other) in self
            .fields
            .values()
            .zip(&mut totals.fields)
            .zip(other.fields)
        {
            state.merge(aggregate, other);
        }
        totals.keys.merge(&other.keys);
    }

    fn result(&self, totals: &Totals) -> Result<Values, BoxError> {
        let results = self
            .fields
            .values()
            .zip(&totals.fields)
            .map(|(aggregate, state)| state.result(aggregate));
        Ok(results
            .chain(totals.keys.least().cloned().map(Ok))
            .collect::<Result<_>>()?)
    }

    fn has_inverse(&self) -> bool {
        !self
            .fields
            .values()
            .any(|aggregate| matches!(aggregate, Aggregate::Min(_) | Aggregate::Max(_)))
    }

    fn retract(&self, totals: &mut Totals, values: &Values) -> Result<(), BoxError> {
        self.add_times(totals, values, -1);
        Ok(())
    }

    /// A checkpoint of other aggregates or keys is refused.
    fn name(&self) -> String {
        let fields = Vec::from_iter(self.fields.values().map(Aggregate::describe));
        format!(
            "{} by {:?}",
            fields.join(", "),
            Vec::from_iter(self.by.values())
        )
    }
}

#[typetag::deserialize(name = "combine")]
impl Transform for Combine {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        context.check(
            &rows,
            self.by
                .values()
                .chain(self.fields.values().filter_map(Aggregate::expression)),
        )?;
        rows.check_window()?;
        let window_fields = if rows.keyed.shape().strategy.window.is_global() {
            &[][..]
        } else {
            &WINDOW_FIELDS
        };
        let names = Vec::from_iter(
            window_fields
                .iter()
                .copied()
                .chain(self.by.names())
                .chain(self.fields.names()),
        );
        if let Some((_, name)) = names
            .iter()
            .enumerate()
            .find(|(at, name)| names[..*at].contains(name))
        {
            return Err(
                mistake(format_args!("its rows would have two fields `{name}`"))
                    .help("rename one, as in `by: {NAME: FIELD}`"),
            );
        } else if self.by.0.is_empty() && self.fields.0.is_empty() {
            return Err(mistake("it has nothing to compute")
                .help("write `combine: {by: [KEY], fields: {rows: count}}`, for example"));
        }
        let (scope, key) = (
            Scope::closed(names.clone()),
            Vec::from_iter(self.by.names().map(String::from)),
        );
        let (combine, names, count) = (
            self.clone(),
            Vec::from_iter(names.into_iter().map(String::from)),
            key.len(),
        );
        let fields = self.fields.0.len();
        let results = rows
            .keyed
            .try_map(move |(_, row)| combine.take(&row))
            .combine_per_key(self.clone());
        let keyed = results.map_values_with(move |text, mut results, window| {
            let key = (results.len() > fields).then(|| results.pop()).flatten();
            let ends = [window.start, window.end]
                .map(Value::Time)
                .into_iter()
                .take(window_fields.len());
            let key = parts(key.as_ref().unwrap_or(text), count).iter().cloned();
            Row::from_iter(
                names
                    .iter()
                    .map(String::as_str)
                    .zip(ends.chain(key).chain(results)),
            )
        });
        Ok(Rows {
            keyed,
            key,
            scope,
            windows: Windows::Plain,
        })
    }
}
