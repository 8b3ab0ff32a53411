//! Retractions through later groupings.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use panewise::combine::{Max, Sum};
use panewise::prelude::*;

use crate::support::{failure, failure_on, output, setups};

fn each_element() -> Window {
    Window::fixed(hours(1))
        .trigger(AtCount(1).repeat())
        .on_time_pane(Emit::IfNonempty)
        .retracting()
}

fn script(points: &[(char, i64)]) -> TestStream<(char, i64)> {
    points.iter().fold(TestStream::new(), |script, &point| {
        script.element(point, at("12:00"))
    })
}

/// The values that a collection shows one after another, which must be the same in every setup.
fn shown(
    points: &[(char, i64)],
    transform: impl Fn(PCollection<(char, i64)>) -> PCollection<i64>,
) -> Vec<Vec<i64>> {
    let run = |options| {
        let pipeline = Pipeline::new();
        let panes = transform(pipeline.read(script(points)))
            .with_panes()
            .filter(|pane| !pane.retraction);
        let values = panes.map(|pane| pane.value).collect();
        pipeline.run(&options).unwrap();
        values.take()
    };
    setups().map(run).collect()
}

#[test]
fn a_sum_over_two_keys_goes_from_12_to_13_without_showing_7() {
    let points = [('a', 7), ('b', 5), ('b', 1)];
    let total = |points: PCollection<_>| {
        points
            .window_into(each_element())
            .sum_per_key()
            .values()
            .sum_globally()
    };
    insta::assert_snapshot!(script(&points).panes_of(total), @r"
    cause         window          pane      value
    a 7 at 12:00  [12:00, 13:00)  #0 early  + 7
    b 5 at 12:00  [12:00, 13:00)  #0 early  - 7
                  [12:00, 13:00)  #1 early  + 12
    b 1 at 12:00  [12:00, 13:00)  #1 early  - 12
                  [12:00, 13:00)  #2 early  + 13
    ");
    // Keys interleave freely, but the total only ever rises.
    assert!(
        shown(&points, total)
            .iter()
            .all(|totals| totals.is_sorted_by(|a, b| a < b) && totals.ends_with(&[13]))
    );
}

#[test]
fn an_update_shows_no_dip_although_it_is_forked_expanded_and_reshuffled() {
    let totals = shown(&[('a', 1); 12], |points| {
        let [even, odd] = points
            .window_into(each_element())
            .sum_per_key()
            .values()
            .partition(|n| *n as usize % 2);
        even.flatten_with(odd)
            .flat_map(|n| [n; 5])
            .reshuffle()
            .sum_globally()
    });
    // Evaluation may wait for the rest of a batch, so totals can be skipped, but none is a part of
    // one.
    let is_whole = |totals: &Vec<i64>| {
        totals.is_sorted_by(|a, b| a < b) && totals.iter().all(|total| total % 5 == 0)
    };
    assert!(
        totals
            .iter()
            .all(|totals| is_whole(totals) && totals.ends_with(&[60])),
        "{totals:?}"
    );
}

#[test]
fn every_built_in_combiner_and_a_group_forget_what_is_retracted() {
    let points = [('a', 9), ('b', 4), ('c', 4), ('a', -8), ('c', 2), ('d', 1)];
    let totals = |pipeline: &Pipeline| {
        pipeline
            .read(script(&points))
            .window_into(each_element())
            .sum_per_key()
            .values()
    };
    let with_inverse = output(|pipeline| {
        let all = totals(pipeline).aggregate_globally(|a| {
            (
                a.count(),
                a.sum(|&n| n),
                a.mean(|&n| n as f64 / 4.0),
                a.distinct(|&n| n),
            )
        });
        all.final_values().map(|all| format!("{all:?}"))
    });
    assert_eq!(with_inverse, ["(4, 12, Some(0.75), [1, 4, 6])"]);

    let without = output(|pipeline| {
        totals(pipeline)
            .aggregate_globally(|a| (a.min(|&n| n), a.max(|&n| n), a.top(3, |&n| n)))
            .final_values()
    });
    assert_eq!(without, [(Some(1), Some(6), vec![6, 4, 1])]);

    let groups = output(|pipeline| {
        totals(pipeline)
            .key_by(|n| n % 2)
            .group_by_key()
            .final_values()
            .map(|group| format!("{group:?}"))
    });
    assert_eq!(groups, ["(0, [4, 6])", "(1, [1, 1])"]);
}

#[test]
fn a_window_whose_values_are_all_retracted_leaves_nothing_and_starts_afresh() {
    let sizes = script(&[('a', 1), ('a', 1), ('b', 1)]).panes_of(|points| {
        points
            .window_into(each_element())
            .sum_per_key()
            .values()
            .count_per_element()
    });
    insta::assert_snapshot!(sizes, @r"
    cause         key  window          pane      value
    a 1 at 12:00  1    [12:00, 13:00)  #0 early  + 1
    a 1 at 12:00  1    [12:00, 13:00)  #0 early  - 1
                  2    [12:00, 13:00)  #0 early  + 1
    b 1 at 12:00  1    [12:00, 13:00)  #0 early  + 1
    ");
}

/// A session's first pane is retracted long after the watermark has passed that pane's time.
#[test]
fn a_standing_pane_holds_the_watermark_until_it_is_retracted() {
    let visit = TestStream::new()
        .element(1, at("12:00"))
        .advance_clock(mins(1));
    let visit = (1..5).fold(visit, |script, n| {
        script
            .element(1, at("12:00") + mins(4 * n))
            .watermark(at("12:00") + mins(4 * n))
    });
    let transcript = visit.panes_of(|clicks| {
        let sessions = Window::sessions(mins(5))
            .trigger(AtWatermark.early(AtPeriod(mins(1))))
            .retracting();
        clicks
            .window_into(sessions)
            .count_globally()
            .window_into(Window::fixed(mins(1)))
            .sum_globally()
    });
    assert_eq!(
        (transcript.too_late(), transcript.net()),
        (0, &[(Interval::new(at("12:20"), at("12:21")), 5)][..])
    );
}

#[test]
fn a_retraction_that_matches_nothing_is_an_error() {
    fn tainted(pipeline: &Pipeline) -> PCollection<i64> {
        let calls = AtomicU64::new(0);
        let sums = pipeline
            .read(script(&[('a', 1), ('a', 1)]))
            .window_into(each_element())
            .sum_per_key();
        sums.map(move |(_, sum)| sum + 10 * calls.fetch_add(1, SeqCst) as i64)
    }
    let with_multiset = failure(|pipeline| {
        tainted(pipeline)
            .combine_globally(Max)
            .named("second")
            .discard()
    });
    let direct = RunOptions::default().with_runner("direct");
    assert_eq!(
        failure_on(&direct, |pipeline| tainted(pipeline)
            .combine_globally(Sum)
            .named("second")
            .discard()),
        with_multiset
    );
    insta::assert_snapshot!(with_multiset, @r"
    step `second/combine` (HERE): a retraction matches no value in its key and window
      help: every closure between a retracting step and this one must be deterministic, so that a retraction maps to the same value as the element that it cancels; look for clocks, random numbers, counters and HashSet order. A `Change::Retract` must follow an equal insertion in the same window
    ");
}

/// A user's combiner that counts its work: the least value, or with an inverse the sum.
struct Metered {
    has_inverse: bool,
    calls: Arc<AtomicU64>,
}

impl CombineFn<u32> for Metered {
    type Accumulator = Option<u32>;
    type Output = Option<u32>;

    fn empty(&self) -> Option<u32> {
        None
    }
    fn add(&self, total: &mut Option<u32>, &value: &u32) {
        self.calls.fetch_add(1, SeqCst);
        *total = Some(total.map_or(value, |total| {
            if self.has_inverse {
                total + value
            } else {
                total.min(value)
            }
        }));
    }
    fn merge(&self, total: &mut Option<u32>, other: Option<u32>) {
        other.iter().for_each(|value| self.add(total, value));
    }
    fn result(&self, total: &Option<u32>) -> Result<Option<u32>, BoxError> {
        Ok(*total)
    }
    fn has_inverse(&self) -> bool {
        self.has_inverse
    }
    fn retract(&self, total: &mut Option<u32>, value: &u32) -> Result<(), BoxError> {
        self.calls.fetch_add(1, SeqCst);
        *total = total.map(|total| total - value);
        Ok(())
    }
}

#[test]
fn a_hot_key_costs_a_users_combiner_a_bounded_amount_of_work_for_each_change() {
    for (has_inverse, expected, most_calls) in
        [(true, (2_500..5_000).sum(), 1), (false, 2_500, 16 * 4)]
    {
        let (pipeline, calls) = (Pipeline::new(), Arc::new(AtomicU64::new(0)));
        let changes = (0..5_000)
            .map(Change::Insert)
            .chain((0..2_500).map(Change::Retract));
        let values = pipeline
            .read(FromStream::new(futures::stream::iter(changes)))
            .apply_changes();
        let running = values.window_into(
            Window::global()
                .trigger(AtCount(1).repeat())
                .on_time_pane(Emit::IfNonempty),
        );
        let panes = running
            .combine_globally(Metered {
                has_inverse,
                calls: Arc::clone(&calls),
            })
            .with_panes()
            .collect();
        pipeline
            .run(&RunOptions::default().with_batch_size(1))
            .unwrap();

        let panes = panes.take();
        assert_eq!(
            (panes.len(), panes.last().unwrap().value),
            (2 * 7_500 - 1, Some(expected))
        );
        assert!(calls.load(SeqCst) <= 7_500 * most_calls, "{calls:?}");
    }
}
