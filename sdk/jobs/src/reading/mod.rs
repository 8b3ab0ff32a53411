//! The part of the `read` step of a job file (a pipeline written in YAML) that all sources share:
//! event times, the watermark, the locale, and rejects (the records that are set aside as dead
//! letters).
//!
//! A *locale* is an input's conventions for numbers and times: its decimal separator, its order of
//! day and month, and its time zone. An *expression* is a formula over a row's fields, such as
//! `timestamp(sold_at)`. A *partition folder* is a folder named `field=value`, as in Hive, which
//! gives that field to each row of the files in it.
//!
//! The pipeline is *built* several times: first to record which fields the steps use, then to look
//! up which fields each source has, and last to configure the sources with the results of those two
//! builds.
//!
//! A `TableRow` refers to one row of a `RowBatch`, a group of rows that is stored by column.

mod item;
mod pruning;
mod text_options;
mod times;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use panewise::io::Locale;
use panewise::prelude::*;
use panewise::source::Source;
use panewise::time::{DateOrder, Spelling, Zone};
use panewise::{Error, ErrorKind, Result};
use serde::Deserialize;

use crate::context::Context;
use crate::duration::FixedDuration;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::field_types::SourceTypes;
use crate::row_schema::{FieldUsage, RowSchema};
use crate::rows::{PlainInput, Rows, to_table};
use crate::table::TableRow;
use crate::value::row::Row;
pub use item::Item;
#[cfg(any(feature = "amqp", feature = "kafka", feature = "mqtt", feature = "tcp"))]
pub(crate) use item::line_row;
use pruning::PartitionPruning;
pub(crate) use text_options::TextOptions;
use times::{TimeExtractor, to_time};

/// The options that every `read` has, whatever its `type`.
#[derive(Deserialize)]
pub(crate) struct ReadSettings {
    /// The expression that gives each row's event time.
    event_time: Option<Expression>,
    /// How far the watermark trails the latest event time. With a lag, a bounded input is
    /// *replayed*: it is read in order as if it were a stream. The option's other name, `replay`,
    /// suits that use.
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
    /// Whether the watermark advances with the wall clock while the input has no new rows.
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
    /// The texts that stand for a missing value, such as `NA`.
    #[serde(default)]
    missing: Vec<String>,
    /// The path for the records that cannot be decoded or that have no event time.
    rejects: Option<String>,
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
        "missing",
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

    /// Returns the test by which a source skips the partition folders whose rows `filters` would
    /// remove. All of the source's rows must pass through `filters` before any other step.
    pub(crate) fn pruning(&self, filters: &[Expression]) -> Arc<PartitionPruning> {
        // An input that has a watermark skips no folder, because even the rows that a filter
        // removes advance the watermark.
        let filters = if self.watermark_lag.is_some() {
            &[]
        } else {
            filters
        };
        PartitionPruning::new(filters.to_vec(), self.text_options()).into()
    }

    /// Returns the locale, together with the texts that stand for a missing value.
    pub(crate) fn text_options(&self) -> TextOptions {
        TextOptions {
            locale: self.locale(),
            missing: self.missing.as_slice().into(),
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

    /// Returns the extractor of the times that `expression` gives.
    ///
    /// A row without a valid time gives a `Reject`, which fails the job unless the step has
    /// `rejects`. With `rejects`, the extractor also evaluates the expression in the `clock`
    /// option, so that a row without a valid processing time is set aside too.
    fn time_extractor(&self, expression: &Expression, input_name: &str) -> TimeExtractor {
        TimeExtractor {
            expression: expression.clone(),
            also_checked: self.rejects.as_ref().and(self.clock.clone()),
            locale: self.locale(),
            input_name: input_name.into(),
        }
    }

    /// Returns a row of a test script (the input of `panewise test`) with this step's locale, as
    /// later steps should see the row.
    pub(crate) fn localize_scripted_row(&self, row: &Row) -> Row {
        let mut row = row.clone();
        self.text_options().apply_to_row(&mut row);
        row
    }

    /// Returns the event time of a row of a test script. Without an `event_time` option, that time
    /// is the Unix epoch.
    pub(crate) fn scripted_event_time(&self, row: &Row) -> Result<Timestamp> {
        match &self.event_time {
            Some(expression) => {
                expression.evaluate_as(row.into(), |value| to_time(value, self.locale()))
            }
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
    /// The conditions of the `filter` steps that all of the input's rows pass through before any
    /// other step.
    pub(crate) filters: &'a [Expression],
    /// The test by which the source skips the partition folders whose rows `filters` would remove.
    pub(crate) pruning: Arc<PartitionPruning>,
    /// The Arrow types of the source's fields.
    pub(crate) types: SourceTypes,
    /// An estimate of the input's size as uncompressed text, if it is known.
    pub(crate) bytes: Option<u64>,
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

    /// Returns the columns that a file source must read, or `None` if it must read all of them.
    pub(crate) fn columns_to_read(&self) -> Option<Vec<String>> {
        // A row that has no event time is reported with all of its fields.
        if self.settings.rejects.is_some() && self.settings.event_time.is_some() {
            return None;
        }
        let mut names = self.only_wanted()?;
        // An expression such as `net-total` may turn out to be the name of one column.
        names.extend(self.usage.possible_names.borrow().iter().cloned());
        Some(names)
    }

    /// Returns a test of whether a file in the given partition folders can have rows that pass
    /// `filters`.
    pub(crate) fn partition_filter(&self) -> impl Fn(&[(String, Option<String>)]) -> bool + use<> {
        let pruning = Arc::clone(&self.pruning);
        move |folders| pruning.keeps(folders)
    }

    /// Reads a source, with the step's settings for event time, the watermark and so on. If the
    /// source knows its [fields](Source::fields), the job's steps are checked against those fields.
    pub fn read<S: Source<Item: Item>>(self, source: S) -> Result<Rows> {
        let options = self.settings.text_options();
        let for_times = options.clone();
        let append_times =
            move |extractor: &TimeExtractor, items: &[S::Item], times: &mut Vec<Timestamp>| {
                for item in items {
                    let mut row: Cow<'_, Row> = item.row();
                    if !for_times.is_default() {
                        for_times.apply_to_row(row.to_mut());
                    }
                    times.push(extractor.time_of((&*row).into())?);
                }
                Ok(())
            };
        self.read_with(source, append_times, |items| {
            let mut rows = S::Item::rows(items);
            if !options.is_default() {
                rows = rows.map(move |mut row| {
                    options.apply_to_row(&mut row);
                    row
                });
            }
            to_table(rows)
        })
    }

    /// Works like [`Self::read`] for a source whose rows are stored by column, and which has
    /// applied the step's [`TextOptions`] already.
    pub(crate) fn read_table(self, source: impl Source<Item = TableRow>) -> Result<Rows> {
        // A later `join` uses these properties of a bounded input to decide on a broadcast join.
        let plain_input = PlainInput {
            bytes: self.bytes,
            has_event_times: self.settings.event_time.is_some(),
        };
        let rows = self.read_with(source, TimeExtractor::append_times, |table| table)?;
        Ok(Rows {
            plain_input: rows.table.info().bounded.then_some(plain_input),
            ..rows
        })
    }

    /// Reads a source. `append_times` computes the times of its items, and `to_table` converts the
    /// items to rows that are stored by column.
    fn read_with<S: Source>(
        mut self,
        source: S,
        append_times: impl Fn(&TimeExtractor, &[S::Item], &mut Vec<Timestamp>) -> Result<(), BoxError>
        + Clone
        + Send
        + Sync
        + 'static,
        to_table: impl FnOnce(PCollection<S::Item>) -> PCollection<TableRow>,
    ) -> Result<Rows> {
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
            return Ok(Rows::new(
                to_table(self.add_to_pipeline(source)),
                self.schema,
            ));
        };
        // `target` is the name of the input, such as a file's path.
        let input_name = source.info().target.unwrap_or("its input".into());
        let times_from = |expression: &Expression| {
            let extractor = settings.time_extractor(expression, &input_name);
            let append_times = append_times.clone();
            move |items: &[S::Item], times: &mut Vec<Timestamp>| {
                append_times(&extractor, items, times)
            }
        };
        let mut source = source.try_event_times(times_from(event_time));
        if let Some(FixedDuration(lag)) = settings.watermark_lag {
            source = source.watermark_lag(lag);
        }
        if let Some(clock) = &settings.clock {
            // The source then supplies processing time, instead of the wall clock.
            source = source.try_clocks(times_from(clock));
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
        Ok(Rows::new(
            to_table(self.add_to_pipeline(source)),
            self.schema,
        ))
    }

    /// Restricts the rows' schema to the fields that `source` declares, if it declares any. The
    /// source is asked only once, and later builds reuse the answer.
    fn look_up_fields(&mut self, source: &impl Source) -> Result<()> {
        *self.usage.types.borrow_mut() = self.types.clone();
        if self.lookup == FieldLookup::Skip {
            return Ok(());
        }
        if self.declared_fields.get().is_none() {
            let may_skip = self.lookup == FieldLookup::IfReachable;
            let fields = match source.fields() {
                // Every file may have been skipped by pruning, so ask again with no file skipped.
                Ok(None) => self.pruning.describe_first_file(|| source.fields().ok()?),
                Ok(fields) => fields,
                Err(error) if may_skip && may_be_unreachable(&error) => None,
                Err(error) => return Err(error),
            };
            _ = self.declared_fields.set(fields);
        }
        if let Some(Some(names)) = self.declared_fields.get() {
            // A closed schema allows no fields other than those that are added to it.
            self.schema = RowSchema::closed([]);
            for name in names {
                self.schema
                    .add(name, RowSchema::of_type(self.types.of(name)));
            }
        }
        Ok(())
    }

    /// Adds the configured source to the pipeline.
    fn add_to_pipeline<S: Source>(&self, source: S) -> PCollection<S::Item> {
        // A `finite` source is known to end. That includes a replay, which is not bounded.
        let is_endless = !source.info().finite;
        if is_endless {
            self.context.has_endless_input.set(true);
        }
        match &self.settings.rejects {
            None => self.pipeline.read(source),
            Some(path) => {
                let (items, rejects) = self.pipeline.read_with_rejects(source);
                self.context.write_rejects(rejects, path, is_endless);
                items
            }
        }
    }
}
