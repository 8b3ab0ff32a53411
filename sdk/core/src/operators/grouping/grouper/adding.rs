//! Takes a grouper's elements and partials in, or turns them away as too late.

use std::sync::Mutex;

use super::Grouper;
use crate::codec;
use crate::element::{Data, Key};
use crate::error::{Error, ErrorKind, Result};
use crate::graph::operator::DroppedElement;
use crate::model::batch::{Batch, Cursor};
use crate::model::combine::CombineFn;
use crate::model::pane::machine::Arrival;
use crate::model::pane::{Pane, Timing};
use crate::model::window::{Interval, TooLate};
use crate::operators::grouping::Partial;
use crate::state::{LOOK_AHEAD, Lookup, Slot};
use crate::time::Timestamp;

impl<K: Key, V: Data, C: CombineFn<V>> Grouper<K, V, C> {
    pub(super) fn add_partials(&mut self, batch: Batch<Partial<K, C::Accumulator>>) -> Result<()> {
        if let Some(buffer) = &mut self.buffer {
            buffer.add_partials(batch);
            return Ok(());
        }
        let (windows, mut partials) = (&mut self.windows, Cursor::from(batch));
        while partials.values.len() > 0 {
            let keys = partials
                .values
                .as_slice()
                .iter()
                .take(LOOK_AHEAD)
                .map(|partial| &partial.0);
            match &self.slices {
                Some(slices) => slices.state.look_up_all(keys, &mut self.lookups),
                None => windows.cells.look_up_all(keys, &mut self.lookups),
            }
            let places = self
                .lookups
                .iter()
                .zip(&partials.columns.windows[partials.row()..]);
            for ((&lookup, &slice), Partial(key, partial)) in places.zip(&mut partials.values) {
                if let Some(slices) = &mut self.slices {
                    let (slot, _) = slices.state.slot(lookup, &key)?;
                    slices.add(&*windows.machine.combiner, slot, slice, partial);
                } else {
                    let slot = windows.slot(lookup, &key)?;
                    windows.add(slot, slice, Arrival::Partial(partial), slice.last())?;
                }
            }
        }
        Ok(())
    }

    /// Adds some of the elements before the next mark. A key is only ever borrowed from its batch, since moving
    /// one out costs more than looking it up.
    pub(super) fn add_elements(&mut self, input: &mut Cursor<(K, V)>) -> Result<()> {
        self.buffer
            .iter_mut()
            .for_each(|buffer| buffer.add_elements(input, self.windows.now.watermark));
        // An on-time element must not get ahead of those in the buffer.
        let (run, most) = (
            input.run(),
            if self.buffer.is_some() { 1 } else { LOOK_AHEAD },
        );
        let ahead = input.values.as_slice().iter().take(run.len().min(most));
        self.windows
            .cells
            .look_up_all(ahead.map(|(key, _)| key), &mut self.lookups);
        for (index, row) in run.take(most).enumerate() {
            let (element, lookup) = (&input.values.as_slice()[0], self.lookups[index]);
            let (time, retraction) = (input.columns.time(row), input.columns.is_retraction(row));
            let arrival = |value| {
                if retraction {
                    Arrival::Retraction(value)
                } else {
                    Arrival::Value(value)
                }
            };
            let last_window = match (input.columns.windows.get(row), &mut self.tumbling) {
                (Some(&window), _) => Some(window),
                (None, Some((_, last))) if last.contains(time) => Some(*last),
                (None, Some((grid, last))) if time != Timestamp::MAX => {
                    *last = grid.slice_of(time);
                    Some(*last)
                }
                (None, _) => {
                    self.function.assign_checked(time, &mut self.assigned)?;
                    for index in 1..self.assigned.len() {
                        let window = self.assigned[index - 1];
                        if let Some(slot) = self.admit(element, lookup, window, time, retraction)? {
                            self.windows
                                .add(slot, window, arrival(element.1.clone()), time)?;
                        }
                    }
                    self.assigned.last().copied()
                }
            };
            let place = match last_window {
                Some(window) => self
                    .admit(element, lookup, window, time, retraction)?
                    .map(|slot| (slot, window)),
                None => None,
            };
            if let Some(((slot, window), value)) =
                place.zip(input.values.next().map(|(_, value)| value))
            {
                self.windows.add(slot, window, arrival(value), time)?;
            }
            if self.is_full() {
                break;
            }
        }
        Ok(())
    }

    /// The slot of an element's key, unless it is too late for `window`.
    #[inline(always)]
    fn admit(
        &mut self,
        element: &(K, V),
        lookup: Lookup,
        window: Interval,
        time: Timestamp,
        retraction: bool,
    ) -> Result<Option<Slot>> {
        if window.end <= self.windows.expired {
            return self
                .turn_away(element, window, time, retraction)
                .map(|()| None);
        }
        if window.end <= self.windows.now.watermark && self.counts_late {
            self.counters.late.add(1);
        }
        if self.merges && time < self.windows.expired {
            if self.policy == Some(TooLate::Fail) {
                return Err(self.too_late_error(
                    "an element",
                    time,
                    "may belong to a session that has expired",
                ));
            }
            self.counters.stragglers.add(1);
        }
        self.windows.slot(lookup, &element.0).map(Some)
    }

    #[cold]
    fn turn_away(
        &mut self,
        element: &(K, V),
        window: Interval,
        time: Timestamp,
        retraction: bool,
    ) -> Result<()> {
        self.counters.late.add(1);
        if let Some(Ok(mut missed)) = self.counters.dropped_elements.get().map(Mutex::lock) {
            missed.push(DroppedElement {
                step: self.step,
                window,
                time,
                encoded: codec::encode(element)?,
            });
        }
        match self.policy {
            Some(TooLate::Drop) if !retraction => self.counters.dropped.add(1),
            Some(_) => {
                let fault = format!("is too late for the window {window}");
                return Err(match retraction {
                    false => self.too_late_error("an element", time, &fault),
                    true => self.too_late_error("a retraction, which is never dropped,", time, &fault).help(
                        "raise `allowed_lateness`, use the global window, or keep it with `with_too_late`",
                    ),
                });
            }
            None => {
                let value = element.clone();
                self.too_late.values.push(Pane {
                    value,
                    window,
                    time,
                    timing: Timing::Late,
                    index: 0,
                    last: false,
                    retraction,
                });
                self.too_late.columns.times.push(time);
            }
        }
        Ok(())
    }

    #[cold]
    fn too_late_error(&self, what: &str, time: Timestamp, fault: &str) -> Error {
        let watermark = self.windows.now.watermark;
        Error::new(
            ErrorKind::TooLate,
            format_args!("{what} at {time} {fault}: the watermark is {watermark}"),
        )
        .help(TooLate::WAYS_OUT)
    }
}
