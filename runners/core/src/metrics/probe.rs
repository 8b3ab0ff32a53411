//! How a stage lets itself be watched. It only stores what it is doing, and does anything more when it is asked.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use panewise_sdk::batch::AnyBatch;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::status::{FindKey, KeyInspector, OperatorStatus};
use xxhash_rust::xxh3::xxh3_64;

use crate::sync::lock;

/// What a stage can be doing, besides working in or waiting for the operator at some position.
pub(crate) const IDLE: usize = usize::MAX;
pub const BLOCKED: usize = usize::MAX - 1;

pub struct StageProbe {
    pub doing: AtomicUsize,
    pub wants_status: AtomicBool,
    /// One for each operator.
    pub nodes: Vec<OperatorProbe>,
    tap: Option<Arc<dyn GroupingTap>>,
}

pub struct OperatorProbe {
    pub step: usize,
    pub is_router: bool,
    peek: Option<KeyInspector>,
    pub status: Mutex<OperatorStatus>,
    /// For a router: how many more keys are wanted, and those that it has picked.
    pub wanted: AtomicUsize,
    pub keys: Mutex<Vec<Encoded>>,
}

impl OperatorProbe {
    pub fn new(step: usize, is_router: bool, peek: Option<KeyInspector>) -> Self {
        Self {
            step,
            is_router,
            peek,
            status: Mutex::default(),
            wanted: 0.into(),
            keys: Mutex::default(),
        }
    }
}

impl StageProbe {
    pub fn new(nodes: Vec<OperatorProbe>, tap: Option<Arc<dyn GroupingTap>>) -> Arc<Self> {
        Arc::new(Self {
            doing: IDLE.into(),
            wants_status: false.into(),
            nodes,
            tap,
        })
    }

    /// Takes note of a batch that an operator is about to be given.
    pub(crate) fn see_input(&self, position: usize, batch: &AnyBatch) {
        let operator = &self.nodes[position];
        let Some(peek) = operator.peek.filter(|_| operator.is_router) else {
            return;
        };
        let count = operator.wanted.load(Relaxed).min(batch.len());
        if count > 0 {
            operator.wanted.fetch_sub(count, Relaxed);
            let mut keys = lock(&operator.keys);
            // A regular stride could keep step with the data.
            let offset =
                xxh3_64(&batch.columns.time(0).as_micros().to_le_bytes()) as usize ^ keys.len();
            for number in 0..count {
                let row =
                    xxh3_64(&offset.wrapping_add(number).to_le_bytes()) as usize % batch.len();
                keys.extend((peek.key)(batch, row).ok());
            }
        }
        let sender = std::ptr::from_ref(operator).addr();
        if let Some([elements, _]) = peek.find
            && let Some(tap) = &self.tap
        {
            tap.see_elements(operator.step, sender, elements, batch);
        }
    }

    /// Takes note of a batch from the first operator.
    pub(crate) fn see_output(&self, batch: &AnyBatch) {
        if let Some([_, panes]) = self.nodes[0].peek.and_then(|peek| peek.find)
            && let Some(tap) = &self.tap
        {
            tap.see_panes(self.nodes[0].step, panes, batch);
        }
    }
}

/// Sees the batches that enter and leave each grouping, on the workers' threads. It must be quick.
pub trait GroupingTap: Send + Sync {
    /// Sees a batch that one sender is about to route to the grouping `step`.
    fn see_elements(&self, step: usize, sender: usize, find: FindKey, batch: &AnyBatch);

    /// Sees a batch of panes that the grouping `step` has emitted.
    fn see_panes(&self, step: usize, find: FindKey, batch: &AnyBatch);
}
