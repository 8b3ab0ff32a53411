//! Tables keep their rows' values, times, windows, panes and retractions.

use std::collections::BTreeMap;
use std::sync::Arc;

use panewise::io::parquet::{ParquetSink, ParquetSource};
use panewise::prelude::*;
use panewise::table::arrow_array::cast::AsArray;
use panewise::table::arrow_array::types::Int64Type;
use panewise::table::arrow_array::{
    ArrayRef, BooleanArray, Int64Array, NullArray, RecordBatch, TimestampSecondArray,
};
use panewise::table::{Table, ToTable};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

type Score = (char, i64);

fn numbers(batch: &RecordBatch) -> &Int64Array {
    batch["_2"].as_primitive::<Int64Type>()
}

/// Removes the scores of zero, and divides 600 by each other score.
fn by_column(table: Table) -> PCollection<Score> {
    table
        .filter(|batch| Ok(BooleanArray::from_unary(numbers(batch), |score| score != 0)))
        .project(|batch| {
            let shares: ArrayRef =
                Arc::new(numbers(batch).unary::<_, Int64Type>(|score| 600 / score));
            Ok(RecordBatch::try_from_iter([
                ("team", batch["_1"].clone()),
                ("share", shares),
            ])?)
        })
        .and_then(Table::to_collection)
        .unwrap()
}

fn by_element(scores: PCollection<Score>) -> PCollection<Score> {
    scores
        .filter(|(_, score)| *score != 0)
        .map(|(team, score)| (team, 600 / score))
}

fn scores() -> TestStream<Score> {
    TestStream::new()
        .element(('a', 3), at("12:00"))
        .element(('b', 0), at("12:01"))
        .element(('a', 2), at("12:15"))
        .watermark(at("12:12"))
        .element(('b', 5), at("12:16"))
        .watermark(at("12:30"))
        .element(('a', 1), at("12:08"))
        .watermark(at("14:00"))
        .element(('a', 6), at("12:09"))
}

fn sessions() -> Window {
    Window::sessions(mins(10))
        .trigger(AtWatermark.early(AtCount(1)).late(AtCount(1)))
        .allowed_lateness(hours(1))
        .too_late(TooLate::Drop)
        .retracting()
}

fn run<T: Send + 'static>(
    build: impl FnOnce(&Pipeline) -> PCollection<T>,
) -> panewise::Result<Vec<T>> {
    let pipeline = Pipeline::new();
    let items = build(&pipeline).collect_local();
    pipeline.run(&RunOptions::default().with_parallelism(1))?;
    Ok(items.take())
}

#[track_caller]
fn assert_fails<T>(result: panewise::Result<T>, expected: &str) {
    let error = result.err().unwrap().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn a_table_before_a_grouping_gives_the_same_panes() {
    let transform = |scores: PCollection<Score>| {
        by_column(scores.to_table().unwrap().window_into(sessions())).sum_per_key()
    };
    let table = scores().panes_of(transform);
    let plain =
        scores().panes_of(|scores| by_element(scores.window_into(sessions())).sum_per_key());
    assert_eq!(table.to_string(), plain.to_string());
    table.assert_net([('a', 1100), ('b', 120)]);
    assert_eq!(table.too_late(), 1);
    scores().assert_survives_crashes(transform);
}

#[test]
fn a_table_after_a_grouping_keeps_panes_and_retractions() {
    let totals = |scores: PCollection<Score>| scores.window_into(sessions()).sum_per_key();
    let transform = |scores| by_column(totals(scores).to_table().unwrap());
    let table = scores().panes_of(transform);
    let plain = scores().panes_of(|scores| by_element(totals(scores)));
    assert_eq!(table.to_string(), plain.to_string());
    table.assert_net([('a', 100), ('b', 120)]);
    scores().assert_survives_crashes(transform);
}

#[test]
fn validation_sees_through_a_table() {
    let folder = TempDir::new().unwrap();
    let pipeline = Pipeline::new();
    let totals = pipeline
        .read(scores())
        .window_into(sessions())
        .sum_per_key();
    let table = totals.to_table().unwrap();
    let sink = table.parquet_sink(folder.path()).parts();
    table.write(sink);
    assert_fails(pipeline.run(&RunOptions::default()), "retract");

    let without_times = |pipeline: &Pipeline| {
        let table = pipeline.create([('a', 1_i64)]).to_table().unwrap();
        by_column(table.window_into(Window::fixed(mins(1)))).sum_per_key()
    };
    assert_fails(run(without_times), "event time");
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sale {
    at: Timestamp,
    shop: Option<String>,
    counts: BTreeMap<String, Vec<u64>>,
}

fn sales() -> Vec<Sale> {
    let sale = |number: i64| Sale {
        at: Timestamp::from_micros(number * 20_000_001),
        shop: (number % 2 == 0).then(|| format!("the shop with the number {number}")),
        counts: [("n".into(), vec![u64::MAX; number as usize % 3])].into(),
    };
    (0..6).map(sale).collect()
}

#[test]
fn structs_survive_the_trip_through_a_table() {
    let mut sales = sales();
    sales[0].at = Timestamp::MAX;
    let copied = run(|pipeline| {
        let table = pipeline.create(sales.clone()).to_table().unwrap();
        let at = table.schema().field(0);
        assert_eq!(at.data_type().to_string(), "Timestamp(µs, \"UTC\")");
        table.to_collection::<Sale>().unwrap()
    });
    assert_eq!(copied.unwrap(), sales);
}

#[test]
fn a_table_is_read_from_parquet_and_written_to_it() {
    let folder = TempDir::new().unwrap();
    let [input, output] = ["in.parquet", "out.parquet"].map(|name| folder.path().join(name));
    let pipeline = Pipeline::new();
    pipeline.create(sales()).write(ParquetSink::new(&input));
    pipeline
        .run(&RunOptions::default().with_parallelism(1))
        .unwrap();

    let counts = run(|pipeline| {
        let table = Table::read(pipeline, &input).unwrap();
        let has_shop = |batch: &RecordBatch| {
            let shops = batch["shop"].as_string_view().iter();
            Ok(shops.map(|shop| shop.map(|_| true)).collect())
        };
        table.clone().filter(has_shop).write_parquet(&output);
        let minutes = table
            .with_timestamps("at")
            .unwrap()
            .window_into(Window::fixed(mins(1)));
        minutes.into_rows().map(drop).count_globally()
    });
    assert_eq!(counts.unwrap(), [3, 3]);
    let written = run(|pipeline| pipeline.read(ParquetSource::<Sale>::new(&output)));
    assert_eq!(
        written.unwrap(),
        Vec::from_iter(sales().into_iter().step_by(2))
    );
}

#[test]
fn later_files_are_converted_to_the_first_files_columns() {
    let folder = TempDir::new().unwrap();
    let add = |name: &str, number: f64| {
        let pipeline = Pipeline::new();
        pipeline
            .create([(number,)])
            .write(ParquetSink::new(folder.path().join(name)));
        pipeline.run(&RunOptions::default()).unwrap();
    };
    let pipeline = Pipeline::new();
    pipeline
        .create([(1, true)])
        .write(ParquetSink::new(folder.path().join("a")));
    pipeline.run(&RunOptions::default()).unwrap();
    let read = |pipeline: &Pipeline| {
        let table = Table::read(pipeline, folder.path()).unwrap();
        table.to_collection::<(i32, Option<bool>)>().unwrap()
    };
    add("b", 2.0);
    assert_eq!(run(read).unwrap(), [(1, Some(true)), (2, None)]);
    add("c", 2.5);
    assert_fails(run(read), "`2.5` would be rounded");
}

#[test]
fn a_timestamp_in_any_zone_is_read_as_its_instant() {
    let times = run(|pipeline| {
        let table = pipeline.create([('a', 60_i64)]).to_table().unwrap();
        let table = table.project(|batch| {
            let times = TimestampSecondArray::new(numbers(batch).values().clone(), None);
            let times: ArrayRef = Arc::new(times.with_timezone("Asia/Tokyo"));
            Ok(RecordBatch::try_from_iter([("at", times)])?)
        });
        table.unwrap().to_collection::<(Timestamp,)>().unwrap()
    });
    assert_eq!(times.unwrap(), [(Timestamp::from_secs(60),)]);
}

#[test]
fn mistakes_are_errors_that_name_their_cause() {
    #[derive(Deserialize)]
    #[allow(dead_code)]
    struct Misspelt {
        count: Option<u8>,
    }

    let table = |pipeline: &Pipeline| pipeline.create(sales()).to_table().unwrap();
    assert_fails(
        Pipeline::new().create([1]).to_table(),
        "not a struct or a tuple",
    );
    assert_fails(
        table(&Pipeline::new()).to_collection::<Misspelt>(),
        "but has `counts`",
    );
    assert_fails(
        table(&Pipeline::new()).with_timestamps("shop"),
        "no timestamp column `shop`",
    );
    assert_fails(
        run(|pipeline| {
            table(pipeline)
                .filter(|_| Ok(vec![true].into()))
                .into_rows()
        }),
        "1 rows for a batch of 6",
    );
    let changing = |batch: &RecordBatch| {
        let nulls: ArrayRef = Arc::new(NullArray::new(batch.num_rows()));
        Ok(RecordBatch::try_from_iter([(
            batch.num_rows().to_string(),
            nulls,
        )])?)
    };
    assert_fails(
        run(|pipeline| table(pipeline).project(changing).unwrap().into_rows()),
        "the columns `6` Null, but at first `0` Null",
    );
    assert_fails(
        run(|pipeline| {
            let rows = table(pipeline).project(|batch| Ok(batch.project(&[1])?));
            rows.unwrap().to_collection::<(String,)>().unwrap()
        }),
        "column shop: it is null",
    );
    assert_fails(
        run(|pipeline| {
            let table = pipeline.create([(None::<Timestamp>,)]).to_table().unwrap();
            table.with_timestamps("_1").unwrap().into_rows()
        }),
        "the event time `_1` is null",
    );
}
