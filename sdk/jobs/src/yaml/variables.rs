//! Substitutes the variables `${NAME}` and `${NAME:-DEFAULT}` in the values of a job file (a
//! pipeline written in YAML).
//!
//! Variables are substituted after the YAML has been parsed, so they cannot change the structure of
//! the file. In an expression (a formula in the Common Expression Language, such as the condition
//! of a `filter` step), a variable becomes a text literal, so it cannot inject code either.

use panewise::Result;

use super::Document;
use crate::errors::{invalid_job, unknown_name};

impl Document {
    /// Fails if a variable was given that `file_text` does not use, which is likely a misspelling.
    pub(super) fn check_variables_are_used(&self, file_text: &str) -> Result<()> {
        for (name, _) in &self.variables {
            let is_used = file_text.contains(&format!("${{{name}}}"))
                || file_text.contains(&format!("${{{name}:-"));
            if !is_used {
                let used_names = file_text
                    .split("${")
                    .skip(1)
                    .filter_map(|rest| rest.split([':', '}']).next());
                let cause = unknown_name("variable", name, used_names);
                return Err(invalid_job(cause).context(self.path.display()));
            }
        }
        Ok(())
    }

    /// Returns the value of a reference, which is the text between `${` and `}`. The value comes
    /// from `--var`, or else from the environment, or else from the reference's default.
    fn variable_value(&self, reference: &str) -> Result<String, String> {
        let (name, default) = match reference.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (reference, None),
        };
        if let Some((_, value)) = self.variables.iter().rfind(|(given, _)| given == name) {
            return Ok(value.clone());
        }
        if let Ok(value) = std::env::var(name) {
            return Ok(value);
        }
        default.map(String::from).ok_or_else(|| {
            format!(
                "the variable `{name}` is not set; give it with `--var {name}=VALUE` or in the \
                 environment, or write `${{{name}:-DEFAULT}}`"
            )
        })
    }

    /// Returns `text` with each variable replaced by its value. `$${` stands for a literal `${`.
    pub(super) fn substitute(&self, text: &str, is_expression: bool) -> Result<String, String> {
        let mut output = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                output.push_str(before);
                output.push_str("${");
                rest = after;
                continue;
            }
            let (reference, after) = after
                .split_once('}')
                .ok_or("a `${` is never closed; to write those two characters, use `$${`")?;
            let value = self.variable_value(reference)?;
            output.push_str(before);
            if is_expression {
                append_to_expression(&mut output, reference, &value)?;
            } else {
                output.push_str(&value);
            }
            rest = after;
        }
        output.push_str(rest);
        Ok(output)
    }
}

/// Appends the value of a variable to `expression`, the part of an expression that precedes the
/// variable. The value is appended as data and never as code.
fn append_to_expression(
    expression: &mut String,
    reference: &str,
    value: &str,
) -> Result<(), String> {
    let escaped = escape(value);
    let Some(quote_offset) = unclosed_quote(expression) else {
        // The variable is not within quotes, so it becomes a literal of its own. The expression
        // function `dyn` gives text that, like a CSV field, may still be used as a number or a
        // time.
        expression.push_str(&format!("dyn('{escaped}')"));
        return Ok(());
    };
    // A raw literal, `r"…"`, has no escapes.
    let is_raw_literal = expression[..quote_offset].ends_with(['r', 'R']);
    if is_raw_literal && escaped != value {
        return Err(format!(
            "`${{{reference}}}` has a backslash or a quote, so write it without `r\"…\"`"
        ));
    }
    expression.push_str(&escaped);
    Ok(())
}

/// Escapes control characters, backslashes and quotes, for use within a text literal.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() || matches!(character, '\\' | '\'' | '"') {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Returns the byte offset of the opening quote if `prefix`, the start of an expression, ends
/// within a text literal.
pub(crate) fn unclosed_quote(prefix: &str) -> Option<usize> {
    let mut characters = prefix.char_indices();
    // The offset and the character of the quote that opened the current literal.
    let mut opening = None;
    while let Some((offset, character)) = characters.next() {
        match (character, opening) {
            ('\\', _) => {
                // Skip the escaped character.
                characters.next();
            }
            ('"' | '\'', None) => opening = Some((offset, character)),
            (_, Some((_, quote))) if quote == character => opening = None,
            _ => {}
        }
    }
    opening.map(|(offset, _)| offset)
}
