//! The transform of each example job. The same transform serves for a batch and for a stream.

use panewise::prelude::*;
use serde::{Deserialize, Serialize};

/// One departure from an airport of New York.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Flight {
    /// The scheduled time of departure, which is the flight's event time.
    pub(crate) scheduled: Timestamp,
    /// The actual time of departure.
    pub(crate) departed: Timestamp,
    /// The code of the airport that the flight left from.
    origin: String,
    /// The code of the airline.
    carrier: String,
    /// The tail number, which identifies the aircraft.
    tailnum: String,
    /// The delay of the departure in minutes, which is negative if the flight left early.
    dep_delay: i64,
    /// The length of the flight, in miles.
    distance: u64,
}

/// One weather observation at the airport `origin`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(crate) observed: Timestamp,
    origin: String,
    /// The visibility, in miles.
    visib: f64,
}

/// The full name of the airline that has the code `carrier`.
#[derive(Deserialize)]
pub(crate) struct Airline {
    carrier: String,
    name: String,
}

/// The number of flights, and their total and greatest delay.
type Delays = (u64, i64, Option<i64>);

/// Summarises the delays of each airport and hour.
pub(crate) fn hourly(flights: PCollection<Flight>) -> PCollection<(String, Delays)> {
    flights
        .map(|flight| (flight.origin, flight.dep_delay))
        .window_into(Window::fixed(hours(1)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&delay| delay), a.max(|&delay| delay)))
}

/// Counts the flights of each carrier in the last 24 hours, every 6 hours.
pub(crate) fn rolling(flights: PCollection<Flight>) -> PCollection<(String, u64)> {
    flights
        .map(|flight| flight.carrier)
        .window_into(Window::sliding(hours(24), hours(6)))
        .count_per_element()
}

/// Gives the number of flights and the total miles of each rotation. A *rotation* is a run of one
/// aircraft's flights with less than 12 hours between them.
pub(crate) fn rotations(flights: PCollection<Flight>) -> PCollection<(String, (u64, u64))> {
    flights
        .map(|flight| (flight.tailnum, flight.distance))
        .window_into(Window::sessions(hours(12)))
        .aggregate_per_key(|a| (a.count(), a.sum(|&distance| distance)))
}

/// Gives each size of rotation, in flights, with the number of rotations that have that size.
pub(crate) fn rotation_sizes(flights: PCollection<Flight>) -> PCollection<(u64, u64)> {
    flights
        .apply(rotations)
        .map(|(_, (size, _))| size)
        .window_into(Window::global())
        .count_per_element()
}

/// Gives the number of flights and their total delay for each airport and local calendar day.
pub(crate) fn daily_local(flights: PCollection<Flight>) -> PCollection<(String, (u64, i64))> {
    flights
        .map(|flight| (flight.origin, flight.dep_delay))
        .window_into(Window::calendar_days("America/New_York"))
        .aggregate_per_key(|a| (a.count(), a.sum(|&delay| delay)))
}

fn minutes_between(from: Timestamp, to: Timestamp) -> i64 {
    (to.as_millis() - from.as_millis()) / 60_000
}

/// An airport, and the visibility there in whole miles.
type Conditions = (String, u32);

/// Joins each flight with the latest observation at its airport as of its scheduled time. For each
/// airport and visibility, gives the number of flights, their total delay, and the total age of
/// their observations in minutes.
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
            (
                (origin, miles),
                (delay, minutes_between(observed, scheduled)),
            )
        })
        .aggregate_per_key(|a| {
            (
                a.count(),
                a.sum(|&(delay, _)| delay),
                a.sum(|&(_, age)| age),
            )
        })
}

/// Gives the number of flights and the total miles of each airline, under its name from a side
/// input. An airline that has no name there keeps its code.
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

/// The airports that the first and the second flight of a pair left from.
type Origins = (String, String);

/// Pairs the flights of one aircraft that are from 3 to 8 hours apart. For each pair of airports,
/// gives the number of such pairs and the total minutes between their two flights.
pub(crate) fn turnarounds(flights: PCollection<Flight>) -> PCollection<(Origins, (u64, i64))> {
    let departures = flights.map(|flight| (flight.tailnum, (flight.origin, flight.scheduled)));
    departures
        .clone()
        .join(departures)
        .between(hours(3), hours(8))
        .inner()
        .map(|(_, (first, second))| {
            let (first_origin, first_time) = first;
            let (second_origin, second_time) = second;
            (
                (first_origin, second_origin),
                minutes_between(first_time, second_time),
            )
        })
        .aggregate_per_key(|a| (a.count(), a.sum(|&minutes| minutes)))
}

/// The scheduled times of a streak's first and last flight, and the total delay of its flights.
type Streak = (Option<Timestamp>, Option<Timestamp>, i64);

/// Finds streaks of three consecutive flights of one aircraft, within 48 hours, that each left more
/// than an hour late. Streaks do not overlap.
pub(crate) fn delay_streaks(flights: PCollection<Flight>) -> PCollection<(String, Streak)> {
    let streak = Pattern::begin("delayed", |&(_, delay): &(Timestamp, i64)| delay > 60)
        .times(3)
        .consecutive()
        .within(hours(48))
        // After a match, discard the partial matches that overlap it.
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
