//! Exact decimal numbers of up to 38 digits. They are the intermediate form in conversions between
//! numeric column types.

use std::fmt;

/// The number `digits` × 10 to the power of `-scale`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Decimal {
    pub(super) digits: i128,
    pub(super) scale: i32,
}

impl Decimal {
    pub(super) fn integer(digits: i128) -> Self {
        Self { digits, scale: 0 }
    }

    /// Parses a number such as `-1.50` or `2e-3`. Returns `None` for any other text, and for a
    /// number with too many digits.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (number, exponent) = match text.split_once(['e', 'E']) {
            Some((number, exponent)) => (number, exponent.parse::<i16>().ok()?),
            None => (text, 0),
        };
        let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let fraction = fraction.trim_end_matches('0');
        let mut digits: i128 = 0;
        for letter in whole.chars().chain(fraction.chars()) {
            let digit = letter.to_digit(10)?;
            digits = digits.checked_mul(10)?.checked_add(digit.into())?;
        }
        Some(Self {
            digits: if number.starts_with('-') {
                -digits
            } else {
                digits
            },
            scale: i32::from(i16::try_from(fraction.len()).ok()?) - i32::from(exponent),
        })
    }

    /// Returns the shortest decimal that parses back to the same float, or `None` if the float is
    /// not finite.
    pub(super) fn of_float(float: impl fmt::LowerExp) -> Option<Self> {
        Self::parse(&format!("{float:e}"))
    }

    /// Returns the digits that the number has at another scale. For example, 1.5 at the scale 2
    /// gives 150. Returns `None` if the number would be rounded or has too many digits.
    pub(super) fn at_scale(self, scale: i32) -> Option<i128> {
        if self.digits == 0 || scale == self.scale {
            return Some(self.digits);
        }
        let factor = 10_i128.checked_pow(scale.abs_diff(self.scale))?;
        if scale > self.scale {
            return self.digits.checked_mul(factor);
        }
        (self.digits % factor == 0).then(|| self.digits / factor)
    }

    pub(super) fn equals(self, other: Self) -> bool {
        self.at_scale(other.scale) == Some(other.digits)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.scale.unsigned_abs() as usize;
        if self.scale <= 0 {
            let zeros = if self.digits == 0 { 0 } else { width };
            return write!(f, "{}{}", self.digits, "0".repeat(zeros));
        }
        let digits = format!("{:01$}", self.digits.unsigned_abs(), width + 1);
        let (whole, fraction) = digits.split_at(digits.len() - width);
        let sign = if self.digits < 0 { "-" } else { "" };
        write!(f, "{sign}{whole}.{fraction}")
    }
}
