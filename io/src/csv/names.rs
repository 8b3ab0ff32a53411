//! Matches the titles of a file's columns to the fields of the *record type*, which is the Rust
//! type into which rows are deserialized.
//!
//! A *title* is the name of a column as it is written in the file. A title *matches* a field
//! exactly if the two are identical apart from spaces around the title. It matches loosely if they
//! have the same loose name: `Unit Price` and `unit_price` both have the loose name `unitprice`.

use std::collections::{HashMap, HashSet};

use panewise_sdk::{Error, ErrorKind, Result};

/// The names of the record type's fields.
#[derive(Default)]
pub(super) struct Names<'f> {
    /// The exact names of the fields.
    exact: HashSet<&'f str>,
    /// The fields by their loose names. Each field comes with its position in the record type.
    by_loose_name: HashMap<LooseName, Vec<(usize, &'f str)>>,
}

/// A name without letter case, spaces and punctuation.
#[derive(PartialEq, Eq, Hash)]
struct LooseName {
    text: String,
    /// Whether symbols such as `$` have been kept in the text. A field's loose name keeps them if
    /// the field has any, so a title is looked up both with and without its symbols.
    keeps_symbols: bool,
}

/// Returns whether a character is a symbol such as `$` or `%`, which can distinguish two columns.
fn is_symbol(letter: char) -> bool {
    !letter.is_alphanumeric() && !letter.is_whitespace() && !"_-.()".contains(letter)
}

fn loose_name(name: &str, keeps_symbols: bool) -> LooseName {
    let kept = name
        .chars()
        .filter(|&letter| letter.is_alphanumeric() || (keeps_symbols && is_symbol(letter)));
    LooseName {
        text: kept.flat_map(char::to_lowercase).collect(),
        keeps_symbols,
    }
}

fn trimmed(titles: &[String]) -> HashSet<&str> {
    titles.iter().map(|title| title.trim()).collect()
}

impl<'f> Names<'f> {
    pub(super) fn new(fields: &[&'f str]) -> Self {
        let mut by_loose_name = HashMap::<_, Vec<_>>::new();
        for (at, &field) in fields.iter().enumerate() {
            by_loose_name
                .entry(loose_name(field, field.contains(is_symbol)))
                .or_default()
                .push((at, field));
        }
        by_loose_name.retain(|name, _| !name.text.is_empty());
        Self {
            exact: fields.iter().copied().collect(),
            by_loose_name,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.exact.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.exact.is_empty()
    }

    /// Returns the field that a column is read into: the field with exactly that name, or else the
    /// first field that matches loosely and has no exact match among `titles`, which are all the
    /// titles of the row. If a field's name has a symbol such as `$`, the title must have that
    /// symbol too.
    fn field_for(&self, title: &str, titles: &HashSet<&str>) -> Option<&'f str> {
        self.exact.get(title.trim()).copied().or_else(|| {
            let by_loose_name = [false, true]
                .map(|keeps_symbols| self.by_loose_name.get(&loose_name(title, keeps_symbols)));
            let unclaimed = by_loose_name
                .into_iter()
                .flatten()
                .flatten()
                .filter(|(_, field)| !titles.contains(field));
            unclaimed.min().map(|&(_, field)| field)
        })
    }

    /// Scores a row as a possible header. Returns how many of the record type's fields are matched
    /// by one of the row's titles, exactly or loosely, and how many are matched exactly.
    pub(super) fn count_in(&self, titles: &[String]) -> (usize, usize) {
        let titles = trimmed(titles);
        let named: HashSet<&str> = titles
            .iter()
            .filter_map(|title| self.field_for(title, &titles))
            .collect();
        (named.len(), titles.intersection(&self.exact).count())
    }

    /// Returns the name under which each column is presented to the record type: the field that its
    /// title matches, or else the title itself. Columns are numbered from 1, and a third column
    /// without a title is named `column_3`.
    ///
    /// If two columns get the same name, such as `price`, the first keeps the name. If the repeat
    /// is the third column, it is renamed `price_3` when the record type has no field `price` (so
    /// neither column is read), or when it has a field `price_3` (so it asks for the repeat).
    /// Otherwise the header is an error, because it is not clear which column is meant.
    ///
    /// `reads_only_listed_fields` is false for a map that takes every column. A repeated name is
    /// then always an error.
    pub(super) fn of_columns(
        &self,
        titles: &[String],
        reads_only_listed_fields: bool,
    ) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut taken = HashSet::new();
        let all_titles = trimmed(titles);
        for (number, title) in (1..).zip(titles) {
            let mut name = self
                .field_for(title, &all_titles)
                .unwrap_or(title.trim())
                .to_owned();
            let numbered = format!(
                "{}_{number}",
                if name.is_empty() { "column" } else { &name }
            );
            // The record type reads this name, and has no separate field for a repeat of it.
            let must_be_unique = self.exact.contains(&*name) && !self.exact.contains(&*numbered);
            if !must_be_unique
                && (name.is_empty() || (taken.contains(&name) && reads_only_listed_fields))
            {
                name = numbered;
            }
            if !taken.insert(name.clone()) {
                let cause = format!("its header has two columns for `{name}`");
                return Err(Error::new(ErrorKind::BadRecord, cause).help("rename one of them"));
            }
            names.push(name);
        }
        Ok(names)
    }
}
