//! The reorder buffer, an optimisation for a stateful step that must receive its elements in
//! event-time order. The buffer puts the elements of all keys into that order together. An element
//! is *due* once the watermark has passed its event time.
//!
//! Without this buffer, an element waits for the watermark in the queue of its own key, so the
//! key's state is accessed twice: to queue the element, and to process it. The key also needs a
//! timer for when the element is due. With the buffer, the key's state is accessed once.
//!
//! Checkpoints, and the files to which state is evicted when memory is short, hold only the keys'
//! own queues. The operator therefore empties the buffer into those queues before a checkpoint, and
//! when memory is short.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::Serialize;

use crate::model::window::Interval;
use crate::spill::{MemoryBudget, MemoryMeter, weight};
use crate::state::Timers;
use crate::time::Timestamp;

/// The buffer estimates its memory by measuring one element in every `SAMPLING_INTERVAL`.
const SAMPLING_INTERVAL: usize = 61;

/// An element in one of its windows, on its way to the step's function.
pub(super) struct WindowedElement<K, V> {
    pub(super) key: (K, Interval),
    pub(super) value: V,
    pub(super) time: Timestamp,
    pub(super) is_retraction: bool,
    /// Whether the element comes from the step's first input. A join has a second input, such as a
    /// table in which the first input's elements are looked up.
    pub(super) is_from_first_input: bool,
}

/// A small stand-in for an element that waits, which is sorted in place of the element. The derived
/// order breaks ties between equal times.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    /// The number of elements that were added before this one. The highest bit is set for the first
    /// input, so that the second input comes first.
    rank: u64,
    /// The element's position in the buffer.
    position: usize,
}

/// The elements that wait for the watermark.
pub(super) struct ReorderBuffer<K, V> {
    /// The elements. Each stays in its place until it is released, and only its `Waiting` stand-in
    /// moves.
    elements: Vec<Option<WindowedElement<K, V>>>,
    /// The positions in `elements` that hold nothing.
    free: Vec<usize>,
    /// A timing wheel with a `Waiting` for each element, set for the watermark at which the element
    /// is due.
    wheel: Timers<Waiting>,
    /// A watermark before which no element is due, or `None` if the buffer is empty.
    next_due: Option<Timestamp>,
    /// The number of elements that have ever been added.
    added: usize,
    /// A moving average of the bytes that an element takes.
    element_bytes: usize,
    /// The meter that charges the buffer's size to the job's memory budget.
    meter: MemoryMeter,
    /// Scratch space for the `Waiting`s that are being sorted.
    due: Vec<(Timestamp, Waiting)>,
}

impl<K: Serialize, V: Serialize> ReorderBuffer<K, V> {
    pub(super) fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            elements: Vec::new(),
            free: Vec::new(),
            wheel: Timers::default(),
            next_due: None,
            added: 0,
            element_bytes: 0,
            meter: MemoryMeter::new(budget),
            due: Vec::new(),
        }
    }

    /// Adds an element that is due at the watermark `due`, which must be later than any watermark
    /// that has been passed to [`Self::release`].
    #[inline]
    pub(super) fn push(&mut self, due: Timestamp, element: WindowedElement<K, V>) {
        if self.added.is_multiple_of(SAMPLING_INTERVAL) {
            // `weight` estimates a value's size in bytes.
            let bytes = size_of_val(&element)
                + size_of::<(Timestamp, Waiting)>()
                + weight(&element.key.0)
                + weight(&element.value);
            let weight_of_average = (self.added / SAMPLING_INTERVAL).min(15);
            self.element_bytes =
                (self.element_bytes * weight_of_average + bytes) / (weight_of_average + 1);
        }
        let rank = u64::from(element.is_from_first_input) << 63 | self.added as u64;
        self.added += 1;
        let position = self.free.pop().unwrap_or_else(|| {
            self.elements.push(None);
            self.elements.len() - 1
        });
        self.elements[position] = Some(element);
        self.next_due = Some(self.next_due.map_or(due, |next| next.min(due)));
        self.wheel.set(due, Waiting { rank, position });
    }

    /// Returns a watermark before which no element is due, or `None` if the buffer is empty.
    #[inline]
    pub(super) fn next_due(&self) -> Option<Timestamp> {
        self.next_due
    }

    /// Returns the watermark at which the first element is due.
    pub(super) fn earliest(&self) -> Option<Timestamp> {
        self.wheel.earliest()
    }

    /// Returns an estimate of the bytes in memory.
    pub(super) fn bytes(&self) -> usize {
        let empty_position_bytes = size_of::<(Option<WindowedElement<K, V>>, usize)>();
        (self.elements.len() - self.free.len()) * self.element_bytes
            + self.free.len() * empty_position_bytes
    }

    /// Charges the buffer to the job's memory budget, and returns whether it must be emptied.
    pub(super) fn is_over_budget(&mut self) -> bool {
        self.meter.set(self.bytes());
        self.meter.is_over()
    }

    /// Moves some of the earliest elements that are due at `watermark` to `released`, in order of
    /// event time. For equal times, the second input comes first, and then arrival order decides.
    /// If any element is due, at least one is moved.
    pub(super) fn release(
        &mut self,
        watermark: Timestamp,
        released: &mut VecDeque<WindowedElement<K, V>>,
    ) {
        self.wheel
            .advance_partly(watermark, |due, waiting| self.due.push((due, waiting)));
        self.due.sort_unstable();
        for (_, Waiting { position, .. }) in self.due.drain(..) {
            if let Some(element) = self.elements[position].take() {
                released.push_back(element);
            }
            self.free.push(position);
        }
        self.next_due = self.wheel.lower_bound();
        if self.next_due.is_none() {
            // The buffer is empty. The wheel's time is reset, so that it accepts any due time.
            self.wheel.restart();
            self.elements = Vec::new();
            self.free = Vec::new();
        }
        self.meter.set(self.bytes());
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn elements_are_released_in_the_order_of_a_sorted_list() {
        for seed in 0..50 {
            let mut random = SmallRng::seed_from_u64(seed);
            let disorder = 1_i64 << random.random_range(1..30);
            let mut buffer = ReorderBuffer::new(&MemoryBudget::in_memory(usize::MAX));
            let mut list = Vec::new();
            let (mut watermark, mut arrival) = (0, 0);
            for _ in 0..20 {
                for _ in 0..random.random_range(0..1000) {
                    let time =
                        Timestamp::from_micros(watermark + random.random_range(1..=disorder));
                    let is_from_first_input = random.random();
                    arrival += 1;
                    list.push((time, is_from_first_input, arrival));
                    let window = Interval {
                        start: Timestamp::MIN,
                        end: Timestamp::MAX,
                    };
                    let element = WindowedElement {
                        key: ((), window),
                        value: arrival,
                        time,
                        is_retraction: false,
                        is_from_first_input,
                    };
                    buffer.push(time, element);
                }
                list.sort();
                assert_eq!(buffer.earliest(), list.first().map(|first| first.0));

                watermark += random.random_range(0..=disorder * 3 / 2);
                let now = Timestamp::from_micros(watermark);
                let mut released = VecDeque::new();
                while buffer.next_due().is_some_and(|due| due <= now) {
                    buffer.release(now, &mut released);
                }
                let released = released
                    .iter()
                    .map(|element| (element.time, element.is_from_first_input, element.value));
                let due = list.partition_point(|element| element.0 <= now);
                assert!(released.eq(list.drain(..due)), "seed {seed}");
            }
        }
    }
}
