//! Takes the keyed operator's elements from its input to their entries: assigns windows, handles
//! late elements, and looks up keys. The *keyed operator* runs a *keyed function*, which is the
//! code of a transform with state and timers for each key.
//!
//! An *entry* is the state of one key and window, and a *slot* is an entry's index in the state
//! table. An entry's *queue* holds its elements that wait for the watermark, or for a lookup table
//! (the step's second input) to load. The *reorder buffer* is an optimisation that holds the
//! elements that wait for the watermark, for all keys together. The *upcoming* elements are the
//! next ones to be processed. The *horizon* is the watermark minus the allowed lateness. An element
//! that waits for the watermark is *due* once the horizon has passed its event time.
//!
//! Keys are looked up `LOOK_AHEAD` (a few hundred) at a time, so that their cache misses overlap.

use std::borrow::Cow;

use super::dispatch::due_time_of;
use super::operator::{KeyedElement, KeyedOperator};
use super::reorder::WindowedElement;
use super::schedule::EntryHead;
use super::{KeyedFn, Order};
use crate::error::Result;
use crate::model::window::Interval;
use crate::operators::too_late::TooLateElement;
use crate::state::{LOOK_AHEAD, Lookup, Slot};
use crate::time::Timestamp;

/// An input element of the keyed function `L`, in one of its windows.
type ElementOf<L> = WindowedElement<<L as KeyedFn>::Key, <L as KeyedFn>::Input>;

impl<L: KeyedFn> KeyedOperator<L> {
    /// Moves some of the elements before the next control message (such as a watermark) from the
    /// input to the reorder buffer or to the upcoming elements.
    pub(super) fn read_elements(&mut self) -> Result<()> {
        // `run` is the range of the batch's rows before the next control message.
        for row in self.input.run().take(LOOK_AHEAD) {
            let Some(element) = self.input.values.next() else {
                break;
            };
            let columns = &self.input.columns;
            let time = columns.time(row);
            let is_retraction = columns.is_retraction(row);
            // `window_fn` is `None` if the step has only the global window. The `windows` column is
            // filled if an earlier step has assigned windows. Otherwise they are assigned here,
            // into the scratch list `assigned`.
            let last_window = match (&self.window_fn, columns.windows.get(row)) {
                (None, _) => Some(Interval::GLOBAL),
                (_, Some(&window)) => Some(window),
                (Some(window_fn), None) => {
                    window_fn.assign_checked(time, &mut self.assigned)?;
                    // The element is cloned into each of its windows but the last.
                    for index in 1..self.assigned.len() {
                        self.accept(
                            element.clone(),
                            self.assigned[index - 1],
                            time,
                            is_retraction,
                        )?;
                    }
                    self.assigned.last().copied()
                }
            };
            if let Some(window) = last_window {
                self.accept(element, window, time, is_retraction)?;
            }
            // An element can be in very many windows, so the number of copies is limited as well as
            // the number of elements read.
            if self.upcoming.len() + self.too_late.output.values.len() >= LOOK_AHEAD {
                break;
            }
        }
        // The buffer cannot spill to disk, but queues can. So the buffer is emptied into the queues
        // if memory is short, or if some entries are already on disk (*cold*).
        if let Some(buffer) = &mut self.reorder_buffer
            && (buffer.is_over_budget() || self.entries.has_cold())
        {
            self.empty_reorder_buffer()?;
        }
        Ok(())
    }

    /// Keeps an element for processing in `window`, unless the element is too late, which means
    /// beyond the allowed lateness.
    #[inline(always)]
    fn accept(
        &mut self,
        element: KeyedElement<L>,
        window: Interval,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        // With `Order::Arrival`, lateness depends on the element's window alone. With the other
        // orders, it also depends on the element's own event time.
        let has_expired = window.end <= self.horizon && window != Interval::GLOBAL;
        if has_expired || (self.spec.order != Order::Arrival && time < self.horizon) {
            return self.handle_too_late(element, window, time, is_retraction);
        }
        let is_late = match self.spec.order {
            Order::Arrival => window.end <= self.watermark && window != Interval::GLOBAL,
            Order::ArrivalWithinLateness | Order::EventTime => time < self.watermark,
        };
        // `counts_late` is false for an input whose late elements an earlier step has counted.
        if is_late && self.counts_late[self.input_number] {
            self.counters.late.add(1);
        }
        let (key, value) = element;
        let element = WindowedElement {
            key: (key, window),
            value,
            time,
            is_retraction,
            is_from_first_input: self.input_number == 0,
        };
        let due = due_time_of(time.as_micros());
        match &mut self.reorder_buffer {
            None => self.upcoming.push_back(element),
            Some(buffer) if self.horizon < due && due <= window.end => buffer.push(due, element),
            // The reorder buffer cannot hold this element, because its event time is after its
            // window, or is the least or greatest possible time.
            Some(_) => self.enqueue_now(self.entries.table.look_up(&element.key), element)?,
        }
        Ok(())
    }

    /// Applies the current input's too-late policy to an element, which drops the element, fails
    /// the job, or sends the element to a separate output.
    #[cold]
    fn handle_too_late(
        &mut self,
        value: KeyedElement<L>,
        window: Interval,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        let element = TooLateElement {
            element: Cow::Owned(value),
            window,
            time,
            is_retraction,
        };
        self.too_late
            .handle(element, self.policies[self.input_number], self.watermark)
    }

    /// If no element is upcoming, moves the next due elements from the reorder buffer to
    /// `upcoming`.
    #[inline]
    pub(super) fn release_due_elements(&mut self) {
        if let Some(buffer) = &mut self.reorder_buffer
            && self.upcoming.is_empty()
            && buffer.next_due().is_some_and(|due| due <= self.horizon)
        {
            buffer.release(self.horizon, &mut self.upcoming);
        }
    }

    /// Moves every element of the reorder buffer to the queue of its entry. Call this only while
    /// `upcoming` is empty.
    pub(super) fn empty_reorder_buffer(&mut self) -> Result<()> {
        while let Some(buffer) = &mut self.reorder_buffer
            && buffer.next_due().is_some()
        {
            buffer.release(Timestamp::MAX, &mut self.upcoming);
            while let Some((lookup, element)) = self.pop_upcoming() {
                self.enqueue_now(lookup, element)?;
            }
        }
        Ok(())
    }

    /// Adds an element to the queue of its entry, and keeps the state within the memory budget.
    #[inline(never)]
    fn enqueue_now(&mut self, lookup: Lookup, element: ElementOf<L>) -> Result<()> {
        // `lookup` is the result of an earlier search for the key. `find_again` checks that result,
        // because entries may have been added or removed since.
        let slot = match self.entries.table.find_again(lookup, &element.key) {
            Some(slot) => slot,
            None => self.admit(lookup, element.key)?.0,
        };
        self.enqueue(
            slot,
            element.value,
            element.time,
            element.is_from_first_input,
        );
        self.spill_if_needed()
    }

    /// Removes the next upcoming element, and returns it with the result of looking up its key.
    #[inline(always)]
    fn pop_upcoming(&mut self) -> Option<(Lookup, ElementOf<L>)> {
        if self.lookups.is_empty() {
            self.look_up_upcoming();
        }
        self.lookups.pop().zip(self.upcoming.pop_front())
    }

    /// Looks up the keys of the next upcoming elements.
    #[inline(never)]
    fn look_up_upcoming(&mut self) {
        let keys = self
            .upcoming
            .iter()
            .take(LOOK_AHEAD)
            .map(|element| &element.key);
        self.entries
            .look_up_all(keys, EntryHead::prefetch, &mut self.lookups);
        self.lookups.reverse();
    }

    /// Brings an entry that is not in memory into the table. Returns its slot, and whether it had
    /// to be loaded from disk.
    #[inline(always)]
    fn admit(&mut self, lookup: Lookup, key: (L::Key, Interval)) -> Result<(Slot, bool)> {
        let (slot, cold_info) = self.entries.admit(lookup, key)?;
        // An entry from disk comes with its due times and its watermark hold.
        if let Some(cold_info) = cold_info {
            self.restore_schedule(slot, cold_info);
        }
        Ok((slot, cold_info.is_some()))
    }

    /// Passes the next upcoming element to the keyed function, or to the queue of its entry if the
    /// element must wait.
    pub(super) fn process_next_element(&mut self) -> Result<()> {
        let Some((lookup, element)) = self.pop_upcoming() else {
            return Ok(());
        };
        let ((slot, was_on_disk), spare_key) =
            match self.entries.table.find_again(lookup, &element.key) {
                Some(slot) => ((slot, false), Some(element.key.0)),
                None => (self.admit(lookup, element.key)?, None),
            };
        let must_wait = if self.reorder_buffer.is_some() {
            // The element is due, but it must not overtake the entry's earlier queued elements, or
            // the timers of an entry that has just been loaded from disk.
            was_on_disk
                || self
                    .entries
                    .get(slot)
                    .is_some_and(|(_, entry)| !entry.queue.is_empty())
        } else {
            // `is_loaded` is false only while a lookup table is loading.
            self.spec.order == Order::EventTime || (element.is_from_first_input && !self.is_loaded)
        };
        if must_wait {
            self.enqueue(
                slot,
                element.value,
                element.time,
                element.is_from_first_input,
            );
            return Ok(());
        }
        // `deliver` calls the keyed function, which may take `spare_key` instead of cloning the
        // key.
        self.deliver(
            slot,
            spare_key,
            element.value,
            element.time,
            element.is_retraction,
        )
    }
}
