//! The output fields of a step in a job file (a pipeline written in YAML), such as those of
//! `select` (a projection) or `combine` (an aggregation by key). Most are defined by an
//! *expression*, a formula over a row's fields.
//!
//! A job file writes the fields as a map, `{total: price * count}`, or as a list, `[shop, price]`.
//! A *bare name* is an item of a list, or a key that has no value. In `select`, for example, the
//! bare name `shop` is short for `shop: shop`.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Expression;

/// An ordered list of fields that have distinct names. A `T` defines each field's value: it is an
/// expression, or an aggregate in the `fields` of a `combine`.
#[derive(Clone, Debug)]
pub(crate) struct NamedFields<T> {
    fields: Vec<NamedField<T>>,
}

#[derive(Clone, Debug)]
struct NamedField<T> {
    name: String,
    definition: T,
}

impl<T> Default for NamedFields<T> {
    fn default() -> Self {
        Self { fields: Vec::new() }
    }
}

impl<T> NamedFields<T> {
    pub(crate) fn len(&self) -> usize {
        self.fields.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.name.as_str())
    }

    pub(crate) fn definitions(&self) -> impl Iterator<Item = &T> {
        self.fields.iter().map(|field| &field.definition)
    }

    /// Returns the name and definition of each field.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.fields
            .iter()
            .map(|field| (field.name.as_str(), &field.definition))
    }

    /// Returns the name and definition of the only field, if there is exactly one field.
    pub(crate) fn single(&self) -> Option<(&str, &T)> {
        match &self.fields[..] {
            [field] => Some((&field.name, &field.definition)),
            _ => None,
        }
    }
}

/// A definition of a field that a bare name can stand for.
pub(crate) trait FromBareName: Sized {
    /// Returns the definition that a bare name stands for, if it stands for any. The name has been
    /// parsed as an expression.
    fn from_bare_name(name: Expression) -> Option<Self>;
}

impl FromBareName for Expression {
    fn from_bare_name(name: Self) -> Option<Self> {
        Some(name)
    }
}

/// Returns whether text is several words that are joined by hyphens.
fn is_hyphenated_name(text: &str) -> bool {
    let is_in_name = |letter: char| letter.is_alphanumeric() || "-_".contains(letter);
    text.starts_with(char::is_alphabetic) && text.contains('-') && text.chars().all(is_in_name)
}

impl<T: FromBareName> NamedFields<T> {
    /// Adds the field that a bare name stands for. A path such as `shop.city` gives a field that is
    /// named after the path's last part. Words with hyphens, such as `net-total`, are one name.
    fn push_bare_name<E: de::Error>(&mut self, bare: Expression) -> Result<(), E> {
        // `bare_path` is set only if the expression is just a field, such as `shop.city`.
        let name = bare
            .bare_path
            .as_ref()
            .and_then(|path| path.last())
            .cloned()
            .or_else(|| is_hyphenated_name(&bare.text).then(|| bare.text.to_string()));
        let text = bare.text.clone();
        match (name, T::from_bare_name(bare)) {
            (Some(name), Some(definition)) => self.push(name, definition),
            _ => Err(E::custom(format_args!(
                "`{text}` needs a name and a value, as in `{{NAME: VALUE}}`"
            ))),
        }
    }

    /// Adds a field. Fails if the name is already taken.
    fn push<E: de::Error>(&mut self, name: String, definition: T) -> Result<(), E> {
        if self.names().any(|taken| taken == name) {
            return Err(E::custom(format_args!(
                "two fields are named `{name}`; give each its own name, as in `{{NAME: VALUE}}`"
            )));
        }
        self.fields.push(NamedField { name, definition });
        Ok(())
    }
}

impl<'de, T: FromBareName + Deserialize<'de>> Deserialize<'de> for NamedFields<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // `NamedFields` is its own visitor: it starts empty, and adds each field that it visits.
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de, T: FromBareName + Deserialize<'de>> Visitor<'de> for NamedFields<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a map of fields")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(bare) = items.next_element()? {
            self.push_bare_name(bare)?;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, definition)) = entries.next_entry::<String, Option<T>>()? {
            match definition {
                Some(definition) => self.push(name, definition)?,
                None => {
                    let bare = Expression::parse(&name, &name).map_err(de::Error::custom)?;
                    self.push_bare_name(bare)?;
                }
            }
        }
        Ok(self)
    }
}
