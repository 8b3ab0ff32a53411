//! Reads, writes and prunes the checkpoints at one path or URL.
//!
//! ```text
//! checkpoints/00000007.manifest     created only if absent, which fences a second writer
//! checkpoints/00000007.committed    the commit marker: the output has been published
//! state/00000007-5f3a90c1-0.state   keyed-state records, which later manifests may name too
//! ```
//!
//! A *manifest* describes one checkpoint. A *log segment* is a manifest's reference to one state
//! file. The middle part of a state file's name is the *token*, a random number that identifies the
//! writing process. A *rejected* record is one that a sink could not write, and sent to its
//! dead-letter output. `Error::refused` makes a validation error with the given code.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind::AlreadyExists, ErrorKind::NotFound};
use std::sync::Arc;

use panewise_sdk::checkpoint::{Disk, Encoded, KeyGroups, Record, Replay};
use panewise_sdk::{Error, ErrorKind, Result};

use super::frame::{self, damaged};
use super::manifest::{LogSegment, Manifest, RejectedByStep};
use super::storage::{self, Storage};

/// The folder of manifests and commit markers.
const CHECKPOINTS_FOLDER: &str = "checkpoints";
/// The folder of state files.
const STATE_FOLDER: &str = "state";
/// The folder in which a cluster engine, such as Flink, keeps its own checkpoints when it runs the
/// job.
pub const CLUSTER_RUNS: &str = "runs";
/// The file name suffix of a manifest.
const MANIFEST_SUFFIX: &str = ".manifest";
/// The file name suffix of a commit marker.
const COMMITTED_SUFFIX: &str = ".committed";

/// The checkpoints of one job, or one savepoint.
pub struct CheckpointStore {
    storage: Box<dyn Storage>,
    location: String,
}

/// The file names in the folder of manifests, at one moment.
pub struct Listing(Vec<String>);

/// A file that has yet to be written.
pub(crate) struct NewFile {
    pub(crate) name: String,
    pub(crate) bytes: Vec<u8>,
}

/// Returns the number of the checkpoint for which a file was written, or `None` if a job never
/// writes such a name. Such foreign files are left alone.
fn checkpoint_id_of(name: &str) -> Option<u64> {
    let is_token = |text: &str| text.len() == 8 && u32::from_str_radix(text, 16).is_ok();
    let fields: Vec<_> = name.split(['.', '-']).collect();
    let is_job_file = match fields[1..] {
        ["manifest" | "committed"] => true,
        ["manifest", token, "tmp"] => is_token(token),
        [token, number, "state"] => is_token(token) && number.parse::<u64>().is_ok(),
        _ => false,
    };
    if !is_job_file || fields[0].len() < 8 {
        return None;
    }
    fields[0].parse().ok()
}

impl Listing {
    /// Returns the numbers of the checkpoints that have a file with this suffix.
    fn ids(&self, suffix: &str) -> BTreeSet<u64> {
        self.0
            .iter()
            .filter(|name| name.ends_with(suffix))
            .filter_map(|name| checkpoint_id_of(name))
            .collect()
    }

    /// Returns the numbers of all checkpoints, including any of which only the commit marker is
    /// left.
    pub fn checkpoints(&self) -> BTreeSet<u64> {
        &self.ids(MANIFEST_SUFFIX) | &self.ids(COMMITTED_SUFFIX)
    }

    /// Returns the number of the latest checkpoint.
    pub fn latest(&self) -> Option<u64> {
        self.checkpoints().pop_last()
    }

    /// Returns whether a checkpoint has a commit marker.
    pub fn is_committed(&self, id: u64) -> bool {
        self.ids(COMMITTED_SUFFIX).contains(&id)
    }
}

impl LogSegment {
    /// Returns the log segment for these keyed-state records, and the file to write. `number` tells
    /// the segment from the other new segments of its manifest.
    pub(crate) fn new(
        checkpoint: u64,
        token: u32,
        number: usize,
        groups: KeyGroups,
        mut records: Vec<u8>,
    ) -> (Self, NewFile) {
        // `seal` appends the trailer that every checkpoint file has, with a version and a checksum.
        let checksum = frame::seal(&mut records);
        let file = format!("{checkpoint:08}-{token:08x}-{number}.state");
        (
            Self {
                file: file.clone(),
                checkpoint,
                groups,
                bytes: records.len() as u64,
                checksum,
                shared: None,
            },
            NewFile {
                name: file,
                bytes: records,
            },
        )
    }
}

impl CheckpointStore {
    /// Opens the store at a path or URL, which need not exist yet.
    pub fn open(location: &str, disk: Arc<dyn Disk>) -> Result<Self> {
        Ok(Self {
            storage: storage::open(location, disk)?,
            location: location.trim_end_matches('/').into(),
        })
    }

    /// Opens a savepoint or a checkpoint folder. If `location` names a manifest, opens the store
    /// that holds the manifest, and also returns the manifest's number.
    pub fn open_at(location: &str, disk: Arc<dyn Disk>) -> Result<(Self, Option<u64>)> {
        let manifest = location.strip_suffix(MANIFEST_SUFFIX).and_then(|path| {
            let (folder_name, id) = path.rsplit_once(['/', '\\'])?;
            Some((
                folder_name.strip_suffix(CHECKPOINTS_FOLDER)?,
                id.parse().ok()?,
            ))
        });
        Ok((
            Self::open(manifest.map_or(location, |(root, _)| root), disk)?,
            manifest.map(|(_, id)| id),
        ))
    }

    /// Returns the store's path or URL, without a trailing slash.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Returns the path or URL of a checkpoint's manifest.
    pub(crate) fn manifest_path(&self, id: u64) -> String {
        format!(
            "{}/{CHECKPOINTS_FOLDER}/{id:08}{MANIFEST_SUFFIX}",
            self.location
        )
    }

    /// Returns the error for a failure of the storage. `verb` says what was being done.
    fn failed(&self, verb: &str, error: io::Error) -> Error {
        Error::failed(format_args!(
            "cannot {verb} the checkpoints in {}: {error}",
            self.location
        ))
        .help("check that the storage is reachable, writable and not full, and run the job again")
    }

    /// Returns the error for a job whose store has been taken over by another copy.
    pub(crate) fn superseded(&self) -> Error {
        let cause = format!("another copy of the job is using {}", self.location);
        Error::new(ErrorKind::Superseded, cause).help(
            "this copy has changed nothing that matters; give each job a --checkpoint-dir of its \
             own",
        )
    }

    /// Fails if the store holds a cluster engine's checkpoints, since a local run would ignore them
    /// and start over.
    pub fn check_not_on_cluster(&self) -> Result<()> {
        if self
            .storage
            .list(CLUSTER_RUNS)
            .is_ok_and(|runs| !runs.is_empty())
        {
            let cause = format!(
                "{} holds a cluster's checkpoints, which only that cluster reads",
                self.location
            );
            return Err(Error::refused("invalid_option", cause).help(
                "resume the job with that cluster's --runner, or give a new --checkpoint-dir to \
                 start over",
            ));
        }
        Ok(())
    }

    /// Lists the store's manifests and commit markers.
    pub fn listing(&self) -> Result<Listing> {
        self.storage
            .list(CHECKPOINTS_FOLDER)
            .map(Listing)
            .map_err(|error| self.failed("list", error))
    }

    /// Returns the names of the store's state files.
    pub(crate) fn state_files(&self) -> Result<BTreeSet<String>> {
        let names = self
            .storage
            .list(STATE_FOLDER)
            .map_err(|error| self.failed("list", error))?;
        Ok(names
            .into_iter()
            .filter(|name| checkpoint_id_of(name).is_some())
            .collect())
    }

    /// Fails if the store has state files. Call this for a store that has no manifests: if such a
    /// store has state files, its manifests have been lost.
    pub fn check_unused(&self) -> Result<()> {
        let Some(orphan) = self.state_files()?.pop_last() else {
            return Ok(());
        };
        let path = format!("{}/{STATE_FOLDER}/{orphan}", self.location);
        Err(damaged(&path, "has no manifest"))
    }

    /// Reads a file, and verifies the checksum in its trailer. Returns its content without the
    /// trailer, and its checksum.
    fn read(&self, folder_name: &str, name: &str) -> Result<(Vec<u8>, u64)> {
        let path = format!("{}/{folder_name}/{name}", self.location);
        let mut bytes =
            self.storage
                .get(folder_name, name)
                .map_err(|error| match error.kind() {
                    NotFound => damaged(&path, "is missing"),
                    _ => self.failed("read", error),
                })?;
        let (length, checksum) =
            frame::open(&bytes, &path).map(|(content, checksum)| (content.len(), checksum))?;
        bytes.truncate(length);
        Ok((bytes, checksum))
    }

    /// Reads the manifest of a checkpoint, and adds to its counts the records that sinks rejected
    /// while they committed that checkpoint.
    pub fn manifest(&self, id: u64) -> Result<Manifest> {
        let (bytes, _) = self.read(CHECKPOINTS_FOLDER, &format!("{id:08}{MANIFEST_SUFFIX}"))?;
        let manifest = Encoded(bytes)
            .decode::<Manifest>()
            .ok()
            .filter(|manifest| manifest.id == id);
        let mut manifest = manifest.ok_or_else(|| {
            damaged(
                &self.manifest_path(id),
                "is not the manifest that its name says",
            )
        })?;
        manifest.add_rejected(&self.rejected_by_commit(id)?);
        Ok(manifest)
    }

    /// Reads the counts in a checkpoint's commit marker. There are none if the marker is missing or
    /// empty, or if a crash has cut it short.
    fn rejected_by_commit(&self, id: u64) -> Result<RejectedByStep> {
        let name = format!("{id:08}{COMMITTED_SUFFIX}");
        let bytes = match self.storage.get(CHECKPOINTS_FOLDER, &name) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == NotFound => return Ok(RejectedByStep::new()),
            Err(error) => return Err(self.failed("read", error)),
        };
        let counts =
            frame::open(&bytes, &name).and_then(|(content, _)| Encoded(content.into()).decode());
        Ok(counts.unwrap_or_default())
    }

    /// Reads the keyed-state records of a log segment.
    pub fn records(&self, segment: &LogSegment) -> Result<Vec<u8>> {
        match self.read(STATE_FOLDER, &segment.file)? {
            (records, checksum) if checksum == segment.checksum => Ok(records),
            _ => Err(damaged(
                &format!("{}/{STATE_FOLDER}/{}", self.location, segment.file),
                "is not the one that its manifest names",
            )),
        }
    }

    /// Calls `visit` with each keyed-state record of some key groups in one step's log segments,
    /// oldest first.
    pub fn replay(
        &self,
        segments: &[LogSegment],
        groups: KeyGroups,
        visit: Replay<'_>,
    ) -> Result<()> {
        for segment in segments {
            let wanted = segment.groups.0 & groups.0;
            // `KeyGroups` is a bit mask, so `wanted` has the requested groups that the file holds.
            if wanted != 0 {
                Record::each(&self.records(segment)?, KeyGroups(wanted), &mut *visit)?;
            }
        }
        Ok(())
    }

    /// Writes new state files.
    pub(crate) fn put_state(&self, files: Vec<NewFile>) -> Result<()> {
        if files.is_empty() {
            Ok(())
        } else {
            self.storage
                .put(STATE_FOLDER, files)
                .map_err(|error| self.failed("write", error))
        }
    }

    /// Copies a manifest's state files from another store, and makes the manifest name the copies.
    pub fn import(&self, manifest: &mut Manifest, from: &Self) -> Result<()> {
        let mut steps = std::mem::take(&mut manifest.steps);
        // A step's `pieces` are its log segments.
        for (number, segment) in steps
            .values_mut()
            .flat_map(|step| &mut step.pieces)
            .enumerate()
        {
            let (copy, file) = LogSegment::new(
                manifest.id,
                manifest.token,
                number,
                segment.groups,
                from.records(segment)?,
            );
            // An earlier call that failed may have left a file with this name.
            self.storage
                .remove(STATE_FOLDER, &copy.file)
                .map_err(|error| self.failed("write", error))?;
            self.put_state(vec![file])?;
            *segment = copy;
        }
        manifest.steps = steps;
        Ok(())
    }

    /// Writes a manifest, which completes its checkpoint. Fails with `Superseded` if another writer
    /// has reached or passed that checkpoint's number. Returns the manifest's size, and the listing
    /// after the write.
    pub fn append(&self, manifest: &Manifest) -> Result<(u64, Listing)> {
        let name = format!("{:08}{MANIFEST_SUFFIX}", manifest.id);
        let Encoded(mut bytes) = Encoded::new(manifest)?;
        let checksum = frame::seal(&mut bytes);
        let size = bytes.len() as u64;
        match self.storage.create(
            CHECKPOINTS_FOLDER,
            &name,
            &format!("{:08x}", manifest.token),
            bytes,
        ) {
            Ok(()) => {}
            // If the storage client has retried the request, the existing file may be this very
            // manifest.
            Err(error)
                if error.kind() == AlreadyExists
                    && self
                        .read(CHECKPOINTS_FOLDER, &name)
                        .is_ok_and(|(_, stored)| stored == checksum) => {}
            Err(error) if error.kind() == AlreadyExists => return Err(self.superseded()),
            // Another copy of the job has passed this checkpoint number, and has pruned this copy's
            // temporary file.
            Err(error)
                if error.kind() == NotFound && self.listing()?.latest() >= Some(manifest.id) =>
            {
                return Err(self.superseded());
            }
            Err(error) => return Err(self.failed("write", error)),
        }
        // A writer that was paused for long can succeed with a number that another copy of the job
        // has already used, because that copy's checkpoint has since been pruned.
        let listing = self.listing()?;
        if listing.latest() > Some(manifest.id) {
            Err(self.superseded())
        } else {
            Ok((size, listing))
        }
    }

    /// Syncs the folder of manifests, in case a writer crashed after creating a manifest and before
    /// syncing the folder.
    pub(crate) fn sync_manifests(&self) -> Result<()> {
        self.storage
            .put(CHECKPOINTS_FOLDER, Vec::new())
            .map_err(|error| self.failed("write", error))
    }

    /// Writes the commit marker of a checkpoint, unless the marker exists. The marker holds the
    /// numbers of records that sinks rejected during the commit, since the manifest was written
    /// before the commit.
    pub(crate) fn mark_committed(&self, id: u64, rejected: &RejectedByStep) -> Result<()> {
        let mut bytes = Vec::new();
        if !rejected.is_empty() {
            bytes = Encoded::new(rejected)?.0;
        }
        frame::seal(&mut bytes);
        let marker = NewFile {
            name: format!("{id:08}{COMMITTED_SUFFIX}"),
            bytes,
        };
        match self.storage.put(CHECKPOINTS_FOLDER, vec![marker]) {
            Err(error) if error.kind() != AlreadyExists => Err(self.failed("write", error)),
            _ => Ok(()),
        }
    }

    /// Removes the checkpoints that are older than those in `kept`, and the state files in `stored`
    /// that no kept manifest names. Newer files stay, since they may belong to a copy of the job
    /// that has taken over.
    pub(crate) fn prune(
        &self,
        kept: &[&Manifest],
        listing: Listing,
        stored: &mut BTreeSet<String>,
    ) -> Result<()> {
        let oldest_kept = kept.iter().map(|manifest| manifest.id).min();
        let newest_kept = kept.iter().map(|manifest| manifest.id).max();
        let needed: BTreeSet<_> = kept
            .iter()
            .flat_map(|manifest| manifest.segments())
            .map(|segment| &segment.file)
            .collect();
        let Listing(mut old) = listing;
        old.retain(|name| checkpoint_id_of(name).is_some_and(|id| Some(id) < oldest_kept));
        // Sorting puts each commit marker before its manifest. A marker that outlived its manifest
        // would make the manifest look lost.
        old.sort();
        let unused: Vec<_> = stored
            .iter()
            .filter(|name| checkpoint_id_of(name) <= newest_kept && !needed.contains(name))
            .cloned()
            .collect();

        let remove = |folder_name: &str, name: &str| {
            self.storage
                .remove(folder_name, name)
                .map_err(|error| self.failed("prune", error))
        };
        for name in &old {
            remove(CHECKPOINTS_FOLDER, name)?;
        }
        for name in &unused {
            remove(STATE_FOLDER, name)?;
        }
        for name in &unused {
            stored.remove(name);
        }
        Ok(())
    }
}
