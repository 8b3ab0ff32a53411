//! Reads and writes the literals of PostgreSQL's arrays and ranges, such as `{a,"b c"}` and
//! `[1,5)`.

use std::borrow::Cow;

/// The characters that separate the elements of an array.
pub(super) const ARRAY_DELIMITERS: &[char] = &['{', '}', ','];
/// The characters that separate the bounds of a range or a multirange.
pub(super) const RANGE_DELIMITERS: &[char] = &['{', '}', ',', '[', ']', '(', ')'];

/// Appends an element or a bound in quotes.
pub(super) fn push_quoted(literal: &mut String, item: &str) {
    literal.push('"');
    for letter in item.chars() {
        if matches!(letter, '"' | '\\') {
            literal.push('\\');
        }
        literal.push(letter);
    }
    literal.push('"');
}

/// Splits an array's literal into the bounds in front, as in `[0:1]={a,b}`, and the braces with
/// their content. Returns `None` if the text is not an array.
pub(super) fn split_at_braces(text: &str) -> Option<(&str, &str)> {
    let (bounds, braces) = text.split_at(text.find('{')?);
    let is_array = bounds.trim().is_empty() || (bounds.starts_with('[') && bounds.ends_with("]="));
    is_array.then_some((bounds, braces))
}

/// Replaces each item of a literal by what `convert` makes of the item without its quotes and
/// escapes. A result of `None` is null. The server checks the literal's structure.
pub(super) fn map_items<E>(
    literal: &str,
    delimiters: &[char],
    convert: impl Fn(&str) -> Result<Option<Cow<'_, str>>, E>,
) -> Result<String, E> {
    let mut output = String::new();
    let mut item = String::new();
    let mut has_quotes = false;
    let mut is_in_quotes = false;
    let mut letters = literal.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => item.extend(letters.next()),
            '"' => {
                is_in_quotes = !is_in_quotes;
                has_quotes = true;
            }
            _ if is_in_quotes || !delimiters.contains(&letter) => item.push(letter),
            delimiter => {
                let text = item.trim();
                let is_keyword = ["", "NULL", "empty"]
                    .iter()
                    .any(|keyword| keyword.eq_ignore_ascii_case(text));
                if is_keyword && !has_quotes {
                    output.push_str(text);
                } else if let Some(converted) = convert(text)? {
                    push_quoted(&mut output, &converted);
                } else {
                    output.push_str("NULL");
                }
                output.push(delimiter);
                item.clear();
                has_quotes = false;
            }
        }
    }
    output.push_str(&item);
    Ok(output)
}

/// Splits an array such as `{a,"b \"c\"",NULL,{1,2}}` into its elements, with `None` for NULL. An
/// inner array is one element, which keeps its quotes and escapes. Returns `None` if the text is
/// not an array.
pub(super) fn split_array(array: &str) -> Option<Vec<Option<String>>> {
    let (_, braces) = split_at_braces(array)?;
    let content = braces.strip_prefix('{')?.strip_suffix('}')?;
    let mut elements = Vec::new();
    if content.is_empty() {
        return Some(elements);
    }
    // Only an unquoted `NULL` is null.
    let finish = |text: String, has_quotes: bool| (has_quotes || text != "NULL").then_some(text);
    let mut element = String::new();
    let mut has_quotes = false;
    let mut is_in_quotes = false;
    let mut depth = 0;
    let mut letters = content.chars();
    while let Some(letter) = letters.next() {
        match letter {
            ',' if depth == 0 && !is_in_quotes => {
                elements.push(finish(std::mem::take(&mut element), has_quotes));
                has_quotes = false;
            }
            '\\' => {
                if depth > 0 {
                    element.push('\\');
                }
                element.extend(letters.next());
            }
            '"' => {
                is_in_quotes = !is_in_quotes;
                has_quotes = true;
                if depth > 0 {
                    element.push('"');
                }
            }
            '{' if !is_in_quotes => {
                depth += 1;
                element.push(letter);
            }
            '}' if !is_in_quotes => {
                depth -= 1;
                element.push(letter);
            }
            _ => element.push(letter),
        }
    }
    elements.push(finish(element, has_quotes));
    Some(elements)
}
