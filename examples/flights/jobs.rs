//! What each job computes. None of them knows whether its input is a batch or a stream.

use panewise::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Flight {
    pub(crate) scheduled: Timestamp,
    pub(crate) departed: Timestamp,
    origin: String,
    carrier: String,
    tailnum: String,
    /// Minutes, negative when early.
    dep_delay: i64,
    /// Miles.
    distance: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(crate) observed: Timestamp,
    origin: String,
    /// Miles.
    visib: f64,
}

#[derive(Deserialize)]
pub(crate) struct Airline {
    carrier: String,
    name: String,
}

/// The number of flights, and their total and greatest delay.
type Delays = (u64, i64, Option<i64>);

pub(crate) fn hourly(flights: PCollection<Flight>) -> PCollection<(String, Delays)> {
    flights
        .map(|flight| (flight.origin, flight.dep_delay))
        .window_into(Window::fixed(hours(1)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&delay| delay), a.max(|&delay| delay)))
}

pub(crate) fn rolling(flights: PCollection<Flight>) -> PCollection<(String, u64)> {
    flights
        .map(|flight| flight.carrier)
        .window_into(Window::sliding(hours(24), hours(6)))
        .count_per_element()
}

pub(crate) fn rotations(flights: PCollection<Flight>) -> PCollection<(String, (u64, u64))> {
    flights
        .map(|flight| (flight.tailnum, flight.distance))
        .window_into(Window::sessions(hours(12)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&distance| distance)))
}

pub(crate) fn rotation_sizes(flights: PCollection<Flight>) -> PCollection<(u64, u64)> {
    flights
        .apply(rotations)
        .map(|(_, (size, _))| size)
        .window_into(Window::global())
        .count_per_element()
}

pub(crate) fn daily_local(flights: PCollection<Flight>) -> PCollection<(String, (u64, i64))> {
    flights
        .map(|flight| (flight.origin, flight.dep_delay))
        .window_into(Window::calendar_days("America/New_York"))
        .aggregate_per_key(|a| (a.count(), a.sum(|&delay| delay)))
}

fn minutes(from: Timestamp, to: Timestamp) -> i64 {
    (to.as_millis() - from.as_millis()) / 60_000
}

/// An airport, and the visibility there in whole miles.
type Conditions = (String, u32);

pub(crate) fn weather(
    flights: PCollection<Flight>,
    observations: PCollection<Observation>,
) -> PCollection<(Conditions, (u64, i64, i64))> {
    let observations = observations.map(|seen| (seen.origin, (seen.observed, seen.visib as u32)));
    flights
        .map(|flight| (flight.origin, (flight.scheduled, flight.dep_delay)))
        .join(observations)
        .as_of()
        .inner()
        .map(|(origin, ((scheduled, delay), (observed, miles)))| {
            ((origin, miles), (delay, minutes(observed, scheduled)))
        })
        .aggregate_per_key(|a| {
            (
                a.count(),
                a.sum(|&(delay, _)| delay),
                a.sum(|&(_, age)| age),
            )
        })
}

pub(crate) fn airline_names(
    flights: PCollection<Flight>,
    airlines: PCollection<Airline>,
) -> PCollection<(String, (u64, u64))> {
    let names = airlines
        .map(|airline| (airline.carrier, airline.name))
        .as_map();
    flights
        .map(|flight| (flight.carrier, flight.distance))
        .map_with_side(names, |(carrier, distance), names| {
            (names.get(&carrier).cloned().unwrap_or(carrier), distance)
        })
        .aggregate_per_key(|a| (a.count(), a.sum(|&distance| distance)))
}

/// Where two flights left from.
type Origins = (String, String);

pub(crate) fn turnarounds(flights: PCollection<Flight>) -> PCollection<(Origins, (u64, i64))> {
    let departures = flights.map(|flight| (flight.tailnum, (flight.origin, flight.scheduled)));
    departures
        .clone()
        .join(departures)
        .between(hours(3), hours(8))
        .inner()
        .map(|(_, (first, second))| ((first.0, second.0), minutes(first.1, second.1)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&minutes| minutes)))
}

/// When the first and the last flight were scheduled, and the delay of all three.
type Streak = (Option<Timestamp>, Option<Timestamp>, i64);

pub(crate) fn delay_streaks(flights: PCollection<Flight>) -> PCollection<(String, Streak)> {
    let streak = Pattern::begin("delayed", |&(_, delay): &(Timestamp, i64)| delay > 60)
        .times(3)
        .consecutive()
        .within(hours(48))
        .skip(Skip::PastLast);
    flights
        .map(|flight| (flight.tailnum, (flight.scheduled, flight.dep_delay)))
        .find(streak)
        .map_values(|found| {
            let times = || found.all("delayed").map(|&(scheduled, _)| scheduled);
            (
                times().min(),
                times().max(),
                found.all("delayed").map(|&(_, delay)| delay).sum(),
            )
        })
}
