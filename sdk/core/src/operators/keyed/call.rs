//! The operations available to a keyed function during one call: emitting elements and setting
//! timers.
//!
//! A *keyed function* is the code of a stateful transform, which is called for one key and window
//! at a time. A timer's *hold* is its output timestamp, as in Beam. A *retraction* is a flagged
//! copy of an earlier element. `TimeDomain::Clock` is processing time.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub(super) use super::TimeDomain;
use crate::error::{Error, Result};
use crate::graph::operator::Counter;
use crate::model::batch::Batch;
use crate::model::window::Interval;
use crate::time::Timestamp;

/// The maximum number of timers that one key and window may have.
pub const MAX_TIMERS: usize = 1000;

/// A named timer of one key and window. Checkpoints store it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Timer {
    pub(super) name: Cow<'static, str>,
    pub(super) domain: TimeDomain,
    /// The time at which the timer fires, in its time domain.
    pub(super) time: Timestamp,
    /// The timer's output timestamp, which is the event time of the call that it causes. The output
    /// watermark is held at this time until the timer has fired.
    pub(super) hold: Timestamp,
}

/// The timers of one key and window, in the order in which they were set. One fits inline.
pub(super) type TimerList = SmallVec<[Timer; 1]>;

/// The time domain and time of the timer that caused a call.
#[derive(Clone, Copy)]
pub(super) struct FiringTimer {
    pub(super) domain: TimeDomain,
    pub(super) time: Timestamp,
}

/// The cause of a call. It stays the same when an unfinished call is resumed.
#[derive(Clone, Copy)]
pub(crate) struct Invocation {
    /// The event time of the element or timer, which is also the default time of emitted elements.
    pub(crate) time: Timestamp,
    /// Whether the element is a retraction.
    pub(crate) is_retraction: bool,
    /// Whether the state is about to expire, so that no timer can be set.
    pub(crate) is_closing: bool,
    /// The timer that is firing, if the call is for a timer.
    pub(super) firing: Option<FiringTimer>,
}

/// The context of one call to a keyed function with key type `K` and output type `O`.
pub(crate) struct Call<'a, K, O> {
    pub(crate) key: &'a K,
    /// The copy of the key that came with the element, until [`Self::owned_key`] takes it.
    pub(super) spare_key: Option<K>,
    pub(crate) window: Interval,
    pub(crate) invocation: Invocation,
    /// The watermark against which event-time timers are compared, to decide whether they fire.
    pub(crate) watermark: Timestamp,
    /// The processing time.
    pub(crate) clock: Timestamp,
    /// The last watermark that the operator has emitted.
    pub(super) output_watermark: Timestamp,
    pub(super) timers: &'a mut TimerList,
    /// The last number that `next_number` returned for this key and window, or that ordered one of
    /// its waiting elements.
    pub(super) sequence: &'a mut u64,
    /// The batch that collects the emitted elements, which move to the next operator as a unit.
    pub(super) output: &'a mut Batch<O>,
    /// The number of elements at which `output` is full.
    pub(super) batch_size: usize,
    /// The counter of discarded timers. A timer is discarded if user code sets it while the key's
    /// state is expiring.
    pub(super) discarded_timers: Option<&'a Counter>,
}

impl<K, O> Call<'_, K, O> {
    /// Returns a copy of the key. In a call for an element, the first copy is usually `spare_key`,
    /// and needs no clone.
    #[inline]
    pub(crate) fn owned_key(&mut self) -> K
    where
        K: Clone,
    {
        self.spare_key.take().unwrap_or_else(|| self.key.clone())
    }

    /// Emits an element at the call's event time.
    #[inline]
    pub(crate) fn emit(&mut self, value: O) {
        self.emit_with_sign(value, self.invocation.time, false);
    }

    /// Emits an element or a retraction at the event time `time`.
    #[inline]
    pub(crate) fn emit_with_sign(&mut self, value: O, time: Timestamp, is_retraction: bool) {
        let Batch { values, columns } = &mut *self.output;
        // The columns hold each element's metadata. The `retractions` column stays empty until the
        // first retraction, and `windows` until the first window that is not global.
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

    /// Fails if `time` is earlier than both the output watermark and the call's own event time.
    pub(crate) fn check_time(&self, time: Timestamp) -> Result<()> {
        if time >= self.output_watermark.min(self.invocation.time) {
            return Ok(());
        }
        let cause = format!(
            "it would emit at {time}, behind its output watermark of {}",
            self.output_watermark
        );
        Err(Error::failed(cause)
            .help("hold the watermark from when the element arrives, with a timer and `hold`"))
    }

    /// Returns whether the output batch has reached the batch size. A call with more to emit should
    /// then return, and will be resumed.
    pub(crate) fn is_full(&self) -> bool {
        self.output.values.len() >= self.batch_size
    }

    /// Returns a sequence number that is greater than all earlier ones for this key and window.
    pub(crate) fn next_number(&mut self) -> u64 {
        *self.sequence += 1;
        *self.sequence
    }

    /// Returns the time of the timer with this name, if it is set.
    pub(crate) fn timer(&self, name: &str) -> Option<Timestamp> {
        self.timers
            .iter()
            .find(|timer| timer.name == name)
            .map(|timer| timer.time)
    }

    /// Cancels the timer with this name.
    #[inline]
    pub(crate) fn clear_timer(&mut self, name: &str) {
        if let Some(position) = self.timers.iter().position(|timer| timer.name == name) {
            self.timers.remove(position);
        }
    }

    /// Sets or moves a timer. An event-time timer's output timestamp is the time at which it fires.
    /// A processing-time timer's output timestamp is the watermark if this call is for a timer, and
    /// this call's event time otherwise. The firing time or the watermark is capped at the window's
    /// last instant, and the result is never earlier than this call's event time.
    #[inline]
    pub(crate) fn set_timer(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        domain: TimeDomain,
        time: Timestamp,
    ) -> Result<()> {
        // While state expires, the remaining timers must still fire, so they are left unchanged.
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
            .is_some_and(|firing| firing.domain == domain && time <= firing.time)
        {
            let cause = format!(
                "the timer `{name}` is set for {time} by a timer that is no earlier, which could go on for ever"
            );
            return Err(Error::failed(cause).help("set it for a later time"));
        }
        if self.timers.len() == MAX_TIMERS {
            return Err(Error::failed(format_args!(
                "one key has more than the limit of {MAX_TIMERS} timers"
            ))
            .help("keep the times in a `StateMap`, with one timer for the earliest"));
        }
        let hold = match (domain, self.invocation.firing) {
            (TimeDomain::Event, _) => time.min(self.window.last()),
            (TimeDomain::Clock, Some(_)) => self.watermark.min(self.window.last()),
            // The `max` below raises this time to the call's event time.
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

    /// Sets the output timestamp of the timer with this name, which holds the watermark at `time`.
    pub(crate) fn hold(&mut self, name: &str, time: Timestamp) -> Result<()> {
        self.check_time(time)?;
        for timer in self.timers.iter_mut() {
            if timer.name == name {
                timer.hold = time;
            }
        }
        Ok(())
    }
}
