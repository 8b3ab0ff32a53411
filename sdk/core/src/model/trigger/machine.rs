//! The state machine of a trigger: how the trigger observes elements, becomes ready, fires and
//! merges.
//!
//! The trigger's tree is flattened in pre-order, so each subtree is a range of nodes. A window's
//! trigger state has one [`Slot`] for each node. The slot holds the node's element count, its
//! deadline and whether it has fired. A node is *done* once it can never fire again, unless an
//! enclosing `Repeat` resets it.
//!
//! A node's *deadline* is the processing time at which the node becomes ready. In a field's
//! comment, "Merge:" says how the field is combined when windows merge.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::Trigger;
use crate::time::{Timestamp, in_micros, least};

/// A valid trigger, flattened for evaluation.
#[derive(Debug)]
pub(crate) struct TriggerMachine {
    /// The nodes in pre-order. The root is node 0.
    nodes: Vec<Node>,
    /// The indexes of the nodes that count elements or have a processing-time deadline.
    observers: Vec<usize>,
}

/// One node of the trigger's tree.
#[derive(Debug)]
struct Node {
    kind: NodeKind,
    /// The indexes of the node's children.
    children: Vec<usize>,
    /// The indexes of the node itself and all its descendants.
    subtree: Range<usize>,
}

/// The kind of a node. The variants match the variants of [`Trigger`], with durations in
/// microseconds.
#[derive(Clone, Copy, Debug)]
enum NodeKind {
    Never,
    Count(u64),
    Delay(i64),
    Aligned {
        period: i64,
        offset: i64,
    },
    /// A watermark trigger, whose two children are the early and the late trigger. An absent child
    /// is `Never`.
    Watermark {
        has_late: bool,
    },
    Any,
    All,
    Repeat,
    Sequence,
    /// A node with two children. It fires whenever the first child (`run`) fires, and one last time
    /// when the second child (`stop`) is ready.
    Until,
}

/// One window's progress through its trigger. The state has no slots until one is first written.
/// The three slots of a watermark trigger with early and late firings are stored inline, which
/// saves a cache miss for each element.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TriggerState(SmallVec<[Slot; 3]>);

/// One window's state for one node. Checkpoints store a slot as a tuple of its fields.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(
    from = "(u64, Option<Timestamp>, bool)",
    into = "(u64, Option<Timestamp>, bool)"
)]
struct Slot {
    /// The number of elements observed since the node's progress was last reset. Merge: add.
    count: u64,
    /// The processing time at which the node becomes ready. Merge: the earliest.
    deadline: Option<Timestamp>,
    /// Whether the node has fired. For a `Watermark` node, only the on-time firing counts. Merge: a
    /// `Watermark` node has fired if it has fired in every window and the watermark has passed the
    /// merged window's end. Any other node has fired if it has fired in any window.
    has_fired: bool,
}

impl From<(u64, Option<Timestamp>, bool)> for Slot {
    fn from((count, deadline, has_fired): (u64, Option<Timestamp>, bool)) -> Self {
        Self {
            count,
            deadline,
            has_fired,
        }
    }
}

impl From<Slot> for (u64, Option<Timestamp>, bool) {
    fn from(slot: Slot) -> Self {
        (slot.count, slot.deadline, slot.has_fired)
    }
}

impl TriggerState {
    /// Returns a node's slot, or the initial slot if the state is still empty.
    #[inline]
    fn slot(&self, node: usize) -> Slot {
        self.0.get(node).copied().unwrap_or_default()
    }

    /// Returns the processing-time deadlines of all nodes.
    pub(crate) fn deadlines(&self) -> impl Iterator<Item = Timestamp> {
        self.0.iter().filter_map(|slot| slot.deadline)
    }
}

/// The progress of time, on which a trigger's readiness depends in addition to its state.
#[derive(Clone, Copy)]
pub(crate) struct TriggerTime {
    /// Whether the watermark has reached the end of the window.
    pub(crate) is_past_end: bool,
    pub(crate) processing_time: Timestamp,
}

impl TriggerMachine {
    pub(crate) fn new(trigger: &Trigger) -> Self {
        let mut machine = Self {
            nodes: Vec::new(),
            observers: Vec::new(),
        };
        machine.flatten(trigger);
        machine
    }

    /// Appends the nodes of `trigger` in pre-order, and returns the index of the subtree's root.
    fn flatten(&mut self, trigger: &Trigger) -> usize {
        let mut children = trigger.children();
        let kind = match trigger {
            Trigger::Default => {
                // The default trigger is a repeated watermark trigger.
                children = vec![&Trigger::Watermark {
                    early: None,
                    late: None,
                }];
                NodeKind::Repeat
            }
            Trigger::Watermark { early, late } => {
                children = [early, late]
                    .map(|child| child.as_deref().unwrap_or(&Trigger::Never))
                    .into();
                NodeKind::Watermark {
                    has_late: late.is_some(),
                }
            }
            Trigger::Never => NodeKind::Never,
            Trigger::Count(count) => NodeKind::Count(*count),
            Trigger::Delay(delay) => NodeKind::Delay(in_micros(*delay)),
            Trigger::Aligned { period, offset } => NodeKind::Aligned {
                period: in_micros(*period),
                offset: in_micros(*offset),
            },
            Trigger::Any(_) => NodeKind::Any,
            Trigger::All(_) => NodeKind::All,
            Trigger::Repeat(_) => NodeKind::Repeat,
            Trigger::Sequence(_) => NodeKind::Sequence,
            Trigger::Until { .. } => NodeKind::Until,
        };
        let index = self.nodes.len();
        if matches!(
            kind,
            NodeKind::Count(_) | NodeKind::Delay(_) | NodeKind::Aligned { .. }
        ) {
            self.observers.push(index);
        }
        self.nodes.push(Node {
            kind,
            children: Vec::new(),
            subtree: index..index,
        });
        self.nodes[index].children = children
            .into_iter()
            .map(|child| self.flatten(child))
            .collect();
        self.nodes[index].subtree.end = self.nodes.len();
        index
    }

    /// Returns whether the arrival of an element changes the trigger's state at all, which it does
    /// if any node counts elements or has a deadline.
    pub(crate) fn observes(&self) -> bool {
        !self.observers.is_empty()
    }

    /// Returns whether the trigger depends on processing time.
    pub(crate) fn uses_processing_time(&self) -> bool {
        self.nodes
            .iter()
            .any(|node| matches!(node.kind, NodeKind::Delay(_) | NodeKind::Aligned { .. }))
    }

    /// Returns the slots of `state`, and creates them if the state is still empty.
    fn slots<'s>(&self, state: &'s mut TriggerState) -> &'s mut [Slot] {
        if state.0.is_empty() {
            state.0 = smallvec![Slot::default(); self.nodes.len()];
        }
        &mut state.0
    }

    /// Counts an element that arrives at the given processing time, and sets the deadline of each
    /// processing-time node that has none yet.
    pub(crate) fn observe(&self, state: &mut TriggerState, processing_time: Timestamp) {
        for &node in &self.observers {
            let slot = &mut self.slots(state)[node];
            slot.count += 1;
            if slot.deadline.is_some() {
                continue;
            }
            // An `Aligned` node waits until the next instant of the form `offset + n * period`.
            let wait = match self.nodes[node].kind {
                NodeKind::Delay(delay) => delay,
                NodeKind::Aligned { period, offset } => {
                    period
                        - (processing_time.as_micros().rem_euclid(period) - offset)
                            .rem_euclid(period)
                }
                _ => continue,
            };
            slot.deadline = Some(processing_time.plus(wait));
        }
    }

    /// Returns whether the trigger is ready to fire.
    pub(crate) fn is_ready(&self, state: &TriggerState, now: TriggerTime) -> bool {
        self.is_node_ready(0, state, now)
    }

    /// Returns whether a node is ready to fire.
    fn is_node_ready(&self, node: usize, state: &TriggerState, now: TriggerTime) -> bool {
        let Node { kind, children, .. } = &self.nodes[node];
        let is_node_ready = |&child: &usize| self.is_node_ready(child, state, now);
        let slot = state.slot(node);
        match *kind {
            NodeKind::Never => false,
            NodeKind::Count(count) => slot.count >= count,
            NodeKind::Delay(_) | NodeKind::Aligned { .. } => {
                slot.deadline.is_some_and(|at| now.processing_time >= at)
            }
            // Child 0 is the early trigger, and child 1 is the late trigger.
            NodeKind::Watermark { .. } if slot.has_fired => is_node_ready(&children[1]),
            NodeKind::Watermark { .. } => now.is_past_end || is_node_ready(&children[0]),
            NodeKind::Any | NodeKind::Repeat | NodeKind::Until => {
                children.iter().any(is_node_ready)
            }
            NodeKind::All => children
                .iter()
                .all(|child| is_node_ready(child) || self.is_done(*child, state)),
            NodeKind::Sequence => self
                .current_child(node, state)
                .is_some_and(|child| is_node_ready(&child)),
        }
    }

    /// Returns whether a node is done.
    fn is_done(&self, node: usize, state: &TriggerState) -> bool {
        let Node { kind, children, .. } = &self.nodes[node];
        let is_done = |&child: &usize| self.is_done(child, state);
        match *kind {
            NodeKind::Never | NodeKind::Repeat | NodeKind::Watermark { has_late: true } => false,
            NodeKind::Count(_)
            | NodeKind::Delay(_)
            | NodeKind::Aligned { .. }
            | NodeKind::Watermark { .. } => state.slot(node).has_fired,
            NodeKind::Any | NodeKind::Until => children.iter().any(is_done),
            NodeKind::All | NodeKind::Sequence => children.iter().all(is_done),
        }
    }

    /// Returns the first child of a `Sequence` node that is not done.
    fn current_child(&self, node: usize, state: &TriggerState) -> Option<usize> {
        self.nodes[node]
            .children
            .iter()
            .copied()
            .find(|&child| !self.is_done(child, state))
    }

    /// Fires the trigger, which must be ready.
    pub(crate) fn fire(&self, state: &mut TriggerState, now: TriggerTime) {
        self.fire_node(0, state, now);
    }

    /// Fires a node, which must be ready.
    fn fire_node(&self, node: usize, state: &mut TriggerState, now: TriggerTime) {
        let Node { kind, children, .. } = &self.nodes[node];
        match *kind {
            NodeKind::Never => {}
            NodeKind::Count(_) | NodeKind::Delay(_) | NodeKind::Aligned { .. } => {
                self.slots(state)[node].has_fired = true
            }
            NodeKind::Watermark { .. } => {
                if now.is_past_end {
                    self.slots(state)[node].has_fired = true;
                }
                self.reset_progress(node, state);
            }
            NodeKind::Any | NodeKind::All => {
                for &child in children {
                    if self.is_node_ready(child, state, now) && !self.is_done(child, state) {
                        self.fire_node(child, state, now);
                    }
                }
            }
            NodeKind::Repeat => {
                self.fire_node(children[0], state, now);
                if self.is_done(children[0], state) {
                    self.reset_fired(self.nodes[node].subtree.clone(), state);
                }
            }
            NodeKind::Sequence => {
                let current_child = self.current_child(node, state);
                for &child in children {
                    if Some(child) == current_child {
                        self.fire_node(child, state, now);
                    } else {
                        self.reset_progress(child, state);
                    }
                }
            }
            NodeKind::Until => {
                let run = children[0];
                let stop = children[1];
                if self.is_node_ready(stop, state, now) {
                    self.fire_node(stop, state, now);
                } else {
                    self.fire_node(run, state, now);
                }
            }
        }
        if self.is_done(node, state) {
            self.reset_progress(node, state);
        }
    }

    /// Resets the counts and deadlines in a node's subtree.
    fn reset_progress(&self, node: usize, state: &mut TriggerState) {
        for slot in &mut self.slots(state)[self.nodes[node].subtree.clone()] {
            slot.count = 0;
            slot.deadline = None;
        }
    }

    /// Resets `has_fired` for a range of nodes.
    fn reset_fired(&self, nodes: Range<usize>, state: &mut TriggerState) {
        for slot in &mut self.slots(state)[nodes] {
            slot.has_fired = false;
        }
    }

    /// Merges the state of another window into `state`. Call [`Self::finish_merge`] after the last
    /// window.
    pub(crate) fn merge(&self, state: &mut TriggerState, other: &TriggerState) {
        if state.0.is_empty() && other.0.is_empty() {
            return;
        }
        for (node, slot) in self.slots(state).iter_mut().enumerate() {
            let other = other.slot(node);
            slot.count += other.count;
            slot.deadline = least(slot.deadline, other.deadline);
            slot.has_fired = match self.nodes[node].kind {
                NodeKind::Watermark { .. } => slot.has_fired && other.has_fired,
                _ => slot.has_fired || other.has_fired,
            };
        }
    }

    /// Adjusts the state to the bounds of the merged window. `is_past_end` says whether the
    /// watermark has reached the merged window's end.
    pub(crate) fn finish_merge(&self, state: &mut TriggerState, is_past_end: bool) {
        // Iterating backwards visits every node after all of its descendants.
        for node in (0..state.0.len()).rev() {
            match self.nodes[node].kind {
                NodeKind::Watermark { .. } if !is_past_end => state.0[node].has_fired = false,
                NodeKind::Sequence => {
                    // The children after the current child start afresh.
                    if let Some(current_child) = self.current_child(node, state) {
                        self.reset_fired(
                            self.nodes[current_child].subtree.end..self.nodes[node].subtree.end,
                            state,
                        );
                    }
                }
                _ => {}
            }
        }
    }
}
