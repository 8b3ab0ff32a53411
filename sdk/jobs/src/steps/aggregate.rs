//! The aggregates of a `combine` step, such as `count` and `sum`, and their accumulators.
//!
//! A value is added to an accumulator with a *weight*. The weight is 1 for a new value, and -1 for
//! a value that is retracted.
//!
//! `combine` is the step of a job file that groups rows by key and window. A value is *empty* if it
//! is null or empty text.

use std::collections::BTreeMap;
use std::mem::discriminant;

use panewise::{Error, Result};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::expression::{Expression, FromBareName};
use crate::value::Value;
use crate::value::row::Row;

/// The number of bits in the mantissa of a [`Decimal`].
const MANTISSA_BITS: u32 = 96;

/// One of the `fields` of a `combine`. Every aggregate skips empty values.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aggregate {
    /// The number of rows, or the number of rows for which the expression is neither empty nor
    /// false.
    Count(Option<Expression>),
    Sum(Expression),
    Mean(Expression),
    Min(Expression),
    Max(Expression),
    CountDistinct(Expression),
}

/// Lets a job file write just `count` in a list of fields, for a count of rows with that name.
impl FromBareName for Aggregate {
    fn from_bare_name(name: Expression) -> Option<Self> {
        match &*name.text {
            "count" => Some(Self::Count(None)),
            _ => None,
        }
    }
}

impl Aggregate {
    /// Returns the expression whose values are aggregated. A count of rows has none.
    pub(super) fn expression(&self) -> Option<&Expression> {
        match self {
            Self::Count(expression) => expression.as_ref(),
            Self::Sum(expression)
            | Self::Mean(expression)
            | Self::Min(expression)
            | Self::Max(expression)
            | Self::CountDistinct(expression) => Some(expression),
        }
    }

    /// Returns text such as `sum(price)`. Checkpoints store this text, so it must not change.
    pub(super) fn describe(&self) -> String {
        let function = match self {
            Self::Count(_) => "count",
            Self::Sum(_) => "sum",
            Self::Mean(_) => "mean",
            Self::Min(_) => "min",
            Self::Max(_) => "max",
            Self::CountDistinct(_) => "count_distinct",
        };
        let argument = self.expression().map_or("", |expression| &expression.text);
        format!("{function}({argument})")
    }

    pub(super) fn empty_accumulator(&self) -> Accumulator {
        match self {
            Self::Count(_) => Accumulator::Count(0),
            Self::Sum(_) | Self::Mean(_) => Accumulator::Sum(Vec::new()),
            Self::Min(_) | Self::Max(_) => Accumulator::Best(Value::Null),
            Self::CountDistinct(_) => Accumulator::Distinct(ValueCounts::default()),
        }
    }

    /// Returns the value that a row contributes, or null if the aggregate skips the row.
    pub(super) fn input(&self, row: &Row) -> Result<Value> {
        let Some(expression) = self.expression() else {
            return Ok(true.into());
        };
        // `to_quantity` gives a number, a time or a duration. Distinct values are compared by the
        // text of their canonical form, as the keys of a `combine` are.
        expression.evaluate_as(row, |value| match self {
            _ if value.is_empty() => Ok(Value::Null),
            Self::Count(_) if value.text().eq_ignore_ascii_case("false") => Ok(Value::Null),
            Self::Count(_) => Ok(true.into()),
            Self::Sum(_) | Self::Mean(_) => value.number().map(Value::Number),
            Self::Min(_) | Self::Max(_) => value.to_quantity(),
            Self::CountDistinct(_) => value.into_key().map(|key| key.to_group_key()),
        })
    }
}

/// The accumulator of one aggregate, for one key and window. Checkpoints store it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Accumulator {
    Count(i64),
    /// The state of `sum` or `mean`: one subtotal for each scale (number of digits after the
    /// point), in order of scale. Keeping the scales apart means that nothing is rounded, and that
    /// retracting 0.125 does not leave the sum with three decimals.
    Sum(Vec<Subtotal>),
    /// The least value for `min`, or the greatest value for `max`. Null before the first value.
    Best(Value),
    /// The state of `min` or `max` after values that cannot be ordered, such as a number and a
    /// time. Asking for the result is an error.
    Mixed,
    Distinct(ValueCounts),
}

/// The total of the numbers that have one scale, which is the number of digits after the point.
///
/// Checkpoints store this as a tuple of the scale, the count of such numbers, and the sum of their
/// mantissas. A mantissa is all of a number's digits, as an integer.
type Subtotal = (u32, i64, i128);

/// Adds a subtotal to the subtotal of the same scale, and removes the latter if retractions have
/// brought its count to zero.
fn add_subtotal(subtotals: &mut Vec<Subtotal>, added: Subtotal) {
    let (scale, added_count, added_mantissas) = added;
    match subtotals.binary_search_by_key(&scale, |&(scale, ..)| scale) {
        Ok(index) => {
            let (_, count, mantissas) = &mut subtotals[index];
            *count += added_count;
            // A mantissa has 96 bits, so billions of the largest mantissas fit without wrapping.
            *mantissas = mantissas.wrapping_add(added_mantissas);
            if *count == 0 {
                subtotals.remove(index);
            }
        }
        Err(index) => subtotals.insert(index, added),
    }
}

/// Returns the sum of all subtotals, with as many decimals as the most precise subtotal has.
fn sum_subtotals(subtotals: &[Subtotal]) -> Result<Decimal> {
    let overflow = || {
        Error::failed("a sum has over 28 digits before its point").help("divide the values first")
    };
    let mut sum = Decimal::ZERO;
    for &(mut scale, _, mut mantissa) in subtotals {
        // Drop decimals until the mantissa fits in a `Decimal`.
        while mantissa.unsigned_abs() >> MANTISSA_BITS != 0 && scale > 0 {
            scale -= 1;
            mantissa /= 10;
        }
        let subtotal =
            Decimal::try_from_i128_with_scale(mantissa, scale).map_err(|_| overflow())?;
        sum = sum.checked_add(subtotal).ok_or_else(overflow)?;
        sum.rescale(scale.max(sum.scale()));
    }
    Ok(sum)
}

/// Returns whether `candidate` should replace `best` as the result of `min` or `max`.
fn is_better(aggregate: &Aggregate, candidate: &Value, best: &Value) -> bool {
    let order = match aggregate {
        Aggregate::Max(_) => candidate.cmp(best),
        _ => best.cmp(candidate),
    };
    // Of equal numbers such as 1.5 and 1.50, the one with more decimals wins. The result then does
    // not depend on the order of arrival.
    let scale = |value: &Value| match value {
        Value::Number(number) => number.scale(),
        _ => 0,
    };
    order.then(scale(candidate).cmp(&scale(best))).is_gt()
}

impl Accumulator {
    /// Adds a value from [`Aggregate::input`]. `min` and `max` cannot retract, and ignore `weight`.
    pub(super) fn add(&mut self, aggregate: &Aggregate, value: &Value, weight: i64) {
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Mixed, _) => {}
            (Self::Count(count), _) => *count += weight,
            (Self::Sum(subtotals), Value::Number(number)) => {
                let mantissas = number.mantissa() * i128::from(weight);
                add_subtotal(subtotals, (number.scale(), weight, mantissas));
            }
            // The input of a sum is always a number or null.
            (Self::Sum(_), _) => {}
            (Self::Best(best @ Value::Null), _) => *best = value.clone(),
            (Self::Best(best), _) if discriminant(best) != discriminant(value) => {
                *self = Self::Mixed;
            }
            (Self::Best(best), _) => {
                if is_better(aggregate, value, best) {
                    *best = value.clone();
                }
            }
            (Self::Distinct(counts), _) => counts.add(value, weight),
        }
    }

    /// Merges another accumulator of the same aggregate into this accumulator.
    pub(super) fn merge(&mut self, aggregate: &Aggregate, other: Self) {
        match (self, other) {
            (Self::Sum(subtotals), Self::Sum(others)) => {
                for other in others {
                    add_subtotal(subtotals, other);
                }
            }
            (Self::Distinct(counts), Self::Distinct(other)) => counts.merge(&other),
            (accumulator, Self::Count(count)) => accumulator.add(aggregate, &true.into(), count),
            (accumulator, Self::Best(best)) => accumulator.add(aggregate, &best, 1),
            (accumulator, Self::Mixed) => *accumulator = Self::Mixed,
            // Two accumulators of one aggregate never differ in this way.
            (_, Self::Sum(_) | Self::Distinct(_)) => {}
        }
    }

    /// Returns the value of the aggregate. The `mean`, `min` or `max` of no values is null.
    pub(super) fn result(&self, aggregate: &Aggregate) -> Result<Value> {
        match (aggregate, self) {
            (_, Self::Count(count)) => Ok((*count).into()),
            (Aggregate::Mean(_), Self::Sum(subtotals)) => {
                let count: i64 = subtotals.iter().map(|&(_, count, _)| count).sum();
                let mean = sum_subtotals(subtotals)?.checked_div(count.into());
                Ok(mean.map_or(Value::Null, Value::nearest_float))
            }
            (_, Self::Sum(subtotals)) => Ok(sum_subtotals(subtotals)?.into()),
            (_, Self::Best(best)) => Ok(best.clone()),
            (_, Self::Distinct(counts)) => Ok((counts.0.len() as u64).into()),
            (_, Self::Mixed) => {
                let cause = format!(
                    "`{}` has met more than one of numbers, times and durations",
                    aggregate.describe()
                );
                let help = "correct the input, or first remove the odd rows with a `filter`";
                Err(Error::failed(cause).help(help))
            }
        }
    }
}

/// The total weight of each distinct value. A value whose total is zero is removed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ValueCounts(BTreeMap<Value, i64>);

impl ValueCounts {
    pub(super) fn add(&mut self, value: &Value, weight: i64) {
        let count = self.0.get(value).unwrap_or(&0) + weight;
        if count == 0 {
            self.0.remove(value);
        } else {
            self.0.insert(value.clone(), count);
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (value, &count) in &other.0 {
            self.add(value, count);
        }
    }

    /// Returns the least of the values.
    pub(super) fn least(&self) -> Option<&Value> {
        self.0.keys().next()
    }
}
