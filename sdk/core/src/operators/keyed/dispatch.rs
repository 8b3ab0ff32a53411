//! Calls the keyed function, and decides the order of an entry's elements, timers and expiry.
//!
//! An *entry* is the state of one key and window. Its *queue* holds the elements that wait for the
//! watermark, or for a lookup table to load. To *visit* an entry is to make the call that is due
//! for it. A *cold* entry has been evicted to disk, and is *thawed* when it is loaded again.
//!
//! The *keyed function* is the code of a stateful transform. A *slot* is an entry's index in the
//! state table. An entry's *head* has its small state and timers, and its *rows* are the state that
//! may be large. A `ColdKeyInfo` has the times at which an entry, cold or not, is next due, and its
//! watermark hold.
//!
//! `clock` means processing time. The *horizon* is the watermark minus the allowed lateness. A
//! *lookup table* is a second input that must be loaded before the first input is processed. The
//! *reorder buffer* is an optimisation that holds the elements that wait for the watermark, for all
//! keys together, instead of in the queues. It releases them in event-time order to `upcoming`, the
//! list of the next elements to process.
//!
//! `spec` holds the step's fixed properties. Its `order` says whether the function gets elements in
//! arrival order or in event-time order, `lifetime` is the time to live of an entry's state, and
//! `waits_for_lookup_side` is whether the step has a lookup table. The *schedule* holds the time of
//! each entry's next visit, and the entries' watermark holds.

use super::call::{Call, FiringTimer, Invocation, TimeDomain};
use super::operator::{ClockKind, KeyedOperator, UnfinishedCall};
use super::schedule::{EntryHead, Schedule, Visits};
use super::{CallResult, KeyedContext, KeyedFn, Order, StateTtl};
use crate::error::Result;
use crate::model::window::Interval;
use crate::state::{ColdKeyInfo, Slot};
use crate::time::Timestamp;

/// Returns the watermark at which a queued element with the event time `micros` is due, which is
/// just after that time.
#[inline]
pub(super) fn due_time_of(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros).plus(1)
}

/// The due time of the elements that wait for a lookup table. `now` reports an earlier event time
/// until the table is loaded, and at least this time afterwards.
const TABLE_LOADED: Timestamp = Timestamp::from_micros(i64::MIN + 1);

/// A visit that is cancelled or moved stays in the schedule, and is *stale*. Stale visits are
/// purged only when there are more of them than slots, and more than this number.
const MIN_STALE_VISITS: usize = 4096;

/// The index of event time in an array that is indexed by time domain.
const EVENT_TIME: usize = TimeDomain::Event as usize;

/// The times at which an entry's state expires. [`Timestamp::MAX`] means never.
struct Expiry {
    /// The end of the time to live, indexed by time domain.
    ttl: [Timestamp; 2],
    /// The event time at which the entry's window expires.
    window: Timestamp,
}

impl<L: KeyedFn> KeyedOperator<L> {
    /// Returns the current event time and processing time, against which timers are compared,
    /// indexed by time domain.
    #[inline]
    fn now(&self) -> [Timestamp; 2] {
        let mut event = if self.spec.order == Order::Arrival {
            self.watermark
        } else {
            self.horizon
        };
        if self.spec.waits_for_lookup_side {
            event = if self.is_loaded {
                event.max(TABLE_LOADED)
            } else {
                Timestamp::MIN
            };
        }
        // With a bounded input, no processing-time timer is due before the input ends.
        let clock = if self.clock_kind == ClockKind::Bounded {
            Timestamp::MIN
        } else {
            self.clock
        };
        [event, clock]
    }

    /// Returns the times up to which entries may be visited, indexed by time domain. While the
    /// reorder buffer releases elements, a visit must not overtake the next released element.
    #[inline]
    fn visit_limit(&self) -> [Timestamp; 2] {
        match self.upcoming.front() {
            Some(element) if self.reorder_buffer.is_some() => [element.time, Timestamp::MIN],
            _ => self.now(),
        }
    }

    /// Returns the times at which an entry's state expires.
    #[inline]
    fn expiry(&self, head: &EntryHead<L::State>, window: Interval) -> Expiry {
        // In every `Order` but `Arrival`, the event time that `now` returns is the horizon, which
        // already lags the watermark by the allowed lateness.
        let lateness = if self.spec.order == Order::Arrival {
            self.lateness
        } else {
            0
        };
        let mut ttl = [Timestamp::MAX; 2];
        // `last_seen` is the greatest event time of the entry's elements, and the processing time
        // of its last element.
        let has_seen_element = head.last_seen != [Timestamp::MIN; 2];
        if has_seen_element
            && let Some(StateTtl {
                domain,
                duration: lifetime,
            }) = self.spec.lifetime
        {
            let delay = if domain == TimeDomain::Event {
                lateness
            } else {
                0
            };
            ttl[domain as usize] = (head.last_seen[domain as usize] + lifetime).plus(delay);
        }
        Expiry {
            ttl,
            window: window.end.plus(lateness),
        }
    }

    /// Returns the event time of the elements that are emitted when an entry's state expires. The
    /// time is the same whether the input is bounded or unbounded.
    fn time_of_expiry(&self, head: &EntryHead<L::State>, window: Interval) -> Timestamp {
        let by_lifetime = self.spec.lifetime.map(
            |StateTtl {
                 domain,
                 duration: lifetime,
             }| match domain {
                TimeDomain::Event => head.last_seen[EVENT_TIME] + lifetime,
                // `done_until` is the event time up to which all due work has been done.
                TimeDomain::Clock => head.last_seen[EVENT_TIME].max(self.done_until),
            },
        );
        by_lifetime.map_or(window.last(), |time| time.min(window.last()))
    }

    /// Puts a thawed entry back into the schedule. Its watermark hold stayed in force while it was
    /// cold.
    #[cold]
    pub(super) fn restore_schedule(&mut self, slot: Slot, cold_info: ColdKeyInfo) {
        if let Some((_, entry)) = self.entries.get_mut(slot) {
            entry.head.scheduled.hold = cold_info.hold;
        }
        self.reschedule(slot);
    }

    /// Evicts entries if the job is over its memory budget.
    #[inline]
    pub(super) fn spill_if_needed(&mut self) -> Result<()> {
        if self.entries.needs_memory_check() {
            self.entries.spill_if_needed(&mut |slot, entry| {
                self.schedule.release(slot, entry.head.scheduled)
            })?;
        }
        Ok(())
    }

    /// Thaws some cold entries that are due. Returns false if there are none.
    #[cold]
    fn thaw_due(&mut self, [event, clock]: [Timestamp; 2]) -> Result<bool> {
        // At `Timestamp::MAX` every cold entry is thawed and expires. A lookup table never expires,
        // so its time stops at `END`, which is just before `MAX`.
        let event = if self.spec.waits_for_lookup_side {
            event.min(Timestamp::END)
        } else {
            event
        };
        let mut thawed = self.entries.thaw_due(TimeDomain::Event as usize, event)?;
        if thawed.is_empty() {
            thawed = self.entries.thaw_due(TimeDomain::Clock as usize, clock)?;
        }
        for &(slot, cold_info) in &thawed {
            self.restore_schedule(slot, cold_info);
        }
        if event == Timestamp::MAX {
            // The input has ended. `closing` lists the entries that have yet to expire.
            self.closing.extend(thawed.iter().map(|&(slot, _)| slot));
        }
        Ok(!thawed.is_empty())
    }

    /// Updates an entry's next visits and its watermark hold, or removes the entry if it is empty.
    /// This must follow any change to the entry.
    #[inline]
    pub(super) fn reschedule(&mut self, slot: Slot) {
        let now = self.now();
        let Some(((_, window), entry)) = self.entries.get(slot) else {
            return;
        };
        let head = &entry.head;
        let first = entry.queue.first().map(|(&(micros, ..), _)| micros);
        let is_empty = head.state.is_none()
            && head.timers.is_empty()
            && entry.rows.is_empty()
            && first.is_none();
        // `wanted` collects the due times and the hold that the entry needs. It starts with none.
        let mut wanted = ColdKeyInfo::default();
        if !is_empty {
            let expiry = self.expiry(head, *window);
            let [event_ttl, clock_ttl] = expiry.ttl;
            let mut event_due = event_ttl.min(expiry.window);
            if let Some(micros) = first {
                if self.spec.waits_for_lookup_side {
                    // An element that waits for a table is due as soon as the table is loaded, and
                    // holds the watermark until then.
                    event_due = event_due.min(TABLE_LOADED);
                    wanted.hold = Timestamp::from_micros(micros);
                } else {
                    event_due = event_due.min(due_time_of(micros));
                }
            }
            wanted.due = [event_due, clock_ttl];
            // The state is kept for the allowed lateness after its window or its time to live ends.
            // A watermark hold ensures that the elements emitted when the state expires are still
            // on time.
            if self.spec.emits_on_expiry && self.spec.order == Order::Arrival && self.lateness > 0 {
                wanted.hold = wanted.hold.min(self.time_of_expiry(head, *window));
            }
            for timer in &head.timers {
                wanted.due[timer.domain as usize] =
                    wanted.due[timer.domain as usize].min(timer.time);
                if timer.domain == TimeDomain::Clock || timer.hold < timer.time {
                    wanted.hold = wanted.hold.min(timer.hold);
                }
            }
        }
        if let Some((_, entry)) = self.entries.get_mut(slot) {
            self.schedule
                .reschedule(slot, &mut entry.head.scheduled, wanted, now);
        }
        if is_empty {
            self.entries.remove(slot);
        }
    }

    /// Rebuilds the schedule, after the entries have moved to different slots.
    fn rebuild_schedule(&mut self) {
        self.schedule = Schedule::default();
        for slot in self.entries.slots() {
            if let Some((_, entry)) = self.entries.get_mut(slot) {
                entry.head.scheduled = ColdKeyInfo::default();
            }
            self.reschedule(slot);
        }
    }

    /// Makes one call to the keyed function through the closure `act`, and then reschedules the
    /// entry. If `expires` is set, the entry's state is cleared when the call completes.
    #[inline]
    fn call(
        &mut self,
        slot: Slot,
        invocation: Invocation,
        expires: bool,
        act: impl FnOnce(&L, &mut KeyedContext<'_, L>) -> CallResult<L>,
    ) -> Result<()> {
        let watermark = self.now()[EVENT_TIME];
        let output_watermark = self.progress.watermark();
        // `change` returns the entry, and marks it as changed for the next checkpoint.
        let Some(((key, window), entry)) = self.entries.change(slot) else {
            return Ok(());
        };
        let EntryHead {
            state,
            timers,
            sequence,
            last_seen,
            ..
        } = &mut entry.head;
        let call = Call {
            key,
            spare_key: None,
            window: *window,
            invocation,
            watermark,
            clock: self.clock,
            output_watermark,
            timers,
            sequence,
            output: &mut self.output,
            batch_size: self.tuning.batch_size,
            discarded_timers: self
                .spec
                .has_user_timers
                .then_some(&self.counters.discarded_timers),
        };
        let mut key_context = KeyedContext {
            state,
            rows: &mut entry.rows,
            call,
        };
        if let Some(rest) = act(&self.keyed_fn, &mut key_context)? {
            // The entry's visits and its hold stay unchanged until the call completes.
            self.unfinished = Some(UnfinishedCall {
                slot,
                invocation,
                rest,
                expires,
            });
            return Ok(());
        }
        if expires {
            *state = None;
            *last_seen = [Timestamp::MIN; 2];
            entry.rows.clear();
        }
        self.reschedule(slot);
        Ok(())
    }

    /// Adds an element to an entry's queue.
    pub(super) fn enqueue(
        &mut self,
        slot: Slot,
        input: L::Input,
        time: Timestamp,
        is_from_first_input: bool,
    ) {
        if let Some((_, entry)) = self.entries.change(slot) {
            entry.head.sequence += 1;
            // The queue is ordered by event time. For equal times, the second input comes first,
            // and then arrival order decides. Checkpoints store these tuples.
            let priority = u8::from(is_from_first_input);
            entry
                .queue
                .insert((time.as_micros(), priority, entry.head.sequence), input);
        }
        self.reschedule(slot);
    }

    /// Passes an element to the keyed function. `spare_key` is a copy of the key that the function
    /// may take.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        slot: Slot,
        spare_key: Option<L::Key>,
        input: L::Input,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        if let Some((_, entry)) = self.entries.get_mut(slot) {
            entry.head.last_seen = [entry.head.last_seen[EVENT_TIME].max(time), self.clock];
        }
        let invocation = Invocation {
            time,
            is_retraction,
            is_closing: false,
            firing: None,
        };
        self.call(slot, invocation, false, |keyed_fn, key_context| {
            key_context.call.spare_key = spare_key;
            keyed_fn.element(key_context, input)
        })
    }

    /// Returns the slot of the entry that is due first in a time domain, if any entry is due.
    #[inline(always)]
    fn next_due_entry(&mut self, domain: usize) -> Option<Slot> {
        loop {
            let now = self.now()[domain];
            // Visits leave the schedule's timing wheel some at a time, and the entries of those
            // visits are prefetched into the CPU cache.
            if self.schedule.visits[domain].needs_refill(now) {
                let slots = self.schedule.visits[domain].refill(now);
                self.entries.prefetch_slots(&slots, EntryHead::prefetch);
            }
            let (time, slot) = self.schedule.visits[domain].first()?;
            if time > self.visit_limit()[domain] {
                return None;
            }
            // The visit is stale unless its time is still the entry's due time.
            let entry = self.entries.get(slot);
            if entry.is_some_and(|(_, entry)| entry.head.scheduled.due[domain] == time) {
                return Some(slot);
            }
            self.schedule.visits[domain].discard_first();
        }
    }

    /// Frees the stale visits, if they outnumber the slots.
    pub(super) fn discard_stale_visits(&mut self) {
        for (domain, visits) in self.schedule.visits.iter_mut().enumerate() {
            if visits.stale() <= self.entries.table.slots().len().max(MIN_STALE_VISITS) {
                continue;
            }
            *visits = Visits::default();
            for slot in self.entries.slots() {
                if let Some((_, entry)) = self.entries.get(slot) {
                    visits.replace(slot, Timestamp::MAX, entry.head.scheduled.due[domain]);
                }
            }
        }
    }

    /// Resumes an unfinished call, or does the next piece of work that is due. Returns false if
    /// there is none.
    #[inline]
    pub(super) fn do_next_due_work(&mut self) -> Result<bool> {
        if let Some(UnfinishedCall {
            slot,
            invocation,
            rest,
            expires,
        }) = self.unfinished.take()
        {
            self.call(slot, invocation, expires, |keyed_fn, key_context| {
                keyed_fn.resume(key_context, rest)
            })?;
            return Ok(true);
        }
        // Move the reorder buffer's next due elements to `upcoming`.
        self.release_due_elements();
        // Event-time work comes before processing-time work.
        for domain in [TimeDomain::Event, TimeDomain::Clock] {
            if let Some(slot) = self.next_due_entry(domain as usize) {
                self.visit(slot)?;
                return Ok(true);
            }
        }
        if self.reorder_buffer.is_some() && !self.upcoming.is_empty() {
            self.process_next_element()?;
            if self.unfinished.is_none() {
                self.spill_if_needed()?;
            }
            return Ok(true);
        }
        // This flag is set when the input ends, and all entries must then expire.
        if self.must_close_entries {
            self.must_close_entries = false;
            self.closing = self.entries.slots().rev().collect();
        }
        // At the end of the input, each remaining entry is visited until it has been removed.
        while let Some(&slot) = self.closing.last() {
            if self.entries.get(slot).is_some() {
                self.visit(slot)?;
                return Ok(true);
            }
            self.closing.pop();
        }
        self.spill_if_needed()?;
        let now = self.now();
        if self.entries.has_cold() && self.thaw_due(now)? {
            return Ok(true);
        }
        // When the input ended, time advanced only to the greatest event time of any element. The
        // timers up to that time have now fired, so time can advance to its end.
        if self.is_firing_last_timers {
            self.is_firing_last_timers = false;
            self.advance(Timestamp::MAX)?;
            return Ok(true);
        }
        let has_advanced = self.done_until < now[EVENT_TIME];
        self.done_until = now[EVENT_TIME];
        // Shrinking the state table moves entries to different slots.
        if has_advanced && self.entries.shrink() {
            self.rebuild_schedule();
        }
        Ok(false)
    }

    /// Makes at most one call for an entry: for its first queued element, a timer or its expiry,
    /// whichever is due first.
    fn visit(&mut self, slot: Slot) -> Result<()> {
        let [now, clock] = self.visit_limit();
        let Some(((_, window), entry)) = self.entries.get(slot) else {
            return Ok(());
        };
        let head = &entry.head;
        let window = *window;
        let expiry = self.expiry(head, window);
        let [event_ttl, clock_ttl] = expiry.ttl;
        let event_timer = head.first_timer(TimeDomain::Event);
        let clock_timer = head.first_timer(TimeDomain::Clock);
        let queue_due = entry
            .queue
            .first()
            .map(|(&(micros, ..), _)| due_time_of(micros));
        let next_timer = event_timer.map_or(Timestamp::MAX, |(_, time)| time);

        // `is_loaded` is whether the lookup table has been loaded.
        let has_waited = self.spec.waits_for_lookup_side && self.is_loaded;
        // The first queued element goes first if its lookup table is loaded, or if it is due no
        // later than the next timer and the end of the time to live.
        if queue_due.is_some_and(|queue_due| {
            has_waited || queue_due.min(expiry.window) <= now.min(next_timer).min(event_ttl)
        }) {
            let first = self
                .entries
                .get_mut(slot)
                .and_then(|(_, entry)| entry.queue.pop_first());
            if let Some(((micros, ..), input)) = first {
                self.deliver(slot, None, input, Timestamp::from_micros(micros), false)?;
            }
            return Ok(());
        }

        // A lookup table never expires, even after the stream that reads it ends, because the table
        // may still receive retractions.
        if self.spec.waits_for_lookup_side {
            self.reschedule(slot);
            return Ok(());
        }
        // At the end of the input, an entry starts to expire only once its queue is empty. Until
        // then, its timers fire in event-time order between the queued elements, as they would in a
        // stream.
        let is_ending = now == Timestamp::MAX && queue_due.is_none();
        let ends_at = if queue_due.is_none() {
            event_ttl.min(expiry.window)
        } else {
            event_ttl
        };
        let is_expiring =
            is_ending || (ends_at <= now && ends_at < next_timer) || clock_ttl <= clock;
        // Before state expires, all its remaining timers fire, whether or not they are due.
        let is_due = |timer: Option<(usize, Timestamp)>, now| {
            timer.filter(|&(_, time)| time <= now || is_expiring)
        };
        if let Some((position, _)) = is_due(event_timer, now).or(is_due(clock_timer, clock)) {
            let Some(timer) = self
                .entries
                .get_mut(slot)
                .map(|(_, entry)| entry.head.timers.remove(position))
            else {
                return Ok(());
            };
            let invocation = Invocation {
                time: timer.hold,
                is_retraction: false,
                is_closing: is_expiring,
                firing: Some(FiringTimer {
                    domain: timer.domain,
                    time: timer.time,
                }),
            };
            self.call(slot, invocation, false, |keyed_fn, key_context| {
                keyed_fn.timer(key_context, &timer.name)
            })
        } else if is_expiring {
            let time = self.time_of_expiry(head, window);
            let invocation = Invocation {
                time,
                is_retraction: false,
                is_closing: true,
                firing: None,
            };
            self.call(slot, invocation, true, |keyed_fn, key_context| {
                keyed_fn.expire(key_context)
            })
        } else {
            self.reschedule(slot);
            Ok(())
        }
    }
}
