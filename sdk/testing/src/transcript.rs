//! What a transform made of a script, to snapshot or to assert on.

use std::fmt::{self, Debug, Display};
use std::ops::Range;

use panewise_sdk::Result;
use panewise_sdk::pane::{Pane, Timing};
use panewise_sdk::sink::Recorded;
use panewise_sdk::time::Timestamp;
use panewise_sdk::window::Interval;

use super::trial::Net;
use panewise_diagram::{Entry, Sheet, TimeStyle};

/// The panes of a transform. It prints as a table with one pane a line, for `insta::assert_snapshot!`.
///
/// A failed assertion prints that table too. Assertions leave out retractions and ignore order.
pub struct Transcript<U> {
    pub(super) sheet: Sheet,
    pub(super) records: Vec<Recorded<U>>,
    pub(super) net: Result<Net<U>>,
}

impl<U> Transcript<U> {
    /// Every pane and retraction, as they were emitted.
    pub fn panes(&self) -> impl Iterator<Item = &Pane<U>> {
        self.records.iter().map(|record| &record.pane)
    }

    /// How many elements were too late, counting each once for each window that it missed.
    pub fn too_late(&self) -> usize {
        self.sheet
            .lines
            .iter()
            .filter(|line| matches!(line.entry, Entry::TooLate { .. }))
            .count()
    }

    /// What stands at the end: the final values of each window, as `final_values` gives them. For discarding
    /// panes, that is what the transform makes of a window's whole content.
    ///
    /// # Panics
    /// If the output has none: it is a log of changes, or `final_values` would refuse it.
    #[track_caller]
    pub fn net(&self) -> &[(Interval, U)] {
        match &self.net {
            Ok(net) => &net.0,
            Err(error) => panic!("{error}"),
        }
    }

    /// The picture of the panes. See [`Sheet::to_svg`].
    pub fn to_svg(&self) -> String {
        self.sheet.to_svg()
    }

    fn values(&self, wanted: impl Fn(&Pane<U>) -> bool) -> Vec<&U> {
        self.panes()
            .filter(|pane| !pane.retraction && wanted(pane))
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
        let what = format!("the panes of {}", TimeStyle::Clock.window(window));
        self.assert_values(&what, self.values(|pane| pane.window == window), expected)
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

    #[track_caller]
    fn assert_values(
        &self,
        what: &str,
        mut unexpected: Vec<&U>,
        expected: impl IntoIterator<Item = U>,
    ) -> &Self {
        let is_missing = |value: &U| {
            unexpected
                .iter()
                .position(|other| *other == value)
                .map(|at| unexpected.remove(at))
                .is_none()
        };
        let missing = Vec::from_iter(expected.into_iter().filter(is_missing));
        assert!(
            missing.is_empty() && unexpected.is_empty(),
            "{what} are not as expected\n   missing: {missing:?}\nunexpected: {unexpected:?}\n\n{self}"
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
