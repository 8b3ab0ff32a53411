//! The part of a `read` step that all source types share: event times, the watermark, the locale,
//! and rejects (the records that are set aside as dead letters).
//!
//! A *locale* says how an input spells numbers and times: its decimal separator, its order of day
//! and month, and its time zone.
//!
//! The pipeline is *built* several times: first to record which fields the steps use, then to look
//! up which fields each source has, and last to configure the sources with both.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeSet;

use panewise::io::{Locale, Origin};
use panewise::prelude::*;
use panewise::source::{Reject, Source};
use panewise::time::{DateOrder, Spelling, Zone};
use panewise::{Element, Error, ErrorKind, Result};
use serde::Deserialize;

use crate::context::Context;
use crate::duration::FixedDuration;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::record::{Record, TextRow, to_json};
use crate::row_schema::{FieldUsage, RowSchema};
use crate::rows::Rows;
use crate::value::Value;
use crate::value::row::Row;

/// An element type that a job file's source can produce: a [`Row`], a [`Record`], a `String` (which
/// becomes the field `line`), or a [`Change`] of one of those types.
pub trait Item: Element + Sized {
    /// Returns the item as a row, from which its event time is computed.
    fn row(&self) -> Cow<'_, Row>;

    /// Converts a collection of items into a collection of rows.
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

impl Item for TextRow {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Borrowed(&self.0)
    }

    fn rows(text_rows: PCollection<Self>) -> PCollection<Row> {
        text_rows.map(|TextRow(row)| row)
    }
}

/// Returns a row whose only field, `line`, holds `text`.
pub(crate) fn line_row(text: &str) -> Row {
    Row::from_iter([("line", text.into())])
}

impl Item for String {
    fn row(&self) -> Cow<'_, Row> {
        Cow::Owned(line_row(self))
    }

    fn rows(lines: PCollection<Self>) -> PCollection<Row> {
        lines.map(|text| line_row(&text))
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

/// The options that every `read` has, whatever its `type`.
#[derive(Deserialize)]
pub(crate) struct ReadSettings {
    /// The expression that gives each row's event time.
    event_time: Option<Expression>,
    /// How far the watermark trails the latest event time. `replay` is another name for this
    /// option, for a bounded input that the lag turns into a stream.
    #[serde(alias = "replay")]
    watermark_lag: Option<FixedDuration>,
    /// The expression that gives the time at which each row originally arrived. Processing time
    /// then follows those times instead of the wall clock.
    clock: Option<Expression>,
    /// The most rows to read in a second.
    rate: Option<f64>,
    /// How long a split (a part of the input, such as a Kafka partition) may be silent before it
    /// stops holding the watermark back.
    idle_after: Option<FixedDuration>,
    /// Whether the watermark advances with the wall clock while the input is idle.
    #[serde(default)]
    advance_when_idle: bool,
    /// How far ahead of the wall clock an event time may be and still advance the watermark.
    max_ahead: Option<FixedDuration>,
    /// Whether the day or the month comes first in a date such as 03/04/2013.
    dates: Option<DateOrder>,
    /// The time zone of times that name none.
    zone: Option<Zone>,
    /// Whether numbers are written as in `1234,50`.
    #[serde(default)]
    decimal_comma: bool,
    /// The path for the records that cannot be decoded or that have no event time.
    rejects: Option<String>,
}

/// Attaches `locale` to the text values of a row. The default locale needs no copy of the row.
fn localize_row(mut row: Cow<'_, Row>, locale: Locale) -> Cow<'_, Row> {
    if locale != Locale::default() {
        for value in row.to_mut().values_mut() {
            value.localize(locale);
        }
    }
    row
}

/// Reads a value as a time. Text that has no locale of its own is read in `locale`.
fn to_time(mut value: Value, locale: Locale) -> Result<Timestamp, String> {
    value.localize(locale);
    value.time()
}

/// Evaluates `expression` as a time. If that fails, returns the row as a reject. The reject names
/// the row's file, or `input_name` if the row is not from a file.
fn time_or_reject(
    expression: &Expression,
    row: &Row,
    locale: Locale,
    input_name: &str,
) -> Result<Timestamp, Reject> {
    let time = expression.try_evaluate(row, |value| to_time(value, locale));
    time.map_err(|error| Reject {
        input: row
            .origin
            .as_ref()
            .map_or_else(|| input_name.into(), Origin::file),
        line: row.origin.as_ref().and_then(Origin::line),
        column: Some(expression.text.to_string()),
        cause: error.to_string(),
        record: to_json(&row.clone().into()).unwrap_or_default(),
    })
}

impl ReadSettings {
    /// The YAML keys of the struct's fields.
    pub(crate) const KEYS: &[&str] = &[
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

    /// Returns whether any option is set that works only together with `event_time`.
    fn needs_event_time(&self) -> bool {
        self.watermark_lag.is_some()
            || self.idle_after.is_some()
            || self.max_ahead.is_some()
            || self.clock.is_some()
            || self.rate.is_some()
            || self.advance_when_idle
    }

    /// Returns a function that computes a time from an item with `expression`.
    ///
    /// An item without a valid time gives a `Reject`, which fails the job unless the step has
    /// `rejects`. With `rejects`, the function also evaluates `clock`, so that an item without a
    /// valid processing time is set aside too.
    fn time_extractor<T: Item>(
        &self,
        expression: &Expression,
        input_name: String,
    ) -> impl Fn(&T) -> Result<Timestamp, Reject> + use<T> {
        let expression = expression.clone();
        let locale = self.locale();
        let clock_to_check = if self.rejects.is_some() {
            self.clock.clone()
        } else {
            None
        };
        move |item| {
            let row = localize_row(item.row(), locale);
            if let Some(clock) = &clock_to_check {
                time_or_reject(clock, &row, locale, &input_name)?;
            }
            time_or_reject(&expression, &row, locale, &input_name)
        }
    }

    /// Returns a row of a test script (the input of `panewise test`) with this step's locale, as
    /// later steps should see the row.
    pub(crate) fn localize_scripted_row(&self, row: &Row) -> Row {
        localize_row(Cow::Borrowed(row), self.locale()).into_owned()
    }

    /// Returns the event time of a row of a test script. Without an `event_time` option, that time
    /// is the Unix epoch.
    pub(crate) fn scripted_event_time(&self, row: &Row) -> Result<Timestamp> {
        match &self.event_time {
            Some(expression) => expression.evaluate_as(row, |value| to_time(value, self.locale())),
            None => Ok(Timestamp::EPOCH),
        }
    }
}

/// The field names that a source declares, in a header or a schema.
///
/// The cell is empty until the fields have been looked up. It then holds `None` if the source
/// declares no fields, or could not be reached.
pub(crate) type DeclaredFields = OnceCell<Option<Vec<String>>>;

/// Whether a build of the pipeline looks up the fields that each source declares.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FieldLookup {
    /// No source is contacted.
    Skip,
    /// A failed lookup fails the build.
    Required,
    /// An unreachable source is ignored, since a cluster may reach inputs that this machine cannot.
    IfReachable,
}

/// Returns whether an error could mean that this machine cannot reach the input, as opposed to the
/// input or its options being invalid.
fn may_be_unreachable(error: &Error) -> bool {
    !matches!(
        error.kind(),
        ErrorKind::BadRecord | ErrorKind::Refused("invalid" | "invalid_url")
    )
}

/// A `read` step that is being built. A [`Reader`](crate::Reader) passes its source to
/// [`Input::read`].
pub struct Input<'a> {
    /// The step's access to the rest of the job file.
    pub context: &'a Context<'a>,
    pub(crate) pipeline: &'a Pipeline,
    pub(crate) settings: &'a ReadSettings,
    /// The fields that later steps have used in earlier builds of the pipeline.
    pub(crate) usage: &'a FieldUsage,
    pub(crate) declared_fields: &'a DeclaredFields,
    pub(crate) lookup: FieldLookup,
    /// The schema of the rows that the step will give.
    pub(crate) schema: RowSchema,
}

impl Input<'_> {
    /// Returns the fields that the job's steps use of this input, together with the fields that the
    /// source has declared. The pipeline is built several times, and in the first build the list is
    /// empty.
    pub fn wanted(&self) -> Vec<String> {
        let declared: &[String] = match self.declared_fields.get() {
            Some(Some(names)) => names,
            _ => &[],
        };
        let declared_set: BTreeSet<&String> = declared.iter().collect();
        let used = self.usage.fields.borrow();
        let undeclared = used.iter().filter(|name| !declared_set.contains(name));
        undeclared.chain(declared).cloned().collect()
    }

    /// Returns the fields of this input that the job's steps use, so that a source can leave out
    /// the others. Returns `None` if some step uses whole rows.
    pub fn only_wanted(&self) -> Option<Vec<String>> {
        if self.usage.uses_whole_rows.get() {
            return None;
        }
        Some(self.usage.fields.borrow().clone())
    }

    /// Reads a source, with the step's settings for event time, the watermark and so on. If the
    /// source knows its [fields](Source::fields), the job's steps are checked against those fields.
    pub fn read<S: Source<Item: Item>>(mut self, source: S) -> Result<Rows> {
        self.look_up_fields(&source)?;
        let settings = self.settings;
        let time_expressions = settings.event_time.iter().chain(&settings.clock);
        self.context.check_against(&self.schema, time_expressions)?;

        let Some(event_time) = &settings.event_time else {
            if settings.needs_event_time() {
                let cause =
                    "`watermark_lag`, `replay`, `clock`, `rate` and the like need an event time";
                return Err(invalid_job(cause).help("add `event_time: FIELD`"));
            }
            return Ok(self.add_to_pipeline(source));
        };
        let input_name = source.info().target.unwrap_or("its input".into());
        let mut source =
            source.try_event_time(settings.time_extractor(event_time, input_name.clone()));
        if let Some(FixedDuration(lag)) = settings.watermark_lag {
            source = source.watermark_lag(lag);
        }
        if let Some(clock) = &settings.clock {
            source = source.try_clock(settings.time_extractor(clock, input_name));
        }
        if let Some(rate) = settings.rate {
            source = source.rate(rate);
        }
        if let Some(FixedDuration(timeout)) = settings.idle_after {
            source = source.idle_after(timeout);
        }
        if let Some(FixedDuration(limit)) = settings.max_ahead {
            source = source.max_ahead(limit);
        }
        if settings.advance_when_idle {
            source = source.advance_when_idle();
        }
        Ok(self.add_to_pipeline(source))
    }

    /// Restricts the rows' schema to the fields that `source` declares, if it declares any. The
    /// source is asked only once, and later builds reuse the answer.
    fn look_up_fields(&mut self, source: &impl Source) -> Result<()> {
        if self.lookup == FieldLookup::Skip {
            return Ok(());
        }
        if self.declared_fields.get().is_none() {
            let may_skip = self.lookup == FieldLookup::IfReachable;
            let fields = match source.fields() {
                Ok(fields) => fields,
                Err(error) if may_skip && may_be_unreachable(&error) => None,
                Err(error) => return Err(error),
            };
            _ = self.declared_fields.set(fields);
        }
        if let Some(Some(names)) = self.declared_fields.get() {
            self.schema = RowSchema::closed(names.iter().map(String::as_str));
        }
        Ok(())
    }

    /// Adds the configured source to the pipeline, and converts its items into rows.
    fn add_to_pipeline<S: Source<Item: Item>>(self, source: S) -> Rows {
        let is_endless = !source.info().finite;
        if is_endless {
            self.context.has_endless_input.set(true);
        }
        let items = match &self.settings.rejects {
            None => self.pipeline.read(source),
            Some(path) => {
                let (items, rejects) = self.pipeline.read_with_rejects(source);
                self.context.write_rejects(rejects, path, is_endless);
                items
            }
        };
        let mut rows = S::Item::rows(items);
        let locale = self.settings.locale();
        if locale != Locale::default() {
            rows = rows.map(move |row| localize_row(Cow::Owned(row), locale).into_owned());
        }
        Rows::new(rows, self.schema)
    }
}
