//! Matches the titles of a file's columns to the fields that the record type asks for.

use std::collections::{HashMap, HashSet};

use panewise_sdk::{Error, ErrorKind, Result};

/// The names of the record type's fields.
#[derive(Default)]
pub(super) struct Names<'f> {
    exact: HashSet<&'f str>,
    /// The fields by their loose names. Each field comes with its position in the record type.
    by_loose_name: HashMap<LooseName, Vec<(usize, &'f str)>>,
}

/// A name without letter case, spaces and punctuation.
#[derive(PartialEq, Eq, Hash)]
struct LooseName {
    text: String,
    /// Whether symbols have been kept in the text.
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
    /// first field that differs only in letter case and punctuation and has no exact column of its
    /// own. If a field's name has a symbol such as `$`, the title must have that symbol too.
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

    /// Returns how many fields a row names, and how many of those it spells exactly.
    pub(super) fn count_in(&self, titles: &[String]) -> (usize, usize) {
        let titles = trimmed(titles);
        let named: HashSet<&str> = titles
            .iter()
            .filter_map(|title| self.field_for(title, &titles))
            .collect();
        (named.len(), titles.intersection(&self.exact).count())
    }

    /// Returns the name under which each column is presented to the record type. A column without a
    /// title, or with a repeated title, gets its number as a suffix. A repeated title is an error
    /// instead if the record type may read that column. `reads_only_listed_fields` says that the
    /// record type reads no fields other than these.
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
            let is_read = self.exact.contains(&*name) && !self.exact.contains(&*numbered);
            if !is_read && (name.is_empty() || (taken.contains(&name) && reads_only_listed_fields))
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
