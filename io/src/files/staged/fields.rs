//! Names the partition folders (`field=value/`) that an element's part file goes into. A *part
//! file* is one of the files that a sink publishes in its folder.

use std::fmt;
use std::sync::Arc;

use panewise_sdk::{Error, Result};

use crate::files::hive::push_folder_name;

/// The maximum length of a file name on common file systems.
const MAX_NAME_BYTES: usize = 255;

/// The values of an element's partition folders, outermost first. `None` is null.
pub(super) type PartitionKey = Vec<Option<String>>;

/// A function that returns a field's value in an element, which is `None` for null.
type FieldValue<E> = Arc<dyn Fn(&E) -> Result<Option<String>> + Send + Sync>;

/// A field by which output is partitioned.
struct PartitionField<E> {
    name: String,
    value: FieldValue<E>,
}

/// The functions that derive two things from each of a sink's elements, of type `E`: its partition
/// folders, and the record of type `T` that is written.
pub(super) struct PartitionFields<T, E = T> {
    /// The fields by which output is partitioned, outermost first.
    fields: Vec<PartitionField<E>>,
    /// Returns the part of each element that is written.
    pub(super) into_records: fn(Vec<E>) -> Vec<T>,
}

impl<T> PartitionFields<T> {
    pub(super) fn new() -> Self {
        Self {
            fields: Vec::new(),
            into_records: |records| records,
        }
    }
}

impl<T: 'static> PartitionFields<T> {
    /// Adds a level of folders for each name. Each element is then a pair `(key, record)`, whose
    /// *key* is the list of the values for those levels.
    pub(super) fn with_key(self, names: Vec<String>) -> PartitionFields<T, (PartitionKey, T)> {
        let mut keyed = PartitionFields::<T, (PartitionKey, T)> {
            fields: Vec::new(),
            into_records: |pairs| pairs.into_iter().map(|(_, record)| record).collect(),
        };
        for PartitionField { name, value } in self.fields {
            keyed.push(&name, move |(_, record)| value(record));
        }
        for (position, name) in names.into_iter().enumerate() {
            keyed.push(&name.clone(), move |(key, _)| {
                key.get(position).cloned().ok_or_else(|| {
                    Error::failed(format_args!("an element's key has no value for `{name}`"))
                        .help("give each key one value for each name of `partition_by_key`")
                })
            });
        }
        keyed
    }
}

impl<T, E> PartitionFields<T, E> {
    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Adds a level of folders.
    pub(super) fn push(
        &mut self,
        name: &str,
        value: impl Fn(&E) -> Result<Option<String>> + Send + Sync + 'static,
    ) {
        self.fields.push(PartitionField {
            name: name.into(),
            value: Arc::new(value),
        });
    }

    /// Returns an element's partition folders, each followed by a slash.
    pub(super) fn folders(&self, element: &E) -> Result<String> {
        let mut path = String::new();
        for PartitionField { name, value } in &self.fields {
            let start = path.len();
            let value = value(element)?;
            push_folder_name(name, value.as_deref(), &mut path);
            if path.len() - start > MAX_NAME_BYTES {
                let value = value.unwrap_or_default();
                return Err(Error::failed(format_args!(
                    "the {name} `{value:.40}…` is too long for the name of a folder"
                ))
                .help("partition by a shorter value"));
            }
            path.push('/');
        }
        Ok(path)
    }
}

impl<T, E> Clone for PartitionFields<T, E> {
    fn clone(&self) -> Self {
        let clone = |field: &PartitionField<E>| PartitionField {
            name: field.name.clone(),
            value: Arc::clone(&field.value),
        };
        Self {
            fields: self.fields.iter().map(clone).collect(),
            into_records: self.into_records,
        }
    }
}

impl<T, E> fmt::Debug for PartitionFields<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.fields.iter().map(|field| &field.name))
            .finish()
    }
}
