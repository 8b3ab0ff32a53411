//! The context that the closures of a stateful step receive.

use std::borrow::Cow;

use super::row::{RowKey, RowValue};
use crate::error::BoxError;
use crate::model::window::Interval;
use crate::operators::keyed::{Call, TimeDomain};
use crate::state::Rows;
use crate::time::Timestamp;

/// The context of one call to a stateful closure, for one key and window. It gives access to times,
/// timers, [bags](super::Bag) (list state), [maps](super::StateMap) (map state) and the output.
pub struct StateContext<'a, 'b, K, O> {
    /// The key, window, times, timers and output of the current call.
    pub(super) call: &'a mut Call<'b, K, O>,
    /// The entries of all bags and maps.
    pub(super) rows: &'a mut Rows<RowKey, RowValue>,
    /// Whether the closure has called [`clear`](Self::clear).
    pub(super) is_cleared: bool,
}

impl<K, O> StateContext<'_, '_, K, O> {
    /// Returns the current key.
    pub fn key(&self) -> &K {
        self.call.key
    }

    /// Returns the current window.
    pub fn window(&self) -> Interval {
        self.call.window
    }

    /// Returns the event time of this call: the time of the element, the timer or the expiry.
    pub fn time(&self) -> Timestamp {
        self.call.invocation.time
    }

    /// Returns the watermark that fires event-time timers. The watermark that a given element sees
    /// depends on timing, and can differ between runs.
    pub fn watermark(&self) -> Timestamp {
        self.call.watermark
    }

    /// Returns the current processing time. This is the wall clock, unless the source records its
    /// own processing time.
    pub fn clock(&self) -> Timestamp {
        self.call.clock
    }

    /// Returns whether the state is about to expire, as when its window or the input ends. If so,
    /// the remaining timers fire early, and no new timers can be set.
    pub fn is_closing(&self) -> bool {
        self.call.invocation.is_closing
    }

    /// Emits a value with this call's [event time](Self::time).
    pub fn emit(&mut self, value: O) {
        self.call.emit(value);
    }

    /// Emits a value with the given event time.
    ///
    /// Fails if the step's output watermark has already passed `time`. Use [`hold`](Self::hold) to
    /// keep the watermark back.
    pub fn emit_at(&mut self, value: O, time: Timestamp) -> Result<(), BoxError> {
        self.call.check_time(time)?;
        // `false` means that the value is not a retraction.
        self.call.emit_with_sign(value, time, false);
        Ok(())
    }

    /// Sets an event-time timer that fires when the watermark reaches `time`. It replaces any timer
    /// with the same name.
    ///
    /// The timer's output is on time for later steps.
    pub fn set_timer(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        time: Timestamp,
    ) -> Result<(), BoxError> {
        Ok(self.call.set_timer(name, TimeDomain::Event, time)?)
    }

    /// Sets a processing-time timer that fires when [processing time](Self::clock) reaches `time`.
    /// It replaces any timer with the same name. With a bounded input, the timer fires when the
    /// input ends.
    ///
    /// When the timer fires, its call has the event time of the call that set the timer. The output
    /// watermark is held at that event time until the timer fires. A timer that keeps setting
    /// itself again would thus hold the watermark forever. So a timer that is set from a timer's
    /// call takes the current watermark as its event time, if the watermark is later.
    pub fn set_clock_timer(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        time: Timestamp,
    ) -> Result<(), BoxError> {
        Ok(self.call.set_timer(name, TimeDomain::Clock, time)?)
    }

    /// Sets the output timestamp of an existing timer, like Beam's `withOutputTimestamp`.
    ///
    /// The timer's call gets `time` as its event time. The output watermark is held at `time` until
    /// the timer fires or is set again. Use a hold to emit buffered elements with their original
    /// event times, without making them late.
    pub fn hold(&mut self, timer: &str, time: Timestamp) -> Result<(), BoxError> {
        Ok(self.call.hold(timer, time)?)
    }

    /// Returns the time for which the named timer is set.
    pub fn timer(&self, name: &str) -> Option<Timestamp> {
        self.call.timer(name)
    }

    /// Cancels the named timer, even if it is already due.
    pub fn clear_timer(&mut self, name: &str) {
        self.call.clear_timer(name);
    }

    /// Clears the state of the current key and window. Bags and maps are emptied immediately, and
    /// the state value is removed when this call returns. Timers are not affected.
    ///
    /// A key that has no state value, bags, maps or timers takes no memory.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.is_cleared = true;
    }
}
