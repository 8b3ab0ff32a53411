//! The exact sum behind the aggregates `sum` and `mean` of a job file (a pipeline written in YAML).
//!
//! A number is a *mantissa*, which is all of its digits as an integer, and a *scale*, which is how
//! many of those digits follow the point. The scale of a float such as 1e300 is negative.

use num_bigint::{BigInt, Sign};
use panewise::io::{Locale, TextType};
use panewise::{Error, Result};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::table::numbers::{Number, POWERS_OF_TEN};
use crate::value::Value;

const MAX_DECIMAL_SCALE: i32 = Decimal::MAX_SCALE as i32;

/// The scale under which durations are summed, in microseconds. No number has this scale.
const DURATION_SCALE: i32 = i32::MIN;

/// The total of the numbers that have one scale. Checkpoints store this as a tuple of the scale,
/// the count of such numbers, and the sum of their mantissas.
type Subtotal = (i32, i64, i128);

type Subtotals = SmallVec<[Subtotal; 2]>;

/// One subtotal for each scale, in order of scale. Keeping the scales apart means that nothing is
/// rounded, and that retracting 0.125 does not leave the sum with three decimals. Checkpoints store
/// the list of subtotals, whichever variant holds them.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Subtotals", into = "Subtotals")]
pub(super) enum ExactSum {
    /// A single subtotal whose sum of mantissas fits in 64 bits, or no subtotal if `count` is 0.
    Small {
        scale: i32,
        count: i64,
        total: i64,
    },
    Large(Box<Subtotals>),
}

impl Default for ExactSum {
    fn default() -> Self {
        Self::Small {
            scale: 0,
            count: 0,
            total: 0,
        }
    }
}

impl From<Subtotals> for ExactSum {
    fn from(subtotals: Subtotals) -> Self {
        let mut sum = Self::default();
        for subtotal in subtotals {
            sum.add_subtotal(subtotal);
        }
        sum
    }
}

impl From<ExactSum> for Subtotals {
    fn from(sum: ExactSum) -> Self {
        sum.subtotals()
    }
}

/// Returns the scale and the mantissa of the shortest decimal that converts back to `float`.
/// Returns `None` for a NaN or an infinity.
fn digits_of(float: f64) -> Option<(i32, i128)> {
    let text = format!("{float:e}");
    let (digits, exponent) = text.split_once('e')?;
    let decimals = digits
        .split_once('.')
        .map_or(0, |(_, decimals)| decimals.len());
    Some((
        decimals as i32 - exponent.parse::<i32>().ok()?,
        digits.replace('.', "").parse().ok()?,
    ))
}

/// Returns a number with all of its digits, as text if a `Decimal` cannot hold them.
fn long_decimal(mantissa: &BigInt, scale: usize) -> Value {
    let mut text = format!(
        "{:0>width$}",
        mantissa.magnitude().to_string(),
        width = scale + 1
    );
    if scale > 0 {
        text.insert(text.len() - scale, '.');
    }
    if mantissa.sign() == Sign::Minus {
        text.insert(0, '-');
    }
    match Decimal::from_str_exact(&text) {
        Ok(number) => number.into(),
        Err(_) => Value::Text(text.into(), Locale::default(), TextType::Number),
    }
}

impl ExactSum {
    /// Adds a decimal, a float or a duration if `weight` is 1, and retracts it if `weight` is -1.
    pub(super) fn add(&mut self, value: &Value, weight: i64) {
        let digits = match value {
            Value::Number(number) => Some((number.scale() as i32, number.mantissa())),
            Value::Float(bits) => digits_of(f64::from_bits(*bits)),
            Value::Duration(micros) => Some((DURATION_SCALE, (*micros).into())),
            _ => None,
        };
        if let Some((scale, mantissa)) = digits {
            self.add_subtotal((scale, weight, mantissa * i128::from(weight)));
        }
    }

    fn subtotals(&self) -> Subtotals {
        match *self {
            Self::Small { count: 0, .. } => Subtotals::new(),
            Self::Small {
                scale,
                count,
                total,
            } => Subtotals::from_slice(&[(scale, count, total.into())]),
            Self::Large(ref subtotals) => Subtotals::clone(subtotals),
        }
    }

    /// Adds a number that will never be retracted. Such a number need not have a subtotal of its
    /// own scale. The number and the existing subtotal are brought to the greater of their scales,
    /// so that most sums keep just one subtotal.
    #[inline(always)]
    pub(super) fn add_for_good(&mut self, number: Number) {
        let added_scale = i32::from(number.scale);
        if let Self::Small {
            scale,
            count,
            total,
        } = self
        {
            let common_scale = added_scale.max(*scale);
            let rescale = |mantissa: i64, from: i32| {
                mantissa.checked_mul(*POWERS_OF_TEN.get(common_scale.abs_diff(from) as usize)?)
            };
            if let Some(earlier) = rescale(*total, *scale)
                && let Some(added) = rescale(number.mantissa, added_scale)
                && let Some(sum) = earlier.checked_add(added)
                && *scale >= 0
            {
                *scale = common_scale;
                *count += 1;
                *total = sum;
                return;
            }
        }
        self.add_subtotal((added_scale, 1, number.mantissa.into()));
    }

    /// Adds a subtotal to the subtotal of the same scale, and removes the resulting subtotal if
    /// retractions have brought its count to zero.
    fn add_subtotal(&mut self, added: Subtotal) {
        let (added_scale, added_count, added_mantissas) = added;
        match self {
            Self::Small {
                scale,
                count,
                total,
            } => {
                let sum = i64::try_from(added_mantissas.wrapping_add((*total).into()));
                *self = match sum {
                    Ok(_) if *scale == added_scale && *count + added_count == 0 => Self::default(),
                    Ok(total) if *scale == added_scale || *count == 0 => Self::Small {
                        scale: added_scale,
                        count: *count + added_count,
                        total,
                    },
                    _ => {
                        *self = Self::Large(self.subtotals().into());
                        return self.add_subtotal(added);
                    }
                };
            }
            Self::Large(subtotals) => {
                match subtotals.binary_search_by_key(&added_scale, |&(scale, ..)| scale) {
                    Ok(index) => {
                        let (_, count, mantissas) = &mut subtotals[index];
                        *count += added_count;
                        // A mantissa has 96 bits, so billions of the largest mantissas fit without
                        // wrapping.
                        *mantissas = mantissas.wrapping_add(added_mantissas);
                        if *count == 0 {
                            subtotals.remove(index);
                        }
                    }
                    Err(index) => subtotals.insert(index, added),
                }
            }
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for subtotal in other.subtotals() {
            self.add_subtotal(subtotal);
        }
    }

    /// Undoes the merge of `part` into this sum.
    pub(super) fn subtract(&mut self, part: &Self) {
        for (scale, count, mantissas) in part.subtotals() {
            self.add_subtotal((scale, -count, mantissas.wrapping_neg()));
        }
    }

    /// Returns the sum, with as many decimals as the most precise number has. The sum is a float if
    /// any number is too small or too large for a decimal. Otherwise, a sum that has too many
    /// digits for a `Decimal` is returned as text.
    pub(super) fn total(&self) -> Result<Value> {
        let subtotals = self.subtotals();
        let (Some(&(least_scale, ..)), Some(&(scale, ..))) = (subtotals.first(), subtotals.last())
        else {
            return Ok(Decimal::ZERO.into());
        };
        if least_scale == DURATION_SCALE {
            return Self::duration(&subtotals, 1);
        }
        if let Some(total) = Self::decimal_total(&subtotals, scale) {
            return Ok(total.into());
        }
        let rescaled = |&(own_scale, _, mantissa): &Subtotal| {
            BigInt::from(10).pow(scale.abs_diff(own_scale)) * mantissa
        };
        let mantissa: BigInt = subtotals.iter().map(rescaled).sum();
        let total = if least_scale < 0 || scale > MAX_DECIMAL_SCALE {
            let float = format!("{mantissa}e{}", -scale).parse::<f64>().ok();
            float.filter(|float| float.is_finite()).map(Value::from)
        } else {
            Some(long_decimal(&mantissa, scale as usize))
        };
        total.ok_or_else(|| {
            Error::failed("a sum is too large for a float").help("divide the values first")
        })
    }

    /// Returns a sum of durations, divided by `divisor` and rounded down to a microsecond.
    fn duration(subtotals: &[Subtotal], divisor: i64) -> Result<Value> {
        let &[(_, _, micros)] = subtotals else {
            return Err(
                Error::failed("a `sum` or `mean` has met both numbers and durations")
                    .help("correct the input, or first remove the odd rows with a `filter`"),
            );
        };
        let micros = micros.checked_div_euclid(divisor.into());
        match micros.and_then(|micros| micros.try_into().ok()) {
            Some(micros) => Ok(Value::Duration(micros)),
            None => Err(
                Error::failed("a sum of durations is longer than 290,000 years")
                    .help("sum `getSeconds(FIELD)` instead"),
            ),
        }
    }

    /// Returns the sum at the given scale, if it can be computed in 128 bits and fits in a
    /// `Decimal`.
    fn decimal_total(subtotals: &[Subtotal], scale: i32) -> Option<Decimal> {
        let mut total = 0_i128;
        for &(own_scale, _, mantissa) in subtotals {
            let power = POWERS_OF_TEN
                .get(scale.abs_diff(own_scale) as usize)
                .filter(|_| own_scale >= 0)?;
            total = total.checked_add(mantissa.checked_mul((*power).into())?)?;
        }
        Decimal::try_from_i128_with_scale(total, scale.try_into().ok()?).ok()
    }

    /// Returns the mean as a float or a duration, or null if there are no values.
    pub(super) fn mean(&self) -> Result<Value> {
        let subtotals = self.subtotals();
        let count: i64 = subtotals.iter().map(|&(_, count, _)| count).sum();
        if let Some((DURATION_SCALE, ..)) = subtotals.first() {
            return Self::duration(&subtotals, count);
        }
        let mean = match self.total()? {
            Value::Number(total) => total.checked_div(count.into()).map(Value::nearest_float),
            total => total
                .text()
                .parse::<f64>()
                .ok()
                .map(|total| (total / count as f64).into()),
        };
        Ok(mean.unwrap_or(Value::Null))
    }
}
