//! The folders `field=value/` in which a record's part goes, as Hive and its successors name them.

use std::fmt::{self, Write};
use std::sync::Arc;

use panewise_sdk::{Error, Result};

/// The most bytes in a name, on common file systems.
const LONGEST: usize = 255;
const EMPTY: &str = "__HIVE_DEFAULT_PARTITION__";

type Value<T> = Arc<dyn Fn(&T) -> String + Send + Sync>;

pub(super) struct Fields<T>(pub(super) Vec<(String, Value<T>)>);

fn escape(text: &str, name: &mut String) {
    for letter in text.chars() {
        if letter.is_ascii() && !letter.is_ascii_alphanumeric() && !"-_.".contains(letter) {
            _ = write!(name, "%{:02X}", u32::from(letter));
        } else {
            name.push(letter);
        }
    }
}

impl<T> Fields<T> {
    /// A record's folders, each followed by a slash.
    pub(super) fn folders(&self, record: &T) -> Result<String> {
        let mut path = String::new();
        for (field, value) in &self.0 {
            let (start, value) = (path.len(), value(record));
            escape(field, &mut path);
            path.push('=');
            escape(if value.is_empty() { EMPTY } else { &value }, &mut path);
            if path.len() - start > LONGEST {
                return Err(Error::failed(format_args!(
                    "the {field} `{value:.40}…` is too long for the name of a folder"
                ))
                .help("shorten the values that `folder_by` gives"));
            }
            path.push('/');
        }
        Ok(path)
    }
}

impl<T> Clone for Fields<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Fields<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|(field, _)| field))
            .finish()
    }
}
