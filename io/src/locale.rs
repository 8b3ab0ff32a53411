//! The user's options for how an input, such as a CSV file, writes times and numbers.

use panewise_sdk::time::Spelling;
use serde::{Deserialize, Serialize};

/// How an input writes times and numbers, where their text is ambiguous.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Locale {
    /// The order of day and month, and the time zone of a time that names no zone.
    pub times: Spelling,
    /// Whether a comma comes before the decimals, and a dot or a space between thousands.
    pub decimal_comma: bool,
}

impl Locale {
    /// Rewrites a number such as `1.234,50` as `1234.50`. Returns `None` if the text is no such
    /// number, or if the locale has no decimal comma.
    pub fn plain_number(&self, text: &str) -> Option<String> {
        if !self.decimal_comma {
            return None;
        }
        let text = text.trim();
        let (whole, decimals) = text.split_once(',').unwrap_or((text, "0"));
        let is_digits =
            |part: &str| !part.is_empty() && part.bytes().all(|letter| letter.is_ascii_digit());
        let mut groups = whole
            .strip_prefix(['-', '+'])
            .unwrap_or(whole)
            .split(THOUSANDS_SEPARATORS);
        let first = groups.next()?;
        if !is_digits(first) || !is_digits(decimals) {
            return None;
        }
        let is_number = groups.all(|group| {
            group.len() == 3 && is_digits(group) && first.len() <= 3 && !first.starts_with('0')
        });
        is_number.then(|| text.replace(THOUSANDS_SEPARATORS, "").replace(',', "."))
    }
}

/// The characters that may separate thousands under a decimal comma: a dot and three kinds of
/// space.
const THOUSANDS_SEPARATORS: [char; 4] = ['.', ' ', '\u{a0}', '\u{202f}'];
