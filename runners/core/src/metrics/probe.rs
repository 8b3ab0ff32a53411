//! Probes, through which an observer watches running stages.
//!
//! A stage always records which operator it is in. It publishes statuses and samples keys only when
//! the observer asks. A *router* is the operator that sends a stage's elements into a shuffle.
//!
//! A *probe* is the shared memory in which a stage shows what it is doing. A *stage* is a chain of
//! steps between two shuffles, like an operator chain in Flink. An *observer* is code that watches
//! a running job, such as the console behind `--ui`. A *grouping* is a step that groups by key and
//! window.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use panewise_sdk::batch::AnyBatch;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::status::{FindKey, KeyInspector, OperatorStatus};
use xxhash_rust::xxh3::xxh3_64;

use crate::sync::lock;

/// The activity of a stage that is waiting for input.
pub(crate) const IDLE: usize = usize::MAX;
/// The activity of a stage that cannot send, because a receiver's queue is full.
pub const BLOCKED: usize = usize::MAX - 1;

/// What one instance of a stage publishes to observers.
pub struct StageProbe {
    /// The stage's activity: the position of the operator that it is running or waiting for,
    /// [`BLOCKED`], or `usize::MAX` while it waits for input.
    pub activity: AtomicUsize,
    /// Whether an observer has asked the stage to publish its operators' statuses.
    pub wants_status: AtomicBool,
    /// The probe of each operator, by position in the stage.
    pub nodes: Vec<OperatorProbe>,
    grouping_listener: Option<Arc<dyn GroupingListener>>,
}

/// What one operator instance publishes to observers.
pub struct OperatorProbe {
    /// The position of the operator's step in the graph.
    pub step: usize,
    /// Whether the operator sends elements into its step's shuffle.
    pub is_router: bool,
    /// The functions that read keys from the step's batches of elements, if the step is keyed.
    /// `key` encodes the key of one element. A grouping also has `find`: two functions, which
    /// search its input and its output panes for a key. If the elements are not key-value pairs,
    /// `to_pairs` converts them first.
    key_inspector: Option<KeyInspector>,
    /// The status that the operator last published.
    pub status: Mutex<OperatorStatus>,
    /// How many more keys the observer wants a router to sample.
    pub wanted: AtomicUsize,
    /// The keys that a router has sampled, from which the observer finds hot keys.
    pub keys: Mutex<Vec<Encoded>>,
}

impl OperatorProbe {
    pub(crate) fn new(step: usize, is_router: bool, key_inspector: Option<KeyInspector>) -> Self {
        Self {
            step,
            is_router,
            key_inspector,
            status: Mutex::default(),
            wanted: 0.into(),
            keys: Mutex::default(),
        }
    }
}

impl StageProbe {
    pub(crate) fn new(
        nodes: Vec<OperatorProbe>,
        grouping_listener: Option<Arc<dyn GroupingListener>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            activity: IDLE.into(),
            wants_status: false.into(),
            nodes,
            grouping_listener,
        })
    }

    /// Samples keys from a batch that a router is about to be given, and shows the batch to the
    /// grouping listener. Does nothing for other operators.
    pub(crate) fn observe_input(&self, position: usize, batch: &AnyBatch) {
        let operator = &self.nodes[position];
        if !operator.is_router {
            return;
        }
        let Some(key_inspector) = &operator.key_inspector else {
            return;
        };
        let count = operator.wanted.load(Relaxed).min(batch.len());
        let listener = self
            .grouping_listener
            .as_ref()
            .filter(|listener| listener.is_listening(operator.step));
        if count == 0 && listener.is_none() {
            return;
        }
        let pairs = match key_inspector
            .to_pairs
            .as_ref()
            .map(|to_pairs| to_pairs(batch))
        {
            // The router meets the same error, and reports it.
            Some(Err(_)) => return,
            Some(Ok(pairs)) => Some(pairs),
            None => None,
        };
        let batch = pairs.as_ref().unwrap_or(batch);
        if count > 0 {
            operator.wanted.fetch_sub(count, Relaxed);
            let mut keys = lock(&operator.keys);
            // Rows are picked by hash, since a regular stride could match a pattern in the data.
            let offset =
                xxh3_64(&batch.columns.time(0).as_micros().to_le_bytes()) as usize ^ keys.len();
            for number in 0..count {
                let row =
                    xxh3_64(&offset.wrapping_add(number).to_le_bytes()) as usize % batch.len();
                keys.extend((key_inspector.key)(batch, row).ok());
            }
        }
        // The probe's address serves as a number that is unique to this sender.
        let sender = std::ptr::from_ref(operator).addr();
        if let Some([elements, _]) = key_inspector.find
            && let Some(listener) = listener
        {
            listener.see_elements(sender, elements, batch);
        }
    }

    /// Shows the grouping listener a batch that the stage's first operator has emitted, if that
    /// operator is a grouping.
    pub(crate) fn observe_output(&self, batch: &AnyBatch) {
        if let Some([_, panes]) = self.nodes[0]
            .key_inspector
            .as_ref()
            .and_then(|key_inspector| key_inspector.find)
            && let Some(grouping_listener) = &self.grouping_listener
        {
            grouping_listener.see_panes(self.nodes[0].step, panes, batch);
        }
    }
}

/// A listener that sees the batches that enter and leave each grouping, on the threads that run the
/// stages. Its methods must be quick.
pub trait GroupingListener: Send + Sync {
    /// Returns whether the listener wants the elements that enter the grouping `step`.
    fn is_listening(&self, step: usize) -> bool;

    /// Sees a batch that one sender is about to route to the grouping `step`. A sender is one
    /// upstream instance, and `find` searches the batch for a key.
    fn see_elements(&self, sender: usize, find: FindKey, batch: &AnyBatch);

    /// Sees a batch of panes that the grouping `step` has emitted.
    fn see_panes(&self, step: usize, find: FindKey, batch: &AnyBatch);
}
