//! `combine`: a grouping, with a column for each aggregate.

use std::collections::BTreeMap;

use panewise::prelude::*;
use panewise::{Error, Result};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::Transform;
use crate::context::Context;
use crate::expression::{Expression, Field, Named, float};
use crate::mistake::mistake;
use crate::rows::Rows;
use crate::scope::Scope;
use crate::value::{Row, Value, WINDOW_FIELDS};

#[derive(Clone, Deserialize)]
struct Combine {
    #[serde(default)]
    by: Named<Expression>,
    #[serde(default)]
    fields: Named<Aggregate>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Aggregate {
    Count(Option<Expression>),
    Sum(Expression),
    Mean(Expression),
    Min(Expression),
    Max(Expression),
    CountDistinct(Expression),
}

impl Field for Aggregate {
    fn of(bare: Expression) -> Option<Self> {
        (&*bare.text == "count").then_some(Self::Count(None))
    }
}

impl Aggregate {
    fn expression(&self) -> Option<&Expression> {
        match self {
            Self::Count(of) => of.as_ref(),
            Self::Sum(of) | Self::Mean(of) | Self::Min(of) | Self::Max(of) | Self::CountDistinct(of) => {
                Some(of)
            }
        }
    }

    /// What a row gives it, which is null if the row is left out.
    fn input(&self, row: &Row) -> Result<Value> {
        let Some(expression) = self.expression() else { return Ok(true.into()) };
        expression.evaluate_as(row, |value| match self {
            _ if value.is_empty() => Ok(Value::Null),
            Self::Count(_) => {
                Ok(if value.text().eq_ignore_ascii_case("false") { Value::Null } else { true.into() })
            }
            Self::Sum(_) | Self::Mean(_) => value.number().map(Value::Number),
            Self::Min(_) | Self::Max(_) => value.quantity(),
            Self::CountDistinct(_) => value.key(),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Count(i64),
    /// For each number of decimals, in order: how many values have that, and the sum of their digits. So nothing is rounded, and a
    /// value that is retracted leaves no decimals behind.
    Sum(Vec<(u32, i64, i128)>),
    Best(Value),
    Distinct(BTreeMap<Value, i64>),
}

fn add_digits(totals: &mut Vec<(u32, i64, i128)>, (scale, count, digits): (u32, i64, i128)) {
    match totals.binary_search_by_key(&scale, |total| total.0) {
        Ok(at) if totals[at].1 + count == 0 => _ = totals.remove(at),
        // Digits have 96 bits, so billions of the largest fit.
        Ok(at) => totals[at] = (scale, totals[at].1 + count, totals[at].2.wrapping_add(digits)),
        Err(at) => totals.insert(at, (scale, count, digits)),
    }
}

fn total(totals: &[(u32, i64, i128)]) -> Result<Decimal, BoxError> {
    let add = |sum: Decimal, &(mut scale, _, mut digits): &(u32, i64, i128)| {
        while digits.unsigned_abs() >> 96 != 0 && scale > 0 {
            (scale, digits) = (scale - 1, digits / 10);
        }
        let part = Decimal::try_from_i128_with_scale(digits, scale).ok()?;
        let mut sum = sum.checked_add(part)?;
        sum.rescale(scale.max(sum.scale()));
        Some(sum)
    };
    Ok(totals.iter().try_fold(Decimal::ZERO, add).ok_or("a sum has over 28 digits before its point")?)
}

impl State {
    fn add(&mut self, aggregate: &Aggregate, value: &Value, times: i64) {
        // Of 1.5 and 1.50 the same one must win in any order.
        let rank = |value: &Value| if let Value::Number(number) = value { number.scale() } else { 0 };
        match (self, value) {
            (_, Value::Null) => {}
            (Self::Count(count), _) => *count += times,
            (Self::Sum(totals), Value::Number(number)) => {
                add_digits(totals, (number.scale(), times, number.mantissa() * i128::from(times)))
            }
            (Self::Sum(_), _) => {}
            (Self::Best(best), _) => {
                let order =
                    if matches!(aggregate, Aggregate::Max(_)) { value.cmp(best) } else { (*best).cmp(value) };
                if *best == Value::Null || order.then(rank(value).cmp(&rank(best))).is_gt() {
                    *best = value.clone();
                }
            }
            (Self::Distinct(counts), _) => match counts.get(value).unwrap_or(&0) + times {
                0 => _ = counts.remove(value),
                count => _ = counts.insert(value.clone(), count),
            },
        }
    }
}

impl Combine {
    fn add_times(&self, states: &mut [State], values: &[Value], times: i64) {
        self.fields
            .values()
            .zip(states)
            .zip(values)
            .for_each(|((aggregate, state), value)| state.add(aggregate, value, times));
    }
}

impl CombineFn<Vec<Value>> for Combine {
    type Accumulator = Vec<State>;
    type Output = Row;

    fn empty(&self) -> Vec<State> {
        Vec::from_iter(self.fields.values().map(|aggregate| match aggregate {
            Aggregate::Count(_) => State::Count(0),
            Aggregate::Sum(_) | Aggregate::Mean(_) => State::Sum(Vec::new()),
            Aggregate::Min(_) | Aggregate::Max(_) => State::Best(Value::Null),
            Aggregate::CountDistinct(_) => State::Distinct(BTreeMap::new()),
        }))
    }

    fn add(&self, states: &mut Vec<State>, values: &Vec<Value>) {
        self.add_times(states, values, 1);
    }

    fn merge(&self, states: &mut Vec<State>, others: Vec<State>) {
        for ((aggregate, state), other) in self.fields.values().zip(states).zip(others) {
            match (state, other) {
                (State::Sum(totals), State::Sum(others)) => {
                    others.into_iter().for_each(|other| add_digits(totals, other))
                }
                (state, State::Count(count)) => state.add(aggregate, &true.into(), count),
                (state, State::Best(best)) => state.add(aggregate, &best, 1),
                (state, State::Distinct(counts)) => {
                    counts.iter().for_each(|(value, &count)| state.add(aggregate, value, count))
                }
                (_, State::Sum(_)) => {}
            }
        }
    }

    fn result(&self, states: &Vec<State>) -> Result<Row, BoxError> {
        let field = |((name, aggregate), state): (&(String, Aggregate), &State)| {
            let value = match (aggregate, state) {
                (_, State::Count(count)) => (*count).into(),
                (Aggregate::Mean(_), State::Sum(totals)) => total(totals)?
                    .checked_div(totals.iter().map(|total| total.1).sum::<i64>().into())
                    .map_or(Value::Null, float),
                (_, State::Sum(totals)) => total(totals)?.into(),
                (_, State::Best(best)) => best.clone(),
                (_, State::Distinct(counts)) => (counts.len() as u64).into(),
            };
            Ok((name.clone(), value))
        };
        self.fields.0.iter().zip(states).map(field).collect()
    }

    fn has_inverse(&self) -> bool {
        !self.fields.values().any(|aggregate| matches!(aggregate, Aggregate::Min(_) | Aggregate::Max(_)))
    }

    fn retract(&self, states: &mut Vec<State>, values: &Vec<Value>) -> Result<(), BoxError> {
        self.add_times(states, values, -1);
        Ok(())
    }

    /// A checkpoint of other aggregates or keys is refused.
    fn name(&self) -> String {
        let describe = |aggregate: &Aggregate| {
            let sort = match aggregate {
                Aggregate::Count(_) => "count",
                Aggregate::Sum(_) => "sum",
                Aggregate::Mean(_) => "mean",
                Aggregate::Min(_) => "min",
                Aggregate::Max(_) => "max",
                Aggregate::CountDistinct(_) => "count_distinct",
            };
            format!("{sort}({})", aggregate.expression().map_or("", |of| &of.text))
        };
        format!(
            "{} by {:?}",
            Vec::from_iter(self.fields.values().map(describe)).join(", "),
            Vec::from_iter(self.by.values())
        )
    }
}

#[typetag::deserialize(name = "combine")]
impl Transform for Combine {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        context
            .check(&rows, self.by.values().chain(self.fields.values().filter_map(Aggregate::expression)))?;
        let window_fields =
            if rows.keyed.shape().strategy.window.is_global() { &[][..] } else { &WINDOW_FIELDS };
        let names =
            Vec::from_iter(window_fields.iter().copied().chain(self.by.names()).chain(self.fields.names()));
        if let Some((_, name)) = names.iter().enumerate().find(|(at, name)| names[..*at].contains(name)) {
            return Err(mistake(format_args!("its rows would have two fields `{name}`"))
                .help("rename one, as in `by: {NAME: FIELD}`"));
        } else if self.by.0.is_empty() && self.fields.0.is_empty() {
            return Err(mistake("it has nothing to compute")
                .help("write `combine: {by: [KEY], fields: {rows: count}}`, for example"));
        }
        let mut scope = Scope::closed(names);
        scope.is_table = true;

        let (by, fields) = (self.by.clone(), self.fields.clone());
        let inputs = rows.keyed.try_map(move |(_, row)| {
            let inputs =
                fields.values().map(|aggregate| aggregate.input(&row)).collect::<Result<Vec<_>>>()?;
            let part = |part: &Expression| part.evaluate_as(&row, Value::key);
            let key = match &by.0[..] {
                [(_, only)] => part(only)?,
                _ => Value::List(by.values().map(part).collect::<Result<_>>()?),
            };
            Ok::<_, Error>((key, inputs))
        });
        let key = Vec::from_iter(self.by.names().map(String::from));
        let names = key.clone();
        let keyed = inputs.combine_per_key(self.clone()).map_values_with(move |key, results, window| {
            let mut row = Row(Vec::with_capacity(window_fields.len() + names.len() + results.0.len()));
            window_fields.iter().zip([window.start, window.end]).for_each(|(name, time)| row.set(name, time));
            Row::of_key(&names, key)
                .0
                .into_iter()
                .chain(results.0)
                .for_each(|(name, value)| row.set(&name, value));
            row
        });
        Ok(Rows { keyed, key, scope })
    }
}
