//! Partition pruning: skips the files whose rows would all be removed by the `filter` steps that
//! directly follow a `read` in a job file (a pipeline written in YAML).
//!
//! A *partition folder* is a folder named `field=value`, as in Hive, which gives that field to each
//! row of the files in it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::TextOptions;
use crate::expression::Expression;
use crate::value::row::Row;

/// The test of whether a file's folders allow rows that the filters keep.
pub(crate) struct PartitionPruning {
    filters: Vec<Expression>,
    /// The way to interpret the text in a folder's name, such as which texts stand for null.
    options: TextOptions,
    /// The fields that are stored in the files. A stored value overrides the value of a partition
    /// folder with the same field name, so such a folder is never a reason to skip a file.
    own_fields: OnceLock<Vec<String>>,
    /// Whether pruning is turned off, which `describe_first_file` does temporarily.
    is_suspended: AtomicBool,
}

impl PartitionPruning {
    pub(crate) fn new(filters: Vec<Expression>, options: TextOptions) -> Self {
        Self {
            filters,
            options,
            own_fields: OnceLock::new(),
            is_suspended: AtomicBool::new(false),
        }
    }

    /// Returns whether a file in these folders must be read. Each folder is given as a field's name
    /// and its value, which is `None` for null. The file is skipped if some filter cannot be true
    /// for those values.
    pub(crate) fn keeps(&self, folders: &[(String, Option<String>)]) -> bool {
        let is_own = |name: &String| self.own_fields.get().is_some_and(|own| own.contains(name));
        let from_folders = folders.iter().filter(|(name, _)| !is_own(name));
        let known: Row = from_folders
            .map(|(name, text)| (name.as_str(), self.options.folder_value(text.as_deref())))
            .collect();
        known.fields.is_empty()
            || self.is_suspended.load(Ordering::Relaxed)
            || !self.filters.iter().any(|filter| filter.excludes(&known))
    }

    /// Calls `describe`, which looks at the source's first file. If that gives nothing, as when
    /// every file is skipped, `describe` is called again with no file skipped.
    pub(crate) fn describe_first_file<T>(&self, describe: impl Fn() -> Option<T>) -> Option<T> {
        describe().or_else(|| {
            if self.filters.is_empty() {
                return None;
            }
            self.is_suspended.store(true, Ordering::Relaxed);
            let description = describe();
            self.is_suspended.store(false, Ordering::Relaxed);
            description
        })
    }

    /// Sets `own_fields` to the fields that the source's first file stores. All files are assumed
    /// to store the same fields.
    pub(crate) fn find_own_fields(&self, fields_of_first_file: impl Fn() -> Option<Vec<String>>) {
        if !self.filters.is_empty() {
            _ = self.own_fields.set(
                self.describe_first_file(fields_of_first_file)
                    .unwrap_or_default(),
            );
        }
    }
}
