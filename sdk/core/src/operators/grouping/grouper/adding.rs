//! Adds elements and partial aggregates to a grouper's windows, and detects the elements that are
//! too late.
//!
//! The *grouper* is the operator that groups by key and window after the shuffle. A *partial
//! aggregate* is an accumulator of values that were combined before the shuffle. An element is *too
//! late* if its window has expired. A *slot* is a key's index in the state table.
//!
//! On-time input may first go to the *buffer*, which holds it ungrouped until its window ends, or
//! to *slices*, which are stretches of event time whose accumulators overlapping windows share.
//!
//! `self.windows` holds the state table and evaluates the triggers. Its field `expired` is the time
//! up to which windows have expired. A `Lookup` is the result of searching for a key ahead of its
//! use, and `LOOK_AHEAD` is the number of keys that are searched for together.

use std::borrow::Cow;

use super::Grouper;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::model::batch::{Batch, Cursor};
use crate::model::combine::CombineFn;
use crate::model::pane::machine::PaneInput;
use crate::model::pane::window_state::WindowState;
use crate::model::window::{Interval, TooLate};
use crate::operators::grouping::Partial;
use crate::operators::too_late::{TooLateElement, lateness_error};
use crate::state::{LOOK_AHEAD, Lookup, Slot};
use crate::time::Timestamp;

impl<K: Key, V: Data, C: CombineFn<V>> Grouper<K, V, C> {
    /// Adds a batch of partial aggregates to the buffer, the slices or the windows, whichever is in
    /// use.
    pub(super) fn add_partials(&mut self, batch: Batch<Partial<K, C::Accumulator>>) -> Result<()> {
        if let Some(buffer) = &mut self.buffer {
            buffer.add_partials(batch);
            return Ok(());
        }
        let windows = &mut self.windows;
        let mut partials = Cursor::from(batch);
        while partials.values.len() > 0 {
            // Keys are looked up several at a time, so that their cache misses overlap. The second
            // argument reads the part of a window's state that is worth prefetching, and slices
            // have none.
            let keys = partials
                .values
                .as_slice()
                .iter()
                .take(LOOK_AHEAD)
                .map(|Partial(key, _)| key);
            match &self.slices {
                Some(slices) => slices.state.look_up_all(keys, |_| 0, &mut self.lookups),
                None => windows.window_states.look_up_all(
                    keys,
                    WindowState::prefetch,
                    &mut self.lookups,
                ),
            }
            // For a partial aggregate, the `windows` column holds its slice. Without overlapping
            // windows, the slice is the window.
            let targets = self
                .lookups
                .iter()
                .zip(&partials.columns.windows[partials.row()..]);
            for ((&lookup, &slice), Partial(key, partial)) in targets.zip(&mut partials.values) {
                if let Some(slices) = &mut self.slices {
                    let (slot, _) = slices.state.slot(lookup, &key)?;
                    slices.add(&*windows.machine.combiner, slot, slice, partial);
                } else {
                    let slot = windows.slot(lookup, &key)?;
                    windows.add(slot, slice, PaneInput::Partial(partial), slice.last())?;
                }
            }
        }
        Ok(())
    }

    /// Adds some of the elements before the next control message, such as a watermark. Keys are
    /// only borrowed from the batch, because moving a key out costs more than looking it up.
    pub(super) fn add_elements(&mut self, input: &mut Cursor<(K, V)>) -> Result<()> {
        if let Some(buffer) = &mut self.buffer {
            buffer.add_elements(input, self.windows.now.watermark);
        }
        // `run` is the range of the batch's rows before the next control message.
        let run = input.run();
        // The buffer stops at the first element that is not on time, and only that one element is
        // added here. The next element may be on time. It must then go to the buffer, so that it
        // does not overtake the buffered elements.
        let max_elements = if self.buffer.is_some() { 1 } else { LOOK_AHEAD };
        let upcoming = input
            .values
            .as_slice()
            .iter()
            .take(run.len().min(max_elements));
        self.windows.window_states.look_up_all(
            upcoming.map(|(key, _)| key),
            WindowState::prefetch,
            &mut self.lookups,
        );
        for (index, row) in run.take(max_elements).enumerate() {
            let element = &input.values.as_slice()[0];
            let lookup = self.lookups[index];
            let time = input.columns.time(row);
            let is_retraction = input.columns.is_retraction(row);
            let arrival = |value| {
                if is_retraction {
                    PaneInput::Retraction(value)
                } else {
                    PaneInput::Value(value)
                }
            };
            // The value is cloned into each of its windows but the last, and then moved into the
            // last. An earlier step may have assigned the window already. Otherwise `tumbling`, if
            // set, finds it without a call to the window function.
            let last_window = match (input.columns.windows.get(row), &mut self.tumbling) {
                (Some(&window), _) => Some(window),
                (None, Some(tumbling)) if tumbling.last_window.contains(time) => {
                    Some(tumbling.last_window)
                }
                (None, Some(tumbling)) if time != Timestamp::MAX => {
                    tumbling.last_window = tumbling.grid.slice_of(time);
                    Some(tumbling.last_window)
                }
                (None, _) => {
                    self.window_fn.assign_checked(time, &mut self.assigned)?;
                    for index in 1..self.assigned.len() {
                        let window = self.assigned[index - 1];
                        if let Some(slot) =
                            self.admit(element, lookup, window, time, is_retraction)?
                        {
                            self.windows
                                .add(slot, window, arrival(element.1.clone()), time)?;
                        }
                    }
                    self.assigned.last().copied()
                }
            };
            let slot = match last_window {
                Some(window) => self.admit(element, lookup, window, time, is_retraction)?,
                None => None,
            };
            // The element is consumed even if it was too late or has no window.
            let consumed = input.values.next().map(|(_, value)| value);
            if let Some(window) = last_window
                && let Some(slot) = slot
                && let Some(value) = consumed
            {
                self.windows.add(slot, window, arrival(value), time)?;
            }
            // The output has reached the batch size, and must be emitted first.
            if self.is_full() {
                break;
            }
        }
        Ok(())
    }

    /// Returns the slot of an element's key, and counts the element if it is late. If the element
    /// is too late for `window`, applies the too-late policy and returns `None`. That policy drops
    /// the element, fails the job, or sends the element to a separate output.
    #[inline(always)]
    fn admit(
        &mut self,
        element: &(K, V),
        lookup: Lookup,
        window: Interval,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<Option<Slot>> {
        if window.end <= self.windows.expired {
            self.handle_too_late(element, window, time, is_retraction)?;
            return Ok(None);
        }
        // `counts_late` is false if an earlier grouping has already counted the late elements.
        if window.end <= self.windows.now.watermark && self.counts_late {
            self.counters.late.add(1);
        }
        // If windows merge, the element's own window is open, but it might have merged with a
        // session that has expired. Unless the too-late policy is to fail the job, the element is
        // kept, and the `stragglers` counter counts it.
        if self.merges && time < self.windows.expired {
            if self.policy == Some(TooLate::Fail) {
                let problem = "may belong to a session that has expired";
                return Err(lateness_error(
                    "an element",
                    time,
                    problem,
                    self.windows.now.watermark,
                ));
            }
            self.counters.stragglers.add(1);
        }
        self.windows.slot(lookup, &element.0).map(Some)
    }

    /// Applies the too-late policy to an element whose window has expired.
    #[cold]
    fn handle_too_late(
        &mut self,
        element: &(K, V),
        window: Interval,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        let element = TooLateElement {
            element: Cow::Borrowed(element),
            window,
            time,
            is_retraction,
        };
        self.too_late
            .handle(element, self.policy, self.windows.now.watermark)
    }
}
