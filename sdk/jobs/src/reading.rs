//! What every `read` has: event times, a watermark, a locale and rejects.

use std::borrow::Cow;
use std::collections::BTreeSet;

use panewise::io::{Locale, Origin};
use panewise::prelude::*;
use panewise::source::{Reject, Source};
use panewise::time::{DateOrder, Spelling, Zone};
use panewise::{Element, Error, ErrorKind, Result};
use serde::Deserialize;

use crate::context::Context;
use crate::expression::{Expression, Fault};
use crate::length::Length;
use crate::mistake::mistake;
use crate::record::{Cells, Record, json};
use crate::row::Row;
use crate::rows::Rows;
use crate::scope::{Scope, Stated, Wanted};
use crate::value::Value;

/// What a source of a job file can give: a [`Row`], a [`Record`], a `String` as the field `line`, or a [`Change`] of one.
pub trait Item: Element + Sized {
    /// The row that its event time is computed from.
    fn row(&self) -> Cow<'_, Row>;

    /// The rows that such items make.
    fn rows(items: PCollection<Self>) -> PCollection<Row>;
}

impl Item for Row {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Borrowed(self)
    }

    fn rows(rows: PCollection<Self>) -> PCollection<Row> {
        rows
    }
}

impl Item for Record {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Borrowed(&self.row)
    }

    fn rows(records: PCollection<Self>) -> PCollection<Row> {
        records.map(|record| record.row)
    }
}

impl Item for Cells {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Borrowed(&self.0)
    }

    fn rows(cells: PCollection<Self>) -> PCollection<Row> {
        cells.map(|cells| cells.0)
    }
}

pub(crate) fn line(text: &str) -> Row {
    Row::from_iter([("line", text.into())])
}

impl Item for String {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Owned(line(self))
    }

    fn rows(lines: PCollection<Self>) -> PCollection<Row> {
        lines.map(|text| line(&text))
    }
}

impl<T: Item> Item for Change<T> {
    fn row(&self) -> Cow<'_, Row> {
        let (Self::Insert(item) | Self::Retract(item)) = self;
        item.row()
    }

    fn rows(changes: PCollection<Self>) -> PCollection<Row> {
        T::rows(changes.apply_changes())
    }
}

#[derive(Deserialize)]
pub(crate) struct Settings {
    event_time: Option<Expression>,
    #[serde(alias = "replay")]
    watermark_lag: Option<Length>,
    clock: Option<Expression>,
    rate: Option<f64>,
    idle_after: Option<Length>,
    #[serde(default)]
    advance_when_idle: bool,
    max_ahead: Option<Length>,
    dates: Option<DateOrder>,
    zone: Option<Zone>,
    #[serde(default)]
    decimal_comma: bool,
    rejects: Option<String>,
}

fn localized(mut row: Cow<'_, Row>, locale: Locale) -> Cow<'_, Row> {
    if locale != Locale::default() {
        row.to_mut()
            .values_mut()
            .for_each(|value| value.localize(locale));
    }
    row
}

fn time_in(mut value: Value, locale: Locale) -> Result<Timestamp, String> {
    value.localize(locale);
    value.time()
}

impl Settings {
    pub(crate) const NAMES: &[&str] = &[
        "event_time",
        "watermark_lag",
        "replay",
        "clock",
        "rate",
        "idle_after",
        "advance_when_idle",
        "max_ahead",
        "dates",
        "zone",
        "decimal_comma",
        "rejects",
    ];

    fn locale(&self) -> Locale {
        Locale {
            times: Spelling {
                dates: self.dates,
                zone: self.zone,
            },
            decimal_comma: self.decimal_comma,
        }
    }

    /// A row without a time is a bad record. Where those are set aside, so is one without a time for the `clock`.
    fn time<T: Item>(
        &self,
        expression: &Expression,
        input: String,
    ) -> impl Fn(&T) -> Result<Timestamp, Reject> + use<T> {
        let (expression, locale) = (expression.clone(), self.locale());
        let clock = self.clock.clone().filter(|_| self.rejects.is_some());
        move |item| {
            let row = localized(item.row(), locale);
            let time = |expression: &Expression| {
                expression
                    .try_on(&row, |value| time_in(value, locale))
                    .map_err(|(Fault::Missing(cause) | Fault::Other(cause))| Reject {
                        input: row
                            .origin
                            .as_ref()
                            .map_or_else(|| input.clone(), Origin::file),
                        line: row.origin.as_ref().and_then(Origin::line),
                        column: Some(expression.text.to_string()),
                        cause,
                        record: json(&Row::clone(&row).into()).unwrap_or_default(),
                    })
            };
            clock
                .as_ref()
                .map(time)
                .transpose()
                .and_then(|_| time(&expression))
        }
    }

    /// A row of a test's script as later steps see it, and its event time if it has one.
    pub(crate) fn scripted(&self, row: &Row) -> (Row, Option<Result<Timestamp>>) {
        let row = localized(Cow::Borrowed(row), self.locale()).into_owned();
        let time = self
            .event_time
            .as_ref()
            .map(|time| time.evaluate_as(&row, |value| time_in(value, self.locale())));
        (row, time)
    }
}

/// Whether inputs are asked for their fields.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Asking {
    No,
    Yes,
    /// A cluster may reach inputs that this machine cannot.
    IfInReach,
}

fn may_be_out_of_reach(error: &Error) -> bool {
    !matches!(
        error.kind(),
        ErrorKind::BadRecord | ErrorKind::Refused("invalid" | "invalid_url")
    )
}

/// The `read` step that a [`Reader`](crate::Reader) fills.
pub struct Input<'a> {
    /// The job file.
    pub context: &'a Context<'a>,
    pub(crate) pipeline: &'a Pipeline,
    pub(crate) settings: &'a Settings,
    pub(crate) wanted: &'a Wanted,
    pub(crate) stated: &'a Stated,
    pub(crate) asking: Asking,
    pub(crate) scope: Scope,
}

impl Input<'_> {
    /// The fields that the job's steps read from this input, and those that it has stated. A pipeline is built several times, and
    /// the first time there are none yet.
    pub fn wanted(&self) -> Vec<String> {
        let (stated, wanted) = (
            self.stated.get().and_then(Option::as_ref),
            self.wanted.fields.borrow(),
        );
        let all = BTreeSet::from_iter(stated.into_iter().flatten());
        wanted
            .iter()
            .filter(|name| !all.contains(name))
            .chain(stated.into_iter().flatten())
            .cloned()
            .collect()
    }

    /// The only fields that the job's steps use of this input, unless some step takes whole rows.
    pub fn only_wanted(&self) -> Option<Vec<String>> {
        (!self.wanted.takes_whole_rows.get()).then(|| self.wanted.fields.borrow().clone())
    }

    /// Reads a source, with the step's settings for event time, the watermark and so on. If the source knows its
    /// [fields](Source::fields), the job's steps are checked against them.
    pub fn read<S: Source<Item: Item>>(mut self, source: S) -> Result<Rows> {
        if self.asking != Asking::No && self.stated.get().is_none() {
            _ = self.stated.set(match source.fields() {
                Err(error) if self.asking == Asking::IfInReach && may_be_out_of_reach(&error) => {
                    None
                }
                fields => fields?,
            });
        }
        if let Some(names) = self
            .stated
            .get()
            .and_then(Option::as_ref)
            .filter(|_| self.asking != Asking::No)
        {
            self.scope = Scope::closed(names.iter().map(String::as_str));
        }
        let Settings {
            event_time,
            watermark_lag,
            clock,
            rate,
            idle_after,
            advance_when_idle,
            max_ahead,
            ..
        } = self.settings;
        self.context
            .check_scope(&self.scope, event_time.iter().chain(clock))?;
        let Some(event_time) = event_time else {
            let needs_time = watermark_lag.or(*idle_after).or(*max_ahead).is_some()
                || clock.is_some()
                || rate.is_some()
                || *advance_when_idle;
            if needs_time {
                return Err(mistake(
                    "`watermark_lag`, `replay`, `clock`, `rate` and the like need an event time",
                )
                .help("add `event_time: FIELD`"));
            }
            return Ok(self.add(source));
        };
        let name = source.info().target.unwrap_or("its input".into());
        let mut source = source.try_event_time(self.settings.time(event_time, name.clone()));
        if let Some(Length(lag)) = *watermark_lag {
            source = source.watermark_lag(lag);
        }
        if let Some(clock) = clock {
            source = source.try_clock(self.settings.time(clock, name));
        }
        if let Some(rate) = *rate {
            source = source.rate(rate);
        }
        if let Some(Length(silence)) = *idle_after {
            source = source.idle_after(silence);
        }
        if let Some(Length(limit)) = *max_ahead {
            source = source.max_ahead(limit);
        }
        Ok(self.add(if *advance_when_idle {
            source.advance_when_idle()
        } else {
            source
        }))
    }

    fn add<S: Source<Item: Item>>(self, source: S) -> Rows {
        let is_endless = !source.info().finite;
        self.context
            .is_endless
            .set(self.context.is_endless.get() || is_endless);
        let items = match &self.settings.rejects {
            None => self.pipeline.read(source),
            Some(path) => {
                let (items, rejects) = self.pipeline.read_with_rejects(source);
                self.context.write_rejects(rejects, path, is_endless);
                items
            }
        };
        let (mut rows, locale) = (S::Item::rows(items), self.settings.locale());
        if locale != Locale::default() {
            rows = rows.map(move |row| localized(Cow::Owned(row), locale).into_owned());
        }
        Rows::new(rows, self.scope)
    }
}
