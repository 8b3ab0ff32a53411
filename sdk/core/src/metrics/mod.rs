//! Users' own counters, gauges and distributions.
//!
//! They measure what this process has done, work that is repeated after a restart included. They are not results, and
//! checkpoints do not hold them.

pub(crate) mod counters;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::model::combine::Histogram;

const SHARDS: usize = 16;

/// A part for each of some threads, on a cache line of its own, so that workers do not wait for each other.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Shard<T>(T);

fn own<T>(shards: &[Shard<T>; SHARDS]) -> &T {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
    &shards[NUMBER.with(|number| number % SHARDS)].0
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A total. Move a clone into each closure that adds to it.
///
/// ```
/// # use panewise::prelude::*;
/// # use panewise::metrics::Reading;
/// let pipeline = Pipeline::new();
/// let letters = pipeline.counter("letters");
/// pipeline.create(["a", "pane"]).for_each(move |word| letters.add(word.len() as u64));
/// assert_eq!(pipeline.run(&RunOptions::default())?.metrics["letters"], Reading::Counter(5));
/// # Ok::<(), BoxError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<[Shard<AtomicU64>; SHARDS]>);

impl Counter {
    /// Adds to it.
    pub fn add(&self, count: u64) {
        own(&self.0).fetch_add(count, Relaxed);
    }
}

/// The number that was set last.
#[derive(Clone, Debug)]
pub struct Gauge(Arc<AtomicU64>);

impl Gauge {
    /// Sets it.
    pub fn set(&self, value: f64) {
        self.0.store(value.to_bits(), Relaxed);
    }
}

/// A summary of numbers.
#[derive(Clone, Debug, Default)]
pub struct Distribution(Arc<[Shard<Mutex<Summary>>; SHARDS]>);

impl Distribution {
    /// Adds a number, unless it is NaN.
    pub fn record(&self, value: f64) {
        if !value.is_nan() {
            let mut summary = lock(own(&self.0));
            (summary.count, summary.sum) = (summary.count + 1, summary.sum + value);
            summary.histogram.add(value);
        }
    }
}

/// What a [`Distribution`] has recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// How many numbers there are.
    pub count: u64,
    /// Their sum.
    pub sum: f64,
    histogram: Histogram,
}

impl Summary {
    /// The number at this fraction of the way from the least, 0, to the greatest, 1. It is within 0.8%.
    pub fn quantile(&self, fraction: f64) -> Option<f64> {
        self.histogram.quantile(fraction)
    }

    fn merge(&mut self, other: &Self) {
        (self.count, self.sum) = (self.count + other.count, self.sum + other.sum);
        self.histogram.merge(&other.histogram);
    }
}

/// The value of a metric at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    /// That of a [`Counter`].
    Counter(u64),
    /// That of a [`Gauge`], unless it has not been set.
    Gauge(Option<f64>),
    /// That of a [`Distribution`].
    Distribution(Summary),
}

impl Reading {
    /// Takes in the same metric of another process. Of two gauges it keeps the greater.
    pub fn merge(&mut self, other: &Self) {
        match (self, other) {
            (Self::Counter(own), Self::Counter(other)) => *own = own.wrapping_add(*other),
            (Self::Gauge(own), Self::Gauge(other)) => {
                *own = own.iter().chain(other).copied().reduce(f64::max)
            }
            (Self::Distribution(own), Self::Distribution(other)) => own.merge(other),
            _ => {}
        }
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Counter(total) => write!(f, "{total}"),
            Self::Gauge(Some(value)) => write!(f, "{value}"),
            Self::Distribution(summary) if summary.count > 0 => {
                let [median, high] =
                    [0.5, 0.99].map(|fraction| summary.quantile(fraction).unwrap_or_default());
                let (count, mean) = (summary.count, summary.sum / summary.count as f64);
                write!(
                    f,
                    "{count} values with the mean {mean}, the median {median} and the 99th percentile {high}"
                )
            }
            _ => f.write_str("no value"),
        }
    }
}

#[derive(Clone)]
enum Metric {
    Counter(Counter),
    Gauge(Gauge),
    Distribution(Distribution),
}

/// The metrics of a pipeline.
#[derive(Clone, Default)]
pub struct Metrics {
    all: BTreeMap<String, Metric>,
    /// A name that was given to metrics of two sorts.
    pub(crate) clash: Option<String>,
}

impl Metrics {
    /// Their values, by name.
    pub fn read(&self) -> BTreeMap<String, Reading> {
        let read = |metric: &Metric| match metric {
            Metric::Counter(Counter(shards)) => Reading::Counter(
                shards
                    .iter()
                    .fold(0, |sum, shard| sum.wrapping_add(shard.0.load(Relaxed))),
            ),
            Metric::Gauge(Gauge(bits)) => Reading::Gauge(
                Some(f64::from_bits(bits.load(Relaxed))).filter(|value| !value.is_nan()),
            ),
            Metric::Distribution(Distribution(shards)) => {
                let mut all = Summary::default();
                shards.iter().for_each(|shard| all.merge(&lock(&shard.0)));
                Reading::Distribution(all)
            }
        };
        self.all
            .iter()
            .map(|(name, metric)| (name.clone(), read(metric)))
            .collect()
    }
}

/// Defines the method of `Metrics` that finds or adds one kind of metric.
macro_rules! metric {
    ($($method:ident $Type:ident $new:expr;)*) => {
        impl Metrics {$(
            pub(crate) fn $method(&mut self, name: &str) -> $Type {
                let new: $Type = $new;
                match self.all.entry(name.into()).or_insert(Metric::$Type(new.clone())) {
                    Metric::$Type(known) => known.clone(),
                    _ => {
                        self.clash = Some(name.into());
                        new
                    }
                }
            }
        )*}
    };
}

metric! {
    counter Counter Counter::default();
    gauge Gauge Gauge(Arc::new(f64::NAN.to_bits().into()));
    distribution Distribution Distribution::default();
}
