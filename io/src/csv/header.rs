//! Finds a file's header and separator, by what the record type asks for.

use std::cmp::Reverse;

use csv::ByteRecord;
use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use super::names::Names;
use super::read::tokenizer;
use super::{CsvFormat, Locale};
use crate::fields::Wanted;
use crate::files::blocks::{Blocks, count_lines};

const SEPARATORS: &[u8] = b",;\t|";
/// How many rows are searched for the header.
const ROWS: usize = 50;
/// How many rows after a header are looked at for another.
const TITLE_ROWS: usize = 3;
/// What people write for no value.
const BLANKS: [&str; 9] = ["", "-", "?", "NA", "N/A", "#N/A", "NaN", "null", "none"];

/// How one file is laid out.
pub(super) struct Layout {
    pub(super) separator: u8,
    /// The names as the file has them, or none if it has no header.
    pub(super) titles: Vec<String>,
    /// The names as the record type has them, or none if fields go by position.
    pub(super) names: Vec<String>,
    /// Whether the header has spaces around its names, so that those around values are padding too.
    pub(super) padded: bool,
    /// Whether the columns are just the record type's fields, in their order, so that no names need be matched.
    pub(super) is_in_order: bool,
    /// There is none if all is as programs write it.
    pub(super) locale: Option<Locale>,
}

/// A row that could be the header.
struct Candidate {
    separator: u8,
    titles: Vec<String>,
    /// The offset of the byte after it.
    end: usize,
    /// How many fields it names, and how many of those to the letter.
    matches: usize,
    exact: usize,
}

/// The first `count` rows that are not empty under each separator, up to one that names every field.
fn candidates(
    head: &[u8],
    separators: &[u8],
    fields: &Names<'_>,
    count: usize,
) -> Vec<Vec<Candidate>> {
    let under = |&separator: &u8| {
        let (mut rows, mut row, mut found) = (
            tokenizer(head, separator),
            ByteRecord::new(),
            Vec::<Candidate>::new(),
        );
        while found.len() < count
            && found
                .last()
                .is_none_or(|last| fields.is_empty() || last.matches < fields.len())
            && rows.read_byte_record(&mut row).unwrap_or(false)
        {
            let mut titles: Vec<String> = row
                .iter()
                .map(|title| String::from_utf8_lossy(title).into())
                .collect();
            titles.truncate(
                titles
                    .iter()
                    .rposition(|title| !title.trim().is_empty())
                    .map_or(0, |last| last + 1),
            );
            let (matches, exact) = fields.count_in(&titles);
            let end = rows.position().byte() as usize;
            // Under one separator, an empty row of another's would be a title.
            let is_blank = titles
                .iter()
                .flat_map(|title| title.trim().bytes())
                .all(|byte| SEPARATORS.contains(&byte));
            found.extend((!is_blank).then_some(Candidate {
                separator,
                titles,
                end,
                matches,
                exact,
            }));
        }
        found
    };
    separators.iter().map(under).collect()
}

/// Whether what has been taken for the header may be a title. The next row then has only words, and names as many fields. If there are
/// none to name, such a row soon after it has numbers or dates under one of its words.
fn has_header_below(header: &Candidate, rest: &[u8], fields: &Names<'_>) -> bool {
    let rows = candidates(rest, &[header.separator], &Names::default(), ROWS)
        .pop()
        .unwrap_or_default();
    let is_blank = |cell: &str| {
        BLANKS
            .iter()
            .any(|blank| cell.trim().eq_ignore_ascii_case(blank))
    };
    let is_value = |cell: &str| {
        cell.trim_start_matches([' ', '-', '+'])
            .starts_with(|first: char| first.is_ascii_digit())
    };
    rows.iter()
        .enumerate()
        .take(TITLE_ROWS)
        .any(|(at, Candidate { titles, .. })| {
            let cells = |rows: &[Candidate], column: usize| {
                let cells = rows.iter().filter_map(|row| row.titles.get(column));
                Vec::from_iter(
                    cells
                        .filter(|cell| !is_blank(cell))
                        .map(|cell| is_value(cell)),
                )
            };
            let starts_values = |column: usize| {
                let (above, below) = (cells(&rows[..at], column), cells(&rows[at + 1..], column));
                !above.contains(&true) && !below.is_empty() && !below.contains(&false)
            };
            let is_words = *titles != header.titles
                && titles.iter().all(|cell| !is_blank(cell) && !is_value(cell));
            is_words
                && match header.matches {
                    0 => (0..titles.len()).any(starts_values),
                    matches => at == 0 && fields.count_in(titles).0 >= matches,
                }
        })
}

/// The likeliest header, and whether it could be a row of data or have one above it.
fn choose<'c>(
    candidates: &'c [Vec<Candidate>],
    fields: &Names<'_>,
) -> Option<(&'c Candidate, bool)> {
    let searched = candidates.iter().flat_map(|rows| {
        rows.iter()
            .take(if fields.is_empty() { 1 } else { ROWS })
            .map(move |row| (row, rows))
    });
    let (best, rows) = searched
        .min_by_key(|(row, _)| (Reverse((row.matches, row.exact, row.titles.len())), row.end))?;
    let is_as_wide = |row: &&Candidate| row.titles.len() >= best.titles.len();
    if fields.is_empty() {
        // With no names to look for, a title shows by having one column where later rows have more.
        return Some((
            best,
            best.titles.len() == 1 && candidates.iter().flatten().any(|row| row.titles.len() > 1),
        ));
    }
    if let Some(first) = rows
        .first()
        .filter(is_as_wide)
        .filter(|first| first.exact > 0)
    {
        return Some((first, false));
    }
    let mut tabular_above = rows
        .iter()
        .take_while(|row| row.end < best.end)
        .filter(is_as_wide);
    Some((
        best,
        tabular_above.any(|row| row.matches > 0 || best.matches < fields.len()),
    ))
}

fn skip_lines(blocks: &mut Blocks, count: usize) -> Result<()> {
    for _ in 0..count {
        while !blocks.head().contains(&b'\n') && blocks.read_more()? {}
        let head = blocks.head();
        let Some(line) = head.split_inclusive(|&byte| byte == b'\n').next() else {
            break;
        };
        blocks.take(line.len());
    }
    Ok(())
}

/// Reads up to the end of the header, if there is one.
pub(super) fn find<T: DeserializeOwned>(format: &CsvFormat, blocks: &mut Blocks) -> Result<Layout> {
    let wanted = Wanted::by::<T>();
    let has_header = match (format.has_header, wanted) {
        (Some(stated), _) => stated,
        (None, Wanted::Positions) => {
            return Err(Error::failed(
                "its records are read by position, so nothing shows whether the first row is a header",
            )
            .help("call `has_header(true)` or `has_header(false)`, or read a struct with named fields"));
        }
        (None, _) => true,
    };
    let (expected, locale) = (
        Vec::from_iter(format.expected.iter().flatten().map(String::as_str)),
        Some(format.locale).filter(|locale| *locale != Locale::default()),
    );
    let is_struct = matches!(wanted, Wanted::Fields(_));
    let listed = match wanted {
        Wanted::Fields(fields) if has_header => fields,
        Wanted::AnyNames if has_header => &expected[..],
        _ => &[],
    };
    let fields = &Names::new(listed);
    let separators = format
        .separator
        .as_ref()
        .map_or(SEPARATORS, std::slice::from_ref);
    skip_lines(blocks, format.skip_lines.unwrap_or(0))?;
    let is_placed = format.skip_lines.is_some() || !has_header;
    let mut more = true;
    let rows = loop {
        let rows = candidates(
            blocks.head(),
            separators,
            fields,
            if is_placed { 1 } else { ROWS },
        );
        // A live input must not wait for rows that could only confirm a good match.
        let is_good = choose(&rows, fields).is_some_and(|(row, _)| {
            is_placed
                || row.matches * 2 > fields.len()
                || (fields.is_empty() && rows.iter().any(|rows| rows.len() > 1))
        });
        if is_good || !more || rows.iter().any(|rows| rows.len() == ROWS) {
            break rows;
        }
        more = blocks.read_more()?;
    };
    let mut found = choose(&rows, fields);
    // A map need not have the columns that are expected, so one match may be a value in a row of data.
    if let Some((best, is_doubtful)) = found.filter(|_| !is_struct) {
        let first = choose(&rows, &Names::default());
        let is_title = |row: &Candidate| {
            row.titles.len() < best.titles.len()
                || row
                    .titles
                    .iter()
                    .any(|title| title.trim().parse::<i64>().is_ok())
        };
        if best.matches == 0
            || ((best.matches < 2 || is_doubtful)
                && first.is_some_and(|(first, _)| !is_title(first)))
        {
            found = first;
        } else if best.matches < 2
            && first.is_some_and(|(first, _)| {
                first.end < best.end && first.titles.len() >= best.titles.len()
            })
        {
            found = Some((best, true));
        }
    }

    let separator = found.map_or(separators[0], |(row, _)| row.separator);
    blocks.separator = Some(separator);
    let Some((
        header @ &Candidate {
            ref titles,
            end,
            matches,
            ..
        },
        is_doubtful,
    )) = found.filter(|_| has_header)
    else {
        return Ok(Layout {
            separator,
            titles: Vec::new(),
            names: Vec::new(),
            padded: false,
            is_in_order: false,
            locale,
        });
    };
    if matches == 0 && is_struct && !fields.is_empty() {
        let cause = format!(
            "none of its first {ROWS} rows is a header with any of the columns {}",
            listed.join(", ")
        );
        return Err(Error::new(ErrorKind::BadRecord, cause).help(
            "add a header, state `separator` or `has_header(false)`, or rename the fields; the file must be UTF-8 or have its `encoding` stated, \
             and compressed only if its name ends in .gz or .zst",
        ));
    }
    if is_doubtful || (!is_placed && has_header_below(header, &blocks.head()[end..], fields)) {
        let line = count_lines(blocks.head()[..end].trim_ascii_end()) + 1;
        let cause = format!(
            "it is not clear whether line {line} is its header, and so which rows are data"
        );
        return Err(Error::new(ErrorKind::BadRecord, cause).help("say how many lines come before the header with `skip_lines`, and state `separator` if there is one column"));
    }
    blocks.take(end);
    let names = match wanted {
        Wanted::Positions => Vec::new(),
        _ => fields.of_columns(titles, is_struct || format.expected.is_some())?,
    };
    wanted.check_spelling(&Vec::from_iter(names.iter().map(String::as_str)))?;
    Ok(Layout {
        separator,
        padded: titles.iter().any(|title| title.trim() != title),
        is_in_order: is_struct && !fields.is_empty() && names == listed,
        locale,
        titles: titles.clone(),
        names,
    })
}
