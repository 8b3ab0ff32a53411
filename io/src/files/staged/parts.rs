//! A sink that writes a folder of part files, and its options. A *part file* holds a share of the
//! output, as in Flink's `FileSink`. It becomes visible atomically, once a checkpoint that includes
//! all its rows has completed.
//!
//! Until then, the rows are in a hidden file in the same folder. Such a file is called a *segment*,
//! and is renamed to become the part file.

use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Guarantee};
use panewise_sdk::sink::{Delivery, OutputFiles, Sink, SinkInfo, Writer};
use panewise_sdk::{Element, Result};

use super::Staging;
use super::fields::PartitionFields;
use super::writer::{RollingPolicy, SegmentWriter};
use crate::files::Files;
use crate::files::compression::Compression;
use crate::files::format::Encode;
use crate::files::stored::is_remote;

/// A sink that writes a folder of part files. [`Files::parts`] creates it. Readers never see an
/// incomplete file, or a row twice.
///
/// Each worker thread writes its own part files, and each file starts with the format's header. By
/// default, every checkpoint closes all open part files and makes them visible. With `by_window`,
/// `max_bytes` or `max_age`, a part file stays hidden until a checkpoint at which one of those
/// rules closes it, or until the job stops or ends. Files whose names start with a dot are
/// unfinished.
///
/// The sink takes elements of type `E`. Normally `E` is `T`, the type of the records in the files.
/// After [`partition_by_key`](Self::partition_by_key), each element is a pair of partition values
/// and a record.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let counts = Pipeline::new().create([("red", 3)]);
/// let parts = Csv::new("counts").header(["team", "count"]).parts();
/// counts.write(parts.max_bytes(64 << 20).max_age(mins(5)).gzip());
/// ```
#[derive(Debug)]
#[must_use = "pass it to `write`"]
pub struct Parts<F, T, E = T> {
    pub(super) format: F,
    /// The output folder, and the naming of the hidden files in it.
    pub(super) staging: Staging,
    pub(super) compression: Compression,
    /// The rules that say when a part file is closed.
    pub(super) policy: RollingPolicy,
    /// The fields that name an element's partition folders (`field=value`).
    pub(super) fields: PartitionFields<T, E>,
}

impl<F, T> Files<F, T> {
    /// Treats the path as a folder, and writes [part files](Parts) into it while the job runs. The
    /// folder is created if it is missing, and must belong to this sink alone.
    pub fn parts(self) -> Parts<F, T> {
        // A hidden file's name starts with `prefix`, and ends in a number from the counter
        // `serials`.
        let staging = Staging {
            output: self.path.clone(),
            folder: self.path,
            prefix: ".part-".into(),
            serials: Default::default(),
        };
        Parts {
            format: self.format,
            staging,
            compression: Compression::None,
            policy: RollingPolicy::default(),
            fields: PartitionFields::new(),
        }
    }

    /// Treats the path as a folder, and writes each record into a subfolder `field=value`. This is
    /// short for [`parts`](Self::parts), [`as_one_result`](Parts::as_one_result) and
    /// [`partition_by`](Parts::partition_by).
    pub fn partition_by<V: ToString>(
        self,
        field: &str,
        value: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Parts<F, T> {
        self.parts().as_one_result().partition_by(field, value)
    }
}

impl<F, T: 'static> Parts<F, T> {
    /// Adds a level of [partition folders](Self::partition_by) for each name. The sink then takes
    /// pairs `(values, record)`, with one value for each name. The values appear only in the
    /// folders' names, and only the record is written to the file. `None` is null, and gives the
    /// folder `field=__HIVE_DEFAULT_PARTITION__`. Empty text gives the folder `field=`.
    pub fn partition_by_key(
        self,
        names: impl IntoIterator<Item: Into<String>>,
    ) -> Parts<F, T, (Vec<Option<String>>, T)> {
        let names = names.into_iter().map(Into::into).collect();
        Parts {
            format: self.format,
            staging: self.staging,
            compression: self.compression,
            policy: self.policy,
            fields: self.fields.with_key(names),
        }
    }
}

impl<F, T, E> Parts<F, T, E> {
    /// Gives each window its own part files, whose names start with the window's bounds. The files
    /// close once the watermark has passed the window, so late panes go into further files. The
    /// files of the global window close at the next checkpoint.
    pub fn by_window(self) -> Self {
        Self {
            policy: RollingPolicy {
                by_window: true,
                ..self.policy
            },
            ..self
        }
    }

    /// Puts each element into a part file in the folder `field=value`, which query engines read as
    /// a column. Each further call adds a level of folders. Punctuation in a value is escaped as in
    /// a URL, and an empty value becomes `__HIVE_DEFAULT_PARTITION__`, which is read as null.
    pub fn partition_by<V: ToString>(
        mut self,
        field: &str,
        value: impl Fn(&E) -> V + Send + Sync + 'static,
    ) -> Self {
        self.fields.push(field, move |element| {
            let text = value(element).to_string();
            Ok((!text.is_empty()).then_some(text))
        });
        self
    }

    /// Does the same as [`partition_by`](Self::partition_by).
    pub fn folder_by<V: ToString>(
        self,
        field: &str,
        value: impl Fn(&E) -> V + Send + Sync + 'static,
    ) -> Self {
        self.partition_by(field, value)
    }

    /// Treats the folder as the complete output of one job. A batch job (one whose sources are all
    /// bounded) then publishes no file until it has succeeded, even if it takes checkpoints. Any
    /// job, batch or streaming, that starts without a checkpoint to restore fails if the folder has
    /// older output from any program, unless `--allow-duplicates` is given.
    pub fn as_one_result(mut self) -> Self {
        // This one flag turns on both the wait for a batch job and the check for older output.
        self.policy.waits_for_batch = true;
        self
    }

    /// Closes a part file before the record that would take it over this size, measured before
    /// compression.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self {
            policy: RollingPolicy {
                max_bytes: Some(bytes),
                ..self.policy
            },
            ..self
        }
    }

    /// Closes a part file at the first checkpoint at which the file is this old by the wall clock.
    pub fn max_age(self, age: Duration) -> Self {
        Self {
            policy: RollingPolicy {
                max_age: Some(age),
                ..self.policy
            },
            ..self
        }
    }

    /// Compresses the part files, whose names then end in `.gz`.
    pub fn gzip(self) -> Self {
        Self {
            compression: Compression::Gzip,
            ..self
        }
    }

    /// Compresses the part files, whose names then end in `.zst`.
    pub fn zstd(self) -> Self {
        Self {
            compression: Compression::Zstd,
            ..self
        }
    }
}

impl<F: Encode<T>, T: Element, E: Element> Sink<E> for Parts<F, T, E> {
    fn info(&self) -> SinkInfo {
        let mut info = SinkInfo::default();
        let folder = &self.staging.folder;
        let folder = if is_remote(folder) {
            Some(folder.clone())
        } else {
            std::path::absolute(folder).ok()
        };
        // Validation checks that no other sink has the same `target`, and that no source reads the
        // `files`.
        info.target = folder.map(|folder| folder.components().as_path().display().to_string());
        info.files = Some(OutputFiles {
            path: self.staging.folder.clone(),
            is_folder: true,
        });
        // The output becomes visible as each checkpoint is committed.
        info.delivery = Delivery::Staged;
        let has_one_file_per_window = self.policy.window_lateness.is_some();
        if has_one_file_per_window {
            info.guarantee = Some(Guarantee::ExactlyOnce);
        }
        info
    }

    /// Creates one worker thread's writer, for one `Attempt` (one run of the job, from a start or a
    /// restore).
    fn writer(&self, attempt: &Attempt) -> Result<Box<dyn Writer<E>>> {
        let has_one_file_per_window = self.policy.window_lateness.is_some();
        if has_one_file_per_window {
            super::per_window::check_guarantee(attempt)?;
        }
        Ok(Box::new(SegmentWriter::new(
            &self.format,
            &self.staging,
            self.compression,
            Some(self.policy),
            self.fields.clone(),
            attempt,
        )))
    }
}
