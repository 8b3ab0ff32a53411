//! What every `read` has: event times, a watermark, a locale and rejects.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use panewise::io::Locale;
use panewise::prelude::*;
use panewise::source::Source;
use panewise::time::{DateOrder, Spelling, Zone};
use panewise::{Element, Result};
use serde::Deserialize;

use crate::context::Context;
use crate::expression::Expression;
use crate::mistake::mistake;
use crate::record::{Cells, Record};
use crate::rows::Rows;
use crate::scope::{Scope, Wanted};
use crate::steps::Length;
use crate::value::{Row, Value};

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

/// Has text remember its locale, if that could bear on it.
fn localize(value: &mut Value, locale: Locale) {
    match value {
        Value::Map(row) => Arc::make_mut(row).0.iter_mut().for_each(|(_, value)| localize(value, locale)),
        Value::List(items) => Arc::make_mut(items).iter_mut().for_each(|value| localize(value, locale)),
        Value::Text(text, own)
            if text.contains(|letter: char| letter.is_ascii_digit()) && text.parse::<i64>().is_err() =>
        {
            *own = locale
        }
        _ => {}
    }
}

fn localized(mut row: Cow<'_, Row>, locale: Locale) -> Cow<'_, Row> {
    if locale != Locale::default() {
        row.to_mut().0.iter_mut().for_each(|(_, value)| localize(value, locale));
    }
    row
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
        Locale { times: Spelling { dates: self.dates, zone: self.zone }, decimal_comma: self.decimal_comma }
    }

    fn time<T: Item>(&self, expression: &Expression) -> impl Fn(&T) -> Result<Timestamp> + use<T> {
        let (expression, locale) = (expression.clone(), self.locale());
        move |item| expression.evaluate_as(&localized(item.row(), locale), |value| value.time())
    }

    /// A row of a test's script as later steps see it, and its event time if it has one.
    pub(crate) fn scripted(&self, row: &Row) -> (Row, Option<Result<Timestamp>>) {
        (
            localized(Cow::Borrowed(row), self.locale()).into_owned(),
            self.event_time.as_ref().map(|time| self.time(time)(row)),
        )
    }
}

/// The `read` step that a [`Reader`](crate::Reader) fills.
pub struct Input<'a> {
    /// The job file.
    pub context: &'a Context<'a>,
    pub(crate) pipeline: &'a Pipeline,
    pub(crate) settings: &'a Settings,
    pub(crate) wanted: &'a Wanted,
    pub(crate) may_open: bool,
    pub(crate) scope: Scope,
}

impl Input<'_> {
    /// The fields that the job's steps read from this input. A pipeline is built twice, and the first time there are none yet.
    pub fn wanted(&self) -> Vec<String> {
        self.wanted.borrow().clone()
    }

    /// Learns the fields from the first record of a source whose records all have the same, so that wrong names are found before
    /// the job runs. A stream or a pipe is left alone.
    pub fn learn_fields<S: Source<Item: Item>>(&mut self, source: S) -> Result<()> {
        if !self.may_open || !source.info().bounded || source.info().is_local {
            return Ok(());
        }
        let (pipeline, first) = (Pipeline::new(), Arc::new(OnceLock::new()));
        let seen = Arc::clone(&first);
        pipeline.at_place(self.context.document.place(self.context.node.line), || {
            let (items, rejects) = pipeline.read_with_rejects(source);
            let stop = move |item: S::Item| {
                _ = seen.set(item.row().into_owned());
                Err::<(), _>("that is enough")
            };
            items.try_map(stop).discard();
            rejects.discard();
        });
        let ran = pipeline.run(&RunOptions::default().with_runner("direct"));
        first.get().map_or(ran.map(drop), |row| {
            self.scope = Scope::closed(row.names());
            Ok(())
        })
    }

    /// Reads a source, with the step's settings for event time, the watermark and so on.
    pub fn read<S: Source<Item: Item>>(self, source: S) -> Result<Rows> {
        let Settings {
            event_time, watermark_lag, clock, rate, idle_after, advance_when_idle, max_ahead, ..
        } = self.settings;
        self.context.check_scope(&self.scope, event_time.iter().chain(clock))?;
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
        let mut source = source.try_event_time(self.settings.time(event_time));
        if let Some(Length(lag)) = *watermark_lag {
            source = source.watermark_lag(lag);
        }
        if let Some(clock) = clock {
            source = source.try_clock(self.settings.time(clock));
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
        Ok(self.add(if *advance_when_idle { source.advance_when_idle() } else { source }))
    }

    fn add<S: Source<Item: Item>>(self, source: S) -> Rows {
        let is_endless = !source.info().finite;
        let items = match &self.settings.rejects {
            None => self.pipeline.read(source),
            Some(path) => {
                let ((items, rejects), file) =
                    (self.pipeline.read_with_rejects(source), Csv::new(self.context.path(path)));
                match is_endless && path != "-" {
                    true => rejects.write(file.parts()),
                    false => rejects.write(file),
                };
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
