//! The progress of several inputs taken together.

use crate::batch::Mark;
use crate::time::Timestamp;

/// Merges the marks of several senders: the watermark, the clock and the script step are each the
/// least over the senders that have not ended.
#[derive(Debug)]
pub struct Frontier {
    watermark: Least<Timestamp>,
    clock: Least<Timestamp>,
    step: Least<Option<u64>>,
}

impl Frontier {
    /// The frontier of `senders` inputs that have sent nothing.
    pub fn new(senders: usize) -> Self {
        Self {
            watermark: Least::new(senders, Timestamp::MIN),
            clock: Least::new(senders, Timestamp::MIN),
            step: Least::new(senders, None),
        }
    }

    /// Rewrites one sender's marks as those of the merged input, dropping the ones that move nothing.
    /// [`Mark::Settled`] is dropped too, since it says nothing about the other senders.
    pub fn merge(&mut self, sender: usize, marks: &mut Vec<(usize, Mark)>) {
        marks.retain_mut(|(_, mark)| {
            let merged = match *mark {
                Mark::Watermark(time) => self.watermark.raise(sender, time).map(Mark::Watermark),
                Mark::Clock(time) => self.clock.raise(sender, time).map(Mark::Clock),
                Mark::Step(step) => self.step.raise(sender, Some(step)).flatten().map(Mark::Step),
                Mark::Settled => None,
            };
            merged.map(|merged| *mark = merged).is_some()
        });
    }

    /// Leaves a sender out from now on, and returns the marks that only it was holding back.
    pub fn end(&mut self, sender: usize) -> impl Iterator<Item = Mark> + use<> {
        let step = self.step.leave(sender).flatten().map(Mark::Step);
        let clock = self.clock.leave(sender).map(Mark::Clock);
        let watermark = self.watermark.raise(sender, Timestamp::MAX).map(Mark::Watermark);
        [step, clock, watermark].into_iter().flatten()
    }

    /// The clock of one sender, unless it has ended.
    pub(crate) fn clock_of(&self, sender: usize) -> Option<Timestamp> {
        self.clock.each[sender]
    }

    /// The watermark of one sender.
    pub fn watermark_of(&self, sender: usize) -> Timestamp {
        self.watermark.each[sender].unwrap_or(Timestamp::MAX)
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
        let mut frontier = Frontier::new(2);
        let mut fast = vec![(0, Mark::Clock(at(7))), (3, Mark::Watermark(at(9)))];
        frontier.merge(0, &mut fast);
        assert_eq!(fast, []);

        let mut slow = vec![(1, Mark::Watermark(at(4))), (2, Mark::Watermark(at(3)))];
        frontier.merge(1, &mut slow);
        assert_eq!(slow, [(1, Mark::Watermark(at(4)))]);

        assert_eq!(Vec::from_iter(frontier.end(1)), [Mark::Clock(at(7)), Mark::Watermark(at(9))]);
        assert_eq!(Vec::from_iter(frontier.end(0)), [Mark::Watermark(Timestamp::MAX)]);
    }
}
