//! How a stage lets itself be watched. It only stores what it is doing, and does anything more when it is asked.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use panewise_sdk::Error;
use panewise_sdk::batch::AnyBatch;
use panewise_sdk::checkpoint::Encoded;
use panewise_sdk::status::{KeyInspector, OperatorStatus};
use xxhash_rust::xxh3::xxh3_64;

use super::Stage;
use crate::control::lock;
use crate::watch::trace::Tracer;

/// What a stage can be doing, besides working in or waiting for the operator at some position.
pub(crate) const IDLE: usize = usize::MAX;
pub(crate) const BLOCKED: usize = usize::MAX - 1;

pub(crate) struct Probe {
    pub(crate) doing: AtomicUsize,
    pub(crate) wants_look: AtomicBool,
    /// One for each operator.
    pub(crate) nodes: Vec<Spot>,
    tracer: Arc<Tracer>,
}

pub(crate) struct Spot {
    pub(crate) step: usize,
    pub(crate) is_router: bool,
    peek: Option<KeyInspector>,
    pub(crate) status: Mutex<OperatorStatus>,
    /// For a router: how many more keys are wanted, and those that it has picked.
    pub(crate) wanted: AtomicUsize,
    pub(crate) keys: Mutex<Vec<Encoded>>,
}

impl Spot {
    pub(super) fn new(step: usize, is_router: bool, peek: Option<KeyInspector>) -> Self {
        Self { step, is_router, peek, status: Mutex::default(), wanted: 0.into(), keys: Mutex::default() }
    }
}

impl Probe {
    pub(super) fn new(nodes: Vec<Spot>, tracer: &Arc<Tracer>) -> Arc<Self> {
        Arc::new(Self { doing: IDLE.into(), wants_look: false.into(), nodes, tracer: Arc::clone(tracer) })
    }

    /// Takes note of a batch that an operator is about to be given.
    pub(super) fn see_input(&self, position: usize, batch: &AnyBatch) {
        let spot = &self.nodes[position];
        let Some(peek) = spot.peek.filter(|_| spot.is_router) else { return };
        let count = spot.wanted.load(Relaxed).min(batch.len());
        if count > 0 {
            spot.wanted.fetch_sub(count, Relaxed);
            let mut keys = lock(&spot.keys);
            // A regular stride could keep step with the data.
            let offset = xxh3_64(&batch.columns.time(0).as_micros().to_le_bytes()) as usize ^ keys.len();
            for number in 0..count {
                let row = xxh3_64(&offset.wrapping_add(number).to_le_bytes()) as usize % batch.len();
                keys.extend((peek.key)(batch, row).ok());
            }
        }
        let sender = std::ptr::from_ref(spot).addr();
        if let Some([elements, _]) = peek.find {
            self.tracer.see_elements(spot.step, sender, elements, batch);
        }
    }

    /// Takes note of a batch from the first operator.
    pub(super) fn see_output(&self, batch: &AnyBatch) {
        if let Some([_, panes]) = self.nodes[0].peek.and_then(|peek| peek.find) {
            self.tracer.see_panes(self.nodes[0].step, panes, batch);
        }
    }
}

impl Stage {
    /// Says that it cannot send, since a receiver is behind.
    pub(crate) fn note_blocked(&self) {
        self.probe.doing.store(BLOCKED, Relaxed);
    }

    /// Has its operators show themselves, if the job's diagnosis has asked for that. Call it whenever the stage's task is woken.
    pub(crate) fn answer(&mut self) {
        if self.probe.wants_look.load(Relaxed) {
            self.probe.wants_look.store(false, Relaxed);
            self.look();
        }
    }

    pub(crate) fn look(&mut self) {
        for (node, spot) in self.nodes.iter_mut().zip(&self.probe.nodes) {
            let mut status = OperatorStatus::default();
            // A source's summary is user code, and a fault there must not end the job.
            _ = Error::catch(|| {
                node.operator.report_status(&mut status);
                Ok(())
            });
            *lock(&spot.status) = status;
        }
    }
}
