//! The columnar sink, and the conversions that it shares with the sink for serde types.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use panewise::batch::RowRef;
use panewise::io::Locale;
use panewise::io::parquet::arrow_array::*;
use panewise::io::parquet::arrow_schema::{Field, Schema};
use panewise::io::parquet::{ParquetBatchSink, ParquetBatches, ParquetSink, ParquetSource};
use panewise::prelude::*;
use panewise::testing::check_sink;
use panewise::time::{DateOrder, Spelling};
use serde::Deserialize;
use tempfile::TempDir;

use crate::{assert_contains, duckdb, one_worker, read};

/// Writes each batch by itself. Returns the file's columns and then its rows as DuckDB shows them.
fn written(batches: Vec<RecordBatch>, columns: Option<&str>) -> panewise::Result<String> {
    let folder = TempDir::new().unwrap();
    let mut sink = ParquetBatchSink::new(
        folder.path().join("out.parquet"),
        |batch: &[RecordBatch]| {
            batch
                .first()
                .cloned()
                .ok_or_else(|| panewise::Error::failed("no batch"))
        },
    );
    if let Some(columns) = columns {
        sink = sink.schema(format!("message row {{ {columns}; }}"));
    }
    let pipeline = Pipeline::new();
    pipeline.create(batches).write(sink);
    pipeline.run(&one_worker().with_batch_size(1))?;
    Ok(shown(&folder, "FROM 'out.parquet'"))
}

fn shown(folder: impl AsRef<Path>, query: &str) -> String {
    let columns = format!(
        "SELECT string_agg(column_name || ' ' || column_type, ', ') FROM (DESCRIBE {query})"
    );
    let rows = format!("SELECT COLUMNS(*)::TEXT FROM ({query})");
    format!("{}\n{}", duckdb(&folder, &columns), duckdb(&folder, &rows))
}

/// Returns the rows of a query as one batch.
fn batch(query: &str) -> RecordBatch {
    let folder = TempDir::new().unwrap();
    duckdb(&folder, &format!("COPY ({query}) TO 'in.parquet'"));
    let rows = read(ParquetBatches::new(folder.path(), |batch| Ok(batch.data))).unwrap();
    rows[0].batch().clone()
}

fn column(values: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([("x", Arc::new(values) as ArrayRef)]).unwrap()
}

fn text(value: &str) -> RecordBatch {
    column(StringArray::from(vec![value]))
}

#[test]
fn a_file_that_is_copied_by_column_keeps_its_types_and_values() {
    let query =
        "SELECT 1::TINYINT a, 18446744073709551615::UBIGINT b, 1.5::FLOAT c, 'inf'::DOUBLE d,
        1.25 e, 1.5::DECIMAL(38, 20) f, 'a text of more than twelve bytes' g, '\\xFF'::BLOB h,
        '00112233-4455-6677-8899-aabbccddeeff'::UUID i, '{\"a\":1}'::JSON j, DATE '2026-05-01' k,
        TIME '12:34:56.789' l, TIMESTAMP_NS '2026-05-01 01:02:03.123456789' m,
        TIMESTAMPTZ '2026-05-01 01:02:03Z' n, [{x: [1, NULL]}, NULL] o, MAP {1: MAP {'a': true}} p";
    assert_eq!(
        written(vec![batch(query)], None).unwrap(),
        shown("/", query)
    );
}

#[test]
fn a_file_has_the_union_of_its_batches_columns() {
    let batches = vec![
        column(NullArray::new(1)),
        batch("SELECT 1 AS n, 1 AS d, 0.1 AS f, {a: [1]} AS s, 'a' AS x"),
        batch("SELECT 2.5e0::DOUBLE AS f, 3000000000 AS n, 0.125 AS d, {b: true, a: [1.5]} AS s"),
        column(LargeStringArray::from(vec!["b"])),
        column(DictionaryArray::<types::Int8Type>::from_iter(["c"])),
    ];
    assert_eq!(
        written(batches, None).unwrap(),
        "x VARCHAR, n BIGINT, d DECIMAL(38,3), f DOUBLE, s STRUCT(a DECIMAL(38,1)[], b BOOLEAN)\n\
         None | None | None | None | None\n\
         a | 1 | 1.000 | 0.1 | {'a': [1.0], 'b': NULL}\n\
         None | 3000000000 | 0.125 | 2.5 | {'a': [1.5], 'b': true}\n\
         b | None | None | None | None\n\
         c | None | None | None | None"
    );
    assert_contains(
        written(vec![column(NullArray::new(1))], None).unwrap(),
        "\nNone",
    );
}

#[test]
fn types_that_cannot_be_widened_without_loss_are_an_error() {
    for (one, other, expected) in [
        (
            "{y: 1}",
            "{y: 'a'}",
            "`x.y` is of type int32 in some rows and of type text in others",
        ),
        (
            "0.12345678901234567890",
            "1::DOUBLE",
            "`0.12345678901234567890` would be rounded",
        ),
        (
            "9007199254740993",
            "1::DOUBLE",
            "`9007199254740993` would be rounded",
        ),
        (
            "now()",
            "now()::TIMESTAMP",
            "of type timestamp in some rows and of type local timestamp",
        ),
    ] {
        let batches = [one, other].map(|value| batch(&format!("SELECT {value} AS x")));
        let error = written(batches.into(), None).unwrap_err();
        assert_contains(&error, expected);
        assert_contains(error.remedy().unwrap(), "`schema`");
    }
}

#[test]
fn text_is_converted_to_the_stated_type() {
    let uuid = "00112233-4455-6677-8899-aabbccddeeff";
    for (column, value, expected) in [
        ("int32 x", " 42 ", "42"),
        ("int64 x", "1.50e2", "150"),
        ("int32 x", "", "None"),
        ("binary x (STRING)", " a", " a"),
        ("double x", "0.1", "0.1"),
        ("boolean x", "TRUE", "true"),
        ("int32 x (DECIMAL(4,2))", "-1.5", "-1.50"),
        (
            "fixed_len_byte_array(16) x (DECIMAL(20,2))",
            "-1.5",
            "-1.50",
        ),
        ("binary x (DECIMAL(30,2))", "-1.5", "-1.50"),
        ("int32 x (DATE)", "2026-05-01", "2026-05-01"),
        (
            "int32 x (TIME(MILLIS,false))",
            "12:34:56.789",
            "12:34:56.789",
        ),
        (
            "int64 x (TIMESTAMP(MILLIS,true))",
            "2026-05-01T12:00:00+02:00",
            "2026-05-01 10:00:00+00",
        ),
        (
            "int64 x (TIMESTAMP(NANOS,false))",
            "2026-05-01T12:00:00.123456789",
            "2026-05-01 12:00:00.123456789",
        ),
        ("fixed_len_byte_array(16) x (UUID)", uuid, uuid),
    ] {
        let shown = written(vec![text(value)], Some(&format!("optional {column}"))).unwrap();
        assert_eq!(shown.lines().last().unwrap(), expected, "{column}");
    }
}

#[test]
fn a_value_that_would_change_does_not_fit() {
    let noon = TimestampSecondArray::from(vec![43_200]).with_timezone("UTC");
    for (stated, batch, expected) in [
        ("int32 x", text("1.5"), "`1.5` would be rounded"),
        ("int32 x", text("3000000000"), "is out of range"),
        ("int32 x", text("1,5"), "is not a number"),
        ("int32 x", text(""), "`x` has no value"),
        (
            "int32 x (INTEGER(8,false))",
            column(Int64Array::from(vec![256])),
            "is out of range",
        ),
        (
            "int64 x",
            column(Float64Array::from(vec![f64::NAN])),
            "is not a number",
        ),
        (
            "double x",
            column(Int64Array::from(vec![(1 << 53) + 1])),
            "would be rounded",
        ),
        (
            "float x",
            column(Float64Array::from(vec![1e300])),
            "is out of range",
        ),
        ("int32 x (DECIMAL(4,2))", text("100"), "is out of range"),
        (
            "int64 x (TIMESTAMP(MILLIS,true))",
            text("2026-05-01T12:00:00.0001Z"),
            "would be rounded",
        ),
        ("int32 x (DATE)", column(noon), "depends on a time zone"),
        (
            "int32 x (DATE)",
            text("2026-05-01T00:30:00+02:00"),
            "depends on a time zone",
        ),
        (
            "fixed_len_byte_array(16) x (UUID)",
            text("0011"),
            "is not a UUID",
        ),
        ("int32 y", text("1"), "`x` has no column"),
        ("int96 x", text("1"), "the type of `x` cannot be written"),
    ] {
        let error = written(vec![batch], Some(&format!("required {stated}"))).unwrap_err();
        assert_contains(error, expected);
    }
}

#[test]
fn a_locale_or_a_zone_decides_what_a_value_means() {
    let locale = Locale {
        times: Spelling {
            dates: Some(DateOrder::DayFirst),
            zone: Some("Europe/Berlin".parse().unwrap()),
        },
        decimal_comma: true,
    };
    let german = |value| {
        let batch = text(value);
        let metadata = [(
            "panewise:locale".to_owned(),
            serde_json::to_string(&locale).unwrap(),
        )];
        let field =
            Field::clone(batch.schema_ref().field(0)).with_metadata(BTreeMap::from(metadata));
        batch
            .with_schema(Arc::new(Schema::new(vec![field])))
            .unwrap()
    };
    let late = TimestampSecondArray::from(vec![84_600]).with_timezone("Europe/Berlin");
    for (stated, batch, expected) in [
        ("int64 x (DECIMAL(9,2))", german("1.234,5"), "1234.50"),
        ("int64 x", german("1.234"), "1234"),
        ("int32 x (DATE)", german("03.04.2013"), "2013-04-03"),
        (
            "int64 x (TIMESTAMP(MICROS,true))",
            german("03.04.2013 10:00"),
            "2013-04-03 08:00:00+00",
        ),
        (
            "int64 x (TIMESTAMP(MICROS,false))",
            german("03.04.2013 10:00"),
            "2013-04-03 10:00:00",
        ),
        ("int32 x (DATE)", column(late), "1970-01-02"),
    ] {
        let shown = written(vec![batch], Some(&format!("required {stated}"))).unwrap();
        assert_eq!(shown.lines().last().unwrap(), expected, "{stated}");
    }
}

#[test]
fn nested_values_take_the_stated_shape() {
    let rows = batch(
        "FROM (VALUES ({a: {n: '1'}}, {p: '1', q: NULL::TEXT}, ['1', '2'], [1, 2], [104, 105]),
         (NULL, NULL, NULL, NULL, NULL)) v(s, m, l, pair, bytes)",
    );
    let stated = "optional group s { required group a { required int32 n; } }
        optional group m (MAP) { repeated group key_value { required binary key (STRING); required int64 value; } }
        repeated int32 l;
        optional group pair { required int32 one; required int32 two; }
        optional binary bytes";
    assert_contains(
        written(vec![rows], Some(stated)).unwrap(),
        "\n{'a': {'n': 1}} | {p=1} | [1, 2] | {'one': 1, 'two': 2} | hi\nNone | None | [] | None | None",
    );
}

fn numbers(path: impl AsRef<Path>) -> ParquetBatchSink<String> {
    ParquetBatchSink::new(path, |texts: &[String]| {
        Ok(column(StringViewArray::from_iter_values(texts)))
    })
}

#[test]
fn a_row_that_does_not_fit_is_a_reject() {
    let folder = TempDir::new().unwrap();
    let sink =
        numbers(folder.path().join("out.parquet")).schema("message row { required int32 x; }");
    let pipeline = Pipeline::new();
    let texts = pipeline.create(["1", "two", "3"].map(String::from));
    let rejects = texts.write(sink).rejects().collect_local();
    pipeline.run(&one_worker()).unwrap();
    assert_eq!(duckdb(&folder, "FROM 'out.parquet'"), "1\n3");
    let rejects = rejects.take();
    assert_eq!((rejects.len(), &*rejects[0].record), (1, r#"{"x":"two"}"#));
}

#[test]
fn the_columnar_sink_passes_the_kit_and_writes_a_file_without_rows() {
    let folder = TempDir::new().unwrap();
    let (whole, parts) = (
        folder.path().join("out.parquet"),
        folder.path().join("parts"),
    );
    let texts = Vec::from_iter((0..200).map(|number| number.to_string()));
    let read_back = |path: &Path| {
        let rows = read(ParquetSource::<(String,)>::new(path)).unwrap();
        rows.into_iter().map(|(text,)| text)
    };
    check_sink(texts.clone(), || numbers(&whole), || read_back(&whole));
    check_sink(texts, || numbers(&parts).parts(), || read_back(&parts));

    let pipeline = Pipeline::new();
    pipeline.create(Vec::new()).write(numbers(&whole));
    pipeline.run(&one_worker()).unwrap();
    assert_eq!(shown(&folder, "FROM 'out.parquet'"), "x VARCHAR\n");
}

#[test]
fn a_slice_stages_only_its_own_text() {
    let folder = TempDir::new().unwrap();
    let long = StringViewArray::from_iter_values((0..1000).map(|number| format!("{number:100}")));
    let sink = ParquetBatchSink::new(folder.path(), |rows: &[RowRef<RecordBatch>]| match rows {
        [first, ..] => Ok(first.batch().slice(first.index(), rows.len())),
        [] => Err(panewise::Error::failed("no rows")),
    });
    let pipeline = Pipeline::new();
    let rows = pipeline.create(RowRef::all_of(column(long), 10).collect::<Vec<_>>());
    rows.write(sink.parts().max_bytes(10_000));
    pipeline.run(&one_worker()).unwrap();
    let query =
        "SELECT count(DISTINCT filename), count(*) FROM read_parquet('*.parquet', filename = true)";
    assert_eq!(duckdb(&folder, query), "1 | 10");
}

#[test]
fn a_serde_field_without_a_column_is_an_error() {
    #[derive(Clone, serde::Serialize, Deserialize)]
    struct Row {
        n: i32,
        extra: i32,
    }

    let folder = TempDir::new().unwrap();
    let sink =
        ParquetSink::new(folder.path().join("out")).schema("message row { required int32 n; }");
    let pipeline = Pipeline::new();
    pipeline.create([Row { n: 1, extra: 2 }]).write(sink);
    assert_contains(
        pipeline.run(&one_worker()).unwrap_err(),
        "`extra` has no column",
    );
}
