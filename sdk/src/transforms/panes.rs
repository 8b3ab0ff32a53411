//! Views that turn the panes of a grouping into an ordinary collection.

use crate::batch::Batch;
use crate::codec;
use crate::collection::PCollection;
use crate::element::{Data, Element};
use crate::error::Error;
use crate::graph::Kind;
use crate::pane::Pane;
use crate::trigger::Never;
use crate::window::{PaneTime, Window};

impl<T: Element> PCollection<T> {
    /// The changelog: every pane and retraction as a plain record of its value, window, timing and sign.
    ///
    /// Later steps take retractions for data from here on. To read the window and still let retractions
    /// cancel, use [`map_with`](Self::map_with).
    #[track_caller]
    pub fn with_panes(self) -> PCollection<Pane<T>> {
        self.each_batch("with_panes", Kind::Changelog, |Batch { values, mut columns }| {
            let values =
                values.into_iter().enumerate().map(|(row, value)| Pane::of(value, &columns, row)).collect();
            columns.retractions = Vec::new();
            Ok(Batch { values, columns })
        })
    }
}

impl<T: Data> PCollection<T> {
    /// Each window's final value, once, when the window expires: the net result of all its panes.
    ///
    /// The result is single-pane, so any sink or grouping can read it. Its trigger is [`Never`] unless that
    /// is restated. Retractions are netted out, which keeps the standing values until then. A grouping that
    /// does not retract is told to fire only as it closes, so nothing else may read its panes.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let points = pipeline.read(TestStream::new().element(3, at("12:00")).element(4, at("12:01")));
    /// let running = points.window_into(Window::fixed(mins(5)).trigger(AtCount(1).repeat()).retracting()).sum_globally();
    /// let totals = running.final_values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(totals.take(), [7]);
    /// ```
    #[track_caller]
    pub fn final_values(self) -> Self {
        if !self.pipeline.draft().shape(self.port).has_retractions() {
            return self.each_batch("final_values", Kind::Finals, Ok);
        }
        let _nesting = self.pipeline.nest("final_values");
        // Any key serves under which a retraction meets its original.
        self.try_map(|value| Ok::<_, Error>((codec::key_group(&value)?, value)))
            .window_into(Window::inherited().trigger(Never).pane_time(PaneTime::End))
            .group_by_key()
            .flat_map(|(_, standing)| standing)
    }
}
