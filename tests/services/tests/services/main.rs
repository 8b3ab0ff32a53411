//! The connectors against real servers: `tests/services/servers run cargo test -p
//! panewise-service-tests`.

mod avro;
mod brokers;
mod capture;
mod flink;
mod job_files;
mod kafka;
mod kills;
mod kit;
mod postgres;
mod postgres_types;
mod rejects;
mod round_trips;
mod stored;
mod support;
mod typed_columns;
