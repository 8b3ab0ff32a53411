//! The CSV format, with any separator.
//!
//! The mapping to serde is implemented here, so that
//! every error names its column, header names match regardless of letter case and punctuation, and
//! nested records can be written.

pub(crate) mod checks;
pub(crate) mod field;
pub(crate) mod flatten;
mod header;
mod names;
pub(crate) mod read;
mod row;
mod split;
pub(crate) mod write;

use std::sync::{Arc, OnceLock};

use panewise_sdk::time::{DateOrder, Zone};

use crate::files::Files;
use crate::locale::Locale;
use crate::record_error::RecordError;

/// CSV files, read and written through serde. See [`Files`] for the constructors and the options
/// that all formats have.
///
/// **Reading.** A struct's fields are found by name in the header, in any order, ignoring letter
/// case, spaces and punctuation. The separator is whichever of `,` `;` tab and `|` makes the names
/// match. Lines above the header, repeats of the header and empty rows are skipped. A field without
/// any text is `None`. Fields are not nested.
///
/// **Writing.** Nested structs and tuples are flattened into columns. If each column has a field
/// name, the names form the header. Otherwise the file has no header unless one is
/// [given](Files::header).
///
/// ```no_run
/// # use panewise::prelude::*;
/// #[derive(serde::Deserialize)]
/// struct Sale {
///     shop: String,
///     cents: i64,
/// }
///
/// # let pipeline = Pipeline::new();
/// let sales = pipeline.read(Csv::<Sale>::new("sales.csv"));
/// let totals = sales.map(|sale| (sale.shop, sale.cents)).sum_per_key();
/// totals.write(Csv::stdout().header(["shop", "cents"]));
/// ```
pub type Csv<T> = Files<CsvFormat, T>;

/// The format of [`Csv`].
#[derive(Clone, Debug, Default)]
pub struct CsvFormat {
    separator: Option<u8>,
    has_header: Option<bool>,
    skip_lines: Option<usize>,
    /// Whether a quote is an ordinary character.
    is_unquoted: bool,
    /// The names of the columns of a file that has no header.
    column_names: Option<Vec<String>>,
    /// The header to write.
    header: Option<Vec<String>>,
    encoding: Option<String>,
    /// How the file writes numbers and times: the options `decimal_comma`, `dates` and `zone`.
    locale: Locale,
    /// The columns that [`Files::expecting`] has named.
    expected: Option<Vec<String>>,
    /// The columns that a written file starts with, even if its first record lacks some of them.
    leading_columns: Vec<String>,
    /// Whether written text is escaped, so that a spreadsheet does not take it for a formula.
    is_for_spreadsheet: bool,
    /// The column names of the first record written. No other record may have further columns.
    columns: Arc<OnceLock<Vec<String>>>,
}

impl<T> Files<CsvFormat, T> {
    /// Sets the field separator. By default it is detected when reading, and a comma when writing.
    pub fn separator(mut self, separator: u8) -> Self {
        self.format.separator = Some(separator);
        self
    }

    /// Sets whether the file has a header. Without a header, fields are matched by position. This
    /// option must be set when reading tuples, since nothing would show that the first row had been
    /// mistaken for a header.
    pub fn has_header(mut self, has_header: bool) -> Self {
        self.format.has_header = Some(has_header);
        self
    }

    /// Reads a file that has no header, and whose columns have these names.
    pub fn columns(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.format.has_header = Some(false);
        self.format.column_names = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Reads a quote as an ordinary character, as many tab-separated files need. No field can then
    /// hold a separator or a line break.
    pub fn without_quotes(mut self) -> Self {
        self.format.is_unquoted = true;
        self
    }

    /// Sets how many lines come before the header, or before the data if there is no header. By
    /// default the header is searched for.
    pub fn skip_lines(mut self, lines: usize) -> Self {
        self.format.skip_lines = Some(lines);
        self
    }

    /// Sets the encoding of files without a byte-order mark, by its WHATWG label, such as
    /// `windows-1252`.
    pub fn encoding(mut self, label: impl Into<String>) -> Self {
        self.format.encoding = Some(label.into());
        self
    }

    /// Sets whether the day or the month comes first in dates such as 03/04/2013.
    pub fn dates(mut self, order: DateOrder) -> Self {
        self.format.locale.times.dates = Some(order);
        self
    }

    /// Reads times that name no zone as times in this zone, instead of UTC.
    pub fn zone(mut self, zone: Zone) -> Self {
        self.format.locale.times.zone = Some(zone);
        self
    }

    /// Reads numbers with a comma before the decimals, and a dot or a space between thousands, such
    /// as 1.234,50.
    pub fn decimal_comma(mut self) -> Self {
        self.format.locale.decimal_comma = true;
        self
    }

    /// Names the columns to expect, for records that are maps, such as `BTreeMap<String, String>`.
    /// In reading, the names act as a struct's fields do: they show which row is the header, and a
    /// column that differs from a name only in letter case or punctuation takes that name. In
    /// writing, the names give the order of the columns, and the header of a file that gets no
    /// record.
    pub fn expecting(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.format.expected = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Starts the written file with these columns, for records that are maps and that do not all
    /// have the same keys. Any other columns of the first record follow. A record that lacks a
    /// column gets an empty field there.
    pub fn leading_columns(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.format.leading_columns = names.into_iter().map(Into::into).collect();
        self
    }

    /// Writes text so that a spreadsheet does not take it for a formula. A `'` is put before a `=`,
    /// `+`, `-` or `@` that starts the text, or that follows a line break or a comma, semicolon or
    /// tab that is not the file's separator, since a spreadsheet may start a new cell there.
    /// Numbers stay as they are, and so does text that is just a negative number.
    pub fn for_spreadsheet(mut self) -> Self {
        self.format.is_for_spreadsheet = true;
        self
    }

    /// Names the columns to write. This header is written even if there are no records.
    pub fn header(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.format.header = Some(names.into_iter().map(Into::into).collect());
        self
    }
}
