use std::cmp::Reverse;
use std::collections::HashSet;

use panewise::combine::{Count, Distinct, Max, Mean, Min, Sum, Top, check_laws};
use panewise::prelude::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::support::{failure, failure_on, output};

#[test]
fn the_built_in_combiners_give_their_results_in_one_pass() {
    let results = output(|pipeline| {
        let values = pipeline.create([('a', 4), ('b', -1), ('a', 9), ('a', 4), ('a', 1)]);
        values
            .aggregate_per_key(|a| {
                let extremes = (
                    a.min(|&n| n),
                    a.max(|&n| n),
                    a.top(2, |&n| n),
                    a.top(1, |&n| Reverse(n)),
                );
                (
                    a.count(),
                    a.sum(|&n| n),
                    a.mean(|&n| n),
                    extremes,
                    a.distinct(|&n| n),
                )
            })
            .map(|result| format!("{result:?}"))
    });
    assert_eq!(
        results,
        [
            "('a', (4, 18, Some(4.5), (Some(1), Some(9), [9, 4], [Reverse(1)]), [1, 4, 9]))",
            "('b', (1, -1, Some(-1.0), (Some(-1), Some(-1), [-1], [Reverse(-1)]), [-1]))",
        ]
    );
    assert_eq!(
        output(|pipeline| pipeline.create("banana".chars()).distinct()),
        ['a', 'b', 'n']
    );
}

#[test]
fn an_empty_input_has_a_global_result_and_no_other() {
    assert_eq!(
        output(|pipeline| pipeline
            .create(0..0)
            .aggregate_globally(|a| (a.count(), a.max(|&n| n)))),
        [(0, None)]
    );
    assert_eq!(
        output(|pipeline| pipeline.create(0..0).count_per_element()),
        []
    );
    let running = Window::global().trigger(AtCount(1).repeat()).retracting();
    TestStream::<u8>::new()
        .panes_of(|nothing| nothing.window_into(running.clone()).count_globally())
        .assert_net([0]);
    assert_eq!(
        output(|pipeline| pipeline.flatten::<u8>([]).count_globally()),
        [0]
    );
}

#[test]
fn an_integer_sum_fails_only_if_the_pane_does_not_fit() {
    assert_eq!(
        output(|pipeline| pipeline
            .create([i64::MAX, i64::MAX, -i64::MAX])
            .sum_globally()),
        [i64::MAX]
    );
    insta::assert_snapshot!(failure(|pipeline| pipeline.create([('a', 200_u8), ('a', 100)]).sum_per_key().discard()), @r"
    step `sum_per_key` (HERE): the sum 300 does not fit in `u8`
      help: convert the values to a wider type before the sum
    ");
}

#[test]
fn a_float_sum_is_the_same_to_the_last_bit_however_it_runs() {
    let values = || (0..300).map(|n| [1e18, 0.1, -1e18][n % 3]);
    assert_eq!(
        output(|pipeline| pipeline.create(values()).sum_globally().map(f64::to_bits)),
        [10_f64.to_bits()]
    );
}

#[test]
fn nan_is_not_lost_among_the_extremes() {
    let extremes = output(|pipeline| {
        let all = pipeline
            .create([1.0, f64::NAN, 2.0])
            .aggregate_globally(|a| (a.min(|&x| x), a.max(|&x| x), a.top(2, |&x| x)));
        all.map(|extremes| format!("{extremes:?}"))
    });
    assert_eq!(extremes, ["(Some(NaN), Some(NaN), [NaN, 2.0])"]);
}

/// Holds a combiner that allows for ties to the laws all the same, on values where ties cannot
/// show.
struct Strictly<C>(C);

impl<V, C: CombineFn<V>> CombineFn<V> for Strictly<C> {
    type Accumulator = C::Accumulator;
    type Output = C::Output;

    fn empty(&self) -> C::Accumulator {
        self.0.empty()
    }
    fn add(&self, accumulator: &mut C::Accumulator, value: &V) {
        self.0.add(accumulator, value);
    }
    fn merge(&self, accumulator: &mut C::Accumulator, other: C::Accumulator) {
        self.0.merge(accumulator, other);
    }
    fn result(&self, accumulator: &C::Accumulator) -> Result<C::Output, BoxError> {
        self.0.result(accumulator)
    }
}

#[test]
fn every_built_in_combiner_obeys_the_laws() {
    for seed in 0..50 {
        let mut random = SmallRng::seed_from_u64(seed);
        let integers =
            Vec::from_iter((0..random.random_range(0..12)).map(|_| random.random_range(-5..5_i64)));
        let floats = Vec::from_iter(
            integers
                .iter()
                .map(|&n| n as f64 * 10_f64.powi(random.random_range(-30..30))),
        );
        check_laws(&(Count, Sum, Mean, Distinct), &integers).unwrap();
        check_laws(&Strictly((Min, Max, Top(0), Top(3))), &integers).unwrap();
        check_laws(&(Sum, Mean), &floats).unwrap();
    }
}

/// Its merge forgets to weigh the two means.
struct MeanOfMeans;

impl CombineFn<u32> for MeanOfMeans {
    type Accumulator = (u32, u32);
    type Output = u32;

    fn empty(&self) -> (u32, u32) {
        (0, 0)
    }
    fn add(&self, (total, count): &mut (u32, u32), value: &u32) {
        (*total, *count) = (*total + value, *count + 1);
    }
    fn merge(&self, mine: &mut (u32, u32), theirs: (u32, u32)) {
        *mine = (mine.0 / mine.1.max(1) + theirs.0 / theirs.1.max(1), 2);
    }
    fn result(&self, (total, count): &(u32, u32)) -> Result<u32, BoxError> {
        Ok(total / count.max(&1))
    }
}

#[derive(Clone, Eq, Serialize, Deserialize)]
struct AnyCase(String);

impl PartialEq for AnyCase {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }
}

impl std::hash::Hash for AnyCase {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.0.to_ascii_lowercase().hash(hasher);
    }
}

#[test]
fn the_direct_runner_finds_what_would_break_on_several_workers() {
    let direct = RunOptions::default().with_runner("direct");
    let messages = [
        failure_on(&direct, |pipeline| {
            pipeline
                .create([10, 20, 90])
                .combine_globally(MeanOfMeans)
                .discard()
        }),
        failure_on(&direct, |pipeline| {
            pipeline
                .create([(1, HashSet::<u32>::from_iter(0..99))])
                .group_by_key()
                .discard()
        }),
        failure_on(&direct, |pipeline| {
            pipeline
                .create(["a", "A"].map(|text| AnyCase(text.into())))
                .distinct()
                .discard()
        }),
    ];
    insta::assert_snapshot!(messages.join("\n\n"));
}
