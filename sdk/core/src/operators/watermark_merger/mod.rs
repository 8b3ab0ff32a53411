//! The progress of several inputs taken together.

mod grace;

use std::time::Duration;

use crate::model::batch::{AnyBatch, ControlMessage};
use crate::time::Timestamp;
use grace::Grace;

/// Merges the marks of several senders: the clock and the script step are each the least over the senders that
/// have not ended, and the watermark the least over those that have not been left out either.
///
/// An idle sender is left out once another moves on, or at once if it has never had a watermark. So when all fall silent
/// together, in whatever order, the watermark stays. When one of them returns, the others get a grace period of one idle
/// timeout to return too.
#[derive(Debug)]
pub struct WatermarkMerger {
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

impl WatermarkMerger {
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
    /// [`ControlMessage::Settled`] is dropped too, since it says nothing about the other senders.
    pub fn merge(
        &mut self,
        sender: usize,
        control_messages: &mut Vec<(usize, ControlMessage)>,
        now: Timestamp,
    ) {
        if let Some(grace) = &mut self.grace {
            grace.observe(now);
        }
        // One mark can change the idleness as well as the watermark, which then takes a second.
        let (mut kept, mut seconds) = (0, Vec::new());
        control_messages.retain_mut(|(at, mark)| {
            let was_idle = self.is_idle;
            let merged = match *mark {
                ControlMessage::Watermark(time) => self.raise(sender, time),
                ControlMessage::Idle(is_idle) => {
                    let (watermark, activity) = &mut self.watermarks[sender];
                    *activity = match is_idle {
                        false => Activity::Active,
                        true if *watermark == Timestamp::MIN => Activity::LeftOut,
                        true => Activity::Quiet,
                    };
                    self.recompute()
                }
                ControlMessage::Clock(time) => {
                    self.clock.raise(sender, time).map(ControlMessage::Clock)
                }
                ControlMessage::Step(step) => self
                    .step
                    .raise(sender, Some(step))
                    .flatten()
                    .map(ControlMessage::Step),
                ControlMessage::CaughtUp => self
                    .caught_up
                    .raise(sender, true)
                    .map(|_| ControlMessage::CaughtUp),
                ControlMessage::GreatestTime(_) if self.watermarks[sender].0 != Timestamp::MAX => {
                    Some(*mark)
                }
                ControlMessage::GreatestTime(_) | ControlMessage::Settled => None,
            };
            kept += usize::from(merged.is_some());
            if self.is_idle != was_idle {
                seconds.push((kept, (*at, ControlMessage::Idle(self.is_idle))));
            }
            merged.map(|merged| *mark = merged).is_some()
        });
        seconds
            .into_iter()
            .rev()
            .for_each(|(position, mark)| control_messages.insert(position, mark));
    }

    /// As [`Self::merge`], for an operator's own input, whose only sign of its end is its last watermark.
    pub(crate) fn merge_input(&mut self, input: usize, batch: &mut AnyBatch, now: Timestamp) {
        let (len, control_messages) = (batch.len(), &mut batch.columns.control_messages);
        let has_ended = control_messages
            .iter()
            .any(|&(_, mark)| mark == ControlMessage::Watermark(Timestamp::MAX));
        self.merge(input, control_messages, now);
        if has_ended {
            control_messages.extend(self.end(input).map(|mark| (len, mark)));
        }
    }

    /// Lets wall-clock time pass. Returns the new watermark, if the end of a grace period has raised it.
    pub fn tick(&mut self, now: Timestamp) -> Option<ControlMessage> {
        let grace = self.grace.as_mut()?;
        grace.observe(now);
        if grace.expire() {
            self.recompute()
        } else {
            None
        }
    }

    /// When to call [`tick`](Self::tick) even without input.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.grace.as_ref()?.deadline()
    }

    #[inline]
    fn raise(&mut self, sender: usize, to: Timestamp) -> Option<ControlMessage> {
        let (was, activity) = self.watermarks[sender];
        if to <= was {
            return None;
        }
        let moves_on = activity == Activity::Active && to != Timestamp::MAX;
        if moves_on
            && self.watermarks.len() > 1
            && self.grace.as_mut().is_some_and(Grace::ends_outage)
        {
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
        if was <= self.watermark || leaves_out || to == Timestamp::MAX {
            self.recompute()
        } else {
            None
        }
    }

    #[cold]
    fn begin_grace(&mut self) {
        let watermark = self
            .least(|activity| activity != Activity::LeftOut)
            .unwrap_or(self.watermark);
        if let Some(grace) = &mut self.grace {
            grace.begin(watermark);
        }
    }

    /// The least watermark among the senders that have not ended and whose activity is wanted.
    fn least(&self, is_wanted: impl Fn(Activity) -> bool) -> Option<Timestamp> {
        let wanted = self
            .watermarks
            .iter()
            .filter(|&&(_, activity)| is_wanted(activity));
        wanted
            .map(|&(watermark, _)| watermark)
            .min()
            .filter(|&least| least != Timestamp::MAX)
    }

    /// The new watermark, if it has risen.
    fn recompute(&mut self) -> Option<ControlMessage> {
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
        Some(ControlMessage::Watermark(merged))
    }

    /// Adds a sender that has sent nothing, and so holds the watermark where it is. Its number follows the last.
    pub(crate) fn add(&mut self) {
        self.watermarks.push((Timestamp::MIN, Activity::Active));
        self.clock.add();
        self.step.add();
        self.caught_up.add();
    }

    /// Leaves a sender out from now on, and returns the marks that only it was holding back.
    pub fn end(&mut self, sender: usize) -> impl Iterator<Item = ControlMessage> + use<> {
        let step = self.step.leave(sender).flatten().map(ControlMessage::Step);
        let clock = self.clock.leave(sender).map(ControlMessage::Clock);
        let caught_up = self
            .caught_up
            .leave(sender)
            .map(|_| ControlMessage::CaughtUp);
        let (was_idle, watermark) = (self.is_idle, self.raise(sender, Timestamp::MAX));
        let idle = (self.is_idle && !was_idle).then_some(ControlMessage::Idle(true));
        [step, clock, caught_up, watermark, idle]
            .into_iter()
            .flatten()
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
        Self {
            each: vec![Some(start); count],
            least: start,
        }
    }

    fn raise(&mut self, index: usize, to: T) -> Option<T> {
        let value = self.each[index].as_mut().filter(|value| **value < to)?;
        if std::mem::replace(value, to) == self.least {
            self.recompute()
        } else {
            None
        }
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
        self.least = self
            .each
            .iter()
            .flatten()
            .copied()
            .min()
            .filter(|&least| least > self.least)?;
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
        let mut merger = WatermarkMerger::new(2, None);
        let mut fast = vec![
            (0, ControlMessage::Clock(at(7))),
            (3, ControlMessage::Watermark(at(9))),
        ];
        merger.merge(0, &mut fast, at(0));
        assert_eq!(fast, []);

        let mut slow = vec![
            (1, ControlMessage::Watermark(at(4))),
            (2, ControlMessage::Watermark(at(3))),
        ];
        merger.merge(1, &mut slow, at(0));
        assert_eq!(slow, [(1, ControlMessage::Watermark(at(4)))]);

        assert_eq!(
            Vec::from_iter(merger.end(1)),
            [
                ControlMessage::Clock(at(7)),
                ControlMessage::Watermark(at(9))
            ]
        );
        assert_eq!(
            Vec::from_iter(merger.end(0)),
            [ControlMessage::Watermark(Timestamp::MAX)]
        );
    }

    #[test]
    fn an_idle_sender_holds_nobody_back_and_all_idle_is_no_end() {
        let mut merger = WatermarkMerger::new(3, None);
        let mut send = |sender, control_messages: &[ControlMessage]| {
            let mut control_messages =
                Vec::from_iter(control_messages.iter().map(|&mark| (0, mark)));
            merger.merge(sender, &mut control_messages, at(0));
            Vec::from_iter(control_messages.into_iter().map(|(_, mark)| mark))
        };
        assert_eq!(
            send(
                0,
                &[ControlMessage::Watermark(at(9)), ControlMessage::Idle(true)]
            ),
            []
        );
        assert_eq!(send(1, &[ControlMessage::Watermark(Timestamp::MAX)]), []);
        assert_eq!(
            send(
                2,
                &[ControlMessage::Watermark(at(2)), ControlMessage::Idle(true)]
            ),
            [ControlMessage::Watermark(at(2)), ControlMessage::Idle(true)]
        );
        assert_eq!(
            send(
                2,
                &[
                    ControlMessage::Idle(false),
                    ControlMessage::Watermark(at(5)),
                    ControlMessage::Watermark(at(11))
                ]
            ),
            [
                ControlMessage::Idle(false),
                ControlMessage::Watermark(at(5)),
                ControlMessage::Watermark(at(11))
            ]
        );
    }
}
