//! Measures how late a step's input is, so that the job's status report can suggest an allowed
//! lateness.

use std::sync::Arc;

use crate::graph::OperatorSetup;
use crate::graph::status::{LatenessStats, window_micros};
use crate::model::batch::{Columns, ControlMessage};
use crate::model::window::{Interval, WindowFn};
use crate::time::Timestamp;

/// A collector of [`LatenessStats`]. It runs before the shuffle, where it sees every watermark.
/// After the shuffle, the watermarks that cannot affect the output may have been dropped.
pub(crate) struct LatenessTracker {
    /// The window function, if lateness is measured from the end of an element's window. Otherwise
    /// it is measured from the element's own time.
    window_fn: Option<Arc<dyn WindowFn>>,
    watermark: Timestamp,
    /// Scratch space for the windows of one element.
    assigned: Vec<Interval>,
    pub(crate) delays: LatenessStats,
}

impl LatenessTracker {
    /// Returns a tracker, or `None` if no element can be late. `by_window` is whether lateness is
    /// measured from the end of an element's window.
    pub(crate) fn new(setup: &OperatorSetup<'_>, by_window: bool) -> Option<Self> {
        // `side` is the number of the step's input that this tracker measures. `setup.input`
        // describes all the inputs combined.
        let input = setup.input_infos.get(setup.side).unwrap_or(setup.input);
        if !input.has_late_elements() || (by_window && input.strategy.window.is_global()) {
            return None;
        }
        Some(Self {
            window_fn: by_window.then(|| Arc::clone(&input.strategy.window)),
            watermark: Timestamp::MIN,
            assigned: Vec::new(),
            delays: LatenessStats::default(),
        })
    }

    /// Measures the lateness of each element in a batch. `columns` has the elements' event times
    /// and windows, and the control messages (such as watermarks), each with the row that it
    /// precedes.
    pub(crate) fn observe(&mut self, columns: &Columns) {
        let mut first = 0;
        for &(row, message) in &columns.control_messages {
            if let ControlMessage::Watermark(watermark) = message {
                self.observe_rows(columns, first..row);
                first = row;
                self.watermark = watermark;
            }
        }
        self.observe_rows(columns, first..columns.times.len());
        self.delays.measured += columns.times.len() as u64;
    }

    /// Measures the lateness of some rows that all arrived at the current watermark.
    fn observe_rows(&mut self, columns: &Columns, rows: std::ops::Range<usize>) {
        let watermark = self.watermark;
        for (row, &time) in rows
            .clone()
            .zip(columns.times.get(rows).unwrap_or_default())
            .filter(|&(_, &time)| time < watermark)
        {
            // The element is late once the watermark has reached `end`. The `windows` column is
            // filled only if an earlier step has assigned windows.
            let end = match (&self.window_fn, columns.windows.get(row)) {
                (None, _) => time.plus(1),
                (_, Some(window)) => window.end,
                (Some(window_fn), None) => {
                    self.assigned.clear();
                    window_fn.assign(time, &mut self.assigned);
                    self.assigned
                        .iter()
                        .map(|window| window.end)
                        .min()
                        .unwrap_or(Timestamp::MAX)
                }
            };
            if end <= watermark {
                // `needs` is a histogram of the allowed lateness, in microseconds, that would have
                // kept each late element.
                self.delays.late += 1;
                self.delays
                    .needs
                    .add(window_micros(Interval::new(end, watermark)) as f64 + 1.0);
            }
        }
    }
}
