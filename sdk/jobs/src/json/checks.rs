//! Compares this crate's JSON reader with `serde_json`, for the test below and the fuzzer in
//! `tests/fuzz`. `parse` decodes a whole value. `find_fields` only locates some fields of an
//! object, and gives each one's position in the text as a `Token`.

use compact_str::CompactString;
use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::{Token, find_fields, parse, string_of};
use crate::value::Value;

fn is_equal(value: &Value, json: &Json) -> bool {
    match (value, json) {
        (Value::Null, Json::Null) => true,
        (Value::Bool(flag), Json::Bool(expected)) => flag == expected,
        (Value::Text(text, ..), Json::String(expected)) => text == expected,
        (Value::Number(_) | Value::Float(_) | Value::Text(..), Json::Number(number)) => {
            if number.is_f64() {
                value.text().parse().ok() == number.as_f64()
            } else {
                value.text() == number.to_string()
            }
        }
        (Value::List(items), Json::Array(expected)) => {
            let mut pairs = items.iter().zip(expected);
            items.len() == expected.len() && pairs.all(|(item, json)| is_equal(item, json))
        }
        (Value::Map(row), Json::Object(expected)) => {
            row.fields.len() == expected.len()
                && row.fields.iter().all(|(name, value)| {
                    let json = expected.get(name.as_str());
                    json.is_some_and(|json| is_equal(value, json))
                })
        }
        _ => false,
    }
}

/// Panics unless `find_fields` accepts just the objects that `parse` accepts, and finds the same
/// values in them.
fn compare_found_fields(text: &str, parsed: Option<&Value>) {
    let Some(Value::Map(row)) = parsed else {
        assert!(!find_fields(text, &[], &mut []), "{text:?}");
        return;
    };
    // Every second field is looked for, so that the others are skipped.
    let wanted = || row.fields.iter().step_by(2);
    let names: Vec<CompactString> = wanted().map(|(name, _)| name.clone()).collect();
    let mut found = vec![Token::default(); names.len()];
    assert!(find_fields(text, &names, &mut found), "{text:?}");
    for ((_, value), token) in wanted().zip(&found) {
        // A simple string is one without escapes.
        let field = if token.is_simple_string {
            string_of(text, token).map(|content| Value::from(&*content))
        } else {
            parse(&text[token.range.clone()])
        };
        assert!(field.as_ref() == Some(value), "{text:?}");
    }
}

/// Returns whether the text is valid JSON.
///
/// # Panics
///
/// Panics if `parse`, `find_fields` and `serde_json` disagree about the text.
pub fn check_json(text: &str) -> bool {
    let parsed = parse(text);
    compare_found_fields(text, parsed.as_ref());
    // `serde_json` gives a special meaning to keys with this prefix.
    if text.contains("serde_json::private") {
        return parsed.is_some();
    }
    let agrees = match serde_json::from_str::<Json>(text) {
        Ok(json) => parsed.as_ref().is_some_and(|value| is_equal(value, &json)),
        // `IgnoredAny` checks the syntax of a number, but not its range.
        Err(error) if error.to_string().starts_with("number out of range") => {
            parsed.is_none() || serde_json::from_str::<IgnoredAny>(text).is_ok()
        }
        Err(_) => parsed.is_none(),
    };
    assert!(agrees, "{text:?}");
    parsed.is_some()
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::check_json;

    const STRINGS: [&str; 6] = [
        r#""""#,
        r#""a""#,
        r#""\u0061""#,
        r#""é \"\\\/\b\f\n\r\t""#,
        r#""\ud83d\ude00""#,
        r#""a string that is longer than a word""#,
    ];
    const OTHER_SCALARS: &str = "null true false 0 -0 -17 1.50 1E+3 2e-400 1e400 \
        18446744073709551615 0.1234567890123456789 123456789012345678901234567890123";
    const INSERTIONS: &str = "{}[]:,\"\\ \t\n\u{c}\0\u{1f}\u{7f}é-+.019eEud";

    fn generate(random: &mut SmallRng, depth: usize) -> String {
        let count = random.random_range(0..4);
        match random.random_range(if depth == 0 { 0..2 } else { 0..5 }) {
            0 => STRINGS.choose(random).unwrap().to_string(),
            1 => {
                let scalars = Vec::from_iter(OTHER_SCALARS.split(' '));
                scalars.choose(random).unwrap().to_string()
            }
            2 => {
                let items = Vec::from_iter((0..count).map(|_| generate(random, depth - 1)));
                format!("[{}]", items.join(", "))
            }
            _ => {
                let fields = Vec::from_iter((0..count).map(|_| {
                    let key = STRINGS.choose(random).unwrap();
                    format!("{key}:{}", generate(random, depth - 1))
                }));
                format!("{{{}}}", fields.join(","))
            }
        }
    }

    #[test]
    fn generated_and_damaged_text_is_read_as_serde_json_reads_it() {
        let insertions = Vec::from_iter(INSERTIONS.chars());
        let mut rejected = 0;
        for seed in 0..5000 {
            let mut random = SmallRng::seed_from_u64(seed);
            let text = generate(&mut random, 3);
            assert!(check_json(&text), "{text}");
            let mut letters = Vec::from_iter(text.chars());
            for _ in 0..3 {
                let start = random.random_range(0..=letters.len());
                let end = letters.len().min(start + random.random_range(0..2));
                let count = random.random_range(0..2);
                let inserted = insertions.choose_multiple(&mut random, count);
                letters.splice(start..end, inserted.copied());
                rejected += usize::from(!check_json(&String::from_iter(&letters)));
            }
        }
        assert!((5000..14_000).contains(&rejected), "{rejected}");
    }

    #[test]
    fn nesting_has_the_limit_of_serde_json() {
        for depth in 120..135 {
            let text = format!("{{\"a\":{}{}}}", "[".repeat(depth), "]".repeat(depth));
            assert_eq!(check_json(&text), depth < 127);
        }
    }
}
