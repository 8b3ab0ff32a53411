//! Partition folders against DuckDB, whose Python package must be installed.

use std::process::Command;

use panewise::io::parquet::ParquetSink;
use panewise::prelude::*;
use panewise::source::Source;
use panewise_service_tests::output;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// Values that are awkward in the name of a folder. The empty one stands for null.
const SHOPS: [&str; 7] = ["..", "../a/b", "a=b c+d", "50%25", "é", "NULL", ""];

#[derive(Clone, Serialize, Deserialize)]
struct Sale {
    id: usize,
}

fn duckdb(sql: &str) -> String {
    let program =
        "import duckdb, sys\nfor row in duckdb.execute(sys.argv[1]).fetchall(): print(*row)";
    output(Command::new("python3").args(["-c", program, sql]))
}

#[test]
fn duckdb_reads_our_partitions() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let pipeline = Pipeline::new();
    let sales = pipeline.create(0..=SHOPS.len()).map(|id| {
        (
            vec![SHOPS.get(id).map(|shop| shop.to_string())],
            Sale { id },
        )
    });
    let csv = Csv::new(path("csv")).parts().gzip();
    sales.clone().write(csv.partition_by_key(["shop"]));
    let json = Jsonl::new(path("json")).parts();
    sales.clone().write(json.partition_by_key(["shop"]));
    let parquet = ParquetSink::new(path("parquet")).parts().as_one_result();
    sales.write(parquet.partition_by_key(["shop"]));
    let options = RunOptions::default().with_checkpoint_dir(path("state"));
    pipeline.run(&options).unwrap();
    for format in ["csv", "json", "parquet"] {
        let files = path(format).join("*/*");
        let rows = duckdb(&format!(
            "FROM read_{format}('{}', hive_partitioning = true) ORDER BY id",
            files.display()
        ));
        assert_eq!(
            rows.trim(),
            "0 ..\n1 ../a/b\n2 a=b c+d\n3 50%25\n4 é\n5 NULL\n6 \n7 None"
        );
    }
}

#[test]
fn we_read_and_skip_the_partitions_of_duckdb() {
    #[derive(Deserialize)]
    struct Found {
        id: usize,
        #[serde(skip)]
        partition: panewise::io::PartitionValues,
    }

    let folder = TempDir::new().unwrap();
    let root = folder.path().join("env=test");
    duckdb(&format!(
        "COPY (FROM (VALUES (1, '../é b'), (2, NULL), (3, 'damaged')) sales(id, shop)) \
         TO '{}' (FORMAT csv, PARTITION_BY (shop))",
        root.display()
    ));
    std::fs::write(root.join("shop=damaged/a.csv.gz"), "no archive").unwrap();
    let source = || {
        Csv::<Found>::new(root.join("**"))
            .with_origin(|found, origin| found.partition = origin.partition().into())
            .partition_filter(|partition| partition[0].1.as_deref() != Some("damaged"))
    };
    assert_eq!(source().fields().unwrap().unwrap(), ["id"]);
    let fields = source().with_partition_fields().fields();
    assert_eq!(fields.unwrap().unwrap(), ["id", "shop"]);

    let pipeline = Pipeline::new();
    let rows = pipeline
        .read(source())
        .map(|found| (found.id, found.partition))
        .collect();
    let none = pipeline
        .read(source().partition_filter(|_| false))
        .map(|found| found.id)
        .collect();
    pipeline.run(&RunOptions::default()).unwrap();
    let mut rows = rows.take();
    rows.sort();
    let shop = |value: Option<&str>| vec![("shop".to_owned(), value.map(String::from))];
    assert_eq!(rows, [(1, shop(Some("../é b"))), (2, shop(None))]);
    assert!(none.take().is_empty());
}
