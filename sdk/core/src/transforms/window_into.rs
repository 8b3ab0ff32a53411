//! Transforms that set the windowing strategy for the steps that follow.
//!
//! A window function depends only on an element's event time. So unless a step before the next
//! *grouping* (a step that groups by key and window) needs the windows, `window_into` leaves the
//! assignment to the grouping. An element in sliding windows is then shuffled once, instead of once
//! per window.
//!
//! Elements move between steps in *batches*, which are like Beam's bundles. A batch's `columns`
//! hold the event time, window and pane of each element (or *row*), and the *control messages*,
//! such as watermarks, between the elements.

use std::sync::Arc;
use std::time::Duration;

use crate::element::Element;
use crate::error::{Error, Result};
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, OperatorFactory, PCollection, StepBody};
use crate::model::batch::{AnyBatch, Batch, Cursor};
use crate::model::window::{ByElement, Interval, Window, WindowFn};
use crate::operators::each_batch::EachBatch;

/// The operator that assigns windows. It emits one copy of an element for each of its windows.
struct AssignWindows<T> {
    function: Arc<dyn WindowFn>,
    /// The input batch, and the position up to which it has been processed.
    input: Cursor<T>,
    /// A reusable buffer for the windows of one element.
    assigned: Vec<Interval>,
    batch_size: usize,
}

impl<T: Element + Clone> Operator for AssignWindows<T> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let mut values = Vec::new();
        let mut input_rows = Vec::new();
        let mut windows = Vec::new();
        for (row, value) in (self.input.row()..).zip(&mut self.input.values) {
            let time = self.input.columns.time(row);
            self.function.assign_checked(time, &mut self.assigned)?;
            values.extend(std::iter::repeat_n(value, self.assigned.len()));
            input_rows.resize(values.len(), row as u32);
            windows.append(&mut self.assigned);
            if values.len() >= self.batch_size {
                break;
            }
        }
        let message_range = self.input.take_control_messages(self.input.row());
        let messages = &self.input.columns.control_messages[message_range];
        let mut columns = self.input.columns.select_with(&input_rows, messages);
        columns.windows = windows;
        cx.emit(0, Batch { values, columns });
        // `Flow::More` asks the runner to call `resume` again. `Flow::Ready` asks for new input.
        Ok(if self.input.values.len() == 0 {
            Flow::Ready
        } else {
            Flow::More
        })
    }
}

impl<T: Element + Clone> PCollection<T> {
    /// Assigns the elements to windows, and sets when and how later groupings emit their panes.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let clicks = pipeline
    ///     .create([at("12:00"), at("12:04"), at("12:08")])
    ///     .with_timestamps(|&time| time);
    /// let visits = clicks.window_into(Window::sessions(mins(5))).count_globally().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(visits.take(), [3]);
    /// ```
    ///
    /// If an element belongs to several windows, every following step sees it once per window.
    #[track_caller]
    pub fn window_into(self, window: Window) -> Self {
        let function = window.function.clone();
        let factory: OperatorFactory = Arc::new(move |setup| {
            Ok(match &function {
                // Only the trigger or other settings change, so the elements keep their windows.
                // This operator passes each batch on unchanged.
                None => Box::new(EachBatch::new(Ok)),
                // A step before the next grouping reads the windows, so assign them here.
                Some(function) if setup.needs.windows && !function.is_global() => {
                    Box::new(AssignWindows::<T> {
                        function: Arc::clone(function),
                        input: Cursor::default(),
                        assigned: Vec::new(),
                        batch_size: setup.instance.tuning.batch_size,
                    })
                }
                // The new window is global, or the grouping will assign it. Clear the old windows.
                Some(_) => Box::new(EachBatch::new(|mut batch| {
                    batch.columns.windows = Vec::new();
                    Ok(batch)
                })),
            })
        });
        // If `with_too_late` has asked for the elements of expired windows, pass that request on to
        // the grouping that follows.
        let too_late = self.too_late.clone();
        let mut windowed = self.then(
            "window_into",
            Kind::Window(window),
            StepBody::Fused(factory),
        );
        windowed.too_late = too_late;
        windowed
    }

    /// Assigns the elements to session windows whose gap depends on the element.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let visits = TestStream::new()
    ///     .element("film".to_string(), at("12:00"))
    ///     .element("page".to_string(), at("13:00"));
    /// let sizes = pipeline
    ///     .read(visits)
    ///     .sessions_by(|page| if page == "film" { hours(2) } else { mins(5) })
    ///     .count_globally()
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sizes.take(), [2]);
    /// ```
    ///
    /// Each element's window starts at its event time and lasts for the element's `gap`. A key's
    /// overlapping windows merge, as with [`Window::sessions`].
    ///
    /// To set the trigger or other window settings, follow this call with
    /// [`window_into`](Self::window_into) and [`Window::inherited`].
    #[track_caller]
    pub fn sessions_by(self, gap: impl Fn(&T) -> Duration + Send + Sync + 'static) -> Self {
        // If `with_too_late` has asked for the elements of expired windows, pass that request on to
        // the grouping that follows.
        let too_late = self.too_late.clone();
        // `ByElement` is a merging window function that leaves the assignment to this step.
        let kind = Kind::Window(Window::new(ByElement));
        let mut windowed = self.each_batch("sessions_by", kind, move |mut batch: Batch<T>| {
            let window_of = |(row, value)| {
                let start = batch.columns.time(row);
                Interval::new(start, start + gap(value))
            };
            let windows: Vec<_> = batch.values.iter().enumerate().map(window_of).collect();
            if let Some(empty) = windows.iter().find(|window| window.start >= window.end) {
                let cause = format!("the element at {} has no gap", empty.start);
                return Err(Error::failed(cause).help("return a gap of at least one microsecond"));
            }
            batch.columns.windows = windows;
            Ok(batch)
        });
        windowed.too_late = too_late;
        windowed
    }
}
