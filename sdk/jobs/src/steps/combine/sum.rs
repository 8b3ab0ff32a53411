//! The exact sum behind the aggregates `sum` and `mean`.
//!
//! A number is a *mantissa*, which is all of its digits as an integer, and a *scale*, which is how
//! many of those digits follow the point. The scale of a float such as 1e300 is negative.

use num_bigint::BigInt;
use panewise::{Error, Result};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::table::numbers::{Number, POWERS_OF_TEN};
use crate::value::Value;

/// The number of bits in the mantissa of a [`Decimal`].
const MANTISSA_BITS: u64 = 96;
const MAX_DECIMAL_SCALE: i32 = Decimal::MAX_SCALE as i32;

/// The total of the numbers that have one scale. Checkpoints store this as a tuple of the scale,
/// the count of such numbers, and the sum of their mantissas.
type Subtotal = (i32, i64, i128);

/// One subtotal for each scale, in order of scale. Keeping the scales apart means that nothing is
/// rounded, and that retracting 0.125 does not leave the sum with three decimals.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct ExactSum(SmallVec<[Subtotal; 1]>);

/// Returns the scale and the mantissa of the shortest decimal that converts to a finite float.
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

impl ExactSum {
    /// Adds a result of [`Value::to_numeric`] if `weight` is 1, and retracts it if `weight` is -1.
    pub(super) fn add(&mut self, value: &Value, weight: i64) {
        let digits = match value {
            Value::Number(number) => Some((number.scale() as i32, number.mantissa())),
            Value::Float(bits) => digits_of(f64::from_bits(*bits)),
            _ => None,
        };
        if let Some((scale, mantissa)) = digits {
            self.add_subtotal((scale, weight, mantissa * i128::from(weight)));
        }
    }

    /// Adds a number that will never be retracted. Such a number may join the subtotal of a greater
    /// scale, so that most sums have just one subtotal.
    #[inline]
    pub(super) fn add_for_good(&mut self, number: Number) {
        let scale = i32::from(number.scale);
        if let [(total_scale, count, total)] = &mut self.0[..] {
            let power = |exponent: i32| {
                POWERS_OF_TEN
                    .get(usize::try_from(exponent).ok()?)
                    .copied()
                    .map(i128::from)
            };
            if let Some(power) = power(*total_scale - scale)
                && let Some(sum) = total.checked_add(i128::from(number.mantissa) * power)
            {
                *count += 1;
                *total = sum;
                return;
            }
            if *total_scale >= 0
                && let Some(rescaled) =
                    power(scale - *total_scale).and_then(|power| total.checked_mul(power))
            {
                *total_scale = scale;
                *total = rescaled;
            }
        }
        self.add_subtotal((scale, 1, number.mantissa.into()));
    }

    /// Adds a subtotal to the subtotal of the same scale, and removes the latter if retractions have
    /// brought its count to zero.
    fn add_subtotal(&mut self, added: Subtotal) {
        let (scale, added_count, added_mantissas) = added;
        match self.0.binary_search_by_key(&scale, |&(scale, ..)| scale) {
            Ok(index) => {
                let (_, count, mantissas) = &mut self.0[index];
                *count += added_count;
                // A mantissa has 96 bits, so billions of the largest mantissas fit without wrapping.
                *mantissas = mantissas.wrapping_add(added_mantissas);
                if *count == 0 {
                    self.0.remove(index);
                }
            }
            Err(index) => self.0.insert(index, added),
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        for subtotal in other.0 {
            self.add_subtotal(subtotal);
        }
    }

    /// Returns the sum, with as many decimals as the most precise number has. The sum is a float if
    /// any number is too small or too large for a decimal.
    pub(super) fn total(&self) -> Result<Value> {
        let (Some(&(least_scale, ..)), Some(&(mut scale, ..))) = (self.0.first(), self.0.last())
        else {
            return Ok(Decimal::ZERO.into());
        };
        if let Some(total) = self.small_total(scale) {
            return Ok(total.into());
        }
        let rescaled = |&(own_scale, _, mantissa): &Subtotal| {
            BigInt::from(10).pow(scale.abs_diff(own_scale)) * mantissa
        };
        let mut mantissa: BigInt = self.0.iter().map(rescaled).sum();
        let total = if least_scale < 0 || scale > MAX_DECIMAL_SCALE {
            let float = format!("{mantissa}e{}", -scale).parse::<f64>().ok();
            float.filter(|float| float.is_finite()).map(Value::from)
        } else {
            // Drop decimals until the mantissa fits in a `Decimal`.
            while mantissa.bits() > MANTISSA_BITS && scale > 0 {
                scale -= 1;
                mantissa /= 10;
            }
            let mantissa = i128::try_from(mantissa).ok();
            mantissa
                .and_then(|mantissa| Decimal::try_from_i128_with_scale(mantissa, scale as u32).ok())
                .map(Value::from)
        };
        total.ok_or_else(|| {
            Error::failed("a sum has over 28 digits before its point")
                .help("divide the values first")
        })
    }

    /// Returns the sum at the given scale, if it can be computed in 128 bits and is a decimal.
    fn small_total(&self, scale: i32) -> Option<Decimal> {
        let mut total = 0_i128;
        for &(own_scale, _, mantissa) in &self.0 {
            let power = POWERS_OF_TEN
                .get(scale.abs_diff(own_scale) as usize)
                .filter(|_| own_scale >= 0)?;
            total = total.checked_add(mantissa.checked_mul((*power).into())?)?;
        }
        Decimal::try_from_i128_with_scale(total, scale.try_into().ok()?).ok()
    }

    /// Returns the mean as a float, or null if there are no numbers.
    pub(super) fn mean(&self) -> Result<Value> {
        let count: i64 = self.0.iter().map(|&(_, count, _)| count).sum();
        let mean = match self.total()? {
            Value::Number(total) => total.checked_div(count.into()).map(Value::nearest_float),
            total => total
                .float()
                .ok()
                .map(|total| (total / count as f64).into()),
        };
        Ok(mean.unwrap_or(Value::Null))
    }
}
