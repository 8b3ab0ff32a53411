//! Publishes the files of a [`Parts`] sink.
//!
//! Worker threads write rows to hidden files, called *segments*. A closed segment is a
//! *committable*: it is renamed to a visible *part file* once its checkpoint is durable. An
//! *attempt* is one run of the job, from a start or a restore, and has a number and a random id,
//! called its *token*. An *epoch* is the data that the sink's writers stored in one checkpoint: its
//! `receipts` are the committables, and its `items` are the segments that are open or wait for the
//! end of the job. Its `is_last` says that the job finishes with that checkpoint.
//!
//! With `per_window`, a segment becomes a *window file* instead: the only file of its window, named
//! after the window alone. A *rollback* is a restore from a checkpoint older than the latest.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Read};
use std::path::Path;

use panewise_sdk::checkpoint::{Attempt, Disk, Encoded};
use panewise_sdk::sink::{Epoch, Publish};
use panewise_sdk::time::Timestamp;
use panewise_sdk::{Element, Error, Result};

use super::names::{is_part, parse, part_path, parts_among, window_file_name};
use super::{COPY_BYTES, Parts, Segment, names_under, segments_among};
use crate::files::format::Encode;
use crate::files::is_standard;
use crate::files::stored::{self, is_remote, remote};

/// Returns whether a published file has the content of a segment.
fn has_content_of(disk: &dyn Disk, path: &Path, segment: &Segment) -> io::Result<bool> {
    // In an object store, `Disk` can open only hidden files, so a published file is opened in the
    // way that a source opens it.
    let mut file: Box<dyn Read> = if is_remote(path) {
        stored::open(path)?
    } else {
        disk.open(path)?
    };
    let mut crc = crc32fast::Hasher::new();
    let mut length = 0;
    let mut bytes = Vec::new();
    while file.by_ref().take(COPY_BYTES).read_to_end(&mut bytes)? > 0 {
        crc.update(&bytes);
        length += bytes.len() as u64;
        bytes.clear();
    }
    Ok(length == segment.length && crc.finalize() == segment.crc)
}

impl<F, T, E> Parts<F, T, E> {
    /// Returns the names of all files in the sink's folder and its partition folders
    /// (`field=value`).
    fn names(&self, disk: &dyn Disk) -> Result<Vec<String>> {
        names_under(disk, &self.staging.folder).map_err(|error| self.staging.failed(error))
    }

    /// Fails unless each segment exists, either as a hidden file or as a part file. After a
    /// rollback to an older checkpoint, the part file may be longer than the segment.
    fn check_present(&self, disk: &dyn Disk, segments: &[Segment]) -> Result<()> {
        if segments.is_empty() {
            return Ok(());
        }
        let names = self.names(disk)?;
        // A part file's name contains the token and the serial number of its segment's `origin`,
        // which is the first hidden file that held the rows. `parts_among` collects those pairs.
        let published = parts_among(&names);
        let folder = &self.staging.folder;
        let paths: HashSet<_> = names.iter().map(|name| folder.join(name)).collect();
        for segment in segments {
            let is_published = published.contains(&(segment.origin.token, segment.origin.serial))
                || window_file_name(segment).is_some_and(|name| paths.contains(&folder.join(name)));
            // A segment from a savepoint has its bytes inline, in `content`, and needs no file.
            let is_staged =
                segment.content.is_some() || paths.contains(&self.staging.path(segment.id));
            if !is_published && !is_staged {
                return Err(self.staging.missing(segment));
            }
        }
        Ok(())
    }

    /// With `as_one_result`, which sets `waits_for_batch`, fails if a job starts from scratch and
    /// the folder already has data files. Part files are not checked here, because the runner finds
    /// old part files through [`Publish::published`].
    fn check_no_older_output(&self, attempt: &Attempt) -> Result<()> {
        // `restored` is 0 for a start from scratch, and `--allow-duplicates` sets
        // `allows_duplicates`.
        if !self.policy.waits_for_batch || attempt.restored > 0 || attempt.allows_duplicates {
            return Ok(());
        }
        let names = self.names(&*self.staging.disk(&attempt.disk)?)?;
        let is_older_data = |name: &&String| {
            let is_data = ["csv", "jsonl", "json", "txt", "parquet"]
                .iter()
                .any(|format| {
                    name.split('.')
                        .skip(1)
                        .any(|extension| extension == *format)
                });
            // `parse` succeeds only for the name of a part file.
            is_data && !name.starts_with(['.', '_']) && parse(name).is_none()
        };
        let Some(name) = names.iter().filter(is_older_data).min() else {
            return Ok(());
        };
        let cause = format!(
            "{} has older output, such as {name}, which the new output would mix with",
            self.staging.folder.display()
        );
        Err(Error::refused("output_ahead", cause).help(
            "remove the older output, use another folder, or add to it with --allow-duplicates",
        ))
    }

    /// Renames a segment's hidden file to its visible name. An existing file is never replaced.
    /// Returns false if the hidden file no longer exists.
    fn publish(&self, disk: &dyn Disk, segment: &Segment, attempt: &Attempt) -> Result<bool> {
        let folder = &self.staging.folder;
        let failed = |error| self.staging.failed(error);
        let hidden = self.staging.path(segment.id);
        let window_file = window_file_name(segment);
        // `within` is the segment's partition folders (`field=value/`), if any.
        let target = match &window_file {
            Some(name) => folder.join(&segment.within).join(name),
            None => folder.join(part_path(segment)),
        };
        match disk.rename(&hidden, &target) {
            Ok(()) => return Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(failed(error)),
        }
        // A part file's name is unique, so an existing file of that name comes from an interrupted
        // commit of this segment. An existing window file may come from another job, or from before
        // a rollback.
        if window_file.is_none() || has_content_of(disk, &target, segment).map_err(failed)? {
            disk.remove(&hidden).map_err(failed)?;
            return Ok(true);
        }
        if attempt.allows_duplicates {
            // Without its `window_file_header`, the segment becomes an ordinary part file.
            let as_part = Segment {
                window_file_header: None,
                ..segment.clone()
            };
            return self.publish(disk, &as_part, attempt);
        }
        let cause = format!("{} exists already, with other content", target.display());
        Err(Error::refused("output_ahead", cause).help(
            "move that file away and run the job again, or write a second file for the window with \
             --allow-duplicates",
        ))
    }
}

impl<F: Encode<T>, T: Element, E: Element> Publish for Parts<F, T, E> {
    /// Returns the number of the latest checkpoint that has a part file, or 0 if there is none.
    fn published(&self, disk: &dyn Disk) -> Result<u64> {
        let remote = remote(&self.staging.folder)?;
        Ok(self
            .names(remote.as_deref().map_or(disk, |remote| remote))?
            .iter()
            .filter_map(|name| parse(name))
            .map(|part| part.checkpoint)
            .max()
            .unwrap_or(0))
    }

    /// Returns the number of the latest attempt that has left hidden files, or 0 if there are none.
    fn latest_staging_attempt(&self, disk: &dyn Disk) -> Result<u64> {
        self.staging.latest_attempt(disk)
    }

    fn prepare(&self, epoch: &Epoch<'_>) -> Result<()> {
        if is_standard(&self.staging.folder) {
            return Err(
                Error::refused("invalid", "standard output cannot hold part files")
                    .help("name a folder, or leave out `parts()`"),
            );
        }
        let has_one_file_per_window = self.policy.window_lateness.is_some();
        if has_one_file_per_window {
            self.check_window_files()?;
        }
        self.check_no_older_output(epoch.attempt)?;
        let created = self
            .staging
            .disk(&epoch.attempt.disk)?
            .create_folder(&self.staging.folder);
        created.map_err(|error| self.staging.failed(error))?;
        self.staging
            .check_writable(&self.format, self.compression, epoch.attempt)
    }

    /// Checks that the open segments exist. A committable's hidden file disappears only by being
    /// published, and a consumer may then have moved or deleted the part file. So a missing
    /// committable is an error only if the sink now has another folder than the one that the
    /// segment was written in.
    fn check(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.check_schema(&self.format, epoch)?;
        let mut needed = Encoded::decode_all::<Segment>(epoch.receipts)?;
        needed.retain(|segment| segment.folder != self.staging.folder.display().to_string());
        // The items of the job's final checkpoint are published like committables, so their hidden
        // files may be missing too.
        if !epoch.is_last {
            needed.append(&mut segments_among(epoch.items)?);
        }
        self.check_present(&*self.staging.disk(&epoch.attempt.disk)?, &needed)
    }

    /// Reports a folder that has been removed. Consumers may move or delete every part file, but
    /// they have no reason to remove the folder.
    fn vanished(&self, epoch: &Epoch<'_>, taken_at: Timestamp) -> Option<String> {
        let folder = &self.staging.folder;
        if is_remote(folder) || !epoch.attempt.disk.is_created_after(folder, taken_at) {
            return None;
        }
        let names = self.names(&*epoch.attempt.disk).ok()?;
        let is_empty = !names.iter().any(|name| is_part(name));
        is_empty.then(|| {
            format!(
                "the folder {}, to which the job has committed output, has been removed since",
                folder.display()
            )
        })
    }

    /// Syncs the segments, before the checkpoint that refers to them is stored.
    fn seal(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.seal(epoch)
    }

    /// Publishes the committables of a durable checkpoint.
    fn commit(&self, epoch: &Epoch<'_>) -> Result<()> {
        let mut segments = Encoded::decode_all::<Segment>(epoch.receipts)?;
        if epoch.is_last {
            // These segments have waited for the job to succeed.
            segments.append(&mut segments_among(epoch.items)?);
        }
        if segments.is_empty() {
            return Ok(());
        }
        let disk = self.staging.disk(&epoch.attempt.disk)?;
        let folder = &self.staging.folder;
        let failed = |error| self.staging.failed(error);
        let partition_folders: BTreeSet<_> = segments
            .iter()
            .filter(|segment| !segment.within.is_empty())
            .map(|segment| folder.join(&segment.within))
            .collect();
        for partition in &partition_folders {
            disk.create_folder(partition).map_err(failed)?;
        }
        let mut gone = Vec::new();
        for segment in segments {
            if !self.publish(&*disk, &segment, epoch.attempt)? {
                gone.push(segment);
            }
        }
        // `gone` has the segments whose hidden files no longer exist. An earlier attempt may have
        // published its own segments already, so those are not checked. This attempt commits each
        // of its segments only once, so those must not be missing.
        gone.retain(|segment| {
            segment.id.attempt == epoch.attempt.number && segment.id.token == epoch.attempt.token
        });
        self.check_present(&*disk, &gone)?;
        for changed in partition_folders.iter().chain([folder]) {
            disk.sync_folder(changed).map_err(failed)?;
        }
        Ok(())
    }

    /// Returns the epoch's `items` with the bytes of each segment inline, for a savepoint.
    fn detach(&self, epoch: &Epoch<'_>) -> Result<Vec<Encoded>> {
        self.staging.with_content(epoch)
    }

    /// Removes the hidden files that no checkpoint needs.
    fn sweep(&self, epoch: &Epoch<'_>) -> Result<()> {
        self.staging.sweep(epoch)
    }
}
