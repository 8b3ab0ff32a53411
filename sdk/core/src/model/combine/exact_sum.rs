//! Sums floats without rounding, so that the result depends neither on the order of the values nor
//! on values that were added and later removed (retracted).
//!
//! Every finite `f64` is a whole multiple of 2^-1074, which is called a *unit* here. The sum is
//! kept as a number of units. Values of similar sizes are summed in one shifted `i128`. What does
//! not fit in that `i128` is kept in digits of base 2^64. Each digit is an `i128`, which is wide
//! enough to defer all carries until the result is read.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::numeric::WideSum;

// The indexes of `Digits::special`.
const POSITIVE_INFINITY: usize = 0;
const NEGATIVE_INFINITY: usize = 1;
const NOT_A_NUMBER: usize = 2;

/// The exact sum of some floats. Checkpoints store the sum as `Digits`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Digits", into = "Digits")]
pub struct ExactSum {
    /// The sum is `significand << shift` units, plus `overflow`. `WideSum` wraps an `i128`.
    significand: WideSum,
    shift: u32,
    /// The values that are not finite, or did not fit in `significand`.
    overflow: Option<Box<Digits>>,
}

/// Returns `value << shift`, or `None` if that would lose bits.
#[inline]
fn shift_left(value: i128, shift: u32) -> Option<i128> {
    value
        .checked_shl(shift)
        .filter(|shifted| shifted >> shift == value)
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
            self.overflow.get_or_insert_default().special[kind] += sign;
            return;
        }
        let exponent = (value.to_bits() >> 52) as u32 & 0x7ff;
        let fraction = value.to_bits() as i64 & ((1 << 52) - 1);
        // The magnitude is `mantissa << shift` units. A subnormal has no implicit leading bit.
        let (mantissa, shift) = match exponent {
            0 => (fraction, 0),
            _ => (fraction | 1 << 52, exponent - 1),
        };
        let sign = if value < 0.0 { -sign } else { sign };
        self.add_shifted(i128::from(mantissa * sign), shift);
    }

    /// Adds `addend << shift` units.
    #[inline]
    fn add_shifted(&mut self, addend: i128, shift: u32) {
        let significand = self.significand.0;
        if significand == 0 {
            self.significand = WideSum(addend);
            self.shift = shift;
        } else if addend != 0 {
            let lower_shift = shift.min(self.shift);
            let sum = shift_left(significand, self.shift - lower_shift)
                .zip(shift_left(addend, shift - lower_shift))
                .and_then(|(a, b)| a.checked_add(b));
            match sum {
                Some(sum) => {
                    self.significand = WideSum(sum);
                    self.shift = lower_shift;
                }
                None => self
                    .overflow
                    .get_or_insert_default()
                    .add_shifted(addend, shift),
            }
        }
    }

    /// Adds another sum.
    pub(super) fn merge(&mut self, other: &Self) {
        self.add_shifted(other.significand.0, other.shift);
        if let Some(other) = &other.overflow {
            self.overflow.get_or_insert_default().merge(other);
        }
    }

    /// Returns the sum, rounded once. `round` receives the sum's leading 64 bits as an integer, and
    /// rounds them to the precision of the target type.
    pub(super) fn round(&self, round: impl Fn(u64) -> f64) -> f64 {
        if self.overflow.is_some() {
            return Digits::from(self.clone()).round(round);
        }
        let significand = self.significand.0;
        if significand == 0 {
            return 0.0;
        }
        let magnitude = round_shifted(significand.unsigned_abs(), self.shift as i32, false, round);
        if significand < 0 {
            -magnitude
        } else {
            magnitude
        }
    }
}

/// Rounds `magnitude << shift` units to a float. `magnitude` must not be zero. `has_lower_bits`
/// says that nonzero bits below `magnitude` were cut off, so that the true value is a little
/// greater.
fn round_shifted(
    magnitude: u128,
    shift: i32,
    has_lower_bits: bool,
    round: impl Fn(u64) -> f64,
) -> f64 {
    let zeros = magnitude.leading_zeros();
    let leading = magnitude << zeros;
    // Only the top 64 bits are passed to `round`. Their lowest bit is set if any bit below them is
    // nonzero (a sticky bit), so that a value just above the midpoint of two floats is not rounded
    // as the midpoint.
    let is_inexact = leading as u64 != 0 || has_lower_bits;
    let exponent = shift + 64 - zeros as i32 - 1074;
    // The scale is applied in two halves, because 2^`exponent` may be outside the range of `f64`.
    let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    round((leading >> 64) as u64 | u64::from(is_inexact))
        * power(exponent / 2)
        * power(exponent - exponent / 2)
}

impl From<ExactSum> for Digits {
    fn from(sum: ExactSum) -> Self {
        let mut digits = sum.overflow.map_or_else(Self::default, |digits| *digits);
        // The braces copy the field, because `WideSum` is packed and its field cannot be borrowed.
        if { sum.significand.0 } != 0 {
            digits.add_shifted(sum.significand.0, sum.shift);
        }
        // Equal sums must be stored alike, so the carries are applied, and zero digits at both ends
        // are dropped.
        let (sign, magnitude) = digits.sign_and_magnitude();
        let start = magnitude.iter().position(|&digit| digit != 0);
        let end = magnitude
            .iter()
            .rposition(|&digit| digit != 0)
            .map_or(0, |top| top + 1);
        Self {
            digits: magnitude[start.unwrap_or(0)..end]
                .iter()
                .map(|&digit| WideSum(sign * i128::from(digit)))
                .collect(),
            lowest: start.map_or(0, |start| digits.lowest + start),
            special: digits.special,
        }
    }
}

impl From<Digits> for ExactSum {
    fn from(stored: Digits) -> Self {
        let mut sum = Self::default();
        for (position, digit) in (stored.lowest..).zip(stored.digits) {
            // Without its trailing zeros, the lowest digit leaves the most room for later values.
            let zeros = digit.0.trailing_zeros() % 128;
            sum.add_shifted(digit.0 >> zeros, 64 * position as u32 + zeros);
        }
        if stored.special != [0; 3] {
            sum.overflow.get_or_insert_default().special = stored.special;
        }
        sum
    }
}

/// A sum of any size, in digits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename = "ExactSum", expecting = "struct ExactSum")]
struct Digits {
    /// The range of digits that values have touched, lowest first.
    digits: SmallVec<[WideSum; 3]>,
    /// The position of `digits[0]`, whose place value is 2^(64 × `lowest` − 1074).
    lowest: usize,
    /// The number of values that were +∞, −∞ and NaN, in that order. Checkpoints store this array.
    special: [i64; 3],
}

impl Digits {
    /// Adds `addend << shift` units.
    fn add_shifted(&mut self, addend: i128, shift: u32) {
        let low = u128::from(addend as u64) << (shift % 64);
        let high = (addend >> 64) << (shift % 64);
        let digits = [
            i128::from(low as u64),
            (low >> 64) as i128 + i128::from(high as u64),
            high >> 64,
        ];
        self.add_digits(shift as usize / 64, &digits.map(WideSum));
    }

    fn merge(&mut self, other: &Self) {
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
    fn add_digits(&mut self, lowest: usize, digits: &[WideSum]) {
        if lowest < self.lowest || lowest + digits.len() > self.lowest + self.digits.len() {
            self.widen(lowest, digits.len());
        }
        for (digit, addend) in self.digits[lowest - self.lowest..].iter_mut().zip(digits) {
            digit.0 += addend.0;
        }
    }

    /// Widens the stored range to include `count` digits from the position `lowest`.
    fn widen(&mut self, lowest: usize, count: usize) {
        if self.digits.is_empty() {
            self.lowest = lowest;
        } else if lowest < self.lowest {
            self.digits
                .insert_many(0, std::iter::repeat_n(WideSum(0), self.lowest - lowest));
            self.lowest = lowest;
        }
        let length = self.digits.len().max(lowest - self.lowest + count);
        self.digits.resize(length, WideSum(0));
    }

    /// Returns 1 or −1, and the digits of the absolute value.
    fn sign_and_magnitude(&self) -> (i128, SmallVec<[u64; 4]>) {
        match self.propagate_carries(1) {
            Some(magnitude) => (1, magnitude),
            None => (-1, self.propagate_carries(-1).unwrap_or_default()),
        }
    }

    /// Does the work of [`ExactSum::round`].
    fn round(&self, round: impl Fn(u64) -> f64) -> f64 {
        match self.special.map(|count| count > 0) {
            [false, false, false] => {}
            [true, false, false] => return f64::INFINITY,
            [false, true, false] => return f64::NEG_INFINITY,
            _ => return f64::NAN,
        }
        let (sign, magnitude) = self.sign_and_magnitude();
        let Some(top) = magnitude.iter().rposition(|&digit| digit != 0) else {
            return 0.0;
        };
        // `next` is the digit just under the top digit, and `below` is all the lower digits.
        let (next, below) = magnitude[..top]
            .split_last()
            .map_or((0, &[][..]), |(&next, below)| (next, below));
        let leading = u128::from(magnitude[top]) << 64 | u128::from(next);
        let shift = 64 * ((self.lowest + top) as i32 - 1);
        sign as f64 * round_shifted(leading, shift, below.iter().any(|&digit| digit != 0), round)
    }

    /// Returns the digits of `sign` times the sum, with all carries propagated. Returns `None` if
    /// that product is negative.
    fn propagate_carries(&self, sign: i128) -> Option<SmallVec<[u64; 4]>> {
        let mut carry = 0;
        let mut digits = SmallVec::new();
        for digit in self.digits.iter().map(|digit| digit.0).chain([0]) {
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

    use super::{Digits, ExactSum};
    use crate::codec;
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

    #[test]
    fn a_sum_equals_its_digits_through_merges_and_checkpoints() {
        let mut random = SmallRng::seed_from_u64(2);
        for _ in 0..5_000 {
            let center = random.random_range(-1000..950);
            let spread = random.random_range(1..70);
            let mut sum = ExactSum::default();
            let mut expected = Digits::default();
            for _ in 0..random.random_range(1..30) {
                let exponent = center + random.random_range(-spread..spread);
                let mut part = ExactSum::default();
                part.add(random.random_range(-1.0..1.0) * 2_f64.powi(exponent), 1);
                expected.merge(&part.clone().into());
                sum.merge(&part);
                if random.random_ratio(1, 5) {
                    let stored = codec::encode(&sum).unwrap();
                    sum = codec::decode(&stored).unwrap();
                    assert_eq!(codec::encode(&sum).unwrap(), stored);
                }
            }
            assert_eq!(
                sum.round(|bits| bits as f64),
                expected.round(|bits| bits as f64)
            );
        }
    }

    /// The expected value is `a + b`, because the hardware rounds the sum of two floats correctly,
    /// and `noise` and `-noise` cancel exactly.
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
