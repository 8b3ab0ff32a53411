//! Parses the `Debug` text of users' values, to show the values readably, and compares texts.

use panewise_diagram::short_time;
use panewise_sdk::time::Timestamp;

/// One character of `Debug` text.
struct ScannedChar {
    /// The byte offset in the text.
    offset: usize,
    character: char,
    /// Whether the character is part of a string or character literal, including the quotes.
    is_quoted: bool,
}

impl ScannedChar {
    /// Returns whether the character can be part of a name, a number or a timestamp.
    fn is_in_word(&self) -> bool {
        !self.is_quoted && (self.character.is_alphanumeric() || "-:.".contains(self.character))
    }
}

/// Splits `Debug` text into characters, and notes which of them are in literals.
fn scan(text: &str) -> Vec<ScannedChar> {
    let mut scanned = Vec::new();
    let mut open_quote = None;
    let mut is_escaped = false;
    for (offset, character) in text.char_indices() {
        let was_quoted = open_quote.is_some();
        if is_escaped {
            is_escaped = false;
        } else if character == '\\' {
            is_escaped = was_quoted;
        } else if !was_quoted && matches!(character, '"' | '\'') {
            open_quote = Some(character);
        } else if open_quote == Some(character) {
            open_quote = None;
        }
        let is_quoted = was_quoted || open_quote.is_some();
        scanned.push(ScannedChar {
            offset,
            character,
            is_quoted,
        });
    }
    scanned
}

/// Removes the quotes from a string or character literal that is not empty. Returns any other text
/// unchanged.
pub(super) fn unquoted(text: &str) -> &str {
    let inner = ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    inner.filter(|inner| !inner.is_empty()).unwrap_or(text)
}

/// Splits the text of a pair, such as `("red", 3)`, into its key and its value. Any other text is
/// returned as the value, with an empty key.
pub(super) fn key_and_value(text: &str) -> (String, String) {
    let inner = text
        .strip_prefix('(')
        .and_then(|rest| rest.strip_suffix(')'))
        .unwrap_or_default();
    // A pair has exactly one top-level comma. In a tuple such as `(1,)`, nothing follows the comma.
    if let [comma] = top_level_commas(inner)[..]
        && comma + 1 < inner.len()
    {
        let key = unquoted(&inner[..comma]);
        let value = inner[comma + 1..].trim_start();
        return (key.into(), value.into());
    }
    (String::new(), text.into())
}

/// Returns the offsets of the commas that are outside all brackets and literals.
fn top_level_commas(text: &str) -> Vec<usize> {
    let mut offsets = Vec::new();
    let mut depth = 0;
    for scanned in scan(text) {
        if scanned.is_quoted {
            continue;
        }
        match scanned.character {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            ',' if depth == 0 => offsets.push(scanned.offset),
            _ => {}
        }
    }
    offsets
}

/// Turns `Debug` text into a Rust expression. Only strings and timestamps are rewritten: a string
/// gets `.into()`, and a timestamp becomes a call of `at`, the function with which tests write
/// times.
pub(super) fn as_expression(text: &str) -> String {
    let is_same_token = |a: &ScannedChar, b: &ScannedChar| {
        (a.is_quoted && b.is_quoted) || (a.is_in_word() && b.is_in_word())
    };
    let mut expression = String::new();
    for characters in scan(text).chunk_by(is_same_token) {
        let token: String = characters.iter().map(|scanned| scanned.character).collect();
        if token.starts_with('"') {
            expression += &format!("{token}.into()");
        } else if token.ends_with('Z')
            && let Ok(time) = token.parse::<Timestamp>()
        {
            expression += &format!("at(\"{}\")", short_time(time));
        } else {
            expression += &token;
        }
    }
    expression
}

/// Returns a unified diff, in which `-` marks the lines of `left` and `+` the lines of `right`.
pub(super) fn diff(left: &str, right: &str) -> String {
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
