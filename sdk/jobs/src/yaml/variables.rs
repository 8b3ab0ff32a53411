//! `${NAME}` and `${NAME:-default}` in values. A variable never changes the file's structure, or that of an expression.

use super::Document;

impl Document {
    fn variable(&self, inner: &str) -> Result<String, String> {
        let (name, default) = inner
            .split_once(":-")
            .map_or((inner, None), |(name, default)| {
                (name, Some(default.into()))
            });
        let given = self
            .variables
            .iter()
            .rfind(|(own, _)| own == name)
            .map(|(_, value)| value.clone());
        given.or_else(|| std::env::var(name).ok()).or(default).ok_or_else(|| {
            format!("the variable `{name}` is not set; give it with `--var {name}=VALUE` or in the environment, or write `${{{name}:-DEFAULT}}`")
        })
    }

    pub(super) fn substitute(&self, text: &str, is_expression: bool) -> Result<String, String> {
        let (mut done, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                done.extend([before, "${"]);
                rest = after;
                continue;
            }
            let (inner, after) = after
                .split_once('}')
                .ok_or("a `${` is never closed; for those two letters, write `$${`")?;
            let value = self.variable(inner)?;
            done.push_str(before);
            let escaped = || String::from_iter(value.chars().map(escape));
            done += &match (is_expression, open_quote(&done)) {
                (false, _) => value,
                (true, Some(at)) if done[..at].ends_with(['r', 'R']) && escaped() != value => {
                    return Err(format!(
                        "`${{{inner}}}` has a backslash or a quote, so write it without `r\"…\"`"
                    ));
                }
                (true, Some(_)) => escaped(),
                (true, None) => format!("dyn('{}')", escaped()),
            };
            rest = after;
        }
        Ok(done + rest)
    }
}

fn escape(letter: char) -> String {
    if letter.is_control() || "\\'\"".contains(letter) {
        format!("\\u{:04x}", u32::from(letter))
    } else {
        letter.into()
    }
}

/// Where the quote is that the start of an expression leaves open.
pub(crate) fn open_quote(start: &str) -> Option<usize> {
    let (mut letters, mut quote) = (start.char_indices(), None);
    while let Some((at, letter)) = letters.next() {
        match (letter, quote) {
            ('\\', _) => _ = letters.next(),
            ('"' | '\'', None) => quote = Some((at, letter)),
            (_, Some((_, open))) if open == letter => quote = None,
            _ => {}
        }
    }
    quote.map(|(at, _)| at)
}
