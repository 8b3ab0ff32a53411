//! The progress of several inputs taken together.

mod grace;

use std::time::Duration;

use crate::batch::{AnyBatch, Mark};
use crate::time::Timestamp;
use grace::Grace;

/// Merges the marks of several senders: the clock and the script step are each the least over the senders that
/// have not ended, and the watermark the least over those that have not been left out either.
///
/// An idle sender is left out once another moves on, or at once if it has never had a watermark. So when all fall silent
/// together, in whatever order, the watermark stays. When one of them returns, the others get a grace period of one idle
/// timeout to return too.
#[derive(Debug)]
pub struct Frontier {
    watermarks: Vec<(Timestamp, Activity)>,
    watermark: Timestamp,
    /// Whether any sender is [`Activity::Quiet`].
    has_quiet: bool,
    is_idle: bool,
    /// Absent if no sender can fall idle.
    grace: Option<Grace>,
    clock: Least<Timestamp>,
    step: Least<Option<u64>>,
    caught_up: Least<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Active,
    /// It is idle, and still counts.
    Quiet,
    LeftOut,
}

impl Frontier {
    /// The frontier of `senders` inputs that have sent nothing. `idle_after` is the idle timeout of their sources.
    pub fn new(senders: usize, idle_after: Option<Duration>) -> Self {
        Self {
            watermarks: vec![(Timestamp::MIN, Activity::Active); senders],
            watermark: Timestamp::MIN,
            has_quiet: false,
            is_idle: false,
            grace: idle_after.map(Grace::new),
            clock: Least::new(senders, Timestamp::MIN),
            step: Least::new(senders, None),
            caught_up: Least::new(senders, false),
        }
    }

    /// Rewrites one sender's marks as those of the merged input, dropping the ones that move nothing.
    /// [`Mark::Settled`] is dropped too, since it says nothing about the other senders.
    pub fn merge(&mut self, sender: usize, marks: &mut Vec<(usize, Mark)>, now: Timestamp) {
        if let Some(grace) = &mut self.grace {
            grace.observe(now);
        }
        // One mark can change the idleness as well as the watermark, which then takes a second.
        let (mut kept, mut seconds) = (0, Vec::new());
        marks.retain_mut(|(at, mark)| {
            let was_idle = self.is_idle;
            let merged = match *mark {
                Mark::Watermark(time) => self.raise(sender, time),
                Mark::Idle(is_idle) => {
                    let (watermark, activity) = &mut self.watermarks[sender];
                    *activity = match is_idle {
                        false => Activity::Active,
                        true if *watermark == Timestamp::MIN => Activity::LeftOut,
                        true => Activity::Quiet,
                    };
                    self.recompute()
                }
                Mark::Clock(time) => self.clock.raise(sender, time).map(Mark::Clock),
                Mark::Step(step) => self.step.raise(sender, Some(step)).flatten().map(Mark::Step),
                Mark::CaughtUp => self.caught_up.raise(sender, true).map(|_| Mark::CaughtUp),
                Mark::GreatestTime(_) if self.watermarks[sender].0 != Timestamp::MAX => Some(*mark),
                Mark::GreatestTime(_) | Mark::Settled => None,
            };
            kept += usize::from(merged.is_some());
            if self.is_idle != was_idle {
                seconds.push((kept, (*at, Mark::Idle(self.is_idle))));
            }
            merged.map(|merged| *mark = merged).is_some()
        });
        seconds.into_iter().rev().for_each(|(position, mark)| marks.insert(position, mark));
    }

    /// As [`Self::merge`], for an operator's own input, whose only sign of its end is its last watermark.
    pub(crate) fn merge_input(&mut self, input: usize, batch: &mut AnyBatch, now: Timestamp) {
        let (len, marks) = (batch.len(), &mut batch.columns.marks);
        let has_ended = marks.iter().any(|&(_, mark)| mark == Mark::Watermark(Timestamp::MAX));
        self.merge(input, marks, now);
        if has_ended {
            marks.extend(self.end(input).map(|mark| (len, mark)));
        }
    }

    /// Lets wall-clock time pass. Returns the new watermark, if the end of a grace period has raised it.
    pub fn tick(&mut self, now: Timestamp) -> Option<Mark> {
        let grace = self.grace.as_mut()?;
        grace.observe(now);
        if grace.expire() { self.recompute() } else { None }
    }

    /// When to call [`tick`](Self::tick) even without input.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.grace.as_ref()?.deadline()
    }

    #[inline]
    fn raise(&mut self, sender: usize, to: Timestamp) -> Option<Mark> {
        let (was, activity) = self.watermarks[sender];
        if to <= was {
            return None;
        }
        let moves_on = activity == Activity::Active && to != Timestamp::MAX;
        if moves_on && self.watermarks.len() > 1 && self.grace.as_mut().is_some_and(Grace::ends_outage) {
            self.begin_grace();
        }
        self.watermarks[sender].0 = to;
        let leaves_out = moves_on && self.has_quiet;
        if leaves_out {
            for (_, activity) in &mut self.watermarks {
                if *activity == Activity::Quiet {
                    *activity = Activity::LeftOut;
                }
            }
        }
        if was <= self.watermark || leaves_out || to == Timestamp::MAX { self.recompute() } else { None }
    }

    #[cold]
    fn begin_grace(&mut self) {
        let watermark = self.least(|activity| activity != Activity::LeftOut).unwrap_or(self.watermark);
        if let Some(grace) = &mut self.grace {
            grace.begin(watermark);
        }
    }

    /// The least watermark among the senders that have not ended and whose activity is wanted.
    fn least(&self, is_wanted: impl Fn(Activity) -> bool) -> Option<Timestamp> {
        let wanted = self.watermarks.iter().filter(|&&(_, activity)| is_wanted(activity));
        wanted.map(|&(watermark, _)| watermark).min().filter(|&least| least != Timestamp::MAX)
    }

    /// The new watermark, if it has risen.
    fn recompute(&mut self) -> Option<Mark> {
        let has = |wanted: Activity| self.least(|activity| activity == wanted).is_some();
        let (has_active, has_quiet) = (has(Activity::Active), has(Activity::Quiet));
        let left_out = self.least(|activity| activity == Activity::LeftOut);
        self.has_quiet = has_quiet;
        self.is_idle = !has_active && (has_quiet || left_out.is_some());
        if let Some(grace) = &mut self.grace
            && self.is_idle
        {
            // Every sender has now been silent for a whole idle timeout, which is all that a grace period gives.
            grace.clear();
        }

        let mut merged = match self.least(|activity| activity != Activity::LeftOut) {
            Some(least) => least,
            None if self.is_idle => self.watermark,
            None => Timestamp::MAX,
        };
        if let Some((left_out, limit)) = left_out.zip(self.grace.as_ref().and_then(Grace::limit)) {
            merged = merged.min(left_out.max(limit));
        }
        if merged <= self.watermark {
            return None;
        }
        self.watermark = merged;
        Some(Mark::Watermark(merged))
    }

    /// Adds a sender that has sent nothing, and so holds the watermark where it is. Its number follows the last.
    pub(crate) fn add(&mut self) {
        self.watermarks.push((Timestamp::MIN, Activity::Active));
        self.clock.add();
        self.step.add();
        self.caught_up.add();
    }

    /// Leaves a sender out from now on, and returns the marks that only it was holding back.
    pub fn end(&mut self, sender: usize) -> impl Iterator<Item = Mark> + use<> {
        let step = self.step.leave(sender).flatten().map(Mark::Step);
        let clock = self.clock.leave(sender).map(Mark::Clock);
        let caught_up = self.caught_up.leave(sender).map(|_| Mark::CaughtUp);
        let (was_idle, watermark) = (self.is_idle, self.raise(sender, Timestamp::MAX));
        let idle = (self.is_idle && !was_idle).then_some(Mark::Idle(true));
        [step, clock, caught_up, watermark, idle].into_iter().flatten()
    }

    /// Before any mark: takes no notice of one sender's clock.
    pub(crate) fn ignore_clock(&mut self, sender: usize) {
        self.clock.leave(sender);
    }

    /// Before any mark: takes no notice of one sender's watermark.
    pub(crate) fn ignore_watermark(&mut self, sender: usize) {
        self.watermarks[sender].0 = Timestamp::MAX;
    }

    /// The merged watermark.
    pub fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Whether all the senders that have not ended are idle.
    pub fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// The clock of one sender, unless it has ended.
    pub(crate) fn clock_of(&self, sender: usize) -> Option<Timestamp> {
        self.clock.each[sender]
    }

    /// The watermark of one sender.
    pub(crate) fn watermark_of(&self, sender: usize) -> Timestamp {
        self.watermarks[sender].0
    }
}

/// The least of several values that only rise. A value that has left is `None`.
#[derive(Debug)]
struct Least<T> {
    each: Vec<Option<T>>,
    least: T,
}

impl<T: Copy + Ord> Least<T> {
    fn new(count: usize, start: T) -> Self {
        Self { each: vec![Some(start); count], least: start }
    }

    fn raise(&mut self, index: usize, to: T) -> Option<T> {
        let value = self.each[index].as_mut().filter(|value| **value < to)?;
        if std::mem::replace(value, to) == self.least { self.recompute() } else { None }
    }

    fn add(&mut self) {
        self.each.push(Some(self.least));
    }

    fn leave(&mut self, index: usize) -> Option<T> {
        self.each[index] = None;
        self.recompute()
    }

    /// The new least value, if it has risen.
    fn recompute(&mut self) -> Option<T> {
        self.least = self.each.iter().flatten().copied().min().filter(|&least| least > self.least)?;
        Some(self.least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(secs: i64) -> Timestamp {
        Timestamp::from_secs(secs)
    }

    #[test]
    fn the_slowest_sender_decides_until_it_ends() {
        let mut frontier = Frontier::new(2, None);
        let mut fast = vec![(0, Mark::Clock(at(7))), (3, Mark::Watermark(at(9)))];
        frontier.merge(0, &mut fast, at(0));
        assert_eq!(fast, []);

        let mut slow = vec![(1, Mark::Watermark(at(4))), (2, Mark::Watermark(at(3)))];
        frontier.merge(1, &mut slow, at(0));
        assert_eq!(slow, [(1, Mark::Watermark(at(4)))]);

        assert_eq!(Vec::from_iter(frontier.end(1)), [Mark::Clock(at(7)), Mark::Watermark(at(9))]);
        assert_eq!(Vec::from_iter(frontier.end(0)), [Mark::Watermark(Timestamp::MAX)]);
    }

    #[test]
    fn an_idle_sender_holds_nobody_back_and_all_idle_is_no_end() {
        let mut frontier = Frontier::new(3, None);
        let mut send = |sender, marks: &[Mark]| {
            let mut marks = Vec::from_iter(marks.iter().map(|&mark| (0, mark)));
            frontier.merge(sender, &mut marks, at(0));
            Vec::from_iter(marks.into_iter().map(|(_, mark)| mark))
        };
        assert_eq!(send(0, &[Mark::Watermark(at(9)), Mark::Idle(true)]), []);
        assert_eq!(send(1, &[Mark::Watermark(Timestamp::MAX)]), []);
        assert_eq!(
            send(2, &[Mark::Watermark(at(2)), Mark::Idle(true)]),
            [Mark::Watermark(at(2)), Mark::Idle(true)]
        );
        assert_eq!(
            send(2, &[Mark::Idle(false), Mark::Watermark(at(5)), Mark::Watermark(at(11))]),
            [Mark::Idle(false), Mark::Watermark(at(5)), Mark::Watermark(at(11))]
        );
    }
}
