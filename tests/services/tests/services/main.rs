//! The connectors against real servers: `tests/services/servers run cargo test -p
//! panewise-service-tests`.

mod brokers;
mod capture;
mod flink;
mod job_files;
mod kafka;
mod kills;
mod kit;
mod postgres;
mod rejects;
mod stored;
mod support;
mod typed_columns;
