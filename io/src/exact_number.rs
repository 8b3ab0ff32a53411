//! Decimal numbers with any number of digits, for conversions that must not round.

/// The most digits that a number is expanded to, which bounds the work for text such as
/// `1e999999999`.
const MAX_DIGITS: i64 = 200_000;

/// A number in a normal form, so that `1.50` equals `15e-1`.
#[derive(PartialEq, Eq)]
pub(crate) struct ExactNumber {
    is_negative: bool,
    /// The digits without leading and trailing zeros. Zero has none.
    digits: String,
    /// The power of ten by which `digits` is multiplied.
    exponent: i64,
}

impl ExactNumber {
    /// Parses digits with an optional sign, decimal point and exponent.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let exponent = i64::from(exponent.parse::<i32>().ok()?);
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all_digits = [whole, fraction].concat();
        if all_digits.is_empty() || !all_digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let digits = all_digits.trim_matches('0');
        let trailing_zeros = all_digits.len() - all_digits.trim_end_matches('0').len();
        let exponent = exponent + trailing_zeros as i64 - fraction.len() as i64;
        Some(Self {
            is_negative: text.starts_with('-') && !digits.is_empty(),
            digits: digits.into(),
            exponent: if digits.is_empty() { 0 } else { exponent },
        })
    }

    /// Returns the number of digits before the decimal point, without leading zeros.
    pub(crate) fn digits_before_point(&self) -> usize {
        usize::try_from(self.digits.len() as i64 + self.exponent).unwrap_or(0)
    }

    /// Returns the number of digits after the decimal point, without trailing zeros.
    pub(crate) fn digits_after_point(&self) -> usize {
        usize::try_from(-self.exponent).unwrap_or(0)
    }

    /// Returns the number times ten to the power of `scale`, if that is an integer.
    pub(crate) fn to_integer_text(&self, scale: usize) -> Option<String> {
        if self.digits.is_empty() {
            return Some("0".into());
        }
        let zeros = self.exponent.checked_add(i64::try_from(scale).ok()?)?;
        if !(0..MAX_DIGITS).contains(&zeros) {
            return None;
        }
        let sign = if self.is_negative { "-" } else { "" };
        Some([sign, &self.digits, &"0".repeat(zeros as usize)].concat())
    }
}

/// Parses `text` as a float. Returns `None` unless the float's shortest decimal form is the same
/// number as `text`, which shows that no digit has been lost.
pub(crate) fn exact_float(text: &str) -> Option<f64> {
    let float: f64 = text.trim().parse().ok()?;
    (ExactNumber::parse(&format!("{float:e}"))? == ExactNumber::parse(text)?).then_some(float)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_scaled_only_if_no_digit_is_lost() {
        for (text, scale, integer) in [
            ("1.0", 0, Some("1")),
            ("1.5", 0, None),
            ("-012.340", 2, Some("-1234")),
            ("1e3", 1, Some("10000")),
            ("-0.0", 0, Some("0")),
            ("1e999999999", 0, None),
        ] {
            let number = ExactNumber::parse(text).unwrap();
            assert_eq!(number.to_integer_text(scale).as_deref(), integer, "{text}");
        }
        for text in ["", ".", "1,5", "1e", "--1", "NaN"] {
            assert!(ExactNumber::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn a_float_is_exact_if_its_shortest_text_is_the_number() {
        assert_eq!(exact_float("0.10"), Some(0.1));
        assert_eq!(exact_float("5e-324"), Some(5e-324));
        for text in [
            "9007199254740993",
            "1e-400",
            "1e400",
            "0.10000000000000000001",
        ] {
            assert_eq!(exact_float(text), None, "{text}");
        }
    }
}
