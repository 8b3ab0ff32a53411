//! Measures how late a step's input is, so that the diagnosis can suggest an allowed lateness.

use std::sync::Arc;

use crate::graph::OperatorSetup;
use crate::graph::status::{LatenessStats, width};
use crate::model::batch::{Columns, ControlMessage};
use crate::model::window::{Interval, WindowFn};
use crate::time::Timestamp;

/// Measures [`LatenessStats`] ahead of a shuffle, where no watermark has been dropped yet.
pub(crate) struct LatenessTracker {
    /// An element is late by the end of its window, or without this by its own time.
    function: Option<Arc<dyn WindowFn>>,
    watermark: Timestamp,
    assigned: Vec<Interval>,
    pub(crate) delays: LatenessStats,
}

impl LatenessTracker {
    /// There is none if no element can be late.
    pub(crate) fn new(setup: &OperatorSetup<'_>, by_window: bool) -> Option<Self> {
        let input = setup.sides.get(setup.side).unwrap_or(setup.input);
        (input.has_late_elements() && !(by_window && input.strategy.window.is_global())).then(
            || Self {
                function: by_window.then(|| Arc::clone(&input.strategy.window)),
                watermark: Timestamp::MIN,
                assigned: Vec::new(),
                delays: LatenessStats::default(),
            },
        )
    }

    pub(crate) fn note(&mut self, columns: &Columns) {
        let mut first = 0;
        for &(at, mark) in &columns.control_messages {
            if let ControlMessage::Watermark(watermark) = mark {
                self.note_rows(columns, std::mem::replace(&mut first, at)..at);
                self.watermark = watermark;
            }
        }
        self.note_rows(columns, first..columns.times.len());
        self.delays.judged += columns.times.len() as u64;
    }

    fn note_rows(&mut self, columns: &Columns, rows: std::ops::Range<usize>) {
        let watermark = self.watermark;
        for (row, &time) in rows
            .clone()
            .zip(columns.times.get(rows).unwrap_or_default())
            .filter(|&(_, &time)| time < watermark)
        {
            let end = match (&self.function, columns.windows.get(row)) {
                (None, _) => time.plus(1),
                (_, Some(window)) => window.end,
                (Some(function), None) => {
                    self.assigned.clear();
                    function.assign(time, &mut self.assigned);
                    self.assigned
                        .iter()
                        .map(|window| window.end)
                        .min()
                        .unwrap_or(Timestamp::MAX)
                }
            };
            if end <= watermark {
                self.delays.late += 1;
                self.delays
                    .needs
                    .add(width(Interval::new(end, watermark)) as f64 + 1.0);
            }
        }
    }
}
