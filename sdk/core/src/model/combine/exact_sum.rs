//! A sum of floats without rounding, so that neither order nor retraction leaves a trace.
//!
//! Every finite `f64` is a whole multiple of 2^-1074. The sum is kept as that multiple, in digits of base
//! 2^64 that are wide enough to put off all carries until the result is read.

use serde::{Deserialize, Serialize};

/// The exact sum of some floats.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExactSum {
    /// Only the range of digits that values have touched, lowest first. Typical data touches two or three.
    digits: Vec<i128>,
    /// The position of the first of `digits`.
    lowest: usize,
    /// How many values were +∞, −∞ and NaN.
    special: [i64; 3],
}

impl ExactSum {
    /// Adds `value` if `sign` is 1, and takes it out again if it is −1.
    #[inline]
    pub(super) fn add(&mut self, value: f64, sign: i64) {
        if !value.is_finite() {
            self.special[if value.is_nan() {
                2
            } else {
                usize::from(value < 0.0)
            }] += sign;
        } else if value != 0.0 {
            let (exponent, fraction) = (
                (value.to_bits() >> 52) as usize & 0x7ff,
                value.to_bits() & ((1 << 52) - 1),
            );
            let (mantissa, shift) = if exponent == 0 {
                (fraction, 0)
            } else {
                (fraction | 1 << 52, exponent - 1)
            };
            let signed = (i128::from(mantissa) << (shift % 64))
                * i128::from(if value < 0.0 { -sign } else { sign });
            self.add_digits(shift / 64, &[i128::from(signed as u64), signed >> 64]);
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.special
            .iter_mut()
            .zip(other.special)
            .for_each(|(count, more)| *count += more);
        if !other.digits.is_empty() {
            self.add_digits(other.lowest, &other.digits);
        }
    }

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
        self.digits[from..]
            .iter_mut()
            .zip(digits)
            .for_each(|(digit, more)| *digit += more);
    }

    /// The sum, rounded once: by `round`, which gets its leading bits as an integer.
    pub(super) fn round(&self, round: impl Fn(u64) -> f64) -> f64 {
        match self.special.map(|count| count > 0) {
            [false, false, false] => {}
            [true, false, false] => return f64::INFINITY,
            [false, true, false] => return f64::NEG_INFINITY,
            _ => return f64::NAN,
        }
        let (sign, magnitude) = match self.carried(1) {
            Some(magnitude) => (1.0, magnitude),
            None => (-1.0, self.carried(-1).unwrap_or_default()),
        };
        let Some(top) = magnitude.iter().rposition(|&digit| digit != 0) else {
            return 0.0;
        };
        let (next, below) = magnitude[..top]
            .split_last()
            .map_or((0, &[][..]), |(&next, below)| (next, below));
        let zeros = magnitude[top].leading_zeros();
        let leading = (u128::from(magnitude[top]) << 64 | u128::from(next)) << zeros;
        // The lowest bit stands for all that follow, so that a near-tie is not taken for a tie.
        let inexact = leading as u64 != 0 || below.iter().any(|&digit| digit != 0);
        let exponent = 64 * (self.lowest + top) as i32 - zeros as i32 - 1074;
        let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
        sign * round((leading >> 64) as u64 | u64::from(inexact))
            * power(exponent / 2)
            * power(exponent - exponent / 2)
    }

    /// The digits of `sign` times the sum with all carries done, or `None` if that is negative.
    fn carried(&self, sign: i128) -> Option<Vec<u64>> {
        let mut carry = 0;
        let digits = self.digits.iter().chain(&[0]).map(|digit| {
            let total = sign * digit + carry;
            carry = total >> 64;
            total as u64
        });
        let digits = digits.collect();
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
        values.iter().for_each(|value| Sum.add(&mut total, value));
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

    /// The hardware rounds the sum of two correctly, and the noise cancels exactly.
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
