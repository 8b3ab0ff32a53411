//! The log of a worker's keyed state, as numbered entries for each key group in the engine's
//! storage.
//!
//! An entry holds records of changed state. An entry's number has the checkpoint's number in the
//! high bits, and a count in the low bits. A *segment* stands for the entries that one worker wrote
//! for one checkpoint. The checkpoint's description (its *manifest*) lists the segments, so a
//! missing entry is noticed.
//!
//! The *engine* is the cluster system that runs the job, such as Flink. A *worker* is a process
//! that runs one parallel instance of a stage (a chain of steps between two shuffles). The *leader*
//! is the process that builds the manifests. `KeyGroups` is a bit mask, with one bit for each key
//! group.

use std::collections::BTreeMap;
use std::mem;

use panewise_runner::checkpoint::manifest::LogSegment;
use panewise_runner::checkpoint::store::CheckpointStore;
use panewise_sdk::checkpoint::{Encoded, KeyGroups, Record, Replay};
use panewise_sdk::graph::Step;
use panewise_sdk::{Error, KEY_GROUPS, Result};

/// How many of the low bits of an entry's number count the entries of one checkpoint.
const COUNT_BITS: u32 = 20;
/// The size at which an entry is full.
const ENTRY_BYTES: usize = 1 << 20;

/// The engine's storage for one stage's keyed state: a map from numbers to bytes for each key
/// group.
///
/// A worker uses only the key groups that it owns. The engine includes the maps in its checkpoints,
/// and after a restore gives each map to the group's new owner.
pub trait KeyedStateStore {
    /// Adds an entry to a key group's map.
    fn put(&self, key_group: usize, number: u64, entry: &[u8]) -> Result<()>;

    /// Removes the entries whose numbers are below `number` from a key group's map.
    fn remove_below(&self, key_group: usize, number: u64) -> Result<()>;

    /// Returns a key group's map.
    fn fetch(&self, key_group: usize) -> Result<BTreeMap<u64, Vec<u8>>>;
}

/// One worker's log, which holds the keyed state of the first step of its stage.
pub(crate) struct StateLog {
    store: Box<dyn KeyedStateStore>,
    /// The name of the step whose state this is.
    step_name: String,
    /// The number of the step's *shared table*, if it has one. A table is a numbered map of keyed
    /// state, and every instance restores the shared table in full, whichever key groups it owns. A
    /// step with a side input has such a table.
    shared_table: Option<usize>,
    /// The key groups that the worker owns.
    groups: KeyGroups,
    /// The segments that the leader has not been told of.
    new_segments: Vec<LogSegment>,
    /// For each key group, the number of its next entry.
    next_numbers: [u64; KEY_GROUPS],
    /// The checkpoint before which all entries have been removed.
    trimmed_before: u64,
}

fn contains(groups: KeyGroups, group: usize) -> bool {
    (groups.0 >> group) & 1 == 1
}

fn members(groups: KeyGroups) -> impl Iterator<Item = usize> {
    (0..KEY_GROUPS).filter(move |&group| contains(groups, group))
}

impl StateLog {
    pub(crate) fn new(store: Box<dyn KeyedStateStore>, step: &Step, groups: KeyGroups) -> Self {
        Self {
            store,
            step_name: step.label.name.clone(),
            shared_table: step.state.as_ref().and_then(|state| state.shared_table),
            groups,
            new_segments: Vec::new(),
            next_numbers: [0; KEY_GROUPS],
            trimmed_before: 0,
        }
    }

    /// Returns the segments that have been added since the last call.
    pub(crate) fn take_new_segments(&mut self) -> Vec<LogSegment> {
        mem::take(&mut self.new_segments)
    }

    /// Adds a segment for `checkpoint`, with those of the encoded `records` whose key group is in
    /// `groups` and is owned by this worker.
    pub(crate) fn append(
        &mut self,
        checkpoint: u64,
        records: &[u8],
        groups: KeyGroups,
    ) -> Result<()> {
        // There is no file on a cluster, so `file` holds the step's name, and the checksum is
        // unused.
        let mut segment = LogSegment {
            file: self.step_name.clone(),
            checkpoint,
            groups: KeyGroups(0),
            bytes: 0,
            checksum: 0,
            shared: None,
        };
        let mut entries = vec![Vec::new(); KEY_GROUPS];
        let mut shared = Vec::new();
        Record::each(records, KeyGroups(groups.0 & self.groups.0), |record| {
            if Some(record.table) == self.shared_table {
                record.append_to(&mut shared);
            }
            let entry = &mut entries[record.group];
            record.append_to(entry);
            if entry.len() >= ENTRY_BYTES {
                self.put(&mut segment, record.group, &mem::take(entry))?;
            }
            Ok(())
        })?;
        for (group, entry) in entries.iter().enumerate() {
            if !entry.is_empty() {
                self.put(&mut segment, group, entry)?;
            }
        }
        if !shared.is_empty() {
            segment.shared = Some(Encoded(shared));
        }
        if segment.bytes > 0 {
            self.new_segments.push(segment);
        }
        Ok(())
    }

    fn put(&mut self, segment: &mut LogSegment, group: usize, entry: &[u8]) -> Result<()> {
        let number = self.next_numbers[group].max(segment.checkpoint << COUNT_BITS);
        self.next_numbers[group] = number + 1;
        segment.groups.0 |= 1 << group;
        segment.bytes += entry.len() as u64;
        self.store.put(group, number, entry)
    }

    /// Copies the worker's key groups from a checkpoint that a local (single-process) runner wrote.
    pub(crate) fn import(
        &mut self,
        checkpoint: u64,
        from: &CheckpointStore,
        segments: &[LogSegment],
    ) -> Result<()> {
        for segment in segments {
            if segment.groups.0 & self.groups.0 != 0 {
                self.append(checkpoint, &from.records(segment)?, segment.groups)?;
            }
        }
        Ok(())
    }

    /// Removes the entries from before a checkpoint.
    pub(crate) fn trim(&mut self, before: u64) -> Result<()> {
        if before <= self.trimmed_before {
            return Ok(());
        }
        self.trimmed_before = before;
        for group in members(self.groups) {
            self.store.remove_below(group, before << COUNT_BITS)?;
        }
        Ok(())
    }

    /// Visits the records of some key groups, oldest first within each group. Of the groups that
    /// other workers own, it visits only the records of the shared table, which the manifest holds.
    pub(crate) fn replay(
        &self,
        segments: &[LogSegment],
        groups: KeyGroups,
        visit: Replay<'_>,
    ) -> Result<()> {
        let others = groups.0 & !self.groups.0;
        for segment in segments {
            if let Some(shared) = &segment.shared {
                Record::each(&shared.0, KeyGroups(others & segment.groups.0), &mut *visit)?;
            }
        }
        for group in members(KeyGroups(groups.0 & self.groups.0)) {
            let in_group = segments
                .iter()
                .filter(|segment| contains(segment.groups, group));
            let mut checkpoints: Vec<u64> = in_group.map(|segment| segment.checkpoint).collect();
            checkpoints.dedup();
            if checkpoints.is_empty() {
                continue;
            }
            let entries = self.store.fetch(group)?;
            for checkpoint in checkpoints {
                let numbers = checkpoint << COUNT_BITS..(checkpoint + 1) << COUNT_BITS;
                if !entries.contains_key(&numbers.start) {
                    let cause = format!(
                        "the cluster has no records of key group {group} from checkpoint {checkpoint}"
                    );
                    return Err(Error::refused("damaged_checkpoint", cause)
                        .help("give another checkpoint to --from-savepoint"));
                }
                for (_, records) in entries.range(numbers) {
                    Record::each(records, KeyGroups::ALL, &mut *visit)?;
                }
            }
        }
        Ok(())
    }
}
