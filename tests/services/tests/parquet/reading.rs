//! The two sources.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use panewise::io::parquet::arrow_array::cast::AsArray;
use panewise::io::parquet::arrow_array::types::Int64Type;
use panewise::io::parquet::{ParquetBatch, ParquetBatches, ParquetSink, ParquetSource};
use panewise::prelude::*;
use panewise::source::Source;
use panewise::testing::check_source;
use panewise_service_tests::until;
use serde::Deserialize;
use tempfile::TempDir;

use crate::{assert_contains, duckdb, one_worker, read};

fn batches(path: impl AsRef<Path>) -> ParquetBatches<ParquetBatch> {
    ParquetBatches::new(path, Ok)
}

/// Returns a folder whose file `in.parquet` holds a query's rows.
fn file_of(query: &str, options: &str) -> (TempDir, std::path::PathBuf) {
    let folder = TempDir::new().unwrap();
    duckdb(
        &folder,
        &format!("COPY ({query}) TO 'in.parquet' (FORMAT parquet{options})"),
    );
    let path = folder.path().join("in.parquet");
    (folder, path)
}

/// Returns a folder with a table `t` that is partitioned by `year` and `team`.
fn partitioned() -> TempDir {
    let folder = TempDir::new().unwrap();
    duckdb(
        &folder,
        "COPY (FROM (VALUES (1, 2025, 'a/b c'), (2, 2026, 'red')) v(n, year, team))
         TO 't' (FORMAT parquet, PARTITION_BY (year, team))",
    );
    let unknown = folder
        .path()
        .join("t/year=2026/team=__HIVE_DEFAULT_PARTITION__");
    fs::create_dir(&unknown).unwrap();
    duckdb(
        &unknown,
        "COPY (SELECT 3 AS n, 1999 AS year) TO 'part' (FORMAT parquet)",
    );
    fs::write(folder.path().join("t/_SUCCESS"), "").unwrap();
    fs::write(unknown.join(".part.crc"), "").unwrap();
    folder
}

#[test]
fn each_parquet_type_has_one_arrow_type() {
    let (_folder, path) = file_of(
        "SELECT 'a' AS text, 'a'::BLOB AS bytes, 'a'::ENUM('a') AS choice, uuid() AS id,
         '{}'::JSON AS json, now() AS instant, now()::TIMESTAMP AS local, [uuid()] AS ids,
         INTERVAL 1 MONTH AS span",
        "",
    );
    let rows = read(batches(path)).unwrap();
    let schema = rows[0].batch().data.schema();
    let types = schema
        .fields()
        .iter()
        .filter(|field| field.name() != "ids")
        .map(|field| {
            format!(
                "{} {}",
                field.data_type(),
                field.extension_type_name().unwrap_or("-")
            )
        });
    assert_eq!(
        Vec::from_iter(types),
        [
            "Utf8View -",
            "BinaryView -",
            "Utf8View -",
            "FixedSizeBinary(16) arrow.uuid",
            "Utf8View arrow.json",
            "Timestamp(µs, \"UTC\") -",
            "Timestamp(µs) -",
            "FixedSizeBinary(12) parquet.interval",
        ]
    );
    assert_contains(
        format!("{:?}", schema.field_with_name("ids").unwrap()),
        "arrow.uuid",
    );
}

#[test]
fn only_the_chosen_columns_are_read_and_rows_know_their_number() {
    let query = "SELECT n::TEXT AS text, n FROM range(30000) r(n)";
    let (_folder, path) = file_of(query, ", ROW_GROUP_SIZE 10240");
    let rows = read(batches(&path).columns(["n", "TEXT", "absent"])).unwrap();
    assert_eq!(rows.len(), 30_000);
    for (number, row) in rows.iter().enumerate() {
        let ParquetBatch {
            data, first_row, ..
        } = row.batch();
        assert_eq!(data.num_columns(), 1);
        assert_eq!(
            data["n"].as_primitive::<Int64Type>().value(row.index()),
            number as i64
        );
        assert_eq!(*first_row as usize + row.index(), number);
    }
    let rows = read(batches(&path).columns([""; 0])).unwrap();
    assert_eq!(
        (rows.len(), rows[0].batch().data.num_columns()),
        (30_000, 0)
    );
}

#[test]
fn a_source_resumes_within_a_row_group() {
    let (_folder, path) = file_of(
        "SELECT n, range(n % 3) FROM range(5000) r(n)",
        ", ROW_GROUP_SIZE 2048",
    );
    let expected = (0..5000).map(|n| (n, Vec::from_iter(0..n % 3)));
    check_source(|| ParquetSource::<(i64, Vec<i64>)>::new(&path), expected);
}

#[test]
fn folders_are_columns_unless_the_file_has_the_column() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Row {
        n: i32,
        year: i32,
        team: Option<String>,
    }

    let folder = partitioned();
    let row = |n, year, team: Option<&str>| Row {
        n,
        year,
        team: team.map(Into::into),
    };
    for path in ["t", "t/**", "t/*/*/*"] {
        let path = folder.path().join(path);
        let expected = [
            row(1, 2025, Some("a/b c")),
            row(3, 1999, None),
            row(2, 2026, Some("red")),
        ];
        assert_eq!(read(ParquetSource::<Row>::new(&path)).unwrap(), expected);
        assert_eq!(
            batches(&path).fields().unwrap().unwrap(),
            ["n", "year", "team"]
        );
    }
    let below = batches(folder.path().join("t/year=2025/*/*"));
    assert_eq!(below.fields().unwrap().unwrap(), ["n", "team"]);
}

#[test]
fn a_file_that_the_filter_leaves_out_is_never_opened() {
    let folder = partitioned();
    fs::write(folder.path().join("t/year=2025/damaged"), "no Parquet").unwrap();
    let source = batches(folder.path().join("t"))
        .partition_filter(|folders| folders.contains(&("team".into(), Some("red".into()))));
    let rows = read(source).unwrap();
    assert_eq!(rows.len(), 1);
    assert_eq!(
        rows[0].batch().data["team"].as_string_view().value(0),
        "red"
    );
    let none = batches(folder.path().join("t")).partition_filter(|_| false);
    assert!(read(none).unwrap().is_empty());
}

#[test]
fn a_checkpoint_that_lists_filtered_files_resumes() {
    let folder = TempDir::new().unwrap();
    duckdb(
        &folder,
        "COPY (SELECT n, n // 100 AS part FROM range(200) r(n)) TO 't' (FORMAT parquet, PARTITION_BY part)",
    );
    let out = folder.path().join("out.txt");
    let start = |parts: &'static [&str]| {
        let source = batches(folder.path().join("t"))
            .partition_filter(move |folders| parts.contains(&folders[0].1.as_deref().unwrap()));
        let pipeline = Pipeline::new();
        pipeline
            .read(
                source
                    .event_time(|_| Timestamp::EPOCH)
                    .replay(secs(1))
                    .rate(100.0),
            )
            .map(|row| {
                row.batch().data["n"]
                    .as_primitive::<Int64Type>()
                    .value(row.index())
            })
            .write(Text::new(&out));
        let options = one_worker().with_checkpoint_dir(folder.path().join("state"));
        pipeline.spawn(&options).unwrap()
    };
    let job = start(&["0", "1"]);
    until(|| job.report().written > 0);
    job.stop();
    job.wait().unwrap();
    fs::remove_dir_all(folder.path().join("t/part=1")).unwrap();
    start(&["0"]).wait().unwrap();
    let text = fs::read_to_string(out).unwrap();
    let mut numbers = Vec::from_iter(text.lines().map(|line| line.parse::<i32>().unwrap()));
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..100));
}

#[test]
fn a_job_may_not_write_into_the_folder_that_it_reads() {
    let folder = partitioned();
    let pipeline = Pipeline::new();
    pipeline
        .read(ParquetSource::<(i32,)>::new(folder.path().join("t")))
        .write(ParquetSink::new(folder.path().join("t/copy.parquet")));
    let error = pipeline.run(&one_worker()).unwrap_err();
    assert_contains(&error, "among the job's own inputs");
    assert!(!folder.path().join("t/copy.parquet").exists(), "{error}");
}

#[test]
fn damage_to_any_byte_gives_rows_or_an_error_that_names_the_file() {
    let query = "SELECT n, 'x' || n % 2 AS text, range(n % 3) AS list FROM range(20) r(n)";
    let (_folder, path) = file_of(query, ", COMPRESSION uncompressed");
    let whole = fs::read(&path).unwrap();
    for position in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[position] ^= 0x15;
        fs::write(&path, bytes).unwrap();
        if let Err(error) = read(batches(&path)) {
            assert_contains(error, "in.parquet: cannot read it as Parquet");
        }
    }
}

#[test]
fn fields_take_values_in_the_form_that_they_ask_for() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Row {
        inner: Inner,
        id: String,
        clock: String,
        pairs: Vec<(i32, String)>,
        absent: Option<i32>,
        #[serde(flatten)]
        rest: BTreeMap<String, Timestamp>,
    }

    #[derive(Debug, Deserialize, PartialEq)]
    struct Inner {
        whole: i64,
        float: f64,
    }

    #[derive(Debug, Deserialize, PartialEq)]
    struct Nothing {
        other: Option<i32>,
    }

    let id = "00112233-4455-6677-8899-aabbccddeeff";
    let query = format!(
        "SELECT {{WHOLE: 12.00, Float: 3}} AS inner, '{id}'::UUID AS id, TIME '12:34:56' AS clock,
         MAP {{1: 'a'}} AS pairs, TIMESTAMP '1970-01-01 00:00:01' AS t"
    );
    let (_folder, path) = file_of(&query, "");
    let expected = Row {
        inner: Inner {
            whole: 12,
            float: 3.0,
        },
        id: id.into(),
        clock: "12:34:56".into(),
        pairs: vec![(1, "a".into())],
        absent: None,
        rest: [("t".into(), Timestamp::from_secs(1))].into(),
    };
    assert_eq!(read(ParquetSource::<Row>::new(&path)).unwrap(), [expected]);
    assert_eq!(
        read(ParquetSource::<Nothing>::new(&path)).unwrap(),
        [Nothing { other: None }]
    );
    let missing = read(ParquetSource::<Inner>::new(&path)).unwrap_err();
    assert_contains(missing, "it has no column `whole`");
}

#[test]
fn a_bad_value_names_its_row_and_column_and_a_misspelling_is_noticed() {
    #[derive(Debug, Deserialize)]
    #[allow(dead_code)]
    struct Row {
        order: Order,
    }

    #[derive(Debug, Deserialize)]
    #[allow(dead_code)]
    struct Order {
        amount: Option<i32>,
        items: Vec<i32>,
    }

    let query = "SELECT {items: CASE WHEN n < 9000 THEN [1] END} AS 'ORDER', 1 AS amuont FROM range(9001) r(n)";
    let (_folder, path) = file_of(query, "");
    let null = read(ParquetSource::<Row>::new(&path)).unwrap_err();
    assert_contains(null, "in.parquet, row 9001, column ORDER.items: it is null");
    let misspelt = read(ParquetSource::<Order>::new(&path)).unwrap_err();
    assert_contains(misspelt, "no column `amount`, but has `amuont`");
}
