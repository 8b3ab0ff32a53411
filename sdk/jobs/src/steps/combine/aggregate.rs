//! The aggregates of a `combine` step, such as `count` and `sum`, and their accumulators.
//!
//! A value is added to an accumulator with a *weight*. The weight is 1 for a new value, and -1 for
//! a value that is retracted.
//!
//! `combine` is the step of a job file (a pipeline written in YAML) that groups rows by key and
//! window. An *expression* is a formula over a row's fields. A value is *empty* if it is null or
//! empty text.

use std::cmp::Ordering;
use std::collections::hash_map::Entry;

use arrow_schema::{DataType, FieldRef};
use foldhash::HashMap;
use panewise::io::TextType;
use panewise::time::Timestamp;
use panewise::{Error, Result};
use serde::{Deserialize, Serialize};

use super::sum::ExactSum;
use crate::expression::{Expression, FromBareName};
use crate::field_types::{duration, instant, is_duration, number_from, typed};
use crate::row_schema::RowSchema;
use crate::value::Value;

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

    /// Returns the Arrow type of the results for rows that have this schema, if that is known.
    pub(super) fn result_type(&self, schema: &RowSchema) -> Option<FieldRef> {
        match self {
            Self::Count(_) | Self::CountDistinct(_) => Some(typed(DataType::Int64)),
            Self::Sum(argument) | Self::Mean(argument)
                if argument
                    .value_type(schema)
                    .is_some_and(|field| is_duration(&field)) =>
            {
                Some(duration())
            }
            Self::Mean(_) => Some(typed(DataType::Float64)),
            Self::Sum(argument) => {
                let argument = argument.value_type(schema)?;
                // A sum has the type that adding two of the values would have.
                number_from(&argument, &argument, i8::max)
            }
            Self::Min(argument) | Self::Max(argument) => match argument.value_type(schema)? {
                field if field.data_type().is_numeric() || is_duration(&field) => Some(field),
                field
                    if matches!(
                        field.data_type(),
                        DataType::Date32
                            | DataType::Timestamp(_, None)
                            | DataType::Time32(_)
                            | DataType::Time64(_)
                    ) =>
                {
                    Some(field)
                }
                // Any other temporal type gives a UTC timestamp.
                field => field.data_type().is_temporal().then(instant),
            },
        }
    }

    pub(super) fn empty_accumulator(&self) -> Accumulator {
        match self {
            Self::Count(_) => Accumulator::Count(0),
            Self::Sum(_) | Self::Mean(_) => Accumulator::Sum(ExactSum::default()),
            Self::Min(_) | Self::Max(_) => Accumulator::Best(Value::Null),
            Self::CountDistinct(_) => Accumulator::Distinct(ValueCounts::default()),
        }
    }

    /// Converts the value of the aggregate's expression to the value that the row contributes, or
    /// to null if the aggregate skips the row. `keeps_dates` says that `min` and `max` read the text
    /// of a date as a date, and not as an instant.
    pub(super) fn input(&self, value: Value, keeps_dates: bool) -> Result<Value, String> {
        match self {
            _ if value.is_empty() => Ok(Value::Null),
            Self::Count(_) => match value {
                Value::Bool(false) => Ok(Value::Null),
                Value::Text(text, ..) if text.eq_ignore_ascii_case("false") => Ok(Value::Null),
                _ => Ok(true.into()),
            },
            Self::Sum(_) | Self::Mean(_) if matches!(value, Value::Duration(_)) => Ok(value),
            // `unrounded` fails for text that has more digits than a decimal can hold.
            Self::Sum(_) | Self::Mean(_) => match value.unrounded()?.to_numeric()? {
                Value::Float(bits) if !f64::from_bits(bits).is_finite() => {
                    Err(format!("{} is not a finite number", value.quoted()))
                }
                number => Ok(number),
            },
            Self::Min(_) | Self::Max(_) if is_local_time(&value) => Ok(value),
            Self::Min(_) | Self::Max(_) if is_time_of_day(&value) => Ok(value),
            // A quantity is a number, a time or a duration.
            Self::Min(_) | Self::Max(_) => match value.unrounded()?.to_quantity()? {
                time @ Value::Time(instant, _) if keeps_dates => {
                    Ok(as_date(&value, instant).unwrap_or(time))
                }
                quantity => Ok(quantity),
            },
            // Values are distinct if their texts differ, so the texts `1.5` and `1.50` count as two
            // values.
            Self::CountDistinct(_) => value.into_key().map(|key| key.to_spelling()),
        }
    }
}

/// The accumulator of one aggregate, for one key and window. Checkpoints store it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Accumulator {
    Count(i64),
    /// The state of `sum` or `mean`.
    Sum(ExactSum),
    /// The least value for `min`, or the greatest value for `max`. Null before the first value.
    Best(Value),
    /// The state of `min` or `max` after values that cannot be ordered, such as a number and a
    /// time. Asking for the result is an error.
    Mixed,
    Distinct(ValueCounts),
}

/// Returns whether a value is text that its input (such as Parquet) declares to be a date or a
/// date-time without a zone, and whose year has four digits. `min` and `max` keep such a value as
/// it is, because converting it to an instant could move it to another day in UTC.
fn is_local_time(value: &Value) -> bool {
    let Value::Text(text, _, TextType::Date | TextType::LocalDateTime) = value else {
        return false;
    };
    matches!(text.as_bytes(), [b'0'..=b'9', _, _, _, b'-', ..])
}

fn is_time_of_day(value: &Value) -> bool {
    matches!(value, Value::Text(_, _, TextType::TimeOfDay))
}

/// Returns text as a date, if the text has no time of day. `instant` is the time that it names.
fn as_date(value: &Value, instant: Timestamp) -> Option<Value> {
    let Value::Text(text, locale, TextType::Plain) = value else {
        return None;
    };
    if text.contains(':') {
        return None;
    }
    let zone = locale.times.zone.or_else(|| "UTC".parse().ok())?;
    let day = zone.local(instant)?.date_naive().to_string();
    let date = Value::typed_text(&day, TextType::Date, *locale);
    (date.time() == Ok(instant) && is_local_time(&date)).then_some(date)
}

/// Orders two inputs of `min` or `max`, or returns `None` if they cannot be ordered.
fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    match (a, b) {
        _ if is_time_of_day(a) || is_time_of_day(b) => {
            Some(a.time_of_day().ok()?.cmp(&b.time_of_day().ok()?))
        }
        // The standard texts of dates and local date-times sort in order of time.
        (Value::Text(a, ..), Value::Text(b, ..)) => Some(a.cmp(b)),
        (Value::Text(..), _) => a.to_quantity().ok()?.compare_quantity(b),
        (_, Value::Text(..)) => a.compare_quantity(&b.to_quantity().ok()?),
        _ => a.compare_quantity(b),
    }
}

/// Returns whether `candidate` should replace `best` as the result of `min` or `max`, or `None` if
/// the two cannot be ordered.
fn is_better(aggregate: &Aggregate, candidate: &Value, best: &Value) -> Option<bool> {
    let order = match aggregate {
        Aggregate::Max(_) => compare(candidate, best)?,
        _ => compare(best, candidate)?,
    };
    // Of equal numbers such as 1.5 and 1.50, the one with more decimals wins, and other ties are
    // broken too. The result then does not depend on the order of arrival.
    let scale = |value: &Value| match value {
        Value::Number(number) => number.scale(),
        _ => 0,
    };
    Some(
        order
            .then_with(|| scale(candidate).cmp(&scale(best)).then(candidate.cmp(best)))
            .is_gt(),
    )
}

impl Accumulator {
    /// Adds a value from [`Aggregate::input`]. `min` and `max` cannot retract, and ignore `weight`.
    pub(super) fn add(&mut self, aggregate: &Aggregate, value: &Value, weight: i64) {
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Mixed, _) => {}
            (Self::Count(count), _) => *count += weight,
            (Self::Sum(sum), _) => sum.add(value, weight),
            (Self::Best(best @ Value::Null), _) => *best = value.clone(),
            (Self::Best(best), _) => match is_better(aggregate, value, best) {
                Some(true) => *best = value.clone(),
                Some(false) => {}
                None => *self = Self::Mixed,
            },
            (Self::Distinct(counts), _) => counts.add(value.clone(), weight),
        }
    }

    /// Merges another accumulator of the same aggregate into this accumulator.
    pub(super) fn merge(&mut self, aggregate: &Aggregate, other: Self) {
        match (self, other) {
            (Self::Sum(sum), Self::Sum(other)) => sum.merge(&other),
            (Self::Distinct(counts), Self::Distinct(other)) => counts.merge(other),
            (accumulator, Self::Count(count)) => accumulator.add(aggregate, &true.into(), count),
            (accumulator, Self::Best(best)) => accumulator.add(aggregate, &best, 1),
            (accumulator, Self::Mixed) => *accumulator = Self::Mixed,
            // Two accumulators of one aggregate never differ in this way.
            (_, Self::Sum(_) | Self::Distinct(_)) => {}
        }
    }

    /// Undoes the merge of `part` into this accumulator, which must not be that of `min` or `max`.
    pub(super) fn subtract(&mut self, part: &Self) {
        match (self, part) {
            (Self::Count(count), Self::Count(part)) => *count -= part,
            (Self::Sum(sum), Self::Sum(part)) => sum.subtract(part),
            (Self::Distinct(counts), Self::Distinct(part)) => counts.subtract(part),
            _ => {}
        }
    }

    /// Returns the value of the aggregate. The `mean`, `min` or `max` of no values is null.
    pub(super) fn result(&self, aggregate: &Aggregate) -> Result<Value> {
        match (aggregate, self) {
            (_, Self::Count(count)) => Ok((*count).into()),
            (Aggregate::Mean(_), Self::Sum(sum)) => sum.mean(),
            (_, Self::Sum(sum)) => sum.total(),
            (_, Self::Best(best)) => Ok(best.clone()),
            (_, Self::Distinct(counts)) => Ok((counts.len() as u64).into()),
            (_, Self::Mixed) => {
                let cause = format!(
                    "`{}` has met more than one of numbers, times, times of day and durations",
                    aggregate.describe()
                );
                let help = "correct the input, or first remove the odd rows with a `filter`";
                Err(Error::failed(cause).help(help))
            }
        }
    }
}

/// The total weight of each distinct value. A value whose total is zero is removed. Checkpoints
/// store this as a map.
///
/// Every group also uses this type to count the different ways in which its key is written, and in
/// most groups those counts stay empty. So the hash map is allocated only when the first value is
/// added.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "HashMap<Value, i64>")]
#[allow(clippy::box_collection)]
pub(super) struct ValueCounts(Option<Box<HashMap<Value, i64>>>);

impl From<HashMap<Value, i64>> for ValueCounts {
    fn from(counts: HashMap<Value, i64>) -> Self {
        Self((!counts.is_empty()).then(|| counts.into()))
    }
}

impl Serialize for ValueCounts {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(counts) => counts.serialize(serializer),
            None => serializer.collect_map(std::iter::empty::<(Value, i64)>()),
        }
    }
}

impl ValueCounts {
    #[inline]
    pub(super) fn add(&mut self, value: Value, weight: i64) {
        match self.0.get_or_insert_default().entry(value) {
            Entry::Occupied(entry) if entry.get() + weight == 0 => _ = entry.remove(),
            entry => *entry.or_default() += weight,
        }
    }

    #[inline]
    pub(super) fn merge(&mut self, mut other: Self) {
        if other.0.is_none() {
            return;
        }
        if other.len() > self.len() {
            std::mem::swap(self, &mut other);
        }
        for (value, count) in other.0.into_iter().flat_map(|counts| *counts) {
            self.add(value, count);
        }
    }

    pub(super) fn subtract(&mut self, part: &Self) {
        for (value, count) in part.0.iter().flat_map(|counts| counts.iter()) {
            self.add(value.clone(), -count);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |counts| counts.len())
    }

    /// Returns the values, in no particular order.
    pub(super) fn values(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().flat_map(|counts| counts.keys())
    }
}
