//! Finds a file's header and separator, guided by the fields that the record type asks for.
//!
//! A *title* is the name of a column as it is written in the file. A *caption* is a line above the
//! header, such as the name of a report. A title *matches* a field of the record type if the two
//! are equal apart from letter case, spaces and punctuation. The file is read through `Blocks`,
//! whose `head` returns the whole lines that have been buffered and whose `take` consumes bytes.
//!
//! The *record type* is the Rust type into which rows are deserialized. A *job file*, which the
//! errors mention, is a pipeline written in YAML.

use std::cmp::Reverse;

use csv::{ByteRecord, ReaderBuilder};
use panewise_sdk::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use super::names::Names;
use super::{CsvFormat, Locale};
use crate::fields::RequestedFields;
use crate::files::blocks::{Blocks, Dialect, count_lines};

/// The separators that are detected.
const SEPARATORS: &[u8] = b",;\t|";
/// How many rows are searched for the header.
const MAX_SEARCHED_ROWS: usize = 50;
/// How many rows after a supposed header are checked for being the real header.
const MAX_CAPTION_ROWS: usize = 3;
/// The texts that commonly stand for a missing value.
const MISSING_VALUES: [&str; 9] = ["", "-", "?", "NA", "N/A", "#N/A", "NaN", "null", "none"];

/// The layout of one file.
pub(super) struct Layout {
    /// The separator and the rules for quotes. A file is padded if its header has spaces around its
    /// titles.
    pub(super) dialect: Dialect,
    /// The column names as they are written in the file. Empty if the file has no header.
    pub(super) titles: Vec<String>,
    /// The name of the record type's field for each column, or the column's title if no field
    /// matches it. Empty if fields are matched by position.
    pub(super) names: Vec<String>,
    /// The number of cells in the header, counting any at its end that have no title.
    pub(super) header_width: usize,
    /// Whether the record type is a struct, which reads only the columns that it names.
    pub(super) is_for_struct: bool,
    /// Whether the columns are exactly the record type's fields in their order, so that rows can be
    /// decoded without matching names.
    pub(super) is_in_order: bool,
    /// The decimal separator, the order of day and month, and the time zone that the user has set
    /// for the file, or `None` if all have their defaults.
    pub(super) locale: Option<Locale>,
}

/// A row that could be the header.
struct Candidate {
    dialect: Dialect,
    titles: Vec<String>,
    /// The number of cells in the row, counting any at the end that are blank.
    width: usize,
    /// The offset of the byte after the row.
    end: usize,
    /// How many of the record type's fields have a matching title in the row.
    matches: usize,
    /// How many of those fields have a title that is identical to the field's name.
    exact: usize,
}

/// The row that is most likely the header.
#[derive(Clone, Copy)]
struct Choice<'c> {
    row: &'c Candidate,
    /// Whether the row could be data, or could have data above it.
    is_doubtful: bool,
}

/// Returns the first `count` rows that are not blank when split by `dialect`. Stops early after a
/// row that matches every field.
fn candidates(head: &[u8], dialect: Dialect, fields: &Names<'_>, count: usize) -> Vec<Candidate> {
    let mut rows = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(dialect.separator)
        .quoting(dialect.has_quotes)
        .from_reader(head);
    let mut row = ByteRecord::new();
    let mut found = Vec::new();
    while found.len() < count && rows.read_byte_record(&mut row).unwrap_or(false) {
        let mut titles: Vec<String> = row
            .iter()
            .map(|title| String::from_utf8_lossy(title).into())
            .collect();
        while titles.last().is_some_and(|title| title.trim().is_empty()) {
            titles.pop();
        }
        // A blank row that uses another separator, such as `;;;`, must not count as a title.
        let is_blank = titles
            .iter()
            .flat_map(|title| title.trim().bytes())
            .all(|byte| SEPARATORS.contains(&byte));
        if is_blank {
            continue;
        }
        // `fields` holds the names of the record type's fields.
        let (matches, exact) = fields.count_in(&titles);
        found.push(Candidate {
            dialect,
            titles,
            width: row.len(),
            end: rows.position().byte() as usize,
            matches,
            exact,
        });
        if !fields.is_empty() && matches >= fields.len() {
            break;
        }
    }
    found
}

fn is_missing_value(cell: &str) -> bool {
    MISSING_VALUES
        .iter()
        .any(|missing| cell.trim().eq_ignore_ascii_case(missing))
}

/// Returns whether a cell starts like a number or a date.
fn is_numeric(cell: &str) -> bool {
    cell.trim_start_matches([' ', '-', '+'])
        .starts_with(|first: char| first.is_ascii_digit())
}

/// Returns the cells of one column that have a value.
fn column_values(rows: &[Candidate], column: usize) -> impl Iterator<Item = &str> {
    rows.iter()
        .filter_map(move |row| row.titles.get(column))
        .map(String::as_str)
        .filter(|cell| !is_missing_value(cell))
}

/// Returns whether the supposed header may be a caption, with the real header below it in `rest`.
///
/// A row counts as the real header only if none of its cells is a number, a date or a missing
/// value. If the supposed header matches some fields, the real header must be the next row and
/// match at least as many. Otherwise it must be among the next `MAX_CAPTION_ROWS` rows, and have a
/// column with only numbers or dates below it and none above it.
fn has_header_below(header: &Candidate, rest: &[u8], fields: &Names<'_>) -> bool {
    let rows = candidates(rest, header.dialect, &Names::default(), MAX_SEARCHED_ROWS);
    let is_header = |index: usize| {
        let titles = &rows[index].titles;
        let is_word = |cell: &String| !is_missing_value(cell) && !is_numeric(cell);
        if *titles == header.titles || !titles.iter().all(is_word) {
            return false;
        }
        if header.matches > 0 {
            let (matches, _) = fields.count_in(titles);
            return index == 0 && matches >= header.matches;
        }
        let above = &rows[..index];
        let below = &rows[index + 1..];
        (0..titles.len()).any(|column| {
            !column_values(above, column).any(is_numeric)
                && column_values(below, column).next().is_some()
                && column_values(below, column).all(is_numeric)
        })
    };
    (0..rows.len().min(MAX_CAPTION_ROWS)).any(is_header)
}

/// The kind of value that a cell holds.
#[derive(PartialEq)]
enum CellKind {
    Word,
    Number,
    Time,
}

fn kind_of(cell: &str) -> CellKind {
    if !is_numeric(cell) {
        CellKind::Word
    } else if cell.trim().replace(',', ".").parse::<f64>().is_ok() {
        CellKind::Number
    } else if cell.chars().filter(char::is_ascii_digit).count() >= 6 {
        CellKind::Time
    } else {
        CellKind::Word
    }
}

/// Returns whether a supposed header has a number or a time, and has the same kind of value in each
/// column as the first row of `rest`. Years do not count, because they are common titles.
fn is_like_data(header: &Candidate, rest: &[u8]) -> bool {
    let is_year = |cell: &str| {
        cell.trim()
            .parse()
            .is_ok_and(|year: u16| (1900..2100).contains(&year))
    };
    let has_value = header
        .titles
        .iter()
        .any(|title| kind_of(title) != CellKind::Word && !is_year(title));
    let next = candidates(rest, header.dialect, &Names::default(), 1);
    let mut pairs = header
        .titles
        .iter()
        .zip(next.iter().flat_map(|row| &row.titles));
    has_value
        && pairs.all(|(title, cell)| {
            is_missing_value(title) || is_missing_value(cell) || kind_of(title) == kind_of(cell)
        })
}

/// Chooses the likeliest header: the row with the most matches, then the most exact matches, then
/// the most columns, and then the earliest. `candidates` has one list of rows for each separator.
fn choose<'c>(candidates: &'c [Vec<Candidate>], fields: &Names<'_>) -> Option<Choice<'c>> {
    let searched_rows = if fields.is_empty() {
        1
    } else {
        MAX_SEARCHED_ROWS
    };
    let searched = candidates
        .iter()
        .flat_map(|rows| rows.iter().take(searched_rows).map(move |row| (row, rows)));
    let (best, rows) = searched
        .min_by_key(|(row, _)| (Reverse((row.matches, row.exact, row.titles.len())), row.end))?;
    if fields.is_empty() {
        // With no names to look for, a row may be a caption if it has one column and some later row
        // has more.
        let has_wider_row = candidates.iter().flatten().any(|row| row.titles.len() > 1);
        return Some(Choice {
            row: best,
            is_doubtful: best.titles.len() == 1 && has_wider_row,
        });
    }
    let is_as_wide = |row: &Candidate| row.titles.len() >= best.titles.len();
    // The first row wins over a better match below it, if it has as many columns and an exact
    // title.
    if let Some(first) = rows.first()
        && is_as_wide(first)
        && first.exact > 0
    {
        return Some(Choice {
            row: first,
            is_doubtful: false,
        });
    }
    // An earlier row with as many columns could be the header instead, unless it matches no field
    // and the chosen row matches them all.
    let mut rows_above = rows.iter().take_while(|row| row.end < best.end);
    let is_doubtful =
        rows_above.any(|row| is_as_wide(row) && (row.matches > 0 || best.matches < fields.len()));
    Some(Choice {
        row: best,
        is_doubtful,
    })
}

/// Revises the choice of header for records that are not structs. A map's "fields" are the column
/// names that the user has given to the option `expecting`. The file need not have those columns,
/// so a single match may be a value in a row of data.
fn revise_for_map<'c>(candidates: &'c [Vec<Candidate>], choice: Choice<'c>) -> Option<Choice<'c>> {
    let best = choice.row;
    // Without field names, `choose` returns the first row, split at the separator that gives the
    // most columns.
    let first = choose(candidates, &Names::default());
    if best.matches == 0 {
        return first;
    }
    let Some(Choice { row: first_row, .. }) = first else {
        return Some(choice);
    };
    let is_as_wide = first_row.titles.len() >= best.titles.len();
    let has_number = first_row
        .titles
        .iter()
        .any(|title| title.trim().parse::<i64>().is_ok());
    if (best.matches < 2 || choice.is_doubtful) && is_as_wide && !has_number {
        return first;
    }
    let may_be_data = best.matches < 2 && first_row.end < best.end && is_as_wide;
    Some(Choice {
        row: best,
        is_doubtful: choice.is_doubtful || may_be_data,
    })
}

/// Reads until the header can be chosen, and returns the candidate rows for each separator. If
/// `is_position_known` is set, only the first row is a candidate.
fn read_candidates(
    blocks: &mut Blocks,
    dialects: &[Dialect],
    fields: &Names<'_>,
    is_position_known: bool,
) -> Result<Vec<Vec<Candidate>>> {
    let count = if is_position_known {
        1
    } else {
        MAX_SEARCHED_ROWS
    };
    let mut has_more = true;
    loop {
        let rows: Vec<Vec<Candidate>> = dialects
            .iter()
            .map(|&dialect| candidates(blocks.head(), dialect, fields, count))
            .collect();
        // More rows may be slow to arrive, as on a pipe. So reading stops once the choice is good
        // enough, such as a row that matches more than half of the fields.
        let is_good = choose(&rows, fields).is_some_and(|choice| {
            is_position_known
                || choice.row.matches * 2 > fields.len()
                || (fields.is_empty() && rows.iter().any(|rows| rows.len() > 1))
        });
        if is_good || !has_more || rows.iter().any(|rows| rows.len() == MAX_SEARCHED_ROWS) {
            return Ok(rows);
        }
        has_more = blocks.read_more()?;
    }
}

/// Discards the first `count` lines.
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

/// Reads up to the end of the header, if there is one, and returns the file's layout.
pub(super) fn find<T: DeserializeOwned>(format: &CsvFormat, blocks: &mut Blocks) -> Result<Layout> {
    // The record type asks for `Fields` if it is a struct, for `AnyNames` if it is a map, and for
    // `Positions` if it is a tuple or a single value.
    let wanted = RequestedFields::by::<T>();
    let has_header = match (format.has_header, wanted) {
        (Some(stated), _) => stated,
        (None, RequestedFields::Positions) => {
            return Err(Error::failed(
                "its records are read by position, so nothing shows whether the first row is a \
                 header",
            )
            .help(
                "call `has_header(true)` or `has_header(false)`, or read a struct with named \
             fields",
            ));
        }
        (None, _) => true,
    };
    // These are the column names that the user has given to the option `expecting`.
    let expected: Vec<&str> = format
        .expected
        .iter()
        .flatten()
        .map(String::as_str)
        .collect();
    let locale = (format.locale != Locale::default()).then_some(format.locale);
    let is_struct = matches!(wanted, RequestedFields::Fields(_));
    let field_names = match wanted {
        RequestedFields::Fields(fields) if has_header => fields,
        RequestedFields::AnyNames if has_header => &expected[..],
        _ => &[],
    };
    let fields = &Names::new(field_names);
    let separators = format
        .separator
        .as_ref()
        .map_or(SEPARATORS, std::slice::from_ref);
    let dialect_for = |&separator| Dialect {
        separator,
        has_quotes: !format.is_unquoted,
        is_padded: false,
    };
    let dialects: Vec<Dialect> = separators.iter().map(dialect_for).collect();
    skip_lines(blocks, format.skip_lines.unwrap_or(0))?;
    let is_position_known = format.skip_lines.is_some() || !has_header;
    let rows = read_candidates(blocks, &dialects, fields, is_position_known)?;
    let choice = match choose(&rows, fields) {
        Some(choice) if !is_struct => revise_for_map(&rows, choice),
        choice => choice,
    };

    let mut dialect = choice.map_or(dialects[0], |choice| choice.row.dialect);
    let (header, is_doubtful) = match choice {
        Some(Choice { row, is_doubtful }) if has_header => (row, is_doubtful),
        _ => {
            blocks.dialect = Some(dialect);
            // The file has no header. `column_names` holds the names from the option `columns`.
            let names = match (&format.column_names, choice) {
                (Some(names), _) => names.clone(),
                (None, Some(first)) if format.expected.is_some() => (1..=first.row.width)
                    .map(|number| format!("column_{number}"))
                    .collect(),
                (None, _) => Vec::new(),
            };
            return Ok(Layout {
                dialect,
                titles: Vec::new(),
                names,
                header_width: 0,
                is_for_struct: is_struct,
                is_in_order: false,
                locale,
            });
        }
    };
    dialect.is_padded = header.titles.iter().any(|title| title.trim() != title);
    blocks.dialect = Some(dialect);
    let titles = &header.titles;
    let end = header.end;
    if header.matches == 0 && is_struct && !fields.is_empty() {
        let cause = format!(
            "none of its first {MAX_SEARCHED_ROWS} rows is a header with any of the columns {}",
            field_names.join(", ")
        );
        return Err(Error::new(ErrorKind::BadRecord, cause).help(
            "add a header, state `separator` or `has_header(false)`, or rename the fields; the \
             file must be UTF-8 or have its `encoding` stated, and compressed only if its name \
             ends in .gz or .zst",
        ));
    }
    if is_doubtful
        || (!is_position_known && has_header_below(header, &blocks.head()[end..], fields))
    {
        let line = count_lines(blocks.head()[..end].trim_ascii_end()) + 1;
        let cause = format!(
            "it is not clear whether line {line} is its header, and so which rows are data"
        );
        return Err(Error::new(ErrorKind::BadRecord, cause).help(
            "say how many lines come before the header with `skip_lines`, and state `separator` \
             if there is one column",
        ));
    }
    if format.has_header.is_none()
        && header.matches == 0
        && is_like_data(header, &blocks.head()[end..])
    {
        let cause = "its first row looks like the data below it, and not like a header";
        return Err(Error::new(ErrorKind::BadRecord, cause).help(
            "say whether the file has a header: in a job file with `header: true`, `header: false` or `columns`, and in Rust with `has_header`",
        ));
    }
    blocks.take(end);
    let names = match wanted {
        RequestedFields::Positions => Vec::new(),
        // `of_columns` gives each column the name of the field that its title matches. The second
        // argument says that only the listed fields are read, and not every column.
        _ => fields.of_columns(titles, is_struct || format.expected.is_some())?,
    };
    // This fails if a field has no column, and an unread column has nearly the same name.
    wanted.check_spelling(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
    Ok(Layout {
        dialect,
        header_width: header.width,
        is_for_struct: is_struct,
        is_in_order: is_struct && !fields.is_empty() && names == field_names,
        locale,
        titles: titles.clone(),
        names,
    })
}
