//! Splits a block of CSV, which is a run of whole rows, into rows and fields.
//!
//! A quote opens a field only at the field's start, and two quotes within such a field stand for
//! one. A row ends at a line feed or a carriage return that is outside quotes.
//!
//! A *job file*, which the errors mention, is a pipeline written in YAML.

use std::ops::Range;

use panewise_sdk::Result;

use super::row::Fields;
use crate::files::blocks::Dialect;
use crate::files::special_bytes::SpecialBytes;

/// The reason why a row's quotes do not pair up.
#[derive(Clone, Copy)]
pub(super) struct BadQuoting {
    pub(super) column: usize,
    pub(super) cause: &'static str,
}

const NEVER_CLOSED: &str = "a quote is never closed; if the file does not quote its fields, use `without_quotes`, or `quote: none` in a job file";
const TEXT_AFTER_QUOTE: &str = "text follows a closing quote; look for a stray quote, and double those inside a field; if the file does not quote its fields, use `without_quotes`, or `quote: none` in a job file";

/// Copies a row's fields to `unescaped`, with one quote for each two in the `escaped` columns, and
/// points `bounds` at the copies.
#[cold]
fn unescape(bytes: &[u8], bounds: &mut [Range<usize>], escaped: &[usize], unescaped: &mut Vec<u8>) {
    unescaped.clear();
    for (column, range) in bounds.iter_mut().enumerate() {
        let is_escaped = escaped.binary_search(&column).is_ok();
        let start = unescaped.len();
        let mut field = bytes[range.clone()].iter();
        while let Some(&byte) = field.next() {
            unescaped.push(byte);
            if is_escaped && byte == b'"' {
                field.next();
            }
        }
        *range = start..unescaped.len();
    }
}

/// Calls `visit` with the range of each row that is not an empty line, and with the row's fields.
#[inline(always)]
pub(super) fn split_rows(
    bytes: &[u8],
    dialect: Dialect,
    mut visit: impl FnMut(Range<usize>, Result<Fields<'_>, BadQuoting>) -> Result<()>,
) -> Result<()> {
    let text = simdutf8::basic::from_utf8(bytes).ok();
    let separator = dialect.separator;
    // If the file has no quoting, quotes need not be found, so the separator stands in for them.
    let quote = if dialect.has_quotes { b'"' } else { separator };
    // This yields the positions of the separators, quotes and line breaks, and then the end of
    // `bytes`.
    let mut specials = SpecialBytes::new(bytes, separator, quote);
    let mut bounds = Vec::new();
    let mut row_start = 0;
    let mut field_start = 0;
    // The text between the quotes of the current field, if the field is quoted.
    let mut quoted: Option<Range<usize>> = None;
    // The columns of the current row that have doubled quotes.
    let mut escaped = Vec::new();
    let mut unescaped = Vec::new();
    let mut bad_quoting = None;
    while let Some(position) = specials.next() {
        let byte = bytes.get(position).copied();
        let column = bounds.len();
        if byte == Some(b'"') && separator != b'"' {
            let start = match &quoted {
                Some(inside) if inside.end + 1 == position => {
                    escaped.push(column);
                    inside.start
                }
                None if dialect.is_at_field_start(&bytes[field_start..position]) => position + 1,
                _ => continue,
            };
            let mut closing = specials.next();
            while closing.is_some_and(|position| bytes.get(position) != Some(&b'"')) {
                closing = specials.next();
            }
            match closing {
                Some(end) => quoted = Some(start..end),
                None => {
                    let row = row_start..row_start + bytes[row_start..].trim_ascii_end().len();
                    return visit(
                        row,
                        Err(bad_quoting.unwrap_or(BadQuoting {
                            column,
                            cause: NEVER_CLOSED,
                        })),
                    );
                }
            }
            continue;
        }
        match quoted.take() {
            None => bounds.push(field_start..position),
            Some(inside) => {
                // A closing quote must end its field, except that spaces may follow it in a file
                // that pads its fields with spaces.
                let after = &bytes[inside.end + 1..position];
                if !(after.is_empty() || dialect.is_padded && after.trim_ascii().is_empty()) {
                    bad_quoting.get_or_insert(BadQuoting {
                        column,
                        cause: TEXT_AFTER_QUOTE,
                    });
                }
                bounds.push(inside);
            }
        }
        field_start = position + 1;
        if byte == Some(separator) {
            continue;
        }
        if position > row_start {
            let fields = if escaped.is_empty() {
                Fields {
                    bytes,
                    text,
                    bounds: &bounds,
                }
            } else {
                unescape(bytes, &mut bounds, &escaped, &mut unescaped);
                Fields {
                    bytes: &unescaped,
                    text: str::from_utf8(&unescaped).ok(),
                    bounds: &bounds,
                }
            };
            visit(
                row_start..position,
                bad_quoting.take().map_or(Ok(fields), Err),
            )?;
        }
        row_start = field_start;
        bounds.clear();
        escaped.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn well_quoted_rows_have_the_fields_that_the_csv_crate_finds() {
        let parts = [
            "\"",
            "\"",
            "\"\"",
            ",",
            ",",
            "\n",
            "\r\n",
            "\r",
            "a",
            "é",
            " ",
            "a field that is longer than a few bytes",
        ];
        let mut compared = 0;
        for seed in 0..20_000 {
            let mut random = SmallRng::seed_from_u64(seed);
            let text: String = (0..random.random_range(0..14))
                .map(|_| *parts.choose(&mut random).unwrap())
                .collect();
            let has_quotes = seed % 4 != 0;
            let mut rows = Vec::new();
            let dialect = Dialect {
                separator: b',',
                has_quotes,
                is_padded: false,
            };
            split_rows(text.as_bytes(), dialect, |_, fields| {
                rows.push(
                    fields
                        .ok()
                        .map(|fields| fields.iter().collect::<csv::ByteRecord>()),
                );
                Ok(())
            })
            .unwrap();
            let mut reader = csv::ReaderBuilder::new()
                .has_headers(false)
                .flexible(true)
                .quoting(has_quotes)
                .from_reader(text.as_bytes());
            let expected: Vec<_> = reader.byte_records().map(Result::unwrap).collect();
            assert_eq!(rows.len(), expected.len(), "{text:?}");
            for (row, expected) in rows.iter().zip(&expected) {
                assert!(row.as_ref().is_none_or(|row| row == expected), "{text:?}");
                compared += usize::from(row.is_some());
            }
        }
        assert!(compared > 20_000, "{compared}");
    }
}
