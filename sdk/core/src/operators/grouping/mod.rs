//! Grouping by key and window, in two operators with a shuffle between them.
//!
//! ```text
//! router:   thin the marks -> pre-combine -> scatter by key group
//!                                               | elements, partials, marks
//! grouper:  buffer or slices -> windows (the pane machine) -> panes, too-late elements
//! ```
//!
//! The fast paths (`thin`, `precombine`, `buffer`, `slices`) sit in front of the pane machine and never show in the
//! panes. The `direct` runner takes none of them and runs `audit` instead.

mod alarms;
mod audit;
mod buffer;
mod coalesce;
mod grouper;
mod periods;
mod precombine;
mod router;
mod slices;
mod windows;

use std::sync::Arc;

use foldhash::fast::SeedableRandomState;
use serde::{Deserialize, Serialize};

use crate::codec;
use crate::element::{Data, Key};
use crate::graph::operator::Tuning;
use crate::graph::{BatchCodec, OperatorFactory, OperatorSetup, StepBody};
use crate::model::combine::CombineFn;
use crate::model::combine::retained::Retained;
use crate::model::trigger::Trigger;
use crate::model::window::{Grid, PaneTime, Strategy};
use grouper::Grouper;
use router::Router;
pub(crate) use router::scatter;

/// On-time values of one key, combined ahead of the shuffle. Its batch's window column holds their slice.
#[derive(Clone, Serialize, Deserialize)]
struct Partial<K, A>(K, A);

/// The router and the grouper of one grouping.
///
/// The global window has a pane for the key `seed`, even if no element has that key.
pub(crate) fn body<K: Key, V: Data, C: CombineFn<V>>(
    combiner: C,
    seed: Option<fn() -> K>,
) -> StepBody {
    let combiner = Arc::new(combiner);
    let shared = Arc::clone(&combiner);
    let router: OperatorFactory =
        Arc::new(move |setup| Ok(Box::new(Router::<K, V, C>::new(setup, &shared))));
    let grouper: OperatorFactory = Arc::new(move |setup| {
        let input = setup.input;
        let mut seed = seed
            .filter(|_| input.strategy.window.is_global())
            .map(|seed| seed());
        if let Some(key) = &seed
            && codec::owner(codec::key_group(key)?, setup.instance.count) != setup.instance.index
        {
            seed = None;
        }
        // Keeping the values checks each retraction, but stored state must have one form on every runner.
        let checks = setup.instance.tuning.checked && !setup.instance.attempt.is_durable;
        Ok(
            if input.has_retractions() && (checks || !combiner.has_inverse()) {
                Box::new(Grouper::<K, V, _>::new(
                    setup,
                    Arc::new(Retained(Arc::clone(&combiner))),
                    seed,
                ))
            } else {
                Box::new(Grouper::<K, V, C>::new(setup, Arc::clone(&combiner), seed))
            },
        )
    });
    let batch_codec = Some(BatchCodec::of::<(K, V), Partial<K, C::Accumulator>>());
    StepBody::Shuffled {
        router,
        operator: grouper,
        batch_codec,
    }
}

/// The settings as they apply: a bounded input ignores its trigger.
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

/// The grid of the windows, if the watermark matters only as it crosses one of their ends or expiries.
fn fast_grid(setup: &OperatorSetup<'_>) -> Option<Grid> {
    let strategy = &setup.input.strategy;
    let fast = !setup.instance.tuning.checked
        && strategy.timestamp == PaneTime::End
        && !strategy.window.is_merging();
    strategy.window.grid().filter(|_| fast)
}

/// The same, if nobody can tell when an on-time element was added to its window.
fn on_time_grid(setup: &OperatorSetup<'_>) -> Option<Grid> {
    fast_grid(setup).filter(|_| {
        !setup.input.has_retractions() && effective_strategy(setup).first_fires_on_time()
    })
}

/// The order in which keys leave a fast path depends on this.
fn hasher(tuning: Tuning) -> SeedableRandomState {
    if tuning.repeatable {
        SeedableRandomState::fixed()
    } else {
        SeedableRandomState::random()
    }
}
