//! Reads JSON as the field values of a job file (a pipeline written in YAML). Unlike `serde_json`,
//! this module keeps every digit of a number, and can find the fields that a job uses without
//! decoding the others.
//!
//! If an object has a key twice, the last value counts, as in JavaScript and Python.
//!
//! A `Token` is the position of one value in the text. A *simple string* is one without escapes.

pub(crate) mod checks;
mod scanner;

use std::borrow::Cow;

use compact_str::{CompactString, ToCompactString};
use foldhash::{HashMap, HashMapExt};
use panewise::io::{Locale, TextType};
use rust_decimal::Decimal;

use crate::value::Value;
use crate::value::row::Row;
use scanner::Scanner;
pub(crate) use scanner::Token;

/// The number of fields up to which repeated keys are found by comparing all pairs.
const MAX_COMPARED_FIELDS: usize = 32;

/// Returns the content of a string.
#[inline]
fn string_of<'a>(text: &'a str, token: &Token) -> Option<Cow<'a, str>> {
    if token.is_simple_string {
        return text.get(token.inside_quotes()).map(Cow::Borrowed);
    }
    serde_json::from_str(&text[token.range.clone()])
        .ok()
        .map(Cow::Owned)
}

/// Returns the significant digits of a number's text, without its sign, point and exponent.
fn significant_digits(text: &str) -> CompactString {
    let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
    let digits: CompactString = mantissa.chars().filter(char::is_ascii_digit).collect();
    digits.trim_matches('0').into()
}

/// Returns the value of a number in JSON's syntax. An integer becomes a `Decimal`. Any other number
/// becomes a float if the float has the same significant digits, and otherwise a `Decimal`. A
/// number that neither can hold, or that has an exponent and would lose digits as a float, is kept
/// as text.
pub(crate) fn number_of(text: &str) -> Value {
    if text == "-0" {
        return (-0.0).into();
    }
    if let Ok(integer) = text.parse::<i64>() {
        return integer.into();
    }
    if text.contains(['.', 'e', 'E'])
        && let Ok(float) = text.parse::<f64>()
    {
        let is_short = text.len() <= f64::DIGITS as usize && float.is_normal();
        if is_short
            || (float.is_finite()
                && significant_digits(&float.to_compact_string()) == significant_digits(text))
        {
            return float.into();
        }
    }
    match Decimal::from_str_exact(text) {
        Ok(number) if !text.contains(['e', 'E']) => number.into(),
        _ => Value::Text(text.into(), Locale::default(), TextType::Number),
    }
}

/// Keeps one field of each name, in the position of the first and with the value of the last.
fn merge_repeated_fields(row: &mut Row) {
    let fields = &row.fields;
    let is_repeat = |at: usize| fields[..at].iter().any(|(name, _)| *name == fields[at].0);
    if fields.len() <= MAX_COMPARED_FIELDS && !(1..fields.len()).any(is_repeat) {
        return;
    }
    let mut positions = HashMap::with_capacity(fields.len());
    for (name, value) in std::mem::take(&mut row.fields) {
        let position = *positions.entry(name.clone()).or_insert(row.fields.len());
        match row.fields.get_mut(position) {
            Some((_, earlier)) => *earlier = value,
            None => row.fields.push((name, value)),
        }
    }
}

fn parse_row(text: &str, scanner: &mut Scanner<'_>) -> Option<Row> {
    let mut row = Row {
        fields: Vec::with_capacity(8),
        origin: None,
    };
    scanner.object(|scanner, key| {
        let name = string_of(text, &key)?.into();
        row.fields.push((name, parse_value(text, scanner)?));
        Some(())
    })?;
    merge_repeated_fields(&mut row);
    Some(row)
}

fn parse_value(text: &str, scanner: &mut Scanner<'_>) -> Option<Value> {
    let value = match scanner.peek()? {
        b'{' => parse_row(text, scanner)?.into(),
        b'[' => {
            let mut items = Vec::new();
            scanner.array(|scanner| {
                items.push(parse_value(text, scanner)?);
                Some(())
            })?;
            Value::List(items.into())
        }
        b'"' => Value::from(&*string_of(text, &scanner.value()?)?),
        _ => match &text[scanner.value()?.range] {
            "null" => Value::Null,
            "true" => true.into(),
            "false" => false.into(),
            number => number_of(number),
        },
    };
    Some(value)
}

/// Parses text that holds one JSON value. Returns `None` if the text is invalid.
pub(crate) fn parse(text: &str) -> Option<Value> {
    let mut scanner = Scanner::new(text.as_bytes());
    let value = parse_value(text, &mut scanner)?;
    scanner.peek().is_none().then_some(value)
}

/// Validates the object in `text`, and finds the values of the fields `names`.
///
/// `found` has an entry for each name, which is set to the value's token, or is left unchanged if
/// the object lacks the field. Returns false if the text is not just one valid object.
#[inline]
pub(crate) fn find_fields(text: &str, names: &[CompactString], found: &mut [Token]) -> bool {
    let bytes = text.as_bytes();
    let mut scanner = Scanner::new(bytes);
    let scanned = scanner.object(
        #[inline(always)]
        |scanner, key| {
            let value = scanner.value()?;
            let position = if key.is_simple_string {
                let key = &bytes[key.inside_quotes()];
                // Comparing the first bytes avoids most calls of `memcmp`.
                names.iter().map(CompactString::as_bytes).position(|name| {
                    name.len() == key.len() && name.first() == key.first() && name == key
                })
            } else {
                let key = string_of(text, &key)?;
                names.iter().position(|name| *name == key)
            };
            if let Some(position) = position {
                found[position] = value;
            }
            Some(())
        },
    );
    scanned.is_some() && scanner.peek().is_none()
}
