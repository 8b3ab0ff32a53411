//! Matches the titles of columns to the fields that are asked for.

use std::collections::{HashMap, HashSet};

use panewise_sdk::{Error, ErrorKind, Result};

/// The names of the fields.
#[derive(Default)]
pub(super) struct Names<'f> {
    exact: HashSet<&'f str>,
    /// By their letters and whether those include signs, each with its position.
    alike: HashMap<(String, bool), Vec<(usize, &'f str)>>,
}

fn is_sign(letter: char) -> bool {
    !letter.is_alphanumeric() && !letter.is_whitespace() && !"_-.()".contains(letter)
}

fn letters(name: &str, has_signs: bool) -> (String, bool) {
    let kept = name
        .chars()
        .filter(|&letter| letter.is_alphanumeric() || (has_signs && is_sign(letter)));
    (kept.flat_map(char::to_lowercase).collect(), has_signs)
}

fn trimmed(titles: &[String]) -> HashSet<&str> {
    titles.iter().map(|title| title.trim()).collect()
}

impl<'f> Names<'f> {
    pub(super) fn new(fields: &[&'f str]) -> Self {
        let mut alike = HashMap::<_, Vec<_>>::new();
        for (at, &field) in fields.iter().enumerate() {
            alike
                .entry(letters(field, field.contains(is_sign)))
                .or_default()
                .push((at, field));
        }
        alike.retain(|(letters, _), _| !letters.is_empty());
        Self {
            exact: fields.iter().copied().collect(),
            alike,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.exact.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.exact.is_empty()
    }

    /// The field that a column is for: the one spelt the same, or else the same but for case and punctuation. If a field has a
    /// sign, such as `$`, the column must have that.
    fn field_for(&self, title: &str, titles: &HashSet<&str>) -> Option<&'f str> {
        self.exact.get(title.trim()).copied().or_else(|| {
            let alike = [false, true].map(|has_signs| self.alike.get(&letters(title, has_signs)));
            let unclaimed = alike
                .into_iter()
                .flatten()
                .flatten()
                .filter(|(_, field)| !titles.contains(field));
            unclaimed.min().map(|&(_, field)| field)
        })
    }

    /// How many of them a row names, and how many of those to the letter.
    pub(super) fn count_in(&self, titles: &[String]) -> (usize, usize) {
        let titles = trimmed(titles);
        let named = HashSet::<_>::from_iter(
            titles
                .iter()
                .filter_map(|title| self.field_for(title, &titles)),
        );
        (named.len(), titles.intersection(&self.exact).count())
    }

    /// A column without a title, or with that of an earlier one, is named by its number, unless it may be a field that is read.
    /// `are_all` says that no other fields are.
    pub(super) fn of_columns(&self, titles: &[String], are_all: bool) -> Result<Vec<String>> {
        let (mut names, mut taken, all) = (Vec::new(), HashSet::new(), trimmed(titles));
        for (number, title) in (1..).zip(titles) {
            let mut name = self
                .field_for(title, &all)
                .unwrap_or(title.trim())
                .to_owned();
            let numbered = format!(
                "{}_{number}",
                if name.is_empty() { "column" } else { &name }
            );
            let is_read = self.exact.contains(&*name) && !self.exact.contains(&*numbered);
            if !is_read && (name.is_empty() || (taken.contains(&name) && are_all)) {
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
