//! Chooses which of the files that match a glob pattern are read.
//!
//! Wildcards skip the names that start with an underscore, which data lakes give to markers such as
//! `_SUCCESS` and to unfinished work such as `_temporary/`. A user's filter may skip whole
//! partitions, which are folders named `field=value`.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use glob::Pattern;
use panewise_sdk::{Error, Result};

use super::hive::partition_of;
use super::stored::{expand, names_from_first_wildcard};

/// A function that says whether the files of a partition are read.
type PartitionFilter = Arc<dyn Fn(&[(String, Option<String>)]) -> bool + Send + Sync>;

/// A path or a pattern, with the rules for which of its matches are read.
#[derive(Clone, Default)]
pub(super) struct Selection {
    pattern: PathBuf,
    filters: Vec<PartitionFilter>,
}

impl Selection {
    pub(super) fn new(pattern: &Path) -> Self {
        Self {
            pattern: pattern.into(),
            filters: Vec::new(),
        }
    }

    pub(super) fn add_filter(
        &mut self,
        keep: impl Fn(&[(String, Option<String>)]) -> bool + Send + Sync + 'static,
    ) {
        self.filters.push(Arc::new(keep));
    }

    /// Returns whether a matched file is skipped because its name, or a folder's name, starts with
    /// an underscore. Only names at or after the pattern's first wildcard are checked. A name is
    /// allowed if it matches a pattern component that itself starts with an underscore, such as
    /// `_*.csv`. As in Spark, a partition folder such as `_id=1` is allowed too.
    fn is_hidden(&self, file: &Path) -> bool {
        let is_spelled_out = |name: &str| {
            let parts = self.pattern.iter().filter_map(|part| part.to_str());
            parts
                .filter(|part| part.starts_with('_'))
                .any(|part| part == name || Pattern::new(part).is_ok_and(|part| part.matches(name)))
        };
        let names = names_from_first_wildcard(&self.pattern, file);
        names.iter().enumerate().any(|(position, name)| {
            let is_partition = position + 1 < names.len() && name.contains('=');
            name.starts_with('_') && !is_partition && !is_spelled_out(name)
        })
    }

    /// Returns whether a file that matches the pattern is read.
    pub(super) fn includes(&self, file: &Path) -> bool {
        let passes = |keep: &PartitionFilter| keep(&partition_of(&self.pattern, file));
        !self.is_hidden(file) && self.filters.iter().all(passes)
    }

    /// Returns the files to read, in order of their names. Fails if the pattern matches none, but
    /// not if a filter skips them all.
    pub(super) fn files(&self) -> Result<Vec<PathBuf>> {
        self.files_resuming([])
    }

    /// Returns the files to read, together with any files that would be skipped but are `listed` in
    /// a checkpoint. That happens if the program or the Panewise version that wrote the checkpoint
    /// had other rules for skipping files. The input may also have moved since then, so only the
    /// ends of the paths are compared.
    pub(super) fn files_resuming<'a>(
        &self,
        listed: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Vec<PathBuf>> {
        let mut listed_endings = HashSet::new();
        for path in listed {
            let mut ending = path.components();
            loop {
                listed_endings.insert(ending.as_path());
                if ending.next().is_none() {
                    break;
                }
            }
        }
        let is_listed = |file: &Path| {
            let ending = PathBuf::from_iter(names_from_first_wildcard(&self.pattern, file));
            listed_endings.contains(ending.as_path())
        };
        // `expand` lists all files that match the pattern, and fails if there is none.
        let mut files = expand(&self.pattern)?;
        if files.iter().all(|file| self.is_hidden(file)) {
            let cause = "this pattern matches only names that start with `_`, which wildcards skip";
            return Err(Error::failed(cause)
                .help("to read such files, write the underscore in the pattern, as in `_*.csv`")
                .context(self.pattern.display()));
        }
        files.retain(|file| self.includes(file) || is_listed(file));
        Ok(files)
    }
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Selection")
            .field("filters", &self.filters.len())
            .finish_non_exhaustive()
    }
}

#[test]
fn a_resumed_job_keeps_the_skipped_files_that_its_checkpoint_lists() {
    let folder = tempfile::TempDir::new().unwrap();
    let paths = ["_listed", "_new", "plain"].map(|name| folder.path().join(name));
    for path in &paths {
        std::fs::write(path, "").unwrap();
    }
    let selection = Selection::new(&folder.path().join("*"));
    assert_eq!(selection.files().unwrap(), paths[2..]);
    let listed = ["moved/_listed", "moved/plain"].map(Path::new);
    let [kept, _, plain] = paths;
    assert_eq!(selection.files_resuming(listed).unwrap(), [kept, plain]);
}
