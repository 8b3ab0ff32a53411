//! The regular expressions of the functions `matches` and `capture`, which the formulas in a job
//! file (a pipeline written in YAML) can call.
//!
//! The formulas follow CEL, the Common Expression Language, which specifies the syntax of RE2. In
//! RE2, case-insensitive matching covers all of Unicode, but the classes `\d`, `\w` and `\s` and
//! the word boundary `\b` cover only ASCII.

use regex::Regex;

use crate::value::Value;

/// A compiled regular expression.
pub(super) struct Pattern(Regex);

/// Rewrites the escapes that the `regex` crate would extend to all of Unicode.
fn with_ascii_classes(pattern: &str) -> String {
    let mut rewritten = String::new();
    let mut letters = pattern.chars();
    while let Some(letter) = letters.next() {
        if letter != '\\' {
            rewritten.push(letter);
            continue;
        }
        match letters.next() {
            Some('d') => rewritten.push_str("[[:digit:]]"),
            Some('D') => rewritten.push_str("[[:^digit:]]"),
            Some('w') => rewritten.push_str("[[:word:]]"),
            Some('W') => rewritten.push_str("[[:^word:]]"),
            Some('s') => rewritten.push_str("[[:space:]]"),
            Some('S') => rewritten.push_str("[[:^space:]]"),
            Some('b') => rewritten.push_str(r"(?-u:\b)"),
            Some('B') => rewritten.push_str(r"(?-u:\B)"),
            escaped => rewritten.extend([letter].into_iter().chain(escaped)),
        }
    }
    rewritten
}

impl Pattern {
    pub(super) fn new(pattern: &str) -> Result<Self, String> {
        Regex::new(&with_ascii_classes(pattern))
            .map(Self)
            .map_err(|error| {
                // The message's last line has the cause. The lines above it show the rewritten
                // pattern.
                let message = error.to_string();
                let cause = message
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: ");
                format!("the pattern is not valid: {cause}")
            })
    }

    #[inline]
    pub(super) fn is_match(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    /// Returns what the first match in the text of `value` has captured, or null if nothing
    /// matches.
    ///
    /// Named groups give a map. Otherwise several groups give a list, one group gives its text, and
    /// a pattern without groups gives the whole match.
    pub(super) fn capture(&self, value: &Value) -> Value {
        let Self(regex) = self;
        let text = value.text();
        let Some(captures) = regex.captures(&text) else {
            return Value::Null;
        };
        let text_of = |group: Option<regex::Match<'_>>| {
            group.map_or(Value::Null, |group| group.as_str().into())
        };
        let mut names = self.group_names().peekable();
        let captured = match captures.len() {
            _ if names.peek().is_some() => {
                let fields = names.map(|name| (name, text_of(captures.name(name))));
                Value::Map(std::sync::Arc::new(fields.collect()))
            }
            count @ ..=2 => text_of(captures.get(count - 1)),
            _ => Value::List(captures.iter().skip(1).map(text_of).collect()),
        };
        // The captured text keeps its input's decimal separator, date order and time zone.
        captured.with_locale_of([value])
    }

    /// Returns the names of the pattern's named groups.
    pub(super) fn group_names(&self) -> impl Iterator<Item = &str> {
        self.0.capture_names().flatten()
    }
}
