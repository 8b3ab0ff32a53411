//! What a logic can do during one call: emit, and set timers.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub(super) use super::TimeDomain;
use crate::error::{Error, Result};
use crate::graph::operator::Counter;
use crate::model::batch::Batch;
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The most timers that one key and window may have.
pub const MAX_TIMERS: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Timer {
    pub(super) name: Cow<'static, str>,
    pub(super) domain: TimeDomain,
    pub(super) time: Timestamp,
    /// The event time of its call, beyond which the output watermark does not move until it has fired.
    pub(super) hold: Timestamp,
}

/// The part of a call that its continuation shares.
#[derive(Clone, Copy)]
pub(crate) struct Invocation {
    /// The event time of the element or timer, and of what is emitted.
    pub(crate) time: Timestamp,
    pub(crate) is_retraction: bool,
    /// Whether the state is about to expire, so that no timer can be set.
    pub(crate) is_closing: bool,
    /// The timer that is firing.
    pub(super) firing: Option<(TimeDomain, Timestamp)>,
}

pub(crate) struct Call<'a, K, O> {
    pub(crate) key: &'a K,
    pub(crate) window: Interval,
    pub(crate) invocation: Invocation,
    /// The watermark that event-time timers go by.
    pub(crate) watermark: Timestamp,
    pub(crate) clock: Timestamp,
    /// The watermark that later steps have seen.
    pub(super) announced: Timestamp,
    pub(super) timers: &'a mut Vec<Timer>,
    pub(super) sequence: &'a mut u64,
    pub(super) output: &'a mut Batch<O>,
    pub(super) batch_size: usize,
    /// Counts the timers that the user's code sets in vain, while its state is closing.
    pub(super) discarded_timers: Option<&'a Counter>,
}

impl<K, O> Call<'_, K, O> {
    #[inline]
    pub(crate) fn emit(&mut self, value: O) {
        self.emit_signed(value, self.invocation.time, false);
    }

    #[inline]
    pub(crate) fn emit_signed(&mut self, value: O, time: Timestamp, is_retraction: bool) {
        let Batch { values, columns } = &mut *self.output;
        if is_retraction || !columns.retractions.is_empty() {
            columns.retractions.resize(values.len(), false);
            columns.retractions.push(is_retraction);
        }
        if self.window != Interval::GLOBAL || !columns.windows.is_empty() {
            columns.windows.resize(values.len(), Interval::GLOBAL);
            columns.windows.push(self.window);
        }
        columns.times.push(time);
        values.push(value);
    }

    /// Fails for a time that later steps have been told is past, unless the call's own time is too.
    pub(crate) fn check_time(&self, time: Timestamp) -> Result<()> {
        if time >= self.announced.min(self.invocation.time) {
            return Ok(());
        }
        let cause = format!(
            "it would emit at {time}, behind its output watermark of {}",
            self.announced
        );
        Err(Error::failed(cause)
            .help("hold the watermark from when the element arrives, with a timer and `hold`"))
    }

    /// Whether a call that has more to emit should return, and be resumed.
    pub(crate) fn is_full(&self) -> bool {
        self.output.values.len() >= self.batch_size
    }

    /// A number above all that this key and window have been given.
    pub(crate) fn next_number(&mut self) -> u64 {
        *self.sequence += 1;
        *self.sequence
    }

    pub(crate) fn timer(&self, name: &str) -> Option<Timestamp> {
        self.timers
            .iter()
            .find(|timer| timer.name == name)
            .map(|timer| timer.time)
    }

    pub(crate) fn clear_timer(&mut self, name: &str) {
        self.timers.retain(|timer| timer.name != name);
    }

    /// Sets or moves a timer. Its call has the event time at which it fires, or for the clock that of this call.
    pub(crate) fn set_timer(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        domain: TimeDomain,
        time: Timestamp,
    ) -> Result<()> {
        // A timer that is left must still fire, so it stays as it is.
        if self.invocation.is_closing {
            if let Some(discarded) = self.discarded_timers {
                discarded.add(1);
            }
            return Ok(());
        }
        let name = name.into();
        self.clear_timer(&name);
        if self
            .invocation
            .firing
            .is_some_and(|(firing, at)| firing == domain && time <= at)
        {
            let cause = format!(
                "the timer `{name}` is set for {time} by a timer that is no earlier, which could go on for ever"
            );
            return Err(Error::failed(cause).help("set it for a later time"));
        } else if self.timers.len() == MAX_TIMERS {
            return Err(Error::failed(format_args!(
                "one key has more than the limit of {MAX_TIMERS} timers"
            ))
            .help("keep the times in a `StateMap`, with one timer for the earliest"));
        }
        let hold = match (domain, self.invocation.firing) {
            (TimeDomain::Event, _) => time.min(self.window.last()),
            (TimeDomain::Clock, Some(_)) => self.watermark.min(self.window.last()),
            (TimeDomain::Clock, None) => Timestamp::MIN,
        };
        self.timers.push(Timer {
            name,
            domain,
            time,
            hold: hold.max(self.invocation.time),
        });
        Ok(())
    }

    /// Gives a timer's call this event time.
    pub(crate) fn hold(&mut self, name: &str, time: Timestamp) -> Result<()> {
        self.check_time(time)?;
        self.timers
            .iter_mut()
            .filter(|timer| timer.name == name)
            .for_each(|timer| timer.hold = time);
        Ok(())
    }
}
