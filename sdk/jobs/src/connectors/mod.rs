//! The types of `read` and `write` that are built in.

#[cfg(any(feature = "amqp", feature = "kafka", feature = "mqtt", feature = "tcp"))]
mod brokers;
mod files;
#[cfg(feature = "postgres")]
mod postgres;

/// The types that only some builds have, each with its feature and whether this one does.
pub(crate) const OPTIONAL: [(&str, &str, bool); 7] = [
    ("amqp", "amqp", cfg!(feature = "amqp")),
    ("kafka", "kafka", cfg!(feature = "kafka")),
    ("mqtt", "mqtt", cfg!(feature = "mqtt")),
    ("parquet", "parquet", cfg!(feature = "parquet")),
    ("postgres", "postgres", cfg!(feature = "postgres")),
    ("postgres_changes", "postgres", cfg!(feature = "postgres")),
    ("tcp", "tcp", cfg!(feature = "tcp")),
];
