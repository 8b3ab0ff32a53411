//! Random chains of groupings: the net result of every accepted pipeline, on every runner, must
//! equal a recomputation from scratch, whenever its triggers fire.
//!
//! `CHAIN_SEEDS=5000 cargo test --test chains` tries more pipelines, and `CHAIN_SEEDS=71..72` only
//! seed 71.

mod engine;
mod generate;
mod oracle;
mod recipe;

use std::collections::BTreeMap;

use panewise::ErrorKind;
use panewise::prelude::*;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use recipe::Step;

const SEEDS: u64 = 200;

/// The least share of the seeds, in percent, that must be accepted and have each trait.
const FLOORS: [(&str, u64); 7] = [
    ("accepted", 80),
    ("1 groupings", 5),
    ("2 groupings", 15),
    ("3 groupings", 15),
    ("4 groupings", 15),
    ("a flatten", 20),
    ("retractions between groupings", 20),
];

/// Checks one pipeline and returns its traits.
fn check(seed: u64) -> Vec<String> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let recipe = generate::recipe(rng);
    let expected = oracle::evaluate(&recipe);
    let mut retractions_flowed = false;
    for runner in ["direct", "microbatch", "streaming"] {
        let options = RunOptions::default()
            .with_runner(runner)
            .with_parallelism(rng.random_range(1..=4))
            .with_batch_size(*[1, 2, 3, 7, 1024].choose(rng).unwrap())
            .with_buffer(rng.random_range(1..=4))
            .with_batch_interval(millis(1));
        let case = || format!("seed {seed}\n{options:?}\n{recipe}");
        let run = match engine::run(&recipe, &options) {
            Ok(run) => run,
            Err(error) => match error.kind() {
                // What one runner has accepted, the others must.
                ErrorKind::Refused(code) if runner == "direct" => {
                    return vec![format!("refused: {code}")];
                }
                _ => panic!("{error}\n{}", case()),
            },
        };
        let net = engine::net(run.panes, &recipe, expected.merged)
            .unwrap_or_else(|fault| panic!("{fault}\n{}", case()));
        assert_eq!(
            net,
            expected.results,
            "the engine (left) differs from the oracle\n{}",
            case()
        );
        retractions_flowed |= run.retractions_flowed;
    }
    // An empty result says too little to count.
    if expected.results.is_empty() {
        return vec!["empty".into()];
    }
    let groupings = recipe.count(|step| matches!(step, Step::Group(_)));
    let mut traits = vec!["accepted".into(), format!("{groupings} groupings")];
    traits.extend(
        (recipe.count(|step| matches!(step, Step::Fork(_))) > 0).then(|| "a flatten".into()),
    );
    traits.extend(retractions_flowed.then(|| "retractions between groupings".into()));
    traits
}

#[test]
fn the_net_result_of_a_random_pipeline_equals_a_recomputation() {
    let asked = std::env::var("CHAIN_SEEDS").unwrap_or(SEEDS.to_string());
    let (start, end) = asked.split_once("..").unwrap_or(("0", &asked));
    let [start, end] =
        [start, end].map(|seed| seed.parse().expect("CHAIN_SEEDS is a count or a range"));
    let mut tally = BTreeMap::<String, u64>::new();
    for name in (start..end).flat_map(check) {
        *tally.entry(name).or_default() += 1;
    }
    println!("seeds {start}..{end}: {tally:#?}");
    // Shares mean nothing among a few seeds.
    let Some(seeds) = end.checked_sub(start).filter(|&seeds| seeds >= SEEDS) else {
        return;
    };
    for (name, percent) in FLOORS {
        let count = tally.get(name).copied().unwrap_or(0);
        assert!(
            count * 100 >= seeds * percent,
            "under {percent}% of the cases count as `{name}`"
        );
    }
}
