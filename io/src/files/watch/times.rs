//! Compares the modification times of files, which tools such as `tar` round down to the second.

use panewise_sdk::time::Timestamp;

const MICROS_PER_SECOND: i64 = 1_000_000;

/// Returns whether a modification time has a fraction of a second. Different files often share a
/// time without one, as when they are unpacked from archives.
pub(super) fn is_precise(time: Timestamp) -> bool {
    time.as_micros() % MICROS_PER_SECOND != 0
}

/// Returns whether `time` is `original` without its fraction of a second.
pub(super) fn is_rounded_down(time: Timestamp, original: Timestamp) -> bool {
    let second = |time: Timestamp| time.as_micros().div_euclid(MICROS_PER_SECOND);
    !is_precise(time) && second(time) == second(original)
}
