//! How a trigger observes elements, becomes ready, fires and merges.
//!
//! The tree is laid out in pre-order, so a subtree is a range of nodes, and a window's state is one
//! slot for each node.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::Trigger;
use crate::time::{Timestamp, in_micros};

/// A valid trigger, laid out for evaluation.
#[derive(Debug)]
pub(crate) struct TriggerMachine {
    nodes: Vec<Node>,
    /// The nodes that hold a counter or a deadline.
    observers: Vec<usize>,
}

#[derive(Debug)]
struct Node {
    kind: Kind,
    children: Vec<usize>,
    subtree: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Never,
    Count(u64),
    Delay(i64),
    Aligned {
        period: i64,
        offset: i64,
    },
    /// Its children are the early and the late trigger, with `Never` for one that is absent.
    Watermark {
        has_late: bool,
    },
    Any,
    All,
    Repeat,
    Sequence,
    Until,
}

/// One window's progress through its trigger. It is empty until a slot is first written. That of a trigger with early
/// and late firings is inline, which spares each element a cache miss.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TriggerState(SmallVec<[Slot; 3]>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(
    from = "(u64, Option<Timestamp>, bool)",
    into = "(u64, Option<Timestamp>, bool)"
)]
struct Slot {
    /// Elements observed since it was cleared. Merge: add.
    count: u64,
    /// Merge: the earliest.
    deadline: Option<Timestamp>,
    /// Merge: in all and still past for `Watermark`, otherwise in any.
    marked: bool,
}

impl From<(u64, Option<Timestamp>, bool)> for Slot {
    fn from((count, deadline, marked): (u64, Option<Timestamp>, bool)) -> Self {
        Self {
            count,
            deadline,
            marked,
        }
    }
}

impl From<Slot> for (u64, Option<Timestamp>, bool) {
    fn from(slot: Slot) -> Self {
        (slot.count, slot.deadline, slot.marked)
    }
}

impl TriggerState {
    #[inline]
    fn slot(&self, node: usize) -> Slot {
        self.0.get(node).copied().unwrap_or_default()
    }

    pub(crate) fn deadlines(&self) -> impl Iterator<Item = Timestamp> {
        self.0.iter().filter_map(|slot| slot.deadline)
    }
}

/// What readiness depends on, besides the state.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub(crate) past: bool,
    pub(crate) clock: Timestamp,
}

impl TriggerMachine {
    pub(crate) fn new(trigger: &Trigger) -> Self {
        let mut machine = Self {
            nodes: Vec::new(),
            observers: Vec::new(),
        };
        machine.lay_out(trigger);
        machine
    }

    fn lay_out(&mut self, trigger: &Trigger) -> usize {
        let mut children = trigger.children();
        let kind = match trigger {
            Trigger::Default => {
                children = vec![&Trigger::Watermark {
                    early: None,
                    late: None,
                }];
                Kind::Repeat
            }
            Trigger::Watermark { early, late } => {
                children = [early, late]
                    .map(|child| child.as_deref().unwrap_or(&Trigger::Never))
                    .into();
                Kind::Watermark {
                    has_late: late.is_some(),
                }
            }
            Trigger::Never => Kind::Never,
            Trigger::Count(count) => Kind::Count(*count),
            Trigger::Delay(delay) => Kind::Delay(in_micros(*delay)),
            Trigger::Aligned { period, offset } => Kind::Aligned {
                period: in_micros(*period),
                offset: in_micros(*offset),
            },
            Trigger::Any(_) => Kind::Any,
            Trigger::All(_) => Kind::All,
            Trigger::Repeat(_) => Kind::Repeat,
            Trigger::Sequence(_) => Kind::Sequence,
            Trigger::Until { .. } => Kind::Until,
        };
        let index = self.nodes.len();
        if matches!(kind, Kind::Count(_) | Kind::Delay(_) | Kind::Aligned { .. }) {
            self.observers.push(index);
        }
        self.nodes.push(Node {
            kind,
            children: Vec::new(),
            subtree: index..index,
        });
        self.nodes[index].children = children
            .into_iter()
            .map(|child| self.lay_out(child))
            .collect();
        self.nodes[index].subtree.end = self.nodes.len();
        index
    }

    /// Whether elements change its state at all.
    pub(crate) fn observes(&self) -> bool {
        !self.observers.is_empty()
    }

    pub(crate) fn reads_clock(&self) -> bool {
        self.nodes
            .iter()
            .any(|node| matches!(node.kind, Kind::Delay(_) | Kind::Aligned { .. }))
    }

    fn slots<'s>(&self, state: &'s mut TriggerState) -> &'s mut [Slot] {
        if state.0.is_empty() {
            state.0 = smallvec![Slot::default(); self.nodes.len()];
        }
        &mut state.0
    }

    /// Takes note of an element.
    pub(crate) fn observe(&self, state: &mut TriggerState, clock: Timestamp) {
        for &node in &self.observers {
            let slot = &mut self.slots(state)[node];
            slot.count += 1;
            let wait = match self.nodes[node].kind {
                _ if slot.deadline.is_some() => continue,
                Kind::Delay(delay) => delay,
                Kind::Aligned { period, offset } => {
                    period - (clock.as_micros().rem_euclid(period) - offset).rem_euclid(period)
                }
                _ => continue,
            };
            slot.deadline = Some(clock.plus(wait));
        }
    }

    pub(crate) fn is_ready(&self, state: &TriggerState, now: Moment) -> bool {
        self.ready(0, state, now)
    }

    fn ready(&self, node: usize, state: &TriggerState, now: Moment) -> bool {
        let Node { kind, children, .. } = &self.nodes[node];
        let ready = |&child: &usize| self.ready(child, state, now);
        let slot = state.slot(node);
        match *kind {
            Kind::Never => false,
            Kind::Count(count) => slot.count >= count,
            Kind::Delay(_) | Kind::Aligned { .. } => {
                slot.deadline.is_some_and(|at| now.clock >= at)
            }
            Kind::Watermark { .. } if slot.marked => ready(&children[1]),
            Kind::Watermark { .. } => now.past || ready(&children[0]),
            Kind::Any | Kind::Repeat | Kind::Until => children.iter().any(ready),
            Kind::All => children
                .iter()
                .all(|child| ready(child) || self.done(*child, state)),
            Kind::Sequence => self.current(node, state).is_some_and(|child| ready(&child)),
        }
    }

    fn done(&self, node: usize, state: &TriggerState) -> bool {
        let Node { kind, children, .. } = &self.nodes[node];
        let done = |&child: &usize| self.done(child, state);
        match *kind {
            Kind::Never | Kind::Repeat | Kind::Watermark { has_late: true } => false,
            Kind::Count(_) | Kind::Delay(_) | Kind::Aligned { .. } | Kind::Watermark { .. } => {
                state.slot(node).marked
            }
            Kind::Any | Kind::Until => children.iter().any(done),
            Kind::All | Kind::Sequence => children.iter().all(done),
        }
    }

    /// The first child of a sequence that is not done.
    fn current(&self, node: usize, state: &TriggerState) -> Option<usize> {
        self.nodes[node]
            .children
            .iter()
            .copied()
            .find(|&child| !self.done(child, state))
    }

    /// Fires the trigger, which must be ready.
    pub(crate) fn fire(&self, state: &mut TriggerState, now: Moment) {
        self.fire_node(0, state, now);
    }

    fn fire_node(&self, node: usize, state: &mut TriggerState, now: Moment) {
        let Node { kind, children, .. } = &self.nodes[node];
        match *kind {
            Kind::Never => {}
            Kind::Count(_) | Kind::Delay(_) | Kind::Aligned { .. } => {
                self.slots(state)[node].marked = true
            }
            Kind::Watermark { .. } => {
                self.slots(state)[node].marked |= now.past;
                self.clear(node, state);
            }
            Kind::Any | Kind::All => {
                for &child in children {
                    if self.ready(child, state, now) && !self.done(child, state) {
                        self.fire_node(child, state, now);
                    }
                }
            }
            Kind::Repeat => {
                self.fire_node(children[0], state, now);
                if self.done(children[0], state) {
                    self.unmark(self.nodes[node].subtree.clone(), state);
                }
            }
            Kind::Sequence => {
                let current = self.current(node, state);
                for &child in children {
                    if Some(child) == current {
                        self.fire_node(child, state, now);
                    } else {
                        self.clear(child, state);
                    }
                }
            }
            Kind::Until => {
                let (run, stop) = (children[0], children[1]);
                self.fire_node(
                    if self.ready(stop, state, now) {
                        stop
                    } else {
                        run
                    },
                    state,
                    now,
                );
            }
        }
        if self.done(node, state) {
            self.clear(node, state);
        }
    }

    fn clear(&self, node: usize, state: &mut TriggerState) {
        for slot in &mut self.slots(state)[self.nodes[node].subtree.clone()] {
            (slot.count, slot.deadline) = (0, None);
        }
    }

    fn unmark(&self, nodes: Range<usize>, state: &mut TriggerState) {
        self.slots(state)[nodes]
            .iter_mut()
            .for_each(|slot| slot.marked = false);
    }

    /// Adds the state of another window that merges into the same one. [`Self::merged`] must follow.
    pub(crate) fn merge(&self, state: &mut TriggerState, other: &TriggerState) {
        if state.0.is_empty() && other.0.is_empty() {
            return;
        }
        for (node, slot) in self.slots(state).iter_mut().enumerate() {
            let other = other.slot(node);
            slot.count += other.count;
            slot.deadline = slot.deadline.into_iter().chain(other.deadline).min();
            slot.marked = match self.nodes[node].kind {
                Kind::Watermark { .. } => slot.marked && other.marked,
                _ => slot.marked || other.marked,
            };
        }
    }

    /// Adjusts the state to the new bounds of a merged window.
    pub(crate) fn merged(&self, state: &mut TriggerState, past: bool) {
        // Going backwards reaches every node after all those inside it.
        for node in (0..state.0.len()).rev() {
            match self.nodes[node].kind {
                Kind::Watermark { .. } => state.0[node].marked &= past,
                Kind::Sequence => {
                    if let Some(current) = self.current(node, state) {
                        self.unmark(
                            self.nodes[current].subtree.end..self.nodes[node].subtree.end,
                            state,
                        );
                    }
                }
                _ => {}
            }
        }
    }
}
