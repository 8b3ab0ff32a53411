//! States windows and pane settings for the steps that follow.
//!
//! Windows depend on time alone, so they are left for the grouping to assign unless a step before it
//! could tell. A sliding window then costs one element in the shuffle, and not one for each window.

use std::sync::Arc;
use std::time::Duration;

use crate::element::Element;
use crate::error::{Error, Result};
use crate::graph::PCollection;
use crate::graph::operator::{Context, Flow, Operator};
use crate::graph::{Kind, OperatorFactory, StepBody};
use crate::model::batch::{AnyBatch, Batch, Cursor};
use crate::model::window::{ByElement, Interval, Window, WindowFn};
use crate::operators::each_batch::EachBatch;

/// Gives each element its window, with a copy for each further one.
struct Assign<T> {
    function: Arc<dyn WindowFn>,
    input: Cursor<T>,
    assigned: Vec<Interval>,
    batch_size: usize,
}

impl<T: Element + Clone> Operator for Assign<T> {
    fn push(&mut self, _: usize, batch: AnyBatch, cx: &mut Context<'_>) -> Result<Flow> {
        self.input = batch.typed()?.into();
        self.resume(cx)
    }

    fn resume(&mut self, cx: &mut Context<'_>) -> Result<Flow> {
        let (mut values, mut rows, mut windows) = (Vec::new(), Vec::new(), Vec::new());
        for (row, value) in (self.input.row()..).zip(&mut self.input.values) {
            self.function
                .assign_checked(self.input.columns.time(row), &mut self.assigned)?;
            values.extend(std::iter::repeat_n(value, self.assigned.len()));
            rows.resize(values.len(), row as u32);
            windows.append(&mut self.assigned);
            if values.len() >= self.batch_size {
                break;
            }
        }
        let control_messages = self.input.take_marks(self.input.row());
        let mut columns = self.input.columns.select_with(
            &rows,
            &self.input.columns.control_messages[control_messages],
        );
        columns.windows = windows;
        cx.emit(0, Batch { values, columns });
        Ok(if self.input.values.len() == 0 {
            Flow::Ready
        } else {
            Flow::More
        })
    }
}

impl<T: Element + Clone> PCollection<T> {
    /// Puts the elements in windows, and says when and how later groupings emit their panes.
    ///
    /// An element in several windows counts as one element in each, for every step that follows.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let clicks = pipeline.create([at("12:00"), at("12:04"), at("12:08")]).with_timestamps(|&time| time);
    /// let visits = clicks.window_into(Window::sessions(mins(5))).count_globally().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(visits.take(), [3]);
    /// ```
    #[track_caller]
    pub fn window_into(self, window: Window) -> Self {
        let function = window.function.clone();
        let factory: OperatorFactory = Arc::new(move |setup| {
            Ok(match &function {
                None => Box::new(EachBatch::new(Ok)),
                Some(function) if setup.needs.windows && !function.is_global() => {
                    Box::new(Assign::<T> {
                        function: Arc::clone(function),
                        input: Cursor::default(),
                        assigned: Vec::new(),
                        batch_size: setup.instance.tuning.batch_size,
                    })
                }
                Some(_) => Box::new(EachBatch::new(|mut batch| {
                    batch.columns.windows = Vec::new();
                    Ok(batch)
                })),
            })
        });
        let too_late = self.too_late.clone();
        let mut windowed = self.then(
            "window_into",
            Kind::Window(window),
            StepBody::Fused(factory),
        );
        windowed.too_late = too_late;
        windowed
    }

    /// Puts each element in a window from its time until its own gap has passed. A key's windows merge where they overlap, as
    /// [sessions](Window::sessions) do. State the other settings with [`Window::inherited`].
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let visits = TestStream::new().element("film".to_string(), at("12:00")).element("page".into(), at("13:00"));
    /// let sessions = pipeline.read(visits).sessions_by(|page| if page == "film" { hours(2) } else { mins(5) });
    /// let sizes = sessions.count_globally().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sizes.take(), [2]);
    /// ```
    #[track_caller]
    pub fn sessions_by(self, gap: impl Fn(&T) -> Duration + Send + Sync + 'static) -> Self {
        let too_late = self.too_late.clone();
        let mut windowed = self.each_batch(
            "sessions_by",
            Kind::Window(Window::new(ByElement)),
            move |mut batch: Batch<T>| {
                let times = (0..).map(|row| batch.columns.time(row));
                let windows = Vec::from_iter(
                    batch
                        .values
                        .iter()
                        .zip(times)
                        .map(|(value, time)| Interval::new(time, time + gap(value))),
                );
                if let Some(empty) = windows.iter().find(|window| window.start >= window.end) {
                    return Err(Error::failed(format_args!(
                        "the element at {} has no gap",
                        empty.start
                    ))
                    .help("give at least a microsecond"));
                }
                batch.columns.windows = windows;
                Ok(batch)
            },
        );
        windowed.too_late = too_late;
        windowed
    }
}
