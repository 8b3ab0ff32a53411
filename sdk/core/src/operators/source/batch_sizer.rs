//! Sizes a source's batches (the groups of elements that it emits as a unit) by how long the later
//! steps take to process them.
//!
//! A job that is asked to stop first processes the batches in flight, but gives up when no batch
//! has moved between steps for the time set by `--stop-timeout`. With a slow step, one large batch
//! can take longer than that timeout, and the job would lose the elements in flight if their source
//! cannot go back to read them again, as a channel cannot. So such a source starts with small
//! batches, which grow only while the later steps keep up.
//!
//! A batch is *full* when it has reached the current size. The measure is a full batch's *delay*:
//! the wall-clock time from emitting the batch to the source's next read. Backpressure from any
//! later step lengthens that delay.

use std::time::Duration;

use crate::connector::source::{Rereading, SourceInfo};
use crate::time::Timestamp;

/// The size of the first batches.
const INITIAL_SIZE: usize = 16;

/// The minimum time between two doublings. The queues between stages accept the first few batches
/// at once, so backpressure needs some time to reach the source.
const GROWTH_INTERVAL: Duration = Duration::from_millis(50);

/// The delay beyond which the size is halved.
const SLOW_DELAY: Duration = Duration::from_secs(1);

/// The longest delay at which the size still doubles. It is half of [`SLOW_DELAY`], so that the
/// delay of a batch of twice the size does not exceed that limit.
const PROMPT_DELAY: Duration = Duration::from_millis(500);

/// The size at which one source instance emits a batch.
pub(super) struct BatchSizer {
    size: usize,
    /// The job's batch size, which `size` never exceeds.
    max_size: usize,
    /// Whether `size` follows the delays. Otherwise it stays at `max_size`.
    is_adaptive: bool,
    /// The time at which a full batch was emitted, if the source has not read since.
    full_batch_emitted_at: Option<Timestamp>,
    /// The earliest time at which `size` may double again.
    next_growth: Timestamp,
}

impl BatchSizer {
    /// Creates the sizer for a source. Only an unbounded source that can never be read again gets
    /// batches smaller than `max_size`.
    pub(super) fn new(info: &SourceInfo, max_size: usize) -> Self {
        let is_adaptive = !info.bounded && info.rereading == Rereading::Never;
        let size = if is_adaptive {
            INITIAL_SIZE.min(max_size)
        } else {
            max_size
        };
        Self {
            size,
            max_size,
            is_adaptive,
            full_batch_emitted_at: None,
            next_growth: Timestamp::MIN,
        }
    }

    /// Returns the number of elements at which a batch is full.
    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// Records that the source emits a batch of `length` elements. Only a full batch is measured.
    pub(super) fn record_batch(&mut self, length: usize, now: Timestamp) {
        if self.is_adaptive && length >= self.size {
            self.full_batch_emitted_at = Some(now);
        }
    }

    /// Adjusts the size by the delay of the last full batch. Call this before the source reads.
    pub(super) fn adjust(&mut self, now: Timestamp) {
        let Some(emitted_at) = self.full_batch_emitted_at.take() else {
            return;
        };
        if now > emitted_at + SLOW_DELAY {
            self.size = (self.size / 2).max(1);
        } else if now <= emitted_at + PROMPT_DELAY && now >= self.next_growth {
            self.size = self.size.saturating_mul(2).min(self.max_size);
            self.next_growth = now + GROWTH_INTERVAL;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connector::source::Watermark;

    /// A sizer with a simulated wall clock.
    struct Simulation {
        sizer: BatchSizer,
        now: Timestamp,
    }

    impl Simulation {
        fn new(info: &SourceInfo, max_size: usize) -> Self {
            Self {
                sizer: BatchSizer::new(info, max_size),
                now: Timestamp::EPOCH,
            }
        }

        /// Emits a batch that delays the next read by `millis`, and returns the next size.
        fn emit(&mut self, length: usize, millis: u64) -> usize {
            self.sizer.record_batch(length, self.now);
            self.now = self.now + Duration::from_millis(millis);
            self.sizer.adjust(self.now);
            self.sizer.size()
        }

        /// Emits one full batch for each delay, and returns the size after each.
        fn emit_full<const N: usize>(&mut self, delays: [u64; N]) -> [usize; N] {
            delays.map(|millis| self.emit(self.sizer.size(), millis))
        }
    }

    fn channel() -> SourceInfo {
        SourceInfo {
            rereading: Rereading::Never,
            ..SourceInfo::unbounded(Watermark::None)
        }
    }

    #[test]
    fn prompt_batches_double_at_most_every_50_ms_up_to_the_batch_size() {
        let mut source = Simulation::new(&channel(), 100);
        assert_eq!(source.sizer.size(), 16);
        assert_eq!(
            source.emit_full([1, 0, 49, 1, 500, 50]),
            [32, 32, 32, 64, 100, 100]
        );
        assert_eq!(BatchSizer::new(&channel(), 3).size(), 3);
    }

    #[test]
    fn batches_that_take_more_than_a_second_halve_down_to_one_element() {
        let mut source = Simulation::new(&channel(), 500);
        assert_eq!(source.emit_full([501, 1000]), [16, 16]);
        assert_eq!(source.emit_full([1001; 5]), [8, 4, 2, 1, 1]);
        assert_eq!(source.emit_full([10]), [2]);
    }

    #[test]
    fn a_step_that_takes_50_ms_for_each_element_settles_at_16() {
        let mut source = Simulation::new(&channel(), 500);
        assert_eq!(source.emit_full([50; 3]), [32, 64, 128]);
        let sizes = [(); 5].map(|()| {
            let size = source.sizer.size();
            source.emit(size, 50 * size as u64)
        });
        assert_eq!(sizes, [64, 32, 16, 16, 16]);
    }

    #[test]
    fn only_the_first_read_after_a_full_batch_changes_the_size() {
        let mut source = Simulation::new(&channel(), 500);
        assert_eq!(source.emit(15, 100), 16);
        assert_eq!(source.emit(15, 5000), 16);
        assert_eq!(source.emit(16, 100), 32);
        assert_eq!(source.emit(0, 5000), 32);
    }

    #[test]
    fn other_sources_keep_the_batch_size() {
        let bounded = SourceInfo {
            bounded: true,
            ..channel()
        };
        let redelivering = SourceInfo {
            rereading: Rereading::Redelivery,
            ..channel()
        };
        for info in [
            bounded,
            redelivering,
            SourceInfo::unbounded(Watermark::None),
        ] {
            assert_eq!(Simulation::new(&info, 500).emit_full([5000, 1]), [500, 500]);
        }
    }
}
