//! Grouping by key and window, in two operators with a shuffle between them.
//!
//! ```text
//! router:   coalesce watermarks -> pre-combine -> scatter by key group
//!                                                   | elements, partial aggregates,
//!                                                   | control messages
//! grouper:  buffer or slices -> windows (the pane machine) -> panes, too-late elements
//! ```
//!
//! The fast paths (`coalesce`, `precombine`, `buffer` and `slices`) sit in front of the pane
//! machine and never change the panes. The `direct` runner, which is for tests, uses no fast path,
//! and runs the checks in `checker` instead.
//!
//! A *grid* describes windows of a fixed size at a fixed period, such as fixed or sliding windows.
//! *Slices* are equal stretches of event time, each wholly inside or outside any window. If windows
//! do not overlap, each slice is a window.
//!
//! The *router* is the operator before the shuffle, and the *grouper* is the operator after it. A
//! *too-late* element arrives after its window has expired. The *pane machine* applies the trigger
//! and the accumulation mode to one key and window. A *fast path* is an optimisation. `coalesce`
//! drops watermarks that cannot affect the output. `precombine` combines values before the shuffle,
//! into accumulators called *partial aggregates*. `buffer` delays grouping by key until a window
//! ends. `slices` shares accumulators among overlapping windows. *Control messages*, such as
//! watermarks, travel between a batch's elements.

mod buffer;
mod checker;
mod coalesce;
mod grouper;
mod periods;
mod precombine;
mod precombine_batches;
mod router;
mod slices;
mod timers;
mod two_stacks;
mod windows;

use std::sync::Arc;

use foldhash::fast::SeedableRandomState;
use serde::{Deserialize, Serialize};

use crate::codec;
use crate::element::{Data, Element, Key};
use crate::graph::operator::Tuning;
use crate::graph::{BatchCodec, OperatorFactory, OperatorSetup, StepBody};
use crate::model::combine::retained::Retained;
use crate::model::combine::{BatchGrouping, CombineFn};
use crate::model::trigger::Trigger;
use crate::model::window::{PaneTime, Strategy, WindowGrid};
use grouper::Grouper;
use precombine::Precombiner;
use precombine_batches::BatchPrecombiner;
pub(crate) use router::scatter;
use router::{Router, RouterInput};

/// A key and its partial aggregate: the accumulator of some on-time values that were combined
/// before the shuffle. In a batch of these, the column that usually holds each element's window
/// holds the slice of the combined values. A `Partial` is serialized as a pair.
#[derive(Clone, Serialize, Deserialize)]
struct Partial<K, A>(K, A);

/// Returns the `StepBody` of a grouping step, which holds the factories of its router and its
/// grouper.
///
/// `seed` is for a combine of all elements, which must have a result even if the input is empty. If
/// `seed` is given, the global window always emits a pane for the key that `seed` returns.
pub(crate) fn body<K: Key, V: Data, C: CombineFn<V>>(
    combiner: C,
    seed: Option<fn() -> K>,
) -> StepBody {
    let combiner = Arc::new(combiner);
    let shared = Arc::clone(&combiner);
    let input = RouterInput {
        // The elements already are key-value pairs, so the conversion is the identity.
        to_pairs: Box::new(Ok),
        precombiner: Box::new(move |grid, instance| {
            Box::new(Precombiner::<K, V, C>::new(
                Arc::clone(&shared),
                grid,
                instance,
            ))
        }),
    };
    body_with_input(combiner, input, seed)
}

/// Returns the `StepBody` of a grouping step whose router passes whole batches of elements to
/// `grouping`, which computes their keys and partial aggregates.
pub(crate) fn batch_body<T: Element, G: BatchGrouping<T>>(grouping: Arc<G>) -> StepBody {
    let combiner = Arc::new(grouping.combiner());
    let shared = Arc::clone(&grouping);
    let input = RouterInput {
        to_pairs: Box::new(move |elements: Vec<T>| grouping.pairs(&elements)),
        precombiner: Box::new(move |grid, instance| {
            Box::new(BatchPrecombiner::new(shared.partials(), grid, instance))
        }),
    };
    body_with_input(combiner, input, None)
}

fn body_with_input<T: Element, K: Key, V: Data, C: CombineFn<V>>(
    combiner: Arc<C>,
    input: RouterInput<T, K, V, C::Accumulator>,
    seed: Option<fn() -> K>,
) -> StepBody {
    let input = Arc::new(input);
    let router_combiner = Arc::clone(&combiner);
    let router: OperatorFactory =
        Arc::new(move |setup| Ok(Box::new(Router::new(setup, &router_combiner, &input))));
    let grouper: OperatorFactory = Arc::new(move |setup| {
        let input = setup.input;
        let mut seed = match seed {
            Some(make_key) if input.strategy.window.is_global() => Some(make_key()),
            _ => None,
        };
        // Only the instance that owns the seed key emits its pane.
        if let Some(key) = &seed
            && codec::owner(codec::key_group(key)?, setup.instance.count) != setup.instance.index
        {
            seed = None;
        }
        // `Retained` keeps every value, so that a retraction (a flagged copy of an earlier element)
        // can remove its value. A combiner that cannot remove a value from its accumulator (has no
        // inverse) needs those values. Keeping them also lets the `direct` runner, which sets
        // `checked`, check that each retraction matches a value. A job with checkpoints
        // (`is_durable`) skips that check, because stored state must have the same form on every
        // runner.
        let checks_retractions =
            setup.instance.tuning.checked && !setup.instance.attempt.is_durable;
        if input.has_retractions() && (checks_retractions || !combiner.has_inverse()) {
            let retaining = Arc::new(Retained(Arc::clone(&combiner)));
            Ok(Box::new(Grouper::<K, V, _>::new(setup, retaining, seed)))
        } else {
            Ok(Box::new(Grouper::<K, V, C>::new(
                setup,
                Arc::clone(&combiner),
                seed,
            )))
        }
    });
    let batch_codec = Some(BatchCodec::of::<(K, V), Partial<K, C::Accumulator>>());
    StepBody::Shuffled {
        router,
        operator: grouper,
        batch_codec,
    }
}

/// Returns the windowing strategy that actually applies. A bounded input ignores its trigger.
fn effective_strategy(setup: &OperatorSetup<'_>) -> Strategy {
    let strategy = setup.input.strategy.clone();
    if setup.input.bounded {
        Strategy {
            trigger: Trigger::Default,
            ..strategy
        }
    } else {
        strategy
    }
}

/// Returns the grid of the windows, if fast paths are on and the watermark matters only when it
/// crosses a window's end or expiry. That requires windows that do not merge, and panes whose event
/// time is their window's last instant (`PaneTime::End`). `checked` turns the fast paths off.
fn fast_grid(setup: &OperatorSetup<'_>) -> Option<WindowGrid> {
    let strategy = &setup.input.strategy;
    let fast = !setup.instance.tuning.checked
        && strategy.timestamp == PaneTime::End
        && !strategy.window.is_merging();
    if fast { strategy.window.grid() } else { None }
}

/// Returns the [`fast_grid`], if the output also cannot depend on when an on-time element was added
/// to its window. That requires an input without retractions, and a trigger that never fires before
/// the window ends.
fn on_time_grid(setup: &OperatorSetup<'_>) -> Option<WindowGrid> {
    let grid = fast_grid(setup)?;
    let applies = !setup.input.has_retractions() && effective_strategy(setup).first_fires_on_time();
    applies.then_some(grid)
}

/// Returns the hasher for the fast paths. It decides the order in which keys leave a fast path, so
/// a test run that must be repeatable uses a fixed seed.
fn hasher(tuning: Tuning) -> SeedableRandomState {
    if tuning.repeatable {
        SeedableRandomState::fixed()
    } else {
        SeedableRandomState::random()
    }
}
