//! Sums floats without rounding, so that the result depends neither on the order of the values nor
//! on values that were added and later removed (retracted).
//!
//! Every finite `f64` is a whole multiple of 2^-1074. The sum is kept as that multiple, in digits
//! of base 2^64. Each digit is an `i128`, which is wide enough to defer all carries until the
//! result is read.

use serde::{Deserialize, Serialize};

// The indexes of `ExactSum::special`.
const POSITIVE_INFINITY: usize = 0;
const NEGATIVE_INFINITY: usize = 1;
const NOT_A_NUMBER: usize = 2;

/// The exact sum of some floats.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExactSum {
    /// The range of digits that values have touched, lowest first. Typical data touches two or
    /// three digits.
    digits: Vec<i128>,
    /// The position of `digits[0]`, whose unit is 2^(64 × `lowest` − 1074).
    lowest: usize,
    /// The number of values that were +∞, −∞ and NaN, in that order. Checkpoints store this array.
    special: [i64; 3],
}

impl ExactSum {
    /// Adds `value` if `sign` is 1, and removes `value` if `sign` is −1.
    #[inline]
    pub(super) fn add(&mut self, value: f64, sign: i64) {
        if !value.is_finite() {
            let kind = if value.is_nan() {
                NOT_A_NUMBER
            } else if value < 0.0 {
                NEGATIVE_INFINITY
            } else {
                POSITIVE_INFINITY
            };
            self.special[kind] += sign;
        } else if value != 0.0 {
            let exponent = (value.to_bits() >> 52) as usize & 0x7ff;
            let fraction = value.to_bits() & ((1 << 52) - 1);
            // The magnitude is `mantissa << shift` units. A subnormal has no implicit leading bit.
            let is_subnormal = exponent == 0;
            let mantissa = if is_subnormal {
                fraction
            } else {
                fraction | 1 << 52
            };
            let shift = if is_subnormal { 0 } else { exponent - 1 };
            let sign = if value < 0.0 { -sign } else { sign };
            let signed = (i128::from(mantissa) << (shift % 64)) * i128::from(sign);
            let low_digit = i128::from(signed as u64);
            let high_digit = signed >> 64;
            self.add_digits(shift / 64, &[low_digit, high_digit]);
        }
    }

    /// Adds another sum.
    pub(super) fn merge(&mut self, other: &Self) {
        for (count, other_count) in self.special.iter_mut().zip(other.special) {
            *count += other_count;
        }
        if !other.digits.is_empty() {
            self.add_digits(other.lowest, &other.digits);
        }
    }

    /// Adds `digits`, the first of which has the position `lowest`. Widens the stored range as
    /// needed.
    #[inline]
    fn add_digits(&mut self, lowest: usize, digits: &[i128]) {
        if self.digits.is_empty() {
            self.lowest = lowest;
        } else if lowest < self.lowest {
            self.digits
                .splice(..0, std::iter::repeat_n(0, self.lowest - lowest));
            self.lowest = lowest;
        }
        let from = lowest - self.lowest;
        if self.digits.len() < from + digits.len() {
            self.digits.resize(from + digits.len(), 0);
        }
        for (digit, addend) in self.digits[from..].iter_mut().zip(digits) {
            *digit += addend;
        }
    }

    /// Returns the sum, rounded once. `round` receives the sum's leading 64 bits as an integer, and
    /// rounds them to the precision of the target type.
    pub(super) fn round(&self, round: impl Fn(u64) -> f64) -> f64 {
        match self.special.map(|count| count > 0) {
            [false, false, false] => {}
            [true, false, false] => return f64::INFINITY,
            [false, true, false] => return f64::NEG_INFINITY,
            _ => return f64::NAN,
        }
        let (sign, magnitude) = match self.propagate_carries(1) {
            Some(magnitude) => (1.0, magnitude),
            None => (-1.0, self.propagate_carries(-1).unwrap_or_default()),
        };
        let Some(top) = magnitude.iter().rposition(|&digit| digit != 0) else {
            return 0.0;
        };
        // `next` is the digit just under the top digit, and `below` is all the lower digits.
        let (next, below) = magnitude[..top]
            .split_last()
            .map_or((0, &[][..]), |(&next, below)| (next, below));
        let zeros = magnitude[top].leading_zeros();
        let leading = (u128::from(magnitude[top]) << 64 | u128::from(next)) << zeros;
        // The lowest bit stands for all the bits that follow, so that a near-tie is not rounded as
        // a tie.
        let inexact = leading as u64 != 0 || below.iter().any(|&digit| digit != 0);
        let exponent = 64 * (self.lowest + top) as i32 - zeros as i32 - 1074;
        // The scale is applied in two halves, because 2^`exponent` may be outside the range of
        // `f64`.
        let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
        sign * round((leading >> 64) as u64 | u64::from(inexact))
            * power(exponent / 2)
            * power(exponent - exponent / 2)
    }

    /// Returns the digits of `sign` times the sum, with all carries propagated. Returns `None` if
    /// that product is negative.
    fn propagate_carries(&self, sign: i128) -> Option<Vec<u64>> {
        let mut carry = 0;
        let mut digits = Vec::with_capacity(self.digits.len() + 1);
        for digit in self.digits.iter().chain(&[0]) {
            let total = sign * digit + carry;
            carry = total >> 64;
            digits.push(total as u64);
        }
        (carry == 0).then_some(digits)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use crate::model::combine::{CombineFn, Number, Sum};

    fn sum<N: Number>(values: &[N]) -> N {
        let mut total = CombineFn::<N>::empty(&Sum);
        for value in values {
            Sum.add(&mut total, value);
        }
        Sum.result(&total).unwrap()
    }

    #[test]
    fn nothing_is_lost_on_the_way() {
        assert_eq!(sum(&[1e100, 1.0, -1e100]), 1.0);
        assert_eq!(sum(&[0.1; 10]), 1.0);
        assert_eq!(sum(&[f64::MAX, f64::MAX, -f64::MAX]), f64::MAX);
        assert_eq!(sum(&[f64::MAX, f64::MAX]), f64::INFINITY);
        assert_eq!(sum(&[1.0, f64::EPSILON / 2.0, 5e-324]), 1.0 + f64::EPSILON);
        assert_eq!(sum(&[1.0, f32::EPSILON / 2.0, 1e-40]), 1.0 + f32::EPSILON);
        assert!(sum(&[f64::INFINITY, f64::NEG_INFINITY]).is_nan());
    }

    /// The hardware rounds the sum of two floats correctly, and the noise cancels exactly.
    #[test]
    fn it_rounds_as_one_addition_does() {
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..50_000 {
            let a = f64::from_bits(random.random::<u64>() >> random.random_range(0..3_u32).pow(4));
            let b = f64::from_bits(a.to_bits() ^ (random.random::<u64>() & 0x83ff_ffff_ffff_ffff));
            let noise = f64::from_bits(random.random());
            if [a, b, noise].iter().all(|value| value.is_finite()) {
                assert_eq!(sum(&[noise, a, -noise, b]), a + b, "{a:e} + {b:e}");
            }
        }
    }
}
