//! Lets a runner in another crate add its own flags to [`RunOptions`](super::RunOptions).
//!
//! A runner's options are the serde fields of its type. The flags are parsed into that type and
//! kept as JSON, from which typetag builds the runner that `--runner` names.

use std::collections::BTreeMap;
use std::fmt;

use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use panewise_sdk::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value};

type Fields = Map<String, Value>;

/// The flags of one runner. Register them with `inventory::submit!`.
#[derive(Debug)]
pub struct RunnerFlags {
    runner: &'static str,
    add_to_command: fn(Command) -> Command,
    parse: fn(&ArgMatches) -> Result<Fields, clap::Error>,
}

inventory::collect!(RunnerFlags);

impl RunnerFlags {
    /// Returns the flags of the runner type `R`, whose typetag name is `runner`. `R` needs
    /// `#[serde(default)]`, since only the fields that differ from its default are kept.
    pub const fn of<R: Args + Default + Serialize>(runner: &'static str) -> Self {
        Self {
            runner,
            add_to_command: R::augment_args,
            parse: given_fields::<R>,
        }
    }
}

/// Returns the fields of `R` to which the command line has given another value than the default.
fn given_fields<R: Args + Default + Serialize>(
    matches: &ArgMatches,
) -> Result<Fields, clap::Error> {
    let to_fields = |runner: R| {
        serde_json::to_value(runner)
            .and_then(serde_json::from_value::<Fields>)
            .map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))
    };
    let defaults = to_fields(R::default())?;
    let mut fields = to_fields(R::from_arg_matches(matches)?)?;
    fields.retain(|name, value| defaults.get(name) != Some(value));
    Ok(fields)
}

/// The options that have been given for particular runners, by the name of the runner.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RunnerOptions(BTreeMap<String, Fields>);

impl RunnerOptions {
    /// Sets the option `name` of a runner, as its flag would.
    pub fn set(&mut self, runner: &str, name: &str, value: impl Into<Value>) {
        self.0
            .entry(runner.into())
            .or_default()
            .insert(name.into(), value.into());
    }

    /// Returns the JSON from which typetag builds a runner.
    pub(crate) fn tagged(&self, runner: &str) -> Value {
        let mut fields = self.0.get(runner).cloned().unwrap_or_default();
        fields.insert("name".into(), runner.into());
        fields.into()
    }

    /// Fails if a runner other than the chosen one has been given options.
    pub(super) fn check_unused(&self, chosen: Option<&str>) -> Result<()> {
        let Some(runner) = self.0.keys().find(|runner| Some(runner.as_str()) != chosen) else {
            return Ok(());
        };
        let cause = format!("a --{runner} option is given for another runner");
        Err(Error::refused("invalid_option", cause)
            .help(format_args!("give --runner {runner} too")))
    }
}

/// The values are left out, since they may hold passwords.
impl fmt::Debug for RunnerOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl FromArgMatches for RunnerOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut options = Self::default();
        options.update_from_arg_matches(matches)?;
        Ok(options)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for flags in inventory::iter::<RunnerFlags> {
            for (name, value) in (flags.parse)(matches)? {
                self.set(flags.runner, &name, value);
            }
        }
        Ok(())
    }
}

impl Args for RunnerOptions {
    fn augment_args(mut command: Command) -> Command {
        // The order of registration is the linker's, and `--help` should not depend on that.
        let mut all: Vec<_> = inventory::iter::<RunnerFlags>().collect();
        all.sort_by_key(|flags| flags.runner);
        for flags in all {
            command = (flags.add_to_command)(command);
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
