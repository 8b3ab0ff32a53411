//! Job files for [Panewise](https://docs.rs/panewise): pipelines that are written in YAML. Their
//! elements are rows whose fields are known only at run time. The built-in steps process those rows
//! a column at a time. A step that you write yourself sees each row as a [`Row`].
//!
//! The `panewise` command runs job files. Depend on this crate to add a [`Reader`], [`Writer`] or
//! [`Transform`] of your own, and call [`main`] to get a program that runs job files with your
//! additions.

mod command;
mod connectors;
mod context;
mod duration;
mod errors;
mod expression;
mod field_types;
mod job;
mod json;
mod paths;
mod reading;
mod record;
mod row_schema;
mod rows;
mod script;
mod step;
mod step_links;
mod steps;
mod stored;
mod table;
mod value;
mod verbatim;
mod yaml;

pub use command::{Command, JobArgs, main};
pub use context::Context;
pub use expression::Expression;
pub use job::JobFile;
#[doc(hidden)]
pub use json::checks::check_json;
pub use reading::{Input, Item};
pub use record::{Decimals, Record};
pub use rows::Rows;
pub use rust_decimal::Decimal;
pub use steps::{Reader, Transform, Writer};
pub use value::Value;
pub use value::row::Row;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/extending-job-files.md")]
mod manual {}
