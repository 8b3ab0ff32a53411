//! [`Transcript`]: the panes that a transform emitted for a script, for snapshots and assertions.
//!
//! A *script* is a test input that lists elements, watermarks and advances of processing time. A
//! *retraction* is a flagged copy of an earlier pane, which cancels that pane. An element is *too
//! late* if its window had expired.

use std::fmt::{self, Debug, Display};
use std::ops::Range;

use panewise_diagram::{Entry, Sheet, TimeStyle};
use panewise_sdk::Result;
use panewise_sdk::pane::{Pane, Timing};
use panewise_sdk::sink::Recorded;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

use crate::script_run::NetResult;

/// The panes that a transform emitted. A transcript prints as a table with one pane on each line,
/// which suits `insta::assert_snapshot!`.
///
/// A failed assertion prints that table too. Assertions leave out retractions and ignore order.
pub struct Transcript<U> {
    /// The script and the panes as text, for the table and the picture.
    pub(super) sheet: Sheet,
    /// The panes and retractions, in the order in which they were emitted.
    pub(super) records: Vec<Recorded<U>>,
    /// The net result (the values that no retraction has cancelled), or the reason why the output
    /// has none.
    pub(super) net: Result<NetResult<U>>,
}

impl<U> Transcript<U> {
    /// Returns every pane and retraction, in the order in which they were emitted.
    pub fn panes(&self) -> impl Iterator<Item = &Pane<U>> {
        self.records.iter().map(|record| &record.pane)
    }

    /// Returns the number of too-late elements. An element counts once for each window it missed.
    pub fn too_late(&self) -> usize {
        self.sheet
            .lines
            .iter()
            .filter(|line| matches!(line.entry, Entry::TooLate { .. }))
            .count()
    }

    /// Returns the net result: the values of each window that remain once all panes and retractions
    /// have been applied, as the transform `final_values` gives them. In discarding mode, the net
    /// result is what the transform gives if each window fires once, with all its elements.
    ///
    /// # Panics
    /// If the output has no net result, because a step such as `with_panes` has turned its panes
    /// and retractions into ordinary records (a changelog), or because `final_values` on it would
    /// fail validation.
    #[track_caller]
    pub fn net(&self) -> &[(Interval, U)] {
        match &self.net {
            Ok(net) => &net.values,
            Err(error) => panic!("{error}"),
        }
    }

    /// Returns the picture of the panes. See [`Sheet::to_svg`].
    pub fn to_svg(&self) -> String {
        self.sheet.to_svg()
    }

    /// Returns the values of the panes that `is_wanted` selects, without retractions.
    fn values(&self, is_wanted: impl Fn(&Pane<U>) -> bool) -> Vec<&U> {
        self.panes()
            .filter(|pane| !pane.retraction && is_wanted(pane))
            .map(|pane| &pane.value)
            .collect()
    }
}

impl<U: Debug + PartialEq> Transcript<U> {
    /// Asserts the values of all the panes of one window.
    #[track_caller]
    pub fn assert_window(
        &self,
        window: Range<Timestamp>,
        expected: impl IntoIterator<Item = U>,
    ) -> &Self {
        let window = Interval::new(window.start, window.end);
        let description = format!("the panes of {}", TimeStyle::Clock.window(window));
        self.assert_values(
            &description,
            self.values(|pane| pane.window == window),
            expected,
        )
    }

    /// Asserts the values of all the panes with one timing.
    #[track_caller]
    pub fn assert_timing(&self, timing: Timing, expected: impl IntoIterator<Item = U>) -> &Self {
        self.assert_values(
            &format!("the {timing} panes"),
            self.values(|pane| pane.timing == timing),
            expected,
        )
    }

    /// Asserts the values of the [net result](Self::net).
    #[track_caller]
    pub fn assert_net(&self, expected: impl IntoIterator<Item = U>) -> &Self {
        self.assert_values(
            "the final values",
            self.net().iter().map(|(_, value)| value).collect(),
            expected,
        )
    }

    /// Asserts that `actual` and `expected` hold the same values, in any order.
    #[track_caller]
    fn assert_values(
        &self,
        description: &str,
        actual: Vec<&U>,
        expected: impl IntoIterator<Item = U>,
    ) -> &Self {
        let mut unexpected = actual;
        let mut missing = Vec::new();
        for value in expected {
            if let Some(index) = unexpected.iter().position(|other| **other == value) {
                unexpected.remove(index);
            } else {
                missing.push(value);
            }
        }
        assert!(
            missing.is_empty() && unexpected.is_empty(),
            "{description} are not as expected\n   missing: {missing:?}\nunexpected: {unexpected:?}\n\n{self}"
        );
        self
    }
}

impl<U> Display for Transcript<U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.sheet, f)
    }
}

impl<U> Debug for Transcript<U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
