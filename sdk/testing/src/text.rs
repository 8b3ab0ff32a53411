//! Makes the `Debug` text of users' values readable, and tells two texts apart.

use panewise_diagram::short_time;

/// Each character with its offset, and whether it is part of a string or character literal.
fn scan(text: &str) -> impl Iterator<Item = (usize, char, bool)> {
    let (mut quote, mut escaped) = (None, false);
    text.char_indices().map(move |(at, letter)| {
        let was_quoted = quote.is_some();
        match letter {
            _ if std::mem::take(&mut escaped) => {}
            '\\' => escaped = was_quoted,
            '"' | '\'' if !was_quoted => quote = Some(letter),
            _ if quote == Some(letter) => quote = None,
            _ => {}
        }
        (at, letter, was_quoted || quote.is_some())
    })
}

/// A string or character without its quotes. Anything else is left as it is.
pub(super) fn unquoted(text: &str) -> &str {
    let inner = ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    inner.filter(|inner| !inner.is_empty()).unwrap_or(text)
}

/// The key and the value of a pair such as `("red", 3)`. Anything else is a value without a key.
pub(super) fn key_and_value(text: &str) -> (String, String) {
    let inner = text
        .strip_prefix('(')
        .and_then(|rest| rest.strip_suffix(')'))
        .unwrap_or_default();
    let mut depth = 0;
    let commas = scan(inner).filter(|&(_, letter, quoted)| {
        depth += i32::from(!quoted && "([{".contains(letter))
            - i32::from(!quoted && ")]}".contains(letter));
        !quoted && letter == ',' && depth == 0
    });
    match Vec::from_iter(commas)[..] {
        [(at, ..)] if at + 1 < inner.len() => (
            unquoted(&inner[..at]).into(),
            inner[at + 1..].trim_start().into(),
        ),
        _ => (String::new(), text.into()),
    }
}

/// `Debug` text as a Rust expression, as far as strings and timestamps go.
pub(super) fn as_expression(text: &str) -> String {
    let letters = Vec::from_iter(scan(text));
    let is_word = |&(_, letter, quoted): &(usize, char, bool)| {
        !quoted && (letter.is_alphanumeric() || "-:.".contains(letter))
    };
    let tokens = letters.chunk_by(|a, b| (a.2 && b.2) || (is_word(a) && is_word(b)));
    let tokens = tokens.map(|token| String::from_iter(token.iter().map(|&(_, letter, _)| letter)));
    String::from_iter(tokens.map(|token| match token.parse() {
        _ if token.starts_with('"') => token + ".into()",
        Ok(time) if token.ends_with('Z') => format!("at(\"{}\")", short_time(time)),
        _ => token,
    }))
}

/// The lines of both texts, marked `-` where only `left` has them and `+` where only `right` does.
pub(super) fn difference(left: &str, right: &str) -> String {
    similar::TextDiff::from_lines(left, right)
        .unified_diff()
        .context_radius(4)
        .missing_newline_hint(false)
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pair_has_a_key() {
        let split = |text| <[String; 2]>::from(key_and_value(text));
        assert_eq!(
            split(r#"("a, \"(b", Row { x: 1, y: [2, 3] })"#),
            [r#"a, \"(b"#, "Row { x: 1, y: [2, 3] }"]
        );
        assert_eq!(split("((1, ','), -3)"), ["(1, ',')", "-3"]);
        for text in ["(1, 2, 3)", "(1,)", "[1, 2]", "7", "()", "Some((1, 2))"] {
            assert_eq!(split(text), ["", text]);
        }
    }

    #[test]
    fn debug_text_becomes_code() {
        let code = as_expression(
            r#"Score { team: "a \"1970-01-01T12:00:00Z", at: 1970-01-01T12:00:30Z, points: -3 }"#,
        );
        assert_eq!(
            code,
            r#"Score { team: "a \"1970-01-01T12:00:00Z".into(), at: at("12:00:30"), points: -3 }"#
        );
    }
}
