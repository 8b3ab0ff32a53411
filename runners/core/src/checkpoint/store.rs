//! The checkpoints in one store.
//!
//! ```text
//! checkpoints/00000007.manifest     created only if absent, which is what fences a second writer
//! checkpoints/00000007.committed    its output has been published
//! state/00000007-5f3a90c1-0.state   records, which later manifests may name too
//! ```

use std::collections::BTreeSet;
use std::io::{self, ErrorKind::AlreadyExists, ErrorKind::NotFound};
use std::sync::Arc;

use panewise_sdk::checkpoint::{Disk, Encoded, KeyGroups, Record, Replay};
use panewise_sdk::{Error, ErrorKind, Result};

use super::frame::{self, damaged};
use super::manifest::{LogSegment, Manifest};
use super::storage::{self, Storage};

const CHECKPOINTS: &str = "checkpoints";
const STATE: &str = "state";
/// The folder in which a cluster engine keeps its own checkpoints.
pub const CLUSTER_RUNS: &str = "runs";
const MANIFEST: &str = ".manifest";
const COMMITTED: &str = ".committed";

pub struct CheckpointStore {
    storage: Box<dyn Storage>,
    location: String,
}

/// The names on the shelf of manifests, at one moment.
pub struct Listing(Vec<String>);

/// A state file that has yet to be written.
pub type Unwritten = (String, Vec<u8>);

/// The checkpoint for which a file was written, if its name is one that a job gives. Other files are left alone.
fn id_of(name: &str) -> Option<u64> {
    let is_token = |text: &str| text.len() == 8 && u32::from_str_radix(text, 16).is_ok();
    let parts = Vec::from_iter(name.split(['.', '-']));
    let is_own = match parts[1..] {
        ["manifest" | "committed"] => true,
        ["manifest", token, "tmp"] => is_token(token),
        [token, number, "state"] => is_token(token) && number.parse::<u64>().is_ok(),
        _ => false,
    };
    parts[0]
        .parse()
        .ok()
        .filter(|_| is_own && parts[0].len() >= 8)
}

impl Listing {
    fn ids(&self, ending: &str) -> BTreeSet<u64> {
        self.0
            .iter()
            .filter_map(|name| id_of(name).filter(|_| name.ends_with(ending)))
            .collect()
    }

    /// The checkpoints, with those of which only the mark of their commit is left.
    pub fn checkpoints(&self) -> BTreeSet<u64> {
        &self.ids(MANIFEST) | &self.ids(COMMITTED)
    }

    pub fn latest(&self) -> Option<u64> {
        self.checkpoints().pop_last()
    }

    pub fn is_committed(&self, id: u64) -> bool {
        self.ids(COMMITTED).contains(&id)
    }
}

impl LogSegment {
    /// The piece for these records, and its file. `number` tells it from the others of its manifest.
    pub fn new(
        checkpoint: u64,
        token: u32,
        number: usize,
        groups: KeyGroups,
        mut records: Vec<u8>,
    ) -> (Self, Unwritten) {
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
            (file, records),
        )
    }
}

impl CheckpointStore {
    pub fn open(location: &str, disk: Arc<dyn Disk>) -> Result<Self> {
        Ok(Self {
            storage: storage::open(location, disk)?,
            location: location.trim_end_matches('/').into(),
        })
    }

    /// Opens a savepoint or a checkpoint folder, or the one that holds a manifest. Returns that one's number too.
    pub fn open_at(location: &str, disk: Arc<dyn Disk>) -> Result<(Self, Option<u64>)> {
        let manifest = location.strip_suffix(MANIFEST).and_then(|path| {
            let (folder_name, id) = path.rsplit_once(['/', '\\'])?;
            Some((folder_name.strip_suffix(CHECKPOINTS)?, id.parse().ok()?))
        });
        Ok((
            Self::open(manifest.map_or(location, |(root, _)| root), disk)?,
            manifest.map(|(_, id)| id),
        ))
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    pub(crate) fn manifest_path(&self, id: u64) -> String {
        format!("{}/{CHECKPOINTS}/{id:08}{MANIFEST}", self.location)
    }

    fn failed(&self, verb: &str, error: io::Error) -> Error {
        Error::failed(format_args!(
            "cannot {verb} the checkpoints in {}: {error}",
            self.location
        ))
        .help(
            "check that it can be reached, may be written to and has space, and run the job again",
        )
    }

    pub(crate) fn superseded(&self) -> Error {
        Error::new(ErrorKind::Superseded, format_args!("another copy of the job is using {}", self.location))
            .help("this one has changed nothing that matters; give each job a --checkpoint-dir of its own")
    }

    /// Fails if the job has gone on under a cluster engine, since it would start over here.
    pub fn check_not_on_cluster(&self) -> Result<()> {
        if self
            .storage
            .list(CLUSTER_RUNS)
            .is_ok_and(|runs| !runs.is_empty())
        {
            return Err(Error::refused(
                "invalid_option",
                format_args!("{} holds a cluster's checkpoints, which only that cluster reads", self.location),
            )
            .help("resume the job with that cluster's --runner, or give a new --checkpoint-dir to start over"));
        }
        Ok(())
    }

    pub fn listing(&self) -> Result<Listing> {
        self.storage
            .list(CHECKPOINTS)
            .map(Listing)
            .map_err(|error| self.failed("list", error))
    }

    pub(crate) fn state_files(&self) -> Result<BTreeSet<String>> {
        let names = self
            .storage
            .list(STATE)
            .map_err(|error| self.failed("list", error))?;
        Ok(names
            .into_iter()
            .filter(|name| id_of(name).is_some())
            .collect())
    }

    /// Fails if there are state files, which shows that a store without manifests has lost them.
    pub fn check_unused(&self) -> Result<()> {
        let orphan = self.state_files()?.pop_last();
        orphan.map_or(Ok(()), |name| {
            Err(damaged(
                &format!("{}/{STATE}/{name}", self.location),
                "has no manifest",
            ))
        })
    }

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

    pub fn manifest(&self, id: u64) -> Result<Manifest> {
        let (bytes, _) = self.read(CHECKPOINTS, &format!("{id:08}{MANIFEST}"))?;
        let manifest = Encoded(bytes)
            .decode::<Manifest>()
            .ok()
            .filter(|manifest| manifest.id == id);
        manifest.ok_or_else(|| {
            damaged(
                &self.manifest_path(id),
                "is not the manifest that its name says",
            )
        })
    }

    pub fn records(&self, segment: &LogSegment) -> Result<Vec<u8>> {
        match self.read(STATE, &segment.file)? {
            (records, checksum) if checksum == segment.checksum => Ok(records),
            _ => Err(damaged(
                &format!("{}/{STATE}/{}", self.location, segment.file),
                "is not the one that its manifest names",
            )),
        }
    }

    /// Gives the records of some key groups in a log, oldest first.
    pub fn replay(
        &self,
        pieces: &[LogSegment],
        groups: KeyGroups,
        visit: Replay<'_>,
    ) -> Result<()> {
        let mut wanted = pieces
            .iter()
            .map(|segment| (segment, segment.groups.0 & groups.0))
            .filter(|&(_, groups)| groups != 0);
        wanted.try_for_each(|(segment, groups)| {
            Record::each(&self.records(segment)?, KeyGroups(groups), &mut *visit)
        })
    }

    pub(crate) fn put_state(&self, files: Vec<Unwritten>) -> Result<()> {
        if files.is_empty() {
            Ok(())
        } else {
            self.storage
                .put(STATE, files)
                .map_err(|error| self.failed("write", error))
        }
    }

    /// Copies a manifest's state files from another store, and makes it name the copies.
    pub fn import(&self, manifest: &mut Manifest, from: &Self) -> Result<()> {
        let mut steps = std::mem::take(&mut manifest.steps);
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
            // An earlier try may have left the name in use.
            self.storage
                .remove(STATE, &copy.file)
                .map_err(|error| self.failed("write", error))?;
            self.put_state(vec![file])?;
            *segment = copy;
        }
        manifest.steps = steps;
        Ok(())
    }

    /// Makes a checkpoint real, unless another writer has got there or beyond. Returns the manifest's size.
    pub fn append(&self, manifest: &Manifest) -> Result<(u64, Listing)> {
        let (name, Encoded(mut bytes)) = (
            format!("{:08}{MANIFEST}", manifest.id),
            Encoded::new(manifest)?,
        );
        let (checksum, size) = (frame::seal(&mut bytes), bytes.len() as u64);
        match self.storage.create(
            CHECKPOINTS,
            &name,
            &format!("{:08x}", manifest.token),
            bytes,
        ) {
            Ok(()) => {}
            // A request that was retried can collide with itself.
            Err(error)
                if error.kind() == AlreadyExists
                    && self
                        .read(CHECKPOINTS, &name)
                        .is_ok_and(|(_, stored)| stored == checksum) => {}
            Err(error) if error.kind() == AlreadyExists => return Err(self.superseded()),
            // A running copy prunes the temporary file of one that it has outrun.
            Err(error)
                if error.kind() == NotFound && self.listing()?.latest() >= Some(manifest.id) =>
            {
                return Err(self.superseded());
            }
            Err(error) => return Err(self.failed("write", error)),
        }
        // A writer that was paused for long finds its number free again, because that has been pruned.
        let listing = self.listing()?;
        if listing.latest() > Some(manifest.id) {
            Err(self.superseded())
        } else {
            Ok((size, listing))
        }
    }

    /// Makes what is listed durable. Its writer may have crashed before it could.
    pub(crate) fn settle(&self) -> Result<()> {
        self.storage
            .put(CHECKPOINTS, Vec::new())
            .map_err(|error| self.failed("write", error))
    }

    pub(crate) fn mark_committed(&self, id: u64) -> Result<()> {
        let mut bytes = Vec::new();
        frame::seal(&mut bytes);
        match self
            .storage
            .put(CHECKPOINTS, vec![(format!("{id:08}{COMMITTED}"), bytes)])
        {
            Err(error) if error.kind() != AlreadyExists => Err(self.failed("write", error)),
            _ => Ok(()),
        }
    }

    /// Removes the checkpoints before those that are kept, and the files among `stored` that only they name.
    /// Whatever is newer may be a successor's, and stays.
    pub(crate) fn prune(
        &self,
        kept: &[&Manifest],
        listing: Listing,
        stored: &mut BTreeSet<String>,
    ) -> Result<()> {
        let ids = || kept.iter().map(|manifest| manifest.id);
        let (mut old, needed) = (
            listing.0,
            BTreeSet::from_iter(
                kept.iter()
                    .flat_map(|manifest| manifest.pieces())
                    .map(|segment| &segment.file),
            ),
        );
        old.retain(|name| id_of(name).is_some_and(|id| Some(id) < ids().min()));
        // A mark goes before its manifest, which would otherwise look lost.
        old.sort();
        let unused = Vec::from_iter(
            stored
                .iter()
                .filter(|name| id_of(name) <= ids().max() && !needed.contains(name))
                .cloned(),
        );
        let mut files = old
            .iter()
            .map(|name| (CHECKPOINTS, name))
            .chain(unused.iter().map(|name| (STATE, name)));
        files
            .try_for_each(|(folder_name, name)| self.storage.remove(folder_name, name))
            .map_err(|error| self.failed("prune", error))?;
        unused.iter().for_each(|name| _ = stored.remove(name));
        Ok(())
    }
}
