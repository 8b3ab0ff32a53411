//! The calls to a logic, and the order in which a key's elements, timers and expiry come.

use super::call::{Call, Domain, Occasion};
use super::operator::{Clock, Keyed, Unfinished};
use super::schedule::{Booking, Head, Schedule};
use super::{Cell, Lifetime, Logic, Order, Outcome};
use crate::error::Result;
use crate::state::Slot;
use crate::time::Timestamp;
use crate::window::Interval;

/// The event time at which an element of a queue is due: once the watermark is beyond it.
fn release_of(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros).plus(1)
}

impl<L: Logic> Keyed<L> {
    /// The time that event-time timers go by, and the clock if timers go by that.
    fn now(&self) -> [Timestamp; 2] {
        let event = if self.conduct.order == Order::Arrival { self.watermark } else { self.horizon };
        [
            if self.is_loaded { event } else { Timestamp::MIN },
            if self.clock_kind == Clock::Stopped { Timestamp::MIN } else { self.clock },
        ]
    }

    /// By domain: when a key's state has outlived its lifetime. Then, when its window expires.
    fn expiries(&self, head: &Head<L::State>, window: Interval) -> ([Timestamp; 2], Timestamp) {
        let (slack, mut lifetimes) =
            (if self.conduct.order == Order::Arrival { self.lateness } else { 0 }, [Timestamp::MAX; 2]);
        if let Some(Lifetime(domain, lifetime)) =
            self.conduct.lifetime.filter(|_| head.last_seen != [Timestamp::MIN; 2])
        {
            lifetimes[domain as usize] = (head.last_seen[domain as usize] + lifetime)
                .plus(if domain == Domain::Event { slack } else { 0 });
        }
        (lifetimes, window.end.plus(slack))
    }

    /// After any change to an entry: removes it if it is empty, and otherwise books its next visits and its hold.
    #[inline]
    fn book(&mut self, slot: Slot) {
        let (now, Some(((_, window), entry))) = (self.now(), self.entries.get(slot)) else { return };
        let (head, first) = (&entry.head, entry.queue.first().map(|(&(micros, ..), _)| micros));
        let is_empty =
            head.state.is_none() && head.timers.is_empty() && entry.rows.is_empty() && first.is_none();
        let mut wanted = Booking::default();
        if !is_empty {
            let ([event, clock], expiry) = self.expiries(head, *window);
            // Elements that waited for a table are due as soon as it is loaded, and hold the watermark until they go.
            let waited = first.filter(|_| self.conduct.waits_for_table).map(Timestamp::from_micros);
            let release = if waited.is_some() && self.is_loaded {
                Timestamp::MIN
            } else {
                first.map_or(Timestamp::MAX, release_of)
            };
            wanted = Booking {
                due: [event.min(expiry).min(release), clock],
                hold: waited.unwrap_or(Timestamp::MAX),
            };
            for timer in &head.timers {
                wanted.due[timer.domain as usize] = wanted.due[timer.domain as usize].min(timer.time);
                if timer.domain == Domain::Clock || timer.hold < timer.time {
                    wanted.hold = wanted.hold.min(timer.hold);
                }
            }
        }
        if let Some((_, entry)) = self.entries.get_mut(slot) {
            self.schedule.book(slot, &mut entry.head.booked, wanted, now);
        }
        if is_empty {
            self.entries.remove(slot);
        }
    }

    /// Books everything afresh, after a restore or a change of slots.
    pub(super) fn book_all(&mut self) {
        self.schedule = Schedule::default();
        for slot in self.entries.slots() {
            self.entries
                .get_mut(slot)
                .into_iter()
                .for_each(|(_, entry)| entry.head.booked = Booking::default());
            self.book(slot);
        }
    }

    #[inline]
    fn call(
        &mut self,
        slot: Slot,
        occasion: Occasion,
        expires: bool,
        act: impl FnOnce(&L, &mut Cell<'_, L>) -> Outcome<L>,
    ) -> Result<()> {
        let ([watermark, _], clock, announced) = (self.now(), self.clock, self.progress.watermark());
        let Some(((key, window), entry)) = self.entries.change(slot) else { return Ok(()) };
        let Head { state, timers, sequence, last_seen, .. } = &mut entry.head;
        let (output, batch_size) = (&mut self.output, self.tuning.batch_size);
        let call = Call {
            key,
            window: *window,
            occasion,
            watermark,
            clock,
            announced,
            timers,
            sequence,
            output,
            batch_size,
        };
        if let Some(rest) = act(&self.logic, &mut Cell { state, rows: &mut entry.rows, call })? {
            // Its booking stays as it was, and so does its hold.
            self.unfinished = Some(Unfinished { slot, occasion, rest, expires });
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
            entry.queue.insert((time.as_micros(), u8::from(port == 0), entry.head.sequence), input);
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
        let occasion = Occasion { time, is_retraction, is_closing: false, firing: None };
        self.call(slot, occasion, false, |logic, cell| logic.element(cell, input))
    }

    /// Makes the next call that time has brought due. Returns false if there is none.
    #[inline]
    pub(super) fn work_on_what_is_due(&mut self) -> Result<bool> {
        if let Some(Unfinished { slot, occasion, rest, expires }) = self.unfinished.take() {
            return self.call(slot, occasion, expires, |logic, cell| logic.resume(cell, rest)).map(|()| true);
        }
        let now = self.now();
        let due = |domain| self.schedule.next(domain).filter(|&(time, _)| time <= now[domain as usize]);
        if let Some((_, slot)) = due(Domain::Event).or_else(|| due(Domain::Clock)) {
            return self.visit(slot).map(|()| true);
        }
        while let Some(&slot) = self.closing.last() {
            if self.entries.get(slot).is_some() {
                return self.visit(slot).map(|()| true);
            }
            self.closing.pop();
        }
        if std::mem::replace(&mut self.done_until, now[0]) < now[0] && self.entries.shrink() {
            self.book_all();
        }
        Ok(false)
    }

    /// Makes at most one call for an entry: the first of its waiting element, its timers and its expiry.
    fn visit(&mut self, slot: Slot) -> Result<()> {
        let ([now, clock], Some(((_, window), entry))) = (self.now(), self.entries.get(slot)) else {
            return Ok(());
        };
        let (head, window, ([lifetime, clock_lifetime], expiry)) =
            (&entry.head, *window, self.expiries(&entry.head, *window));
        let (event_timer, clock_timer) = (head.first_timer(Domain::Event), head.first_timer(Domain::Clock));
        let release = entry.queue.first().map(|(&(micros, ..), _)| release_of(micros));
        let next_timer = event_timer.map_or(Timestamp::MAX, |(_, time)| time);

        let has_waited = self.conduct.waits_for_table && self.is_loaded;
        if release
            .is_some_and(|release| has_waited || release.min(expiry) <= now.min(next_timer).min(lifetime))
        {
            let first = self.entries.get_mut(slot).and_then(|(_, entry)| entry.queue.pop_first());
            return first.map_or(Ok(()), |((micros, ..), input)| {
                self.deliver(slot, input, Timestamp::from_micros(micros), false)
            });
        }

        // At the end of the input a key's timers act as they would in a stream, until its last element has gone.
        let is_ending = now == Timestamp::MAX && release.is_none();
        let ends_at = if release.is_none() { lifetime.min(expiry) } else { lifetime };
        let is_over = is_ending || (ends_at <= now && ends_at < next_timer) || clock_lifetime <= clock;
        let is_due =
            |timer: Option<(usize, Timestamp)>, now| timer.filter(|&(_, time)| time <= now || is_over);
        if let Some((position, _)) = is_due(event_timer, now).or(is_due(clock_timer, clock)) {
            let Some(timer) = self.entries.get_mut(slot).map(|(_, entry)| entry.head.timers.remove(position))
            else {
                return Ok(());
            };
            let occasion = Occasion {
                time: timer.hold,
                is_retraction: false,
                is_closing: is_over,
                firing: Some((timer.domain, timer.time)),
            };
            self.call(slot, occasion, false, |logic, cell| logic.timer(cell, &timer.name))
        } else if is_over {
            // A lifetime ends at a time that is the same in a batch and a stream.
            let by_lifetime = self.conduct.lifetime.map(|Lifetime(domain, lifetime)| match domain {
                Domain::Event => head.last_seen[0] + lifetime,
                Domain::Clock => head.last_seen[0].max(self.done_until),
            });
            let time = by_lifetime.map_or(window.last(), |time| time.min(window.last()));
            let occasion = Occasion { time, is_retraction: false, is_closing: true, firing: None };
            self.call(slot, occasion, true, |logic, cell| logic.expire(cell))
        } else {
            self.book(slot);
            Ok(())
        }
    }
}
