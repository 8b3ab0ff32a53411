//! The calls to a logic, and the order in which a key's elements, timers and expiry come.

use super::call::{Call, Invocation, TimeDomain};
use super::operator::{Clock, Keyed, Unfinished};
use super::schedule::{Head, Schedule};
use super::{Cell, KeyedFn, Order, Outcome, StateTtl};
use crate::error::Result;
use crate::model::window::Interval;
use crate::state::{Slot, Ticket};
use crate::time::Timestamp;

/// The event time at which an element of a queue is due: once the watermark is beyond it.
fn release_of(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros).plus(1)
}

/// The least event time once a table has been loaded.
const LOADED: Timestamp = Timestamp::from_micros(i64::MIN + 1);

impl<L: KeyedFn> Keyed<L> {
    /// The time that event-time timers go by, and the clock if timers go by that.
    fn now(&self) -> [Timestamp; 2] {
        let event = if self.spec.order == Order::Arrival {
            self.watermark
        } else {
            self.horizon
        };
        [
            match (self.spec.waits_for_table, self.is_loaded) {
                (false, _) => event,
                (true, false) => Timestamp::MIN,
                (true, true) => event.max(LOADED),
            },
            if self.clock_kind == Clock::Stopped {
                Timestamp::MIN
            } else {
                self.clock
            },
        ]
    }

    /// By domain: when a key's state has outlived its lifetime. Then, when its window expires.
    fn expiries(&self, head: &Head<L::State>, window: Interval) -> ([Timestamp; 2], Timestamp) {
        let (slack, mut lifetimes) = (
            if self.spec.order == Order::Arrival {
                self.lateness
            } else {
                0
            },
            [Timestamp::MAX; 2],
        );
        if let Some(StateTtl(domain, lifetime)) = self
            .spec
            .lifetime
            .filter(|_| head.last_seen != [Timestamp::MIN; 2])
        {
            lifetimes[domain as usize] =
                (head.last_seen[domain as usize] + lifetime).plus(if domain == TimeDomain::Event {
                    slack
                } else {
                    0
                });
        }
        (lifetimes, window.end.plus(slack))
    }

    /// The event time of what is emitted as a state expires. It is the same in a batch and a stream.
    fn time_of_expiry(&self, head: &Head<L::State>, window: Interval) -> Timestamp {
        let by_lifetime = self
            .spec
            .lifetime
            .map(|StateTtl(domain, lifetime)| match domain {
                TimeDomain::Event => head.last_seen[0] + lifetime,
                TimeDomain::Clock => head.last_seen[0].max(self.done_until),
            });
        by_lifetime.map_or(window.last(), |time| time.min(window.last()))
    }

    /// Takes an entry that was cold back into the schedule, where its hold has stayed.
    #[cold]
    pub(super) fn revive(&mut self, slot: Slot, ticket: Ticket) {
        self.entries
            .get_mut(slot)
            .into_iter()
            .for_each(|(_, entry)| entry.head.booked.hold = ticket.hold);
        self.book(slot);
    }

    /// Evicts entries if the job is over its budget.
    #[inline]
    pub(super) fn spill_if_needed(&mut self) -> Result<()> {
        if self.entries.is_unchecked() {
            self.entries
                .spill_if_needed(|slot, entry| self.schedule.release(slot, entry.head.booked))?;
        }
        Ok(())
    }

    /// Thaws some entries that are due. Returns false if there are none.
    #[cold]
    fn thaw_due(&mut self, [event, clock]: [Timestamp; 2]) -> Result<bool> {
        let event = if self.spec.waits_for_table {
            event.min(Timestamp::END)
        } else {
            event
        };
        let mut thawed = self.entries.thaw_due(0, event)?;
        if thawed.is_empty() {
            thawed = self.entries.thaw_due(1, clock)?;
        }
        thawed
            .iter()
            .for_each(|&(slot, ticket)| self.revive(slot, ticket));
        self.closing.extend(
            thawed
                .iter()
                .map(|&(slot, _)| slot)
                .filter(|_| event == Timestamp::MAX),
        );
        Ok(!thawed.is_empty())
    }

    /// After any change to an entry: removes it if it is empty, and otherwise books its next visits and its hold.
    #[inline]
    pub(super) fn book(&mut self, slot: Slot) {
        let (now, Some(((_, window), entry))) = (self.now(), self.entries.get(slot)) else {
            return;
        };
        let (head, first) = (
            &entry.head,
            entry.queue.first().map(|(&(micros, ..), _)| micros),
        );
        let is_empty = head.state.is_none()
            && head.timers.is_empty()
            && entry.rows.is_empty()
            && first.is_none();
        let mut wanted = Ticket::default();
        if !is_empty {
            let ([event, clock], expiry) = self.expiries(head, *window);
            // Elements that waited for a table are due as soon as it is loaded, and hold the watermark until they go.
            let waited = first
                .filter(|_| self.spec.waits_for_table)
                .map(Timestamp::from_micros);
            let release = waited.map_or(first.map_or(Timestamp::MAX, release_of), |_| LOADED);
            wanted = Ticket {
                due: [event.min(expiry).min(release), clock],
                hold: waited.unwrap_or(Timestamp::MAX),
            };
            // State that outlasts its end by the lateness must still be on time when it is emitted.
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
                .book(slot, &mut entry.head.booked, wanted, now);
        }
        if is_empty {
            self.entries.remove(slot);
        }
    }

    /// Books everything afresh, after a change of slots.
    fn book_all(&mut self) {
        self.schedule = Schedule::default();
        for slot in self.entries.slots() {
            self.entries
                .get_mut(slot)
                .into_iter()
                .for_each(|(_, entry)| entry.head.booked = Ticket::default());
            self.book(slot);
        }
    }

    #[inline]
    fn call(
        &mut self,
        slot: Slot,
        invocation: Invocation,
        expires: bool,
        act: impl FnOnce(&L, &mut Cell<'_, L>) -> Outcome<L>,
    ) -> Result<()> {
        let ([watermark, _], clock, announced) =
            (self.now(), self.clock, self.progress.watermark());
        let Some(((key, window), entry)) = self.entries.change(slot) else {
            return Ok(());
        };
        let Head {
            state,
            timers,
            sequence,
            last_seen,
            ..
        } = &mut entry.head;
        let (output, batch_size) = (&mut self.output, self.tuning.batch_size);
        let call = Call {
            key,
            window: *window,
            invocation,
            watermark,
            clock,
            announced,
            timers,
            sequence,
            output,
            batch_size,
            discarded_timers: self
                .spec
                .has_user_timers
                .then_some(&self.counters.discarded_timers),
        };
        if let Some(rest) = act(
            &self.keyed_fn,
            &mut Cell {
                state,
                rows: &mut entry.rows,
                call,
            },
        )? {
            // Its booking stays as it was, and so does its hold.
            self.unfinished = Some(Unfinished {
                slot,
                invocation,
                rest,
                expires,
            });
            return Ok(());
        } else if expires {
            (*state, *last_seen) = (None, [Timestamp::MIN; 2]);
            entry.rows.clear();
        }
        self.book(slot);
        Ok(())
    }

    pub(super) fn enqueue(&mut self, slot: Slot, input: L::Input, time: Timestamp, port: usize) {
        if let Some((_, entry)) = self.entries.change(slot) {
            entry.head.sequence += 1;
            entry.queue.insert(
                (time.as_micros(), u8::from(port == 0), entry.head.sequence),
                input,
            );
        }
        self.book(slot);
    }

    #[inline]
    pub(super) fn deliver(
        &mut self,
        slot: Slot,
        input: L::Input,
        time: Timestamp,
        is_retraction: bool,
    ) -> Result<()> {
        if let Some((_, entry)) = self.entries.get_mut(slot) {
            entry.head.last_seen = [entry.head.last_seen[0].max(time), self.clock];
        }
        let invocation = Invocation {
            time,
            is_retraction,
            is_closing: false,
            firing: None,
        };
        self.call(slot, invocation, false, |keyed_fn, cell| {
            keyed_fn.element(cell, input)
        })
    }

    /// Makes the next call that time has brought due. Returns false if there is none.
    #[inline]
    pub(super) fn work_on_what_is_due(&mut self) -> Result<bool> {
        if let Some(Unfinished {
            slot,
            invocation,
            rest,
            expires,
        }) = self.unfinished.take()
        {
            return self
                .call(slot, invocation, expires, |keyed_fn, cell| {
                    keyed_fn.resume(cell, rest)
                })
                .map(|()| true);
        }
        let now = self.now();
        let due = |domain| {
            self.schedule
                .next(domain)
                .filter(|&(time, _)| time <= now[domain as usize])
        };
        if let Some((_, slot)) = due(TimeDomain::Event).or_else(|| due(TimeDomain::Clock)) {
            return self.visit(slot).map(|()| true);
        }
        while let Some(&slot) = self.closing.last() {
            if self.entries.get(slot).is_some() {
                return self.visit(slot).map(|()| true);
            }
            self.closing.pop();
        }
        self.spill_if_needed()?;
        if self.entries.has_cold() && self.thaw_due(now)? {
            return Ok(true);
        }
        if std::mem::take(&mut self.is_finishing) {
            self.advance(Timestamp::MAX);
            return Ok(true);
        }
        if std::mem::replace(&mut self.done_until, now[0]) < now[0] && self.entries.shrink() {
            self.book_all();
        }
        Ok(false)
    }

    /// Makes at most one call for an entry: the first of its waiting element, its timers and its expiry.
    fn visit(&mut self, slot: Slot) -> Result<()> {
        let ([now, clock], Some(((_, window), entry))) = (self.now(), self.entries.get(slot))
        else {
            return Ok(());
        };
        let (head, window, ([lifetime, clock_lifetime], expiry)) =
            (&entry.head, *window, self.expiries(&entry.head, *window));
        let (event_timer, clock_timer) = (
            head.first_timer(TimeDomain::Event),
            head.first_timer(TimeDomain::Clock),
        );
        let release = entry
            .queue
            .first()
            .map(|(&(micros, ..), _)| release_of(micros));
        let next_timer = event_timer.map_or(Timestamp::MAX, |(_, time)| time);

        let has_waited = self.spec.waits_for_table && self.is_loaded;
        if release.is_some_and(|release| {
            has_waited || release.min(expiry) <= now.min(next_timer).min(lifetime)
        }) {
            let first = self
                .entries
                .get_mut(slot)
                .and_then(|(_, entry)| entry.queue.pop_first());
            return first.map_or(Ok(()), |((micros, ..), input)| {
                self.deliver(slot, input, Timestamp::from_micros(micros), false)
            });
        }

        // A table outlives the stream that reads it, since it may yet have retractions.
        if self.spec.waits_for_table {
            self.book(slot);
            return Ok(());
        }
        // At the end of the input a key's timers act as they would in a stream, until its last element has gone.
        let is_ending = now == Timestamp::MAX && release.is_none();
        let ends_at = if release.is_none() {
            lifetime.min(expiry)
        } else {
            lifetime
        };
        let is_over =
            is_ending || (ends_at <= now && ends_at < next_timer) || clock_lifetime <= clock;
        let is_due = |timer: Option<(usize, Timestamp)>, now| {
            timer.filter(|&(_, time)| time <= now || is_over)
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
                is_closing: is_over,
                firing: Some((timer.domain, timer.time)),
            };
            self.call(slot, invocation, false, |keyed_fn, cell| {
                keyed_fn.timer(cell, &timer.name)
            })
        } else if is_over {
            let time = self.time_of_expiry(head, window);
            let invocation = Invocation {
                time,
                is_retraction: false,
                is_closing: true,
                firing: None,
            };
            self.call(slot, invocation, true, |keyed_fn, cell| {
                keyed_fn.expire(cell)
            })
        } else {
            self.book(slot);
            Ok(())
        }
    }
}
