//! Benchmarks of transforms that process each key's events in order of event time: pattern
//! matching, and a sum over the trailing minute.
//!
//! Each inner module is one benchmark case. Its `panewise` function builds the pipeline, and its
//! `plain` function is the baseline: the same computation by hand, without Panewise. Both process
//! `count` generated events, and hash each output row for a checksum (`Digest`). `plain::in_order`
//! gives a baseline the events in order of event time, and `plain::Every` says when to remove
//! expired state.
//!
//! `row` hashes the fields of a row, and `text` converts a key to such a field. Times are in
//! microseconds. `KEYS` is a Zipf-like distribution of 131,071 keys.

use std::collections::VecDeque;

use hashbrown::HashMap;
use panewise::prelude::*;

use crate::digest::{Digest, row, text};
use crate::events::{Event, KEYS, SECOND, duration};
use crate::{plain, source};

/// Finds a shopper's page view, followed by an addition to the cart, followed by a purchase, all
/// with the same key and within ten seconds. `Event::kind` has eight equally likely values, so
/// views, cart events and purchases each make up an eighth of the input.
pub(crate) mod pattern {
    use super::*;

    const WITHIN: i64 = 10 * SECOND;
    const VIEW: u8 = 0;
    const CART: u8 = 1;
    const BUY: u8 = 2;

    fn hash([view, cart, buy]: [&Event; 3]) -> u64 {
        row([text(&buy.key), view.id, cart.id, buy.id])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        let pattern = Pattern::begin("view", |event: &Event| event.kind == VIEW)
            .followed_by("cart", |event| event.kind == CART)
            .followed_by("buy", |event| event.kind == BUY)
            .within(duration(WITHIN));
        source::keyed(pipeline, count, KEYS)
            .find(pattern)
            .map(|(_, found)| hash([0, 1, 2].map(|step| &found.events[step].value)))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        // A partial match is a view, and the first cart event after that view once there is one.
        let mut keys = HashMap::<String, Vec<(Event, Option<Event>)>>::new();
        let mut sweep = plain::Every::new(WITHIN);
        plain::in_order(count, KEYS, |event| {
            let is_live = |view: &Event| event.time - view.time < WITHIN;
            if sweep.is_due(event.time) {
                keys.retain(|_, partial_matches| {
                    partial_matches.retain(|(view, _)| is_live(view));
                    !partial_matches.is_empty()
                });
            }
            match event.kind {
                VIEW => keys
                    .entry_ref(event.key.as_str())
                    .or_default()
                    .push((event, None)),
                CART => {
                    for (_, cart) in keys.get_mut(&event.key).into_iter().flatten() {
                        cart.get_or_insert_with(|| event.clone());
                    }
                }
                BUY => {
                    let Some(partial_matches) = keys.get_mut(&event.key) else {
                        return;
                    };
                    partial_matches.retain(|(view, cart)| {
                        if let Some(cart) = cart.as_ref().filter(|_| is_live(view)) {
                            digest.add(hash([view, cart, &event]));
                        }
                        cart.is_none()
                    });
                }
                _ => {}
            }
        });
    }
}

/// Emits each event together with the sum of its key's amounts over the minute that ends at the
/// event's time.
pub(crate) mod trailing {
    use super::*;

    const LENGTH: i64 = 60 * SECOND;

    fn hash(event: &Event, sum: u64) -> u64 {
        row([text(&event.key), event.id, sum])
    }

    pub(crate) fn panewise(pipeline: &Pipeline, count: u64) -> PCollection<u64> {
        source::keyed(pipeline, count, KEYS)
            .trailing(duration(LENGTH), |a| a.sum(|event| u64::from(event.amount)))
            .map(|(_, (event, sum))| hash(&event, sum))
    }

    pub(crate) fn plain(count: u64, digest: &mut Digest) {
        let mut keys = HashMap::<String, (VecDeque<(i64, u64)>, u64)>::new();
        let mut sweep = plain::Every::new(LENGTH);
        plain::in_order(count, KEYS, |event| {
            let floor = event.time - LENGTH;
            if sweep.is_due(event.time) {
                keys.retain(|_, (recent, _)| recent.back().is_some_and(|&(time, _)| time > floor));
            }
            let (recent, sum) = keys.entry_ref(event.key.as_str()).or_default();
            while let Some((_, amount)) = recent.pop_front_if(|(time, _)| *time <= floor) {
                *sum -= amount;
            }
            recent.push_back((event.time, event.amount.into()));
            *sum += u64::from(event.amount);
            digest.add(hash(&event, *sum));
        });
    }
}
