//! Job files for [Panewise](https://docs.rs/panewise): pipelines in YAML, over dynamic rows.
//!
//! The `panewise` command runs them. Depend on this crate to add a [`Reader`], [`Writer`] or [`Transform`] of your own, and call
//! [`main`] to get a program that runs job files with it.

mod command;
mod connectors;
mod context;
mod expression;
mod job;
mod length;
mod mistake;
mod paths;
mod reading;
mod record;
mod row;
mod rows;
mod scope;
mod script;
mod steps;
mod stored;
mod value;
mod yaml;

pub use command::{Command, JobArgs, main};
pub use context::Context;
pub use expression::Expression;
pub use job::JobFile;
pub use reading::{Input, Item};
pub use record::{Decimals, Record};
pub use row::Row;
pub use rows::Rows;
pub use rust_decimal::Decimal;
pub use steps::{Reader, Transform, Writer};
pub use value::Value;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/extending-job-files.md")]
mod manual {}
