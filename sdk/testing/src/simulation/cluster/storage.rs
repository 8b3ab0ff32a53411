//! The checkpoints and keyed state that a simulated cluster engine stores. The *engine* stands for
//! a system such as Flink, on which the job's workers run. Its checkpoints survive every injected
//! failure.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use panewise_cluster::KeyedStateStore;
use panewise_sdk::Result;

/// The keyed state of one stage (the steps between two shuffles), as opaque entries by key group
/// and entry number.
pub(super) type Entries = BTreeMap<(usize, u64), Vec<u8>>;

/// One of the engine's checkpoints.
#[derive(Clone, Default)]
pub(super) struct StoredCheckpoint {
    pub(super) id: u64,
    /// The snapshot of the leader, which drives the checkpoint protocol and commits the sinks.
    pub(super) leader_state: Vec<u8>,
    /// The keyed state of each stage.
    pub(super) stages: BTreeMap<usize, Entries>,
}

/// One worker's keyed state. Clones share it.
#[derive(Clone)]
pub(super) struct KeyedState(pub(super) Rc<RefCell<Entries>>);

impl KeyedStateStore for KeyedState {
    fn put(&self, key_group: usize, number: u64, entry: &[u8]) -> Result<()> {
        self.0
            .borrow_mut()
            .insert((key_group, number), entry.into());
        Ok(())
    }

    fn remove_below(&self, key_group: usize, number: u64) -> Result<()> {
        let mut entries = self.0.borrow_mut();
        while let Some((&key, _)) = entries.range((key_group, 0)..(key_group, number)).next() {
            entries.remove(&key);
        }
        Ok(())
    }

    fn fetch(&self, key_group: usize) -> Result<BTreeMap<u64, Vec<u8>>> {
        let entries = self.0.borrow();
        let of_group = entries.range((key_group, 0)..(key_group + 1, 0));
        Ok(of_group
            .map(|(&(_, number), entry)| (number, entry.clone()))
            .collect())
    }
}
