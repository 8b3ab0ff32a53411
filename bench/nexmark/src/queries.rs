//! The Nexmark queries 0 to 12, which model an auction site with people, auctions and bids.
//! README.md lists where these queries differ from Beam's versions.
//!
//! If a query's rows include the start of a window, that is their first field, in milliseconds.

use std::cmp::Reverse;

use nexmark::event::{Auction, Bid, Event, Person};
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

use crate::events::to_timestamp;

type Events = PCollection<Event>;
/// The ID of a person, an auction or a category.
type Id = usize;
/// A collection that is keyed by an ID.
type ById<T> = PCollection<(Id, T)>;
/// A price.
type Cents = usize;

/// Keeps only the bids.
fn bids(events: Events) -> PCollection<Bid> {
    events.filter_map(|event| match event {
        Event::Bid(bid) => Some(bid),
        _ => None,
    })
}

/// Returns the people keyed by their own IDs, and the auctions keyed by the IDs of their sellers.
fn by_seller(events: Events) -> (ById<Person>, ById<Auction>) {
    events.split_into(
        |event, (people, auctions): &mut (Emitter<_>, Emitter<_>)| match event {
            Event::Person(person) => people.emit((person.id, person)),
            Event::Auction(auction) => auctions.emit((auction.seller, auction)),
            Event::Bid(_) => {}
        },
    )
}

/// Query 0: every event, unchanged.
pub(crate) fn pass_through(events: Events) -> Events {
    events
}

/// Query 1: each bid, with its price in euros.
pub(crate) fn currency_conversion(events: Events) -> PCollection<Bid> {
    events.apply(bids).map(|bid| Bid {
        price: bid.price * 89 / 100,
        ..bid
    })
}

/// Query 2: the auction and price of each bid on every 123rd auction.
pub(crate) fn selection(events: Events) -> PCollection<(Id, Cents)> {
    events
        .apply(bids)
        .filter(|bid| bid.auction % 123 == 0)
        .map(|bid| (bid.auction, bid.price))
}

/// Query 3: the seller's name, city and state, and the auction's ID, for each auction in category
/// 10 whose seller is in Oregon, Idaho or California.
pub(crate) fn local_item_suggestion(events: Events) -> PCollection<(String, String, String, Id)> {
    let (people, auctions) = events.apply(by_seller);
    people
        .filter(|(_, person)| ["or", "id", "ca"].contains(&person.state.as_str()))
        .join(auctions.filter(|(_, auction)| auction.category == 10))
        // Match a person with the auctions up to ten minutes earlier or later in event time.
        .within(mins(10), mins(10))
        .inner()
        .map(|(_, (person, auction))| (person.name, person.city, person.state, auction.id))
}

/// Query 4: the mean winning price of each category, in sliding windows.
pub(crate) fn average_price_for_category(
    events: Events,
    size: Duration,
) -> PCollection<(i64, Id, Cents)> {
    events
        .apply(winning_bids)
        .map(|(auction, bid)| (auction.category, bid.price as u64))
        .window_into(Window::sliding(size, size / 2))
        .mean_per_key()
        .map_with(|(category, mean), info| {
            (
                window_start_ms(info),
                category,
                mean.unwrap_or(0.0).round() as Cents,
            )
        })
}

/// Query 5: the auctions that have the most bids, with their number of bids, in sliding windows.
pub(crate) fn hot_items(events: Events, size: Duration) -> PCollection<(i64, Id, u64)> {
    events
        .apply(bids)
        .map(|bid| bid.auction)
        .window_into(Window::sliding(size, size / 2))
        .count_per_element()
        .aggregate_globally(|a| a.all_max_by(|&(_, count)| count))
        // `all_max_by` gives a list of all the auctions that tie for the most bids.
        .flat_map(|hottest| hottest)
        .map_with(|(auction, count), info| (window_start_ms(info), auction, count))
}

/// Query 6: as each auction closes, the mean price of its seller's last ten sales.
pub(crate) fn average_selling_price_by_seller(events: Events) -> PCollection<(Id, Cents)> {
    events
        .apply(winning_bids)
        .map(|(auction, bid)| (auction.seller, (auction.id, bid.price)))
        // Order the auctions that close at the same time by ID, so that the result is repeatable.
        .break_ties_by(|&(auction, _)| auction)
        // Pair each sale with an aggregate over its seller's last ten sales.
        .trailing_count(10, |a| a.mean(|&(_, price)| price as u64))
        .map_values(|(_, mean)| mean.unwrap_or(0.0).round() as Cents)
}

/// Query 7: the bids with the highest price of each fixed window.
pub(crate) fn highest_bid(events: Events, size: Duration) -> PCollection<Bid> {
    let bids = events.apply(bids).window_into(Window::fixed(size));
    bids.aggregate_globally(|a| a.all_max_by(|bid| bid.price))
        .flat_map(|highest| highest)
}

/// Query 8: the seller's ID and name, and the reserve price, for each auction that a person opens
/// in the same window in which that person registered.
pub(crate) fn monitor_new_users(
    events: Events,
    size: Duration,
) -> PCollection<(Id, String, Cents)> {
    let (people, auctions) = events.window_into(Window::fixed(size)).apply(by_seller);
    people
        .join(auctions)
        .by_window()
        .inner()
        .map(|(id, (person, auction))| (id, person.name, auction.reserve))
}

/// Query 9: as each auction closes, the auction and its highest bid, if that bid reaches the
/// reserve price. Of equal bids, the earliest wins.
pub(crate) fn winning_bids(events: Events) -> PCollection<(Auction, Bid)> {
    let (auctions, bids) = events.split_into(
        |event, (auctions, bids): &mut (Emitter<_>, Emitter<_>)| match event {
            Event::Auction(auction) => auctions.emit((auction.id, auction)),
            Event::Bid(bid) => bids.emit((bid.auction, bid)),
            Event::Person(_) => {}
        },
    );
    // `either` merges the two inputs into one keyed stream, without matching them. The state of
    // each key is the open auction and its bids so far.
    auctions
        .join(bids)
        .either()
        .stateful(
            |(open, bids): &mut (Option<Auction>, Vec<Bid>), event, cx| {
                match event {
                    Either::Left(auction) => {
                        let closes_at = to_timestamp(auction.expires);
                        *open = Some(auction);
                        cx.set_timer("close", closes_at)?;
                    }
                    Either::Right(bid) => bids.push(bid),
                }
                Ok(())
            },
        )
        .on_timer(|(open, bids), _name, cx| {
            let auction = open.take().ok_or("an auction closed twice")?;
            let valid = bids
                .drain(..)
                .filter(|bid| bid.date_time < auction.expires && bid.price >= auction.reserve);
            if let Some(best) =
                valid.min_by_key(|bid| (Reverse(bid.price), bid.date_time, bid.bidder))
            {
                cx.emit((auction, best));
            }
            cx.clear();
            Ok(())
        })
        // This frees the bids that arrive after their auction has closed. No auction lasts a second
        // of event time, so no open auction loses its state.
        .time_to_live(secs(1))
        .outputs()
}

/// An entry in the index of query 10. It describes one file, which is one pane of one shard.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogFile {
    shard: u64,
    /// The index of the pane.
    index: u64,
    /// Whether the pane fired before the watermark had passed its window.
    is_early: bool,
    /// The number of events in the file.
    events: usize,
    /// The latest event time in the file, in milliseconds.
    latest: u64,
}

/// Query 10: gathers the events into files by shard and fixed window, and gives an index of each
/// window's files. No file is really written.
pub(crate) fn log_to_sharded_files(
    events: Events,
    size: Duration,
) -> PCollection<(i64, Vec<LogFile>)> {
    const SHARDS: u64 = 10;
    // A file is complete when it has 4,000 events.
    let file_is_full = || AtCount(4_000);
    let trigger = AtWatermark
        .early(file_is_full())
        .late(file_is_full().or(AfterDelay(secs(10))));
    events
        .key_by(|event| event.timestamp() % SHARDS)
        .window_into(
            Window::fixed(size)
                .trigger(trigger)
                .allowed_lateness(days(1))
                .discarding(),
        )
        .group_by_key()
        .filter_map_with(|(shard, group), info| {
            let pane = info.pane?;
            let events = group.len();
            let latest = group.into_iter().map(|event| event.timestamp()).max()?;
            let is_early = pane.timing == Timing::Early;
            let file = LogFile {
                shard,
                index: pane.index,
                is_early,
                events,
                latest,
            };
            // All files get the same key, so that each window has one index.
            Some(((), file))
        })
        .window_into(
            Window::inherited()
                .trigger(Trigger::Default)
                // Accept that the index depends on when the first grouping fired.
                .timing_dependent(),
        )
        .group_by_key()
        .map_with(|((), files), info| {
            let mut files = files.into_vec();
            files.sort_unstable();
            (window_start_ms(info), files)
        })
}

/// Query 11: the number of bids in each session of a bidder, in panes of at most 100,000 bids.
pub(crate) fn user_sessions(events: Events, gap: Duration) -> PCollection<(i64, Id, u64)> {
    events
        .apply(bids)
        .map(|bid| bid.bidder)
        .window_into(
            Window::sessions(gap)
                .trigger(AtCount(100_000).repeat())
                .discarding(),
        )
        .count_per_element()
        .map_with(|(bidder, count), info| (window_start_ms(info), bidder, count))
}

/// Query 12: the number of each bidder's bids in spans of processing time. Each span starts with a
/// bid, and lasts for `size`.
pub(crate) fn processing_time_windows(events: Events, size: Duration) -> PCollection<(Id, u64)> {
    events
        .apply(bids)
        .map(|bid| bid.bidder)
        .window_into(
            Window::global()
                .trigger(AfterDelay(size).repeat())
                .discarding()
                .on_time_pane(Emit::IfNonempty),
        )
        .count_per_element()
}

/// Returns the start of an element's window, in milliseconds.
fn window_start_ms(info: ElementInfo) -> i64 {
    info.window.start.as_millis()
}
