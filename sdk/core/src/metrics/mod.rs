//! User-defined counters, gauges and distributions.
//!
//! Metrics measure what this process has done, including work that is repeated after a restart.
//! Checkpoints do not store metrics. So metrics are not exactly once, even if the pipeline's output
//! is.

pub(crate) mod counters;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::model::combine::Histogram;

/// The number of shards into which a counter or a distribution is split.
const SHARD_COUNT: usize = 16;

/// The part of a metric that some of the threads update. Each shard has its own cache line, so that
/// threads do not wait for each other.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Shard<T>(T);

/// Returns the shard that the current thread updates. Threads are assigned to shards in turn.
fn thread_shard<T>(shards: &[Shard<T>; SHARD_COUNT]) -> &T {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
    &shards[NUMBER.with(|number| number % SHARD_COUNT)].0
}

/// Locks a mutex, even if a thread panicked while holding it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A metric that is a running total. Move a clone into each closure that adds to the counter.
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
pub struct Counter(Arc<[Shard<AtomicU64>; SHARD_COUNT]>);

impl Counter {
    /// Adds `count` to the total.
    pub fn add(&self, count: u64) {
        thread_shard(&self.0).fetch_add(count, Relaxed);
    }
}

/// A metric that is the most recently set number. It stores the bits of an `f64`.
#[derive(Clone, Debug)]
pub struct Gauge(Arc<AtomicU64>);

impl Gauge {
    /// Sets the gauge's value.
    pub fn set(&self, value: f64) {
        self.0.store(value.to_bits(), Relaxed);
    }
}

/// A metric that summarises the numbers that it records.
#[derive(Clone, Debug, Default)]
pub struct Distribution(Arc<[Shard<Mutex<Summary>>; SHARD_COUNT]>);

impl Distribution {
    /// Records a number. NaN is ignored.
    pub fn record(&self, value: f64) {
        if !value.is_nan() {
            let mut summary = lock(thread_shard(&self.0));
            summary.count += 1;
            summary.sum += value;
            summary.histogram.add(value);
        }
    }
}

/// A summary of the numbers that a [`Distribution`] has recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The count of the numbers.
    pub count: u64,
    /// The sum of the numbers.
    pub sum: f64,
    histogram: Histogram,
}

impl Summary {
    /// Returns the quantile at `fraction`, where 0 gives the least number and 1 the greatest. The
    /// result is within 0.8% of the true quantile.
    pub fn quantile(&self, fraction: f64) -> Option<f64> {
        self.histogram.quantile(fraction)
    }

    /// Adds the numbers of another summary.
    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.histogram.merge(&other.histogram);
    }
}

/// The value of a metric at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    /// The total of a [`Counter`].
    Counter(u64),
    /// The value of a [`Gauge`], or `None` if the gauge has not been set.
    Gauge(Option<f64>),
    /// The summary of a [`Distribution`].
    Distribution(Summary),
}

impl Reading {
    /// Merges in another process's reading of the same metric. For a gauge, keeps the greater
    /// value.
    pub fn merge(&mut self, other: &Self) {
        match (self, other) {
            (Self::Counter(total), Self::Counter(other)) => *total = total.wrapping_add(*other),
            (Self::Gauge(value), Self::Gauge(other)) => {
                *value = value.iter().chain(other).copied().reduce(f64::max);
            }
            (Self::Distribution(summary), Self::Distribution(other)) => summary.merge(other),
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
                let count = summary.count;
                let mean = summary.sum / count as f64;
                let median = summary.quantile(0.5).unwrap_or_default();
                let p99 = summary.quantile(0.99).unwrap_or_default();
                write!(
                    f,
                    "{count} values with the mean {mean}, the median {median} and the 99th \
                     percentile {p99}"
                )
            }
            _ => f.write_str("no value"),
        }
    }
}

/// A metric of any kind.
#[derive(Clone)]
enum Metric {
    Counter(Counter),
    Gauge(Gauge),
    Distribution(Distribution),
}

impl Metric {
    /// Returns the metric's current value, combined over all shards.
    fn read(&self) -> Reading {
        match self {
            Self::Counter(Counter(shards)) => {
                let counts = shards.iter().map(|shard| shard.0.load(Relaxed));
                Reading::Counter(counts.fold(0, u64::wrapping_add))
            }
            Self::Gauge(Gauge(bits)) => {
                // A gauge that has not been set holds NaN.
                let value = f64::from_bits(bits.load(Relaxed));
                Reading::Gauge((!value.is_nan()).then_some(value))
            }
            Self::Distribution(Distribution(shards)) => {
                let mut summary = Summary::default();
                for shard in shards.iter() {
                    summary.merge(&lock(&shard.0));
                }
                Reading::Distribution(summary)
            }
        }
    }
}

/// The metrics of a pipeline.
#[derive(Clone, Default)]
pub struct Metrics {
    by_name: BTreeMap<String, Metric>,
    /// A name that was given to metrics of two different kinds, which fails validation.
    pub(crate) conflicting_name: Option<String>,
}

impl Metrics {
    /// Returns the current value of each metric, by name.
    pub fn read(&self) -> BTreeMap<String, Reading> {
        self.by_name
            .iter()
            .map(|(name, metric)| (name.clone(), metric.read()))
            .collect()
    }
}

/// Defines, for each kind of metric, the method of `Metrics` that finds or adds a metric by name.
macro_rules! metric {
    ($($method:ident $Type:ident $new:expr;)*) => {
        impl Metrics {$(
            pub(crate) fn $method(&mut self, name: &str) -> $Type {
                let new: $Type = $new;
                match self.by_name.entry(name.into()).or_insert(Metric::$Type(new.clone())) {
                    Metric::$Type(known) => known.clone(),
                    _ => {
                        self.conflicting_name = Some(name.into());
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
