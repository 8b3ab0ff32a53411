//! The window join, which matches values that have the same key and window.
//!
//! Each value is tagged with the input that it came from, and the inputs are then flattened and
//! grouped by key and window. Each group is then expanded into the cross product of its left and
//! right values.
//!
//! An *input number* is 0 for the left input and 1 for the right input.

use smallvec::SmallVec;

use super::{Either, Join, JoinedRow, LEFT, RIGHT};
use crate::element::{Data, Key};
use crate::error::BoxError;
use crate::graph::PCollection;
use crate::model::combine::{CombineFn, ToGroup};
use crate::model::pane::Pane;
use crate::model::window::Mode;

/// The values of both inputs for one key and window. Most keys have so few values that they need no
/// heap allocation.
type Values<V> = SmallVec<[V; 4]>;

/// A combiner that collects all values in memory, where the cross product needs them anyway. In a
/// checkpoint, it has the same name and stored form as [`ToGroup`], the combiner of `group_by_key`.
struct ToValues;

impl<V: Data> CombineFn<V> for ToValues {
    type Accumulator = Values<V>;
    type Output = Values<V>;

    #[inline]
    fn empty(&self) -> Values<V> {
        Values::new()
    }

    fn add(&self, values: &mut Values<V>, value: &V) {
        values.push(value.clone());
    }

    #[inline]
    fn add_owned(&self, values: &mut Values<V>, value: V) {
        values.push(value);
    }

    fn merge(&self, values: &mut Values<V>, mut other: Values<V>) {
        if values.len() < other.len() {
            std::mem::swap(values, &mut other);
        }
        values.extend(other);
    }

    /// Merges values that arrived later, and keeps them after `values`.
    fn append(&self, values: &mut Values<V>, later: Values<V>) {
        values.extend(later);
    }

    fn result(&self, values: &Values<V>) -> Result<Values<V>, BoxError> {
        Ok(values.clone())
    }

    #[inline]
    fn finish(&self, values: Values<V>) -> Result<Values<V>, BoxError> {
        Ok(values)
    }

    /// Returns false, because the accumulator is as large as its values.
    fn shrinks(&self) -> bool {
        false
    }

    /// Returns false, because the result depends on the order of the values.
    fn is_exact(&self) -> bool {
        false
    }

    fn name(&self) -> String {
        CombineFn::<V>::name(&ToGroup)
    }
}

/// Adds the steps of a window join.
///
/// `keeps_unmatched` says whether unmatched values are emitted, and is indexed by input number.
/// `to_output` converts a row to the result type of the inner or outer join.
#[track_caller]
pub(super) fn join<K: Key, L: Data, R: Data, T: Data>(
    join: Join<K, L, R>,
    keeps_unmatched: [bool; 2],
    to_output: impl Fn(JoinedRow<L, R>) -> Option<T> + Copy + Send + Sync + 'static,
) -> PCollection<(K, T)> {
    let pipeline = join.left.pipeline.clone();
    // An input has a sender if the user's `with_too_late` call has asked for that input's elements
    // of expired windows.
    let too_late_senders = join.too_late_senders();
    let keeps_too_late = too_late_senders.iter().any(Option::is_some);
    let [left, right] = join.tag_inputs();
    let both = left.flatten_with(right);
    let input = both.info();
    // "match" is the step's name. `None` means that no key gets a result if the input is empty.
    let groups = both.grouping("match", ToValues, None, keeps_too_late);
    let step = groups.port.step;
    if keeps_too_late {
        // Output 1 of the grouping step carries the too-late elements, whose window has expired.
        let too_late = PCollection::<Pane<_>>::at(&pipeline, step, 1);
        Join::<K, L, R>::split_too_late(too_late, &too_late_senders);
    }

    let has_unretracted_panes = !input.bounded
        && input.strategy.is_multi_pane()
        && input
            .strategy
            .mode
            .is_some_and(|mode| mode != Mode::Retracting);
    if keeps_too_late && too_late_senders.iter().any(Option::is_none) {
        pipeline.builder().add_validation_error(
            step,
            "missing_too_late",
            "the too-late elements of only one input are kept, and those of the other would be \
             lost",
            "call `with_too_late` on both inputs, or on neither",
        );
    } else if has_unretracted_panes {
        pipeline.builder().add_validation_error(
            step,
            "join_needs_retractions",
            "the join's windows have several panes that do not retract, so rows would be missed or \
             repeated",
            "make the windows `retracting()`, or leave out early firings and lateness",
        );
    }

    groups.flat_map(move |(key, values)| cross_product(key, values, keeps_unmatched, to_output))
}

/// Moves the left values to the front, and returns their number.
#[inline]
fn partition_by_input<L: Clone, R: Clone>(values: &mut [Either<L, R>]) -> usize {
    let mut left_count = 0;
    // The arithmetic on input numbers keeps this hot loop free of branches.
    for index in 0..values.len() {
        values.swap(left_count, index);
        left_count += 1 - values[left_count].input_number();
    }
    left_count
}

/// Returns the output for one key and window: every left value paired with every right value.
#[inline]
fn cross_product<K: Key, L: Data, R: Data, T>(
    key: K,
    mut values: Values<Either<L, R>>,
    keeps_unmatched: [bool; 2],
    to_output: impl Fn(JoinedRow<L, R>) -> Option<T>,
) -> impl Iterator<Item = (K, T)> {
    let left_count = partition_by_input(&mut values);
    let right_count = values.len() - left_count;
    // If an input has no values and the other input's unmatched values are kept, the empty input
    // contributes a single `None` to the product.
    let left_choices = if keeps_unmatched[RIGHT] {
        left_count.max(1)
    } else {
        left_count
    };
    let right_choices = if keeps_unmatched[LEFT] {
        right_count.max(1)
    } else {
        right_count
    };
    let mut remaining_rows = if values.is_empty() {
        0
    } else {
        left_choices * right_choices
    };
    let mut left_index = 0;
    let mut right_index = 0;
    std::iter::from_fn(move || {
        if remaining_rows == 0 {
            return None;
        }
        remaining_rows -= 1;
        let (left_values, right_values) = values.split_at(left_count);
        let left = left_values
            .get(left_index)
            .cloned()
            .and_then(Either::into_left);
        let right = right_values
            .get(right_index)
            .cloned()
            .and_then(Either::into_right);
        right_index += 1;
        if right_index == right_choices {
            right_index = 0;
            left_index += 1;
        }
        Some((key.clone(), to_output((left, right))?))
    })
}
