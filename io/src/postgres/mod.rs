//! PostgreSQL 12 or later: a table as a sink, a query as a bounded input, and, from version 14, a
//! table's changes as a stream.
//!
//! The URL is `postgres://user:password@host:5432/database`. If the URL has no password,
//! `PGPASSWORD` is used. By default TLS is on, and the server's certificate and name are verified.
//! `sslmode=verify-ca` skips the name, and `sslmode=disable` turns TLS off, which is the default for
//! loopback without `sslrootcert`. The other options are `sslrootcert`, `sslcert` and `sslkey`. A
//! table is named as in SQL: `scores`, `games.scores` or `"Scores"`.
//!
//! ```no_run
//! use panewise::io::postgres::{PostgresChanges, PostgresSink};
//! use panewise::prelude::*;
//!
//! #[derive(serde::Deserialize)]
//! struct Account {
//!     branch: i32,
//!     balance: i64,
//! }
//!
//! # let pipeline = Pipeline::new();
//! let url = "postgres://app@localhost/bank";
//! pipeline
//!     .read(PostgresChanges::<Account>::new(url, "accounts"))
//!     .apply_changes()
//!     .map(|account| (account.branch, account.balance))
//!     .window_into(Window::global().trigger(AtCount(1).repeat()).retracting())
//!     .sum_per_key()
//!     .upserts()
//!     .write(PostgresSink::upserts(url, "branch_totals"));
//! ```

mod capture;
mod catalog;
mod changes;
mod connection;
mod convert;
mod copy;
mod copy_format;
mod decode;
mod destination;
mod json;
mod literal;
mod load;
mod pgoutput;
mod query;
mod schema;
mod sink;
mod slot;
mod table;
mod time_text;
mod values;

pub use changes::PostgresChanges;
pub use query::PostgresQuery;
pub use sink::PostgresSink;
