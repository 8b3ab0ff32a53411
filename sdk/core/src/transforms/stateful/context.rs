//! What a stateful closure is lent.

use std::borrow::Cow;

use super::collections::Path;
use crate::checkpoint::Encoded;
use crate::error::BoxError;
use crate::model::window::Interval;
use crate::operators::keyed::{Call, TimeDomain};
use crate::state::Rows;
use crate::time::Timestamp;

/// One call for one key and window: its time, its timers, its [bags](super::Bag) and [maps](super::StateMap), and
/// the output.
pub struct StateContext<'a, 'b, K, O> {
    pub(super) call: &'a mut Call<'b, K, O>,
    pub(super) rows: &'a mut Rows<Path, Encoded>,
    pub(super) is_cleared: bool,
}

impl<K, O> StateContext<'_, '_, K, O> {
    /// The key.
    pub fn key(&self) -> &K {
        self.call.key
    }

    /// The window.
    pub fn window(&self) -> Interval {
        self.call.window
    }

    /// The event time of the element, the timer or the expiry.
    pub fn time(&self) -> Timestamp {
        self.call.invocation.time
    }

    /// The watermark that event-time timers go by. What it is at a given element depends on timing.
    pub fn watermark(&self) -> Timestamp {
        self.call.watermark
    }

    /// The processing time: the machine's, unless the source records its own.
    pub fn clock(&self) -> Timestamp {
        self.call.clock
    }

    /// Whether the state is about to expire, so that timers fire before their time and no more can be set.
    pub fn is_closing(&self) -> bool {
        self.call.invocation.is_closing
    }

    /// Outputs a value at this call's [time](Self::time).
    pub fn emit(&mut self, value: O) {
        self.call.emit(value);
    }

    /// Outputs a value at another event time. It fails if the watermark has been let past that: see [`hold`](Self::hold).
    pub fn emit_at(&mut self, value: O, time: Timestamp) -> Result<(), BoxError> {
        self.call.check_time(time)?;
        self.call.emit_signed(value, time, false);
        Ok(())
    }

    /// Sets or moves a timer, to fire when the watermark reaches `time`. What it emits is on time for later steps.
    pub fn set_timer(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        time: Timestamp,
    ) -> Result<(), BoxError> {
        Ok(self.call.set_timer(name, TimeDomain::Event, time)?)
    }

    /// Sets or moves a timer, to fire when the [clock](Self::clock) reaches `time`. In a batch it fires at the end.
    ///
    /// Its call has the event time of this one, and the watermark is held there until then. If a timer sets it, that
    /// is the watermark if later, so that a timer which repeats does not hold event time still.
    pub fn set_clock_timer(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        time: Timestamp,
    ) -> Result<(), BoxError> {
        Ok(self.call.set_timer(name, TimeDomain::Clock, time)?)
    }

    /// Gives the call of a timer that is set this event time, and holds the watermark there until it has fired or is
    /// set again. So elements that are buffered can be emitted at their own times, and still be on time.
    pub fn hold(&mut self, timer: &str, time: Timestamp) -> Result<(), BoxError> {
        Ok(self.call.hold(timer, time)?)
    }

    /// The time for which a timer is set.
    pub fn timer(&self, name: &str) -> Option<Timestamp> {
        self.call.timer(name)
    }

    /// Cancels a timer, even one that is due already.
    pub fn clear_timer(&mut self, name: &str) {
        self.call.clear_timer(name);
    }

    /// Empties the bags and maps now, and forgets the state when this call returns. Timers stay. A key without any
    /// of these takes no memory.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.is_cleared = true;
    }
}
