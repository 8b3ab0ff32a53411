//! Names the partition folders (`field=value/`) that a record's part file goes into, by Hive's
//! convention. A *part file* is one of the files that a sink publishes in its folder while the job
//! runs.

use std::fmt::{self, Write};
use std::sync::Arc;

use panewise_sdk::{Error, Result};

/// The maximum length of a file name on common file systems.
const MAX_NAME_BYTES: usize = 255;
/// Hive's folder name for an empty value.
const EMPTY_VALUE_NAME: &str = "__HIVE_DEFAULT_PARTITION__";

/// A field by which output is partitioned.
struct PartitionField<T> {
    name: String,
    /// Returns the field's value in a record.
    value: Arc<dyn Fn(&T) -> String + Send + Sync>,
}

/// The fields by which output is partitioned, outermost first.
pub(super) struct PartitionFields<T>(Vec<PartitionField<T>>);

/// Appends a text to a name, with ASCII punctuation percent-encoded.
fn escape(text: &str, name: &mut String) {
    for letter in text.chars() {
        if letter.is_ascii() && !letter.is_ascii_alphanumeric() && !"-_.".contains(letter) {
            _ = write!(name, "%{:02X}", u32::from(letter));
        } else {
            name.push(letter);
        }
    }
}

impl<T> PartitionFields<T> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a level of folders.
    pub(super) fn push(
        &mut self,
        name: &str,
        value: impl Fn(&T) -> String + Send + Sync + 'static,
    ) {
        self.0.push(PartitionField {
            name: name.into(),
            value: Arc::new(value),
        });
    }

    /// Returns a record's partition folders, each followed by a slash.
    pub(super) fn folders(&self, record: &T) -> Result<String> {
        let mut path = String::new();
        for PartitionField { name, value } in &self.0 {
            let start = path.len();
            let value = value(record);
            escape(name, &mut path);
            path.push('=');
            escape(
                if value.is_empty() {
                    EMPTY_VALUE_NAME
                } else {
                    &value
                },
                &mut path,
            );
            if path.len() - start > MAX_NAME_BYTES {
                return Err(Error::failed(format_args!(
                    "the {name} `{value:.40}…` is too long for the name of a folder"
                ))
                .help("shorten the values that `folder_by` gives"));
            }
            path.push('/');
        }
        Ok(path)
    }
}

impl<T> Clone for PartitionFields<T> {
    fn clone(&self) -> Self {
        let clone = |field: &PartitionField<T>| PartitionField {
            name: field.name.clone(),
            value: Arc::clone(&field.value),
        };
        Self(self.0.iter().map(clone).collect())
    }
}

impl<T> fmt::Debug for PartitionFields<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|field| &field.name))
            .finish()
    }
}
