//! The fields of a `combine`: what each takes from a row, keeps and gives.

use std::collections::BTreeMap;
use std::mem::discriminant;

use panewise::{Error, Result};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::expression::{Expression, Field, float};
use crate::row::Row;
use crate::value::Value;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aggregate {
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
    pub(super) fn expression(&self) -> Option<&Expression> {
        match self {
            Self::Count(of) => of.as_ref(),
            Self::Sum(of)
            | Self::Mean(of)
            | Self::Min(of)
            | Self::Max(of)
            | Self::CountDistinct(of) => Some(of),
        }
    }

    pub(super) fn describe(&self) -> String {
        let sort = match self {
            Self::Count(_) => "count",
            Self::Sum(_) => "sum",
            Self::Mean(_) => "mean",
            Self::Min(_) => "min",
            Self::Max(_) => "max",
            Self::CountDistinct(_) => "count_distinct",
        };
        format!("{sort}({})", self.expression().map_or("", |of| &of.text))
    }

    pub(super) fn empty(&self) -> State {
        match self {
            Self::Count(_) => State::Count(0),
            Self::Sum(_) | Self::Mean(_) => State::Sum(Vec::new()),
            Self::Min(_) | Self::Max(_) => State::Best(Value::Null),
            Self::CountDistinct(_) => State::Distinct(Tally::default()),
        }
    }

    /// What a row gives it, which is null if the row is left out.
    pub(super) fn input(&self, row: &Row) -> Result<Value> {
        let Some(expression) = self.expression() else {
            return Ok(true.into());
        };
        expression.evaluate_as(row, |value| match self {
            _ if value.is_empty() => Ok(Value::Null),
            Self::Count(_) => Ok(if value.text().eq_ignore_ascii_case("false") {
                Value::Null
            } else {
                true.into()
            }),
            Self::Sum(_) | Self::Mean(_) => value.number().map(Value::Number),
            Self::Min(_) | Self::Max(_) => value.quantity(),
            Self::CountDistinct(_) => value.key().map(|key| key.grouped()),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Count(i64),
    /// For each number of decimals, in order: how many values have that, and the sum of their digits. So nothing is rounded, and a
    /// value that is retracted leaves no decimals behind.
    Sum(Vec<(u32, i64, i128)>),
    Best(Value),
    /// It has met values of two sorts, of which neither is the greater.
    Mixed,
    Distinct(Tally),
}

fn add_digits(totals: &mut Vec<(u32, i64, i128)>, (scale, count, digits): (u32, i64, i128)) {
    match totals.binary_search_by_key(&scale, |total| total.0) {
        Ok(at) if totals[at].1 + count == 0 => _ = totals.remove(at),
        // Digits have 96 bits, so billions of the largest fit.
        Ok(at) => {
            totals[at] = (
                scale,
                totals[at].1 + count,
                totals[at].2.wrapping_add(digits),
            )
        }
        Err(at) => totals.insert(at, (scale, count, digits)),
    }
}

fn total(totals: &[(u32, i64, i128)]) -> Result<Decimal> {
    let add = |sum: Decimal, &(mut scale, _, mut digits): &(u32, i64, i128)| {
        while digits.unsigned_abs() >> 96 != 0 && scale > 0 {
            (scale, digits) = (scale - 1, digits / 10);
        }
        let part = Decimal::try_from_i128_with_scale(digits, scale).ok()?;
        let mut sum = sum.checked_add(part)?;
        sum.rescale(scale.max(sum.scale()));
        Some(sum)
    };
    totals.iter().try_fold(Decimal::ZERO, add).ok_or_else(|| {
        Error::failed("a sum has over 28 digits before its point").help("divide the values first")
    })
}

impl State {
    pub(super) fn add(&mut self, aggregate: &Aggregate, value: &Value, times: i64) {
        // Of 1.5 and 1.50 the same one must win in any order.
        let rank = |value: &Value| {
            if let Value::Number(number) = value {
                number.scale()
            } else {
                0
            }
        };
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Mixed, _) => {}
            (Self::Count(count), _) => *count += times,
            (Self::Sum(totals), Value::Number(number)) => add_digits(
                totals,
                (number.scale(), times, number.mantissa() * i128::from(times)),
            ),
            (Self::Sum(_), _) => {}
            (Self::Best(best), _)
                if *best != Value::Null && discriminant(best) != discriminant(value) =>
            {
                *self = Self::Mixed
            }
            (Self::Best(best), _) => {
                let order = if matches!(aggregate, Aggregate::Max(_)) {
                    value.cmp(best)
                } else {
                    (*best).cmp(value)
                };
                if *best == Value::Null || order.then(rank(value).cmp(&rank(best))).is_gt() {
                    *best = value.clone();
                }
            }
            (Self::Distinct(tally), _) => tally.add(value, times),
        }
    }

    pub(super) fn merge(&mut self, aggregate: &Aggregate, other: Self) {
        match (self, other) {
            (Self::Sum(totals), Self::Sum(others)) => others
                .into_iter()
                .for_each(|other| add_digits(totals, other)),
            (Self::Distinct(tally), Self::Distinct(other)) => tally.merge(&other),
            (state, Self::Count(count)) => state.add(aggregate, &true.into(), count),
            (state, Self::Best(best)) => state.add(aggregate, &best, 1),
            (state, Self::Mixed) => *state = Self::Mixed,
            (_, Self::Sum(_) | Self::Distinct(_)) => {}
        }
    }

    pub(super) fn result(&self, aggregate: &Aggregate) -> Result<Value> {
        Ok(match (aggregate, self) {
            (_, Self::Count(count)) => (*count).into(),
            (Aggregate::Mean(_), Self::Sum(totals)) => total(totals)?
                .checked_div(totals.iter().map(|total| total.1).sum::<i64>().into())
                .map_or(Value::Null, float),
            (_, Self::Sum(totals)) => total(totals)?.into(),
            (_, Self::Best(best)) => best.clone(),
            (_, Self::Distinct(tally)) => (tally.0.len() as u64).into(),
            (_, Self::Mixed) => {
                let cause = format!(
                    "`{}` has met more than one of numbers, times and durations",
                    aggregate.describe()
                );
                return Err(Error::failed(cause)
                    .help("correct the input, or `filter` the odd rows out first"));
            }
        })
    }
}

/// How often each value has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Tally(BTreeMap<Value, i64>);

impl Tally {
    pub(super) fn add(&mut self, value: &Value, times: i64) {
        match self.0.get(value).unwrap_or(&0) + times {
            0 => _ = self.0.remove(value),
            count => _ = self.0.insert(value.clone(), count),
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(value, &count)| self.add(value, count));
    }

    pub(super) fn least(&self) -> Option<&Value> {
        self.0.keys().next()
    }
}
