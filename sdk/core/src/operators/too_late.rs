//! Handles too-late elements for groupings, which group or combine by key and window, and for keyed
//! steps, which run a function with state and timers for each key.
//!
//! An element is *too late* if it arrives after the allowed lateness has passed. The step's
//! operator decides whether an element is too late. The code here counts the element, records it if
//! a test has asked for the too-late elements, and then drops it, fails the job, or sends it to the
//! step's too-late output.

use std::borrow::Cow;
use std::sync::Arc;

use crate::codec;
use crate::element::Data;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::operator::{Counters, DroppedElement, OperatorInstance};
use crate::model::batch::Batch;
use crate::model::pane::{Pane, Timing};
use crate::model::window::{Interval, TooLate};
use crate::time::Timestamp;

/// An element that is too late for one of its windows.
pub(super) struct TooLateElement<'a, T: Clone> {
    /// The key and value. A borrowed pair is cloned only if it goes to the too-late output.
    pub(super) element: Cow<'a, T>,
    pub(super) window: Interval,
    pub(super) time: Timestamp,
    pub(super) is_retraction: bool,
}

/// The too-late handling of one operator instance, whose input elements have the type `T`.
pub(super) struct TooLateHandler<T> {
    /// The next batch of the too-late output. Each element is wrapped in a `Pane`, which gives the
    /// user its window and event time. The operator adds control messages, such as watermarks, and
    /// emits it.
    pub(super) output: Batch<Pane<T>>,
    /// The number of the event that the operator has reached in a test's scripted input, such as a
    /// `TestStream`.
    pub(super) script_step: usize,
    /// Whether an error names the element's window.
    names_window: bool,
    counters: Arc<Counters>,
}

impl<T: Data> TooLateHandler<T> {
    /// Creates the handler for a keyed step. Its errors name no window, because an element can be
    /// too late for such a step by its own event time.
    pub(super) fn for_keyed_step(instance: &OperatorInstance) -> Self {
        Self {
            output: Batch::default(),
            script_step: 0,
            names_window: false,
            counters: Arc::clone(&instance.counters),
        }
    }

    /// Creates the handler for a grouping. Its errors name the window that has expired.
    pub(super) fn for_grouping(instance: &OperatorInstance) -> Self {
        Self {
            names_window: true,
            ..Self::for_keyed_step(instance)
        }
    }

    /// Counts and records a too-late element, and applies `policy`, which drops the element or
    /// fails the job. A policy of `None` adds the element to the too-late output. `watermark` is
    /// the operator's input watermark.
    ///
    /// A retraction (a flagged copy of an earlier pane) is never dropped, because that pane would
    /// then stay in the results. Under `TooLate::Drop`, a too-late retraction fails the job.
    #[cold]
    pub(super) fn handle(
        &mut self,
        late: TooLateElement<'_, T>,
        policy: Option<TooLate>,
        watermark: Timestamp,
    ) -> Result<()> {
        self.counters.late.add(1);
        self.record_for_test_kit(&late)?;
        match policy {
            Some(TooLate::Drop) if !late.is_retraction => self.counters.dropped.add(1),
            Some(_) => return Err(self.error(&late, watermark)),
            None => {
                self.output.values.push(Pane {
                    value: late.element.into_owned(),
                    window: late.window,
                    time: late.time,
                    timing: Timing::Late,
                    index: 0,
                    last: false,
                    retraction: late.is_retraction,
                });
                self.output.columns.times.push(late.time);
            }
        }
        Ok(())
    }

    /// Adds the element to the list of too-late elements that the test utilities report, if a test
    /// has asked for that list.
    fn record_for_test_kit(&self, late: &TooLateElement<'_, T>) -> Result<()> {
        if let Some(list) = self.counters.dropped_elements.get()
            && let Ok(mut list) = list.lock()
        {
            list.push(DroppedElement {
                step: self.script_step,
                window: late.window,
                time: late.time,
                encoded: codec::encode(&*late.element)?,
            });
        }
        Ok(())
    }

    /// Returns the error with which a too-late element fails the job.
    fn error(&self, late: &TooLateElement<'_, T>, watermark: Timestamp) -> Error {
        if !self.names_window {
            return too_late_error(late.time, watermark);
        }
        let problem = format!("is too late for the window {}", late.window);
        if !late.is_retraction {
            return lateness_error("an element", late.time, &problem, watermark);
        }
        let subject = "a retraction, which is never dropped,";
        lateness_error(subject, late.time, &problem, watermark).help(
            "raise `allowed_lateness`, use the global window, or keep it with `with_too_late`",
        )
    }
}

/// Returns the error for an element with the event time `time` that is too late for its step.
pub(crate) fn too_late_error(time: Timestamp, watermark: Timestamp) -> Error {
    lateness_error("an element", time, "is too late", watermark)
}

/// Returns an error of the kind [`ErrorKind::TooLate`], which says that `subject` has `problem`.
#[cold]
pub(super) fn lateness_error(
    subject: &str,
    time: Timestamp,
    problem: &str,
    watermark: Timestamp,
) -> Error {
    let cause = format!("{subject} at {time} {problem}: the watermark is {watermark}");
    Error::new(ErrorKind::TooLate, cause).help(TooLate::REMEDIES)
}
