//! A column of exact decimal numbers that fit in 64 bits, which is the form to which a column of
//! numbers or numeric text is converted, in order to compare or add whole columns at once.
//!
//! A number is a *mantissa*, which is all of its digits as an integer, and a *scale*, which is how
//! many of those digits follow the point. Each row has its own scale, so that 1.50 stays 1.50.

use std::cmp::Ordering;

use arrow_array::{Array, Float64Array, Int64Array, UInt32Array};
use arrow_buffer::{NullBuffer, ScalarBuffer};
use compact_str::ToCompactString;
use rust_decimal::Decimal;

use crate::value::Value;

/// The greatest scale, and the most digits that always fit in an `i64` mantissa.
const MAX_DIGITS: usize = 18;
/// The mantissas below this magnitude have so few digits that no two give the same float.
const MIN_AMBIGUOUS_MANTISSA: f64 = 1e15;

/// The greatest scale that is tried when a float is converted by multiplying it by a power of ten.
/// A float that has more decimals is formatted as text and parsed instead.
const MAX_TRIED_SCALE: u8 = 8;

/// The powers of ten, by exponent.
pub(crate) const POWERS_OF_TEN: [i64; MAX_DIGITS + 1] = {
    let mut powers = [1; MAX_DIGITS + 1];
    let mut exponent = 1;
    while exponent <= MAX_DIGITS {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// One number of a [`Numbers`] column.
#[derive(Clone, Copy, Default)]
pub(crate) struct Number {
    pub(crate) mantissa: i64,
    pub(crate) scale: u8,
}

impl Number {
    #[inline]
    pub(crate) fn new(mantissa: impl TryInto<i64>, scale: impl TryInto<u8>) -> Option<Self> {
        let scale = scale
            .try_into()
            .ok()
            .filter(|&scale| usize::from(scale) <= MAX_DIGITS)?;
        Some(Self {
            mantissa: mantissa.try_into().ok()?,
            scale,
        })
    }

    /// Parses digits with an optional minus sign, and optional decimals after `point`.
    #[inline]
    pub(crate) fn parse(text: &[u8], point: u8) -> Option<Self> {
        let digits = text.strip_prefix(b"-").unwrap_or(text);
        if digits.is_empty() || digits.len() > MAX_DIGITS + 1 {
            return None;
        }
        let mut magnitude = 0_u64;
        let mut scale = 0;
        for (position, &byte) in digits.iter().enumerate() {
            if byte.is_ascii_digit() {
                magnitude = magnitude * 10 + u64::from(byte - b'0');
            } else if byte == point && scale == 0 && position > 0 && position + 1 < digits.len() {
                scale = digits.len() - position - 1;
            } else {
                return None;
            }
        }
        let number = Self::new(magnitude, scale)?;
        if digits.len() == text.len() {
            return Some(number);
        }
        // A mantissa cannot represent `-0`, so that text is not accepted.
        (magnitude != 0).then_some(Self {
            mantissa: -number.mantissa,
            ..number
        })
    }

    /// Removes trailing zeros but keeps one decimal, as the shortest text of a float does.
    #[inline]
    pub(crate) fn shortest(mut self) -> Self {
        // Whether the last digit is zero is hard to predict, so that digit is removed without a
        // branch.
        let tenth = self.mantissa / 10;
        let is_zero = (self.scale > 1) & (tenth * 10 == self.mantissa);
        self.mantissa = std::hint::select_unpredictable(is_zero, tenth, self.mantissa);
        self.scale -= u8::from(is_zero);
        while (self.scale > 1) & (self.mantissa % 10 == 0) {
            self.mantissa /= 10;
            self.scale -= 1;
        }
        self
    }

    /// Returns the shortest decimal that converts back to `float`, if that decimal has at most
    /// `scale` digits after the point, and its mantissa at that scale is below
    /// `MIN_AMBIGUOUS_MANTISSA`.
    #[inline(always)]
    fn from_float_at(float: f64, scale: u8) -> Option<Self> {
        let power = POWERS_OF_TEN[usize::from(scale)] as f64;
        let scaled = float * power;
        let mantissa = (scaled + 0.5_f64.copysign(scaled)) as i64;
        let is_exact = scaled.abs() < MIN_AMBIGUOUS_MANTISSA
            && (mantissa as f64 / power).to_bits() == float.to_bits();
        is_exact.then(|| Self { mantissa, scale }.shortest())
    }

    /// Returns the shortest decimal that converts back to `float`. `scale` is tried first, and is
    /// raised if the float has more decimals.
    #[inline(never)]
    fn from_float(float: f64, scale: &mut u8) -> Option<Self> {
        for tried in *scale..=MAX_TRIED_SCALE {
            if let Some(number) = Self::from_float_at(float, tried) {
                *scale = tried;
                return Some(number);
            }
        }
        Self::parse(float.to_compact_string().as_bytes(), b'.')
    }

    /// Converts a value that is neither null nor empty text, as [`Value::number`] does.
    pub(crate) fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Number(number) if !(number.is_zero() && number.is_sign_negative()) => {
                Self::new(number.mantissa(), number.scale())
            }
            Value::Float(bits) => Self::from_float(f64::from_bits(*bits), &mut 1),
            Value::Text(text, locale, _) => {
                Self::parse(text.as_bytes(), decimal_point(locale.decimal_comma))
            }
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn to_decimal(self) -> Decimal {
        Decimal::new(self.mantissa, self.scale.into())
    }

    /// Appends the number with all of its decimals.
    pub(crate) fn write_to(self, text: &mut String) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(self.mantissa.unsigned_abs());
        let scale = usize::from(self.scale);
        let (whole, decimals) = digits.split_at(digits.len().saturating_sub(scale));
        if self.mantissa < 0 {
            text.push('-');
        }
        text.push_str(if whole.is_empty() { "0" } else { whole });
        if scale > 0 {
            text.push('.');
            text.extend(std::iter::repeat_n('0', scale - decimals.len()));
            text.push_str(decimals);
        }
    }

    /// Returns the mantissas of two numbers at the greater of their scales.
    #[inline]
    pub(crate) fn aligned_with(self, other: Self) -> (i128, i128) {
        let scale = self.scale.max(other.scale);
        let rescale = |number: Self| {
            i128::from(number.mantissa)
                * i128::from(POWERS_OF_TEN[usize::from(scale - number.scale)])
        };
        (rescale(self), rescale(other))
    }

    #[inline]
    pub(crate) fn compare(self, other: Self) -> Ordering {
        let (a, b) = self.aligned_with(other);
        a.cmp(&b)
    }
}

/// Returns the byte that comes before the decimals.
pub(crate) fn decimal_point(is_comma: bool) -> u8 {
    if is_comma { b',' } else { b'.' }
}

/// A column of numbers, some of which may be null.
#[derive(Clone)]
pub(crate) struct Numbers {
    pub(crate) mantissas: Int64Array,
    scales: ScalarBuffer<u8>,
}

impl Numbers {
    pub(crate) fn with_scale(mantissas: Int64Array, scale: u8) -> Self {
        Self {
            scales: vec![scale; mantissas.len()].into(),
            mantissas,
        }
    }

    /// Builds a column of `len` rows from the numbers that `number_at` gives for the rows that are
    /// not null. Returns `None` as soon as `number_at` does.
    #[inline]
    pub(crate) fn try_build(
        len: usize,
        nulls: Option<NullBuffer>,
        mut number_at: impl FnMut(usize) -> Option<Number>,
    ) -> Option<Self> {
        let mut mantissas = vec![0; len];
        let mut scales = vec![0; len];
        for (row, (mantissa, scale)) in mantissas.iter_mut().zip(&mut scales).enumerate() {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                let number = number_at(row)?;
                *mantissa = number.mantissa;
                *scale = number.scale;
            }
        }
        Some(Self {
            mantissas: Int64Array::new(mantissas.into(), nulls),
            scales: scales.into(),
        })
    }

    pub(crate) fn from_floats(floats: &Float64Array) -> Option<Self> {
        let values = floats.values();
        // The floats of a column tend to have equally many decimals, so each row first tries the
        // greatest scale that an earlier row has needed.
        let mut scale = 1;
        Self::try_build(
            floats.len(),
            floats.nulls().cloned(),
            #[inline(always)]
            |row| {
                Number::from_float_at(values[row], scale)
                    .or_else(|| Number::from_float(values[row], &mut scale))
            },
        )
    }

    /// Returns the number in a row, which is arbitrary if the row is null.
    #[inline]
    pub(crate) fn number(&self, row: usize) -> Number {
        Number {
            mantissa: self.mantissas.values()[row],
            scale: self.scales[row],
        }
    }

    #[inline]
    pub(crate) fn get(&self, row: usize) -> Option<Number> {
        self.mantissas.is_valid(row).then(|| self.number(row))
    }

    pub(crate) fn slice(&self, start: usize, len: usize) -> Self {
        Self {
            mantissas: self.mantissas.slice(start, len),
            scales: self.scales.slice(start, len),
        }
    }

    pub(crate) fn take(&self, rows: &UInt32Array) -> Self {
        Self {
            mantissas: super::column::take_array(&self.mantissas, rows),
            scales: rows
                .values()
                .iter()
                .map(|&row| self.scales[row as usize])
                .collect(),
        }
    }
}
