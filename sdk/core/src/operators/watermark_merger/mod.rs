//! Merges the watermarks and other progress of several senders into the progress of one input.
//!
//! A *sender* is an upstream instance, an input of a step, or a split of a source (a part of its
//! input, such as a Kafka partition). Progress arrives as *control messages*, each paired with the
//! row of the batch that it precedes. `Clock` advances processing time. `Step` begins the next
//! event of a test's scripted input (a *test-script step*). `Idle` says that the sender has had no
//! input for its source's idle timeout, or that it has input again. `CaughtUp` says that all
//! initial input has been emitted. `GreatestTime` reports the greatest event time so far. `Settled`
//! says that each of the sender's retractions (elements that cancel earlier ones) has been followed
//! by its replacement.

mod grace;

use std::time::Duration;

use crate::model::batch::{AnyBatch, ControlMessage};
use crate::time::Timestamp;
use grace::GracePeriods;

/// Merges the control messages of several senders.
///
/// The merged processing time and test-script step are each the minimum over the senders that have
/// not ended. The merged watermark is the minimum over the senders that have neither ended nor been
/// left out.
///
/// An idle sender is *left out* of that minimum once another sender's watermark rises, or at once
/// if the idle sender has never had a watermark. So when all senders stop having input together, in
/// any order, the merged watermark stays where it is. When one sender then has input again, the
/// others keep holding the watermark back for a *grace period* of one idle timeout, in case their
/// input resumes too.
#[derive(Debug)]
pub struct WatermarkMerger {
    senders: Vec<Sender>,
    /// The merged watermark.
    watermark: Timestamp,
    /// Whether any sender is [`Activity::Idle`].
    has_idle: bool,
    /// Whether all the senders that have not ended are idle.
    is_idle: bool,
    /// The grace periods, or `None` if no sender can become idle.
    grace: Option<GracePeriods>,
    /// The senders' processing times.
    clock: MinTracker<Timestamp>,
    /// The senders' test-script steps.
    step: MinTracker<Option<u64>>,
    /// Whether each sender has caught up with its input.
    caught_up: MinTracker<bool>,
}

/// The progress of one sender.
#[derive(Clone, Copy, Debug)]
struct Sender {
    /// The sender's watermark, which is [`Timestamp::MAX`] once the sender has ended.
    watermark: Timestamp,
    activity: Activity,
}

impl Sender {
    /// A sender that has sent nothing.
    const NEW: Self = Self {
        watermark: Timestamp::MIN,
        activity: Activity::Active,
    };
}

/// Whether a sender is idle, and whether it holds the watermark back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Active,
    /// The sender is idle, but still holds the watermark back.
    Idle,
    /// The sender is idle, and the watermark advances without it.
    LeftOut,
}

impl WatermarkMerger {
    /// Creates a merger for `senders` senders that have sent nothing. `idle_after` is the idle
    /// timeout of their sources.
    pub fn new(senders: usize, idle_after: Option<Duration>) -> Self {
        Self {
            senders: vec![Sender::NEW; senders],
            watermark: Timestamp::MIN,
            has_idle: false,
            is_idle: false,
            grace: idle_after.map(GracePeriods::new),
            clock: MinTracker::new(senders, Timestamp::MIN),
            step: MinTracker::new(senders, None),
            caught_up: MinTracker::new(senders, false),
        }
    }

    /// Rewrites one sender's control messages as messages of the merged input, and drops those that
    /// change nothing. [`ControlMessage::Settled`] is dropped too, because it says nothing about
    /// the other senders.
    pub fn merge(
        &mut self,
        sender: usize,
        control_messages: &mut Vec<(usize, ControlMessage)>,
        now: Timestamp,
    ) {
        if let Some(grace) = &mut self.grace {
            grace.observe(now);
        }
        // A message can change the merged idleness as well as the watermark. An extra message is
        // then needed, and is inserted afterwards at the recorded position.
        let mut kept = 0;
        let mut idleness_changes = Vec::new();
        control_messages.retain_mut(|(row, message)| {
            let was_idle = self.is_idle;
            let merged = self.merge_message(sender, *message);
            if let Some(merged) = merged {
                *message = merged;
                kept += 1;
            }
            if self.is_idle != was_idle {
                idleness_changes.push((kept, (*row, ControlMessage::Idle(self.is_idle))));
            }
            merged.is_some()
        });
        for (position, change) in idleness_changes.into_iter().rev() {
            control_messages.insert(position, change);
        }
    }

    /// Applies one sender's control message, and returns the merged input's message if there is
    /// one.
    #[inline]
    fn merge_message(&mut self, sender: usize, message: ControlMessage) -> Option<ControlMessage> {
        match message {
            ControlMessage::Watermark(time) => self.raise(sender, time),
            ControlMessage::Idle(is_idle) => {
                let sender = &mut self.senders[sender];
                sender.activity = if !is_idle {
                    Activity::Active
                } else if sender.watermark == Timestamp::MIN {
                    Activity::LeftOut
                } else {
                    Activity::Idle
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
            ControlMessage::GreatestTime(_) if self.watermark_of(sender) != Timestamp::MAX => {
                Some(message)
            }
            ControlMessage::GreatestTime(_) | ControlMessage::Settled => None,
        }
    }

    /// Calls [`Self::merge`] for a batch on one of an operator's inputs, and [`Self::end`] if the
    /// batch has that input's final watermark.
    pub(crate) fn merge_input(&mut self, input: usize, batch: &mut AnyBatch, now: Timestamp) {
        let len = batch.len();
        let control_messages = &mut batch.columns.control_messages;
        let has_ended = control_messages
            .iter()
            .any(|&(_, message)| message == ControlMessage::Watermark(Timestamp::MAX));
        self.merge(input, control_messages, now);
        if has_ended {
            control_messages.extend(self.end(input).map(|message| (len, message)));
        }
    }

    /// Advances wall-clock time. Returns the new watermark, if the end of a grace period has raised
    /// it.
    pub fn tick(&mut self, now: Timestamp) -> Option<ControlMessage> {
        let grace = self.grace.as_mut()?;
        grace.observe(now);
        if grace.expire() {
            self.recompute()
        } else {
            None
        }
    }

    /// Returns the time at which to call [`tick`](Self::tick) even without input.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.grace.as_ref()?.deadline()
    }

    /// Raises one sender's watermark. Returns the new merged watermark, if it has risen.
    #[inline]
    fn raise(&mut self, sender: usize, to: Timestamp) -> Option<ControlMessage> {
        let Sender {
            watermark: previous,
            activity,
        } = self.senders[sender];
        if to <= previous {
            return None;
        }
        // `moves_on` is whether an active sender makes progress, as opposed to ending.
        let moves_on = activity == Activity::Active && to != Timestamp::MAX;
        // An *outage* is a time in which no sender's watermark rose. The first rise after an outage
        // starts a grace period.
        if moves_on
            && self.senders.len() > 1
            && self.grace.as_mut().is_some_and(GracePeriods::ends_outage)
        {
            self.begin_grace();
        }
        self.senders[sender].watermark = to;
        let leaves_out = moves_on && self.has_idle;
        if leaves_out {
            for Sender { activity, .. } in &mut self.senders {
                if *activity == Activity::Idle {
                    *activity = Activity::LeftOut;
                }
            }
        }
        if previous <= self.watermark || leaves_out || to == Timestamp::MAX {
            self.recompute()
        } else {
            None
        }
    }

    /// Starts a grace period at the lowest watermark of the senders that are not left out.
    #[cold]
    fn begin_grace(&mut self) {
        let watermark = self
            .least(|activity| activity != Activity::LeftOut)
            .unwrap_or(self.watermark);
        if let Some(grace) = &mut self.grace {
            grace.begin(watermark);
        }
    }

    /// Returns the lowest watermark among the senders that have not ended and whose activity
    /// satisfies `is_wanted`.
    fn least(&self, is_wanted: impl Fn(Activity) -> bool) -> Option<Timestamp> {
        let wanted = self
            .senders
            .iter()
            .filter(|sender| is_wanted(sender.activity));
        wanted
            .map(|sender| sender.watermark)
            .min()
            .filter(|&least| least != Timestamp::MAX)
    }

    /// Recomputes the merged watermark and idleness. Returns the new watermark, if it has risen.
    fn recompute(&mut self) -> Option<ControlMessage> {
        let has = |wanted: Activity| self.least(|activity| activity == wanted).is_some();
        let has_active = has(Activity::Active);
        let has_idle = has(Activity::Idle);
        let left_out = self.least(|activity| activity == Activity::LeftOut);
        self.has_idle = has_idle;
        self.is_idle = !has_active && (has_idle || left_out.is_some());
        if let Some(grace) = &mut self.grace
            && self.is_idle
        {
            // Every sender has now had no input for a whole idle timeout. A grace period lasts no
            // longer than that, so the running periods end.
            grace.clear();
        }

        let mut merged = match self.least(|activity| activity != Activity::LeftOut) {
            Some(least) => least,
            None if self.is_idle => self.watermark,
            None => Timestamp::MAX,
        };
        // During a grace period, a sender that is left out still holds the merged watermark, at the
        // later of its own watermark and the period's `limit`.
        if let Some((left_out, limit)) =
            left_out.zip(self.grace.as_ref().and_then(GracePeriods::limit))
        {
            merged = merged.min(left_out.max(limit));
        }
        if merged <= self.watermark {
            return None;
        }
        self.watermark = merged;
        Some(ControlMessage::Watermark(merged))
    }

    /// Adds a sender that has sent nothing, and so holds the watermark where it is. The new sender
    /// gets the next unused number.
    pub(crate) fn add(&mut self) {
        self.senders.push(Sender::NEW);
        self.clock.add();
        self.step.add();
        self.caught_up.add();
    }

    /// Ends a sender, and returns the control messages that only this sender was holding back.
    pub fn end(&mut self, sender: usize) -> impl Iterator<Item = ControlMessage> + use<> {
        let step = self.step.remove(sender).flatten().map(ControlMessage::Step);
        let clock = self.clock.remove(sender).map(ControlMessage::Clock);
        let caught_up = self
            .caught_up
            .remove(sender)
            .map(|_| ControlMessage::CaughtUp);
        let was_idle = self.is_idle;
        let watermark = self.raise(sender, Timestamp::MAX);
        let idle = (self.is_idle && !was_idle).then_some(ControlMessage::Idle(true));
        [step, clock, caught_up, watermark, idle]
            .into_iter()
            .flatten()
    }

    /// Ignores one sender's processing time. Call this before any message is merged.
    pub(crate) fn ignore_clock(&mut self, sender: usize) {
        self.clock.remove(sender);
    }

    /// Ignores one sender's watermark. Call this before any message is merged.
    pub(crate) fn ignore_watermark(&mut self, sender: usize) {
        self.senders[sender].watermark = Timestamp::MAX;
    }

    /// Returns the merged watermark.
    pub fn watermark(&self) -> Timestamp {
        self.watermark
    }

    /// Returns whether all the senders that have not ended are idle.
    pub fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// Returns the processing time of one sender, or `None` if the sender has ended.
    pub(crate) fn clock_of(&self, sender: usize) -> Option<Timestamp> {
        self.clock.values[sender]
    }

    /// Returns the watermark of one sender.
    pub(crate) fn watermark_of(&self, sender: usize) -> Timestamp {
        self.senders[sender].watermark
    }
}

/// The minimum of one non-decreasing value for each sender.
#[derive(Debug)]
struct MinTracker<T> {
    /// The value of each sender, or `None` for a sender that has been removed.
    values: Vec<Option<T>>,
    least: T,
}

impl<T: Copy + Ord> MinTracker<T> {
    fn new(count: usize, start: T) -> Self {
        Self {
            values: vec![Some(start); count],
            least: start,
        }
    }

    /// Raises one sender's value. Returns the new minimum, if it has risen.
    fn raise(&mut self, index: usize, to: T) -> Option<T> {
        let value = self.values[index].as_mut().filter(|value| **value < to)?;
        let was_minimum = *value == self.least;
        *value = to;
        if was_minimum { self.recompute() } else { None }
    }

    /// Adds a sender whose value is the current minimum.
    fn add(&mut self) {
        self.values.push(Some(self.least));
    }

    /// Removes a sender. Returns the new minimum, if it has risen.
    fn remove(&mut self, index: usize) -> Option<T> {
        self.values[index] = None;
        self.recompute()
    }

    /// Recomputes the minimum, and returns it if it has risen.
    fn recompute(&mut self) -> Option<T> {
        self.least = self
            .values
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
            merger.end(1).collect::<Vec<_>>(),
            [
                ControlMessage::Clock(at(7)),
                ControlMessage::Watermark(at(9))
            ]
        );
        assert_eq!(
            merger.end(0).collect::<Vec<_>>(),
            [ControlMessage::Watermark(Timestamp::MAX)]
        );
    }

    #[test]
    fn an_idle_sender_holds_nobody_back_and_all_idle_is_no_end() {
        let mut merger = WatermarkMerger::new(3, None);
        let mut send = |sender, control_messages: &[ControlMessage]| {
            let mut control_messages = control_messages
                .iter()
                .map(|&message| (0, message))
                .collect();
            merger.merge(sender, &mut control_messages, at(0));
            control_messages
                .into_iter()
                .map(|(_, message)| message)
                .collect::<Vec<_>>()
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
