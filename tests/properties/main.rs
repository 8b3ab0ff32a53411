//! Joins, side inputs, windows, patterns and state against answers that are worked out by brute
//! force from their documentation. Each seed makes a disordered script, which is played as a stream
//! and as a batch, on every runner, and with a crash after every step.
//!
//! `PROPERTY_SEEDS=2000 cargo test --test properties` tries more scripts, and
//! `PROPERTY_SEEDS=71..72` only seed 71.

mod case;
mod changes;
mod joins;
mod patterns;
mod sequences;
mod sides;
mod state;
mod windows;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use case::Case;

/// Tries a property on `count` seeds. Most of its answers must have rows, and each of `traits` must
/// be [noted](Case::note) for some seed.
fn for_seeds(count: u64, traits: &[&str], property: impl Fn(&mut Case)) {
    let asked = std::env::var("PROPERTY_SEEDS").unwrap_or(count.to_string());
    let (start, end) = asked.split_once("..").unwrap_or(("0", &asked));
    let [start, end] =
        [start, end].map(|seed| seed.parse().expect("PROPERTY_SEEDS is a count or a range"));
    let (mut noted, mut sizes) = (BTreeSet::new(), Vec::new());
    for (seed, is_batch) in (start..end).flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut case = Case::new(seed, is_batch);
        let outcome = catch_unwind(AssertUnwindSafe(|| property(&mut case)));
        assert!(
            outcome.is_ok(),
            "PROPERTY_SEEDS={seed}..{} fails\n{case}",
            seed + 1
        );
        noted.append(&mut case.traits);
        sizes.append(&mut case.answer_sizes);
    }
    // Shares mean nothing among a few seeds.
    if end - start >= count {
        let empty = sizes.iter().filter(|&&size| size == 0).count();
        assert!(
            empty * 3 < sizes.len(),
            "{empty} of {} answers are empty",
            sizes.len()
        );
        let missing = Vec::from_iter(traits.iter().filter(|&name| !noted.contains(name)));
        assert!(missing.is_empty(), "no case has {missing:?}");
    }
}
