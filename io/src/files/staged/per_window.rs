//! Writes one file for each window.
//!
//! One worker thread writes all windows. It appends a window's rows to a hidden file, and continues
//! that file after the job has been stopped or has crashed. It publishes the file only when the
//! window has expired: the watermark has passed its end and its allowed lateness.

use std::time::Duration;

use panewise_sdk::checkpoint::{Attempt, Guarantee};
use panewise_sdk::sink::Written;
use panewise_sdk::transforms::PTransform;
use panewise_sdk::{Data, Error, PCollection, Result};

use super::Parts;
use crate::files::Files;
use crate::files::format::Encode;

/// A transform that writes a folder with one file for each window. [`Files::per_window`] and
/// [`Parts::per_window`] create it.
///
/// A file is named after its window, as in `20260501T120000Z-20260501T130000Z.csv`. It appears
/// once, whole, when the window has expired, so it includes the window's late panes. Elements that
/// arrive even later go into further files, whose names have `-part-` after the window.
///
/// ```no_run
/// # use panewise::prelude::*;
/// # let points = Pipeline::new().read(TestStream::new().element(('a', 3), at("12:00")));
/// let totals = points.window_into(Window::fixed(hours(1))).sum_per_key();
/// totals.apply(Csv::new("hourly").header(["team", "points"]).per_window());
/// ```
#[derive(Debug)]
#[must_use = "pass it to `apply`"]
pub struct PerWindow<F, T, E = T>(Parts<F, T, E>);

impl<F, T> Files<F, T> {
    /// Treats the path as a folder, and writes [one file for each window](PerWindow) into it.
    pub fn per_window(self) -> PerWindow<F, T> {
        self.parts().per_window()
    }
}

impl<F, T, E> Parts<F, T, E> {
    /// Writes [one file for each window](PerWindow), in each partition folder (`field=value`).
    pub fn per_window(self) -> PerWindow<F, T, E> {
        PerWindow(self)
    }

    /// Returns the sink of [`per_window`](Self::per_window), for windows with this allowed
    /// lateness. The caller must send all elements to one worker thread.
    #[doc(hidden)]
    pub fn with_window_files(mut self, lateness: Duration) -> Self {
        // Setting `window_lateness` is what selects one file for each window. `by_window` names the
        // files after their windows, and `as_one_result` refuses a folder with older output and
        // holds back a batch job's files until the job has succeeded.
        self.policy.window_lateness = Some(lateness);
        self.by_window().as_one_result()
    }

    /// Fails if `max_bytes` or `max_age` is set, because either would split a window into several
    /// files.
    pub(super) fn check_window_files(&self) -> Result<()> {
        if self.policy.max_bytes.is_none() && self.policy.max_age.is_none() {
            return Ok(());
        }
        let cause = "`per_window` writes one file for each window, whatever its size or age";
        Err(Error::refused("invalid", cause)
            .help("leave out `max_bytes` and `max_age`, or use `by_window`"))
    }
}

/// Fails if the job stores checkpoints and the sink's guarantee is not exactly-once. The sink would
/// then commit independently of the job's checkpoints, so those checkpoints could not hold the
/// unfinished files of open windows.
pub(super) fn check_guarantee(attempt: &Attempt) -> Result<()> {
    // `attempt` is the current run of the job, and `is_durable` says that it stores checkpoints.
    if !attempt.is_durable || attempt.guarantee == Guarantee::ExactlyOnce {
        return Ok(());
    }
    Err(Error::refused(
        "invalid",
        "one file for each window can only be written exactly once",
    )
    .help("leave out this step's `guarantee`"))
}

/// Returns the error for an element that has no window to name its file after.
pub(super) fn no_window() -> Error {
    let cause = "it writes one file for each window, and its input is in the global window";
    Error::refused("invalid", cause).help("put `window_into` before it")
}

impl<F, T, E> PTransform<PCollection<E>> for PerWindow<F, T, E>
where
    F: Encode<T>,
    T: panewise_sdk::Element,
    E: Data,
{
    type Output = Written;

    fn expand(self, elements: PCollection<E>) -> Written {
        // `strategy` is the input's windowing strategy, and `lateness` is its allowed lateness.
        let sink = self.0.with_window_files(elements.info().strategy.lateness);
        // The shuffle sends all elements to the sink's single worker thread.
        elements.reshuffle_locally().parallelism(1).write(sink)
    }
}
